"""The solve for a local polynomial of `size` terms in several predictors, for all engines.

`product_indices[i * size + j]` is the index of the moment of term i times term j.
"""

from math import inf, nan
from typing import Any

from numpy import maximum, where

from .local_fit import RANK_RTOL, Lanes

MOMENT_ERROR_ULPS = 100  # the rounding error of a window's moments, in ULPs

LanesBuffer = Any  # a list of arrays, or in a compiled kernel a sequence of SIMD vectors
IndexSequence = Any  # integer indices into a `LanesBuffer`


def solve_intercept_row(
    moments: LanesBuffer,
    product_indices: IndexSequence,
    size: int,
    moment_rtol: float,
    gram: LanesBuffer,
    row: LanesBuffer,
) -> None:
    """Fill `row` with the first row of the inverse Gram matrix, by eliminating the terms in order.

    A term that is linearly dependent on the earlier ones, within the relative error `moment_rtol`
    of `moments`, is dropped. `gram` is a workspace of size² entries.
    """
    zero = moments[0] * 0.0
    for i in range(size):
        row[i] = zero
        for j in range(i, size):
            gram[i * size + j] = moments[product_indices[i * size + j]]
    row[0], pivot_rtol = zero + 1.0, zero + max(RANK_RTOL, moment_rtol)
    for i in range(size):
        diagonal, pivot = moments[product_indices[i * size + i]], gram[i * size + i]
        inverse_pivot = 1.0 / where(pivot > pivot_rtol * diagonal, pivot, inf)
        # A small pivot amplifies the rounding error of all later pivots.
        pivot_rtol = maximum(pivot_rtol, moment_rtol * diagonal * inverse_pivot)
        for j in range(i + 1, size):
            multiplier = gram[i * size + j] * inverse_pivot
            gram[j * size + i], row[j] = multiplier, row[j] - multiplier * row[i]
            for k in range(j, size):
                gram[j * size + k] = gram[j * size + k] - multiplier * gram[i * size + k]
        row[i] = row[i] * inverse_pivot
    for j in range(size - 1, 0, -1):
        for i in range(j):
            row[i] = row[i] - gram[j * size + i] * row[j]


def compute_fitted_value(
    intercept_row: LanesBuffer, y_sums: LanesBuffer, size: int, total_weight: Lanes
) -> Lanes:
    """Return Σ l·y from the `y_sums` of K·w·y times each term, or NaN if `total_weight` is 0."""
    value = intercept_row[0] * y_sums[0]
    for i in range(1, size):
        value = value + intercept_row[i] * y_sums[i]
    return where(total_weight > 0.0, value, nan)


def compute_fitted_variance(
    intercept_row: LanesBuffer,
    v_sums: LanesBuffer,
    product_indices: IndexSequence,
    size: int,
    total_weight: Lanes,
) -> Lanes:
    """Return Σ l²·v/w from the `v_sums` of K²·w·v times each product of terms."""
    variance = total_weight * 0.0
    for i in range(size):
        row_sum = intercept_row[i] * v_sums[product_indices[i * size + i]]
        for j in range(i):
            row_sum = row_sum + 2.0 * intercept_row[j] * v_sums[product_indices[j * size + i]]
        variance = variance + intercept_row[i] * row_sum
    return where(total_weight > 0.0, abs(variance), nan)
