"""The smoother matrix of shared windows and weights: the equivalent kernel of each target.

It is computed in float64, with one warp for each target. The inputs have one row, and are
described in `search`.
"""

from math import nan

from ...formulas.local_fit import (
    Gram,
    UnitLower,
    compute_window_weight,
    dot,
    evaluate_basis,
    factorize_gram,
    make_derivative_vector,
)
from ...kernels.direct import (
    Moments,
    SeriesRows,
    Window,
    make_window,
    solve_on_basis,
    sum_moments_on_basis,
)
from ...kernels.intrinsics import LANES, Indices, Integers, OutReals, Reals, Row
from .intrinsics import get_group_index, get_lane_index, get_row_count, get_width, int32, reduce_sum


def sum_gram_in_warp(x: Row, w: Row, lane_window: Window, basis: UnitLower) -> Gram:
    """Return the Gram matrix of a window, of which each lane holds the part `lane_window`."""
    g = sum_moments_on_basis(SeriesRows(x, w, w), lane_window, basis).w_moments
    g00, g01, g02 = reduce_sum(g.g00), reduce_sum(g.g01), reduce_sum(g.g02)
    return Gram(g00, g01, g02, reduce_sum(g.g11), reduce_sum(g.g12), reduce_sum(g.g22))


def build_smoother_matrix_kernel(
    x: Reals,
    target_x: Reals,
    target_counts: Integers,
    radii: Reals,
    bounds: Indices,
    is_fixed_radius: bool,
    w: Reals,
    derivative: int,
    is_variance: bool,
    matrix: OutReals,  # (M, N): l, or l²/w; NaN for a window with no weight, and 0 for padding
    influences: OutReals,  # (1, M)
) -> None:
    """Solve each window on its orthogonal basis, so that an ill-conditioned one is accurate too."""
    i, lane = get_group_index(), get_lane_index()
    if i < get_row_count(matrix):
        lo, hi = bounds[0][i], bounds[0][2 * get_row_count(matrix) + i]
        target, radius = target_x[0][i], radii[0][i]
        lane_length = (hi - lo + LANES - 1) // LANES
        start = lo + lane * lane_length
        window = make_window(
            x[0], start, min(start + lane_length, hi), target, radius, is_fixed_radius
        )
        is_uniform = reduce_sum(int32(window.is_uniform)) == LANES
        window = Window(window.lo, window.hi, target, radius, is_uniform)

        monomial_gram = sum_gram_in_warp(x[0], w[0], window, UnitLower(0.0, 0.0, 0.0))
        basis = factorize_gram(monomial_gram, monomial_gram).lower
        gram = sum_gram_in_warp(x[0], w[0], window, basis)
        vector = make_derivative_vector(derivative)
        solution = solve_on_basis(monomial_gram, basis, Moments(gram, gram), vector)

        is_empty = i < target_counts[0][0] and not gram.g00 > 0.0
        for j in range(lane, get_width(matrix), LANES):
            entry = 0.0
            if j >= lo and j < hi:
                k, u = compute_window_weight(x[0][j] - target, radius, is_uniform)
                p1, p2 = evaluate_basis(u, basis)
                factor = k * dot(solution.coefficients, (1.0, p1, p2))
                entry = factor * w[0][j] * (factor if is_variance else 1.0)
            matrix[i][j] = nan if is_empty else entry
        if lane == 0:
            influences[0][i] = solution.influence
