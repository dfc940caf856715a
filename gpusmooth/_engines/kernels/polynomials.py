"""Polynomials in t = (x - anchor) / radius, one per lane, for the adjoint pass.

On one side of its target, K·c·β is such a polynomial, of degree at most 13. The degree arguments
are constants, so the compilers eliminate the branches on them and the unused terms.
"""

from typing import NamedTuple

from ..formulas.local_fit import (
    HAS_LINEAR_TERM,
    HAS_QUADRATIC_TERM,
    INNER_IS_CUBIC,
    OUTER_EXPONENT,
    Lanes,
    Triple,
)
from .intrinsics import reduce_sum, splat
from .power_sums import PowerBlock, add_scaled_block


class LanePolynomial(NamedTuple):
    """The coefficients of t⁰ to t¹⁵."""

    from0: PowerBlock
    from4: PowerBlock
    from8: PowerBlock
    from12: PowerBlock


def get_fit_degree() -> int:
    return 0 + HAS_LINEAR_TERM + HAS_QUADRATIC_TERM


def get_inner_exponent() -> int:
    return 2 + INNER_IS_CUBIC


def make_zero_block() -> PowerBlock:
    zero = splat(0.0)
    return PowerBlock(zero, zero, zero, zero)


def make_polynomial(low_terms: PowerBlock) -> LanePolynomial:
    return LanePolynomial(low_terms, make_zero_block(), make_zero_block(), make_zero_block())


def add_polynomials(a: LanePolynomial, b: LanePolynomial) -> LanePolynomial:
    return LanePolynomial(
        add_scaled_block(a.from0, 1.0, b.from0),
        add_scaled_block(a.from4, 1.0, b.from4),
        add_scaled_block(a.from8, 1.0, b.from8),
        add_scaled_block(a.from12, 1.0, b.from12),
    )


def compute_product_term(z: PowerBlock, n: int, length: int, m: int, s: PowerBlock) -> Lanes:
    """Return coefficient m of the product of z, of degree n, and a polynomial of `length` terms.

    `s` holds the coefficients m - 3 to m of that polynomial.
    """
    result = splat(-0.0)  # the compilers eliminate an addition to -0.0, but not to 0.0
    if m < length:
        result = result + z.t0 * s.t3
    if n >= 1 and m >= 1 and m - 1 < length:
        result = result + z.t1 * s.t2
    if n >= 2 and m >= 2 and m - 2 < length:
        result = result + z.t2 * s.t1
    if n >= 3 and m >= 3 and m - 3 < length:
        result = result + z.t3 * s.t0
    return result


def compute_product_block(
    z: PowerBlock, n: int, length: int, m: int, prev: PowerBlock, s: PowerBlock
) -> PowerBlock:
    """Return `compute_product_term` for m to m + 3, from block `s` and the previous one."""
    return PowerBlock(
        compute_product_term(z, n, length, m, PowerBlock(prev.t1, prev.t2, prev.t3, s.t0)),
        compute_product_term(z, n, length, m + 1, PowerBlock(prev.t2, prev.t3, s.t0, s.t1)),
        compute_product_term(z, n, length, m + 2, PowerBlock(prev.t3, s.t0, s.t1, s.t2)),
        compute_product_term(z, n, length, m + 3, s),
    )


def multiply_polynomials(s: LanePolynomial, degree: int, z: PowerBlock, n: int) -> LanePolynomial:
    """Return the product of s, of degree `degree`, and z, of degree n."""
    return LanePolynomial(
        compute_product_block(z, n, degree + 1, 0, s.from0, s.from0),
        compute_product_block(z, n, degree + 1, 4, s.from0, s.from4),
        compute_product_block(z, n, degree + 1, 8, s.from4, s.from8),
        compute_product_block(z, n, degree + 1, 12, s.from8, s.from12),
    )


def substitute_variable(coefficients: Triple, g: Lanes, h: Lanes) -> PowerBlock:
    """Convert the `coefficients` of a polynomial in u = g·t + h to those in t."""
    c0, c1, c2 = coefficients
    if HAS_QUADRATIC_TERM:
        c1 = c1 + c2 * h
    if HAS_LINEAR_TERM:
        c0 = c0 + c1 * h
    if HAS_QUADRATIC_TERM:
        c1 = c1 + c2 * h
    return PowerBlock(c0, c1 * g, c2 * (g * g), splat(0.0))


def multiply_by_kernel(s: PowerBlock, g: Lanes, h: Lanes) -> LanePolynomial:
    """Return s, of the fit's degree, times the kernel on the side where |u| = g·t + h."""
    z = PowerBlock(1.0 - h * h, -2.0 * (g * h), -(g * g), g)
    if INNER_IS_CUBIC:
        z = PowerBlock(1.0 - h * (h * h), (-3.0 * g) * (h * h), z.t2 * (3.0 * h), z.t2 * g)
    n = get_inner_exponent()
    result = multiply_polynomials(make_polynomial(s), get_fit_degree(), z, n)
    if OUTER_EXPONENT > 1:
        result = multiply_polynomials(result, get_fit_degree() + n, z, n)
    if OUTER_EXPONENT > 2:
        result = multiply_polynomials(result, get_fit_degree() + 2 * n, z, n)
    return result


def evaluate_block_sum(value: Lanes, s: PowerBlock, degree: int, t: Lanes) -> Lanes:
    """Continue Horner's rule from `value` with the lane sums of `s`, from power `degree` down."""
    if degree >= 3:
        value = value * t + reduce_sum(s.t3)
    if degree >= 2:
        value = value * t + reduce_sum(s.t2)
    if degree >= 1:
        value = value * t + reduce_sum(s.t1)
    if degree >= 0:
        value = value * t + reduce_sum(s.t0)
    return value


def evaluate_polynomial_sum(s: LanePolynomial, degree: int, t: Lanes) -> Lanes:
    """Return the sum of all lanes' polynomials `s`, evaluated at each lane's t."""
    value = evaluate_block_sum(splat(0.0), s.from12, degree - 12, t)
    value = evaluate_block_sum(value, s.from8, degree - 8, t)
    value = evaluate_block_sum(value, s.from4, degree - 4, t)
    return evaluate_block_sum(value, s.from0, degree, t)
