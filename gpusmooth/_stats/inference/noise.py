"""The statistics of `noise="auto"`: a `NoiseModel`, and the standard errors that follow from it.

Variances are in units of `nonzero_y_scale` squared, for a point of typical weight.
"""

from math import nan
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import apply_nan_safe, sqrt_grad_safe
from ..._lib.typing import Array
from ..prepare.gaps import compute_line_weight
from ..prepare.series import PreparedSeries
from ..prepare.surface import prepare_chunk
from ..spec import (
    PER_POINT,
    PER_SERIES,
    PER_TARGET,
    WIDE_PER_POINT,
    WIDE_PER_SERIES,
    declare_statistic,
)
from .formulas import compute_ar1_inflation
from .iid import MIN_RESIDUAL_DF, WeightedFit, compute_nonrobust_df
from .kernel_constants import compute_kernel_constants, compute_product_constants
from .local_means import LOCAL_MEAN_SPEC, FixedScales, normalize_prior_weights
from .noise_model import NoiseModel, fit_noise_model

MAX_GAP_VARIANCE = 0.55  # of normal values with an interquartile range of 1, as scaled y has
NOISE_INPUTS = NoiseModel._fields[:-1]  # the fields that later statistics take as inputs


class TransferredNoise(NamedTuple):
    """The fields of a `NoiseModel` that depend on a fit's windows."""

    frequency: Array
    residual_df: Array
    df: Array
    stderr: Array


class FitVariance(NamedTuple):
    """The terms of a fit's variance at the targets, which `_combine_variance_terms` takes."""

    iid_variance: Array  # (B, M): without serial correlation
    line_weight: Array | None  # (B, M): of the line across a gap, if there may be one
    rho: Array  # (B, 1) from here on, as in `NoiseModel`
    frequency: Array
    residual_df: Array
    kernel_frequency: float  # per radius
    exponent: float  # of `compute_ar1_inflation`


@declare_statistic(
    "noise_model",
    dict.fromkeys(NoiseModel._fields, WIDE_PER_SERIES)
    | dict.fromkeys(("variance", "feedback"), WIDE_PER_POINT)
    | {"autocorrelation": PER_SERIES, "stderr": PER_POINT},
    inputs=("final_weights",),
)
def estimate_noise(chunk: Chunk, final_weights: Array | None = None) -> NoiseModel:
    """Return `fit_noise_model` in the input order, with the curve's standard errors."""
    weighted_fit = WeightedFit.from_chunk(chunk, final_weights)
    noise_model, series = fit_noise_model(weighted_fit), weighted_fit.series
    stderr = _compute_stderr(series, noise_model, 0, 1.0)
    variance, feedback = map(series.points.to_input_order, noise_model[:2])
    return noise_model._replace(variance=variance, feedback=feedback, stderr=stderr)


@fuse_rows
def _transfer_frequency_and_df(
    engine: Engine,
    reference_noise: NoiseModel,
    reference_peak: float,
    df: Array,
    peak: float,
    point_count: Array,
) -> tuple[Array, Array]:
    """Return `frequency` and `residual_df` for a fit with `df`, whose kernel has this `peak`."""
    frequency = reference_noise.frequency * (df / peak) / (reference_noise.df / reference_peak)
    has_residuals = engine.xp.astype(point_count, df.dtype) - df > MIN_RESIDUAL_DF
    return frequency, engine.xp.where(has_residuals, reference_noise.residual_df, nan)


@declare_statistic(
    "noise_transfer",
    dict.fromkeys(TransferredNoise._fields, WIDE_PER_SERIES) | {"stderr": PER_POINT},
    inputs=NOISE_INPUTS,
    parameters={"reference_spec": PassSpec._make},
)
def transfer_noise(chunk: Chunk, reference_spec: PassSpec) -> TransferredNoise:
    """Apply the reference fit's `NoiseModel`, from the `NOISE_INPUTS`, to this fit's windows."""
    series = prepare_chunk(chunk)
    reference_noise, df = read_noise_model(series), compute_nonrobust_df(series)
    peak = compute_product_constants(series.model.pass_spec, len(chunk.x)).peak
    reference_peak = compute_product_constants(reference_spec, len(chunk.x)).peak
    frequency, residual_df = _transfer_frequency_and_df(
        chunk.engine, reference_noise, reference_peak, df, peak, series.point_count
    )
    noise_model = reference_noise._replace(frequency=frequency, residual_df=residual_df)
    stderr = _compute_stderr(series, noise_model, 0, 1.0)
    return TransferredNoise(frequency, residual_df, df, stderr)


def read_noise_model(series: PreparedSeries) -> NoiseModel:
    """Return the chunk's `NOISE_INPUTS`, which `estimate_noise` computed, in the engine's order."""
    inputs = [series.chunk.inputs[name] for name in NOISE_INPUTS]
    inputs[:2] = (series.points.to_engine_order(array, 0.0) for array in inputs[:2])
    return NoiseModel(*inputs)


@fuse_rows
def _apply_feedback(
    engine: Engine, weights: Array, variance: Array, feedback: Array, resmoothing_gain: float
) -> tuple[Array, Array]:
    """Return the weights and the variances of the pass whose variance is the robust fit's."""
    damping = 1.0 - resmoothing_gain * feedback
    return weights * damping, variance / damping


def _run_variance_pass(
    series: PreparedSeries, noise_model: NoiseModel, derivative: int
) -> FitVariance:
    kernel = compute_kernel_constants(series.model.pass_spec)
    weights, point_variance = _apply_feedback(
        series.engine,
        normalize_prior_weights(series),
        noise_model.variance,
        noise_model.feedback,
        kernel.resmoothing_gains[derivative],
    )
    return FitVariance(
        series.target_windows.compute_variance(weights, point_variance, derivative),
        None if derivative else compute_line_weight(series),
        noise_model.rho,
        noise_model.frequency,
        noise_model.residual_df,
        kernel.frequencies[derivative],
        0.8 if derivative else 0.5,
    )


@fuse_rows
def _combine_variance_terms(engine: Engine, terms: FitVariance) -> Array:
    xp, frequency = engine.xp, terms.kernel_frequency * terms.frequency
    ar1_inflation = compute_ar1_inflation(terms.rho, frequency, terms.exponent)
    ar1_inflation = xp.where(xp.isnan(terms.residual_df), nan, ar1_inflation)
    variance = apply_nan_safe(lambda values: abs(values) * ar1_inflation, terms.iid_variance)
    if terms.line_weight is None:
        return variance
    weight = xp.astype(terms.line_weight, engine.value_dtype)
    return apply_nan_safe(
        lambda values: (1.0 - weight) * values + weight * clip_value(values, 0.0, MAX_GAP_VARIANCE),
        variance,
    )


def compute_fit_variance(
    series: PreparedSeries, noise_model: NoiseModel, derivative: int = 0
) -> Array:
    """Return the fit's variance at the targets, (B, M). A derivative is per radius."""
    terms = _run_variance_pass(series, noise_model, derivative)
    return _combine_variance_terms(series.engine, terms)


@fuse_rows
def _convert_to_stderr(engine: Engine, terms: FitVariance, y_scale: Array) -> Array:
    stderr = sqrt_grad_safe(_combine_variance_terms(engine, terms))
    return apply_nan_safe(lambda values: values * y_scale, stderr)


def _compute_stderr(
    series: PreparedSeries, noise_model: NoiseModel, derivative: int, step: float
) -> Array:
    terms = _run_variance_pass(series, noise_model, derivative)
    stderr = _convert_to_stderr(series.engine, terms, series.nonzero_y_scale)
    stderr = series.rescale_derivative(stderr, derivative, step)
    return series.finalize_output(series.to_input_units(stderr))


@declare_statistic(
    "noise_stderr", PER_TARGET, inputs=NOISE_INPUTS, parameters={"derivative": int, "step": float}
)
def compute_stderr(chunk: Chunk, derivative: int, step: float) -> Array:
    series = prepare_chunk(chunk)
    return _compute_stderr(series, read_noise_model(series), derivative, step)


@fuse_rows
def _remove_feedback(
    engine: Engine, variance: Array, feedback: Array, resmoothing_gain: float
) -> Array:
    """Return the variance of a new point, from the fields of a `NoiseModel`."""
    return abs(variance / (1.0 - resmoothing_gain * feedback) ** 2)


def compute_point_variance(series: PreparedSeries, noise_model: NoiseModel) -> Array:
    """Return the variance of a new point at each target, (B, M)."""
    engine, kernel = series.engine, compute_kernel_constants(series.model.pass_spec)
    gain = kernel.resmoothing_gains[0]
    variance = _remove_feedback(engine, noise_model.variance, noise_model.feedback, gain)
    if not series.has_separate_targets:
        return variance
    nearest_windows = series.get_windows(True, 0.0, 4, LOCAL_MEAN_SPEC)
    scales = FixedScales(engine.arrays.scalar(0.0), engine.arrays.scalar(1.0))
    return abs(nearest_windows.smooth(series.points.make_unit_weights(), variance, scales)[0])


@fuse_rows
def _convert_to_std(
    engine: Engine, variance: Array, typical_weight: Array, y_scale: Array
) -> Array:
    return sqrt_grad_safe(variance) * engine.xp.sqrt(typical_weight) * y_scale


@declare_statistic("noise_std", PER_TARGET, inputs=NOISE_INPUTS)
def compute_point_std(chunk: Chunk) -> Array:
    """Return the standard deviation of a new point of weight 1 at each target."""
    series = prepare_chunk(chunk)
    variance = compute_point_variance(series, read_noise_model(series))
    std = _convert_to_std(chunk.engine, variance, series.typical_weight, series.nonzero_y_scale)
    return series.finalize_output(series.to_input_units(std))
