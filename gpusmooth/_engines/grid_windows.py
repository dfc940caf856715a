"""The inputs of `Engine.smooth_grid`, a tricube pass over series on a regular grid."""

from typing import NamedTuple

from .._lib.typing import Array
from .geometry import Points


class GridWindows(NamedTuple):
    """The windows of each phase of a series, whose coordinates count cycles.

    Phase p holds the slots p, p + `period`, ... of a series, and is smoothed separately. Each array
    has `period` consecutive rows for each series, or `period` rows for all series. A column may
    also have one row.

    A window of more points than a phase has is widened by half of the excess. If it has no weight,
    a point keeps its value, and a target beyond the points takes the result at the nearest one.
    """

    points: Points
    knots: Points  # the targets, plus `margin`; the slots between them are interpolated linearly
    neighbor_counts: Array  # (rows, 1), integers
    min_x_stds: Array  # (rows, 1): a window gets no slope unless the std of its x exceeds this
    degree: int  # 0 or 1
    period: int
    margin: int  # the number of cycles that the result adds at each end
