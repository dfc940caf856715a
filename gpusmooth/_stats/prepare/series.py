"""Series along one x: sorted, and compacted to their active points."""

import copy
from dataclasses import dataclass
from math import inf, nan

from ..._engines.base import Engine, Points, Span, Windows
from ..._engines.formulas.adaptive import is_within_max_gap
from ..._engines.formulas.local_fit import SUPPORT_EDGE, PassSpec
from ..._engines.fusion import fuse_rows
from ..._engines.row_ops import ArrayFlags, Brackets, Permutation
from ..._inputs.options import ModelOptions
from ..._lib.caching import cached
from ..._lib.typing import Array
from .base import PreparedData, intersect_masks
from .periodic import PeriodicExtension, PeriodicWindows, compute_halo_width, compute_phases


@fuse_rows
def _find_finite_points(engine: Engine, x: Array) -> tuple[Array, Array]:
    """Return the mask of the points of `x` that are not inf, and their count."""
    mask = x < inf
    return mask, engine.rows.count_true(mask)


@fuse_rows
def _sort_mask(engine: Engine, mask: Array, order: Array) -> Array:
    return engine.rows.gather(mask, order)


@fuse_rows
def _compute_unit_weights(engine: Engine, x: Array) -> Array:
    return engine.xp.astype(x < inf, engine.value_dtype)


@fuse_rows
def _is_within_range(
    engine: Engine, targets: Array, x: Array, point_count: Array, mask: Array | None
) -> Array | None:
    """Return which `targets` in `mask` lie between the first and the last of the sorted `x`."""
    last_index = point_count - engine.xp.sign(point_count)
    first_x, last_x = engine.rows.gather(x, 0 * last_index), engine.rows.gather(x, last_index)
    return intersect_masks(mask, (targets >= first_x) & (targets <= last_x))


@dataclass
class SortedLayout(Points):
    """The `PointLayout` of series: sorted coordinates, with the permutation from input order."""

    engine: Engine
    permutation: Permutation | None  # None if the input is sorted
    sorted_observed_mask: Array | None  # None if no point is missing
    is_reusable: bool

    @classmethod
    def from_coordinates(cls, engine: Engine, x: ArrayFlags, is_reusable: bool) -> "SortedLayout":
        values, order = x.inf_filled, None
        if x.is_unsorted:
            order = engine.rows.make_permutation(engine.rows.argsort(values))
            values = order.apply(values)
        if x.has_nonfinite:
            mask, point_count = _find_finite_points(engine, values)
            return cls(values, point_count, engine, order, mask, is_reusable)
        return cls(values, engine.arrays.scalar(values.shape[1]), engine, order, None, is_reusable)

    def select_points(self, mask: Array | None) -> "SortedLayout":
        """Return the layout of the points in `mask`, which is in input order."""
        if mask is None:
            return self
        engine, order = self.engine, self.permutation
        mask = mask if order is None else _sort_mask(engine, mask, order.indices)
        mask = mask if self.sorted_observed_mask is None else mask & self.sorted_observed_mask
        values, point_count = engine.rows.compact_and_count(self.values, mask, inf)
        return SortedLayout(values, point_count, engine, order, mask, False)

    @property
    def widths(self) -> Array:
        return self.point_count

    def make_unit_weights(self) -> Array:
        if self.sorted_observed_mask is None:
            return self.engine.arrays.get_constant_row(self.values.shape[1], 1.0)
        return _compute_unit_weights(self.engine, self.values)

    def to_engine_order(self, array: Array, fill: float) -> Array:
        if self.permutation is not None:
            array = self.permutation.apply(array)
        mask = self.sorted_observed_mask
        return array if mask is None else self.engine.rows.compact(array, mask, fill)

    def to_input_order(self, array: Array) -> Array:
        if self.sorted_observed_mask is not None:
            array = self.engine.rows.expand(array, self.sorted_observed_mask)
        return array if self.permutation is None else self.permutation.apply_inverse(array)


class PreparedSeries(PreparedData):
    """`PreparedData` for one predictor. The engine order is by x, or by phase under a period."""

    points: SortedLayout

    @cached
    def period(self) -> float | None:
        """The model's period in the units of the chunk's x, or None if x is not periodic."""
        return None if self.model.period is None else self.chunk.convert_distance(self.model.period)

    def _sort_coordinates(self, x: ArrayFlags, is_reusable: bool) -> SortedLayout:
        if self.period is not None:
            x = self.engine.rows.inspect(compute_phases(self.engine, x.values, self.period))
        return SortedLayout.from_coordinates(self.engine, x, is_reusable)

    def build_layout(self, active_mask: Array | None) -> SortedLayout:
        chunk, is_shared = self.chunk, self.chunk.shared.x
        self._x_layout = chunk.get_or_compute(
            "x", is_shared, lambda: self._sort_coordinates(chunk.x[0], is_shared)
        )
        self.points, self._active_mask = self._x_layout.select_points(active_mask), active_mask
        return self.points

    @cached
    def time_ordered_points(self) -> SortedLayout:
        """The points sorted by x itself. Under a period, `points` is sorted by phase."""
        if self.period is None:
            return self.points
        layout = SortedLayout.from_coordinates(self.engine, self.chunk.x[0], False)
        return layout.select_points(self._active_mask)

    @cached
    def targets(self) -> SortedLayout:
        """The coordinates to evaluate: `at`, or else all observed points, even of weight 0."""
        chunk = self.chunk
        if not self.has_separate_targets:
            return self.points
        if not chunk.raw_arrays.at:
            return self._x_layout.select_points(self.observed_mask)
        is_shared = chunk.shared.at and chunk.shared.x  # `at` may depend on x's origin
        return chunk.get_or_compute(
            "at", is_shared, lambda: self._sort_coordinates(chunk.at[0], is_shared)
        )

    def _extend_points(self, period: float, halo_width: int) -> PeriodicExtension:
        is_ragged = self.points.sorted_observed_mask is not None
        return PeriodicExtension(self.engine, self.points, is_ragged, period, halo_width)

    def build_windows(self, at_targets: bool, span: Span, pass_spec: PassSpec) -> Windows:
        engine, points = self.engine, self.points
        targets = self.targets if at_targets else points
        if self.period is None:
            return engine.find_windows(points, targets, span, pass_spec)
        # The window of a separate target may have any number of ties on its boundary.
        halo_width = points.values.shape[1]
        if targets is points:
            halo_width = compute_halo_width(engine, points, span, pass_spec, self.period)
        extension = self._extend_points(self.period, halo_width)
        windows = engine.find_windows(extension.points, targets, span, pass_spec)
        return PeriodicWindows(extension, windows)

    @cached
    def brackets(self) -> Brackets:
        """The two points around each target. Under a period, each end has one periodic copy."""
        points = self.points if self.period is None else self._extend_points(self.period, 1).points
        return self.engine.rows.find_brackets(points, self.targets)

    @cached
    def output_mask(self) -> Array | None:
        """The targets that get a value, (B, M), or None if all do."""
        x, targets, mask = self.points.values, self.targets, None
        if targets is self.points:
            return None
        if self.model.max_gap is not None:
            _, left_distance, right_distance = self.brackets
            max_gap = self.chunk.convert_distance(self.model.max_gap) / SUPPORT_EDGE
            if self.model.side == "left":
                mask = left_distance <= max_gap
            else:
                mask = is_within_max_gap(left_distance, right_distance, max_gap)
        if not self.model.extrapolate and self.period is None:
            mask = _is_within_range(self.engine, targets.values, x, self.point_count, mask)
        return mask

    def finalize_output(self, array: Array) -> Array:
        if self.output_mask is not None:
            array = self.engine.xp.where(self.output_mask, array, nan)
        return self.targets.to_input_order(array)


# The functions below derive one series from another, without a host synchronization.


def replace_model(
    series: PreparedSeries, model: ModelOptions, span: Array | None = None
) -> PreparedSeries:
    """Return a copy of `series` under `model`, and with `span`, (B, 1), of its `span_kind`."""
    chunk, new_series = copy.copy(series.chunk), copy.copy(series)
    chunk.model, chunk.shared = model, chunk.shared._replace(span=False)
    if span is not None:
        chunk.span, chunk.max_neighbors = span, chunk.raw_arrays.y.shape[1]
    new_series.chunk, new_series.model = chunk, model
    for name, value in vars(series).items():
        if isinstance(value, Windows):  # cached under the previous model
            delattr(new_series, name)
    return new_series


def exclude_points(series: PreparedSeries, mask: Array) -> PreparedSeries:
    """Return the series in which the points in `mask`, in engine order, are missing."""
    engine, chunk = series.engine, copy.copy(series.chunk)
    if not engine.rows.may_have_true(lambda: mask):
        return series
    is_observed = series.points.to_input_order(engine.xp.astype(~mask, engine.value_dtype)) > 0.0
    chunk.y = copy.copy(chunk.y)
    chunk.y.has_nonfinite, chunk.y.finite_mask = True, is_observed
    return PreparedSeries(chunk)


def exclude_rare_points(series: PreparedSeries, mask: Array) -> PreparedSeries:
    """Call `exclude_points` for a `mask` that is usually empty. A GPU's first attempt skips it."""
    is_needed = series.engine.requirements.needs_slow_path(series.engine.rows.any_per_row(mask))
    return exclude_points(series, mask) if is_needed else series
