"""The arrays of one series in shared memory. Their size limits how many series a GPU holds."""

from typing import NamedTuple

import numpy as np

from ...kernels.direct import SeriesRows
from ...kernels.intrinsics import Row
from .coordinates import USE_FLOAT32
from .histogram_selection import BINS_PER_THREAD, SELECTED_VALUE_COUNT, SELECTION_FIELD_COUNT
from .intrinsics import int32, jit, value_dtype
from .thread_group import ThreadGroup, get_scratch_length


class MemorySizes(NamedTuple):
    capacity: int  # of points, and of targets in a set
    set_count: int  # 2 if there may be separate targets, and otherwise 1
    group_size: int
    record_length: int  # of the prefix sums, or 0 if the kernel has only direct sums
    value_bytes: int


class MemoryLayout(NamedTuple):
    """The byte offsets of a series' arrays. The float64 x begins at 0."""

    values: int
    histogram: int
    integers: int
    short_integers: int
    byte_count: int


class TargetSet(NamedTuple):
    """Sorted targets, which may be the points themselves."""

    x: Row  # float64
    coordinates: Row  # as `load_coordinate` reads them
    fit: Row


class SeriesMemory(NamedTuple):
    points: TargetSet
    separate_targets: TargetSet
    w: Row
    y: Row
    pass_values: Row  # the prefix sums; or without running sums, the inverse radii
    # These describe the current targets.
    bounds: Row  # the first point of each window and the point after its last
    columns: Row  # of each target, in the input


def plan_memory(sizes: MemorySizes) -> MemoryLayout:
    capacity, set_count, group_size, record_length, value_bytes = sizes
    values = 8 * capacity * set_count * (8 // value_bytes)  # float32 adds pairs to the float64 x
    value_count = (2 + set_count) * capacity + get_scratch_length(group_size) + SELECTED_VALUE_COUNT
    histogram = values + value_bytes * value_count
    # The prefix sums overlay the histogram. The inverse radii of direct sums precede it.
    integers = histogram + value_bytes * record_length * (group_size + 1)
    if record_length == 0:
        histogram += value_bytes * capacity
        integers = histogram + 4 * BINS_PER_THREAD * group_size
    short_integers = integers + 4 * (get_scratch_length(group_size) + SELECTION_FIELD_COUNT)
    # The padding puts the adjacent groups of a warp in different banks.
    byte_count = ((short_integers + 2 * 3 * capacity + 127) & -128) + 8 * (group_size & 15)
    return MemoryLayout(values, histogram, integers, short_integers, byte_count)


def allocate_series(
    index_in_block: int, lane: int, group_size: int, capacity: int, has_targets: bool,
    record_length: int,
) -> tuple[ThreadGroup, SeriesMemory]:  # fmt: skip
    """Divide the dynamic shared memory of the block as `plan_memory` does."""
    set_count, value_bytes = 1 + int32(has_targets), np.dtype(value_dtype).itemsize
    layout = plan_memory(MemorySizes(capacity, set_count, group_size, record_length, value_bytes))
    offset = index_in_block * layout.byte_count
    x = jit.shared_memory(np.float64, None) + (offset >> 3)
    w = jit.shared_memory(value_dtype, None) + (offset + layout.values) // value_bytes
    int32_memory = jit.shared_memory(np.int32, None) + (offset >> 2)
    bounds = jit.shared_memory(np.int16, None) + ((offset + layout.short_integers) >> 1)
    if USE_FLOAT32:
        coordinates = w - 2 * capacity * set_count
    else:
        coordinates = x
    fit, reals = w + 2 * capacity, w + (2 + set_count) * capacity
    points = TargetSet(x, coordinates, fit)
    targets = TargetSet(x + capacity, coordinates + capacity * (8 // value_bytes), fit + capacity)
    pass_values = reals + get_scratch_length(group_size) + SELECTED_VALUE_COUNT
    integers, histogram = (
        int32_memory + (layout.integers >> 2),
        int32_memory + (layout.histogram >> 2),
    )
    return (
        ThreadGroup(lane, group_size, reals, integers, histogram),
        SeriesMemory(points, targets, w, w + capacity, pass_values, bounds, bounds + 2 * capacity),
    )


def get_series_rows(memory: SeriesMemory) -> SeriesRows:
    return SeriesRows(memory.points.coordinates, memory.w, memory.y)
