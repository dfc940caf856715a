"""The moments and the fit of one window of a surface with d predictors, for the CPU and the GPU.

The moments are summed with one point in each lane, and solved with one target in each lane.
"""

from sys import float_info

from ..formulas.elimination import (
    MOMENT_ERROR_ULPS,
    IndexSequence,
    LanesBuffer,
    compute_fitted_value,
    compute_fitted_variance,
    solve_intercept_row,
)
from ..formulas.local_fit import (
    HAS_LINEAR_TERM,
    IS_VARIANCE_PASS,
    Lanes,
    compute_kernel_weight,
    compute_window_weight,
)
from .intrinsics import maximum, splat, where

MAX_FLOAT, MOMENT_RTOL = float_info.max, MOMENT_ERROR_ULPS * float_info.epsilon
DISTANCE_SAFETY_FACTOR = 1 + 1e-9  # covers the rounding error in bounds on a distance

# Each binding replaces these by `surface.make_surface_sizes` and `surface.make_index_tables`.
PREDICTOR_COUNT, TERM_COUNT, GRAM_SIZE, W_MOMENT_COUNT, Y_MOMENT_COUNT = 1, 1, 1, 1, 1
LEFT_FACTORS, RIGHT_FACTORS, FACTOR_INDICES, PRODUCT_INDICES = (0,), (0,), (0, 0), (0,)


def fill_zeros(vectors: LanesBuffer, count: int) -> None:
    for i in range(count):
        vectors[i] = splat(0.0)


def compute_max_dist_sq(distance: float) -> float:
    """Return the squared distance up to which a box may hold a point within `distance`."""
    return min(distance * distance * DISTANCE_SAFETY_FACTOR, MAX_FLOAT)


def compute_box_offset(min_x: Lanes, min_negated_x: Lanes, target: Lanes) -> Lanes:
    """Return the distance from `target` to a box along one predictor, or inf for an empty box."""
    return maximum(maximum(min_x - target, min_negated_x + target), 0.0)


def compute_term_scale(radius: float, extent: float) -> float:
    """Return the unit of the terms. `extent` is the largest scaled range of a predictor."""
    return min(radius, extent) if radius > 0.0 else extent


def compute_point_weight(
    distance: Lanes, radius: float, inverse_radius: float, is_uniform: bool
) -> Lanes:
    if is_uniform:
        return compute_window_weight(distance, splat(radius), splat(0.0) == 0.0)[0]
    return compute_kernel_weight(distance * inverse_radius)


def add_products(
    sums: LanesBuffer, left: LanesBuffer, right: LanesBuffer,
    left_indices: IndexSequence, right_indices: IndexSequence,
) -> None:  # fmt: skip
    """Add each monomial's product of two factors to `sums`. The CPU has an unrolled version."""
    for i in range(W_MOMENT_COUNT):
        sums[i] = sums[i] + left[left_indices[i]] * right[right_indices[i]]


def add_point_moments(
    offsets: LanesBuffer, kernel_weight: Lanes, w: Lanes, y: Lanes,
    terms: LanesBuffer, weighted_terms: LanesBuffer, w_sums: LanesBuffer, y_sums: LanesBuffer,
) -> None:  # fmt: skip
    """Add the moments of a point to the sums. `terms` and `weighted_terms` are workspaces."""
    terms[0] = splat(1.0)
    if HAS_LINEAR_TERM:
        for i in range(PREDICTOR_COUNT):
            terms[1 + i] = where(kernel_weight > 0.0, offsets[i], 0.0)
    for i in range(1 + PREDICTOR_COUNT, TERM_COUNT):
        terms[i] = terms[FACTOR_INDICES[2 * i]] * terms[FACTOR_INDICES[2 * i + 1]]
    weight = kernel_weight * w
    for i in range(TERM_COUNT):
        weighted_terms[i] = weight * terms[i]
    add_products(w_sums, weighted_terms, terms, LEFT_FACTORS, RIGHT_FACTORS)
    for i in range(TERM_COUNT):
        if IS_VARIANCE_PASS:
            weighted_terms[i] = weighted_terms[i] * (kernel_weight * y)
        else:
            y_sums[i] = y_sums[i] + weighted_terms[i] * y
    if IS_VARIANCE_PASS:
        add_products(y_sums, weighted_terms, terms, LEFT_FACTORS, RIGHT_FACTORS)


def solve_window(
    w_moments: LanesBuffer, y_moments: LanesBuffer, term_count: int,
    gram: LanesBuffer, intercept_row: LanesBuffer,
) -> Lanes:  # fmt: skip
    """Return the fit or its variance. `intercept_row[0]` receives the influence."""
    solve_intercept_row(w_moments, PRODUCT_INDICES, term_count, MOMENT_RTOL, gram, intercept_row)
    w_sum = w_moments[0]
    if IS_VARIANCE_PASS:
        value = compute_fitted_variance(
            intercept_row, y_moments, PRODUCT_INDICES, term_count, w_sum
        )
    else:
        value = compute_fitted_value(intercept_row, y_moments, term_count, w_sum)
    return value
