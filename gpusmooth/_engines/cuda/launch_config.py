"""The launch configuration of the tiled pass, which depends only on the workload's shape."""

import math
from typing import NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from .. import tuning
from ..formulas.local_fit import PassSpec
from ..kernels.records import compute_record_layout
from .kernels.intrinsics import WARP_SIZE
from .kernels.moment_tree import get_log2_node_size
from .kernels.prefix_sums import MIN_CHUNK_SIZE, RESERVED_SLOT_COUNT

MAX_SHARED_BYTES = 48 * 1024  # the limit per block that every GPU supports


class LaunchConfig(NamedTuple):
    grid: tuple[int, int, int]  # as in `CudaLauncher.launch_grid`
    targets_per_block: int
    max_tile_length: int  # in targets
    max_tile_radii: float  # the largest extent of a tile's targets, in radii
    slot_capacity: int  # of the prefix sums in shared memory
    level_count: int  # of the moment tree, or 0 if there is none


def _round_to_warps(count: float, min_count: int, max_count: int) -> int:
    """Round `count` down to a multiple of WARP_SIZE, and clip it to [`min_count`, `max_count`]."""
    return min(max(int(count) // WARP_SIZE * WARP_SIZE, min_count), max_count)


def compute_launch_config(
    shape: tuple[int, ...],
    neighbor_count: float,
    spec: PassSpec,
    dtype: str,
    multiprocessor_count: int,
) -> LaunchConfig | None:
    """Return the configuration for targets of `shape` (B, M), or None if direct sums are faster."""
    row_count, width = shape
    max_radii = tuning.MAX_TILE_RADII[dtype, "variance" if spec.is_variance else "fit"][spec.degree]
    # The length of a tile whose targets are as dense as the points.
    dense_length = 0.5 * max_radii * neighbor_count
    direct_cost = neighbor_count * min(dense_length / WARP_SIZE, 1)
    if not spec.is_polynomial or direct_cost <= tuning.TILE_FIT_COST:
        return None
    use_tree = neighbor_count >= tuning.MIN_NEIGHBORS_FOR_GPU_TREE
    length = _round_to_warps(0.9 * dense_length, WARP_SIZE, tuning.MAX_TILE_TARGETS >> use_tree)
    # Shorten the tiles if that gives every multiprocessor a tile.
    targets_per_multiprocessor = row_count * width / multiprocessor_count
    length = _round_to_warps(targets_per_multiprocessor, min(length, 4 * WARP_SIZE), length)

    point_count = 3 * length if use_tree else 1.15 * length + neighbor_count
    record_bytes = compute_record_layout(spec)["RECORD_STRIDE"] * np.dtype(dtype).itemsize
    capacity = int(point_count / MIN_CHUNK_SIZE) + 2 + RESERVED_SLOT_COUNT * use_tree
    capacity = min(capacity, tuning.MAX_PREFIX_SUM_SLOTS, MAX_SHARED_BYTES // record_bytes - 1)
    block_size = 2 ** round(math.log2(capacity * record_bytes / tuning.SHARED_BYTES_PER_THREAD))
    block_size = _round_to_warps(block_size, WARP_SIZE, min(length, 4 * WARP_SIZE))

    # With many tiles, a block processes several, which reduces the number of partial tiles.
    tile_count = row_count * ceil_div(width, length)
    tiles_per_block = min(max(tile_count // (32 * multiprocessor_count), 1), 16)
    blocks_per_row = ceil_div(width, length * tiles_per_block)
    targets_per_block = ceil_div(width, blocks_per_row * length) * length
    level_count = int(use_tree)
    while use_tree and neighbor_count >= 4 * 2 ** get_log2_node_size(level_count):
        level_count += 1
    grid = row_count * ceil_div(width, targets_per_block), block_size, (capacity + 1) * record_bytes
    return LaunchConfig(grid, targets_per_block, length, max_radii, capacity, level_count)
