"""The interfaces that each engine implements: `Engine`, its `Windows` and their `Adjoint`.

All arrays are 2-D, with a row for each of B series or one row for all. Those over the points, such
as the weights `w` and the values `y`, have N columns, and those over the targets have M. The fit at
a target is Σ l·y over the points, where the coefficients l are the equivalent kernel.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from math import factorial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

from .._lib.caching import cached
from .._lib.typing import Array, Namespace
from .formulas import local_fit
from .formulas.local_fit import PassSpec
from .geometry import Points, Span, WindowInputs
from .grid_windows import GridWindows
from .row_ops import RowOps
from .series_job import FitResult, SeriesJob
from .specialize import bind_to_library
from .surface import PointCloud

R = TypeVar("R")

# Expanding the polynomial c of `Adjoint` in powers of x amplifies rounding error by its
# coefficients times a point's weight, about 3/k for k points. Above this gain, c is not expanded.
MAX_EXPANSION_GAIN = 100.0


class ReferenceScales(Protocol):
    """The scales, (B, 1), for the error bound of a pass. Each is costly and computed on demand."""

    @property
    def y_scale(self) -> Array:
        """The interquartile range of y, or its range if that is 0."""

    @property
    def typical_weight(self) -> Array:
        """The magnitude of the prior weights."""


class IterationResult(NamedTuple):
    """The state after the standard robustness iterations."""

    weights: Array
    scale: Array  # (B, 1): the residual scale that gave `weights`
    fit: Array  # under `weights`
    previous_fit: Array
    second_previous_fit: Array


class Windows(ABC):
    """The windows of M targets over N points, reusable for any number of passes."""

    engine: "Engine"
    radius: Array  # (rows, M) or (rows, 1)
    can_fuse_iterations = False  # whether `run_robust_iterations` is implemented

    @abstractmethod
    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        """Return Σ l·y at each target and, if `needs_influence`, the l of a unit weight there.

        A `derivative` is per radius. A window with no weight gives NaN, and padding gives 0.
        """

    def smooth_with_fallback(
        self,
        y: Array,
        scales: ReferenceScales,
        derivative: int,
        w: Array,
        fallback_values: Array | None,
    ) -> Array:
        """Return the values of `smooth`, or `fallback_values` where a window has no weight."""
        return self.engine.rows.fill_nan(self.smooth(w, y, scales, derivative)[0], fallback_values)

    def smooth_uncentered(self, w: Array, y: Array) -> Array | None:
        """Return the values of `smooth` for a `y` with any offset, or None if it must be centered.

        The padding of the result is undefined.
        """
        return None

    def run_robust_iterations(
        self,
        prior: Array,
        y: Array,
        scales: ReferenceScales,
        iteration_count: int,
        zero_thresholds: Array,
    ) -> IterationResult | None:
        """Run all passes of a robust fit in one kernel, or return None if too many residuals are 0.

        `zero_thresholds`, (B, 2), holds the tolerance and the maximum fraction of zero residuals.
        """
        raise NotImplementedError

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        """Return Σ l²·v/w at each target, for variances v. Some surface engines lack this."""
        raise NotImplementedError

    def make_adjoint(self, inputs: WindowInputs) -> "Adjoint":
        """Return the adjoint of these windows of one predictor, found from `inputs`."""
        raise NotImplementedError


@functools.cache
def get_array_formulas(xp: Namespace, pass_spec: PassSpec = PassSpec()) -> SimpleNamespace:
    """Return the formulas of `local_fit`, specialized for library `xp` and for `pass_spec`."""
    return bind_to_library(local_fit, xp, **pass_spec.constants)


class Engine(ABC):
    """Finds windows and computes weighted passes on one device.

    `arrays` creates arrays, `rows` operates along rows, `requirements` takes a statistic's
    numerical requirements, and `cancellation` tells a worker that the call has ended.
    """

    # A statistic that fits several spans may hold the windows of this many targets at once.
    max_cached_targets = 0
    # It may fit this many points in one pass, as copies of the chunk's rows with different spans.
    max_stacked_points = 0

    def __init__(self, rows: RowOps) -> None:
        self.rows, self.arrays, self.cancellation = rows, rows.arrays, rows.cancellation
        self.xp, self.requirements = rows.xp, rows.requirements
        self.value_dtype, self.coord_dtype = self.arrays.value_dtype, self.arrays.coord_dtype
        self.index_dtype, self.is_async = self.arrays.index_dtype, rows.is_async
        self.uses_float32 = self.value_dtype != self.coord_dtype  # although the device has float64
        self.coord_eps, self.residual_rtol = rows.coord_eps, rows.residual_rtol

    @abstractmethod
    def find_windows(
        self, points: Points, targets: Points, span: Span, pass_spec: PassSpec
    ) -> Windows:
        """Return the window of each of `targets` among `points`."""

    def uses_banded_product(
        self, pass_spec: PassSpec, row_count: int, point_count: int, max_neighbors: float
    ) -> bool:
        """Return whether a GPU's pass over shared windows and weights is a matrix product."""
        return False

    def call_row_function(
        self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> R:
        """Return the result of a function that is marked `@fuse_rows`."""
        return function(self, *args, **kwargs)

    def can_smooth_grid(self, slot_count: int, max_neighbors: int) -> bool:
        """Return whether `smooth_grid` supports a result of `slot_count` slots, in whole cycles."""
        return False

    def smooth_grid(
        self, windows: GridWindows, w: Array | None, y: Array, baseline: Array | None
    ) -> Array:
        """Return the fit to `y` - `baseline` at each slot, in one kernel. `w` defaults to 1."""
        raise NotImplementedError

    def can_fit_series(self, pass_spec: PassSpec, width: int, target_count: int) -> bool:
        """Return whether `fit_series` takes `width` points, and `target_count` separate targets."""
        return False

    def fit_series(self, job: SeriesJob) -> FitResult:
        """Return the whole robust fit, in one kernel. Series with ties take a slow path."""
        raise NotImplementedError

    def find_surface_windows(self, cloud: PointCloud, pass_spec: PassSpec) -> Windows:
        """Return the window of each target of `cloud`, which has several predictors."""
        raise NotImplementedError


class LocalFits(NamedTuple):
    """A pass with its polynomials c and β (see `Adjoint`), which are 0 for no weight."""

    value: Array  # (B, M), as from `Windows.smooth`
    coefficients: Array  # (B, 2 × (degree + 1) × M): each coefficient of c, and then of β

    def _split_coefficients(self, half_index: int) -> list[Array]:
        """Return the (B, M) coefficients of c if `half_index` is 0, or of β if it is 1."""
        m, half_width = self.value.shape[1], self.coefficients.shape[1] // 2
        starts = range(half_index * half_width, (half_index + 1) * half_width, m)
        return [self.coefficients[:, start : start + m] for start in starts]

    @property
    def kernel_coefficients(self) -> list[Array]:
        return self._split_coefficients(0)

    @property
    def fit_coefficients(self) -> list[Array]:
        return self._split_coefficients(1)


def _convert_to_coefficients(
    engine: Engine, value: Array, passes: list[tuple[Array, Array]]
) -> list[list[Array]]:
    """Return the terms of β and of c, from the results of a pass for each derivative."""
    is_empty = engine.xp.isnan(value)
    return [
        [engine.xp.where(is_empty, 0.0, output / factorial(d)) for d, output in enumerate(outputs)]
        for outputs in zip(*passes, strict=True)
    ]


def _split_direct_cotangents(
    engine: Engine, cotangents: Array, c_terms: list[Array], typical_weight: Array, mask: Array
) -> tuple[Array, Array | None]:
    """Split off the cotangents of the windows in `mask` and of those whose c has a high gain."""
    gain = sum(map(abs, c_terms[1:]), abs(c_terms[0]))
    mask = (gain > MAX_EXPANSION_GAIN / typical_weight) | mask
    if not engine.rows.may_have_true(lambda: mask & (cotangents != 0.0)):
        return cotangents, None
    return engine.xp.where(mask, 0.0, cotangents), engine.xp.where(mask, cotangents, 0.0)


class Adjoint(ABC):
    """The adjoint pass, which propagates a gradient from the targets back to the points.

    A pass gives f = Σⱼ K(uⱼ)·wⱼ·c(uⱼ)·yⱼ at each target, where c is the polynomial of the
    equivalent kernel. With β the local polynomial,

        ∂f/∂yⱼ = K(uⱼ)·c(uⱼ)·wⱼ    and    ∂f/∂wⱼ = K(uⱼ)·c(uⱼ)·(yⱼ - β(uⱼ))

    The adjoint pass sums these over the targets, each times its cotangent, which is the gradient
    with respect to its f. The arrays are NumPy's or CuPy's.
    """

    def __init__(self, windows: Windows, inputs: WindowInputs) -> None:
        self.windows, self.engine = windows, windows.engine
        self.points, self.targets, self.span, self.pass_spec = inputs

    @cached
    def uniform_mask(self) -> Array:
        """The mask of the windows that give their points equal kernel weights."""
        engine, radius = self.engine, self.windows.radius
        if self.targets is self.points or self.span.is_fixed:
            return radius == 0.0
        nearest_span = Span(engine.arrays.scalar(1.0), False, 1)
        windows = engine.find_windows(self.points, self.targets, nearest_span, self.pass_spec)
        formulas = get_array_formulas(engine.xp, self.pass_spec)
        return formulas.is_uniform_window(windows.radius, radius)

    @cached
    def inverse_radii(self) -> Array:
        """1 / radius, or 0 for a uniform window."""
        return self.engine.xp.where(self.uniform_mask, 0.0, 1.0 / self.windows.radius)

    def compute_local_fits(
        self, w: Array, y: Array, scales: ReferenceScales, derivative: int
    ) -> LocalFits:
        """Run a pass for each derivative: its value is a term of β, and its influence one of c."""
        xp, degrees = self.engine.xp, range(self.pass_spec.degree + 1)
        passes = [self.windows.smooth(w, y, scales, d, needs_influence=True) for d in degrees]
        value = passes[derivative][0]
        beta_terms, c_terms = self.engine.call_row_function(
            _convert_to_coefficients, (value, passes), {}
        )
        c_terms = self.compute_kernel_coefficients(w, derivative) if derivative else c_terms
        return LocalFits(value, xp.concat(xp.broadcast_arrays(*c_terms, *beta_terms), axis=1))

    def compute_kernel_coefficients(self, w: Array, derivative: int) -> list[Array]:
        """Return the coefficients of c for a nonzero `derivative`, which no pass provides."""
        raise NotImplementedError

    def compute_vjp(
        self,
        fits: LocalFits,
        cotangents: Array,
        y: Array,
        scales: ReferenceScales,
        needs_grad_w: bool,
    ) -> tuple[Array, Array]:
        """Return the gradient with respect to y, divided by w, and that with respect to w.

        `cotangents` must be 0 in the padding. The second result is undefined unless `needs_grad_w`.
        """
        arguments = cotangents, fits.kernel_coefficients, scales.typical_weight, self.uniform_mask
        cotangent_pair = self.engine.call_row_function(_split_direct_cotangents, arguments, {})
        return self.sum_over_targets(fits, *cotangent_pair, y, needs_grad_w)

    @abstractmethod
    def sum_over_targets(
        self,
        fits: LocalFits,
        cotangents: Array,
        direct_cotangents: Array | None,
        y: Array,
        needs_grad_w: bool,
    ) -> tuple[Array, Array]:
        """Implement `compute_vjp`. Uniform and ill-conditioned windows use `direct_cotangents`."""
