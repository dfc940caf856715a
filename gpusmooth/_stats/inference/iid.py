"""Statistics of a fit under independent noise. docs/method.md has the formulas.

`final_weights`, (B, N), are those of a robust fit's last pass, and None for `it=0`.
"""

from math import nan
from typing import NamedTuple

from ..._engines.base import Engine, Windows
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import row_dot, safe_divide, sqrt_grad_safe
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..gradients.robust_iteration import BackwardPass
from ..prepare.series import PreparedSeries
from ..prepare.surface import prepare_chunk
from ..robust.bisquare import Weighting
from ..robust.discrete import detect_discreteness
from ..robust.iteration import RobustIteration
from ..spec import PER_POINT, PER_SERIES, PER_TARGET, WIDE_PER_POINT, declare_statistic

MIN_RESIDUAL_DF = 1e-6  # with fewer residual degrees of freedom, a fit interpolates


class Leverage(NamedTuple):
    hat_diagonal: Array  # (B, N): the weight of each point in its fitted value
    df: Array  # (B, 1): the sum of `hat_diagonal`


class IidNoise(NamedTuple):
    sigma: Array  # (B, 1)
    stderr_scale: Array  # (B, 1): equal to `sigma` unless the fit is robust
    residual_df: Array  # (B, 1)
    unit_stderr: Array  # (B, N): the standard errors at the points, over `stderr_scale`


class PointFit(NamedTuple):
    """A pass at the points, as an argument of a row function. All but `y_scale` are (B, N)."""

    y: Array
    y_scale: Array  # `nonzero_y_scale`
    weights: Array
    robustness: Array  # `weights` over the prior weights
    fit: Array
    influence: Array


@fuse_rows
def compute_hat_diagonal(engine: Engine, weights: Array, influence: Array) -> Leverage:
    """Return the leverages of a pass under `weights`, in the engine's order."""
    leverage = engine.xp.where(weights > 0.0, weights * influence, 0.0)
    return Leverage(leverage, engine.xp.sum(leverage, axis=1, keepdims=True))


@fuse_rows
def _divide_safely(engine: Engine, numerator: Array, denominator: Array) -> Array:
    return safe_divide(numerator, denominator)


def _compute_influence(series: PreparedSeries, weights: Array) -> Array:
    """Return the influence of a unit weight at each point, which does not depend on y."""
    zeros = series.engine.arrays.full((1, weights.shape[1]), 0.0)
    return series.point_windows.smooth(weights, zeros, series, needs_influence=True)[1]


class WeightedFit:
    """A chunk's series with the final `weights` of an earlier fit, (B, N) in the engine's order."""

    def __init__(self, series: PreparedSeries, weights: Array) -> None:
        self.series, self.weights = series, weights
        self.iteration, self.xp = RobustIteration(series), series.engine.xp
        self.weighting = self.iteration.weighting if series.model.it > 0 else None

    @classmethod
    def from_chunk(cls, chunk: Chunk, final_weights: Array | None) -> "WeightedFit":
        series = prepare_chunk(chunk)
        if final_weights is None:
            return cls(series, series.prior_weights)
        return cls(series, series.points.to_engine_order(final_weights, 0.0))

    def to_robustness_weights(self, weights: Array) -> Array:
        """Return `weights` divided by the prior weights."""
        if not self.series.is_weighted:
            return weights
        return _divide_safely(self.series.engine, weights, self.series.prior_weights)

    @cached
    def robustness(self) -> Array:
        return self.to_robustness_weights(self.weights)

    def fit_points(self, windows: Windows) -> PointFit:
        """Return the pass over y in `windows`, whose targets are the points."""
        series, weights = self.series, self.weights
        fit, influence = windows.smooth(weights, series.y, series, needs_influence=True)
        return PointFit(series.y, series.nonzero_y_scale, weights, self.robustness, fit, influence)

    def compute_leverage(self) -> Leverage:
        """Return the leverages under the final weights, in the engine's order."""
        influence = _compute_influence(self.series, self.weights)
        return compute_hat_diagonal(self.series.engine, self.weights, influence)

    def compute_variance(self, derivative: int = 0) -> Array:
        """Return Σ l² / prior at the targets: the variance over that of a unit-weight point."""
        engine, windows = self.series.engine, self.series.target_windows

        def compute_pass_variance(weights: Array, fallback: Array | None) -> Array:
            is_final = weights is self.weights
            robustness = self.robustness if is_final else self.to_robustness_weights(weights)
            variance = windows.compute_variance(weights, robustness, derivative)
            return engine.rows.fill_nan(variance, fallback)

        return self.iteration.smooth_with_fallback(compute_pass_variance, self.weights)


@fuse_rows
def sum_leverages(engine: Engine, weights: Array, influence: Array) -> Array:
    return row_dot(weights, engine.xp.where(weights > 0.0, influence, 0.0))


def compute_nonrobust_df(series: PreparedSeries) -> Array:
    """Return the sum of the leverages under the prior weights alone, (B, 1)."""
    weights = series.prior_weights
    return sum_leverages(series.engine, weights, _compute_influence(series, weights))


def _compute_predict_vjp(
    chunk: Chunk, cotangent: Array, derivative: int, step: float, final_weights: Array | None = None
) -> dict[str, Array]:
    series, xp = PreparedSeries(chunk), chunk.engine.xp
    backward_pass, weights = BackwardPass(series), series.prior_weights
    if final_weights is not None:
        weights = series.points.to_engine_order(final_weights, 0.0)
    cotangent = backward_pass.to_pass_cotangents(cotangent, derivative, step)
    pending_cotangents = backward_pass.backpropagate_interpolated_curve(
        weights, cotangent, derivative
    )
    if final_weights is None:
        return {"y": backward_pass.to_input_order(backward_pass.grad_y)}
    # A zero weight stays 0, and its gradient could overflow where y is a fill value.
    grad_weights = series.to_input_units(xp.where(weights > 0.0, backward_pass.grad_weights, 0.0))
    # Windows with no weight took an earlier pass's fit, so their cotangents go through the loop.
    if any(map(backward_pass.has_pending_cotangents, pending_cotangents)):
        backward_pass.grad_weights = xp.zeros(series.y.shape)
        backward_pass.backpropagate_iterations(*pending_cotangents, derivative)
    grad_y = backward_pass.to_input_order(backward_pass.grad_y)
    return {"y": grad_y, "final_weights": backward_pass.to_input_order(grad_weights)}


@declare_statistic(
    "predict",
    PER_TARGET,
    inputs=("final_weights",),
    parameters={"derivative": int, "step": float},
    vjp=_compute_predict_vjp,
)
def predict_curve(
    chunk: Chunk, derivative: int, step: float, final_weights: Array | None = None
) -> Array:
    """Return the curve at the targets, or its derivative per `step` of x."""
    weighted_fit = WeightedFit.from_chunk(chunk, final_weights)
    return weighted_fit.iteration.compute_curve(weighted_fit.weights, derivative, step)


def _compute_residuals_vjp(
    chunk: Chunk, cotangent: Array, fitted: Array, observed: Array | None = None
) -> dict[str, Array]:
    cotangent = chunk.engine.xp.where(chunk.engine.xp.isnan(fitted), 0.0, cotangent)
    return {"y" if observed is None else "observed": cotangent, "fitted": -cotangent}


@declare_statistic("residuals", PER_POINT, inputs=("fitted",), vjp=_compute_residuals_vjp)
def compute_residuals(chunk: Chunk, fitted: Array) -> Array:
    return chunk.to_floats(chunk.raw_arrays.y) - fitted


compute_wide_residuals = compute_residuals.make_variant("wide_residuals", outputs=WIDE_PER_POINT)


@declare_statistic(
    "rate_residuals",
    PER_POINT,
    inputs=("observed", "fitted"),
    vjp=_compute_residuals_vjp,
    reads_series=False,
    is_matrix_only=True,
)
def compute_rate_residuals(chunk: Chunk, observed: Array, fitted: Array) -> Array:
    return observed - fitted


def _compute_robustness_weights_vjp(
    chunk: Chunk, cotangent: Array, final_weights: Array | None = None
) -> dict[str, Array]:
    series = PreparedSeries(chunk)
    backward_pass = BackwardPass(series)
    if final_weights is None:
        return {"y": backward_pass.grad_y}
    grad_weights = safe_divide(series.points.to_engine_order(cotangent, 0.0), series.prior_weights)
    return {"y": backward_pass.grad_y, "final_weights": backward_pass.to_input_order(grad_weights)}


@declare_statistic(
    "robustness_weights", PER_POINT, inputs=("final_weights",), vjp=_compute_robustness_weights_vjp
)
def compute_robustness_weights(chunk: Chunk, final_weights: Array | None = None) -> Array:
    """Return `final_weights` over the prior weights; for `side="left"`, as first assigned."""
    weighted_fit = WeightedFit.from_chunk(chunk, final_weights)
    weights = weighted_fit.iteration.get_causal_weights(weighted_fit.weights)
    return weighted_fit.series.finalize_weights(weighted_fit.to_robustness_weights(weights))


@declare_statistic(
    "leverage", {"hat_diagonal": PER_POINT, "df": PER_SERIES}, inputs=("final_weights",)
)
def compute_leverage(chunk: Chunk, final_weights: Array | None = None) -> Leverage:
    weighted_fit, xp = WeightedFit.from_chunk(chunk, final_weights), chunk.engine.xp
    series, (leverage, df) = weighted_fit.series, weighted_fit.compute_leverage()
    return Leverage(series.finalize_weights(leverage), xp.where(series.point_count > 0, df, nan))


@declare_statistic("point_count", PER_SERIES)
def compute_point_count(chunk: Chunk) -> Array:
    return chunk.engine.xp.astype(prepare_chunk(chunk).point_count, chunk.engine.value_dtype)


@declare_statistic(
    "iid_unit_stderr",
    PER_TARGET,
    inputs=("final_weights",),
    parameters={"derivative": int, "step": float},
)
def compute_unit_stderr(
    chunk: Chunk, derivative: int, step: float, final_weights: Array | None = None
) -> Array:
    """Return the standard errors at the targets, over `IidNoise.stderr_scale`."""
    weighted_fit = WeightedFit.from_chunk(chunk, final_weights)
    series, stderr = weighted_fit.series, sqrt_grad_safe(weighted_fit.compute_variance(derivative))
    return series.finalize_output(series.rescale_derivative(stderr, derivative, step))


@fuse_rows
def _divide_by_maximum(engine: Engine, weights: Array) -> Array:
    return safe_divide(weights, engine.xp.max(weights, axis=1, keepdims=True))


@fuse_rows
def _estimate_iid_scales(
    engine: Engine,
    point_fit: PointFit,
    prior_weights: Array,
    variance: Array,
    squared_norm: Array,
    weighting: Weighting | None,
    blend: Array | None,
    has_unit_weights: bool,
) -> tuple[IidNoise, Array]:
    """Return the noise in the engine's order and units, and the residuals' scale over `y_scale`.

    `weighting` is None for `it=0`. `blend` is `Discreteness.blend`, or None if no rule for tied
    values applies.
    """
    xp, (y, y_scale, weights, robustness, fit, influence) = engine.xp, point_fit
    active_mask, leverage = weights > 0.0, compute_hat_diagonal(engine, weights, influence)[0]
    residual_fraction = xp.where(active_mask, 1.0 - 2.0 * leverage + squared_norm, 0.0)
    residual_df = row_dot(robustness, residual_fraction)
    residual_df = xp.where(residual_df > MIN_RESIDUAL_DF, residual_df, nan)

    weighted_residuals = residuals = (y - fit) / y_scale
    if not has_unit_weights:
        residuals = xp.where(active_mask, residuals, 0.0)
        weighted_residuals = weights * residuals
    sigma = stderr_scale = rms = xp.sqrt(row_dot(weighted_residuals, residuals) / residual_df)
    if weighting is not None:
        # The weights follow the residuals, so the fit varies as an M-estimate does: by
        # E[ψ²] / E[ψ′]². The variance under fixed weights already holds E[w²] / E[w]².
        psi_derivative = weighting.compute_psi_derivative(robustness)
        total_weight = xp.sum(weights, axis=1, keepdims=True)
        sensitivity = total_weight / row_dot(prior_weights, psi_derivative)
        psi_variance = row_dot(weighted_residuals, robustness * residuals) / residual_df
        robustness_sum = xp.sum(robustness, axis=1, keepdims=True)
        psi_variance = psi_variance * robustness_sum / row_dot(robustness, robustness)
        stderr_scale = abs(sensitivity) * xp.sqrt(psi_variance)
        sigma = rms / weighting.weighted_variance_ratio**0.5
        sigma = sigma if blend is None else sigma + blend * (rms - sigma)
    unit_stderr = sqrt_grad_safe(variance)
    return IidNoise(sigma * y_scale, stderr_scale * y_scale, residual_df, unit_stderr), rms


@declare_statistic(
    "iid_noise",
    dict.fromkeys(IidNoise._fields, PER_SERIES) | {"unit_stderr": PER_POINT},
    inputs=("final_weights",),
)
def estimate_iid_noise(chunk: Chunk, final_weights: Array | None = None) -> IidNoise:
    weighted_fit, engine = WeightedFit.from_chunk(chunk, final_weights), chunk.engine
    series, weights, weighting = weighted_fit.series, weighted_fit.weights, weighted_fit.weighting
    point_fit = weighted_fit.fit_points(series.point_windows)
    variance = weighted_fit.compute_variance()
    squared_norm = variance  # Σ l², which does not depend on the weights' unit
    if series.is_weighted:
        relative_weights = _divide_by_maximum(engine, weights)
        squared_norm = series.point_windows.compute_variance(relative_weights, relative_weights)
    is_unweighted = weighting is None and weights is series.prior_weights and not series.is_weighted
    has_unit_weights = is_unweighted and series.points.sorted_observed_mask is None
    blend = None
    if weighting is not None and chunk.model.has_adaptive_iterations:
        discreteness = detect_discreteness(series)
        blend = None if discreteness is None else discreteness.blend
    noise, residual_scale = _estimate_iid_scales(
        engine,
        point_fit,
        series.prior_weights,
        variance,
        squared_norm,
        weighting,
        blend,
        has_unit_weights,
    )
    if engine.uses_float32:
        engine.requirements.require_resolution(
            residual_scale, engine.xp.sqrt(series.typical_weight)
        )
    sigma, stderr_scale = map(series.to_input_units, noise[:2])
    return IidNoise(
        sigma, stderr_scale, noise.residual_df, series.finalize_output(noise.unit_stderr)
    )
