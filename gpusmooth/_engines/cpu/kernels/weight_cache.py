"""Passes for series that share their windows, with the kernel weights computed once for all.

A cache has a row for each group of targets, with entries for each point from the group's `lo` to
its `hi`. Only the CPU uses them, because they fit its hardware caches. The parameters are those of
`weighted_pass_kernel`, and the arrays of `windows` have a single row.
"""

from math import nan

from ...formulas.local_fit import (
    Lanes,
    Triple,
    compute_window_weight,
    dot,
    evaluate_basis,
    make_derivative_vector,
)
from ...kernels.direct import (
    SeriesRows,
    Window,
    add_point_to_moments,
    fit_reorthogonalized,
    make_window,
    make_zero_moments,
    solve_from_moments,
    solve_reorthogonalized,
)
from ...kernels.intrinsics import (
    LANES,
    Indices,
    Integers,
    OutReals,
    Reals,
    Row,
    count_true,
    get_row,
    load,
    store,
    where,
)
from ...kernels.rows import fill_range
from .groups import InWindowArrays, get_group_bounds, get_target_segment, load_target_group
from .robust_iteration import fill_empty_windows, get_fit_row_index, update_row_weights

Lanes4 = tuple[Lanes, Lanes, Lanes, Lanes]  # one value for each of four series
Indices4 = tuple[int, int, int, int]  # the rows of four series
RowPair = tuple[Row, Row]  # one row for each of two series


def load_cache_entry(cache_row: Row, index: int) -> Lanes:
    return load(cache_row, index * LANES, index * LANES + LANES, 0.0)


def make_shared_window(windows: InWindowArrays, start: int) -> Window:
    """Return the windows, which all series share, of the group that begins at target `start`."""
    group = load_target_group(get_target_segment(windows, 0, 0, 0), start)
    x, is_fixed_radius = windows.x[0], windows.is_fixed_radius
    return make_window(x, group.lo, group.hi, group.target, group.radius, is_fixed_radius)


def cache_weights_kernel(
    item_start: int, item_stop: int, windows: InWindowArrays, w: Reals, derivative: int,
    cache: OutReals, influences: OutReals,
) -> None:  # fmt: skip
    """Cache the equivalent kernel for the weights `w`, (1, N). A work item is one group.

    If `w` has no rows, cache K(u) and u in alternating entries instead.
    """
    x, target_count = windows.x[0], windows.target_counts[0, 0]
    for start in range(item_start * LANES, min(item_stop * LANES, target_count), LANES):
        cache_row, window = cache[start // LANES], make_shared_window(windows, start)
        lo, hi, target, radius, is_uniform = window
        if len(w) == 0:
            for j in range(lo, hi):
                kernel_weight, u = compute_window_weight(x[j] - target, radius, is_uniform)
                store(cache_row, 2 * (j - lo) * LANES, len(cache_row), kernel_weight)
                store(cache_row, (2 * (j - lo) + 1) * LANES, len(cache_row), u)
        else:
            rows, derivative_vector = SeriesRows(x, w[0], w[0]), make_derivative_vector(derivative)
            solution = solve_reorthogonalized(rows, window, derivative_vector)
            has_weight = solution.moments.w_moments.g00 > 0.0
            store(influences[0], start, target_count, where(has_weight, solution.influence, nan))
            for j in range(lo, hi):
                kernel_weight, u = compute_window_weight(x[j] - target, radius, is_uniform)
                p1, p2 = evaluate_basis(u, solution.basis)
                weight = kernel_weight * rows.w[j] * dot(solution.coefficients, (1.0, p1, p2))
                store(cache_row, (j - lo) * LANES, len(cache_row), weight)


def get_row_indices4(array: Reals, first: int) -> Indices4:
    """Return four consecutive row indices from `first` on, clamped to the last row of `array`."""
    last = len(array) - 1
    return min(first, last), min(first + 1, last), min(first + 2, last), min(first + 3, last)


def add_weighted_y4(sums: Lanes4, weight: Lanes, y: Reals, series: Indices4, j: int) -> Lanes4:
    """Add `weight` times point `j` of `y` to the sum of each of the four `series`."""
    return (
        sums[0] + weight * y[series[0]][j],
        sums[1] + weight * y[series[1]][j],
        sums[2] + weight * y[series[2]][j],
        sums[3] + weight * y[series[3]][j],
    )


def store_sums4(values: OutReals, series: Indices4, start: int, sums: Lanes4) -> None:
    for i in range(4):
        store(values[series[i]], start, values.shape[1], sums[i])


def apply_smoother_kernel(
    item_start: int, item_stop: int, bounds: Indices, cache: Reals, influences: Reals, y: Reals,
    values: OutReals,
) -> None:  # fmt: skip
    """Multiply `y` by the cached equivalent kernel. A work item is eight series."""
    for item in range(item_start, item_stop):
        series0, series1 = get_row_indices4(y, 8 * item), get_row_indices4(y, 8 * item + 4)
        for group_index in range(len(cache)):
            lo, hi = get_group_bounds(bounds[0], group_index)
            cache_row, start = cache[group_index], group_index * LANES
            # The initial sum is 0, or NaN for a window with no weight.
            initial_sum = load(influences[0], start, values.shape[1], 0.0) * 0.0
            sums0 = sums1 = (initial_sum, initial_sum, initial_sum, initial_sum)
            for j in range(max(lo, 0), hi):
                weight = load_cache_entry(cache_row, j - lo)
                sums0 = add_weighted_y4(sums0, weight, y, series0, j)
                sums1 = add_weighted_y4(sums1, weight, y, series1, j)
            store_sums4(values, series0, start, sums0)
            store_sums4(values, series1, start, sums1)


def smooth_series_pair(
    windows: InWindowArrays, cache: Reals, w: RowPair, y: RowPair, derivative_vector: Triple,
    values: RowPair, influences: RowPair,
) -> None:  # fmt: skip
    """Fit two series together, which shares the cache loads and hides instruction latency."""
    (w0, w1), (y0, y1), target_count = w, y, windows.target_counts[0, 0]
    for start in range(0, target_count, LANES):
        lo, hi = get_group_bounds(windows.bounds[0], start // LANES)
        cache_row = cache[start // LANES]
        moments0 = moments1 = make_zero_moments()
        for j in range(max(lo, 0), hi):
            kernel_weight = load_cache_entry(cache_row, 2 * (j - lo))
            u = load_cache_entry(cache_row, 2 * (j - lo) + 1)
            moments0 = add_point_to_moments(moments0, kernel_weight, w0[j], y0[j], u, u * u)
            moments1 = add_point_to_moments(moments1, kernel_weight, w1[j], y1[j], u, u * u)
        fit0 = solve_from_moments(moments0, derivative_vector)
        fit1 = solve_from_moments(moments1, derivative_vector)
        for i in range(2):
            value, influence, is_accurate = fit0 if i == 0 else fit1
            if count_true(is_accurate) < LANES:
                rows = SeriesRows(windows.x[0], w[i], y[i])
                window = make_shared_window(windows, start)
                value, influence = fit_reorthogonalized(rows, window, derivative_vector)
            store(values[i], start, target_count, value)
            if len(influences[i]) > 0:
                store(influences[i], start, target_count, influence)
    for i in range(2):
        fill_range(values[i], target_count, len(values[i]), 0.0)
        fill_range(influences[i], target_count, len(influences[i]), 0.0)


def cached_pass_kernel(
    item_start: int, item_stop: int, windows: InWindowArrays, cache: Reals, w: Reals, y: Reals,
    derivative: int, values: OutReals, influences: OutReals, iteration_count: int,
    point_counts: Integers, zero_thresholds: Reals, robust_weights: OutReals,
    residual_scales: OutReals,
) -> None:  # fmt: skip
    """Compute direct sums with K(u) and u from `cache`. A work item is two series.

    If `iteration_count` is positive, `values` must already hold the first fit.
    """
    derivative_vector, series_count = make_derivative_vector(derivative), len(y)
    point_count, target_count = point_counts[0, 0], windows.target_counts[0, 0]
    for item in range(item_start, item_stop):
        series0, series1 = 2 * item, min(2 * item + 1, series_count - 1)
        reweight_stop = series1 + 1 if iteration_count > 0 else series0  # no reweighting if 0
        for remaining_passes in range(max(iteration_count - 1, 0), -1, -1):
            for series in range(series0, reweight_stop):
                fit = values[get_fit_row_index(series_count, series, remaining_passes + 1)]
                prior, weights = get_row(w, series), robust_weights[series]
                residual_scales[series, 0] = scale = update_row_weights(
                    y[series],
                    prior,
                    point_count,
                    fit,
                    target_count,
                    zero_thresholds[series],
                    weights,
                )
                if scale != scale:
                    return
            w_pair = (
                robust_weights[series0] if iteration_count > 0 else w[series0],
                robust_weights[series1] if iteration_count > 0 else w[series1],
            )
            value_pair = (
                values[get_fit_row_index(series_count, series0, remaining_passes)],
                values[get_fit_row_index(series_count, series1, remaining_passes)],
            )
            y_pair = y[series0], y[series1]
            influence_pair = get_row(influences, series0), get_row(influences, series1)
            smooth_series_pair(
                windows, cache, w_pair, y_pair, derivative_vector, value_pair, influence_pair
            )
            for series in range(series0, reweight_stop):
                previous_fit = values[get_fit_row_index(series_count, series, remaining_passes + 1)]
                fill_empty_windows(value_pair[series - series0], previous_fit, target_count)
