"""Kernels for order statistics, with one thread group for each row; see the methods of `RowOps`.

`values` is (B, N), `widths` (B, 1) and `doubled_ranks` (B, R). A warp refines a histogram of its
row, and a block uses `select_kth`. One group is too slow for a very long row, so there
`bracket_ranks_kernel` brackets each rank from a sample, `filter_by_bracket_kernel` collects the
values in each bracket on the entire GPU, and `select_filtered_kernel` selects.
"""

from math import inf, sqrt

from ...formulas.robust import (
    FLOAT32_RESIDUAL_RTOL,
    center_values,
    compute_next_scale,
    compute_y_scale,
    get_quartile_rank,
    has_many_zero_residuals,
)
from ...kernels.intrinsics import (
    LANES,
    Indices,
    Integers,
    OutIndices,
    OutIntegers,
    OutReals,
    Reals,
    Row,
    reduce_sum,
)
from ...kernels.rows import (
    RowExtrema,
    compute_row_extrema,
    count_around_pivot,
    locate_segment,
    select_kth,
)
from .coordinates import USE_FLOAT32
from .histogram_selection import (
    BINS_PER_THREAD,
    SELECTED_VALUE_COUNT,
    SELECTION_FIELD_COUNT,
    SelectionInput,
    select_by_histogram,
)
from .intrinsics import (
    LOG2_WARP_SIZE,
    WARP_SIZE,
    get_group_index,
    get_lane_index,
    get_row,
    get_row_count,
    get_thread_index,
    get_width,
    int32,
    jit,
    maximum,
    minimum,
    shuffle_xor,
    value_dtype,
)
from .thread_group import ThreadGroup

ROW_WARPS_PER_BLOCK = 4  # must equal `launcher.MIN_BLOCK_SIZE` / WARP_SIZE


def estimate_central_range(row: Row, width: int) -> tuple[float, float]:
    """Return two values near the quartiles of `row[:width]`, from a sample that resists outliers.

    They are the largest minimum and the smallest maximum of four interleaved groups of lanes.
    """
    column = get_lane_index() * max(width >> LOG2_WARP_SIZE, 1)
    low = row[column] if column < width else inf
    high = low if low < inf else -inf
    for bit in jit.range(2, LOG2_WARP_SIZE, unroll=True):
        low, high = minimum(low, shuffle_xor(low, bit)), maximum(high, shuffle_xor(high, bit))
    for bit in jit.range(2, unroll=True):
        low, high = maximum(low, shuffle_xor(low, bit)), minimum(high, shuffle_xor(high, bit))
    return low, high


def allocate_warp_group() -> ThreadGroup:
    """Return this warp as a `ThreadGroup`, with its scratch memory."""
    warp = get_thread_index() >> LOG2_WARP_SIZE
    reals = jit.shared_memory(value_dtype, ROW_WARPS_PER_BLOCK * (WARP_SIZE + SELECTED_VALUE_COUNT))
    integers = jit.shared_memory(int32, ROW_WARPS_PER_BLOCK * (WARP_SIZE + SELECTION_FIELD_COUNT))
    histograms = jit.shared_memory(int32, ROW_WARPS_PER_BLOCK * WARP_SIZE * BINS_PER_THREAD)
    return ThreadGroup(
        get_lane_index(),
        WARP_SIZE,
        reals + warp * (WARP_SIZE + SELECTED_VALUE_COUNT),
        integers + warp * (WARP_SIZE + SELECTION_FIELD_COUNT),
        histograms + warp * WARP_SIZE * BINS_PER_THREAD,
    )


def select_in_row(row: Row, width: int, extrema: RowExtrema, doubled_rank: int) -> float:
    """Return the value of rank `doubled_rank` / 2 in `row[:width]`, or 0 if no value is finite."""
    count, min_value, max_value = extrema
    if LANES == WARP_SIZE:
        is_interior_rank = doubled_rank > 0 and doubled_rank < 2 * int32(count) - 2
        if is_interior_rank and max_value - min_value < inf:
            jit.syncwarp()  # a row function has just written the row
            low, high = estimate_central_range(row, width)
            low, high = low - (high - low), high + (high - low)
            if not (low < high and high - low < inf):
                low, high = min_value, max_value
            values = SelectionInput(row, row, False, width)
            value = select_by_histogram(allocate_warp_group(), values, doubled_rank, low, high)
            if value == value:
                return value
    return select_kth(row, width, extrema, value_dtype(0.5 * doubled_rank))


def select_rank(row: Row, width: int, doubled_rank: int) -> float:
    """Return `select_in_row` for a row whose extrema are not known."""
    return select_in_row(row, width, compute_row_extrema(row, width), int32(doubled_rank))


def select_ranks_kernel(
    values: Reals, widths: Integers, doubled_ranks: Integers, out: OutReals
) -> None:
    """Write the value of rank `doubled_ranks` / 2 among the first `widths` of each row to `out`."""
    row = get_group_index()
    if row < get_row_count(out):
        width = int32(get_row(widths, row)[0])
        extrema = compute_row_extrema(values[row], width)
        for i in range(get_width(out)):
            doubled_rank = int32(get_row(doubled_ranks, row)[i])
            value = select_in_row(values[row], width, extrema, doubled_rank)
            if get_lane_index() == 0:
                out[row][i] = value


def get_summary_rank(n: int, index: int) -> int:
    """Return the rank among n values of the lower quartile, the upper one, or the lower median."""
    quartile_rank, max_rank = get_quartile_rank(n), max(n - 1, 0)
    if index == 2:
        return max_rank >> 1
    return quartile_rank if index == 0 else max_rank - quartile_rank


def summarize_rows_kernel(
    values: Reals,
    widths: Integers,
    prior: Reals,  # read only for `centered`
    statistics: OutReals,  # (6, B): minimum, median, maximum, range, y_scale and nonzero_y_scale
    max_ranks: OutIntegers,  # (B, 1)
    centered: OutReals,  # (B, N), or no rows
) -> None:
    """Compute the fields of `RowSummary`, and the result of its `subtract_median`."""
    row = get_group_index()
    if row < get_row_count(values):
        width = int32(get_row(widths, row)[0])
        extrema = compute_row_extrema(values[row], width)
        count, min_value, max_value = extrema
        lower_quartile, median, upper_quartile = 0.0, 0.0, 0.0
        for index in jit.range(3, unroll=False):
            rank = get_summary_rank(int32(count), index)
            value = select_in_row(values[row], width, extrema, 2 * rank)
            lower_quartile, upper_quartile, median = upper_quartile, median, value
        if count == 0.0:
            min_value, max_value = 0.0, 0.0
        y_scale = compute_y_scale(min_value, lower_quartile, upper_quartile, max_value)
        if get_lane_index() == 0:
            statistics[0][row], statistics[1][row] = min_value, median
            statistics[2][row], statistics[3][row] = max_value, max_value - min_value
            statistics[4][row], statistics[5][row] = y_scale, y_scale if y_scale > 0.0 else 1.0
            max_ranks[row][0] = max(int32(count) - 1, 0)
        if get_row_count(centered) > 0:
            row_values, row_prior, row_out = values[row], get_row(prior, row), centered[row]
            for j in range(get_lane_index(), get_width(values), LANES):
                row_out[j] = center_values(row_values[j], median, row_prior[j])


def compute_residual_scale_kernel(
    values: Reals,  # the absolute residuals
    widths: Integers,
    y_scales: Reals,  # (B, 1), like all later arrays
    residual_rtol: float,
    max_zero_fraction: float,
    previous_scales: Reals,  # no rows before the first iteration
    scales: OutReals,
    medians: OutReals,  # 0 where float32 cannot tell which residuals are rounding error
) -> None:
    """Compute each row's next scale. Residuals up to `residual_rtol` × y_scale count as zero."""
    row = get_group_index()
    if row < get_row_count(values):
        residuals, width = values[row], int32(get_row(widths, row)[0])
        extrema, tolerance = compute_row_extrema(residuals, width), residual_rtol * y_scales[row][0]
        count, nonzero_median = extrema.finite_count, 0.0
        median = select_in_row(residuals, width, extrema, int32(count) - 1)
        if extrema.min_value <= tolerance and extrema.max_value > tolerance:
            zero_count, _, _ = count_around_pivot(residuals, width, tolerance)
            if median <= tolerance or has_many_zero_residuals(zero_count, count, max_zero_fraction):
                rank = 0.5 * (count - 1.0 + zero_count)
                nonzero_median = select_kth(residuals, width, extrema, rank)
        previous_scale = previous_scales[row][0] if get_row_count(previous_scales) > 0 else inf
        scale = compute_next_scale(median, nonzero_median, tolerance, previous_scale)
        if USE_FLOAT32:
            tolerance = FLOAT32_RESIDUAL_RTOL * y_scales[row][0]
            if extrema.min_value <= tolerance:
                unresolved_count, _, _ = count_around_pivot(residuals, width, tolerance)
                if has_many_zero_residuals(unresolved_count, count, max_zero_fraction):
                    median = 0.0
        if get_lane_index() == 0:
            scales[row][0], medians[row][0] = scale, median


def bracket_ranks_kernel(sample: Reals, step: int, doubled_ranks: Integers, out: OutReals) -> None:
    """Write two bounds for each rank to `out`, (B, 2 × R), from `sample` = `values[:, ::step]`."""
    row, i = get_group_index() // get_width(out), get_group_index() % get_width(out)
    extrema = compute_row_extrema(sample[row], get_width(sample))
    expected_rank, sign = 0.5 * get_row(doubled_ranks, row)[i >> 1] / step, 2.0 * (i & 1) - 1.0
    margin = 4.0 * sqrt(expected_rank) + 4.0  # four standard deviations
    rank, bound = value_dtype(int32(expected_rank + sign * margin)), sign * inf
    if rank > 0.0 and rank < extrema.finite_count - 1.0:
        bound = select_kth(sample[row], get_width(sample), extrema, rank)
    if get_lane_index() == 0:
        out[row][i] = bound


def filter_by_bracket_kernel(
    segment_length: int,
    values: Reals,
    brackets: Reals,  # from `bracket_ranks_kernel`
    counts: OutIndices,  # (B, 2 × R), initially 0: the values below each bracket, and in it
    candidates: OutReals,  # (B × R, capacity): the values in each bracket, in any order
) -> None:
    """Count the `values` below each bracket, and copy those inside it to `candidates`."""
    row, start, stop = locate_segment(get_group_index(), segment_length, get_width(values))
    rank_count = get_width(brackets) >> 1
    for i in range(rank_count):
        lower_bound, upper_bound, below_count = brackets[row][2 * i], brackets[row][2 * i + 1], 0.0
        for j in range(start + get_lane_index(), stop, LANES):
            value = values[row][j]
            if value < lower_bound:
                below_count += 1.0
            elif value <= upper_bound and value < inf:
                index = jit.atomic_add(counts[row], 2 * i + 1, 1)
                if index < get_width(candidates):
                    candidates[row * rank_count + i][index] = value
        below_count = reduce_sum(below_count)
        if get_lane_index() == 0:
            jit.atomic_add(counts[row], 2 * i, int32(below_count))


def select_filtered_kernel(
    values: Reals, doubled_ranks: Integers, counts: Indices, candidates: Reals, out: OutReals
) -> None:
    """Select each rank from `candidates`, or from `values` if its bracket missed or overflowed."""
    row, i = get_group_index() // get_width(out), get_group_index() % get_width(out)
    below_count, count = counts[row][2 * i], counts[row][2 * i + 1]
    row_values, width, rank = values[row], get_width(values), 0.5 * get_row(doubled_ranks, row)[i]
    if rank >= below_count and rank <= below_count + count - 1 and count <= get_width(candidates):
        row_values, width, rank = candidates[get_group_index()], count, rank - below_count
    value = select_kth(row_values, width, compute_row_extrema(row_values, width), rank)
    if get_lane_index() == 0:
        out[row][i] = value
