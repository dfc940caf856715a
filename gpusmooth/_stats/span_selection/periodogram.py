"""A test for a periodic component under AR(1) noise, at any spacing of x.

At each frequency, the values are regressed on their predecessors, a constant and a sinusoid. That
is the floating-mean Lomb-Scargle periodogram with an autoregressive term. Its sums come from
Fourier transforms of the values on a regular grid, as in Press and Rybicki (1989), "Fast algorithm
for spectral analysis of unevenly sampled data", Astrophysical Journal 338, 277-280.
"""

from math import inf, pi
from typing import NamedTuple

from ..._engines.base import Engine, Points
from ..._engines.formulas.adaptive import clip_value
from ..._engines.fourier import ComplexPair
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..formulas import clip_below
from ..ranks import convert_point_count

MIN_CYCLE_COUNT = 2.0
MIN_POINTS_PER_CYCLE = 5.0  # of the fundamental
FALSE_ALARM_PROBABILITY = 0.1  # for each series; a missed season costs more than a false one
MODEL_DF = 8.0  # for the trend and the regression's terms
MIN_DETERMINANT = 1e-3  # of the covariance of the cosine and the sine, 1/4 for evenly spaced x


class PeriodicComponent(NamedTuple):
    """The most significant sinusoid with its second harmonic. Each field is (B, 1)."""

    cycle_count: Array  # of the stronger of the two, over the range of x
    variance: Array  # 0 if the sinusoid is not significant


class Spectra(NamedTuple):
    """Sums of products with each frequency's cosine and sine. Frequency k has k / 2 cycles."""

    window: ComplexPair  # of 1 at each point
    doubled_window: ComplexPair  # the same at twice the frequency
    lag0: ComplexPair  # of the standardized values
    lag1: ComplexPair  # of their standardized predecessors


def _get_cycle_counts(engine: Engine, spectrum: Array) -> Array:
    """Return the number of cycles in the range of x, for each column of `spectrum`."""
    return 0.5 * engine.xp.astype(engine.rows.get_column_indices(spectrum), engine.value_dtype)


@fuse_rows
def _compute_bin_edges(
    engine: Engine, x: Array, point_count: Array, bin_indices: Array, max_bins: float
) -> Array:
    """Return the upper edges of `max_bins` bins over the range of each row's x.

    A row's bin count depends on its point count only. A row with fewer bins than the longest
    uses every 2ⁿ-th one, which leaves its transform unchanged.
    """
    xp, has_points = engine.xp, point_count > 0
    positive_count = xp.astype(xp.where(has_points, point_count, 1), engine.coord_dtype)
    bin_count = 2.0 ** xp.ceil(xp.log2(positive_count + 0.5))
    end_indices = xp.zeros_like(point_count), point_count - xp.sign(point_count)
    min_x, max_x = (xp.where(has_points, engine.rows.gather(x, i), 0.0) for i in end_indices)
    indices = xp.floor(xp.astype(bin_indices, engine.coord_dtype) * (bin_count / max_bins))
    # The offset keeps evenly spaced x off the edges, where rounding would choose the bin.
    return min_x + (max_x - min_x) * ((indices + 1.0 + 0.001 / pi) / bin_count)


@fuse_rows
def _accumulate_lags(
    engine: Engine, values: Array, x: Array, point_count: Array
) -> tuple[list[Array], Array]:
    """Return the prefix sums of the standardized values and predecessors, and their correlation."""
    xp, n = engine.xp, convert_point_count(engine, point_count)
    indicator = xp.astype(x < inf, engine.value_dtype)

    def standardize_series(array: Array) -> Array:
        """Return `array` with mean 0 and norm 1."""
        array = indicator * (array - row_dot(indicator, array) / n)
        sum_of_squares = row_dot(array, array)
        return array * (1.0 / xp.sqrt(xp.where(sum_of_squares > 0.0, sum_of_squares, inf)))

    lags = standardize_series(values), standardize_series(engine.rows.shift(values, 1, 0.0))
    return [xp.cumulative_sum(lag, axis=1) for lag in lags], row_dot(*lags)


@fuse_rows
def _sum_bins(
    engine: Engine, prefix_sums: list[Array], bin_ends: Array, point_count: Array
) -> list[Array]:
    """Return the point count of each bin, followed by its sum for each of `prefix_sums`."""
    xp, rows, last_indices = engine.xp, engine.rows, bin_ends - engine.xp.sign(bin_ends)
    counts = xp.astype(xp.minimum(bin_ends, point_count), engine.value_dtype)
    totals = (xp.where(bin_ends > 0, rows.gather(sums, last_indices), 0.0) for sums in prefix_sums)
    return [total - rows.shift(total, 1, 0.0) for total in (counts, *totals)]


def _compute_spectra(engine: Engine, points: Points, values: Array) -> tuple[Spectra, Array]:
    """Return the spectra of the sums in each bin, and the lag-1 correlation of `values`."""
    rows, x, point_count = engine.rows, points.values, points.point_count
    max_bins = 2 ** x.shape[1].bit_length()
    bin_indices = engine.arrays.arange(max_bins)
    edges = _compute_bin_edges(engine, x, point_count, bin_indices, float(max_bins))
    brackets = rows.find_brackets(points, Points(edges, engine.arrays.scalar(max_bins)))
    prefix_sums, rho = _accumulate_lags(engine, values, x, point_count)
    counts, lag0, lag1 = _sum_bins(engine, prefix_sums, brackets.preceding_count, point_count)
    frequency_count = int(4 * x.shape[1] / MIN_POINTS_PER_CYCLE) + 1
    cos, sin = rows.compute_dft(counts, 2 * frequency_count - 1)
    window = cos[:, :frequency_count], sin[:, :frequency_count]
    lag_spectra = (rows.compute_dft(sums, frequency_count) for sums in (lag0, lag1))
    return Spectra(window, (cos[:, ::2], sin[:, ::2]), *lag_spectra), rho


@fuse_rows
def _test_frequencies(
    engine: Engine, spectra: Spectra, rho: Array, point_count: Array
) -> tuple[Array, Array]:
    """Return -log(p) of each frequency's F test, and its R²."""
    xp, n = engine.xp, convert_point_count(engine, point_count)
    cos, sin, double_cos, double_sin = (
        part * (1.0 / n) for part in (*spectra.window, *spectra.doubled_window)
    )
    cos_cos, sin_sin = 0.5 * (1.0 + double_cos) - cos * cos, 0.5 * (1.0 - double_cos) - sin * sin
    cos_sin = 0.5 * double_sin - cos * sin
    determinant = cos_cos * sin_sin - cos_sin * cos_sin
    cycle_counts = _get_cycle_counts(engine, cos)
    is_tested = (cycle_counts >= MIN_CYCLE_COUNT) & (MIN_POINTS_PER_CYCLE * cycle_counts <= 2.0 * n)
    factor = 1.0 / xp.where(is_tested & (determinant > MIN_DETERMINANT), n * determinant, inf)

    def compute_projection(u: ComplexPair, v: ComplexPair) -> Array:
        """Return the product of two standardized arrays' projections onto each sinusoid."""
        cross_term = u[0] * v[1] + u[1] * v[0]
        return (sin_sin * u[0] * v[0] + cos_cos * u[1] * v[1] - cos_sin * cross_term) * factor

    r_squared = compute_projection(spectra.lag0, spectra.lag0)
    covariance = rho - compute_projection(spectra.lag0, spectra.lag1)
    variance = clip_below(1.0 - compute_projection(spectra.lag1, spectra.lag1), 1e-6)
    residual_variance = 1.0 - r_squared - covariance * covariance / variance
    variance_ratios = residual_variance / clip_below(1.0 - rho * rho, 1e-6)
    return -0.5 * (n - MODEL_DF) * xp.log(clip_value(variance_ratios, 1e-6, 1.0)), r_squared


@fuse_rows
def _select_frequency(
    engine: Engine,
    fundamental_scores: Array,
    harmonic_scores: Array,
    r_squared: Array,
    point_count: Array,
    total_variance: Array,
) -> PeriodicComponent:
    """Test each frequency by itself and with its second harmonic, by Fisher's combined p-value.

    The scores are -log(p). `r_squared` also covers the frequencies of the harmonics.
    """
    xp, gather, n = engine.xp, engine.rows.gather, convert_point_count(engine, point_count)
    combined_scores = abs(fundamental_scores + harmonic_scores)
    scores = xp.maximum(fundamental_scores, combined_scores - xp.log1p(combined_scores))
    cycle_counts = _get_cycle_counts(engine, scores)
    is_tested = (cycle_counts >= MIN_CYCLE_COUNT) & (MIN_POINTS_PER_CYCLE * cycle_counts <= n)
    scores = xp.where(is_tested & (n > MODEL_DF), scores, 0.0)
    best_index = xp.argmax(scores, axis=1, keepdims=True)
    # About n / 2 of the tests are independent.
    is_significant = gather(scores, best_index) > xp.log(0.5 * n / FALSE_ALARM_PROBABILITY)
    fundamental_r2, harmonic_r2 = gather(r_squared, best_index), gather(r_squared, 2 * best_index)
    cycle_count = xp.where(harmonic_r2 > fundamental_r2, 1.0, 0.5 * xp.ones_like(harmonic_r2))
    cycle_count = cycle_count * xp.astype(best_index, engine.value_dtype)
    variance_fraction = xp.where(is_significant, fundamental_r2 + harmonic_r2, 0.0)
    return PeriodicComponent(cycle_count, variance_fraction * total_variance)


def find_periodic_component(
    engine: Engine, points: Points, values: Array, total_variance: Array
) -> PeriodicComponent:
    """Test `values`, which have no trend and are 0 in the padding, at the distinct x `points`.

    The component's variance is its R² times `total_variance`, (B, 1).
    """
    spectra, rho = _compute_spectra(engine, points, values)
    scores, r_squared = _test_frequencies(engine, spectra, rho, points.point_count)
    harmonic_scores = scores[:, ::2]
    fundamental_scores = scores[:, : harmonic_scores.shape[1]]
    return _select_frequency(
        engine, fundamental_scores, harmonic_scores, r_squared, points.point_count, total_variance
    )
