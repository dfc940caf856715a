"""The *levels* of each row: its distinct values, as runs of the sorted row.

Counts have far fewer levels than points, so a statistic is cheaper to compute from the levels.
"""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._engines.row_ops import RowSummary
from ..._lib.typing import Array

# The width of `Levels.stops` grows in large steps, since each step synchronizes a GPU. Powers of 2
# keep the rounding of a sum over the levels independent of the other rows.
MIN_LEVEL_WIDTH, LEVEL_WIDTH_FACTOR = 32, 4


class OrderStatistics(NamedTuple):
    """The fields of a `RowSummary`, each (B, 1), as an argument of a row function."""

    point_count: Array
    minimum: Array
    median: Array
    maximum: Array

    @classmethod
    def from_summary(cls, summary: RowSummary) -> "OrderStatistics":
        return cls(summary.point_count, summary.minimum, summary.median, summary.maximum)


class Levels(NamedTuple):
    sorted_y: Array  # (B, N), padded with inf
    stops: Array  # (B, L) floats: the index in `sorted_y` after each level, padded with N
    leading_zero_count: Array  # (B, 1): of the zeros at a smaller x than any other value


@fuse_rows
def _find_level_boundaries(
    engine: Engine, sorted_y: Array, y: Array, x: Array
) -> tuple[Array, Array, Array, Array]:
    """Return the column indices, the mask of those after a level, its count, and leading zeros."""
    xp, rows, dtype = engine.xp, engine.rows, engine.value_dtype
    is_boundary, is_zero = sorted_y > rows.shift(sorted_y, 1, inf), y == 0.0
    first_nonzero_x = xp.min(xp.where(~is_zero & (y < inf), x, inf), axis=1, keepdims=True)
    leading_zero_count = xp.astype(rows.count_true(is_zero & (x < first_nonzero_x)), dtype)
    columns = xp.astype(rows.get_column_indices(y), dtype)
    return columns, is_boundary, rows.count_true(is_boundary), leading_zero_count


def find_levels(engine: Engine, sorted_y: Array, y: Array, x: Array) -> Levels:
    """Return the `Levels` of `y`, which is inf where there is no point. `x` orders the points."""
    columns, is_boundary, boundary_count, zero_count = _find_level_boundaries(
        engine, sorted_y, y, x
    )
    width, level_width = y.shape[1], MIN_LEVEL_WIDTH
    stops = engine.rows.compact(columns, is_boundary, float(width))
    while level_width < width and engine.rows.any_true(boundary_count >= level_width):
        level_width *= LEVEL_WIDTH_FACTOR
    return Levels(sorted_y, stops[:, : min(level_width, width)], zero_count)
