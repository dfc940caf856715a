"""The running power sums of one window, in local arrays whose loops must all be unrolled.

A *record* holds the POWER_SUM_COUNT sums of w·tᵐ and w·y·tᵐ over some points, and then Σ|w·y|.
The *window sums* hold the even `ParitySums` of both, and then the odd ones.
"""

from ...formulas.local_fit import INNER_IS_CUBIC
from ...kernels.direct import LocalFit, SeriesRows, make_zero_moments
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import Row
from ...kernels.power_sums import ParitySums, add_w_moments, add_y_moments
from ...kernels.records import W_POWER_COUNT, Y_POWER_COUNT, read_power_sums
from .coordinates import USE_FLOAT32, compute_offset, subtract_coordinates
from .intrinsics import allocate_local, jit, multiply_add, value_dtype
from .local_fit import FitParams, Target, solve_with_accuracy_check
from .moment_tree import ExpansionFrame
from .prefix_sums import WindowBounds

POWER_SUM_COUNT = W_POWER_COUNT + Y_POWER_COUNT  # set by `bind`
# The array that `add_points` adds to, and for window sums the boundary that passes the points.
RECORD, LO_BOUNDARY, MIDDLE_BOUNDARY, HI_BOUNDARY = 0, 1, 2, 3


def add_term(sums: Row, kind: int, index: int, count: int, q: float, power: float) -> None:
    """Add q·`power` to `sums[index]`, which is followed by `count` - 1 higher powers.

    The even terms of the tricube have three powers fewer, and the other kernels have no odd terms.
    The compiler would keep those unused sums in a loop.
    """
    if kind == RECORD or (kind != MIDDLE_BOUNDARY and count > 3 * INNER_IS_CUBIC):
        sums[index] = multiply_add(-q if kind == LO_BOUNDARY else q, power, sums[index])
    if INNER_IS_CUBIC:
        if kind != RECORD:
            sums[POWER_SUM_COUNT + index] = multiply_add(q, power, sums[POWER_SUM_COUNT + index])


def add_points(
    sums: Row, kind: int, rows: SeriesRows, frame: ExpansionFrame, start: int, stop: int,
    factor: float,
) -> None:  # fmt: skip
    """Add `factor` times the points [start, stop) to `sums`. `kind` must be a constant."""
    powers, x_stride = allocate_local(value_dtype, 5), 1 + USE_FLOAT32
    x_row, w_row, y_row = rows.x + x_stride * start, rows.w + start, rows.y + start
    for _ in range(start, stop):  # moving the pointers takes fewer instructions than indexing
        t, w = compute_offset(x_row, 0, frame.origin) * frame.scale, factor * w_row[0]
        wy, powers[0] = w * y_row[0], 1.0
        x_row, w_row, y_row = x_row + x_stride, w_row + 1, y_row + 1
        if kind == RECORD:
            sums[POWER_SUM_COUNT] += abs(wy)
        for m in jit.range(1, 5, unroll=True):
            powers[m] = powers[m - 1] * t
        for m in jit.range(W_POWER_COUNT, unroll=True):
            add_term(sums, kind, m, W_POWER_COUNT - m, w, powers[m & 3])
            if m < Y_POWER_COUNT:
                add_term(sums, kind, W_POWER_COUNT + m, Y_POWER_COUNT - m, wy, powers[m & 3])
            if m & 3 == 3:
                w, wy = w * powers[4], wy * powers[4]


def move_boundary(
    sums: Row, kind: int, rows: SeriesRows, frame: ExpansionFrame, old_index: int, new_index: int,
    factor: float,
) -> None:  # fmt: skip
    """Call `add_points` for the points between two indices, and subtract them in a move left."""
    start, stop = min(old_index, new_index), max(old_index, new_index)
    add_points(sums, kind, rows, frame, start, stop, factor if old_index < new_index else -factor)


def advance_window(
    sums: Row,
    rows: SeriesRows,
    frame: ExpansionFrame,
    old_bounds: WindowBounds,
    bounds: WindowBounds,
) -> None:
    """Move each boundary of the window sums right, from `old_bounds` to `bounds`."""
    add_points(sums, LO_BOUNDARY, rows, frame, old_bounds.lo, bounds.lo, 1.0)
    if INNER_IS_CUBIC:
        add_points(sums, MIDDLE_BOUNDARY, rows, frame, old_bounds.middle, bounds.middle, -2.0)
    add_points(sums, HI_BOUNDARY, rows, frame, old_bounds.hi, bounds.hi, 1.0)


def read_window_parity_sums(sums: Row, offset: int, count: int) -> ParitySums:
    odd_sums = read_power_sums(sums, POWER_SUM_COUNT + offset, count)
    return ParitySums(read_power_sums(sums, offset, count), odd_sums)


def fit_from_window_sums(
    sums: Row, abs_sums: AbsSums, frame: ExpansionFrame, extent: float, target: Target,
    params: FitParams,
) -> LocalFit:  # fmt: skip
    """Return the fit at `target` from the `sums` of its window. `extent` is 1 / `frame.scale`."""
    slope = extent * target.inverse_radius
    intercept = subtract_coordinates(frame.origin, target.x) * target.inverse_radius
    w_sums = read_window_parity_sums(sums, 0, W_POWER_COUNT)
    y_sums = read_window_parity_sums(sums, W_POWER_COUNT, Y_POWER_COUNT)
    moments = add_w_moments(make_zero_moments(), w_sums, slope, intercept)
    moments = add_y_moments(moments, y_sums, slope, intercept)
    return solve_with_accuracy_check(moments, abs_sums, 1.0, slope + abs(intercept), target, params)
