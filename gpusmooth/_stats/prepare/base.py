"""The conversion of a chunk to values that an engine can smooth, for series and surfaces."""

from abc import ABC, abstractmethod

from ..._engines.base import Engine, Span, Windows
from ..._engines.formulas import local_fit
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.fusion import fuse_rows
from ..._engines.row_ops import ArrayFlags, RowSummary
from ..._inputs.chunk import Chunk
from ..._lib.caching import cached
from ..._lib.typing import Array
from .centering import Centering, compute_causal_y_scale
from .layout import PointLayout


def intersect_masks(first: Array | None, second: Array | None) -> Array | None:
    """Return `first & second`, where None stands for a mask that is true everywhere."""
    return second if first is None else first if second is None else first & second


def compute_observed_mask(*arrays: ArrayFlags | None) -> Array | None:
    """Return the mask of the points that are finite in all `arrays`, or None if all are."""
    mask = None
    for flags in arrays:
        if flags is not None and flags.has_nonfinite:
            mask = intersect_masks(mask, flags.finite_mask)
    return mask


@fuse_rows
def _compute_mean_weight(engine: Engine, weights: Array, point_count: Array) -> Array:
    total_weight = engine.xp.sum(weights, axis=1, keepdims=True)
    return total_weight / engine.xp.astype(point_count, engine.value_dtype)


@fuse_rows
def _divide_by_radius(
    engine: Engine, array: Array, radius: Array, step: float, power: int
) -> Array:
    divisor = engine.xp.where(radius > 0.0, radius / step, 1.0)
    for _ in range(power):
        array = array / divisor
    return array


class PreparedData(ABC):
    """A chunk's `y`, centered on its median, and its `prior_weights`. Both are 0 in the padding.

    Missing values and points of weight 0 are excluded, and `point_count` counts the active points
    that remain. Without `at`, the targets are all points that are not missing.
    """

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.engine, self.model = chunk, chunk.engine, chunk.model
        chunk.prefetch_flags()
        weights = chunk.weights
        self.observed_mask = active_mask = compute_observed_mask(chunk.y, weights)
        self.zero_weight_mask: Array | None = None
        if weights is not None and weights.has_zeros:
            self.zero_weight_mask = weights.values == 0.0
            active_mask = intersect_masks(active_mask, ~self.zero_weight_mask)
        self._point_layout = layout = self.build_layout(active_mask)
        self.is_weighted = weights is not None
        self.has_separate_targets = bool(chunk.raw_arrays.at) or self.zero_weight_mask is not None
        is_reusable = layout.is_reusable and chunk.shared.weights
        self.prior_weights = chunk.get_or_compute("prior", is_reusable, self._build_prior_weights)
        self.point_count, is_causal = layout.point_count, self.model.side == "left"
        # A copy of this object shares `_centering`, so that y is centered at most once.
        self._centering = Centering(
            self.engine, layout, chunk.y.values, self.prior_weights, is_causal
        )
        self.overflow_scale: Array | None = None
        if chunk.y.may_have_extreme_values:
            self.overflow_scale = self._centering.prevent_overflow()

    @cached
    def summary(self) -> RowSummary:
        return self._centering.result.summary

    @cached
    def center(self) -> Array:
        return self._centering.result.center

    @cached
    def y(self) -> Array:
        return self._centering.result.y

    def _build_prior_weights(self) -> Array:
        if self.chunk.weights is None:
            return self._point_layout.make_unit_weights()
        weights = self._point_layout.to_engine_order(self.chunk.weights.values, 0.0)
        if self.chunk.weights.may_have_extreme_values:
            self.engine.requirements.require_range(weights)
        return self.engine.xp.astype(weights, self.engine.value_dtype, copy=False)

    @abstractmethod
    def build_layout(self, active_mask: Array | None) -> PointLayout:
        """Return the layout of the points that have a finite x and are in `active_mask`, if any."""

    @abstractmethod
    def build_windows(self, at_targets: bool, span: Span, pass_spec: PassSpec) -> Windows:
        """Return the windows of the targets, or of the points themselves."""

    @abstractmethod
    def finalize_output(self, array: Array) -> Array:
        """Return `array`, (B, M), in input order, with NaN at the targets that get no value."""

    def get_windows(
        self,
        at_targets: bool,
        frac: float | None = None,
        min_neighbors: int = 2,
        pass_spec: PassSpec | None = None,
    ) -> Windows:
        """Return windows with the model's span and `PassSpec`, unless arguments replace them."""

        def build_windows() -> Windows:
            span = self.compute_span(self.point_count, frac, min_neighbors)
            return self.build_windows(at_targets, span, pass_spec or self.model.pass_spec)

        shared, key = self.chunk.shared, ("windows", at_targets, frac, min_neighbors, pass_spec)
        is_shared = self._point_layout.is_reusable and shared.span and (shared.at or not at_targets)
        return self.chunk.get_or_compute(key, is_shared, build_windows)

    def finalize_weights(self, array: Array) -> Array:
        """Return `array`, (B, N), in input order, with NaN at missing points and 0 at weight 0."""
        array = self._point_layout.to_input_order(array)
        if self.zero_weight_mask is None:
            return array
        observed_mask = compute_observed_mask(self.chunk.y, *self.chunk.x)
        is_zero = intersect_masks(observed_mask, self.zero_weight_mask)
        return self.engine.xp.where(is_zero, 0.0, array)

    @cached
    def point_windows(self) -> Windows:
        return self.get_windows(at_targets=False)

    @cached
    def target_windows(self) -> Windows:
        if not self.has_separate_targets:
            return self.point_windows
        return self.get_windows(at_targets=True)

    def compute_span(
        self, point_count: Array, frac: float | None = None, min_neighbors: int = 2
    ) -> Span:
        """Return the model's span, or `frac`, for series of `point_count` points, (B, 1)."""
        engine, chunk = self.engine, self.chunk
        if frac is None:
            kind, span, max_neighbors = self.model.span_kind, chunk.span, chunk.max_neighbors
        else:
            kind, span = "frac", engine.arrays.scalar(frac, engine.coord_dtype)
            max_neighbors = frac * chunk.raw_arrays.y.shape[1]
        max_neighbors = max(max_neighbors, min_neighbors)
        min_count, period = float(min_neighbors), self.model.period

        def resolve_span(span: Array, count: Array) -> Array:
            if period is not None:  # a window covers at most two periods
                count, span = 2.0 * count, span / 2.0 if kind == "frac" else span
                max_span = chunk.convert_distance(period) if kind == "bandwidth" else 1.0
                span = span if kind == "neighbors" else clip_value(span, 0.0, max_span)
            if kind == "frac":
                return local_fit.compute_neighbor_count(
                    span, count, min_count, 2 * engine.coord_eps
                )
            if kind == "neighbors":
                return local_fit.clamp_neighbor_count(span, count, min_count)
            return span

        if not engine.is_async:  # CuPy promotes the integers without another launch
            point_count = engine.xp.astype(point_count, engine.coord_dtype)
        span = engine.arrays.fold_constants(resolve_span, span, point_count)
        return Span(span, kind == "bandwidth", max_neighbors)

    @cached
    def y_scale(self) -> Array:
        """The typical variation of y, (B, 1), which sets the tolerance for rounding errors."""
        if self.model.side == "both":
            return self.summary.y_scale
        return compute_causal_y_scale(self.engine, self.summary)

    @property
    def nonzero_y_scale(self) -> Array:
        """The scale of y, or 1 for a constant series. Residuals divided by it square safely."""
        return self.summary.nonzero_y_scale

    @cached
    def typical_weight(self) -> Array:
        """The mean prior weight of the active points, (B, 1)."""
        if not self.is_weighted:
            return self.engine.arrays.scalar(1.0)
        return _compute_mean_weight(self.engine, self.prior_weights, self.point_count)

    def rescale_derivative(self, array: Array, derivative: int, step: float) -> Array:
        """Convert `array`, (B, M), from a derivative per radius to one per `step` of x."""
        if not derivative:
            return array
        radius = self.target_windows.radius
        return _divide_by_radius(self.engine, array, radius, float(step), derivative)

    def to_input_units(self, array: Array) -> Array:
        """Convert a difference of centered values to the units of the input y."""
        return array if self.overflow_scale is None else array * self.overflow_scale

    def undo_centering(self, array: Array) -> Array:
        return self.to_input_units(array + self.center)
