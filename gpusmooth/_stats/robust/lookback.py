"""The *blocks* of earlier points with which `side="left"` compares each point.

Many points share a block, so that a few short rows give all the medians. Arrays for the blocks have
a row for each block of each series, unless a docstring gives another shape.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from ..._engines.base import Engine
from ..._engines.formulas import robust
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.robust import BISQUARE_CUTOFF
from ..._engines.fusion import fuse_rows
from ..._lib.typing import Array
from ..formulas import inflate_small_sample_scale
from ..prepare.series import PreparedSeries
from .discrete import (
    MIN_EVENTS_FOR_SCALE,
    Restorations,
    WeightRestoration,
    compute_scale_floor,
    estimate_discreteness,
    has_repeated_values,
)
from .levels import OrderStatistics, find_levels

WARMUP_POINT_COUNT = 8
BLOCK_LENGTH, BLOCK_STRIDE = 64, 32  # in points
INITIAL_BLOCK_ENDS = (0, WARMUP_POINT_COUNT, 16)  # of the shorter blocks at the start of a series
MIN_RESIDUAL_COUNT = 4  # from which a block has a scale
LEVEL_ROUNDING_FRACTION = 1e-3  # of a block's median, which adds to its `y_scale` in the tolerance
MIN_RAMP_LENGTH = 6.0  # shorter than for a full series, since a point is in only two blocks


class BlockIndices(NamedTuple):
    """The points of all blocks of a series in one row."""

    point_indices: Array  # 0 in the padding
    padding: Array  # inf before the start of the series, and 0 at the points


class BlockSummary(NamedTuple):
    """The statistics of y in each block."""

    order: OrderStatistics
    median_count: Array  # of the points at the median
    is_constant: Array  # whether those are the majority
    fallback_cutoff: Array  # of the residuals, for a block without a scale; inf if there is none
    residual_tolerance: Array  # the bound on rounding errors, up to which a residual counts as 0


class TieRules(NamedTuple):
    """The rules for blocks with tied values."""

    restorations: Restorations
    is_zero_block: Array  # mostly zeros, with no event that bounds the size of the next


def _build_block_indices(width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `BlockIndices`, and the block of each point."""
    initial_ends = [end for end in INITIAL_BLOCK_ENDS if end < width]
    ends = np.array([*initial_ends, *range(BLOCK_STRIDE, width, BLOCK_STRIDE)])
    indices = ends[:, None] - np.arange(min(BLOCK_LENGTH, max(ends[-1], 1)), 0, -1)
    point_to_block = np.searchsorted(ends, np.arange(width), "right") - 1
    return np.maximum(indices, 0), np.where(indices < 0, inf, 0.0), point_to_block


@fuse_rows
def gather_blocks(engine: Engine, values: Array, indices: BlockIndices) -> Array:
    """Return the `values` of all blocks of each series, (B, block count × block length)."""
    padding = engine.xp.astype(indices.padding, values.dtype, copy=False)
    return engine.rows.gather(values, indices.point_indices) + padding


@fuse_rows
def _summarize_blocks(
    engine: Engine, sorted_y: Array, detects_ties: bool
) -> tuple[BlockSummary, Array | None]:
    """Return the `BlockSummary`, and `has_repeated_values` if `detects_ties`."""
    xp, rows, count = engine.xp, engine.rows, engine.rows.count_true(sorted_y < inf)
    max_rank, quartile_rank = count - xp.sign(count), robust.get_quartile_rank(count)
    min_y, q1, median, q3, max_y = (
        xp.where(count > 0, rows.gather(sorted_y, rank), 0.0)
        for rank in (0 * count, quartile_rank, max_rank >> 1, max_rank - quartile_rank, max_rank)
    )
    order = OrderStatistics(count, min_y, median, max_y)
    y_scale = robust.compute_y_scale(min_y, q1, q3, max_y)
    median_count = rows.count_true(sorted_y == median)
    is_constant = 2 * median_count > count
    cutoff = xp.where(is_constant, 2.0 * abs(median), y_scale)
    cutoff = xp.where((cutoff > 0.0) & (count >= MIN_RESIDUAL_COUNT), cutoff, inf)
    tolerance = engine.residual_rtol * (y_scale + LEVEL_ROUNDING_FRACTION * abs(median))
    summary = BlockSummary(order, median_count, is_constant, cutoff, tolerance)
    return summary, has_repeated_values(engine, sorted_y, order) if detects_ties else None


@fuse_rows
def _has_tied_block(engine: Engine, block_mask: Array) -> Array:
    return engine.rows.any_per_row(block_mask)


@fuse_rows
def _make_tie_rules(
    engine: Engine, restorations: Restorations, summary: BlockSummary
) -> tuple[TieRules, Array]:
    """Return the `TieRules`, and the fallback cutoff under them."""
    xp, (level_rule, zero_rule), order = engine.xp, restorations, summary.order
    # Inflate the cutoff where too few events bound the size of the next one.
    event_count = xp.astype(order.point_count - summary.median_count, engine.value_dtype)
    inflation = MIN_EVENTS_FOR_SCALE / clip_value(event_count, 1.0, 1.0 * MIN_EVENTS_FOR_SCALE)
    inflation = xp.where(order.median == 0.0, inflation * inflation, 1.0)
    restorations = Restorations(level_rule, zero_rule._replace(cutoff=inflation * zero_rule.cutoff))
    cutoff, scale_floor = summary.fallback_cutoff, compute_scale_floor(restorations)
    cutoff = xp.where((cutoff == inf) & (scale_floor > 0.0), scale_floor, cutoff)
    has_enough_points = order.point_count >= MIN_RESIDUAL_COUNT
    return TieRules(restorations, summary.is_constant & (cutoff == inf) & has_enough_points), cutoff


@fuse_rows
def _estimate_block_scales(engine: Engine, sorted_residuals: Array, summary: BlockSummary) -> Array:
    xp, rows, point_count = engine.xp, engine.rows, summary.order.point_count
    zero_count = rows.count_true(sorted_residuals <= summary.residual_tolerance)
    nonzero_count = point_count - zero_count
    has_scale = (nonzero_count >= MIN_RESIDUAL_COUNT) & ~summary.is_constant
    nonzero_count = xp.astype(xp.where(has_scale, nonzero_count, 1), engine.value_dtype)
    doubled_rank = xp.where(has_scale, point_count - 1 + zero_count, 0)
    median = rows.select_from_sorted(sorted_residuals, doubled_rank)
    scale = inflate_small_sample_scale(median, nonzero_count)
    return xp.where(has_scale, scale, summary.fallback_cutoff / -BISQUARE_CUTOFF)


class LookbackBlocks:
    """The blocks of `series`, whose `arrival_y` is y ordered by x.

    The arrays of `tie_rules` are (B, block count). It is None if no block has tied values.
    """

    def __init__(self, series: PreparedSeries, arrival_y: Array) -> None:
        self.engine = engine = series.engine
        xp, arrays = engine.xp, engine.arrays
        point_indices, padding, point_to_block = series.chunk.get_or_compute(
            "lookback blocks", True, lambda: _build_block_indices(arrival_y.shape[1])
        )
        self.block_count, self.block_length = point_indices.shape
        self.point_to_block = arrays.upload_indices(point_to_block.reshape(1, -1))
        self.indices = BlockIndices(
            arrays.upload_indices(point_indices.reshape(1, -1)),
            arrays.to_device(padding.reshape(1, -1), engine.coord_dtype),
        )
        y = xp.reshape(gather_blocks(engine, arrival_y, self.indices), (-1, self.block_length))
        sorted_y, detects_ties = engine.rows.sort(y), series.model.has_adaptive_iterations
        self.summary, block_mask = _summarize_blocks(engine, sorted_y, detects_ties)
        self.tie_rules: TieRules | None = None
        if block_mask is not None and engine.requirements.needs_slow_path(
            _has_tied_block(engine, self._to_series_rows(block_mask))
        ):
            self._apply_tie_rules(y, sorted_y, block_mask)

    def _to_series_rows(self, block_values: Array) -> Array:
        return self.engine.xp.reshape(block_values, (-1, self.block_count))

    def _apply_tie_rules(self, y: Array, sorted_y: Array, block_mask: Array) -> None:
        """Set `tie_rules` for the blocks in `block_mask`, and update the fallback cutoffs."""
        engine, order = self.engine, self.summary.order
        x = engine.xp.astype(engine.arrays.arange(self.block_length), engine.coord_dtype)
        levels = find_levels(engine, sorted_y, y, x)
        discreteness = estimate_discreteness(
            engine, levels, order, order.median, block_mask, MIN_RAMP_LENGTH
        )
        rules, cutoff = _make_tie_rules(engine, discreteness.restorations, self.summary)
        self.summary = self.summary._replace(fallback_cutoff=cutoff)
        restorations = Restorations._make(
            WeightRestoration._make(map(self._to_series_rows, rule)) for rule in rules.restorations
        )
        self.tie_rules = TieRules(restorations, self._to_series_rows(rules.is_zero_block))

    def estimate_scales(self, block_residuals: Array) -> Array:
        """Return each block's scale, (B, block count), from a result of `gather_blocks`.

        A negative scale is a cutoff: see `compute_bisquare_or_step`.
        """
        engine = self.engine
        residuals = engine.rows.sort(engine.xp.reshape(block_residuals, (-1, self.block_length)))
        return self._to_series_rows(_estimate_block_scales(engine, residuals, self.summary))
