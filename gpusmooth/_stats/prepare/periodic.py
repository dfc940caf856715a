"""`period`: periodic windows, over points that are extended by a halo of copies on each side."""

from math import inf

from ..._engines.base import Engine, IterationResult, Points, ReferenceScales, Span, Windows
from ..._engines.formulas.local_fit import PassSpec
from ..._lib.arrays import is_traced, take_rows
from ..._lib.caching import IdentityCache
from ..._lib.typing import Array


def compute_phases(engine: Engine, coordinates: Array, period: float) -> Array:
    """Return `coordinates` modulo `period`. Values that are not finite stay so."""
    return coordinates - period * engine.xp.floor(coordinates / period)


def compute_halo_width(
    engine: Engine, points: Points, span: Span, pass_spec: PassSpec, period: float
) -> int:
    """Return the number of copies that the windows of `points` themselves need on each side."""
    x, width = points.values, points.values.shape[1]
    if not span.is_fixed:
        return min(width, int(span.max_points) + 1) if pass_spec.is_polynomial else width
    if engine.is_async or is_traced(x) or is_traced(span.values):
        return width
    radius = span.values * pass_spec.constants["SUPPORT_RADIUS"]
    end_masks = x <= radius, (x >= period - radius) & (x < inf)
    return max(1, *(int(engine.xp.max(engine.rows.count_true(mask))) for mask in end_masks))


class PeriodicExtension:
    """Each row's points, with a halo of `halo_width` periodic copies at each end.

    The last points recur at x - `period` and the first at x + `period`.
    `is_ragged` says whether any row has padding.
    """

    def __init__(
        self,
        engine: Engine,
        points: Points,
        is_ragged: bool,
        period: Array | float,
        halo_width: int,
    ) -> None:
        xp, x, count = engine.xp, points.values, points.point_count
        self.engine, self.halo_width, self.point_count = engine, halo_width, count
        self.tail_indices = self.valid_mask = None
        if is_ragged:
            tail_indices = count - halo_width + engine.arrays.arange(halo_width)
            is_point = engine.arrays.arange(x.shape[1]) < count
            self.tail_indices = xp.where(tail_indices < 0, 0, tail_indices)
            self.valid_mask = xp.concat(
                [tail_indices >= 0, is_point, is_point[:, :halo_width]], axis=1
            )
        extended_count = count + 2 * xp.where(count < halo_width, count, halo_width)
        self.points = Points(self._concat_halos(x - period, x, x + period, inf), extended_count)

    def _concat_halos(
        self, left_copy: Array, values: Array, right_copy: Array, fill: float
    ) -> Array:
        """Return `values` between the end of `left_copy` and the start of `right_copy`."""
        xp, right_halo = self.engine.xp, right_copy[:, : self.halo_width]
        if self.tail_indices is None or self.valid_mask is None:
            start = values.shape[1] - self.halo_width
            return xp.concat([left_copy[:, start:], values, right_halo], axis=1)
        left_halo = take_rows(xp, left_copy, self.tail_indices)
        parts = (
            xp.broadcast_to(part, (left_halo.shape[0], part.shape[1]))
            for part in (values, right_halo)
        )
        return self.engine.rows.compact(
            xp.concat([left_halo, *parts], axis=1), self.valid_mask, fill
        )

    def add_halo(self, values: Array) -> Array:
        """Extend `values` from (B, N) to (B, N + 2 × halo_width)."""
        return self._concat_halos(values, values, values, 0.0)

    def remove_halo(self, values: Array) -> Array:
        engine, width = self.engine, values.shape[1] - 2 * self.halo_width
        if self.valid_mask is None:
            return values[:, self.halo_width : self.halo_width + width]
        start = (self.points.point_count - self.point_count) // 2
        columns = engine.arrays.arange(values.shape[1])
        is_original = (columns >= start) & (columns < start + self.point_count)
        return engine.rows.compact(values, is_original, 0.0)[:, :width]

    def sum_copies(self, values: Array) -> Array:
        """Return the sum of `values` over each point's three copies, if `halo_width` is N."""
        xp, columns = self.engine.xp, self.engine.arrays.arange(self.halo_width)
        copies = [take_rows(xp, values, columns + index * self.point_count) for index in range(3)]
        return copies[0] + copies[1] + copies[2]


class PeriodicWindows(Windows):
    """Windows over an extension's points, whose methods take and return arrays without the halo."""

    def __init__(self, extension: PeriodicExtension, windows: Windows) -> None:
        self.extension, self.inner_windows = extension, windows
        self.engine, self.radius, self.can_fuse_iterations = (
            windows.engine,
            windows.radius,
            windows.can_fuse_iterations,
        )
        self._weight_cache = IdentityCache()

    def _extend_weights(self, w: Array) -> Array:
        """Return `w` with its halo. The engines cache by the identity of shared weights."""
        if w.shape[0] > 1:
            return self.extension.add_halo(w)
        return self._weight_cache.get_or_compute(w, lambda: self.extension.add_halo(w))

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        y = self.extension.add_halo(y)
        return self.inner_windows.smooth(
            self._extend_weights(w), y, scales, derivative, needs_influence
        )

    def run_robust_iterations(
        self,
        prior: Array,
        y: Array,
        scales: ReferenceScales,
        iteration_count: int,
        zero_thresholds: Array,
    ) -> IterationResult | None:
        prior, y = self._extend_weights(prior), self.extension.add_halo(y)
        result = self.inner_windows.run_robust_iterations(
            prior, y, scales, iteration_count, zero_thresholds
        )
        return result and result._replace(weights=self.extension.remove_halo(result.weights))

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        w, variances = self._extend_weights(w), self.extension.add_halo(variances)
        return self.inner_windows.compute_variance(w, variances, derivative)
