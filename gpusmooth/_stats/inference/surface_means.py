"""Local means for `noise="auto"` on a surface, whose points have no order.

A point's neighbors are the nearest in the predictors, and its noise is independent of theirs.
"""

import functools

import numpy as np

from ..._engines.base import Windows, get_array_formulas
from ..._engines.formulas.adaptive import clip_value
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..prepare.segments import LagStatistics
from ..prepare.series import PreparedSeries
from .local_means import LOCAL_MEAN_SPEC, WeightedMeans

EFFECTIVE_SAMPLE_SIZE = 20  # of a local mean, in points of equal weight


@functools.cache
def _compute_effective_size_ratio(predictor_count: int) -> float:
    """Return (ΣK)² / ΣK² of uniformly distributed points, over their count."""
    distances = np.linspace(0, 1, 10_001) ** (1 / predictor_count)
    weights = get_array_formulas(np, LOCAL_MEAN_SPEC).compute_kernel_weight(distances)
    return float(np.mean(weights) ** 2 / np.mean(weights**2))


class _NoLags(LagStatistics):
    """Lag statistics of unordered points, which have no ties."""

    def __init__(self, unique_x_count: Array) -> None:
        self.unique_x_count, self.ties = unique_x_count, None


class SurfaceMeans(WeightedMeans):
    """`WeightedMeans` whose local means are over the nearest points in the predictors."""

    def __init__(self, series: PreparedSeries) -> None:
        super().__init__(series)
        size_ratio = _compute_effective_size_ratio(len(series.chunk.x))
        self.neighbor_count = round(EFFECTIVE_SAMPLE_SIZE / size_ratio)
        max_size = float(EFFECTIVE_SAMPLE_SIZE)
        self.effective_size = clip_value(size_ratio * self.point_count, 1.0, max_size)

    def _find_lags_and_ties(self) -> tuple[LagStatistics, None]:
        return _NoLags(self.point_count), None

    @cached
    def _windows(self) -> Windows:
        return self.series.get_windows(False, 0.0, self.neighbor_count, LOCAL_MEAN_SPEC)

    def _get_coordinates(self) -> list[Array]:
        xp, active_mask = self.engine.xp, self.prior_weights > 0.0
        return [xp.where(active_mask, column.values, 0.0) for column in self.series.chunk.x]
