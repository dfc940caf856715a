"""The Gaussian kernel's moments by Gaussian gridding, at a cost independent of the window's size.

A Gaussian of variance σ² is the convolution of two, of variances τ² and s² = σ² - τ². A warp
*spreads* the points onto a regular grid with the first. Each target then *gathers* the grid with
the second, which can differ between targets. That sum is the trapezoidal rule for the convolution,
whose relative error is exp(-2π²·(τ·s/σ)²) for lengths in grid steps. So a point and a target each
access about 30 grid nodes. The error is relative to the kernel's peak, so the tails need a bound.

The grid is in shared memory: the spread w at every node, then the spread w·y, and then Σ|w| and
Σ|w·y| over the points of each *run* of adjacent nodes. A group of LANES threads computes a run.
"""

from math import exp, pi, sqrt
from typing import NamedTuple

from ...formulas.local_fit import (
    HAS_QUADRATIC_TERM,
    IS_VARIANCE_PASS,
    Gram,
    Lanes,
    make_hankel_gram,
)
from ...kernels.direct import Moments, SeriesRows, make_zero_moments
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import LANES, Row, maximum, reduce_sum
from ...kernels.power_sums import (
    add_point_to_power_sums,
    add_power_sums_to_gram,
    make_zero_power_sums,
)
from ...kernels.records import ABS_SUM_OFFSET, W_POWER_COUNT, write_power_sums
from .coordinates import compute_offset, subtract_coordinates
from .gaussian_tree import (
    MAX_NODE_SLOPE,
    NODE_CURVATURE_TERM,
    NodeExtent,
    SeriesTree,
    compute_node_extent,
    compute_node_mapping,
    get_node_offset,
    get_node_range,
    sum_gaussian_series,
)
from .intrinsics import (
    FULL_WARP_MASK,
    WARP_SIZE,
    float32,
    get_lane_index,
    get_thread_index,
    int32,
    jit,
    value_dtype,
)
from .local_fit import Target
from .moment_tree import truncate_power_sums
from .prefix_sums import USE_MOMENT_TREE

IndexSums = tuple[float, float, float, float, float]  # of n⁰ to n⁴, for the grid nodes n

# These give errors at the level of float64's rounding. The host replaces them for float32.
SPREAD_SIGMA = 1.91  # τ in grid steps. No s is smaller.
GRID_CUTOFF = 8.1  # both Gaussians are truncated at this many standard deviations
RUN_LENGTH = 16  # in nodes, a multiple of LANES; a longer run would amplify rounding errors
GRID_SIZE = 256  # in nodes; it has WARP_SIZE / 2 runs, so that a thread finds each end of a run

RUN_SUM_SCALE = 2.0**32  # keeps the Gaussian at a run's first node from underflowing in float32


class GridLayout(NamedTuple):
    """Point x lies at (x - `origin`) · `scale` + `origin_index` grid steps."""

    origin: Lanes  # from `load_coordinate`
    scale: float
    origin_index: int
    node_count: int


def compute_gather_radius(sigma: float) -> int:
    """Return how many nodes on each side of its nearest one a target gathers, for σ in steps."""
    variance = float32(sigma) * float32(sigma) - float32(SPREAD_SIGMA**2)
    return int32(float32(GRID_CUTOFF) * sqrt(variance) + float32(0.5))


def count_points_before(x_row: Row, stop: int, layout: GridLayout, position: float) -> int:
    """Return how many of the first `stop` points lie less than `position` steps from the origin."""
    low, high = 0, stop
    while low < high:
        middle = (low + high) >> 1
        if compute_offset(x_row, middle, layout.origin) * layout.scale < position:
            low = middle + 1
        else:
            high = middle
    return low


def spread_tree_node(grid: Row, run: int, records: Row, offset: int, extent: NodeExtent) -> None:
    """Add a tree node to `run`. Its `extent` is in units of τ, from the run's first grid node."""
    g, h = compute_node_mapping(extent)
    for k in range(get_lane_index(), RUN_LENGTH, LANES):
        distance, node = h - value_dtype(k) * (1.0 / SPREAD_SIGMA), run * RUN_LENGTH + k
        grid[node] += sum_gaussian_series(records, offset, g, distance, 1.0)[0]
        y_sums = sum_gaussian_series(records, offset + W_POWER_COUNT, g, distance, 1.0)
        grid[GRID_SIZE + node] += y_sums[0]


def spread_run(
    grid: Row, run_sums: Row, layout: GridLayout, run: int, tree: SeriesTree, rows: SeriesRows,
    lo: int, hi: int, point_stop: int,
) -> None:  # fmt: skip
    """Spread the points lo..hi onto `run`. A tree node may add others, below `point_stop`.

    At t = (x - first node) / τ, a point's Gaussian at node k is exp(-t²/2) · exp(t/τ)ᵏ times a
    constant, so the run needs only the sums of the powers of exp(t/τ).
    """
    first_node, scale = run * RUN_LENGTH, layout.scale * (1.0 / SPREAD_SIGMA)
    shift = value_dtype(first_node - layout.origin_index) * (1.0 / SPREAD_SIGMA)
    for node in range(first_node + get_lane_index(), first_node + RUN_LENGTH, LANES):
        grid[node], grid[GRID_SIZE + node] = 0.0, 0.0
    w_sums, y_sums, abs_w, abs_wy = make_zero_power_sums(), make_zero_power_sums(), 0.0, 0.0
    level, min_start, stop, extent = tree.level_count - 1, 0, hi, NodeExtent(0.0, 0.0)
    while lo < hi:
        if USE_MOMENT_TREE:
            # The series needs to be accurate only for the convolution, whose σ is at least √2·τ.
            while level >= 0:
                start, stop = get_node_range(level, lo)
                if start >= min_start and stop <= point_stop:
                    extent = compute_node_extent(rows.x, start, stop, layout.origin, scale)
                    if extent.last - extent.first <= 8**0.5 * MAX_NODE_SLOPE / NODE_CURVATURE_TERM:
                        break
                level -= 1
            if level >= 0:
                offset = get_node_offset(rows, level, lo)
                extent = NodeExtent(extent.first - shift, extent.last - shift)
                spread_tree_node(grid, run, tree.records, offset, extent)
                abs_w += tree.records[offset] * (1.0 / LANES)
                abs_wy += tree.records[offset + ABS_SUM_OFFSET] * (1.0 / LANES)
                lo = stop
            min_start, level = stop, min(level + 1, tree.level_count - 1)
        for j in range(lo + get_lane_index(), min(stop, hi), LANES):
            t = compute_offset(rows.x, j, layout.origin) * scale - shift
            k, ratio = exp(t * t * -0.5) * RUN_SUM_SCALE, exp(t * (1.0 / SPREAD_SIGMA))
            weight, weighted_y = rows.w[j], rows.w[j] * rows.y[j]
            w_sums = add_point_to_power_sums(w_sums, k * weight, ratio)
            w_sums = truncate_power_sums(w_sums, RUN_LENGTH)
            y_sums = add_point_to_power_sums(y_sums, k * weighted_y, ratio)
            y_sums = truncate_power_sums(y_sums, RUN_LENGTH)
            abs_w, abs_wy = abs_w + weight, abs_wy + abs(weighted_y)
        lo = stop
    offset = (run & (WARP_SIZE // LANES - 1)) * 2 * RUN_LENGTH
    write_power_sums(run_sums, offset, RUN_LENGTH, w_sums)
    write_power_sums(run_sums, offset + RUN_LENGTH, RUN_LENGTH, y_sums)
    abs_index = 2 * (GRID_SIZE + run)
    grid[abs_index], grid[abs_index + 1] = reduce_sum(abs_w), reduce_sum(abs_wy)
    for i in range(get_lane_index(), RUN_LENGTH, LANES):
        factor = exp(value_dtype(i * i) * (-0.5 / SPREAD_SIGMA**2)) * (1.0 / RUN_SUM_SCALE)
        grid[first_node + i] += factor * run_sums[offset + i]
        grid[GRID_SIZE + first_node + i] += factor * run_sums[offset + RUN_LENGTH + i]


def spread_points(
    grid: Row, layout: GridLayout, tree: SeriesTree, rows: SeriesRows, point_stop: int
) -> None:
    """Fill `grid` from the points below `point_stop`. The block must be one warp."""
    run_sums = jit.shared_memory(value_dtype, WARP_SIZE // LANES * 2 * RUN_LENGTH)
    run, is_end = get_thread_index() >> 1, get_thread_index() & 1
    boundary_node = run * RUN_LENGTH + is_end * (RUN_LENGTH - 1) - layout.origin_index
    position = value_dtype(boundary_node) + (2 * is_end - 1) * (GRID_CUTOFF * SPREAD_SIGMA)
    search_stop = point_stop if run * RUN_LENGTH < layout.node_count else 0
    boundary = count_points_before(rows.x, search_stop, layout, position)
    for first_node in range(0, layout.node_count, WARP_SIZE // LANES * RUN_LENGTH):
        run = first_node // RUN_LENGTH + get_thread_index() // LANES
        lo = jit.shfl_sync(FULL_WARP_MASK, boundary, 2 * run)
        hi = jit.shfl_sync(FULL_WARP_MASK, boundary, 2 * run + 1)
        jit.syncthreads()
        spread_run(grid, run_sums, layout, run, tree, rows, lo, hi, point_stop)
    jit.syncthreads()


def convert_to_moments(sums: IndexSums, g: float, h: float, variance: float) -> Gram:
    """Return the Gram matrix in u from a target's `sums` of n⁰ to n⁴ over the grid nodes n.

    Over the nodes, each point has a normal distribution of g·n + h, with mean u and `variance`.
    """
    v = add_power_sums_to_gram(make_zero_moments().w_moments, sums, g, h)
    u2 = v.g11 - variance * v.g00
    u4 = v.g22 - variance * (6.0 * u2 + 3.0 * variance * v.g00)
    return make_hankel_gram(v.g00, v.g01, u2, v.g12 - 3.0 * variance * v.g01, u4)


def add_node_pair(sums: IndexSums, n: float, right: float, left: float) -> IndexSums:
    """Return the `sums` of n⁰ to n⁴ plus the weights `right` at n and `left` at -n."""
    s0, s1, s2, s3, s4 = sums
    even, odd, n2 = right + left, right - left, n * n
    if HAS_QUADRATIC_TERM:
        s3, s4 = s3 + odd * (n * n2), s4 + even * (n2 * n2)
    return s0 + even, s1 + odd * n, s2 + even * n2, s3, s4


def gather_moments(
    grid: Row, center: int, fraction: float, inverse_sigma: float, gather_radius: int, power: float
) -> Moments:
    """Return the moments under K ** `power` of the target at `center` + `fraction` grid steps."""
    precision = power * inverse_sigma * inverse_sigma  # of K ** `power`
    gain = 1.0 / (1.0 - precision * SPREAD_SIGMA**2)
    a = precision * gain  # 1 / s²
    k_right = exp(fraction * fraction * a * -0.5) * sqrt(gain * (0.5 / pi / SPREAD_SIGMA**2))
    k_left, right_ratio, left_ratio = k_right, exp((fraction - 0.5) * a), exp((-0.5 - fraction) * a)
    ratio_decay, y_center, n = right_ratio * left_ratio, center + GRID_SIZE, 0.0
    w_sums = k_right * grid[center], 0.0, 0.0, 0.0, 0.0
    y_sums = k_right * grid[y_center], 0.0, 0.0, 0.0, 0.0
    for i in range(1, gather_radius + 1):
        k_right, k_left, n = k_right * right_ratio, k_left * left_ratio, n + 1.0
        right_ratio, left_ratio = right_ratio * ratio_decay, left_ratio * ratio_decay
        w_sums = add_node_pair(w_sums, n, k_right * grid[center + i], k_left * grid[center - i])
        y_sums = add_node_pair(y_sums, n, k_right * grid[y_center + i], k_left * grid[y_center - i])
    g = inverse_sigma * gain
    variance = g * inverse_sigma * SPREAD_SIGMA**2
    w_moments = convert_to_moments(w_sums, g, -fraction * g, variance)
    return Moments(w_moments, convert_to_moments(y_sums, g, -fraction * g, variance))


def gather_window(grid: Row, layout: GridLayout, target: Target) -> tuple[Moments, AbsSums]:
    """Return the moments of `target`, and the largest absolute sums of the runs that it reads."""
    position = subtract_coordinates(target.x, layout.origin) * layout.scale
    steps, inverse_sigma = int32(position + 0.5), target.inverse_radius / layout.scale
    center, fraction = layout.origin_index + steps, position - value_dtype(steps)
    gather_radius = compute_gather_radius(float32(1.0) / float32(inverse_sigma))
    sums = gather_moments(grid, center, fraction, inverse_sigma, gather_radius, 1.0)
    if IS_VARIANCE_PASS:
        squared_sums = gather_moments(grid, center, fraction, inverse_sigma, gather_radius, 2.0)
        sums = Moments(sums.w_moments, squared_sums.y_moments)
    abs_w, abs_wy, node = 0.0, 0.0, (center - gather_radius) & -RUN_LENGTH
    while node <= center + gather_radius:
        index = 2 * (GRID_SIZE + node // RUN_LENGTH)
        abs_w, abs_wy = maximum(abs_w, grid[index]), maximum(abs_wy, grid[index + 1])
        node += RUN_LENGTH
    return sums, AbsSums(abs_w, abs_wy)
