"""Windows on a GPU: the launches of the window search and of the weighted passes."""

from typing import Any

import numpy as np

from ..._lib.caching import IdentityCache, cached
from ..._lib.typing import Array
from .. import tuning
from ..base import Adjoint, Engine, ReferenceScales, Windows
from ..formulas.local_fit import SUPPORT_EDGE, PassSpec
from ..geometry import WindowInputs
from ..kernels.records import compute_record_layout
from . import modules
from .adjoint import CudaAdjoint
from .banded import ProductKind, SmootherMatrix, build_smoother_matrix, select_product
from .kernels.moment_tree import count_nodes_below, get_log2_node_size
from .launch_config import compute_launch_config
from .launcher import CudaLauncher
from .retry import RetryPolicy
from .series_launch import SeriesShape, fits_in_shared_memory, launch_series_kernel


class CudaWindows(Windows):
    """The windows of M targets over N points. The inputs are (B, N), and the results (B, M)."""

    def __init__(
        self,
        engine: Engine,
        launcher: CudaLauncher,
        retry_policy: RetryPolicy,
        inputs: WindowInputs,
    ) -> None:
        points, targets, span, spec = inputs
        self.engine, self.launcher, self.retry_policy = engine, launcher, retry_policy
        self.pass_spec, self.max_neighbors = spec, span.max_points
        self._inputs, self._matrix_cache = inputs, IdentityCache()
        self.point_arguments = {"x": points.values, "point_counts": points.point_count}
        self._row_count = max(len(points.values), len(targets.values), len(span.values))

    @property
    def radius(self) -> Array:  # type: ignore[override]
        return self.pass_arguments["radii"]

    @cached
    def pass_arguments(self) -> dict[str, Any]:
        """The result of the window search, which a pass in shared memory does not need."""
        (points, targets, span, spec), empty = self._inputs, self.engine.arrays.empty
        row_count, width = self._row_count, targets.values.shape[1]
        arrays: dict[str, Any] = {
            "x": points.values,
            "target_x": targets.values,
            "target_counts": targets.point_count,
            "is_fixed_radius": span.is_fixed,
            "radii": empty(row_count, width, np.float64),
            "inverse_radii": empty(row_count, width, np.float64),
            "bounds": empty(row_count, 3 * width, np.int32),
        }
        support_radius = SUPPORT_EDGE if spec.is_polynomial else spec.constants["SUPPORT_RADIUS"]
        module = modules.CAUSAL_SEARCH_MODULE if spec.is_causal else modules.FLOAT64_ROW_MODULE
        arguments = (
            arrays | self.point_arguments | {"spans": span.values, "support": support_radius}
        )
        self.launcher.launch(module, "find_windows_kernel", row_count * width, **arguments)
        if self.engine.uses_float32:
            inverse_radii64 = arrays["inverse_radii"]
            pairs, inverse_radii = self._split_float_float(targets.values, inverse_radii64)
            arrays |= {"x": pairs, "target_x": pairs, "inverse_radii": inverse_radii}
            if targets is not points or row_count != len(points.values):
                arrays["x"], _ = self._split_float_float(points.values, inverse_radii64[:0])
        return arrays

    def _split_float_float(self, coordinates: Array, inverse_radii: Array) -> tuple[Array, Array]:
        """Return `coordinates` as float32 pairs, and `inverse_radii`, if any, in their unit."""
        row_count, width = len(inverse_radii) or len(coordinates), coordinates.shape[1]
        pairs = self.engine.arrays.empty(row_count, 2 * width)
        inverse_radii32 = self.engine.arrays.empty(len(inverse_radii), width)
        self.launcher.launch(
            modules.FLOAT64_ROW_MODULE,
            "split_float_float_kernel",
            row_count * width,
            **self.point_arguments,
            coordinates=coordinates,
            inverse_radii=inverse_radii,
            pairs=pairs,
            inverse_radii32=inverse_radii32,
        )
        return pairs, inverse_radii32

    def _build_moment_tree(
        self, module: modules.ModuleSpec, row_count: int, level_count: int, w: Array, y: Array
    ) -> Array:
        """Return the nodes of `kernels.moment_tree`, in one row for each series."""
        width, stride = w.shape[1], compute_record_layout(module.pass_spec)["RECORD_STRIDE"]
        tree = self.engine.arrays.empty(row_count, count_nodes_below(level_count, width) * stride)
        arrays = dict(self.point_arguments, x=self.pass_arguments["x"], w=w, y=y, tree=tree)
        for level in range(level_count):
            thread_count = row_count * (width >> get_log2_node_size(level))
            self.launcher.launch(
                module, "build_tree_level_kernel", thread_count, level=level, **arrays
            )
        return tree

    def _select_product(self, w: Array, y: Array) -> ProductKind | None:
        if self._row_count > 1 or len(w) > 1:
            return None
        shape = len(y), self._inputs.targets.values.shape[1], y.shape[1]
        return select_product(self.launcher, self.pass_spec, shape, self.max_neighbors)

    def _get_matrix(self, w: Array, derivative: int, is_variance: bool) -> SmootherMatrix:
        """Return the smoother matrix, which is cached while `w` is the same object."""
        arguments = self.engine, self.launcher, self._inputs, self.pass_arguments, w
        key = derivative, is_variance
        return self._matrix_cache.get_or_compute(
            w, lambda: build_smoother_matrix(*arguments, *key), key
        )

    def smooth_uncentered(self, w: Array, y: Array) -> Array | None:
        if self._select_product(w, y) != "banded":
            return None
        return self._get_matrix(w, 0, False).multiply_band(self.launcher, y, True, None)

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales | None,  # None selects the variance pass
        derivative: int = 0,
        needs_influence: bool = False,
        previous_fit: Array | None = None,
    ) -> tuple[Array, Array]:
        """Run `Windows.smooth`, in which a window with no weight takes `previous_fit` if given.

        If `scales` is None, `y` holds variances and the result is that of `compute_variance`.
        """
        engine, dtype = self.engine, self.engine.value_dtype.name
        engine.cancellation.raise_if_cancelled()
        if product_kind := self._select_product(w, y):
            matrix = self._get_matrix(w, derivative, is_variance=scales is None)
            if product_kind == "dense":
                return engine.rows.fill_nan(y @ matrix.entries.T, previous_fit), matrix.influences
            return matrix.multiply_band(self.launcher, y, False, previous_fit), matrix.influences
        row_count, width = (
            max(self._row_count, len(w), len(y)),
            self._inputs.targets.values.shape[1],
        )
        spec = self.pass_spec._replace(is_variance=scales is None)
        empty_array, out = engine.arrays.empty(0, 1), engine.arrays.empty(row_count, width)
        influences = engine.arrays.empty(row_count * needs_influence, width)
        retry_mask = self.retry_policy.merged_mask
        is_broadcast = engine.uses_float32 and row_count < len(retry_mask)  # one row for all series
        if is_broadcast:
            retry_mask = engine.xp.zeros((1, 1), dtype=bool)
        arguments = {
            "w": w,
            "y": y,
            "y_scales": scales.y_scale if scales else empty_array,
            "typical_weights": scales.typical_weight
            if scales and engine.uses_float32
            else empty_array,
            "derivative": derivative,
            "previous_fit": empty_array if previous_fit is None else previous_fit,
            "out": out,
            "influences": influences,
            "retry_mask": retry_mask,
        }
        shape = self._get_series_shape(row_count, y.shape[1])
        is_wide = self.max_neighbors > tuning.MAX_NEIGHBORS_FOR_DIRECT_SUMS
        if is_wide and fits_in_shared_memory(
            self.launcher.gpu, spec, shape.capacity, shape.has_targets
        ):
            self._launch_series_pass(spec, shape, arguments)
        else:
            self._launch_pass(spec, dtype, self.pass_arguments | arguments)
        if is_broadcast:
            self.retry_policy.flag_for_retry(retry_mask)
        return out, influences

    def _get_series_shape(self, row_count: int, point_count: int) -> SeriesShape:
        points, targets, *_ = self._inputs
        capacity = max(point_count, targets.values.shape[1])
        return SeriesShape(row_count, capacity, targets is not points, self.max_neighbors)

    def _launch_series_pass(
        self, spec: PassSpec, shape: SeriesShape, arguments: dict[str, Any]
    ) -> None:
        """Launch the pass in shared memory, with the `arguments` that do not describe windows."""
        _, targets, span, _ = self._inputs
        arguments |= self.point_arguments | {
            "target_x": targets.values if shape.has_targets else targets.values[:0],
            "target_counts": targets.point_count,
            "spans": span.values,
            "is_fixed_radius": span.is_fixed,
            "support": SUPPORT_EDGE,
        }
        name, dtype = "smooth_series_kernel", self.engine.value_dtype
        launch_series_kernel(self.launcher, name, dtype, spec, shape, arguments)

    def _launch_pass(self, spec: PassSpec, dtype: str, arguments: dict[str, Any]) -> None:
        """Launch the pass `spec`, whose `arguments` are those of `direct_pass_kernel`."""
        w, y, out = arguments["w"], arguments["y"], arguments["out"]
        row_count, width = out.shape
        multiprocessor_count = self.launcher.gpu.multiprocessor_count
        config = compute_launch_config(
            out.shape, self.max_neighbors, spec, dtype, multiprocessor_count
        )
        if config is None:
            module = modules.make_pass_module(dtype, spec, is_tiled=False, use_tree=False)
            self.launcher.launch(module, "direct_pass_kernel", row_count * width, **arguments)
        else:
            module = modules.make_pass_module(dtype, spec, True, use_tree=config.level_count > 0)
            tree = self._build_moment_tree(module, row_count, config.level_count, w, y)
            arguments |= config._asdict() | {"fit_cost": tuning.TILE_FIT_COST, "tree": tree}
            del arguments["grid"]  # every other field is a parameter of the kernel
            self.launcher.launch_grid(module, "tiled_pass_kernel", config.grid, **arguments)

    def smooth_with_fallback(
        self,
        y: Array,
        scales: ReferenceScales,
        derivative: int,
        w: Array,
        fallback_values: Array | None,
    ) -> Array:
        return self.smooth(w, y, scales, derivative, previous_fit=fallback_values)[0]

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        return self.smooth(w, variances, None, derivative)[0]

    def make_adjoint(self, inputs: WindowInputs) -> Adjoint:
        return CudaAdjoint(self, inputs, self.launcher)
