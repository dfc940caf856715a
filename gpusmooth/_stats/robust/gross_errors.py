"""Gross errors, as opposed to the tail of skewed or heteroscedastic noise.

The bisquare rejects both. A least-squares fit or a selection criterion must keep the tail.
A *fill value*, such as -9999, encodes missing data. Values and masks are (B, N), in engine order.
"""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from ..._engines.base import Engine, Windows
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fusion import fuse_rows
from ..._lib.typing import Array
from ..formulas import clip_below
from ..inference.local_means import LOCAL_MEAN_SPEC, FixedScales
from ..prepare.series import PreparedSeries, replace_model
from ..ranks import RankedPoints
from .iteration import RobustIteration, make_smoother

PILOT_NEIGHBORS = 15  # a narrower window follows an outlier instead of exposing it
MIN_FILL_COUNT = 3  # repeats of a fill value; the fences find rarer ones
MIN_FILL_DISTANCE = 3.0  # from a fill value to the nearest other value, in interquartile ranges
SCALE_NEIGHBOR_COUNT = 50  # in the window of the local residual scale
SCALE_STEP_COUNT, SCALE_STEP_GAIN = 3, 1.5  # the local scale is at most exp(3 · 1.5) global ones
MAX_OCTILE_RATIO = 2.5  # of the two octiles' distances from the median; limits a skewed fence
MAX_OCTILE_TO_QUARTILE = 5.0  # beyond this ratio of distances, an octile is itself an outlier
WINSORIZING_WEIGHT = (1 - 0.5**2) ** 2  # the bisquare at three median residuals
NORMAL_OCTILE_TO_QUARTILE = 1.7  # the upper octile of a normal distribution over its upper quartile


class RobustFit(NamedTuple):
    y: Array
    fit: Array  # undefined at the points without prior weight
    weights: Array  # prior × robustness
    points: RankedPoints


def _get_unit_weights(series: PreparedSeries) -> Array:
    """Return 1 at the points and 0 in the padding."""
    return series.points.make_unit_weights() if series.is_weighted else series.prior_weights


def compute_local_mean(series: PreparedSeries, values: Array, windows: Windows) -> Array:
    """Return the unweighted kernel mean of `values`, of about unit size, in `windows`.

    The result is undefined in the padding, where a compiled pass may repeat the last value.
    """
    unit_scale = series.engine.arrays.scalar(1.0)
    return windows.smooth(_get_unit_weights(series), values, FixedScales(unit_scale, unit_scale))[0]


@fuse_rows
def _find_isolated_ties(
    engine: Engine, y: Array, minimum: Array, maximum: Array, y_scale: Array
) -> Array:
    def find_at_extreme(extreme_y: Array) -> Array:
        xp, distances = engine.xp, abs(y - extreme_y)
        mask = distances == 0.0
        min_distance = xp.min(xp.where(mask, inf, distances), axis=1, keepdims=True)
        is_isolated = (min_distance > MIN_FILL_DISTANCE * y_scale) & (min_distance < inf)
        return mask & (is_isolated & (engine.rows.count_true(mask) >= MIN_FILL_COUNT))

    return find_at_extreme(minimum) | find_at_extreme(maximum)


def find_repeated_fill_values(series: PreparedSeries) -> Array:
    """Return the mask of a minimum or maximum that repeats far from all other values.

    A narrow window follows a run of such values, so its residuals do not show them. The gap is
    measured in interquartile ranges, so a value of over a quarter of the points is never marked.
    """
    engine, summary = series.engine, series.summary
    return _find_isolated_ties(engine, summary.y, summary.minimum, summary.maximum, summary.y_scale)


def make_pilot_series(series: PreparedSeries, frac: float = 0.0) -> PreparedSeries:
    """Return `series` with the span `frac`, widened to at least PILOT_NEIGHBORS points."""
    if frac > 1.0 and series.period is None:  # a neighbor count cannot exceed the point count
        span = series.engine.arrays.scalar(frac, series.engine.coord_dtype)
        return replace_model(series, replace(series.model, span_kind="frac"), span)
    counts, _, max_neighbors = series.compute_span(series.point_count, frac, PILOT_NEIGHBORS)
    pilot_series = replace_model(series, replace(series.model, span_kind="neighbors"), counts)
    pilot_series.chunk.max_neighbors = max_neighbors
    return pilot_series


def _fit_robustly(series: PreparedSeries) -> RobustFit:
    step, fit = RobustIteration(series).run_to_last_step()
    if fit is None:
        fit = make_smoother(series, series.point_windows)(step.weights, step.fit)
    return RobustFit(series.y, fit, step.weights, RankedPoints.from_series(series))


def _compute_residuals(engine: Engine, robust_fit: RobustFit) -> Array:
    """Return the residuals, with 0 in the padding."""
    is_active = robust_fit.points.prior_weights > 0.0
    return engine.xp.where(is_active, robust_fit.y - robust_fit.fit, 0.0)


@fuse_rows
def _find_rejected_points(engine: Engine, weights: Array, prior_weights: Array) -> Array:
    return (weights == 0.0) & (prior_weights > 0.0)


@fuse_rows
def _standardize_residuals(
    engine: Engine, robust_fit: RobustFit, y_scale: Array
) -> tuple[Array, Array, Array]:
    """Return the residuals over their global scale, and their log magnitudes, also clipped."""
    xp, residuals = engine.xp, _compute_residuals(engine, robust_fit)
    (median,) = robust_fit.points.select_octiles(engine, abs(residuals), 4)
    residuals = residuals / xp.maximum(median, engine.residual_rtol * y_scale)
    log_residuals = xp.log(abs(residuals))
    return residuals, log_residuals, clip_value(log_residuals, -1.0, 1.0)


@fuse_rows
def _update_log_scales(
    engine: Engine, log_residuals: Array, log_scales: Array, steps: Array
) -> tuple[Array, Array]:
    """Return the next `log_scales`, and the clipped deviations of `log_residuals` from them."""
    log_scales = _add_scale_steps(log_scales, steps)
    return log_scales, clip_value(log_residuals - log_scales, -1.0, 1.0)


def _add_scale_steps(log_scales: Array, steps: Array) -> Array:
    return clip_below(log_scales + SCALE_STEP_GAIN * steps, 0.0)


def _is_within_fences(engine: Engine, points: RankedPoints, residuals: Array) -> Array:
    """Return the mask of the residuals within four octile spacings of the median.

    The spacings grow geometrically on the side of the longer tail, as those of Tukey's g
    distribution do. For normal noise the fences are at 4.6 standard deviations.
    """
    xp = engine.xp
    *quantiles, median = points.select_octiles(engine, residuals, 1, 2, 7, 6, 4)
    distances = [abs(quantile - median) for quantile in quantiles]
    lower_distance, upper_distance = (
        xp.where(
            octile > MAX_OCTILE_TO_QUARTILE * quartile, NORMAL_OCTILE_TO_QUARTILE * quartile, octile
        )
        for octile, quartile in (distances[:2], distances[2:])
    )

    def compute_fence(distance: Array, opposite_distance: Array) -> Array:
        ratio = distance / xp.where(opposite_distance > 0.0, opposite_distance, inf)
        ratio = clip_value(ratio, 1.0, MAX_OCTILE_RATIO)
        return distance * (1.0 + ratio) * (1.0 + ratio * ratio)

    offsets = residuals - median
    return (-offsets <= compute_fence(lower_distance, upper_distance)) & (
        offsets <= compute_fence(upper_distance, lower_distance)
    )


@fuse_rows
def _find_gross_errors(
    engine: Engine, robust_fit: RobustFit, residuals: Array, log_scales: Array, steps: Array
) -> Array:
    """Return the rejected points outside the fences, after the last `steps` of the local scale."""
    residuals = residuals * engine.xp.exp(-_add_scale_steps(log_scales, steps))
    is_rejected = _find_rejected_points(engine, robust_fit.weights, robust_fit.points.prior_weights)
    return is_rejected & ~_is_within_fences(engine, robust_fit.points, residuals)


def find_outliers(series: PreparedSeries) -> Array:
    """Return the mask of the gross errors, from a robust fit at the span of `series`.

    With `it=None`, a gross error has a robustness weight of 0 and lies outside the fences. With a
    number for `it`, every point of robustness weight 0 is one.

    The fences apply to the residuals over a local scale, which is about their median magnitude
    near each point and at least the global one. It is a Huber M-estimate of their logarithm.
    """
    engine, robust_fit = series.engine, _fit_robustly(series)
    if not series.model.has_adaptive_iterations:
        return _find_rejected_points(engine, robust_fit.weights, series.prior_weights)
    y_scale = series.nonzero_y_scale
    residuals, log_residuals, deviations = _standardize_residuals(engine, robust_fit, y_scale)
    scale_windows = series.get_windows(False, 0.0, SCALE_NEIGHBOR_COUNT, LOCAL_MEAN_SPEC)
    log_scales = engine.xp.broadcast_to(engine.arrays.scalar(0.0), residuals.shape)
    steps = compute_local_mean(series, deviations, scale_windows)
    for _ in range(SCALE_STEP_COUNT - 1):
        log_scales, deviations = _update_log_scales(engine, log_residuals, log_scales, steps)
        steps = compute_local_mean(series, deviations, scale_windows)
    return _find_gross_errors(engine, robust_fit, residuals, log_scales, steps)


@fuse_rows
def _clip_residuals(engine: Engine, robust_fit: RobustFit) -> Array:
    xp, (y, fit, weights, points) = engine.xp, robust_fit
    residuals = _compute_residuals(engine, robust_fit)
    abs_residuals, is_central = abs(residuals), weights > WINSORIZING_WEIGHT * points.prior_weights
    max_residual = xp.max(xp.where(is_central, abs_residuals, 0.0), axis=1, keepdims=True)
    limits = fit + xp.where(residuals > 0.0, max_residual, -max_residual)
    return xp.where(abs_residuals > max_residual, limits, y)


def winsorize_series(series: PreparedSeries) -> Array:
    """Return `series.y`, clipped at about three median residuals from its robust fit.

    The limit comes from the robustness weights, so that it follows their rules for counts.
    """
    return _clip_residuals(series.engine, _fit_robustly(series))
