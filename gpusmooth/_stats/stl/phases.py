"""The phases of series with missing values: their observed cycles, and those too rare to fit.

Values for each phase are (B, period), and those for each slot of the grid are (B, size).
"""

from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot, safe_divide
from ..._lib.typing import Array
from ..prepare.grid import to_phases
from .knots import (
    GridRows,
    LinearInterpolator,
    compact_coordinates,
    get_observed_mask,
    make_interpolator,
)

# A phase is rare if its point count is below RARE_PHASE_COUNT and the maximum / RARE_PHASE_RATIO.
# A run of rare phases is interpolated, since each of their few errors would recur in every cycle.
RARE_PHASE_COUNT, RARE_PHASE_RATIO = 7, 3


class Phases(NamedTuple):
    rows: GridRows  # a row for each phase of each series, with a slot for each cycle
    mean_slots: Array  # the mean grid slot of each phase's points
    interpolator: LinearInterpolator | None  # over the cycles, if any phase is empty or rare


@fuse_rows
def _sum_observed_cycles(engine: Engine, mask: Array) -> tuple[Array, Array]:
    """Return the number of true columns in each row of `mask`, and the sum of their indices."""
    xp, dtype = engine.xp, engine.value_dtype
    cycles = xp.astype(engine.rows.get_column_indices(mask), dtype)
    return engine.rows.count_true(mask), row_dot(xp.astype(mask, dtype), cycles)


@fuse_rows
def _describe_phases(
    engine: Engine, counts: Array, cycle_sums: Array, lengths: Array, period: Array
) -> tuple[Array, Array, Array]:
    """Return each phase's number of cycles, its mean slot, and whether it is interpolated."""
    xp, dtype, phases = engine.xp, engine.value_dtype, engine.rows.get_column_indices(counts)
    max_count = xp.max(counts, axis=1, keepdims=True)

    def is_rare(count: Array) -> Array:
        return (count < RARE_PHASE_COUNT) & (RARE_PHASE_RATIO * count < max_count)

    previous_counts, next_counts = (
        engine.rows.gather(counts, (phases + step) % period) for step in (period - 1, 1)
    )
    is_in_rare_run = is_rare(counts) & (is_rare(previous_counts) | is_rare(next_counts))
    slot_sums = xp.astype(phases * counts, dtype) + xp.astype(period, dtype) * cycle_sums
    return (
        (lengths - phases + period - 1) // period + xp.zeros_like(counts),
        safe_divide(slot_sums, xp.astype(counts, dtype)),
        (counts == 0) | is_in_rare_run,
    )


@fuse_rows
def _mark_fitted_slots(
    engine: Engine, is_interpolated: Array, slots: Array, lengths: Array, period: Array
) -> tuple[Array, Array]:
    """Return the mask of the fitted `slots` of the smoothed cycles, and their number."""
    mask = ~engine.rows.gather(is_interpolated, slots % period) & (slots < lengths + 2 * period)
    return mask, engine.rows.count_true(mask)


def split_phases(engine: Engine, rows: GridRows, period: int) -> Phases:
    xp, period_array = engine.xp, engine.arrays.scalar(period)
    mask = to_phases(engine, get_observed_mask(engine, rows), period, False)
    counts, cycle_sums = (xp.reshape(a, (-1, period)) for a in _sum_observed_cycles(engine, mask))
    lengths, mean_slots, is_interpolated = _describe_phases(
        engine, counts, cycle_sums, rows.lengths, period_array
    )
    interpolator = None
    # One host synchronization costs a GPU less than an interpolation in every iteration.
    if rows.observed_mask is not None and engine.rows.any_true(is_interpolated):
        slots = engine.arrays.arange(rows.size + 2 * period)
        knot_mask, count = _mark_fitted_slots(
            engine, is_interpolated, slots, rows.lengths, period_array
        )
        knot_x = compact_coordinates(engine, slots, knot_mask)
        interpolator = make_interpolator(engine, knot_mask, knot_x, count, is_compact=False)
    return Phases(
        GridRows(mask.shape[1], xp.reshape(lengths, (-1, 1)), mask), mean_slots, interpolator
    )


@fuse_rows
def estimate_initial_trend(
    engine: Engine,
    y: Array,
    observed_mask: Array,
    mean_slots: Array,
    period: Array,
    point_count: Array,
    lengths: Array,
) -> Array:
    """Return the common slope of the phases as a line, for the series with missing values.

    A phase that begins late or ends early cannot estimate it. STL itself starts with no trend.
    """
    xp, slots = engine.xp, engine.rows.get_column_indices(y)
    x = xp.astype(slots, engine.value_dtype)
    offsets = xp.where(observed_mask, x - engine.rows.gather(mean_slots, slots % period), 0.0)
    sum_of_squares = row_dot(offsets, offsets)
    has_slope = (point_count < lengths) & (sum_of_squares > 0.0)
    slope = row_dot(offsets, y) / xp.where(has_slope, sum_of_squares, 1.0)
    return x * xp.where(has_slope, slope, 0.0)
