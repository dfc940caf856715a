"""The windows of a series in shared memory.

For direct sums, the search stores each exact window and its inverse radius. For running sums it
stores only bounds: the exact ones for a fixed radius, and otherwise the range of the nearest
points, from which each pass derives the radius. That range includes the points on the window's
boundary, where the kernel's polynomial is 0.
"""

from math import nan
from typing import NamedTuple

from ...formulas.local_fit import compute_radius_factor
from ...kernels.intrinsics import maximum, minimum
from .coordinates import USE_FLOAT32, compute_offset, load_coordinate
from .intrinsics import call_in_float64, int32, value_dtype
from .local_fit import Target
from .prefix_sums import WindowBounds
from .search import (
    WindowSearch,
    compute_x_range,
    find_nearest_points,
    make_target_window,
    mask_unresolved_radius,
    scale_inverse_radius,
    store_float_float,
)
from .series_memory import SeriesMemory, TargetSet
from .thread_group import ThreadGroup, divide_range, synchronize_group

USES_RUNNING_SUMS = True  # set by `bind`; without them the kernel needs far fewer registers


class RadiusRule(NamedTuple):
    """A radius is `fixed_radius` plus `factor` times the distance to the farthest neighbor."""

    factor: float
    fixed_radius: float


def make_radius_rule(search: WindowSearch) -> RadiusRule:
    """Return the rule in the unit of `TargetSet.coordinates`."""
    factor, radius, n = 1.0, 0.0, search.point_count
    if search.is_fixed_radius:
        factor, radius = 0.0, search.span
        if USE_FLOAT32:
            radius /= compute_x_range(search.x, n)
    elif search.span > n:
        factor = compute_radius_factor(search.span, 1.0 * n)
    return RadiusRule(value_dtype(factor), value_dtype(radius))


def compute_exact_window(
    search: WindowSearch, targets: TargetSet, i: int, start: int
) -> tuple[float, float, WindowBounds]:
    """Return `make_target_window`, with the inverse radius in the unit of the coordinates."""
    radius, inverse_radius, bounds = make_target_window(search, targets.x[i], start, i)
    if USE_FLOAT32:
        x, n, scaled_x = search.x, search.point_count, targets.coordinates[2 * i]
        inverse_radius = scale_inverse_radius(inverse_radius, x, n, scaled_x)
    return radius, value_dtype(inverse_radius), bounds


def store_coordinates(
    group: ThreadGroup, search: WindowSearch, targets: TargetSet, count: int
) -> None:
    """Convert the x of `count` targets to float32 pairs."""
    for i in range(group.lane, count, group.size):
        store_float_float(targets.coordinates, i, search.x, search.point_count, targets.x[i])
    synchronize_group(group)


def store_windows(
    group: ThreadGroup, memory: SeriesMemory, search: WindowSearch, targets: TargetSet, count: int
) -> None:
    """Find the windows of `count` targets, and reset their fit to NaN."""
    if USE_FLOAT32:
        store_coordinates(group, search, targets, count)
    (first, stop), start = divide_range(group, count), -1
    neighbor_count = int32(minimum(search.span, 1.0 * search.point_count))
    for i in range(first, stop):
        start = find_nearest_points(search, targets.x[i], start)
        lo, hi = start, start + neighbor_count
        if search.is_fixed_radius or not USES_RUNNING_SUMS:
            _, inverse_radius, bounds = compute_exact_window(search, targets, i, start)
            lo, hi = bounds.lo, bounds.hi
            if not USES_RUNNING_SUMS:
                memory.pass_values[i] = inverse_radius
        memory.bounds[2 * i], memory.bounds[2 * i + 1], targets.fit[i] = lo, hi, nan
    synchronize_group(group)


def load_direct_target(
    memory: SeriesMemory, search: WindowSearch, targets: TargetSet, i: int
) -> Target:
    """Return target `i` with its exact window."""
    lo, hi = int32(memory.bounds[2 * i]), int32(memory.bounds[2 * i + 1])
    if USES_RUNNING_SUMS:
        _, inverse_radius, bounds = call_in_float64(compute_exact_window, search, targets, i, lo)
    else:
        inverse_radius, bounds = memory.pass_values[i], WindowBounds(lo, lo, hi)
    return Target(load_coordinate(targets.coordinates, i), inverse_radius, bounds)


def load_sliding_target(
    memory: SeriesMemory, rule: RadiusRule, targets: TargetSet, i: int, middle: int
) -> Target:
    """Return target `i` with the window of its nearest points, and the given `middle`."""
    lo, hi = int32(memory.bounds[2 * i]), int32(memory.bounds[2 * i + 1])
    x, target_x, radius = memory.points.coordinates, load_coordinate(targets.coordinates, i), 0.0
    if rule.factor > 0.0:
        radius = maximum(-compute_offset(x, lo, target_x), compute_offset(x, hi - 1, target_x))
    inverse_radius = 1.0 / (rule.factor * radius + rule.fixed_radius)
    if USE_FLOAT32:
        inverse_radius = mask_unresolved_radius(inverse_radius, targets.coordinates[2 * i])
    return Target(target_x, inverse_radius, WindowBounds(lo, middle, hi))
