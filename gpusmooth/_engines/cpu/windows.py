"""Windows on the CPU, which allocate the arrays of the window search and the passes.

The weights `w` and the values `y` are (B, N) or (1, N), and the results are (B, M).
"""

from typing import Any, NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.caching import IdentityCache, cached
from ..._lib.typing import Array
from .. import tuning
from ..adjoint_arguments import build_adjoint_arguments
from ..base import Adjoint, Engine, IterationResult, LocalFits, ReferenceScales, Windows
from ..formulas.local_fit import PassSpec
from ..geometry import WindowInputs
from ..kernels.intrinsics import LANES
from ..kernels.records import compute_record_layout
from .compile import KernelKey
from .kernels.gauss_transform import NODE_STRIDE
from .kernels.groups import BOUNDS_PER_GROUP, WindowArrays
from .kernels.moment_tree import LEAF_SIZE
from .kernels.robust_iteration import get_fit_row_index
from .launcher import CpuLauncher, freeze_record

_PASS_KERNEL = "weighted_pass_kernel"
_EMPTY_ARRAY, _ZERO_SCALE = np.empty((1, 0)), np.zeros((1, 1))
_NO_ITERATION_ARGUMENTS = {  # for a single pass, without robustness iterations
    "iteration_count": 0,
    "point_counts": np.zeros((1, 1), np.int64),
    "zero_thresholds": _EMPTY_ARRAY,
    "robust_weights": _EMPTY_ARRAY,
    "residual_scales": _EMPTY_ARRAY,
}


class CpuContext(NamedTuple):
    engine: Engine  # the base type, so that this module does not depend on `CpuEngine`
    launcher: CpuLauncher
    uses_running_sums: bool


def search_windows(context: CpuContext, inputs: WindowInputs) -> WindowArrays:
    """Return the radius of each target's window, and the index bounds of each group of targets."""
    points, targets, span, pass_spec = inputs
    series_count = max(len(points.values), len(targets.values), len(span.values))
    width = targets.values.shape[1]
    radii = np.empty((series_count, width))
    bounds = np.empty((series_count, ceil_div(width, LANES) * BOUNDS_PER_GROUP), np.int32)
    arrays = WindowArrays(
        points.values, targets.values, targets.point_count, radii, bounds, span.is_fixed
    )
    item_count, segment_length = context.launcher.plan_segments(series_count, width)
    context.launcher.launch(
        KernelKey("find_windows_kernel", PassSpec(pass_spec.kernel, is_causal=pass_spec.is_causal)),
        item_count,
        segment_length=segment_length,
        point_counts=points.point_count,
        spans=span.values,
        needs_interiors=context.uses_running_sums,
        **arrays._asdict(),
    )
    return arrays


def make_windows(
    context: CpuContext, arrays: WindowArrays, point_counts: Array, pass_spec: PassSpec
) -> "CpuWindows":
    """Wrap the `arrays` of `search_windows`, with weight caching if all series share them."""
    windows_class = WeightCachingWindows if len(arrays.radii) == 1 else CpuWindows
    return windows_class(context, arrays, point_counts, pass_spec)


def build_unmerged_windows(context: CpuContext, inputs: WindowInputs) -> "CpuWindows":
    """Search and return windows in which points with equal x remain separate points."""
    arrays = search_windows(context, inputs)
    return make_windows(context, arrays, inputs.points.point_count, inputs.pass_spec)


class CpuWindows(Windows):
    def __init__(
        self, context: CpuContext, arrays: WindowArrays, point_counts: Array, pass_spec: PassSpec
    ) -> None:
        self.engine, self.launcher, self.uses_running_sums = context
        self.arrays, self.radius = freeze_record(arrays), arrays.radii
        self.point_counts, self.pass_spec = point_counts, pass_spec
        self.target_width = self.radius.shape[1]
        self.group_count = ceil_div(self.target_width, LANES)
        # Running sums and the Gaussian's Taylor series both need a bound on their rounding error.
        self.uses_error_bound = self.uses_running_sums or not pass_spec.is_polynomial
        self.can_fuse_iterations = (
            self.launcher.thread_count == 1
        )  # several threads would split a series

    def _launch_pass(
        self, key: KernelKey, series_count: int, scales: ReferenceScales | None, **arguments: Any
    ) -> Array:
        """Launch `weighted_pass_kernel`, and return flags of the groups that it left unfitted."""
        is_long_series = arguments["w"].shape[1] >= tuning.MIN_POINTS_FOR_CPU_TREE
        allows_deferral = self.uses_error_bound and is_long_series and not key.stores_coefficients
        deferred_flags = np.zeros((series_count, self.group_count * allows_deferral), np.int32)
        y_scales = scales.y_scale if self.uses_error_bound and scales is not None else _ZERO_SCALE
        item_count, segment_length = self.launcher.plan_segments(series_count, self.target_width)
        self.launcher.launch(
            key,
            item_count,
            segment_length=segment_length,
            windows=self.arrays,
            y_scales=y_scales,
            cancel_flag=self.launcher.cancellation.flag,
            deferred_flags=deferred_flags,
            **arguments,
        )
        return deferred_flags

    def _launch_deferred_pass(
        self, pass_spec: PassSpec, deferred_flags: Array, **arguments: Any
    ) -> None:
        """Fit the groups that are set in `deferred_flags` from a segment tree of moments."""
        item_count, segment_length = self.launcher.plan_segments(
            len(deferred_flags), self.target_width
        )
        record_count, record_stride = 2 * arguments["w"].shape[1] // LEAF_SIZE + 1, NODE_STRIDE
        if pass_spec.is_polynomial:
            record_stride = compute_record_layout(pass_spec)["RECORD_STRIDE"]
        self.launcher.launch(
            KernelKey("deferred_pass_kernel", pass_spec),
            item_count,
            segment_length=segment_length,
            windows=self.arrays,
            cancel_flag=self.launcher.cancellation.flag,
            deferred_flags=deferred_flags,
            records=np.zeros((item_count, record_count * record_stride)),
            **arguments,
        )

    def run_pass(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales | None,  # None selects the variance pass
        derivative: int = 0,
        needs_influence: bool = False,
        needs_coefficients: bool = False,
    ) -> tuple[Array, Array, Array]:
        """Return the values, influences and coefficients. Those not needed have no columns."""
        pass_spec = self.pass_spec._replace(is_variance=scales is None)
        series_count = max(len(self.radius), len(w), len(y))
        coefficient_count = 2 * (pass_spec.degree + 1) * needs_coefficients
        values = np.empty((series_count, self.target_width))
        influences = np.empty((series_count, self.target_width * needs_influence))
        coefficients = np.empty((series_count, self.target_width * coefficient_count))
        shared_args = {"w": w, "y": y, "derivative": derivative}
        shared_args |= {"values": values, "influences": influences}
        key = KernelKey(_PASS_KERNEL, pass_spec, self.uses_running_sums, needs_coefficients)
        pass_arguments = {"coefficients": coefficients, **shared_args, **_NO_ITERATION_ARGUMENTS}
        deferred_flags = self._launch_pass(
            key,
            series_count,
            scales,
            has_first_fit=False,
            weight_cache=_EMPTY_ARRAY,
            **pass_arguments,
        )
        if deferred_flags.shape[1] and self.engine.rows.any_true(deferred_flags):
            self._launch_deferred_pass(pass_spec, deferred_flags, **shared_args)
        return values, influences, coefficients

    def _should_cache_weights(self, series_count: int, has_shared_weights: bool) -> bool:
        return False

    def _launch_iterations(
        self, scales: ReferenceScales, has_first_fit: bool, **arguments: Any
    ) -> None:
        """Launch all passes of a robust fit. If `has_first_fit`, `values` holds the first pass."""
        self._launch_pass(
            KernelKey(_PASS_KERNEL, self.pass_spec, self.uses_running_sums),
            len(arguments["y"]),
            scales,
            coefficients=_EMPTY_ARRAY,
            has_first_fit=has_first_fit,
            weight_cache=np.empty((1, 0 if has_first_fit else tuning.MAX_CACHED_KERNEL_ENTRIES)),
            **arguments,
        )

    def run_robust_iterations(
        self,
        prior: Array,
        y: Array,
        scales: ReferenceScales,
        iteration_count: int,
        zero_thresholds: Array,
    ) -> IterationResult | None:
        xp, series_count = self.engine.xp, len(y)
        fits = xp.empty((3 * series_count, self.target_width))
        weights, residual_scales = xp.empty(y.shape), xp.zeros((series_count, 1))
        if has_first_fit := self._should_cache_weights(series_count, len(prior) == 1):
            first_row = get_fit_row_index(series_count, 0, iteration_count)
            fits[first_row : first_row + series_count] = self.smooth(prior, y, scales)[0]
        self._launch_iterations(
            scales,
            has_first_fit,
            w=prior,
            y=y,
            derivative=0,
            values=fits,
            influences=_EMPTY_ARRAY,
            iteration_count=iteration_count,
            point_counts=self.point_counts,
            zero_thresholds=zero_thresholds,
            robust_weights=weights,
            residual_scales=residual_scales,
        )
        if np.count_nonzero(np.isnan(residual_scales)):
            return None
        return IterationResult(
            weights, residual_scales, *fits.reshape(3, series_count, self.target_width)
        )

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        return self.run_pass(w, y, scales, derivative, needs_influence)[:2]

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        return self.run_pass(w, variances, None, derivative)[0]

    def make_adjoint(self, inputs: WindowInputs) -> Adjoint:
        return CpuAdjoint(self, inputs)


class CpuAdjoint(Adjoint):
    windows: CpuWindows

    def compute_local_fits(
        self, w: Array, y: Array, scales: ReferenceScales, derivative: int
    ) -> LocalFits:
        outputs = self.windows.run_pass(w, y, scales, derivative, needs_coefficients=True)
        return LocalFits(value=outputs[0], coefficients=outputs[2])

    def sum_over_targets(
        self,
        fits: LocalFits,
        cotangents: Array,
        direct_cotangents: Array | None,
        y: Array,
        needs_grad_w: bool,
    ) -> tuple[Array, Array]:
        launcher, key = self.windows.launcher, KernelKey("adjoint_pass_kernel", self.pass_spec)
        arguments = build_adjoint_arguments(
            self, LANES, fits, cotangents, direct_cotangents, y, needs_grad_w
        )
        item_count, segment_length = launcher.plan_segments(len(cotangents), y.shape[1])
        launcher.launch(key, item_count, segment_length=segment_length, **arguments)
        return arguments["grad_y"], arguments["grad_w"]


class WeightCachingWindows(CpuWindows):
    """Windows that all series share, whose kernel weights can therefore be cached."""

    @cached
    def _weight_caches(self) -> IdentityCache:
        return IdentityCache()

    @cached
    def max_group_point_count(self) -> int:
        """The largest number of points that the windows of one group cover."""
        bounds = self.arrays.bounds[0]
        return int(np.max(bounds[1::BOUNDS_PER_GROUP] - bounds[::BOUNDS_PER_GROUP]))

    def _launch_kernel(self, kernel_name: str, item_count: int, **arguments: object) -> None:
        self.launcher.launch(KernelKey(kernel_name, self.pass_spec), item_count, **arguments)

    def _get_weight_cache(self, w: Array | None, derivative: int = 0) -> tuple[Array, Array]:
        """Return a cache of the equivalent kernel for `w`, and the influences.

        If `w` is None, the cache holds K(u) and u instead, and the influences are 0.
        """

        def build_cache() -> tuple[Array, Array]:
            row_length = self.max_group_point_count * LANES * (2 if w is None else 1)
            cache = self.engine.xp.zeros((self.group_count, row_length))
            influences = self.engine.xp.zeros((1, self.target_width))
            self._launch_kernel(
                "cache_weights_kernel",
                self.group_count,
                windows=self.arrays,
                w=np.empty((0, 1)) if w is None else w,
                derivative=derivative,
                cache=cache,
                influences=influences,
            )
            return cache, influences

        return self._weight_caches.get_or_compute(w, build_cache, None if w is None else derivative)

    def _should_cache_weights(self, series_count: int, has_shared_weights: bool) -> bool:
        """Return whether a weight cache is small enough, and faster than an uncached pass."""
        if series_count < tuning.MIN_SERIES_FOR_WEIGHT_CACHE:
            return False
        max_width = tuning.MAX_WEIGHT_CACHE_ENTRIES / self.target_width
        if self.uses_error_bound:  # running sums and Taylor series are faster for wide windows
            width_limit = tuning.MAX_WIDTH_FOR_WEIGHT_CACHE
            if has_shared_weights:
                width_limit = tuning.MAX_WIDTH_FOR_SMOOTHER_ROWS
            width_factor = 1 if self.pass_spec.is_polynomial else tuning.GAUSSIAN_WIDTH_FACTOR
            max_width = min(max_width, width_limit * width_factor)
        return self.max_group_point_count <= max_width

    def _launch_cached_pass(self, **arguments: Any) -> None:
        cache, item_count = self._get_weight_cache(None)[0], ceil_div(len(arguments["y"]), 2)
        self._launch_kernel(
            "cached_pass_kernel", item_count, windows=self.arrays, cache=cache, **arguments
        )

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        series_count, has_shared_weights = len(y), len(w) == 1
        if not self._should_cache_weights(series_count, has_shared_weights):
            return super().smooth(w, y, scales, derivative, needs_influence)
        values = self.engine.xp.empty((series_count, self.target_width))
        if has_shared_weights:
            cache, influences = self._get_weight_cache(w, derivative)
            self._launch_kernel(
                "apply_smoother_kernel",
                ceil_div(series_count, 8),  # a work item is eight series
                bounds=self.arrays.bounds,
                cache=cache,
                influences=influences,
                y=y,
                values=values,
            )
        else:
            influences = self.engine.xp.empty((series_count, self.target_width * needs_influence))
            arguments = _NO_ITERATION_ARGUMENTS | {"values": values, "influences": influences}
            self._launch_cached_pass(w=w, y=y, derivative=derivative, **arguments)
        return values, influences

    def _launch_iterations(
        self, scales: ReferenceScales, has_first_fit: bool, **arguments: Any
    ) -> None:
        if self._should_cache_weights(len(arguments["y"]), False):
            self._launch_cached_pass(**arguments)
        else:
            super()._launch_iterations(scales, has_first_fit, **arguments)
