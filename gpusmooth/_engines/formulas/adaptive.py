"""The formulas of `it=None` and of the targets' masks, for array code and the one-launch kernel.

A *fill value*, such as -9999, encodes missing data. Distances of y are from the series' median.
"""

from math import inf

from numpy import maximum, minimum, where

from ..specialize import fused
from . import Lanes, Mask
from .robust import BISQUARE_CUTOFF

MAX_EXTRA_ITERATIONS = 12  # that `it=None` adds to the model's `it`
MIN_POINTS_PER_EXTREME = 10  # a series with more extreme points gets no extra iterations
EXTREME_DISTANCE_FRACTION = 0.5  # of the largest distance, beyond which a point is extreme
MIN_TIE_FRACTION = 0.03  # of zeros and of ties at the median, up to which values are continuous
MAX_DISCRETE_LEVELS = 44.0  # the effective number of distinct values from which they are too
MIN_ZERO_RESIDUAL_FRACTION = 0.1  # from which the scale excludes the residuals at rounding level
# A fill value lies this many times as far from the median as any other value. It is not an integer,
# so that rounding does not decide for counts in another unit.
FILL_VALUE_DISTANCE_RATIO = 100.001
DISTANT_FILL_VALUE_RATIO = 10 * FILL_VALUE_DISTANCE_RATIO
# A gap's width over the window's radius. From 1 on, some windows hold points on one side only.
GAP_RAMP_START, GAP_RAMP_END = 2 / 3, 1.0


@fused
def clip_value(value: Lanes, lower: Lanes, upper: Lanes) -> Lanes:
    """Return `value` within `lower` and `upper`. NaN becomes `lower`."""
    return where(value > lower, where(value < upper, value, upper), lower)


@fused
def is_frequent(count: Lanes, point_count: Lanes, min_fraction: float) -> Mask:
    """Return whether `count` values are too many to be a coincidence or a few errors."""
    return (count > 2) & (count > min_fraction * point_count)


@fused
def has_one_sided_extreme(min_y: Lanes, median: Lanes, max_y: Lanes) -> Mask:
    """Return whether a series extends far enough on one side of `median` to have a fill value."""
    to_min, to_max = median - min_y, max_y - median
    return maximum(to_min, to_max) / FILL_VALUE_DISTANCE_RATIO > minimum(to_min, to_max)


@fused
def is_fill_distance(max_distance: Lanes, next_distance: Lanes, count: Lanes, ratio: float) -> Mask:
    """Return whether `count` points at `max_distance` are `ratio` times as distant as all others.

    A repeated value in an otherwise constant series is a second level, and not a fill value.
    """
    return (max_distance / ratio > next_distance) & ((next_distance > 0.0) | (count == 1))


def get_convergence_factor(iteration_count: int) -> float:
    """Return the factor on the scale in the first test of convergence.

    After fewer iterations than the default three, ordinary outliers still change the fit.
    """
    return 1.0 if iteration_count > 2 else 10.0


@fused
def is_unconverged(
    changed_count: Lanes, scale: Lanes, min_y: Lanes, median: Lanes, max_y: Lanes
) -> Mask:
    """Return whether `changed_count` > 0, or a series with `scale` > 0 may have a fill value."""
    return (changed_count > 0) | ((scale > 0.0) & has_one_sided_extreme(min_y, median, max_y))


@fused
def is_point_fitted(weight: Lanes, fit: Lanes, y_scale: Lanes) -> Mask:
    """Return whether the centered `fit` follows a fill value that has `weight`."""
    return (weight > 0.0) | (abs(fit) > BISQUARE_CUTOFF * y_scale)


@fused
def should_restart(fitted_fill_count: Lanes, has_distant_fill: Mask, rejected_count: Lanes) -> Mask:
    """Return whether to restart the iterations of a series without its fill values.

    That is so if the fit follows one, or if one has caused valid points to be rejected. At an end
    those may never regain weight, since the curve is extrapolated past them.
    """
    return (fitted_fill_count > 0) | (has_distant_fill & (rejected_count >= 3))


@fused
def is_within_max_gap(left_distance: Lanes, right_distance: Lanes, max_gap: float) -> Mask:
    """Return whether a target is on a point, in a gap up to `max_gap`, or that near to an end."""
    gap = left_distance + right_distance
    is_near_point = (left_distance <= max_gap) | (right_distance <= max_gap)
    return (left_distance == 0.0) | (gap <= max_gap) | ((gap == inf) & is_near_point)


@fused
def compute_interpolation_weight(
    left_distance: Lanes, right_distance: Lanes, radius: Lanes
) -> Lanes:
    """Return the weight of the line across a target's gap, against the local polynomial."""
    gap = left_distance + right_distance
    ratio = where((left_distance > 0.0) & (gap < inf), gap, 0.0) / where(radius > 0.0, radius, inf)
    return clip_value((ratio - GAP_RAMP_START) / (GAP_RAMP_END - GAP_RAMP_START), 0.0, 1.0)
