"""The layout of a surface's spatial index on a GPU, and its traversal by a warp.

A leaf is LANES consecutive points along a Hilbert curve. The root is node 0, and the children of
node i are the LANES nodes from LANES × i + 1. A box is the minimum of x for each predictor,
followed by the minimum of -x for each. An empty box is all inf, as are the points that pad a leaf.

Each lane reads one point or one child, so the arrays have the lane as their fastest axis: a row of
points is (leaves, d, LANES), and a row of boxes is (parent nodes, 2 × d, LANES).
"""

from typing import Any, NamedTuple

import numpy as np

from ...formulas.elimination import LanesBuffer
from ...formulas.local_fit import Lanes
from ...kernels.intrinsics import LANES, Row
from ...kernels.surface import PREDICTOR_COUNT, compute_box_offset
from .intrinsics import (
    FULL_WARP_MASK,
    LOG2_WARP_SIZE,
    ballot_sync,
    find_first_set_bit,
    get_lane_index,
    get_thread_index,
    jit,
    value_dtype,
)

LaneBits = Any  # a uint32 with a bit for each lane

WARPS_PER_BLOCK = 4
WARP_BUFFER_SIZE = 256  # floats of shared memory for each warp
BEFORE_ROOT = -1  # the node from which `find_next_leaves` starts a traversal
NO_BITS, LOWEST_BIT, ALL_BITS = np.uint32(0), np.uint32(1), np.uint32(FULL_WARP_MASK)


class SurfaceTree(NamedTuple):
    """One series' row of the index."""

    x: Row
    boxes: Row
    first_leaf_parent: int  # the first node whose children are leaves


def get_warp_buffer() -> Row:
    """Return this warp's WARP_BUFFER_SIZE floats of shared memory."""
    buffer = jit.shared_memory(value_dtype, WARPS_PER_BLOCK * WARP_BUFFER_SIZE)
    return buffer + (get_thread_index() >> LOG2_WARP_SIZE) * WARP_BUFFER_SIZE


def read_lane(value: Lanes, lane: int) -> float:
    """Return the `value` of `lane` in every lane."""
    return jit.shfl_sync(FULL_WARP_MASK, value, lane)


def get_box_index(parent: int, child: int) -> int:
    """Return the index of the first entry of a box. `child` may continue into the next parents."""
    parent += child >> LOG2_WARP_SIZE
    return parent * (2 * PREDICTOR_COUNT * LANES) + (child & (LANES - 1))


def get_box_sides(boxes: Row, box_index: int, predictor: int) -> tuple[float, float]:
    """Return the minima of x and of -x in a box."""
    index = box_index + predictor * LANES
    return boxes[index], boxes[index + PREDICTOR_COUNT * LANES]


def get_leaf_point_index(leaf: int, column_count: int) -> int:
    """Return the index of this lane's first value in a row of (leaves, `column_count`, LANES)."""
    return leaf * (column_count * LANES) + get_lane_index()


def compute_leaf_offsets(
    tree: SurfaceTree,
    leaf: int,
    target: LanesBuffer,
    inverse_scales: LanesBuffer,
    offsets: LanesBuffer,
) -> Lanes:
    """Write the scaled `offsets` of this lane's point, and return its squared distance."""
    index, dist_sq = get_leaf_point_index(leaf, PREDICTOR_COUNT), 0.0
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        offsets[i] = (tree.x[index + i * LANES] - target[i]) * inverse_scales[i]
        dist_sq += offsets[i] * offsets[i]
    return dist_sq


def find_children_within(
    tree: SurfaceTree,
    node: int,
    target: LanesBuffer,
    inverse_scales: LanesBuffer,
    max_dist_sq: float,
) -> LaneBits:
    """Return a bit for each child of `node`, which is set if its box is within `max_dist_sq`."""
    box_index, dist_sq = get_box_index(node, get_lane_index()), 0.0
    for i in jit.range(PREDICTOR_COUNT, unroll=True):
        min_x, min_negated_x = get_box_sides(tree.boxes, box_index, i)
        offset = compute_box_offset(min_x, min_negated_x, target[i]) * inverse_scales[i]
        dist_sq += offset * offset
    return ballot_sync(ALL_BITS, dist_sq <= max_dist_sq)


def find_next_leaves(
    tree: SurfaceTree,
    node: int,
    target: LanesBuffer,
    inverse_scales: LanesBuffer,
    max_dist_sq: float,
) -> tuple[int, LaneBits]:
    """Return the next node after `node` that has leaves within `max_dist_sq`, and their bits.

    No bit is set once the traversal has ended. It needs no stack, because it tests the children of
    a node again when it returns to that node.
    """
    child_bits = ALL_BITS if node == BEFORE_ROOT else NO_BITS
    node = max(node, 0)
    while True:
        if child_bits != NO_BITS:
            child_bits &= find_children_within(tree, node, target, inverse_scales, max_dist_sq)
        if child_bits != NO_BITS:
            if node >= tree.first_leaf_parent:
                break
            node, child_bits = LANES * node + find_first_set_bit(child_bits), ALL_BITS
        elif node == 0:
            break
        else:
            child_bits = (ALL_BITS - LOWEST_BIT) << np.uint32((node - 1) & (LANES - 1))
            node = (node - 1) >> LOG2_WARP_SIZE
    return node, child_bits


def pop_leaf(tree: SurfaceTree, node: int, leaf_bits: LaneBits) -> tuple[int, LaneBits]:
    """Return the first leaf in `leaf_bits` of `node`, and the bits of the remaining ones."""
    leaf = LANES * (node - tree.first_leaf_parent) - 1 + find_first_set_bit(leaf_bits)
    return leaf, leaf_bits & (leaf_bits - LOWEST_BIT)
