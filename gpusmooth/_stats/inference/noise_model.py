"""The estimate of `noise="auto"`: a variance that changes along x, and AR(1) correlation.

docs/method.md has the formulas. Variances are in units of `nonzero_y_scale` squared, and for a
point of typical weight, so that none overflows. Arrays over the points are in the engine's order.
"""

from math import nan
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.robust import fill_nan_from_previous
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot, safe_divide, sqrt_grad_safe
from ..._lib.typing import Array, Operand
from ..formulas import clip_below
from ..prepare.surface import PreparedSurface
from ..robust.bisquare import Weighting
from ..robust.discrete import detect_discreteness
from .autocorrelation import SerialCorrelation, estimate_serial_correlation, make_zero_correlation
from .formulas import compute_residual_fraction
from .iid import MIN_RESIDUAL_DF, PointFit, WeightedFit, compute_hat_diagonal
from .kernel_constants import (
    EquivalentKernelConstants,
    compute_kernel_constants,
    compute_product_constants,
)
from .local_means import LocalMeanDesign, LocalMeanTest, MeanWeights, WeightedMeans
from .surface_means import SurfaceMeans

MIN_RESIDUAL_FRACTION = 0.02  # of a point's variance that stays in its residual
MIN_PSI2_RELATIVE_VARIANCE = 1.4  # the variance of ψ² over its squared mean, under normal noise
MIN_WEIGHT_VARIANCE = 0.015  # the variance of the robustness weights under normal noise
MIN_MEAN_WEIGHT, MAX_FEEDBACK = 0.1, 0.9  # reached only where most points are rejected
MIN_SATTERTHWAITE_DF = 4.0
MIN_RELATIVE_VARIANCE = 1e-6  # a local variance over the global one

# Calibrated on simulations, which `python -m bench defaults` repeats.
ROBUST_ABSORPTION = 0.25  # robustness raises a point's leverage, which shrinks its residual
# Residuals understate the feedback where it or the leverage is high.
FEEDBACK_SELF_GAIN, FEEDBACK_LEVERAGE_GAIN = 0.1, 1.2
RHO_DF_DIVISOR = 2.5  # the estimate of ρ has (point count / this) degrees of freedom


class NoiseModel(NamedTuple):
    variance: Array  # (B, N): E[ψ²] / E[w]² about each point
    feedback: Array  # (B, N): 1 - E[ψ′] / E[w], the fraction of a fit's error passed to the next
    rho: Array  # (B, 1) from here on: the AR(1) correlation that the bands assume
    frequency: Array  # 1 over the number of distinct x in a radius
    autocorrelation: Array  # the lag-1 estimate, without the adjustments of `rho`
    residual_df: Array
    df: Array
    stderr: Operand = None  # (B, N): of the curve at the points; set by `estimate_noise`


class RobustnessMoments(NamedTuple):
    """Global moments of the robustness weights w, each (B, 1)."""

    mean: Array
    mean_slope: Array  # of ψ′
    variance: Array


class ResidualMoments(NamedTuple):
    """Global statistics of a fit's residuals, each (B, 1)."""

    df: Array
    sum_of_squares: Array  # of ψ
    variance: Array  # the mean of ψ², corrected for leverage
    psi2_variance: Array  # the variance of that ψ², over its squared mean
    has_residuals: Array
    design_effect: Array | float  # the variance inflation from unequal prior weights
    robustness: RobustnessMoments | None  # None for `it=0`
    total_variance: Array | None  # of y; None unless the fit is a reference fit


class ResidualSeries(NamedTuple):
    """Functions of each residual, (B, N)."""

    psi: Array  # times the root of the normalized prior weight
    relative_psi2: Array  # ψ² corrected for leverage, over its mean
    psi_derivative: Array | None  # None for `it=0`


class LocalNoise(NamedTuple):
    """The local means of the noise, shrunk toward the global ones."""

    variance: Array  # (B, N), up to a factor for each series
    feedback: Array | None  # (B, N), or None for `it=0`
    mean_ratio: Array  # (B, 1) from here on: the mean of the local over the global E[ψ²]
    local_weight: Array  # of the local means against the global ones
    psi2_variance: Array  # as in `ResidualMoments`, with the inflation from serial correlation


@fuse_rows
def _summarize_residuals(
    engine: Engine,
    point_fit: PointFit,
    mean_weights: MeanWeights,
    absorption_ratio: float,
    weighting: Weighting | None,
    is_weighted: bool,
    is_reference: bool,
) -> tuple[ResidualSeries, ResidualMoments]:
    """Return the statistics of the residuals of `point_fit`. `weighting` is None for `it=0`."""
    xp, n, compute_mean = engine.xp, mean_weights.point_count, mean_weights.compute_mean
    y, y_scale, weights, robustness, fit, influence = point_fit
    leverage, df = compute_hat_diagonal(engine, weights, influence)
    psi = xp.where(weights > 0.0, robustness * (y - fit), 0.0) / y_scale
    if is_weighted:
        psi = psi * sqrt_grad_safe(mean_weights.values)
    residual_fraction = compute_residual_fraction(leverage, absorption_ratio)
    squared_psi = psi * psi / clip_below(residual_fraction, MIN_RESIDUAL_FRACTION)
    variance = compute_mean(squared_psi)
    relative_psi2 = safe_divide(squared_psi, variance)

    psi_derivative = robustness_moments = total_variance = None
    if weighting is not None:
        psi_derivative, mean = (
            weighting.compute_psi_derivative(robustness),
            compute_mean(robustness),
        )
        robustness_moments = RobustnessMoments(
            mean, compute_mean(psi_derivative), compute_mean(robustness * robustness) - mean * mean
        )
    if is_reference:
        centered_y = y / y_scale
        centered_y = centered_y - compute_mean(centered_y)
        total_variance = compute_mean(centered_y**2) * n / xp.maximum(n - 1.0, n / 2)
    moments = ResidualMoments(
        df=df,
        sum_of_squares=row_dot(psi, psi),
        variance=variance,
        psi2_variance=compute_mean(relative_psi2 * relative_psi2) - 1.0,
        has_residuals=row_dot(mean_weights.values, residual_fraction) > MIN_RESIDUAL_DF,
        design_effect=compute_mean(mean_weights.values) if is_weighted else 1.0,
        robustness=robustness_moments,
        total_variance=total_variance,
    )
    return ResidualSeries(psi, relative_psi2, psi_derivative), moments


def _compute_local_means(
    means: WeightedMeans, residuals: ResidualSeries, robustness: Array, moments: ResidualMoments
) -> list[Array]:
    """Return the local means of `relative_psi2`, and for a robust fit those of w and of ψ′."""
    local_means = [means.compute_local_mean(residuals.relative_psi2, 1.0)]
    if moments.robustness is not None and residuals.psi_derivative is not None:
        mean, mean_slope, _ = moments.robustness
        local_means.append(means.compute_local_mean(robustness, mean))
        local_means.append(means.compute_local_mean(residuals.psi_derivative, mean_slope))
    return local_means


@fuse_rows
def _shrink_local_means(
    engine: Engine,
    local_means: list[Array],
    design: LocalMeanDesign,
    moments: ResidualMoments,
    rho: Array,
) -> LocalNoise:
    """Shrink the results of `_compute_local_means` toward the global means.

    Where the noise variance is high, ψ² saturates, and only the robustness weights reveal it.
    """
    mean_test = LocalMeanTest(engine, design, moments.design_effect)
    compute_mean = design.weights.compute_mean
    psi2_inflation = (1.0 + rho * rho) / (1.0 - rho * rho)  # ψ² of AR(1) noise is correlated too
    psi2_variance = psi2_inflation * clip_below(moments.psi2_variance, MIN_PSI2_RELATIVE_VARIANCE)
    local_psi2 = clip_below(fill_nan_from_previous(local_means[0], 1.0), MIN_RELATIVE_VARIANCE)
    local_weight = mean_test.compute_local_weight(local_psi2 - 1.0, psi2_variance)
    if moments.robustness is None:
        ratio = local_psi2**local_weight
        return LocalNoise(ratio, None, compute_mean(ratio), local_weight, psi2_variance)

    mean, mean_slope, weight_variance = moments.robustness
    deviations = fill_nan_from_previous(local_means[1], mean) - mean
    slope_deviations = fill_nan_from_previous(local_means[2], mean_slope) - mean_slope
    weight_variance = psi2_inflation * clip_below(weight_variance, MIN_WEIGHT_VARIANCE)
    robustness_local_weight = mean_test.compute_local_weight(deviations, weight_variance)
    local_weight = engine.xp.maximum(local_weight, robustness_local_weight)
    local_mean = clip_below(mean + local_weight * deviations, MIN_MEAN_WEIGHT)
    feedback = 1.0 - (mean_slope + local_weight * slope_deviations) / local_mean
    leverage = moments.df / design.weights.point_count
    feedback = feedback * (1.0 + FEEDBACK_SELF_GAIN * feedback + FEEDBACK_LEVERAGE_GAIN * leverage)
    ratio, feedback = local_psi2**local_weight, clip_value(feedback, 0.0, MAX_FEEDBACK)
    variance = ratio / (local_mean * local_mean)
    return LocalNoise(variance, feedback, compute_mean(ratio), local_weight, psi2_variance)


class SampleSizes(NamedTuple):
    """Each field is (B, 1), as floats."""

    point_count: Array
    x_count: Array  # of distinct x
    effective_size: Array  # of a local mean


@fuse_rows
def _scale_local_noise(
    engine: Engine,
    local_noise: LocalNoise,
    moments: ResidualMoments,
    correlation: SerialCorrelation,
    sizes: SampleSizes,
    kernel: EquivalentKernelConstants,
    y_step: Array | None,
    has_ties: bool,
) -> tuple[Array, Array, Array, Array]:
    """Return `variance`, `feedback`, `autocorrelation` and `residual_df` of the `NoiseModel`.

    `y_step` is the distance between the levels of discrete values, or None if there are none.
    """
    xp, (n, x_count, effective_size), df, rho = engine.xp, sizes, moments.df, correlation.rho
    normalizer = correlation.residual_fraction * local_noise.mean_ratio
    variance_scale = moments.variance * correlation.white_residual_fraction / normalizer

    # Satterthwaite's degrees of freedom, through their reciprocal: half the relative variance of
    # the estimate of the fit's variance.
    window_size = n * kernel.peak / (kernel.squared_norm * df)
    local_fraction = local_noise.local_weight * local_noise.local_weight
    inverse_df = local_fraction / xp.hypot(window_size, effective_size)
    inverse_df = inverse_df + (1.0 - local_fraction) / (n - df)
    inverse_df = 0.5 * local_noise.psi2_variance * moments.design_effect * inverse_df
    has_rho_estimate = correlation.lag1_correlation != 0.0
    rho_sample_size = x_count * correlation.residual_fraction**2 * (1.0 - rho * rho)
    rho_term = RHO_DF_DIVISOR * xp.astype(has_rho_estimate, engine.value_dtype) / rho_sample_size
    inverse_df = inverse_df + rho_term

    if has_ties:  # points at one x may share an error, as the sales of one day do
        between_df = x_count * correlation.white_residual_fraction
        variance_ratio = correlation.sum_of_squares / between_df * (n - df) / moments.sum_of_squares
        is_significant = variance_ratio > 1.0 + 4.0 / xp.sqrt(x_count)
        has_shared_error = is_significant & has_rho_estimate & (x_count < n)
        variance_scale = xp.where(has_shared_error, variance_scale * variance_ratio, variance_scale)
        inverse_df = xp.where(has_shared_error, inverse_df + 1.0 / (x_count - df), inverse_df)
    variance = local_noise.variance * variance_scale
    if y_step is not None:  # a window without events still has variance
        variance = clip_below(variance, y_step**2 / window_size)

    feedback = xp.zeros_like(variance) if local_noise.feedback is None else local_noise.feedback
    residual_df = xp.minimum(clip_below(1.0 / inverse_df, MIN_SATTERTHWAITE_DF), n - df)
    has_residuals = moments.has_residuals
    # Where a reference fit interpolates, all the variation of y counts as noise.
    if moments.total_variance is not None:
        variance = xp.where(has_residuals, variance, moments.total_variance)
        feedback = xp.where(has_residuals, feedback, 0.0)
        residual_df = xp.where(has_residuals & (residual_df > 1.0), residual_df, 1.0)
        has_residuals = n > 1.0
    autocorrelation = xp.where(has_residuals, correlation.lag1_correlation, nan)
    return variance, feedback, autocorrelation, xp.where(has_residuals, residual_df, nan)


def fit_noise_model(weighted_fit: WeightedFit) -> NoiseModel:
    """Estimate the noise from the residuals of `weighted_fit`."""
    series, engine, xp = weighted_fit.series, weighted_fit.series.engine, weighted_fit.xp
    model, is_ordered = series.model, not isinstance(series, PreparedSurface)
    pass_spec = model.pass_spec._replace(is_causal=False)
    kernel = compute_product_constants(pass_spec, len(series.chunk.x))
    means = (WeightedMeans if is_ordered else SurfaceMeans)(series)
    windows = series.point_windows
    if model.pass_spec.is_causal:  # the residuals of centered windows estimate the noise better
        windows = series.get_windows(False, pass_spec=pass_spec)
    residuals, moments = _summarize_residuals(
        engine,
        weighted_fit.fit_points(windows),
        means.weights,
        kernel.absorption_ratio + ROBUST_ABSORPTION * (model.it > 0),
        weighted_fit.weighting,
        series.is_weighted,
        model.is_reference,
    )
    if engine.uses_float32:
        engine.requirements.require_resolution(xp.sqrt(moments.variance), engine.arrays.scalar(1.0))
    if is_ordered:
        correlation = estimate_serial_correlation(means.lags, residuals.psi, moments.df, kernel)
    else:
        correlation = make_zero_correlation(xp.zeros_like(moments.df))
    rho, x_count = correlation.rho, means.lags.unique_x_count

    local_means = _compute_local_means(means, residuals, weighted_fit.robustness, moments)
    local_noise = _shrink_local_means(engine, local_means, means.describe_design(), moments, rho)
    discreteness, has_ties = detect_discreteness(series), means.lags.ties is not None
    y_step = None if discreteness is None else discreteness.step / series.nonzero_y_scale
    sizes = SampleSizes(means.point_count, x_count, means.effective_size)
    variance, feedback, autocorrelation, residual_df = _scale_local_noise(
        engine, local_noise, moments, correlation, sizes, kernel, y_step, has_ties
    )
    df, frequency = moments.df, correlation.frequency
    if model.pass_spec.is_causal:
        df = weighted_fit.compute_leverage().df
        frequency = df / (compute_kernel_constants(model.pass_spec).peak * x_count)
    return NoiseModel(variance, feedback, rho, frequency, autocorrelation, residual_df, df)
