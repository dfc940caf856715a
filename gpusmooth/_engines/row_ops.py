"""Operations along rows in portable array code, which the compiled engines override."""

import functools
from collections.abc import Callable
from math import inf, nan
from typing import NamedTuple

import numpy as np

from .._lib.arrays import any_true, batched_matvec, invert_permutation, take_rows
from .._lib.caching import cached
from .._lib.threads import CancellationToken
from .._lib.typing import Array, Namespace
from .array_factory import ArrayFactory
from .formulas import robust
from .fourier import ComplexPair, compute_padded_dft
from .geometry import Points
from .requirements import Requirements
from .tuning import MAX_POINTS_FOR_EAGER_QUARTILES

TernaryFormula = Callable[[Array, Array, Array], Array]


class Brackets(NamedTuple):
    """The position of each target among sorted points. Each field is (rows, M)."""

    preceding_count: Array  # the number of points at or before the target
    left_distance: Array  # the distance to the last of those, or inf if there is none
    right_distance: Array  # the distance to the next point, or inf if there is none


class ArrayFlags:
    """Properties of a 2-D array, each computed over all rows when it is first read."""

    def __init__(self, xp: Namespace, values: Array) -> None:
        self.xp, self.values = xp, values

    @cached
    def finite_mask(self) -> Array:
        return self.xp.isfinite(self.values)

    @cached
    def inf_filled(self) -> Array:
        """The values, with inf replacing the non-finite ones."""
        if not self.has_nonfinite:
            return self.values
        return self.xp.where(self.finite_mask, self.values, inf)

    @cached
    def has_nonfinite(self) -> bool:
        return any_true(~self.finite_mask)

    @cached
    def is_unsorted(self) -> bool:
        """Whether any row of `inf_filled` is out of order."""
        return any_true(self.inf_filled[:, 1:] < self.inf_filled[:, :-1])

    @cached
    def has_zeros(self) -> bool:
        return any_true(self.values == 0.0)

    @cached
    def has_invalid_weights(self) -> bool:
        return any_true((self.values < 0) | (self.values == inf), if_traced=False)

    @cached
    def may_have_extreme_values(self) -> bool:
        """False only if it is known that no value is near overflow or underflow."""
        return True


class Permutation:
    """A reordering of each row, in which column j takes the value of column `indices[:, j]`."""

    def __init__(self, rows: "RowOps", indices: Array) -> None:
        self.rows, self.indices = rows, indices

    @cached
    def _inverse_indices(self) -> Array:
        return invert_permutation(self.rows.xp, self.indices)

    def apply(self, values: Array) -> Array:
        return self.rows.gather(values, self.indices)

    def apply_inverse(self, values: Array) -> Array:
        return self.rows.gather(values, self._inverse_indices)


class RowSummary:
    """Order statistics of the `point_count` finite values in each row of `y`. Each is (B, 1).

    `median` is the lower of two middle values, so that it is always an element of the row.
    `y` is inf from column `widths` on.
    """

    def __init__(self, rows: "RowOps", y: Array, widths: Array, point_count: Array) -> None:
        self.rows, self.y, self.widths, self.point_count = rows, y, widths, point_count
        self._select_ranks = rows.make_rank_selector(y, widths)
        is_short_row = y.shape[0] == 1 and y.shape[1] <= MAX_POINTS_FOR_EAGER_QUARTILES
        if is_short_row and isinstance(point_count, np.ndarray):
            max_rank, q1_rank = max((n := point_count.item()) - 1, 0), robust.get_quartile_rank(n)
            ranks = np.array([[0, max_rank // 2, max_rank, q1_rank, max_rank - q1_rank]])
            values = self._select_ranks(2 * ranks)
            self._quartiles = values[:, 3:]
        else:
            values = self._select_ranks(self.max_rank * rows.arrays.arange(3) & -2)  # round to even
        self.minimum, self.median, self.maximum = values[:, :1], values[:, 1:2], values[:, 2:3]

    @cached
    def max_rank(self) -> Array:
        """The highest zero-based rank, which is also twice the median's rank."""
        return self.point_count - self.rows.xp.sign(self.point_count)

    @cached
    def range(self) -> Array:
        return self.maximum - self.minimum

    @cached
    def _quartiles(self) -> Array:
        rank = robust.get_quartile_rank(self.point_count)
        return self._select_ranks(2 * self.rows.xp.concat([rank, self.max_rank - rank], axis=1))

    @cached
    def y_scale(self) -> Array:
        q1, q3 = self._quartiles[:, :1], self._quartiles[:, 1:]
        return robust.compute_y_scale(self.minimum, q1, q3, self.maximum)

    @cached
    def nonzero_y_scale(self) -> Array:
        """`y_scale`, or 1 for a constant series."""
        return self.rows.xp.where(self.y_scale > 0.0, self.y_scale, 1.0)

    def subtract_median(self, prior: Array) -> Array:
        """Return `y` - `median`, or 0 where `prior` is 0.

        A GPU does that in the launch of the statistics, unless one of them has already been read.
        """
        return self.rows.map_formula(robust.center_values, self.y, self.median, prior)


class RowOps:
    """The row operations of one engine. All arrays are 2-D, with B rows or one row for all."""

    is_async = False  # whether reading a value blocks the host until the device has computed it

    def __init__(self, arrays: ArrayFactory, cancellation: CancellationToken) -> None:
        self.xp, self.arrays, self.cancellation = arrays.xp, arrays, cancellation
        self.requirements = Requirements()
        # The machine epsilon of x on a device that has no float64, and otherwise 0.
        self.coord_eps = 0.0 if arrays.coord_dtype == self.xp.float64 else 2.0**-23
        # Residuals below this fraction of the scale of y are rounding error.
        self.residual_rtol = max(robust.RESIDUAL_RTOL, 16 * self.coord_eps)

    def any_true(self, mask: Array) -> bool:
        return any_true(mask)

    def may_have_true(self, compute_mask: Callable[[], Array]) -> bool:
        """Return whether the mask has a true entry, or True where reading it would block."""
        return self.is_async or any_true(compute_mask())

    def any_per_row(self, mask: Array) -> Array:
        """Return whether each row of `mask` has a true entry, (rows, 1)."""
        return self.count_true(mask) > 0

    def map_formula(self, formula: TernaryFormula, a: Array, b: Array, c: Array) -> Array:
        """Return `formula(a, b, c)`, for a formula of the robustness iterations.

        The CPU computes it in one pass over memory, which saves a causal fit up to a quarter of its
        time.
        """
        return formula(a, b, c)

    def count_formula(self, formula: TernaryFormula, a: Array, b: Array, c: Array) -> Array:
        """Return the number of true entries in each row of `formula(a, b, c)`, (B, 1)."""
        return self.count_true(formula(a, b, c))

    def fill_nan(self, values: Array, fallback_values: Array | None) -> Array:
        """Return `values` with each NaN replaced from `fallback_values`, unless that is None."""
        if fallback_values is not None and self.may_have_true(lambda: self.xp.isnan(values)):
            return robust.fill_nan_from_previous(values, fallback_values)
        return values

    def count_true(self, mask: Array) -> Array:
        """Return the number of true entries in each row of `mask`, (rows, 1)."""
        if isinstance(mask, np.ndarray):  # summing bytes is much faster than `count_nonzero`
            ints = mask.view(np.uint8)
            sums = np.einsum("ij->i", ints) if ints.shape[1] < 256 else ints.sum(1, np.uint32)
            return sums[:, None].astype(np.int64)
        counts = self.xp.count_nonzero(mask, axis=1, keepdims=True)
        return self.xp.astype(counts, self.arrays.index_dtype)

    def get_column_indices(self, values: Array) -> Array:
        """Return 0, 1, ... for the columns of `values`, (1, N). It suits a row function."""
        return self.arrays.arange(values.shape[1])

    def gather(self, values: Array, indices: Array) -> Array:
        """Return `take_rows`. In a row function, `values` cannot depend on a cumulative sum."""
        return take_rows(self.xp, values, indices)

    def shift(self, values: Array, count: int, fill_value: float) -> Array:
        """Return `values` moved right by `count` columns, with `fill_value` in the first ones."""
        xp, width = self.xp, values.shape[1]
        padding = xp.full_like(values[:, : min(count, width)], fill_value)
        return xp.concat([padding, values[:, : max(width - count, 0)]], axis=1)

    def sort(self, values: Array) -> Array:
        """Return each row of `values`, which has no NaN, in ascending order."""
        return self.xp.sort(values, axis=1, stable=False)

    def argsort(self, values: Array) -> Array:
        """Return the permutation that sorts each row of `values`, with ties in any order."""
        return self.xp.argsort(values, axis=1, stable=False)

    def make_permutation(self, indices: Array) -> Permutation:
        return Permutation(self, indices)

    def inspect(self, values: Array) -> ArrayFlags:
        """Return the lazily computed properties of `values`, such as `has_nonfinite`."""
        return ArrayFlags(self.xp, values)

    def compact(self, values: Array, keep_mask: Array, fill_value: float) -> Array:
        """Move the `values` under `keep_mask` to the front of each row; pad with `fill_value`."""
        xp = self.xp
        order = xp.argsort(xp.astype(~keep_mask, xp.int8), axis=1, stable=True)
        return take_rows(xp, xp.where(keep_mask, values, fill_value), order)

    def compact_and_count(
        self, values: Array, keep_mask: Array, fill_value: float
    ) -> tuple[Array, Array]:
        """Return the results of `compact` and of `count_true`."""
        return self.compact(values, keep_mask, fill_value), self.count_true(keep_mask)

    def expand(self, values: Array, keep_mask: Array) -> Array:
        """Invert `compact`, with NaN where `keep_mask` is false."""
        xp = self.xp
        index = xp.cumulative_sum(xp.astype(keep_mask, self.arrays.index_dtype), axis=1) - 1
        return xp.where(keep_mask, take_rows(xp, values, xp.where(keep_mask, index, 0)), nan)

    def compute_cycle_means(self, values: Array, period: int) -> Array:
        """Apply STL's moving means of `period`, `period` and 3 values; rows lose two periods."""
        for _ in range(2):
            sums = self.xp.cumulative_sum(values, axis=1, include_initial=True)
            values = sums[:, period:] - sums[:, :-period]
        return (values[:, :-2] + values[:, 1:-1] + values[:, 2:]) / (3.0 * period * period)

    def compute_dft(self, values: Array, frequency_count: int) -> ComplexPair:
        """Return Σⱼ valuesⱼ·exp(πi·j·k / J) for k below `frequency_count`, which is at most 2J.

        That is the transform of rows of J values, a power of 2, that are padded with J zeros.
        """
        return compute_padded_dft(self.arrays, values, frequency_count)

    def find_brackets(self, points: Points, targets: Points) -> Brackets:
        """Locate each target between two consecutive points."""
        xp, t, n = self.xp, targets.values, points.values.shape[1]
        sentinel = self.arrays.full((points.values.shape[0], 1), inf, self.arrays.coord_dtype)
        x = xp.concat([-sentinel, points.values, sentinel], axis=1)
        index = self.find_partition_point(lambda j: (take_rows(xp, x, j + 1) <= t) & (j < n), n)
        return Brackets(index, t - take_rows(xp, x, index), take_rows(xp, x, index + 1) - t)

    def find_partition_point(self, predicate: Callable[[Array], Array], n: int) -> Array:
        """Bisect for the first index below n at which the monotonic `predicate` is false, or n."""
        xp, count = self.xp, self.arrays.scalar(0)
        for power in reversed(range(n.bit_length())):
            self.cancellation.raise_if_cancelled()
            candidate = count + 2**power
            count = xp.where(predicate(xp.where(candidate > n, n, candidate - 1)), candidate, count)
        return count

    def select_ranks(self, values: Array, widths: Array, doubled_ranks: Array) -> Array:
        """Return the values of rank `doubled_ranks` / 2 in each row, (B, ranks).

        A half-integer rank gives the mean of two values, and an empty row gives 0. Excluded
        `values` must be inf, as must all from column `widths`, (rows, 1), on.
        """
        return self.make_rank_selector(values, widths)(doubled_ranks)

    def make_rank_selector(self, values: Array, widths: Array) -> Callable[[Array], Array]:
        """Return `select_ranks` of `values` as a reusable function of `doubled_ranks`."""
        return functools.partial(self.select_from_sorted, self.sort(values))

    def select_from_sorted(self, sorted_values: Array, doubled_ranks: Array) -> Array:
        """Return `select_ranks` of rows in ascending order. It suits a row function."""
        low_value = self.gather(sorted_values, doubled_ranks >> 1)
        high_value = self.gather(sorted_values, (doubled_ranks + 1) >> 1)
        return self.xp.where(high_value < inf, 0.5 * low_value + 0.5 * high_value, 0.0)

    def summarize(self, y: Array, widths: Array, point_count: Array) -> RowSummary:
        """Return the order statistics of `y`, which is padded as for `select_ranks`."""
        return RowSummary(self, y, widths, point_count)

    def compute_residual_scale(
        self,
        residuals: Array,
        summary: RowSummary,
        previous: Array | None,
        max_zero_fraction: float,
    ) -> tuple[Array, bool]:
        """Return `compute_next_scale` of each row, (B, 1), and whether any may have converged.

        `residuals` at rounding level are excluded once their fraction exceeds `max_zero_fraction`.
        `previous` is the last iteration's scale, or None in the first.
        """
        xp, widths, max_rank = self.xp, summary.widths, summary.max_rank
        dtype = self.arrays.value_dtype
        if not self.is_async:
            min_and_median = self.select_ranks(residuals, widths, max_rank * self.arrays.arange(2))
            min_residual, median = min_and_median[:, :1], min_and_median[:, 1:]
            max_noise_floor = self.residual_rtol * summary.range  # the range is at least `y_scale`
            if not any_true(
                (min_residual if max_zero_fraction < 0.5 else median) <= max_noise_floor
            ):
                return median, False
        noise_floor = self.residual_rtol * summary.y_scale
        zero_count = self.count_true(residuals <= noise_floor)
        has_nonzero = zero_count < summary.point_count
        ranks = xp.broadcast_arrays(max_rank, xp.where(has_nonzero, max_rank + zero_count, 0))
        medians = self.select_ranks(residuals, widths, xp.concat(ranks, axis=1))

        def exceeds_max_fraction(count: Array) -> Array:
            n = xp.astype(summary.point_count, dtype)
            return robust.has_many_zero_residuals(xp.astype(count, dtype), n, max_zero_fraction)

        median = medians[:, :1]
        excludes_zeros = has_nonzero & (exceeds_max_fraction(zero_count) | (median <= noise_floor))
        nonzero_median = xp.where(excludes_zeros, medians[:, 1:], 0.0)
        if dtype != self.arrays.coord_dtype:
            is_unresolved = residuals <= robust.FLOAT32_RESIDUAL_RTOL * summary.y_scale
            resolution = xp.where(exceeds_max_fraction(self.count_true(is_unresolved)), 0.0, median)
            self.requirements.require_resolution(resolution, summary.y_scale)
        previous_scale = inf if previous is None else previous
        return robust.compute_next_scale(median, nonzero_median, noise_floor, previous_scale), True

    def diagonalize(self, terms: Array, y: Array) -> tuple[Array, Array, Array]:
        """Return Σ's diagonal in any order, Vᵀ and Uᵀy, where `terms`ᵀ = UΣVᵀ in each series."""
        u, singular_values, vt = self.xp.linalg.svd(terms.mT, full_matrices=False)
        return singular_values, vt, batched_matvec(u.mT, y)
