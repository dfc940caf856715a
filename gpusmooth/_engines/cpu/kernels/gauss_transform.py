"""The Gaussian kernel's moments from a Taylor series, at a cost independent of the window's size.

Consecutive targets with similar radii form a *cell*. In t = (x - origin) · scale, a target has
u = g·t + h, and

    exp(-u²/2) = exp(-t²/2) · exp(-h²/2) · exp(a·t + b·t²),  with a = -g·h and b = (1 - g²)/2.

The cell sums w·exp(-t²/2)·tⁿ once, and each target multiplies those by the last factor's series.
This is the improved fast Gauss transform of Yang, Duraiswami and Gumerov, with b added for radii
that differ.

A cell's error is relative to the kernel's peak. The error bound rejects a fit that depends on the
tails, and `moment_tree` then uses one expansion for each node. In a node, t runs from -1 to 1, the
factor exp(-t²/2) is omitted, and b = -g²/2, so the error is relative to each point's weight.
"""

from typing import NamedTuple

from ...formulas.local_fit import (
    HAS_LINEAR_TERM,
    HAS_QUADRATIC_TERM,
    IS_CAUSAL,
    IS_VARIANCE_PASS,
    Lanes,
    Mask,
    Triple,
)
from ...kernels.direct import Moments, SeriesRows, make_zero_moments
from ...kernels.error_bound import AbsSums, solve_with_error_bound
from ...kernels.intrinsics import (
    LANES,
    Row,
    count_true,
    exp,
    load,
    minimum,
    reduce_max,
    reduce_min,
    reduce_sum,
    splat,
    store,
)
from ...kernels.node_sums import ERROR_BOUND_EXTENT, sum_taylor_series
from ...kernels.power_sums import add_power_sums_to_gram
from .groups import (
    ACCEPTED,
    DEFERRED,
    SKIPPED,
    FitParams,
    GroupFit,
    TargetGroup,
    TargetSegment,
    can_defer_group,
    load_target_group,
    make_empty_fit,
    make_group_fit,
)

# With CELL_POWER_COUNT powers, the error is about 1e-15 of the kernel's peak if a cell reaches
# either its maximum width (in radii) or its maximum ratio of radii, or a linear mix of the two.
CELL_POWER_COUNT, MAX_CELL_WIDTH, MAX_CELL_RADIUS_RATIO = 48, 3.2, 1.21
MIN_POINTS_FOR_CELL = 64  # direct sums are faster for fewer points
# A node's series is truncated below TAYLOR_RTOL, which NODE_POWER_COUNT terms reach if g² and |a|
# are at most MAX_NODE_CURVATURE and MAX_NODE_SLOPE. Cancellation amplifies rounding by exp(2·|a|).
NODE_POWER_COUNT, TAYLOR_RTOL = 38, 1e-17
MAX_NODE_CURVATURE, MAX_NODE_SLOPE = 0.5, 2.5
NODE_STRIDE = 2 * NODE_POWER_COUNT + 1  # the sums of a node, and a flag that they are computed


class Cell(NamedTuple):
    """The points of a cell or a tree node, and their t. A cell's targets end at `target_stop`."""

    target_stop: int
    lo: int  # the range of its points, which is empty if the targets cannot share a Taylor series
    hi: int
    origin: float
    scale: float


def build_cell(segment: TargetSegment, start: int) -> Cell:
    """Return a cell of as many groups from target `start` on as one Taylor series can serve."""
    target_x, stop = segment.target_x, min(segment.stop, segment.target_count)
    cell = Cell(min(start + LANES, stop), 0, 0, 0.0, 0.0)
    first_group = load_target_group(segment, start)
    lo, hi = first_group.lo, first_group.hi
    min_radius = max_radius = segment.radii[start]
    max_width = MAX_CELL_WIDTH / 2.0 ** (0.5 * IS_VARIANCE_PASS)
    for i in range(start, stop, LANES):
        group = load_target_group(segment, i)
        min_radius = min(min_radius, reduce_min(group.radius))
        max_radius = max(max_radius, reduce_max(group.radius))
        width = target_x[group.stop - 1] - target_x[start]
        ratio_fraction = (max_radius / min_radius - 1.0) / (MAX_CELL_RADIUS_RATIO - 1.0)
        if not width / (max_width * min_radius) + ratio_fraction <= 1.0:
            break
        lo, hi, origin = min(lo, group.lo), max(hi, group.hi), target_x[start] + 0.5 * width
        cell = Cell(group.stop, lo, hi, origin, 2.0 / (min_radius + max_radius))
    return cell


def load_point_terms(rows: SeriesRows, cell: Cell, j: int, is_damped: bool) -> Triple:
    """Return t, w and y of LANES points from `j` on. If `is_damped`, w includes exp(-t²/2)."""
    t = (load(rows.x, j, cell.hi, cell.origin) - cell.origin) * cell.scale
    sqrt_damping = splat(1.0)
    if is_damped:
        sqrt_damping = exp(minimum(t * t, 160.0) * -0.25)  # -t²/2 can exceed the domain of `exp`
    y = load(rows.y, j, cell.hi, 0.0)
    if IS_VARIANCE_PASS:
        y = y * (sqrt_damping * sqrt_damping)
    return t, load(rows.w, j, cell.hi, 0.0) * (sqrt_damping * sqrt_damping), y


def add_to_vector(row: Row, offset: int, value: Lanes) -> None:
    store(row, offset, offset + LANES, load(row, offset, offset + LANES, 0.0) + value)


def compute_cell_sums(
    rows: SeriesRows, cell: Cell, sums: Row, power_count: int, is_damped: bool
) -> AbsSums:
    """Write Σw·tⁿ to `sums[2n]` and Σw·y·tⁿ to `sums[2n + 1]`, for n < `power_count`.

    Return Σ|w| and Σ|w·y|, for the error bound.
    """
    for offset in range(0, 2 * power_count * LANES, LANES):
        store(sums, offset, offset + LANES, splat(0.0))
    abs_w, abs_wy = splat(0.0), splat(0.0)
    for j in range(cell.lo, cell.hi, LANES):
        w = load(rows.w, j, cell.hi, 0.0)
        abs_w, abs_wy = abs_w + w, abs_wy + abs(w * load(rows.y, j, cell.hi, 0.0))
    for j in range(cell.lo, cell.hi, 4 * LANES):  # four vectors share each access to `sums`
        t0, w0, y0 = load_point_terms(rows, cell, j, is_damped)
        t1, w1, y1 = load_point_terms(rows, cell, j + LANES, is_damped)
        t2, w2, y2 = load_point_terms(rows, cell, j + 2 * LANES, is_damped)
        t3, w3, y3 = load_point_terms(rows, cell, j + 3 * LANES, is_damped)
        for offset in range(0, 2 * power_count * LANES, 2 * LANES):
            add_to_vector(sums, offset, (w0 + w1) + (w2 + w3))
            add_to_vector(sums, offset + LANES, w0 * y0 + w1 * y1 + w2 * y2 + w3 * y3)
            w0, w1, w2, w3 = w0 * t0, w1 * t1, w2 * t2, w3 * t3
    for n in range(2 * power_count):
        sums[n] = reduce_sum(load(sums, n * LANES, n * LANES + LANES, 0.0))
    return AbsSums(splat(reduce_sum(abs_w)), splat(reduce_sum(abs_wy)))


def sum_cell_series(sums: Row, offset: int, g: Lanes, h: Lanes, power: float) -> tuple[Lanes, ...]:
    """Return a cell's sums of t⁰ to t⁴, weighted by each lane's kernel raised to `power`."""
    term_count = CELL_POWER_COUNT - 2 * (HAS_LINEAR_TERM + HAS_QUADRATIC_TERM)
    c = exp((h * h) * (-0.5 * power))
    a, twice_b = (g * h) * -power, (1.0 - g * g) * power
    return sum_taylor_series(sums, offset, 2, c, a, twice_b, term_count)


def is_node_series_accurate(g: Lanes, h: Lanes) -> Mask:
    """Return whether NODE_POWER_COUNT terms suffice for a node that spans u = h - g to h + g."""
    scaled_g = g * (1.0 + IS_VARIANCE_PASS)
    return (scaled_g * g <= MAX_NODE_CURVATURE) & (scaled_g * abs(h) <= MAX_NODE_SLOPE)


def count_node_terms(g: Lanes, h: Lanes) -> int:
    """Return how many terms of a node's series exceed TAYLOR_RTOL, from a bound over all lanes."""
    scaled_g = g * (1.0 + IS_VARIANCE_PASS)
    a, twice_b = reduce_max(scaled_g * abs(h)), reduce_max(scaled_g * g)
    max_term_count = NODE_POWER_COUNT - 2 * (HAS_LINEAR_TERM + HAS_QUADRATIC_TERM)
    previous_bound, bound, term_count = 0.0, 1.0, 0
    while previous_bound + bound > TAYLOR_RTOL and term_count < max_term_count:
        term_count += 1
        previous_bound, bound = bound, (a * bound + twice_b * previous_bound) * (1.0 / term_count)
    return term_count


def sum_node_series(
    records: Row, offset: int, g: Lanes, h: Lanes, k: Lanes, power: float, term_count: int
) -> tuple[Lanes, ...]:
    """Return a node's sums of t⁰ to t⁴, weighted by K(u) ** `power`, whose value at h is `k`."""
    return sum_taylor_series(records, offset, 2, k, (g * h) * -power, (g * g) * -power, term_count)


def fit_group_gaussian(
    cell: Cell, abs_sums: AbsSums, cell_sums: Row, rows: SeriesRows, segment: TargetSegment,
    group: TargetGroup, params: FitParams,
) -> tuple[Cell, AbsSums, GroupFit]:  # fmt: skip
    """Advance `cell`, `abs_sums` and `cell_sums` to `group`. Return the first two and the fit."""
    # A Taylor series cannot end at each target, so causal windows do not use it.
    is_wide = group.hi - group.lo >= MIN_POINTS_FOR_CELL
    if not IS_CAUSAL and group.start >= cell.target_stop and is_wide:
        cell = build_cell(segment, group.start)
        if cell.lo < cell.hi:
            abs_sums = compute_cell_sums(rows, cell, cell_sums, CELL_POWER_COUNT, True)
    fit = make_empty_fit(SKIPPED)
    if group.start < cell.target_stop and cell.lo < cell.hi:
        g = group.inverse_radius * (1.0 / cell.scale)
        h = (cell.origin - group.target) * group.inverse_radius
        zero_gram, y_power = make_zero_moments().w_moments, 1.0 + IS_VARIANCE_PASS
        moments = Moments(
            add_power_sums_to_gram(zero_gram, sum_cell_series(cell_sums, 0, g, h, 1.0), g, h),
            add_power_sums_to_gram(zero_gram, sum_cell_series(cell_sums, 1, g, h, y_power), g, h),
        )
        local_fit = solve_with_error_bound(
            moments, params.derivative_vector, abs_sums, splat(ERROR_BOUND_EXTENT), params.y_scale
        )
        fit = make_group_fit(local_fit, moments)
    can_defer = fit.status != ACCEPTED and can_defer_group(group, params)
    if can_defer and count_true(group.radius > 0.0) == LANES:  # radius 0 means a uniform window
        fit = make_empty_fit(DEFERRED)
    return cell, abs_sums, fit
