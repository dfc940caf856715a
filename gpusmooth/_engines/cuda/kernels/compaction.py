"""Kernels that inspect, compact, expand and permute rows; see the methods of `RowOps`.

Arrays are (B, N) unless noted. One warp processes each segment of `segment_length` entries, so that
a few long rows still occupy the GPU. `counts`, (B, segments), holds the number of true entries of
`mask` in each segment, and is not read if a row is a single segment.
"""

from math import inf
from typing import Annotated

from ...kernels.intrinsics import (
    LANES,
    Flags,
    Integers,
    OutIndices,
    OutIntegers,
    OutReals,
    Reals,
    Row,
)
from ...kernels.rows import compact_range, expand_range, fill_range, locate_segment
from .intrinsics import (
    get_group_index,
    get_lane_index,
    get_row,
    get_row_count,
    get_width,
    int32,
    jit,
    reduce_sum,
)

OutMask = Annotated[Row, "bool", "out"]

# One bit for each property of `ArrayFlags`.
NONFINITE_FLAG, UNSORTED_FLAG, ZERO_FLAG, INVALID_WEIGHT_FLAG, EXTREME_VALUE_FLAG = 1, 2, 4, 8, 16
MAX_SAFE_MAGNITUDE = 1e12  # float32 sums are safe for values within this factor of 1


def replace_nonfinite(value: float) -> float:
    """Map NaN and -inf to inf, so that they sort last."""
    return value if abs(value) < inf else inf


def inspect_array_kernel(
    segment_length: int, values: Reals, slot: int, flags: OutIndices, finite_mask: OutMask
) -> None:
    """Set the bits of `flags[0, slot]` for the properties that any row of `values` has."""
    width = get_width(values)
    row, start, stop = locate_segment(get_group_index(), segment_length, width)
    if row < get_row_count(values):
        row_values, row_mask, flag_bits = values[row], finite_mask[row], 0
        for j in range(start + get_lane_index(), stop, LANES):
            value = row_values[j]
            magnitude, is_finite = abs(value), abs(value) < inf
            row_mask[j] = is_finite
            flag_bits |= 0 if is_finite else NONFINITE_FLAG
            next_value = replace_nonfinite(row_values[min(j + 1, width - 1)])
            flag_bits |= UNSORTED_FLAG if next_value < replace_nonfinite(value) else 0
            flag_bits |= ZERO_FLAG if value == 0.0 else 0
            flag_bits |= INVALID_WEIGHT_FLAG if value < 0.0 or value == inf else 0
            is_tiny = magnitude < 1.0 / MAX_SAFE_MAGNITUDE and value != 0.0
            is_extreme = is_finite and (is_tiny or magnitude > MAX_SAFE_MAGNITUDE)
            flag_bits |= EXTREME_VALUE_FLAG if is_extreme else 0
        if flag_bits | flags[0][slot] != flags[0][slot]:  # few threads have a new bit to set
            jit.atomic_or(flags[0], slot, flag_bits)


def count_true_kernel(segment_length: int, mask: Flags, counts: OutIntegers) -> None:
    row, start, stop = locate_segment(get_group_index(), segment_length, get_width(mask))
    if row < get_row_count(mask):
        count = 0
        for j in range(start + get_lane_index(), stop, LANES):
            count += int32(mask[row][j])
        count = reduce_sum(count)
        if get_lane_index() == 0:
            counts[row][start // segment_length] = count


def any_per_row_kernel(segment_length: int, mask: Flags, out: OutMask) -> None:
    """Set `out`, (B, 1) and initially false, for each row of `mask` that has a true entry."""
    row, start, stop = locate_segment(get_group_index(), segment_length, get_width(mask))
    if row < get_row_count(mask):
        row_mask, count = mask[row], 0
        for j in range(start + get_lane_index(), stop, LANES):
            count += int32(row_mask[j])
        if count > 0:
            out[row][0] = True


def compute_packed_offset(counts: Integers, row: int, segment: int) -> int:
    """Return the sum of the `counts` of `row` before `segment`."""
    offset = 0
    for j in range(get_lane_index(), segment, LANES):
        offset += int32(get_row(counts, row)[j])
    return reduce_sum(offset)


def compact_rows_kernel(
    segment_length: int, values: Reals, mask: Flags, counts: Integers, fill: float, out: OutReals,
    kept_counts: OutIntegers,
) -> None:  # fmt: skip
    """Move the `values` under `mask` to the front of each row of `out`, and pad with `fill`.

    `kept_counts` receives the number of those values. It has a row for each row of `mask`.
    """
    width = get_width(out)
    row, start, stop = locate_segment(get_group_index(), segment_length, width)
    if row < get_row_count(out):
        offset = compute_packed_offset(counts, row, start // segment_length)
        out_stop = compact_range(
            get_row(values, row), get_row(mask, row), start, stop, out[row], offset
        )
        # Each segment pads as many entries as it has dropped, counting back from the row's end.
        fill_range(out[row], width - (stop - out_stop), width - (start - offset), fill)
        if stop == width and get_lane_index() == 0 and row < get_row_count(kept_counts):
            kept_counts[row][0] = out_stop


def expand_rows_kernel(
    segment_length: int, values: Reals, mask: Flags, counts: Integers, out: OutReals
) -> None:
    """Invert `compact_rows_kernel`, with NaN where `mask` is false."""
    row, start, stop = locate_segment(get_group_index(), segment_length, get_width(out))
    if row < get_row_count(out):
        offset = compute_packed_offset(counts, row, start // segment_length)
        expand_range(get_row(values, row), offset, get_row(mask, row), start, stop, out[row])


def permute_rows_kernel(
    segment_length: int, values: Reals, indices: Integers, is_scatter: bool, out: OutReals
) -> None:
    """Read `values` at `indices`, or write `out` at `indices` if `is_scatter`."""
    row, start, stop = locate_segment(get_group_index(), segment_length, get_width(out))
    if row < get_row_count(out):
        row_values, row_indices, row_out = get_row(values, row), get_row(indices, row), out[row]
        for j in range(start + get_lane_index(), stop, LANES):
            index = int32(row_indices[j])
            index = index + get_width(values) if index < 0 else index
            row_out[index if is_scatter else j] = row_values[j if is_scatter else index]
