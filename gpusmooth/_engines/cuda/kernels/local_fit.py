"""The fit that one thread computes at one target, from its tile's prefix sums or by direct sums.

In float64, the direct sums handle any window. In float32, a fit that fails the error bound is
marked as inaccurate, and its series is recomputed in float64.
"""

from math import nan, sqrt
from typing import NamedTuple

from ...formulas.local_fit import (
    HAS_LINEAR_TERM,
    HAS_QUADRATIC_TERM,
    INNER_IS_CUBIC,
    IS_GAUSSIAN,
    IS_VARIANCE_PASS,
    Gram,
    Lanes,
    Triple,
    apply_inner_power,
    apply_outer_power,
    compute_kernel_weight,
)
from ...kernels.direct import (
    LocalFit,
    Moments,
    SeriesRows,
    add_point_to_gram,
    add_point_to_moments,
    fit_reorthogonalized,
    make_window,
    make_zero_moments,
    solve_from_moments,
)
from ...kernels.error_bound import AbsSums, solve_with_error_bound
from ...kernels.intrinsics import Row, maximum
from ...kernels.power_sums import ParitySums, add_scaled_power_sums, add_w_moments, add_y_moments
from ...kernels.records import ABS_SUM_OFFSET, W_POWER_COUNT, Y_POWER_COUNT, read_power_sums
from .coordinates import USE_FLOAT32, compute_offset, load_coordinate, subtract_coordinates
from .intrinsics import unroll_range
from .moment_tree import ExpansionFrame
from .prefix_sums import ChunkBoundary, ChunkLayout, WindowBounds, find_nearest_boundary

Totals = tuple[Moments, AbsSums]

PARTIAL_SUM_LENGTH = 64  # points in each float32 partial sum, which limits its rounding error
MIN_RELATIVE_MEAN_WEIGHT = 0.03  # float32 needs a window's mean weight / typical_weight above this


class TargetRows(NamedTuple):
    """One series' rows of the arrays of `search.find_windows_kernel`."""

    target_x: Row
    radii: Row
    inverse_radii: Row
    bounds: Row
    is_fixed_radius: bool


class Target(NamedTuple):
    x: Lanes
    inverse_radius: float
    bounds: WindowBounds


class FitParams(NamedTuple):
    derivative_vector: Triple  # from `make_derivative_vector`
    y_scale: float  # this and the next are as in `ReferenceScales`
    typical_weight: float


def load_target(targets: TargetRows, i: int) -> Target:
    bounds_row, width = targets.bounds, len(targets.radii)
    bounds = WindowBounds(bounds_row[i], bounds_row[width + i], bounds_row[2 * width + i])
    return Target(load_coordinate(targets.target_x, i), targets.inverse_radii[i], bounds)


def solve_with_accuracy_check(
    sums: Moments, abs_sums: AbsSums, gain: float, max_u: float, target: Target, params: FitParams
) -> LocalFit:
    """Return the fit from `sums`, and whether it is accurate. `max_u` bounds |u| in `sums`.

    In float32, the bound on the rounding error is multiplied by `gain`.
    """
    if USE_FLOAT32:
        # The limits assume that rounding errors partly cancel, which an outlier's do not.
        abs_w, abs_wy = abs_sums
        outlier_sum = abs_wy - 2.0 * (abs_w * params.y_scale + abs(sums.y_moments.g00))
        abs_sums = AbsSums(gain * abs_w, gain * (abs_wy + 5.0 * maximum(outlier_sum, 0.0)))
    fit = solve_with_error_bound(sums, params.derivative_vector, abs_sums, max_u, params.y_scale)
    value, influence, is_accurate = fit
    if USE_FLOAT32:
        # A window that has lost most of its weight is sensitive to earlier rounding errors.
        point_count = target.bounds.hi - target.bounds.lo
        min_weight = MIN_RELATIVE_MEAN_WEIGHT * point_count * params.typical_weight
        is_accurate = is_accurate and sums.w_moments.g00 >= min_weight
    return LocalFit(value, influence, is_accurate)


def add_grams(a: Gram, b: Gram) -> Gram:
    return Gram(
        a.g00 + b.g00, a.g01 + b.g01, a.g02 + b.g02, a.g11 + b.g11, a.g12 + b.g12, a.g22 + b.g22
    )


def drop_unused_entries(gram: Gram, needs_matrix: bool) -> Gram:
    degree = HAS_LINEAR_TERM + HAS_QUADRATIC_TERM
    return Gram(
        gram.g00,
        gram.g01 if degree >= 1 else 0.0,
        gram.g02 if degree >= 2 else 0.0,
        gram.g11 if needs_matrix and degree >= 1 else 0.0,
        gram.g12 if needs_matrix and degree >= 2 else 0.0,
        gram.g22 if needs_matrix and degree >= 2 else 0.0,
    )


def drop_unused_moments(sums: Moments) -> Moments:
    """Zero the entries that no fit reads, which the compiler would keep in a loop."""
    w_moments = drop_unused_entries(sums.w_moments, True)
    return Moments(w_moments, drop_unused_entries(sums.y_moments, IS_VARIANCE_PASS))


def sum_points(rows: SeriesRows, target: Target, start: int, stop: int) -> Moments:
    """Return the moments of the points [start, stop), which lie in the kernel's support."""
    sums = make_zero_moments()
    for j in unroll_range(start, stop, 1, 4):
        u = compute_offset(rows.x, j, target.x) * target.inverse_radius
        if IS_GAUSSIAN:
            k = compute_kernel_weight(u)
        else:
            k = apply_outer_power(1.0 - apply_inner_power(abs(u)))
        sums = drop_unused_moments(add_point_to_moments(sums, k, rows.w[j], rows.y[j], u, u * u))
    return sums


def sum_window_directly(rows: SeriesRows, target: Target, params: FitParams) -> LocalFit:
    """Return the fit at `target` from sums over every point of its window."""
    inverse_radius, (lo, _, hi) = target.inverse_radius, target.bounds
    if USE_FLOAT32:
        sums = make_zero_moments()
        for start in range(lo, hi, PARTIAL_SUM_LENGTH):
            subtotal = sum_points(rows, target, start, min(start + PARTIAL_SUM_LENGTH, hi))
            w_moments = add_grams(sums.w_moments, subtotal.w_moments)
            sums = Moments(w_moments, add_grams(sums.y_moments, subtotal.y_moments))
        abs_w, abs_wy = 0.0, 0.0
        for j in range(lo, hi):
            abs_w, abs_wy = abs_w + rows.w[j], abs_wy + abs(rows.w[j] * rows.y[j])
        # The bound allows for cancellation, which is absent here. Rounding is a random walk.
        max_u = 0.0 if inverse_radius == 0.0 else 1.0
        gain = sqrt(1.0 + (hi - lo) / 1024.0) / apply_outer_power(1.0 + max_u)
        fit = solve_with_accuracy_check(sums, AbsSums(abs_w, abs_wy), gain, max_u, target, params)
        fit = LocalFit(fit.value, fit.influence, fit.is_accurate or lo >= hi)
    else:
        fit = solve_from_moments(sum_points(rows, target, lo, hi), params.derivative_vector)
    return fit


def refit_reorthogonalized(
    rows: SeriesRows, target: Target, radius: float, is_fixed_radius: bool, params: FitParams
) -> LocalFit:
    """Return the fit of an ill-conditioned or uniform window, in float64."""
    window = make_window(
        rows.x, target.bounds.lo, target.bounds.hi, target.x, radius, is_fixed_radius
    )
    value, influence = fit_reorthogonalized(rows, window, params.derivative_vector)
    return LocalFit(value, influence, True)


def fit_from_direct_sums(
    rows: SeriesRows, targets: TargetRows, i: int, params: FitParams
) -> LocalFit:
    """Return `sum_window_directly` at target `i`, or in float64 a refit if that is inaccurate."""
    target = load_target(targets, i)
    fit = sum_window_directly(rows, target, params)
    if not USE_FLOAT32:
        if not fit.is_accurate:
            fit = refit_reorthogonalized(
                rows, target, targets.radii[i], targets.is_fixed_radius, params
            )
    return fit


def read_parity_sums(
    records: Row, boundaries: tuple[ChunkBoundary, ...], offset: int, count: int
) -> ParitySums:
    """Return the sum and the difference of the power sums right and left of the target.

    They are the `count` sums at `offset` in a record, between the lo, middle and hi `boundaries`.
    """
    lo, middle, hi = boundaries
    lo_sums = read_power_sums(records, lo.record_offset + offset, count)
    hi_sums = read_power_sums(records, hi.record_offset + offset, count)
    middle_sums = read_power_sums(records, middle.record_offset + offset, count)
    return ParitySums(
        add_scaled_power_sums(hi_sums, -1.0, lo_sums),
        add_scaled_power_sums(add_scaled_power_sums(hi_sums, 1.0, lo_sums), -2.0, middle_sums),
    )


def correct_boundary_moments(
    totals: Totals, rows: SeriesRows, target: Target, old_index: int, new_index: int, side: int
) -> Totals:
    """Return `totals` with a window's boundary moved from point `old_index` to `new_index`.

    `side` is -1 for the window's start, 0 for its middle and 1 for its end. Each point that the
    boundary crosses changes to the kernel's polynomial on the other side, which is 0 outside.
    `k_left` and `k_right` are the values of the polynomials left and right of the target.
    """
    sums, abs_sums = totals
    start, stop = min(old_index, new_index), max(old_index, new_index)
    sign = 1.0 if old_index < new_index else -1.0
    for j in unroll_range(start, stop, 1, 1):  # unrolling this short loop would spill registers
        u = compute_offset(rows.x, j, target.x) * target.inverse_radius
        k_right = apply_outer_power(1.0 - apply_inner_power(u))
        k_left = apply_outer_power(1.0 - apply_inner_power(-u))
        k_change, k_sum = k_left - k_right, k_left + k_right
        if side != 0:
            k_change, k_sum = (k_right if side > 0 else -k_left), (k_right if side > 0 else k_left)
        weight = k_change * (rows.w[j] * sign)
        weighted_y = weight * rows.y[j]
        if IS_VARIANCE_PASS:  # this gives the difference of the squared kernel values
            weighted_y = weighted_y * k_sum
        w_moments = add_point_to_gram(sums.w_moments, weight, u, u * u)
        sums = Moments(w_moments, add_point_to_gram(sums.y_moments, weighted_y, u, u * u))
        if side != 0:
            abs_w, abs_wy = abs_sums
            abs_sums = AbsSums(abs_w + rows.w[j], abs_wy + rows.w[j] * abs(rows.y[j]))
    return sums, abs_sums


def fit_from_prefix_sums(
    records: Row, layout: ChunkLayout, frame: ExpansionFrame, extent: float, rows: SeriesRows,
    target: Target, params: FitParams,
) -> LocalFit:  # fmt: skip
    """Read `records` at the chunk boundaries nearest to the window's, and correct the difference.

    `extent` is 1 / `frame.scale`. The window's coordinate is u = slope · t + intercept.
    """
    bounds = target.bounds
    lo, hi = find_nearest_boundary(layout, bounds.lo), find_nearest_boundary(layout, bounds.hi)
    middle = find_nearest_boundary(layout, bounds.middle)
    slope = extent * target.inverse_radius
    intercept = subtract_coordinates(frame.origin, target.x) * target.inverse_radius
    lo_offset, hi_offset = lo.record_offset, hi.record_offset
    abs_w = abs(records[lo_offset]) + abs(records[hi_offset])
    abs_wy = abs(records[lo_offset + ABS_SUM_OFFSET]) + abs(records[hi_offset + ABS_SUM_OFFSET])
    # The corrections separate the w and y sums, or the compiler would hold both in registers.
    w_sums = read_parity_sums(records, (lo, middle, hi), 0, W_POWER_COUNT)
    totals = add_w_moments(make_zero_moments(), w_sums, slope, intercept), AbsSums(abs_w, abs_wy)
    totals = correct_boundary_moments(totals, rows, target, lo.point_index, bounds.lo, -1)
    if INNER_IS_CUBIC:
        middle_index = middle.point_index
        totals = correct_boundary_moments(totals, rows, target, middle_index, bounds.middle, 0)
    sums, abs_sums = correct_boundary_moments(totals, rows, target, hi.point_index, bounds.hi, 1)
    y_sums = read_parity_sums(records, (lo, middle, hi), W_POWER_COUNT, Y_POWER_COUNT)
    sums = add_y_moments(sums, y_sums, slope, intercept)

    first_index = min(min(lo.point_index, bounds.lo), layout.point_stop - 1)
    left_extent = -compute_offset(rows.x, first_index, frame.origin)
    right_extent = compute_offset(rows.x, max(max(hi.point_index, bounds.hi) - 1, 0), frame.origin)
    max_u = maximum(left_extent, right_extent) * target.inverse_radius + abs(intercept)
    fit = solve_with_accuracy_check(sums, abs_sums, 1.0, max_u, target, params)
    if not USE_FLOAT32:
        if abs_sums.abs_w == 0.0:  # no weight lies between the tile's center and the window's ends
            fit = LocalFit(nan, 0.0, True)
    return fit
