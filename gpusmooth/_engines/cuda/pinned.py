"""Pinned staging buffers for transfers, with a bound on their total size."""

import math
import weakref

import cupy
import numpy as np

from ..._lib.typing import DType, Operand

MAX_POOL_BYTES = 2**28  # in use and cached; four 16 MiB buffers for each of four streams

_blocks: weakref.WeakSet[Operand] = weakref.WeakSet()  # modified under the lock of `_pool`


def _allocate_block(byte_count: int) -> Operand:
    if sum(block.size for block in _blocks) + byte_count > MAX_POOL_BYTES:
        raise MemoryError(f"{byte_count} more bytes would exceed {MAX_POOL_BYTES=}")
    block = cupy.cuda.PinnedMemory(byte_count, cupy.cuda.runtime.hostAllocPortable)
    _blocks.add(block)
    return cupy.cuda.PinnedMemoryPointer(block, 0)


# CuPy's default pool is unbounded, and it also holds the application's buffers.
_pool = cupy.cuda.PinnedMemoryPool(_allocate_block)


def allocate_pinned(shape: tuple[int, ...], dtype: DType) -> np.ndarray | None:
    """Return an uninitialized pinned array, or None if the transfer must use pageable memory.

    That is the case if the pool is full, or if pinning fails, as under WSL2.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if not byte_count:
        return None
    for _ in range(2):  # one retry
        try:
            return np.ndarray(shape, dtype, _pool.malloc(byte_count))
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
            _pool.free_all_blocks()  # cached blocks of other sizes may fill the pool
    return None
