"""The weighted pass of the Gaussian kernel, in which a warp fits a tile of targets from one grid.

A target whose fit fails the error bound uses direct sums, or in float64 a moment tree, if any.
A causal tile spreads the points up to its first target, and each target adds the rest directly.
"""

from math import inf, nan
from typing import NamedTuple

from ...formulas.local_fit import IS_VARIANCE_PASS, Lanes
from ...kernels.direct import LocalFit, SeriesRows, add_range_to_moments
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import Indices, Integers, OutReals, Reals, Row, get_row, maximum, minimum
from ...kernels.node_sums import ERROR_BOUND_EXTENT
from ...kernels.rows import locate_segment
from .coordinates import USE_FLOAT32, subtract_coordinates
from .gaussian_grid import (
    GRID_SIZE,
    RUN_LENGTH,
    SPREAD_SIGMA,
    GridLayout,
    compute_gather_radius,
    gather_window,
    spread_points,
)
from .gaussian_tree import SeriesTree, fit_from_tree
from .intrinsics import (
    LOG2_WARP_SIZE,
    WARP_SIZE,
    float32,
    get_block_index,
    get_thread_index,
    get_width,
    int32,
    jit,
    shuffle_xor,
    value_dtype,
)
from .local_fit import (
    FitParams,
    Target,
    TargetRows,
    fit_from_direct_sums,
    load_target,
    solve_with_accuracy_check,
)
from .prefix_sums import USE_MOMENT_TREE
from .weighted_pass import (
    MAX_POINTS_FOR_FLOAT32_FALLBACK,
    Float64Array,
    OutFlags,
    PassOutputs,
    get_target_rows,
    make_fit_params,
    store_fit,
)

MAX_TILE_RADIUS_RATIO = 2.5  # the cost of gathering grows with a radius over the tile's smallest
MAX_CAUSAL_TILE_POINTS = 128  # between the first and the last target of a causal tile
MAX_TILE_STEP = 8 * WARP_SIZE  # targets by which the search for a tile's end advances at a time
FLOAT32_GRID_ERROR_GAIN = 10.0  # the rounding error of a grid's moments, relative to direct sums


class RatioRange(NamedTuple):
    """The extrema, in float32, of the radius of a tile's first target over each other radius."""

    min_ratio: float
    max_ratio: float


class GaussianTile(NamedTuple):
    stop: int  # of its targets
    layout: GridLayout


def reduce_warp_max(value: Lanes) -> Lanes:
    """Return the maximum over the warp, which holds several thread groups."""
    for bit in jit.range(LOG2_WARP_SIZE, unroll=True):
        value = maximum(value, shuffle_xor(value, bit))
    return value


def update_ratio_range(
    ratio_range: RatioRange, inverse_radii: Row, start: int, stop: int, radius: float
) -> RatioRange:
    """Return `ratio_range` extended by `radius` times each of `inverse_radii[start:stop]`."""
    min_ratio, max_ratio = ratio_range
    for i in range(start + get_thread_index(), stop, WARP_SIZE):
        ratio = float32(inverse_radii[i] * radius)
        ratio = ratio if ratio > float32(0.0) else float32(inf)  # no grid serves a uniform window
        min_ratio, max_ratio = minimum(min_ratio, ratio), maximum(max_ratio, ratio)
    return RatioRange(-reduce_warp_max(-min_ratio), reduce_warp_max(max_ratio))


def compute_grid_layout(first: Target, last: Target, ratio_range: RatioRange) -> GridLayout:
    """Return the coarsest grid for the targets `first` to `last`. It may exceed the capacity."""
    # The smallest σ, or σ/√2 in a variance pass, is √2·τ.
    first_sigma = ratio_range.max_ratio * (SPREAD_SIGMA * (2.0 + 2.0 * IS_VARIANCE_PASS) ** 0.5)
    scale = first_sigma * first.inverse_radius
    extent, margin, node_count = subtract_coordinates(last.x, first.x) * scale, 0, GRID_SIZE + 1
    max_ratio = float32(MAX_TILE_RADIUS_RATIO) * ratio_range.min_ratio
    if ratio_range.max_ratio <= max_ratio and extent < GRID_SIZE:
        margin = compute_gather_radius(float32(first_sigma) / ratio_range.min_ratio) + 1
        node_count = int32(extent + 0.5) + 2 * margin + 1
    return GridLayout(first.x, scale, margin, node_count)


def plan_gaussian_tile(targets: TargetRows, start: int, stop: int, is_causal: bool) -> GaussianTile:
    """Return the longest tile of whole warps of the targets start..stop that one grid serves."""
    first, ratio_range = load_target(targets, start), RatioRange(float32(1.0), float32(1.0))
    tile, step = GaussianTile(start, GridLayout(first.x, 0.0, 0, 0)), MAX_TILE_STEP
    radius = 1.0 / first.inverse_radius
    while tile.stop < stop and step >= WARP_SIZE:
        next_stop = min(tile.stop + step, stop)
        last = load_target(targets, next_stop - 1)
        next_range = update_ratio_range(
            ratio_range, targets.inverse_radii, tile.stop, next_stop, radius
        )
        layout = compute_grid_layout(first, last, next_range)
        has_many_points = is_causal and last.bounds.hi - first.bounds.hi > MAX_CAUSAL_TILE_POINTS
        if layout.node_count > GRID_SIZE or has_many_points:
            step = step >> 1
        else:
            tile, ratio_range = GaussianTile(next_stop, layout), next_range
    return tile


def fit_from_grid(
    grid: Row, layout: GridLayout, rows: SeriesRows, point_stop: int, target: Target,
    params: FitParams,
) -> LocalFit:  # fmt: skip
    """Return the fit at `target` from `grid`, and from its points from `point_stop` on."""
    sums, (abs_w, abs_wy) = gather_window(grid, layout, target)
    lo, hi = max(point_stop, target.bounds.lo), target.bounds.hi
    sums = add_range_to_moments(sums, rows, lo, hi, target.x, target.inverse_radius)
    for j in range(lo, hi):
        abs_w, abs_wy = abs_w + rows.w[j], abs_wy + abs(rows.w[j] * rows.y[j])
    abs_sums = AbsSums(abs_w, abs_wy)
    gain = maximum(FLOAT32_GRID_ERROR_GAIN * sums.w_moments.g00 / abs_w, 1.0)
    fit = solve_with_accuracy_check(sums, abs_sums, gain, ERROR_BOUND_EXTENT, target, params)
    return LocalFit(fit.value, fit.influence, fit.is_accurate and abs(fit.value) < inf)


def gaussian_pass_kernel(
    targets_per_block: int,
    min_grid_points: int,  # in a window, for the grid to be faster than direct sums
    is_causal: bool, point_counts: Integers, tree: Reals, level_count: int,
    # These are the parameters of `direct_pass_kernel`.
    x: Reals, target_x: Reals, target_counts: Integers, radii: Float64Array, inverse_radii: Reals,
    bounds: Indices, is_fixed_radius: bool, w: Reals, y: Reals, y_scales: Reals,
    typical_weights: Reals, derivative: int, previous_fit: Reals, out: OutReals,
    influences: OutReals, retry_mask: OutFlags,
) -> None:  # fmt: skip
    """Fit the targets of each block tile by tile. A block is one warp."""
    grid = jit.shared_memory(value_dtype, 2 * (GRID_SIZE + GRID_SIZE // RUN_LENGTH))
    row, start, block_stop = locate_segment(get_block_index(), targets_per_block, get_width(out))
    rows = SeriesRows(get_row(x, row), get_row(w, row), get_row(y, row))
    targets = get_target_rows(row, target_x, radii, inverse_radii, bounds, is_fixed_radius)
    series_tree = SeriesTree(tree[row], level_count)
    outputs = PassOutputs(previous_fit, out, influences, retry_mask)
    stop = max(min(block_stop, int32(get_row(target_counts, row)[0])), start)
    for i in range(stop + get_thread_index(), block_stop, WARP_SIZE):
        store_fit(outputs, row, i, LocalFit(0.0, 0.0, True))
    while start < stop:
        window = load_target(targets, min(start + get_thread_index(), stop - 1)).bounds
        is_wide = reduce_warp_max(window.hi - window.lo) >= min_grid_points
        tile = plan_gaussian_tile(targets, start, stop if is_wide else start, is_causal)
        point_stop = int32(get_row(point_counts, row)[0])
        if is_causal:
            point_stop = load_target(targets, start).bounds.hi
        has_grid = tile.stop > start
        if has_grid:
            spread_points(grid, tile.layout, series_tree, rows, point_stop)
        tile_stop = tile.stop if has_grid else min(start + WARP_SIZE, stop)
        params = make_fit_params(row, derivative, y_scales, typical_weights)
        for i in range(start + get_thread_index(), tile_stop, WARP_SIZE):
            target, fit = load_target(targets, i), LocalFit(nan, nan, False)
            if has_grid:
                fit = fit_from_grid(grid, tile.layout, rows, point_stop, target, params)
            if USE_MOMENT_TREE and not USE_FLOAT32:
                if not fit.is_accurate and target.inverse_radius < inf:  # NaN for equal weights
                    fit = fit_from_tree(series_tree, rows, target, params.derivative_vector)
            point_count = target.bounds.hi - target.bounds.lo
            needs_retry = USE_FLOAT32 and point_count > MAX_POINTS_FOR_FLOAT32_FALLBACK
            if not (fit.is_accurate or needs_retry):
                fit = fit_from_direct_sums(rows, targets, i, params)
            store_fit(outputs, row, i, fit)
        start = tile_stop
