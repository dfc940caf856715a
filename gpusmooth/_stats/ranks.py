"""Order statistics along rows.

`values` is (B, N), in engine order. Each rank and each selected value is (B, 1).
"""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from .._engines.base import Engine
from .._engines.fusion import fuse_rows
from .._lib.typing import Array
from .formulas import clip_below
from .prepare.series import PreparedSeries


class RankedPoints(NamedTuple):
    """The points of positive weight, as an argument of a row function that selects among them."""

    prior_weights: Array
    point_count: Array
    widths: Array

    @classmethod
    def from_series(cls, series: PreparedSeries) -> "RankedPoints":
        return cls(series.prior_weights, series.point_count, series.summary.widths)

    def get_max_rank(self, engine: Engine) -> Array:
        return self.point_count - engine.xp.sign(self.point_count)

    def make_selector(self, engine: Engine, values: Array) -> Callable[[Array], Array]:
        """Return the function from twice a rank, as an integer, to its element of `values`."""
        active_values = engine.xp.where(self.prior_weights > 0.0, values, inf)
        return engine.rows.make_rank_selector(active_values, self.widths)

    def select_octiles(self, engine: Engine, values: Array, *octiles: int) -> list[Array]:
        """Return the unweighted quantiles of `values` at the levels `octiles` / 8."""
        select_rank, max_rank = self.make_selector(engine, values), self.get_max_rank(engine)
        return [select_rank((max_rank * octile + 2) // 4) for octile in octiles]


@fuse_rows
def convert_point_count(engine: Engine, point_count: Array) -> Array:
    """Return `point_count` as a float, and 1 for an empty row."""
    return clip_below(engine.xp.astype(point_count, engine.value_dtype), 1.0)
