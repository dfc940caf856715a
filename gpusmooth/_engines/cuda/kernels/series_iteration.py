"""The robustness iterations of a series in shared memory; `RobustIteration` is their array form."""

from math import inf, nan
from typing import NamedTuple

from ...formulas.adaptive import (
    DISTANT_FILL_VALUE_RATIO,
    EXTREME_DISTANCE_FRACTION,
    FILL_VALUE_DISTANCE_RATIO,
    MAX_EXTRA_ITERATIONS,
    MIN_POINTS_PER_EXTREME,
    MIN_ZERO_RESIDUAL_FRACTION,
    get_convergence_factor,
    has_one_sided_extreme,
    is_fill_distance,
    is_point_fitted,
    is_unconverged,
    should_restart,
)
from ...formulas.robust import (
    FLOAT32_RESIDUAL_RTOL,
    FLOAT32_RESOLUTION,
    RESIDUAL_RTOL,
    compute_bisquare,
    compute_next_scale,
    exceeds_change_tolerance,
    has_many_zero_residuals,
)
from ...kernels.intrinsics import maximum
from .coordinates import USE_FLOAT32
from .histogram_selection import SelectionInput, load_value, select_by_histogram
from .intrinsics import int32, jit, value_dtype
from .series_input import SeriesInput, SeriesSummary, load_prior_weight
from .series_memory import SeriesMemory
from .thread_group import ThreadGroup, find_group_maximum, sum_over_group, synchronize_group

# The values of `IterationState.status`. Another pass runs only if it is below FINISHED.
ITERATING = 0  # after the next pass, the weights are updated unless the fit has converged
RESTARTED = 1  # as ITERATING, but the weights were reset, so the convergence test is skipped
LAST_PASS = 2  # the next pass gives the result
FINISHED = 3
UNSUPPORTED = 4  # the series needs the general path


class IterationRule(NamedTuple):
    iteration_count: int
    is_adaptive: bool


class IterationState(NamedTuple):
    status: int
    update_count: int  # of the weights, without a restart
    restart_count: int
    scale: float  # of the residuals that gave the weights


def count_residuals_up_to(group: ThreadGroup, residuals: SelectionInput, limit: float) -> int:
    count = 0
    for i in range(group.lane, residuals.length, group.size):
        count += int32(load_value(residuals, i) <= limit)
    return sum_over_group(group, count)


def estimate_scale(
    group: ThreadGroup, residuals: SelectionInput, y_scale: float, previous_scale: float,
    max_zero_fraction: float,
) -> float:  # fmt: skip
    """Return `compute_next_scale`, or NaN if this kernel's arithmetic cannot decide it."""
    n, tolerance = residuals.length, RESIDUAL_RTOL * y_scale
    zero_count = count_residuals_up_to(group, residuals, tolerance)
    high = 2.0 * previous_scale if previous_scale < inf else y_scale
    median, nonzero_median = 0.0, 0.0
    for index in jit.range(2, unroll=False):  # the median, and then that of the nonzero residuals
        value = select_by_histogram(group, residuals, n - 1 + index * zero_count, 0.0, high)
        median, nonzero_median = (value if index == 0 else median), (value if index == 1 else 0.0)
        has_many_zeros = has_many_zero_residuals(
            value_dtype(zero_count), value_dtype(n), max_zero_fraction
        )
        if zero_count == n or not (median <= tolerance or has_many_zeros):
            break
    is_resolved = median + nonzero_median >= 0.0  # false if a selection returned NaN
    if USE_FLOAT32:
        unresolved_count = value_dtype(
            count_residuals_up_to(group, residuals, FLOAT32_RESIDUAL_RTOL * y_scale)
        )
        is_resolved = is_resolved and median >= FLOAT32_RESOLUTION * y_scale
        is_resolved = is_resolved and not has_many_zero_residuals(
            unresolved_count, value_dtype(n), max_zero_fraction
        )
    scale = compute_next_scale(median, nonzero_median, tolerance, previous_scale)
    return scale if is_resolved else nan


def apply_extra_iteration_rules(
    group: ThreadGroup, series: SeriesInput, memory: SeriesMemory, summary: SeriesSummary,
    has_changed: bool,
) -> int:  # fmt: skip
    """Return the status of an unconverged series, and reset the weights if it is RESTARTED."""
    n, y, w = summary.point_count, memory.y, memory.w
    max_distance, next_distance = 0.0, 0.0
    for i in range(group.lane, n, group.size):
        max_distance = maximum(abs(y[i]), max_distance)
    max_distance = find_group_maximum(group, max_distance)
    extreme_count, fill_count, fitted_count, rejected_count = 0, 0, 0, 0
    for i in range(group.lane, n, group.size):
        extreme_count += int32(abs(y[i]) > EXTREME_DISTANCE_FRACTION * max_distance)
        if abs(y[i]) == max_distance:
            fill_count += 1
            fitted_count += int32(is_point_fitted(w[i], memory.points.fit[i], summary.y_scale))
        else:
            next_distance = maximum(abs(y[i]), next_distance)
            rejected_count += int32(w[i] == 0.0)
    next_distance = find_group_maximum(group, next_distance)
    fill_count = sum_over_group(group, fill_count)
    fitted_count = sum_over_group(group, fitted_count)
    has_fill = has_one_sided_extreme(summary.minimum, summary.median, summary.maximum)
    has_fill &= is_fill_distance(max_distance, next_distance, fill_count, FILL_VALUE_DISTANCE_RATIO)
    is_distant = is_fill_distance(max_distance, next_distance, fill_count, DISTANT_FILL_VALUE_RATIO)
    if has_fill & should_restart(fitted_count, is_distant, sum_over_group(group, rejected_count)):
        for i in range(group.lane, n, group.size):
            prior = value_dtype(load_prior_weight(series, int32(memory.columns[i])))
            w[i] = 0.0 if abs(y[i]) == max_distance else prior
        return RESTARTED
    has_few_extremes = MIN_POINTS_PER_EXTREME * sum_over_group(group, extreme_count) <= n
    return ITERATING if has_changed and has_few_extremes else LAST_PASS


def advance_iteration(
    group: ThreadGroup, series: SeriesInput, memory: SeriesMemory, summary: SeriesSummary,
    rule: IterationRule, state: IterationState, max_change: float,
) -> IterationState:  # fmt: skip
    """Return the state after a pass, and update the weights if another pass follows.

    `max_change` is the largest change of the fit at this thread's targets.
    """
    status, update_count, restart_count, scale = state
    if status == LAST_PASS:
        return IterationState(FINISHED, update_count, restart_count, scale)
    residuals = SelectionInput(memory.y, memory.points.fit, True, summary.point_count)
    max_zero_fraction = MIN_ZERO_RESIDUAL_FRACTION if rule.is_adaptive else 1.0
    scale = estimate_scale(group, residuals, summary.y_scale, scale, max_zero_fraction)
    extra_count = update_count + 1 - rule.iteration_count  # including this update
    can_extend, has_changed = rule.is_adaptive and rule.iteration_count >= 2, False
    if can_extend and extra_count >= 0:
        test_scale = scale * (
            1.0 if extra_count > 0 else get_convergence_factor(rule.iteration_count)
        )
        has_changed = exceeds_change_tolerance(
            find_group_maximum(group, max_change), 0.0, test_scale
        )
    if not scale > 0.0 or (extra_count > 0 and not has_changed and status != RESTARTED):
        status = FINISHED if scale == scale else UNSUPPORTED
        return IterationState(status, update_count, restart_count, scale)

    for i in range(group.lane, summary.point_count, group.size):
        prior = value_dtype(load_prior_weight(series, int32(memory.columns[i])))
        memory.w[i] = compute_bisquare(load_value(residuals, i), scale, prior)
    status = LAST_PASS if extra_count == 0 or extra_count == MAX_EXTRA_ITERATIONS else ITERATING
    if can_extend and extra_count == 0:
        min_y, median, max_y = summary.minimum, summary.median, summary.maximum
        if is_unconverged(int32(has_changed), scale, min_y, median, max_y):
            status = apply_extra_iteration_rules(group, series, memory, summary, has_changed)
    synchronize_group(group)
    return IterationState(
        status, update_count + 1, restart_count + int32(status == RESTARTED), scale
    )
