"""Prediction bands from the empirical quantiles of standardized residuals.

This is the locally weighted conformal band of Lei, G'Sell, Rinaldo, Tibshirani and Wasserman
(2018), "Distribution-free predictive inference for regression", Journal of the American
Statistical Association 113, 1094-1111, with a quantile for each tail.
"""

from math import inf, log
from statistics import NormalDist
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import sqrt_grad_safe
from ..._lib.typing import Array
from ..formulas import clip_below
from ..ranks import convert_point_count
from ..spec import PER_SERIES, declare_statistic
from .formulas import MAX_ABSORBED_FRACTION
from .kernel_constants import compute_product_constants

# A residual is a gross error if it is this many median-to-decile distances beyond the decile.
OUTLIER_FENCE_FACTOR = 6.0
# Between these residual counts, the empirical quantiles gradually replace Student's t.
MIN_RESIDUAL_COUNT, FULL_WEIGHT_COUNT = 10.0, 30.0


class IntervalMultipliers(NamedTuple):
    """A band's bounds, in standard deviations of a new point's error. Each is (B, 1)."""

    lower: Array
    upper: Array


class ResidualInputs(NamedTuple):
    """The arrays, each (B, N), from which residuals are standardized."""

    y: Array
    weights: Array | None
    fitted: Array
    noise_std: Array  # of a new point of weight 1
    stderr: Array
    robustness_weights: Array


def _standardize_residuals(engine: Engine, inputs: ResidualInputs, absorption_gain: float) -> Array:
    """Return the residuals over their standard deviations, or inf where there is none."""
    xp, (y, weights, fitted, noise_std, stderr, robustness_weights) = engine.xp, inputs
    residuals = y - fitted
    is_valid = xp.isfinite(residuals) & (noise_std > 0.0) & xp.isfinite(stderr)
    if weights is not None:
        is_valid = is_valid & (weights > 0.0)
        weights = xp.astype(xp.where(is_valid, weights, 1.0), noise_std.dtype)
        noise_std = xp.where(is_valid, noise_std, 1.0) / xp.sqrt(weights)
    noise_std = xp.where(is_valid, noise_std, 1.0)
    # The fit absorbs part of a point's noise, and none once its robustness weight is 0.
    absorption = absorption_gain * (xp.where(is_valid, stderr, 0.0) / noise_std) ** 2
    absorption = absorption * sqrt_grad_safe(xp.where(is_valid, robustness_weights, 0.0))
    noise_std = noise_std * sqrt_grad_safe(1.0 - clip_value(absorption, 0.0, MAX_ABSORBED_FRACTION))
    return xp.where(is_valid, xp.where(is_valid, residuals, 0.0) / noise_std, inf)


def _count_finite_values(engine: Engine, values: Array) -> Array:
    """Return the number of finite `values` as a float, and at least 1."""
    return convert_point_count(engine, engine.rows.count_true(values < inf))


@fuse_rows
def _compute_scores(
    engine: Engine, inputs: ResidualInputs, absorption_gain: float, columns: Array
) -> tuple[Array, Array]:
    """Return the standardized residuals, and the doubled ranks of their deciles 1, 5 and 9.

    `columns` holds 0, 1 and 2.
    """
    xp, scores = engine.xp, _standardize_residuals(engine, inputs, absorption_gain)
    max_rank = _count_finite_values(engine, scores) - 1.0
    ranks = xp.where(
        columns == 0, 0.1 * max_rank, xp.where(columns == 1, 0.5 * max_rank, 0.9 * max_rank)
    )
    return scores, 2 * xp.astype(xp.round(ranks), engine.index_dtype)


def _compute_tail_ranks(engine: Engine, n: Array, alpha: float) -> tuple[Array, Array]:
    """Return the fractional ranks among n values that leave the probability `alpha` in each tail.

    The value of rank r is exceeded by a new one with the probability (n - r) / (n + 1).
    """
    rank = engine.xp.minimum(clip_below(alpha * (n + 1.0) - 1.0, 0.0), n - 1.0)
    return rank, n - 1.0 - rank


@fuse_rows
def _exclude_gross_errors(
    engine: Engine, scores: Array, deciles: list[Array], alpha: float, columns: Array
) -> tuple[Array, Array, Array]:
    """Return `scores` with inf at the gross errors, the count of the others, and doubled ranks.

    Those are the floor and the ceiling of each of `_compute_tail_ranks`. `columns` holds 0 to 3.
    """
    xp, (p10, median, p90) = engine.xp, deciles
    # At least the normal distribution's distance, since most residuals of counts may be equal.
    lower_fence, upper_fence = (
        OUTLIER_FENCE_FACTOR * clip_below(distance, NormalDist().inv_cdf(0.9))
        for distance in (median - p10, p90 - median)
    )
    scores = xp.where((scores >= p10 - lower_fence) & (scores <= p90 + upper_fence), scores, inf)
    n = _count_finite_values(engine, scores)
    ranks = xp.where(columns < 2, *_compute_tail_ranks(engine, n, alpha))
    ranks = xp.where(columns % 2 == 0, xp.floor(ranks), xp.ceil(ranks))
    return scores, n, 2 * xp.astype(ranks, engine.index_dtype)


@fuse_rows
def _blend_with_student_t(
    engine: Engine,
    end_values: list[Array],
    median: Array,
    n: Array,
    student_t: Array,
    alpha: float,
    log_miss_probability: float,
) -> IntervalMultipliers:
    """Return the multipliers, from the `end_values` at the ranks of `_exclude_gross_errors`."""
    xp, ranks = engine.xp, _compute_tail_ranks(engine, n, alpha)
    # Past the extreme residual, a tail is extended like an exponential one.
    tail_factor = clip_below(log_miss_probability / xp.log(2.0 / (n + 2.0)), 1.0)
    lower, upper = (
        median + tail_factor * (low + (rank - xp.floor(rank)) * (high - low) - median)
        for rank, low, high in zip(ranks, end_values[::2], end_values[1::2], strict=True)
    )
    ramp = (n - MIN_RESIDUAL_COUNT) / (FULL_WEIGHT_COUNT - MIN_RESIDUAL_COUNT)
    blend = clip_value(ramp, 0.0, 1.0)
    t_term = (1.0 - blend) * student_t
    return IntervalMultipliers(blend * lower - t_term, blend * upper + t_term)


def _select_ranks(engine: Engine, values: Array, doubled_ranks: Array) -> list[Array]:
    """Return the values, (B, 1), for each column of `doubled_ranks`. Missing values are inf."""
    widths = engine.arrays.scalar(values.shape[1])
    selected = engine.rows.select_ranks(values, widths, doubled_ranks)
    return [selected[:, index : index + 1] for index in range(selected.shape[1])]


@declare_statistic(
    "prediction_multipliers",
    {"lower": PER_SERIES, "upper": PER_SERIES},
    inputs=("fitted", "noise_std", "stderr", "robustness_weights", "student_t"),
    parameters={"level": float},
)
def compute_multipliers(
    chunk: Chunk,
    level: float,
    fitted: Array,
    noise_std: Array,
    stderr: Array,
    robustness_weights: Array,
    student_t: Array,
) -> IntervalMultipliers:
    """Return the multipliers of the band that covers the fraction `level` of new points.

    `noise_std` is a new point's and `stderr` the fit's. Arrays are (B, N), and `student_t` (B, 1).
    """
    engine, y = chunk.engine, chunk.to_floats(chunk.raw_arrays.y)
    weights = None if chunk.weights is None else chunk.weights.values
    inputs = ResidualInputs(y, weights, fitted, noise_std, stderr, robustness_weights)
    kernel = compute_product_constants(chunk.model.pass_spec, len(chunk.raw_arrays.x) or 1)
    absorption_gain = 2.0 * kernel.peak / kernel.squared_norm - 1.0
    columns, alpha = engine.arrays.arange(4), (1.0 - level) / 2.0  # `alpha` is for one tail
    scores, ranks = _compute_scores(engine, inputs, absorption_gain, columns[:, :3])
    deciles = _select_ranks(engine, scores, ranks)
    scores, n, ranks = _exclude_gross_errors(engine, scores, deciles, alpha, columns)
    end_values = _select_ranks(engine, scores, ranks)
    return _blend_with_student_t(
        engine, end_values, deciles[1], n, student_t, alpha, log(2.0 * alpha)
    )
