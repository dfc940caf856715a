import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import cases, reference


@pytest.mark.parametrize("kernel", cases.KERNELS)
def test_kernel_matrix_matches_reference(matrix_backend, rng, kernel):
    x = rng.integers(0, 15, (2, 30)).astype(float)
    actual = matrix_backend.kernel_matrix(x, neighbors=4, kernel=kernel)
    for row, target in np.ndindex(x.shape):
        distance = abs(x[row] - x[row, target])
        expected = reference.compute_kernel_weights(distance, np.sort(distance)[3], kernel, False)
        assert_allclose(actual[row, target], expected.astype(float), 0, 1e-14)


@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("kind", ["uniform", "log-normal", "epoch"])
def test_the_equivalent_kernel_reproduces_polynomials(matrix_backend, rng, degree, kind):
    x = cases.X_KINDS[kind](rng, 80)
    at = rng.uniform(*np.quantile(x, [0.1, 0.7]), 25)
    rows = matrix_backend.smoother_matrix(x, at=at, frac=0.3, degree=degree, weights=rng.random(80))
    assert_allclose(rows.sum(axis=1), 1, 0, 1e-12)
    for power in range(1, degree + 1):
        assert_allclose(((x - at[:, None]) ** power * rows).sum(axis=1), 0, 0, 1e-11)


def test_smoother_matrix_defaults_match_lowess(matrix_backend, rng):
    x, y = rng.random((2, 40))
    assert_allclose(matrix_backend.smoother_matrix(x) @ y, reference.smooth(y, x, it=0), 0, 1e-12)


def test_smoother_matrix_reproduces_fit_and_ignores_missing_x(matrix_backend, rng):
    x, y = rng.random(40), rng.random(40)
    x[5] = np.nan
    rows = matrix_backend.smoother_matrix(x, frac=0.4)
    assert np.isnan(rows[5]).all() and not np.delete(rows[:, 5], 5).any()
    assert_allclose(rows @ y, reference.smooth(y, x, frac=0.4, it=0), 0, 1e-12)
