"""Elementwise formulas for the variance and the serial correlation of noise, and for bands.

Most take one value for each series. `x_count` is the number of distinct x, `frequency` that of the
fit's weights in radians per point, and `white_absorption` the fraction of white noise's variance
that the fit absorbs. `absorption` is the same for the actual noise.
"""

from math import inf, nan

from numpy import exp, floor, maximum, minimum, where

from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import Lanes
from ..._engines.specialize import fused
from ..formulas import clip_below

MAX_CORRELATION = 0.99
MAX_ABSORBED_FRACTION = 0.65  # of the noise variance; beyond it residuals are uninformative
MAX_DRIFT_PHI = 0.85  # the bound on φ of a drift under white noise, which is poorly estimated
BLOCK_CRITICAL_Z = 2.0  # standard errors, by which sums over blocks must contradict AR(1)
BLOCK_RESIDUAL_FRACTION = 0.7  # of the variance of a block of a third of a radius, after the fit
MIN_UNIQUE_X_FOR_RHO = 12  # with fewer distinct x, serial correlation is not estimated


@fused
def compute_ar1_inflation(rho: Lanes, frequency: Lanes, exponent: float) -> Lanes:
    """Return the factor by which AR(1) noise raises the variance of a weighted sum.

    That is the noise spectrum, (1 - ρ²) / (1 - 2ρ cos ω + ρ²), averaged over that of the weights.
    `exponent` is 1 for weights concentrated at `frequency`, and 1/2 for a low-pass kernel.
    """
    inflation = (1.0 + rho) / (1.0 - rho)
    attenuation = clip_value(frequency * frequency / 4.0, 0.0, 1.0)
    return inflation / (1.0 + (inflation * inflation - 1.0) * attenuation) ** exponent


@fused
def compute_absorbed_fraction(rho: Lanes, white_absorption: Lanes, frequency: Lanes) -> Lanes:
    """Return the fraction of the variance of AR(1) noise that a fit absorbs."""
    absorption = white_absorption * compute_ar1_inflation(rho, frequency, 0.5)
    return clip_value(absorption, 0.0, MAX_ABSORBED_FRACTION)


@fused
def debias_rho(
    residual_rho: Lanes, x_count: Lanes, white_absorption: Lanes, frequency: Lanes, psi_bias: float
) -> Lanes:
    """Return ρ of the noise from `residual_rho`, which lacks the part that the fit absorbed.

    A sample correlation is also too small by 2ρ/n, and by `psi_bias`·ρ(1 - ρ²) after ψ is applied.
    """
    bias_correction = 1.0 + 2.0 / x_count + psi_bias * (1.0 - residual_rho * residual_rho)
    residual_rho = residual_rho * bias_correction
    rho, fit_correlation = residual_rho, 1.0 - clip_value(frequency * frequency / 2.0, 0.0, 1.0)
    for _ in range(8):
        clipped_rho = clip_value(rho, -MAX_CORRELATION, MAX_CORRELATION)
        absorption = compute_absorbed_fraction(clipped_rho, white_absorption, frequency)
        rho = residual_rho * (1.0 - absorption) + absorption * fit_correlation
    is_estimable = (x_count >= MIN_UNIQUE_X_FOR_RHO) & (white_absorption < 0.5)
    return where(is_estimable, clip_value(rho, -MAX_CORRELATION, MAX_CORRELATION), 0.0)


@fused
def adjust_rho_for_drift(
    rho: Lanes, residual_lag2: Lanes, x_count: Lanes, absorption: Lanes, frequency: Lanes
) -> Lanes:
    """Return the ρ with the noise's long-run variance, if `residual_lag2` is too high for AR(1).

    That indicates white noise on top of a drift, whose correlations are ρ, ρφ, ρφ², ...
    """
    fit_correlation = 1.0 - clip_value(2.0 * frequency * frequency, 0.0, 1.0)
    lag2 = residual_lag2 * (1.0 - absorption) + absorption * fit_correlation
    innovation_variance = 1.0 - rho * rho
    excess_lag2 = clip_below(lag2 - rho * rho, 0.0) / innovation_variance
    phi = rho + innovation_variance * shrink_rho(excess_lag2, 0.3 * x_count) / clip_below(rho, 0.1)
    inflation = 1.0 + 2.0 * rho / (1.0 - minimum(phi, clip_below(rho, MAX_DRIFT_PHI)))
    return where(rho > 0.0, (inflation - 1.0) / (inflation + 1.0), rho)


@fused
def compute_max_rho(lag1: Lanes, lag2: Lanes, x_count: Lanes, white_absorption: Lanes) -> Lanes:
    """Return an upper bound on ρ from the decay between the correlations `lag1` and `lag2`.

    A smooth signal does not affect it. It is raised for absorption, and by one standard error.
    """
    decay_ratio = (lag1 - lag2) / (1.0 - lag1)
    return decay_ratio + 2.5 * white_absorption * clip_below(decay_ratio, 0.0) + x_count**-0.5


@fused
def shrink_rho(rho: Lanes, x_count: Lanes) -> Lanes:
    """Shrink `rho` toward 0 unless it is significant. A negative one needs far more evidence."""
    z_squared = rho * rho * x_count
    return rho * (1.0 - exp(z_squared * where(rho > 0.0, z_squared * 0.0 - 0.5, -0.04)))


@fused
def adjust_rho_by_block_variance(
    rho: Lanes, block_ratio: Lanes, block_size: Lanes, x_count: Lanes, absorption: Lanes
) -> Lanes:
    """Return `rho`, adjusted where the residuals' block sums significantly contradict it.

    `block_ratio` is their variance over that for white noise. A cycle is correlated from point to
    point, yet averages out. A slow drift may hardly be correlated, yet accumulates.
    """
    inflation = (1.0 + rho) / (1.0 - rho)
    margin = exp(BLOCK_CRITICAL_Z * (2.0 * block_size / x_count) ** 0.5)
    block_inflation = compute_sum_inflation(rho, block_size)
    expected_ratio = clip_below(
        block_inflation - 0.9 * absorption * block_size, 0.2 * block_inflation
    )
    expected_ratio = expected_ratio / (1.0 - absorption)
    noise_ratio = block_ratio / BLOCK_RESIDUAL_FRACTION
    deficit = 1.0 - block_ratio * margin / expected_ratio
    max_inflation = clip_below(noise_ratio * margin / clip_below(deficit, 1e-6), 1.0)
    min_inflation = where(block_ratio > expected_ratio * margin, noise_ratio / margin, 0.0)
    new_inflation = where(
        max_inflation < inflation, max_inflation, clip_below(inflation, min_inflation)
    )
    is_testable = (block_size >= 3.0) & (x_count >= 4.0 * block_size)
    return where(is_testable, (new_inflation - 1.0) / (new_inflation + 1.0), rho)


@fused
def compute_shrinkage_weight(observed_variance: Lanes, null_variance: Lanes) -> Lanes:
    """Return the weight of a local mean against the global mean, from 0 to 1."""
    ratio = null_variance / where(observed_variance > null_variance, observed_variance, inf)
    return where(observed_variance > null_variance, 1.0 - ratio * ratio, 0.0)


@fused
def compute_residual_fraction(leverage: Lanes, absorption_ratio: float) -> Lanes:
    """Return the fraction of a point's variance that stays in its residual: about 1 - 2h + Σl²."""
    return (1.0 - leverage) * (1.0 - (absorption_ratio - 1.0) * leverage)


@fused
def compute_weighted_residual(y: Lanes, fit: Lanes, y_scale: Lanes, sqrt_weight: Lanes) -> Lanes:
    return (y - fit) / y_scale * sqrt_weight


@fused
def compute_sum_inflation(rho: Lanes, n: Lanes) -> Lanes:
    """Return the factor by which AR(1) noise raises the variance of a sum of n adjacent points."""
    parity = n - 2.0 * floor(0.5 * n)
    rho_power = where(rho < 0.0, 1.0 - 2.0 * parity, 1.0) * abs(rho) ** n
    return (1.0 + rho - 2.0 * rho * (1.0 - rho_power) / (n * (1.0 - rho))) / (1.0 - rho)


@fused
def compute_bound(curve: Lanes, multiplier: Lanes, stderr: Lanes) -> Lanes:
    return curve + multiplier * stderr


@fused
def widen_bounds(lower: Lanes, upper: Lanes, curve: Lanes, mask: Lanes) -> tuple[Lanes, Lanes]:
    """Return the bounds that also contain `curve`, or NaN where `mask` is 0 or an input is NaN."""
    curve = where(mask > 0.0, curve, nan)
    return -maximum(-lower, -curve), maximum(upper, curve)  # `minimum` may drop a NaN
