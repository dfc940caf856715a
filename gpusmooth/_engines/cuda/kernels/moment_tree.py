"""Moment records, and the tree of them that gives a tile the interior sums of very wide windows.

A record holds Σ w·tᵐ, Σ w·y·tᵐ and Σ|w·y| over a range of points. A leaf is the record of 32 points
and a higher node that of 16 nodes, each in the frame that spans its points. So a few dozen nodes
cover any range, and their sums convert to a tile's frame without amplifying rounding errors. The
nodes of a series are stored level by level. A `PowerBlock` holds the sums of four adjacent powers.
"""

from typing import NamedTuple

from ...formulas.local_fit import Lanes
from ...kernels.direct import SeriesRows
from ...kernels.intrinsics import Integers, OutReals, Reals, Row
from ...kernels.power_sums import (
    PowerBlock,
    PowerSums,
    add_point_to_power_sums,
    add_scaled_power_sums,
    make_zero_power_sums,
)
from ...kernels.records import (
    ABS_SUM_OFFSET,
    RECORD_STRIDE,
    W_POWER_COUNT,
    Y_POWER_COUNT,
    read_power_sums,
    write_power_sums,
)
from .coordinates import compute_offset, load_coordinate, subtract_coordinates
from .intrinsics import get_global_index, get_row, get_row_count, get_width, int32, jit

LOG2_LEAF_SIZE, LOG2_FANOUT = 5, 4


class ExpansionFrame(NamedTuple):
    """Defines t = (x - origin - shift) · scale, which lies in [-1, 1]."""

    origin: Lanes  # from `load_coordinate`
    shift: float
    scale: float


def truncate_power_block(block: PowerBlock, count: int) -> PowerBlock:
    t0, t1, t2, t3 = block
    return PowerBlock(
        t0 if count > 0 else 0.0,
        t1 if count > 1 else 0.0,
        t2 if count > 2 else 0.0,
        t3 if count > 3 else 0.0,
    )


def truncate_power_sums(sums: PowerSums, count: int) -> PowerSums:
    """Zero the sums after the first `count`, which the compiler would keep in a loop."""
    return PowerSums(
        truncate_power_block(sums.from0, count),
        truncate_power_block(sums.from4, count - 4),
        truncate_power_block(sums.from8, count - 8),
        truncate_power_block(sums.from12, count - 12),
        truncate_power_block(sums.from16, count - 16),
        truncate_power_block(sums.from20, count - 20),
    )


def write_moment_record(
    records: Row, offset: int, rows: SeriesRows, lo: int, hi: int, frame: ExpansionFrame
) -> None:
    """Write the record of the points [lo, hi) to `records` at `offset`."""
    x, w, y = rows
    w_sums, y_sums, abs_wy = make_zero_power_sums(), make_zero_power_sums(), 0.0
    j = lo
    while j < hi:
        t = compute_offset(x, j, frame.origin) * frame.scale - frame.shift * frame.scale
        weighted_y = w[j] * y[j]
        w_sums = truncate_power_sums(add_point_to_power_sums(w_sums, w[j], t), W_POWER_COUNT)
        y_sums = truncate_power_sums(add_point_to_power_sums(y_sums, weighted_y, t), Y_POWER_COUNT)
        abs_wy = abs_wy + abs(weighted_y)
        j += 1
    write_power_sums(records, offset, W_POWER_COUNT, w_sums)
    write_power_sums(records, offset + W_POWER_COUNT, Y_POWER_COUNT, y_sums)
    records[offset + ABS_SUM_OFFSET] = abs_wy


def get_log2_node_size(level: int) -> int:
    """Return log2 of the number of points in a node of `level`."""
    return LOG2_LEAF_SIZE + LOG2_FANOUT * level


def count_nodes_below(level: int, width: int) -> int:
    """Return the number of nodes below `level` in the tree of `width` points."""
    node_count = 0
    for lower_level in range(level):
        node_count += width >> get_log2_node_size(lower_level)
    return node_count


def compute_node_frame(x_row: Row, level: int, node: int) -> ExpansionFrame:
    """Return the frame of a node, whose `shift` is half of the node's extent."""
    origin = load_coordinate(x_row, node << get_log2_node_size(level))
    shift = 0.5 * compute_offset(x_row, ((node + 1) << get_log2_node_size(level)) - 1, origin)
    return ExpansionFrame(origin, shift, 1.0 / shift if shift > 0.0 else 0.0)


def scale_power_block(block: PowerBlock, a: float, b: float) -> PowerBlock:
    """Return `block` with its m-th sum multiplied by a·bᵐ."""
    t0, t1, t2, t3 = block
    return PowerBlock(t0 * a, t1 * (a * b), t2 * (a * b * b), t3 * (a * b * b * b))


def scale_power_sums(sums: PowerSums, b: float) -> PowerSums:
    """Convert the sums of tᵐ to the sums of (b·t)ᵐ."""
    b4 = b * b * b * b
    b8 = b4 * b4
    return PowerSums(
        scale_power_block(sums.from0, 1.0, b),
        scale_power_block(sums.from4, b4, b),
        scale_power_block(sums.from8, b8, b),
        scale_power_block(sums.from12, b8 * b4, b),
        scale_power_block(sums.from16, b8 * b8, b),
        scale_power_block(sums.from20, b8 * b8 * b4, b),
    )


def increment_block_exponents(block: PowerBlock, next_block: PowerBlock) -> PowerBlock:
    """Return `block` shifted by one power, with the last sum taken from `next_block`."""
    return PowerBlock(block.t1, block.t2, block.t3, next_block.t0)


def increment_exponents(sums: PowerSums) -> PowerSums:
    """Convert the sums of tᵐ to the sums of tᵐ⁺¹. The highest one becomes invalid."""
    return PowerSums(
        increment_block_exponents(sums.from0, sums.from4),
        increment_block_exponents(sums.from4, sums.from8),
        increment_block_exponents(sums.from8, sums.from12),
        increment_block_exponents(sums.from12, sums.from16),
        increment_block_exponents(sums.from16, sums.from20),
        increment_block_exponents(sums.from20, sums.from20),
    )


def add_node(
    out: Row, offset: int, frame: ExpansionFrame, rows: SeriesRows, tree: Row, level: int, node: int
) -> None:
    """Add a node of `tree` to the record at `out[offset]`. The node's t is a + b·t in `frame`."""
    origin, half_extent, _ = compute_node_frame(rows.x, level, node)
    a = (subtract_coordinates(origin, frame.origin) + half_extent - frame.shift) * frame.scale
    b = half_extent * frame.scale
    tree_offset = (count_nodes_below(level, int32(len(rows.w))) + node) * RECORD_STRIDE
    sums = scale_power_sums(read_power_sums(tree, tree_offset, W_POWER_COUNT), b)
    for m in jit.range(W_POWER_COUNT, unroll=True):  # each step multiplies the terms by a + b·t
        out[offset + m] += sums.from0.t0
        sums = add_scaled_power_sums(increment_exponents(sums), a, sums)
    sums = scale_power_sums(read_power_sums(tree, tree_offset + W_POWER_COUNT, Y_POWER_COUNT), b)
    for m in jit.range(Y_POWER_COUNT, unroll=True):
        out[offset + W_POWER_COUNT + m] += sums.from0.t0
        sums = add_scaled_power_sums(increment_exponents(sums), a, sums)
    out[offset + ABS_SUM_OFFSET] += tree[tree_offset + ABS_SUM_OFFSET]


def find_covering_node(rank: int, start: int, stop: int, level_count: int) -> tuple[int, int]:
    """Return the level and index of node `rank` in the minimal cover of the leaves [start, stop).

    The index is -1 if the cover has no more than `rank` nodes.
    """
    level = 0
    while level < level_count - 1:
        parent_start = (start + (1 << LOG2_FANOUT) - 1) >> LOG2_FANOUT
        parent_stop = stop >> LOG2_FANOUT
        if parent_start >= parent_stop:
            break
        left_count = (parent_start << LOG2_FANOUT) - start
        right_count = stop - (parent_stop << LOG2_FANOUT)
        if rank < left_count + right_count:
            return level, start + rank if rank < left_count else stop - 1 - (rank - left_count)
        rank, level = rank - left_count - right_count, level + 1
        start, stop = parent_start, parent_stop
    return level, start + rank if start + rank < stop else -1


def build_tree_level_kernel(
    level: int, x: Reals, point_counts: Integers, w: Reals, y: Reals, tree: OutReals
) -> None:
    """Compute each node of `level` in one thread. Nodes that include padding are never read."""
    node_count = get_width(w) >> get_log2_node_size(level)
    row, node = get_global_index() // node_count, get_global_index() % node_count
    if row < get_row_count(tree):
        if (node + 1) << get_log2_node_size(level) <= get_row(point_counts, row)[0]:
            rows = SeriesRows(get_row(x, row), get_row(w, row), get_row(y, row))
            frame = compute_node_frame(rows.x, level, node)
            offset = (count_nodes_below(level, get_width(w)) + node) * RECORD_STRIDE
            lo = node << LOG2_LEAF_SIZE
            hi = lo + ((level == 0) << LOG2_LEAF_SIZE)  # only a leaf sums points
            write_moment_record(tree[row], offset, rows, lo, hi, frame)
            for i in range((level > 0) << LOG2_FANOUT):
                child = (node << LOG2_FANOUT) + i
                add_node(tree[row], offset, frame, rows, tree[row], level - 1, child)
