"""Sums under a Gaussian from the nodes of `moment_tree`, by a Taylor series in each node's t.

A window takes O(log N) nodes. `fit_from_tree` uses a node only where the kernel and the basis
change little across it, so its sums are as accurate as direct ones, even in the kernel's tails.
"""

from math import exp
from typing import NamedTuple

from ...formulas.local_fit import (
    GAUSSIAN_CUTOFF,
    HAS_QUADRATIC_TERM,
    IS_VARIANCE_PASS,
    Lanes,
    Triple,
    UnitLower,
    compute_estimate,
    compute_kernel_weight,
    evaluate_basis,
    factorize_gram,
)
from ...kernels.direct import (
    LocalFit,
    Moments,
    SeriesRows,
    add_point_to_moments,
    make_zero_moments,
    solve_from_moments,
    solve_on_basis,
)
from ...kernels.intrinsics import Row
from ...kernels.node_sums import add_node_sums, has_bounded_change, sum_taylor_series
from ...kernels.records import RECORD_STRIDE, W_POWER_COUNT
from .coordinates import compute_offset
from .intrinsics import int32
from .local_fit import Target
from .moment_tree import count_nodes_below, get_log2_node_size

# With a half-width of g and a center at h standard deviations, a node's series is exact within
# rounding error if g·(|h| + NODE_CURVATURE_TERM) is at most MAX_NODE_SLOPE.
NODE_CURVATURE_TERM, MAX_NODE_SLOPE = 4.0, 1.75


class SeriesTree(NamedTuple):
    """The moment tree of one series."""

    records: Row
    level_count: int


class NodeExtent(NamedTuple):
    """The positions of a node's first and last point, relative to an origin and scaled."""

    first: float
    last: float


def get_node_range(level: int, point_index: int) -> tuple[int, int]:
    """Return the start and the stop of the node of `level` that holds point `point_index`."""
    size = 1 << get_log2_node_size(level)
    return point_index & -size, (point_index & -size) + size


def get_node_offset(rows: SeriesRows, level: int, point_index: int) -> int:
    """Return the offset of the record of the node of `level` that holds point `point_index`."""
    node = point_index >> get_log2_node_size(level)
    return (count_nodes_below(level, int32(len(rows.w))) + node) * RECORD_STRIDE


def compute_node_extent(
    x_row: Row, start: int, stop: int, origin: Lanes, scale: float
) -> NodeExtent:
    first_offset = compute_offset(x_row, start, origin)
    return NodeExtent(first_offset * scale, compute_offset(x_row, stop - 1, origin) * scale)


def compute_node_mapping(extent: NodeExtent) -> tuple[float, float]:
    """Return g and h, such that g·t + h runs across `extent` as t runs from -1 to 1."""
    return 0.5 * (extent.last - extent.first), 0.5 * (extent.last + extent.first)


def sum_gaussian_series(
    records: Row, offset: int, g: float, h: float, power: float
) -> tuple[float, ...]:
    """Return the sums of t⁰ to t⁴ at `offset`, weighted by exp(-`power`·(g·t + h)²/2)."""
    c, term_count = exp(h * h * (-0.5 * power)), W_POWER_COUNT - 4
    return sum_taylor_series(records, offset, 1, c, g * h * -power, g * g * -power, term_count)


def expand_quadratic_basis(g: float, h: float, basis: UnitLower) -> tuple[float, Triple]:
    """Return p1 at a node's center, and the coefficients of p2 as a polynomial in its t."""
    p1, p2 = evaluate_basis(h, basis)
    return p1, (p2, (2.0 * h - basis.l21) * g, g * g)


def is_node_accurate(extent: NodeExtent, basis: UnitLower) -> bool:
    """Return whether the series on `basis` of a node that spans `extent` in u is accurate."""
    g, h = compute_node_mapping(extent)
    p1, (p2, p2_slope, p2_curvature) = expand_quadratic_basis(g, h, basis)
    slope = g * (abs(h) + NODE_CURVATURE_TERM) * (1.0 + IS_VARIANCE_PASS)
    is_accurate = slope <= MAX_NODE_SLOPE and has_bounded_change(p1, g)
    if HAS_QUADRATIC_TERM:
        is_accurate = is_accurate and has_bounded_change(p2, abs(p2_slope) + p2_curvature)
    return is_accurate and extent.first > -GAUSSIAN_CUTOFF and extent.last < GAUSSIAN_CUTOFF


def is_beyond_cutoff(extent: NodeExtent) -> bool:
    return extent.last <= -GAUSSIAN_CUTOFF or extent.first >= GAUSSIAN_CUTOFF


def add_node_to_moments(
    sums: Moments, records: Row, offset: int, extent: NodeExtent, basis: UnitLower
) -> Moments:
    """Return `sums` plus the node whose record is at `offset`, and which spans `extent` in u."""
    g, h = compute_node_mapping(extent)
    p1, p2_terms = expand_quadratic_basis(g, h, basis)
    w_sums = sum_gaussian_series(records, offset, g, h, 1.0)
    y_sums = sum_gaussian_series(records, offset + W_POWER_COUNT, g, h, 1.0 + IS_VARIANCE_PASS)
    w_moments = add_node_sums(sums.w_moments, w_sums, p1, g, p2_terms)
    return Moments(w_moments, add_node_sums(sums.y_moments, y_sums, p1, g, p2_terms))


def sum_window_from_tree(
    tree: SeriesTree, rows: SeriesRows, target: Target, basis: UnitLower
) -> Moments:
    """Return the moments on `basis` of the window of `target`, from the largest accurate nodes."""
    target_x, inverse_radius, (j, _, hi) = target
    sums, level, stop, extent = make_zero_moments(), 0, j, NodeExtent(0.0, 0.0)
    while j < hi:
        while level >= 0:
            start, stop = get_node_range(level, j)
            if start == j and stop <= hi:
                extent = compute_node_extent(rows.x, start, stop, target_x, inverse_radius)
                if is_node_accurate(extent, basis) or is_beyond_cutoff(extent):
                    break
            level -= 1
        if level < 0:  # `stop` is the end of the leaf
            for i in range(j, min(stop, hi)):
                u = compute_offset(rows.x, i, target_x) * inverse_radius
                p1, p2 = evaluate_basis(u, basis)
                k = compute_kernel_weight(u)
                sums = add_point_to_moments(sums, k, rows.w[i], rows.y[i], p1, p2)
        else:
            offset = get_node_offset(rows, level, j)
            if tree.records[offset] > 0.0 and not is_beyond_cutoff(extent):
                sums = add_node_to_moments(sums, tree.records, offset, extent, basis)
        j, level = stop, min(level + 1, tree.level_count - 1)
    return sums


def fit_from_tree(
    tree: SeriesTree, rows: SeriesRows, target: Target, derivative_vector: Triple
) -> LocalFit:
    """Return the fit at `target`. An ill-conditioned window is summed on an orthogonal basis."""
    basis, monomial_gram = UnitLower(0.0, 0.0, 0.0), make_zero_moments().w_moments
    fit, is_orthogonal = LocalFit(0.0, 0.0, False), False
    while not fit.is_accurate:  # a loop, so that `sum_window_from_tree` is inlined only once
        sums = sum_window_from_tree(tree, rows, target, basis)
        if is_orthogonal:
            solution = solve_on_basis(monomial_gram, basis, sums, derivative_vector)
            value = compute_estimate(solution.coefficients, sums.y_moments, sums.w_moments.g00)
            fit = LocalFit(value, solution.influence, True)
        else:
            fit, monomial_gram = solve_from_moments(sums, derivative_vector), sums.w_moments
            basis, is_orthogonal = factorize_gram(monomial_gram, monomial_gram).lower, True
    return fit
