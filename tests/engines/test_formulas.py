"""Unit tests of the formulas and the error bound, at the values that docs/method.md states."""

from math import inf, nan
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpusmooth._engines.formulas import local_fit, robust
from gpusmooth._engines.formulas.local_fit import Gram, PassSpec
from gpusmooth._engines.kernels import direct, error_bound
from gpusmooth._engines.specialize import bind

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def bind_formulas(*options):
    return SimpleNamespace(**bind([local_fit, error_bound], PassSpec(*options).constants))


def test_default_constants_match_tricube_at_degree_1():
    for name, value in PassSpec().constants.items():
        assert getattr(local_fit, name) == pytest.approx(value, abs=2e-6)


@pytest.mark.parametrize(
    ("kernel", "weight_at_half", "support_edge"),
    [
        ("tricube", (7 / 8) ** 3, 1 - 1e-9),
        ("epanechnikov", 3 / 4, 1 - 1e-9),
        ("biweight", 9 / 16, 1 - 1e-9),
        ("gaussian", np.exp(-1 / 8), 9),
    ],
)
def test_kernel_weight_is_zero_from_support_edge(kernel, weight_at_half, support_edge):
    formulas = bind_formulas(kernel)
    compute_weight = formulas.compute_kernel_weight
    weights = compute_weight(np.array([0, 0.5, -0.5]))
    assert_allclose(weights, [1, weight_at_half, weight_at_half], 1e-15)
    assert compute_weight(np.nextafter(support_edge, 0)) > 0 and compute_weight(-support_edge) == 0
    assert support_edge < formulas.SUPPORT_RADIUS == pytest.approx(support_edge, rel=1.5e-6)


def test_neighbor_count_is_floored_and_clamped():
    k, n = np.array([[1, 5, 9, 3, 3], [7, 7, 7, 1, 0]], float)
    assert_array_equal(local_fit.clamp_neighbor_count(k, n, 2.0), [2, 5, 7, 1, 1])
    fracs = np.array([0.29, 0.29 - 0.9e-12, 0.29 - 1.5e-12])  # 0.29 × 100 is just below 29
    assert_array_equal(local_fit.compute_neighbor_count(fracs, 100.0, 2.0, 0.0), [29, 29, 28])
    assert local_fit.compute_neighbor_count(np.array([0.29 - 1e-8]), 100.0, 2.0, 1e-7) == 29


def test_window_does_not_advance_on_equal_distances():
    assert not local_fit.should_advance_window(1.0, 0.0, 2.0)
    assert local_fit.should_advance_window(1.0, 0.0, 1.9)


def test_uniform_window_weights_points_equally():
    nearest, radius = np.array([[0, 0, 2, 1], [0, 1, 2, 2]], float)
    assert_array_equal(local_fit.is_uniform_window(nearest, radius), [True, False, True, False])
    offsets = np.array([0, 2, 2 / local_fit.SUPPORT_EDGE, 2.1])
    weight, u = local_fit.compute_window_weight(offsets, np.array(2.0), True)
    assert_allclose([weight, u], [[1, 1, 1, 0], [0, 1, 1, 0]], 0, 1e-8)
    assert_array_equal(
        local_fit.compute_window_weight(offsets, np.array(0.0), True), [[1, 0, 0, 0], [0] * 4]
    )


def test_radius_below_one_scales_u():
    assert_allclose(
        local_fit.compute_window_weight(np.array(0.25), np.array(0.5), False), [(7 / 8) ** 3, 0.5]
    )


def compute_gram(u, w):
    return local_fit.make_hankel_gram(*(np.sum(w * u**p) for p in range(5)))


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_solve_matches_polyfit_for_each_derivative(rng, degree):
    formulas, (u, w, y) = bind_formulas("tricube", degree), 0.01 + 0.1 * rng.random((3, 9))
    gram, coefficients = compute_gram(u, w), np.polyfit(u, y, degree, w=np.sqrt(w))[::-1]
    for derivative, factor in enumerate([1, 1, 2][: degree + 1]):
        factors = formulas.factorize_gram(gram, gram)
        assert factors.inv_d0 > 0
        assert (factors.inv_d1 > 0, factors.inv_d2 > 0) == (degree > 0, degree > 1)
        c = formulas.solve_ldl(factors, formulas.make_derivative_vector(derivative))
        assert_allclose(
            formulas.compute_estimate(c, compute_gram(u, w * y), gram.g00),
            factor * coefficients[derivative],
        )


@pytest.mark.parametrize(
    ("pivot", "has_full_rank", "well_conditioned", "single_x"),
    [
        (0.0, False, False, True),
        (1e-12, False, False, True),
        (1.5e-12, False, False, False),
        (1e-10, False, False, False),
        (1.5e-10, True, False, False),
        (1e-5, True, False, False),
        (1.5e-5, True, True, False),
    ],
)
def test_relative_pivot_determines_rank_and_conditioning(
    pivot, has_full_rank, well_conditioned, single_x
):
    pivot = np.float64(0.01 * local_fit.RANK_RTOL if pivot == 1e-12 else pivot)
    identity, formulas = Gram(1.0, 0.0, 0.0, 1.0, 0.0, 1.0), bind_formulas("tricube", 2)
    for name in ("g11", "g22"):
        factors = formulas.factorize_gram(identity._replace(**{name: pivot}), identity)
        assert (factors.inv_d1 > 0) == (has_full_rank or name == "g22")
        assert (factors.inv_d2 > 0) == has_full_rank
        assert formulas.is_well_conditioned(identity, factors) == well_conditioned
        assert formulas.has_single_x(identity, factors) == (single_x and name == "g11")


def test_window_without_weight_gives_nan():
    empty = Gram(*np.zeros(6))
    for formulas in (bind_formulas("tricube", degree) for degree in range(3)):
        factors = formulas.factorize_gram(empty, empty)
        assert not formulas.is_well_conditioned(empty, factors)
        assert not formulas.has_single_x(empty, factors) and not any(factors[1:])
        solution = formulas.solve_ldl(factors, formulas.make_derivative_vector(0))
        assert np.isnan(formulas.compute_estimate(solution, empty, empty.g00))


def test_robustness_formulas_match_documented_values():
    prior = np.array([0.0, 0.5])
    assert_array_equal(robust.center_values(np.array([inf, 3]), 1.0, prior), [0, 2])
    assert_array_equal(robust.compute_abs_residual(1.0, np.array([nan, 3]), prior), [inf, 2])
    assert_array_equal(robust.fill_nan_from_previous(np.array([nan, 1]), 2.0), [2, 1])
    assert [robust.get_quartile_rank(n) for n in (3, 4, 11, 12)] == [0, 1, 2, 3]
    assert_array_equal(robust.compute_y_scale(0.0, np.array([1.0, 2]), 2.0, 7.0), [1, 7])
    median, nonzero_median = np.array([[2, 2, 1, 1, 1], [0, 9, 3, 4, 0]], float)
    assert_array_equal(robust.compute_next_scale(median, nonzero_median, 1.0, 4.0), [2, 9, 3, 0, 0])
    assert_array_equal(
        robust.compute_bisquare(np.array([0, 3, 6, inf]), 1.0, 2.0), [2, 9 / 8, 0, 0]
    )
    assert_array_equal(robust.compute_next_weight(1.5, np.array([0.5, 0]), 1.0, 7.0), [9 / 16, 7])
    assert_array_equal(
        robust.flag_below_threshold(False, np.array([0.9, 1]), 0.5, 2.0), [True, False]
    )


def is_accurate(
    max_u=0.0, abs_w=1.0, abs_wy=0.0, y_scale=0.0, slope=0.0, is_variance=False, g11=1.0, degree=1
):
    """Return whether the error bound accepts a fit of 1 whose Gram matrix is diag(1, g11, 1)."""
    sums = direct.Moments(Gram(1.0, 0.0, 0.0, g11, 0.0, 1.0), Gram(1.0, slope, 0.0, 0.0, 0.0, 0.0))
    formulas = bind_formulas("tricube", degree, is_variance)
    abs_sums = error_bound.AbsSums(abs_w, abs_wy)
    derivative = formulas.make_derivative_vector(0)
    fit = formulas.solve_with_error_bound(sums, derivative, abs_sums, np.float64(max_u), y_scale)
    return bool(fit.is_accurate)


@pytest.mark.parametrize(
    ("name", "limit", "options"),
    [
        ("abs_wy", 1e6 - 1, {}),  # so the error stays under 10⁻¹⁰ of the fit
        ("abs_wy", 3e6 - 1, {"y_scale": 2.0}),
        ("abs_wy", 1e6 / 8 - 1, {"max_u": 1.0}),  # the tricube's terms sum to 8 there
        ("abs_w", 1e6 / 8 / 4, {"max_u": 1.0, "slope": 3.0}),
        ("abs_w", 1e7, {"y_scale": 1e9}),
        ("abs_w", 1e7 / 8 / 2, {"max_u": 1.0, "y_scale": 1e9}),
        ("abs_w", 1e7 / 729 / 21 * (1 - 1e-12), {"max_u": 2.0, "y_scale": 1e9, "degree": 2}),
        ("abs_wy", 1e8, {"is_variance": True}),
        ("abs_wy", 1e8 / 64, {"is_variance": True, "max_u": 1.0}),
    ],
)
def test_error_bound_rejects_fit_just_above_limit(name, limit, options):
    assert is_accurate(**{name: limit}, **options)
    assert not is_accurate(**{name: limit * (1 + 1e-9)}, **options)


def test_error_bound_accepts_single_x_only_at_target():
    assert is_accurate(g11=0.0) and not is_accurate(g11=0.0, max_u=1.0)
