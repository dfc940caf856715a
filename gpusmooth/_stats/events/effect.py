"""The effect of events: their ratio to, and difference from, a baseline of the ordinary points.

The chunk's input `during` is 1 during the events, and its `at` is its x. So results are (B, N).
"""

import dataclasses
from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple, TypeVar

from ..._inputs.chunk import Chunk
from ..._lib.arrays import apply_nan_safe, get_namespace, row_dot, sqrt_grad_safe, use_device_of
from ..._lib.typing import Array
from ..formulas import clip_below
from ..gradients.robust_iteration import BackwardPass
from ..inference import noise
from ..inference.formulas import compute_sum_inflation
from ..inference.iid import WeightedFit
from ..inference.intervals import scale_nan_safe
from ..prepare.grid import GRID_INPUTS, GridFlags
from ..prepare.segments import Segments, find_ties
from ..prepare.series import PreparedSeries, SortedLayout
from ..robust.discrete import detect_discreteness
from ..robust.iteration import RobustIteration
from ..spec import PER_POINT, PER_SERIES, declare_statistic
from .baseline import BaselineMethod, estimate_bias, plan_mean_baseline
from .seasonal_baseline import SeasonalBaseline

MIN_COUNT_FOR_RATIO = 3  # in the window of a baseline of counts, for it to have a ratio
MIN_PHASE_DF = 4.0  # Student's t has no variance at 2 degrees of freedom
# In units of `y_scale`. A larger term would cost the other events precision in a cumulative sum.
MAX_CUMSUM_TERM = 1e4


class EffectArrays(NamedTuple):
    baseline: Array
    ratio: Array
    difference: Array


class EventTotals(NamedTuple):
    """The sum of each event's differences, repeated at each of its points."""

    total: Array
    stderr: Array
    dispersion: Array  # the variance that each unit of the effect adds; 0 except for counts
    residual_df: Array  # (B, 1)


R = TypeVar("R", EffectArrays, EventTotals)
SeasonSpec = tuple[int, GridFlags]  # the period in steps, and the layout of the points' grid


class Baseline(NamedTuple):
    """A fit to the ordinary points, for some rows of a chunk."""

    series: PreparedSeries  # deseasonalized
    seasonal: SeasonalBaseline | None
    row_mask: Array | None  # (B, 1): the rows that use this fit; None for the remaining rows


def _exclude_event_points(chunk: Chunk) -> PreparedSeries:
    """Return the series of the ordinary points, those outside the events, by NaN weights."""
    engine, xp, y = chunk.engine, chunk.engine.xp, chunk.to_floats(chunk.raw_arrays.y)
    is_event = chunk.inputs["during"] > 0.0
    prior = engine.arrays.scalar(1.0) if chunk.weights is None else chunk.weights.values
    raw_arrays = chunk.raw_arrays._replace(y=y, weights=xp.where(is_event, nan, prior))
    shared = chunk.shared._replace(weights=False)
    return PreparedSeries(dataclasses.replace(chunk, raw_arrays=raw_arrays, shared=shared))


def _find_event_segments(points: SortedLayout, is_event: Array) -> Segments:
    """Return the runs of x at which some point is in `is_event`, and the runs between them."""
    engine, xp = points.engine, points.engine.xp
    if ties := find_ties(points):
        is_event = ties.broadcast_sums(xp.astype(is_event, engine.value_dtype)) > 0.0
    last_column = xp.ones_like(is_event[:, :1])
    return Segments(engine, xp.concat([is_event[:, :-1] != is_event[:, 1:], last_column], axis=1))


def _compute_mean_event_length(series: PreparedSeries) -> Array:
    """Return the mean number of observed points in an event, (B, 1)."""
    engine, xp, chunk = series.engine, series.engine.xp, series.chunk
    is_event = series.targets.to_engine_order(chunk.inputs["during"], 0.0) > 0.0
    is_measured = is_event & xp.isfinite(series.targets.to_engine_order(chunk.y.values, nan))
    events = _find_event_segments(series.targets, is_event)
    event_lengths = events.compute_sums(xp.astype(is_measured, engine.value_dtype))
    point_count, event_count = (
        xp.astype(engine.rows.count_true(mask), engine.coord_dtype)
        for mask in (is_measured, event_lengths > 0.0)
    )
    return point_count / clip_below(event_count, 1.0)


def _plan_baselines(
    chunk: Chunk, method: BaselineMethod, season: SeasonSpec | None = None
) -> list[Baseline]:
    """Return the baselines whose results `_merge_results` combines."""

    def make_baseline(series: PreparedSeries, row_mask: Array | None, is_mean: bool) -> Baseline:
        if season is None:
            return Baseline(series, None, row_mask)
        seasonal_fit = SeasonalBaseline(series, *season, selects_form=is_mean)
        return Baseline(seasonal_fit.deseasonalize_series(), seasonal_fit, row_mask)

    series = _exclude_event_points(chunk)
    robust_fit = make_baseline(series, None, is_mean=False)
    if method == "robust":
        return [robust_fit]
    variants = plan_mean_baseline(
        series, method, _compute_mean_event_length(series), robust_fit.seasonal
    )
    return [make_baseline(*variant, is_mean=True) for variant in variants]


def _merge_results(
    chunk: Chunk, evaluate: Callable[[Chunk, Baseline], R], baselines: list[Baseline]
) -> R:
    """Return for each row the results of `evaluate` on the last baseline that selects it."""
    xp, results = chunk.engine.xp, evaluate(chunk, baselines[0])
    for baseline in baselines[1:]:
        field_pairs = zip(evaluate(chunk, baseline), results, strict=True)
        results = type(results)(*(xp.where(baseline.row_mask, *pair) for pair in field_pairs))
    return results


def _is_effectively_zero(series: PreparedSeries, curve: Array, step: Array) -> Array:
    """Return where the `curve` of sparse counts, with levels `step` apart, is effectively 0."""
    engine, prior, summary = series.engine, series.prior_weights, series.summary
    min_magnitude = (
        MIN_COUNT_FOR_RATIO * step * series.target_windows.compute_variance(prior, prior)
    )
    magnitude = engine.xp.where(summary.minimum < 0.0, abs(curve), curve)
    is_sparse = (step > 0.0) & engine.rows.any_per_row(summary.y == 0.0)
    return is_sparse & (magnitude < series.to_input_units(series.finalize_output(min_magnitude)))


def _compare_to_baseline(chunk: Chunk, series: PreparedSeries, curve: Array) -> EffectArrays:
    """Return the ratio and the difference of y and `curve` during events, and NaN elsewhere."""
    engine, xp, y = chunk.engine, chunk.engine.xp, chunk.to_floats(chunk.raw_arrays.y)
    is_measured = (chunk.inputs["during"] > 0.0) & xp.isfinite(y)
    if engine.uses_float32:
        magnitude = xp.where(is_measured, abs(curve), inf)
        engine.requirements.require_resolution(magnitude, 100 * series.y_scale)
    # A baseline that is 0 up to rounding errors would give a huge ratio of either sign.
    tolerance = series.to_input_units(engine.residual_rtol * series.y_scale)
    has_ratio = is_measured & (abs(curve) > tolerance)
    if chunk.model.has_adaptive_iterations and (discreteness := detect_discreteness(series)):
        has_ratio = has_ratio & ~_is_effectively_zero(series, curve, discreteness.step)
    ratio = xp.where(has_ratio, xp.where(has_ratio, y, 0.0) / xp.where(has_ratio, curve, 1.0), nan)
    return EffectArrays(curve, ratio, xp.where(is_measured, y - curve, nan))


def _evaluate_effect(chunk: Chunk, baseline: Baseline) -> EffectArrays:
    weights = RobustIteration(baseline.series).compute_final_weights()
    curve = RobustIteration(baseline.series).compute_curve(weights)
    curve = curve if baseline.seasonal is None else curve + baseline.seasonal.offsets
    return _compare_to_baseline(chunk, baseline.series, curve)


def _compute_effect_vjp(
    chunk: Chunk, cotangent: EffectArrays, method: BaselineMethod, season: None = None
) -> dict[str, Array]:
    """Return the gradient of y. The outliers, span and degree are piecewise constant in y."""
    xp, gradient = chunk.engine.xp, None
    for series, _, row_mask in _plan_baselines(chunk, method):
        backward_pass = BackwardPass(series)
        weights = backward_pass.tape.final_weights if series.model.it else series.prior_weights
        curve = RobustIteration(series).compute_curve(weights)
        _, ratio, difference = _compare_to_baseline(chunk, series, curve)
        is_undefined = xp.isnan(ratio)
        ratio_term = xp.where(is_undefined, 0.0, cotangent.ratio / curve)
        difference_term = xp.where(xp.isnan(difference), 0.0, cotangent.difference)
        grad_curve = cotangent.baseline - difference_term
        grad_curve = grad_curve - xp.where(is_undefined, 0.0, ratio_term * ratio)
        grad_pass = backward_pass.to_pass_cotangents(grad_curve)
        pending_cotangents = backward_pass.backpropagate_interpolated_curve(weights, grad_pass)
        if series.model.it:
            backward_pass.backpropagate_iterations(*pending_cotangents)
        grad_y = backward_pass.to_input_order(backward_pass.grad_y) + ratio_term + difference_term
        gradient = grad_y if gradient is None else xp.where(row_mask, grad_y, gradient)
    assert gradient is not None
    return {"y": gradient}


_COMMON_FIELDS = {
    "inputs": ("during",),
    "parameters": {"method": str, "season": lambda values: (values[0], GridFlags(*values[1]))},
}
# The rows of a seasonal baseline are phases, so a GPU cannot recompute one series by itself.
_SEASONAL_FIELDS = {"optional_inputs": GRID_INPUTS, "needs_exact_attempt": True, "vjp": None}
_EFFECT_OUTPUTS = dict.fromkeys(EffectArrays._fields, PER_POINT)
_TOTAL_OUTPUTS = dict.fromkeys(EventTotals._fields, PER_POINT) | {"residual_df": PER_SERIES}


@declare_statistic("event_effect", _EFFECT_OUTPUTS, vjp=_compute_effect_vjp, **_COMMON_FIELDS)
def compute_effect(
    chunk: Chunk, method: BaselineMethod, season: SeasonSpec | None = None
) -> EffectArrays:
    return _merge_results(chunk, _evaluate_effect, _plan_baselines(chunk, method, season))


@declare_statistic("event_totals", _TOTAL_OUTPUTS, **_COMMON_FIELDS)
def compute_totals(
    chunk: Chunk, method: BaselineMethod, season: SeasonSpec | None = None
) -> EventTotals:
    return _merge_results(chunk, _evaluate_totals, _plan_baselines(chunk, method, season))


compute_seasonal_effect = compute_effect.make_variant("seasonal_event_effect", **_SEASONAL_FIELDS)
compute_seasonal_totals = compute_totals.make_variant("seasonal_event_totals", **_SEASONAL_FIELDS)


def _estimate_dispersion(fit: WeightedFit, noise_model: noise.NoiseModel) -> Array:
    """Return the variance over the mean for counts, whose noise grows with them, and else 0."""
    series, engine, xp = fit.series, fit.series.engine, fit.series.engine.xp
    unit_weights = xp.astype(fit.weights > 0.0, engine.value_dtype)
    y = xp.where(unit_weights > 0.0, series.summary.y, 0.0)
    is_count_data = engine.rows.count_true((y < 0.0) | (y != xp.floor(y))) == 0
    y_sum = row_dot(unit_weights, y) / series.nonzero_y_scale
    variance_sum = row_dot(unit_weights, xp.where(unit_weights > 0.0, noise_model.variance, 0.0))
    return xp.where(is_count_data & (y_sum > 0.0), variance_sum / y_sum, 0.0)


def _evaluate_totals(chunk: Chunk, baseline: Baseline) -> EventTotals:
    """Return each event's total difference from `baseline`, with its standard error."""
    engine, xp, (series, seasonal_fit, row_mask) = chunk.engine, chunk.engine.xp, baseline
    y, is_event, dtype = series.chunk.raw_arrays.y, chunk.inputs["during"] > 0.0, engine.value_dtype
    fit = WeightedFit(series, RobustIteration(series).compute_final_weights())
    noise_model, y_scale = noise.fit_noise_model(fit), series.to_input_units(series.nonzero_y_scale)

    def to_target_order(array: Array) -> Array:
        return series.targets.to_engine_order(xp.astype(array, dtype), 0.0)

    is_event_target = to_target_order(is_event) > 0.0
    is_measured = to_target_order(is_event & xp.isfinite(y)) > 0.0
    curve = fit.iteration.compute_curve(fit.weights)
    residuals = y - curve
    fit_variance = noise.compute_fit_variance(series, noise_model)
    point_variance = noise.compute_point_variance(series, noise_model)
    if seasonal_fit is not None:
        residuals = residuals - seasonal_fit.offsets
        phase_stats = seasonal_fit.estimate_variance(
            residuals, series.points.to_input_order(fit.weights)
        )
        fit_variance = fit_variance * phase_stats.variance_correction
        point_variance = point_variance * phase_stats.variance_correction
        point_variance = point_variance * to_target_order(phase_stats.relative_variance)
        offset_variance = point_variance * to_target_order(phase_stats.leverage)
    difference = apply_nan_safe(lambda values: values / y_scale, to_target_order(residuals))
    if chunk.weights is not None:
        prior = to_target_order(chunk.weights.values) / series.typical_weight
        point_variance = point_variance / xp.where(prior > 0.0, prior, 1.0)
    events = _find_event_segments(series.targets, is_event_target)

    def sum_events(values: Array) -> Array:
        """Return the sum of `values` over each event's measured points, or NaN if any is NaN."""
        values = xp.where(is_measured, values, 0.0)
        is_small, is_missing = abs(values) < MAX_CUMSUM_TERM, ~xp.isfinite(values)
        sums = events.broadcast_sums(xp.where(is_small, values, 0.0))
        if engine.requirements.needs_slow_path(engine.rows.any_per_row(~is_small)):
            sums = sums + events.broadcast_sums(xp.where(is_small | is_missing, 0.0, values))
            sums = xp.where(events.broadcast_sums(xp.astype(is_missing, dtype)) > 0.0, nan, sums)
        return sums

    count, total = events.broadcast_sums(xp.astype(is_measured, dtype)), sum_events(difference)
    nonzero_count, rho = xp.where(count > 0.0, count, 1.0), noise_model.rho
    sum_inflation = compute_sum_inflation(rho, nonzero_count)
    dispersion = _estimate_dispersion(fit, noise_model) * sum_inflation
    noise_variance = abs(sum_events(point_variance)) * sum_inflation + dispersion * total
    noise_variance = clip_below(noise_variance, 0.0)
    # The baseline's errors are fully correlated within one event, and partly with its noise:
    # by all of its correlation beyond the event, or by half of that at an end of the series.
    outside_fraction = 1.0 - sum_inflation * (1.0 - rho) / (1.0 + rho)
    baseline_variance = sum_events(sqrt_grad_safe(fit_variance)) ** 2
    variance = noise_variance + baseline_variance * (1.0 - 1.5 * outside_fraction)
    if row_mask is not None:  # the quadratic fit with a selected span
        bias = to_target_order(estimate_bias(series, curve))
        variance = variance + sum_events(apply_nan_safe(lambda values: values / y_scale, bias)) ** 2
    if seasonal_fit is not None:  # the errors of the offsets cancel over a full cycle
        remainder = count - phase_stats.phase_count * xp.floor(count / phase_stats.phase_count)
        offset_factor = remainder * (1.0 - remainder / phase_stats.phase_count) / nonzero_count
        variance = variance + abs(sum_events(offset_variance)) * offset_factor
        # A short event's variance depends on the estimates of few phases. So multiply it by the
        # variance of Student's t with their degrees of freedom, over that with the series'.
        phase_df = sum_events(to_target_order(phase_stats.variance_df)) / nonzero_count
        event_precision, pooled_precision = (
            1.0 - 2.0 / clip_below(df, MIN_PHASE_DF)
            for df in (
                phase_df * xp.minimum(count, phase_stats.phase_count),
                noise_model.residual_df,
            )
        )
        variance = variance * clip_below(pooled_precision / event_precision, 1.0)
    min_variance, has_total = 0.5 * noise_variance, is_event_target & (count > 0.0)
    stderr = sqrt_grad_safe(xp.where(variance < min_variance, min_variance, variance))
    results = (xp.where(has_total, array * y_scale, nan) for array in (total, stderr, dispersion))
    total, stderr, dispersion = map(series.targets.to_input_order, results)
    return EventTotals(total, stderr, dispersion, noise_model.residual_df)


def compute_total_interval(totals: EventTotals, t: Array) -> tuple[Array, Array]:
    """Return Wilson's interval: the effects from which the total is at most `t` standard errors."""
    with use_device_of(t):
        shift = scale_nan_safe(totals.dispersion, 0.5 * t)
        center = totals.total + scale_nan_safe(shift, t)
        half_width = scale_nan_safe(get_namespace(t).hypot(totals.stderr, shift), t)
        return center - half_width, center + half_width
