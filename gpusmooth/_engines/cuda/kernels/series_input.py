"""Loading one series into shared memory: missing values, the sort by x, and the summary of y."""

from math import inf
from typing import NamedTuple

import numpy as np

from ...formulas.adaptive import MAX_DISCRETE_LEVELS, MIN_TIE_FRACTION, clip_value, is_frequent
from ...formulas.robust import compute_y_scale, equals_either
from ...kernels.intrinsics import Row, get_row, maximum
from .compaction import MAX_SAFE_MAGNITUDE
from .coordinates import USE_FLOAT32
from .histogram_selection import (
    BINS_PER_THREAD,
    SelectionInput,
    fill_histogram,
    make_binning,
    select_by_histogram,
)
from .intrinsics import get_row_count, get_width, int32, jit, log, unroll_range, value_dtype
from .selection import get_summary_rank
from .series_memory import SeriesMemory
from .thread_group import (
    ThreadGroup,
    divide_range,
    find_group_maximum,
    reduce_over_group,
    scan_over_group,
    sort_with_indices,
    sum_over_group,
    synchronize_group,
)

MAX_FLOAT64_MAGNITUDE = 2.0**600  # of y, up to which no sum overflows
# The columns that `load_coordinates` selects: those with a positive weight, those that are not
# missing, or those of the finite entries of `at`.
ACTIVE_POINTS, OBSERVED_POINTS, FINITE_TARGETS = 0, 1, 2


class SeriesInput(NamedTuple):
    """The arrays of a launch, and the row of this series. `weights` and `at` may have no rows."""

    row: int
    x: Row
    y: Row
    weights: Row
    at: Row


class SeriesSummary(NamedTuple):
    """The statistics of `RowSummary` for one series. `y_scale` is NaN if a selection failed."""

    point_count: int
    minimum: float
    median: float
    maximum: float
    y_scale: float


def load_prior_weight(series: SeriesInput, column: int) -> float:
    if get_row_count(series.weights) == 0:
        return np.float64(1.0)
    return get_row(series.weights, series.row)[column]


def load_key(series: SeriesInput, kind: int, column: int) -> float:
    """Return the coordinate at `column`. It is finite only if the column is of `kind`."""
    if kind == FINITE_TARGETS:
        return get_row(series.at, series.row)[column]
    x, weight = get_row(series.x, series.row)[column], load_prior_weight(series, column)
    has_weight = (weight > 0.0) | ((weight == 0.0) & (kind == OBSERVED_POINTS))
    return x if has_weight & (abs(get_row(series.y, series.row)[column]) < inf) else np.float64(inf)


def load_coordinates(
    group: ThreadGroup, series: SeriesInput, kind: int, start: int, stop: int, x: Row, columns: Row
) -> int:
    """Sort the coordinates of `kind` in the columns [start, stop) into `x`; return their count.

    `columns` gets the column of each, relative to `start`.
    """
    (run_start, run_stop), count = divide_range(group, stop - start), 0
    for column in range(start + run_start, start + run_stop):
        count += int32(abs(load_key(series, kind, column)) < inf)
    i, count = scan_over_group(group, count)
    for column in range(start + run_start, start + run_stop):
        key = load_key(series, kind, column)
        if abs(key) < inf:
            x[i], columns[i] = key, column - start
            i += 1
    synchronize_group(group)
    descent_count = 0
    for i in range(group.lane + 1, count, group.size):
        descent_count += int32(x[i] < x[i - 1])
    if sum_over_group(group, descent_count) > 0:
        sort_with_indices(x, columns, count, group.lane, group.size)
    return count


def is_safe_magnitude(magnitude: float) -> bool:
    """Return whether the sums of values or of weights of this `magnitude` stay in range."""
    if USE_FLOAT32:
        is_tiny = (magnitude > 0.0) & (magnitude < 1.0 / MAX_SAFE_MAGNITUDE)
        is_safe = (magnitude <= MAX_SAFE_MAGNITUDE) & (not is_tiny)
    else:
        is_safe = magnitude < MAX_FLOAT64_MAGNITUDE
    return is_safe


def has_unusable_weights(group: ThreadGroup, series: SeriesInput) -> bool:
    """Return whether a weight is negative or out of range. NaN marks a missing point."""
    if get_row_count(series.weights) == 0:
        return False
    count = 0
    for column in range(group.lane, get_width(series.weights), group.size):
        weight = load_prior_weight(series, column)
        count += int32((weight == weight) & ((weight < 0.0) | (not is_safe_magnitude(weight))))
    return sum_over_group(group, count) > 0


def load_values(group: ThreadGroup, series: SeriesInput, memory: SeriesMemory, n: int) -> float:
    """Load y and the prior weights of the `n` sorted points, and return the mean weight.

    The mean is valid only in float32, whose accuracy check is its only reader.
    """
    total_weight = 0.0
    for i in unroll_range(group.lane, n, group.size, 4):
        memory.y[i] = get_row(series.y, series.row)[memory.columns[i]]
        memory.w[i] = load_prior_weight(series, int32(memory.columns[i]))
        total_weight += memory.w[i]
    if USE_FLOAT32:
        total_weight = reduce_over_group(group, group.reals, total_weight, True)
    synchronize_group(group)
    return total_weight / value_dtype(n)


def summarize_values(group: ThreadGroup, y: Row, n: int) -> SeriesSummary:
    negated_min_y, max_y = -inf, -inf
    for i in range(group.lane, n, group.size):
        negated_min_y, max_y = maximum(-y[i], negated_min_y), maximum(y[i], max_y)
    min_y, max_y = -find_group_maximum(group, negated_min_y), find_group_maximum(group, max_y)
    values, q1, median, q3, low, high = SelectionInput(y, y, False, n), 0.0, 0.0, 0.0, min_y, max_y
    for index in jit.range(3, unroll=False):  # each result shifts through median, q3 and q1
        rank = get_summary_rank(n, index)
        q1, q3, median = q3, median, select_by_histogram(group, values, 2 * rank, low, high)
        low, high = (median if index == 0 else low), (median if index == 1 else high)
    y_scale = compute_y_scale(min_y, q1, q3, max_y) + 0.0 * (q1 + q3 + median)  # NaN if one failed
    return SeriesSummary(n, min_y, median, max_y, y_scale)


def count_equal_values(group: ThreadGroup, y: Row, n: int, a: float, b: float) -> float:
    count = 0
    for i in range(group.lane, n, group.size):
        count += int32(equals_either(y[i], a, b))
    return value_dtype(sum_over_group(group, count))


def may_be_discrete(group: ThreadGroup, y: Row, summary: SeriesSummary) -> bool:
    """Return False if no rule of `it=None` for tied values applies to the series.

    Ties in finely rounded values do not matter. The entropy of a histogram is a lower bound on
    that of the distinct values, whose exponential is their effective number.
    """
    n, min_y, median, max_y, _ = summary
    tie_count = count_equal_values(group, y, n, median, clip_value(0.0, min_y, max_y))
    if not is_frequent(tie_count, value_dtype(n), MIN_TIE_FRACTION):
        return False
    if is_frequent(count_equal_values(group, y, n, 0.0, 0.0), value_dtype(n), MIN_TIE_FRACTION):
        return True
    fill_histogram(group, SelectionInput(y, y, False, n), make_binning(group, min_y, max_y))
    entropy = 0.0
    for index in range(group.lane, BINS_PER_THREAD * group.size, group.size):
        fraction = value_dtype(group.histogram[index]) / value_dtype(n)
        entropy -= fraction * log(fraction) if fraction > 0.0 else 0.0
    return reduce_over_group(group, group.reals, entropy, True) < log(1.001 * MAX_DISCRETE_LEVELS)


def center_series(group: ThreadGroup, y: Row, summary: SeriesSummary) -> None:
    for i in range(group.lane, summary.point_count, group.size):
        y[i] -= summary.median
    synchronize_group(group)
