"""Global weighted least squares on Chebyshev polynomials, in array code.

A block of terms is (rows, terms, N), with one row if all series share it. The weights `w` and `y`
are (B or 1, N), coefficients are (B, terms), and moments are (B or 1, 2 × terms - 1).
"""

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Protocol, cast

from ..._engines import tuning
from ..._engines.base import Engine
from ..._lib.arrays import any_true, batched_matvec, is_traced
from ..._lib.typing import Array

MIN_CONDITION_FOR_REFINEMENT, MIN_CONDITION_FOR_SVD = 1e3, 1e7  # of the normal equations
MIN_BLOCK_COUNT = 32  # of a long series, unless the blocks would be too narrow to be fast
RIDGE = 1e-13  # keeps `inv` from raising on a singular series, and is corrected for


class _BlockedEngine(Protocol):
    block_entries: int  # the matrix engine's limit on the entries of one temporary array


def slice_columns(array: Array, columns: slice) -> Array:
    return array if columns.stop - columns.start == array.shape[1] else array[:, columns]


def split_into_blocks(engine: Engine, width: int) -> list[slice]:
    """Return the column ranges in which a series of `width` points is processed."""
    max_width = cast(_BlockedEngine, engine).block_entries // tuning.POLYNOMIAL_ENTRIES_PER_POINT
    block_width = min(max(width // MIN_BLOCK_COUNT, max_width // 4), max_width)
    step = width if width <= max_width else block_width
    return [slice(i, min(i + step, width)) for i in range(0, width, step)]


def concat_blocks(engine: Engine, blocks: list[Array], axis: int = 1) -> Array:
    return blocks[0] if len(blocks) == 1 else engine.xp.concat(blocks, axis=axis)


class ChebyshevBasis:
    """T0 ... T(term_count - 1) at `width` points, in blocks of columns.

    `get_block_x` returns a block's x, from -1 to 1. Unless there is one block or `is_cached`, the
    blocks are rebuilt on each iteration, so a long series needs no memory for its terms.
    """

    def __init__(
        self,
        engine: Engine,
        get_block_x: Callable[[slice], Array],
        width: int,
        term_count: int,
        is_cached: bool = False,
    ) -> None:
        self.engine, self.get_block_x, self.term_count = engine, get_block_x, term_count
        self.block_slices = split_into_blocks(engine, width)
        is_cached = is_cached or len(self.block_slices) == 1
        self._cached_blocks = list(self._build_blocks()) if is_cached else None

    def _build_blocks(self) -> Iterator[tuple[slice, Array]]:
        for columns in self.block_slices:
            self.engine.cancellation.raise_if_cancelled()
            yield columns, self.evaluate_terms(self.get_block_x(columns))

    def evaluate_terms(self, z: Array) -> Array:
        polynomials, doubled_z = [self.engine.xp.ones_like(z), z], 2.0 * z
        while len(polynomials) < self.term_count:
            polynomials.append(doubled_z * polynomials[-1] - polynomials[-2])
        return self.engine.xp.stack(polynomials[: self.term_count], axis=1)

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        """Yield each block's columns and terms."""
        return iter(self._cached_blocks or self._build_blocks())


def _diagonalize_blocks(
    engine: Engine, weighted_blocks: Iterator[tuple[Array, Array]], is_blocked: bool
) -> list[Array]:
    """Return Σ, Vᵀ and Uᵀy of the SVD of all blocks, after reducing each to ΣVᵀ and Uᵀy."""
    if not is_blocked:
        return list(engine.rows.diagonalize(*next(weighted_blocks)))
    block_svds = [engine.rows.diagonalize(*block) for block in weighted_blocks]
    reduced_blocks = [(sigmas[:, :, None] * vectors).mT for sigmas, vectors, _ in block_svds]
    y = concat_blocks(engine, [projected_y for _, _, projected_y in block_svds])
    return list(engine.rows.diagonalize(concat_blocks(engine, reduced_blocks, 2), y))


def solve_by_svd(
    basis: ChebyshevBasis, w: Array, y: Array, rows: Array | None = None
) -> tuple[Array, Array]:
    """Return the minimum-norm coefficients and the singular values of the series in `rows`.

    `rows=None` selects all series. Each term has one singular value, which is 0 if it is at the
    level of rounding error.
    """
    engine, xp = basis.engine, basis.engine.xp

    def select_rows(array: Array) -> Array:
        return array if rows is None or array.shape[0] == 1 else xp.take(array, rows, axis=0)

    max_weight = select_rows(xp.max(w, axis=1, keepdims=True))
    weight_scale = xp.sqrt(xp.where(max_weight > 0.0, max_weight, 1.0))

    def iterate_blocks() -> Iterator[tuple[Array, Array]]:
        for columns, terms in basis:
            sqrt_weights = xp.sqrt(select_rows(slice_columns(w, columns))) / weight_scale
            weighted_y = sqrt_weights * select_rows(slice_columns(y, columns))
            yield select_rows(terms) * sqrt_weights[:, None, :], weighted_y

    is_blocked = len(basis.block_slices) > 1
    sigmas, right_vectors, projected_y = _diagonalize_blocks(engine, iterate_blocks(), is_blocked)
    point_count = xp.astype(select_rows(engine.rows.count_true(w > 0.0)), engine.value_dtype)
    max_dimension = xp.where(point_count > basis.term_count, point_count, float(basis.term_count))
    max_sigma = xp.max(sigmas, axis=1, keepdims=True)
    is_nonzero = sigmas > max_dimension * float(xp.finfo(engine.value_dtype).eps) * max_sigma
    coefficients = batched_matvec(right_vectors.mT, projected_y / xp.where(is_nonzero, sigmas, inf))
    padding = engine.arrays.full((sigmas.shape[0], basis.term_count - sigmas.shape[1]), 0.0)
    sigmas = xp.where(is_nonzero, sigmas * weight_scale, 0.0)
    return coefficients, xp.concat([sigmas, padding], axis=1)


def _build_gram(engine: Engine, moments: Array) -> Array:
    """Return the normal matrices from Σ w·T0 ... Σ w·T2d, since 2·Ta·Tb = T(a+b) + T|a-b|."""
    xp, term_count = engine.xp, moments.shape[1] // 2 + 1
    a = engine.arrays.arange(term_count)
    t_sum, t_diff = (
        xp.take(moments, xp.reshape(i, (-1,)), axis=1) for i in (a + a.T, abs(a - a.T))
    )
    return 0.5 * xp.reshape(t_sum + t_diff, (-1, term_count, term_count))


def _compute_moments(basis: ChebyshevBasis, w: Array, y: Array) -> tuple[Array, Array]:
    """Return Σ w·T0 ... Σ w·T2d and Σ w·y·T0 ... Σ w·y·Td. T(d+a) is 2·Td·Ta - T(d-a)."""
    xp, block_moments = basis.engine.xp, []
    for columns, terms in basis:
        weights = slice_columns(w, columns)
        weighted_arrays = weights, weights * terms[:, -1, :], weights * slice_columns(y, columns)
        block_moments.append([batched_matvec(terms, array) for array in weighted_arrays])
    summands = zip(*block_moments, strict=True)
    low_moments, cross_moments, y_moments = (sum(rest, first) for first, *rest in summands)
    high_moments = 2.0 * cross_moments - xp.flip(low_moments, axis=1)
    return xp.concat([low_moments[:, :-1], high_moments], axis=1), y_moments


def _compute_residual_moments(
    basis: ChebyshevBasis, w: Array, y: Array, coefficients: Array
) -> Array:
    """Return Σ w·r·T0 ... Σ w·r·Td, where r are the residuals under `coefficients`."""
    block_moments = []
    for columns, terms in basis:
        residuals = slice_columns(y, columns) - batched_matvec(terms.mT, coefficients)
        block_moments.append(batched_matvec(terms, slice_columns(w, columns) * residuals))
    return sum(block_moments[1:], block_moments[0])


def solve_least_squares(basis: ChebyshevBasis, w: Array, y: Array) -> tuple[Array, Array, Array]:
    """Return the coefficients of the fit, its singular values and its moments.

    Matrix products give every series' normal equations, at a fraction of the cost of an SVD for
    each. Series that need no SVD have NaN for singular values; see `compute_singular_values`.
    """
    engine, xp, term_count = basis.engine, basis.engine.xp, basis.term_count
    moments, y_moments = _compute_moments(basis, w, y)
    if is_traced(w) or engine.coord_eps:
        return *solve_by_svd(basis, w, y), moments
    trace_bound = term_count * xp.where(moments[:, :1] > 0.0, moments[:, :1], 1.0)
    ridge = RIDGE * xp.eye(term_count, dtype=engine.value_dtype, device=engine.arrays.device)
    inverse_gram = xp.linalg.inv(_build_gram(engine, moments / trace_bound) + ridge)
    condition_estimate = xp.max(abs(inverse_gram), axis=(1, 2))
    coefficients = batched_matvec(inverse_gram, y_moments / trace_bound)
    if any_true(condition_estimate > MIN_CONDITION_FOR_REFINEMENT):
        residual_moments = _compute_residual_moments(basis, w, y, coefficients)
        coefficients = coefficients + batched_matvec(inverse_gram, residual_moments / trace_bound)
    else:
        coefficients = coefficients + RIDGE * batched_matvec(inverse_gram, coefficients)
    needs_svd = ~(condition_estimate < MIN_CONDITION_FOR_SVD)
    if not any_true(needs_svd):
        return coefficients, engine.arrays.full((1, term_count), nan), moments
    if needs_svd.shape[0] == 1:
        return *solve_by_svd(basis, w, y), moments
    (rows,) = xp.nonzero(needs_svd)
    solution = solve_by_svd(basis, w, y, rows)
    svd_coefficients, sigmas = (engine.rows.expand(a.T, needs_svd[None, :]).T for a in solution)
    return xp.where(needs_svd[:, None], svd_coefficients, coefficients), sigmas, moments


def compute_singular_values(engine: Engine, singular_values: Array, moments: Array) -> Array:
    """Return `singular_values` in descending order, with NaN filled in from the normal matrices."""
    xp = engine.xp
    total_weight = xp.where(moments[:, :1] > 0.0, moments[:, :1], 1.0)
    gram = _build_gram(engine, moments / total_weight)  # well conditioned in the rows with NaN
    lambdas, _, _ = engine.rows.diagonalize(gram, gram[:, 0, :])
    sigmas = xp.where(xp.isnan(singular_values), xp.sqrt(lambdas * total_weight), singular_values)
    return -xp.sort(-sigmas, axis=1)
