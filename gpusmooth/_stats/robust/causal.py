"""`side="left"`: robustness weights whose scale depends on no later point.

Each point is compared with a *block* of the points before it; see `lookback`. docs/windows.md has
the rules. Arrays for the points are (B, N). An *event* is a nonzero value among zeros.
"""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas import robust
from ..._engines.formulas.robust import BISQUARE_CUTOFF
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import take_rows
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..prepare.base import PreparedData
from ..prepare.segments import find_ties
from ..prepare.series import PreparedSeries
from .bisquare import Bisquare, WeightState, restore_weights
from .discrete import WeightRestoration
from .lookback import WARMUP_POINT_COUNT, BlockIndices, LookbackBlocks, TieRules, gather_blocks

# Neither cutoff is an integer, so that rounding does not decide for counts in another unit.
WARMUP_DEVIATION_CUTOFF = 30.3  # times the fifth smallest distance from the median
WARMUP_EVENT_CUTOFF = 1000.3  # times the next smaller value, for a positive value among zeros
INVERSE_GOLDEN_RATIO = 0.5 * (5**0.5 - 1)  # its multiples are evenly distributed modulo 1


class Warmup(NamedTuple):
    """The gross errors among the first points, which no earlier point can reveal.

    The first `WARMUP_POINT_COUNT` points are compared with each other when the last of them
    arrives. Targets before that one keep the non-robust fit, so that no past value changes.
    """

    prior_weights: Array  # with 0 at the gross errors
    point_mask: Array  # the points before the last warmup point
    target_mask: Array  # the targets before it


@fuse_rows
def _find_warmup_errors(
    engine: Engine,
    y: Array,
    x: Array,
    point_count: Array,
    warmup_y: Array,  # the first values to arrive
    end_x: Array,  # (B, 1): the x of the last of those
    allows_events: bool,
) -> tuple[Array, Array, Array]:
    """Return the mask of the gross errors, whether each row has one, and `end_x` or -inf."""
    xp, rows, scalar = engine.xp, engine.rows, engine.arrays.scalar
    has_full_warmup, width = point_count >= WARMUP_POINT_COUNT, scalar(WARMUP_POINT_COUNT)
    warmup_y = xp.where(has_full_warmup, warmup_y, 0.0)
    median = rows.select_ranks(warmup_y, width, scalar(WARMUP_POINT_COUNT - 1))
    deviation = rows.select_ranks(abs(warmup_y - median), width, scalar(WARMUP_POINT_COUNT))
    cutoff = xp.where(deviation > 0.0, WARMUP_DEVIATION_CUTOFF * deviation, 2.2 * abs(median))
    min_y, max_y = median - cutoff, median + cutoff
    if allows_events:  # among zeros, an event may have almost any size
        has_zeros = rows.any_per_row(warmup_y == 0.0)
        is_below_max = warmup_y < xp.max(warmup_y, axis=1, keepdims=True)
        second_max_y = xp.max(xp.where(is_below_max, warmup_y, 0.0), axis=1, keepdims=True)
        max_event = xp.where(second_max_y > 0.0, WARMUP_EVENT_CUTOFF * second_max_y, inf)
        max_y = xp.where(has_zeros & (deviation >= 0.03 * median), max_event, max_y)
    end_x = xp.where(has_full_warmup, end_x, -inf)
    is_error = (x <= end_x) & ((y < min_y) | (y > max_y))
    return is_error, rows.any_per_row(is_error), end_x


def _find_warmup(series: PreparedSeries, arrival_y: Array) -> Warmup | None:
    """Return the `Warmup`, or None without early gross errors. `arrival_y` is y ordered by x."""
    engine, y, x, count = series.engine, series.summary.y, series.points.values, WARMUP_POINT_COUNT
    if y.shape[1] < count:
        return None
    warmup_y, end_x = arrival_y[:, :count], x[:, count - 1 : count]
    is_error, has_errors, end_x = _find_warmup_errors(
        engine, y, x, series.point_count, warmup_y, end_x, series.model.has_adaptive_iterations
    )
    if not engine.requirements.needs_slow_path(has_errors):
        return None
    weights = engine.xp.where(is_error, 0.0, series.prior_weights)
    return Warmup(weights, x < end_x, series.targets.values < end_x)


class Arrival(NamedTuple):
    """The order of points that tie in x, which are evaluated together."""

    order: Array
    positions: Array  # in that order, at which each point is evaluated


@fuse_rows
def _compute_residuals(
    engine: Engine,
    y: Array,
    fit: Array,
    prior: Array,
    arrival: Arrival | None,
    block_indices: BlockIndices,
) -> tuple[Array, Array | None, Array]:
    """Return the absolute residuals: at the points, in the order of `arrival`, and by block."""
    residuals = engine.rows.map_formula(robust.compute_abs_residual, y, fit, prior)
    if arrival is None:
        return residuals, None, gather_blocks(engine, residuals, block_indices)
    arrival_residuals = engine.rows.gather(residuals, arrival.order)
    return residuals, arrival_residuals, gather_blocks(engine, arrival_residuals, block_indices)


@fuse_rows
def _compute_causal_weights(
    engine: Engine,
    y: Array,
    prior: Array,
    point_count: Array,
    residuals: Array,
    arrival_residuals: Array | None,
    arrival: Arrival | None,
    point_to_block: Array,
    block_scales: Array,  # (B, block count), like the arrays of `tie_rules`
    tie_rules: TieRules | None,
) -> WeightState:
    """Return the next weights, with a `scale` of 1 for a series with points and 0 otherwise."""
    xp, rows = engine.xp, engine.rows
    latest_residuals = residuals if arrival_residuals is None else arrival_residuals
    # The minimum of the four residuals before each one.
    pair_minima = xp.minimum(latest_residuals, rows.shift(latest_residuals, 1, 0.0))
    trailing_min = rows.shift(xp.minimum(pair_minima, rows.shift(pair_minima, 2, 0.0)), 1, 0.0)
    if arrival is not None:
        point_to_block, trailing_min, latest_residuals = (
            rows.gather(array, arrival.positions)
            for array in (point_to_block, trailing_min, latest_residuals)
        )
    scale = rows.gather(block_scales, point_to_block)
    scale = rows.map_formula(
        robust.raise_scale_for_level_shift, scale, trailing_min, latest_residuals
    )
    weights = rows.map_formula(robust.compute_bisquare_or_step, residuals, scale, prior)
    if tie_rules is not None:
        for block_rule in tie_rules.restorations:
            rule = WeightRestoration(*(rows.gather(array, point_to_block) for array in block_rule))
            weights = restore_weights(engine, weights, prior, residuals, rule)
        # After a block of zeros, an event may have any size, but it must be positive.
        is_isolated = residuals > 0.5 * BISQUARE_CUTOFF * xp.minimum(trailing_min, latest_residuals)
        follows_zeros = rows.gather(tie_rules.is_zero_block, point_to_block)
        weights = xp.where(follows_zeros & (y < 0.0) & is_isolated, 0.0, weights)
    return WeightState(weights, xp.astype(point_count > 0, engine.value_dtype))


class CausalBisquare(Bisquare):
    """Cleveland's weights for one `PreparedSeries`, with a scale for each point."""

    def __init__(self, series: PreparedSeries) -> None:
        self.series, self.engine, self.xp = series, series.engine, series.engine.xp

    @cached
    def _arrival(self) -> Arrival | None:
        """The order of the points that tie in x, or None if there are none.

        They arrive in a fixed shuffle of their order by y, which is independent of the input order.
        """
        series, engine, xp = self.series, self.engine, self.xp
        if (ties := find_ties(series.points)) is None:
            return None
        is_active = xp.broadcast_to(series.prior_weights > 0.0, series.y.shape)
        counts = xp.cumulative_sum(xp.astype(is_active, engine.index_dtype), axis=1)
        order, run_indices = engine.rows.argsort(series.summary.y), ties.run_indices
        run_order = xp.argsort(take_rows(xp, run_indices, order), axis=1, stable=True)
        order = take_rows(xp, order, run_order)
        jitter = (series.chunk.make_default_x() * INVERSE_GOLDEN_RATIO) % 1.0
        sort_keys = xp.astype(run_indices, engine.coord_dtype) + jitter
        sort_keys = xp.where(take_rows(xp, is_active, order), sort_keys, inf)
        order = take_rows(xp, order, engine.rows.argsort(sort_keys))
        end_counts = engine.rows.compact(xp.astype(counts, engine.coord_dtype), ties.end_mask, 0.0)
        counts = xp.astype(take_rows(xp, end_counts, run_indices), engine.index_dtype)
        return Arrival(order, counts - xp.sign(counts))

    @cached
    def _arrival_y(self) -> Array:
        y = self.series.summary.y
        return y if self._arrival is None else take_rows(self.xp, y, self._arrival.order)

    @cached
    def _blocks(self) -> LookbackBlocks:
        return LookbackBlocks(self.series, self._arrival_y)

    @cached
    def warmup(self) -> Warmup | None:
        return _find_warmup(self.series, self._arrival_y)

    def update_weights(self, data: PreparedData, fit: Array, state: WeightState) -> WeightState:
        engine, prior, blocks = self.engine, data.prior_weights, self._blocks
        residuals, arrival_residuals, block_residuals = _compute_residuals(
            engine, data.y, fit, prior, self._arrival, blocks.indices
        )
        weights, scale = _compute_causal_weights(
            engine,
            data.summary.y,
            prior,
            data.point_count,
            residuals,
            arrival_residuals,
            self._arrival,
            blocks.point_to_block,
            blocks.estimate_scales(block_residuals),
            blocks.tie_rules,
        )
        if self.warmup is not None:
            weights = self.xp.where(self.warmup.prior_weights > 0.0, weights, 0.0)
        return WeightState(weights, scale)
