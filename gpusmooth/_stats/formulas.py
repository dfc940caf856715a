"""Elementwise formulas of the statistics. No compiled kernel uses them, and a GPU fuses each one.

`@fused` rebinds this whole module for each array library, so it holds only formulas and their
constants. The arguments are scalars, or 2-D arrays that broadcast; most are (B, 1).
"""

from math import inf

from numpy import maximum, minimum, where

from .._engines.formulas.adaptive import clip_value
from .._engines.formulas.local_fit import Lanes
from .._engines.specialize import fused

FLAT_TOP_FRACTION = 2 / 3  # of a cutoff, up to which `restore_weight` has its full effect


@fused
def clip_below(value: Lanes, lower: Lanes) -> Lanes:
    """Return `value`, or `lower` if that is larger. NaN becomes `lower`."""
    return where(value > lower, value, lower)


@fused
def clip_to_bounds(value: Lanes, lower: Lanes, upper: Lanes) -> Lanes:
    """Return `value` within `lower` and `upper`. NaN stays NaN."""
    return where(value < lower, lower, where(value > upper, upper, value))


@fused
def compute_ramp(value: Lanes, start: Lanes, end: Lanes) -> Lanes:
    """Return 0 at `start` and 1 at `end`, linear between them and constant beyond."""
    return clip_value((value - start) / (end - start), 0.0, 1.0)


@fused
def compute_count_ramp(count: Lanes, n: Lanes, start: Lanes, end: Lanes, length: float) -> Lanes:
    """Return `compute_ramp` of `count` between the fractions `start` and `end` of n points.

    It starts at a count of at least 2, and is at least `length` long unless that passes 0.4 n.
    """
    start_count = clip_below(start * n, 2.0)
    min_end_count = clip_value(0.4 * n, start_count + 1.0, start_count + length)
    return compute_ramp(count, start_count, maximum(end * n, min_end_count))


@fused
def compute_restored_fraction(residual: Lanes, blend: Lanes, cutoff: Lanes) -> Lanes:
    """Return `blend` for a small absolute `residual`, falling linearly to 0 at `cutoff`."""
    ratio = minimum(residual, cutoff) / where(cutoff > 0.0, cutoff, 1.0)
    return where(residual < cutoff, blend * compute_ramp(ratio, 1.0, FLAT_TOP_FRACTION), 0.0)


@fused
def restore_weight(
    weight: Lanes, prior: Lanes, residual: Lanes, blend: Lanes, cutoff: Lanes
) -> Lanes:
    """Return `weight`, moved toward `prior` by `compute_restored_fraction`."""
    fraction = compute_restored_fraction(residual, blend, cutoff)
    return fraction * prior + (1.0 - fraction) * weight


@fused
def inflate_small_sample_scale(median: Lanes, residual_count: Lanes) -> Lanes:
    """Inflate `median`, because the first residuals of a causal fit underestimate the scale."""
    ratio = 8.0 / residual_count
    return median * (1.0 + ratio * ratio**0.5)  # a square root is far cheaper than a power


@fused
def compute_hold_weight(left_distance: Lanes, radius: Lanes, horizon: float) -> Lanes:
    """Return the weight of the fit at the last point, for a window that ends at its target.

    The trend is extrapolated for `horizon` times the extent of the window's points.
    """
    is_after_point = (left_distance > 0.0) & (left_distance < inf)
    distance = where(is_after_point, left_distance, 1.0)
    trend_weight = clip_value(horizon * (radius - distance) / distance, 0.0, 1.0)
    return where(is_after_point, 1.0 - trend_weight, 0.0)
