"""Elementwise formulas for rates and probabilities.

`eta` is the log of a rate or the logit of a probability.
"""

from numpy import exp, log, maximum, minimum, where

from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import Lanes
from ..._engines.specialize import fused
from ..formulas import clip_below

MAX_SCORING_STEP = 2.0  # the largest change of eta in one scoring iteration
HALF_WEIGHT_Z = 6.0  # standard deviations, at which a count keeps half of its weight

# The squared relative error at which each step of the shrinkage gets half weight. With these, the
# simulated bias of a constant rate is under 4% at any event count, degree and side.
LINEAR_VARIANCE, LINK_VARIANCE = 0.4, 0.08
MAX_TREND_VARIANCE = 0.1  # gained by an extrapolated link, per unit of its change
MIN_MEAN_FRACTION = 0.1  # of the local mean, the lower bound of the linear estimate
MIN_EVENTS = 5e-5  # the count of a window that has no event, which keeps its link finite
MAX_WALD_WIDTH = 2.0  # the half-width on the link scale, up to which a Wald interval is kept
CURVE_MARGIN = 0.05  # of a band beyond its curve, over the curve's distance from its center
MAX_SHRINKAGE_RATIO = 1e6  # keeps the powers of a ratio finite in float32


@fused
def apply_log_link(rate: Lanes, pseudo_count: Lanes) -> Lanes:
    return log(rate + pseudo_count)


@fused
def apply_logit_link(probability: Lanes, pseudo_count: Lanes) -> Lanes:
    """Return the logit, with `pseudo_count` added to both the successes and the failures."""
    return log((probability + pseudo_count) / ((1.0 - probability) + pseudo_count))


@fused
def invert_log_link(eta: Lanes) -> Lanes:
    return exp(eta)


@fused
def expit(eta: Lanes) -> Lanes:
    return 1.0 / (1.0 + exp(-eta))


@fused
def compute_bernoulli_variance(eta: Lanes) -> Lanes:
    """Return p(1 - p), without the cancellation in 1 - p."""
    odds = exp(eta)
    return odds / (1.0 + odds) / (1.0 + odds)


@fused
def compute_log_link_curvature(eta: Lanes) -> Lanes:
    """Return the second derivative of `invert_log_link` over its first."""
    return 0.0 * eta + 1.0


@fused
def compute_logit_link_curvature(eta: Lanes) -> Lanes:
    return 1.0 - 2.0 * expit(eta)


@fused
def compute_poisson_working_response(
    eta: Lanes, exposure: Lanes, events: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the working values and weights of Fisher scoring. `events` are per unit exposure."""
    rate = exp(eta)
    return events / rate + (eta - 1.0), rate * exposure


@fused
def compute_binomial_working_response(
    eta: Lanes, trials: Lanes, successes: Lanes, failures: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the working values and weights. Both fractions are passed, for precision near 0."""
    odds = exp(eta)
    denominator = 1.0 + odds
    values = eta + denominator * (successes / odds - failures)
    return values, odds / (denominator * denominator) * trials


@fused
def clip_scoring_step(eta: Lanes, proposed_eta: Lanes, min_eta: Lanes, max_eta: Lanes) -> Lanes:
    """Return `proposed_eta`, clipped to one step from `eta` and to `min_eta`..`max_eta`."""
    upper_eta = minimum(eta + MAX_SCORING_STEP, max_eta)
    return maximum(minimum(proposed_eta, upper_eta), maximum(eta - MAX_SCORING_STEP, min_eta))


@fused
def compute_flat_top_weight(residual: Lanes, scale: Lanes, prior: Lanes) -> Lanes:
    """Return a robustness weight with a flat top, which keeps the long tail of ordinary counts.

    It never reaches 0, so a window whose fit an outlier has displaced is not left empty.
    """
    ratio = HALF_WEIGHT_Z * scale / clip_below(where(prior > 0.0, residual, 0.0), 0.01 * scale)
    ratio_squared = ratio * ratio
    ratio_pow8 = (ratio_squared * ratio_squared) * (ratio_squared * ratio_squared)
    return prior * (ratio_pow8 / (1.0 + ratio_pow8))


@fused
def compute_squared_loo_residual(
    value: Lanes, weight: Lanes, fit: Lanes, influence: Lanes
) -> Lanes:
    """Return the squared Pearson residual of a point under the fit that leaves it out."""
    residual = (value - fit) / clip_below(1.0 - weight * influence, 1e-3)
    return clip_value(weight * residual * residual, 0.0, 1e30)


def compute_blend_weight(ratio: Lanes) -> Lanes:
    """Return a weight that rises from 0 to 1, and is 1/2 where `ratio` is 1."""
    clipped_ratio = clip_value(ratio, 0.0, MAX_SHRINKAGE_RATIO)
    return clipped_ratio * clipped_ratio / (1.0 + clipped_ratio * clipped_ratio)


def shrink_to_mean(linear_fit: Lanes, mean: Lanes, precision: Lanes, mean_variance: Lanes) -> Lanes:
    """Return a positive value between the local `mean` and the least-squares `linear_fit`."""
    blended_fit = mean + compute_blend_weight(precision * LINEAR_VARIANCE) * (linear_fit - mean)
    return maximum(maximum(blended_fit, MIN_MEAN_FRACTION * mean), MIN_EVENTS * mean_variance)


@fused
def shrink_rate(
    eta: Lanes, linear_fit: Lanes, mean: Lanes, linear_variance: Lanes, mean_variance: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the log of the shrunken rate, and the weight of the scoring fit `eta` in it.

    `linear_fit` is the least-squares fit to the rates, and `mean` their local mean. Their variances
    are those at a rate of 1.
    """
    precision = mean / linear_variance
    rate_eta = log(shrink_to_mean(linear_fit, mean, precision, mean_variance))
    link_weight = compute_blend_weight(precision * LINK_VARIANCE)
    return rate_eta + link_weight * (eta - rate_eta), link_weight


@fused
def shrink_probability(
    eta: Lanes, linear_fit: Lanes, mean: Lanes, linear_variance: Lanes, mean_variance: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the results of `shrink_rate` for a logit. Successes and failures are treated alike."""
    precision = mean * (1.0 - mean) / linear_variance
    successes = shrink_to_mean(linear_fit, mean, precision, mean_variance)
    rate_eta = log(
        successes / shrink_to_mean(1.0 - linear_fit, 1.0 - mean, precision, mean_variance)
    )
    link_weight = compute_blend_weight(precision * LINK_VARIANCE)
    return rate_eta + link_weight * (eta - rate_eta), link_weight


@fused
def damp_trend(eta_change: Lanes, variance_increase: Lanes, dispersion: Lanes) -> Lanes:
    """Return the extrapolated `eta_change`, limited in proportion to its squared z-score."""
    variance = clip_below(variance_increase, 1e-15) * clip_below(dispersion, 1.0)
    return eta_change * clip_value(MAX_TREND_VARIANCE * abs(eta_change) / variance, 0.0, 1.0)


@fused
def adjust_wald_interval(
    eta: Lanes, lower: Lanes, upper: Lanes, skewness: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the bounds of a log or a logit, from its Wald interval `lower`..`upper`.

    That is far too wide in a window with few events. So the part h of its half-width beyond
    `MAX_WALD_WIDTH` becomes 2 asinh(h / 2), as in Wilson's interval. `skewness` times the squared
    half-width extends it downward, or upward if negative. It always contains the curve `eta`.
    """
    center, half_width = 0.5 * (lower + upper), 0.5 * (upper - lower)
    excess = clip_value(0.5 * (half_width - MAX_WALD_WIDTH), 0.0, 1e15)
    half_width = minimum(half_width, MAX_WALD_WIDTH) + 2.0 * log(excess + (1.0 + excess**2) ** 0.5)
    padded_eta = eta + CURVE_MARGIN * (eta - center)
    skew_extension = skewness * half_width * half_width
    lower = center - half_width - clip_below(skew_extension, 0.0)
    upper = center + half_width + clip_below(-skew_extension, 0.0)
    return minimum(lower, padded_eta), maximum(upper, padded_eta)


@fused
def compute_count_bound(mean: Lanes, relative_std: Lanes, z: Lanes) -> Lanes:
    """Return the count at the z-score `z` on the scale of the power 2/3.

    On that scale a Poisson count has almost no skewness. `relative_std` is over `mean`.
    """
    return mean * clip_value(1.0 + z * (2.0 / 3.0) * relative_std, 0.0, 1e20) ** 1.5
