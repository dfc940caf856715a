"""A chunk's series on their regular grid, and the phases of a period as separate rows."""

from math import nan
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.typing import Array

GRID_INPUTS = ("point_to_grid", "grid_to_point")  # index arrays, with -1 for no counterpart


class GridFlags(NamedTuple):
    needs_mapping: bool = False  # whether the batch carries the `GRID_INPUTS`
    has_absent_points: bool = False  # whether any slot of the grid has no point
    is_ragged: bool = False  # whether the series span different numbers of steps


@fuse_rows
def gather_or_nan(engine: Engine, array: Array, indices: Array) -> Array:
    """Return each row of `array` at its `indices`, and NaN where an index is negative."""
    xp, is_absent = engine.xp, indices < 0
    return xp.where(is_absent, nan, engine.rows.gather(array, xp.where(is_absent, 0, indices)))


class GridMapping:
    """The conversion between input order and a grid of `size` slots that are one step apart."""

    point_to_grid: Array | None = None  # like its inverse, None if both orders are the same
    _grid_to_point: Array | None = None

    def __init__(self, chunk: Chunk, flags: GridFlags) -> None:
        engine, xp, arrays = chunk.engine, chunk.engine.xp, chunk.raw_arrays
        self.engine, self.size = engine, arrays.y.shape[1]
        if flags.needs_mapping:
            self.point_to_grid, self._grid_to_point = (
                xp.astype(
                    chunk.to_floats(arrays.inputs[name], is_coordinate=True), engine.index_dtype
                )
                for name in GRID_INPUTS
            )
            self.size = self._grid_to_point.shape[1]
        self.lengths = engine.arrays.scalar(self.size)  # of each series, with its missing points
        if flags.is_ragged:
            self.lengths = xp.max(self.point_to_grid, axis=1, keepdims=True) + 1

    def to_grid_order(self, array: Array) -> Array:
        """Convert `array` from (B, N) to (B, size), with NaN in the slots that have no point."""
        indices = self._grid_to_point
        return array if indices is None else gather_or_nan(self.engine, array, indices)

    def to_input_order(self, array: Array) -> Array:
        indices = self.point_to_grid
        return array if indices is None else gather_or_nan(self.engine, array, indices)


def repeat_rows(engine: Engine, column: Array, repeat_count: int) -> Array:
    """Repeat each row of `column`, (B, 1). A column of one row broadcasts, so it is unchanged."""
    row_count = column.shape[0]
    if row_count == 1:
        return column
    return engine.xp.reshape(engine.xp.broadcast_to(column, (row_count, repeat_count)), (-1, 1))


def to_phases(engine: Engine, array: Array, period: int, fill: float) -> Array:
    """Reshape `array` from (B, size) to (B × period, cycles). `fill` completes the last cycle."""
    xp, (row_count, size) = engine.xp, array.shape
    if size % period:
        padding = engine.arrays.full((row_count, -size % period), fill, array.dtype)
        array = xp.concat([array, padding], axis=1)
    return xp.reshape(xp.reshape(array, (row_count, -1, period)).mT, (row_count * period, -1))


def from_phases(engine: Engine, phases: Array, period: int, size: int) -> Array:
    """Undo `to_phases`."""
    xp, cycle_count = engine.xp, phases.shape[1]
    cycles = xp.reshape(phases, (-1, period, cycle_count)).mT
    return xp.reshape(cycles, (-1, cycle_count * period))[:, :size]
