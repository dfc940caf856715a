"""The modules and launches of the kernels that hold a whole series in shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from .. import tuning
from ..formulas.local_fit import PassSpec
from ..kernels.records import compute_record_layout
from .device import CudaDevice
from .kernels import (
    series_fit,
    series_input,
    series_iteration,
    series_memory,
    series_pass,
    series_smooth,
    series_windows,
    window_sums,
)
from .kernels.intrinsics import WARP_SIZE
from .kernels.series_memory import MemorySizes, plan_memory
from .launcher import CudaLauncher
from .modules import ModuleSpec

SOURCE_MODULES = (
    *(series_memory, series_windows, window_sums, series_pass),
    *(series_smooth, series_input, series_iteration, series_fit),
)
MAX_GROUP_SIZE = 256  # a block of this size can have 255 registers for each thread
MAX_SERIES_POINTS = 2**13  # which keeps the int16 indices in range, and a thread's run short
GROUP_SIZES = (4, 8, 16, *range(WARP_SIZE, MAX_GROUP_SIZE + 1, WARP_SIZE))
RUN_OVERHEAD = 1.5  # the fixed work of a thread in a pass, in targets


class SeriesShape(NamedTuple):
    row_count: int
    capacity: int  # the points of a series, or its targets if they are more
    has_targets: bool  # other than the points
    max_neighbors: float


@functools.cache
def get_record_length(pass_spec: PassSpec) -> int:
    return compute_record_layout(pass_spec)["ABS_SUM_OFFSET"] + 1


@functools.cache
def make_series_module(
    name: str, dtype: str, pass_spec: PassSpec, uses_running_sums: bool
) -> ModuleSpec:
    """Return the module of the kernel `name`, with the lowest register limit that suits it."""
    is_large, sum_count = pass_spec.degree == 2, get_record_length(pass_spec) - 1
    if uses_running_sums:
        max_registers = 255 if is_large and dtype == "float64" else 168
    else:
        max_registers = 168 if is_large else 128
    return ModuleSpec(
        (name,),
        dtype,
        pass_spec=pass_spec,
        source_modules=SOURCE_MODULES,
        extra_constants=(("USES_RUNNING_SUMS", uses_running_sums), ("POWER_SUM_COUNT", sum_count)),
        max_registers=max_registers,
        unrolls_loops=False,
    )


@functools.lru_cache(256)
def select_group_size(width: int, max_length: int, uses_running_sums: bool) -> int:
    """Return the cheapest group size in which a thread has up to `max_length` points."""

    def estimate_cost(size: int) -> tuple[int, float]:
        length = ceil_div(width, size) | uses_running_sums
        return max(length, max_length), size * (length + RUN_OVERHEAD)

    return min(GROUP_SIZES, key=estimate_cost)


def fits_in_shared_memory(
    gpu: CudaDevice, pass_spec: PassSpec, capacity: int, has_targets: bool
) -> bool:
    """Return whether the kernels support `pass_spec`, for a series of `capacity` points."""
    if not pass_spec.is_polynomial or pass_spec.is_causal or pass_spec.is_variance:
        return False
    byte_count = max(
        plan_memory(MemorySizes(capacity, 1 + has_targets, MAX_GROUP_SIZE, length, 8)).byte_count
        for length in (0, get_record_length(pass_spec))
    )
    return capacity <= MAX_SERIES_POINTS and byte_count <= gpu.max_shared_bytes


def launch_series_kernel(
    launcher: CudaLauncher,
    name: str,
    dtype: np.dtype,
    pass_spec: PassSpec,
    shape: SeriesShape,
    arguments: dict[str, object],
) -> None:
    """Launch the kernel `name`. A few series get more threads each, to fill the GPU."""
    gpu, (row_count, capacity, has_targets, max_neighbors) = launcher.gpu, shape
    max_length, record_length = tuning.MAX_DIRECT_POINTS_PER_THREAD, 0
    if max_neighbors > tuning.MAX_NEIGHBORS_FOR_DIRECT_SUMS:
        max_length, record_length = tuning.MAX_RUN_LENGTH, get_record_length(pass_spec)
    thread_count = MAX_GROUP_SIZE * gpu.multiprocessor_count
    max_length = min(ceil_div(row_count * capacity, thread_count), max_length)
    size = select_group_size(capacity, max_length, record_length > 0)
    sizes = MemorySizes(capacity, 1 + has_targets, size, record_length, dtype.itemsize)
    byte_count = plan_memory(sizes).byte_count
    group_count = 1 if size > WARP_SIZE else tuning.SERIES_BLOCK_SIZE // size
    group_count = min(group_count, gpu.max_shared_bytes // byte_count)
    max_tile_radii = tuning.MAX_TILE_RADII[dtype.name, "fit"][pass_spec.degree]
    launcher.launch_grid(
        make_series_module(name, dtype.name, pass_spec, record_length > 0),
        name,
        (ceil_div(row_count, group_count), group_count * size, group_count * byte_count),
        group_size=size,
        record_length=record_length,
        tile_ratio=tuning.TILE_RATIO_PER_RADIUS * max_tile_radii,
        max_direct_points=tuning.MAX_NEIGHBORS_FOR_DIRECT_SUMS * 3 // 4,
        **arguments,
    )
