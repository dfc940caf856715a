"""The interface between the order of a chunk's points and the order that an engine receives."""

from typing import Protocol

from ..._lib.typing import Array


class PointLayout(Protocol):
    """The positions of a chunk's observed points in the rows that the engine receives."""

    @property
    def point_count(self) -> Array:
        """The number of points in each row, (B, 1)."""

    @property
    def widths(self) -> Array:
        """The column at which each row's padding begins, (B, 1)."""

    @property
    def is_reusable(self) -> bool:
        """Whether every chunk of the batch has this layout."""

    def make_unit_weights(self) -> Array:
        """Return 1 at the points and 0 elsewhere, (B, N)."""

    def to_engine_order(self, array: Array, fill: float) -> Array:
        """Convert `array`, (B, N), from input order, with `fill` where there is no point."""

    def to_input_order(self, array: Array) -> Array:
        """Convert `array`, (B, N), from engine order, with NaN at the missing points."""
