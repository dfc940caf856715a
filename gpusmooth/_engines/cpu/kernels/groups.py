"""The layout of the windows, and the records that the algorithms of a pass exchange.

A *group* is LANES consecutive targets, one in each lane. A *segment* is a range of groups of one
series, and is the work item of the window search and of most passes.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ...formulas.local_fit import Lanes, Triple
from ...kernels.direct import LocalFit, Moments, make_zero_moments
from ...kernels.intrinsics import LANES, Indices, Integers, Reals, Row, count_true, get_row, load
from ...tuning import MIN_POINTS_FOR_CPU_TREE

int64: Any = np.int64

BOUNDS_PER_GROUP = 6  # lo and hi, followed by the four `InteriorBounds`
# The values of `GroupFit.status`: the fit is accurate, is left to `deferred_pass_kernel`, is
# inaccurate in some lane, or was not computed because the algorithm does not apply to the group.
ACCEPTED, DEFERRED, REJECTED, SKIPPED = range(4)


class WindowArrays(NamedTuple):
    """The sorted points and targets of a batch, with the outputs of `find_windows_kernel`."""

    x: Reals  # (B, N)
    target_x: Reals  # (B, M)
    target_counts: Integers  # (B, 1), without the padding
    radii: Reals  # (B, M)
    bounds: Indices  # (B, groups × BOUNDS_PER_GROUP)
    is_fixed_radius: bool


InWindowArrays = Annotated[WindowArrays, "record", "in"]  # as a parameter of a kernel


class TargetSegment(NamedTuple):
    """The targets from `start` to `stop` of one series, with its rows of `WindowArrays`."""

    start: int
    stop: int
    target_count: int
    target_x: Row
    radii: Row
    bounds: Row


class TargetGroup(NamedTuple):
    """The targets from `start` to `stop`, whose windows lie within the points from `lo` to `hi`."""

    start: int
    stop: int
    lo: int
    hi: int
    target: Lanes
    radius: Lanes
    inverse_radius: Lanes


class InteriorBounds(NamedTuple):
    """The indices of a group's two interiors among the sorted points.

        lo ...... left_lo ...... left_hi ...... right_lo ...... right_hi ...... hi
            edge      left interior     middle       right interior      edge

    An interior lies inside the window of every target of the group, and on one side of all targets.
    """

    left_lo: int
    left_hi: int
    right_lo: int
    right_hi: int


class FitParams(NamedTuple):
    derivative_vector: Triple
    y_scale: float  # the reference scale of the error bound
    allows_deferral: bool  # whether `deferred_pass_kernel` may follow the pass


class GroupFit(NamedTuple):
    value: Lanes
    influence: Lanes
    moments: Moments
    status: int


def load_group(row: Row, start: int, stop: int) -> Lanes:
    """Load `row[start:stop]`. Unused lanes repeat the last value, so they need no special case."""
    return load(row, start, stop, row[stop - 1])


def get_group_bounds(bounds: Row, group_index: int) -> tuple[int, int]:
    """Return the `lo` and `hi` of a group."""
    offset = group_index * BOUNDS_PER_GROUP
    return int64(bounds[offset]), int64(bounds[offset + 1])


def get_interior_bounds(bounds: Row, group_index: int) -> InteriorBounds:
    i = group_index * BOUNDS_PER_GROUP + 2
    return InteriorBounds(
        int64(bounds[i]), int64(bounds[i + 1]), int64(bounds[i + 2]), int64(bounds[i + 3])
    )


def get_target_segment(windows: WindowArrays, series: int, start: int, stop: int) -> TargetSegment:
    count, target_x = get_row(windows.target_counts, series)[0], get_row(windows.target_x, series)
    radii, bounds = get_row(windows.radii, series), get_row(windows.bounds, series)
    return TargetSegment(start, stop, count, target_x, radii, bounds)


def load_target_group(segment: TargetSegment, start: int) -> TargetGroup:
    stop = min(start + LANES, segment.target_count)
    lo, hi = get_group_bounds(segment.bounds, start // LANES)
    target = load_group(segment.target_x, start, stop)
    radius = load_group(segment.radii, start, stop)
    return TargetGroup(start, stop, lo, hi, target, radius, 1.0 / radius)


def make_group_fit(fit: LocalFit, moments: Moments) -> GroupFit:
    """Accept `fit` if it is accurate in every lane, and reject it otherwise."""
    status = ACCEPTED if count_true(fit.is_accurate) == LANES else REJECTED
    return GroupFit(fit.value, fit.influence, moments, status)


def make_empty_fit(status: int) -> GroupFit:
    """Return a fit of zeros that only reports `status`."""
    moments = make_zero_moments()
    return GroupFit(moments.w_moments.g00, moments.w_moments.g00, moments, status)


def can_defer_group(group: TargetGroup, params: FitParams) -> bool:
    """Return whether the windows are wide enough to use the moment tree instead of direct sums."""
    return params.allows_deferral and group.hi - group.lo >= MIN_POINTS_FOR_CPU_TREE
