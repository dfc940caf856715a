"""The engines of a CUDA device."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from ..._lib.threads import CancellationToken
from ..._lib.typing import Array, DType
from .. import tuning
from ..array_factory import ArrayFactory
from ..base import Engine, Points, R, Span, Windows
from ..formulas.local_fit import PassSpec
from ..geometry import WindowInputs
from ..grid_windows import GridWindows
from ..matrix.engine import MatrixEngine
from ..series_job import FitResult, SeriesJob
from .banded import select_product
from .constants import MAX_CONSTANT_WIDTH, get_constant_cache
from .device import CudaDevice
from .gaussian import GaussianWindows
from .grid_pass import launch_grid_pass, supports_grid_pass
from .launcher import CudaLauncher
from .retry import RetryPolicy
from .row_functions import launch_row_function
from .row_ops import CudaRowOps, CupyRowOps
from .series_fit import launch_series_fit
from .series_launch import fits_in_shared_memory
from .windows import CudaWindows


class CudaArrayFactory(ArrayFactory):
    def __init__(self, gpu: CudaDevice, use_float32: bool) -> None:
        super().__init__(gpu.xp, gpu.device, np.dtype(np.float32 if use_float32 else np.float64))
        self.gpu, self._constants = gpu, get_constant_cache(gpu)

    def get_constant_row(self, width: int, value: float, dtype: DType = None) -> Array:
        if not 0 < width <= MAX_CONSTANT_WIDTH:
            return super().get_constant_row(width, value, dtype)
        host_value = np.array(value, self._get_default_dtype(value) if dtype is None else dtype)
        key = width, host_value.dtype, host_value.tobytes()  # NaN equals itself only as bytes
        return self._constants.get_array(key, lambda: np.full((1, width), host_value))

    def arange(self, width: int, dtype: DType = None) -> Array:
        if not 0 < width <= MAX_CONSTANT_WIDTH:
            return super().arange(width, dtype)
        dtype = np.dtype(self.index_dtype if dtype is None else dtype)
        return self._constants.get_array(
            (width, dtype), lambda: np.arange(width, dtype=dtype)[None]
        )

    def empty(self, row_count: int, width: int, dtype: DType = None) -> Array:
        return self.gpu.cupy.ndarray((row_count, width), dtype or self.value_dtype)

    def fold_constants(self, function: Callable[..., Array], *columns: Array) -> Array:
        host_columns = [*map(self._constants.get_host_scalar, columns)]
        if any(column is None for column in host_columns):
            return function(*columns)
        result = function(*host_columns)
        return self.scalar(np.asarray(result).item(), result.dtype)

    def copy_if_shared(self, array: Array) -> Array:
        return self.xp.array(array) if self._constants.is_constant(array) else array

    def to_device(self, array: Array, dtype: DType) -> Array:
        if isinstance(array, np.ndarray):
            if array.shape == (1, 1):
                return self.scalar(float(array[0, 0]), dtype)
            is_cupy_dtype = array.dtype.isnative and array.dtype.char in "?bBhHiIlLqQefd"
            array = self.gpu.upload(array if is_cupy_dtype else array.astype(np.float64))
        return self.xp.ascontiguousarray(array, dtype)

    def upload_indices(self, indices: np.ndarray) -> Array:
        return self.gpu.upload(indices)


class CudaEngineBase(Engine):
    """Base of the GPU engines. Each attempt at a chunk uses its own copy, from `make_attempt`.

    With `use_float32`, y and the weights are float32. If `is_speculative`, the engine flags the
    rows that it computes inaccurately, for a second attempt; see `RetryPolicy`.
    """

    row_ops_type: type[CupyRowOps] = CudaRowOps

    def __init__(self, gpu: CudaDevice, use_float32: bool = False, is_speculative: bool = False):
        self.gpu, self.launcher = gpu, CudaLauncher(gpu)
        self.arrays = CudaArrayFactory(gpu, use_float32)
        self.is_speculative = is_speculative or use_float32
        self._start_attempt(CancellationToken(), 0, True)

    def _start_attempt(self, token: CancellationToken, row_count: int, is_first: bool) -> None:
        """Give this engine new row operations and a new `RetryPolicy` for `row_count` rows."""
        rows = self.row_ops_type(self.arrays, token, self.launcher)
        self.retry_policy = RetryPolicy(rows, row_count, self.is_speculative, is_first)
        rows.requirements = self.retry_policy
        super().__init__(rows)

    def make_attempt(self, row_count: int, is_first: bool) -> Self:
        """Return an engine for `row_count` rows. Unless `is_first`, it is exact, with no retry."""
        engine = copy.copy(self) if is_first else type(self)(self.gpu)
        engine._start_attempt(self.cancellation, row_count, is_first)
        return engine


class CompiledEngineBase(CudaEngineBase):
    """Base of the GPU engines that compile this package's kernels."""

    def call_row_function(
        self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        return launch_row_function(self, self.launcher, function, args, kwargs)


class CupyMatrixEngine(CudaEngineBase, MatrixEngine):
    """The matrix engine in CuPy operations only, which needs none of this package's kernels."""

    row_ops_type = CupyRowOps


class CudaMatrixEngine(CompiledEngineBase, MatrixEngine):
    """The matrix engine with compiled row operations, for workloads that have no compiled pass."""


class CudaEngine(CompiledEngineBase):
    """The engine with a compiled window search, weighted pass and row operations."""

    max_cached_targets = tuning.MAX_GPU_CACHED_TARGETS

    def __init__(self, gpu: CudaDevice, use_float32: bool = False, is_speculative: bool = False):
        super().__init__(gpu, use_float32, is_speculative)
        # A float32 pass writes to the retry mask, which has only the chunk's rows.
        self.max_stacked_points = 0 if use_float32 else tuning.MAX_STACKED_POINTS

    def can_fit_series(self, pass_spec: PassSpec, width: int, target_count: int) -> bool:
        if (
            not self.retry_policy.is_first_attempt
            or target_count > tuning.MAX_TARGETS_PER_POINT * width
        ):
            return False
        return fits_in_shared_memory(self.gpu, pass_spec, width, target_count > 0)

    def fit_series(self, job: SeriesJob) -> FitResult:
        self.cancellation.raise_if_cancelled()
        return launch_series_fit(self, self.launcher, self.retry_policy, job)

    def can_smooth_grid(self, slot_count: int, max_neighbors: int) -> bool:
        is_supported = supports_grid_pass(self.launcher, slot_count, max_neighbors)
        return is_supported and not self.uses_float32

    def smooth_grid(
        self, windows: GridWindows, w: Array | None, y: Array, baseline: Array | None
    ) -> Array:
        self.cancellation.raise_if_cancelled()
        return launch_grid_pass(self.launcher, self.arrays, windows, w, y, baseline)

    def uses_banded_product(
        self, pass_spec: PassSpec, row_count: int, point_count: int, max_neighbors: float
    ) -> bool:
        shape = row_count, point_count, point_count
        return select_product(self.launcher, pass_spec, shape, max_neighbors) is not None

    def find_windows(
        self, points: Points, targets: Points, span: Span, pass_spec: PassSpec
    ) -> Windows:
        inputs = WindowInputs(points, targets, span, pass_spec)
        windows_type = CudaWindows if pass_spec.is_polynomial else GaussianWindows
        return windows_type(self, self.launcher, self.retry_policy, inputs)
