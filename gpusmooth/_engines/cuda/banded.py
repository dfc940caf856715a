"""The pass over shared windows and shared weights, as a product with the smoother matrix.

The matrix is stored whole, so the host need not know the width of its band. A narrow band is
multiplied by `kernels.banded_product`, and a wide one by cuBLAS, which uses the tensor cores.
"""

import functools
from typing import Any, Literal, NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .. import tuning
from ..base import Engine
from ..formulas.local_fit import PassSpec
from ..geometry import WindowInputs
from .kernels import banded_product, smoother_matrix
from .kernels.banded_product import TILE_SERIES, TILE_TARGETS
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec

# The matrix may have this many entries, or a quarter as many as the series have points.
MIN_MATRIX_CAPACITY = 2**21

ProductKind = Literal["banded", "dense"]


def select_product(
    launcher: CudaLauncher, spec: PassSpec, shape: tuple[int, int, int], max_neighbors: float
) -> ProductKind | None:
    """Return the fastest product for `shape` (B, M, N), or None if an ordinary pass is faster."""
    row_count, target_count, point_count = shape
    band_width = min(point_count, int(spec.constants["SUPPORT_RADIUS"]) * max_neighbors)
    max_entries = max(MIN_MATRIX_CAPACITY, row_count * point_count // 4)
    # Building the matrix costs about as much as the pass of `band_width` / 2 series.
    if row_count < max(TILE_SERIES, band_width / 2) or target_count * point_count > max_entries:
        return None
    is_fast_in_float64 = launcher.gpu.float64_slowdown < tuning.MIN_SLOWDOWN_FOR_FLOAT32
    is_wide = band_width > min(
        max(tuning.DENSE_COST_RATIO * point_count, TILE_SERIES), tuning.MAX_BAND_WIDTH
    )
    if is_wide and is_fast_in_float64 and point_count <= tuning.MAX_DENSE_WIDTH:
        return "dense"
    return "banded" if band_width <= tuning.MAX_BAND_WIDTH else None


@functools.cache
def make_matrix_module(spec: PassSpec) -> ModuleSpec:
    """Return the module that builds the matrix. The windows' bounds already reflect `is_causal`."""
    spec, names = spec._replace(is_causal=False), ("build_smoother_matrix_kernel",)
    return ModuleSpec(names, pass_spec=spec, source_modules=(smoother_matrix,))


@functools.cache
def make_product_module(dtype: str) -> ModuleSpec:
    names = ("banded_product_kernel",)
    return ModuleSpec(names, dtype, source_modules=(banded_product,), max_registers=168)


class SmootherMatrix(NamedTuple):
    """The outputs of `build_smoother_matrix_kernel` in `value_dtype`, and the windows' bounds."""

    entries: Array
    influences: Array
    bounds: Array

    def multiply_band(
        self, launcher: CudaLauncher, y: Array, needs_centering: bool, previous_fit: Array | None
    ) -> Array:
        """Return the output of `banded_product_kernel`."""
        empty, dtype, target_count = launcher.gpu.cupy.empty, self.entries.dtype, len(self.entries)
        out = empty((len(y), target_count), dtype)
        block_count = ceil_div(len(y), TILE_SERIES) * ceil_div(target_count, TILE_TARGETS)
        launcher.launch_grid(
            make_product_module(dtype.name),
            "banded_product_kernel",
            (block_count, TILE_SERIES, 0),
            matrix=self.entries,
            bounds=self.bounds,
            y=y,
            needs_centering=needs_centering,
            previous_fit=empty((0, 1), dtype) if previous_fit is None else previous_fit,
            out=out,
        )
        return out


def build_smoother_matrix(
    engine: Engine,
    launcher: CudaLauncher,
    inputs: WindowInputs,
    search_results: dict[str, Any],
    w: Array,
    derivative: int,
    is_variance: bool,
) -> SmootherMatrix:
    """Return the matrix of the windows that have the "radii" and "bounds" in `search_results`."""
    (points, targets, span, spec), bounds = inputs, search_results["bounds"]
    target_count = targets.values.shape[1]
    entries = engine.arrays.empty(target_count, points.values.shape[1], np.float64)
    influences = engine.arrays.empty(1, target_count, np.float64)
    launcher.launch(
        make_matrix_module(spec),
        "build_smoother_matrix_kernel",
        target_count * WARP_SIZE,
        x=points.values,
        target_x=targets.values,
        target_counts=targets.point_count,
        radii=search_results["radii"],
        bounds=bounds,
        is_fixed_radius=span.is_fixed,
        w=w,
        derivative=derivative,
        is_variance=is_variance,
        matrix=entries,
        influences=influences,
    )
    if engine.uses_float32:
        entries, influences = (engine.xp.astype(a, np.float32) for a in (entries, influences))
    return SmootherMatrix(entries, influences, bounds)
