"""Global and local weighted means, and the shrinkage of one toward the other.

Values for each point are (B, N) in the engine's order, and global means are (B, 1).
"""

from math import inf, tau
from typing import NamedTuple

from ..._engines.base import Engine, Points, Span, Windows
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.formulas.robust import fill_nan_from_previous
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot, safe_divide
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..prepare.periodic import PeriodicExtension, PeriodicWindows
from ..prepare.segments import LagStatistics, Segments, find_ties
from ..prepare.series import PreparedSeries
from .formulas import compute_shrinkage_weight
from .kernel_constants import compute_kernel_constants

LOCAL_MEAN_SPEC = PassSpec("tricube", 0)
RADIUS_DIVISOR = 6  # a local mean's radius is the point count over this, within the bounds below
MIN_RADIUS, MAX_RADIUS = 12, 24
# From this row width on, few series have so many missing values that their radius is smaller.
MIN_WIDTH_FOR_SHARED_RADIUS = 4 * RADIUS_DIVISOR * MAX_RADIUS
# Local means, or their trend, get weight from this multiple of their null variance on.
NULL_VARIANCE_RATIO, TREND_NULL_RATIO = 1.8, 4.0
TREND_NULL_RATIO_PER_AXIS = 1.5  # added to TREND_NULL_RATIO for each further coordinate


class FixedScales(NamedTuple):
    """The reference scales of a pass over values other than y."""

    y_scale: Array
    typical_weight: Array


@fuse_rows
def _divide_weights(
    engine: Engine, weights: Array, typical_weight: Array, point_count: Array
) -> Array:
    return weights / engine.xp.where(point_count > 0, typical_weight, 1.0)


def normalize_prior_weights(series: PreparedSeries) -> Array:
    """Return the prior weights over their typical value."""
    weights = series.prior_weights
    if not series.is_weighted:
        return weights
    return _divide_weights(series.engine, weights, series.typical_weight, series.point_count)


class MeanWeights(NamedTuple):
    """The weights of a global mean, as an argument of a row function."""

    values: Array  # from `normalize_prior_weights`
    point_count: Array  # (B, 1), as floats

    def compute_mean(self, values: Array) -> Array:
        return row_dot(self.values, values) / self.point_count


class LocalMeanDesign(NamedTuple):
    """The inputs of `LocalMeanTest` that describe the points, as an argument of a row function."""

    weights: MeanWeights
    effective_size: Array  # (B, 1): the effective sample size of a local mean
    coordinates: list[Array]  # along which a trend in the local means is tested for
    is_periodic: bool  # whether `coordinates` are the cosine and the sine of one angle


class LocalMeanTest:
    """Tests whether local means differ from the global one by more than noise explains.

    `design_effect` is the variance inflation from unequal weights. A row function can use this.
    """

    def __init__(self, engine: Engine, design: LocalMeanDesign, design_effect: Array | float):
        self.xp, self.design, self.design_effect = engine.xp, design, design_effect
        xp, compute_mean = engine.xp, design.weights.compute_mean
        self.axes = [axis - compute_mean(axis) for axis in design.coordinates]
        variances = [compute_mean(axis * axis) for axis in self.axes]
        if design.is_periodic:
            variances = [0.5 * (variances[0] + variances[1])] * 2
        self.axis_norms = [xp.sqrt(xp.where(value > 0.0, value, inf)) for value in variances]

    def compute_local_weight(self, deviations: Array, variance: Array) -> Array:
        """Return the weight of local means that have these `deviations` from the global mean.

        `variance` is that of the averaged values. A linear trend is tested separately, since far
        fewer points reveal it.
        """
        weights, variance = self.design.weights, variance * self.design_effect
        local_n, n = self.design.effective_size, weights.point_count
        null_variance = NULL_VARIANCE_RATIO * variance / (local_n * (1.0 + local_n / n))
        local_weight = compute_shrinkage_weight(
            weights.compute_mean(deviations * deviations), null_variance
        )
        trend_variance = sum(
            (weights.compute_mean(deviations * axis) / norm) ** 2
            for axis, norm in zip(self.axes, self.axis_norms, strict=True)
        )
        null_ratio = TREND_NULL_RATIO + TREND_NULL_RATIO_PER_AXIS * (len(self.axes) - 1)
        trend_weight = compute_shrinkage_weight(trend_variance, null_ratio * variance / n)
        return self.xp.maximum(local_weight, trend_weight)


@fuse_rows
def _compute_window_sizes(
    engine: Engine, point_count: Array, squared_norm: float, full_radius: float
) -> tuple[Array, Array, Array, Array]:
    """Return `point_count` as floats, and the radius and the effective size of a local mean.

    The last result is whether a series has points, and a radius below `full_radius`.
    """
    n = engine.xp.astype(point_count, engine.value_dtype)
    radius = clip_value(engine.xp.floor(n / RADIUS_DIVISOR), MIN_RADIUS, MAX_RADIUS)
    return n, radius, radius / squared_norm, (radius < full_radius) & (n > 0.0)


class WeightedMeans:
    """Local means of one chunk's series, under the prior weights."""

    def __init__(self, series: PreparedSeries) -> None:
        self.series, self.engine = series, series.engine
        self.prior_weights = normalize_prior_weights(series)
        self._width = width = series.chunk.raw_arrays.y.shape[1]
        self._full_radius = float(min(max(width // RADIUS_DIVISOR, MIN_RADIUS), MAX_RADIUS))
        squared_norm = compute_kernel_constants(LOCAL_MEAN_SPEC).squared_norm
        self.point_count, self.radius, self.effective_size, self._is_short = _compute_window_sizes(
            self.engine, series.point_count, squared_norm, self._full_radius
        )
        self.lags, self.ties = self._find_lags_and_ties()
        self.weights = MeanWeights(self.prior_weights, self.point_count)

    def _find_lags_and_ties(self) -> tuple[LagStatistics, Segments | None]:
        """Return the lag statistics, and the runs of equal x, or None if there are none."""
        series, lags = self.series, LagStatistics(self.series)
        return lags, lags.ties if series.period is None else find_ties(series.points)

    @cached
    def _indices(self) -> Array:
        return self.series.chunk.make_default_x()

    def _has_short_series(self) -> bool:
        """Return whether a series may have a smaller radius than one without missing values."""
        if self._width >= MIN_WIDTH_FOR_SHARED_RADIUS and self._is_short.shape[0] > 1:
            return self.engine.requirements.needs_slow_path(self._is_short)
        return self.engine.rows.may_have_true(lambda: self._is_short)

    @cached
    def _windows(self) -> Windows:
        """Windows over the column indices, which series share whatever their x."""
        if self.series.period is not None:
            return self._build_periodic_windows()
        engine, is_shared = self.engine, not self._has_short_series()

        def build_windows() -> Windows:
            points = Points(self._indices, engine.arrays.scalar(self._width))
            if is_shared:
                radii = engine.arrays.scalar(self._full_radius, engine.coord_dtype)
            else:
                radii = engine.xp.astype(self.radius, engine.coord_dtype, copy=False)
            span = Span(radii, True, 2 * MAX_RADIUS)
            return engine.find_windows(points, points, span, LOCAL_MEAN_SPEC)

        return self.series.chunk.get_or_compute("local_mean_windows", is_shared, build_windows)

    def _build_periodic_windows(self) -> Windows:
        """Return windows over periodic indices, which do not depend on where the cycle starts."""
        engine, xp, series = self.engine, self.engine.xp, self.series
        n, width = xp.astype(series.point_count, engine.coord_dtype), self._width
        points = Points(xp.where(self._indices < n, self._indices, inf), series.point_count)
        has_missing = series.points.sorted_observed_mask is not None
        extension = PeriodicExtension(engine, points, has_missing, n, min(width, MAX_RADIUS))
        radius = xp.minimum(xp.astype(self.radius, engine.coord_dtype), n + 1.0)
        span = Span(radius, True, 2 * MAX_RADIUS)
        windows = engine.find_windows(extension.points, points, span, LOCAL_MEAN_SPEC)
        return PeriodicWindows(extension, windows)

    @cached
    def _tie_counts(self) -> Array:
        """The number of points that have each point's x."""
        assert self.ties is not None
        return self.ties.broadcast_sums(self.series.points.make_unit_weights())

    def _average_over_ties(self, values: Array) -> Array:
        """Return `values`, with each replaced by the mean over the points at its x."""
        if self.ties is None:
            return values
        xp, is_tied = self.engine.xp, (self._tie_counts > 1.0) & (self.series.points.values < inf)
        means = self.ties.broadcast_sums(values) / xp.where(is_tied, self._tie_counts, 1.0)
        return xp.where(is_tied, means, values)

    @cached
    def _pass_weights(self) -> Array:
        return self._average_over_ties(self.prior_weights)

    def compute_local_mean(self, values: Array, global_mean: Array | float) -> Array:
        """Return the local means of `values`, whose magnitude is about 1.

        A window with no weight gives `global_mean` or NaN.
        """
        engine, weights, one = self.engine, self._pass_weights, self.engine.arrays.scalar(1.0)
        if self.ties is None:
            return self._windows.smooth(weights, values, FixedScales(one, one))[0]
        weighted_values = self._average_over_ties(self.prior_weights * values)
        values = weighted_values / engine.xp.where(weights > 0.0, weights, inf)
        means = self._windows.smooth(weights, values, FixedScales(one, one))[0]
        return self._average_over_ties(fill_nan_from_previous(means, global_mean))

    def _get_coordinates(self) -> list[Array]:
        """Return the coordinates along which a trend in the local means is tested for."""
        xp = self.engine.xp
        indices = xp.astype(self._indices, self.engine.value_dtype, copy=False)
        ranks = self._average_over_ties(indices)
        if self.series.period is None:
            return [ranks]
        angles = safe_divide(tau * ranks, self.point_count)
        return [xp.cos(angles), xp.sin(angles)]

    def describe_design(self) -> LocalMeanDesign:
        coordinates, is_periodic = self._get_coordinates(), self.series.model.period is not None
        return LocalMeanDesign(self.weights, self.effective_size, coordinates, is_periodic)
