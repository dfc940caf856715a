import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases, reference

import gpusmooth


@pytest.mark.parametrize("name", ["0", "1", "2", "0w", "1w", "2w"])
def test_standard_errors_match_r(backend, r_values, name):
    weights = r_values["w"] if "w" in name else None
    options = {"frac": 0.5, "it": 0, "degree": int(name[0]), "noise": "independent"}
    fit = backend.fit(r_values["y"], x=r_values["x"], weights=weights, **options)
    assert_allclose(fit.fitted, r_values["fit" + name], 0, 1e-8)
    assert_allclose(fit.stderr(), r_values["se" + name], 0, 1e-8)
    assert_allclose(fit.predict(r_values["at"]), r_values["newfit" + name], 0, 1e-8)
    assert_allclose(fit.stderr(r_values["at"]), r_values["newse" + name], 0, 1e-8)
    assert_allclose(
        [fit.sigma, fit.df], [r_values["sigma" + name][0], r_values["df" + name][0]], 0, 1e-8
    )


@pytest.mark.parametrize("kind", ["uniform", "clustered", "log-normal", "tied"])
@pytest.mark.parametrize(("degree", "kernel"), [(1, "tricube"), (2, "tricube"), (1, "biweight")])
def test_diagnostics_match_the_smoother_matrix(backend, rng, kind, degree, kernel):
    x, w = cases.X_KINDS[kind](rng, 400), rng.uniform(0.5, 2, 400)
    y = cases.draw_noisy_sine(rng, x)
    y[::9] = np.nan
    observed_mask, options = ~np.isnan(y), {"frac": 0.5, "degree": degree, "kernel": kernel}
    fit = backend.fit(y, x=x, weights=w, it=3, noise="independent", **options)
    details = {}
    assert_allclose(
        fit.residuals, y - reference.smooth(y, x, weights=w, details=details, **options), 0, 1e-9
    )
    assert_allclose(fit.robust_weights[observed_mask], details["robustness"], 0, 1e-8)
    rows = gpusmooth.smoother_matrix(
        x[observed_mask], weights=w[observed_mask] * details["robustness"], **options
    )
    assert_allclose(fit.leverage[observed_mask], rows.diagonal(), 0, 1e-8)
    assert_allclose(fit.df, rows.trace(), 1e-8)
    scale = fit.stderr()[observed_mask] / np.sqrt(rows**2 @ (1 / w[observed_mask]))
    assert_allclose(scale, scale[0], 1e-7)
    assert np.isnan([fit.leverage[0], fit.stderr()[0], fit.robust_weights[0]]).all()


@pytest.mark.parametrize("derivative", [1, 2])
@pytest.mark.parametrize("series_count", [1, 30])
def test_derivatives_match_the_reference(backend, rng, derivative, series_count):
    x, at = 5 * rng.random(250), np.linspace(-0.2, 5, 40)
    y = cases.draw_noisy_sine(rng, np.broadcast_to(x, (series_count, 250)))
    for it in (0, 2):
        actual = backend.fit(y, x=x, frac=0.5, degree=2, it=it).predict(at, derivative)[-1]
        expected = reference.smooth(
            y[-1], x, frac=0.5, degree=2, it=it, at=at, derivative=derivative
        )
        assert_allclose(actual, expected, 0, 1e-8)


def test_slope_over_dates_is_per_day_or_per_unit(backend):
    dates = np.datetime64("2024-03-01T00", "s") + 3600 * np.arange(30)
    fit = backend.fit(2.0 * np.arange(30), x=dates)
    assert_allclose(fit.predict(derivative=1), 48)
    assert_allclose(fit.predict(derivative=1, unit=np.timedelta64(2, "s")), 2 / 1800)
    assert_allclose(fit.predict(dates[:2].astype("M8[ns]"), 1, unit="h"), 2)
    assert_allclose(fit.predict("2024-03-01T05:30", 1, unit=np.timedelta64(30, "m")), 1)


@pytest.mark.parametrize(
    ("it", "outlier_fraction", "weighted"),
    [(0, 0, False), (0, 0, True), (3, 0, False), (3, 0.05, False), (3, 0, True)],
)
@pytest.mark.parametrize(("n", "frac"), [(60, 0.5), (200, 0.25)])
@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_bands_have_nominal_coverage(rng, noise, n, frac, it, outlier_fraction, weighted):
    x, w = np.linspace(0, 1, n), rng.uniform(0.5, 2, n) if weighted else np.ones(n)
    y = 2 * x + rng.standard_normal((1500, n)) / np.sqrt(w)
    y += 20 * (rng.random(y.shape) < outlier_fraction)
    fit = gpusmooth.fit(y, x=x, frac=frac, it=it, weights=w if weighted else None, noise=noise)
    new_y = 2 * x + rng.standard_normal(y.shape)
    for kind, true_values in [("confidence", 2 * x), ("prediction", new_y)]:
        lower, upper = fit.interval(kind=kind)
        assert 0.93 < np.mean((lower < true_values) & (true_values < upper)) < 0.97


def test_bands_use_students_t(backend, r_values):
    stats = pytest.importorskip("scipy.stats")
    fit = backend.fit(r_values["y"], x=r_values["x"], frac=0.5, it=0, noise="independent")
    residual_df = np.sum((np.eye(60) - gpusmooth.smoother_matrix(r_values["x"], frac=0.5)) ** 2)
    lower, upper = fit.interval(r_values["at"], level=0.8)
    assert_allclose((lower + upper) / 2, r_values["newfit1"], 0, 1e-10)
    assert_allclose((upper - lower) / 2, stats.t.ppf(0.9, residual_df) * r_values["newse1"], 1e-9)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_stderr_scales_with_y_and_not_with_weights(backend, r_values, unit, noise):
    scaled, expected = (
        backend.fit(r_values["y"] * factor, x=r_values["x"], noise=noise).stderr()
        for factor in (unit, 1)
    )
    assert_allclose(scaled / unit, expected, 1e-9)
    fit = backend.fit(r_values["y"], x=r_values["x"], weights=np.full(60, unit), noise=noise)
    assert_allclose(fit.stderr(), expected, 1e-9)


def test_degenerate_series_do_not_affect_other_rows(backend, rng):
    y = rng.standard_normal((4, 30))
    y[0], y[1, 1:], y[2] = np.nan, np.nan, 5.0
    fit = backend.fit(y)
    assert_array_equal(fit.sigma[:3], [np.nan, np.nan, 0])
    assert_allclose(fit.df[:2], [np.nan, 1])
    assert_allclose(fit.interval()[1][3], backend.fit(y[3]).interval()[1], 0, 1e-12)


def test_fit_is_lazy_and_unaffected_by_later_writes(rng, monkeypatch):
    y = rng.standard_normal(30)
    expected = gpusmooth.fit(y.copy()).interval()
    with monkeypatch.context() as patch:
        patch.setattr("gpusmooth._engines.matrix.windows.KernelMatrix.compute_variance", None)
        fit = gpusmooth.fit(y)
        fit.fitted[:], fit.robust_weights[:], fit.leverage[:], y[:] = 0, 0, 0, 0
    assert_array_equal(fit.interval(), expected)
    assert fit.leverage.any() and fit.robust_weights.any()


@pytest.mark.parametrize("it", [1, 3])
def test_robust_sigma_and_stderr_match_the_documented_formulas(matrix_backend, rng, it):
    x, prior_weights = rng.random(80), rng.uniform(0.5, 2, 80)
    y = np.sin(5 * x) + rng.standard_t(3, 80)
    fit = matrix_backend.fit(y, x=x, weights=prior_weights, it=it, noise="independent")
    robustness, residuals = fit.robust_weights, fit.residuals
    # Adding 1e-100 makes the outliers still count as neighbors.
    rows = gpusmooth.smoother_matrix(x, weights=prior_weights * robustness + 1e-100)
    residual_df = robustness @ (1 - 2 * rows.diagonal() + (rows**2).sum(axis=1))
    z = np.linspace(-1, 1, 20_001) * 6 * 0.6744897501960817  # out to six median residuals
    density = (1 - (z / z[-1]) ** 2) ** 2 * np.exp(-(z**2) / 2)
    variance_ratio = density @ z**2 / density.sum()
    residual_variance = (prior_weights * robustness) @ residuals**2 / residual_df
    assert_allclose(fit.sigma**2, residual_variance / variance_ratio, 2e-4)

    u_squared = 1 - np.sqrt(robustness)  # ψ(u) = u(1 - u²)², so ψ′ = (1 - u²)(1 - 5u²)
    psi_derivative = (1 - u_squared) * (1 - 5 * u_squared)
    gain = prior_weights @ robustness / (prior_weights @ psi_derivative)
    psi_variance = (prior_weights * robustness**2) @ residuals**2 / residual_df
    psi_variance = psi_variance * robustness.sum() / (robustness @ robustness)
    assert_allclose(
        fit.stderr(), gain * np.sqrt(psi_variance * (rows**2 @ (1 / prior_weights))), 1e-9
    )


@pytest.mark.parametrize("it", [0, 2])
def test_zero_weight_points_do_not_affect_diagnostics(backend, rng, it):
    y, prior_weights = rng.standard_normal(90), 1.0 * (np.arange(90) < 60)
    options = {"bandwidth": 8.0, "it": it}
    fit, expected = backend.fit(y, weights=prior_weights, **options), backend.fit(y[:60], **options)
    assert_allclose([fit.sigma, fit.df], [expected.sigma, expected.df], 1e-10)
    assert not fit.robust_weights[60:].any() and not fit.leverage[60:].any()
