"""Launching of compiled kernels on the CPU, with their work items divided among threads.

The kernels release the GIL, and run on Python threads that end with the call. Numba's
`parallel=True` would kill forked children, or abort when several threads call it.
"""

import functools
from itertools import pairwise
from typing import Any

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.threads import CancellationToken, map_in_threads
from ..kernels.intrinsics import LANES
from ..signature import get_kernel_parameters, make_argument_orderer
from .compile import KernelKey, get_compiled_kernel


def freeze_record(record: Any) -> Any:
    """Return the named tuple `record` with contiguous read-only views, as a kernel requires it.

    Numba converts a writable array argument to a read-only one, but not a field of a named tuple.
    """
    fields = list(record)
    for index, value in enumerate(fields):
        if isinstance(value, np.ndarray):
            fields[index] = view = np.ascontiguousarray(value).view()
            view.setflags(write=False)
    return record._make(fields)


@functools.cache
def _prepare_launch(key: KernelKey) -> tuple[Any, Any, list[int]]:
    """Return the compiled kernel, its argument orderer, and the indices of its input arrays."""
    kernel: Any = get_compiled_kernel(key)
    parameters = get_kernel_parameters(kernel.py_func, "int64", "float64")[
        2:
    ]  # omit the item range
    array_indices = [i for i, p in enumerate(parameters) if p.role == "in" and p.dtype != "record"]
    return kernel, make_argument_orderer(parameters), array_indices


class CpuLauncher:
    """Each launch uses `thread_count` threads, which exceeds 1 if there are too few series."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count, self.cancellation = thread_count, CancellationToken()

    def launch(self, key: KernelKey, item_count: int, /, **arguments: object) -> None:
        """Run a kernel on `item_count` work items. `arguments` must match its parameter names."""
        kernel, order_arguments, array_indices = _prepare_launch(key)
        args = list(order_arguments(arguments))
        for index in array_indices:
            args[index] = np.ascontiguousarray(args[index])
        thread_count = min(self.thread_count, item_count)
        if thread_count == 1:
            kernel(0, item_count, *args)
        else:
            ranges = [*pairwise(item_count * i // thread_count for i in range(thread_count + 1))]
            list(map_in_threads(lambda items: kernel(*items, *args), ranges, thread_count))
        self.cancellation.raise_if_cancelled()

    def plan_segments(self, series_count: int, width: int) -> tuple[int, int]:
        """Return the number and the length of the segments into which the rows are divided.

        A segment is an entire row if the threads get equal numbers of rows.
        """
        segments_per_row = 1 if series_count % self.thread_count == 0 else self.thread_count
        segment_length = ceil_div(width, segments_per_row * LANES) * LANES
        return series_count * ceil_div(width, segment_length), segment_length
