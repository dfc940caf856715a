"""Agreement with other smoothers, and the intended differences from them."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import cases


def run_statsmodels(y, x, **options):
    module = pytest.importorskip("statsmodels.nonparametric.smoothers_lowess")
    return module.lowess(y, x, return_sorted=False, **options)


@pytest.mark.parametrize("neighbors", [10, 15, 30])
def test_noisy_series_match_statsmodels(backend, rng, neighbors):
    x = rng.random((80, 100))
    y = np.sin(6 * x) + 0.3 * rng.standard_normal(x.shape)
    expected = [run_statsmodels(*pair, frac=neighbors / 100) for pair in zip(y, x, strict=True)]
    assert_allclose(backend.lowess(y, x=x, frac=neighbors / 100), expected, 0, 1e-8)


@pytest.mark.parametrize(
    ("frac", "differing_countries"),
    [
        (0.3, ["Afghanistan", "St. Martin (French part)"]),
        (0.5, ["St. Martin (French part)"]),
        (2 / 3, ["Dominica"]),
    ],
)
def test_fertility_panel_matches_statsmodels(backend, frac, differing_countries):
    """For `differing_countries`, statsmodels returns unsmoothed points: see docs/method.md."""
    table = pytest.importorskip("statsmodels.datasets").fertility.load_pandas().data
    years = np.arange(1960, 2014)
    y = table[years.astype(str)].to_numpy(float)
    actual, counts = backend.lowess(y, x=years, frac=frac, it=3), np.isfinite(y).sum(axis=1)
    assert y.shape == (219, 54) and np.array_equal(np.isnan(actual), np.isnan(y))
    expected = [
        run_statsmodels(row, years, frac=frac) if n > 1 else row
        for row, n in zip(y, counts, strict=True)
    ]
    differs = (abs(actual - expected) > 1e-8).any(axis=1)
    assert table["Country Name"][differs].tolist() == differing_countries
    assert cases.compute_max_error(actual[differs], y[differs], x=years, frac=frac) < 1e-9


@pytest.mark.parametrize("frac", [0.02, 0.1, 2 / 3])
def test_mauna_loa_matches_statsmodels(backend, frac):
    table = pytest.importorskip("statsmodels.datasets").co2.load_pandas().data
    y, dates = table["co2"].to_numpy(), table.index.to_numpy()
    days = (dates - dates[0]) / np.timedelta64(1, "D")
    assert_allclose(
        backend.lowess(y, x=dates, frac=frac), run_statsmodels(y, days, frac=frac), 0, 1e-8
    )


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_weighted_fit_matches_r_loess(backend, r_values, degree):
    actual = backend.lowess(
        r_values["y"], x=r_values["x"], frac=0.5, it=0, degree=degree, weights=r_values["w"]
    )
    assert_allclose(actual, r_values[f"fit{degree}w"], 0, 1e-12)


def test_robust_fit_matches_r_lowess(backend, r_values):
    assert_allclose(
        backend.lowess(r_values["y"], x=r_values["x"], frac=0.3), r_values["lowess"], 0, 1e-8
    )


def fit_line_at(x0, x, y, w):
    return np.polyfit(x - x0, y, 1, w=np.sqrt(w))[1]


def test_gaussian_kernel_matches_weighted_least_squares(backend, r_values):
    x, y, tau = r_values["x"], r_values["y"], 0.4
    expected = [fit_line_at(x0, x, y, np.exp(-((x - x0) ** 2) / (2 * tau))) for x0 in x]
    assert_allclose(
        backend.lowess(y, x=x, kernel="gaussian", bandwidth=tau**0.5, it=0), expected, 0, 1e-11
    )


def test_gramforts_variant_is_reproduced(backend, r_values):
    """Gramfort counts neighbors from 0, rounds up, and counts the first pass as an iteration."""
    x, y, rank = r_values["x"], r_values["y"], math.ceil(0.25 * 60)
    distances, robustness_weights = abs(x[:, None] - x), 1.0
    kernel = (1 - np.minimum(distances / np.sort(distances)[:, [rank]], 1) ** 3) ** 3
    for _ in range(3):
        weights = kernel * robustness_weights
        expected = np.array([fit_line_at(x0, x, y, w) for x0, w in zip(x, weights, strict=True)])
        robustness_weights = (
            1 - np.minimum(abs(y - expected) / (6 * np.median(abs(y - expected))), 1) ** 2
        ) ** 2
    assert_allclose(backend.lowess(y, x=x, neighbors=rank + 1, it=2), expected, 0, 1e-11)


def test_ties_that_fill_a_window_give_their_mean(backend, r_values):
    actual = backend.lowess(r_values["y"], x=r_values["tied"], frac=0.1, it=0)
    assert_allclose(actual, r_values["lowess_tied"], 0, 1e-12)
    assert_allclose(actual[r_values["tied"] == 1], r_values["y"][r_values["tied"] == 1].mean())


@pytest.mark.parametrize("fill", [-9999, 1e20])
def test_a_fill_value_is_removed_at_every_position(backend, rng, fill):
    clean = np.sin(np.linspace(0, 6, 80))
    y = np.where(np.eye(80, dtype=bool), fill, clean + 0.1 * rng.standard_normal(80))
    assert abs(backend.lowess(y, frac=0.25) - clean).max() < 1


@pytest.mark.parametrize("x", [np.arange(40) * 1e-9, np.r_[0:20, 1e6 : 1e6 + 20]])
def test_a_line_is_reproduced(backend, x):
    y = 3 + (x - x[0]) / (x[1] - x[0])
    assert_allclose(backend.lowess(y, x=x, frac=0.25), y, 0, 1e-14 * np.ptp(y))


def test_a_clean_step_is_smoothed_symmetrically(backend):
    y = np.repeat([0.0, 1.0], 10)
    actual = backend.lowess(y, frac=0.4)
    assert_allclose(actual + actual[::-1], 1, 0, 1e-12)
    assert 0.05 < actual[9] < 0.5
