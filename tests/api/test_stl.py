"""`stl` compared with statsmodels, R and a reference implementation, on arrays."""

import shutil
import subprocess
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import stl_reference

import gpusmooth

statsmodels_seasonal = pytest.importorskip("statsmodels.tsa.seasonal")


def make_seasonal_series(rng, series_count, n, period):
    t = np.arange(n)
    season = 3 * np.sin(2 * np.pi * t / period) + np.cos(4 * np.pi * t / period)
    return 20 + np.sin(5 * t / n) + season + rng.standard_t(3, (series_count, n))


def run_statsmodels(y, inner_iter=None, outer_iter=None, **options):
    fit = statsmodels_seasonal.STL(y, **options).fit(inner_iter, outer_iter)
    return fit.trend, fit.seasonal, fit.resid, fit.weights


def assert_matches_statsmodels(actual, y, atol, **options):
    for row in (0, len(y) - 1):
        assert_allclose(
            [component[row] for component in actual], run_statsmodels(y[row], **options), 0, atol
        )


@pytest.mark.parametrize(
    "options",
    [
        {"inner_iter": 2},
        {"robust": True, "outer_iter": 2, "inner_iter": 1},
        {"seasonal": 15, "trend": 61, "trend_deg": 0, "low_pass_jump": 9, "inner_iter": 1},
    ],
)
def test_every_backend_equals_statsmodels(backend, rng, options):
    y = make_seasonal_series(rng, 3, 43, 4)
    assert_matches_statsmodels(backend.stl(y, period=4, **options), y, 1e-10, period=4, **options)


@pytest.mark.parametrize(
    ("n", "period", "robust"),
    [(460, 23, False), (460, 23, True), (8760, 24, False), (8760, 24, True), (3650, 365, False)],
)
def test_long_series_equal_statsmodels(rng, n, period, robust):
    y = make_seasonal_series(rng, 7, n, period)
    actual = gpusmooth.stl(y, period=period, robust=robust)
    assert_matches_statsmodels(actual, y, 1e-4 if robust else 1e-8, period=period, robust=robust)


@pytest.mark.parametrize(
    ("n", "options"),
    [
        (2600, {"trend": 2401}),  # whose radius is long enough for STL to round the kernel
        (700, {"trend": 301, "low_pass": 151, "trend_deg": 0, "outer_iter": 1}),
        (40_000, {"trend": 151}),  # too narrow for a slope, at the ends too
    ],
)
def test_wide_windows_equal_statsmodels(rng, n, options):
    y, options = make_seasonal_series(rng, 2, n, 12), {"period": 12, "inner_iter": 1, **options}
    assert_matches_statsmodels(gpusmooth.stl(y, **options), y, 1e-8, **options)


def test_random_options_equal_statsmodels(seed):
    rng = np.random.default_rng(seed)
    period = int(rng.integers(2, 14))
    n = int(rng.integers(period, period * rng.choice([3, 8, 40])))
    options = {"period": period, "seasonal": int(rng.choice([3, 5, 7, 13, 35]))}
    for name in ("seasonal", "trend", "low_pass"):
        if name != "seasonal" and rng.random() < 0.4:
            options[name] = (period + int(rng.integers(1, 60))) | 1
        options[f"{name}_deg"] = int(rng.random() < 0.7)
        options[f"{name}_jump"] = int(rng.choice([1, 1, 2, 5, 11]))
    # If the seasonal component interpolates y, the robustness weights depend only on rounding.
    if n > 5 * period and options["seasonal"] > 5:
        options["outer_iter"] = int(rng.integers(0, 4))
    y = make_seasonal_series(rng, 7, n, period)
    y[1, :: 2 + seed % 3] = np.nan if seed % 2 else 0  # gaps give each series its own windows
    engine = "matrix" if seed % 4 < 2 else "auto"
    assert_matches_statsmodels(gpusmooth.stl(y, engine=engine, **options), y, 1e-8, **options)


def test_empty_windows_equal_statsmodels(backend, rng):
    y = make_seasonal_series(rng, 2, 60, 3)
    y[:, 20:38] += 300 * rng.standard_normal((2, 18))
    y[:, :21:3] += 300 * rng.standard_normal((2, 7))
    options = {"period": 3, "outer_iter": 2, "inner_iter": 1}
    assert_matches_statsmodels(backend.stl(y, **options), y, 1e-8, **options)


@pytest.mark.skipif(shutil.which("Rscript") is None, reason="needs R")
def test_periodic_equals_r(rng, tmp_path):
    y = make_seasonal_series(rng, 1, 131, 7)[0]
    np.savetxt(tmp_path / "y", y)
    script = """y <- ts(scan("y", quiet = TRUE), frequency = 7)
    non_robust <- stl(y, "periodic", s.jump = 1, t.jump = 1, l.jump = 1, l.window = 9, inner = 5)
    robust <- stl(y, "periodic", robust = TRUE)
    cat(sprintf("%.17g", c(non_robust$time.series[, 2:1], robust$time.series[, 2:1])))"""
    process = subprocess.run(
        ["Rscript", "-e", script], cwd=tmp_path, capture_output=True, check=True
    )
    non_robust, robust = np.array(process.stdout.split(), float).reshape(2, 2, -1)
    assert_allclose(gpusmooth.stl(y, period=7, seasonal="periodic")[:2], non_robust, 0, 1e-8)
    r_options = {"low_pass": 7, "inner_iter": 1, "seasonal_jump": 132, "trend_jump": 2}
    actual = gpusmooth.stl(y, period=7, seasonal="periodic", robust=True, **r_options)
    assert_allclose(actual[:2], robust, 0, 1e-4)


@pytest.mark.parametrize(
    ("periods", "windows", "iterate", "robust"),
    [((6, 30), None, 2, False), ((30, 6), (9, 21), 3, True), ((6,), None, 2, False)],
)
def test_several_periods_equal_mstl(rng, periods, windows, iterate, robust):
    y = make_seasonal_series(rng, 2, 400, 6) + make_seasonal_series(rng, 2, 400, 30)
    actual = gpusmooth.stl(y, period=periods, seasonal=windows, iterate=iterate, robust=robust)
    options = {"windows": windows, "iterate": iterate, "stl_kwargs": {"robust": robust}}
    expected = statsmodels_seasonal.MSTL(y[1], periods=periods, **options).fit()
    atol = 1e-4 if robust else 1e-8
    seasons = np.array(actual.seasonal)[np.argsort(periods), 1]
    assert actual.period == periods
    assert_allclose(seasons.T, expected.seasonal.reshape(400, -1), 0, atol)
    for name in ("trend", "resid", "weights"):
        assert_allclose(getattr(actual, name)[1], getattr(expected, name), 0, atol)


def test_a_period_is_skipped_for_series_of_at_most_two_cycles(rng):
    y, x = make_seasonal_series(rng, 3, 100, 6), np.tile(np.arange(100.0), (3, 1))
    x[1, 60:], x[2, 12:] = np.nan, np.nan
    actual = gpusmooth.stl(y, x=x, period=(6, 30))
    with warnings.catch_warnings(action="ignore"):
        expected = statsmodels_seasonal.MSTL(y[1, :60], periods=(6, 30)).fit()
    assert_allclose(actual.trend[1, :60], expected.trend, 0, 1e-9)
    assert_allclose(actual.seasonal[0][1, :60], expected.seasonal, 0, 1e-9)
    assert not actual.seasonal[1][1, :60].any() and actual.seasonal[1][0].all()
    assert np.isnan(actual.trend[2]).all() and np.isnan(actual.trend[1, 60:]).all()
    assert_allclose(gpusmooth.stl(y[1, :60], period=(6, 30)).trend, expected.trend, 0, 1e-9)


@pytest.mark.parametrize("outer_iter", [0, 1])
def test_missing_values_and_weights_equal_the_reference(backend, rng, outer_iter):
    y, prior_weights = make_seasonal_series(rng, 4, 47, 4), rng.uniform(0.2, 3, (4, 47))
    y[0, rng.random(47) < 0.3], y[1, :22], y[2, 1::4], y[3, 10:30] = np.nan, np.nan, np.inf, np.nan
    prior_weights[:, 40], prior_weights[0, 44] = 0, np.nan
    actual = backend.stl(y, period=4, weights=prior_weights, inner_iter=2, outer_iter=outer_iter)
    for row in range(4):
        with np.errstate(invalid="ignore"):
            expected = stl_reference.compute_stl(y[row], 4, prior_weights[row], 2, outer_iter)
        assert_allclose([actual.trend[row], actual.seasonal[row]], expected, 0, 1e-9)
    is_missing = ~np.isfinite(y + prior_weights)
    assert_allclose(
        actual.resid, np.where(is_missing, np.nan, y - actual.trend - actual.seasonal), 0, 1e-12
    )
    assert_array_equal(np.isnan(actual.weights), is_missing)
    assert not actual.weights[:, 40].any()


def test_shared_weights_equal_the_reference(engine, rng):
    y, prior_weights = make_seasonal_series(rng, 8, 50, 4), rng.uniform(1, 3, 50)
    actual = gpusmooth.stl(y, period=4, weights=1e200 * prior_weights, engine=engine)
    expected = stl_reference.compute_stl(y[7], 4, prior_weights)
    assert_allclose([actual.trend[7], actual.seasonal[7]], expected, 0, 1e-10)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(("n", "period"), [(460, 23), (120, 12), (140, 7)])
def test_a_line_and_a_season_are_recovered_despite_missing_values(rng, n, period, robust):
    pattern = rng.standard_normal(period)
    season = np.resize((pattern - pattern.mean()) / pattern.std(), n)
    line = 5 + 10 * np.arange(n) / n
    y = np.where(rng.random((30, n)) < 0.2, np.nan, line + season)
    actual = gpusmooth.stl(y, period=period, robust=robust)
    assert abs(actual.trend - line).max() < 0.05 and abs(actual.seasonal - season).max() < 0.05


@pytest.mark.parametrize("robust", [False, True])
def test_rarely_observed_phases_cause_no_spurious_seasonality(backend, rng, robust):
    season = -np.cos(2 * np.pi * np.arange(14 * 12) / 12)
    y = np.where(season > -0.4, season + 0.05 * rng.standard_normal((2, len(season))), np.nan)
    y[0, [60, 72]], y[1, 11] = (-1.0, 0.5), 0.9  # a steep slope; a single false value
    actual = backend.stl(y, period=12, robust=robust)
    assert np.abs(actual.trend).max() < 0.7
    assert np.abs((actual.trend + actual.seasonal)[:, season < -0.4]).max() < 0.4


def test_a_long_gap_is_interpolated_and_not_extrapolated(rng):
    y = make_seasonal_series(rng, 20, 1200, 12)
    complete = gpusmooth.stl(y, period=12)
    y[:, :300] = y[:, 600:900] = np.nan
    actual = gpusmooth.stl(y, period=12)
    assert abs(actual.trend - 20).max() < 3 * abs(complete.trend - 20).max()
    assert abs(actual.seasonal).max() < 3 * abs(complete.seasonal).max()


@pytest.mark.parametrize("seasonal", [7, "periodic"])
def test_degenerate_series_do_not_affect_other_rows(backend, rng, seasonal):
    y = make_seasonal_series(rng, 5, 30, 4)
    y[1], y[2], y[3, 1:], y[4, 7] = np.nan, 0.1, np.nan, 1e308
    options = {"period": 4, "seasonal": seasonal, "outer_iter": 1, "inner_iter": 1}
    actual = np.array(tuple(backend.stl(y, **options)))
    assert_allclose(actual[:, 0], gpusmooth.stl(y[0], **options), 0, 1e-10)
    assert np.isnan(actual[:, 1]).all()
    assert_array_equal(actual[:, 2], np.broadcast_to([[0.1], [0], [0], [1]], (4, 30)))
    assert_array_equal(actual[:2, 3], np.broadcast_to([[y[3, 0]], [0]], (2, 30)))


@pytest.mark.parametrize("shape", [(0,), (3,), (0, 20), (2, 0), (2, 3)])
def test_series_shorter_than_a_period_give_nan(shape):
    for component in gpusmooth.stl(np.ones(shape), period=4):
        assert component.shape == shape and np.isnan(component).all()


def test_chunks_preserve_axes_and_dtype(rng):
    y = make_seasonal_series(rng, 700, 101, 5).reshape(7, 100, 101).astype(np.float32)
    y[6, 50, 3] = np.nan
    actual = gpusmooth.stl(y.transpose(0, 2, 1), period=5, axis=1, workers=2)
    assert actual.trend.dtype == np.float32 and actual.seasonal.shape == (7, 101, 100)
    for index in [(0, 0), (6, 99)]:
        expected = run_statsmodels(y[index], period=5)
        assert_allclose(
            [component[index[0], :, index[1]] for component in actual], expected, 0, 1e-5
        )


def test_float32_is_accurate_on_a_cuda_gpu_with_slow_float64(install_device, cupy, rng):
    install_device("l4")
    y = make_seasonal_series(rng, 2, 43, 4).astype(np.float32)
    options = {"inner_iter": 1, "outer_iter": 1}
    actual = gpusmooth.stl(cupy.asarray(y), period=4, **options)
    assert actual.trend.dtype == np.float32
    assert_matches_statsmodels(
        [component.get() for component in actual], y, 2e-6, period=4, **options
    )


def test_dask_stays_lazy(rng):
    da = pytest.importorskip("dask.array")
    y, x = make_seasonal_series(rng, 6, 70, 4), np.delete(np.arange(72), [5, 9])
    actual = gpusmooth.stl(da.from_array(y, (2, 30)), x=x, period=(4, 9))
    expected = gpusmooth.stl(y, x=x, period=(4, 9))
    assert isinstance(actual.trend, da.Array)
    assert_allclose(
        da.compute(actual.trend, *actual.seasonal), [expected.trend, *expected.seasonal], 0, 1e-12
    )


def test_pytorch_gradient_matches_finite_differences(rng):
    torch = pytest.importorskip("torch")
    y, step = make_seasonal_series(rng, 2, 30, 4), rng.standard_normal((2, 30))
    y[1, 5] = np.nan
    options = {"period": 4, "outer_iter": 1, "inner_iter": 1}
    tensor = torch.tensor(y, requires_grad=True)
    (gpusmooth.stl(tensor, **options).seasonal ** 2).sum().backward()
    low, high = (gpusmooth.stl(y + h * step, **options).seasonal ** 2 for h in (-1e-6, 1e-6))
    assert_allclose(np.sum(tensor.grad.numpy() * step), np.sum(high - low) / 2e-6, 1e-6)


def test_jax_jit_matches_numpy(rng):
    jax = pytest.importorskip("jax")
    y = make_seasonal_series(rng, 2, 30, 4).astype(np.float32)
    actual = jax.jit(lambda y: gpusmooth.stl(y, period=4).trend)(y)
    assert_allclose(actual, gpusmooth.stl(y, period=4).trend, 1e-6)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("period", value) for value in (None, 1, -4, 4.5, True, (), (4, 1), "7D", "1Y", "soon")],
        *[("seasonal", value) for value in (8, 1, 7.0, "per", (7, 9))],
        *[("trend", 3), ("trend", 10), ("low_pass", 3), ("trend_deg", 2), ("low_pass_jump", 0)],
        *[("inner_iter", 0), ("outer_iter", -1), ("iterate", 0), ("robust", "yes")],
        *[("weights", -np.ones(20)), ("x", np.arange(20) ** 1.5), ("x", np.arange(20) // 2)],
    ],
)
def test_errors_name_the_argument_and_a_remedy(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b.*\. (Pass|Resample|Average) "):
        gpusmooth.stl(np.ones(20), **{"period": 4, name: value})
