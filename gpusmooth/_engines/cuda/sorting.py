"""The launch that sorts rows."""

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .kernels import sorting
from .kernels.intrinsics import WARP_SIZE
from .launcher import MIN_BLOCK_SIZE, CudaLauncher
from .modules import ModuleSpec

KEYS_PER_THREAD, MAX_GROUP_SIZE = 8, 512
MAX_WIDTH = 2**15  # the indices are int16


def sort_in_shared_memory(launcher: CudaLauncher, values: Array, needs_order: bool) -> Array | None:
    """Return the sorted rows, or their permutation; or None if a row exceeds shared memory."""
    (row_count, width), xp = values.shape, launcher.gpu.xp
    row_bytes = width * (values.dtype.itemsize + 2)
    if values.dtype.kind != "f" or width > MAX_WIDTH or row_bytes > launcher.gpu.max_shared_bytes:
        return None
    group_size = min(2 ** (ceil_div(width, KEYS_PER_THREAD) - 1).bit_length(), MAX_GROUP_SIZE)
    group_count = 1 if group_size > WARP_SIZE else MIN_BLOCK_SIZE // group_size
    sorted_values = xp.empty((0 if needs_order else row_count, width), dtype=values.dtype)
    order = xp.empty((row_count if needs_order else 0, width), dtype=np.int64)
    name = "sort_rows_kernel"
    launcher.launch_grid(
        ModuleSpec((name,), values.dtype.name, source_modules=(sorting,)),
        name,
        (ceil_div(row_count, group_count), group_count * group_size, group_count * row_bytes),
        group_size=group_size,
        values=values,
        sorted_values=sorted_values,
        order=order,
    )
    return order if needs_order else sorted_values
