"""The inputs of a window search. Each array has a row per series, or one row for all series."""

from dataclasses import dataclass
from typing import NamedTuple

from .._lib.typing import Array
from .formulas.local_fit import PassSpec


@dataclass
class Points:
    """Rows of coordinates, each with `point_count` sorted finite values followed by inf."""

    values: Array  # (rows, N)
    point_count: Array  # (rows, 1)


class Span(NamedTuple):
    """The window size of each series."""

    values: Array  # (rows, 1), floats: the neighbor count, or the radius if `is_fixed`
    is_fixed: bool
    max_points: float  # an upper bound on the points per window, known on the host


class WindowInputs(NamedTuple):
    """The arguments of `Engine.find_windows`."""

    points: Points
    targets: Points
    span: Span
    pass_spec: PassSpec
