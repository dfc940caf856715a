"""Bands under `noise="auto"`, bands of derivatives, and simultaneous bands."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases
from support.simulations import (
    COVERAGE_CASES,
    draw_ar1_noise,
    estimate_coverage,
    make_ar1_simulator,
)

import gpusmooth

EXPECTED_COVERAGE = {  # for the COVERAGE_CASES whose bounds are tighter than the default
    "white": (0.93, 0.97),
    "whole curve, white": (0.93, 0.98),
    "whole curve, ρ = 0.5": (0.93, 0.98),
    "2% at 100 times the weight": (0.92, 0.98),
    "the same, but no less noisy": (0.92, 0.98),
}


@pytest.mark.parametrize("name", COVERAGE_CASES)
@pytest.mark.parametrize(("n", "frac"), [(280, 0.17), (600, 0.45)])
def test_bands_have_nominal_coverage(rng, name, n, frac):
    assert EXPECTED_COVERAGE.keys() <= COVERAGE_CASES.keys()
    simulate, options = COVERAGE_CASES[name]
    min_coverage, max_coverage = EXPECTED_COVERAGE.get(name, (0.91, 0.98))
    series_count = 1200 if options.keys() & {"x_range", "simultaneous"} else 300
    coverage = estimate_coverage(rng, (series_count, n), simulate, frac=frac, **options)
    assert min_coverage <= coverage <= max_coverage


@pytest.mark.parametrize(
    "options",
    [{"degree": 2}, {"degree": 0, "it": 0}, {"kernel": "gaussian", "frac": 0.06}],
    ids=str,
)
def test_bands_have_nominal_coverage_for_other_kernels_and_degrees(rng, options):
    def simulate_constant(rng, shape, x):
        return draw_ar1_noise(rng, shape, 0.6), 0, {}

    options = {"frac": 0.25} | options
    assert 0.92 < estimate_coverage(rng, (300, 320), simulate_constant, **options) < 0.975
    coverage = estimate_coverage(rng, (600, 320), simulate_constant, simultaneous=True, **options)
    assert 0.92 < coverage < 0.98


CURVES = {
    "sine": lambda x: np.sin(6 * x),
    "three cycles": lambda x: np.sin(19 * x),
    "exponential": lambda x: np.exp(3 * x) / 10,
}


def compute_coverage(bounds, expected):
    return np.mean((bounds[0] <= expected) & (expected <= bounds[1]))


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize(("n", "degree"), [(150, 0), (150, 1), (400, 2), (1200, 1)])
def test_default_band_covers_the_curve_despite_bias(rng, curve, n, degree):
    x, function = np.linspace(0, 1, n), CURVES[curve]
    y = function(x) + 0.25 * rng.standard_normal((80_000 // n, n))
    fit = gpusmooth.fit(y, x=x, degree=degree)
    assert 0.92 < compute_coverage(fit.interval(), function(x)) < 0.99
    assert abs(fit.autocorrelation.mean()) < 0.06
    if degree:
        slope = (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
        assert 0.92 < compute_coverage(fit.interval(derivative=1), slope) < 0.99


@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_glm_band_covers_the_curve_despite_bias(rng, family):
    linear_predictor = np.sin(np.linspace(0, 6, 400))
    if family == "poisson":
        expected, weights = 20 * np.exp(linear_predictor), None
        y = rng.poisson(expected, (150, 400))
    else:
        expected, weights = 1 / (1 + np.exp(-linear_predictor)), np.full(400, 30.0)
        y = rng.binomial(30, expected, (150, 400)) / 30
    bounds = gpusmooth.fit(y, family=family, weights=weights).interval()
    assert 0.92 < compute_coverage(bounds, expected) < 0.99


def test_surface_band_covers_the_surface_despite_bias(rng):
    x = rng.random((400, 2))
    expected = np.sin(6 * x[:, 0]) * np.cos(3 * x[:, 1])
    fit = gpusmooth.fit_nd(expected + 0.25 * rng.standard_normal((40, 400)), x=x)
    assert 0.92 < compute_coverage(fit.interval(), expected) < 0.99


def test_stderr_is_the_standard_deviation_of_the_fit_whatever_its_bias(rng):
    fit = gpusmooth.fit(np.sin(np.linspace(0, 6, 300)) + 0.25 * rng.standard_normal((400, 300)))
    assert_allclose(fit.stderr().mean(), fit.fitted.std(axis=0).mean(), 0.15)


@pytest.mark.parametrize(("n", "frac"), [(80, 2 / 3), (365, 2 / 3), (365, 0.08)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_prediction_band_covers_each_tail_of_skewed_data(rng, n, frac, sign):
    y, new_y = sign * rng.lognormal(4, 1, (2, 50_000 // n, n))
    y[:, 5:50:15] = -9999 * sign
    lower, upper = gpusmooth.fit(y, frac=frac).interval(kind="prediction")
    assert 0.012 < np.mean(new_y < lower) < 0.038 and 0.012 < np.mean(new_y > upper) < 0.038


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_a_periodic_band_does_not_depend_on_where_the_cycle_starts(backend, rng, missing_fraction):
    x, order = np.arange(150.0), rng.permutation(150)
    y = rng.standard_normal((3, 150)) * (2.5 + 2 * np.cos(x / 24))
    y[rng.random(y.shape) < missing_fraction] = np.nan
    expected = gpusmooth.fit(y, x=x, period=160.0).stderr()[:, order]
    assert_allclose(
        backend.fit(y[:, order], x=x[order] + 77, period=160.0).stderr(), expected, 1e-7
    )


@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_a_causal_simultaneous_band_does_not_depend_on_padding(rng, noise):
    y, options = rng.standard_normal(70), {"neighbors": 25, "side": "left", "noise": noise}
    expected = gpusmooth.fit(y, **options).interval(simultaneous=True)[1]
    actual = gpusmooth.fit(np.r_[y, np.full(900, np.nan)], **options).interval(simultaneous=True)
    assert_allclose(actual[1][:70], expected, 1e-7)


def test_band_width_is_bounded_in_a_long_gap(rng):
    x = np.r_[0:100, 400:500.0]
    y = np.sin(x / 8) + 0.2 * rng.standard_normal((20, 200))
    lower, upper = gpusmooth.fit(y, x=x, neighbors=12).interval(np.arange(100.0, 400))
    assert (upper - lower).max() < 6
    assert compute_coverage((lower, upper), np.sin(np.arange(100, 400) / 8)) > 0.92


def test_prediction_band_adapts_to_the_local_variance(rng):
    x = np.linspace(0, 1, 400)
    y, new_y = (1 + 4 * x) * rng.standard_normal((2, 200, 400))
    fit = gpusmooth.fit(y, x=x, frac=0.3)
    for at in (None, x):
        lower, upper = fit.interval(at, kind="prediction")
        is_covered = (lower < new_y) & (new_y < upper)
        assert 0.92 < is_covered[:, :40].mean() < 0.985
        assert 0.92 < is_covered[:, -40:].mean() < 0.985


def test_band_allows_for_a_common_error_at_tied_x(rng):
    day = np.repeat(np.arange(150), 4)
    y = draw_ar1_noise(rng, (200, 150), 0.4)[:, day] + 0.5 * rng.standard_normal((200, 600))
    lower, upper = gpusmooth.fit(y, x=day, frac=0.3).interval()
    assert 0.91 < np.mean((lower < 0) & (upper > 0)) < 0.98


@pytest.mark.parametrize("rho", [-0.4, 0, 0.5, 0.8])
@pytest.mark.parametrize("frac", [0.1, 0.5])
def test_autocorrelation_estimates_rho(rng, rho, frac):
    actual = gpusmooth.fit(draw_ar1_noise(rng, (100, 600), rho), frac=frac).autocorrelation
    assert abs(actual.mean() - rho) < 0.025 and actual.std() < 0.07


def test_band_of_binary_outcomes_has_positive_width(rng):
    y = 1.0 * (rng.random((100, 400)) < np.linspace(0, 0.2, 400))
    lower, upper = gpusmooth.fit(y, frac=0.1).interval()
    assert (upper - lower).min() > 0.03


@pytest.mark.parametrize("derivative", [1, 2])
def test_derivative_stderr_matches_the_equivalent_kernel(backend, rng, derivative):
    x, at, w = rng.random(120), np.linspace(0, 1, 9), rng.uniform(0.5, 2, 120)
    options = {"x": x, "frac": 0.8, "degree": 2, "it": 0, "weights": w}
    rows = gpusmooth.fit(np.eye(120), **options).predict(at, derivative)
    fit = backend.fit(rng.standard_normal(120), noise="independent", **options)
    assert_allclose(fit.stderr(at, derivative), fit.sigma * np.sqrt((1 / w) @ rows**2), 1e-8)
    lower, upper = fit.interval(at, derivative=derivative)
    assert_allclose((lower + upper) / 2, fit.predict(at, derivative), 0, 1e-9)


@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_slope_band_over_dates_scales_with_unit(rng, noise):
    y, dates = rng.standard_normal(90), np.datetime64("2024-03-01T00") + np.arange(90)
    datetime_fit = gpusmooth.fit(y, x=dates, noise=noise)
    numeric_fit = gpusmooth.fit(y, noise=noise)
    assert_allclose(datetime_fit.stderr(derivative=1), 24 * numeric_fit.stderr(derivative=1))
    assert_allclose(
        datetime_fit.interval(derivative=1, unit="h"), numeric_fit.interval(derivative=1)
    )


def make_degenerate_batch(rng, n):
    x = np.linspace(0, 1, n)
    y = np.vstack([
        draw_ar1_noise(rng, (2, n), 0.7), (1 + 9 * x) * rng.standard_normal(n), rng.random(n) < 0.2,
        np.full(n, 3.0), np.full(n, np.nan), np.where(np.arange(n) < 2, x, np.nan),
    ])  # fmt: skip
    y[1, ::4], y[1, 7] = np.nan, -9999
    return y, x


@pytest.mark.parametrize("tied", [False, True])
def test_band_is_independent_of_batch_backend_and_point_order(backend, rng, tied):
    y, x = make_degenerate_batch(rng, 170)
    x, w, at = np.round(x * 60) if tied else 60 * x, rng.uniform(0.5, 2, 170), np.arange(5.0, 60, 9)
    order = rng.permutation(170)
    fit = backend.fit(y[:, order], x=x[order], weights=w[order], frac=0.3)
    single_fits = [gpusmooth.fit(row, x=x, weights=w, frac=0.3) for row in y]
    for call in (
        lambda fit: fit.autocorrelation,
        lambda fit: fit.interval(at, derivative=1, simultaneous=True)[0],
        lambda fit: fit.interval(at, kind="prediction")[1],
    ):
        assert_allclose(call(fit), [call(single_fit) for single_fit in single_fits], 1e-6, 1e-9)
    stderr = fit.stderr()
    assert_allclose(stderr, [single_fit.stderr()[order] for single_fit in single_fits], 1e-6, 1e-9)
    assert_array_equal(np.isnan(stderr[:5]), np.isnan(y[:5, order]))
    assert not stderr[4].any() and np.isnan(stderr[5]).all()


@pytest.mark.parametrize("n", range(1, 8))
def test_bounds_of_short_series_are_ordered_or_nan(engine, rng, n):
    fit = gpusmooth.fit(rng.standard_normal((2, n)), frac=1, axis=1, engine=engine)
    lower, upper = fit.interval(simultaneous=True)
    assert np.isnan(lower).all() if n < 3 else not (lower > upper).any()
    assert n < 5 or np.isfinite(upper).all()


def test_errors_name_the_invalid_argument():
    fit = gpusmooth.fit(np.arange(20.0) ** 2)
    for call, pattern in [
        (lambda: gpusmooth.fit([1, 2], noise="white"), "noise='white'.*'independent'"),
        (lambda: gpusmooth.select_frac([1, 2], noise=None), "noise=None"),
        (lambda: fit.stderr(derivative=2), "Fit with degree=2"),
        (lambda: fit.interval(derivative=-1), "derivative=-1"),
        (lambda: fit.interval(simultaneous="yes"), "simultaneous='yes'"),
        (lambda: fit.interval(kind="prediction", derivative=1), "with derivative"),
        (lambda: fit.interval(kind="prediction", simultaneous=True), "with simultaneous"),
    ]:
        with pytest.raises((TypeError, ValueError), match=pattern):
            call()


def test_independent_noise_undercovers_under_correlation(rng):
    options = {"frac": 0.3, "noise": "independent"}
    assert estimate_coverage(rng, (100, 300), make_ar1_simulator(0.8), **options) < 0.6


@pytest.mark.parametrize("period", [12, 52.18])
def test_season_shorter_than_the_window_does_not_inflate_the_band(rng, period):
    y = 5 * np.sin(2 * np.pi * np.arange(1500) / period) + rng.standard_normal((20, 1500))
    fit = gpusmooth.fit(y, frac=0.35)
    lower, upper = fit.interval()
    assert fit.autocorrelation.min() > 0.7 and (upper - lower).mean() < 2
    assert np.mean((lower < 0) & (upper > 0)) > 0.95


def test_a_drift_under_white_noise_widens_the_band(rng):
    def simulate_drift(rng, shape, x):
        return draw_ar1_noise(rng, shape, 0.8) + rng.standard_normal(shape), 0, {}

    assert 0.9 < estimate_coverage(rng, (150, 1500), simulate_drift, frac=0.2) < 0.98


def test_auto_noise_has_a_band_wherever_independent_noise_does(engine, seed):
    y, options = cases.draw_case(seed)
    at, options = options.pop("at", None), options | {"it": None, "axis": 1, "engine": engine}
    fit, iid_fit = (gpusmooth.fit(y, noise=noise, **options) for noise in ("auto", "independent"))
    (lower, upper), curve = fit.interval(at), fit.predict(at)
    has_residuals = (np.sum(fit.robust_weights > 0, axis=1) - fit.df > 0.5)[:, None]
    assert np.isfinite(upper[np.isfinite(iid_fit.stderr(at)) & has_residuals]).all()
    assert not ((lower > curve) | (upper < curve)).any()
    single_fit = gpusmooth.fit(y[1], **cases.select_series_options(options, 1) | {"axis": 0})
    assert single_fit.iterations == fit.iterations[1]
