"""Data for local regression on several predictors (Cleveland and Devlin, 1988)."""

from dataclasses import dataclass
from math import inf, nan
from typing import cast

from ..._engines.base import Engine, Span, Windows
from ..._engines.formulas.local_fit import PassSpec, clamp_neighbor_count, compute_radius_factor
from ..._engines.fusion import fuse_rows
from ..._engines.surface import PointCloud
from ..._inputs.chunk import Chunk
from ..._inputs.options import SurfaceModelOptions
from ..._lib.caching import cached
from ..._lib.typing import Array
from .base import PreparedData, compute_observed_mask, intersect_masks
from .predictor_scale import compute_trimmed_std
from .series import PreparedSeries


@dataclass
class MaskedLayout:
    """The `PointLayout` of surfaces, whose points have no sort order and so stay in input order."""

    engine: Engine
    observed_mask: Array
    is_complete: bool  # whether no point is missing
    is_reusable: bool

    @cached
    def point_count(self) -> Array:
        return self.engine.rows.count_true(self.observed_mask)

    @property
    def sorted_observed_mask(self) -> Array | None:
        """None if no point is missing, as in `SortedLayout`."""
        return None if self.is_complete else self.observed_mask

    @property
    def widths(self) -> Array:
        return self.engine.arrays.scalar(self.observed_mask.shape[1])

    def make_unit_weights(self) -> Array:
        return self.engine.xp.astype(self.observed_mask, self.engine.value_dtype)

    def to_engine_order(self, array: Array, fill: float) -> Array:
        return array if self.is_complete else self.engine.xp.where(self.observed_mask, array, fill)

    def to_input_order(self, array: Array) -> Array:
        return self.to_engine_order(array, nan)

    def reduce_min(self, array: Array) -> Array:
        """Return the minimum of `array` over each row's observed points, (B, 1)."""
        return self.engine.xp.min(self.to_engine_order(array, inf), axis=1, keepdims=True)


@fuse_rows
def _limit_neighbor_count(
    engine: Engine, requested_count: Array, point_count: Array
) -> tuple[Array, Array]:
    """Return the neighbor count, at most `point_count`, and the factor that widens its radius."""
    max_count = engine.xp.astype(point_count, engine.coord_dtype)
    neighbor_count = clamp_neighbor_count(requested_count, max_count, 1.0)
    return neighbor_count, compute_radius_factor(requested_count, neighbor_count)


class PreparedSurface(PreparedData):
    """`PreparedData` for several predictors."""

    points: MaskedLayout
    model: SurfaceModelOptions

    def build_layout(self, active_mask: Array | None) -> MaskedLayout:
        chunk, engine = self.chunk, self.engine
        mask = intersect_masks(compute_observed_mask(*chunk.x), active_mask)
        is_complete, is_reusable = mask is None, chunk.shared.x and active_mask is None
        if mask is None:
            mask = engine.arrays.full((1, chunk.raw_arrays.y.shape[1]), True, engine.xp.bool)
        self.points = MaskedLayout(engine, mask, is_complete, is_reusable)
        return self.points

    @cached
    def predictor_scales(self) -> list[Array]:
        """The divisor of each predictor, (B, 1)."""
        if not self.model.normalize:
            return [self.engine.arrays.scalar(1.0) for _ in self.chunk.x]
        return [self._compute_predictor_scale(x.values) for x in self.chunk.x]

    def _compute_predictor_scale(self, x: Array) -> Array:
        self.engine.cancellation.raise_if_cancelled()
        sorted_x = self.engine.rows.sort(self.points.to_engine_order(x, inf))
        return compute_trimmed_std(self.engine, sorted_x, self.points.point_count)

    def build_point_cloud(self, at_targets: bool, span: Span) -> PointCloud:
        """Return the inputs of the window search. Its targets are empty unless `at_targets`."""
        chunk, engine, xp = self.chunk, self.engine, self.engine.xp
        predictors, mask = [x.values for x in chunk.x], self.points.observed_mask
        target_columns = (chunk.at or chunk.x) if at_targets else ()
        targets = [xp.where(column.finite_mask, column.values, 0.0) for column in target_columns]
        count, factor = self.points.point_count, engine.arrays.scalar(1.0)
        if not span.is_fixed:
            neighbor_count, factor = _limit_neighbor_count(engine, span.values, count)
            span = span._replace(values=neighbor_count)
        scales, is_normalized = self.predictor_scales, self.model.normalize
        return PointCloud(predictors, mask, count, targets, scales, is_normalized, span, factor)

    def build_windows(self, at_targets: bool, span: Span, pass_spec: PassSpec) -> Windows:
        return self.engine.find_surface_windows(self.build_point_cloud(at_targets, span), pass_spec)

    def finalize_output(self, array: Array) -> Array:
        chunk, points = self.chunk, self.points
        if not self.has_separate_targets:
            return points.to_input_order(array)
        mask = compute_observed_mask(*(chunk.at or (*chunk.x, chunk.y, chunk.weights)))
        if not self.model.extrapolate:
            for x, at in zip(chunk.x, chunk.at or chunk.x, strict=True):
                min_x, max_x = points.reduce_min(x.values), -points.reduce_min(-x.values)
                mask = intersect_masks(mask, (at.values >= min_x) & (at.values <= max_x))
        return array if mask is None else self.engine.xp.where(mask, array, nan)


def prepare_chunk(chunk: Chunk) -> PreparedSeries:
    """Return the chunk's series or its surfaces, for the statistics that accept both."""
    if isinstance(chunk.model, SurfaceModelOptions):
        return cast(PreparedSeries, PreparedSurface(chunk))
    return PreparedSeries(chunk)
