"""The function that a Dask task calls. It imports no Dask, so that `_storage` can pickle it."""

from .._lib.typing import Array
from .frameworks.operation import Operation


class BlockFunction:
    """Runs `operation` on one block of each of its inputs."""

    __name__ = "block"  # the prefix of the tasks' keys

    def __init__(self, operation: Operation) -> None:
        self.operation = operation

    def __call__(self, *blocks: Array) -> Array | tuple[Array, ...]:
        results = self.operation.run_on_views(blocks)
        return tuple(results) if len(results) > 1 else results[0]
