"""The kernel that sorts each row in shared memory."""

import numpy as np

from ...kernels.intrinsics import OutIntegers, OutReals, Reals
from .intrinsics import get_block_size, get_row_count, get_width, jit, value_dtype
from .thread_group import locate_group, sort_with_indices, synchronize_threads


def sort_rows_kernel(
    group_size: int, values: Reals, sorted_values: OutReals, order: OutIntegers
) -> None:
    """Write the sorted `values`, (B, N), or their `order`. The other output has no rows."""
    all_keys, all_indices = jit.shared_memory(value_dtype, None), jit.shared_memory(np.int16, None)
    row, index_in_block, lane = locate_group(group_size)
    width = get_width(values)
    index_offset = get_block_size() // group_size * width * (np.dtype(value_dtype).itemsize // 2)
    keys = all_keys + index_in_block * width
    indices = all_indices + index_offset + index_in_block * width
    if row < get_row_count(values):
        for j in range(lane, width, group_size):
            keys[j], indices[j] = values[row][j], j
        synchronize_threads(lane, group_size)
        sort_with_indices(keys, indices, width, lane, group_size)
        for j in range(lane, width, group_size):
            if get_row_count(order) > 0:
                order[row][j] = indices[j]
            else:
                sorted_values[row][j] = keys[j]
