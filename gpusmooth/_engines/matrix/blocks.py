"""Matrices that are built, and cached if they fit, in blocks of rows."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np

from ..._lib.caching import IdentityCache
from .. import tuning
from ..base import Engine, Windows

T = TypeVar("T")


class MatrixBlock(NamedTuple):
    """Rows of the kernel matrix, and the columns outside which they are zero."""

    rows: slice
    columns: slice


class MatrixEngineBase(Engine):
    """An engine with limits on the number of matrix entries that it builds and caches."""

    @property
    def block_entries(self) -> int:
        """The block size: cache-sized for NumPy, and large where each operation has overhead."""
        return tuning.NUMPY_BLOCK_ENTRIES if self.xp is np else tuning.DEVICE_BLOCK_ENTRIES

    @property
    def max_cached_entries(self) -> int:
        """The size above which a matrix is rebuilt in each pass."""
        is_numpy = self.xp is np
        return tuning.MAX_NUMPY_CACHED_ENTRIES if is_numpy else tuning.MAX_DEVICE_CACHED_ENTRIES


class BlockedMatrix(Windows):
    """`matrix_count` matrices with the same `blocks`. The count is 1 if all series share one."""

    engine: MatrixEngineBase

    def __init__(
        self, engine: MatrixEngineBase, matrix_count: int, blocks: list[MatrixBlock]
    ) -> None:
        self.engine, self.blocks, self._cache = engine, blocks, IdentityCache()
        self.entry_count = matrix_count * sum(
            (rows.stop - rows.start) * (columns.stop - columns.start) for rows, columns in blocks
        )

    def _map_blocks(
        self, key: Hashable, owner: object, copy_count: int, build: Callable[[MatrixBlock], T]
    ) -> Iterable[tuple[MatrixBlock, T]]:
        """Pair each block with `build(block)`, whose results total `copy_count` times the matrix.

        If they fit in the cache, they are stored under `key` and the identity of `owner`.
        """

        def build_unless_cancelled(block: MatrixBlock) -> T:
            self.engine.cancellation.raise_if_cancelled()
            return build(block)

        results: Iterable[T] = map(build_unless_cancelled, self.blocks)
        if copy_count * self.entry_count <= self.engine.max_cached_entries:
            results = self._cache.get_or_compute(owner, lambda: list(results), key)
        return zip(self.blocks, results, strict=True)
