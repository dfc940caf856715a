"""The fit without robustness iterations of many complete series that share their windows."""

from .._inputs.chunk import Chunk
from .._inputs.options import SurfaceModelOptions
from .._lib.typing import Array
from .prepare.series import PreparedSeries
from .robust.iteration import RobustIteration


def fit_by_banded_product(chunk: Chunk) -> Array | None:
    """Return the curve in input order and units, or None unless a matrix product computes it.

    If the other conditions hold, a GPU synchronizes to test whether y is complete.
    """
    model, (row_count, width) = chunk.model, chunk.raw_arrays.y.shape
    if model.it or not all(chunk.shared) or isinstance(model, SurfaceModelOptions):
        return None
    if not chunk.engine.uses_banded_product(model.pass_spec, row_count, width, chunk.max_neighbors):
        return None
    chunk.prefetch_flags()
    if chunk.y.has_nonfinite:
        return None
    series = PreparedSeries(chunk)
    if not series.has_separate_targets and series.overflow_scale is None:
        y = series.points.to_engine_order(chunk.y.values, 0.0)
        if (fit := series.point_windows.smooth_uncentered(series.prior_weights, y)) is not None:
            return series.finalize_output(fit)
    return RobustIteration(series).compute_result()
