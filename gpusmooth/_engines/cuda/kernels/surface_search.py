"""The distance from each target of a surface to its k-th nearest point, for any k.

A warp takes a run of consecutive targets along the curve. For each, it scans the points within a
bracket of squared distances. It selects from them if they fit in its shared memory, and otherwise
narrows the bracket to one bin of their histogram and scans again.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from ...formulas.elimination import LanesBuffer
from ...kernels.intrinsics import LANES, Integers, OutReals, Reals, Row
from ...kernels.rows import compute_row_extrema, locate_segment, select_kth
from ...kernels.surface import (
    DISTANCE_SAFETY_FACTOR,
    MAX_FLOAT,
    PREDICTOR_COUNT,
)
from .intrinsics import (
    LOG2_WARP_SIZE,
    allocate_local,
    ballot_sync,
    continue_scan,
    count_set_bits,
    get_group_index,
    get_lane_index,
    get_row,
    get_row_count,
    get_thread_index,
    get_width,
    int32,
    jit,
    maximum,
    minimum,
    reduce_max,
    reduce_min,
    value_dtype,
)
from .surface_tree import (
    ALL_BITS,
    BEFORE_ROOT,
    LOWEST_BIT,
    NO_BITS,
    WARP_BUFFER_SIZE,
    WARPS_PER_BLOCK,
    SurfaceTree,
    compute_leaf_offsets,
    find_next_leaves,
    get_box_index,
    get_box_sides,
    get_warp_buffer,
    pop_leaf,
    read_lane,
)

MAX_SCAN_COUNT = 512  # exceeds the number that narrows the range of float64 to one value
BIN_EDGE_TOLERANCE = 1e-9  # in bins; covers the rounding error in the bin of a value


class DistanceBracket(NamedTuple):
    """A closed range of squared distances."""

    lower: float
    upper: float


class BracketScan(NamedTuple):
    """The points in and below a bracket. `nearest_sq` and `binned_range` are those of one lane."""

    nearest_sq: float
    closer_count: int
    buffered_count: int  # in the bracket, and in the warp's buffer
    binned_count: int  # in the bracket, and in the histogram; if not 0, the buffer is empty
    binned_range: DistanceBracket


def add_to_histogram(
    values: Row, count: int, bracket: DistanceBracket, histogram: Row, extrema: DistanceBracket
) -> DistanceBracket:
    """Count `values` in LANES equal bins of `bracket`. Return `extrema`, extended to them."""
    min_value, max_value = extrema
    jit.syncwarp()
    for j in range(get_lane_index(), count, LANES):
        min_value, max_value = minimum(values[j], min_value), maximum(values[j], max_value)
        fraction = (values[j] - bracket.lower) / (bracket.upper - bracket.lower)
        jit.atomic_add(histogram, int32(minimum(fraction * LANES, LANES - 1.0)), 1)
    jit.syncwarp()
    return DistanceBracket(min_value, max_value)


def scan_bracket(
    tree: SurfaceTree, target: LanesBuffer, inverse_scales: LanesBuffer, bracket: DistanceBracket,
    buffer: Row, histogram: Row,
) -> BracketScan:  # fmt: skip
    """Write the squared distances in `bracket` to `buffer`, or if too many to `histogram`."""
    offsets = allocate_local(value_dtype, PREDICTOR_COUNT)
    max_dist_sq = minimum(bracket.upper * DISTANCE_SAFETY_FACTOR, MAX_FLOAT)
    lower_lane_bits = (LOWEST_BIT << np.uint32(get_lane_index())) - LOWEST_BIT
    node, nearest_sq, closer_count, buffered_count, binned_count = BEFORE_ROOT, inf, 0, 0, 0
    binned_range = DistanceBracket(inf, 0.0)
    histogram[get_lane_index()] = 0
    jit.syncwarp()
    while True:
        node, leaf_bits = find_next_leaves(tree, node, target, inverse_scales, max_dist_sq)
        if leaf_bits == NO_BITS:
            break
        while leaf_bits != NO_BITS:
            leaf, leaf_bits = pop_leaf(tree, node, leaf_bits)
            dist_sq = compute_leaf_offsets(tree, leaf, target, inverse_scales, offsets)
            nearest_sq, is_closer = minimum(dist_sq, nearest_sq), dist_sq < bracket.lower
            is_inside = dist_sq <= bracket.upper and not is_closer
            inside_bits = ballot_sync(ALL_BITS, is_inside)
            if is_inside:
                buffer[buffered_count + count_set_bits(inside_bits & lower_lane_bits)] = dist_sq
            buffered_count += count_set_bits(inside_bits)
            closer_count += count_set_bits(ballot_sync(ALL_BITS, is_closer))
            if buffered_count > WARP_BUFFER_SIZE - LANES:
                binned_range = add_to_histogram(
                    buffer, buffered_count, bracket, histogram, binned_range
                )
                binned_count, buffered_count = binned_count + buffered_count, 0
    if binned_count > 0:
        binned_range = add_to_histogram(buffer, buffered_count, bracket, histogram, binned_range)
        binned_count, buffered_count = binned_count + buffered_count, 0
    jit.syncwarp()
    return BracketScan(nearest_sq, closer_count, buffered_count, binned_count, binned_range)


def narrow_bracket(
    bracket: DistanceBracket, histogram: Row, rank: int, binned_range: DistanceBracket
) -> DistanceBracket:
    """Return the bin of `histogram` that holds `rank`, limited to the range of its values."""
    cumulative_count = continue_scan(0, histogram[get_lane_index()])
    index = count_set_bits(ballot_sync(ALL_BITS, cumulative_count <= rank))
    width = bracket.upper - bracket.lower
    lower = bracket.lower + width * ((index - BIN_EDGE_TOLERANCE) / LANES)
    upper = bracket.lower + width * ((index + 1 + BIN_EDGE_TOLERANCE) / LANES)
    min_value, max_value = reduce_min(binned_range.lower), reduce_max(binned_range.upper)
    return DistanceBracket(maximum(lower, min_value), minimum(upper, max_value))


def select_kth_dist_sq(
    tree: SurfaceTree, target: LanesBuffer, inverse_scales: LanesBuffer, rank: int,
    bracket: DistanceBracket,
) -> tuple[float, float]:  # fmt: skip
    """Return the squared distances to the nearest point, and to that of the zero-based `rank`.

    `bracket` is expected to hold the second. Both are 0 if too few distances are finite.
    """
    buffer, histograms = get_warp_buffer(), jit.shared_memory(int32, WARPS_PER_BLOCK * LANES)
    histogram = histograms + (get_thread_index() & -LANES)
    for _ in jit.range(MAX_SCAN_COUNT, unroll=False):
        scan = scan_bracket(tree, target, inverse_scales, bracket, buffer, histogram)
        inner_rank = rank - scan.closer_count
        if inner_rank < 0 or inner_rank >= scan.buffered_count + scan.binned_count:
            if bracket.lower == 0.0 and bracket.upper == MAX_FLOAT:
                break
            bracket = DistanceBracket(0.0, MAX_FLOAT)  # a square has overflowed or underflowed
        elif scan.binned_count == 0:
            extrema = compute_row_extrema(buffer, scan.buffered_count)
            kth_sq = select_kth(buffer, scan.buffered_count, extrema, value_dtype(inner_rank))
            return reduce_min(scan.nearest_sq), kth_sq
        else:
            bracket = narrow_bracket(bracket, histogram, inner_rank, scan.binned_range)
            if bracket.lower == bracket.upper:
                return reduce_min(scan.nearest_sq), bracket.upper
    return 0.0, 0.0


def find_curve_index(keys: Row, order: Row, point_count: int, key: float) -> int:
    """Return the number of points that precede `key` along the curve."""
    start, stop = 0, point_count
    while start < stop:
        middle = start + ((stop - start) >> 1)
        if keys[order[middle]] < key:
            start = middle + 1
        else:
            stop = middle
    return start


def bound_covering_distance(
    tree: SurfaceTree, target: LanesBuffer, inverse_scales: LanesBuffer, start: int, stop: int
) -> float:
    """Return a distance that covers the points from `start` to `stop` along the curve."""
    max_dist_sq = 0.0
    for leaf in range(start >> LOG2_WARP_SIZE, ((stop - 1) >> LOG2_WARP_SIZE) + 1):
        box_index, dist_sq = get_box_index(tree.first_leaf_parent, leaf), 0.0
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            min_x, min_negated_x = get_box_sides(tree.boxes, box_index, i)
            offset = minimum(min_x - target[i], min_negated_x + target[i]) * inverse_scales[i]
            dist_sq += offset * offset
        max_dist_sq = maximum(dist_sq, max_dist_sq)
    return sqrt(max_dist_sq)


def find_surface_radii_kernel(
    run_length: int,  # targets for each warp, at most LANES
    leaf_x: Reals, boxes: Reals, first_leaf_parent: int, predictor_scales: Reals,
    keys: Reals, order: Integers, point_counts: Integers,
    target_x: Reals, target_keys: Reals, target_order: Integers, target_counts: Integers,
    neighbor_counts: Reals, radius_factors: Reals,
    nearest_distances: OutReals, radii: OutReals,
) -> None:  # fmt: skip
    """Compute the (B, M) distances to the nearest point and the radii, in `target_order`.

    The k points around a target along the curve bound its k-th distance. That distance also differs
    from the previous target's by at most the distance between the two targets.
    """
    lane_target = allocate_local(value_dtype, PREDICTOR_COUNT)
    target = allocate_local(value_dtype, PREDICTOR_COUNT)
    inverse_scales = allocate_local(value_dtype, PREDICTOR_COUNT)
    series, start, stop = locate_segment(get_group_index(), run_length, get_width(radii))
    if series >= get_row_count(radii):
        return
    stop = min(stop, int32(get_row(target_counts, series)[0]))
    if start >= stop:
        return
    tree = SurfaceTree(get_row(leaf_x, series), get_row(boxes, series), first_leaf_parent)
    column = int32(get_row(target_order, series)[min(start + get_lane_index(), stop - 1)])
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        lane_target[i] = get_row(target_x, series)[i * get_width(radii) + column]
        target[i], inverse_scales[i] = inf, 1.0 / get_row(predictor_scales, series)[i]
    k, n = int32(get_row(neighbor_counts, series)[0]), int32(get_row(point_counts, series)[0])
    key = get_row(target_keys, series)[column]
    curve_index = find_curve_index(get_row(keys, series), get_row(order, series), n, key)
    first = max(min(curve_index - (k >> 1), n - k), 0)
    lane_bound = bound_covering_distance(tree, lane_target, inverse_scales, first, first + k)

    distance, radius_factor = 0.0, get_row(radius_factors, series)[0]
    for lane in range(stop - start):
        step_sq = 0.0
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            coordinate = read_lane(lane_target[i], lane)
            offset = (coordinate - target[i]) * inverse_scales[i]
            target[i], step_sq = coordinate, step_sq + offset * offset
        margin = sqrt(step_sq) * DISTANCE_SAFETY_FACTOR + distance * (DISTANCE_SAFETY_FACTOR - 1)
        lower = maximum(distance - margin, 0.0)
        upper = minimum(distance + margin, read_lane(lane_bound, lane) * DISTANCE_SAFETY_FACTOR)
        bracket = DistanceBracket(lower * lower, minimum(upper * upper, MAX_FLOAT))
        nearest_sq, kth_sq = select_kth_dist_sq(tree, target, inverse_scales, k - 1, bracket)
        distance = sqrt(kth_sq)
        if get_lane_index() == 0:
            nearest_distances[series][start + lane] = sqrt(nearest_sq)
            radii[series][start + lane] = distance * radius_factor
