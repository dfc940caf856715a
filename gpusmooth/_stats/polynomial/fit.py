"""Global polynomial regression: one weighted polynomial for each series."""

from functools import partial
from math import inf, nan
from typing import NamedTuple

from ..._inputs.chunk import Chunk
from ..._lib.arrays import any_true, batched_matvec
from ..._lib.typing import Array, Namespace
from ..prepare.base import compute_observed_mask
from ..spec import (
    COUNT_PER_SERIES,
    PER_POINT,
    PER_SERIES,
    PER_TARGET,
    OutputSpec,
    declare_statistic,
)
from . import chebyshev
from .chebyshev import ChebyshevBasis, concat_blocks, slice_columns

MAX_CACHED_TERMS_PER_SERIES = 4  # limits a cached basis to this multiple of the batch's size


class PolynomialArrays(NamedTuple):
    fitted: Array  # (B, N)
    mape: Array  # (B, 1): the mean absolute percentage error
    coefficients: Array  # (B, degree + 1)
    domain: Array  # (B, 2): the minimum of x, and half its range
    singular_values: Array  # (B, degree + 1), or NaN where they follow from the moments
    moments: Array  # (B, 2 × degree + 1)


class Spectrum(NamedTuple):
    singular_values: Array
    rank: Array


def _get_coordinates(chunk: Chunk, columns: tuple[Array, ...]) -> Array:
    """Return x from `columns`, with an origin that does not depend on y, which a fit discards."""
    if not columns:
        return chunk.make_default_x()
    return chunk.to_coordinates(columns[0], uses_observed_origin=False)


def _compute_domain(xp: Namespace, x: Array, skip_mask: Array | None) -> Array:
    """Return the minimum and half range of the x not in `skip_mask`, (B or 1, 2), or NaN."""
    min_x = xp.min(x if skip_mask is None else xp.where(skip_mask, inf, x), axis=1, keepdims=True)
    max_x = xp.max(x if skip_mask is None else xp.where(skip_mask, -inf, x), axis=1, keepdims=True)
    if not any_true((min_x != min_x[:1, :]) | (max_x != max_x[:1, :])):
        min_x, max_x = min_x[:1, :], max_x[:1, :]
    return xp.where(min_x <= max_x, xp.concat([min_x, 0.5 * max_x - 0.5 * min_x], axis=1), nan)


def _normalize_x(xp: Namespace, x: Array, domain: Array) -> Array:
    """Return x with `domain` mapped to -1..1, or 0 where that is not finite."""
    z = (x - domain[:, :1]) / domain[:, 1:] - 1.0
    return xp.where(is_finite, z, 0.0) if any_true(~(is_finite := xp.isfinite(z))) else z


_PER_INPUT_TERM = OutputSpec(lambda _, inputs: inputs["singular_values"].shape[-1], "float", 0.0)
_PER_TERM = OutputSpec(lambda _, arguments: arguments["degree"] + 1, "float", 0.0)


@declare_statistic(
    "polynomial_fit",
    {
        "fitted": PER_POINT,
        "mape": PER_SERIES,
        "coefficients": _PER_TERM,
        "domain": OutputSpec(2, "float"),
        "singular_values": _PER_TERM,
        "moments": OutputSpec(lambda _, arguments: 2 * arguments["degree"] + 1, "float", 0.0),
    },
    parameters={"degree": int, "series_count": int},
    is_matrix_only=True,
)
def fit_coefficients(chunk: Chunk, degree: int, series_count: int) -> PolynomialArrays:
    """Fit a polynomial of `degree`. `series_count` is that of the whole batch."""
    engine, xp = chunk.engine, chunk.engine.xp
    x_flags = engine.rows.inspect(_get_coordinates(chunk, chunk.raw_arrays.x))
    x, y, weights = x_flags.values, chunk.y.values, chunk.weights
    observed_mask, width = compute_observed_mask(chunk.y, weights, x_flags), y.shape[1]
    w = engine.arrays.full((1, width), 1.0) if weights is None else weights.values
    if observed_mask is not None:
        y, w = xp.where(observed_mask, y, 0.0), xp.where(observed_mask, w, 0.0)
    zero_weight_mask = is_zero if any_true(is_zero := w == 0.0) else None
    domain = _compute_domain(xp, x, zero_weight_mask)

    def get_block_x(columns: slice) -> Array:
        """Return normalized x, clipped so that zero-weight points cannot overflow."""
        z = _normalize_x(xp, slice_columns(x, columns), domain)
        return z if zero_weight_mask is None else xp.clip(z, -1.0, 1.0)

    # Terms that all chunks share are cached, if they are no larger than a few copies of the batch.
    is_basis_small = degree < MAX_CACHED_TERMS_PER_SERIES * series_count
    is_cached = chunk.shared.x and zero_weight_mask is None and is_basis_small
    build_basis = partial(ChebyshevBasis, engine, get_block_x, width, degree + 1, is_cached)
    basis = chunk.get_or_compute("basis", is_cached, build_basis)
    coefficients, singular_values, moments = chebyshev.solve_least_squares(basis, w, y)

    has_exclusions = zero_weight_mask is not None or any_true(y == 0.0)
    mape_mask = (w > 0.0) & (y != 0.0) if has_exclusions else None
    has_domain, fitted_blocks, error_sum = ~xp.isnan(domain[:, :1]), [], engine.arrays.scalar(0.0)
    for columns, terms in basis:
        if zero_weight_mask is not None and weights is not None:
            z = _normalize_x(xp, slice_columns(x, columns), domain)
            terms = basis.evaluate_terms(z) if any_true(abs(z) > 1.0) else terms
        fitted = batched_matvec(terms.mT, coefficients)
        relative_errors = abs(fitted / slice_columns(y, columns) - 1.0)
        if mape_mask is not None:
            relative_errors = xp.where(slice_columns(mape_mask, columns), relative_errors, 0.0)
            is_valid = has_domain
            if observed_mask is not None:
                is_valid = is_valid & slice_columns(observed_mask, columns)
            fitted = xp.where(is_valid, fitted, nan)
        fitted_blocks.append(fitted)
        error_sum = error_sum + xp.sum(relative_errors, axis=1, keepdims=True)
    mape_count: Array | float = float(width)
    if mape_mask is not None:
        mape_count = xp.astype(engine.rows.count_true(mape_mask), engine.value_dtype)
    del y, w  # frees memory for the concatenated blocks
    fitted, mape = concat_blocks(engine, fitted_blocks), 100.0 * error_sum / mape_count
    return PolynomialArrays(fitted, mape, coefficients, domain, singular_values, moments)


@declare_statistic(
    "polynomial_predict", PER_TARGET, inputs=("coefficients", "domain"), is_matrix_only=True
)
def evaluate_polynomial(chunk: Chunk, coefficients: Array, domain: Array) -> Array:
    engine, xp, at = chunk.engine, chunk.engine.xp, _get_coordinates(chunk, chunk.raw_arrays.at)

    def get_block_x(columns: slice) -> Array:
        return _normalize_x(xp, slice_columns(at, columns), domain)

    basis = ChebyshevBasis(engine, get_block_x, at.shape[1], coefficients.shape[1])
    values = concat_blocks(engine, [batched_matvec(terms.mT, coefficients) for _, terms in basis])
    return xp.where(xp.isfinite(at + domain[:, :1]), values, nan)


@declare_statistic(
    "polynomial_spectrum",
    {"singular_values": _PER_INPUT_TERM, "rank": COUNT_PER_SERIES},
    inputs=("singular_values", "moments"),
    reads_series=False,
    is_matrix_only=True,
)
def compute_spectrum(chunk: Chunk, singular_values: Array, moments: Array) -> Spectrum:
    """Compute from `moments` the `singular_values` that are NaN."""
    values = chebyshev.compute_singular_values(chunk.engine, singular_values, moments)
    return Spectrum(values, chunk.engine.rows.count_true(values > 0.0))
