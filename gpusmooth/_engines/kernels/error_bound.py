"""A bound on rounding error that decides whether a fit from running sums is accurate."""

from typing import NamedTuple

from ..formulas.local_fit import (
    IS_VARIANCE_PASS,
    Lanes,
    Triple,
    apply_inner_power,
    apply_outer_power,
    compute_estimate,
    dot,
    factorize_gram,
    has_single_x,
    is_well_conditioned,
    solve_ldl,
)
from .direct import LocalFit, Moments

# Upper limits on the amplification of rounding error. The CUDA engine lowers them for float32.
MAX_FIT_ERROR_GAIN = 1e6  # in the fit, relative to y_scale + |fit|
MAX_INVERSE_ERROR_GAIN = 1e7  # in the inverse of the Gram matrix, and therefore in the influence
MAX_VARIANCE_ERROR_GAIN = 1e8  # in the variance, whose square root is reported


class AbsSums(NamedTuple):
    """Σ|w| and Σ|w·y| over all points ever added to the running sums, including removed ones."""

    abs_w: Lanes
    abs_wy: Lanes


def bound_polynomial(c: Triple, max_u: Lanes) -> Lanes:
    """Return an upper bound on |c(u)| for |u| ≤ `max_u`."""
    c0, c1, c2 = c
    return dot((abs(c0), abs(c1), abs(c2)), (1.0, max_u, max_u * max_u))


def solve_with_error_bound(
    moments: Moments, derivative: Triple, abs_sums: AbsSums, max_u: Lanes, y_scale: float
) -> LocalFit:
    """Return the fit from `moments`, in which no term of u = g·t + h exceeded `max_u`.

    The kernel's terms cancel, but their magnitudes sum to at most `max_k`, so the error of the
    moments is the rounding error of `max_k` × `abs_sums`. To first order, errors δG in the Gram
    matrix and δh in the y moments change the fit by cᵀ(δh - δG·β), where β is the local polynomial.
    """
    gram, y_moments = moments
    factors = factorize_gram(gram, gram)
    c = solve_ldl(factors, derivative)
    value = compute_estimate(c, y_moments, gram.g00)

    max_k = apply_outer_power(1.0 + apply_inner_power(max_u))  # 1 + max_u² for the Gaussian
    max_inverse = bound_polynomial((factors.inv_d0, factors.inv_d1, factors.inv_d2), max_u * max_u)
    is_accurate = is_well_conditioned(gram, factors) | (
        (max_u == 0.0) & has_single_x(gram, factors)
    )
    is_accurate = is_accurate & (max_k * max_inverse * abs_sums.abs_w <= MAX_INVERSE_ERROR_GAIN)
    max_l = max_k * bound_polynomial(c, max_u)
    if IS_VARIANCE_PASS:
        error_bound = max_l * max_l * abs_sums.abs_wy
        is_accurate = is_accurate & (error_bound <= MAX_VARIANCE_ERROR_GAIN * abs(value))
    else:
        beta = solve_ldl(factors, (y_moments.g00, y_moments.g01, y_moments.g02))
        error_bound = max_l * (abs_sums.abs_wy + abs_sums.abs_w * bound_polynomial(beta, max_u))
        is_accurate = is_accurate & (error_bound <= MAX_FIT_ERROR_GAIN * (y_scale + abs(value)))
    influence, _, _ = c
    return LocalFit(value, influence, is_accurate)
