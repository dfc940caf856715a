"""The launch of the pass over series on a regular grid; see `Engine.smooth_grid`."""

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .. import tuning
from ..array_factory import ArrayFactory
from ..grid_windows import GridWindows
from .kernels import grid_pass
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec

MAX_BLOCK_SIZE = 1024

# The register limit admits the largest block.
GRID_PASS_MODULE = ModuleSpec(("grid_pass_kernel",), source_modules=(grid_pass,), max_registers=64)


def _compute_shared_bytes(slot_count: int) -> int:
    """Return an upper bound on the bytes of the float64 records and fits of `slot_count` slots."""
    return 8 * (grid_pass.POINT_RECORD_SIZE + 1) * slot_count


def supports_grid_pass(launcher: CudaLauncher, slot_count: int, max_neighbors: int) -> bool:
    fits_in_shared_memory = _compute_shared_bytes(slot_count) <= launcher.gpu.max_shared_bytes
    return fits_in_shared_memory and max_neighbors <= tuning.MAX_GRID_PASS_NEIGHBORS


def launch_grid_pass(
    launcher: CudaLauncher,
    arrays: ArrayFactory,
    windows: GridWindows,
    w: Array | None,
    y: Array,
    baseline: Array | None,
) -> Array:
    points, knots, neighbor_counts, min_x_stds, degree, period, margin = windows
    out = arrays.empty(len(y), y.shape[1] + 2 * margin * period)
    slot_count = period * knots.values.shape[1]
    warp_count = ceil_div(slot_count, tuning.GRID_PASS_SLOTS_PER_THREAD * WARP_SIZE)
    block_size = min(warp_count * WARP_SIZE, MAX_BLOCK_SIZE)
    launcher.launch_grid(
        GRID_PASS_MODULE,
        "grid_pass_kernel",
        (len(y), block_size, _compute_shared_bytes(slot_count)),
        x=points.values,
        point_counts=points.point_count,
        knot_x=knots.values,
        knot_counts=knots.point_count,
        neighbor_counts=neighbor_counts,
        min_x_stds=min_x_stds,
        degree=degree,
        period=period,
        margin=margin,
        w=out[:0] if w is None else w,
        y=y,
        baseline=out[:0] if baseline is None else baseline,
        out=out,
    )
    return out
