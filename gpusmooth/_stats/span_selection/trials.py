"""Trials: non-robust fits at candidate spans, and the statistics of their residuals."""

import itertools
from collections.abc import Hashable, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from ..._engines.base import Engine, Points, Span, Windows
from ..._engines.formulas.local_fit import PassSpec, compute_neighbor_count
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..formulas import clip_below
from ..inference.formulas import compute_weighted_residual
from ..inference.local_means import LOCAL_MEAN_SPEC
from ..prepare.segments import LagStatistics
from ..prepare.series import PreparedSeries
from ..robust.gross_errors import PILOT_NEIGHBORS, compute_local_mean
from .periodogram import PeriodicComponent, find_periodic_component

MIN_RESIDUAL_DF_FRACTION = 1e-8  # with fewer residual df per point, a fit interpolates
VARIANCE_NEIGHBORS = 30  # in the window of the local noise variance
NORMAL_DISPERSION = 1.1  # mean(v²) / mean(v)² of that variance v for homoscedastic noise
DETRENDING_FRAC = 1.0  # of the fit whose residuals are tested for a periodic component

TrialSpan = tuple[float, PassSpec | None]  # `frac`, and a `PassSpec` or None for the model's


class TrialStatistics(NamedTuple):
    """Statistics of a non-robust fit's residuals, with a column for each span."""

    mse: Array  # their weighted mean square
    df: Array
    # The mean square with each point left out of its own window, or inf. It is None unless
    # `needs_loo`, and the correlations are None unless `noise="auto"`.
    loo_mse: Array | None = None
    lag1_correlation: Array | None = None
    lag2_correlation: Array | None = None


class TrialWeights(NamedTuple):
    """The weights and scales of a trial's rows. They are also its `ReferenceScales`."""

    prior_weights: Array
    sqrt_fractions: Array  # the root of each point's fraction of the total weight
    nonzero_y_scale: Array
    y_scale: Array
    typical_weight: Array


class SpanGroup(NamedTuple):
    """Spans that one pass fits. For several, each has its own copy of the chunk's rows."""

    fracs: tuple[float, ...]
    pass_spec: PassSpec | None


class StackedRows(NamedTuple):
    """The copies of a chunk's rows for a `SpanGroup`."""

    fracs: Array  # (K, 1)
    windows: Windows
    weights: TrialWeights


def make_row_vector(engine: Engine, values: Sequence[float]) -> Array:
    """Return the `values` as a (1, K) array of `coord_dtype`."""
    return engine.arrays.to_device(np.array([values], float), engine.coord_dtype)


@fuse_rows
def _repeat_rows(engine: Engine, rows: list[Array], column: Array) -> list[Array]:
    """Return each of the single `rows` once for each row of `column`."""
    return [row + engine.xp.zeros_like(column, dtype=row.dtype) for row in rows]


def _stack_copies(engine: Engine, arrays: Sequence[Array], fracs: Array) -> list[Array]:
    """Return `arrays` with a copy of their rows for each of `fracs`. A shared row stays single."""
    xp = engine.xp
    flat_arrays = [xp.reshape(array, (1, -1)) for array in arrays if array.shape[0] > 1]
    copies = iter(_repeat_rows(engine, flat_arrays, fracs) if flat_arrays else ())
    return [a if a.shape[0] == 1 else xp.reshape(next(copies), (-1, a.shape[1])) for a in arrays]


@fuse_rows
def _compute_sqrt_fractions(engine: Engine, weights: Array) -> Array:
    return engine.xp.sqrt(weights / engine.xp.sum(weights, axis=1, keepdims=True))


def _compute_residuals(weights: TrialWeights, y: Array, fit: Array) -> Array:
    return compute_weighted_residual(y, fit, weights.nonzero_y_scale, weights.sqrt_fractions)


@fuse_rows
def _summarize_fit(
    engine: Engine, weights: TrialWeights, y: Array, fit: Array, influence: Array, needs_loo: bool
) -> tuple[Array, TrialStatistics]:
    """Return the weighted residuals, and their statistics other than the correlations."""
    xp, residuals, loo_mse = engine.xp, _compute_residuals(weights, y, fit), None
    if needs_loo:
        residual_fractions = 1.0 - weights.prior_weights * influence
        is_usable = xp.min(residual_fractions, axis=1, keepdims=True) > MIN_RESIDUAL_DF_FRACTION
        loo_residuals = residuals / residual_fractions
        loo_mse = xp.where(is_usable, row_dot(loo_residuals, loo_residuals), inf)
    df = row_dot(weights.prior_weights, influence)
    return residuals, TrialStatistics(row_dot(residuals, residuals), df, loo_mse)


@fuse_rows
def _compute_relative_squares(
    engine: Engine, weights: TrialWeights, y: Array, fit: Array, point_count: Array
) -> Array:
    """Return the squared weighted residuals over their mean."""
    xp, squares = engine.xp, _compute_residuals(weights, y, fit) ** 2
    rss = xp.sum(squares, axis=1, keepdims=True)
    return xp.astype(point_count, engine.value_dtype) * squares / xp.where(rss > 0.0, rss, inf)


@fuse_rows
def _compute_dispersion(
    engine: Engine, variances: Array, prior_weights: Array, point_count: Array
) -> Array:
    xp = engine.xp
    variances = xp.where(prior_weights > 0.0, variances, 0.0)
    normal_sum = NORMAL_DISPERSION * xp.astype(point_count, engine.value_dtype)
    return clip_below(row_dot(variances, variances) / normal_sum, 1.0)


@fuse_rows
def _count_neighbors(engine: Engine, fracs: Array, point_counts: Array) -> Array:
    """Return the neighbor counts, (K, B), of `fracs`, (K, 1), and `point_counts`, (1, B)."""
    point_counts = engine.xp.astype(point_counts, engine.coord_dtype)
    return compute_neighbor_count(fracs, point_counts, 2.0, 2 * engine.coord_eps)


class TrialRunner:
    """Fits the rows of `series`. If `is_reused`, it caches windows for trials on another `y`."""

    def __init__(self, series: PreparedSeries, needs_loo: bool, is_reused: bool = False) -> None:
        self.series, self.engine, self.needs_loo = series, series.engine, needs_loo
        self.y, prior_weights = series.y, series.prior_weights
        self.lags = LagStatistics(series) if series.model.noise == "auto" else None
        scales = series.nonzero_y_scale, series.y_scale, series.typical_weight
        sqrt_fractions = _compute_sqrt_fractions(self.engine, prior_weights)
        self._weights = TrialWeights(prior_weights, sqrt_fractions, *scales)
        self._row_count, width = self.y.shape
        self._size = self._row_count * width
        # A chunk that exhausts the memory is halved, so one row must need no cache.
        is_cached = is_reused and self._row_count > 1
        self._cache_capacity = self.engine.max_cached_targets // self._size if is_cached else 0
        self._cached_windows: dict[Hashable, Windows] = {}
        self._stacks: dict[SpanGroup, StackedRows] = {}
        self._periodic_component: PeriodicComponent | None = None

    def _get_windows(self, frac: float, min_neighbors: int, pass_spec: PassSpec | None) -> Windows:
        key = frac, min_neighbors, pass_spec
        windows = self._cached_windows.get(key) or self.series.get_windows(False, *key)
        if len(self._cached_windows) < self._cache_capacity:
            self._cached_windows[key] = windows
        return windows

    def _group_spans(self, spans: Sequence[TrialSpan]) -> list[SpanGroup]:
        """Group adjacent spans of one `PassSpec` if the chunk is too small to fill the device."""
        series, has_ties = self.series, self.lags is not None and self.lags.ties is not None
        is_small = len(spans) * self._size <= self.engine.max_stacked_points
        is_supported = series.period is None and series.model.pass_spec.is_polynomial
        if has_ties or not (is_small and is_supported):
            return [SpanGroup((frac,), pass_spec) for frac, pass_spec in spans]
        groups = itertools.groupby(spans, key=lambda span: span[1])
        return [SpanGroup(tuple(frac for frac, _ in group), spec) for spec, group in groups]

    def _build_stack(self, group: SpanGroup) -> StackedRows:
        engine, xp, points = self.engine, self.engine.xp, self.series.points
        fracs = make_row_vector(engine, group.fracs).mT
        arrays = points.values, points.point_count, *self._weights
        x, point_count, *weights = _stack_copies(engine, arrays, fracs)
        row_counts = xp.broadcast_to(points.point_count.mT, (1, self._row_count))
        counts = _count_neighbors(engine, fracs, row_counts)
        span = Span(xp.reshape(counts, (-1, 1)), False, max(max(group.fracs) * x.shape[1], 2))
        stacked_points, pass_spec = Points(x, point_count), self.series.model.pass_spec
        windows = engine.find_windows(
            stacked_points, stacked_points, span, group.pass_spec or pass_spec
        )
        return StackedRows(fracs, windows, TrialWeights(*weights))

    def _fit_group(self, group: SpanGroup) -> tuple[Array, TrialStatistics]:
        """Return the weighted residuals and their statistics, with B rows for each span."""
        if len(group.fracs) == 1:
            windows = self._get_windows(group.fracs[0], 2, group.pass_spec)
            weights, y = self._weights, self.y
        else:
            if group not in self._stacks:
                self._stacks[group] = self._build_stack(group)
            fracs, windows, weights = self._stacks[group]
            (y,) = _stack_copies(self.engine, [self.y], fracs)
        fit, influence = windows.smooth(weights.prior_weights, y, weights, needs_influence=True)
        return _summarize_fit(self.engine, weights, y, fit, influence, self.needs_loo)

    def _run_group(self, group: SpanGroup) -> TrialStatistics:
        """Return the statistics of `group`, with B rows for each span."""
        residuals, trial = self._fit_group(group)
        if self.lags is None:
            return trial
        residuals = self.lags.aggregate_ties(residuals)
        is_detrending = group.pass_spec is None and DETRENDING_FRAC in group.fracs
        if is_detrending and self._periodic_component is None and self.series.period is None:
            start = group.fracs.index(DETRENDING_FRAC) * self._row_count
            rows = slice(start, start + self._row_count)
            self._periodic_component = self._test_periodicity(
                residuals[rows, :], trial.mse[rows, :]
            )
        lag1, lag2 = self.lags.compute_correlations(residuals, 1, 2)
        return trial._replace(lag1_correlation=lag1, lag2_correlation=lag2)

    def run_trials(self, spans: Sequence[TrialSpan]) -> TrialStatistics:
        """Fit at each of K `spans`, and return statistics of shape (B, K)."""
        xp, trials = self.engine.xp, [*map(self._run_group, self._group_spans(spans))]

        def join_groups(parts: Sequence[Array]) -> Array:
            shapes = (trial.mse.shape for trial in trials)  # `df` may have one row for all
            parts = [*map(xp.broadcast_to, parts, shapes)]
            column = parts[0] if len(parts) == 1 else xp.concat(parts, axis=0)
            return xp.reshape(column, (len(spans), self._row_count)).mT

        fields = zip(*trials, strict=True)
        trial = TrialStatistics._make(None if f[0] is None else join_groups(f) for f in fields)
        if self.engine.uses_float32:
            unit_scale = self.engine.arrays.scalar(1.0)
            self.engine.requirements.require_resolution(xp.sqrt(trial.mse), unit_scale)
        return trial

    def estimate_variance_dispersion(self) -> Array:
        """Return mean(v²) / mean(v)² of the local noise variance v, or 1 if v is constant."""
        engine, series, weights = self.engine, self.series, self._weights
        pilot_windows = self._get_windows(0.0, PILOT_NEIGHBORS, None)
        fit, _ = pilot_windows.smooth(weights.prior_weights, self.y, weights)
        squares = _compute_relative_squares(engine, weights, self.y, fit, series.point_count)
        mean_windows = self._get_windows(0.0, VARIANCE_NEIGHBORS, LOCAL_MEAN_SPEC)
        variances = compute_local_mean(series, squares, mean_windows)
        return _compute_dispersion(engine, variances, weights.prior_weights, series.point_count)

    def _test_periodicity(self, residuals: Array, mse: Array) -> PeriodicComponent:
        """Test the `residuals` from `aggregate_ties`, whose mean square before that was `mse`."""
        engine, lags, x = self.engine, self.lags, self.series.points.values
        assert lags is not None
        x = x if lags.ties is None else engine.rows.compact(x, lags.ties.end_mask, inf)
        return find_periodic_component(engine, Points(x, lags.run_count), residuals, mse)

    def get_periodic_component(self) -> PeriodicComponent:
        """Return the periodic component of the first `y`. A trial at DETRENDING_FRAC finds it."""
        if self._periodic_component is None:
            assert self.lags is not None
            residuals, trial = self._fit_group(SpanGroup((DETRENDING_FRAC,), None))
            residuals = self.lags.aggregate_ties(residuals)
            self._periodic_component = self._test_periodicity(residuals, trial.mse)
        return self._periodic_component
