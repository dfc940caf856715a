"""The CUDA implementation of `_engines.kernels.intrinsics`, in which a lane is a thread.

LANES threads form a thread group: a warp or a block in a kernel that processes rows, and a single
thread in one that fits targets. `transpile` supplies `jit` and `value_dtype`.
"""

from typing import Any

import numpy as np

from ...formulas.local_fit import Lanes, Mask
from ...kernels.intrinsics import LANES, Row

WARP_SIZE, LOG2_WARP_SIZE = 32, 5
FULL_WARP_MASK = 2**32 - 1

# `transpile` supplies these functions.
allocate_local: Any = None  # (dtype, size): an array in registers, if its loops are unrolled
ballot_sync: Any = None  # (lane mask, predicate): a uint32 with a bit for each lane
call_in_float64: Any = None  # (function, *arguments): with float64 literals in a float32 kernel
count_set_bits: Any = None
find_first_set_bit: Any = None  # 1 for the lowest bit, and 0 if no bit is set
log: Any = None
multiply_add: Any = None  # (a, b, c): fused even if the compiler could share the product a·b
shuffle_xor_masked: Any = None  # (lane mask, value, the bits in which the other lane differs)
unroll_range: Any = None  # (start, stop, step, factor): a range whose loop is unrolled by `factor`

int32: Any = np.int32
float32: Any = np.float32
value_dtype: Any = np.float64
jit: Any = None  # cupyx.jit


def get_thread_index() -> int:
    """Return the index of this thread in its block."""
    return int32(jit.threadIdx.x)


def get_block_size() -> int:
    return int32(jit.blockDim.x)


def get_block_index() -> int:
    return int32(jit.blockIdx.x)


def get_lane_index() -> int:
    return get_thread_index() & (LANES - 1)


def get_group_index() -> int:
    """Return the index of this thread group in the launch."""
    groups_per_block = int32(jit.blockDim.x // np.uint32(LANES))
    return get_block_index() * groups_per_block + get_thread_index() // LANES


def get_global_index() -> int:
    """Return the index of this thread in the launch."""
    return get_block_index() * get_block_size() + get_thread_index()


def get_first_item_index() -> int:
    """Return the index of this warp's first work item in the adjoint pass."""
    return get_group_index()


def get_item_stride() -> int:
    return 2**30  # exceeds any item count, so each warp of the adjoint pass takes one work item


def get_row_count(array: Row) -> int:
    return int32(len(array))


def get_width(array: Row) -> int:
    return int32(array.shape[1])


def divide_unsigned(numerator: int, denominator: int) -> int:
    """Return `numerator // denominator` for non-negative integers, without a sign correction."""
    return int32(np.uint32(numerator) // np.uint32(denominator))


def where(mask: Mask, if_true: Lanes, if_false: Lanes) -> Lanes:
    return if_true if mask else if_false


def minimum(a: Lanes, b: Lanes) -> Lanes:
    return a if a < b else b


def maximum(a: Lanes, b: Lanes) -> Lanes:
    return a if a > b else b


def splat(value: float) -> Lanes:
    return value


def shuffle_xor(value: Lanes, bit: int) -> Lanes:
    """Return the `value` of the lane whose index differs from this lane's in `bit`."""
    return jit.shfl_xor_sync(FULL_WARP_MASK, value, 1 << bit)


def exchange_warp_results(value: Lanes) -> Lanes:
    """Distribute the `value` of every warp of the block to consecutive lanes of each warp."""
    warp_results = jit.shared_memory(value_dtype, LANES // WARP_SIZE)
    if get_thread_index() & (WARP_SIZE - 1) == 0:
        warp_results[get_thread_index() >> LOG2_WARP_SIZE] = value
    jit.syncthreads()
    result = warp_results[get_thread_index() & (LANES // WARP_SIZE - 1)]
    jit.syncthreads()
    return result


def reduce_group(value: Lanes, is_sum: bool) -> Lanes:
    """Return the sum or the minimum over the thread group. All lanes get identical bits."""
    for bit in jit.range(LANES.bit_length() - 1, unroll=True):
        if LANES > WARP_SIZE:
            if bit == LOG2_WARP_SIZE:
                value = exchange_warp_results(value)
        other_value = shuffle_xor(value, bit if bit < LOG2_WARP_SIZE else bit - LOG2_WARP_SIZE)
        value = value + other_value if is_sum else minimum(value, other_value)
    return value


def reduce_sum(value: Lanes) -> Lanes:
    return reduce_group(value, True)


def reduce_min(value: Lanes) -> Lanes:
    return reduce_group(value, False)


def reduce_max(value: Lanes) -> Lanes:
    return -reduce_group(-value, False)


def count_true(mask: Mask) -> Lanes:
    """Return the number of lanes in which `mask` is true. The thread group must be a warp."""
    return reduce_sum(int32(mask))


def exclusive_scan_mask(mask: Mask) -> Lanes:
    """Return the number of lower lanes in which `mask` is true. The group must be a warp."""
    lower_count, true_count = 0, int32(mask)
    for bit in jit.range(LOG2_WARP_SIZE, unroll=True):
        other_count = shuffle_xor(true_count, bit)
        if get_lane_index() & (1 << bit) != 0:
            lower_count += other_count
        true_count += other_count
    return lower_count


def continue_scan(previous_sums: Lanes, value: Lanes) -> Lanes:
    """Return a warp's cumulative sums of `value`, continued from the last of `previous_sums`."""
    for bit in jit.range(LOG2_WARP_SIZE, unroll=True):
        lower_sum = jit.shfl_up_sync(FULL_WARP_MASK, value, np.uint32(1 << bit))
        value = value + lower_sum if get_lane_index() >= 1 << bit else value
    return jit.shfl_sync(FULL_WARP_MASK, previous_sums, WARP_SIZE - 1) + value


def get_row(array: Row, index: int) -> Row:
    """Return row `index` of `array`, or its only row."""
    return array[0 if get_row_count(array) == 1 else index]


def load(row: Row, start: int, stop: int, fill_value: float) -> Lanes:
    index = start + get_lane_index()
    return row[index] if index < stop else fill_value


def store(row: Row, start: int, stop: int, value: Lanes) -> None:
    index = start + get_lane_index()
    if index < stop:
        row[index] = value


def load_packed(row: Row, start: int, mask: Mask, fill_value: float) -> Lanes:
    index = start + exclusive_scan_mask(mask)
    return row[index] if mask else fill_value


def store_packed(row: Row, start: int, mask: Mask, value: Lanes) -> None:
    index = start + exclusive_scan_mask(mask)
    if mask:
        row[index] = value
