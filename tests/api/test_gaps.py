"""Long gaps of x, and points of weight 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth

DAYS = np.arange(0.0, 6 * 365, 16)


def make_vegetation_index(rng, series_count=4):
    """Return a vegetation index from 0.2 to 0.8, whose winters are missing."""
    expected = 0.5 - 0.3 * np.cos(2 * np.pi * DAYS / 365)
    y = expected + 0.02 * rng.standard_normal((series_count, len(DAYS)))
    return np.where(expected > rng.uniform(0.3, 0.55, (series_count, 1)), y, np.nan)


@pytest.mark.parametrize(
    "options",
    [
        {"neighbors": 5},
        {"neighbors": 9, "degree": 2},
        {"bandwidth": 70.0},
        {"bandwidth": 22.0, "kernel": "gaussian"},
        {"neighbors": 20, "period": 365.0},
    ],
    ids=str,
)
def test_gaps_are_filled_within_the_range_of_the_data(rng, options):
    y = make_vegetation_index(rng)
    actual = gpusmooth.lowess(y, x=DAYS, at=np.arange(180.0, 2000, 3), **options)
    assert (np.nanmin(actual, axis=1) > np.nanmin(y, axis=1) - 0.05).all()
    assert (np.nanmax(actual, axis=1) < np.nanmax(y, axis=1) + 0.05).all()


@pytest.mark.parametrize("period", [None, 130.0])
def test_long_gap_is_linearly_interpolated_between_adjacent_fits(backend, rng, period):
    x = np.r_[0:40, 80:100.0]
    y = np.sin(x / 9) + 0.1 * rng.standard_normal((3, 60))
    y[1, 35:40] = np.nan
    at = np.arange(41.0, 79) if period is None else np.r_[41:79.0, 101:129]
    fit = backend.fit(y, x=x, neighbors=10, period=period)
    rows = [(x[np.isfinite(row)], row[np.isfinite(row)]) for row in fit.fitted]
    expected = np.array([np.interp(at, *row, period=period) for row in rows])
    assert_allclose(fit.predict(at), expected, 0, 1e-9)
    assert_allclose(backend.lowess(y, x=x, neighbors=10, period=period, at=at), expected, 0, 1e-9)
    assert_allclose(fit.predict(at[:2], 1)[:, 0], expected[:, 1] - expected[:, 0], 0, 1e-9)


def test_gap_is_not_interpolated_if_short_or_with_explicit_it(rng):
    y, at = rng.standard_normal((3, 200)), np.arange(-5, 205, 0.5)
    y[:, 50:54] = np.nan
    expected = gpusmooth.lowess(y, neighbors=20, at=at, it=3)
    assert_array_equal(gpusmooth.lowess(y, neighbors=20, at=at), expected)
    x = np.r_[0:10, 50:60.0]
    assert_allclose(gpusmooth.lowess(abs(x - 30), x=x, neighbors=5, at=[20.0], it=0), 10)


def test_causal_fit_extrapolates_for_half_a_window(backend):
    x, at = np.arange(21.0), np.array([25.0, 30, 60, 1000])
    actual = backend.lowess(2 * x, x=x, neighbors=21, side="left", at=at)
    assert_allclose(actual, [50, 60, 60, 60], 1e-7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"it": 2, "max_gap": 100.0},
        {"period": 365.0},
        {"side": "left"},
        {"quantile": 0.8},
        {"family": "poisson"},
    ],
    ids=str,
)
def test_zero_weight_point_is_predicted_as_if_missing(backend, rng, options):
    y, order = make_vegetation_index(rng, 2), rng.permutation(len(DAYS))
    options = options | {"x": DAYS[order], "neighbors": 10}
    y = np.round(100 * y[:, order], 0 if "family" in options else 6)
    filled, weights = np.nan_to_num(y, nan=9999), 1.0 * np.isfinite(y)
    expected = gpusmooth.lowess(y, at=DAYS[order], **options)
    assert_allclose(backend.lowess(filled, weights=weights, **options), expected, 1e-8)
    assert_allclose(backend.fit(filled, weights=weights, **options).fitted, expected, 1e-8)


def test_weight_zero_equals_a_missing_value_in_a_surface(backend, rng):
    x, y = rng.random((120, 2)), rng.standard_normal((2, 120))
    weights = 1.0 * (x[:, 0] < 0.6)
    y[1, :5] = np.nan
    expected = gpusmooth.lowess_nd(np.where(weights, y, np.nan), x=x, frac=0.4, at=x)
    expected[1, :5] = np.nan
    assert_allclose(backend.lowess_nd(y, x=x, weights=weights, frac=0.4), expected, 0, 1e-8)
