"""Window search with one thread for each target, always in float64.

`x` is (B, N) and `target_x` (B, M), both sorted. `point_counts` and `target_counts`, (B, 1), give
the lengths of their rows without padding. Outputs are (B, M) unless noted.
"""

from math import nan
from typing import Annotated, NamedTuple

from ...formulas.local_fit import (
    IS_CAUSAL,
    SUPPORT_EDGE,
    compute_covering_radius,
    compute_radius_factor,
    get_right_extent,
    should_advance_window,
)
from ...kernels.intrinsics import Integers, OutIndices, OutIntegers, OutReals, Reals, Row
from ...kernels.search import bisect_row, compute_neighbor_distances, find_window_start, is_before
from .intrinsics import get_global_index, get_row, get_row_count, get_width, int32, minimum
from .prefix_sums import WindowBounds

OutFloat32Array = Annotated[Row, "float32", "out"]

FLOAT_FLOAT_RESOLUTION = 2.0**-22  # the smallest radius that a float32 pair resolves, relative to x


class WindowSearch(NamedTuple):
    """The sorted points of one series, and the arguments of `find_windows_kernel`."""

    x: Row
    point_count: int
    span: float
    is_fixed_radius: bool
    support: float


def bisect_with_hint(
    x_row: Row, n: int, hint: int, target: float, offset: float, include_ties: bool
) -> int:
    """Return how many of the `n` points precede `target` + `offset`. Try index `hint` first."""
    lo, hi = max(hint - 1, 0), min(hint + 2, n)
    if lo > 0 and not is_before(x_row[max(lo - 1, 0)] - target, offset, include_ties):
        lo, hi = 0, lo
    elif hi < n and is_before(x_row[min(hi, n - 1)] - target, offset, include_ties):
        lo, hi = hi, n
    return bisect_row(x_row, lo, hi, target, offset, include_ties)


def find_nearest_points(search: WindowSearch, target: float, min_start: int) -> int:
    """Return the index of the first of the nearest points, or 0 if the radius is fixed.

    If `min_start` is not negative, it is the result for a slightly smaller target.
    """
    x_row, n, start = search.x, search.point_count, min_start
    if search.is_fixed_radius:
        return 0
    k = int32(minimum(search.span, 1.0 * n))
    if min_start < 0:
        return find_window_start(x_row, n, k, target)
    while start < n - k and should_advance_window(target, x_row[start], x_row[start + k]):
        start += 1
    return start


def make_target_window(
    search: WindowSearch, target: float, start: int, hint: int
) -> tuple[float, float, WindowBounds]:
    """Return the radius, its inverse and the bounds, given the `start` of the nearest points.

    The inverse is 0 if all points equal the target, and NaN for equal kernel weights. `hint` is
    the likely index of `target` among the points.
    """
    x_row, n, span, is_fixed_radius, support = search
    lo, hi, radius, inverse_radius = start, 0, span, nan
    if not is_fixed_radius:
        neighbor_count = int32(minimum(span, 1.0 * n))
        hi = lo + neighbor_count
        radius = compute_covering_radius(target, x_row[0], x_row[lo], x_row[hi - 1])
        if span > neighbor_count:
            radius = radius * compute_radius_factor(span, 1.0 * neighbor_count)
    lo = bisect_with_hint(x_row, n, lo, target, -radius * support, True)
    extent = get_right_extent(radius)
    hi = bisect_with_hint(x_row, n, max(hi - 1, 0), target, extent * support, IS_CAUSAL)
    if is_fixed_radius or lo < hi:
        inverse_radius = 1.0 / radius
    else:  # no point has a kernel weight, so all up to the boundary get equal weights
        lo = bisect_row(x_row, 0, n, target, -radius / SUPPORT_EDGE, False)
        hi = bisect_row(x_row, lo, n, target, extent / SUPPORT_EDGE, True)
    middle = min(hint, n - 1)  # a point at the target may count as on either side
    if x_row[middle] != target:
        middle = bisect_with_hint(x_row, n, min(hint, n), target, 0.0, False)
    if lo < hi and x_row[min(lo, n - 1)] == target and x_row[max(hi - 1, 0)] == target:
        inverse_radius = 0.0
    return radius, inverse_radius, WindowBounds(lo, middle, hi)


def find_window(
    search: WindowSearch, target: float, hint: int
) -> tuple[float, float, WindowBounds]:
    """Return `make_target_window` after a search of the whole series."""
    return make_target_window(search, target, find_nearest_points(search, target, -1), hint)


def find_windows_kernel(
    x: Reals,
    point_counts: Integers,
    target_x: Reals,
    target_counts: Integers,
    spans: Reals,  # (B, 1): the neighbor count, or the radius if `is_fixed_radius`
    is_fixed_radius: bool,
    support: float,  # the kernel is 0 beyond this many radii
    radii: OutReals,
    inverse_radii: OutReals,  # as from `find_window`
    bounds: OutIndices,  # (B, 3 × M): all `WindowBounds.lo`, then all `middle`, then all `hi`
) -> None:
    """Find the window of each target among the n points of its row."""
    width = get_width(radii)
    row, i = get_global_index() // width, get_global_index() % width
    if row < get_row_count(radii):
        x_row, n = get_row(x, row), int32(get_row(point_counts, row)[0])
        span = get_row(spans, row)[0]
        radius, inverse_radius, window_bounds = span, nan, WindowBounds(0, 0, 0)
        if n > 0 and i < get_row(target_counts, row)[0]:
            search = WindowSearch(x_row, n, span, is_fixed_radius, support)
            radius, inverse_radius, window_bounds = find_window(
                search, get_row(target_x, row)[i], i
            )
        radii[row][i], inverse_radii[row][i], bounds_row = radius, inverse_radius, bounds[row]
        bounds_row[i], bounds_row[width + i], bounds_row[2 * len(radii[row]) + i] = window_bounds


def find_brackets_kernel(
    x: Reals, point_counts: Integers, target_x: Reals,
    preceding_count: OutIntegers, left_distance: OutReals, right_distance: OutReals,
) -> None:  # fmt: skip
    """Locate each target between two consecutive points. The outputs are those of `Brackets`."""
    width = get_width(left_distance)
    row, i = get_global_index() // width, get_global_index() % width
    if row < get_row_count(left_distance):
        x_row, point_count = get_row(x, row), int32(get_row(point_counts, row)[0])
        target = get_row(target_x, row)[i]
        index = bisect_row(x_row, 0, point_count, 0.0, target, True)
        left, right = compute_neighbor_distances(x_row, point_count, index, target)
        preceding_count[row][i], left_distance[row][i], right_distance[row][i] = index, left, right


def compute_x_range(x_row: Row, n: int) -> float:
    """Return the range of the `n` points, or 1 if it is 0."""
    last_x = x_row[max(n - 1, 0)]
    return last_x - x_row[0] if last_x > x_row[0] else 1.0


def store_float_float(pairs: Row, i: int, x_row: Row, n: int, coordinate: float) -> float:
    """Scale `coordinate` as if the points had a range of 1; store it as pair `i`, and return it."""
    scaled_x = (coordinate - x_row[max(n - 1, 0) >> 1]) / compute_x_range(x_row, n)
    pairs[2 * i] = scaled_x
    pairs[2 * i + 1] = scaled_x - pairs[2 * i]
    return scaled_x


def mask_unresolved_radius(inverse_radius: float, scaled_x: float) -> float:
    """Return `inverse_radius`, or NaN if a pair cannot resolve that radius at `scaled_x`."""
    x_in_radii = inverse_radius * (abs(scaled_x) + FLOAT_FLOAT_RESOLUTION)
    return inverse_radius if x_in_radii < 1.0 / FLOAT_FLOAT_RESOLUTION else nan


def scale_inverse_radius(inverse_radius: float, x_row: Row, n: int, scaled_x: float) -> float:
    """Convert `inverse_radius` to the unit of `scaled_x`, and mask it if it is unresolved."""
    return mask_unresolved_radius(inverse_radius * compute_x_range(x_row, n), scaled_x)


def split_float_float_kernel(
    x: Reals,
    point_counts: Integers,
    coordinates: Reals,  # (B, M): `x` or the targets
    inverse_radii: Reals,  # (B, M), or no rows
    pairs: OutFloat32Array,  # (B, 2 × M): each coordinate as the sum of two float32
    inverse_radii32: OutFloat32Array,  # NaN where a pair cannot resolve the radius
) -> None:
    """Convert to float32, with `x` scaled to a range of 1 and centered on its middle point."""
    width = get_width(coordinates)
    row, i = get_global_index() // width, get_global_index() % width
    if row < get_row_count(pairs):
        x_row, n = get_row(x, row), int32(get_row(point_counts, row)[0])
        scaled_x = store_float_float(pairs[row], i, x_row, n, get_row(coordinates, row)[i])
        if get_row_count(inverse_radii) > 0:
            inverse_radii32[row][i] = scale_inverse_radius(
                inverse_radii[row][i], x_row, n, scaled_x
            )
