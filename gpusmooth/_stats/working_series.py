"""Working series: values and weights whose non-robust pass is a GLM's or a quantile's fit.

Slopes, leverages and standard errors are then those of an ordinary fit to the working series.
Values and weights are (B, N).
"""

from typing import NamedTuple

from .._engines.base import Windows
from .._lib.typing import Array
from .inference.local_means import FixedScales
from .prepare.series import PreparedSeries


class WorkingSeries(NamedTuple):
    values: Array
    weights: Array

    def to_input_order(self, series: PreparedSeries) -> "WorkingSeries":
        return WorkingSeries(*map(series.finalize_weights, self))


def make_unit_scales(series: PreparedSeries, weights: Array | None = None) -> FixedScales:
    """Return the scales of a pass over values near 1, under `weights` or else the prior weights."""
    engine, xp = series.engine, series.engine.xp
    one = engine.arrays.scalar(1.0)
    if weights is None or not engine.uses_float32:  # only float32 arithmetic reads `typical_weight`
        return FixedScales(one, series.typical_weight)
    point_count = xp.astype(series.point_count, engine.value_dtype)
    return FixedScales(one, xp.sum(weights, axis=1, keepdims=True) / point_count)


def make_rate_scales(series: PreparedSeries) -> FixedScales:
    """Return the scales of a pass over rates, which resolve one event in the whole series."""
    total_weight = series.engine.xp.sum(series.prior_weights, axis=1, keepdims=True)
    return make_unit_scales(series)._replace(y_scale=1.0 / total_weight)


def find_mean_windows(series: PreparedSeries, at_targets: bool) -> Windows:
    """Return the model's windows at degree 0, whose fit is a local mean."""
    if series.model.degree == 0:
        return series.target_windows if at_targets else series.point_windows
    return series.get_windows(at_targets, pass_spec=series.model.pass_spec._replace(degree=0))
