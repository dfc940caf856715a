"""The single launch that computes an entire robust fit, for series that fit in shared memory."""

import numpy as np

from ..base import Engine
from ..series_job import FitResult, SeriesJob
from .kernels.series_fit import SPAN_KINDS
from .launcher import CudaLauncher
from .retry import RetryPolicy
from .series_launch import SeriesShape, launch_series_kernel


def launch_series_fit(
    engine: Engine, launcher: CudaLauncher, retry_policy: RetryPolicy, job: SeriesJob
) -> FitResult:
    """Return the fit, and flag the series that need the general path in `retry_policy`."""
    (row_count, width), summary, empty = job.y.shape, job.summary, engine.arrays.empty
    result = FitResult(
        empty(row_count, width if job.at is None else job.at.shape[1]),
        empty(row_count * job.needs_weights, width),
        empty(row_count * job.needs_weights, 1, np.int64),
    )
    retry_mask, no_values = empty(row_count, 1, np.bool_), empty(0, 1)
    no_coordinates = empty(0, 1, np.float64) if engine.uses_float32 else no_values
    arguments = {
        "x": job.x,
        "y": job.y,
        "weights": no_coordinates if job.weights is None else job.weights,
        "at": no_coordinates if job.at is None else job.at,
        "spans": job.span,
        "span_kind": SPAN_KINDS.index(job.span_kind),
        "iteration_count": job.iteration_count,
        "has_adaptive_iterations": job.has_adaptive_iterations,
        "minima": summary.minimum if summary else no_values,
        "medians": summary.median if summary else no_values,
        "maxima": summary.maximum if summary else no_values,
        "y_scales": summary.y_scale if summary else no_values,
        "interpolates_gaps": job.interpolates_gaps,
        "extrapolates": job.extrapolates,
        "max_gap": job.max_gap,
        "curve": result.curve,
        "final_weights": result.weights,
        "iterations": result.iterations,
        "retry_mask": retry_mask,
    }
    has_targets = job.at is not None or (job.weights is not None and summary is None)
    shape = SeriesShape(row_count, width, has_targets, job.max_neighbors)
    launch_series_kernel(
        launcher, "fit_series_kernel", engine.value_dtype, job.pass_spec, shape, arguments
    )
    retry_policy.flag_for_retry(retry_mask)
    return result
