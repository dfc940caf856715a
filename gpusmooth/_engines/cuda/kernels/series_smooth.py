"""The kernel of one weighted pass over series that fit in shared memory, with its window search."""

from math import nan

from ...formulas.robust import fill_nan_from_previous
from ...kernels.intrinsics import Integers, OutReals, Reals, get_row
from .coordinates import USE_FLOAT32
from .intrinsics import call_in_float64, get_row_count, get_width, int32, unroll_range
from .search import WindowSearch
from .series_memory import allocate_series
from .series_pass import InfluenceOutput, TilingRule, plan_pass, run_pass
from .series_windows import store_coordinates
from .thread_group import locate_group, synchronize_group
from .weighted_pass import Float64Array, Float64Scalar, OutFlags, make_fit_params


def smooth_series_kernel(
    # These four are as in `fit_series_kernel`.
    group_size: int, record_length: int, tile_ratio: float, max_direct_points: int,
    x: Float64Array,  # the arguments up to `support` are described in `search`
    point_counts: Integers,
    target_x: Float64Array,  # no rows if the targets are the points
    target_counts: Integers,
    spans: Float64Array,
    is_fixed_radius: bool,
    support: Float64Scalar,
    # These are the parameters of `direct_pass_kernel`.
    w: Reals, y: Reals, y_scales: Reals, typical_weights: Reals, derivative: int,
    previous_fit: Reals, out: OutReals, influences: OutReals, retry_mask: OutFlags,
) -> None:  # fmt: skip
    """Smooth one series in each thread group."""
    row, index_in_block, lane = locate_group(group_size)
    if row >= get_row_count(out):
        return
    has_targets, capacity = get_row_count(target_x) > 0, max(get_width(y), get_width(out))
    group, memory = allocate_series(
        index_in_block, lane, group_size, capacity, has_targets, record_length
    )
    n, count = int32(get_row(point_counts, row)[0]), int32(get_row(target_counts, row)[0])
    targets, x_row, w_row, y_row = memory.points, get_row(x, row), get_row(w, row), get_row(y, row)
    for i in unroll_range(lane, n, group_size, 4):
        targets.x[i], memory.w[i], memory.y[i] = x_row[i], w_row[i], y_row[i]
    if has_targets:
        targets = memory.separate_targets
    for i in range(lane, count, group_size):
        memory.columns[i], targets.fit[i] = i, nan
        if has_targets:
            targets.x[i] = get_row(target_x, row)[i]
    synchronize_group(group)
    if n > 0 and count > 0:
        search = WindowSearch(memory.points.x, n, get_row(spans, row)[0], is_fixed_radius, support)
        if USE_FLOAT32:
            if has_targets:
                call_in_float64(store_coordinates, group, search, memory.points, n)
        plan = plan_pass(
            group,
            memory,
            search,
            targets,
            count,
            not has_targets,
            TilingRule(tile_ratio, max_direct_points),
        )
        params = make_fit_params(row, derivative, y_scales, typical_weights)
        output = InfluenceOutput(influences, row if get_row_count(influences) > 0 else -1)
        is_accurate = run_pass(group, memory, search, targets, plan, params, output).is_accurate
        if USE_FLOAT32:
            if not is_accurate:
                retry_mask[row][0] = True
    for i in range(lane, get_width(out), group_size):
        value = targets.fit[i] if i < count else 0.0
        if get_row_count(previous_fit) > 0 and value != value:
            value = fill_nan_from_previous(value, previous_fit[row][i])
        out[row][i] = value
        if get_row_count(influences) > 0 and (i >= count or n == 0):
            influences[row][i] = 0.0
