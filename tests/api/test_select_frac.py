import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference
from support.simulations import draw_ar1_noise, estimate_span_loss

import gpusmooth
from gpusmooth._engines.matrix.engine import MatrixEngine
from gpusmooth._stats.span_selection.criteria import DEFAULT_CANDIDATES

CANDIDATES = [0.2, 0.35, 0.6, 1.0]


def compute_criterion_by_refitting(y, x, w, frac, criterion):
    """Return the criterion from refits, with one weight set to 0 or with y set to a unit vector."""
    observed_mask = ~np.isnan(y)
    y, x, w, n = y[observed_mask], x[observed_mask], w[observed_mask], observed_mask.sum()

    def fit_at_point(i, y, w):
        return reference.smooth(y, x, frac=frac, it=0, weights=w, at=x[[i]])[0]

    if criterion == "loocv":
        return sum(
            w[i] * (y[i] - fit_at_point(i, y, w * (np.arange(n) != i))) ** 2 for i in range(n)
        )
    error = w @ (y - reference.smooth(y, x, frac=frac, it=0, weights=w)) ** 2
    df = sum(fit_at_point(i, np.eye(n)[i], w) for i in range(n))
    return (
        error / (n - df) ** 2 if criterion == "gcv" else np.log(error) + 2 * (df + 1) / (n - df - 2)
    )


@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_select_frac_matches_brute_force(backend, rng, criterion):
    x, w = rng.random((8, 40)), rng.uniform(0.5, 2, 40)
    y = np.sin(x * np.arange(8)[:, None] * 2) + 0.3 * rng.standard_normal(x.shape)
    y[2, ::6] = np.nan
    scores = [
        [compute_criterion_by_refitting(y[row], x[row], w, frac, criterion) for frac in CANDIDATES]
        for row in range(8)
    ]
    actual = backend.select_frac(
        y, x=x, weights=w, candidates=CANDIDATES, criterion=criterion, it=0, noise="independent"
    )
    assert_array_equal(actual, np.take(CANDIDATES, np.argmin(scores, axis=1)))
    assert len(set(actual)) > 2


@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_select_frac_ignores_outliers(large_job_backend, rng, criterion):
    clean = np.sin(np.linspace(0, 20, 200)) + 0.2 * rng.standard_normal((30, 200))
    contaminated = clean.copy()
    contaminated[:, [0, 40, 41, 130]] += [300, 1e6, -500, 80]
    clean_frac, contaminated_frac = (
        large_job_backend.select_frac(y, criterion=criterion) for y in (clean, contaminated)
    )
    assert np.median(contaminated_frac) == np.median(clean_frac) and contaminated_frac.max() <= 0.12
    assert np.median(large_job_backend.select_frac(contaminated, criterion=criterion, it=0)) > 0.2


def test_degenerate_series_get_the_widest_span(backend, rng):
    y = np.sin(np.arange(80) / 3) + 0.1 * rng.standard_normal((5, 80))
    y[0], y[1, 2:], y[2], y[3] = np.nan, np.nan, 1.0, np.arange(80) / 7
    frac = backend.select_frac(y)
    assert_array_equal(frac, [1, 1, 1, 1, backend.select_frac(y[4])])
    assert_allclose(backend.lowess(y, frac=frac)[4], gpusmooth.lowess(y[4], frac=frac[4]), 0, 1e-12)
    assert_array_equal(backend.select_frac(y[:, :0]), 1)


@pytest.mark.parametrize(("it", "point_count"), [(1, 120), (3, 900)])
def test_pilot_fit_matches_the_documented_method(rng, it, point_count):
    x = np.linspace(0, 1, point_count)
    frequencies = np.geomspace(0.5, point_count / 3, 60)[:, None]
    y = np.sin(frequencies * x) + 0.2 * rng.standard_t(2, (60, point_count))
    pilot = gpusmooth.fit(y, neighbors=max(15, int(0.02 * point_count)), it=it)
    inlier_weights, scores = 1.0 * (pilot.robust_weights > 0), []
    candidates = [0.02, 0.035, 0.05, 0.08, 0.12, 0.2, 0.3, 0.45, 2 / 3, 1]
    for frac in candidates:
        fit = gpusmooth.fit(y, frac=frac, it=0, weights=inlier_weights)
        n = inlier_weights.sum(axis=1)
        error = np.nansum(inlier_weights * fit.residuals**2, axis=1) / n
        with np.errstate(all="ignore"):
            score = np.log(error) + 2 * (fit.df + 1) / (n - fit.df - 2)
        scores.append(np.where(n - fit.df > 2.001, score, np.inf))
    actual = gpusmooth.select_frac(y, candidates=candidates, it=it, noise="independent")
    assert_array_equal(actual, np.take(candidates, np.argmin(scores, axis=0)))
    assert len(set(actual)) >= 7


@pytest.mark.parametrize(("rho", "max_loss"), [(0, 1.35), (0.45, 1.7), (0.55, 1.7)])
@pytest.mark.parametrize(
    ("n", "cycle_count", "sigma"), [(240, 2, 0.6), (700, 9, 0.3), (700, 22, 0.08)]
)
def test_selected_span_has_near_optimal_loss(rng, n, cycle_count, sigma, rho, max_loss):
    assert estimate_span_loss(rng, (60, n), cycle_count, sigma, rho) < max_loss


def test_a_long_series_gets_a_narrow_span(rng):
    assert estimate_span_loss(rng, (1, 60_000), 110, 0.4, 0) < 1.5


@pytest.mark.parametrize("criterion", ["loocv", "gcv", "aicc"])
def test_correlated_noise_is_not_overfitted(large_job_backend, rng, criterion):
    y = np.sin(np.linspace(0, 6, 300)) + 0.5 * draw_ar1_noise(rng, (8, 300), 0.6)
    y[:, ::7] = np.nan
    assert np.median(large_job_backend.select_frac(y, criterion=criterion)) >= 0.2
    iid_frac = large_job_backend.select_frac(y, criterion=criterion, noise="independent")
    assert np.median(iid_frac) <= 0.08


def test_select_frac_ignores_padding_and_tie_order(rng):
    x = np.arange(900) // 3
    y = np.sin(x * np.geomspace(0.01, 1, 20)[:, None]) + 0.1 * draw_ar1_noise(rng, (20, 900), 0.4)
    order, padded = rng.permutation(4000), np.pad(y, [(0, 0), (0, 3100)], constant_values=np.nan)
    actual = gpusmooth.select_frac(padded[:, order], x=np.r_[x, :3100][order])
    assert_array_equal(actual, gpusmooth.select_frac(y, x=x))
    assert actual.min() == 0.012


@pytest.mark.parametrize("library", ["numpy", "array_api_strict"])
@pytest.mark.parametrize("length", [1, 4, 32, 2048])
def test_dft_matches_numpy(rng, library, length):
    xp, values = pytest.importorskip(library), rng.standard_normal((3, length))
    rows = MatrixEngine.from_namespace(xp, xp.asarray(0.0).device).rows
    real, imaginary = map(np.from_dlpack, rows.compute_dft(xp.asarray(values), 2 * length))
    assert_allclose(real - 1j * imaginary, np.fft.fft(values, 2 * length), 0, 1e-10)


def simulate_vegetation(rng, series_count, year_count):
    """Return x (23 dates a year) and seasonal y with AR(1) noise, winter gaps and random gaps."""
    x = np.arange(23 * year_count) / 23
    noise = draw_ar1_noise(rng, (series_count, len(x)), 0.4)
    y = np.maximum(-np.cos(2 * np.pi * x), -0.3) + 0.2 * noise
    return x, np.where((np.cos(2 * np.pi * x) > 0.6) | (rng.random(y.shape) < 0.15), np.nan, y)


@pytest.mark.parametrize("year_count", [5, 12])
def test_selected_span_is_shorter_than_the_season(large_job_backend, rng, year_count):
    x, y = simulate_vegetation(rng, 6, year_count)
    assert large_job_backend.select_frac(y, x=x).max() * year_count < 0.7


def test_season_detection_ignores_padding_row_order_and_units(rng):
    x, y = simulate_vegetation(rng, 60, 3)
    # At some of these noise levels, the season is barely detectable.
    y = y + np.linspace(0, 1, 60)[:, None] * draw_ar1_noise(rng, y.shape, 0.6)
    expected, order = gpusmooth.select_frac(y, x=x), rng.permutation(300)
    padding = [(0, 0), (0, 300 - len(x))]
    padded = np.pad(1e-7 * y + 3e-6, padding, constant_values=np.nan)[:, order]
    assert_array_equal(gpusmooth.select_frac(padded, x=np.arange(300)[order] + 5e4), expected)
    assert len(set(expected)) >= 3


def test_selected_span_is_shorter_than_the_period_of_real_series():
    datasets = pytest.importorskip("statsmodels.api").datasets
    monthly_co2 = datasets.co2.load().data["co2"].resample("MS").mean().to_numpy()
    temperatures = datasets.elnino.load().data.to_numpy()[-20:, 1:].ravel()
    sunspots = datasets.sunspots.load().data["SUNACTIVITY"].to_numpy()[-100:]
    for y, period in [(monthly_co2, 12), (temperatures, 12), (sunspots, 11)]:
        assert gpusmooth.select_frac(y) * len(y) < period


@pytest.mark.parametrize("noise", ["growing", "step", "log-normal"])
def test_span_is_near_optimal_under_heteroscedastic_or_skewed_noise(rng, noise):
    x, normal = np.linspace(0, 1, 300), rng.standard_normal((100, 300))
    expected = np.sin(5 * x)
    y = expected + {
        "growing": np.geomspace(0.02, 1, 300) * normal,
        "step": np.where(x > 0.7, 1, 0.1) * normal,
        "log-normal": 0.3 * np.expm1(normal),
    }[noise]  # fmt: skip

    def compute_error(frac):
        return np.mean((gpusmooth.lowess(y, frac=frac) - expected) ** 2)

    best_error = min(map(compute_error, DEFAULT_CANDIDATES))
    assert compute_error(gpusmooth.select_frac(y)) < 1.6 * best_error


def test_select_frac_ignores_a_run_of_fill_values(backend, rng):
    y = np.sin(np.linspace(0, 6, 200)) + 0.3 * rng.standard_normal((4, 200))
    y[:, 60:85] = np.nan
    expected = backend.select_frac(y)
    assert_array_equal(backend.select_frac(np.nan_to_num(y, nan=-99)), expected)


def test_variance_dispersion_ignores_padding(rng):
    y = np.sin(np.arange(57) / 9) + np.geomspace(0.1, 1, 57) * rng.standard_normal((100, 57))
    padded = np.pad(y, [(0, 0), (0, 20)], constant_values=np.nan)
    assert_array_equal(gpusmooth.select_frac(padded), gpusmooth.select_frac(y))
