"""The product of many series with a smoother matrix, which skips the zeros outside its band.

A block computes a tile of TILE_SERIES series by TILE_TARGETS targets, from the columns that those
targets' windows cover. It stages STAGED_COLUMNS of them at a time in shared memory. Each thread
holds the sums of 8 series, SERIES_STEP apart, by 4 targets, TARGET_STEP apart.
"""

from math import inf
from typing import NamedTuple

from ...formulas.robust import fill_nan_from_previous
from ...kernels.intrinsics import Indices, OutReals, Reals, Row
from .intrinsics import (
    WARP_SIZE,
    get_block_index,
    get_lane_index,
    get_row,
    get_row_count,
    get_thread_index,
    get_width,
    jit,
    reduce_max,
    reduce_min,
    shuffle_xor,
    value_dtype,
)

TILE_SERIES, TILE_TARGETS = 128, 32  # a block has a thread for each series
SERIES_STEP, TARGET_STEP = 4, 8
STAGED_COLUMNS = 16
STAGED_STRIDE = STAGED_COLUMNS + 1  # odd, so that consecutive rows begin in different banks
STAGED_ROW_STEP = TILE_SERIES // STAGED_COLUMNS  # between the rows that one thread stages
STAGED_SIZE = (TILE_SERIES + TILE_TARGETS) * STAGED_STRIDE  # the rows of y, then of the matrix
UNROLLED_COLUMNS = 4

TargetValues = tuple[float, float, float, float]  # one for each target of a thread
SeriesSums = tuple[TargetValues, TargetValues, TargetValues, TargetValues]  # of 4 series


class ProductTile(NamedTuple):
    first_series: int
    first_target: int
    series_offset: int  # in the tile, of this thread's first series
    target_offset: int


def locate_product_tile(series_count: int, target_count: int) -> ProductTile:
    """Return this thread's part of a tile. The last tile of series overlaps the previous one."""
    tile_count, lane = (target_count + TILE_TARGETS - 1) // TILE_TARGETS, get_lane_index()
    series_tile = get_block_index() // tile_count
    # Lanes that differ in bit 0 share their targets, and those that differ in bit 1 their series.
    # A warp then reads 8-byte values from shared memory in one transaction.
    return ProductTile(
        min(series_tile * TILE_SERIES, series_count - TILE_SERIES),
        (get_block_index() - series_tile * tile_count) * TILE_TARGETS,
        (get_thread_index() & -WARP_SIZE) + (lane & 1) + 2 * (lane >> 4),
        (lane >> 1) & (TARGET_STEP - 1),
    )


def select_smaller_magnitude(a: float, b: float) -> float:
    return a if abs(a) < abs(b) else b


def find_tile_centers(
    y: Row, bounds: Row, tile: ProductTile, target_count: int, centers: Row
) -> None:
    """Set each series' center to its value of least magnitude among those at the tile's targets.

    A fill value, such as 1e30, then costs no precision at a target whose window excludes it.
    """
    for series_index in jit.range(WARP_SIZE // SERIES_STEP, unroll=True):
        offset, center = tile.series_offset + series_index * SERIES_STEP, value_dtype(inf)
        for target_index in jit.range(TILE_TARGETS // TARGET_STEP, unroll=True):
            i = tile.first_target + tile.target_offset + target_index * TARGET_STEP
            column = min(bounds[target_count + min(i, target_count - 1)], get_width(y) - 1)
            center = select_smaller_magnitude(center, y[tile.first_series + offset][column])
        for bit in jit.range(1, 4, unroll=True):
            center = select_smaller_magnitude(center, shuffle_xor(center, bit))
        if tile.target_offset == 0:
            centers[offset] = center


def stage_columns(
    y: Row, centers: Row, matrix: Row, tile: ProductTile, start: int, stop: int, staged: Row
) -> None:
    """Copy the tile's columns from `start` on to `staged`, with 0 for those from `stop` on."""
    column_offset = get_thread_index() & (STAGED_COLUMNS - 1)
    first_row, is_valid = get_thread_index() // STAGED_COLUMNS, start + column_offset < stop
    column = min(start + column_offset, stop - 1)
    for k in jit.range(TILE_SERIES // STAGED_ROW_STEP, unroll=True):
        row = first_row + k * STAGED_ROW_STEP
        value = y[tile.first_series + row][column] - centers[row]
        staged[row * STAGED_STRIDE + column_offset] = value if is_valid else 0.0
    for k in jit.range(TILE_TARGETS // STAGED_ROW_STEP, unroll=True):
        row = first_row + k * STAGED_ROW_STEP
        value = matrix[min(tile.first_target + row, get_row_count(matrix) - 1)][column]
        staged[(TILE_SERIES + row) * STAGED_STRIDE + column_offset] = value


def read_staged_rows(staged: Row, index: int, row_step: int) -> TargetValues:
    """Return the value at `index` and those below it, `row_step` rows apart."""
    step = row_step * STAGED_STRIDE
    return staged[index], staged[index + step], staged[index + 2 * step], staged[index + 3 * step]


def add_scaled_entries(sums: TargetValues, entries: TargetValues, value: float) -> TargetValues:
    (s0, s1, s2, s3), (e0, e1, e2, e3) = sums, entries
    return s0 + e0 * value, s1 + e1 * value, s2 + e2 * value, s3 + e3 * value


def add_outer_product(sums: SeriesSums, entries: TargetValues, values: TargetValues) -> SeriesSums:
    (s0, s1, s2, s3), (v0, v1, v2, v3) = sums, values
    return (
        add_scaled_entries(s0, entries, v0),
        add_scaled_entries(s1, entries, v1),
        add_scaled_entries(s2, entries, v2),
        add_scaled_entries(s3, entries, v3),
    )


class ProductOutputs(NamedTuple):
    previous_fit: Row
    out: Row
    centers: Row


def store_sum(outputs: ProductOutputs, tile: ProductTile, row: int, k: int, total: float) -> None:
    """Write the fit to series `row` of the tile at this thread's target `k`."""
    previous_fit, out, centers = outputs
    i, value = tile.first_target + tile.target_offset + k * TARGET_STEP, total + centers[row]
    if i < get_width(out):
        if get_row_count(previous_fit) > 0 and value != value:
            value = fill_nan_from_previous(value, get_row(previous_fit, tile.first_series + row)[i])
        out[tile.first_series + row][i] = value


def store_target_sums(
    outputs: ProductOutputs, tile: ProductTile, row: int, sums: TargetValues
) -> None:
    s0, s1, s2, s3 = sums
    store_sum(outputs, tile, row, 0, s0)
    store_sum(outputs, tile, row, 1, s1)
    store_sum(outputs, tile, row, 2, s2)
    store_sum(outputs, tile, row, 3, s3)


def store_series_sums(
    outputs: ProductOutputs, tile: ProductTile, first_row: int, sums: SeriesSums
) -> None:
    s0, s1, s2, s3 = sums
    store_target_sums(outputs, tile, first_row, s0)
    store_target_sums(outputs, tile, first_row + SERIES_STEP, s1)
    store_target_sums(outputs, tile, first_row + 2 * SERIES_STEP, s2)
    store_target_sums(outputs, tile, first_row + 3 * SERIES_STEP, s3)


def banded_product_kernel(
    matrix: Reals,  # (M, N), from `smoother_matrix`
    bounds: Indices,  # (1, 3 × M), from `search`
    y: Reals,  # (B, N), with at least TILE_SERIES rows
    needs_centering: bool,  # if true, each row of `matrix` must add up to 1
    previous_fit: Reals,  # (B, M): the result for windows without weight; or no rows
    out: OutReals,  # (B, M)
) -> None:
    """Write `y` times the transpose of `matrix` to `out`."""
    staged = jit.shared_memory(value_dtype, STAGED_SIZE)
    centers = jit.shared_memory(value_dtype, TILE_SERIES)
    target_count = get_width(out)
    tile = locate_product_tile(get_row_count(out), target_count)
    i = min(tile.first_target + get_lane_index(), target_count - 1)
    lo, hi = bounds[0][i], bounds[0][2 * target_count + i]
    # At least one column is read, which propagates the NaN of a window that has no points.
    start = reduce_min(lo if lo < hi else get_width(y) - 1)
    stop = max(reduce_max(hi if lo < hi else 0), start + 1)
    if needs_centering:
        find_tile_centers(y, bounds[0], tile, target_count, centers)
    else:
        centers[get_thread_index()] = 0.0

    zeros = 0.0, 0.0, 0.0, 0.0
    low_sums, high_sums = (zeros, zeros, zeros, zeros), (zeros, zeros, zeros, zeros)
    low_row, high_row = tile.series_offset, tile.series_offset + 4 * SERIES_STEP
    matrix_row = TILE_SERIES + tile.target_offset
    for first_column in range(start, stop, STAGED_COLUMNS):
        jit.syncthreads()
        stage_columns(y, centers, matrix, tile, first_column, stop, staged)
        jit.syncthreads()
        for group in range(0, min(stop - first_column, STAGED_COLUMNS), UNROLLED_COLUMNS):
            for k in jit.range(UNROLLED_COLUMNS, unroll=True):
                j = group + k
                entries = read_staged_rows(staged, matrix_row * STAGED_STRIDE + j, TARGET_STEP)
                values = read_staged_rows(staged, low_row * STAGED_STRIDE + j, SERIES_STEP)
                low_sums = add_outer_product(low_sums, entries, values)
                values = read_staged_rows(staged, high_row * STAGED_STRIDE + j, SERIES_STEP)
                high_sums = add_outer_product(high_sums, entries, values)
    outputs = ProductOutputs(previous_fit, out, centers)
    store_series_sums(outputs, tile, low_row, low_sums)
    store_series_sums(outputs, tile, high_row, high_sums)
