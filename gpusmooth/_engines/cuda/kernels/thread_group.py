"""A thread group of run-time size that shares one series, with its reductions and its sort.

A group is a whole block of several warps, or part of one warp with a power-of-two size, so that
short series share a block. Every thread of a group must call each reduction, scan and sort.
"""

from typing import NamedTuple

import numpy as np

from ...formulas.local_fit import Lanes
from ...kernels.intrinsics import Row, maximum
from .intrinsics import (
    FULL_WARP_MASK,
    LOG2_WARP_SIZE,
    WARP_SIZE,
    divide_unsigned,
    get_block_index,
    get_block_size,
    get_thread_index,
    jit,
    shuffle_xor_masked,
)


class ThreadGroup(NamedTuple):
    lane: int  # the index of this thread in the group
    size: int
    reals: Row  # shared scratch memory for the reductions, of `get_scratch_length` entries or more
    integers: Row
    histogram: Row  # for `histogram_selection`


def get_scratch_length(group_size: int) -> int:
    return min(2 * group_size, WARP_SIZE)


def locate_group(size: int) -> tuple[int, int, int]:
    """Return the index of this thread's group in the launch and in the block, and its lane."""
    index_in_block = divide_unsigned(get_thread_index(), size)
    groups_per_block = divide_unsigned(get_block_size(), size)
    index = get_block_index() * groups_per_block + index_in_block
    return index, index_in_block, get_thread_index() - index_in_block * size


def get_run_length(group: ThreadGroup, count: int) -> int:
    """Return how many of `count` consecutive items each thread takes.

    The length is odd, so that the threads of a warp use different banks of shared memory.
    """
    return divide_unsigned(count + group.size - 1, group.size) | 1


def divide_range(group: ThreadGroup, count: int) -> tuple[int, int]:
    """Return the start and the stop of this thread's run of `count` items."""
    length = get_run_length(group, count)
    return group.lane * length, min((group.lane + 1) * length, count)


def get_lane_mask(lane: int, size: int) -> np.uint32:
    """Return the lanes of this thread's warp that belong to its group."""
    first_lane = np.uint32((get_thread_index() - lane) & (WARP_SIZE - 1))
    return np.uint32(FULL_WARP_MASK) >> np.uint32(max(WARP_SIZE - size, 0)) << first_lane


def synchronize_threads(lane: int, size: int) -> None:
    if size > WARP_SIZE:
        jit.syncthreads()
    else:
        jit.syncwarp(mask=get_lane_mask(lane, size))


def synchronize_group(group: ThreadGroup) -> None:
    synchronize_threads(group.lane, group.size)


def reduce_over_group(group: ThreadGroup, scratch: Row, value: Lanes, is_sum: bool) -> Lanes:
    """Return the sum or the maximum of `value`, whose type is that of `scratch`.

    It does not order the group's accesses to memory.
    """
    mask, distance = get_lane_mask(group.lane, group.size), 1
    while distance < min(group.size, WARP_SIZE):
        other_value = shuffle_xor_masked(mask, value, distance)
        value = value + other_value if is_sum else maximum(value, other_value)
        distance *= 2
    if group.size > WARP_SIZE:
        scratch[group.lane >> LOG2_WARP_SIZE] = value
        jit.syncthreads()
        value = scratch[0]
        for warp in range(1, group.size >> LOG2_WARP_SIZE):
            value = value + scratch[warp] if is_sum else maximum(value, scratch[warp])
        jit.syncthreads()
    return value


def sum_over_group(group: ThreadGroup, count: int) -> int:
    return reduce_over_group(group, group.integers, count, True)


def find_group_maximum(group: ThreadGroup, value: float) -> float:
    return reduce_over_group(group, group.reals, value, False)


def scan_over_group(group: ThreadGroup, count: int) -> tuple[int, int]:
    """Return the sum of `count` over the lower lanes, and over all."""
    mask, lower_sum, distance = get_lane_mask(group.lane, group.size), 0, 1
    while distance < min(group.size, WARP_SIZE):
        other_count = shuffle_xor_masked(mask, count, distance)
        lower_sum += other_count if group.lane & distance != 0 else 0
        count, distance = count + other_count, 2 * distance
    if group.size > WARP_SIZE:
        group.integers[group.lane >> LOG2_WARP_SIZE], count = count, 0
        jit.syncthreads()
        for warp in range(group.size >> LOG2_WARP_SIZE):
            count += group.integers[warp]
            lower_sum += group.integers[warp] if warp < group.lane >> LOG2_WARP_SIZE else 0
    synchronize_group(group)
    return lower_sum, count


def sort_with_indices(keys: Row, indices: Row, count: int, lane: int, group_size: int) -> None:
    """Sort `count` keys in shared memory, and permute `indices` with them.

    This bitonic network always moves the smaller key down, so it needs no padding to a power of 2.
    """
    half_size = 1
    while half_size < count:
        stride, partner_bits = half_size, 2 * half_size - 1
        while stride > 0:
            pair = lane
            i = pair + (pair & -stride)
            while i < count:
                j = i ^ partner_bits
                if j < count:
                    if keys[j] < keys[i]:
                        keys[i], keys[j] = keys[j], keys[i]
                        indices[i], indices[j] = indices[j], indices[i]
                pair += group_size
                i = pair + (pair & -stride)
            synchronize_threads(lane, group_size)
            stride, partner_bits = stride >> 1, stride >> 1
        half_size *= 2
