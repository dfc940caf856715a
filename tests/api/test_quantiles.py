"""Quantile curves, against exact local quantile regression and the true quantiles."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, signal, stats
from support import reference

import gpusmooth

X = np.linspace(0, 1, 400)


def solve_exact_quantiles(y, tau, radius, targets):
    """Yield the local linear quantile fit at each target, from the dual of its linear program."""
    for target in targets:
        kernel = reference.compute_kernel_weights(abs(X - target), radius, "tricube", True)
        in_window = kernel > 0
        bounds = np.outer(kernel[in_window], [tau - 1, tau])
        terms = np.vander(X[in_window] - target, 2, True)
        solution = optimize.linprog(-y[in_window], A_eq=terms.T, b_eq=[0, 0], bounds=bounds)
        yield -solution.eqlin.marginals[0]


@pytest.mark.parametrize(
    ("tau", "distribution", "scale"),
    [
        (0.9, stats.norm, 1),
        (0.9, stats.expon, 0.1 + 3 * X),
        (0.5, stats.t(2), 1),
        (0.1, stats.expon, 3),
    ],
)
def test_fit_is_close_to_the_exact_fit_and_as_accurate(rng, tau, distribution, scale):
    y = np.sin(3 * X) + scale * distribution.rvs(size=(4, 400), random_state=rng)
    indices = slice(0, 400, 33)
    true_quantile = (np.sin(3 * X) + scale * distribution.ppf(tau))[indices]
    actual = gpusmooth.lowess(y, x=X, bandwidth=0.2, quantile=tau)[:, indices]
    expected = np.array([list(solve_exact_quantiles(row, tau, 0.2, X[indices])) for row in y])
    exact_error = np.linalg.norm(expected - true_quantile)
    assert np.linalg.norm(actual - expected) < 0.6 * exact_error
    assert np.linalg.norm(actual - true_quantile) < 1.1 * exact_error


@pytest.mark.parametrize("tau", [0.02, 0.25, 0.5, 0.9, 0.99])
@pytest.mark.parametrize(
    "options",
    [
        {"neighbors": 12},
        {"frac": 1.0},
        {"frac": 0.3, "degree": 0, "kernel": "epanechnikov"},
        {"bandwidth": 0.1, "degree": 2, "kernel": "gaussian"},
    ],
    ids=str,
)
def test_fraction_below_each_curve_is_tau(rng, tau, options):
    y = np.sin(9 * X) + (0.1 + 3 * X) * rng.lognormal(size=(2, 400))
    curve = gpusmooth.lowess(y, x=X, quantile=tau, engine="matrix", **options)
    assert_allclose(np.mean(y < curve, axis=1), tau, atol=0.005)


def test_fraction_below_is_tau_locally_and_for_new_points(rng):
    y, new_y = 5 * X + (0.1 + 3 * X) * rng.lognormal(size=(2, 100, 400))
    curve = gpusmooth.lowess(y, frac=0.3, quantile=0.9)
    assert_allclose((y < curve).reshape(100, 8, 50).mean(axis=(0, 2)), 0.9, atol=0.02)
    assert 0.88 < np.mean(new_y < curve) < 0.92


def test_batch_matches_single_series_on_every_backend(backend, rng):
    y, x = rng.exponential(size=(4, 50)), rng.random(50)
    weights, at = rng.random((4, 50)) * (np.arange(50) != 4), np.array([1.2, 0.3])
    y[0, 5:9], y[1], y[2, 6], y[3] = np.nan, y[1] > 3, 1e9, np.nan
    options = {"x": x, "frac": 0.6, "quantile": 0.8}
    single_fits = [
        gpusmooth.fit(row, weights=w, **options) for row, w in zip(y, weights, strict=True)
    ]
    fit = backend.fit(y, weights=weights, **options)
    expected = [single_fit.fitted for single_fit in single_fits]
    assert_allclose(backend.lowess(y, weights=weights, **options), expected, 0, 1e-7)
    assert_allclose(fit.fitted, expected, 0, 1e-7)
    assert_allclose(
        fit.predict(at, 1), [single_fit.predict(at, 1) for single_fit in single_fits], 0, 1e-6
    )
    assert_allclose(
        fit.interval(at)[1], [single_fit.interval(at)[1] for single_fit in single_fits], 0, 1e-6
    )
    unweighted = gpusmooth.lowess(y, **options)
    assert_allclose(backend.lowess(y, at=x, **options)[1:], unweighted[1:], 0, 1e-7)


def test_fit_is_equivariant_under_scale_shift_and_sign(rng):
    y = X + rng.lognormal(size=400)
    curve = gpusmooth.lowess(y, frac=0.3, quantile=0.9)
    for scale, origin in [(1e-30, 0), (1e200, 0), (3, 1e5)]:
        transformed = gpusmooth.lowess(scale * y + origin, frac=0.3, quantile=0.9)
        assert_allclose((transformed - origin) / scale, curve, 1e-8)
    assert_allclose(-gpusmooth.lowess(-y, frac=0.3, quantile=0.1), curve, 1e-8)


@pytest.mark.parametrize("magnitude", [1e4, 1e300])
def test_fit_is_independent_of_outlier_magnitude(rng, magnitude):
    y, signs = X + rng.normal(size=400), rng.choice([-1, 0, 1], 400, p=[0.02, 0.96, 0.02])
    expected, actual = (
        gpusmooth.lowess(y + s * signs, frac=0.4, quantile=0.9) for s in (10, magnitude)
    )
    assert_allclose(actual, expected, atol=0.05)


def test_weights_act_as_repeated_points(rng):
    y = rng.normal(size=400)
    weights = np.where(y > 0, 5.0, 1.0)
    curve = gpusmooth.lowess(y, weights=weights, quantile=0.5)
    assert abs(np.average(y < curve, weights=weights) - 0.5) < 0.005
    assert abs(curve.mean() - np.median(np.repeat(y, weights.astype(int)))) < 0.05


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.9])
def test_constants_lines_and_ties_are_reproduced(rng, tau):
    spiked = np.where(np.arange(400) == 70, -1e12, 7.0)
    y = np.array([0 * X + 7e-20, 2 * X, spiked, rng.random(400) < 0.02, rng.poisson(20, 400)])
    curve = gpusmooth.lowess(y, quantile=tau)
    assert_allclose(curve[[0, 2]], [0 * X + 7e-20, 0 * X + 7], 1e-12)
    assert_allclose(curve[1], 2 * X, atol=1e-8)
    assert_allclose(curve[3], 0, atol=1e-3)
    assert abs(curve[4].mean() - stats.poisson(20).ppf(tau)) < 1


def test_low_quantile_recovers_the_baseline_under_peaks(rng):
    peaks = sum(100 * np.exp(-(((X - center) / 0.015) ** 2)) for center in (0.2, 0.45, 0.5, 0.8))
    baseline = gpusmooth.lowess(5 * X + peaks + rng.normal(0, 0.3, 400), frac=0.4, quantile=0.1)
    assert abs(baseline - 5 * X).max() < 0.7


@pytest.mark.parametrize("tau", [0.1, 0.02])
def test_a_sloped_baseline_under_tall_peaks_is_the_exact_solution(rng, tau):
    centers, heights = rng.uniform(0.1, 0.9, (8, 1)), rng.uniform(1e4, 1e5, (8, 1))
    peaks = np.sum(heights * np.exp(-0.5 * ((X - centers) / 0.005) ** 2), axis=0)
    y, indices = 20 * X + peaks + rng.normal(size=400), slice(0, 400, 57)
    actual = gpusmooth.lowess(y, x=X, bandwidth=0.4, quantile=tau)[indices]
    assert_allclose(actual, list(solve_exact_quantiles(y, tau, 0.4, X[indices])), atol=1)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("neighbors", [7, 20, 60])
@pytest.mark.parametrize("tau", [0.001, 0.05, 0.99, 0.999])
def test_quantiles_beyond_a_windows_resolution_are_accurate(rng, tau, neighbors, degree):
    y, options = rng.normal(size=(30, 250)), {"neighbors": neighbors, "degree": degree}
    actual = gpusmooth.lowess(y, quantile=tau, engine="matrix", **options)
    assert np.mean((actual - stats.norm.ppf(tau)) ** 2) < 0.8**2


def test_curve_stays_in_range_but_extrapolates_a_linear_trend(backend, rng):
    x, at = np.r_[0.0:30, 50:80], np.linspace(-20, 100, 41)
    rain = rng.exponential(8, 60) * (rng.random(60) < np.linspace(0.9, -0.3, 60))
    y, options = np.array([rain, -rain, rng.normal(size=60), 2 * x]), {"x": x, "neighbors": 12}
    for tau in (0.01, 0.8):
        actual = backend.lowess(y, at=at, quantile=tau, **options)
        assert_allclose(backend.fit(y, quantile=tau, **options).predict(at), actual, atol=1e-7)
        interior = actual[:, (at >= 0) & (at <= 79)].T
        assert np.all((y.min(axis=1) <= interior) & (interior <= y.max(axis=1)))
        assert actual[0].min() >= 0 >= actual[1].max()
        assert_allclose(actual[3], 2 * at, atol=1e-3)


def test_a_dry_season_does_not_lower_the_wet_seasons_quantile(rng):
    x = np.arange(2000.0)
    probability = 0.3 + 0.28 * np.cos(2 * np.pi * x / 100)
    rain = rng.exponential(8, (20, 2000)) * (rng.random((20, 2000)) < probability)
    actual = gpusmooth.lowess(rain, period=100, bandwidth=8, quantile=0.75).mean(axis=0)
    assert_allclose(actual[[0, 50]], [8 * np.log(0.58 / 0.25), 0], 0.1, 0.05)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("tau", [0.1, 0.5])
def test_narrow_window_bands_have_nominal_coverage_under_correlation(rng, tau, degree):
    y = signal.lfilter([0.8], [1, -0.6], rng.normal(size=(120, 350)))[:, 50:]
    lower, upper = gpusmooth.fit(y, neighbors=30, degree=degree, quantile=tau).interval()
    expected = stats.norm.ppf(tau)
    assert 0.91 < np.mean((lower < expected) & (expected < upper)) < 0.99


@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_bands_have_nominal_coverage(rng, noise):
    y = X + (1 + 4 * X) * rng.exponential(size=(200, 400))
    true_quantile = X + (1 + 4 * X) * np.log(10)
    fit = gpusmooth.fit(y, x=X, frac=0.4, quantile=0.9, noise=noise)
    (lower, upper), slope = fit.interval(), 1 + 4 * np.log(10)
    assert 0.91 < np.mean((lower < true_quantile) & (true_quantile < upper)) < 0.98
    lower, upper = fit.interval(derivative=1)  # which is conservative
    assert 0.95 < np.mean((lower < slope) & (slope < upper)) < 0.99
    assert_allclose(fit.residuals, y - fit.fitted)
    assert_allclose(fit.df, gpusmooth.fit(y, x=X, frac=0.4, it=0).df)
    assert np.all(fit.robust_weights == 1) and not fit.iterations.any()
    assert abs(fit.autocorrelation.mean()) < 0.05


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"quantile": value}, ValueError, "between 0 and 1") for value in (0, 1, 90, np.nan)),
        *(({"quantile": value}, TypeError, "Pass one") for value in ("0.9", True, [0.1, 0.9])),
        ({"quantile": 0.9, "family": "poisson"}, ValueError, "family='poisson'"),
        ({"quantile": 0.9, "it": 3}, ValueError, "it=3"),
        ({"quantile": 0.9, "side": "left", "neighbors": 3}, ValueError, "side='left'"),
    ],
)
def test_invalid_arguments_raise(options, error, message):
    for function in (gpusmooth.lowess, gpusmooth.fit):
        with pytest.raises(error, match=message):
            function([1, 2, 3], **options)


def test_sigma_and_prediction_band_raise():
    fit = gpusmooth.fit([1, 3, 2, 5, 4, 8], quantile=0.5)
    with pytest.raises(ValueError, match="no sigma"):
        _ = fit.sigma
    with pytest.raises(ValueError, match="two quantiles"):
        fit.interval(kind="prediction")
