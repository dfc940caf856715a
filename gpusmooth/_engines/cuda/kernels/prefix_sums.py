"""Prefix sums of moment records in shared memory, over the points in the windows of one tile.

The points are divided into chunks, with one slot of `records` for each. Threads sum the chunks, and
then scan each power. The scan runs outward from the tile's center, so that the sums of a target
hold no rounding error from points outside its window.

With USE_MOMENT_TREE, the windows are far wider than the tile. Chunks then cover only three ranges:
where the windows start, pass their targets, and end. The two interiors between these ranges lie in
every window, and their sums come from the moment tree.

    lo_range    interior    middle_range    interior    hi_range
    ||||||||----------------||||||||||||----------------||||||||
"""

from typing import NamedTuple

from ...kernels.direct import SeriesRows
from ...kernels.intrinsics import Row
from ...kernels.records import ABS_SUM_OFFSET, RECORD_STRIDE
from .intrinsics import WARP_SIZE, float32, get_block_size, get_thread_index, int32, jit
from .moment_tree import (
    LOG2_LEAF_SIZE,
    ExpansionFrame,
    add_node,
    find_covering_node,
    write_moment_record,
)

USE_MOMENT_TREE = False  # set by `bind`
# With the tree, each interior takes WARP_SIZE slots, and each range may round up by one.
RESERVED_SLOT_COUNT = 2 * WARP_SIZE + 3
MIN_CHUNK_SIZE = 3  # every point index is then still within one point of a chunk boundary


class WindowBounds(NamedTuple):
    """The point indices at which a window starts, passes its target, and ends."""

    lo: int
    middle: int
    hi: int


class ChunkRange(NamedTuple):
    """Consecutive chunks, whose slots are consecutive too."""

    first_point: int
    first_slot: int
    chunk_count: int


class ChunkLayout(NamedTuple):
    """The points that each slot covers. Without the tree, `lo_range` covers all of them."""

    lo_range: ChunkRange
    middle_range: ChunkRange
    hi_range: ChunkRange
    chunk_size: int  # in points
    inverse_chunk_size: float  # always float32
    point_stop: int
    slot_count: int


class ChunkBoundary(NamedTuple):
    record_offset: int  # of the prefix sums up to this boundary
    point_index: int


def make_next_range(previous: ChunkRange, chunk_size: int, start: int, stop: int) -> ChunkRange:
    """Return the range for the points [start, stop). A gap after `previous` is an interior."""
    previous_stop = previous.first_point + previous.chunk_count * chunk_size
    start = max(start, previous_stop)
    slot = previous.first_slot + previous.chunk_count + (WARP_SIZE if start > previous_stop else 0)
    return ChunkRange(start, slot, (max(stop - start, 0) + chunk_size - 1) // chunk_size)


def make_chunk_layout(first: WindowBounds, last: WindowBounds, capacity: int) -> ChunkLayout:
    """Return the layout in `capacity` slots for a tile, given its `first` and `last` windows."""
    stop = max(last.hi, first.hi)
    point_count, lo_stop = stop - first.lo, stop
    if USE_MOMENT_TREE:
        lo_stop, capacity = max(last.lo, first.lo), capacity - RESERVED_SLOT_COUNT
        covered_count = lo_stop - first.lo + max(last.middle - first.middle, 0) + stop - first.hi
        point_count = min(point_count, covered_count)
    chunk_size = max((point_count + capacity - 1) // capacity, MIN_CHUNK_SIZE) | 1
    lo = ChunkRange(first.lo, 0, (lo_stop - first.lo + chunk_size - 1) // chunk_size)
    middle, hi = lo, lo
    if USE_MOMENT_TREE:
        middle = make_next_range(lo, chunk_size, first.middle, last.middle)
        hi = make_next_range(middle, chunk_size, first.hi, stop)
    reciprocal = float32(1.0) / float32(chunk_size)
    return ChunkLayout(lo, middle, hi, chunk_size, reciprocal, stop, hi.first_slot + hi.chunk_count)


def find_nearest_boundary(layout: ChunkLayout, point: int) -> ChunkBoundary:
    """Return the chunk boundary that is nearest to the index `point`."""
    chunks = layout.lo_range
    if USE_MOMENT_TREE:
        if point >= layout.middle_range.first_point:
            chunks = layout.middle_range
        if point >= layout.hi_range.first_point:
            chunks = layout.hi_range
    index = int32(float32(point - chunks.first_point) * layout.inverse_chunk_size + float32(0.5))
    index = min(max(index, 0), chunks.chunk_count)
    point_index = min(chunks.first_point + index * layout.chunk_size, layout.point_stop)
    return ChunkBoundary((chunks.first_slot + index) * RECORD_STRIDE, point_index)


def get_interior_bounds(chunks: ChunkRange, stop: int, chunk_size: int) -> tuple[int, int, int]:
    """Return the start of the interior from `chunks` to `stop`, and its full leaves' bounds."""
    start = chunks.first_point + chunks.chunk_count * chunk_size
    leaf_start = min(((start + WARP_SIZE - 1) >> LOG2_LEAF_SIZE) << LOG2_LEAF_SIZE, stop)
    return start, leaf_start, max((stop >> LOG2_LEAF_SIZE) << LOG2_LEAF_SIZE, leaf_start)


def get_slot_bounds(layout: ChunkLayout, slot: int) -> tuple[int, int]:
    """Return the point range of `slot`. An interior slot takes two points outside full leaves."""
    chunks = layout.lo_range
    if USE_MOMENT_TREE:
        stop = layout.middle_range.first_point
        if slot >= layout.middle_range.first_slot:
            chunks, stop = layout.middle_range, layout.hi_range.first_point
        if slot >= layout.hi_range.first_slot:
            chunks = layout.hi_range
        lane = slot - chunks.first_slot - chunks.chunk_count
        if lane >= 0:
            start, leaf_start, leaf_stop = get_interior_bounds(chunks, stop, layout.chunk_size)
            lo = start + 2 * lane if lane < WARP_SIZE // 2 else leaf_stop + 2 * lane - WARP_SIZE
            return lo, min(lo + 2, leaf_start if lane < WARP_SIZE // 2 else stop)
    lo = chunks.first_point + (slot - chunks.first_slot) * layout.chunk_size
    return lo, min(lo + layout.chunk_size, layout.point_stop)


def get_record_offset(slot: int, center_offset: int) -> int:
    """Return the record offset of the boundary of `slot` farther from `center_offset`."""
    return slot * RECORD_STRIDE + (RECORD_STRIDE if slot * RECORD_STRIDE >= center_offset else 0)


def add_interior_nodes(
    records: Row, layout: ChunkLayout, center_offset: int, rows: SeriesRows, frame: ExpansionFrame,
    tree: Row, level_count: int,
) -> None:  # fmt: skip
    """Add the nodes that cover each interior to its slots, with one warp for each interior."""
    for i in range(get_thread_index(), 2 * WARP_SIZE, get_block_size()):
        chunks, stop, rank = layout.lo_range, layout.middle_range.first_point, i & (WARP_SIZE - 1)
        if i >= WARP_SIZE:
            chunks, stop = layout.middle_range, layout.hi_range.first_point
        _, lo, hi = get_interior_bounds(chunks, stop, layout.chunk_size)
        offset = get_record_offset(chunks.first_slot + chunks.chunk_count + rank, center_offset)
        while True:
            start_leaf, stop_leaf = lo >> LOG2_LEAF_SIZE, hi >> LOG2_LEAF_SIZE
            level, node = find_covering_node(rank, start_leaf, stop_leaf, level_count)
            if node < 0:
                break
            add_node(records, offset, frame, rows, tree, level, node)
            rank += WARP_SIZE


def scan_power_sums(records: Row, offset: int, record_count: int, sign: int) -> None:
    """Scan one power from `offset` in the direction of `sign`, and multiply the sums by `sign`."""
    prefix_sum = 0.0
    for step in range(1, record_count + 1):
        prefix_sum = prefix_sum + records[offset + step * sign * RECORD_STRIDE] * sign
        records[offset + step * sign * RECORD_STRIDE] = prefix_sum


def build_prefix_sums(
    records: Row, layout: ChunkLayout, center_offset: int, rows: SeriesRows, frame: ExpansionFrame,
    tree: Row, level_count: int,
) -> None:  # fmt: skip
    """Fill `records`, with sums of 0 at `center_offset`. Every thread of the block must call it."""
    jit.syncthreads()  # the targets of the previous tile have read their sums
    for slot in range(get_thread_index(), layout.slot_count, get_block_size()):
        lo, hi = get_slot_bounds(layout, slot)
        write_moment_record(records, get_record_offset(slot, center_offset), rows, lo, hi, frame)
    if USE_MOMENT_TREE:
        jit.syncthreads()
        add_interior_nodes(records, layout, center_offset, rows, frame, tree, level_count)
    jit.syncthreads()
    center_slot = center_offset // RECORD_STRIDE
    lane_count = (ABS_SUM_OFFSET + WARP_SIZE) // WARP_SIZE * WARP_SIZE  # a warp scans one direction
    for i in range(get_thread_index(), 2 * lane_count, get_block_size()):
        if i <= ABS_SUM_OFFSET:
            records[center_offset + i] = 0.0
            scan_power_sums(records, center_offset + i, layout.slot_count - center_slot, 1)
        elif i >= lane_count and i - lane_count <= ABS_SUM_OFFSET:
            scan_power_sums(records, center_offset + i - lane_count, center_slot, -1)
    jit.syncthreads()
