"""Operations on one row that use all lanes: compaction, expansion and order statistics."""

from math import inf, nan, sqrt
from typing import NamedTuple

from .intrinsics import (
    LANES,
    Row,
    count_true,
    load,
    load_packed,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat,
    store,
    store_packed,
    where,
)


class RowExtrema(NamedTuple):
    """The number of finite values in a row, and their minimum and maximum."""

    finite_count: float
    min_value: float
    max_value: float


def locate_segment(item: int, segment_length: int, width: int) -> tuple[int, int, int]:
    """Return the row, start and stop of work item `item`, for rows of `width` cut into segments."""
    segment_count = (width + segment_length - 1) // segment_length
    b = item // segment_count
    start = (item - b * segment_count) * segment_length
    return b, start, min(start + segment_length, width)


def compact_range(source: Row, keep_mask: Row, start: int, stop: int, out: Row, offset: int) -> int:
    """Copy `source[start:stop]` under `keep_mask` to `out[offset:]`; return the next offset."""
    for j in range(start, stop, LANES):
        mask = load(keep_mask, j, stop, False)
        store_packed(out, offset, mask, load(source, j, stop, 0.0))
        offset += count_true(mask)
    return offset


def fill_range(row: Row, start: int, stop: int, fill_value: float) -> None:
    for j in range(start, stop, LANES):
        store(row, j, stop, splat(fill_value))


def expand_range(source: Row, offset: int, keep_mask: Row, start: int, stop: int, out: Row) -> None:
    """Scatter `source[offset:]` to `out[start:stop]` under `keep_mask`, with NaN elsewhere."""
    for j in range(start, stop, LANES):
        mask = load(keep_mask, j, stop, False)
        store(out, j, stop, load_packed(source, offset, mask, nan))
        offset += count_true(mask)


def compute_row_extrema(row: Row, width: int) -> RowExtrema:
    """Return the extrema of `row[:width]`, in which excluded values are inf."""
    count, min_value, max_value = splat(0.0), splat(inf), splat(-inf)
    for j in range(0, width, LANES):
        value = load(row, j, width, inf)
        is_finite = value < inf
        count = where(is_finite, count + 1.0, count)
        min_value = minimum(value, min_value)
        max_value = maximum(where(is_finite, value, -inf), max_value)
    return RowExtrema(reduce_sum(count), reduce_min(min_value), reduce_max(max_value))


def count_around_pivot(row: Row, width: int, pivot: float) -> tuple[float, float, float]:
    """Return the count and the maximum of the values up to `pivot`, and the minimum of the rest."""
    count, max_below, min_above = splat(0.0), splat(-inf), splat(inf)
    for j in range(0, width, LANES):
        value = load(row, j, width, inf)
        is_below = value <= pivot
        count = where(is_below, count + 1.0, count)
        max_below = maximum(where(is_below, value, -inf), max_below)
        min_above = minimum(where(is_below, inf, value), min_above)
    return reduce_sum(count), reduce_max(max_below), reduce_min(min_above)


def compute_geometric_midpoint(low: float, high: float) -> float:
    """Return the signed geometric mean of `low` and `high`, or 0 if they enclose 0."""
    if low > 0.0:
        return sqrt(low) * sqrt(high)
    if high < 0.0:
        return -sqrt(-low) * sqrt(-high)
    return 0.0


def select_kth(row: Row, width: int, extrema: RowExtrema, rank: float) -> float:
    """Return the value of zero-based `rank` in `row[:width]`, or 0 if no value is finite.

    A half-integer rank gives the mean of two values. Counting passes narrow a bracket, so no data
    moves and no branch depends on a single value. The pivot is interpolated from the counts, which
    takes about six passes. After eight, every other pivot bisects the bracket's exponent or
    mantissa, which bounds the pass count on heavy-tailed data.
    """
    n, low_value, high_value = extrema
    if n == 0.0:
        return 0.0
    if rank >= n - 1.0:
        return high_value
    if rank <= 0.0:
        return low_value
    low_rank, stop_rank, pass_count = 0.0, n, 0  # the ranks of the values in the bracket
    while low_value < high_value:
        fraction = (rank + 0.25 - low_rank) / (stop_rank - low_rank - 1.0)
        pivot = low_value + (high_value - low_value) * min(fraction, 0.95)
        if pass_count >= 8 and pass_count & 1 == 0:
            pivot = compute_geometric_midpoint(low_value, high_value)
        if not (pivot >= low_value and pivot < high_value):
            pivot = low_value
        count, max_below, min_above = count_around_pivot(row, width, pivot)
        if count == rank + 0.5:
            return 0.5 * max_below + 0.5 * min_above
        if count == rank + 1.0:
            return max_below
        if count == rank:
            return min_above
        if count > rank:
            high_value, stop_rank = max_below, count
        else:
            low_value, low_rank = min_above, count
        pass_count += 1
    return low_value
