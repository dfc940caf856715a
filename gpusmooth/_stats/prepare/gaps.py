"""Targets in a gap of x that is about as wide as a window's radius.

There the local polynomial is extrapolated from one side, so it is replaced by the line between the
fits at the two neighboring points. Hall and Turlach (1997), "Interpolation methods for adapting to
sparse design in nonparametric regression", Journal of the American Statistical Association 92,
466-472, interpolate the data where the design is sparse; this interpolates the robust fits.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import compute_interpolation_weight
from ..._engines.fusion import fuse_rows
from ..._engines.row_ops import Brackets
from ..._lib.arrays import apply_nan_safe
from ..._lib.typing import Array
from ..formulas import compute_hold_weight
from ..inference.kernel_constants import compute_relative_radius
from .base import PreparedData
from .series import PreparedSeries

# By degree, for `side="left"`: how far to extrapolate the trend, over the extent of its points.
EXTRAPOLATION_HORIZONS = (0.5, 0.5, 0.1)


Terms = list[tuple[Array, Array]]  # the index of a neighboring point, and its fit's coefficient


@fuse_rows
def _interpolate_fits(
    engine: Engine, line_weight: Array, terms: Terms, target_values: Array, point_values: Array
) -> Array:
    def gather_fits(index: Array) -> Array:
        fits = engine.rows.gather(point_values, index)
        return engine.xp.where(engine.xp.isnan(fits), 0.0, fits)

    line_term = sum(factor * gather_fits(index) for index, factor in terms)
    return apply_nan_safe(lambda fit: (1.0 - line_weight) * fit + line_term, target_values)


@dataclass
class GapInterpolation:
    """A linear map from the fits at the targets and at the points. Its arrays are (B, M)."""

    series: PreparedSeries
    line_weight: Array  # the fit at the target has the weight 1 - line_weight
    terms: Terms

    def apply(self, target_values: Array, point_values: Array) -> Array:
        """Return the interpolated values, (B, M). A target whose value is NaN stays NaN."""
        engine = self.series.engine
        return _interpolate_fits(engine, self.line_weight, self.terms, target_values, point_values)

    def split_cotangents(self, cotangents: Array) -> tuple[Array, Array]:
        """Return the cotangents of both arguments of `apply`, for NumPy or CuPy arrays."""
        xp = self.series.engine.xp
        point_cotangents = xp.zeros(self.series.y.shape)
        rows = xp.arange(len(point_cotangents))[:, None]
        for index, factor in self.terms:
            xp.add.at(point_cotangents, (rows, index), factor * cotangents)
        return (1.0 - self.line_weight) * cotangents, point_cotangents


@fuse_rows
def _compute_line_weight_and_mask(
    engine: Engine, brackets: Brackets, radius: Array, is_causal: bool, kernel_constant: float
) -> tuple[Array, Array]:
    """Return the line's weight at each target, and whether it is positive.

    `kernel_constant` is the extrapolation horizon if `is_causal`, and else the relative radius.
    """
    _, left_distance, right_distance = brackets
    if is_causal:
        weight = compute_hold_weight(left_distance, radius, kernel_constant)
    else:
        radius = radius / kernel_constant
        weight = compute_interpolation_weight(left_distance, right_distance, radius)
    return weight, weight > 0.0


def _find_line_weight(series: PreparedData) -> tuple[Array, Array] | None:
    """Return `_compute_line_weight_and_mask`, or None if the model makes the weight 0."""
    model = series.model
    may_interpolate = model.interpolates_gaps and series.has_separate_targets
    if not (may_interpolate and isinstance(series, PreparedSeries)):
        return None
    if is_causal := model.side == "left":
        constant = EXTRAPOLATION_HORIZONS[model.degree]
    else:
        constant = float(compute_relative_radius(model.pass_spec))
    radius = series.target_windows.radius
    return _compute_line_weight_and_mask(
        series.engine, series.brackets, radius, is_causal, constant
    )


def compute_line_weight(series: PreparedData) -> Array | None:
    """Return the line's weight at each target, (B, M), or None if the model makes it 0."""
    result = _find_line_weight(series)
    return None if result is None else result[0]


@fuse_rows
def _compute_terms(
    engine: Engine,
    brackets: Brackets,
    line_weight: Array,
    radius: Array,
    periodic_count: Array | None,
    is_causal: bool,
    derivative: int,
) -> Terms:
    """Return the terms of the line. Under a period, `periodic_count` is the point count."""
    xp, is_in_gap = engine.xp, line_weight > 0.0
    preceding_count, left_distance, right_distance = brackets
    left_index, right_index = preceding_count - 1, preceding_count
    if periodic_count is not None:  # convert the indices of the extension to those of the points
        count = xp.where(periodic_count > 0, periodic_count, 1)
        left_index, right_index = (left_index - 1) % count, (right_index - 1) % count
    if is_causal:
        terms = [(left_index, line_weight * float(derivative == 0))]
    else:
        gap_width = xp.where(is_in_gap, left_distance + right_distance, 1.0)
        if derivative == 0:
            factor = line_weight * xp.where(is_in_gap, left_distance, 0.0) / gap_width
            terms = [(left_index, line_weight - factor), (right_index, factor)]
        else:
            radius = xp.where(is_in_gap, radius, 0.0)
            factor = float(derivative == 1) * line_weight * radius / gap_width
            terms = [(left_index, -factor), (right_index, factor)]
    dtype = engine.value_dtype
    return [(xp.where(is_in_gap, index, 0), xp.astype(factor, dtype)) for index, factor in terms]


def find_gap_interpolation(series: PreparedData, derivative: int = 0) -> GapInterpolation | None:
    """Return the map for this `derivative` per radius, or None if no target needs one."""
    engine, result = series.engine, _find_line_weight(series)
    if result is None or not engine.rows.any_true(result[1]):
        return None

    assert isinstance(series, PreparedSeries)
    line_weight, radius = result[0], series.target_windows.radius
    periodic_count = None if series.period is None else series.point_count
    is_causal = series.model.side == "left"
    terms = _compute_terms(
        engine, series.brackets, line_weight, radius, periodic_count, is_causal, derivative
    )
    line_weight = engine.xp.astype(line_weight, engine.value_dtype, copy=False)
    return GapInterpolation(series, line_weight, terms)


def interpolate_gaps(
    series: PreparedData,
    target_values: Array,
    compute_point_values: Callable[[], Array],
    derivative: int = 0,
) -> Array:
    """Return `target_values`, (B, M) in engine order, with long gaps interpolated.

    `compute_point_values` returns the fit itself at the points, (B, N), whatever the `derivative`.
    """
    interpolation = find_gap_interpolation(series, derivative)
    if interpolation is None:
        return target_values
    return interpolation.apply(target_values, compute_point_values())
