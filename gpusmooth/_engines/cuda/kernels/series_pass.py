"""The weighted pass over a series in shared memory.

Each thread slides the power sums of a window along a *run* of consecutive targets. Adjacent threads
form a *tile*, with a common origin of t. The points in a tile's windows are divided into one chunk
for each of its threads, and prefix sums over those chunks give each thread its first window.
They run outward from the tile's center, so they hold little rounding error from other windows.

`pass_values` holds the prefix sums: one row of `group.size` + 1 for each entry of a record.
"""

from typing import NamedTuple

from ...formulas.local_fit import INNER_IS_CUBIC
from ...kernels.direct import LocalFit, SeriesRows
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import Row, maximum
from ...kernels.search import bisect_row
from .coordinates import USE_FLOAT32, compute_offset, load_coordinate
from .intrinsics import (
    allocate_local,
    call_in_float64,
    divide_unsigned,
    float32,
    int32,
    jit,
    value_dtype,
)
from .local_fit import FitParams, refit_reorthogonalized, sum_window_directly
from .moment_tree import ExpansionFrame
from .prefix_sums import WindowBounds
from .search import WindowSearch, find_window
from .series_memory import SeriesMemory, TargetSet, get_series_rows
from .series_windows import (
    USES_RUNNING_SUMS,
    load_direct_target,
    load_sliding_target,
    make_radius_rule,
    store_windows,
)
from .thread_group import (
    ThreadGroup,
    divide_range,
    get_run_length,
    sum_over_group,
    synchronize_group,
)
from .window_sums import (
    MIDDLE_BOUNDARY,
    POWER_SUM_COUNT,
    RECORD,
    add_points,
    advance_window,
    fit_from_window_sums,
    move_boundary,
)


class TilingRule(NamedTuple):
    tile_ratio: float  # the width of a tile's targets, in windows
    max_direct_points: int  # in the mean window, up to which direct sums are faster


class InfluenceOutput(NamedTuple):
    influences: Row  # (B, M), in global memory
    row: int  # negative if they are not needed


class PassPlan(NamedTuple):
    target_count: int
    are_points: bool  # whether target i is point i
    tile_size: int  # in threads, or 0 for direct sums


class Tile(NamedTuple):
    first_lane: int
    size: int
    first_point: int
    point_stop: int
    chunk_size: int


class PassResult(NamedTuple):
    """The outcome for one thread's targets."""

    max_change: float  # of the fit
    is_accurate: bool


def plan_pass(
    group: ThreadGroup, memory: SeriesMemory, search: WindowSearch, targets: TargetSet, count: int,
    are_points: bool, rule: TilingRule,
) -> PassPlan:  # fmt: skip
    """Store the windows of `count` targets, and select the tile size from one window per thread.

    The tile size assumes that the targets are distributed over the range of the points.
    """
    call_in_float64(store_windows, group, memory, search, targets, count)
    tile_size = 0
    if USES_RUNNING_SUMS:
        i = divide_unsigned(group.lane * count, group.size)
        size_sum = sum_over_group(group, int32(memory.bounds[2 * i + 1] - memory.bounds[2 * i]))
        run_points = float32(get_run_length(group, count) * search.point_count) / float32(count)
        size = float32(rule.tile_ratio) * float32(size_sum) / (run_points * float32(group.size))
        if size_sum > rule.max_direct_points * group.size:
            tile_size = min(max(int32(size), 1), group.size)
    return PassPlan(count, are_points, tile_size)


def locate_tile(group: ThreadGroup, memory: SeriesMemory, plan: PassPlan) -> tuple[Tile, int]:
    """Return this thread's tile, and its middle target. The tiles differ by one thread at most."""
    tile_count = divide_unsigned(group.size + plan.tile_size - 1, plan.tile_size)
    run_length = get_run_length(group, plan.target_count)
    index = divide_unsigned((group.lane + 1) * tile_count - 1, group.size)
    first_lane = divide_unsigned(index * group.size, tile_count)
    size = divide_unsigned((index + 1) * group.size, tile_count) - first_lane
    first = min(first_lane * run_length, plan.target_count - 1)
    last = min(first + size * run_length, plan.target_count) - 1
    start, stop = int32(memory.bounds[2 * first]), int32(memory.bounds[2 * last + 1])
    chunk_size = divide_unsigned(max(stop - start, 0) + size - 1, size) | 1
    return Tile(first_lane, size, start, stop, chunk_size), (first + last) >> 1


def build_tile_sums(
    group: ThreadGroup, prefix_sums: Row, tile: Tile, rows: SeriesRows, frame: ExpansionFrame
) -> None:
    """Write the record of this thread's chunk, and then convert the tile's records to prefix sums.

    Each thread scans every `tile.size`-th entry of the records, outward from the tile's center.
    """
    record = allocate_local(value_dtype, POWER_SUM_COUNT + 1)
    tile_lane, stride = group.lane - tile.first_lane, group.size + 1
    for m in jit.range(POWER_SUM_COUNT + 1, unroll=True):
        record[m] = 0.0
    start = tile.first_point + tile_lane * tile.chunk_size
    add_points(
        record, RECORD, rows, frame, start, min(start + tile.chunk_size, tile.point_stop), 1.0
    )
    for m in jit.range(POWER_SUM_COUNT + 1, unroll=True):
        prefix_sums[m * stride + group.lane] = record[m]
    synchronize_group(group)
    for m in range(tile_lane, POWER_SUM_COUNT + 1, tile.size):
        right_sums = prefix_sums + m * stride + tile.first_lane + (tile.size >> 1)
        left_sums, left_sum, right_sum = right_sums - 1, 0.0, 0.0
        for j in range(tile.size >> 1):
            left_sum, right_sum = left_sum + left_sums[-j], right_sum + right_sums[j]
            left_sums[-j], right_sums[j] = left_sum, right_sum
        if tile.size & 1 == 1:
            right_sums[tile.size >> 1] += right_sum
    synchronize_group(group)


def locate_boundary(tile: Tile, point: int, rounding: int) -> int:
    """Return the number of chunks before `point` + `rounding`."""
    offset = max(point - tile.first_point, 0) + rounding
    return min(divide_unsigned(offset, tile.chunk_size), tile.size)


def get_prefix_slot(tile: Tile, boundary: int) -> int:
    """Return the column of the sums between the tile's center and `boundary`."""
    return tile.first_lane + boundary - int32(boundary > tile.size >> 1)


def read_nearest_prefix(record: Row, prefix_sums: Row, stride: int, tile: Tile, point: int) -> int:
    """Read the sums from the tile's center to the chunk boundary nearest to `point`.

    Returns the boundary's point index. The sums are negated if the boundary precedes the center.
    """
    boundary = locate_boundary(tile, point, tile.chunk_size >> 1)
    sums = prefix_sums + get_prefix_slot(tile, boundary)
    sign = value_dtype(min(max(boundary - (tile.size >> 1), -1), 1))
    for m in jit.range(POWER_SUM_COUNT, unroll=True):
        record[m] = sign * sums[m * stride]
    return min(tile.first_point + boundary * tile.chunk_size, tile.point_stop)


def read_abs_sums(prefix_sums: Row, stride: int, tile: Tile, start: int, stop: int) -> AbsSums:
    """Return the `AbsSums` of the chunks from the tile's center to both ends of [start, stop)."""
    abs_w, abs_wy, center = 0.0, 0.0, tile.size >> 1
    first, last = locate_boundary(tile, start, 0), locate_boundary(tile, stop, tile.chunk_size - 1)
    if first < center:
        sums = prefix_sums + get_prefix_slot(tile, first)
        abs_w, abs_wy = sums[0], sums[POWER_SUM_COUNT * stride]
    if last > center:
        sums = prefix_sums + get_prefix_slot(tile, last)
        abs_w, abs_wy = abs_w + sums[0], abs_wy + sums[POWER_SUM_COUNT * stride]
    return AbsSums(abs_w, abs_wy)


def initialize_window_sums(
    sums: Row, prefix_sums: Row, stride: int, tile: Tile, rows: SeriesRows, frame: ExpansionFrame,
    bounds: WindowBounds,
) -> None:  # fmt: skip
    """Write the window sums for `bounds` to `sums`."""
    left = allocate_local(value_dtype, POWER_SUM_COUNT + 1)
    right = allocate_local(value_dtype, POWER_SUM_COUNT + 1)
    index = read_nearest_prefix(left, prefix_sums, stride, tile, bounds.lo)
    move_boundary(left, RECORD, rows, frame, index, bounds.lo, 1.0)
    index = read_nearest_prefix(right, prefix_sums, stride, tile, bounds.hi)
    move_boundary(right, RECORD, rows, frame, index, bounds.hi, 1.0)
    for m in jit.range(POWER_SUM_COUNT, unroll=True):
        sums[m], sums[POWER_SUM_COUNT + m] = right[m] - left[m], right[m] + left[m]
    if INNER_IS_CUBIC:
        index = read_nearest_prefix(left, prefix_sums, stride, tile, bounds.middle)
        for m in jit.range(POWER_SUM_COUNT, unroll=True):
            sums[POWER_SUM_COUNT + m] -= 2.0 * left[m]
        move_boundary(sums, MIDDLE_BOUNDARY, rows, frame, index, bounds.middle, -2.0)


def find_middle_index(memory: SeriesMemory, targets: TargetSet, plan: PassPlan, i: int) -> int:
    """Return `WindowBounds.middle` of target `i`: its index among the sorted points."""
    if plan.are_points:
        return i
    lo, hi = int32(memory.bounds[2 * i]), int32(memory.bounds[2 * i + 1])
    return bisect_row(memory.points.x, lo, hi, targets.x[i], 0.0, False)


def update_fit(
    values: Row, output: InfluenceOutput, i: int, fit: LocalFit, max_change: float
) -> float:
    """Store `fit`, unless its window has no weight, and return the new largest change."""
    max_change = maximum(abs(fit.value - values[i]), max_change)
    if fit.value == fit.value:
        values[i] = fit.value
    if output.row >= 0:
        output.influences[output.row][i] = fit.influence
    return max_change


def fit_run(
    group: ThreadGroup, memory: SeriesMemory, search: WindowSearch, targets: TargetSet,
    plan: PassPlan, params: FitParams, output: InfluenceOutput,
) -> tuple[float, int]:  # fmt: skip
    """Fit this thread's run. Return the largest change, and how many targets fail the error bound.

    It marks each such target by inverting the bits of its entry in `memory.columns`.
    """
    rows, prefix_sums, stride = get_series_rows(memory), memory.pass_values, group.size + 1
    tile, middle_target = locate_tile(group, memory, plan)
    origin, extent = load_coordinate(targets.coordinates, middle_target), 0.0
    if tile.first_point < tile.point_stop:
        left_extent = -compute_offset(rows.x, tile.first_point, origin)
        extent = maximum(left_extent, compute_offset(rows.x, tile.point_stop - 1, origin))
    frame = ExpansionFrame(origin, 0.0, 1.0 / extent if extent > 0.0 else 0.0)
    build_tile_sums(group, prefix_sums, tile, rows, frame)

    (first, stop), max_change, failure_count = divide_range(group, plan.target_count), 0.0, 0
    if first < stop:
        lo, hi = int32(memory.bounds[2 * first]), int32(memory.bounds[2 * first + 1])
        abs_sums = read_abs_sums(prefix_sums, stride, tile, lo, int32(memory.bounds[2 * stop - 1]))
        rule = call_in_float64(make_radius_rule, search)
        bounds = WindowBounds(lo, find_middle_index(memory, targets, plan, first), hi)
        sums = allocate_local(value_dtype, 2 * POWER_SUM_COUNT)
        initialize_window_sums(sums, prefix_sums, stride, tile, rows, frame, bounds)
        for i in range(first, stop):
            middle = find_middle_index(memory, targets, plan, i)
            target = load_sliding_target(memory, rule, targets, i, middle)
            advance_window(sums, rows, frame, bounds, target.bounds)
            fit = fit_from_window_sums(sums, abs_sums, frame, extent, target, params)
            bounds = target.bounds
            if fit.is_accurate:
                max_change = update_fit(targets.fit, output, i, fit, max_change)
            else:
                memory.columns[i], failure_count = ~memory.columns[i], failure_count + 1
    return max_change, failure_count


def run_pass(
    group: ThreadGroup, memory: SeriesMemory, search: WindowSearch, targets: TargetSet,
    plan: PassPlan, params: FitParams, output: InfluenceOutput,
) -> PassResult:  # fmt: skip
    """Update `targets.fit`. A window with no weight keeps its previous value."""
    rows, max_change, is_accurate, stop = get_series_rows(memory), 0.0, True, plan.target_count
    if USES_RUNNING_SUMS:
        if plan.tile_size > 0:
            max_change, failure_count = fit_run(
                group, memory, search, targets, plan, params, output
            )
            stop = stop if sum_over_group(group, failure_count) > 0 else 0
            synchronize_group(group)
    for i in range(group.lane, stop, group.size):
        if USES_RUNNING_SUMS:
            if plan.tile_size > 0:
                if memory.columns[i] >= 0:
                    continue
                memory.columns[i] = ~memory.columns[i]
        target = load_direct_target(memory, search, targets, i)
        fit = sum_window_directly(rows, target, params)
        if not USE_FLOAT32:
            if not fit.is_accurate:
                radius = find_window(search, targets.x[i], i)[0]
                fit = refit_reorthogonalized(rows, target, radius, search.is_fixed_radius, params)
        max_change = update_fit(targets.fit, output, i, fit, max_change)
        is_accurate = is_accurate and fit.is_accurate
    synchronize_group(group)
    return PassResult(max_change, is_accurate)
