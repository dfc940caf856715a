"""The running-sums algorithm, whose cost for each target is independent of the window's size.

The power sums of a group's two interiors are updated as the interiors slide along the series. The
remaining points of the windows are summed directly. An *interior* is a range of points that lies
inside every window of the group, and on one side of all its targets.
"""

from typing import NamedTuple

from ...formulas.local_fit import IS_CAUSAL, IS_VARIANCE_PASS, compute_kernel_weight
from ...kernels.direct import LocalFit, SeriesRows, add_range_to_moments, make_zero_moments
from ...kernels.error_bound import AbsSums, solve_with_error_bound
from ...kernels.intrinsics import LANES, Row, count_true, load, reduce_sum, splat
from ...kernels.power_sums import (
    ParitySums,
    PowerBlock,
    PowerSums,
    add_point_to_power_sums,
    add_scaled_power_sums,
    add_w_moments,
    add_y_moments,
    make_zero_power_sums,
)
from ...tuning import MAX_ANCHOR_DISTANCE, MIN_INTERIOR_POINTS, MIN_POINTS_FOR_CPU_TREE
from .groups import (
    ACCEPTED,
    DEFERRED,
    REJECTED,
    SKIPPED,
    FitParams,
    GroupFit,
    InteriorBounds,
    TargetGroup,
    TargetSegment,
    can_defer_group,
    get_interior_bounds,
    make_empty_fit,
    make_group_fit,
)


class ExpansionFrame(NamedTuple):
    """The coordinate t = (x - origin) · scale, whose powers are summed."""

    origin: float
    scale: float
    first_index: int  # the first point that was added since the sums were reset


class InteriorSums(NamedTuple):
    """The power sums on one side of the targets. Each lane holds a partial sum."""

    w_moments: PowerSums
    y_moments: PowerSums


class SlidingState(NamedTuple):
    """The state of the algorithm, apart from the `InteriorSums` on each side."""

    frame: ExpansionFrame
    bounds: InteriorBounds
    abs_sums: AbsSums
    is_stale: bool  # whether the sums must be reset before their next use
    min_reset_index: int  # stale sums are too costly to reset before this target


def make_zero_interior_sums() -> InteriorSums:
    return InteriorSums(make_zero_power_sums(), make_zero_power_sums())


def update_interior_sums(
    sums: InteriorSums, abs_sums: AbsSums, rows: SeriesRows, frame: ExpansionFrame,
    lo: int, hi: int, sign: float,
) -> tuple[InteriorSums, AbsSums]:  # fmt: skip
    """Add (`sign` 1) or remove (`sign` -1) the points from `lo` to `hi`."""
    for j in range(lo, hi, LANES):
        t = (load(rows.x, j, hi, frame.origin) - frame.origin) * frame.scale
        w = load(rows.w, j, hi, 0.0) * sign
        wy = w * load(rows.y, j, hi, 0.0)
        w_sums = add_point_to_power_sums(sums.w_moments, w, t)
        sums = InteriorSums(w_sums, add_point_to_power_sums(sums.y_moments, wy, t))
        abs_sums = AbsSums(abs_sums.abs_w + abs(w), abs_sums.abs_wy + abs(wy))
    return sums, abs_sums


def reduce_power_block(block: PowerBlock) -> PowerBlock:
    t0, t1, t2, t3 = block
    return PowerBlock(
        splat(reduce_sum(t0)), splat(reduce_sum(t1)), splat(reduce_sum(t2)), splat(reduce_sum(t3))
    )


def reduce_power_sums(sums: PowerSums) -> PowerSums:
    """Add up the lanes of each sum, and broadcast the total to every lane."""
    return PowerSums(
        reduce_power_block(sums.from0),
        reduce_power_block(sums.from4),
        reduce_power_block(sums.from8),
        reduce_power_block(sums.from12),
        reduce_power_block(sums.from16),
        reduce_power_block(sums.from20),
    )


def combine_sides(left_sums: PowerSums, right_sums: PowerSums) -> ParitySums:
    """Return `right_sums` plus and minus `left_sums`, each added up over the lanes."""
    return ParitySums(
        reduce_power_sums(add_scaled_power_sums(right_sums, 1.0, left_sums)),
        reduce_power_sums(add_scaled_power_sums(right_sums, -1.0, left_sums)),
    )


def fit_from_running_sums(
    left_sums: InteriorSums, right_sums: InteriorSums, lane_sums: AbsSums, frame: ExpansionFrame,
    bounds: InteriorBounds, rows: SeriesRows, group: TargetGroup, params: FitParams,
) -> GroupFit:  # fmt: skip
    """Fit `group` from its interiors and its other points. A target has u = g·t + h."""
    target, inverse_radius = group.target, group.inverse_radius
    left_lo, left_hi, right_lo, right_hi = bounds
    g, h = inverse_radius * (1.0 / frame.scale), (frame.origin - target) * inverse_radius
    w_sums = combine_sides(left_sums.w_moments, right_sums.w_moments)
    moments = add_w_moments(make_zero_moments(), w_sums, g, h)
    moments = add_range_to_moments(moments, rows, group.lo, left_lo, target, inverse_radius)
    moments = add_range_to_moments(moments, rows, left_hi, right_lo, target, inverse_radius)
    moments = add_range_to_moments(moments, rows, right_hi, group.hi, target, inverse_radius)
    moments = add_y_moments(moments, combine_sides(left_sums.y_moments, right_sums.y_moments), g, h)

    max_dx = max(frame.origin - rows.x[frame.first_index], rows.x[right_hi - 1] - frame.origin)
    max_u = max_dx * inverse_radius + abs(h)
    abs_sums = AbsSums(reduce_sum(lane_sums.abs_w), reduce_sum(lane_sums.abs_wy))
    fit = solve_with_error_bound(moments, params.derivative_vector, abs_sums, max_u, params.y_scale)
    # A window has no weight if the interiors never held any, unless it is a uniform window.
    nearest_u = (rows.x[max(left_hi - 1, 0)] - target) * inverse_radius
    is_nonuniform = compute_kernel_weight(nearest_u) > 0.0
    is_empty = is_nonuniform & (abs(moments.w_moments.g00) + abs_sums.abs_w == 0.0)
    return make_group_fit(LocalFit(fit.value, fit.influence, fit.is_accurate | is_empty), moments)


def has_no_uniform_window(x: Row, lo: int, hi: int, group: TargetGroup) -> bool:
    """Return whether each window has positive kernel weight at a point from `lo - 1` to `hi`.

    The range includes `hi`. A window without such a point is uniform: it weights points equally.
    """
    weight = splat(0.0)
    for j in range(max(lo - 1, 0), min(hi + 1, group.hi)):
        weight = weight + compute_kernel_weight((x[j] - group.target) * group.inverse_radius)
    return count_true(weight > 0.0) == LANES


def fit_group_sliding(
    left_sums: InteriorSums, right_sums: InteriorSums, state: SlidingState, rows: SeriesRows,
    segment: TargetSegment, group: TargetGroup, params: FitParams,
) -> tuple[InteriorSums, InteriorSums, SlidingState, GroupFit]:  # fmt: skip
    """Advance `left_sums`, `right_sums` and `state` to `group`, and return them with its fit."""
    frame, bounds, abs_sums, is_stale, min_reset_index = state
    target_x, radii, start, last = segment.target_x, segment.radii, group.start, group.stop - 1
    left_lo, left_hi, right_lo, right_hi = get_interior_bounds(segment.bounds, start // LANES)
    is_narrow = left_hi - left_lo + right_hi - right_lo < MIN_INTERIOR_POINTS
    # The interiors only move right, although rounding can move a bound back by one point.
    left_lo, right_hi = max(left_lo, bounds.left_lo), max(right_hi, bounds.right_hi)
    interior_count = left_hi - left_lo + right_hi - right_lo
    edge_count = left_lo - group.lo + group.hi - right_hi  # large if a cluster lies on a boundary
    can_defer = can_defer_group(group, params)
    has_large_edges = edge_count > 16 * (right_lo - left_hi) + MIN_POINTS_FOR_CPU_TREE // 4
    fit = make_empty_fit(SKIPPED if is_narrow else REJECTED)
    if not (is_narrow or (can_defer and has_large_edges) or (is_stale and start < min_reset_index)):
        max_drift = MAX_ANCHOR_DISTANCE / (1.0 + IS_VARIANCE_PASS)  # in radii
        has_drifted = target_x[last] - frame.origin > max_drift * radii[last]
        if is_stale or has_drifted or right_lo - bounds.right_lo > interior_count:
            origin = min(target_x[start] + 0.9 * max_drift * radii[start], rows.x[right_hi - 1])
            frame = ExpansionFrame(origin, 1.0 / radii[start], left_lo)
            bounds = InteriorBounds(left_lo, left_lo, right_lo, right_lo)
            left_sums = right_sums = make_zero_interior_sums()
            abs_sums = AbsSums(splat(0.0), splat(0.0))
            min_reset_index = start + interior_count // 16
        left_sums, abs_sums = update_interior_sums(
            left_sums, abs_sums, rows, frame, bounds.left_hi, left_hi, 1.0
        )
        left_sums, abs_sums = update_interior_sums(
            left_sums, abs_sums, rows, frame, bounds.left_lo, left_lo, -1.0
        )
        if not IS_CAUSAL:
            old_lo, old_hi = bounds.right_lo, bounds.right_hi
            right_sums, abs_sums = update_interior_sums(
                right_sums, abs_sums, rows, frame, old_hi, right_hi, 1.0
            )
            right_sums, abs_sums = update_interior_sums(
                right_sums, abs_sums, rows, frame, old_lo, right_lo, -1.0
            )
        bounds = InteriorBounds(left_lo, left_hi, right_lo, right_hi)
        fit = fit_from_running_sums(
            left_sums, right_sums, abs_sums, frame, bounds, rows, group, params
        )
    is_stale = fit.status != ACCEPTED
    if is_stale and can_defer and has_no_uniform_window(rows.x, left_hi, right_lo, group):
        fit = make_empty_fit(DEFERRED)
    return (
        left_sums,
        right_sums,
        SlidingState(frame, bounds, abs_sums, is_stale, min_reset_index),
        fit,
    )
