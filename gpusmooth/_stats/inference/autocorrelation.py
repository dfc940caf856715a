"""The correlation between the noise at adjacent x, estimated from a fit's residuals."""

from math import inf
from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..prepare.segments import (
    LaggedValues,
    LagStatistics,
    compute_autocorrelations,
    shift_column_indices,
)
from .formulas import (
    adjust_rho_by_block_variance,
    adjust_rho_for_drift,
    compute_absorbed_fraction,
    debias_rho,
)
from .kernel_constants import EquivalentKernelConstants

BISQUARE_RHO_BIAS = 0.1  # the relative amount by which the bisquare lowers a correlation
DRIFT_ITERATIONS = 3  # a fit absorbs more of a drift than of AR(1) noise, at both lags
MAX_BLOCK_SIZE = 2.0**22  # a point count that float32 represents exactly


class SerialCorrelation(NamedTuple):
    """Estimates of the serial correlation. Each field is (B, 1)."""

    sum_of_squares: Array  # of ψ, aggregated over each distinct x
    frequency: Array  # 1 over the number of distinct x in a radius
    lag1_correlation: Array  # the debiased estimate
    rho: Array  # of the AR(1) noise that gives the fit the same variance
    white_residual_fraction: Array  # the fraction of white noise's variance left in the residuals
    residual_fraction: Array  # that fraction for the actual noise


def make_zero_correlation(zero: Array) -> SerialCorrelation:
    """Return the estimates for uncorrelated noise. `zero` is a (B, 1) array of zeros."""
    return SerialCorrelation(zero, zero, zero, zero, zero + 1.0, zero + 1.0)


class BlockVariance(NamedTuple):
    """The variance of the residuals' sums over blocks. Each field is (B, 1)."""

    block_size: Array
    ratio: Array  # to the variance for white noise


@fuse_rows
def _accumulate_residuals(
    engine: Engine,
    psi: LaggedValues,
    df: Array,
    x_count: Array,
    cycle_count: Array | float,
    kernel_peak: float,
) -> tuple[Array, list[Array], Array, Array]:
    """Return `compute_autocorrelations` and the prefix sums of `psi`, and the fit's frequency."""
    prefix_sums = engine.xp.cumulative_sum(psi.values, axis=1)
    frequency = cycle_count * df / (kernel_peak * x_count)
    return *compute_autocorrelations(engine, psi), prefix_sums, frequency


@fuse_rows
def _compute_block_variance(
    engine: Engine, prefix_sums: Array, sum_of_squares: Array, run_count: Array, frequency: Array
) -> BlockVariance:
    """Return the variance of sums over a third of a radius, from the values' `prefix_sums`.

    The moving sum is applied twice, which tapers the blocks and so suppresses a cycle. That equals
    the cumulative sum of the second differences of `prefix_sums`.
    """
    xp, ends = engine.xp, engine.rows.get_column_indices(prefix_sums)
    block_size = xp.floor(clip_value(1.0 / (3.0 * frequency), 1.0, MAX_BLOCK_SIZE))
    length, width = xp.round(block_size / 1.5), xp.astype(run_count, engine.value_dtype)
    index_length = xp.astype(length, engine.index_dtype)
    middle_sums, start_sums = (
        engine.rows.gather(prefix_sums, shift_column_indices(engine, prefix_sums, lag))
        for lag in (index_length, 2 * index_length)
    )
    sums = xp.cumulative_sum((prefix_sums - middle_sums) - (middle_sums - start_sums), axis=1)
    sums = xp.where((ends >= 2 * index_length) & (ends < run_count), sums, 0.0)
    null_variance = sum_of_squares / width * (2.0 * length**3 + length) / 3.0
    null_sum_of_squares = null_variance * (width - 2.0 * length)
    ratio = row_dot(sums, sums) / xp.where(null_sum_of_squares > 0.0, null_sum_of_squares, inf)
    return BlockVariance(block_size, ratio)


@fuse_rows
def _estimate_rho(
    engine: Engine,
    residual_correlations: list[Array],
    blocks: BlockVariance,
    df: Array,
    x_count: Array,
    frequency: Array,
    kernel: EquivalentKernelConstants,
    psi_bias: float,
) -> tuple[Array, Array, Array, Array]:
    """Return the last four fields of `SerialCorrelation`."""
    residual_lag1, residual_lag2 = residual_correlations
    fit_args = kernel.absorption_ratio * df / x_count, kernel.frequencies[0] * frequency
    lag1 = debias_rho(residual_lag1, x_count, *fit_args, psi_bias)
    rho, ar1_absorption = lag1, compute_absorbed_fraction(lag1, *fit_args)
    for _ in range(DRIFT_ITERATIONS):
        absorption = compute_absorbed_fraction(rho, *fit_args)
        adjusted_lag1 = lag1 + (absorption - ar1_absorption) * (1.0 - lag1) / (1.0 - ar1_absorption)
        rho = adjust_rho_for_drift(adjusted_lag1, residual_lag2, x_count, absorption, fit_args[1])
    absorption = compute_absorbed_fraction(rho, *fit_args)
    rho = adjust_rho_by_block_variance(rho, blocks.ratio, blocks.block_size, x_count, absorption)
    white_residual_fraction, residual_fraction = (
        1.0 - compute_absorbed_fraction(value, *fit_args) for value in (0.0 * rho, rho)
    )
    return lag1, rho, white_residual_fraction, residual_fraction


def estimate_serial_correlation(
    lags: LagStatistics, psi: Array, df: Array, kernel: EquivalentKernelConstants
) -> SerialCorrelation:
    """Estimate ρ from `psi`, (B, N), which is ψ(residual) × √weight, and the fit's `df`, (B, 1)."""
    engine, x_count = lags.engine, lags.unique_x_count
    lagged_psi = LaggedValues.from_lags(lags.aggregate_ties(psi), 1, 2)
    sum_of_squares, correlations, prefix_sums, frequency = _accumulate_residuals(
        engine, lagged_psi, df, x_count, lags.cycle_count, kernel.peak
    )
    blocks = _compute_block_variance(engine, prefix_sums, sum_of_squares, lags.run_count, frequency)
    psi_bias = BISQUARE_RHO_BIAS * (lags.series.model.it > 0)
    estimates = _estimate_rho(
        engine, correlations, blocks, df, x_count, frequency, kernel, psi_bias
    )
    return SerialCorrelation(sum_of_squares, frequency, *estimates)
