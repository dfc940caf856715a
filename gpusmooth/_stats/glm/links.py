"""Statistics that map the log or logit scale back to rates and probabilities, elementwise.

`eta` is the fit on the link scale, (B, M), and `max_float` the largest value of the result dtype.
"""

from collections.abc import Callable
from math import log, nan
from statistics import NormalDist
from typing import Any, Concatenate, NamedTuple

from ..._engines.base import Engine
from ..._inputs.chunk import Chunk
from ..._inputs.options import ModelOptions
from ..._lib.arrays import apply_nan_safe, sqrt_grad_safe
from ..._lib.typing import Array
from ..formulas import clip_below, clip_to_bounds
from ..spec import PER_TARGET, WIDE_PER_TARGET, P, R, StatisticSpec, declare_statistic
from . import formulas

# A simultaneous band reaches far into the tail, where a random cluster of events is likelier than
# Wald's interval says. This is the leading term of an interval on the cube-root scale.
TAIL_SKEWNESS = 1 / 6
MAX_PREDICTED_COUNT = 1e38  # of a prediction band, within float32's range

_ELEMENTWISE = {"reads_series": False, "is_matrix_only": True}
_BOUND_OUTPUTS = {"lower": PER_TARGET, "upper": PER_TARGET}

Formula = Callable[..., Any]


class Link(NamedTuple):
    """The formulas of one family."""

    forward: Formula
    inverse: Formula
    inverse_derivative: Formula  # also the variance of one unit of exposure or of one trial
    curvature: Formula  # the second derivative of `inverse` over its first
    compute_working_response: Formula
    shrink_fit: Formula
    is_bounded: bool  # whether the response is at most 1


LINKS = {
    "poisson": Link(
        forward=formulas.apply_log_link,
        inverse=formulas.invert_log_link,
        inverse_derivative=formulas.invert_log_link,
        curvature=formulas.compute_log_link_curvature,
        compute_working_response=formulas.compute_poisson_working_response,
        shrink_fit=formulas.shrink_rate,
        is_bounded=False,
    ),
    "binomial": Link(
        forward=formulas.apply_logit_link,
        inverse=formulas.expit,
        inverse_derivative=formulas.compute_bernoulli_variance,
        curvature=formulas.compute_logit_link_curvature,
        compute_working_response=formulas.compute_binomial_working_response,
        shrink_fit=formulas.shrink_probability,
        is_bounded=True,
    ),
}


class IntervalBounds(NamedTuple):
    lower: Array
    upper: Array


def get_link(model: ModelOptions) -> Link:
    return LINKS[model.family]


def apply_to_eta(engine: Engine, formula: Formula, eta: Array, max_float: float) -> Array:
    """Return `formula` of `eta`, which is first clipped so that its exponential is finite."""
    max_eta = log(min(max_float, float(engine.xp.finfo(eta.dtype).max))) - 0.01
    return apply_nan_safe(lambda values: formula(clip_to_bounds(values, -max_eta, max_eta)), eta)


def _fill_missing_inputs(
    chunk: Chunk, eta: Array, max_float: float, *arrays: Array
) -> tuple[Array, ...]:
    """Return the NaN mask, then the inverse link's slope and curvature, and `arrays`.

    Masked entries are set to 1, since a NaN in a product makes its other factor's gradient NaN.
    """
    engine, xp, link = chunk.engine, chunk.engine.xp, get_link(chunk.model)
    slope = apply_to_eta(engine, link.inverse_derivative, eta, max_float)
    curvature = apply_to_eta(engine, link.curvature, eta, max_float)
    nan_mask = xp.isnan(slope)
    for array in arrays:
        nan_mask = nan_mask | xp.isnan(array)
    return nan_mask, *(xp.where(nan_mask, 1.0, array) for array in (slope, curvature, *arrays))


def _declare_link_statistic(
    name: str, *inputs: str, outputs: Any = PER_TARGET, **parameters: type
) -> Callable[[Callable[Concatenate[Chunk, P], R]], StatisticSpec[P, R]]:
    """Declare a statistic of `eta` and `max_float`, with further `inputs` and `parameters`."""
    inputs, parameters = ("eta", *inputs), {"max_float": float, **parameters}
    return declare_statistic(name, outputs, inputs=inputs, parameters=parameters, **_ELEMENTWISE)


@_declare_link_statistic("link_inverse")
def compute_mean_response(chunk: Chunk, eta: Array, max_float: float) -> Array:
    return apply_to_eta(chunk.engine, get_link(chunk.model).inverse, eta, max_float)


@_declare_link_statistic("link_derivative", "eta_slope", "eta_curvature")
def compute_derivative(
    chunk: Chunk, eta: Array, eta_slope: Array, max_float: float, eta_curvature: Array | None = None
) -> Array:
    """Return the first derivative, or with `eta_curvature` the second, by the chain rule."""
    derivatives = [eta_slope] if eta_curvature is None else [eta_slope, eta_curvature]
    nan_mask, slope, curvature, *arrays = _fill_missing_inputs(chunk, eta, max_float, *derivatives)
    eta_slope = arrays[0]
    factor = eta_slope if eta_curvature is None else arrays[1] + curvature * eta_slope * eta_slope
    return chunk.engine.xp.where(nan_mask, nan, slope * factor)


@_declare_link_statistic("link_stderr", "eta_stderr")
def compute_stderr(chunk: Chunk, eta: Array, eta_stderr: Array, max_float: float) -> Array:
    """Return the curve's standard error, by the delta method."""
    nan_mask, slope, _, eta_stderr = _fill_missing_inputs(chunk, eta, max_float, eta_stderr)
    return chunk.engine.xp.where(nan_mask, nan, slope * eta_stderr)


@_declare_link_statistic(
    "link_slope_stderr", "eta_stderr", "eta_slope", "eta_slope_stderr", "slope_level_ratio"
)
def compute_slope_stderr(
    chunk: Chunk,
    eta: Array,
    eta_stderr: Array,
    eta_slope: Array,
    eta_slope_stderr: Array,
    slope_level_ratio: Array,
    max_float: float,
) -> Array:
    """Return the standard error of the first derivative, from those of `eta` and `eta_slope`."""
    inputs = eta_stderr, eta_slope, eta_slope_stderr, slope_level_ratio
    nan_mask, slope, curvature, *arrays = _fill_missing_inputs(chunk, eta, max_float, *inputs)
    eta_stderr, eta_slope, eta_slope_stderr, slope_level_ratio = arrays
    correlated_error = slope_level_ratio * eta_stderr
    variance = clip_below(eta_slope_stderr**2 - correlated_error**2, 0.0)
    variance = variance + (correlated_error + curvature * eta_slope * eta_stderr) ** 2
    return chunk.engine.xp.where(nan_mask, nan, slope * sqrt_grad_safe(variance))


@_declare_link_statistic(
    "link_confidence_bounds",
    "lower",
    "upper",
    "other_lower",
    "other_upper",
    outputs=_BOUND_OUTPUTS,
    simultaneous=bool,
)
def compute_confidence_bounds(
    chunk: Chunk,
    eta: Array,
    lower: Array,
    upper: Array,
    max_float: float,
    simultaneous: bool,
    other_lower: Array | None = None,
    other_upper: Array | None = None,
) -> IntervalBounds:
    """Return the interval from the wider of two Wald intervals, which may be the same.

    They are `lower`..`upper` and `other_lower`..`other_upper`, on the link scale and centered on
    the scoring fit. The result also contains the curve `eta`.
    """
    engine, xp, link = chunk.engine, chunk.engine.xp, get_link(chunk.model)
    curvature = apply_to_eta(engine, link.curvature, eta, max_float)
    nan_mask = xp.isnan(eta) | xp.isnan(lower) | xp.isnan(upper)
    if other_lower is not None and other_upper is not None:  # optional in programs from 0.2.0
        lower = xp.where(other_lower < lower, other_lower, lower)
        upper = xp.where(other_upper > upper, other_upper, upper)
    arrays = eta, lower, upper, (TAIL_SKEWNESS if simultaneous else 0.0) * curvature
    bounds = formulas.adjust_wald_interval(*(xp.where(nan_mask, 0.0, array) for array in arrays))
    bounds = [xp.where(nan_mask, nan, bound) for bound in bounds]
    return IntervalBounds(*(apply_to_eta(engine, link.inverse, b, max_float) for b in bounds))


@declare_statistic("maximum", PER_TARGET, inputs=("first", "second"), **_ELEMENTWISE)
def select_maximum(chunk: Chunk, first: Array, second: Array) -> Array:
    """Return `first`, or `second` where that is larger."""
    return chunk.engine.xp.where(second > first, second, first)


select_wide_maximum = select_maximum.make_variant("wide_maximum", outputs=WIDE_PER_TARGET)


@_declare_link_statistic(
    "link_prediction_bounds",
    "eta_stderr",
    "noise_std",
    "min_noise_std",
    outputs=_BOUND_OUTPUTS,
    tail=float,
)
def compute_prediction_bounds(
    chunk: Chunk,
    eta: Array,
    eta_stderr: Array,
    noise_std: Array,
    min_noise_std: Array,
    max_float: float,
    tail: float,
) -> IntervalBounds:
    """Return the bounds for a new count or outcome of weight 1. Each excludes about `tail`.

    `noise_std` is the estimate for a working value of weight 1, and `min_noise_std` its value for
    independent counts.
    """
    engine, xp, link = chunk.engine, chunk.engine.xp, get_link(chunk.model)
    nan_mask, _, _, eta_stderr, noise_std, min_noise_std = _fill_missing_inputs(
        chunk, eta, max_float, eta_stderr, noise_std, min_noise_std
    )
    mean = xp.where(nan_mask, 1.0, compute_mean_response.function(chunk, eta, max_float))
    if link.is_bounded:
        bounds = [xp.astype(mean > limit, engine.value_dtype) for limit in (1.0 - tail, tail)]
    else:
        noise_std = xp.maximum(noise_std, min_noise_std)
        relative_std = sqrt_grad_safe(noise_std * noise_std / mean + eta_stderr * eta_stderr)
        z, limit = NormalDist().inv_cdf(tail), min(max_float, MAX_PREDICTED_COUNT)
        bounds = [formulas.compute_count_bound(mean, relative_std, z_score) for z_score in (z, -z)]
        bounds = [xp.round(clip_to_bounds(bound, -limit, limit)) for bound in bounds]
    return IntervalBounds(*(xp.where(nan_mask, nan, bound) for bound in bounds))
