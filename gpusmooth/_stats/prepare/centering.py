"""The centering of y, which keeps a large offset from costing precision, and y's scale."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas import robust
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fusion import fuse_rows
from ..._engines.row_ops import RowSummary
from ..._lib.caching import cached
from ..._lib.typing import Array
from .layout import PointLayout

# Under side="left", `y_scale` is at most the magnitude of each of the first LEADING_POINT_COUNT
# points, and at most MAX_Y_SCALE_RATIO times any nonzero magnitude.
LEADING_POINT_COUNT, MAX_Y_SCALE_RATIO = 8, 1e6


@fuse_rows
def center_causally(
    engine: Engine, y: Array, min_y: Array, max_y: Array, prior_weights: Array
) -> tuple[Array, Array]:
    """Return the point of each series' range that is nearest to 0, and `y` minus that center.

    Later values must not reduce the precision of earlier ones, so no value may be far smaller than
    the center.
    """
    center = clip_value(0.0, min_y, max_y)
    return center, engine.rows.map_formula(robust.center_values, y, center, prior_weights)


@fuse_rows
def _limit_scale(engine: Engine, scale: Array, y: Array, leading_y: Array) -> Array:
    xp, magnitudes = engine.xp, abs(y)
    min_magnitude = xp.min(xp.where(magnitudes > 0.0, magnitudes, inf), axis=1, keepdims=True)
    scale = xp.minimum(scale, xp.min(abs(leading_y), axis=1, keepdims=True))
    return xp.where(
        scale / MAX_Y_SCALE_RATIO > min_magnitude, MAX_Y_SCALE_RATIO * min_magnitude, scale
    )


def compute_causal_y_scale(engine: Engine, summary: RowSummary) -> Array:
    """Return the scale of y, limited so that later fill values do not relax earlier targets' error.

    The limit by the smallest magnitude holds if the series also begins with fill values.
    """
    leading_y = summary.y[:, : min(LEADING_POINT_COUNT, summary.y.shape[1])]
    return _limit_scale(engine, summary.y_scale, summary.y, leading_y)


class CenteredRows(NamedTuple):
    summary: RowSummary
    center: Array  # (B, 1)
    y: Array  # (B, N), with 0 in the padding


@dataclass
class Centering:
    """Centers `input_y`, which is in input order, when `result` is first read."""

    engine: Engine
    layout: PointLayout
    input_y: Array
    prior_weights: Array
    is_causal: bool

    @cached
    def summary(self) -> RowSummary:
        return self._summarize(self.layout.to_engine_order(self.input_y, inf))

    def _summarize(self, y: Array) -> RowSummary:
        return self.engine.rows.summarize(y, self.layout.widths, self.layout.point_count)

    def prevent_overflow(self) -> Array | None:
        """Divide each series whose sums could overflow, and return the divisors, (B, 1), if any."""
        engine, xp, summary = self.engine, self.engine.xp, self.summary
        magnitude = xp.maximum(-summary.minimum, summary.maximum)
        engine.requirements.require_range(magnitude)
        # The divisor is about the cube root of the float range.
        divisor = 2.0 ** (42 if engine.value_dtype == xp.float32 else 340)
        if not engine.rows.any_true(may_overflow := magnitude > divisor**2):
            return None
        divisors = xp.where(may_overflow, divisor, engine.arrays.scalar(1.0))
        self.summary = self._summarize(summary.y / divisors)
        return divisors

    @cached
    def result(self) -> CenteredRows:
        summary = self.summary
        if self.is_causal:
            extrema = summary.minimum, summary.maximum
            center, y = center_causally(self.engine, summary.y, *extrema, self.prior_weights)
            return CenteredRows(summary, center, y)
        y = summary.subtract_median(self.prior_weights)
        return CenteredRows(summary, summary.median, y)
