"""Kernels that merge points with equal x into one weighted point. A work item is one series."""

from math import inf

from ...kernels.intrinsics import (
    LANES,
    Indices,
    Integers,
    OutIndices,
    OutReals,
    Reals,
    get_row,
    load,
    store,
    where,
)
from ...kernels.rows import fill_range


def find_unique_x_kernel(
    item_start: int, item_stop: int, x: Reals, point_counts: Integers, unique_x: OutReals,
    unique_indices: OutIndices,
) -> None:  # fmt: skip
    """Write the distinct values of the sorted `x` to `unique_x`, (B, N), padded with inf.

    `unique_indices`, (B, N + 1), receives each point's index in `unique_x`, padded with the number
    of distinct values.
    """
    for series in range(item_start, item_stop):
        x_row, unique_row = x[series], unique_x[series]
        point_count, unique_index = get_row(point_counts, series)[0], 0
        for j in range(point_count):
            unique_row[unique_index], unique_indices[series, j] = x_row[j], unique_index
            unique_index += j == point_count - 1 or x_row[min(j + 1, point_count - 1)] > x_row[j]
        for j in range(point_count, unique_indices.shape[1]):
            unique_indices[series, j] = unique_index
        fill_range(unique_row, unique_index, len(unique_row), inf)


def merge_ties_kernel(
    item_start: int, item_stop: int, unique_indices: Indices, point_counts: Integers,
    w: Reals, y: Reals, merged_w: OutReals, merged_y: OutReals,
) -> None:  # fmt: skip
    """Compute the sum of `w` and the weighted mean of `y` at each unique x."""
    for series in range(item_start, item_stop):
        w_row, y_row = get_row(w, series), get_row(y, series)
        indices, w_out, y_out = get_row(unique_indices, series), merged_w[series], merged_y[series]
        w_sum, wy_sum, index = 0.0, 0.0, 0
        for j in range(get_row(point_counts, series)[0]):
            carry = 1.0 * (indices[j] == index)  # a branch on this would be unpredictable
            w_sum, wy_sum = carry * w_sum + w_row[j], carry * wy_sum + w_row[j] * y_row[j]
            index = indices[j]
            w_out[index], y_out[index] = w_sum, wy_sum
        count = indices[len(indices) - 1]
        for j in range(0, count, LANES):
            weight = load(w_out, j, count, 0.0)
            store(y_out, j, count, where(weight > 0.0, load(y_out, j, count, 0.0) / weight, 0.0))
        fill_range(w_out, count, len(w_out), 0.0)
        fill_range(y_out, count, len(y_out), 0.0)


def scatter_to_ties_kernel(
    item_start: int, item_stop: int, unique_indices: Indices, point_counts: Integers,
    values: Reals, out: OutReals,
) -> None:  # fmt: skip
    """Copy the value of each unique x to all of its points, and set the padding to 0."""
    for series in range(item_start, item_stop):
        indices, point_count = get_row(unique_indices, series), get_row(point_counts, series)[0]
        for j in range(point_count):
            out[series, j] = values[series, indices[j]]
        fill_range(out[series], point_count, out.shape[1], 0.0)
