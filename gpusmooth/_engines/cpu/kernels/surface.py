"""The CPU's kernels for surfaces with d predictors.

Each target traverses the `BoxTree` to the leaves that its window intersects, and sums them with one
point in each lane. The solve then has one target in each lane. A work item is one thread, which
takes every `thread_count`-th segment of the targets, and has one row of each scratch array.

In the helper functions, `target` and `inverse_scales` hold one vector for each predictor.
"""

from math import inf, sqrt
from typing import Annotated, NamedTuple

import numpy as np

from ...formulas.elimination import LanesBuffer
from ...formulas.local_fit import SUPPORT_RADIUS, Lanes, Mask
from ...kernels.intrinsics import (
    LANES,
    Flags,
    Integers,
    OutReals,
    Reals,
    Row,
    count_true,
    get_row,
    load,
    minimum,
    reduce_min,
    reduce_sum,
    splat,
    store,
    where,
)
from ...kernels.rows import compute_row_extrema, locate_segment, select_kth
from ...kernels.surface import (
    DISTANCE_SAFETY_FACTOR,
    GRAM_SIZE,
    MAX_FLOAT,
    PREDICTOR_COUNT,
    TERM_COUNT,
    W_MOMENT_COUNT,
    Y_MOMENT_COUNT,
    add_point_moments,
    compute_box_offset,
    compute_max_dist_sq,
    compute_point_weight,
    compute_term_scale,
    fill_zeros,
    solve_window,
)
from ..simd import allocate_vectors, compress_lanes, sqrt_lanes

SEGMENT_SIZE = 16 * LANES  # targets
LANE_INDICES = np.arange(float(LANES))
EXPECTED_RADIUS_CHANGE = 0.2  # the relative change between consecutive targets that is tried first


class SurfaceArrays(NamedTuple):
    """The `BoxTree` and the targets of a batch, with the predictors of a row concatenated."""

    x: Reals  # (B, d × N)
    point_counts: Integers  # (B, 1)
    boxes: Reals  # (B, 2 × d × nodes)
    first_leaf: int
    predictor_scales: Reals  # (B, d)
    target_x: Reals  # (B, d × M)
    target_counts: Integers  # (B, 1)


InSurfaceArrays = Annotated[SurfaceArrays, "record", "in"]  # as a parameter of a kernel


class TreeView(NamedTuple):
    """One series' row of the `BoxTree`, with scratch memory for a list of its nodes."""

    x: Row
    point_count: int
    boxes: Row
    first_leaf: int
    node_queue: Row


def get_tree_view(surface: SurfaceArrays, series: int, node_queue: Row) -> TreeView:
    x, boxes = get_row(surface.x, series), get_row(surface.boxes, series)
    point_count = get_row(surface.point_counts, series)[0]
    return TreeView(x, point_count, boxes, surface.first_leaf, node_queue)


def get_lane_indices() -> Lanes:
    return load(LANE_INDICES, 0, LANES, 0.0)


def append_lanes(row: Row, length: int, mask: Mask, value: Lanes) -> int:
    """Append the lanes of `mask` to `row`, which needs LANES free entries. Return its length."""
    store(row, length, length + LANES, compress_lanes(value, mask))
    return length + count_true(mask)


def find_leaves_within(
    tree: TreeView, target: LanesBuffer, inverse_scales: LanesBuffer, distance: float
) -> tuple[int, int]:
    """Return the range of `tree.node_queue` that lists the leaves within `distance`, in order."""
    boxes, queue, stride = tree.boxes, tree.node_queue, len(tree.boxes) // (2 * PREDICTOR_COUNT)
    max_dist_sq, head, tail = compute_max_dist_sq(distance), 0, 1
    queue[0] = 0.0
    while head < tail and queue[head] < tree.first_leaf:
        first_child, dist_sq = LANES * int(queue[head]) + 1, splat(0.0)
        for i in range(PREDICTOR_COUNT):
            lo_index, hi_index = (
                i * stride + first_child,
                (PREDICTOR_COUNT + i) * stride + first_child,
            )
            min_x = load(boxes, lo_index, lo_index + LANES, inf)
            min_negated_x = load(boxes, hi_index, hi_index + LANES, inf)
            offset = compute_box_offset(min_x, min_negated_x, target[i]) * inverse_scales[i]
            dist_sq = dist_sq + offset * offset
        tail = append_lanes(queue, tail, dist_sq <= max_dist_sq, get_lane_indices() + first_child)
        head += 1
    return head, tail


def get_leaf_start(tree: TreeView, queue_index: int) -> int:
    """Return the index of the first point of the leaf at `queue_index` in `tree.node_queue`."""
    return LANES * (int(tree.node_queue[queue_index]) - tree.first_leaf)


def compute_offsets(
    tree: TreeView, j: int, target: LanesBuffer, inverse_scales: LanesBuffer, offsets: LanesBuffer
) -> Lanes:
    """Write the scaled `offsets` of LANES points from `j` on, and return the squared distances."""
    stride, dist_sq = len(tree.x) // PREDICTOR_COUNT, splat(0.0)
    for i in range(PREDICTOR_COUNT):
        x = load(tree.x, i * stride + j, i * stride + tree.point_count, inf)
        offsets[i] = (x - target[i]) * inverse_scales[i]
        dist_sq = dist_sq + offsets[i] * offsets[i]
    return dist_sq


def find_kth_distance(
    tree: TreeView, target: LanesBuffer, inverse_scales: LanesBuffer, rank: int,
    min_distance: float, max_distance: float, candidates: Row,
) -> tuple[float, float]:  # fmt: skip
    """Return the distances to the nearest point and to the point of the zero-based `rank`.

    The second is -1 if it is not between `min_distance` and `max_distance`.
    """
    lower_sq, upper_sq = min_distance * min_distance, min(max_distance * max_distance, MAX_FLOAT)
    offsets, nearest_sq, closer_count, length = allocate_vectors(PREDICTOR_COUNT), splat(inf), 0, 0
    head, tail = find_leaves_within(tree, target, inverse_scales, max_distance)
    for queue_index in range(head, tail):
        dist_sq = compute_offsets(
            tree, get_leaf_start(tree, queue_index), target, inverse_scales, offsets
        )
        nearest_sq = minimum(dist_sq, nearest_sq)
        closer_count += count_true(dist_sq < lower_sq)
        length = append_lanes(
            candidates, length, (lower_sq <= dist_sq) & (dist_sq <= upper_sq), dist_sq
        )
    if rank < closer_count or rank >= closer_count + length:
        return 0.0, -1.0
    extrema = compute_row_extrema(candidates, length)
    kth_dist_sq = select_kth(candidates, length, extrema, float(rank - closer_count))
    return sqrt(reduce_min(nearest_sq)), sqrt(kth_dist_sq)


def find_radii_kernel(
    item_start: int, item_stop: int, thread_count: int, surface: InSurfaceArrays,
    cancel_flag: Integers, node_queues: OutReals, neighbor_counts: Reals, candidates: OutReals,
    nearest_distances: OutReals, radii: OutReals,
) -> None:  # fmt: skip
    """Compute the (B, M) distances from each target to its nearest and k-th nearest points.

    A radius differs from that of the previous target by at most the distance between the targets,
    which narrows the search without changing its result.
    """
    target, inverse_scales = allocate_vectors(PREDICTOR_COUNT), allocate_vectors(PREDICTOR_COUNT)
    series_count, width = radii.shape
    segment_count = series_count * ((width + SEGMENT_SIZE - 1) // SEGMENT_SIZE)
    for thread in range(item_start, item_stop):
        previous_series, previous_index, radius = -1, 0, 0.0
        for segment in range(thread, segment_count, thread_count):
            series, start, stop = locate_segment(segment, SEGMENT_SIZE, width)
            tree = get_tree_view(surface, series, node_queues[thread])
            target_x = get_row(surface.target_x, series)
            scales = get_row(surface.predictor_scales, series)
            rank = int(get_row(neighbor_counts, series)[0]) - 1
            for i in range(PREDICTOR_COUNT):
                inverse_scales[i] = splat(1.0 / scales[i])
            for index in range(start, min(stop, get_row(surface.target_counts, series)[0])):
                if cancel_flag[0, 0]:
                    return
                step_sq = 0.0 if series == previous_series else inf
                for i in range(PREDICTOR_COUNT):
                    coordinate = target_x[i * width + index]
                    target[i] = splat(coordinate)
                    offset = (coordinate - target_x[i * width + previous_index]) / scales[i]
                    step_sq += offset * offset
                step = sqrt(step_sq) if step_sq < inf else inf
                margin = min(step, EXPECTED_RADIUS_CHANGE * radius) if step < inf else inf
                while True:
                    min_dist = max(radius / DISTANCE_SAFETY_FACTOR - margin, 0.0)
                    max_dist = (radius + margin) * DISTANCE_SAFETY_FACTOR
                    nearest_distance, kth_distance = find_kth_distance(
                        tree, target, inverse_scales, rank, min_dist, max_dist, candidates[thread]
                    )
                    if kth_distance >= 0.0 or margin == inf:
                        break
                    margin = inf if margin >= step else min(4.0 * margin, step) if margin else step
                previous_series, previous_index, radius = series, index, max(kth_distance, 0.0)
                nearest_distances[series, index], radii[series, index] = nearest_distance, radius


def sum_window_moments(
    tree: TreeView, w: Row, y: Row, target: LanesBuffer, inverse_scales: LanesBuffer, radius: float,
    is_uniform: bool, lane_mask: Mask, w_moments: LanesBuffer, y_moments: LanesBuffer,
) -> None:  # fmt: skip
    """Write the moments of one window to the `lane_mask` lane of `w_moments` and `y_moments`."""
    offsets, terms = allocate_vectors(PREDICTOR_COUNT), allocate_vectors(TERM_COUNT)
    weighted_terms = allocate_vectors(TERM_COUNT)
    w_sums, y_sums = allocate_vectors(W_MOMENT_COUNT), allocate_vectors(Y_MOMENT_COUNT)
    fill_zeros(w_sums, W_MOMENT_COUNT)
    fill_zeros(y_sums, Y_MOMENT_COUNT)
    inverse_radius = 1.0 / radius
    head, tail = find_leaves_within(tree, target, inverse_scales, radius * SUPPORT_RADIUS)
    for queue_index in range(head, tail):
        j = get_leaf_start(tree, queue_index)
        distance = sqrt_lanes(compute_offsets(tree, j, target, inverse_scales, offsets))
        kernel_weight = compute_point_weight(distance, radius, inverse_radius, is_uniform)
        if W_MOMENT_COUNT > 4 * LANES and count_true(kernel_weight > 0.0) == 0:
            continue  # with fewer moments, this test costs more than it saves
        w_values, y_values = load(w, j, tree.point_count, 0.0), load(y, j, tree.point_count, 0.0)
        add_point_moments(
            offsets, kernel_weight, w_values, y_values, terms, weighted_terms, w_sums, y_sums
        )
    for i in range(W_MOMENT_COUNT):
        w_moments[i] = where(lane_mask, reduce_sum(w_sums[i]), w_moments[i])
    for i in range(Y_MOMENT_COUNT):
        y_moments[i] = where(lane_mask, reduce_sum(y_sums[i]), y_moments[i])


def surface_pass_kernel(
    item_start: int, item_stop: int, thread_count: int, surface: InSurfaceArrays,
    cancel_flag: Integers, node_queues: OutReals, radii: Reals, uniform_mask: Flags, extents: Reals,
    w: Reals, y: Reals, term_count: int, values: OutReals, influences: OutReals,
) -> None:  # fmt: skip
    """Compute the fit or its variance, and the influence, at each target. Both are (B, M).

    The terms are in units of the radius, or of `extents`, the largest scaled range of a predictor,
    if that is smaller. `term_count` is TERM_COUNT, as an argument so that LLVM does not unroll the
    solve.
    """
    target, inverse_scales = allocate_vectors(PREDICTOR_COUNT), allocate_vectors(PREDICTOR_COUNT)
    w_moments, y_moments = allocate_vectors(W_MOMENT_COUNT), allocate_vectors(Y_MOMENT_COUNT)
    gram, intercept_row = allocate_vectors(GRAM_SIZE), allocate_vectors(TERM_COUNT)
    fill_zeros(w_moments, W_MOMENT_COUNT)
    fill_zeros(y_moments, Y_MOMENT_COUNT)
    series_count, width = values.shape
    segment_count = series_count * ((width + SEGMENT_SIZE - 1) // SEGMENT_SIZE)
    for thread in range(item_start, item_stop):
        for segment in range(thread, segment_count, thread_count):
            series, start, stop = locate_segment(segment, SEGMENT_SIZE, width)
            stop = min(stop, get_row(surface.target_counts, series)[0])
            tree = get_tree_view(surface, series, node_queues[thread])
            target_x, extent = get_row(surface.target_x, series), get_row(extents, series)[0]
            scales = get_row(surface.predictor_scales, series)
            w_row, y_row = get_row(w, series), get_row(y, series)
            for group_start in range(start, stop, LANES):
                if cancel_flag[0, 0]:
                    return
                for index in range(group_start, min(group_start + LANES, stop)):
                    radius = get_row(radii, series)[index]
                    term_scale = compute_term_scale(radius, extent)
                    for i in range(PREDICTOR_COUNT):
                        target[i] = splat(target_x[i * width + index])
                        inverse_scales[i] = splat(1.0 / (scales[i] * term_scale))
                    sum_window_moments(
                        tree, w_row, y_row, target, inverse_scales, radius / term_scale,
                        get_row(uniform_mask, series)[index],
                        get_lane_indices() == index - group_start, w_moments, y_moments,
                    )  # fmt: skip
                value = solve_window(w_moments, y_moments, term_count, gram, intercept_row)
                store(values[series], group_start, stop, value)
                store(influences[series], group_start, stop, intercept_row[0])
