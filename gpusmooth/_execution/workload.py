"""The properties of a batch that determine its cost."""

import math
from dataclasses import dataclass

import array_api_compat as compat
import numpy as np

from .._engines import tuning
from .._engines.formulas.local_fit import GAUSSIAN_CUTOFF
from .._inputs.batch import Batch
from .._inputs.chunk import SharedFlags
from .._inputs.options import ModelOptions, SurfaceModelOptions
from .._lib.arrays import any_true, get_namespace, has_dtype_kind, is_traced
from .._lib.typing import Array
from .._stats.smoother import compute_lowess, compute_lowess_with_weights
from .chunking import slice_chunk
from .statistic import BoundStatistic


@dataclass(frozen=True)
class WorkloadProfile:
    model: ModelOptions
    pass_count: int  # weighted passes over each series
    series_count: int
    point_count: int  # points in each series, or its targets if there are more of those
    max_neighbors: float  # in the largest window; all points for a bandwidth, 0 with no windows
    shares_windows: bool  # whether the series appear to have identical windows
    is_compilable: bool  # whether the compiled engines for one predictor support the job
    allows_float32: bool  # whether y is float32 or narrower, and may be computed in float32
    is_backward: bool = False  # whether the job computes a gradient
    surface_pair_count: int = 0  # points times targets, if the compiled engine has the surface
    has_many_launches: bool = False  # whether a GPU takes dozens of launches for each chunk

    @property
    def total_points(self) -> int:
        return self.series_count * self.point_count

    @property
    def is_gaussian(self) -> bool:
        return not self.model.pass_spec.is_polynomial

    @property
    def support_points(self) -> float:
        """The number of points with a nonzero kernel weight in the widest window."""
        support_radius = GAUSSIAN_CUTOFF if self.is_gaussian else 1
        return min(self.point_count, self.max_neighbors * support_radius)


def find_shared_arrays(batch: Batch) -> SharedFlags:
    """Return which of x, at, weights and span have one row for all series of `batch`."""

    def are_shared(*arrays: Array | None) -> bool:
        return all(array is None or math.prod(array.shape[:-1]) == 1 for array in arrays)

    if math.prod(batch.shape) == 1:
        return SharedFlags(True, True, True, True)
    _, x, at, weights, span, _ = batch.arrays
    return SharedFlags(are_shared(*x), are_shared(*at), are_shared(weights), are_shared(span))


def _compute_max_neighbors(batch: Batch) -> float:
    """Return a bound on the points in a window, or 0 if `batch` has no span."""
    span, span_kind, point_count = batch.arrays.span, batch.model.span_kind, batch.y.shape[-1]
    if span is None:
        return 0.0
    if span_kind == "bandwidth" or is_traced(span):
        return float(point_count)
    is_scalar = isinstance(span, np.ndarray) and span.size == 1
    max_span = float(np.asarray(span).item() if is_scalar else get_namespace(span).max(span))
    return max_span * (point_count if span_kind == "frac" else 1)


def _has_missing_in_sample(batch: Batch) -> bool:
    """Return whether any of up to eight series in the middle of `batch` has a missing value."""
    *outer_lengths, length = batch.shape
    slices = [slice(n // 2, n // 2 + 1) for n in outer_lengths]
    sample = slice_chunk(batch.y, (*slices, slice(length // 2, min(length, length // 2 + 8))))
    return bool(np.ma.is_masked(sample)) or any_true(~get_namespace(sample).isfinite(sample))


def _has_few_launches(statistic: BoundStatistic, model: ModelOptions, point_count: int) -> bool:
    """Return whether `statistic` is a LOWESS fit that a GPU's one-launch kernel supports."""
    return (
        statistic.spec in (compute_lowess, compute_lowess_with_weights)
        and not statistic.gradient_names
        and point_count <= tuning.MAX_POINTS_FOR_FEW_LAUNCHES
        and model.side == "both"
        and model.period is None
        and model.pass_spec.is_polynomial
    )


def profile_workload(
    batch: Batch, shared_flags: SharedFlags, statistic: BoundStatistic
) -> WorkloadProfile:
    y, at, model, spec = batch.y, batch.arrays.at, batch.model, statistic.spec
    series_count, is_float = math.prod(batch.shape), has_dtype_kind(y, "real floating")
    point_count = max(array.shape[-1] for array in batch.arrays.flatten())
    shares_windows = shared_flags.x and shared_flags.at and shared_flags.span
    if shares_windows and series_count > 1 and is_float and not compat.is_cupy_array(y):
        shares_windows = not _has_missing_in_sample(batch)
    is_surface, is_backward = isinstance(model, SurfaceModelOptions), bool(statistic.gradient_names)
    target_count = at[0].shape[-1] if at and not model.it else point_count
    if spec.estimate_cost:
        pass_count, max_neighbors = spec.estimate_cost(statistic.parameters)
    else:
        pass_count, max_neighbors = model.it + 1, _compute_max_neighbors(batch)
    return WorkloadProfile(
        model,
        pass_count,
        series_count,
        point_count,
        min(y.shape[-1], max_neighbors),
        shares_windows,
        is_compilable=not (spec.is_matrix_only or is_surface),
        allows_float32=is_float and not is_backward and get_namespace(y).finfo(y.dtype).bits <= 32,
        is_backward=is_backward,
        surface_pair_count=y.shape[-1] * target_count
        if is_surface and not spec.is_matrix_only
        else 0,
        has_many_launches=is_surface or not _has_few_launches(statistic, model, point_count),
    )
