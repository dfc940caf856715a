"""The offsets that a period, such as the week, adds to the baseline of events.

Each phase gets a robust straight line from cycle to cycle, so the offsets may grow or decay. The
lines and the baseline's curve are backfitted: each in turn to the residuals of the other. With
`selects_form`, the lines are constant and may scale with the curve, unless slopes fit clearly
better. Offsets are (B, N), in input order and units.
"""

import copy
from collections.abc import Iterable
from math import inf, nan
from typing import NamedTuple

from ..._inputs.batch import BatchArrays
from ..._inputs.chunk import Chunk, SharedFlags
from ..._inputs.options import ModelOptions
from ..._lib.arrays import row_dot, safe_divide
from ..._lib.typing import Array
from ..prepare.grid import GridFlags, GridMapping, from_phases, repeat_rows, to_phases
from ..prepare.series import PreparedSeries
from ..robust.iteration import RobustIteration

BACKFIT_ITERATION_COUNT = 3
MIN_POINTS_FOR_SLOPE = 8  # in a phase; with fewer its line is constant
PHASE_RADIUS_FACTOR = 10.0  # times the number of cycles, so that all have nearly the same weight
MAX_SQUARED_RESIDUAL_RATIO = 25.0  # a squared residual is clipped at this many times their mean
POOLED_VARIANCE_DF = 1.0  # the weight, in points, of the pooled variance in that of each phase
MIN_INTERACTION_F = 6.6  # the F statistic from which the offsets scale with the curve (p = 0.01)
MIN_SLOPE_F = 2.0  # the F statistic from which the slopes are kept; about 5% for a week


class SeasonalVariance(NamedTuple):
    variance_correction: Array  # (B, 1): the noise variance over that of the residuals
    phase_count: Array  # (B, 1): the number of phases that have a point
    relative_variance: Array  # of the noise in each point's phase, over that in all phases
    variance_df: Array  # the degrees of freedom of that estimate
    leverage: Array  # the variance of each point's offset, over the noise variance


def subtract_offsets(series: PreparedSeries, offsets: Array) -> PreparedSeries:
    """Return a copy with `offsets` subtracted from y. Its `summary` still identifies counts."""
    _ = series.target_windows, series.model.it and series.point_windows  # for the copies to share
    xp, new_series = series.engine.xp, copy.copy(series)
    offsets = xp.where(series.prior_weights > 0.0, series.points.to_engine_order(offsets, 0.0), 0.0)
    if series.overflow_scale is not None:
        offsets = offsets / series.overflow_scale
    new_series.y = series.y - offsets
    return new_series


class SeasonalBaseline:
    """The offsets of `series`, whose weights are NaN during events. All x are targets.

    `period` is in grid steps. An *ordinary* point is one outside the events.
    """

    offsets: Array  # from the baseline's curve; set by `deseasonalize_series`
    weights: Array  # the final weights of the points in their phases' lines

    def __init__(
        self, series: PreparedSeries, period: int, grid_flags: GridFlags, selects_form: bool
    ) -> None:
        self.series, self.period, self.engine = series, period, series.engine
        engine, xp, chunk = series.engine, series.engine.xp, series.chunk
        self.grid, self._selects_form = GridMapping(chunk, grid_flags), selects_form
        assert chunk.weights is not None
        # `exclude_points` has removed the gross errors from `finite_mask`.
        weights = xp.where(chunk.y.finite_mask, chunk.weights.values, nan)
        y, weights = self._to_phase_rows(chunk.y.values), self._to_phase_rows(weights)
        cycle_indices = xp.astype(engine.arrays.arange(y.shape[1]), engine.coord_dtype)
        lengths = xp.astype(repeat_rows(engine, self.grid.lengths, period), engine.coord_dtype)
        bandwidth = PHASE_RADIUS_FACTOR * lengths / period + 1.0
        arrays = BatchArrays(y, at=(cycle_indices,), weights=weights, span=bandwidth)
        it, is_adaptive = series.model.it, series.model.has_adaptive_iterations

        def prepare_phases(degree: int) -> PreparedSeries:
            model = ModelOptions(
                "bandwidth", it=it, degree=degree, has_adaptive_iterations=is_adaptive
            )
            return PreparedSeries(Chunk(arrays, model, engine, y.shape[1], SharedFlags(), {}))

        self._linear_series = prepare_phases(1)
        point_count = self._linear_series.point_count
        self._has_slope = point_count >= MIN_POINTS_FOR_SLOPE
        has_short_phase = engine.rows.any_true(~self._has_slope & (point_count > 0))
        self._constant_series = prepare_phases(0) if has_short_phase or selects_form else None

    def _to_phase_rows(self, array: Array) -> Array:
        array = self.engine.xp.broadcast_to(array, self.series.chunk.raw_arrays.y.shape)
        return to_phases(self.engine, self.grid.to_grid_order(array), self.period, nan)

    def _from_phase_rows(self, array: Array) -> Array:
        array = self.engine.xp.broadcast_to(array, self._linear_series.chunk.raw_arrays.y.shape)
        array = from_phases(self.engine, array, self.period, self.grid.size)
        return self.grid.to_input_order(array)

    def _fit_lines(self, curve: Array | None) -> Array:
        """Return the phases' lines through y minus `curve`, and set `weights`."""
        phase_curve = None if curve is None else self._to_phase_rows(curve)

        def fit_phases(phases: PreparedSeries) -> tuple[Array, Array]:
            phases = phases if phase_curve is None else subtract_offsets(phases, phase_curve)
            iteration = RobustIteration(phases)
            weights = iteration.compute_final_weights()
            return iteration.compute_curve(weights), phases.points.to_input_order(weights)

        results: Iterable[Array] = fit_phases(self._linear_series)
        if self._constant_series is not None:
            result_pairs = zip(results, fit_phases(self._constant_series), strict=True)
            results = (self.engine.xp.where(self._has_slope, *pair) for pair in result_pairs)
        line_values, self.weights = map(self._from_phase_rows, results)
        return line_values

    def _fit_curve(self, offsets: Array) -> Array:
        """Return the baseline's curve through y minus `offsets`."""
        return RobustIteration(subtract_offsets(self.series, offsets)).compute_result()

    def _backfit_offsets(self) -> Array:
        """Return the offsets from alternating fits of the phases' lines and of the curve."""
        center = self.series.to_input_units(self.series.center)
        offsets = self._fit_lines(None) - center
        for _ in range(1, BACKFIT_ITERATION_COUNT):
            offsets = self._fit_lines(self._fit_curve(offsets) - center) - center
        return offsets

    def _compute_residuals(self, offsets: Array) -> Array:
        """Return the residuals under `offsets`, in engine order and in units of `y_scale`."""
        new_series = subtract_offsets(self.series, offsets)
        return (
            new_series.y - RobustIteration(new_series).fit_points()
        ) / new_series.nonzero_y_scale

    def _scale_with_curve(self, offsets: Array) -> Array:
        """Return constant `offsets` plus the fitted multiple of their product with the curve.

        That is Tukey's (1949) one degree of freedom for nonadditivity. It is 0 if not significant.
        """
        series, xp, prior = self.series, self.engine.xp, self.series.prior_weights
        y_scale = series.to_input_units(series.nonzero_y_scale)
        total_weight = xp.sum(prior, axis=1, keepdims=True)

        def standardize_values(values: Array) -> Array:
            values = xp.where(xp.isnan(values), 0.0, values) / y_scale
            total = row_dot(prior, series.points.to_engine_order(values, 0.0))
            return values - safe_divide(total, total_weight)

        interaction = standardize_values(offsets) * standardize_values(self._fit_curve(offsets))
        regressor = series.points.to_engine_order(interaction, 0.0)
        scores = prior * regressor * self._compute_residuals(offsets)
        score = xp.sum(scores, axis=1, keepdims=True)
        # The sandwich variance keeps one large value of a skewed series from deciding the test.
        is_significant = score * score > MIN_INTERACTION_F * row_dot(scores, scores)
        coefficient = score / xp.where(is_significant, row_dot(prior * regressor, regressor), inf)
        return offsets + coefficient * interaction * y_scale

    def _select_seasonal_form(self) -> None:
        """Keep a series' slopes only if an F test prefers them to offsets that scale."""
        engine, xp, has_slope = self.engine, self.engine.xp, self._has_slope
        self._has_slope = xp.zeros_like(has_slope)
        scaled_offsets = self._scale_with_curve(self._backfit_offsets())
        full_rss, reduced_rss = (
            row_dot(self.series.prior_weights * residuals, residuals)
            for residuals in map(self._compute_residuals, (self.offsets, scaled_offsets))
        )
        has_slope = xp.broadcast_to(has_slope, (self._linear_series.y.shape[0], 1))
        slope_count = engine.rows.count_true(xp.reshape(has_slope, (-1, self.period)))
        slope_count = xp.astype(slope_count, engine.value_dtype)
        point_count = xp.astype(self.series.point_count, engine.value_dtype)
        df = point_count - self.period - slope_count
        is_significant = (reduced_rss - full_rss) * df > MIN_SLOPE_F * slope_count * full_rss
        is_significant = is_significant & (df > 0.0)
        self._has_slope = has_slope & repeat_rows(engine, is_significant, self.period)
        self.offsets = xp.where(is_significant, self.offsets, scaled_offsets)

    def deseasonalize_series(self) -> PreparedSeries:
        """Return the series minus its offsets, which are NaN in a phase with no ordinary point."""
        self.offsets = self._backfit_offsets()
        if self._selects_form:
            self._select_seasonal_form()
        return subtract_offsets(self.series, self.offsets)

    def estimate_variance(self, residuals: Array, weights: Array) -> SeasonalVariance:
        """Estimate the variances from the baseline's `residuals` and `weights`, in input order."""
        engine, xp, series, phase_series = (
            self.engine,
            self.engine.xp,
            self.series,
            self._linear_series,
        )

        def sum_phases(values: Array) -> Array:
            return xp.sum(xp.reshape(values, (-1, self.period)), axis=1, keepdims=True)

        def divide_or_one(numerator: Array, denominator: Array) -> Array:
            return xp.where(denominator > 0.0, safe_divide(numerator, denominator), 1.0)

        counts = xp.broadcast_to(phase_series.point_count, (phase_series.y.shape[0], 1))
        counts = xp.astype(counts, engine.value_dtype)
        term_counts = xp.sign(counts) + xp.astype(self._has_slope, engine.value_dtype)
        phase_count, point_count = sum_phases(xp.sign(counts)), sum_phases(counts)
        # The curve alone would have used the terms of one phase.
        curve_fraction = divide_or_one(xp.ones_like(phase_count), phase_count)
        residual_df = point_count - sum_phases(term_counts) * (1.0 - curve_fraction)

        prior = series.points.to_input_order(series.prior_weights)
        y_scale, is_active = series.to_input_units(series.nonzero_y_scale), prior > 0.0
        residuals = xp.where(is_active, residuals, 0.0) / y_scale
        weighted_rss = row_dot(xp.where(is_active, weights, 0.0) * residuals, residuals)
        max_square = MAX_SQUARED_RESIDUAL_RATIO * divide_or_one(weighted_rss, point_count)
        squared_residuals = xp.minimum(
            xp.where(is_active, prior, 0.0) * residuals * residuals, max_square
        )
        squared_residuals = self._to_phase_rows(squared_residuals)
        phase_rss = xp.sum(
            xp.where(squared_residuals > 0.0, squared_residuals, 0.0), axis=1, keepdims=True
        )
        pooled_variance = divide_or_one(sum_phases(phase_rss), sum_phases(counts - term_counts))
        pooled_variance = repeat_rows(engine, pooled_variance, self.period)
        phase_df = counts - term_counts + POOLED_VARIANCE_DF
        variance = divide_or_one(
            phase_rss + POOLED_VARIANCE_DF * pooled_variance, phase_df * pooled_variance
        )

        def compute_leverage(phases: PreparedSeries) -> Array:
            weights = xp.astype(phases.prior_weights > 0.0, engine.value_dtype)
            return phases.finalize_output(phases.target_windows.compute_variance(weights, weights))

        leverage = compute_leverage(phase_series)
        if self._constant_series is not None:
            leverage = xp.where(self._has_slope, leverage, compute_leverage(self._constant_series))
        return SeasonalVariance(
            divide_or_one(point_count, residual_df),
            xp.where(phase_count > 0.0, phase_count, 1.0),
            *map(self._from_phase_rows, (variance, phase_df, leverage)),
        )
