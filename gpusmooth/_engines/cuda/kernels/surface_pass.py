"""The weighted pass over a surface on a GPU.

A warp takes a run of consecutive targets along the curve. It sums the window of each with one point
in each lane, and then solves them together with one target in each lane.
"""

from math import inf, sqrt

from ...formulas.elimination import LanesBuffer
from ...formulas.local_fit import SUPPORT_RADIUS, is_uniform_window
from ...kernels.intrinsics import LANES, Integers, OutReals, Reals, Row
from ...kernels.rows import locate_segment
from ...kernels.surface import (
    GRAM_SIZE,
    PREDICTOR_COUNT,
    TERM_COUNT,
    W_MOMENT_COUNT,
    Y_MOMENT_COUNT,
    add_point_moments,
    compute_max_dist_sq,
    compute_point_weight,
    compute_term_scale,
    fill_zeros,
    solve_window,
)
from .intrinsics import (
    allocate_local,
    get_group_index,
    get_lane_index,
    get_row,
    get_row_count,
    get_width,
    int32,
    jit,
    maximum,
    reduce_min,
    reduce_sum,
    value_dtype,
)
from .surface_tree import (
    BEFORE_ROOT,
    NO_BITS,
    SurfaceTree,
    compute_leaf_offsets,
    find_next_leaves,
    get_box_index,
    get_box_sides,
    get_leaf_point_index,
    pop_leaf,
    read_lane,
)

MAX_UNROLLED_TERMS = 6  # a larger solve compiles faster as loops over local memory


def gather_leaf_values_kernel(
    w: Reals, y: Reals, order: Integers, point_counts: Integers, leaf_values: OutReals
) -> None:
    """Write `w` and `y` in `order` to rows of (leaves, 2, LANES), and pad them with 0."""
    row, leaf, _ = locate_segment(get_group_index(), 1, get_width(leaf_values) // (2 * LANES))
    if row < get_row_count(leaf_values):
        index, w_value, y_value = leaf * LANES + get_lane_index(), 0.0, 0.0
        if index < get_row(point_counts, row)[0]:
            column = get_row(order, row)[index]
            w_value, y_value = get_row(w, row)[column], get_row(y, row)[column]
        leaf_values[row][get_leaf_point_index(leaf, 2)] = w_value
        leaf_values[row][get_leaf_point_index(leaf, 2) + LANES] = y_value


def compute_tree_extent(tree: SurfaceTree, inverse_scales: LanesBuffer) -> float:
    """Return the largest scaled range of a predictor, or 1 if that is 0 or not finite."""
    extent = 0.0
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        min_x, min_negated_x = get_box_sides(tree.boxes, get_box_index(0, get_lane_index()), i)
        x_range = -reduce_min(min_negated_x) - reduce_min(min_x)
        extent = maximum(x_range * inverse_scales[i], extent)
    return extent if extent > 0.0 and extent < inf else 1.0


def sum_leaf_moments(
    tree: SurfaceTree, leaf_values: Row, target: LanesBuffer, inverse_scales: LanesBuffer,
    radius: float, inverse_radius: float, is_uniform: bool, lane: int,
    w_moments: LanesBuffer, y_moments: LanesBuffer,
) -> None:  # fmt: skip
    """Write the moments of one window to the `w_moments` and `y_moments` of `lane`."""
    offsets = allocate_local(value_dtype, PREDICTOR_COUNT)
    terms = allocate_local(value_dtype, TERM_COUNT)
    weighted_terms = allocate_local(value_dtype, TERM_COUNT)
    w_sums = allocate_local(value_dtype, W_MOMENT_COUNT)
    y_sums = allocate_local(value_dtype, Y_MOMENT_COUNT)
    fill_zeros(w_sums, W_MOMENT_COUNT)
    fill_zeros(y_sums, Y_MOMENT_COUNT)
    node, max_dist_sq = BEFORE_ROOT, compute_max_dist_sq(radius * SUPPORT_RADIUS)
    while True:
        node, leaf_bits = find_next_leaves(tree, node, target, inverse_scales, max_dist_sq)
        if leaf_bits == NO_BITS:
            break
        while leaf_bits != NO_BITS:
            leaf, leaf_bits = pop_leaf(tree, node, leaf_bits)
            index = get_leaf_point_index(leaf, 2)
            w, y = leaf_values[index], leaf_values[index + LANES]
            distance = sqrt(compute_leaf_offsets(tree, leaf, target, inverse_scales, offsets))
            kernel_weight = compute_point_weight(distance, radius, inverse_radius, is_uniform)
            add_point_moments(offsets, kernel_weight, w, y, terms, weighted_terms, w_sums, y_sums)
    for i in jit.range(W_MOMENT_COUNT, unroll=True):
        total = reduce_sum(w_sums[i])
        if get_lane_index() == lane:
            w_moments[i] = total
    for i in jit.range(Y_MOMENT_COUNT, unroll=True):
        total = reduce_sum(y_sums[i])
        if get_lane_index() == lane:
            y_moments[i] = total


def fit_target_run(
    tree: SurfaceTree, leaf_values: Row, scales: Row, term_count: int, target_count: int,
    lane_target: LanesBuffer, radius: float, is_uniform: bool,
) -> tuple[float, float]:  # fmt: skip
    """Return the value and the influence at the target of each of the first `target_count` lanes.

    `lane_target`, `radius` and `is_uniform` are those of this lane's target.
    """
    target = allocate_local(value_dtype, PREDICTOR_COUNT)
    inverse_scales = allocate_local(value_dtype, PREDICTOR_COUNT)
    lane_inverse_scales = allocate_local(value_dtype, PREDICTOR_COUNT)
    w_moments = allocate_local(value_dtype, W_MOMENT_COUNT)
    y_moments = allocate_local(value_dtype, Y_MOMENT_COUNT)
    gram = allocate_local(value_dtype, GRAM_SIZE)
    intercept_row = allocate_local(value_dtype, TERM_COUNT)
    fill_zeros(w_moments, W_MOMENT_COUNT)
    fill_zeros(y_moments, Y_MOMENT_COUNT)
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        inverse_scales[i] = 1.0 / scales[i]
    term_scale = compute_term_scale(radius, compute_tree_extent(tree, inverse_scales))
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        lane_inverse_scales[i] = 1.0 / (scales[i] * term_scale)
    radius = radius / term_scale
    inverse_radius = 1.0 / radius
    for lane in range(target_count):
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            target[i] = read_lane(lane_target[i], lane)
            inverse_scales[i] = read_lane(lane_inverse_scales[i], lane)
        sum_leaf_moments(
            tree, leaf_values, target, inverse_scales,
            read_lane(radius, lane), read_lane(inverse_radius, lane),
            read_lane(int32(is_uniform), lane) != 0, lane, w_moments, y_moments,
        )  # fmt: skip
    if TERM_COUNT <= MAX_UNROLLED_TERMS:
        term_count = TERM_COUNT
    value = solve_window(w_moments, y_moments, term_count, gram, intercept_row)
    return value, intercept_row[0]


def surface_pass_kernel(
    run_length: int,  # targets for each warp, at most LANES
    leaf_x: Reals, boxes: Reals, first_leaf_parent: int, predictor_scales: Reals,
    target_x: Reals, target_order: Integers, target_counts: Integers,
    radii: Reals,  # in `target_order`, or one for each row
    nearest_distances: Reals,  # no rows if the radius is fixed
    leaf_values: Reals,
    term_count: int,  # TERM_COUNT, as an argument so that a large solve is not unrolled
    previous_fit: Reals,  # for the windows with no weight, unless it has no rows
    out: OutReals,
    influences: OutReals,  # no rows if they are not needed
) -> None:  # fmt: skip
    """Compute the fit or its variance, and the influence, (B, M) and 0 at the missing points."""
    lane_target = allocate_local(value_dtype, PREDICTOR_COUNT)
    series, start, stop = locate_segment(get_group_index(), run_length, get_width(out))
    if series >= get_row_count(out):
        return
    index, order = start + get_lane_index(), get_row(target_order, series)
    value, influence = 0.0, 0.0
    observed_stop = min(stop, int32(get_row(target_counts, series)[0]))
    if start < observed_stop:
        observed_index = min(index, observed_stop - 1)
        column = int32(order[observed_index])
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            lane_target[i] = get_row(target_x, series)[i * get_width(out) + column]
        radius = get_row(radii, series)[min(observed_index, get_width(radii) - 1)]
        is_uniform = False
        if get_row_count(nearest_distances) > 0:
            nearest_distance = get_row(nearest_distances, series)[observed_index]
            is_uniform = is_uniform_window(nearest_distance, radius)
        tree = SurfaceTree(get_row(leaf_x, series), get_row(boxes, series), first_leaf_parent)
        value, influence = fit_target_run(
            tree, get_row(leaf_values, series), get_row(predictor_scales, series),
            term_count, observed_stop - start, lane_target, radius, is_uniform,
        )  # fmt: skip
    if index < stop:
        column = int32(order[index])
        if value != value and get_row_count(previous_fit) > 0:
            value = get_row(previous_fit, series)[column]
        out[series][column] = value if index < observed_stop else 0.0
        if get_row_count(influences) > 0:
            influences[series][column] = influence if index < observed_stop else 0.0
