"""The kernel that computes the whole robust fit of a series, from its input to its output.

A thread group keeps the series in shared memory. It sets `retry_mask` if the series needs the
general path: for the rules of tied values, for values out of range, or if float32 is not accurate.
"""

from math import inf, nan
from typing import NamedTuple

import numpy as np

from ...formulas.adaptive import compute_interpolation_weight, is_within_max_gap
from ...formulas.local_fit import (
    SUPPORT_EDGE,
    clamp_neighbor_count,
    compute_neighbor_count,
    make_derivative_vector,
)
from ...kernels.intrinsics import OutIntegers, OutReals, Reals, Row, get_row, maximum
from ...kernels.search import bisect_row, compute_neighbor_distances
from .intrinsics import call_in_float64, get_row_count, get_width, int32
from .local_fit import FitParams
from .search import WindowSearch, find_window
from .series_input import (
    ACTIVE_POINTS,
    FINITE_TARGETS,
    OBSERVED_POINTS,
    SeriesInput,
    SeriesSummary,
    center_series,
    has_unusable_weights,
    is_safe_magnitude,
    load_coordinates,
    load_key,
    load_values,
    may_be_discrete,
    summarize_values,
)
from .series_iteration import (
    FINISHED,
    ITERATING,
    LAST_PASS,
    UNSUPPORTED,
    IterationRule,
    IterationState,
    advance_iteration,
)
from .series_memory import SeriesMemory, allocate_series
from .series_pass import InfluenceOutput, PassPlan, TilingRule, plan_pass, run_pass
from .thread_group import ThreadGroup, locate_group, sum_over_group, synchronize_group
from .weighted_pass import Float64Array, Float64Scalar, OutFlags

SPAN_KINDS = "frac", "neighbors", "bandwidth"
FRAC_SPAN, NEIGHBORS_SPAN, BANDWIDTH_SPAN = range(3)
MIN_NEIGHBOR_COUNT = 2.0


class TargetRule(NamedTuple):
    """The fields of `SeriesJob` for separate targets."""

    interpolates_gaps: bool
    extrapolates: bool
    max_gap: float


def make_window_search(x: Row, n: int, span: float, span_kind: int) -> WindowSearch:
    if span_kind == FRAC_SPAN:
        span = compute_neighbor_count(span, 1.0 * n, MIN_NEIGHBOR_COUNT, 0.0)
    elif span_kind == NEIGHBORS_SPAN:
        span = clamp_neighbor_count(span, 1.0 * n, MIN_NEIGHBOR_COUNT)
    return WindowSearch(x, n, span, span_kind == BANDWIDTH_SPAN, SUPPORT_EDGE)


def finalize_target(
    search: WindowSearch, rule: TargetRule, point_fit: Row, target: float, value: float
) -> float:
    """Return `value` interpolated across a long gap, or NaN if the `rule` excludes `target`."""
    x, n = search.x, search.point_count
    index = bisect_row(x, 0, n, 0.0, target, True)
    left_distance, right_distance = compute_neighbor_distances(x, n, index, target)
    if not is_within_max_gap(left_distance, right_distance, rule.max_gap / SUPPORT_EDGE):
        return nan
    if not rule.extrapolates and (target < x[0] or target > x[n - 1]):
        return nan
    if rule.interpolates_gaps:
        radius = find_window(search, target, index)[0]
        line_weight = compute_interpolation_weight(left_distance, right_distance, radius)
        if line_weight > 0.0:
            fraction = left_distance / (left_distance + right_distance)
            line = point_fit[index - 1] * (1.0 - fraction) + point_fit[index] * fraction
            return (1.0 - line_weight) * value + line_weight * line
    return value


def store_targets(
    group: ThreadGroup, memory: SeriesMemory, search: WindowSearch, rule: TargetRule, count: int,
    center: float, curve: Row, start: int,
) -> int:  # fmt: skip
    """Write the fit at `count` separate targets to `curve`, whose columns begin at `start`.

    Returns the number of this thread's targets whose window has points, but no weight.
    """
    targets, unweighted_count = memory.separate_targets, 0
    for i in range(group.lane, count, group.size):
        value = np.float64(targets.fit[i])
        has_points = memory.bounds[2 * i] < memory.bounds[2 * i + 1]
        unweighted_count += int32(value != value and has_points)
        value = call_in_float64(
            finalize_target, search, rule, memory.points.fit, targets.x[i], value
        )
        curve[start + memory.columns[i]] = value + center
    synchronize_group(group)
    return unweighted_count


def store_points(
    group: ThreadGroup, columns: Row, values: Row, n: int, offset: float, out: Row
) -> None:
    """Write `values` plus `offset` to their input `columns` of the row `out`."""
    for i in range(group.lane, n, group.size):
        out[columns[i]] = values[i] + offset


def fill_outputs(
    group: ThreadGroup, series: SeriesInput, missing_value: float, curve: Row, final_weights: Row
) -> None:
    """Write `missing_value` to the series' outputs, and a weight of 0 to each observed point."""
    for column in range(group.lane, get_width(curve), group.size):
        curve[series.row][column] = missing_value
    if get_row_count(final_weights) > 0:
        for column in range(group.lane, get_width(final_weights), group.size):
            is_observed = abs(load_key(series, OBSERVED_POINTS, column)) < inf
            final_weights[series.row][column] = 0.0 if is_observed else missing_value


def fit_series_kernel(
    group_size: int,  # this and the next are as in `MemorySizes`
    record_length: int,
    tile_ratio: float,  # this and the next are as in `TilingRule`
    max_direct_points: int,
    x: Float64Array,  # the arguments up to `max_gap` are the fields of `SeriesJob`
    y: Reals,
    weights: Float64Array,  # no rows if there are none, like `at` and the summary
    at: Float64Array,
    spans: Float64Array,
    span_kind: int,  # its index in SPAN_KINDS
    iteration_count: int,
    has_adaptive_iterations: bool,
    minima: Reals, medians: Reals, maxima: Reals, y_scales: Reals,
    interpolates_gaps: bool,
    extrapolates: bool,
    max_gap: Float64Scalar,
    curve: OutReals,
    final_weights: OutReals,  # this and `iterations` have no rows if they are not needed
    iterations: OutIntegers,
    retry_mask: OutFlags,  # (B, 1)
) -> None:  # fmt: skip
    """Fit one series in each thread group."""
    row, index_in_block, lane = locate_group(group_size)
    if row >= get_row_count(curve):
        return
    capacity, is_prepared, has_at = get_width(y), get_row_count(medians) > 0, get_row_count(at) > 0
    may_have_targets = has_at or (get_row_count(weights) > 0 and not is_prepared)
    group, memory = allocate_series(
        index_in_block, lane, group_size, capacity, may_have_targets, record_length
    )
    series, targets = SeriesInput(row, x, y, weights, at), memory.points
    n = load_coordinates(group, series, ACTIVE_POINTS, 0, get_width(y), targets.x, memory.columns)
    has_targets = has_at or (may_have_targets and n < get_width(y))
    if n < get_width(y) or has_at:
        fill_outputs(group, series, 0.0 if is_prepared else nan, curve, final_weights)
    state = IterationState(ITERATING if iteration_count > 0 else LAST_PASS, 0, 0, inf)
    is_supported = not has_unusable_weights(group, series)
    if n > 0 and is_supported:
        mean_weight, center = load_values(group, series, memory, n), 0.0
        if is_prepared:
            summary = SeriesSummary(
                n, minima[row][0], medians[row][0], maxima[row][0], y_scales[row][0]
            )
        else:
            summary = summarize_values(group, memory.y, n)
            if has_adaptive_iterations:
                is_supported = not may_be_discrete(group, memory.y, summary)
            center = summary.median
            center_series(group, memory.y, summary)
        is_supported &= is_safe_magnitude(maximum(-summary.minimum, summary.maximum))
        is_supported &= summary.y_scale >= 0.0
        search = call_in_float64(
            make_window_search, targets.x, n, get_row(spans, row)[0], span_kind
        )
        params = FitParams(make_derivative_vector(0), summary.y_scale, mean_weight)
        rule = IterationRule(iteration_count, has_adaptive_iterations)
        tiling_rule = TilingRule(tile_ratio, max_direct_points)
        no_influences = InfluenceOutput(curve, -1)
        target_rule = TargetRule(interpolates_gaps, extrapolates, max_gap)

        # Each loop iteration runs one pass, so that `run_pass` is inlined only once. The passes at
        # the points come first, while `start` < 0. Then one follows for each `capacity` columns of
        # separate targets.
        plan, count, start, failure_count = PassPlan(0, False, 0), n, -capacity, 0
        while is_supported:
            if count > 0:
                if plan.target_count == 0:
                    plan = plan_pass(group, memory, search, targets, count, start < 0, tiling_rule)
                max_change, is_accurate = run_pass(
                    group, memory, search, targets, plan, params, no_influences
                )
                failure_count += int32(not is_accurate)
                if start >= 0:
                    unweighted_count = store_targets(
                        group, memory, search, target_rule, count, center, curve[row], start
                    )
                    failure_count += unweighted_count if state.update_count > 0 else 0
                else:
                    state = advance_iteration(
                        group, series, memory, summary, rule, state, max_change
                    )
                    if state.status < FINISHED:
                        continue
                    if not has_targets:
                        store_points(group, memory.columns, targets.fit, n, center, curve[row])
                    if get_row_count(final_weights) > 0:
                        store_points(group, memory.columns, memory.w, n, 0.0, final_weights[row])
            start += capacity
            if not has_targets or start >= get_width(curve):
                break
            kind = FINITE_TARGETS if has_at else OBSERVED_POINTS
            stop = min(start + capacity, get_width(curve))
            targets, plan = memory.separate_targets, PassPlan(0, False, 0)
            count = load_coordinates(group, series, kind, start, stop, targets.x, memory.columns)
        is_supported &= sum_over_group(group, failure_count) == 0 and state.status != UNSUPPORTED
    if lane == 0:
        retry_mask[row][0] = not is_supported
        if get_row_count(iterations) > 0:
            iterations[row][0] = state.update_count + state.restart_count
