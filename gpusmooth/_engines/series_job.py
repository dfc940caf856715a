"""The input and output of a robust fit that an engine computes whole; see `Engine.fit_series`."""

from math import inf
from typing import NamedTuple

from .._lib.typing import Array
from .formulas.local_fit import PassSpec
from .row_ops import RowSummary


class SeriesJob(NamedTuple):
    """Series in any order, with non-finite values where a point is missing.

    Each array has a row for each of B series, or one for all. `x` and `span` are in `coord_dtype`.
    """

    x: Array  # (B, N)
    y: Array  # (B, N)
    weights: Array | None  # (B, N): the prior weights
    span: Array  # (B, 1)
    span_kind: str  # "frac", "neighbors" or "bandwidth"
    max_neighbors: float  # an upper bound on the points in a window
    pass_spec: PassSpec
    iteration_count: int
    has_adaptive_iterations: bool
    needs_weights: bool = False  # whether the result has `weights` and `iterations`
    # If given, the series are prepared: y is centered, its ties are checked, points of weight 0 are
    # padding, and the result is centered too, with 0 in the padding.
    summary: RowSummary | None = None
    # The remaining fields apply to `at`, and to the points of weight 0.
    at: Array | None = None  # (B, M)
    interpolates_gaps: bool = False
    extrapolates: bool = True
    max_gap: float = inf


class FitResult(NamedTuple):
    curve: Array  # at the targets
    weights: Array  # of the last pass: prior × robustness
    iterations: Array  # (B, 1)
