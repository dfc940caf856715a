"""The description of a surface for an engine: its points, and the terms of its polynomial."""

import functools
import itertools
from typing import NamedTuple

from .._lib.typing import Array
from .formulas.local_fit import PassSpec
from .geometry import Span

MAX_TERMS = 36  # of the local polynomial; the cost of the solve is cubic in this


def slice_rows(array: Array, rows: slice) -> Array:
    """Return `array[rows]`, or `array` itself if its single row serves all series."""
    return array if array.shape[0] == 1 else array[rows, :]


class PointCloud(NamedTuple):
    """Unordered points. Each list has an array for each predictor, with 1 or B rows."""

    x: list[Array]  # (rows, N), undefined outside `observed_mask`
    observed_mask: Array  # (rows, N)
    point_count: Array  # (rows, 1): of the observed points
    targets: list[Array]  # (rows, M) and finite; empty if the targets are the points
    predictor_scales: list[Array]  # (rows, 1): the divisors of the predictors in a distance
    is_normalized: bool  # if false, `predictor_scales` are all 1
    span: Span  # with a neighbor count of at most the point count
    radius_factor: Array  # (rows, 1): the radius / the distance to the farthest neighbor

    def select_rows(self, rows: slice) -> "PointCloud":
        x, targets, scales = (
            [slice_rows(array, rows) for array in arrays]
            for arrays in (self.x, self.targets, self.predictor_scales)
        )
        span = self.span._replace(values=slice_rows(self.span.values, rows))
        mask, count, factor = (
            slice_rows(array, rows)
            for array in (self.observed_mask, self.point_count, self.radius_factor)
        )
        return PointCloud(x, mask, count, targets, scales, self.is_normalized, span, factor)


class MonomialTable(NamedTuple):
    """The monomials of the predictors up to twice the fit's degree, by increasing degree.

    The first `term_count` are the polynomial's terms: 1, then the predictors, then their products.
    """

    term_count: int
    factor_indices: tuple[tuple[int, int], ...]  # two terms whose product is each monomial
    product_indices: tuple[int, ...]  # the monomial term i × term j, at i × term_count + j


@functools.cache
def make_monomial_table(predictor_count: int, degree: int) -> MonomialTable:
    monomials = [
        monomial
        for power in range(2 * degree + 1)
        for monomial in itertools.combinations_with_replacement(range(predictor_count), power)
    ]
    indices = {monomial: i for i, monomial in enumerate(monomials)}
    terms = [monomial for monomial in monomials if len(monomial) <= degree]
    factor_indices = [(indices[m[: len(m) // 2]], indices[m[len(m) // 2 :]]) for m in monomials]
    product_indices = [indices[tuple(sorted(a + b))] for a in terms for b in terms]
    return MonomialTable(len(terms), tuple(factor_indices), tuple(product_indices))


def make_surface_sizes(predictor_count: int, pass_spec: PassSpec) -> dict[str, int]:
    """Return the compile-time sizes of `kernels/surface.py`."""
    term_count, factors, _ = make_monomial_table(predictor_count, pass_spec.degree)
    return {
        "PREDICTOR_COUNT": predictor_count,
        "TERM_COUNT": term_count,
        "GRAM_SIZE": term_count * term_count,
        "W_MOMENT_COUNT": len(factors),
        "Y_MOMENT_COUNT": len(factors) if pass_spec.is_variance else term_count,
    }


def make_index_tables(predictor_count: int, degree: int) -> dict[str, tuple[int, ...]]:
    """Return the `MonomialTable` as the flat constant arrays of `kernels/surface.py`."""
    _, factors, products = make_monomial_table(predictor_count, degree)
    left_factors, right_factors = zip(*factors, strict=True)
    return {
        "LEFT_FACTORS": left_factors,
        "RIGHT_FACTORS": right_factors,
        "FACTOR_INDICES": tuple(itertools.chain(*factors)),
        "PRODUCT_INDICES": products,
    }
