"""The CPU's weighted pass, which fits the targets of a series group by group.

A group uses the first of three algorithms that is accurate in all of its lanes:

1. `fit_group_sliding`, or `fit_group_gaussian` for the Gaussian kernel. Their cost is independent
   of the window's size.
2. `fit_group_direct`, which sums every point of the windows. Very wide windows are deferred to
   `moment_tree.deferred_pass_kernel` instead.
3. `fit_group_reorthogonalized`, which sums every point twice, and handles any window.
"""

from math import nan
from typing import NamedTuple

from ...formulas.local_fit import (
    HAS_LINEAR_TERM,
    HAS_QUADRATIC_TERM,
    IS_GAUSSIAN,
    Lanes,
    LDLFactors,
    Triple,
    compute_estimate,
    compute_kernel_weight,
    factorize_gram,
    make_derivative_vector,
    solve_ldl,
    to_monomial_basis,
)
from ...kernels.direct import (
    Moments,
    SeriesRows,
    add_point_to_moments,
    add_range_to_moments,
    make_window,
    make_zero_moments,
    solve_from_moments,
    solve_reorthogonalized,
)
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import (
    LANES,
    Integers,
    OutIndices,
    OutReals,
    Reals,
    Row,
    allocate_workspace,
    get_row,
    load,
    splat,
    store,
)
from ...kernels.rows import locate_segment
from .gauss_transform import Cell, fit_group_gaussian
from .groups import (
    DEFERRED,
    REJECTED,
    SKIPPED,
    FitParams,
    GroupFit,
    InteriorBounds,
    InWindowArrays,
    TargetGroup,
    TargetSegment,
    get_target_segment,
    load_target_group,
    make_empty_fit,
    make_group_fit,
)
from .robust_iteration import fill_empty_windows, get_fit_row_index, update_row_weights
from .sliding import ExpansionFrame, SlidingState, fit_group_sliding, make_zero_interior_sums

# The order of the branches in this module affects LLVM's register allocation on AVX2, so time any
# change to it with per-series x and narrow windows.

# `compile.py` replaces these constants for each `KernelKey`.
USES_RUNNING_SUMS = True
CAN_ITERATE = True  # whether `iteration_count` may be positive
STORES_COEFFICIENTS = False


class GroupOutputs(NamedTuple):
    value: Lanes
    influence: Lanes
    kernel_coefficients: Triple  # c and β of `base.LocalFits`, valid if STORES_COEFFICIENTS
    fit_coefficients: Triple


class PassOutputs(NamedTuple):
    """One series' rows of the outputs of `weighted_pass_kernel`."""

    values: Row
    influences: Row
    coefficients: Row
    deferred_flags: Row


def fit_group_direct(
    rows: SeriesRows, group: TargetGroup, params: FitParams, should_cache: bool,
    weight_cache: Row, cache_offset: int, is_first_pass: bool,
) -> GroupFit:  # fmt: skip
    """Fit `group` from direct sums.

    If `should_cache`, the first pass over a series writes the kernel weights to `weight_cache` from
    `cache_offset` on, and the later passes read them.
    """
    (x, w, y), moments = rows, make_zero_moments()
    lo, hi, target, inverse_radius = group.lo, group.hi, group.target, group.inverse_radius
    if not (CAN_ITERATE and should_cache):
        moments = add_range_to_moments(moments, rows, max(lo, 0), hi, target, inverse_radius)
        return make_group_fit(solve_from_moments(moments, params.derivative_vector), moments)
    if is_first_pass:
        for j in range(max(lo, 0), hi):
            u, offset = (x[j] - target) * inverse_radius, cache_offset + (j - lo) * LANES
            kernel_weight = compute_kernel_weight(u)
            store(weight_cache, offset, offset + LANES, kernel_weight)
            moments = add_point_to_moments(moments, kernel_weight, w[j], y[j], u, u * u)
    else:
        for j in range(max(lo, 0), hi):
            u, offset = (x[j] - target) * inverse_radius, cache_offset + (j - lo) * LANES
            kernel_weight = load(weight_cache, offset, offset + LANES, 0.0)
            moments = add_point_to_moments(moments, kernel_weight, w[j], y[j], u, u * u)
    return make_group_fit(solve_from_moments(moments, params.derivative_vector), moments)


def solve_local_polynomial(factors: LDLFactors, moments: Moments) -> Triple:
    """Return the coefficients β of the fit, from the `factors` of its Gram matrix."""
    return solve_ldl(factors, (moments.y_moments.g00, moments.y_moments.g01, moments.y_moments.g02))


def make_group_outputs(fit: GroupFit, params: FitParams) -> GroupOutputs:
    """Return the outputs of `fit`, with the coefficients c and β if STORES_COEFFICIENTS."""
    c = beta = (splat(0.0), splat(0.0), splat(0.0))
    if STORES_COEFFICIENTS:
        factors = factorize_gram(fit.moments.w_moments, fit.moments.w_moments)
        c = solve_ldl(factors, params.derivative_vector)
        beta = solve_local_polynomial(factors, fit.moments)
    return GroupOutputs(fit.value, fit.influence, c, beta)


def fit_group_reorthogonalized(
    rows: SeriesRows, group: TargetGroup, params: FitParams, is_fixed_radius: bool
) -> GroupOutputs:
    """Fit `group` on an orthogonalized basis, which is accurate for ill-conditioned windows."""
    window = make_window(rows.x, group.lo, group.hi, group.target, group.radius, is_fixed_radius)
    solution = solve_reorthogonalized(rows, window, params.derivative_vector)
    c, basis, factors, moments, influence = solution
    value, beta = compute_estimate(c, moments.y_moments, moments.w_moments.g00), c
    if STORES_COEFFICIENTS:
        c = to_monomial_basis(c, basis)
        beta = to_monomial_basis(solve_local_polynomial(factors, moments), basis)
    return GroupOutputs(value, influence, c, beta)


def store_coefficients(row: Row, start: int, stop: int, stride: int, coefficients: Triple) -> None:
    """Write the coefficients up to the degree, `stride` entries apart."""
    constant_term, linear_term, quadratic_term = coefficients
    store(row, start, stop, constant_term)
    if HAS_LINEAR_TERM:
        store(row, start + stride, stop + stride, linear_term)
    if HAS_QUADRATIC_TERM:
        store(row, start + 2 * stride, stop + 2 * stride, quadratic_term)


def store_group_outputs(out: PassOutputs, start: int, stop: int, outputs: GroupOutputs) -> None:
    store(out.values, start, stop, outputs.value)
    if len(out.influences) > 0:
        store(out.influences, start, stop, outputs.influence)
    if STORES_COEFFICIENTS:
        row, offset, stride = out.coefficients, len(out.coefficients) // 2, len(out.values)
        store_coefficients(row, start, stop, stride, outputs.kernel_coefficients)
        store_coefficients(row, offset + start, offset + stop, stride, outputs.fit_coefficients)


def smooth_segment(
    rows: SeriesRows, segment: TargetSegment, params: FitParams, is_fixed_radius: bool,
    cancel_flag: Row, weight_cache: Row, is_first_pass: bool, out: PassOutputs,
) -> bool:  # fmt: skip
    """Fit the groups of `segment` into `out`. Return whether any is left to the moment tree."""
    zero, target_x, target_count = splat(0.0), segment.target_x, segment.target_count
    outputs = zero_outputs = GroupOutputs(zero, zero, (zero, zero, zero), (zero, zero, zero))
    # `tied_x` is the x that all targets of the previous group share, or NaN if they differ.
    tied_x, cache_offset, has_deferred_groups = nan, 0, False
    if IS_GAUSSIAN:
        cell, abs_sums = Cell(0, 0, 0, 0.0, 0.0), AbsSums(zero, zero)
        cell_sums = allocate_workspace()
    if USES_RUNNING_SUMS:
        left_sums = right_sums = make_zero_interior_sums()
        frame, bounds = ExpansionFrame(0.0, 0.0, 0), InteriorBounds(0, 0, 0, 0)
        state = SlidingState(frame, bounds, AbsSums(zero, zero), True, 0)
    for start in range(segment.start, segment.stop, LANES):
        last_index = min(start + LANES, target_count) - 1
        if start >= target_count or cancel_flag[0] != 0:
            outputs = zero_outputs
        elif target_x[last_index] != tied_x:  # otherwise the group repeats the previous one
            tied_x = target_x[start] if target_x[start] == target_x[last_index] else nan
            group, fit = load_target_group(segment, start), make_empty_fit(SKIPPED)
            if IS_GAUSSIAN:
                cell, abs_sums, fit = fit_group_gaussian(
                    cell, abs_sums, cell_sums, rows, segment, group, params
                )
            if USES_RUNNING_SUMS:
                left_sums, right_sums, state, fit = fit_group_sliding(
                    left_sums, right_sums, state, rows, segment, group, params
                )
            if fit.status == DEFERRED:
                out.deferred_flags[start // LANES], has_deferred_groups, tied_x = 1, True, nan
            elif fit.status == SKIPPED or fit.status == REJECTED:
                # SKIPPED does not depend on the weights, so every pass caches the same groups.
                cache_stop = cache_offset + (group.hi - group.lo) * LANES
                should_cache = fit.status == SKIPPED and cache_stop <= len(weight_cache)
                fit = fit_group_direct(
                    rows, group, params, should_cache, weight_cache, cache_offset, is_first_pass
                )
                cache_offset = cache_stop if should_cache else cache_offset
            if fit.status == REJECTED:
                group = load_target_group(segment, start)
                outputs = fit_group_reorthogonalized(rows, group, params, is_fixed_radius)
            else:
                outputs = make_group_outputs(fit, params)
        store_group_outputs(out, start, segment.stop, outputs)
    return has_deferred_groups


def weighted_pass_kernel(
    item_start: int,
    item_stop: int,
    segment_length: int,
    windows: InWindowArrays,
    w: Reals,  # (B, N)
    y: Reals,  # (B, N), centered
    y_scales: Reals,  # (B, 1): the reference scale of the error bound
    derivative: int,
    cancel_flag: Integers,  # (1, 1): another thread sets it to end the pass early
    deferred_flags: OutIndices,  # (B, groups), zeroed; with no columns, no group is deferred
    values: OutReals,  # (B, M): the estimate at every target, and 0 in the padding
    influences: OutReals,  # (B, M), or with no columns if they are not needed
    coefficients: OutReals,  # (B, 2 × (degree + 1) × M) if STORES_COEFFICIENTS: c, and then β
    iteration_count: int,  # `robust_iteration` describes this and the next four parameters
    point_counts: Integers,
    zero_thresholds: Reals,
    robust_weights: OutReals,
    residual_scales: OutReals,
    has_first_fit: bool,  # whether `values` already holds it; `weight_cache` must then be empty
    weight_cache: OutReals,  # (1, any): scratch memory for the kernel weights of one series
) -> None:
    """Run one weighted pass, followed by `iteration_count` robustness iterations."""
    derivative_vector, series_count = make_derivative_vector(derivative), len(deferred_flags)
    for item in range(item_start, item_stop):
        series, start, stop = locate_segment(item, segment_length, values.shape[1])
        segment = get_target_segment(windows, series, start, stop)
        x_row, y_row, prior = get_row(windows.x, series), get_row(y, series), get_row(w, series)
        flag_row, target_count = deferred_flags[series], segment.target_count
        params = FitParams(derivative_vector, get_row(y_scales, series)[0], len(flag_row) > 0)
        for remaining_passes in range(iteration_count, -1, -1):
            is_first_pass, must_abort = remaining_passes == iteration_count, False
            fit = values[get_fit_row_index(series_count, series, remaining_passes)]
            rows = SeriesRows(x_row, prior if is_first_pass else robust_weights[series], y_row)
            influence_row = get_row(influences, series)
            out = PassOutputs(fit, influence_row, get_row(coefficients, series), flag_row)
            if not (is_first_pass and has_first_fit):
                is_fixed, cache_row = windows.is_fixed_radius, weight_cache[0]
                must_abort = smooth_segment(
                    rows, segment, params, is_fixed, cancel_flag[0], cache_row, is_first_pass, out
                )
            if CAN_ITERATE and not is_first_pass:
                previous_fit = values[get_fit_row_index(series_count, series, remaining_passes + 1)]
                fill_empty_windows(fit, previous_fit, target_count)
            if CAN_ITERATE and remaining_passes > 0:
                point_count, thresholds = get_row(point_counts, series)[0], zero_thresholds[series]
                residual_scales[series, 0] = scale = update_row_weights(
                    y_row, prior, point_count, fit, target_count, thresholds, robust_weights[series]
                )
                must_abort = must_abort or scale != scale
            if iteration_count > 0 and (must_abort or cancel_flag[0, 0] != 0):
                residual_scales[series, 0] = nan
                return
