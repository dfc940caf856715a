"""Windows over points with many ties in x, whose passes visit each distinct x once."""

from math import inf
from typing import Any

import numpy as np

from ..._lib.arrays import take_rows
from ..._lib.caching import IdentityCache, cached
from ..._lib.typing import Array
from .. import tuning
from ..base import Adjoint, ReferenceScales, Windows
from ..geometry import Points, WindowInputs
from .compile import KernelKey
from .launcher import CpuLauncher
from .windows import CpuContext, build_unmerged_windows, make_windows, search_windows


def has_many_ties(points: Points) -> bool:
    """Estimate from at most eight rows whether merging the ties is faster."""
    x = np.asarray(points.values)[:: len(points.values) // 8 + 1]
    max_unique_count = np.count_nonzero(x[:, 1:] > x[:, :-1]) + len(x)
    min_point_count = tuning.MIN_TIE_RATIO_FOR_MERGE * max_unique_count
    return bool(x.size > min_point_count and np.count_nonzero(x < inf) > min_point_count)


class UniqueX:
    """The distinct x of some sorted `points`, and each point's index among them."""

    def __init__(self, launcher: CpuLauncher, points: Points) -> None:
        row_count, width = points.values.shape
        self.launcher, self.point_counts = launcher, points.point_count
        unique_x = np.empty((row_count, width))
        self.indices = np.empty((row_count, width + 1), np.int32)  # see `find_unique_x_kernel`
        self._launch_kernel("find_unique_x_kernel", row_count, x=points.values, unique_x=unique_x)
        counts = self.indices[:, -1:].astype(np.int64)
        self.points = Points(np.ascontiguousarray(unique_x[:, : max(1, int(counts.max()))]), counts)

    def _launch_kernel(self, kernel_name: str, series_count: int, **arguments: object) -> None:
        arguments |= {"unique_indices": self.indices, "point_counts": self.point_counts}
        self.launcher.launch(KernelKey(kernel_name), series_count, **arguments)

    def merge_ties(self, w: Array, y: Array) -> tuple[Any, Any]:
        """Return the sum of `w` and the weighted mean of `y`, both (B, N), at each distinct x."""
        series_count = max(len(self.indices), len(w), len(y))
        merged_w, merged_y = np.empty((2, series_count, self.points.values.shape[1]))
        self._launch_kernel(
            "merge_ties_kernel", series_count, w=w, y=y, merged_w=merged_w, merged_y=merged_y
        )
        return merged_w, merged_y

    def scatter_to_ties(self, values: Array) -> Any:
        """Return the (B, N) array in which each point has the entry of `values` for its x."""
        out = np.empty((len(values), self.indices.shape[1] - 1))
        self._launch_kernel("scatter_to_ties_kernel", len(values), values=values, out=out)
        return out


class MergedWindows(Windows):
    """Windows in which tied points act as one, with their total weight and weighted mean of y."""

    def __init__(self, context: CpuContext, inputs: WindowInputs) -> None:
        self.context, self.engine = context, context.engine
        self.unique_x = self.unique_targets = UniqueX(context.launcher, inputs.points)
        if inputs.targets is not inputs.points:
            self.unique_targets = UniqueX(context.launcher, inputs.targets)
        arrays = search_windows(context, inputs._replace(targets=self.unique_targets.points))
        points, bounds = self.unique_x.points, take_rows(np, self.unique_x.indices, arrays.bounds)
        arrays = arrays._replace(x=points.values, bounds=bounds)
        self.unique_windows = make_windows(context, arrays, points.point_count, inputs.pass_spec)
        self._merged_weights_cache = IdentityCache()

    @cached
    def radius(self) -> Array:
        return self.unique_targets.scatter_to_ties(self.unique_windows.radius)

    def _merge_ties(self, w: Array, y: Array) -> tuple[Array, Array]:
        merged_w, merged_y = self.unique_x.merge_ties(w, y)
        if len(w) == 1 and len(self.unique_x.indices) == 1:
            # Reuse one array for shared weights, because their weight cache is found by identity.
            merged_w = self._merged_weights_cache.get_or_compute(w, merged_w[:1].copy)
        return merged_w, merged_y

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        w, y = self._merge_ties(w, y)
        values, influences = self.unique_windows.smooth(w, y, scales, derivative, needs_influence)
        scatter_to_ties = self.unique_targets.scatter_to_ties
        return scatter_to_ties(values), scatter_to_ties(
            influences
        ) if needs_influence else influences

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        w, variances = self._merge_ties(w, variances)
        fit_variances = self.unique_windows.compute_variance(w, variances, derivative)
        return self.unique_targets.scatter_to_ties(fit_variances)

    def make_adjoint(self, inputs: WindowInputs) -> Adjoint:
        return build_unmerged_windows(self.context, inputs).make_adjoint(inputs)
