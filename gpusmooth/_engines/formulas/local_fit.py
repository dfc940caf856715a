"""The formulas of a local fit: the kernels, the window radius and the solve.

As imported they run on NumPy, for the tricube at degree 1. `specialize.bind` makes the copies that
run on other libraries, SIMD vectors and CUDA threads, so they use only operators and the functions
imported below.

A local fit works in u = (x - target) / radius, on the basis (1, p1, p2). That is (1, u, u²) at
first; an ill-conditioned window is summed again on the basis that orthogonalizes its Gram matrix.
"""

from math import inf, nan
from typing import NamedTuple

from numpy import exp, floor, maximum, minimum, where

from ..specialize import fused
from . import Lanes, Mask

Triple = tuple[Lanes, Lanes, Lanes]  # one value for each basis function

RANK_RTOL = 1e-10  # drop a power of u if its LDLᵀ pivot / its Gram diagonal is below this
ILL_CONDITIONED_RTOL = 1e-5  # reorthogonalize if that ratio is below this
SUPPORT_EDGE = 1 - 1e-9  # a point with |u| at least this lies on the window's boundary
GAUSSIAN_CUTOFF = 9.0  # the |u| at which the Gaussian kernel is truncated
MAX_WINDOW_FRAC = 1e12  # above this `frac`, every kernel is constant within rounding error

# A polynomial kernel is (1 - |u|**inner)**outer.
KERNEL_EXPONENTS = {"tricube": (3, 3), "epanechnikov": (2, 1), "biweight": (2, 2), "gaussian": None}

# Replaced in each binding by `PassSpec.constants`.
IS_GAUSSIAN, INNER_IS_CUBIC, OUTER_EXPONENT, SUPPORT_RADIUS = False, True, 3, 1.0
HAS_LINEAR_TERM, HAS_QUADRATIC_TERM, IS_VARIANCE_PASS, IS_CAUSAL = True, False, False, False


class Gram(NamedTuple):
    """The upper triangle of a symmetric matrix of sums, gij = Σ weight · pi · pj, with p0 = 1."""

    g00: Lanes
    g01: Lanes
    g02: Lanes
    g11: Lanes
    g12: Lanes
    g22: Lanes


class UnitLower(NamedTuple):
    """The multipliers that make the basis orthogonal: the lower triangle of L in G = LDLᵀ."""

    l10: Lanes
    l20: Lanes
    l21: Lanes


class LDLFactors(NamedTuple):
    """G = LDLᵀ. Each `inv_d` is the reciprocal of a pivot of D, or 0 for a dropped power."""

    lower: UnitLower
    d1: Lanes
    d2: Lanes
    inv_d0: Lanes
    inv_d1: Lanes
    inv_d2: Lanes


class PassSpec(NamedTuple):
    """The options on which the arithmetic of a pass depends.

    If `is_variance`, y is summed under K² instead of K. If `is_causal`, windows end at the target.
    """

    kernel: str = "tricube"
    degree: int = 1
    is_variance: bool = False
    is_causal: bool = False

    @property
    def is_polynomial(self) -> bool:
        """Whether the kernel is a polynomial on each side of the target, as running sums need."""
        return KERNEL_EXPONENTS[self.kernel] is not None

    @property
    def constants(self) -> dict[str, float]:
        """The globals that specialize the formulas. SUPPORT_RADIUS includes a rounding margin."""
        inner_exponent, outer_exponent = KERNEL_EXPONENTS[self.kernel] or (0, 0)
        return {
            "IS_GAUSSIAN": not outer_exponent,
            "INNER_IS_CUBIC": inner_exponent == 3,
            "OUTER_EXPONENT": outer_exponent,
            "SUPPORT_RADIUS": (1.0 if outer_exponent else GAUSSIAN_CUTOFF) * (1 + 1e-6),
            "HAS_LINEAR_TERM": self.degree >= 1,
            "HAS_QUADRATIC_TERM": self.degree >= 2,
            "IS_VARIANCE_PASS": self.is_variance,
            "IS_CAUSAL": self.is_causal,
        }


def apply_inner_power(a: Lanes) -> Lanes:
    """Return a**inner, for the kernel (1 - |u|**inner)**outer."""
    if INNER_IS_CUBIC:
        return a * a * a
    return a * a


def apply_outer_power(a: Lanes) -> Lanes:
    """Return a**outer, for the kernel (1 - |u|**inner)**outer."""
    result = a
    for _ in range(1, OUTER_EXPONENT):
        result = result * a
    return result


def compute_distance(offset: Lanes) -> Lanes:
    """Return |offset|, or inf for a point after the target of a causal window."""
    if IS_CAUSAL:
        return where(offset > 0.0, inf, abs(offset))
    return abs(offset)


def get_right_extent(radius: Lanes) -> Lanes:
    """Return the distance by which a window of `radius` extends beyond its target."""
    if IS_CAUSAL:
        return radius * 0.0
    return radius


def compute_kernel_weight(u: Lanes) -> Lanes:
    abs_u = compute_distance(u)
    if IS_GAUSSIAN:
        clamped_u = minimum(abs_u, GAUSSIAN_CUTOFF)
        return where(abs_u < GAUSSIAN_CUTOFF, exp(clamped_u * clamped_u * -0.5), 0.0)
    return where(abs_u < SUPPORT_EDGE, apply_outer_power(1.0 - apply_inner_power(abs_u)), 0.0)


@fused
def clamp_neighbor_count(k: Lanes, n: Lanes, min_count: float) -> Lanes:
    """Return k clamped to the range from `min_count` to the point count n, or 1 if n is 0."""
    k = where(k > min_count, k, min_count)
    return where(n > 0.0, where(k < n, k, n), 1.0)


@fused
def compute_neighbor_count(frac: Lanes, n: Lanes, min_count: float, rtol: float) -> Lanes:
    """Return the clamped floor of `frac` × n, where the product may fall short by `rtol`.

    A `frac` above 1 gives a count above n, which `compute_radius_factor` turns into a wider radius.
    """
    k = clamp_neighbor_count(floor(frac * n * (1.0 + rtol) + 1e-10), n, min_count)
    return k * where(frac > 1.0, minimum(frac, MAX_WINDOW_FRAC), 1.0)


@fused
def compute_radius_factor(requested_k: Lanes, k: Lanes) -> Lanes:
    """Return the factor on the radius if only k of `requested_k` neighbors exist, as in R."""
    return (requested_k / k) ** 0.5


def compute_covering_radius(target: Lanes, min_x: Lanes, first_x: Lanes, last_x: Lanes) -> Lanes:
    """Return the radius around `target` that covers the run of points `first_x` to `last_x`.

    A window's radius is the minimum of this over all runs of k points. A causal window cannot use a
    run that passes its target, and then extends to the series' first point, at `min_x`.
    """
    if IS_CAUSAL:
        return where(target < last_x, where(target > min_x, target - min_x, 0.0), target - first_x)
    return maximum(target - first_x, last_x - target)


def should_advance_window(target: Lanes, first_x: Lanes, next_x: Lanes) -> Mask:
    """Return whether a run gets closer to `target` by replacing `first_x` with `next_x`."""
    if IS_CAUSAL:
        return next_x <= target
    return target - first_x > next_x - target


def is_uniform_window(min_distance: Lanes, radius: Lanes) -> Mask:
    """Return whether `radius` is 0, or even the nearest point lies on the window boundary."""
    return (radius == 0.0) | (compute_kernel_weight(-min_distance / radius) == 0.0)


def compute_window_weight(offset: Lanes, radius: Lanes, is_uniform: Mask) -> tuple[Lanes, Lanes]:
    """Return the kernel weight and u at `offset`. If `is_uniform`, the weight is 1 or 0."""
    u = offset / where(radius > 0.0, radius, 1.0)
    one = radius * 0.0 + 1.0  # has the type of `radius` on every backend, unlike a literal
    weight = where(
        is_uniform,
        where(compute_distance(offset) * SUPPORT_EDGE <= radius, one, 0.0),
        compute_kernel_weight(u),
    )
    return weight, where(weight > 0.0, u, 0.0)


def evaluate_basis(u: Lanes, basis: UnitLower) -> tuple[Lanes, Lanes]:
    """Return p1(u) and p2(u) for a `basis` from `factorize_gram`."""
    p1 = u - basis.l10
    return p1, u * u - basis.l20 - basis.l21 * p1


def make_derivative_vector(derivative: int) -> Triple:
    """Return the derivative of (1, u, u²) of order `derivative` at u = 0."""
    return 1.0 * (derivative == 0), 1.0 * (derivative == 1), 2.0 * (derivative == 2)


def to_orthogonal_basis(derivative: Triple, basis: UnitLower) -> Triple:
    """Return the vector `derivative` on the orthogonal `basis`, which is L⁻¹ times it."""
    b0, b1, b2 = derivative
    z1 = b1 - basis.l10 * b0
    return b0, z1, b2 - basis.l20 * b0 - basis.l21 * z1


def to_monomial_basis(c: Triple, basis: UnitLower) -> Triple:
    """Return the coefficients of 1, u and u² of the polynomial c on the orthogonal `basis`."""
    c0, c1, c2 = c
    linear_term = c1 - basis.l21 * c2
    return c0 - basis.l10 * linear_term - basis.l20 * c2, linear_term, c2


def factorize_gram(gram: Gram, monomial_gram: Gram) -> LDLFactors:
    """Return the LDLᵀ factors of `gram` in closed form.

    A power whose pivot is negligible relative to `monomial_gram`, the Gram matrix of (1, u, u²), is
    dropped, which lowers the degree.
    """
    inv_d0 = 1.0 / where(gram.g00 > 0.0, gram.g00, inf)
    zero = inv_d0 * 0.0
    l10, l20, l21, inv_d1, inv_d2, d1, d2 = zero, zero, zero, zero, zero, zero, zero
    if HAS_LINEAR_TERM:
        l10 = gram.g01 * inv_d0
        d1 = gram.g11 - l10 * gram.g01
        inv_d1 = 1.0 / where(d1 > RANK_RTOL * monomial_gram.g11, d1, inf)
    if HAS_QUADRATIC_TERM:
        l20 = gram.g02 * inv_d0
        reduced_g12 = gram.g12 - l10 * gram.g02
        l21 = reduced_g12 * inv_d1
        d2 = gram.g22 - l20 * gram.g02 - l21 * reduced_g12
        inv_d2 = 1.0 / where((inv_d1 > 0.0) & (d2 > RANK_RTOL * monomial_gram.g22), d2, inf)
    return LDLFactors(UnitLower(l10, l20, l21), d1, d2, inv_d0, inv_d1, inv_d2)


def is_well_conditioned(gram: Gram, factors: LDLFactors) -> Mask:
    """Return whether every pivot exceeds ILL_CONDITIONED_RTOL times its diagonal entry."""
    mask = gram.g00 > 0.0
    if HAS_LINEAR_TERM:
        mask = mask & (factors.d1 > ILL_CONDITIONED_RTOL * gram.g11)
    if HAS_QUADRATIC_TERM:
        mask = mask & (factors.d2 > ILL_CONDITIONED_RTOL * gram.g22)
    return mask


def has_single_x(gram: Gram, factors: LDLFactors) -> Mask:
    """Return whether all of the window's weight is at one x, so that the fit is its mean."""
    return (gram.g00 > 0.0) & (factors.d1 <= 0.01 * RANK_RTOL * gram.g11)


def solve_ldl(factors: LDLFactors, rhs: Triple) -> Triple:
    """Return G⁻¹ times `rhs`.

    For a derivative of the basis, that is the c of the equivalent kernel
    l = K · w · (c0 + c1·p1 + c2·p2). For the moments of y, it is the local polynomial.
    """
    lower = factors.lower
    b0, b1, b2 = rhs
    c0, c1, c2 = b0 * factors.inv_d0, factors.inv_d1, factors.inv_d2
    if HAS_LINEAR_TERM:
        z1 = b1 - lower.l10 * b0
        c1 = z1 * factors.inv_d1
        if HAS_QUADRATIC_TERM:
            c2 = (b2 - lower.l20 * b0 - lower.l21 * z1) * factors.inv_d2
            c1 = c1 - lower.l21 * c2
            c0 = c0 - lower.l20 * c2
        c0 = c0 - lower.l10 * c1
    return c0, c1, c2


def dot(c: Triple, v: Triple) -> Lanes:
    """Return the dot product of c and v over the terms of the fit's degree."""
    c0, c1, c2 = c
    v0, v1, v2 = v
    result = c0 * v0
    if HAS_LINEAR_TERM:
        result = result + c1 * v1
    if HAS_QUADRATIC_TERM:
        result = result + c2 * v2
    return result


def compute_estimate(c: Triple, h: Gram, total_weight: Lanes) -> Lanes:
    """Return Σ l·y (Σ l²·y/w in a variance pass) from y moments h, or NaN for no weight."""
    value = dot(c, (h.g00, h.g01, h.g02))
    if IS_VARIANCE_PASS:
        value = dot(c, (value, dot(c, (h.g01, h.g11, h.g12)), dot(c, (h.g02, h.g12, h.g22))))
    return where(total_weight > 0.0, value, nan)


def make_hankel_gram(s0: Lanes, s1: Lanes, s2: Lanes, s3: Lanes, s4: Lanes) -> Gram:
    """Return the Gram matrix of (1, u, u²) from the sums of u⁰ to u⁴."""
    return Gram(s0, s1, s2, s2, s3, s4)
