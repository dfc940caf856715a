"""Bounds that keep the default curve of events within the values that events can take.

A local polynomial has negative equivalent weights, so it can leave the range of y. Values of one
sign bound it at 0, and outcomes, which are 0 or one other value, also bound it at that value.
Clipping alone would bias the mean of rare events, so both methods here compensate for it.

An *event* is a nonzero value. All values are centered, and in engine order.
"""

import functools
from math import inf
from typing import NamedTuple

import numpy as np

from ..._engines.base import Engine, get_array_formulas
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import apply_nan_safe, row_dot
from ..._lib.typing import Array
from ..formulas import clip_to_bounds, compute_ramp
from ..prepare.base import PreparedData
from ..prepare.series import PreparedSeries

FULL_LIMIT_ZERO_FRACTION = 0.25  # of a window, from which the causal limit has its full effect


class Bounds(NamedTuple):
    """Bounds of a curve, (B, 1), or (B, M) if they vary by target. An absent one is infinite."""

    lower: Array
    upper: Array


class WeightedValues(NamedTuple):
    """The points that bound a curve, which are those with positive `weights`."""

    y: Array
    weights: Array
    center: Array  # (B, 1)


class Scaling(NamedTuple):
    """The scaling of a clipped curve toward `origin` that restores its weighted sum, (B, 1)."""

    origin: Array
    shrinkage: Array  # the fraction of the distance to `origin` that is removed
    weighted_sum: Array  # of those distances at the points, or 1 unless `is_scaled`
    is_scaled: Array


def _find_bounds(
    engine: Engine, points: WeightedValues, point_x: Array | None, target_x: Array
) -> Bounds:
    """Return the bounds of the `points` with `point_x` <= `target_x`; without `point_x`, of all."""
    xp, y, zero_y, active_mask = engine.xp, points.y, -points.center, points.weights > 0.0

    def find_first_x(mask: Array) -> Array:
        if point_x is None:
            return xp.where(engine.rows.any_per_row(mask & active_mask), target_x, inf)
        return xp.min(xp.where(mask & active_mask, point_x, inf), axis=1, keepdims=True)

    is_event = y != zero_y
    is_first_event = is_event & active_mask
    if point_x is not None:
        is_first_event = is_first_event & (point_x == find_first_x(is_event))
    event_y = xp.max(xp.where(is_first_event, y, -inf), axis=1, keepdims=True)
    is_binary = target_x < find_first_x(is_event & (y != event_y))
    return Bounds(
        xp.where(target_x < find_first_x(y < zero_y), zero_y, xp.where(is_binary, event_y, -inf)),
        xp.where(target_x < find_first_x(y > zero_y), zero_y, xp.where(is_binary, event_y, inf)),
    )


@fuse_rows
def _find_series_bounds(engine: Engine, points: WeightedValues, row_mask: Array) -> Bounds:
    lower, upper = _find_bounds(engine, points, None, engine.arrays.scalar(0.0))
    return Bounds(engine.xp.where(row_mask, lower, -inf), engine.xp.where(row_mask, upper, inf))


def _mask_missing_fit(engine: Engine, fit: Array, prior: Array) -> tuple[Array, Array]:
    """Return `fit` and `prior`, with 0 in both where a point has no finite fit or no weight."""
    prior = engine.xp.where(engine.xp.isfinite(fit), prior, 0.0)
    return engine.xp.where(prior > 0.0, fit, 0.0), prior


def _compute_scaling(engine: Engine, fit: Array, prior: Array, bounds: Bounds) -> Scaling:
    """Return the `Scaling` for the results of `_mask_missing_fit`."""
    xp, clipped_fit = engine.xp, clip_to_bounds(fit, *bounds)
    excess = row_dot(prior, clipped_fit - fit)
    origin = xp.where(excess > 0.0, bounds.lower, xp.where(excess < 0.0, bounds.upper, 0.0))
    weighted_sum = row_dot(prior, clipped_fit - origin)
    is_scaled = (excess != 0.0) & (abs(weighted_sum) > abs(excess))
    weighted_sum = xp.where(is_scaled, weighted_sum, 1.0)
    return Scaling(origin, xp.where(is_scaled, excess, 0.0) / weighted_sum, weighted_sum, is_scaled)


@fuse_rows
def _project_values(
    engine: Engine, values: Array, fit: Array, prior: Array, bounds: Bounds
) -> Array:
    values = clip_to_bounds(values, *bounds)
    if not engine.rows.may_have_true(lambda: (fit < bounds.lower) | (fit > bounds.upper)):
        return values
    origin, shrinkage, *_ = _compute_scaling(engine, *_mask_missing_fit(engine, fit, prior), bounds)
    return apply_nan_safe(lambda clipped: clipped - shrinkage * (clipped - origin), values)


@fuse_rows
def _backpropagate_projection(
    engine: Engine, values: Array, cotangents: Array, fit: Array, prior: Array, bounds: Bounds
) -> tuple[Array, Array, Bounds]:
    xp, (lower, upper), (fit, prior) = engine.xp, bounds, _mask_missing_fit(engine, fit, prior)
    origin, shrinkage, weighted_sum, is_scaled = _compute_scaling(engine, fit, prior, bounds)
    cotangents = xp.where(xp.isnan(values), 0.0, cotangents)
    offsets = xp.where(cotangents != 0.0, clip_to_bounds(values, *bounds) - origin, 0.0)
    grad_excess = xp.where(is_scaled, -row_dot(cotangents, offsets) / weighted_sum, 0.0)
    grad_clipped_values = (1.0 - shrinkage) * cotangents
    grad_clipped_fit = (1.0 - shrinkage) * grad_excess * prior
    grad_origin = shrinkage * (
        xp.sum(cotangents, axis=1, keepdims=True)
        + grad_excess * xp.sum(prior, axis=1, keepdims=True)
    )
    grad_lower, grad_upper = (
        row_dot(grad_clipped_values, 1.0 * values_mask)
        + row_dot(grad_clipped_fit, 1.0 * fit_mask)
        + xp.where(origin == bound, grad_origin, 0.0)
        for bound, values_mask, fit_mask in [
            (lower, values < lower, fit < lower),
            (upper, values > upper, fit > upper),
        ]
    )
    grad_values = xp.where((values < lower) | (values > upper), 0.0, grad_clipped_values)
    grad_fit = xp.where((fit < lower) | (fit > upper), 0.0, grad_clipped_fit) - grad_excess * prior
    return grad_values, grad_fit, Bounds(grad_lower, grad_upper)


class BoundsProjection:
    """Clips a curve to its bounds, and scales it toward one of them to restore its weighted sum.

    `fit` is the unclipped curve at the points, and `row_mask` selects the series to change.
    """

    def __init__(self, data: PreparedData, weights: Array, fit: Array, row_mask: Array) -> None:
        self.engine, self.fit, self.prior_weights = data.engine, fit, data.prior_weights
        points = WeightedValues(data.y, weights, data.center)
        self.bounds = _find_series_bounds(data.engine, points, row_mask)

    def apply(self, values: Array) -> Array:
        """Return the projected curve at any targets, (B, M). NaN stays NaN."""
        return _project_values(self.engine, values, self.fit, self.prior_weights, self.bounds)

    def split_cotangents(self, values: Array, cotangents: Array) -> tuple[Array, Array, Bounds]:
        """Return the cotangents of `values`, of `fit` and of the bounds, from those of `apply`."""
        arguments = values, cotangents, self.fit, self.prior_weights, self.bounds
        return _backpropagate_projection(self.engine, *arguments)


@functools.cache
def compute_max_mean_ratio(pass_spec: PassSpec) -> float:
    """Return the largest ratio of a one-sided fit to the local mean that keeps one event's mass.

    That is the c with ∫ clip(l, 0, c·m) = 1, for the equivalent kernels l and, at degree 0, m.
    """
    u = (np.arange(-2000, 0) + 0.5) / 2000 * pass_spec.constants["SUPPORT_RADIUS"]
    kernel = get_array_formulas(np, pass_spec).compute_kernel_weight(u)
    powers = np.vander(u, pass_spec.degree + 1, increasing=True)
    fit_kernel = np.linalg.solve((powers.T * kernel) @ powers, powers.T * kernel)[0]
    ratios = np.linspace(1.0, 5.0, 201)
    masses = np.clip(fit_kernel, 0.0, ratios[:, None] * kernel / kernel.sum()).sum(axis=1)
    return float(ratios[np.argmax(masses >= 1.0)])


class RatioLimit(NamedTuple):
    """The limit of a fit's distance from a bound, to `max_ratio` times that of the local mean."""

    mean: Array  # (B, M)
    zero_fraction: Array  # of each window's weight, (B, M)
    max_ratio: float


@fuse_rows
def _find_zeros(engine: Engine, points: WeightedValues) -> tuple[Array, Array]:
    """Return the mask of the `points` that are 0, and whether each row has one."""
    is_zero = (points.weights > 0.0) & (points.y == -points.center)
    return is_zero, engine.rows.any_per_row(is_zero)


@fuse_rows
def _clip_to_causal_bounds(
    engine: Engine,
    values: Array,
    points: WeightedValues,
    point_x: Array,
    target_x: Array,
    limit: RatioLimit | None,
) -> Array:
    xp, (lower, upper) = engine.xp, _find_bounds(engine, points, point_x, target_x)
    if limit is not None:
        is_finite = xp.isfinite(limit.mean) & xp.isfinite(values)
        mean, finite_values = (xp.where(is_finite, array, 0.0) for array in (limit.mean, values))
        excess_ratio = limit.max_ratio - 1.0
        ratio_bounds = mean - excess_ratio * (upper - mean), mean + excess_ratio * (mean - lower)
        limited_values = clip_to_bounds(finite_values, *ratio_bounds)
        # Outcomes are all at a bound, even where zeros are rare.
        zero_fraction = xp.where(upper - lower < inf, 1.0, limit.zero_fraction)
        zero_fraction = xp.where(is_finite, zero_fraction, 0.0)
        blend = compute_ramp(zero_fraction, 0.0, FULL_LIMIT_ZERO_FRACTION)
        values = xp.where(is_finite, (1.0 - blend) * finite_values + blend * limited_values, values)
    return clip_to_bounds(values, lower, upper)


def constrain_causal_curve(series: PreparedSeries, weights: Array, values: Array) -> Array:
    """Return `values` at the targets, within the bounds of the points up to each target.

    No sum over the series may be used. So where zeros are common, the fit's distance from a bound
    is limited to `compute_max_mean_ratio` times that of the local mean.
    """
    engine, pass_spec, limit = series.engine, series.model.pass_spec, None
    points = WeightedValues(series.y, weights, series.center)
    is_zero, has_zeros = _find_zeros(engine, points)
    if pass_spec.degree and engine.requirements.needs_slow_path(has_zeros):
        mean_spec = pass_spec._replace(degree=0)
        windows = series.get_windows(series.has_separate_targets, pass_spec=mean_spec)
        mean, zero_fraction = (
            windows.smooth(weights, y, series)[0]
            for y in (series.y, engine.xp.astype(is_zero, engine.value_dtype))
        )
        limit = RatioLimit(mean, zero_fraction, compute_max_mean_ratio(pass_spec))
    point_x, target_x = series.points.values, series.targets.values
    return _clip_to_causal_bounds(engine, values, points, point_x, target_x, limit)
