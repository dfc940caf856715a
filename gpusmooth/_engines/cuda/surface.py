"""The GPU's compiled engine for surfaces, which visits only the points near each target."""

import functools
import math
from typing import Self

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .. import tuning
from ..base import Engine, ReferenceScales, Windows
from ..formulas.local_fit import PassSpec
from ..kernels import surface as shared_surface
from ..surface import PointCloud, make_index_tables, make_monomial_table, make_surface_sizes
from .engine import CudaMatrixEngine
from .kernels import surface_pass, surface_tree
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec
from .surface_index import SurfaceIndex, launch_warps


@functools.cache
def make_surface_pass_module(predictor_count: int, pass_spec: PassSpec) -> ModuleSpec:
    return ModuleSpec(
        ("gather_leaf_values_kernel", "surface_pass_kernel"),
        pass_spec=pass_spec,
        source_modules=(shared_surface, surface_tree, surface_pass),
        extra_constants=tuple(make_surface_sizes(predictor_count, pass_spec).items()),
        max_registers=255,
        index_tables=tuple(make_index_tables(predictor_count, pass_spec.degree).items()),
    )


class CudaSurfaceEngine(CudaMatrixEngine):
    """The engine for several predictors. It uses the matrix where that is faster."""

    series_count = 0  # in the current attempt

    def make_attempt(self, row_count: int, is_first: bool) -> Self:
        engine = super().make_attempt(row_count, is_first)
        engine.series_count = row_count
        return engine

    def _is_matrix_faster(self, cloud: PointCloud, pass_spec: PassSpec) -> bool:
        predictor_count, span = len(cloud.x), cloud.span
        monomial_count = math.comb(predictor_count + 2 * pass_spec.degree, predictor_count)
        if (
            predictor_count > tuning.MAX_TREE_PREDICTORS
            or monomial_count > tuning.MAX_TREE_MONOMIALS
        ):
            return True
        arrays = *cloud.x, *cloud.targets, cloud.observed_mask, span.values
        if span.is_fixed or any(len(array) > 1 for array in arrays):
            return False  # the host does not know the size of a window with a fixed radius
        point_count, target_count = cloud.x[0].shape[1], (cloud.targets or cloud.x)[0].shape[1]
        support_volume = pass_spec.constants["SUPPORT_RADIUS"] ** predictor_count
        neighbor_count = min(span.max_points * support_volume, point_count)
        pair_count = self.series_count * target_count * neighbor_count
        return (
            self.series_count >= tuning.MIN_SURFACES_FOR_GPU_MATRIX
            and neighbor_count >= tuning.MIN_SURFACE_FRAC_FOR_GPU_MATRIX * point_count
            and pair_count >= tuning.MIN_SURFACE_PAIRS_FOR_GPU_MATRIX
        )

    def find_surface_windows(self, cloud: PointCloud, pass_spec: PassSpec) -> Windows:
        if self._is_matrix_faster(cloud, pass_spec):
            return super().find_surface_windows(cloud, pass_spec)
        return CudaTreeWindows(self, self.launcher, cloud, pass_spec)


class CudaTreeWindows(Windows):
    """Windows whose memory is proportional to the points and targets, regardless of the span."""

    def __init__(
        self, engine: Engine, launcher: CudaLauncher, cloud: PointCloud, pass_spec: PassSpec
    ) -> None:
        self.engine, self.launcher, self.pass_spec = engine, launcher, pass_spec
        self.index = index = SurfaceIndex(engine, launcher, cloud)
        points, targets, span = index.points, index.targets, cloud.span
        self.shape = max(len(targets.order), len(span.values)), targets.order.shape[1]
        if span.is_fixed:
            self.distances = {"radii": span.values, "nearest_distances": engine.arrays.empty(0, 1)}
            return
        names = "radii", "nearest_distances"
        self.distances = {name: engine.arrays.empty(*self.shape) for name in names}
        warp_count, run_length = self._plan_runs(*self.shape)
        index.launch(
            "find_surface_radii_kernel",
            warp_count,
            run_length=run_length,
            keys=points.keys,
            order=points.order,
            point_counts=points.counts,
            target_keys=targets.keys,
            neighbor_counts=span.values,
            radius_factors=cloud.radius_factor,
            **index.arguments,
            **self.distances,
        )

    def _plan_runs(self, row_count: int, width: int) -> tuple[int, int]:
        """Return the number of warps, and the number of consecutive targets that each takes."""
        min_warp_count = (
            self.launcher.gpu.multiprocessor_count * tuning.SURFACE_WARPS_PER_MULTIPROCESSOR
        )
        run_length = min(ceil_div(row_count * width, min_warp_count), WARP_SIZE)
        return row_count * ceil_div(width, run_length), run_length

    def _run_pass(
        self,
        w: Array,
        y: Array,
        pass_spec: PassSpec,
        needs_influence: bool = False,
        previous_fit: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the values and the influences. A window with no weight takes `previous_fit`."""
        self.engine.cancellation.raise_if_cancelled()
        arrays, index, points = self.engine.arrays, self.index, self.index.points
        module = make_surface_pass_module(index.predictor_count, pass_spec)
        launch = functools.partial(launch_warps, self.launcher, module)
        value_row_count = max(len(points.order), len(w), len(y))
        leaf_values = arrays.empty(value_row_count, index.leaf_count * 2 * WARP_SIZE)
        launch(
            "gather_leaf_values_kernel",
            value_row_count * index.leaf_count,
            w=w,
            y=y,
            order=points.order,
            point_counts=points.counts,
            leaf_values=leaf_values,
        )
        row_count, width = max(value_row_count, self.shape[0]), self.shape[1]
        out = arrays.empty(row_count, width)
        influences = arrays.empty(row_count * needs_influence, width)
        warp_count, run_length = self._plan_runs(row_count, width)
        launch(
            "surface_pass_kernel",
            warp_count,
            run_length=run_length,
            leaf_values=leaf_values,
            term_count=make_monomial_table(index.predictor_count, pass_spec.degree).term_count,
            previous_fit=arrays.empty(0, 1) if previous_fit is None else previous_fit,
            out=out,
            influences=influences,
            **index.arguments,
            **self.distances,
        )
        return out, influences

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        assert not derivative
        return self._run_pass(w, y, self.pass_spec, needs_influence)

    def smooth_with_fallback(
        self,
        y: Array,
        scales: ReferenceScales,
        derivative: int,
        w: Array,
        fallback_values: Array | None,
    ) -> Array:
        assert not derivative
        return self._run_pass(w, y, self.pass_spec, previous_fit=fallback_values)[0]

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        assert not derivative
        return self._run_pass(w, variances, self.pass_spec._replace(is_variance=True))[0]
