"""The kernels of `CpuRowOps`, whose methods `RowOps` documents.

A work item is one row, or in `map_formula_kernel` one segment of a row.
"""

from math import nan

from ...formulas import Lanes
from ...formulas.robust import (
    center_values,
    compute_abs_residual,
    compute_bisquare,
    compute_bisquare_or_step,
    compute_stl_bisquare,
    equals_either,
    exceeds_change_tolerance,
    raise_scale_for_level_shift,
)
from ...kernels.intrinsics import (
    LANES,
    Flags,
    Integers,
    OutIntegers,
    OutReals,
    Reals,
    Row,
    get_row,
    load,
    reduce_sum,
    splat,
    store,
    where,
)
from ...kernels.rows import (
    compact_range,
    compute_row_extrema,
    expand_range,
    fill_range,
    locate_segment,
    select_kth,
)

# `formula_index` indexes these, so their order is that of the branches in each kernel.
MAPPED_FORMULAS = (
    *(center_values, compute_abs_residual, compute_bisquare, compute_stl_bisquare),
    *(raise_scale_for_level_shift, compute_bisquare_or_step),
)
COUNTED_FORMULAS = (equals_either, exceeds_change_tolerance)


def load_broadcast(row: Row, start: int, stop: int) -> Lanes:
    """Load `row[start:stop]`, or broadcast a `row` of length 1 to all lanes."""
    if len(row) == 1:
        return splat(row[0])
    return load(row, start, stop, 1.0)


def map_formula_kernel(
    item_start: int, item_stop: int, segment_length: int, formula_index: int,
    a: Reals, b: Reals, c: Reals, out: OutReals,
) -> None:  # fmt: skip
    """Write `MAPPED_FORMULAS[formula_index](a, b, c)` to `out`."""
    for item in range(item_start, item_stop):
        row, start, stop = locate_segment(item, segment_length, out.shape[1])
        a_row, b_row, c_row = get_row(a, row), get_row(b, row), get_row(c, row)
        for j in range(start, stop, LANES):
            a_j, b_j = load_broadcast(a_row, j, stop), load_broadcast(b_row, j, stop)
            c_j = load_broadcast(c_row, j, stop)
            if formula_index == 0:
                value = center_values(a_j, b_j, c_j)
            elif formula_index == 1:
                value = compute_abs_residual(a_j, b_j, c_j)
            elif formula_index == 2:
                value = compute_bisquare(a_j, b_j, c_j)
            elif formula_index == 3:
                value = compute_stl_bisquare(a_j, b_j, c_j)
            elif formula_index == 4:
                value = raise_scale_for_level_shift(a_j, b_j, c_j)
            else:
                value = compute_bisquare_or_step(a_j, b_j, c_j)
            store(out[row], j, stop, value)


def count_formula_kernel(
    item_start: int, item_stop: int, formula_index: int,
    a: Reals, b: Reals, c: Reals, out: OutIntegers,
) -> None:  # fmt: skip
    """Count the entries of each row for which `COUNTED_FORMULAS[formula_index](a, b, c)` holds."""
    width = a.shape[1]
    for row in range(item_start, item_stop):
        b_row, c_row, lane_counts = get_row(b, row), get_row(c, row), splat(0.0)
        for j in range(0, width, LANES):
            a_j = load(a[row], j, width, nan)  # both formulas are false for NaN
            b_j, c_j = load_broadcast(b_row, j, width), load_broadcast(c_row, j, width)
            if formula_index == 0:
                mask = equals_either(a_j, b_j, c_j)
            else:
                mask = exceeds_change_tolerance(a_j, b_j, c_j)
            lane_counts = where(mask, lane_counts + 1.0, lane_counts)
        out[row, 0] = int(reduce_sum(lane_counts))


def compact_rows_kernel(
    item_start: int,
    item_stop: int,
    values: Reals,
    keep_mask: Flags,
    fill_value: float,
    out: OutReals,
) -> None:
    """Move the `values` selected by `keep_mask` to the front of each row, and pad the rest."""
    width = out.shape[1]
    for row in range(item_start, item_stop):
        count = compact_range(get_row(values, row), get_row(keep_mask, row), 0, width, out[row], 0)
        fill_range(out[row], count, width, fill_value)


def expand_rows_kernel(
    item_start: int, item_stop: int, values: Reals, keep_mask: Flags, out: OutReals
) -> None:
    """Invert `compact_rows_kernel`: move each row's first `values` to where `keep_mask` is set."""
    for row in range(item_start, item_stop):
        expand_range(get_row(values, row), 0, get_row(keep_mask, row), 0, out.shape[1], out[row])


def compute_cycle_means_kernel(
    item_start: int, item_stop: int, values: Reals, period: int, out: OutReals
) -> None:
    """Apply the moving means over `period`, `period` and 3 values in one pass over `values`."""
    normalization = 1.0 / (3.0 * period * period)
    for row in range(item_start, item_stop):
        value_row, means = values[row], out[row]
        # The leading and trailing sums cover one period each. `double_sum` adds up the sums over a
        # period that start between the two.
        trailing_sum, double_sum = 0.0, 0.0
        for j in range(period):
            trailing_sum += value_row[j]
        leading_sum = trailing_sum
        for j in range(period):
            double_sum += leading_sum
            leading_sum += value_row[j + period] - value_row[j]
        one_period_ahead, two_periods_ahead = value_row[period:], value_row[2 * period :]
        for j in range(len(means)):
            previous_sum = double_sum
            double_sum += leading_sum - trailing_sum
            leading_sum += two_periods_ahead[j] - one_period_ahead[j]
            trailing_sum += one_period_ahead[j] - value_row[j]
            next_sum = double_sum + (leading_sum - trailing_sum)
            means[j] = (previous_sum + double_sum + next_sum) * normalization


def select_ranks_kernel(
    item_start: int, item_stop: int, values: Reals, widths: Integers, doubled_ranks: Integers,
    out: OutReals,
) -> None:  # fmt: skip
    """Select the order statistics of rank `doubled_ranks` / 2 among each row's `widths` values."""
    for row in range(item_start, item_stop):
        row_ranks, width = get_row(doubled_ranks, row), get_row(widths, row)[0]
        extrema = compute_row_extrema(values[row], width)
        for i in range(len(row_ranks)):
            out[row, i] = select_kth(values[row], width, extrema, 0.5 * row_ranks[i])
