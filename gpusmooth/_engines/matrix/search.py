"""The window search in array code: each target's radius, and the matrix's nonzero row blocks."""

from math import inf

from ..._lib.arrays import take_rows, to_host
from ..._lib.typing import Array
from ..base import Engine, get_array_formulas
from ..formulas.local_fit import PassSpec
from ..tuning import MAX_ENTRIES_WITHOUT_SEARCH
from .blocks import MatrixBlock

TARGETS_PER_GROUP = 16  # targets whose columns are looked up together


def find_kth_distance(
    engine: Engine, x: Array, targets: Array, k: Array, pass_spec: PassSpec
) -> Array:
    """Return the distance from each of `targets`, (rows, M), to its k-th nearest point.

    `x`, (rows, N + 1), is sorted and ends with a column of inf. `k` is (rows, 1).
    """
    xp, formulas, n = engine.xp, get_array_formulas(engine.xp, pass_spec), x.shape[1] - 1
    end_index, min_x = engine.arrays.arange(n + 2) + (k - 1), x[:, :1]
    ends = take_rows(xp, x, xp.where(end_index < n, end_index, n))  # of each run of k points
    if max(ends.shape[0], targets.shape[0]) * targets.shape[1] * n <= MAX_ENTRIES_WITHOUT_SEARCH:
        all_runs = x[:, None, :n], ends[:, None, :n]
        radii = formulas.compute_covering_radius(targets[:, :, None], min_x[:, :, None], *all_runs)
        radius = xp.min(radii, axis=2)
    else:

        def should_advance(j: Array) -> Array:
            first_x, next_x = take_rows(xp, x, j), take_rows(xp, ends, j + 1)
            return formulas.should_advance_window(targets, first_x, next_x)

        start_index = engine.rows.find_partition_point(should_advance, n)
        best_run = take_rows(xp, x, start_index), take_rows(xp, ends, start_index)
        radius = formulas.compute_covering_radius(targets, min_x, *best_run)
    return xp.where(radius < inf, radius, 1.0)  # a series without points has no radius


def find_column_ranges(engine: Engine, x: Array, lo_x: Array, hi_x: Array) -> list[tuple[int, int]]:
    """Return, for each group of targets, the columns of any series' `x` from `lo_x` to `hi_x`."""
    xp, n = engine.xp, x.shape[1] - 1

    def compute_group_min(values: Array) -> Array:
        padding = engine.arrays.full((values.shape[0], -values.shape[1] % TARGETS_PER_GROUP), inf)
        padded_values = xp.concat([values, padding], axis=1)
        return xp.min(xp.reshape(padded_values, (values.shape[0], -1, TARGETS_PER_GROUP)), axis=2)

    lo_x, hi_x = compute_group_min(lo_x), -compute_group_min(-hi_x)
    lo = engine.rows.find_partition_point(lambda j: take_rows(xp, x, j) < lo_x, n)
    hi = engine.rows.find_partition_point(lambda j: (take_rows(xp, x, j) <= hi_x) & (j < n), n)
    bounds = xp.stack([xp.min(xp.where(lo_x < inf, lo, n), axis=0), xp.max(hi, axis=0)], axis=1)
    return [(min(a, n - 1), max(b, min(a, n - 1) + 1)) for a, b in to_host(bounds).tolist()]


def plan_blocks(
    engine: Engine, ranges: list[tuple[int, int]], target_count: int, max_entries: int, margin: int
) -> list[MatrixBlock]:
    """Merge groups of targets, with column `ranges`, into blocks of at most `max_entries`.

    A block is wider than its first group by at most 1/8 plus `margin` columns.
    """
    blocks, group = [], 0
    while group < len(ranges):
        engine.cancellation.raise_if_cancelled()
        start, (lo, hi) = group * TARGETS_PER_GROUP, ranges[group]
        max_width = (hi - lo) * 9 // 8 + margin
        while (group := group + 1) < len(ranges):
            merged_lo, merged_hi = min(lo, ranges[group][0]), max(hi, ranges[group][1])
            width, height = merged_hi - merged_lo, (group + 1) * TARGETS_PER_GROUP - start
            if width > max_width or width * height > max_entries:
                break
            lo, hi = merged_lo, merged_hi
        stop, step = min(group * TARGETS_PER_GROUP, target_count), max(1, max_entries // (hi - lo))
        for i in range(start, stop, step):
            blocks.append(MatrixBlock(slice(i, min(i + step, stop)), slice(lo, hi)))
    return blocks
