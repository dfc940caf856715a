"""Order statistics along rows, and the quantiles that a window can resolve.

`values` is (B, N), in engine order. Each rank and each selected value is (B, 1). The functions that
take an engine can be part of a row function.
"""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..inference.local_means import normalize_prior_weights
from ..prepare.series import PreparedSeries
from ..ranks import RankedPoints, convert_point_count

MIN_TAIL_LEVERAGES = 2.0  # the minimum tail probability that a window resolves, over its leverage


class QuantileRows(NamedTuple):
    """The points of a `PreparedSeries` and its quantile, as the argument of a row function."""

    points: RankedPoints
    normalized_weights: Array  # (B or 1, N): the prior weights over their typical value
    point_count: Array  # (B or 1, 1): a float, and 1 for an empty row
    tau: float  # the probability of the model's quantile
    alpha: float  # that of the tail beyond it, at most 1/2
    is_upper_tail: bool

    @classmethod
    def from_series(cls, series: PreparedSeries) -> "QuantileRows":
        assert series.model.quantile is not None
        tau, points = float(series.model.quantile), RankedPoints.from_series(series)
        weights = normalize_prior_weights(series)
        point_count = convert_point_count(series.engine, series.point_count)
        return cls(points, weights, point_count, tau, min(tau, 1.0 - tau), tau >= 0.5)

    @property
    def prior_weights(self) -> Array:
        return self.points.prior_weights

    @property
    def bulk_levels(self) -> tuple[float, float]:
        """The probabilities that enclose a quarter to a half of the points, around the quantile."""
        tau = self.tau
        return (tau - 0.25, max(tau, 0.75)) if self.is_upper_tail else (min(tau, 0.25), tau + 0.25)


def _round_rank(engine: Engine, rows: QuantileRows, rank: Array) -> Array:
    """Return the float `rank` as an integer, clipped to the points."""
    rank = clip_value(rank, 0.0, rows.point_count - 1.0)
    return engine.xp.astype(engine.xp.round(rank), engine.index_dtype)


def select_ranks(engine: Engine, rows: QuantileRows, values: Array, *ranks: Array) -> list[Array]:
    """Return the `values` of the float `ranks`, which are rounded and clipped to the points."""
    select_value = rows.points.make_selector(engine, values)
    return [select_value(2 * _round_rank(engine, rows, rank)) for rank in ranks]


@fuse_rows
def _find_unweighted_quantiles(
    engine: Engine, rows: QuantileRows, values: Array, taus: tuple[float, ...]
) -> list[Array]:
    select_value = rows.points.make_selector(engine, values)
    ranks = [engine.xp.floor(tau * rows.point_count + 0.5001) for tau in taus]
    return [
        select_value(_round_rank(engine, rows, rank - 1.0) + _round_rank(engine, rows, rank))
        for rank in ranks
    ]


@fuse_rows
def _find_weighted_quantiles(
    engine: Engine, points: RankedPoints, values: Array, order: Array, taus: tuple[float, ...]
) -> list[Array]:
    xp, gather, max_rank = engine.xp, engine.rows.gather, points.get_max_rank(engine)
    weights = gather(points.prior_weights, order)
    weight_sums = xp.cumulative_sum(weights, axis=1)
    total_weight = xp.max(weight_sums, axis=1, keepdims=True)

    def find_quantile(tau: float) -> Array:
        rank = engine.rows.count_true(weight_sums - 0.5001 * weights < tau * total_weight)
        end_ranks = rank - xp.sign(rank), xp.minimum(rank, max_rank)
        low, high = (gather(values, gather(order, end_rank)) for end_rank in end_ranks)
        return 0.5 * (low + high)

    return [find_quantile(tau) for tau in taus]


def find_quantiles(
    series: PreparedSeries, rows: QuantileRows, values: Array, *taus: float
) -> list[Array]:
    """Return the midpoints of two `values` that have the fractions `taus` of the weight below."""
    engine = series.engine
    if not series.is_weighted:
        return _find_unweighted_quantiles(engine, rows, values, taus)
    order = engine.rows.argsort(engine.xp.where(series.prior_weights > 0.0, values, inf))
    return _find_weighted_quantiles(engine, rows.points, values, order, taus)


@fuse_rows
def clip_to_quantile_range(
    engine: Engine, rows: QuantileRows, values: Array, levels: tuple[float, float], margin: float
) -> tuple[Array, Array]:
    """Return `values` clipped at `margin` widths outside the quantiles `levels`, and that width."""
    xp, max_rank = engine.xp, rows.point_count - 1.0
    low, high = select_ranks(engine, rows, values, *(level * max_rank for level in levels))
    width = high - low
    return xp.maximum(xp.minimum(values, high + margin * width), low - margin * width), width


def compute_mean_leverage(engine: Engine, rows: QuantileRows, influence: Array) -> Array:
    """Return the weighted mean leverage, (B, 1), from the `influence` of a non-robust pass."""
    leverages = rows.prior_weights * engine.xp.where(rows.prior_weights > 0.0, influence, 0.0)
    return row_dot(rows.normalized_weights, leverages) / rows.point_count


def find_resolved_tau(rows: QuantileRows, mean_leverage: Array) -> Array:
    """Return the quantile nearest to the model's at which a window has points on both sides."""
    tail_probability = clip_value(MIN_TAIL_LEVERAGES * mean_leverage, rows.alpha, 0.5)
    return 1.0 - tail_probability if rows.is_upper_tail else tail_probability
