"""The matrix engine's pass for several predictors, where the points cannot be sorted.

In the shapes, G is the number of distinct matrices (1 or B), and `rows` the targets in a block.
"""

from math import inf

from ..._lib.arrays import batched_matvec
from ..._lib.typing import Array, Namespace
from ..base import ReferenceScales, get_array_formulas
from ..formulas import elimination
from ..formulas.elimination import MOMENT_ERROR_ULPS
from ..formulas.local_fit import PassSpec
from ..specialize import bind_to_library
from ..surface import PointCloud, make_monomial_table
from .blocks import BlockedMatrix, MatrixBlock, MatrixEngineBase


def _replace_unobserved_x(xp: Namespace, x: Array, observed_mask: Array) -> Array:
    """Replace `x` by its minimum where no series is observed, as a fill value would dominate."""
    is_used = observed_mask if x.shape[0] > 1 else xp.any(observed_mask, axis=0, keepdims=True)
    min_x = xp.min(xp.where(is_used, x, inf), axis=1, keepdims=True)
    return xp.where(is_used, x, xp.where(min_x < inf, min_x, 0.0))


class SurfaceMatrix(BlockedMatrix):
    """The kernel weights of M targets by all N points. Surfaces have no derivatives."""

    def __init__(self, engine: MatrixEngineBase, cloud: PointCloud, pass_spec: PassSpec) -> None:
        xp, observed, span = engine.xp, cloud.observed_mask, cloud.span
        x = [_replace_unobserved_x(xp, column, observed) for column in cloud.x]
        self.x, self.targets, self.predictor_scales = x, cloud.targets or x, cloud.predictor_scales
        self.span, self.radius_factor = span, cloud.radius_factor
        self.formulas = get_array_formulas(xp, pass_spec)
        self.solver = bind_to_library(elimination, xp)
        self.monomial_table = make_monomial_table(len(x), pass_spec.degree)
        self.monomial_count = len(self.monomial_table.factor_indices)
        self.x_row_count = max(array.shape[0] for array in (*x, *self.targets))
        row_counts = (array.shape[0] for array in (*self.predictor_scales, observed, span.values))
        self.matrix_count = max(self.x_row_count, *row_counts)
        n, m = x[0].shape[1], self.targets[0].shape[1]
        values_per_entry = max(8 * self.matrix_count, self.x_row_count * self.monomial_count)
        step = max(1, 16 * engine.block_entries // (n * values_per_entry))
        blocks = [MatrixBlock(slice(i, min(i + step, m)), slice(0, n)) for i in range(0, m, step)]
        super().__init__(engine, self.matrix_count, blocks)
        # The fit does not depend on the terms' units, so series that share x can share the terms.
        extents = (xp.max(abs(column - column[:, :1]), axis=1, keepdims=True) for column in x)
        self.offset_scales = [xp.where(extent > 0.0, extent, 1.0) for extent in extents]
        self.missing_distance = xp.where(observed, engine.arrays.scalar(0.0), inf)
        self._radius_cache: dict[int, tuple[Array, Array]] = {}

    def _get_radii(self, block: MatrixBlock, distance: Array) -> tuple[Array, Array]:
        """Return the radii and the uniform mask of `block`, which are cached for later passes."""
        if block.rows.start in self._radius_cache:
            return self._radius_cache[block.rows.start]
        engine, xp, n = self.engine, self.engine.xp, distance.shape[2]
        radius, min_distance = self.span.values[:, :, None], engine.arrays.full((1, 1, 1), 0.0)
        if not self.span.is_fixed:
            batch_shape = self.matrix_count, distance.shape[1]
            ranks = 2 * (xp.astype(radius, engine.index_dtype) - 1) * engine.arrays.arange(2)
            min_and_kth = engine.rows.select_ranks(
                xp.reshape(xp.broadcast_to(distance, (*batch_shape, n)), (-1, n)),
                engine.arrays.scalar(n),
                xp.reshape(xp.broadcast_to(ranks, (*batch_shape, 2)), (-1, 2)),
            )
            min_and_kth = xp.reshape(min_and_kth, (*batch_shape, 2))
            min_distance = min_and_kth[:, :, :1]
            radius = min_and_kth[:, :, 1:] * self.radius_factor[:, :, None]
        is_uniform = self.formulas.is_uniform_window(min_distance, radius)
        self._radius_cache[block.rows.start] = radius, is_uniform
        return radius, is_uniform

    def _compute_kernel_block(self, block: MatrixBlock) -> tuple[Array, list[Array]]:
        """Return the weights, (G, rows, N), and each predictor's offsets, (1 or G, rows, N)."""
        xp, formulas = self.engine.xp, self.formulas
        offsets, square_sum = [], self.missing_distance[:, None, :]
        for x, target, offset_scale, predictor_scale in zip(
            self.x, self.targets, self.offset_scales, self.predictor_scales, strict=True
        ):
            offsets.append((x[:, None, :] - target[:, block.rows, None]) / offset_scale[:, :, None])
            squared_ratio = (offset_scale / predictor_scale) ** 2
            square_sum = square_sum + offsets[-1] * offsets[-1] * squared_ratio[:, :, None]
        distance = xp.sqrt(square_sum)
        radius, is_uniform = self._get_radii(block, distance)
        if self.engine.rows.may_have_true(lambda: is_uniform):
            weight = formulas.compute_window_weight(distance, radius, is_uniform)[0]
        else:
            weight = formulas.compute_kernel_weight(distance / radius)
        return weight, list(xp.broadcast_arrays(*offsets))

    def _compute_monomials(self, offsets: list[Array]) -> list[Array]:
        monomials = [self.engine.xp.ones_like(offsets[0]), *offsets][: self.monomial_count]
        for a, b in self.monomial_table.factor_indices[len(monomials) :]:
            monomials.append(monomials[a] * monomials[b])
        return monomials

    def _build_block(self, block: MatrixBlock) -> tuple[Array, Array]:
        """Return the weights, (G, rows, N), and the monomials, (1 or G, rows, monomials, N)."""
        xp, (weight, offsets) = self.engine.xp, self._compute_kernel_block(block)
        terms = xp.stack(self._compute_monomials(offsets), axis=1 if self.matrix_count == 1 else 2)
        if self.matrix_count == 1:  # weighted, (1, monomials × rows, N), so a pass is one product
            return weight, xp.reshape(terms * weight[:, None, :, :], (1, -1, weight.shape[2]))
        return weight, terms

    def _square_kernel(self, weight: Array, terms: Array) -> tuple[Array, Array]:
        """Return the results of `_build_block` with K² instead of K."""
        xp = self.engine.xp
        if self.matrix_count == 1:
            return weight, xp.reshape(xp.reshape(terms, (-1, *weight.shape)) * weight, terms.shape)
        return weight * weight, terms

    def _compute_moments(self, weight: Array, terms: Array, values: Array, count: int) -> Array:
        """Return Σ K · `values` · each of the first `count` monomials, (B, count, rows)."""
        xp, (row_count, n) = self.engine.xp, weight.shape[1:]
        if self.matrix_count == 1:
            sums = batched_matvec(terms[:, : count * row_count, :], values)
            return xp.reshape(sums, (-1, count, row_count))
        products = xp.reshape(weight * values[:, None, :], (terms.shape[0], -1, row_count, n))
        sums = xp.permute_dims(products, (0, 2, 1, 3)) @ terms[:, :, :count, :].mT
        return xp.reshape(xp.permute_dims(sums, (0, 2, 3, 1)), (-1, count, row_count))

    def _solve_intercept_row(self, moments: tuple[Array, ...]) -> list[Array]:
        """Return the first row of the inverse Gram matrix, from the monomials' `moments`."""
        size, _, indices = self.monomial_table
        moment_rtol = MOMENT_ERROR_ULPS * float(self.engine.xp.finfo(self.engine.value_dtype).eps)
        gram, row = [moments[0]] * size**2, [moments[0]] * size  # placeholders for the solve
        self.solver.solve_intercept_row(moments, indices, size, moment_rtol, gram, row)
        return row

    def _run_pass(self, w: Array, y: Array, is_variance: bool) -> tuple[list[Array], list[Array]]:
        """Return the values and the influences, as lists to concatenate along the targets."""
        xp, solver, (size, _, indices) = self.engine.xp, self.solver, self.monomial_table
        wy, values, influences, moment_queue = w * y, [], [], []
        copy_count = 1 + self.monomial_count * self.x_row_count // self.matrix_count
        for block, arrays in self._map_blocks(None, None, copy_count, self._build_block):
            y_arrays = self._square_kernel(*arrays) if is_variance else arrays
            y_count = self.monomial_count if is_variance else size
            y_moments = self._compute_moments(*y_arrays, wy, y_count)
            moment_queue.append((self._compute_moments(*arrays, w, self.monomial_count), y_moments))
            entry_count = len(moment_queue) * y_moments.shape[0] * y_moments.shape[2]
            if 8 * entry_count < self.engine.block_entries and block is not self.blocks[-1]:
                continue  # solve several small blocks together
            w_sums, y_sums = (
                xp.unstack(xp.concat(parts, axis=2), axis=1)
                for parts in zip(*moment_queue, strict=True)
            )
            row = self._solve_intercept_row(w_sums)
            if is_variance:
                values.append(solver.compute_fitted_variance(row, y_sums, indices, size, w_sums[0]))
            else:
                values.append(solver.compute_fitted_value(row, y_sums, size, w_sums[0]))
            influences.append(row[0])
            moment_queue.clear()
        return values, influences

    def smooth(
        self,
        w: Array,
        y: Array,
        scales: ReferenceScales,
        derivative: int = 0,
        needs_influence: bool = False,
    ) -> tuple[Array, Array]:
        assert not derivative
        xp, (values, influences) = self.engine.xp, self._run_pass(w, y, False)
        if not needs_influence:
            return xp.concat(values, axis=1), self.engine.arrays.full((0, 1), 0.0)
        return xp.concat(values, axis=1), xp.concat(influences, axis=1)

    def compute_variance(self, w: Array, variances: Array, derivative: int = 0) -> Array:
        assert not derivative
        return self.engine.xp.concat(self._run_pass(w, variances, True)[0], axis=1)

    def compute_smoother_matrix(self, w: Array) -> Array:
        """Return the matrix, (B, M, N), whose product with y is the fit under the weights `w`."""
        xp, term_count, row_blocks = self.engine.xp, self.monomial_table.term_count, []
        for block in self.blocks:
            self.engine.cancellation.raise_if_cancelled()
            k, offsets = self._compute_kernel_block(block)
            weight, monomials = k * w[:, None, :], self._compute_monomials(offsets)
            moments = tuple(xp.sum(weight * term, axis=2, keepdims=True) for term in monomials)
            row = self._solve_intercept_row(moments)
            polynomial = self.solver.compute_fitted_value(row, monomials, term_count, moments[0])
            row_blocks.append(weight * polynomial)
        return xp.concat(row_blocks, axis=1)
