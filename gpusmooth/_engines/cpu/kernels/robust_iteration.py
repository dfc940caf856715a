"""The weight update between two passes of a robust fit, while the series is in the CPU's cache.

It implements `_stats.robust.bisquare.Bisquare` for series whose residuals are above the rounding
level, and aborts on any other. The targets are the points themselves. An iterating pass takes:

- `iteration_count`, the number of weight updates, and `point_counts`, (B, 1).
- `zero_thresholds`, (B, 2): the magnitude up to which a residual may be rounding error, and the
  maximum fraction of such residuals.
- `robust_weights`, (B, N), and `residual_scales`, (B, 1), which receive those of the last pass. A
  scale of NaN means that the kernel aborted, and that all outputs are invalid.

Its `values` has three blocks of B rows: the last fit, the previous fit, and the one before that.
"""

from math import nan

from ...formulas.robust import (
    compute_abs_residual,
    compute_bisquare,
    fill_nan_from_previous,
    has_many_zero_residuals,
)
from ...kernels.intrinsics import LANES, Row, count_true, load, splat, store
from ...kernels.rows import compute_row_extrema, fill_range, select_kth


def get_fit_row_index(series_count: int, series: int, remaining_passes: int) -> int:
    """Return the row of `values` for the fit of `series` when `remaining_passes` remain."""
    return remaining_passes % 3 * series_count + series


def fill_empty_windows(fit: Row, previous_fit: Row, length: int) -> None:
    """Replace each NaN in `fit`, from a window with no weight, by the value in `previous_fit`."""
    for i in range(0, length, LANES):
        value, previous_value = load(fit, i, length, 0.0), load(previous_fit, i, length, 0.0)
        store(fit, i, length, fill_nan_from_previous(value, previous_value))


def copy_range(row: Row, source_start: int, destination_start: int, length: int) -> None:
    for j in range(0, length, LANES):
        value = load(row, source_start + j, source_start + length, 0.0)
        store(row, destination_start + j, destination_start + length, value)


def update_row_weights(
    y: Row, prior: Row, point_count: int, fit: Row, target_count: int, thresholds: Row, weights: Row
) -> float:
    """Write the next `weights` of one series, and return their residual scale, or NaN to abort.

    `thresholds` is the series' row of `zero_thresholds`. Points in excess of `target_count` are
    the halo of a periodic series: copies of its opposite ends, half on each side.
    """
    zero_tolerance, max_zero_fraction = thresholds[0], thresholds[1]
    halo_width, zero_count = (point_count - target_count) >> 1, 0
    stop = halo_width + target_count
    for i in range(0, target_count, LANES):
        j, fitted_y = halo_width + i, load(fit, i, target_count, 0.0)
        residual = compute_abs_residual(load(y, j, stop, 0.0), fitted_y, load(prior, j, stop, 0.0))
        zero_count += LANES - count_true(residual > zero_tolerance)
        store(weights, i, target_count, residual)
    extrema = compute_row_extrema(weights, target_count)
    residual_count = extrema.finite_count
    scale = select_kth(weights, target_count, extrema, 0.5 * (residual_count - 1.0))
    if residual_count == 0.0:
        fill_range(weights, 0, len(weights), 0.0)
        return 0.0
    has_many_zeros = has_many_zero_residuals(zero_count, residual_count, max_zero_fraction)
    if has_many_zeros or not scale > zero_tolerance:
        return nan
    # The loop runs backward, because it shifts the values right by `halo_width` in place.
    for i in range((target_count - 1) // LANES * LANES, -1, -LANES):
        j, residual = halo_width + i, load(weights, i, target_count, 0.0)
        store(weights, j, stop, compute_bisquare(residual, splat(scale), load(prior, j, stop, 0.0)))
    copy_range(weights, target_count, 0, halo_width)
    copy_range(weights, halo_width, stop, halo_width)
    fill_range(weights, point_count, len(weights), 0.0)
    return scale
