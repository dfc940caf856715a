"""Kernel launches on a CUDA device, with keyword arguments that are checked against the kernel."""

import functools
import operator
from types import ModuleType

from ..._lib.arrays import ceil_div
from .device import CudaDevice
from .launch_config import MAX_SHARED_BYTES
from .modules import ModuleSpec
from .support import KernelError, is_out_of_memory

MIN_BLOCK_SIZE = 128  # threads; a larger thread group takes a block of its own size


@functools.cache
def _import_transpiler() -> ModuleType:
    """Import `transpile` on first use, since that fails with an incompatible CuPy."""
    from . import transpile

    return transpile


class _KernelErrorContext:
    """Raises KernelError from any exception other than an out-of-memory error.

    Every launch enters it twice, and a class costs a fraction of `contextlib.contextmanager`.
    """

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not is_out_of_memory(error):
            raise KernelError(f"{type(error).__name__}: {error}") from error


class CudaLauncher:
    def __init__(self, gpu: CudaDevice) -> None:
        self.gpu = gpu

    def launch(self, module: ModuleSpec, name: str, thread_count: int, **arguments: object) -> None:
        """Launch the kernel `name` on at least `thread_count` threads."""
        block_size = max(MIN_BLOCK_SIZE, module.group_size)
        grid = ceil_div(thread_count, block_size), block_size, 0
        self.launch_grid(module, name, grid, **arguments)

    def launch_grid(
        self, module: ModuleSpec, name: str, grid: tuple[int, int, int], **arguments: object
    ) -> None:
        """Launch the kernel `name`. `grid` is (block count, block size, shared bytes per block).

        A missing or unknown argument raises TypeError, and any failure of CuPy raises KernelError.
        """
        with _KernelErrorContext():
            kernel = _import_transpiler().get_kernel(module, name, self.gpu.device.id)
        ordered_values = kernel.order_arguments(arguments)
        with _KernelErrorContext():
            device_values = tuple(map(operator.call, kernel.converters, ordered_values))
            block_count, block_size, shared_bytes = grid
            if shared_bytes > MAX_SHARED_BYTES:
                kernel.function.max_dynamic_shared_size_bytes = self.gpu.max_shared_bytes
            kernel.function((block_count,), (block_size,), device_values, shared_mem=shared_bytes)
