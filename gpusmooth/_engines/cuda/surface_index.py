"""The launches that build a surface's spatial index on a GPU; see `kernels.surface_tree`."""

import functools
from typing import NamedTuple

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from ..base import Engine
from ..kernels import surface as shared_surface
from ..surface import PointCloud
from .kernels import surface_index, surface_search, surface_tree
from .kernels.intrinsics import WARP_SIZE
from .kernels.surface_tree import WARPS_PER_BLOCK
from .launcher import CudaLauncher
from .modules import ModuleSpec

KEY_BIT_COUNT = 52  # of a Hilbert key, which is a float64


@functools.cache
def make_index_module(predictor_count: int) -> ModuleSpec:
    """Return the module that builds the index and searches it for the radii."""
    curve_names = "compute_curve_frames_kernel", "compute_curve_keys_kernel"
    return ModuleSpec(
        (*curve_names, "build_leaves_kernel", "merge_boxes_kernel", "find_surface_radii_kernel"),
        source_modules=(shared_surface, surface_tree, surface_index, surface_search),
        extra_constants=(
            ("PREDICTOR_COUNT", predictor_count),
            ("CURVE_BIT_COUNT", KEY_BIT_COUNT // max(predictor_count, 2)),
        ),
        max_registers=255,
    )


def launch_warps(
    launcher: CudaLauncher, module: ModuleSpec, name: str, warp_count: int, **arguments: object
) -> None:
    grid = ceil_div(warp_count, WARPS_PER_BLOCK), WARPS_PER_BLOCK * WARP_SIZE, 0
    launcher.launch_grid(module, name, grid, **arguments)


class CurvePoints(NamedTuple):
    """Points or targets in input order, with their order along the Hilbert curve."""

    x: Array  # (rows, d × N)
    keys: Array  # (rows, N)
    order: Array  # (rows, N), with the observed points first
    counts: Array  # (rows, 1)


class SurfaceIndex:
    """The tree over the points of `cloud`, and its targets. Its memory is linear in both."""

    def __init__(self, engine: Engine, launcher: CudaLauncher, cloud: PointCloud) -> None:
        self.engine, self.predictor_count = engine, len(cloud.x)
        self.launch = functools.partial(launch_warps, launcher, make_index_module(len(cloud.x)))
        x, scales = self._join_columns(cloud.x), self._join_columns(cloud.predictor_scales)
        mask = cloud.observed_mask
        frames = engine.arrays.empty(max(len(x), len(scales), len(mask)), 2 * len(cloud.x))
        arguments = {"x": x, "observed_mask": mask, "predictor_scales": scales, "frames": frames}
        self.launch("compute_curve_frames_kernel", len(frames), **arguments)
        self.points = self.targets = self._sort_points(x, mask, cloud.point_count, frames)
        if cloud.targets:
            target_x, no_mask = self._join_columns(cloud.targets), mask[:0]
            target_count = engine.arrays.scalar(cloud.targets[0].shape[1])
            self.targets = self._sort_points(target_x, no_mask, target_count, frames)
        self.leaf_count = ceil_div(mask.shape[1], WARP_SIZE)
        # The arguments that the search and the pass have in common.
        self.arguments = self._build_tree() | {
            "predictor_scales": scales,
            "target_x": self.targets.x,
            "target_order": self.targets.order,
            "target_counts": self.targets.counts,
        }

    def _join_columns(self, columns: list[Array]) -> Array:
        return self.engine.xp.concat(self.engine.xp.broadcast_arrays(*columns), axis=1)

    def _sort_points(self, x: Array, mask: Array, counts: Array, frames: Array) -> CurvePoints:
        """Return the points `x` with their order. A `mask` with no rows selects all of them."""
        row_count, width = max(len(x), len(frames)), x.shape[1] // self.predictor_count
        keys = self.engine.arrays.empty(row_count, width)
        arguments = {"x": x, "observed_mask": mask, "frames": frames, "keys": keys}
        self.launch(
            "compute_curve_keys_kernel", row_count * ceil_div(width, WARP_SIZE), **arguments
        )
        return CurvePoints(x, keys, self.engine.rows.argsort(keys), counts)

    def _build_tree(self) -> dict[str, object]:
        """Return the fields of `SurfaceTree` for all rows, as arguments of a kernel."""
        node_counts = [ceil_div(self.leaf_count, WARP_SIZE)]  # at each depth above the leaves
        while node_counts[0] > 1:
            node_counts.insert(0, ceil_div(node_counts[0], WARP_SIZE))
        first_nodes = [WARP_SIZE**depth // (WARP_SIZE - 1) for depth in range(len(node_counts))]
        points, arrays = self.points, self.engine.arrays
        row_count, leaf_size = len(points.order), self.predictor_count * WARP_SIZE
        boxes = arrays.empty(row_count, (first_nodes[-1] + node_counts[-1]) * 2 * leaf_size)
        leaf_x = arrays.empty(row_count, self.leaf_count * leaf_size)
        tree = {"leaf_x": leaf_x, "boxes": boxes, "first_leaf_parent": first_nodes[-1]}
        padded_leaf_count = node_counts[-1] * WARP_SIZE
        self.launch(
            "build_leaves_kernel",
            row_count * padded_leaf_count,
            x=points.x,
            order=points.order,
            point_counts=points.counts,
            leaf_count=padded_leaf_count,
            **tree,
        )
        for depth in range(len(node_counts) - 1, 0, -1):
            level = {"first_node": first_nodes[depth], "node_count": node_counts[depth]}
            warp_count = row_count * node_counts[depth - 1] * WARP_SIZE
            self.launch("merge_boxes_kernel", warp_count, boxes=boxes, **level)
        return tree
