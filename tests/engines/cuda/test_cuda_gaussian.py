"""The Gaussian kernel's pass on a real or an emulated GPU: its accuracy, and its cost."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases, reference
from support.cuda_counts import Workload, count_call

import gpusmooth
from gpusmooth._engines.cuda.gaussian import compute_targets_per_block

pytestmark = pytest.mark.usefixtures("cupy")

# Each degree and dtype is another kernel to compile, so the float64 tests of the tree use degree 2.
OPTIONS = {"kernel": "gaussian", "it": 0}
SPANS = [{"bandwidth": 0.03}, {"frac": 0.06}, {"frac": 1.0}, {"neighbors": 40, "side": "left"}]


def assert_matches_reference(y, x, tolerance=1e-9, **options):
    """Fit the series `y` at all of the sorted `x`, and compare about 20 of the values."""
    actual = gpusmooth.lowess(y, x=x, device="cuda", **OPTIONS, **options)
    assert actual.dtype == y.dtype
    indices = np.flatnonzero(np.isfinite(y))[:: len(y) // 19]
    expected = reference.smooth(y, x, at=x[indices], **OPTIONS, **options)
    assert_allclose(actual[indices], expected, tolerance, tolerance)


def count_pass_slots(counts):
    names = {"gaussian_pass_kernel", "build_tree_level_kernel"} & counts.kernels.keys()
    assert "gaussian_pass_kernel" in names
    return sum(counts.kernels[name].issue_slots["all"] for name in names)


@pytest.mark.parametrize("span", SPANS, ids=str)
def test_batch_with_missing_values_matches_the_reference(rng, span):
    x = rng.random((4, 400))
    y, at = cases.draw_noisy_sine(rng, x), np.linspace(-0.1, 1.1, 150)
    y[0, ::3], y[1], y[2, 1:], y[3, 7] = np.nan, np.nan, np.nan, -9999
    actual = gpusmooth.lowess(y, x=x, at=at, axis=-1, device="cuda", **OPTIONS, **span)
    for row in range(len(y)):
        expected = reference.smooth(y[row], x[row], at=at[::7], **OPTIONS, **span)
        assert_allclose(actual[row, ::7], expected, 1e-9, 1e-9)


@pytest.mark.parametrize("span", SPANS[:2], ids=str)
def test_derivative_leverage_and_variance_match_the_smoother_matrix(rng, span):
    x = np.sort(rng.random(300))
    y = cases.draw_noisy_sine(rng, x)
    fit = gpusmooth.fit(y, x=x, device="cuda", noise="independent", **OPTIONS, **span)
    expected = reference.smooth(y, x, at=x[::9], derivative=1, **OPTIONS, **span)
    assert_allclose(fit.predict(x, 1)[::9], expected, 1e-9, 1e-9)
    matrix = gpusmooth.smoother_matrix(x, kernel="gaussian", **span)
    assert_allclose(fit.df, np.trace(matrix), 1e-9)
    assert_allclose(fit.stderr(), fit.sigma * np.linalg.norm(matrix, axis=1), 1e-9)


@pytest.mark.parametrize("x_kind", ["uniform", "clustered", "far clusters", "heavily tied"])
@pytest.mark.parametrize("span_kind", ["frac", "bandwidth", "neighbors"])
def test_long_series_matches_the_reference(rng, x_kind, span_kind):
    x = np.sort(cases.X_KINDS[x_kind](rng, 2001))
    span = {span_kind: {"frac": 0.2, "bandwidth": 0.05 * np.ptp(x), "neighbors": 500}[span_kind]}
    side = "left" if span_kind == "neighbors" else "both"
    assert_matches_reference(cases.draw_noisy_sine(rng, x), x, degree=2, side=side, **span)


@pytest.mark.parametrize("has_fill_value", [False, True])
def test_windows_that_depend_on_the_tails_match_the_reference(rng, has_fill_value):
    x = np.arange(6000.0)
    y, weights = cases.draw_noisy_sine(rng, x), 1.0 * (abs(x - 3000) > 1500)
    if has_fill_value:
        y[100], weights = 9.96921e36, None
    assert_matches_reference(y, x, bandwidth=400.0, degree=2, weights=weights)


def test_result_does_not_depend_on_thread_order(install_device, rng):
    y = rng.standard_normal(2000)

    def compute_fit(device):
        install_device(device)
        return gpusmooth.lowess(y, frac=0.2, degree=2, device="cuda", **OPTIONS)

    assert_array_equal(compute_fit("h100,reverse_thread_order=1"), compute_fit("h100"))


@pytest.mark.parametrize("span", [{"bandwidth": 0.003}, {"frac": 0.3}], ids=str)
def test_float32_is_accurate_without_a_retry(install_device, rng, span):
    workload = Workload(2, 3000, layout=0.1, gpu="l4,multiprocessors=1", dtype="float32")
    assert (
        count_call(gpusmooth.lowess, workload, **OPTIONS, **span).launches["gaussian_pass_kernel"]
        == 1
    )
    x = np.sort(rng.random(3000))
    assert_matches_reference(cases.draw_noisy_sine(rng, x).astype(np.float32), x, 1e-5, **span)


@pytest.mark.parametrize("layout", ["shared", "per-series", 0.2])
def test_pass_stays_within_its_counts(install_device, layout):
    options = {"kernel": "gaussian", "bandwidth": 0.03, "it": 1}
    counts = count_call(gpusmooth.lowess, Workload(12, layout=layout), **options)
    assert count_pass_slots(counts) / counts.launches["gaussian_pass_kernel"] < 1500 * 12 * 1000


@pytest.mark.parametrize(
    ("x_kind", "span", "max_ratio"),
    [
        ("uniform", {"bandwidth": 0.03}, 4.5),
        ("uniform", {"frac": 0.3}, 4.5),
        ("clustered", {"bandwidth": 0.1}, 6),  # the moment tree takes N·log N
    ],
    ids=str,
)
def test_work_is_not_quadratic(install_device, rng, x_kind, span, max_ratio):
    import emulated_cuda

    def count_slots(point_count):
        install_device("h100")
        x = np.sort(cases.X_KINDS[x_kind](rng, point_count))
        with emulated_cuda.count_operations() as counts:
            gpusmooth.lowess(np.sin(6 * x), x=x, degree=2, device="cuda", **OPTIONS, **span)
        return count_pass_slots(counts)

    assert count_slots(16_000) < max_ratio * count_slots(4000)


@pytest.mark.parametrize("shape", [(10**4, 1000), (1, 10**6), (1, 20_000)])
def test_blocks_occupy_an_h100(shape):
    assert shape[0] * shape[1] / compute_targets_per_block(*shape, 132) >= 132
