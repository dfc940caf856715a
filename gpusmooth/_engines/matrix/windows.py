"""The forward and adjoint passes of the matrix engine for one predictor.

Where series share their windows, their moments are matrix products. Where they also share their
weights, the equivalent kernel is precomputed and the pass is one product. In the shapes, G is the
number of distinct matrices (1 or B). k holds kernel weights, u is (x - target) / radius, and `wy`
is w·y, (B, N).
"""

from collections.abc import Callable, Iterator
from math import inf, nan

import numpy as np

from ..._lib.arrays import batched_matvec, ceil_div, is_traced, supports_autograd, take_rows
from ..._lib.caching import cached
from ..._lib.typing import Array
from .. import tuning
from ..base import Adjoint, LocalFits, ReferenceScales, get_array_formulas
from ..formulas.local_fit import Gram, PassSpec, Triple, UnitLower
from ..geometry import Points, Span, WindowInputs
from . import search
from .blocks import BlockedMatrix, MatrixBlock, MatrixEngineBase


class KernelMatrix(BlockedMatrix):
    """The kernel weights of M targets by N sorted points."""

    def __init__(
        self,
        engine: MatrixEngineBase,
        points: Points,
        targets: Points,
        span: Span,
        pass_spec: PassSpec,
    ) -> None:
        xp = engine.xp
        self.engine, self.xp, self.pass_spec = engine, xp, pass_spec
        self.formulas = get_array_formulas(xp, pass_spec)
        self.point_count, self.target_count = points.values.shape[1], targets.values.shape[1]
        sentinel = engine.arrays.full((points.values.shape[0], 1), inf)
        self.x = xp.concat([points.values, sentinel], axis=1)
        self.valid_mask = targets.values < inf
        self.has_padding = engine.rows.may_have_true(lambda: ~self.valid_mask)
        self.targets = xp.where(self.valid_mask, targets.values, 0.0)
        self.uniform_mask = None  # or the mask of the uniform windows, if there are any
        if span.is_fixed:
            self.radius = xp.broadcast_to(span.values, (span.values.shape[0], self.target_count))
        else:
            point_count = xp.astype(points.point_count, engine.coord_dtype)
            k = self.formulas.clamp_neighbor_count(span.values, point_count, 1.0)
            integer_k = xp.astype(k, engine.index_dtype)
            radius = search.find_kth_distance(engine, self.x, self.targets, integer_k, pass_spec)
            self.radius = radius * self.formulas.compute_radius_factor(span.values, k)
            is_uniform = self.radius == 0.0
            if targets is not points:
                k_one = engine.arrays.scalar(1)
                distance = search.find_kth_distance(engine, self.x, self.targets, k_one, pass_spec)
                is_uniform = self.formulas.is_uniform_window(distance, self.radius)
            self.uniform_mask = is_uniform if engine.rows.any_true(is_uniform) else None
        self.matrix_count = max(self.x.shape[0], self.targets.shape[0], self.radius.shape[0])
        self.is_traced = is_traced(self.radius)
        super().__init__(engine, self.matrix_count, self._plan_blocks())

    def _plan_blocks(self) -> list[MatrixBlock]:
        """Split the matrix into row blocks that omit most of their zero columns."""
        xp, engine, m, n = self.xp, self.engine, self.target_count, self.point_count
        if self.matrix_count * m * n <= tuning.MAX_ENTRIES_WITHOUT_SEARCH:
            return [MatrixBlock(slice(0, m), slice(0, n))]
        if self.is_traced:
            column_ranges = [(0, n)] * ceil_div(m, search.TARGETS_PER_GROUP)
        else:
            extent = self.radius * self.formulas.SUPPORT_RADIUS
            lo_x = xp.where(self.valid_mask, self.targets - extent, inf)
            right_edge = self.targets + self.formulas.get_right_extent(extent)
            hi_x = xp.where(self.valid_mask, right_edge, -inf)
            column_ranges = search.find_column_ranges(engine, self.x, lo_x, hi_x)
        margin = 40 if xp is np else max(40, 1024 // self.matrix_count)
        max_entries = engine.block_entries // self.matrix_count
        return search.plan_blocks(engine, column_ranges, m, max_entries, margin)

    def _compute_weights(
        self, offset: Array, select_targets: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Return k and u at `offset`. `select_targets` aligns a (G, M) array with `offset`."""
        radius = select_targets(self.radius)
        if self.xp is not np and supports_autograd(offset):  # inf padding would give NaN gradients
            cutoff = 2.0 * self.formulas.SUPPORT_RADIUS * radius
            offset = self.xp.where((abs(offset) > cutoff) & (cutoff > 0.0), cutoff, offset)
            offset = self.xp.where(offset < inf, offset, 1.0)
        if self.uniform_mask is not None:
            is_uniform = select_targets(self.uniform_mask)
            return self.formulas.compute_window_weight(offset, radius, is_uniform)
        u = offset / radius
        weight = self.formulas.compute_kernel_weight(u)
        return weight, self.xp.where(weight > 0.0, u, 0.0)

    def compute_kernel_block(self, block: MatrixBlock) -> tuple[Array, Array]:
        """Return k and u for `block`, each (G, rows, columns)."""
        offset = self.x[:, None, block.columns] - self.targets[:, block.rows, None]
        return self._compute_weights(offset, lambda values: values[:, block.rows, None])

    def solve_reorthogonalized(
        self, k: Array, u: Array, w: Array, derivative: int
    ) -> tuple[Triple, UnitLower, Array]:
        """Return the equivalent kernel's coefficients, their basis, and Σ k·w, along the last axis.

        This is accurate for any window, because it sums twice: the second time on the basis that
        orthogonalizes the first Gram matrix.
        """
        xp, formulas, q = self.xp, self.formulas, k * w

        def compute_gram(p1: Array, p2: Array) -> Gram:
            q1 = q * p1
            g00, g01, g11 = xp.sum(q, axis=-1), xp.sum(q1, axis=-1), xp.sum(q1 * p1, axis=-1)
            g02 = g12 = g22 = g00
            if formulas.HAS_QUADRATIC_TERM:
                q2 = q * p2
                g02, g12, g22 = (xp.sum(term, axis=-1) for term in (q2, q2 * p1, q2 * p2))
            return Gram(*(g[..., None] for g in (g00, g01, g02, g11, g12, g22)))

        monomial_gram = compute_gram(u, u * u)
        basis = formulas.factorize_gram(monomial_gram, monomial_gram).lower
        gram = compute_gram(*formulas.evaluate_basis(u, basis))
        factors = formulas.factorize_gram(gram, monomial_gram)
        rhs = formulas.to_orthogonal_basis(formulas.make_derivative_vector(derivative), basis)
        return formulas.solve_ldl(factors, rhs), basis, monomial_gram.g00

    def compute_equivalent_kernel(
        self, k: Array, u: Array, w: Array, derivative: int
    ) -> tuple[Array, Array]:
        """Return l / w along the last axis, and the influence, which is NaN if Σ k·w is 0."""
        formulas = self.formulas
        c, basis, w_sum = self.solve_reorthogonalized(k, u, w, derivative)
        influence = self.xp.where(w_sum > 0.0, formulas.to_monomial_basis(c, basis)[0], nan)
        return k * formulas.dot(c, (1.0, *formulas.evaluate_basis(u, basis))), influence[..., 0]

    def _smooth_by_rows(
        self, w: Array, wy: Array, derivative: int, is_variance: bool
    ) -> tuple[Array, Array]:
        """Return the values and influences from one product with the equivalent kernel's matrix."""
        xp = self.xp

        def build_block(block: MatrixBlock) -> tuple[Array, Array]:
            k, u = self.compute_kernel_block(block)
            block_w = w[:, None, block.columns]
            smoother, influence = self.compute_equivalent_kernel(k, u, block_w, derivative)
            return smoother * smoother if is_variance else smoother, influence

        values, influences = [], []
        copy_count = w.shape[0] if self.matrix_count == 1 else 1
        cache_key = derivative, is_variance
        for block, (smoother, influence) in self._map_blocks(cache_key, w, copy_count, build_block):
            values.append(batched_matvec(smoother, wy[:, block.columns]))
            influences.append(influence)
        value, influence = xp.concat(values, axis=1), xp.concat(influences, axis=1)
        is_empty = xp.isnan(influence)
        if self.engine.rows.may_have_true(lambda: is_empty):
            value = xp.where(is_empty, nan, value)
        return value, influence

    def _smooth_by_moments(
        self, w: Array, wy: Array, derivative: int, is_variance: bool
    ) -> tuple[Array, Array]:
        """Return the values and influences from products with K·uᵖ and a solve for each target."""
        xp, engine, degree = self.xp, self.engine, self.pass_spec.degree
        formulas = self.formulas
        if is_variance:
            formulas = get_array_formulas(xp, self.pass_spec._replace(is_variance=True))
        power_count = 2 * degree + 1

        def build_block(block: MatrixBlock) -> Array:
            k, u = self.compute_kernel_block(block)
            powers = [k]
            for _ in range(power_count - 1):
                powers.append(powers[-1] * u)
            return xp.concat(powers, axis=1) if power_count > 1 else k

        w_parts: list[Array] = []
        y_parts: list[Array] = []
        for block, powers in self._map_blocks("powers", None, power_count, build_block):
            row_count = block.rows.stop - block.rows.start
            y_powers = powers[:, : (degree + 1) * row_count, :]
            if is_variance:
                y_powers = powers * xp.concat([powers[:, :row_count, :]] * power_count, axis=1)
            for parts, matrix, values in ((w_parts, powers, w), (y_parts, y_powers, wy)):
                sums = batched_matvec(matrix, values[:, block.columns])
                parts.append(xp.reshape(sums, (sums.shape[0], -1, row_count)))

        def make_gram(parts: list[Array]) -> Gram:
            moments = xp.concat(parts, axis=2) if len(parts) > 1 else parts[0]
            sums = [moments[:, p, :] for p in range(moments.shape[1])]
            return formulas.make_hankel_gram(*(sums + sums[:1] * 4)[:5])  # padding is never read

        gram, y_moments = make_gram(w_parts), make_gram(y_parts)
        factors = formulas.factorize_gram(gram, gram)
        c = formulas.solve_ldl(factors, formulas.make_derivative_vector(derivative))
        value, influence = formulas.compute_estimate(c, y_moments, gram.g00), c[0]
        refit_mask = ~formulas.is_well_conditioned(gram, factors)
        if engine.rows.may_have_true(lambda: refit_mask):
            refit_mask = refit_mask & self.valid_mask & (gram.g00 > 0.0)
            refit_mask = refit_mask & ~formulas.has_single_x(gram, factors)
            if engine.requirements.needs_reorthogonalization(refit_mask):
                refit_mask = xp.broadcast_to(refit_mask, value.shape)
                refit_results = self._refit_windows(refit_mask, w, wy, derivative, is_variance)
                value = xp.where(refit_mask, refit_results[0, ...], value)
                influence = xp.where(refit_mask, refit_results[1, ...], influence)
        return value, influence

    @cached
    def _first_columns(self) -> Array:
        """The first column of each target's block, (M,)."""
        arrays = self.engine.arrays
        starts = [b.columns.start for b in self.blocks for _ in range(b.rows.start, b.rows.stop)]
        return self.xp.asarray(starts, dtype=arrays.index_dtype, device=arrays.device)

    def _refit_windows(
        self, mask: Array, w: Array, wy: Array, derivative: int, is_variance: bool
    ) -> Array:
        """Return reorthogonalized values and influences, (2, B, M), with NaN outside `mask`."""
        xp, engine = self.xp, self.engine
        (flat_indices,) = xp.nonzero(xp.reshape(mask, (-1,)))
        width = max(columns.stop - columns.start for _, columns in self.blocks)

        def refit_at_indices(indices: Array) -> Array:
            engine.cancellation.raise_if_cancelled()
            series_index = (indices // self.target_count)[:, None]
            target_index = (indices % self.target_count)[:, None]

            def gather_columns(array: Array, columns: Array = target_index) -> Array:
                index = columns + series_index * (array.shape[1] if array.shape[0] > 1 else 0)
                return take_rows(xp, xp.reshape(array, (1, -1)), index)

            columns = gather_columns(self._first_columns[None, :]) + engine.arrays.arange(width)
            is_in_range = columns < self.point_count
            x = gather_columns(self.x, xp.where(is_in_range, columns, self.point_count))
            k, u = self._compute_weights(x - gather_columns(self.targets), gather_columns)
            columns = xp.where(is_in_range, columns, 0)
            window_w = gather_columns(w, columns)
            smoother, influence = self.compute_equivalent_kernel(k, u, window_w, derivative)
            terms = (smoother * smoother if is_variance else smoother) * gather_columns(wy, columns)
            return xp.stack([xp.sum(terms, axis=1), influence])

        step, refit_count = max(1, engine.block_entries // width), flat_indices.shape[0]
        starts = range(0, refit_count, step)
        parts = [refit_at_indices(flat_indices[i : min(i + step, refit_count)]) for i in starts]
        flat_results = engine.rows.expand(xp.concat(parts, axis=1), xp.reshape(mask, (1, -1)))
        return xp.reshape(flat_results, (2, *mask.shape))

    def _run_pass(
        self, w: Array, y: Array, derivative: int, is_variance: bool
    ) -> tuple[Array, Array]:
        """Return the values, or the variances if `is_variance`, and the influences."""
        is_shared = self.matrix_count == 1 and w.shape[0] == 1
        has_many_series = y.shape[0] >= tuning.MIN_SERIES_FOR_SMOOTHER_ROWS
        if (is_shared and has_many_series) or self.is_traced or is_traced(w):
            value, influence = self._smooth_by_rows(w, w * y, derivative, is_variance)
        else:
            value, influence = self._smooth_by_moments(w, w * y, derivative, is_variance)
        if self.has_padding:
            value = self.xp.where(self.valid_mask, value, 0.0)
            influence = self.xp.where(self.valid_mask, influence, 0.0)
        return value, influence

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        return self._run_pass(w, y, derivative, False)

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        return self._run_pass(w, variances, derivative, True)[0]

    def make_adjoint(self, inputs: WindowInputs) -> Adjoint:
        return MatrixAdjoint(self, inputs)


def _evaluate_polynomials(terms: list[Array], rows: slice, u: Array) -> Array:
    """Evaluate the polynomials of the targets `rows`, with coefficients `terms`, at `u`."""
    value = terms[-1][:, rows, None]
    for term in reversed(terms[:-1]):
        value = value * u + term[:, rows, None]
    return value


class MatrixAdjoint(Adjoint):
    """The adjoint pass, as products with the transposes of the matrix's blocks."""

    windows: KernelMatrix

    def _split_block(self, block: MatrixBlock, batch_size: int) -> Iterator[MatrixBlock]:
        """Yield parts of `block` that fit in `block_entries` with `batch_size` copies."""
        rows, columns = block
        row_entries = batch_size * (columns.stop - columns.start)
        step = self.windows.engine.block_entries // row_entries or 1
        for start in range(rows.start, rows.stop, step):
            self.engine.cancellation.raise_if_cancelled()
            yield MatrixBlock(slice(start, min(start + step, rows.stop)), columns)

    def compute_kernel_coefficients(self, w: Array, derivative: int) -> list[Array]:
        matrix, batch_size = self.windows, max(len(w), self.windows.matrix_count)
        terms = self.engine.xp.zeros((self.pass_spec.degree + 1, batch_size, matrix.target_count))
        for block in matrix.blocks:
            for part in self._split_block(block, batch_size):
                k, u = matrix.compute_kernel_block(part)
                part_w = w[:, None, part.columns]
                c, basis, _ = matrix.solve_reorthogonalized(k, u, part_w, derivative)
                coefficients = matrix.formulas.to_monomial_basis(c, basis)
                for term, coefficient in zip(terms, coefficients, strict=False):
                    term[:, part.rows] = coefficient[..., 0]
        return list(terms)

    def sum_over_targets(
        self,
        fits: LocalFits,
        cotangents: Array,
        direct_cotangents: Array | None,
        y: Array,
        needs_grad_w: bool,
    ) -> tuple[Array, Array]:
        matrix, xp, batch_size = self.windows, self.engine.xp, len(cotangents)
        grad_y, grad_w = xp.zeros((2, batch_size, matrix.point_count))
        # The coefficients of cotangent·c, and of cotangent·c·β.
        kernel_terms = [cotangents * term for term in fits.kernel_coefficients]
        fit_terms = xp.zeros((2 * self.pass_spec.degree + 1, batch_size, matrix.target_count))
        for p, kernel_term in enumerate(kernel_terms):
            for q, term in enumerate(fits.fit_coefficients):
                fit_terms[p + q] += kernel_term * term

        for block in matrix.blocks:
            self.engine.cancellation.raise_if_cancelled()
            (rows, columns), (k_power, u) = block, matrix.compute_kernel_block(block)
            for p, term in enumerate(fit_terms):
                if p < len(kernel_terms):
                    grad_y[:, columns] += batched_matvec(k_power.mT, kernel_terms[p][:, rows])
                if needs_grad_w:
                    grad_w[:, columns] -= batched_matvec(k_power.mT, term[:, rows])
                k_power = k_power * u
        grad_w += grad_y * y

        any_true = self.engine.rows.any_true
        for block in matrix.blocks:
            if direct_cotangents is None or not any_true(direct_cotangents[:, block.rows] != 0.0):
                continue
            for part in self._split_block(block, batch_size):
                (rows, columns), (k, u) = part, matrix.compute_kernel_block(part)
                c = _evaluate_polynomials(fits.kernel_coefficients, rows, u)
                beta = _evaluate_polynomials(fits.fit_coefficients, rows, u)
                contribution = k * direct_cotangents[:, rows, None] * c
                grad_y[:, columns] += xp.sum(contribution, axis=1)
                grad_w[:, columns] += xp.sum(contribution * (y[:, None, columns] - beta), axis=1)
        return grad_y, grad_w
