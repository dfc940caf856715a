from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth
from gpusmooth._api.fit import surface

# The predictors, degree, span, weights and normalization of data/make_r_surfaces.R.
MODELS = {
    "mean": ("ab", 0, 0.3, False, True),
    "plane": ("ab", 1, 0.5, True, True),
    "raw": ("ab", 2, 0.6, False, False),
    "three": ("abc", 2, 0.8, True, True),
    "wide": ("ab", 1, 1.7, False, True),
    "wider": ("abc", 2, 3.0, True, True),
}


@pytest.fixture(scope="module")
def r_values():
    table = np.genfromtxt(
        Path(__file__).parents[1] / "support/data/r_surfaces.csv", delimiter=",", names=True
    )
    return {name: table[name].copy() for name in table.dtype.names}


@pytest.mark.parametrize("name", MODELS)
def test_fit_and_bands_match_r(backend, r_values, name):
    predictors, degree, frac, weighted, normalize = MODELS[name]
    x, at = (
        np.column_stack([r_values[prefix + predictor] for predictor in predictors])
        for prefix in ("", "at_")
    )
    fit = backend.fit_nd(
        r_values["y"], x=x, degree=degree, frac=frac, weights=r_values["w"] if weighted else None,
        normalize=normalize, it=0, noise="independent",
    )  # fmt: skip
    expected = {
        key.split("_")[0]: value for key, value in r_values.items() if key.endswith(f"_{name}")
    }
    actual = {
        "fit": fit.fitted, "se": fit.stderr(), "newfit": fit.predict(at), "newse": fit.stderr(at),
        "sigma": fit.sigma, "df": fit.df, "hat": fit.leverage,
    }  # fmt: skip
    for key, value in actual.items():
        assert_allclose(value, expected[key], 0, 1e-8, err_msg=key)
    for kind, noise_std in [("confidence", 0), ("prediction", expected["sigma"])]:
        half_width = expected["t"] * np.hypot(expected["newse"], noise_std)
        bounds = [expected["newfit"] - half_width, expected["newfit"] + half_width]
        assert_allclose(fit.interval(at, kind=kind), bounds, 0, 1e-8)


def collect_results(fit, at):
    point_results = [fit.fitted, fit.residuals, fit.leverage, fit.robust_weights, *fit.interval()]
    other_results = [fit.sigma, fit.df, fit.predict(at), *fit.interval(at, kind="prediction")]
    return point_results, other_results


@pytest.mark.parametrize("options", [{}, {"noise": "independent", "it": 0}], ids=["auto", "as R"])
def test_missing_values_and_degenerate_series_do_not_affect_other_rows(backend, rng, options):
    x, at, y = rng.random((45, 2)), rng.random((3, 2)), rng.standard_normal((5, 45))
    y[1, ::4], y[2], y[3, 1:], y[4], x[5, 0], y[0, 9] = np.nan, np.nan, np.nan, 3, np.nan, 20
    point_results, other_results = collect_results(backend.fit_nd(y, x=x, **options), at)
    for row in range(2):
        observed_mask = np.isfinite(y[row] + x[:, 0])
        single_results = collect_results(
            gpusmooth.fit_nd(y[row, observed_mask], x=x[observed_mask], **options), at
        )
        assert_allclose(
            [result[row, observed_mask] for result in point_results], single_results[0], 0, 1e-8
        )
        assert np.isnan([result[row, ~observed_mask] for result in point_results]).all()
        for actual, expected in zip(other_results, single_results[1], strict=True):
            assert_allclose(actual[row], expected, 0, 1e-8)
    sigma, _, predicted, lower, upper = other_results
    assert_array_equal(sigma[2:], [np.nan, np.nan, 0])
    assert_allclose(predicted[2:, 0], [np.nan, y[3, 0], 3])
    assert_allclose((upper - lower)[2:, 0], [np.nan, np.nan, 0])


def test_default_fit_matches_lowess_nd(rng, engine):
    x, at, y = rng.random((80, 2)), 2 * rng.random((9, 2)), rng.standard_normal((2, 80))
    y[0, 3] = 50
    options = {"x": x, "extrapolate": False, "engine": engine}
    fit = gpusmooth.fit_nd(y, **options)
    assert isinstance(fit, gpusmooth.Fit) and fit.robust_weights[0, 3] == 0
    assert_array_equal(fit.fitted, gpusmooth.lowess_nd(y, **options))
    expected = gpusmooth.lowess_nd(y, at=at, **options)
    y[:], x[:] = 0, 0  # the fit holds copies of both
    assert_array_equal(fit.predict(at), expected)
    assert_array_equal(np.isnan(fit.stderr(at)), np.isnan(expected))
    assert (fit.iterations >= 3).all()


@pytest.mark.parametrize("kind", ["white", "outliers", "growing", "weighted", "outcomes"])
def test_default_bands_have_nominal_coverage(rng, kind):
    x, weights = rng.random((400, 2)), None
    true_values, noise = 0.2 + 0.3 * x.sum(axis=1), rng.standard_normal((60, 400))
    if kind == "outliers":
        noise += rng.choice([-10, 0, 10], noise.shape, p=[0.015, 0.97, 0.015])
    elif kind == "growing":
        noise *= 10 ** x[:, 0]
    elif kind == "weighted":
        noise /= np.sqrt(weights := rng.lognormal(size=400))
    y = rng.random(noise.shape) < true_values if kind == "outcomes" else true_values + noise
    fit = gpusmooth.fit_nd(y, x=x, frac=0.15, weights=weights)
    lower, upper = fit.interval()
    covered = (lower < true_values) & (true_values < upper)
    assert 0.93 < covered.mean() < 0.975 and covered[:, x[:, 0] > 0.8].mean() > 0.9
    if kind in ("white", "growing"):
        lower, upper = fit.interval(x, kind="prediction")
        new_y = true_values + noise[::-1]
        assert 0.93 < np.mean((lower < new_y) & (new_y < upper)) < 0.975


def test_the_bands_of_a_large_surface_need_no_matrix(rng, monkeypatch):
    x, y = rng.random((300, 2)), rng.standard_normal(300)

    def compute_width():
        return np.diff(gpusmooth.fit_nd(y, x=x, it=0, noise="independent").interval(), axis=0)

    matched_width = compute_width()
    monkeypatch.setattr(surface, "MAX_POINTS_FOR_SATTERTHWAITE_DF", 299)
    assert 0 < np.max(abs(compute_width() / matched_width - 1)) < 1e-4


@pytest.mark.parametrize(
    ("error", "name", "call"),
    [
        (ValueError, "derivative", lambda fit: fit.predict(derivative=1)),
        (ValueError, "derivative", lambda fit: fit.stderr(derivative=1)),
        (ValueError, "derivative", lambda fit: fit.interval(derivative=1)),
        (ValueError, "simultaneous", lambda fit: fit.interval(simultaneous=True)),
        (ValueError, "at ", lambda fit: fit.predict([0.5, 0.5])),
        (ValueError, "at ", lambda fit: fit.predict(0.5)),
        (AttributeError, "autocorrelation", lambda fit: fit.autocorrelation),
        (TypeError, "plot", lambda fit: fit.plot()),
    ],
)
def test_curve_only_members_raise(rng, error, name, call):
    with pytest.raises(error, match=f"^{name}"):
        call(gpusmooth.fit_nd(rng.random(30), x=rng.random((30, 2))))


@pytest.fixture
def surface_case(rng):
    """Return y, x, at and the lower bounds that plain arrays give at those targets."""
    y, x, at = rng.standard_normal((2, 40)), rng.random((40, 2)), rng.random((3, 2))
    return y, x, at, gpusmooth.fit_nd(y, x=x).interval(at)[0]


def test_pandas_matches_the_columns_of_at_by_name(surface_case):
    pd, (y, x, at, expected) = pytest.importorskip("pandas"), surface_case
    fit = gpusmooth.fit_nd(
        pd.DataFrame(y.T, columns=["u", "v"]), x=pd.DataFrame(x, columns=[*"ab"])
    )
    lower, _ = fit.interval(pd.DataFrame(at[:, ::-1], columns=[*"ba"], index=[*"pqr"]))
    assert_allclose(lower.loc[[*"pqr"], ["u", "v"]].T, expected)
    assert list(fit.sigma.index) == ["u", "v"]


def test_xarray_over_dask_stays_lazy(surface_case):
    xr, (y, x, at, expected) = pytest.importorskip("xarray"), surface_case
    pytest.importorskip("dask.array")
    data_array = xr.DataArray(y, dims=("day", "station")).chunk(day=1)
    lower, _ = gpusmooth.fit_nd(data_array, x=x, axis="station").interval(at)
    assert lower.dims == ("day", "point") and lower.chunks
    assert_allclose(lower, expected)


def test_each_group_uses_its_predictors(surface_case):
    pd, (y, x, at, expected) = pytest.importorskip("pandas"), surface_case
    rows = [(0, *point, value) for point, value in zip(x, y[0], strict=True)]
    rows += [(1, *point, value) for point, value in zip(x[:30] ** 2, y[1], strict=False)]
    values = gpusmooth.grouped(pd.DataFrame(rows, columns=[*"gaby"]), "y", by="g")
    lower, _ = gpusmooth.fit_nd(values, x=["a", "b"]).interval(at)
    second_expected = gpusmooth.fit_nd(y[1, :30], x=x[:30] ** 2).interval(at)[0]
    assert_allclose(lower["y"], [*expected[0], *second_expected])


@pytest.mark.parametrize("noise", ["auto", "independent"])
def test_torch_differentiates_a_band(surface_case, noise):
    torch, (y, x, at, _) = pytest.importorskip("torch"), surface_case

    def sum_upper_bounds(values):
        it = 0 if noise == "independent" else 1
        return gpusmooth.fit_nd(values, x=x, it=it, noise=noise).interval(at)[1].sum()

    tensor, step = torch.tensor(y[0], requires_grad=True), 1e-6 * y[1]
    sum_upper_bounds(tensor).backward()
    expected = (sum_upper_bounds(y[0] + step) - sum_upper_bounds(y[0] - step)) / 2
    assert_allclose(tensor.grad.numpy() @ step, expected, 1e-5)
