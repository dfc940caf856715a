"""Running power sums, which give the kernel-weighted moments of a range in constant time.

On one side of its target a polynomial kernel is a polynomial in t = (x - anchor) · scale, so a
window's moments follow from the sums of w·tᵐ and w·y·tᵐ on each side. Neither compiler has local
arrays, so the sums are six blocks of four powers, enough for the squared tricube at degree 2.
The compilers eliminate the powers that a binding never reads.
"""

from typing import NamedTuple

from ..formulas.local_fit import (
    INNER_IS_CUBIC,
    IS_VARIANCE_PASS,
    OUTER_EXPONENT,
    Gram,
    Lanes,
    make_hankel_gram,
)
from .direct import Moments
from .intrinsics import splat


class PowerBlock(NamedTuple):
    """Four consecutive powers of t, or their sums."""

    t0: Lanes
    t1: Lanes
    t2: Lanes
    t3: Lanes


class PowerSums(NamedTuple):
    """The sums of q·t⁰ to q·t²³, where q is w or w·y."""

    from0: PowerBlock
    from4: PowerBlock
    from8: PowerBlock
    from12: PowerBlock
    from16: PowerBlock
    from20: PowerBlock


class ParitySums(NamedTuple):
    """The sums to the right of the target, plus (`even`) and minus (`odd`) those to its left."""

    even: PowerSums
    odd: PowerSums


def make_zero_power_sums() -> PowerSums:
    zero = splat(0.0)
    block = PowerBlock(zero, zero, zero, zero)
    return PowerSums(block, block, block, block, block, block)


def add_point_to_block(s: PowerBlock, q: Lanes, t: PowerBlock) -> PowerBlock:
    """Return `s` plus q times the powers `t`, of which the first is 1."""
    return PowerBlock(s.t0 + q, s.t1 + q * t.t1, s.t2 + q * t.t2, s.t3 + q * t.t3)


def add_point_to_power_sums(s: PowerSums, q: Lanes, t: Lanes) -> PowerSums:
    """Return the sums `s` with q·tᵐ added to each power m."""
    t2 = t * t
    powers, t4 = PowerBlock(splat(1.0), t, t2, t2 * t), t2 * t2
    q4 = q * t4
    q8 = q4 * t4
    q12 = q8 * t4
    q16 = q12 * t4
    return PowerSums(
        add_point_to_block(s.from0, q, powers),
        add_point_to_block(s.from4, q4, powers),
        add_point_to_block(s.from8, q8, powers),
        add_point_to_block(s.from12, q12, powers),
        add_point_to_block(s.from16, q16, powers),
        add_point_to_block(s.from20, q16 * t4, powers),
    )


def add_scaled_block(a: PowerBlock, factor: float, b: PowerBlock) -> PowerBlock:
    return PowerBlock(
        a.t0 + b.t0 * factor, a.t1 + b.t1 * factor, a.t2 + b.t2 * factor, a.t3 + b.t3 * factor
    )


def add_scaled_power_sums(a: PowerSums, factor: float, b: PowerSums) -> PowerSums:
    """Return a + factor · b."""
    return PowerSums(
        add_scaled_block(a.from0, factor, b.from0),
        add_scaled_block(a.from4, factor, b.from4),
        add_scaled_block(a.from8, factor, b.from8),
        add_scaled_block(a.from12, factor, b.from12),
        add_scaled_block(a.from16, factor, b.from16),
        add_scaled_block(a.from20, factor, b.from20),
    )


def compute_horner_term(
    z: PowerBlock, addend: Lanes, s0: Lanes, s1: Lanes, s2: Lanes, s3: Lanes
) -> Lanes:
    """Return `addend` plus the dot product of z and the consecutive power sums s0 to s3."""
    result = addend + z.t0 * s0 + z.t1 * s1 + z.t2 * s2
    if INNER_IS_CUBIC:
        result = result + z.t3 * s3
    return result


def compute_horner_block(
    z: PowerBlock, s: PowerBlock, next_block: PowerBlock, addend: PowerBlock
) -> PowerBlock:
    """Return `compute_horner_term` for each power of `s`, which continues in `next_block`."""
    return PowerBlock(
        compute_horner_term(z, addend.t0, s.t0, s.t1, s.t2, s.t3),
        compute_horner_term(z, addend.t1, s.t1, s.t2, s.t3, next_block.t0),
        compute_horner_term(z, addend.t2, s.t2, s.t3, next_block.t0, next_block.t1),
        compute_horner_term(z, addend.t3, s.t3, next_block.t0, next_block.t1, next_block.t2),
    )


def apply_horner_step(addend: PowerSums, factor: float, z: PowerBlock, s: PowerSums) -> PowerSums:
    """Return `addend` plus the sums `s` with each point weighted by `factor` × the polynomial z(t).

    The three highest valid powers of `s` are invalid in the result.
    """
    z = PowerBlock(z.t0 * factor, z.t1 * factor, z.t2 * factor, z.t3 * factor)
    return PowerSums(
        compute_horner_block(z, s.from0, s.from4, addend.from0),
        compute_horner_block(z, s.from4, s.from8, addend.from4),
        compute_horner_block(z, s.from8, s.from12, addend.from8),
        compute_horner_block(z, s.from12, s.from16, addend.from12),
        compute_horner_block(z, s.from16, s.from20, addend.from16),
        s.from20,
    )


def apply_kernel_weights(sides: ParitySums, g: Lanes, h: Lanes, n: int) -> PowerSums:
    """Return the lowest power sums weighted by (1 - z)ⁿ, where z = |g·t + h|**inner and n ≤ 6.

    This is Horner's rule on the binomial series, in Z = -n·z. An odd power of a cubic z changes
    sign with the side. The steps are unrolled, since a loop would keep the unread powers live.
    """
    even_sums, odd_sums, minus_n = sides.even, sides.even, 0.0 - n
    z = PowerBlock(minus_n * (h * h), (2.0 * minus_n) * (g * h), minus_n * (g * g), g)
    if INNER_IS_CUBIC:
        odd_sums = sides.odd
        z = PowerBlock(z.t0 * h, z.t0 * (3.0 * g), z.t2 * (3.0 * h), z.t2 * g)
    s = even_sums
    if n & 1 == 1:
        s = odd_sums
    if n > 5:
        s = apply_horner_step(odd_sums, (n - 5.0) / (6.0 * n), z, s)
    if n > 4:
        s = apply_horner_step(even_sums, (n - 4.0) / (5.0 * n), z, s)
    if n > 3:
        s = apply_horner_step(odd_sums, (n - 3.0) / (4.0 * n), z, s)
    if n > 2:
        s = apply_horner_step(even_sums, (n - 2.0) / (3.0 * n), z, s)
    if n > 1:
        s = apply_horner_step(odd_sums, (n - 1.0) / (2.0 * n), z, s)
    return apply_horner_step(even_sums, 1.0, z, s)


def add_parity_sums_to_gram(gram: Gram, sides: ParitySums, g: Lanes, h: Lanes, n: int) -> Gram:
    """Return `gram` plus the Gram matrix of `sides` in u = g·t + h, under (1 - |u|**inner)ⁿ."""
    sums = apply_kernel_weights(sides, g, h, n)
    a0, a1, a2, a3 = sums.from0
    return add_power_sums_to_gram(gram, (a0, a1, a2, a3, sums.from4.t0), g, h)


def add_power_sums_to_gram(gram: Gram, sums: tuple[Lanes, ...], g: Lanes, h: Lanes) -> Gram:
    """Return `gram` plus the Gram matrix in u = g·t + h, from the `sums` of t⁰ to t⁴."""
    a0, a1, a2, a3, a4 = sums
    # Each line multiplies by u, which converts one more power of t into a power of u.
    b0, b1, b2, b3 = h * a0 + g * a1, h * a1 + g * a2, h * a2 + g * a3, h * a3 + g * a4
    c0, c1, c2 = h * b0 + g * b1, h * b1 + g * b2, h * b2 + g * b3
    d0, d1 = h * c0 + g * c1, h * c1 + g * c2
    e0 = h * d0 + g * d1
    return make_hankel_gram(
        gram.g00 + a0, gram.g01 + b0, gram.g11 + c0, gram.g12 + d0, gram.g22 + e0
    )


def add_w_moments(sums: Moments, sides: ParitySums, g: Lanes, h: Lanes) -> Moments:
    """Return `sums` with the power sums `sides` of w added to its w moments, in u = g·t + h."""
    gram = add_parity_sums_to_gram(sums.w_moments, sides, g, h, OUTER_EXPONENT)
    return Moments(gram, sums.y_moments)


def add_y_moments(sums: Moments, sides: ParitySums, g: Lanes, h: Lanes) -> Moments:
    """Return `sums` with the power sums `sides` of w·y added to its y moments, in u = g·t + h."""
    exponent = OUTER_EXPONENT * (1 + IS_VARIANCE_PASS)
    return Moments(sums.w_moments, add_parity_sums_to_gram(sums.y_moments, sides, g, h, exponent))
