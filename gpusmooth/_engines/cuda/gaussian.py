"""Windows of the Gaussian kernel on a GPU: the launches of its pass and of its moment tree."""

import functools
from typing import Any

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .. import tuning
from ..formulas.local_fit import GAUSSIAN_CUTOFF, PassSpec
from ..kernels import node_sums
from .kernels import gaussian_grid, gaussian_pass, gaussian_tree
from .kernels.intrinsics import WARP_SIZE
from .modules import ModuleSpec
from .windows import CudaWindows

_RUN_GROUP_SIZE = 8  # threads that spread the points of one run of grid nodes
_LOG2_LEAF_SIZE, _LOG2_FANOUT = 6, 2
_NODE_POWER_COUNTS = {"float64": 24, "float32": 16}
# The grid is coarser in float32. Its error bound has the extent of that of direct sums.
_FLOAT32_GRID_CONSTANTS = {
    "SPREAD_SIGMA": 1.49,
    "GRID_CUTOFF": 6.2,
    "RUN_LENGTH": 8,
    "GRID_SIZE": 128,
    "ERROR_BOUND_EXTENT": 1.0,
}


def _make_tree_constants(dtype: str) -> dict[str, int]:
    """Return the constants of `kernels.moment_tree` and `records` for the Gaussian's tree."""
    power_count = _NODE_POWER_COUNTS[dtype]
    return {
        "LOG2_LEAF_SIZE": _LOG2_LEAF_SIZE,
        "LOG2_FANOUT": _LOG2_FANOUT,
        "W_POWER_COUNT": power_count,
        "Y_POWER_COUNT": power_count,
        "ABS_SUM_OFFSET": 2 * power_count,
        "RECORD_STRIDE": 2 * power_count + 1,
    }


@functools.cache
def make_gaussian_tree_module(dtype: str) -> ModuleSpec:
    """Return the module that builds the tree for every degree, and for the variance pass."""
    constants = tuple(_make_tree_constants(dtype).items())
    return ModuleSpec(
        ("build_tree_level_kernel",), dtype, 1, extra_constants=constants, max_registers=168
    )


@functools.cache
def make_gaussian_pass_module(dtype: str, pass_spec: PassSpec, use_tree: bool) -> ModuleSpec:
    """Return the module of a pass, in which `is_causal` is a run-time argument."""
    constants = {**_make_tree_constants(dtype), "USE_MOMENT_TREE": use_tree}
    return ModuleSpec(
        ("gaussian_pass_kernel",),
        dtype,
        _RUN_GROUP_SIZE,
        pass_spec._replace(is_causal=False),
        (node_sums, gaussian_tree, gaussian_grid, gaussian_pass),
        tuple((constants | (_FLOAT32_GRID_CONSTANTS if dtype == "float32" else {})).items()),
        max_registers=255 if use_tree else 168,
    )


def compute_targets_per_block(row_count: int, width: int, multiprocessor_count: int) -> int:
    """Return the largest target count per one-warp block at which the blocks occupy the GPU."""
    length = row_count * width // (multiprocessor_count * tuning.GAUSSIAN_BLOCKS_PER_MULTIPROCESSOR)
    length = min(max(length, tuning.MIN_GAUSSIAN_BLOCK_TARGETS), tuning.MAX_GAUSSIAN_BLOCK_TARGETS)
    return ceil_div(width, ceil_div(width, length) * WARP_SIZE) * WARP_SIZE


class GaussianWindows(CudaWindows):
    """The windows of the Gaussian kernel, whose pass is `kernels.gaussian_pass`."""

    def _build_gaussian_tree(self, row_count: int, level_count: int, w: Array, y: Array) -> Array:
        """Return the nodes of `level_count` levels, in one row for each series."""
        dtype = self.engine.value_dtype.name
        node_counts = [w.shape[1] >> _LOG2_LEAF_SIZE + _LOG2_FANOUT * i for i in range(level_count)]
        stride = _make_tree_constants(dtype)["RECORD_STRIDE"]
        tree = self.engine.arrays.empty(row_count, sum(node_counts) * stride)
        arrays = dict(self.point_arguments, x=self.pass_arguments["x"], w=w, y=y, tree=tree)
        module, name = make_gaussian_tree_module(dtype), "build_tree_level_kernel"
        for level, node_count in enumerate(node_counts):
            self.launcher.launch(module, name, row_count * node_count, level=level, **arrays)
        return tree

    def _launch_pass(self, spec: PassSpec, dtype: str, arguments: dict[str, Any]) -> None:
        w, y, (row_count, width) = arguments["w"], arguments["y"], arguments["out"].shape
        window_size = min(w.shape[1], GAUSSIAN_CUTOFF * self.max_neighbors)  # for evenly spaced x
        if window_size < tuning.MIN_POINTS_FOR_GAUSSIAN_GRID:
            super()._launch_pass(spec, dtype, arguments)
            return
        level_count = int(window_size >= tuning.MIN_POINTS_FOR_GAUSSIAN_TREE)
        while level_count and window_size >= 8 << _LOG2_LEAF_SIZE + _LOG2_FANOUT * level_count:
            level_count += 1
        length = compute_targets_per_block(row_count, width, self.launcher.gpu.multiprocessor_count)
        self.launcher.launch_grid(
            make_gaussian_pass_module(dtype, spec, level_count > 0),
            "gaussian_pass_kernel",
            (row_count * ceil_div(width, length), WARP_SIZE, 0),
            targets_per_block=length,
            min_grid_points=tuning.MIN_POINTS_FOR_GAUSSIAN_GRID,
            is_causal=spec.is_causal,
            point_counts=self.point_arguments["point_counts"],
            tree=self._build_gaussian_tree(row_count, level_count, w, y),
            level_count=level_count,
            **arguments,
        )
