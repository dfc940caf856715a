"""The standard error of a quantile curve: that of a mean fit to its scores, times a factor.

The scores are the residuals over their local scale, winsorized. They show serial correlation far
better than the residuals' signs, of which a tail quantile leaves each window only a few. Except in
`scale_stderr`, the chunk's y holds the residuals.
"""

from math import inf, nan
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import apply_nan_safe, row_dot, sqrt_grad_safe
from ..._lib.typing import Array
from ..formulas import clip_below
from ..inference.local_means import LOCAL_MEAN_SPEC
from ..prepare.series import PreparedSeries
from ..spec import PER_TARGET, WIDE_PER_POINT, WIDE_PER_TARGET, declare_statistic
from ..working_series import make_unit_scales
from . import formulas, ranks
from .ranks import QuantileRows

ABS_RESIDUAL_OFFSET = 0.01  # added before the log, in units of the residuals' `y_scale`
SCALE_FRAC, MIN_SCALE_NEIGHBORS = 0.3, 60  # the span of the residuals' local scale
WINSORIZE_MARGIN = 2.0  # widths of the bulk of the scaled residuals, at which they are winsorized


class ResidualScores(NamedTuple):
    """Each field is (B, N)."""

    log_abs_residuals: Array  # in units of `nonzero_y_scale`
    log_scale: Array  # their local mean
    scaled_residuals: Array  # the residuals over that scale
    winsorized_residuals: Array


def _average_logs(series: PreparedSeries, logs: Array, at_targets: bool) -> Array:
    """Return the local means of `logs`, at the targets or else at the points."""
    windows = series.get_windows(at_targets, SCALE_FRAC, MIN_SCALE_NEIGHBORS, LOCAL_MEAN_SPEC)
    return windows.smooth(series.points.make_unit_weights(), logs, make_unit_scales(series))[0]


def _score_residuals(series: PreparedSeries) -> ResidualScores:
    xp, active_mask = series.engine.xp, series.prior_weights > 0.0
    residuals = xp.where(active_mask, series.y + series.center, 0.0) / series.nonzero_y_scale
    logs = xp.log(abs(residuals) + ABS_RESIDUAL_OFFSET)
    log_scale = xp.where(active_mask, _average_logs(series, logs, at_targets=False), 0.0)
    scaled_residuals = residuals / xp.exp(log_scale)
    rows = QuantileRows.from_series(series)
    scores, _ = ranks.clip_to_quantile_range(
        series.engine, rows, scaled_residuals, rows.bulk_levels, WINSORIZE_MARGIN
    )
    return ResidualScores(logs, log_scale, scaled_residuals, scores)


@declare_statistic("quantile_scores", WIDE_PER_POINT)
def compute_scores(chunk: Chunk) -> Array:
    series = PreparedSeries(chunk)
    return series.finalize_weights(_score_residuals(series).winsorized_residuals)


@fuse_rows
def _compute_sparsity(
    engine: Engine, rows: QuantileRows, values: Array, tau: Array
) -> tuple[Array, Array]:
    """Return the quantile `tau` of `values`, and the reciprocal of their density there."""
    point_count = rows.point_count
    bandwidth = engine.xp.ceil(formulas.compute_rank_bandwidth(tau, point_count))
    middle_rank = engine.xp.round(tau * (point_count - 1.0))
    first_rank = clip_below(middle_rank - bandwidth, 0.0)
    last_rank = engine.xp.minimum(middle_rank + bandwidth, point_count - 1.0)
    low, quantile, high = ranks.select_ranks(
        engine, rows, values, first_rank, middle_rank, last_rank
    )
    return quantile, (high - low) * point_count / clip_below(last_rank - first_rank, 1.0)


def _compute_relative_variance(
    series: PreparedSeries, scores: ResidualScores, rho: Array, derivative: int
) -> Array:
    """Return the variance of the quantile curve over that of the fit to the scores, (B, 1)."""
    engine, xp, rows = series.engine, series.engine.xp, QuantileRows.from_series(series)
    y, prior, n = scores.winsorized_residuals, series.prior_weights, rows.point_count
    fit, influence = series.point_windows.smooth(
        prior, y, make_unit_scales(series), needs_influence=True
    )
    fit = xp.where(prior > 0.0, fit, 0.0)
    leverage = ranks.compute_mean_leverage(engine, rows, influence)
    residual_std = sqrt_grad_safe(row_dot(rows.normalized_weights, (y - fit) ** 2) / n)
    # Unlike those of the quantile curve, these residuals do not cluster around the quantile.
    residuals = (scores.scaled_residuals - fit) / xp.where(residual_std > 0.0, residual_std, inf)

    def estimate_quantile(probability: Array) -> tuple[Array, Array]:
        """Return the residuals' quantile, and its variance over that of a local mean."""
        quantile, sparsity = _compute_sparsity(engine, rows, residuals, probability)
        return quantile, formulas.compute_quantile_variance(probability, sparsity, rho)

    resolved_quantile, variance = estimate_quantile(ranks.find_resolved_tau(rows, leverage))
    if derivative:
        return variance
    requested_tau = engine.arrays.scalar(rows.tau)
    requested_quantile, requested_variance = estimate_quantile(requested_tau)
    shift = requested_quantile - resolved_quantile
    variance = formulas.add_shift_variance(variance, requested_variance, shift, leverage, n)
    return variance * formulas.compute_bias_inflation(requested_tau, leverage, rho)


@declare_statistic(
    "quantile_stderr_factor", WIDE_PER_TARGET, inputs=("score_rho",), parameters={"derivative": int}
)
def compute_stderr_factor(
    chunk: Chunk, derivative: int = 0, score_rho: Array | None = None
) -> Array:
    """Return the factor at each target. `score_rho` is the scores' autocorrelation."""
    series, xp = PreparedSeries(chunk), chunk.engine.xp
    scores, rho = _score_residuals(series), chunk.engine.arrays.scalar(0.0)
    if score_rho is not None:
        rho = xp.where(xp.isnan(score_rho), rho, score_rho)
    variance = _compute_relative_variance(series, scores, rho, derivative)
    factor = sqrt_grad_safe(variance) * series.nonzero_y_scale
    log_scale = scores.log_scale
    if series.has_separate_targets:
        log_scale = _average_logs(series, scores.log_abs_residuals, at_targets=True)
    factor = apply_nan_safe(lambda values: factor * xp.exp(values), log_scale)
    return series.finalize_output(series.to_input_units(factor))


@declare_statistic(
    "quantile_stderr",
    PER_TARGET,
    inputs=("score_stderr", "factor"),
    reads_series=False,
    is_matrix_only=True,
)
def scale_stderr(chunk: Chunk, score_stderr: Array, factor: Array) -> Array:
    """Return `score_stderr` times `factor`, without a NaN of one in the other's gradient."""
    xp = chunk.engine.xp
    missing_mask = xp.isnan(score_stderr) | xp.isnan(factor)
    product = xp.where(missing_mask, 0.0, score_stderr) * xp.where(missing_mask, 0.0, factor)
    return xp.where(missing_mask, nan, product)
