"""The pass over series on a regular grid, with one block for each series; see `GridWindows`.

Shared memory holds a record of x, w and y for each point, followed by the fit at each knot. Both
are ordered by phase and then by rank.
"""

from math import nan
from typing import Annotated, NamedTuple

from ...formulas.local_fit import (
    compute_covering_radius,
    compute_estimate,
    compute_kernel_weight,
    factorize_gram,
    make_derivative_vector,
    solve_ldl,
)
from ...kernels.direct import add_point_to_moments, make_zero_moments
from ...kernels.intrinsics import Integers, OutReals, Reals, Row
from ...kernels.search import bisect_row, find_window_start
from .intrinsics import (
    divide_unsigned,
    get_block_index,
    get_block_size,
    get_row,
    get_row_count,
    get_thread_index,
    get_width,
    int32,
    jit,
    maximum,
    minimum,
    value_dtype,
)

StridedReals = Annotated[Row, "value_dtype", "strided"]

POINT_RECORD_SIZE = 3  # odd, so that consecutive records are in different banks


class PhasePoints(NamedTuple):
    """The points of one phase, and the parameters of their windows."""

    x: Row
    point_count: int
    first_record: int  # the index of the first point's record
    neighbor_count: int
    min_x_std: float
    degree: int


def split_record_index(index: int, width: int) -> tuple[int, int]:
    """Return the phase and the rank of a record."""
    phase = divide_unsigned(index, width)
    return phase, index - phase * width


def fit_grid_target(records: Row, phase: PhasePoints, target: float) -> float:
    """Return the fit at `target` by direct sums, or NaN if its window has no weight."""
    x, count = phase.x, min(phase.neighbor_count, phase.point_count)
    lo = find_window_start(x, phase.point_count, count, target)
    radius = compute_covering_radius(target, x[0], x[lo], x[lo + count - 1])
    radius += (phase.neighbor_count - count) >> 1
    sums, inverse_radius = make_zero_moments(), 1.0 / radius
    start = POINT_RECORD_SIZE * (phase.first_record + lo)
    for i in range(count):
        j = start + POINT_RECORD_SIZE * i
        u = (records[j] - target) * inverse_radius
        kernel_weight = compute_kernel_weight(u)
        sums = add_point_to_moments(sums, kernel_weight, records[j + 1], records[j + 2], u, u * u)
    gram, min_u_std = sums.w_moments, phase.min_x_std * inverse_radius
    factors = factorize_gram(gram, gram)
    if phase.degree == 0 or factors.d1 <= min_u_std * min_u_std * gram.g00:
        return sums.y_moments.g00 * factors.inv_d0 if gram.g00 > 0.0 else nan
    return compute_estimate(solve_ldl(factors, make_derivative_vector(0)), sums.y_moments, gram.g00)


def fit_nearest_point(records: Row, phase: PhasePoints, target: float) -> float:
    """Return the result for a `target` whose window has no weight."""
    point_x = minimum(maximum(target, phase.x[0]), phase.x[phase.point_count - 1])
    fit = fit_grid_target(records, phase, point_x)
    rank = bisect_row(phase.x, 0, phase.point_count, 0.0, point_x, False)
    return fit if fit == fit else records[POINT_RECORD_SIZE * (phase.first_record + rank) + 2]


def grid_pass_kernel(
    x: Reals,  # the arguments up to `margin` are the fields of `GridWindows`
    point_counts: Integers,
    knot_x: Reals,
    knot_counts: Integers,
    neighbor_counts: Integers,
    min_x_stds: Reals,
    degree: int,
    period: int,
    margin: int,
    w: StridedReals,  # (B or 1, size), or no rows for weights of 1
    y: StridedReals,  # (B, size)
    baseline: StridedReals,  # (B, size): subtracted from `y`; or no rows
    out: OutReals,  # (B, size + 2 × margin × period), and 0 for a phase without points
) -> None:
    """Load the points of one series, fit its knots, and interpolate between them."""
    records, series = jit.shared_memory(value_dtype, None), get_block_index()
    first_row = series * period if get_row_count(x) > period else 0
    point_width, knot_width = get_width(x), get_width(knot_x)
    fit_offset = POINT_RECORD_SIZE * period * point_width

    for i in range(get_thread_index(), period * point_width, get_block_size()):
        phase, rank = split_record_index(i, point_width)
        if rank < point_counts[first_row + phase][0]:
            point_x = x[first_row + phase][rank]
            slot, j = int32(point_x) * period + phase, POINT_RECORD_SIZE * i
            records[j] = point_x
            records[j + 1] = get_row(w, series)[slot] if get_row_count(w) > 0 else 1.0
            base_value = get_row(baseline, series)[slot] if get_row_count(baseline) > 0 else 0.0
            records[j + 2] = y[series][slot] - base_value
    jit.syncthreads()

    for i in range(get_thread_index(), period * knot_width, get_block_size()):
        phase, rank = split_record_index(i, knot_width)
        row, fit = first_row + phase, 0.0
        if rank < knot_counts[row][0]:
            points = PhasePoints(
                x[row],
                int32(point_counts[row][0]),
                phase * point_width,
                int32(get_row(neighbor_counts, row)[0]),
                get_row(min_x_stds, row)[0],
                degree,
            )
            target = knot_x[row][rank] - margin
            fit = fit_grid_target(records, points, target)
            if fit != fit:
                fit = fit_nearest_point(records, points, target)
        records[fit_offset + i] = fit
    jit.syncthreads()

    # Each thread writes the slots up to the next knot. The first and the last extend to the ends.
    for i in range(get_thread_index(), period * knot_width, get_block_size()):
        phase, rank = split_record_index(i, knot_width)
        row, fit = first_row + phase, records[fit_offset + i]
        knot_count = int32(knot_counts[row][0])
        if rank < max(knot_count, 1):
            knot = int32(knot_x[row][rank]) if knot_count > 0 else 0
            next_knot, slope = knot_width, 0.0
            if rank + 1 < knot_count:
                next_knot = int32(knot_x[row][rank + 1])
                slope = (records[fit_offset + i + 1] - fit) / (next_knot - knot)
            out_row, slot, distance = out[series], knot * period + phase, 0.0
            if rank == 0:
                for leading_slot in range(phase, slot, period):
                    out_row[leading_slot] = fit
            stop_slot = min(next_knot * period, get_width(out))
            while slot < stop_slot:
                out_row[slot] = fit + slope * distance
                slot, distance = slot + period, distance + 1.0
