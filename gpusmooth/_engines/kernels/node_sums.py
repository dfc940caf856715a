"""The kernel-weighted moments of a range of points, from the sums of its powers of t.

A target has u = g·t + h across the range, which is a node of a moment tree or a CPU's cell.
"""

from ..formulas.local_fit import HAS_LINEAR_TERM, HAS_QUADRATIC_TERM, Gram, Lanes, Mask, Triple
from .intrinsics import Row, splat

ERROR_BOUND_EXTENT = 4.0  # in radii; the Gaussian's error bound covers the rounding up to this |u|
MAX_RELATIVE_CHANGE = 0.9  # of a polynomial across a node, relative to its value at the center


def has_bounded_change(center_value: Lanes, max_change: Lanes) -> Mask:
    return max_change <= MAX_RELATIVE_CHANGE * abs(center_value)


def sum_taylor_series(
    sums: Row, offset: int, stride: int, c: Lanes, a: Lanes, twice_b: Lanes, term_count: int
) -> tuple[Lanes, ...]:
    """Return the sums of t⁰ to t⁴ weighted by c·exp(a·t + b·t²), as far as the degree needs.

    `sums[offset + stride·n]` is the sum of tⁿ without that factor.
    """
    zero = splat(0.0)
    s0, s1, s2, s3, s4, previous_c = zero, zero, zero, zero, zero, zero
    for n in range(term_count):
        index, reciprocal = offset + stride * n, 1.0 / (n + 1)
        s0 = s0 + c * sums[index]
        if HAS_LINEAR_TERM:
            s1, s2 = s1 + c * sums[index + stride], s2 + c * sums[index + 2 * stride]
        if HAS_QUADRATIC_TERM:
            s3, s4 = s3 + c * sums[index + 3 * stride], s4 + c * sums[index + 4 * stride]
        previous_c, c = c, (a * reciprocal) * c + (twice_b * reciprocal) * previous_c
    return s0, s1, s2, s3, s4


def add_node_sums(gram: Gram, sums: tuple[Lanes, ...], p1: Lanes, g: Lanes, p2: Triple) -> Gram:
    """Add a node's Gram matrix to `gram`, for the basis 1, p1 + g·t and r0 + r1·t + r2·t².

    aₙ, bₙ and cₙ are the sums of tⁿ times the first, second and third basis function.
    """
    (a0, a1, a2, a3, a4), (r0, r1, r2) = sums, p2
    b0, b1 = p1 * a0 + g * a1, p1 * a1 + g * a2
    c0, c1 = r0 * a0 + r1 * a1 + r2 * a2, r0 * a1 + r1 * a2 + r2 * a3
    c2 = r0 * a2 + r1 * a3 + r2 * a4
    return Gram(
        gram.g00 + a0, gram.g01 + b0, gram.g02 + c0, gram.g11 + p1 * b0 + g * b1,
        gram.g12 + p1 * c0 + g * c1, gram.g22 + r0 * c0 + r1 * c1 + r2 * c2,
    )  # fmt: skip
