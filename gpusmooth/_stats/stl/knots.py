"""The knots of a row, at which STL evaluates a smoother, and the interpolation between them.

Masks are (rows, size). Counts, lengths and window lengths are (rows, 1).
"""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._lib.typing import Array


class GridRows(NamedTuple):
    """Rows of `size` grid slots, of which each uses the first `lengths`."""

    size: int
    lengths: Array  # (rows, 1)
    observed_mask: Array | None = None  # None if all slots have a value
    # If not 0, each row is one end of a row of this size, and its first size // 2 slots are fitted.
    parent_size: int = 0


class Knots(NamedTuple):
    """The knots of each row, and the observed points that they were selected from."""

    mask: Array  # (rows, size + 2 × margin)
    columns: Array  # the column indices of `mask` as coordinates, in one row
    knot_count: Array
    point_count: Array
    first_x: Array  # of the points, like `last_x`; both are 0 for a row without points
    last_x: Array


def get_observed_mask(engine: Engine, rows: GridRows) -> Array:
    """Return `rows.observed_mask`, or one row of True if that is None."""
    if rows.observed_mask is None:
        return engine.arrays.full((1, rows.size), True, engine.xp.bool)
    return rows.observed_mask


def compact_coordinates(engine: Engine, x: Array, mask: Array) -> Array:
    return engine.rows.compact(engine.xp.astype(x, engine.coord_dtype, copy=False), mask, inf)


def clip_index(engine: Engine, index: Array, max_index: Array | int) -> Array:
    index = engine.xp.where(index > max_index, max_index, index)
    return engine.xp.where(index < 0, 0, index)


def compute_mask_ranks(engine: Engine, mask: Array) -> Array:
    """Return at each column the rank, among the true entries, of the last one up to it."""
    return engine.xp.cumulative_sum(engine.xp.astype(mask, engine.index_dtype), axis=1) - 1


def find_end_slots(engine: Engine, mask: Array, slots: Array) -> tuple[Array, Array]:
    """Return the first and the last of `slots` under `mask`, (rows, 1), or 0 if there is none."""
    xp = engine.xp
    last_slot = xp.max(xp.where(mask, slots, 0), axis=1, keepdims=True)
    return xp.min(xp.where(mask, slots, last_slot), axis=1, keepdims=True), last_slot


@fuse_rows
def _select_knots(
    engine: Engine, mask: Array, lengths: Array, window: Array, jump: Array | None, margin: int
) -> Knots:
    """Implement `find_knots`, for a `mask` that includes the margin. A `jump` of None is 1."""
    xp, columns = engine.xp, engine.rows.get_column_indices(mask)
    slots, columns = columns - margin, xp.astype(columns, engine.coord_dtype)
    count, (first_x, last_x) = engine.rows.count_true(mask), find_end_slots(engine, mask, slots)
    if jump is not None:
        ranks = compute_mask_ranks(engine, mask)
        mask = mask & ((ranks % jump == 0) | (ranks == count - 1))
    horizon = window // 2
    if margin:
        horizon = xp.astype(count >= xp.minimum(window, lengths), engine.index_dtype)
    min_slot = xp.where(first_x - horizon < -margin, -margin, first_x - horizon)
    max_slot = xp.minimum(last_x + horizon, lengths - 1 + margin)
    mask = mask | (((slots == min_slot) | (slots == max_slot)) & (count > 0))
    return Knots(mask, columns, engine.rows.count_true(mask), count, first_x, last_x)


def find_knots(engine: Engine, rows: GridRows, window: Array, jump: int, margin: int) -> Knots:
    """Return every `jump`-th point, the last point, and the extrapolation limit at each end.

    That limit is half a `window` away. For the cycle-subseries, which have a `margin` of 1, it is
    one step away as in STL, or none if a row has fewer observed points than a window.
    """
    mask = get_observed_mask(engine, rows)
    if margin:
        padding = engine.xp.zeros_like(mask[:, :1])
        mask = engine.xp.concat([padding, mask, padding], axis=1)
    jump_array = engine.arrays.scalar(jump) if jump > 1 else None
    return _select_knots(engine, mask, rows.lengths, window, jump_array, margin)


def to_column_indices(engine: Engine, x: Array) -> Array:
    """Return the coordinates `x` as integers, with 0 in the padding."""
    return engine.xp.astype(engine.xp.where(x < inf, x, 0.0), engine.index_dtype)


class LinearInterpolator(NamedTuple):
    """Linear interpolation between knots, and constant extrapolation. Fields are (rows, size)."""

    left_indices: Array
    right_indices: Array
    right_weights: Array


@fuse_rows
def make_interpolator(
    engine: Engine, knot_mask: Array, knot_x: Array, knot_count: Array, is_compact: bool
) -> LinearInterpolator:
    """Return the interpolator for values that are indexed by knot if `is_compact`, else by slot."""
    xp, ranks = engine.xp, compute_mask_ranks(engine, knot_mask)
    indices = [clip_index(engine, rank, knot_count - 1) for rank in (ranks, ranks + 1)]
    left_x, right_x = (engine.rows.gather(knot_x, index) for index in indices)
    x = xp.astype(engine.rows.get_column_indices(knot_mask), engine.coord_dtype)
    is_inside = right_x > left_x
    weights = xp.where(is_inside, x - left_x, 0.0) / xp.where(is_inside, right_x - left_x, 1.0)
    if not is_compact:
        indices = [to_column_indices(engine, left_x), to_column_indices(engine, right_x)]
    return LinearInterpolator(
        indices[0], indices[1], xp.astype(weights, engine.value_dtype, copy=False)
    )


@fuse_rows
def interpolate_knots(engine: Engine, interpolator: LinearInterpolator, values: Array) -> Array:
    """Return a value for every slot, from the `values` at the knots."""
    left = engine.rows.gather(values, interpolator.left_indices)
    right = engine.rows.gather(values, interpolator.right_indices)
    return left + interpolator.right_weights * (right - left)
