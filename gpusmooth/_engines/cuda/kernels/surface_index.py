"""The kernels that build the index of `surface_tree`: Hilbert keys to sort by, and then the boxes.

Any order gives the same windows. A good order makes the boxes small, so a window intersects few.
Each `x` has the d predictors of a row concatenated, (rows, d × N).
"""

from math import inf

from ...formulas.elimination import LanesBuffer
from ...kernels.intrinsics import LANES, Flags, Integers, OutReals, Reals, Row
from ...kernels.rows import compute_row_extrema, locate_segment, select_kth
from ...kernels.surface import PREDICTOR_COUNT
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
    minimum,
    reduce_min,
    value_dtype,
)
from .surface_tree import WARP_BUFFER_SIZE, get_box_index, get_leaf_point_index, get_warp_buffer

CURVE_BIT_COUNT = 26  # for each predictor, so that a key fits in a float64; set by `bind`
CURVE_MARGIN = 1 / 32  # the fraction of the curve's side, at each end, for points outside the frame


def sample_observed_points(x: Row, observed_mask: Row, width: int, start: int, sample: Row) -> int:
    """Write the first observed value in each segment of `x[start:]` to `sample`; return its size.

    A segment with no observed point gives inf. Lane i writes the entries i, i + LANES, ...
    """
    step = (width + WARP_BUFFER_SIZE - 1) // WARP_BUFFER_SIZE
    sample_size = (width + step - 1) // step
    for j in range(get_lane_index(), sample_size, LANES):
        index, last_index = j * step, min(j * step + step, width) - 1
        while index < last_index and not observed_mask[index]:
            index += 1
        sample[j] = x[start + index] if observed_mask[index] else inf
    return sample_size


def compute_curve_frames_kernel(
    x: Reals, observed_mask: Flags, predictor_scales: Reals, frames: OutReals
) -> None:
    """Write the origins, then the factors, that map each row's points into the unit cube.

    The frame is a cube in the scaled predictors. It excludes the points that lie so far beyond the
    outer deciles that they would leave too few cells of the curve for the others.
    """
    row, sample = get_group_index(), get_warp_buffer()
    minima = allocate_local(value_dtype, PREDICTOR_COUNT)
    maxima = allocate_local(value_dtype, PREDICTOR_COUNT)
    first_deciles = allocate_local(value_dtype, PREDICTOR_COUNT)
    if row >= get_row_count(frames):
        return
    x_row, mask_row = get_row(x, row), get_row(observed_mask, row)
    scales, width, decile_range = get_row(predictor_scales, row), get_width(observed_mask), 0.0
    for i in jit.range(PREDICTOR_COUNT, unroll=False):
        size = sample_observed_points(x_row, mask_row, width, i * width, sample)
        extrema = compute_row_extrema(sample, size)
        minima[i], maxima[i] = extrema.min_value, extrema.max_value
        rank = value_dtype(int32(0.1 * extrema.finite_count))
        first_deciles[i] = select_kth(sample, size, extrema, rank)
        last_decile = select_kth(sample, size, extrema, extrema.finite_count - 1.0 - rank)
        decile_range = maximum((last_decile - first_deciles[i]) / scales[i], decile_range)
    max_distance = decile_range * (2 << CURVE_BIT_COUNT // 3) if decile_range > 0.0 else inf
    side = 0.0
    for i in jit.range(PREDICTOR_COUNT, unroll=False):
        minima[i] = maximum(first_deciles[i] - max_distance * scales[i], minima[i])
        max_x = minimum(first_deciles[i] + max_distance * scales[i], maxima[i])
        side = maximum((max_x - minima[i]) / scales[i], side)
    if get_lane_index() == 0:
        for i in jit.range(PREDICTOR_COUNT, unroll=False):
            frames[row][i] = minima[i]
            frames[row][PREDICTOR_COUNT + i] = 1.0 / (scales[i] * (side if side > 0.0 else 1.0))


def find_curve_cell(t: float) -> int:
    """Return the cell of the coordinate `t`. Values outside [0, 1] are compressed into a margin."""
    inner_t = minimum(maximum(t, 0.0), 1.0)
    outer_t = (t - inner_t) / (1.0 + abs(t - inner_t))
    fraction = (1.0 - 2.0 * CURVE_MARGIN) * inner_t + CURVE_MARGIN * (1.0 + outer_t)
    return min(int32(maximum(fraction, 0.0) * (1 << CURVE_BIT_COUNT)), (1 << CURVE_BIT_COUNT) - 1)


def compute_hilbert_key(cells: LanesBuffer) -> float:
    """Return the index of `cells` along the Hilbert curve (Skilling, 2004), and overwrite them."""
    key, parity = 0.0, 0
    for bit in jit.range(CURVE_BIT_COUNT - 1, -1, -1, unroll=False):
        lower_bits = (1 << bit) - 1
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            is_set = (cells[i] >> bit) & 1
            swapped_bits = 0 if is_set != 0 else (cells[0] ^ cells[i]) & lower_bits
            cells[0] ^= lower_bits if is_set != 0 else swapped_bits
            cells[i] ^= swapped_bits
            parity ^= is_set  # the bits so far are the Gray code of the key
            key = 2.0 * key + parity
    return key


def compute_curve_keys_kernel(
    x: Reals,
    observed_mask: Flags,  # no rows if all points are observed
    frames: Reals,
    keys: OutReals,  # (rows, N): inf at the missing points
) -> None:
    cells, width = allocate_local(int32, PREDICTOR_COUNT), get_width(keys)
    row, start, stop = locate_segment(get_group_index(), LANES, width)
    index = start + get_lane_index()
    if row < get_row_count(keys) and index < stop:
        frame, x_row = get_row(frames, row), get_row(x, row)
        for i in jit.range(PREDICTOR_COUNT, unroll=True):
            offset = x_row[i * width + index] - frame[i]
            cells[i] = find_curve_cell(offset * frame[PREDICTOR_COUNT + i])
        is_observed = get_row(observed_mask, row)[index] if get_row_count(observed_mask) else True
        keys[row][index] = compute_hilbert_key(cells) if is_observed else inf


def build_leaves_kernel(
    x: Reals,
    order: Integers,  # (rows, N), with the observed points first
    point_counts: Integers,
    leaf_count: int,  # rounded up to a multiple of LANES
    first_leaf_parent: int,
    leaf_x: OutReals,  # left undefined in the empty leaves
    boxes: OutReals,
) -> None:
    """Write the points and the box of each leaf, with a warp for each."""
    row, leaf, _ = locate_segment(get_group_index(), 1, leaf_count)
    if row >= get_row_count(boxes):
        return
    point_count, index = int32(get_row(point_counts, row)[0]), leaf * LANES + get_lane_index()
    column = int32(order[row][index]) if index < point_count else 0
    box_index = get_box_index(first_leaf_parent, leaf)
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        min_x, min_negated_x = inf, inf
        if leaf * LANES < point_count:
            value = get_row(x, row)[i * get_width(order) + column] if index < point_count else inf
            leaf_x[row][get_leaf_point_index(leaf, PREDICTOR_COUNT) + i * LANES] = value
            min_x = reduce_min(value)
            min_negated_x = reduce_min(-value if index < point_count else inf)
        if get_lane_index() == 0:
            boxes[row][box_index + i * LANES] = min_x
            boxes[row][box_index + (PREDICTOR_COUNT + i) * LANES] = min_negated_x


def merge_boxes_kernel(first_node: int, node_count: int, boxes: OutReals) -> None:
    """Write the boxes of the nodes at one depth, and pad them to a multiple of LANES."""
    row, index, _ = locate_segment(get_group_index(), 1, (node_count + LANES - 1) & -LANES)
    if row >= get_row_count(boxes):
        return
    child_index = get_box_index(first_node + index, get_lane_index())
    box_index = get_box_index(0, first_node - 1 + index)
    for i in jit.range(2 * PREDICTOR_COUNT, unroll=True):
        value = reduce_min(boxes[row][child_index + i * LANES] if index < node_count else inf)
        if get_lane_index() == 0:
            boxes[row][box_index + i * LANES] = value
