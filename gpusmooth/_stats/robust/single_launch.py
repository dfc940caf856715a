"""The robust fit in one kernel, for an engine that has one; see `Engine.fit_series`."""

from math import inf

from ..._engines.series_job import FitResult, SeriesJob
from ..._inputs.chunk import Chunk
from ..._inputs.options import SurfaceModelOptions
from ..._lib.typing import Array
from ..prepare.base import PreparedData
from ..prepare.series import PreparedSeries
from .bisquare import MAX_FUSED_ITERATIONS


def _is_supported(chunk: Chunk, target_count: int) -> bool:
    model, width = chunk.model, chunk.raw_arrays.y.shape[1]
    is_plain_series = model.period is None and not isinstance(model, SurfaceModelOptions)
    if not is_plain_series or model.it > MAX_FUSED_ITERATIONS:
        return False
    return chunk.engine.can_fit_series(model.pass_spec, width, target_count)


def _make_job(chunk: Chunk, x: Array, y: Array, weights: Array | None) -> SeriesJob:
    model = chunk.model
    span_fields = chunk.span, model.span_kind, chunk.max_neighbors
    iteration_fields = int(model.it), model.has_adaptive_iterations
    return SeriesJob(x, y, weights, *span_fields, model.pass_spec, *iteration_fields)


def fit_chunk_in_one_launch(chunk: Chunk, needs_weights: bool) -> FitResult | None:
    """Return the fit in input order and units, or None if the engine has no such kernel for it."""
    (raw_y, raw_x, raw_at, raw_weights, *_), model = chunk.raw_arrays, chunk.model
    # Without `at`, a point of weight 0 is a separate target.
    target_count = 0 if raw_weights is None else raw_y.shape[1]
    if not _is_supported(chunk, raw_at[0].shape[1] if raw_at else target_count):
        return None
    x = chunk.to_coordinates(raw_x[0]) if raw_x else chunk.make_default_x()
    weights = None if raw_weights is None else chunk.to_floats(raw_weights, is_coordinate=True)
    job = _make_job(chunk, x, chunk.y_values, weights)._replace(
        needs_weights=needs_weights,
        at=chunk.to_coordinates(raw_at[0]) if raw_at else None,
        interpolates_gaps=model.interpolates_gaps,
        extrapolates=bool(model.extrapolate),
        max_gap=inf if model.max_gap is None else chunk.convert_distance(model.max_gap),
    )
    return chunk.engine.fit_series(job)


def fit_prepared_in_one_launch(data: PreparedData) -> FitResult | None:
    """Return the centered fit at the points and its weights, in engine order, or None."""
    if not (isinstance(data, PreparedSeries) and _is_supported(data.chunk, 0)):
        return None
    weights = data.prior_weights if data.is_weighted else None
    job = _make_job(data.chunk, data.points.values, data.y, weights)
    return data.engine.fit_series(job._replace(needs_weights=True, summary=data.summary))
