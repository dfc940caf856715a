"""The adjoint pass that `base.Adjoint` defines, with one point per lane.

The boundaries of nearest-neighbor windows never move left as their targets move right, so the
targets whose windows contain a group of LANES points are consecutive:

    lo ... left_lo ........ left_hi ... right_lo ......... right_hi ... hi
       edge      left interior     middle      right interior       edge

The window of an interior target contains the entire group, on one side. Its contribution to those
points is a polynomial in x, so the interior's polynomials are summed before they are evaluated, and
the cost is independent of the window size. The other targets are added individually.

No term is ever subtracted from a sum, and a polynomial is expanded only about a point in its own
window, so no target causes rounding error outside its window and no error bound is needed.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from ..formulas.local_fit import (
    HAS_LINEAR_TERM,
    HAS_QUADRATIC_TERM,
    IS_GAUSSIAN,
    OUTER_EXPONENT,
    SUPPORT_EDGE,
    SUPPORT_RADIUS,
    Lanes,
    Triple,
    compute_kernel_weight,
    compute_window_weight,
    dot,
)
from .intrinsics import (
    LANES,
    Integers,
    OutIndices,
    OutReals,
    Reals,
    Row,
    count_true,
    get_row,
    load,
    splat,
    store,
    where,
)
from .polynomials import (
    add_polynomials,
    evaluate_polynomial_sum,
    get_fit_degree,
    get_inner_exponent,
    make_polynomial,
    make_zero_block,
    multiply_by_kernel,
    multiply_polynomials,
    substitute_variable,
)
from .rows import fill_range, locate_segment
from .search import bisect_row

to_index: Lanes = np.int64  # the index type, which the CUDA engine replaces

# The offsets of a group's six bounds in `target_ranges`.
TARGET_RANGE_STRIDE = 6
RANGE_LO, LEFT_LO, LEFT_HI, RIGHT_LO, RIGHT_HI, RANGE_HI = range(TARGET_RANGE_STRIDE)
MIN_INTERIOR_TARGETS = 80  # fewer targets are faster to add individually than to expand


class AdjointTargets(NamedTuple):
    """The targets of one series."""

    target_count: int
    x: Row
    radii: Row
    inverse_radii: Row  # 0 for a uniform window
    coefficients: Row  # `stride` values for each coefficient of c, and then of β
    stride: int
    cotangents: Row


class AdjointPoints(NamedTuple):
    """The points of one series, and their gradients."""

    start: int
    stop: int  # the current segment is start..stop
    x: Row
    y: Row
    grad_y: Row
    grad_w: Row
    needs_grad_w: bool  # if false, the contents of `grad_w` are undefined


def get_coefficients(targets: AdjointTargets, first_term: int, i: int) -> Triple:
    """Return the polynomial of target i whose coefficients start at term `first_term`."""
    offset, c1, c2 = first_term * targets.stride + i, 0.0, 0.0
    if HAS_LINEAR_TERM:
        c1 = targets.coefficients[offset + targets.stride]
    if HAS_QUADRATIC_TERM:
        c2 = targets.coefficients[offset + 2 * targets.stride]
    return targets.coefficients[offset], c1, c2


def load_coefficients(targets: AdjointTargets, first_term: int, i: int, stop: int) -> Triple:
    """Return `get_coefficients` of target i + lane in each lane, or 0 from index `stop`."""
    offset, c1, c2 = first_term * targets.stride + i, splat(0.0), splat(0.0)
    stride, stop_offset = targets.stride, offset + stop - i
    if HAS_LINEAR_TERM:
        c1 = load(targets.coefficients, offset + stride, stop_offset + stride, 0.0)
    if HAS_QUADRATIC_TERM:
        c2 = load(targets.coefficients, offset + 2 * stride, stop_offset + 2 * stride, 0.0)
    return load(targets.coefficients, offset, stop_offset, 0.0), c1, c2


def compute_target_gradients(
    targets: AdjointTargets, i: int, k: Lanes, u: Lanes, y: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the contributions of target i to (grad_y, grad_w), with k = K(u) × its cotangent."""
    powers = (1.0, u, u * u)
    grad_y = k * dot(get_coefficients(targets, 0, i), powers)
    return grad_y, grad_y * (y - dot(get_coefficients(targets, get_fit_degree() + 1, i), powers))


def accumulate_gradients(points: AdjointPoints, j: int, grad_y: Lanes, grad_w: Lanes) -> None:
    """Add `grad_y` and `grad_w` to the gradients of the group that starts at point j."""
    store(points.grad_y, j, points.stop, load(points.grad_y, j, points.stop, 0.0) + grad_y)
    store(points.grad_w, j, points.stop, load(points.grad_w, j, points.stop, 0.0) + grad_w)


def count_preceding_targets(targets: AdjointTargets, i: int, x: float, min_u: float) -> int:
    """Return the number of targets with (x - target) / radius ≥ `min_u`, which is at least i."""
    m, target_x, radii = targets.target_count, targets.x, targets.radii
    for _ in range(2):  # the result is usually about i + LANES
        i += count_true(load(radii, i, m, 0.0) * min_u <= x - load(target_x, i, m, inf))
    high = i
    if i < m:
        high = m if radii[i] * min_u <= x - target_x[i] else i
    while i < high:
        middle = (i + high) >> 1
        if radii[middle] * min_u <= x - target_x[middle]:
            i = middle + 1
        else:
            high = middle
    return i


def find_target_ranges(targets: AdjointTargets, points: AdjointPoints, ranges: Row) -> bool:
    """Store each group's six bounds in `ranges`; return whether expanding interiors is faster."""
    lo, left_lo, left_hi, right_lo, right_hi, hi = 0, 0, 0, 0, 0, 0
    saved_additions = 0.0
    for j in range(points.start, points.stop, LANES):
        min_x, max_x = points.x[j], points.x[min(j + LANES, points.stop) - 1]
        lo = count_preceding_targets(targets, lo, min_x, SUPPORT_EDGE)
        left_lo = count_preceding_targets(targets, left_lo, max_x, SUPPORT_EDGE)
        left_hi = count_preceding_targets(targets, left_hi, min_x, 0.0)
        right_lo = count_preceding_targets(targets, right_lo, max_x, 0.0)
        right_hi = count_preceding_targets(targets, max(right_hi, right_lo), min_x, -SUPPORT_EDGE)
        hi = count_preceding_targets(targets, max(hi, right_hi), max_x, -SUPPORT_EDGE)
        offset, interior_lo = j // LANES * TARGET_RANGE_STRIDE, min(left_lo, left_hi)
        ranges[offset + RANGE_LO], ranges[offset + RANGE_HI] = lo, hi
        ranges[offset + LEFT_LO], ranges[offset + LEFT_HI] = interior_lo, left_hi
        ranges[offset + RIGHT_LO], ranges[offset + RIGHT_HI] = right_lo, right_hi
        saved_additions += left_hi - interior_lo + right_hi - right_lo - MIN_INTERIOR_TARGETS
    return saved_additions > 0.0


def add_edge_targets(
    targets: AdjointTargets, points: AdjointPoints, ranges: Row, is_split: bool
) -> None:
    """Add all targets to each group, except its interior targets if `is_split`."""
    for j in range(points.start, points.stop, LANES):
        x, y = load(points.x, j, points.stop, 0.0), load(points.y, j, points.stop, 0.0)
        grad_y, grad_w, offset = splat(0.0), splat(0.0), j // LANES * TARGET_RANGE_STRIDE
        for bound in range(offset, offset + (TARGET_RANGE_STRIDE if is_split else 1), 2):
            for i in range(ranges[bound], ranges[bound + 1 if is_split else offset + RANGE_HI]):
                u = (x - targets.x[i]) * targets.inverse_radii[i]
                k = compute_kernel_weight(u)
                u = where(k > 0.0, u, 0.0)
                weight = k * targets.cotangents[i]
                delta_y, delta_w = compute_target_gradients(targets, i, weight, u, y)
                grad_y, grad_w = grad_y + delta_y, grad_w + delta_w
        accumulate_gradients(points, j, grad_y, grad_w)


def sweep_interior(
    targets: AdjointTargets, points: AdjointPoints, ranges: Row, bound_index: int, pivot: int,
    first_group: int, last_group: int, step: int,
) -> None:  # fmt: skip
    """Add the targets between `pivot` and a group's bound to each of a run of groups.

    `bound_index` selects the bound, such as LEFT_LO. `step` is 1 or -1. The set of targets only
    grows from `first_group` to `last_group`, so all their windows contain `last_group`.
    """
    anchor, side_sign = points.x[last_group * LANES], 1.0 if bound_index < RIGHT_LO else -1.0
    radius = targets.radii[max(0, min(pivot if step > 0 else pivot - 1, targets.target_count - 1))]
    degree = OUTER_EXPONENT * get_inner_exponent() + get_fit_degree()
    kernel_sum, fit_sum = make_polynomial(make_zero_block()), make_polynomial(make_zero_block())
    previous_bound, group = pivot, first_group
    while group != last_group + step:
        bound = to_index(ranges[group * TARGET_RANGE_STRIDE + bound_index])
        stop = max(previous_bound, bound)
        for i in range(min(previous_bound, bound), stop, LANES):
            inverse_radius = load(targets.inverse_radii, i, stop, 0.0)
            cotangent = load(targets.cotangents, i, stop, 0.0)
            g = inverse_radius * radius
            h = (anchor - load(targets.x, i, stop, anchor)) * inverse_radius
            c0, c1, c2 = load_coefficients(targets, 0, i, stop)
            weighted_c = substitute_variable((c0 * cotangent, c1 * cotangent, c2 * cotangent), g, h)
            kernel_term = multiply_by_kernel(weighted_c, g * side_sign, h * side_sign)
            kernel_sum = add_polynomials(kernel_sum, kernel_term)
            if points.needs_grad_w:
                beta = load_coefficients(targets, get_fit_degree() + 1, i, stop)
                beta_in_t = substitute_variable(beta, g, h)
                fit_term = multiply_polynomials(kernel_term, degree, beta_in_t, get_fit_degree())
                fit_sum = add_polynomials(fit_sum, fit_term)
        if bound != pivot:
            j = group * LANES
            t = (load(points.x, j, points.stop, anchor) - anchor) * (1.0 / radius)
            grad_y = evaluate_polynomial_sum(kernel_sum, degree, t)
            grad_w = grad_y * load(points.y, j, points.stop, 0.0)
            if points.needs_grad_w:
                grad_w = grad_w - evaluate_polynomial_sum(fit_sum, degree + get_fit_degree(), t)
            accumulate_gradients(points, j, grad_y, grad_w)
        previous_bound, group = bound, group + step


def add_interior_targets(targets: AdjointTargets, points: AdjointPoints, ranges: Row) -> None:
    """Split the groups into runs whose interiors share a pivot target, and sweep each run twice."""
    max_group = (points.stop - 1) // LANES
    for lo in range(LEFT_LO, RANGE_HI, 2):
        run_lo = points.start // LANES
        while run_lo <= max_group:
            pivot, run_hi = to_index(ranges[run_lo * TARGET_RANGE_STRIDE + lo + 1]), run_lo
            while (
                run_hi < max_group
                and ranges[min(run_hi + 1, max_group) * TARGET_RANGE_STRIDE + lo] <= pivot
            ):
                run_hi += 1
            for is_hi in range(2):
                begin, end = run_lo if is_hi == 1 else run_hi, run_hi if is_hi == 1 else run_lo
                step = 2 * is_hi - 1
                sweep_interior(targets, points, ranges, lo + is_hi, pivot, begin, end, step)
            run_lo = run_hi + 1


def add_window_gradients(
    targets: AdjointTargets, points: AdjointPoints, i: int, cotangent: float
) -> None:
    """Add the contribution of target i to each point of its window, which may be uniform."""
    target, radius = targets.x[i], targets.radii[i]
    is_uniform = splat(targets.inverse_radii[i]) == 0.0
    lo = bisect_row(points.x, points.start, points.stop, target, -radius * SUPPORT_RADIUS, False)
    hi = bisect_row(points.x, lo, points.stop, target, radius * SUPPORT_RADIUS, True)
    for j in range(lo // LANES * LANES, hi, LANES):  # aligned, so each point keeps its lane
        offset = load(points.x, j, points.stop, target) - target
        k, u = compute_window_weight(offset, splat(radius), is_uniform)
        y = load(points.y, j, points.stop, 0.0)
        grad_y, grad_w = compute_target_gradients(targets, i, k * cotangent, u, y)
        accumulate_gradients(points, j, grad_y, grad_w)


def add_targets_directly(targets: AdjointTargets, points: AdjointPoints, cotangents: Row) -> None:
    """Call `add_window_gradients` for each nonzero cotangent, summing those of tied targets."""
    m, target_x, cotangent = targets.target_count, targets.x, 0.0
    min_x, max_x = points.x[points.start], points.x[points.stop - 1]
    for start in range(0, m, LANES):
        target = load(target_x, start, m, 0.0)
        extent = load(targets.radii, start, m, 0.0) * SUPPORT_RADIUS
        has_overlap = (min_x - target <= extent) & (target - max_x <= extent)
        if (
            cotangent != 0.0
            or count_true(where(has_overlap, load(cotangents, start, m, 0.0), 0.0) == 0.0) < LANES
        ):
            for i in range(start, min(start + LANES, m)):
                cotangent += cotangents[i]
                if cotangent != 0.0 and (i == m - 1 or target_x[min(i + 1, m - 1)] != target_x[i]):
                    add_window_gradients(targets, points, i, cotangent)
                    cotangent = 0.0


def has_cotangents(targets: AdjointTargets) -> bool:
    """Return whether any target has a nonzero cotangent."""
    i, m = 0, targets.target_count
    while i < m and count_true(load(targets.cotangents, i, m, 0.0) == 0.0) == LANES:
        i += LANES
    return i < m


def compute_segment_adjoint(
    targets: AdjointTargets, points: AdjointPoints, padded_stop: int, ranges: Row,
    direct_cotangents: Row, has_direct_cotangents: bool,
) -> None:  # fmt: skip
    """Write the gradients of a LANES-aligned segment of points, and 0 up to `padded_stop`."""
    fill_range(points.grad_y, points.start, padded_stop, 0.0)
    fill_range(points.grad_w, points.start, padded_stop, 0.0)
    if points.start < points.stop:
        if IS_GAUSSIAN:  # its support exceeds the radius, so the targets need not be consecutive
            add_targets_directly(targets, points, targets.cotangents)
        elif has_cotangents(targets):
            is_split = find_target_ranges(targets, points, ranges)
            add_edge_targets(targets, points, ranges, is_split)
            if is_split:
                add_interior_targets(targets, points, ranges)
        if has_direct_cotangents:
            add_targets_directly(targets, points, direct_cotangents)


def get_first_item_index() -> int:
    """Return the index of this thread group's first work item. The CUDA engine overrides this."""
    return 0


def get_item_stride() -> int:
    """Return the step between this thread group's work items. The CUDA engine overrides this."""
    return 1


def adjoint_pass_kernel(
    item_start: int,
    item_stop: int,
    segment_length: int,  # points per work item, a multiple of LANES
    x: Reals,  # (B, N), sorted
    point_counts: Integers,  # (B, 1)
    y: Reals,  # (B, N)
    needs_grad_w: bool,
    target_x: Reals,  # (B, M), sorted
    target_counts: Integers,  # (B, 1)
    radii: Reals,  # (B, M)
    inverse_radii: Reals,  # (B, M)
    coefficients: Reals,  # (B, 2 × (degree + 1) × M)
    cotangents: Reals,  # (B, M)
    direct_cotangents: Reals,  # (B, M), read only if `has_direct_cotangents`
    has_direct_cotangents: bool,
    target_ranges: OutIndices,  # (B, groups × TARGET_RANGE_STRIDE), a workspace
    grad_y: OutReals,  # (B, N)
    grad_w: OutReals,  # (B, N)
) -> None:
    """Write `grad_y` and `grad_w` for the row segments numbered item_start..item_stop."""
    for item in range(item_start + get_first_item_index(), item_stop, get_item_stride()):
        b, start, padded_stop = locate_segment(item, segment_length, to_index(grad_y.shape[1]))
        targets = AdjointTargets(
            to_index(get_row(target_counts, b)[0]), get_row(target_x, b), get_row(radii, b),
            get_row(inverse_radii, b), get_row(coefficients, b), to_index(cotangents.shape[1]),
            cotangents[b],
        )  # fmt: skip
        stop = min(padded_stop, to_index(get_row(point_counts, b)[0]))
        points = AdjointPoints(
            start, stop, get_row(x, b), get_row(y, b), grad_y[b], grad_w[b], needs_grad_w
        )
        compute_segment_adjoint(
            targets,
            points,
            padded_stop,
            target_ranges[b],
            direct_cotangents[b],
            has_direct_cotangents,
        )
