"""STL (Cleveland, Cleveland, McRae and Terpenning, 1990), and MSTL for several periods.

Values and weights are (B, size), on the series' regular grid.
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

from ..._engines import tuning
from ..._engines.base import Engine
from ..._engines.formulas.robust import center_values, compute_abs_residual, compute_stl_bisquare
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import ceil_div, safe_divide
from ..._lib.typing import Array
from ..prepare.base import compute_observed_mask, intersect_masks
from ..prepare.grid import (
    GRID_INPUTS,
    GridFlags,
    GridMapping,
    from_phases,
    gather_or_nan,
    to_phases,
)
from ..spec import PER_POINT, Arguments, OutputSpec, declare_statistic
from .knots import GridRows
from .loess import LazyScales, LoessParams, make_unit_scales
from .phases import Phases, estimate_initial_trend, split_phases
from .smoothers import (
    SmootherFactory,
    build_low_pass_filter,
    build_series_smoother,
    build_subseries_smoother,
    concat_columns,
    prefers_dense_matrix,
)


class StlPeriodParams(NamedTuple):
    """One period, and the three smoothers that estimate its season."""

    period: int
    seasonal: LoessParams
    trend: LoessParams
    low_pass: LoessParams


class StlParams(NamedTuple):
    period_params: tuple[StlPeriodParams, ...]  # in ascending order of period
    inner_iteration_count: int
    outer_iteration_count: int
    mstl_iteration_count: int  # sweeps over all the periods
    is_mstl: bool  # whether a series skips a period unless it is longer than two cycles

    def get_min_length(self, index: int) -> int:
        """Return the number of slots that a series needs for the period at `index`."""
        period = self.period_params[index].period
        return 2 * period + 1 if self.is_mstl else period


class StlComponents(NamedTuple):
    trend: Array
    seasons: Array  # of all periods, concatenated along axis 1
    resid: Array
    weights: Array


class PeriodComponents(NamedTuple):
    trend: Array
    season: Array
    robustness_weights: Array  # of the last outer iteration, without the prior weights


class GridComponents(NamedTuple):
    """The components of the centered series, on the grid."""

    trend: Array
    seasons: list[Array]
    robustness_weights: Array


class StlSmoothers(NamedTuple):
    phases: Phases | None  # None unless values are missing
    subseries: SmootherFactory
    low_pass: Callable[[Array, LazyScales], Array]
    trend: SmootherFactory


@fuse_rows
def _exclude_missing_values(engine: Engine, y: Array, mask: Array) -> tuple[Array, Array, Array]:
    """Return `y` with inf outside `mask`, the number of points, and `mask` as weights."""
    xp = engine.xp
    return xp.where(mask, y, inf), engine.rows.count_true(mask), xp.astype(mask, engine.value_dtype)


@fuse_rows
def _normalize_weights(engine: Engine, weights: Array, unit_weights: Array) -> Array:
    """Return `weights` over each row's maximum, and 0 where `unit_weights` is 0."""
    weights = engine.xp.where(unit_weights > 0.0, weights, 0.0)
    return safe_divide(weights, engine.xp.max(weights, axis=1, keepdims=True))


@fuse_rows
def _compute_robust_weights(
    engine: Engine,
    y: Array,
    season: Array,
    trend: Array,
    prior: Array,
    widths: Array,
    point_count: Array,
    y_scale: Array,
) -> Array:
    """Return `prior` times the bisquare of the residuals over their median.

    That median is raised above rounding errors, which are random.
    """
    xp, rows = engine.xp, engine.rows
    residuals = rows.map_formula(compute_abs_residual, y - season, trend, prior)
    median = rows.select_ranks(residuals, widths, point_count - xp.sign(point_count))
    min_scale = engine.residual_rtol * y_scale
    scale = xp.where((median > 0.0) & (median < min_scale), min_scale, median)
    return rows.map_formula(compute_stl_bisquare, residuals, scale, prior)


@fuse_rows
def _finalize_components(
    engine: Engine,
    components: GridComponents,
    y: Array,
    observed_mask: Array | None,
    point_to_grid: Array | None,
    median: Array,
    is_valid: Array | None,
) -> tuple[Array, list[Array], Array, Array]:
    """Return the trend, seasons, residuals and weights, in input order like `y`.

    They are NaN for the series outside `is_valid`, (B, 1). A mask of None is true everywhere.
    """
    xp = engine.xp

    def finalize_output(array: Array) -> Array:
        array = array if point_to_grid is None else gather_or_nan(engine, array, point_to_grid)
        return array if is_valid is None else xp.where(is_valid, array, nan)

    trend = finalize_output(components.trend) + median
    seasons = [finalize_output(season) for season in components.seasons]
    resid, weights = y - sum(seasons, trend), finalize_output(components.robustness_weights)
    if observed_mask is not None:
        resid, weights = (xp.where(observed_mask, array, nan) for array in (resid, weights))
    return trend, seasons, resid, weights


class Decomposer:
    """A chunk's series on their grid: `y` centered on its median, and `prior_weights` up to 1."""

    def __init__(self, chunk: Chunk, grid_flags: GridFlags) -> None:
        self.chunk, self.engine, self.is_ragged = chunk, chunk.engine, grid_flags.is_ragged
        engine, xp = chunk.engine, chunk.engine.xp
        self.grid = grid = GridMapping(chunk, grid_flags)
        y, weights = chunk.y.values, chunk.weights  # a GPU then reads both arrays' flags at once
        self.observed_mask = mask = compute_observed_mask(chunk.y, weights)
        if weights is not None and weights.has_zeros:
            mask = intersect_masks(mask, weights.values > 0.0)
        if grid_flags.needs_mapping:
            y = grid.to_grid_order(y if mask is None else xp.where(mask, y, nan))
            mask = xp.isfinite(y) if mask is not None or grid_flags.has_absent_points else None
        if mask is None:
            point_count = engine.arrays.scalar(grid.size)
            self.prior_weights = engine.arrays.full((1, grid.size), 1.0)
        else:
            mask = xp.broadcast_to(mask, y.shape)
            y, point_count, self.prior_weights = _exclude_missing_values(engine, y, mask)
        self.is_weighted = weights is not None
        if weights is not None:
            prior = _normalize_weights(
                engine, grid.to_grid_order(weights.values), self.prior_weights
            )
            self.prior_weights = xp.broadcast_to(prior, y.shape)
        self.rows = GridRows(grid.size, grid.lengths, mask)
        self.summary = engine.rows.summarize(y, engine.arrays.scalar(grid.size), point_count)
        self.y = engine.rows.map_formula(center_values, y, self.summary.median, self.prior_weights)
        self._smoother_cache: dict[StlPeriodParams, StlSmoothers] = {}

    def _make_valid_mask(self) -> Array:
        """Return the mask of the slots within each series' length, whether observed or not."""
        return self.engine.arrays.arange(self.rows.size) < self.rows.lengths

    def _get_smoothers(self, params: StlPeriodParams) -> StlSmoothers:
        engine, rows, get_or_compute = self.engine, self.rows, self.chunk.get_or_compute
        # The grid has replaced x, so this is true unless the batch has a single series.
        is_shared = self.chunk.shared.x

        def build_low_pass() -> Callable[[Array, LazyScales], Array]:
            valid_mask = self._make_valid_mask() if self.is_ragged else None
            valid_rows = rows._replace(observed_mask=valid_mask)
            return build_low_pass_filter(engine, valid_rows, params.period, params.low_pass)

        def build_smoothers() -> StlSmoothers:
            is_reusable, period = is_shared and not self.is_ragged, params.period
            phases = None if rows.observed_mask is None else split_phases(engine, rows, period)
            return StlSmoothers(
                phases,
                build_subseries_smoother(engine, rows, period, params.seasonal, phases),
                get_or_compute(("low pass", params), is_reusable, build_low_pass),
                build_series_smoother(engine, rows, params.trend),
            )

        if params not in self._smoother_cache:
            is_reusable = is_shared and rows.observed_mask is None
            self._smoother_cache[params] = get_or_compute(params, is_reusable, build_smoothers)
        return self._smoother_cache[params]

    def _compute_phase_means(self, values: Array, period: int) -> Array:
        """Return at each slot the mean of `values` over its phase, within the series' length."""
        engine, xp, size = self.engine, self.engine.xp, self.rows.size
        weights = xp.astype(self._make_valid_mask(), engine.value_dtype)
        sums, total_weights = (
            xp.sum(to_phases(engine, terms, period, 0.0), axis=1, keepdims=True)
            for terms in xp.broadcast_arrays(values * weights, weights)
        )
        shape = sums.shape[0], ceil_div(size, period)
        means = xp.broadcast_to(safe_divide(sums, total_weights), shape)
        return from_phases(engine, means, period, size)

    def _decompose_period(
        self, y: Array, scales: LazyScales, params: StlPeriodParams, stl_params: StlParams
    ) -> PeriodComponents:
        """Run STL's inner and outer loops on `y` for one period."""
        engine, rows, summary, prior = self.engine, self.rows, self.summary, self.prior_weights
        smoothers, trend = self._get_smoothers(params), None
        if smoothers.phases is not None and rows.observed_mask is not None:
            phase_arguments = smoothers.phases.mean_slots, engine.arrays.scalar(params.period)
            trend = estimate_initial_trend(
                engine, y, rows.observed_mask, *phase_arguments, summary.point_count, rows.lengths
            )
        weights = prior if self.is_weighted else None
        robustness_weights = engine.xp.sign(prior) if self.is_weighted else prior
        for remaining_count in reversed(range(stl_params.outer_iteration_count + 1)):
            smooth_phases = smoothers.subseries(weights, scales)
            smooth_trend = smoothers.trend(weights, scales)
            for _ in range(stl_params.inner_iteration_count):
                season = smoothers.low_pass(smooth_phases(y, trend), scales)
                trend = smooth_trend(y, season)
            assert trend is not None
            if remaining_count:
                weights = self._compute_weights(y, season, trend, prior)
            if remaining_count == 1 and self.is_weighted:
                robustness_weights = self._compute_weights(y, season, trend, robustness_weights)
            elif remaining_count == 1:
                robustness_weights = weights
        assert trend is not None
        if params.seasonal.window is None:
            season = self._compute_phase_means(season, params.period)
        return PeriodComponents(trend, season, robustness_weights)

    def _compute_weights(self, y: Array, season: Array, trend: Array, prior: Array) -> Array:
        summary = self.summary
        return _compute_robust_weights(
            self.engine,
            y,
            season,
            trend,
            prior,
            summary.widths,
            summary.point_count,
            summary.y_scale,
        )

    def _sweep_periods(self, y: Array, scales: LazyScales, stl_params: StlParams) -> GridComponents:
        """Decompose `y` by each period in turn, after subtracting the seasons of the others."""
        xp, all_params = self.engine.xp, stl_params.period_params
        period_count = sum(
            stl_params.get_min_length(i) <= self.rows.size for i in range(len(all_params))
        )
        seasons: dict[int, Array] = {}
        components = None
        for index in [*range(period_count)] * stl_params.mstl_iteration_count:
            previous = components
            y = y if previous is None else y - previous.season
            y = y + seasons[index] if index in seasons else y
            components = self._decompose_period(y, scales, all_params[index], stl_params)
            if index and previous is not None and self.is_ragged:
                has_period = self.rows.lengths >= stl_params.get_min_length(index)
                fallbacks = previous.trend, 0.0, previous.robustness_weights
                components = PeriodComponents(
                    *map(xp.where, [has_period] * 3, components, fallbacks)
                )
            seasons[index] = components.season
        assert components is not None
        skipped_seasons = [xp.zeros_like(y) for _ in all_params[period_count:]]
        return GridComponents(
            components.trend, [*seasons.values(), *skipped_seasons], components.robustness_weights
        )

    def decompose_series(self, stl_params: StlParams) -> GridComponents:
        """Return the components of `y`, for a grid that is long enough for the first period.

        Without missing values or any weights they are linear in y. So many short series can share
        a decomposition of the identity matrix, and each component is then one matrix product.
        """
        engine, y, size = self.engine, self.y, self.rows.size
        is_linear = self.rows.observed_mask is None and not (
            self.is_weighted or stl_params.outer_iteration_count
        )
        if not (
            is_linear
            and prefers_dense_matrix(engine, size)
            and y.shape[0] >= tuning.MIN_SERIES_PER_SLOT * size
        ):
            return self._sweep_periods(
                y, LazyScales(engine, lambda: self.summary.y_scale), stl_params
            )
        identity = engine.xp.eye(size, dtype=engine.value_dtype, device=engine.arrays.device)
        trend, seasons, weights = self._sweep_periods(
            identity, make_unit_scales(engine), stl_params
        )
        return GridComponents(y @ trend, [y @ season for season in seasons], weights)


def _restore_params(values: list[Any]) -> StlParams:
    """Return the `StlParams` from their JSON form, `values`."""
    period_fields, *other_fields = values
    period_params = (
        StlPeriodParams(period, *map(LoessParams._make, loess_fields))
        for period, *loess_fields in period_fields
    )
    return StlParams(tuple(period_params), *other_fields)


def _estimate_cost(arguments: Arguments) -> tuple[int, float]:
    """Return the number of passes, three for each inner iteration, and the widest window."""
    params: StlParams = arguments["stl_params"]
    windows = (max(p.trend.window or 0, p.seasonal.window or inf) for p in params.period_params)
    return 3 * params.inner_iteration_count * (params.outer_iteration_count + 1), max(windows)


_PER_POINT_AND_PERIOD = OutputSpec(
    lambda batch, arguments: batch.y.shape[-1] * len(arguments["stl_params"].period_params)
)


@declare_statistic(
    "stl",
    dict.fromkeys(StlComponents._fields, PER_POINT) | {"seasons": _PER_POINT_AND_PERIOD},
    parameters={"stl_params": _restore_params, "grid_flags": GridFlags._make},
    optional_inputs=GRID_INPUTS,
    needs_exact_attempt=True,  # rounding errors grow with each robust iteration
    estimate_cost=_estimate_cost,
)
def decompose_chunk(chunk: Chunk, stl_params: StlParams, grid_flags: GridFlags) -> StlComponents:
    """Return each series' trend, seasons, residuals and robustness weights, in input order."""
    engine, decomposer = chunk.engine, Decomposer(chunk, grid_flags)
    grid, summary, min_length = decomposer.grid, decomposer.summary, stl_params.get_min_length(0)
    if grid.size < min_length:
        nans = engine.arrays.full((1, chunk.raw_arrays.y.shape[1]), nan)
        seasons = [nans] * len(stl_params.period_params)
        return StlComponents(nans, concat_columns(engine, seasons), nans, nans)
    is_valid = None if decomposer.rows.observed_mask is None else summary.point_count > 0
    if grid_flags.is_ragged:
        is_valid = intersect_masks(is_valid, grid.lengths >= min_length)
    trend, seasons, resid, weights = _finalize_components(
        engine,
        decomposer.decompose_series(stl_params),
        chunk.y.values,
        decomposer.observed_mask,
        grid.point_to_grid,
        summary.median,
        is_valid,
    )
    return StlComponents(trend, concat_columns(engine, seasons), resid, weights)
