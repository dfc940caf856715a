"""The LOWESS smoother of series and surfaces: its values, their gradient, and its matrix."""

from math import nan

import numpy as np

from .._engines.matrix.blocks import MatrixBlock
from .._engines.matrix.engine import MatrixEngine
from .._engines.matrix.surface import SurfaceMatrix
from .._engines.matrix.windows import KernelMatrix
from .._engines.surface import slice_rows
from .._inputs.batch import Batch
from .._inputs.chunk import Chunk
from .._lib.arrays import get_namespace, to_host
from .._lib.typing import Array, DType
from .banded_fit import fit_by_banded_product
from .gradients.robust_iteration import BackwardPass
from .prepare.periodic import PeriodicWindows
from .prepare.series import PreparedSeries
from .prepare.surface import PreparedSurface, prepare_chunk
from .robust.iteration import FIT_RESULT_OUTPUTS, FitResult, RobustIteration, make_smoother
from .robust.single_launch import fit_chunk_in_one_launch
from .spec import COUNT_PER_SERIES, PER_POINT, PER_SERIES, PER_TARGET, OutputSpec, declare_statistic

MAX_MATRIX_ENTRIES = 2**20  # of the smoother matrices that are built at once, unless one has more


def _compute_lowess_vjp(chunk: Chunk, cotangent: Array) -> dict[str, Array]:
    return {"y": BackwardPass(PreparedSeries(chunk)).backpropagate_result(cotangent)}


@declare_statistic("lowess", PER_TARGET, vjp=_compute_lowess_vjp)
def compute_lowess(chunk: Chunk) -> Array:
    if (curve := fit_by_banded_product(chunk)) is not None:
        return curve
    if result := fit_chunk_in_one_launch(chunk, needs_weights=False):
        return result.curve
    return RobustIteration(prepare_chunk(chunk)).compute_result()


def _compute_lowess_with_weights_vjp(chunk: Chunk, cotangent: FitResult) -> dict[str, Array]:
    series = PreparedSeries(chunk)
    backward, y_unit = BackwardPass(series), series.to_input_units(chunk.engine.arrays.scalar(1.0))
    backward.grad_weights += series.points.to_engine_order(cotangent.weights, 0.0) / y_unit
    return {"y": backward.backpropagate_result(cotangent.curve)}


@declare_statistic("lowess_with_weights", FIT_RESULT_OUTPUTS, vjp=_compute_lowess_with_weights_vjp)
def compute_lowess_with_weights(chunk: Chunk) -> FitResult:
    if result := fit_chunk_in_one_launch(chunk, needs_weights=True):
        return result
    return RobustIteration(prepare_chunk(chunk)).compute_result_with_weights()


@declare_statistic("fixed_iterations", COUNT_PER_SERIES)
def get_fixed_iterations(chunk: Chunk) -> Array:
    """Return the iteration count of a model under which every series gets exactly `it`."""
    return chunk.engine.arrays.scalar(int(chunk.model.it))


def select_anchors(x: np.ndarray, delta: float) -> np.ndarray:
    """Return the sorted `x` at which statsmodels fits: the last within `delta` of the previous."""
    delta_ends, tie_ends = np.searchsorted(x, x + delta, "right"), np.searchsorted(x, x, "right")
    next_indices = np.maximum(np.minimum(delta_ends, len(x) - 1) - 1, tie_ends)
    anchor_indices = [0]
    while (index := next_indices[anchor_indices[-1]]) < len(x):
        anchor_indices.append(index)
    return x[anchor_indices]


@declare_statistic("interpolated_lowess", PER_POINT)
def compute_interpolated_lowess(chunk: Chunk) -> Array:
    """Smooth one NumPy series as under statsmodels' `delta`, with `at` holding the anchors.

    Every pass fits at the anchors only, and interpolates linearly between them.
    """
    series, anchor_fits = PreparedSeries(chunk), None
    smooth_anchors = make_smoother(series, series.target_windows)

    def smooth_and_interpolate(weights: Array, fallback: Array | None) -> Array:
        nonlocal anchor_fits
        anchor_fits = smooth_anchors(weights, anchor_fits)
        x, anchors = to_host(series.points.values), to_host(series.targets.values)
        return np.interp(x, anchors[0], to_host(anchor_fits)[0])

    fit = RobustIteration(series, smoother=smooth_and_interpolate).fit_points()
    return series.points.to_input_order(series.undo_centering(fit))


def _get_matrix_dtype(batch: Batch) -> DType:
    (x,) = batch.arrays.x
    return x.dtype if x.dtype == get_namespace(batch.y).float32 else batch.widest_float


@declare_statistic(
    "matrix_row",
    OutputSpec("points", _get_matrix_dtype),
    parameters={"is_equivalent_kernel": bool},
    is_matrix_only=True,
)
def compute_matrix_row(chunk: Chunk, is_equivalent_kernel: bool) -> Array:
    """Return each series' weights at one target: the kernel or the equivalent kernel."""
    xp, series = chunk.engine.xp, PreparedSeries(chunk)
    matrix, prior_weights, extension = series.target_windows, series.prior_weights, None
    if isinstance(matrix, PeriodicWindows):
        extension = matrix.extension
        matrix, prior_weights = matrix.inner_windows, extension.add_halo(prior_weights)
    prior_weights = prior_weights[:, None, :]
    assert isinstance(matrix, KernelMatrix)
    weights, u = matrix.compute_kernel_block(MatrixBlock(slice(0, 1), slice(0, matrix.point_count)))
    is_valid = matrix.valid_mask & (series.points.point_count > 0)
    if is_equivalent_kernel:
        coefficients, influence = matrix.compute_equivalent_kernel(weights, u, prior_weights, 0)
        weights, is_valid = coefficients * prior_weights, is_valid & ~xp.isnan(influence)
    is_valid = is_valid if series.output_mask is None else is_valid & series.output_mask
    row = extension.sum_copies(weights[:, 0, :]) if extension else weights[:, 0, :]
    row = series.points.to_input_order(row)
    return xp.where(is_valid, xp.where(xp.isnan(row), 0.0, row), nan)


@declare_statistic("surface_satterthwaite_df", PER_SERIES, is_matrix_only=True)
def compute_satterthwaite_df(chunk: Chunk) -> Array:
    """Return the degrees of freedom δ₁²/δ₂ of a non-robust surface, from its smoother matrix L.

    δ₁ and δ₂ are the traces of (I - L)(I - L)ᵀ and of its square, so the time grows with N³.
    """
    surface, engine, xp = PreparedSurface(chunk), chunk.engine, chunk.engine.xp
    assert isinstance(engine, MatrixEngine)
    cloud = surface.build_point_cloud(False, surface.compute_span(surface.points.point_count))
    prior_weights, width = surface.prior_weights, surface.prior_weights.shape[1]
    arrays = prior_weights, cloud.observed_mask, cloud.span.values, *cloud.x
    row_count = max(array.shape[0] for array in arrays)
    identity = xp.eye(width, dtype=engine.value_dtype, device=engine.arrays.device)
    rows_per_block, df_blocks = max(1, MAX_MATRIX_ENTRIES // width**2), []
    for start in range(0, row_count, rows_per_block):
        rows = slice(start, min(start + rows_per_block, row_count))
        weights = slice_rows(prior_weights, rows)
        matrix = SurfaceMatrix(engine, cloud.select_rows(rows), chunk.model.pass_spec)
        residual_matrix = identity - matrix.compute_smoother_matrix(weights)
        residual_matrix = xp.where(weights[:, :, None] > 0.0, residual_matrix, 0.0)
        gram = residual_matrix @ residual_matrix.mT
        delta1, delta2 = (xp.sum(m * m, axis=(1, 2))[:, None] for m in (residual_matrix, gram))
        df_blocks.append(delta1 * delta1 / delta2)
    return xp.concat(df_blocks, axis=0)
