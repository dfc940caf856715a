"""Elementwise formulas for quantile regression.

`tau` is the quantile's probability, and the sparsity the reciprocal of the noise's density there.
"""

from math import inf

from numpy import exp, maximum, minimum, where

from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import Lanes
from ..._engines.specialize import fused
from ..formulas import clip_below

MAX_TAIL_BIAS = 0.25  # the bias, in standard deviations, accepted for an exact sample fraction
MAX_INFLUENCE_Z = 1.6  # the z-score beyond which a point's influence on the curve is constant
# Calibrated on simulations, which `python -m bench responses` repeats.
SCALE_VARIANCE = 0.005  # the relative variance of the scale of a quantile's shift
ABSORPTION_BIAS = 2.0


@fused
def compute_quantile_working_response(
    y: Lanes, fit: Lanes, width: Lanes, prior: Lanes, tau: Lanes, offset: Lanes, relaxation: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the working values and weights that turn least squares into the check loss.

    The loss is quadratic over an interval of this `width`, so that no weight is infinite. An
    `offset` of `tau` - 1/2 centers that interval on the curve. A `relaxation` above 1 over-relaxes
    the step.
    """
    residual = (y - fit) + offset * width
    abs_residual = maximum(residual * (1.0 / tau), residual * (1.0 / (tau - 1.0)))
    return fit + relaxation * residual, prior / maximum(abs_residual, width)


@fused
def update_smoothing_width(
    width: Lanes,
    influence: Lanes,
    window_weight: Lanes,
    fraction: Lanes,
    min_ratio: Lanes,
    min_width: float,
) -> Lanes:
    """Return the next `width`, as a `fraction` of the sparsity.

    A pass's `influence` is the reciprocal of the weight near a point, and so follows the noise.
    """
    sparsity = window_weight * where(window_weight > 0.0, influence, 0.0)
    return clip_below(maximum(fraction * sparsity, min_ratio * width), min_width)


@fused
def compute_extrapolation_ratio(target: Lanes, first_x: Lanes, last_x: Lanes) -> Lanes:
    """Return how far `target` lies outside `first_x`..`last_x`, as a multiple of that extent."""
    is_valid = (last_x > first_x) & (target < inf)
    x = where(is_valid, target, 0.0)
    low, high = where(is_valid, first_x, 0.0), where(is_valid, last_x, 1.0)
    return clip_below(maximum(low - x, x - high) / (high - low), 0.0)


def approximate_probit(tau: Lanes) -> Lanes:
    """Return the normal quantile `tau` by Tukey's lambda distribution, within 1% from 0.001 on."""
    return 4.91 * (tau**0.14 - (1.0 - tau) ** 0.14)


@fused
def compute_tail_gain(z: float, alpha: float, n: Lanes, absorption: Lanes) -> Lanes:
    """Return by what fraction to extend the residuals' quantile, measured from their median.

    `z` is the normal score of the tail probability `alpha`. The residuals' is smaller, since the
    fit removes the fraction `absorption` of their variance, and since there are only `n` of them.
    """
    # Blom's plotting position of the extreme value limits the tail.
    sample_z = -approximate_probit(clip_below(0.625 / (n + 0.25), alpha))
    shrinkage = 1.0 - clip_below(1.0 - absorption, 0.1) ** 0.5
    expected_z = sample_z - minimum(sample_z, MAX_INFLUENCE_Z) * shrinkage
    return clip_below((z - MAX_TAIL_BIAS) / clip_below(expected_z, 0.1) - 1.0, 0.0)


@fused
def compute_rank_bandwidth(tau: Lanes, point_count: Lanes) -> Lanes:
    """Return the ranks to each side that measure the sparsity, after Hall and Sheather (1988)."""
    z_squared = approximate_probit(tau) ** 2
    bandwidth_cubed = 0.917 * exp(-z_squared) / (2.0 * z_squared + 1.0) * point_count * point_count
    return clip_below(bandwidth_cubed ** (1 / 3), 1.0)


@fused
def compute_quantile_variance(tau: Lanes, sparsity: Lanes, rho: Lanes) -> Lanes:
    """Return the variance of a local quantile over that of a local mean, for AR(1) noise.

    `sparsity` is in standard deviations. Of a normal variable's indicator, the fraction
    `efficiency` is linear and has the correlation `rho`. The rest has at most its square.
    """
    density_squared = 0.159 * exp(-(approximate_probit(tau) ** 2))
    efficiency = clip_value(density_squared / clip_below(tau * (1.0 - tau), 1e-30), 0.0, 1.0)
    clipped_rho = clip_below(rho, -0.5)
    inflation = (1.0 + clipped_rho * clipped_rho) / (1.0 + clipped_rho) ** 2
    return tau * (1.0 - tau) * sparsity * sparsity * (efficiency + (1.0 - efficiency) * inflation)


@fused
def add_shift_variance(
    resolved_var: Lanes, requested_var: Lanes, shift: Lanes, leverage: Lanes, n: Lanes
) -> Lanes:
    """Return the variance of a curve that is shifted by `shift` standard deviations.

    `resolved_var` and `requested_var` are the variances of local quantiles before and after the
    shift. Like the result, they are relative to that of a local mean, which is about `leverage`.
    """
    shift_var = clip_below(requested_var - resolved_var, 0.0) / n + SCALE_VARIANCE * shift * shift
    return resolved_var + shift_var / clip_below(leverage, 1e-12)


@fused
def compute_bias_inflation(tau: Lanes, leverage: Lanes, rho: Lanes) -> Lanes:
    """Return the mean squared error of a quantile curve over its variance.

    A fit absorbs about `leverage` (1 + ρ)/(1 - ρ) of the noise, which biases it toward the median.
    """
    z_squared = clip_value(approximate_probit(tau) ** 2, 0.0, MAX_INFLUENCE_Z**2)
    absorption = leverage * clip_below((1.0 + rho) / (1.0 - rho) - 0.6, 0.0)
    return 1.0 + ABSORPTION_BIAS * z_squared * absorption
