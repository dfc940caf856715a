"""Sums over runs of adjacent points (ties in x, or an event), and correlations between runs."""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot, take_rows
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..formulas import clip_below
from .series import PreparedSeries, SortedLayout


def shift_column_indices(engine: Engine, values: Array, lag: Array | int) -> Array:
    """Return the index `lag` columns before each column of `values`, or 0 if there is none."""
    columns = engine.rows.get_column_indices(values)
    return engine.xp.where(columns >= lag, columns - lag, 0)


@fuse_rows
def _accumulate_runs(engine: Engine, values: Array, end_mask: Array) -> tuple[Array, Array]:
    """Return the prefix sums of `values`, and the number of runs."""
    return engine.xp.cumulative_sum(values, axis=1), engine.rows.count_true(end_mask)


@fuse_rows
def _subtract_adjacent_sums(engine: Engine, prefix_sums: Array, run_count: Array) -> Array:
    """Return the first `run_count` differences of adjacent `prefix_sums`, followed by zeros."""
    xp, columns = engine.xp, engine.rows.get_column_indices(prefix_sums)
    previous_sums = engine.rows.gather(prefix_sums, shift_column_indices(engine, prefix_sums, 1))
    sums = prefix_sums - xp.where(columns > 0, previous_sums, 0.0)
    return xp.where(columns < run_count, sums, 0.0)


@fuse_rows
def _compute_run_indices(engine: Engine, end_mask: Array) -> Array:
    end_flags = engine.xp.astype(end_mask, engine.index_dtype)
    return engine.xp.cumulative_sum(end_flags, axis=1) - end_flags


@fuse_rows
def _gather_rows(engine: Engine, values: Array, indices: Array) -> Array:
    return engine.rows.gather(values, indices)


class Segments:
    """Runs of points. `end_mask`, (B, N), marks the last point of each; padding follows them."""

    def __init__(self, engine: Engine, end_mask: Array) -> None:
        self.engine, self.end_mask = engine, end_mask

    def compute_sums(self, values: Array) -> Array:
        """Return each run's sum of `values`, compacted and padded with zeros, (B, N)."""
        prefix_sums, run_count = _accumulate_runs(self.engine, values, self.end_mask)
        prefix_sums = self.engine.rows.compact(prefix_sums, self.end_mask, 0.0)
        return _subtract_adjacent_sums(self.engine, prefix_sums, run_count)

    @cached
    def run_indices(self) -> Array:
        """The index of each point's run, (B, N)."""
        return _compute_run_indices(self.engine, self.end_mask)

    def broadcast_sums(self, values: Array) -> Array:
        """Return at each point the sum of `values` over its run, (B, N)."""
        return _gather_rows(self.engine, self.compute_sums(values), self.run_indices)


@fuse_rows
def _detect_ties(engine: Engine, x: Array, next_x: Array) -> Array:
    return engine.rows.any_per_row((x == next_x) & (x < inf))


def find_ties(points: SortedLayout) -> Segments | None:
    """Return the runs of equal x, or None without ties. Their internal order is arbitrary."""
    engine, xp, x = points.engine, points.engine.xp, points.values
    if not engine.requirements.needs_slow_path(_detect_ties(engine, x[:, :-1], x[:, 1:])):
        return None
    return Segments(engine, xp.concat([x[:, 1:], xp.full_like(x[:, :1], inf)], axis=1) > x)


class LaggedValues(NamedTuple):
    """`values`, (B, N), and for each lag the two views of it that are that many columns apart."""

    values: Array
    pairs: tuple[tuple[Array, Array], ...]

    @classmethod
    def from_lags(cls, values: Array, *lags: int) -> "LaggedValues":
        width = values.shape[1]
        clipped_lags = (min(lag, width) for lag in lags)
        pairs = tuple((values[:, lag:], values[:, : width - lag]) for lag in clipped_lags)
        return cls(values, pairs)


@fuse_rows
def compute_autocorrelations(engine: Engine, lagged: LaggedValues) -> tuple[Array, list[Array]]:
    """Return the sum of squares, and the autocorrelation at each lag. Each is (B, 1)."""
    sum_of_squares = row_dot(lagged.values, lagged.values)
    divisor = engine.xp.where(sum_of_squares > 0.0, sum_of_squares, inf)
    return sum_of_squares, [row_dot(*pair) / divisor for pair in lagged.pairs]


class LagStatistics:
    """The serial correlation of the means of the active points at adjacent unique x.

    Adjacent refers to x itself, even if a period sorts the points of other cycles between them.
    """

    def __init__(self, series: PreparedSeries) -> None:
        engine, xp, points = series.engine, series.engine.xp, series.time_ordered_points
        self.series, self.engine = series, engine
        self.ties, self.run_count = find_ties(points), points.point_count
        self.cycle_count: Array | float = 1.0  # the number of periods that x spans
        if series.period is not None:
            last_x = take_rows(xp, points.values, points.point_count - xp.sign(points.point_count))
            cycle_count = clip_below((last_x - points.values[:, :1]) / series.period, 1.0)
            self.cycle_count = xp.astype(cycle_count, engine.value_dtype)
        x_count = points.point_count
        if self.ties is not None:
            x_count = self.run_count = engine.rows.count_true(self.ties.end_mask)
            tie_counts = self.ties.compute_sums(points.make_unit_weights())
            self.sqrt_tie_counts = xp.sqrt(xp.where(tie_counts > 0.0, tie_counts, inf))
        self.unique_x_count = xp.astype(x_count, engine.value_dtype)

    def _to_time_order(self, values: Array) -> Array:
        series = self.series
        if series.period is None:
            return values
        return series.time_ordered_points.to_engine_order(series.points.to_input_order(values), 0.0)

    def aggregate_ties(self, values: Array) -> Array:
        """Return the mean at each unique x times √(tie count). `values` is 0 in the padding."""
        values = self._to_time_order(values)
        if self.ties is None:
            return values
        return self.ties.compute_sums(values) / self.sqrt_tie_counts

    def compute_correlations(self, values: Array, *lags: int) -> list[Array]:
        """Return the autocorrelation, (B, 1), at `lags` of `values` from `aggregate_ties`."""
        return compute_autocorrelations(self.engine, LaggedValues.from_lags(values, *lags))[1]
