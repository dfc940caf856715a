"""The weighted pass: direct sums for narrow windows, and tiles of targets for wide ones."""

from math import nan
from typing import Annotated, NamedTuple

from ...formulas.local_fit import make_derivative_vector
from ...formulas.robust import fill_nan_from_previous
from ...kernels.direct import LocalFit, SeriesRows
from ...kernels.intrinsics import Indices, Integers, OutReals, Reals, Row, get_row, maximum
from ...kernels.rows import locate_segment
from .coordinates import USE_FLOAT32, compute_offset, subtract_coordinates
from .intrinsics import (
    WARP_SIZE,
    float32,
    get_block_index,
    get_block_size,
    get_global_index,
    get_row_count,
    get_thread_index,
    get_width,
    int32,
    jit,
    value_dtype,
)
from .local_fit import (
    FitParams,
    TargetRows,
    fit_from_direct_sums,
    fit_from_prefix_sums,
    load_target,
)
from .moment_tree import ExpansionFrame
from .prefix_sums import (
    USE_MOMENT_TREE,
    build_prefix_sums,
    find_nearest_boundary,
    make_chunk_layout,
)

Float64Array = Annotated[Row, "float64", "in"]
Float64Scalar = Annotated[float, "float64", "scalar"]
OutFlags = Annotated[Row, "bool", "out"]

# If the prefix sums are inaccurate in float32, direct sums are tried only up to this window size.
MAX_POINTS_FOR_FLOAT32_FALLBACK = 4096


class PassOutputs(NamedTuple):
    """The arguments of `direct_pass_kernel` that `store_fit` uses."""

    previous_fit: Row
    out: Row
    influences: Row
    retry_mask: Row


def store_fit(outputs: PassOutputs, row: int, i: int, fit: LocalFit) -> None:
    """Write `fit` for target `i` of `row`, and flag the row for a retry if it is inaccurate."""
    previous_fit, out, influences, retry_mask = outputs
    value = fit.value
    if get_row_count(previous_fit) > 0 and value != value:
        value = fill_nan_from_previous(value, previous_fit[row][i])
    out[row][i] = value
    if get_row_count(influences) > 0:
        influences[row][i] = fit.influence
    if USE_FLOAT32:
        if not fit.is_accurate:
            retry_mask[row][0] = True


def get_target_rows(
    row: int, target_x: Row, radii: Row, inverse_radii: Row, bounds: Row, is_fixed_radius: bool
) -> TargetRows:
    x_row, radius_row = get_row(target_x, row), get_row(radii, row)
    inverse_radius_row, bounds_row = get_row(inverse_radii, row), get_row(bounds, row)
    return TargetRows(x_row, radius_row, inverse_radius_row, bounds_row, is_fixed_radius)


def make_fit_params(row: int, derivative: int, y_scales: Row, typical_weights: Row) -> FitParams:
    y_scale = get_row(y_scales, row)[0] if get_row_count(y_scales) > 0 else 0.0
    typical_weight = get_row(typical_weights, row)[0] if get_row_count(typical_weights) > 0 else 0.0
    return FitParams(make_derivative_vector(derivative), y_scale, typical_weight)


def direct_pass_kernel(
    x: Reals,  # the arguments up to `is_fixed_radius` are described in `search`
    target_x: Reals,
    target_counts: Integers,
    radii: Float64Array,
    inverse_radii: Reals,
    bounds: Indices,
    is_fixed_radius: bool,
    w: Reals,  # (B, N)
    y: Reals,  # (B, N), centered
    y_scales: Reals,  # (B, 1), or no rows
    typical_weights: Reals,  # (B, 1), read only in float32
    derivative: int,
    previous_fit: Reals,  # (B, M): the result for windows without weight; or no rows
    out: OutReals,  # (B, M): the fit at each target, and 0 in the padding
    influences: OutReals,  # (B, M), or no rows if they are not needed
    retry_mask: OutFlags,  # (B, 1): set for a series for which float32 is inaccurate
) -> None:
    """Fit each target in one thread, by direct sums."""
    row, i = get_global_index() // get_width(out), get_global_index() % get_width(out)
    if row < get_row_count(out):
        fit = LocalFit(0.0, 0.0, True)
        if i < get_row(target_counts, row)[0]:
            rows = SeriesRows(get_row(x, row), get_row(w, row), get_row(y, row))
            targets = get_target_rows(row, target_x, radii, inverse_radii, bounds, is_fixed_radius)
            params = make_fit_params(row, derivative, y_scales, typical_weights)
            fit = fit_from_direct_sums(rows, targets, i, params)
        store_fit(PassOutputs(previous_fit, out, influences, retry_mask), row, i, fit)


def compute_tile_length(targets: TargetRows, start: int, max_length: int, max_radii: float) -> int:
    """Return a count of targets from `start`, up to `max_length`, that span at most `max_radii`."""
    first, length = load_target(targets, start), max_length
    while length > 1:
        last = load_target(targets, start + length - 1)
        distance = subtract_coordinates(last.x, first.x)
        tile_radii = float32(distance * maximum(last.inverse_radius, first.inverse_radius))
        if not tile_radii > float32(max_radii):
            break
        shrink_factor = maximum(float32(max_radii) / tile_radii, float32(0.25))
        length = max(min(int32(float32(length) * shrink_factor), length - 1), 1)
        if length > WARP_SIZE:
            length = length & -WARP_SIZE
    return length


def should_use_prefix_sums(length: int, target_count: int, point_count: int, fit_cost: int) -> bool:
    """Return whether prefix sums cost less than direct sums for a tile of `length` targets.

    Direct sums could fill a warp from all `target_count` remaining targets. `point_count` is
    the size of a window, and `fit_cost` the cost of one fit from prefix sums, in points.
    """
    direct_cost = float32(length * WARP_SIZE // min(target_count, WARP_SIZE)) * float32(point_count)
    if USE_MOMENT_TREE:  # the tree bounds the cost of building the prefix sums
        point_count = min(point_count, 1024)
    return direct_cost > float32(fit_cost * max(length, WARP_SIZE) + 2 * point_count)


def tiled_pass_kernel(
    # These are described in `LaunchConfig` and `tuning.TILE_FIT_COST`.
    targets_per_block: int, max_tile_length: int, max_tile_radii: float, slot_capacity: int,
    fit_cost: int, tree: Reals, level_count: int,
    # These are the parameters of `direct_pass_kernel`.
    x: Reals, target_x: Reals, target_counts: Integers, radii: Float64Array, inverse_radii: Reals,
    bounds: Indices, is_fixed_radius: bool, w: Reals, y: Reals, y_scales: Reals,
    typical_weights: Reals, derivative: int, previous_fit: Reals, out: OutReals,
    influences: OutReals, retry_mask: OutFlags,
) -> None:  # fmt: skip
    """Fit the targets of each block tile by tile. A block's threads agree on its tiles."""
    records = jit.shared_memory(value_dtype, None)
    row, start, block_stop = locate_segment(get_block_index(), targets_per_block, get_width(out))
    rows = SeriesRows(get_row(x, row), get_row(w, row), get_row(y, row))
    targets = get_target_rows(row, target_x, radii, inverse_radii, bounds, is_fixed_radius)
    outputs = PassOutputs(previous_fit, out, influences, retry_mask)
    stop = max(min(block_stop, int32(get_row(target_counts, row)[0])), start)
    for i in range(stop + get_thread_index(), block_stop, get_block_size()):
        store_fit(outputs, row, i, LocalFit(0.0, 0.0, True))
    while start < stop:
        max_length = min(max_tile_length, stop - start)
        length = compute_tile_length(targets, start, max_length, max_tile_radii)
        middle = load_target(targets, start + (length >> 1))
        point_count = middle.bounds.hi - middle.bounds.lo
        first, last = load_target(targets, start), load_target(targets, start + length - 1)
        layout = make_chunk_layout(first.bounds, last.bounds, slot_capacity)
        is_tiled = should_use_prefix_sums(length, stop - start, point_count, fit_cost)
        is_tiled = is_tiled and layout.point_stop > first.bounds.lo
        frame, extent = ExpansionFrame(middle.x, 0.0, 0.0), 0.0
        if is_tiled:
            left_extent = -compute_offset(rows.x, first.bounds.lo, middle.x)
            extent = maximum(left_extent, compute_offset(rows.x, layout.point_stop - 1, middle.x))
            frame = ExpansionFrame(middle.x, 0.0, 1.0 / extent if extent > 0.0 else 0.0)
            center_offset = find_nearest_boundary(layout, middle.bounds.middle).record_offset
            build_prefix_sums(records, layout, center_offset, rows, frame, tree[row], level_count)
        else:
            length = min(max(length, get_block_size()), stop - start)
        for i in range(start + get_thread_index(), start + length, get_block_size()):
            target, fit = load_target(targets, i), LocalFit(nan, nan, False)
            params = make_fit_params(row, derivative, y_scales, typical_weights)
            if is_tiled:
                fit = fit_from_prefix_sums(records, layout, frame, extent, rows, target, params)
            is_wide_window = target.bounds.hi - target.bounds.lo > MAX_POINTS_FOR_FLOAT32_FALLBACK
            if not (fit.is_accurate or (USE_FLOAT32 and is_tiled and is_wide_window)):
                fit = fit_from_direct_sums(rows, targets, i, params)
            store_fit(outputs, row, i, fit)
        start += length
