"""The baseline of events: which ordinary (non-event) points it uses, and its span and degree.

An event's total is a sum, so its baseline must be a mean. A robust fit follows the mode of skewed
values. With `it=None`, robust fits therefore only find the gross errors, and the baseline is the
least-squares fit to the other points.
"""

import dataclasses
from typing import Literal, NamedTuple

from ..._engines.formulas.adaptive import clip_value
from ..._lib.arrays import apply_nan_safe, safe_divide, take_rows
from ..._lib.typing import Array
from ..formulas import clip_below
from ..prepare.series import PreparedSeries, exclude_points, exclude_rare_points, replace_model
from ..robust.gross_errors import find_outliers, find_repeated_fill_values, make_pilot_series
from ..robust.iteration import RobustIteration
from ..span_selection import criteria
from ..span_selection.trials import make_row_vector
from .seasonal_baseline import SeasonalBaseline, subtract_offsets

# "robust" is `lowess` itself. The others are least squares, with the call's span and degree, with
# a selected span, or with a selected span and degree.
BaselineMethod = Literal["robust", "mean", "select_span", "select_span_and_degree"]

DEFAULT_FRAC = criteria.DEFAULT_CANDIDATES[-2]
MIN_NEIGHBORS = 16.0  # of a selected span; a narrower one would follow the days of the week
# A cycle of more points than a week has, such as twelve months, lowers that to 0.7 of its period.
MIN_SMOOTH_PERIOD, NEIGHBORS_PER_PERIOD = 9.0, 0.7
NEIGHBORS_PER_EVENT_POINT = 2.0  # a window also has this many times the events' mean length
UNDERSMOOTHING_FACTOR = 0.75  # times the span of minimum error, whose bias would shift the interval
EXTRA_DF_PENALTY = 1.0  # on top of AICc's 2, since a narrow span of pure noise biases the ratio
BIAS_SPAN_FACTOR = 1.5  # of the span, for the second fit from which `estimate_bias` extrapolates


class BaselineVariant(NamedTuple):
    """The series under one degree, and the rows that take their results from it."""

    series: PreparedSeries
    row_mask: Array | None  # (B, 1); None for the remaining rows


def _select_spans(series: PreparedSeries, degree: int, event_length: Array) -> tuple[Array, Array]:
    """Return each row's `frac` at this `degree`, and whether that outscores the default."""
    engine, xp = series.engine, series.engine.xp
    candidates = criteria.make_default_candidates(series.y.shape[1])[::-1]
    pass_spec = series.model.pass_spec._replace(degree=degree)
    evaluator = criteria.SpanEvaluator(series, "aicc")
    candidate_specs = [(frac, pass_spec) for frac in candidates]
    trial = evaluator.run_trials([(DEFAULT_FRAC, None), *candidate_specs])
    fracs = make_row_vector(engine, [DEFAULT_FRAC, *candidates])
    point_count = xp.where(series.point_count > 0, series.point_count, 1)
    point_count = xp.astype(point_count, engine.coord_dtype)
    cycle_count, cycle_variance = evaluator.periodic_component
    period = point_count / xp.astype(clip_below(cycle_count, 1.0), engine.coord_dtype)
    min_neighbors = clip_value(NEIGHBORS_PER_PERIOD * period, 0.0, MIN_NEIGHBORS)
    is_smooth_cycle = (cycle_variance > 0.0) & (period > MIN_SMOOTH_PERIOD)
    min_neighbors = xp.where(is_smooth_cycle, min_neighbors, MIN_NEIGHBORS)
    min_frac = xp.maximum(NEIGHBORS_PER_EVENT_POINT * event_length, min_neighbors) / point_count
    is_default = engine.arrays.arange(fracs.shape[1]) == 0
    scores = point_count * evaluator.score_spans(trial, is_default | (fracs >= min_frac), pass_spec)
    best_index = xp.argmin(scores + EXTRA_DF_PENALTY * trial.df, axis=1, keepdims=True)
    best_frac = take_rows(xp, fracs, best_index)
    return xp.maximum(UNDERSMOOTHING_FACTOR * best_frac, min_frac), best_index > 0


def plan_mean_baseline(
    series: PreparedSeries,
    method: BaselineMethod,
    event_length: Array,
    seasonal_fit: SeasonalBaseline | None,
) -> list[BaselineVariant]:
    """Return the ordinary points `series` without gross errors, under least-squares models.

    `event_length` is the mean number of points in an event, (B, 1), and `seasonal_fit` is robust.
    """
    engine, xp, model = series.engine, series.engine.xp, series.model

    def subtract_season(series: PreparedSeries) -> PreparedSeries:
        return series if seasonal_fit is None else subtract_offsets(series, seasonal_fit.offsets)

    def confirm_outliers(series: PreparedSeries, outlier_mask: Array) -> Array:
        """Unmark the values that are typical of their phase, such as a closed shop's Sundays."""
        if seasonal_fit is None:
            return outlier_mask
        return outlier_mask & (series.points.to_engine_order(seasonal_fit.weights, 0.0) == 0.0)

    def exclude_outliers(series: PreparedSeries, uses_pilot_span: bool) -> PreparedSeries:
        adjusted = subtract_season(series)
        outlier_mask = find_outliers(make_pilot_series(adjusted) if uses_pilot_span else adjusted)
        return exclude_points(series, confirm_outliers(series, outlier_mask))

    fill_mask = confirm_outliers(series, find_repeated_fill_values(series))
    series = exclude_outliers(exclude_rare_points(series, fill_mask), uses_pilot_span=False)
    # Without a season, `has_adaptive_iterations` keeps the curve of counts from going below 0.
    mean_model = dataclasses.replace(model, it=0, has_adaptive_iterations=seasonal_fit is None)
    if method == "mean":
        return [BaselineVariant(replace_model(series, mean_model), None)]

    # The wide fit has found runs of gross errors. A narrow one finds those that a cycle hides.
    series = exclude_outliers(series, uses_pilot_span=True)
    degree = 2 if method == "select_span_and_degree" else model.degree
    frac, is_selected = _select_spans(subtract_season(series), degree, event_length)
    frac = xp.where(is_selected, frac, DEFAULT_FRAC)
    if degree == model.degree:
        return [BaselineVariant(replace_model(series, mean_model, frac), None)]
    variants = [BaselineVariant(replace_model(series, mean_model), None)]
    if engine.rows.may_have_true(lambda: is_selected):
        quadratic_series = replace_model(
            series, dataclasses.replace(mean_model, degree=degree), frac
        )
        variants.append(BaselineVariant(quadratic_series, is_selected))
    return variants


def estimate_bias(series: PreparedSeries, curve: Array) -> Array:
    """Return the bias of the quadratic `curve` at each x, by Richardson extrapolation.

    It matters where an event is too long for the span that the ordinary points select. The bias
    grows as the fourth power of the radius at a point, and about as the third across such a gap.
    """
    engine, xp = series.engine, series.engine.xp
    wide_series = replace_model(series, series.model, BIAS_SPAN_FACTOR * series.chunk.span)
    radius_ratio = safe_divide(wide_series.target_windows.radius, series.target_windows.radius)
    bias_factor = (
        clip_value(xp.astype(radius_ratio, engine.value_dtype), 1.2, BIAS_SPAN_FACTOR) ** 3 - 1.0
    )
    bias_factor = series.targets.to_input_order(bias_factor)
    bias_factor = xp.where(bias_factor > 0.0, bias_factor, 1.0)
    wide_curve = RobustIteration(wide_series).compute_curve(wide_series.prior_weights)
    return apply_nan_safe(lambda difference: difference / bias_factor, wide_curve - curve)
