"""The formulas of the robustness iterations. `prior` is the weight of a point before them."""

from math import inf

from numpy import maximum, minimum, where

from ..specialize import fused
from . import Lanes, Mask

RESIDUAL_RTOL = 1e-10  # a residual below this fraction of the scale of y is rounding error
FLOAT32_RESIDUAL_RTOL = 1e-5  # a residual below this fraction may be rounding error in float32
FLOAT32_RESOLUTION = 1e-3  # the smallest difference that float32 resolves, relative to y's scale
BISQUARE_CUTOFF = 6.0  # the residual / scale at which the bisquare reaches 0
FIT_CHANGE_TOLERANCE = 3 * BISQUARE_CUTOFF  # a larger change / scale means outliers bias the fit


@fused
def fill_nan_from_previous(fit: Lanes, previous_fit: Lanes) -> Lanes:
    """Return `fit`, or `previous_fit` where a window has no weight and so gives NaN."""
    return where(fit == fit, fit, previous_fit)


def get_quartile_rank(n: Lanes) -> Lanes:
    """Return the zero-based rank of the lower quartile of n values. The upper one is symmetric."""
    return n // 4


@fused
def compute_y_scale(min_y: Lanes, q1: Lanes, q3: Lanes, max_y: Lanes) -> Lanes:
    """Return the distance between the quartiles `q1` and `q3`, or the range if it is 0."""
    return where(q3 > q1, q3 - q1, max_y - min_y)


@fused
def flag_below_threshold(flags: Mask, value: Lanes, fraction: float, reference: Lanes) -> Mask:
    return flags | (value < fraction * reference)


@fused
def center_values(y: Lanes, center: Lanes, prior: Lanes) -> Lanes:
    """Return y - `center`, or 0 where `prior` is 0."""
    return where(prior > 0.0, y - center, 0.0)


@fused
def compute_abs_residual(y: Lanes, fit: Lanes, prior: Lanes) -> Lanes:
    """Return |y - fit|, or inf where `prior` is 0. The inner `where` keeps gradients finite."""
    is_active = prior > 0.0
    return where(is_active, abs(y - where(is_active, fit, 0.0)), inf)


@fused
def equals_either(y: Lanes, a: Lanes, b: Lanes) -> Mask:
    return (y == a) | (y == b)


@fused
def exceeds_change_tolerance(fit: Lanes, previous_fit: Lanes, scale: Lanes) -> Mask:
    """Return whether the fit changed by over FIT_CHANGE_TOLERANCE times a positive `scale`."""
    return abs(fit - previous_fit) > where(scale > 0.0, FIT_CHANGE_TOLERANCE * scale, inf)


def has_many_zero_residuals(zero_count: Lanes, n: Lanes, max_fraction: float) -> Mask:
    """Return whether `zero_count` exceeds `max_fraction` of n residuals, and is at least 10."""
    return (zero_count > max_fraction * n) & (zero_count >= 10.0)


@fused
def compute_next_scale(
    median: Lanes, nonzero_median: Lanes, noise_floor: Lanes, previous_scale: Lanes
) -> Lanes:
    """Return the scale of the next robustness weights, or 0 once the series has converged.

    `nonzero_median` is the median of the residuals above `noise_floor`, or 0 if it does not apply.
    It replaces the `median` of all residuals. If that is itself rounding error, it does so only
    while it is below `previous_scale`.
    """
    return where(
        median > noise_floor,
        maximum(median, nonzero_median),
        where(nonzero_median < previous_scale, nonzero_median, 0.0),
    )


@fused
def compute_bisquare(residual: Lanes, scale: Lanes, prior: Lanes) -> Lanes:
    """Return `prior` times Cleveland's (1979) robustness weight, which is 0 from 6 × `scale`."""
    cutoff = BISQUARE_CUTOFF * scale
    z = minimum(residual, cutoff) / cutoff
    sqrt_weight = 1.0 - z * z
    return sqrt_weight * sqrt_weight * prior


@fused
def compute_stl_bisquare(residual: Lanes, scale: Lanes, prior: Lanes) -> Lanes:
    """Return STL's bisquare: it is 1 or 0 within 0.1% of either end, and 1 if `scale` is 0."""
    cutoff = BISQUARE_CUTOFF * scale
    weight = compute_bisquare(residual, where(scale > 0.0, scale, 1.0), prior)
    weight = where(residual <= 0.999 * cutoff, weight, 0.0)
    return where((residual <= 0.001 * cutoff) | (scale == 0.0), prior, weight)


@fused
def raise_scale_for_level_shift(scale: Lanes, trailing_min: Lanes, residual: Lanes) -> Lanes:
    """Raise `scale` to half of min(`trailing_min`, `residual`), to admit a run of large residuals.

    `trailing_min` is the minimum of the preceding residuals. A negative scale denotes a step
    function, as in `compute_bisquare_or_step`, and keeps its sign.
    """
    run_min = minimum(trailing_min, residual)
    magnitude = maximum(abs(scale), where(run_min < inf, run_min, 0.0) * 0.5)
    return where(scale < 0.0, -magnitude, magnitude)


@fused
def compute_bisquare_or_step(residual: Lanes, scale: Lanes, prior: Lanes) -> Lanes:
    """Return the bisquare weight, or if `scale` < 0, `prior` below the cutoff and 0 above."""
    is_below_cutoff = residual < scale * -BISQUARE_CUTOFF
    bisquare = compute_bisquare(residual, where(scale < 0.0, 1.0, scale), prior)
    return where(is_below_cutoff, prior, where(scale < 0.0, 0.0, bisquare))


@fused
def compute_next_weight(residual: Lanes, scale: Lanes, prior: Lanes, weight: Lanes) -> Lanes:
    """Return the next weight. A converged series, with `scale` 0, keeps `weight` and its fit."""
    is_active = scale > 0.0
    return where(is_active, compute_bisquare(residual, where(is_active, scale, 1.0), prior), weight)
