"""The CPU's window search: a radius for each target, and index bounds for each group of targets.

In the helper functions, `x` is a sorted row with n points, and a window holds k neighbors.
"""

from math import nan

from ...formulas.local_fit import (
    SUPPORT_RADIUS,
    Lanes,
    compute_covering_radius,
    compute_radius_factor,
    get_right_extent,
    should_advance_window,
)
from ...kernels.intrinsics import (
    LANES,
    Integers,
    OutIndices,
    OutIntegers,
    OutReals,
    Reals,
    Row,
    count_true,
    get_row,
    load,
    minimum,
    reduce_max,
    reduce_min,
    splat,
    store,
)
from ...kernels.rows import locate_segment
from ...kernels.search import bisect_row, compute_neighbor_distances, find_window_start, is_before
from .groups import BOUNDS_PER_GROUP, load_group


def search_from_hint(x: Row, n: int, hint: int, value: float, is_inclusive: bool) -> int:
    """Count the points below `value`, or up to it if `is_inclusive`. Fast just above `hint`."""
    offset = count_true(is_before(load(x, hint, n, nan), value, is_inclusive))
    offset += count_true(is_before(load(x, hint + LANES, n, nan), value, is_inclusive))
    if offset < 2 * LANES and (hint == 0 or is_before(x[max(hint - 1, 0)], value, is_inclusive)):
        return hint + offset
    return bisect_row(x, 0, n, 0.0, value, is_inclusive)


def find_group_radii(
    x: Row, n: int, k: int, lo: int, target_x: Row, start: int, stop: int
) -> tuple[Lanes, int]:
    """Return the radii of the targets from `start` to `stop`, and the last one's first neighbor.

    `lo` is the index of an earlier target's first neighbor, from which the window advances.
    """
    target, last_target = load_group(target_x, start, stop), target_x[stop - 1]
    radius = compute_covering_radius(target, x[0], x[lo], x[lo + k - 1])
    max_lo = min(n - k, lo + 16 * LANES)
    if max_lo < n - k and should_advance_window(last_target, x[max_lo], x[max_lo + k]):
        for i in range(start, stop):  # the targets are far apart, so bisection is faster
            lo = find_window_start(x, n, k, target_x[i])
            radius = minimum(compute_covering_radius(target, x[0], x[lo], x[lo + k - 1]), radius)
        return radius, lo
    while lo < max_lo and should_advance_window(last_target, x[lo], x[lo + k]):
        lo += 1
        radius = minimum(compute_covering_radius(target, x[0], x[lo], x[lo + k - 1]), radius)
    return radius, lo


def find_windows_kernel(
    item_start: int, item_stop: int, segment_length: int, x: Reals, point_counts: Integers,
    target_x: Reals, target_counts: Integers, spans: Reals, is_fixed_radius: bool,
    needs_interiors: bool, radii: OutReals, bounds: OutIndices,
) -> None:  # fmt: skip
    """Compute the `radii` and `bounds` of `WindowArrays`.

    `spans`, (B, 1), holds the neighbor count, or the radius itself if `is_fixed_radius`. The
    `InteriorBounds`, which only running sums use, are 0 unless `needs_interiors`.
    """
    for item in range(item_start, item_stop):
        series, start, stop = locate_segment(item, segment_length, radii.shape[1])
        x_row, targets, bounds_row = get_row(x, series), get_row(target_x, series), bounds[series]
        n, span = get_row(point_counts, series)[0], get_row(spans, series)[0]
        target_count = get_row(target_counts, series)[0] if n > 0 else 0
        k, first_neighbor, radius_factor = 1, 0, 1.0
        if start < target_count and not is_fixed_radius:
            k = int(min(span, n))
            radius_factor = compute_radius_factor(span, k)
            first_neighbor = find_window_start(x_row, n, k, targets[start])
        lo, hi, left_lo, left_hi, right_lo, right_hi = 0, 0, 0, 0, 0, 0
        for i in range(start, stop, LANES):
            radius = splat(span)
            if i < target_count:
                group_stop = min(i + LANES, target_count)
                target = load_group(targets, i, group_stop)
                if not is_fixed_radius:
                    radius, first_neighbor = find_group_radii(
                        x_row, n, k, first_neighbor, targets, i, group_stop
                    )
                    radius = radius * radius_factor
                right_extent = get_right_extent(radius)
                min_x = reduce_min(target - radius * SUPPORT_RADIUS)
                max_x = reduce_max(target + right_extent * SUPPORT_RADIUS)
                lo = search_from_hint(x_row, n, lo, min_x, False)
                hi = search_from_hint(x_row, n, hi, max_x, True)
                if needs_interiors:
                    min_x, max_x = reduce_max(target - radius), reduce_min(target + right_extent)
                    left_lo = search_from_hint(x_row, n, left_lo, min_x, True)
                    left_hi = search_from_hint(x_row, n, left_hi, targets[i], True)
                    right_lo = search_from_hint(x_row, n, right_lo, targets[group_stop - 1], False)
                    right_hi = search_from_hint(x_row, n, right_hi, max_x, False)
            store(radii[series], i, stop, radius)
            offset, middle_hi = i // LANES * BOUNDS_PER_GROUP, max(left_hi, right_lo)
            bounds_row[offset], bounds_row[offset + 1] = lo, hi
            bounds_row[offset + 2], bounds_row[offset + 3] = min(left_lo, left_hi), left_hi
            bounds_row[offset + 4], bounds_row[offset + 5] = middle_hi, max(right_hi, middle_hi)


def find_brackets_kernel(
    item_start: int, item_stop: int, x: Reals, point_counts: Integers, target_x: Reals,
    preceding_counts: OutIntegers, left_distances: OutReals, right_distances: OutReals,
) -> None:  # fmt: skip
    """Count the points up to each target, and compute its distance to the point on each side."""
    for series in range(item_start, item_stop):
        x_row, targets = get_row(x, series), get_row(target_x, series)
        n, preceding_count = get_row(point_counts, series)[0], 0
        for i in range(len(targets)):
            preceding_count = search_from_hint(x_row, n, preceding_count, targets[i], True)
            preceding_counts[series, i] = preceding_count
            distances = compute_neighbor_distances(x_row, n, preceding_count, targets[i])
            left_distances[series, i], right_distances[series, i] = distances
