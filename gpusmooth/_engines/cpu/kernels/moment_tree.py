"""The moments of wide windows from a segment tree, whose nodes hold power sums about their centers.

This serves the windows that the error bound rejects, as when x lies in a few tight clusters. A
*node* is a range of 2ᵏ points. It is used only where the kernel and the basis change little across
it, so no terms cancel, and the sums are as accurate as direct ones. A window takes O(log N) nodes.

Across a node, t runs from -1 to 1, a target has u = g·t + h, and the basis is 1, p1 and p2. A
polynomial kernel is exact on a node, and the Gaussian is expanded in a Taylor series. A node's
*record* caches its power sums, with a flag that they are computed.
"""

from ...formulas.local_fit import (
    GAUSSIAN_CUTOFF,
    HAS_QUADRATIC_TERM,
    INNER_IS_CUBIC,
    IS_GAUSSIAN,
    IS_VARIANCE_PASS,
    OUTER_EXPONENT,
    SUPPORT_EDGE,
    Lanes,
    Mask,
    UnitLower,
    apply_inner_power,
    compute_distance,
    compute_estimate,
    compute_kernel_weight,
    evaluate_basis,
    factorize_gram,
    make_derivative_vector,
)
from ...kernels.direct import (
    Moments,
    SeriesRows,
    Window,
    add_point_to_moments,
    make_zero_moments,
    solve_from_moments,
    solve_on_basis,
)
from ...kernels.error_bound import AbsSums
from ...kernels.intrinsics import (
    LANES,
    Indices,
    Integers,
    OutReals,
    Reals,
    Row,
    allocate_workspace,
    count_true,
    get_row,
    maximum,
    minimum,
    splat,
    store,
    where,
)
from ...kernels.node_sums import add_node_sums, has_bounded_change
from ...kernels.power_sums import PowerBlock, PowerSums, apply_horner_step, make_zero_power_sums
from ...kernels.records import (
    ABS_SUM_OFFSET,
    RECORD_STRIDE,
    W_POWER_COUNT,
    Y_POWER_COUNT,
    read_power_sums,
    write_power_sums,
)
from ...kernels.rows import locate_segment
from .gauss_transform import (
    NODE_POWER_COUNT,
    NODE_STRIDE,
    Cell,
    compute_cell_sums,
    count_node_terms,
    is_node_series_accurate,
    sum_node_series,
)
from .groups import InWindowArrays, get_target_segment, load_target_group
from .sliding import ExpansionFrame, make_zero_interior_sums, update_interior_sums

LEAF_SIZE = 16  # the number of points in the smallest node


def expand_kernel_base(g: Lanes, h: Lanes) -> PowerBlock:
    """Return 1 - |g·t + h|³, or the same with a square, as a polynomial in t on the side of h."""
    g, h = where(h < 0.0, -g, g), abs(h)
    constant_term = 1.0 - apply_inner_power(h)
    if INNER_IS_CUBIC:
        return PowerBlock(constant_term, (-3.0 * g) * (h * h), (-3.0 * h) * (g * g), -g * (g * g))
    return PowerBlock(constant_term, -2.0 * (g * h), -(g * g), splat(0.0))


def apply_node_kernel(sums: PowerSums, kernel_base: PowerBlock) -> PowerSums:
    """Return `sums` with each point weighted by `kernel_base` ** OUTER_EXPONENT (at most 3)."""
    sums = apply_horner_step(make_zero_power_sums(), 1.0, kernel_base, sums)
    if OUTER_EXPONENT > 1:
        sums = apply_horner_step(make_zero_power_sums(), 1.0, kernel_base, sums)
    if OUTER_EXPONENT > 2:
        sums = apply_horner_step(make_zero_power_sums(), 1.0, kernel_base, sums)
    return sums


def get_low_power_sums(sums: PowerSums) -> tuple[Lanes, ...]:
    """Return the sums of t⁰ to t⁴."""
    return sums.from0.t0, sums.from0.t1, sums.from0.t2, sums.from0.t3, sums.from4.t0


def sum_polynomial_node(
    records: Row, rows: SeriesRows, node: Cell, kernel_base: PowerBlock
) -> tuple[tuple[Lanes, ...], ...]:
    """Return the kernel-weighted sums of t⁰ to t⁴ for w and y. The record is built on first use."""
    offset = (node.lo + node.hi) // LEAF_SIZE * RECORD_STRIDE
    y_offset, flag_offset = offset + W_POWER_COUNT, offset + ABS_SUM_OFFSET
    if records[flag_offset] == 0.0:
        frame = ExpansionFrame(node.origin, node.scale, node.lo)
        sums, abs_sums = make_zero_interior_sums(), AbsSums(splat(0.0), splat(0.0))
        sums, _ = update_interior_sums(sums, abs_sums, rows, frame, node.lo, node.hi, 1.0)
        write_power_sums(records, offset, W_POWER_COUNT, sums.w_moments)
        write_power_sums(records, y_offset, Y_POWER_COUNT, sums.y_moments)
        records[flag_offset] = 1.0
    w_sums = apply_node_kernel(read_power_sums(records, offset, W_POWER_COUNT), kernel_base)
    y_sums = apply_node_kernel(read_power_sums(records, y_offset, Y_POWER_COUNT), kernel_base)
    if IS_VARIANCE_PASS:
        y_sums = apply_node_kernel(y_sums, kernel_base)
    return get_low_power_sums(w_sums), get_low_power_sums(y_sums)


def sum_gaussian_node(
    records: Row, rows: SeriesRows, node: Cell, g: Lanes, h: Lanes, is_outside: Mask
) -> tuple[tuple[Lanes, ...], ...]:
    """Return the kernel-weighted sums of t⁰ to t⁴ for w and y. The record is built on first use."""
    offset = (node.lo + node.hi) // LEAF_SIZE * NODE_STRIDE
    if records[offset + 2 * NODE_POWER_COUNT] == 0.0:
        sums = allocate_workspace()
        compute_cell_sums(rows, node, sums, NODE_POWER_COUNT, False)
        for n in range(2 * NODE_POWER_COUNT):
            records[offset + n] = sums[n]
        records[offset + 2 * NODE_POWER_COUNT] = 1.0
    term_count = count_node_terms(g, h) if records[offset] > 0.0 else 0  # 0 if it has no weight
    weight, y_power = where(is_outside, 0.0, compute_kernel_weight(h)), 1.0 + IS_VARIANCE_PASS
    w_sums = sum_node_series(records, offset, g, h, weight, 1.0, term_count)
    if IS_VARIANCE_PASS:
        weight = weight * weight
    return w_sums, sum_node_series(records, offset + 1, g, h, weight, y_power, term_count)


def sum_tree_moments(records: Row, rows: SeriesRows, window: Window, basis: UnitLower) -> Moments:
    """Return the moments on `basis` of a nonuniform `window`, from the largest accurate nodes."""
    (x, w, y), target, inverse_radius = rows, window.target, 1.0 / window.radius
    moments, start, size = make_zero_moments(), window.lo, LEAF_SIZE
    while start < window.hi:
        while size >= LEAF_SIZE and (start & (size - 1) != 0 or start + size > window.hi):
            size >>= 1
        if size < LEAF_SIZE:
            stop = min(start // LEAF_SIZE * LEAF_SIZE + LEAF_SIZE, window.hi)
            for j in range(start, stop):
                u = (x[j] - target) * inverse_radius
                p1, p2 = evaluate_basis(u, basis)
                kernel_weight = compute_kernel_weight(u)
                moments = add_point_to_moments(moments, kernel_weight, w[j], y[j], p1, p2)
            start, size = stop, 2 * LEAF_SIZE
            continue
        half_width = 0.5 * (x[start + size - 1] - x[start])
        center = x[start] + half_width
        g, h = half_width * inverse_radius, (center - target) * inverse_radius
        is_one_sided = g <= abs(h)
        if IS_GAUSSIAN:  # it is discontinuous at GAUSSIAN_CUTOFF, so round u as direct sums do
            first_u = compute_distance((x[start] - target) * inverse_radius)
            last_u = compute_distance((x[start + size - 1] - target) * inverse_radius)
            is_outside = is_one_sided & (GAUSSIAN_CUTOFF - minimum(first_u, last_u) <= 0.0)
            is_usable = (maximum(first_u, last_u) < GAUSSIAN_CUTOFF) & is_node_series_accurate(g, h)
        else:
            first_u, last_u = compute_distance(h - g), compute_distance(h + g)
            is_outside = is_one_sided & (minimum(first_u, last_u) > SUPPORT_EDGE)
            is_usable = is_one_sided & (maximum(first_u, last_u) < SUPPORT_EDGE)
        g, h = where(is_outside, 0.0, g), where(is_outside, 1.0, h)  # a polynomial kernel is 0 here
        p1, p2 = evaluate_basis(h, basis)
        p2_terms = p2, (2.0 * h - basis.l21) * g, g * g
        is_usable = is_usable & has_bounded_change(p1, g)
        if not IS_GAUSSIAN:
            kernel_base = expand_kernel_base(g, h)
            base_change = abs(kernel_base.t1) + abs(kernel_base.t2) + abs(kernel_base.t3)
            is_usable = is_usable & has_bounded_change(kernel_base.t0, base_change)
        if HAS_QUADRATIC_TERM:
            is_usable = is_usable & has_bounded_change(p2, abs(p2_terms[1]) + p2_terms[2])
        if count_true(is_usable | is_outside) < LANES:
            size >>= 1  # split the node
            continue
        if count_true(is_outside) < LANES:
            scale = 1.0 / half_width if half_width > 0.0 else 0.0
            node = Cell(0, start, start + size, center, scale)
            if IS_GAUSSIAN:
                w_sums, y_sums = sum_gaussian_node(records, rows, node, g, h, is_outside)
            else:
                w_sums, y_sums = sum_polynomial_node(records, rows, node, kernel_base)
            moments = Moments(
                add_node_sums(moments.w_moments, w_sums, p1, g, p2_terms),
                add_node_sums(moments.y_moments, y_sums, p1, g, p2_terms),
            )
        start, size = start + size, 4 * size
    return moments


def deferred_pass_kernel(
    item_start: int, item_stop: int, segment_length: int, windows: InWindowArrays, w: Reals,
    y: Reals, derivative: int, cancel_flag: Integers, deferred_flags: Indices, records: OutReals,
    values: OutReals, influences: OutReals,
) -> None:  # fmt: skip
    """Fit the groups set in `deferred_flags`. `weighted_pass_kernel` describes the parameters.

    `records` is zeroed scratch memory, with a row of 2N / LEAF_SIZE records for each work item.
    """
    derivative_vector, zero = make_derivative_vector(derivative), splat(0.0)
    for item in range(item_start, item_stop):
        series, start, stop = locate_segment(item, segment_length, values.shape[1])
        segment = get_target_segment(windows, series, start, stop)
        rows = SeriesRows(get_row(windows.x, series), get_row(w, series), get_row(y, series))
        for i in range(start, min(stop, segment.target_count), LANES):
            if deferred_flags[series, i // LANES] == 0 or cancel_flag[0, 0] != 0:
                continue
            group, basis = load_target_group(segment, i), UnitLower(zero, zero, zero)
            window = Window(group.lo, group.hi, group.target, group.radius, zero < zero)
            monomial_gram, value, influence = make_zero_moments().w_moments, zero, zero
            for attempt in range(2):  # a loop, so that `sum_tree_moments` is inlined only once
                moments = sum_tree_moments(records[item], rows, window, basis)
                gram, y_moments = moments
                if attempt == 0:
                    value, influence, is_accurate = solve_from_moments(moments, derivative_vector)
                    if count_true(is_accurate) == LANES:
                        break
                    monomial_gram, basis = gram, factorize_gram(gram, gram).lower
                else:
                    solution = solve_on_basis(monomial_gram, basis, moments, derivative_vector)
                    value = compute_estimate(solution.coefficients, y_moments, gram.g00)
                    influence = solution.influence
            store(values[series], i, stop, value)
            if influences.shape[1] > 0:
                store(influences[series], i, stop, influence)
