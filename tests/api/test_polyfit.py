import tracemalloc

import numpy as np
import pytest
from numpy.polynomial import Chebyshev, chebyshev
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth
from gpusmooth._engines import tuning


@pytest.mark.parametrize("degree", [0, 3, 31])
@pytest.mark.parametrize("per_series_x", [False, True])
def test_polyfit_matches_per_series_least_squares(matrix_backend, rng, degree, per_series_x):
    x = 2000 + (rng.random((5, 200)) if per_series_x else np.linspace(0, 1, 200))
    y, w = rng.standard_normal((5, 200)), rng.random((5, 200))
    y[1, :30], y[2, 80:130], w[3, 5] = np.nan, np.nan, 0
    fit, at = matrix_backend.polyfit(y, x=x, degree=degree, weights=w), 2000 + np.array([0.2, 0.8])
    for row, row_x in enumerate(np.broadcast_to(x, y.shape)):
        active_mask = ~np.isnan(y[row]) & (w[row] > 0)
        expected, (_, rank, singular_values, _) = Chebyshev.fit(
            row_x[active_mask], y[row, active_mask], degree, w=w[row, active_mask] ** 0.5, full=True
        )
        assert_allclose(fit.fitted[row, active_mask], expected(row_x[active_mask]), 0, 1e-8)
        assert_allclose(fit.predict(at)[row], expected(at), 0, 1e-8)
        relative_errors = abs(expected(row_x[active_mask]) / y[row, active_mask] - 1)
        assert_allclose(fit.mape[row], 100 * np.mean(relative_errors), 1e-7)
        assert fit.rank[row] == rank == len(singular_values)
    assert_array_equal(np.isnan(fit.fitted), np.isnan(y))


def test_degree_31_is_reproduced_at_x_near_2000(matrix_backend, rng):
    z, coefficients = np.linspace(-1, 1, 200), rng.standard_normal(32)
    y = chebyshev.chebval(z, coefficients)
    fit = matrix_backend.polyfit(y, x=np.arange(1900, 2100), degree=31)
    assert_allclose(fit.coefficients, coefficients, 0, 1e-12)
    assert_allclose(fit.singular_values, np.linalg.svd(chebyshev.chebvander(z, 31))[1], 1e-12)


def test_weights_are_the_squares_of_numpy_weights(matrix_backend, r_values):
    x, y, w = r_values["x"], r_values["y"], r_values["w"]
    expected = np.polyval(np.polyfit(x, y, 3, w=w), x)
    assert_allclose(matrix_backend.polyfit(y, x=x, degree=3, weights=w**2).fitted, expected)


def test_underdetermined_series_get_the_minimum_norm_solution(matrix_backend, rng):
    y = rng.standard_normal((3, 5))
    y[1], y[2, 1:] = np.nan, np.nan
    fit = matrix_backend.polyfit(y, degree=8)
    expected = np.linalg.pinv(chebyshev.chebvander(np.linspace(-1, 1, 5), 8)) @ y[0]
    assert_allclose(fit.coefficients[0], expected, 0, 1e-12)
    assert_allclose(fit.fitted, y, 0, 1e-12)
    assert_array_equal(fit.rank, [5, 0, 1])
    assert np.isnan(fit.predict(1.5)[1])


def test_zero_weight_point_outside_the_domain_is_extrapolated(matrix_backend):
    fit = matrix_backend.polyfit(np.array([0.0, 1, 2, 50]), weights=np.array([1.0, 1, 1, 0]))
    assert_allclose(fit.fitted, [0, 1, 2, 3], 0, 1e-12)


@pytest.mark.parametrize("per_series_x", [False, True])
def test_series_in_several_blocks_equal_least_squares(
    matrix_backend, rng, monkeypatch, per_series_x
):
    monkeypatch.setattr(tuning, "NUMPY_BLOCK_ENTRIES", 2**10)
    monkeypatch.setattr(tuning, "DEVICE_BLOCK_ENTRIES", 2**10)
    x = np.sort(rng.random((4, 131) if per_series_x else 131))
    y, w = rng.standard_normal((4, 131)), rng.random((4, 131))
    y[1, 50:80], y[2, 20:110], w[3, :3] = np.nan, np.nan, 0  # need refinement or the SVD
    fit = matrix_backend.polyfit(y, x=x, degree=14, weights=w)
    for row, row_x in enumerate(np.broadcast_to(x, y.shape)):
        observed_mask = ~np.isnan(y[row])
        active_mask = observed_mask & (w[row] > 0)
        expected = Chebyshev.fit(
            row_x[active_mask], y[row, active_mask], 14, w=w[row, active_mask] ** 0.5
        )
        assert_allclose(fit.fitted[row, observed_mask], expected(row_x[observed_mask]), 0, 1e-8)
        assert_allclose(fit.predict(x)[row, observed_mask], expected(row_x[observed_mask]), 0, 1e-8)
        relative_errors = abs(expected(row_x[active_mask]) / y[row, active_mask] - 1)
        assert_allclose(fit.mape[row], 100 * np.mean(relative_errors), 1e-7)
        design_matrix = build_design_matrix(row_x[active_mask], w[row, active_mask], 14)
        assert_allclose(fit.singular_values[row], np.linalg.svd(design_matrix)[1], 1e-7)


def build_design_matrix(x, w, degree):
    return chebyshev.chebvander(2 * (x - x.min()) / np.ptp(x) - 1, degree) * w[:, None] ** 0.5


@pytest.mark.parametrize("n", [40_000, 300_000])
@pytest.mark.parametrize("kind", ["plain", "weighted", "long gap", "pair"])
def test_peak_memory_is_a_few_copies_of_y(rng, n, kind):
    x, w = np.arange(n), rng.random(n) if kind == "weighted" else None
    y = np.sin(9 * x / n) + rng.standard_normal((1 + (kind == "pair"), n))
    if kind == "long gap":
        y[:, n // 5 : -n // 5] = np.nan
    gpusmooth.polyfit(y[:, :30])  # a first call imports modules and allocates caches
    tracemalloc.start()
    fitted = gpusmooth.polyfit(y, degree=18, weights=w).fitted
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= 12 * y.nbytes
    observed_mask = ~np.isnan(y[0])
    expected = Chebyshev.fit(
        x[observed_mask], y[0, observed_mask], 18, w=None if w is None else w**0.5
    )
    assert_allclose(fitted[0, observed_mask], expected(x[observed_mask]), 0, 1e-9)
