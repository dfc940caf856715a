"""Direct summation: each window's fit from a loop over its points, with one target per lane.

`derivative` is a vector from `make_derivative_vector`, and lo..hi excludes hi.
"""

from math import inf
from typing import NamedTuple

from ..formulas.local_fit import (
    HAS_LINEAR_TERM,
    IS_VARIANCE_PASS,
    Gram,
    Lanes,
    LDLFactors,
    Mask,
    Triple,
    UnitLower,
    compute_distance,
    compute_estimate,
    compute_kernel_weight,
    compute_window_weight,
    evaluate_basis,
    factorize_gram,
    has_single_x,
    is_uniform_window,
    is_well_conditioned,
    solve_ldl,
    to_monomial_basis,
    to_orthogonal_basis,
)
from .intrinsics import Row, minimum, splat


class SeriesRows(NamedTuple):
    """The sorted x, the weights and the centered y of one series."""

    x: Row
    w: Row
    y: Row


class Moments(NamedTuple):
    """The Gram matrices of a window under the weights K·w and K·w·y."""

    w_moments: Gram
    y_moments: Gram


class LocalFit(NamedTuple):
    value: Lanes
    influence: Lanes  # the coefficient in the fit of a point of unit weight at the target
    is_accurate: Mask  # if false, both must be recomputed by a slower algorithm


class Window(NamedTuple):
    """A window over the points lo..hi, which have equal kernel weights if `is_uniform`."""

    lo: int
    hi: int
    target: Lanes
    radius: Lanes
    is_uniform: Mask


class OrthogonalSolution(NamedTuple):
    """The solution of a window whose moments were summed again on an orthogonal basis."""

    coefficients: Triple  # of the equivalent kernel
    basis: UnitLower  # in which the other fields are expressed
    factors: LDLFactors
    moments: Moments
    influence: Lanes


def make_zero_moments() -> Moments:
    zero = splat(0.0)
    gram = Gram(zero, zero, zero, zero, zero, zero)
    return Moments(gram, gram)


def add_point_to_gram(g: Gram, q: Lanes, p1: Lanes, p2: Lanes) -> Gram:
    """Return `g` plus a point with weight q and basis values (1, p1, p2)."""
    q1, q2 = q * p1, q * p2
    return Gram(
        g.g00 + q, g.g01 + q1, g.g02 + q2, g.g11 + q1 * p1, g.g12 + q1 * p2, g.g22 + q2 * p2
    )


def add_point_to_moments(
    sums: Moments, k: Lanes, w: float, y: float, p1: Lanes, p2: Lanes
) -> Moments:
    """Return `sums` plus a point with kernel weight k and basis values (1, p1, p2)."""
    q = k * w
    qy = q * y
    if IS_VARIANCE_PASS:
        qy = qy * k
    return Moments(
        add_point_to_gram(sums.w_moments, q, p1, p2), add_point_to_gram(sums.y_moments, qy, p1, p2)
    )


def compute_offset(x: Row, j: int, target: Lanes) -> Lanes:
    """Return `x[j] - target`. The CUDA engine overrides this for float32 coordinates."""
    return x[j] - target


def add_range_to_moments(
    sums: Moments, rows: SeriesRows, lo: int, hi: int, target: Lanes, inverse_radius: Lanes
) -> Moments:
    """Return `sums` plus the points lo..hi, on the basis (1, u, u²)."""
    x, w, y = rows
    for j in range(lo, hi):
        u = compute_offset(x, j, target) * inverse_radius
        sums = add_point_to_moments(sums, compute_kernel_weight(u), w[j], y[j], u, u * u)
    return sums


def solve_from_moments(sums: Moments, derivative: Triple) -> LocalFit:
    """Return the fit from the directly summed moments `sums`."""
    gram = sums.w_moments
    factors = factorize_gram(gram, gram)
    c = solve_ldl(factors, derivative)
    is_accurate = is_well_conditioned(gram, factors)
    if HAS_LINEAR_TERM:
        is_accurate = is_accurate | has_single_x(gram, factors)
    influence, _, _ = c
    return LocalFit(compute_estimate(c, sums.y_moments, gram.g00), influence, is_accurate)


def make_window(x: Row, lo: int, hi: int, target: Lanes, radius: Lanes, is_fixed: bool) -> Window:
    """Return the window of `target`. If `is_fixed`, it may be empty and so is never uniform."""
    min_distance = splat(0.0)
    if not is_fixed:
        min_distance = splat(inf)
        for j in range(lo, hi):
            min_distance = minimum(compute_distance(x[j] - target), min_distance)
    return Window(lo, hi, target, radius, is_uniform_window(min_distance, radius))


def sum_moments_on_basis(rows: SeriesRows, window: Window, basis: UnitLower) -> Moments:
    x, w, y = rows
    sums = make_zero_moments()
    for j in range(window.lo, window.hi):
        k, u = compute_window_weight(x[j] - window.target, window.radius, window.is_uniform)
        p1, p2 = evaluate_basis(u, basis)
        sums = add_point_to_moments(sums, k, w[j], y[j], p1, p2)
    return sums


def solve_on_basis(
    monomial_gram: Gram, basis: UnitLower, sums: Moments, derivative: Triple
) -> OrthogonalSolution:
    """Solve from `sums`, the moments on the `basis` that orthogonalizes `monomial_gram`."""
    factors = factorize_gram(sums.w_moments, monomial_gram)
    c = solve_ldl(factors, to_orthogonal_basis(derivative, basis))
    influence, _, _ = to_monomial_basis(c, basis)
    return OrthogonalSolution(c, basis, factors, sums, influence)


def solve_reorthogonalized(
    rows: SeriesRows, window: Window, derivative: Triple
) -> OrthogonalSolution:
    """Solve `window` by summing it on (1, u, u²), and again on the resulting orthogonal basis."""
    zero = splat(0.0)
    monomial_gram = sum_moments_on_basis(rows, window, UnitLower(zero, zero, zero)).w_moments
    basis = factorize_gram(monomial_gram, monomial_gram).lower
    sums = sum_moments_on_basis(rows, window, basis)
    return solve_on_basis(monomial_gram, basis, sums, derivative)


def fit_reorthogonalized(
    rows: SeriesRows, window: Window, derivative: Triple
) -> tuple[Lanes, Lanes]:
    """Return the value and the influence of `window`, accurate even if it is ill-conditioned."""
    solution = solve_reorthogonalized(rows, window, derivative)
    w_moments, y_moments = solution.moments
    return compute_estimate(solution.coefficients, y_moments, w_moments.g00), solution.influence
