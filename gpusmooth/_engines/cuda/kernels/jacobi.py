"""Singular values of many small least-squares problems in one launch, with a warp for each.

CuPy's SVD solves them one at a time once a dimension exceeds 32. Lane i accesses only the entries
i, i + 32, ... of a row, so no lane depends on the writes of another.
"""

from math import sqrt

from ...kernels.intrinsics import LANES, OutReals, Row
from .intrinsics import get_group_index, get_lane_index, get_row_count, get_width, reduce_sum

MAX_SWEEPS = 40  # convergence is quadratic, and takes about ten sweeps
ORTHOGONALITY_RTOL = 1e-15  # two rows are not rotated if their cosine is below this
MIN_SQUARED_NORM = 1e-100  # smaller rows count as zero; the largest norm is about 1


def dot_rows(a: Row, b: Row, width: int) -> float:
    partial_sum = 0.0
    for j in range(get_lane_index(), width, LANES):
        partial_sum += a[j] * b[j]
    return reduce_sum(partial_sum)


def factorize_qr(columns: Row, first_column: int, term_count: int, r: Row, first_row: int) -> None:
    """Write [R | Qᵀy] to `r` by modified Gram-Schmidt, which is backward stable with y last."""
    point_count = get_width(columns)
    for p in range(term_count):
        pivot = columns[first_column + p]
        squared_norm = dot_rows(pivot, pivot, point_count)
        inverse_norm = 1.0 / sqrt(squared_norm) if squared_norm > MIN_SQUARED_NORM else 0.0
        for q in range(p, term_count + 1):
            column = columns[first_column + q]
            r_entry = dot_rows(pivot, column, point_count) * inverse_norm
            if get_lane_index() == q & (LANES - 1):
                r[first_row + p][q] = r_entry
            for j in range(get_lane_index(), point_count if q > p else 0, LANES):
                column[j] -= r_entry * inverse_norm * pivot[j]


def apply_jacobi_rotation(a: Row, b: Row, width: int) -> bool:
    """Make the first `width` entries of `a` and `b` orthogonal. Return whether they changed."""
    aa, bb, ab = dot_rows(a, a, width), dot_rows(b, b, width), dot_rows(a, b, width)
    are_nonzero = aa > MIN_SQUARED_NORM and bb > MIN_SQUARED_NORM
    if not (are_nonzero and abs(ab) > ORTHOGONALITY_RTOL * sqrt(aa * bb)):
        return False
    zeta = (bb - aa) / (2.0 * ab)  # the cotangent of twice the rotation angle
    tangent = (1.0 if zeta >= 0.0 else -1.0) / (abs(zeta) + sqrt(1.0 + zeta * zeta))
    cosine = 1.0 / sqrt(1.0 + tangent * tangent)
    for j in range(get_lane_index(), width + 1, LANES):  # the last entry holds the projection of y
        a[j], b[j] = cosine * (a[j] - tangent * b[j]), cosine * (tangent * a[j] + b[j])
    return True


def diagonalize_kernel(
    term_count: int,
    columns: OutReals,  # (B × (term_count + 1), N): each problem's terms, then its y; overwritten
    r: OutReals,  # (B × term_count, term_count + 1), initially 0; receives [ΣVᵀ | Uᵀy]
) -> None:
    """Apply one-sided Jacobi rotations (Hestenes, 1958) to the rows of the triangular factor."""
    first_row = get_group_index() * term_count
    if first_row < get_row_count(r):
        factorize_qr(columns, first_row + get_group_index(), term_count, r, first_row)
        for _ in range(MAX_SWEEPS):
            has_rotated = False
            for p in range(first_row, first_row + term_count):
                for q in range(p + 1, first_row + term_count):
                    has_rotated = apply_jacobi_rotation(r[p], r[q], term_count) or has_rotated
            if not has_rotated:
                break
