"""`family` and `quantile` through containers, Dask, tensors, plots and the window options."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth

RESPONSES = [{"family": "poisson"}, {"family": "binomial"}, {"quantile": 0.8}]
parametrize_response = pytest.mark.parametrize("response", RESPONSES, ids=str)


@pytest.fixture
def weighted_sample(rng):
    """Return values that are valid for every response, with one missing, and their weights."""
    y, weights = rng.uniform(0.05, 0.95, (2, 40)), rng.uniform(2, 9, (2, 40))
    y[0, 3], y[1, 8] = np.nan, 1.0
    return y, weights


@parametrize_response
def test_dask_and_labeled_containers_match_arrays(weighted_sample, response):
    da, pd, xr = map(pytest.importorskip, ("dask.array", "pandas", "xarray"))
    (y, weights), days = weighted_sample, pd.date_range("2024-01-01", periods=40)
    expected = gpusmooth.fit(y, weights=weights, **response)
    data_array = xr.DataArray(da.from_array(y, (1, 20)), {"time": days}, ("site", "time"))
    fit = gpusmooth.fit(data_array, weights=data_array.copy(data=weights), **response)
    assert fit.fitted.chunks and fit.df.dims == ("site",)
    assert_allclose(fit.residuals, expected.residuals, 1e-7)
    assert_allclose(fit.interval(days[2:5])[1], expected.interval([2, 3, 4])[1], 1e-7)
    assert_allclose(fit.stderr(derivative=1, unit="W"), 7 * expected.stderr(derivative=1), 1e-7)

    frame = gpusmooth.lowess(pd.DataFrame(y.T, days), weights=weights.T, **response)
    assert_allclose(frame.T, expected.fitted, 1e-7)
    columns = {"site": np.repeat([0, 1], 40), "day": np.tile(days, 2), "y": y.ravel()}
    table = pd.DataFrame(columns | {"w": weights.ravel()})
    groups = gpusmooth.grouped(table, "y", by="site")
    lower, _ = gpusmooth.fit(groups, x="day", weights="w", **response).interval()
    assert_allclose(lower, expected.interval()[0].ravel(), 1e-7)


@pytest.mark.parametrize("library", ["astropy.units", "pint"])
def test_rate_has_the_unit_of_counts_per_exposure(weighted_sample, library):
    units, (y, weights) = pytest.importorskip(library), weighted_sample
    counts, seconds = units.Quantity(y, "count"), units.Quantity(weights, "s")
    fit = gpusmooth.fit(counts, weights=seconds, family="poisson")
    expected = gpusmooth.lowess(y, weights=weights, family="poisson")
    for actual in (fit.fitted, gpusmooth.lowess(counts, weights=seconds, family="poisson")):
        assert abs(actual / units.Quantity(60 * expected, "count/min") - 1)[1].max() < 1e-9
    assert type(fit.sigma) is np.ndarray
    gpusmooth.lowess(counts, weights=seconds, quantile=0.9).to("count")


def test_exposure_unit_that_would_be_lost_raises(weighted_sample):
    pint, xr = map(pytest.importorskip, ("pint", "xarray"))
    counts, seconds = map(xr.DataArray, map(pint.Quantity, weighted_sample, ["count", "s"]))
    with pytest.raises(TypeError, match="weights has a unit"):
        gpusmooth.lowess(counts, weights=seconds, axis="dim_1", family="poisson")


@pytest.mark.parametrize("response", [*RESPONSES, {"family": "poisson", "it": 2}], ids=str)
def test_gradients_match_finite_differences(weighted_sample, rng, response):
    torch = pytest.importorskip("torch")
    (y, weights), at = weighted_sample, np.array([-1, 3.5, np.nan])
    y[1, 8], y[0, 20], weights[1, 5] = 0.5, 0.99, 0

    def sum_results(y, weights):
        fit = gpusmooth.fit(y, weights=weights, **response)
        curve = gpusmooth.lowess(y, weights=weights, **response)
        results = [curve, fit.residuals, fit.predict(at, 1), *fit.interval(at)]
        return sum(result[result == result].sum() for result in results)

    tensors = [torch.tensor(array, requires_grad=True) for array in (y, weights)]
    sum_results(*tensors).backward()
    y_step, weight_step = 1e-7 * rng.normal(size=(2, 2, 40)) * (weights > 0)
    expected = (
        sum_results(y + y_step, weights + weight_step)
        - sum_results(y - y_step, weights - weight_step)
    ) / 2
    grad_y, grad_weights = (tensor.grad.numpy() for tensor in tensors)
    actual = np.sum(grad_y * y_step) + np.sum(grad_weights * weight_step)
    assert_allclose(actual, expected, 1e-4)


@parametrize_response
def test_jax_jit_matches_numpy(weighted_sample, response):
    jax = pytest.importorskip("jax")
    actual = jax.jit(lambda y: gpusmooth.lowess(y, **response))(weighted_sample[0])
    assert_allclose(actual, gpusmooth.lowess(weighted_sample[0], **response), 1e-4)


@parametrize_response
def test_cupy_float32_matches_numpy_on_a_gpu_with_slow_float64(
    install_device, cupy, weighted_sample, response
):
    install_device("l4")
    y, weights = (array.astype(np.float32) for array in weighted_sample)
    actual = gpusmooth.lowess(cupy.asarray(y), weights=cupy.asarray(weights), **response)
    assert actual.dtype == np.float32
    assert_allclose(actual.get(), gpusmooth.lowess(y, weights=weights, **response), 1e-4)


@parametrize_response
def test_plot_draws_the_curve_of_the_response(weighted_sample, response):
    pyplot, (y, weights) = pytest.importorskip("matplotlib.pyplot"), weighted_sample
    fit = gpusmooth.fit(y, weights=weights, **response)
    points, _, curve = fit.plot(1).axes[0].lines
    pyplot.close("all")
    assert_allclose(curve.get_ydata(), fit.fitted[1])
    assert_allclose(points.get_ydata(), (y / weights if "poisson" in response.values() else y)[1])


def test_estimators_forward_family_and_quantile(weighted_sample):
    estimators, (y, weights) = pytest.importorskip("gpusmooth.sklearn"), weighted_sample
    x, rates = np.arange(40.0)[:, None], y[1] / weights[1]
    regressor = estimators.LowessRegressor(family="poisson").fit(x, rates, weights[1])
    expected = gpusmooth.lowess(y[1], weights=weights[1], family="poisson")
    assert_allclose(regressor.predict(x), expected)
    baselines = estimators.LowessSmoother(quantile=0.1).fit_transform(y)
    assert_allclose(baselines, gpusmooth.lowess(y, quantile=0.1))
    with pytest.raises(ValueError, match="one predictor"):
        estimators.LowessRegressor(quantile=0.5).fit(np.hstack([x, x]), rates)


@pytest.mark.parametrize("family", ["poisson", "binomial"])
@pytest.mark.parametrize("span", [{"neighbors": 12}, {"bandwidth": 9.5}], ids=str)
def test_causal_fit_is_independent_of_later_points(backend, rng, family, span):
    y, weights = rng.random((3, 40)) * (rng.random((3, 40)) < 0.4), rng.uniform(1, 2, (3, 40))
    y[0, :25], y[1, 30:], y[2, 30] = 0.01 * y[0, :25], 1e15, 1.5
    options, at = {"family": family, "side": "left", **span}, np.array([10.5, 24, 33])
    prefix_fit = gpusmooth.fit(y[:, :25], weights=weights[:, :25], noise="independent", **options)
    fit = backend.fit(y, weights=weights, noise="independent", **options)
    assert_allclose(backend.lowess(y, weights=weights, **options)[:, :25], prefix_fit.fitted, 1e-7)
    assert_allclose(np.array(fit.interval(at))[..., :2], prefix_fit.interval(at[:2]), 1e-7)
    assert np.isfinite(fit.predict(at)[2, 2])  # past a proportion above 1


@parametrize_response
def test_periodic_fit_matches_tiled_series(backend, weighted_sample, response):
    y, weights = np.nan_to_num(weighted_sample[0], nan=0.5), weighted_sample[1]
    options, at = {"neighbors": 15, **response}, np.array([0.0, 39.5, 40, -0.5])
    actual = backend.lowess(y, weights=weights, period=40, at=at, **options)
    assert_allclose(actual[:, :2], actual[:, 2:], 1e-9)
    shifted_fit = gpusmooth.fit(y, x=np.arange(17, 57), weights=weights, period=40, **options)
    assert_allclose(shifted_fit.predict(at + 17), actual, 1e-7)
    if "family" in response:  # a quantile's final shift depends on the ends of the copies
        copies = gpusmooth.lowess(np.tile(y, 5), weights=np.tile(weights, 5), at=at + 80, **options)
        assert_allclose(actual, copies, 1e-7)


@parametrize_response
def test_max_gap_and_extrapolate_mask_every_result(weighted_sample, response):
    y, at = weighted_sample[0], [-3, 5.5, 20, 45]
    y[:, 15:25] = np.nan
    fit = gpusmooth.fit(y, max_gap=4, extrapolate=False, **response)
    results = [gpusmooth.lowess(y, max_gap=4, extrapolate=False, at=at, **response)]
    results += [fit.predict(at), fit.predict(at, 1), fit.stderr(at), *fit.interval(at)]
    assert np.all(np.isnan(results) == [True, False, True, True])
