"""Quantile curves, by reweighted least squares on the check loss. docs/responses.md has the method.

Yu and Jones (1998), "Local linear quantile regression", Journal of the American Statistical
Association 93, 228-237, define the estimate that this approaches. The check loss is made quadratic
near 0, over an interval whose length is the smoothing width. The sparsity is the reciprocal of
the noise's density at the quantile. The bulk of y lies between `QuantileRows.bulk_levels`: a
quarter to a half of the points, around the quantile. Values for each point are (B, N).
"""

from math import inf
from statistics import NormalDist
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value, is_frequent
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..formulas import clip_below, clip_to_bounds
from ..inference.kernel_constants import compute_kernel_constants
from ..inference.local_means import LOCAL_MEAN_SPEC, FixedScales
from ..prepare.series import PreparedSeries
from ..working_series import WorkingSeries, make_unit_scales
from . import formulas, ranks
from .ranks import QuantileRows

COARSE_ITERATIONS, REFINEMENT_ITERATIONS = 5, 7
CAPPED_ITERATIONS = 2  # the first iterations, in which the smoothing width may not grow
INITIAL_WIDTH_FACTOR = 5.0  # times the absolute residuals' lower quartile: 1.6 standard deviations
OVERRELAXATION = 1.7  # of a refinement; it offsets the bias from smoothing the last curve again
CLIP_MARGIN = 4.0  # widths of the bulk of y, beyond which the first pass clips it
# The smoothing width over the sparsity is roughly the fraction of the points within it.
WIDTH_PER_LEVERAGE, MIN_WIDTH_FRACTION = 4.0, 0.02
MAX_RELAXED_WIDTH_FRACTION, MAX_WIDTH_FRACTION = 0.5, 0.9
MIN_WIDTH_RATIO = 0.5  # the lower bound on the new width over the old one, in a refinement
TIE_FACTOR = 0.4  # scales the widths where y is mostly one value, so the curve converges to it
MAX_SCALED_Y = 1e12  # in widths of the bulk of y; larger values are clipped
SCALE_NEIGHBORS = 150  # the points over which the scale of the final shift is averaged
MIN_SHIFT_RESPONSE = 0.1  # the curve's response to a shift of the working values, over that shift
MIN_BOUND_FRACTION = 0.045  # of the points, that make an extreme of y a bound past the ends too


class InitialFit(NamedTuple):
    fit: Array  # (B, N), and undefined at points of weight 0
    window_weight: Array  # (B or 1, N): 1 / the influence of the least-squares pass, or 0
    mean_leverage: Array  # (B, 1): the mean under the prior weights
    y_scale: Array  # (B, 1): the width of the bulk of y, or 0 if the curve can only be constant
    is_tied: Array  # (B, 1): whether the bulk is one value


@fuse_rows
def _summarize_influence(
    engine: Engine, rows: QuantileRows, influence: Array
) -> tuple[Array, Array]:
    """Return `InitialFit.window_weight` and `mean_leverage`."""
    xp, active_mask = engine.xp, rows.prior_weights > 0.0
    window_weight = xp.where(active_mask, 1.0 / xp.where(active_mask, influence, 1.0), 0.0)
    return window_weight, ranks.compute_mean_leverage(engine, rows, influence)


def _compute_initial_fit(series: PreparedSeries, rows: QuantileRows) -> InitialFit:
    """Run a least-squares pass, with y clipped some way outside its bulk around the quantile."""
    engine, y, windows = series.engine, series.y, series.point_windows
    clipped_y, bulk_width = ranks.clip_to_quantile_range(
        engine, rows, y, rows.bulk_levels, CLIP_MARGIN
    )
    fit, influence = windows.smooth(series.prior_weights, clipped_y, series, needs_influence=True)
    window_weight, leverage = _summarize_influence(engine, rows, influence)
    if engine.requirements.needs_slow_path(is_tied := bulk_width == 0.0):  # use more extreme ranks
        tail_rank = 0.5 * rows.alpha / clip_below(leverage, 1e-12)
        low, high = ranks.select_ranks(
            engine, rows, y, tail_rank, rows.point_count - 1.0 - tail_rank
        )
        bulk_width = engine.xp.where(bulk_width > 0.0, bulk_width, high - low)
    return InitialFit(fit, window_weight, leverage, bulk_width, is_tied)


class LossParams(NamedTuple):
    """The parameters of `formulas.compute_quantile_working_response`. Each is (B or 1, 1)."""

    tau: Array
    offset: Array  # of the quadratic interval, as a fraction of its width
    relaxation: Array


class WidthParams(NamedTuple):
    """The parameters of `formulas.update_smoothing_width`. Each is (B or 1, 1)."""

    fraction: Array  # the next smoothing width over the sparsity
    min_ratio: Array  # the lower bound on the next width over the current one


class IterationPlan(NamedTuple):
    """The parameters of the reweighted passes.

    The coarse iterations shrink the smoothing width fast, so that tall peaks lose their influence.
    The refinements widen it and center it on the curve, which lowers the variance.
    """

    coarse_loss: LossParams
    fine_loss: LossParams
    coarse_width: WidthParams
    fine_width: WidthParams

    def get_loss_params(self, index: int) -> LossParams:
        return self.coarse_loss if index < COARSE_ITERATIONS else self.fine_loss

    def get_width_params(self, index: int) -> WidthParams:
        if index == COARSE_ITERATIONS - 1:
            return self.coarse_width._replace(fraction=self.fine_width.fraction)
        return self.coarse_width if index < COARSE_ITERATIONS else self.fine_width


def _plan_iterations(engine: Engine, initial_fit: InitialFit, tau: Array) -> IterationPlan:
    xp, one = engine.xp, engine.arrays.scalar(1.0)
    tie_factor, alpha = xp.where(initial_fit.is_tied, TIE_FACTOR, one), xp.minimum(tau, 1.0 - tau)
    leverage_fraction = WIDTH_PER_LEVERAGE * initial_fit.mean_leverage
    min_fraction = clip_value(leverage_fraction, MIN_WIDTH_FRACTION, MAX_WIDTH_FRACTION)
    tail_fraction = clip_to_bounds(2.0 * alpha, 0.0, MAX_RELAXED_WIDTH_FRACTION)
    fraction = tie_factor * xp.maximum(min_fraction, tail_fraction)
    # With most points in the quadratic interval, an unrelaxed step is already Newton's.
    ramp = (MAX_WIDTH_FRACTION - fraction) / (MAX_WIDTH_FRACTION - MAX_RELAXED_WIDTH_FRACTION)
    relaxation = 1.0 + (OVERRELAXATION - 1.0) * clip_value(ramp, 0.0, 1.0)
    return IterationPlan(
        LossParams(tau, 0.0 * one, one),
        LossParams(tau, tau - 0.5, xp.where(initial_fit.is_tied, one, relaxation)),
        WidthParams(tie_factor * min_fraction, tie_factor * min_fraction),
        WidthParams(fraction, tie_factor * MIN_WIDTH_RATIO),
    )


class IrlsState(NamedTuple):
    """The state between two passes, in widths of the bulk of y."""

    y: Array
    fit: Array
    width: Array  # the smoothing width


def _linearize_loss(prior_weights: Array, state: IrlsState, loss: LossParams) -> WorkingSeries:
    return WorkingSeries(*formulas.compute_quantile_working_response(*state, prior_weights, *loss))


@fuse_rows
def _start_irls(
    engine: Engine, rows: QuantileRows, y: Array, initial_fit: InitialFit
) -> tuple[IterationPlan, IrlsState, WorkingSeries]:
    """Return the plan, the first state, whose width is (B, 1), and the input of the first pass."""
    xp, divisor = engine.xp, engine.xp.where(initial_fit.y_scale > 0.0, initial_fit.y_scale, inf)
    y = clip_to_bounds(y / divisor, -MAX_SCALED_Y, MAX_SCALED_Y)
    fit = xp.where(rows.prior_weights > 0.0, initial_fit.fit, 0.0) / divisor
    (quartile,) = ranks.select_ranks(engine, rows, abs(y - fit), 0.25 * (rows.point_count - 1.0))
    state = IrlsState(y, fit, clip_below(INITIAL_WIDTH_FACTOR * quartile, engine.residual_rtol))
    resolved_tau = ranks.find_resolved_tau(rows, initial_fit.mean_leverage)
    plan = _plan_iterations(engine, initial_fit, resolved_tau)
    return plan, state, _linearize_loss(rows.prior_weights, state, plan.coarse_loss)


@fuse_rows
def _advance_irls(
    engine: Engine,
    state: IrlsState,
    pass_result: tuple[Array, Array],
    prior_weights: Array,
    window_weight: Array,
    width_params: WidthParams,
    next_loss: LossParams | None,
    is_capped: bool,
) -> tuple[Array, Array, WorkingSeries | None]:
    """Return the fit and the width after a pass, and the input of the next pass, if any."""
    fit, influence = pass_result
    fit = engine.rows.fill_nan(fit, state.fit)
    width = formulas.update_smoothing_width(
        state.width, influence, window_weight, *width_params, engine.residual_rtol
    )
    width = engine.xp.minimum(state.width, width) if is_capped else width
    if next_loss is None:
        return fit, width, None
    return fit, width, _linearize_loss(prior_weights, IrlsState(state.y, fit, width), next_loss)


@fuse_rows
def is_frequent_extreme(engine: Engine, y: Array, extreme: Array, point_count: Array) -> Array:
    """Return whether so many points share this `extreme` of `y` that it is a bound, (B, 1)."""
    tie_count = engine.xp.astype(engine.rows.count_true(y == extreme), engine.value_dtype)
    return is_frequent(tie_count, point_count, MIN_BOUND_FRACTION)


@fuse_rows
def _scale_residuals(
    engine: Engine,
    rows: QuantileRows,
    state: IrlsState,
    scale: Array,
    response: Array,
    raw_y: Array,
    bound: Array,
) -> Array:
    """Return the residuals over the `response` of the curve to a shift by the noise's `scale`.

    They are 0 where the curve has converged to points of `raw_y` on its `bound`, which so count for
    either side. Otherwise the shift would offset their excess elsewhere.
    """
    xp, residuals = engine.xp, state.y - state.fit
    unit_weights = xp.astype(raw_y < inf, engine.value_dtype)
    mean_width = row_dot(unit_weights, state.width) / rows.point_count
    is_near_curve = abs(residuals) <= 0.5 * xp.maximum(state.width, mean_width)
    is_on_bound = is_frequent_extreme(engine, raw_y, bound, rows.point_count) & (raw_y == bound)
    scaled_residuals = residuals / xp.maximum(response, MIN_SHIFT_RESPONSE * scale)
    return xp.where(is_on_bound & is_near_curve, 0.0, scaled_residuals)


@fuse_rows
def _extend_quantile(
    engine: Engine,
    rows: QuantileRows,
    quantile: Array,
    median: Array,
    leverage: Array,
    z: float,
    absorption_ratio: float,
) -> Array:
    """Return the noise's quantile from the residuals', (B, 1). `z` is its normal score."""
    gain = formulas.compute_tail_gain(z, rows.alpha, rows.point_count, leverage * absorption_ratio)
    return quantile + (quantile - median) * gain


@fuse_rows
def _apply_shift(engine: Engine, values: Array, shift: Array, scale: Array) -> Array:
    return values + shift * scale


class QuantileFit(NamedTuple):
    """The result of the iterations, centered and in units of `y_scale`.

    The working values are shifted by `shift` × `scale`, and so the fit by `shift` × `response`.
    """

    working_series: WorkingSeries  # before the shift, like `fit`
    fit: Array
    scale: Array
    response: Array
    shift: Array  # (B, 1)
    y_scale: Array  # (B, 1)

    def shift_values(self, engine: Engine) -> Array:
        return _apply_shift(engine, self.working_series.values, self.shift, self.scale)

    def shift_fit(self, engine: Engine) -> Array:
        return _apply_shift(engine, self.fit, self.shift, self.response)


def run_irls(series: PreparedSeries) -> QuantileFit:
    engine, xp, windows = series.engine, series.engine.xp, series.point_windows
    rows, summary = QuantileRows.from_series(series), series.summary
    initial_fit = _compute_initial_fit(series, rows)
    plan, state, working_series = _start_irls(engine, rows, series.y, initial_fit)
    if engine.uses_float32:  # no other arithmetic has this requirement
        is_varying = xp.astype(initial_fit.y_scale > 0.0, engine.value_dtype)
        engine.requirements.require_resolution(state.width, is_varying)
    # With a width for each point, the first update runs the same GPU kernel as the second.
    state = state._replace(width=xp.broadcast_to(state.width, state.fit.shape))

    iteration_count = COARSE_ITERATIONS + REFINEMENT_ITERATIONS
    for index in range(iteration_count):
        values, weights = working_series
        scales = make_unit_scales(series, weights)
        fit, width, next_series = _advance_irls(
            engine,
            state,
            windows.smooth(weights, values, scales, needs_influence=True),
            rows.prior_weights,
            initial_fit.window_weight,
            plan.get_width_params(index),
            plan.get_loss_params(index + 1) if index + 1 < iteration_count else None,
            # At first a large residual shows the error of the initial fit, and not the noise.
            is_capped=index < CAPPED_ITERATIONS,
        )
        state, working_series = IrlsState(state.y, fit, width), next_series or working_series

    # Shift the curve to the quantile by a multiple of the noise's scale, which is taken over many
    # points, since a large shift would multiply the error of one window's width.
    one, unit_weights = engine.arrays.scalar(1.0), series.points.make_unit_weights()
    scale_windows = series.get_windows(False, 0.0, SCALE_NEIGHBORS, LOCAL_MEAN_SPEC)
    scale = xp.exp(scale_windows.smooth(unit_weights, xp.log(width), FixedScales(one, one))[0])
    response = windows.smooth_with_fallback(scale, scales, 0, weights, scale)
    bound = summary.minimum if rows.is_upper_tail else summary.maximum
    residuals = _scale_residuals(engine, rows, state, scale, response, summary.y, bound)
    quantile, median = ranks.find_quantiles(series, rows, residuals, rows.tau, 0.5)
    z = abs(NormalDist().inv_cdf(rows.tau))
    constants = compute_kernel_constants(series.model.pass_spec)
    shift = _extend_quantile(
        engine, rows, quantile, median, initial_fit.mean_leverage, z, constants.absorption_ratio
    )
    return QuantileFit(working_series, fit, scale, response, shift, initial_fit.y_scale)
