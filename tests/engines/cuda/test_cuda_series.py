"""The kernels that hold a series in shared memory: the one-launch fit, the pass and the sort."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases, reference

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.engine import CudaEngine
from gpusmooth._engines.cuda.launcher import CudaLauncher

pytestmark = pytest.mark.usefixtures("cupy")

# (points, frac): short series that share a warp, a warp and a block, with both kinds of sums.
SHAPES = [(3, 1.0), (20, 0.5), (100, 0.2), (100, 0.6), (365, 0.2), (900, 0.02), (1000, 0.1)]


@pytest.fixture
def launched_kernels(monkeypatch):
    """Return a list that collects the name of each of this package's kernels that is launched."""
    names, launch_grid = [], CudaLauncher.launch_grid

    def record_launch(launcher, module, name, grid, **arguments):
        names.append(name)
        launch_grid(launcher, module, name, grid, **arguments)

    monkeypatch.setattr(CudaLauncher, "launch_grid", record_launch)
    return names


@pytest.fixture(params=[False, True], ids=["forward", "reversed"])
def occupied_gpu(request):
    """On the emulator, give each thread as many points as in a large batch, in both orders."""
    if not get_cuda_device().name.startswith("emulated"):
        return
    install_device = request.getfixturevalue("install_device")
    install_device(multiprocessors=1, reverse_thread_order=request.param)


def draw_batch(rng, point_count, row_count=12):
    """Return y with outliers and missing values, and unsorted per-series x."""
    x = rng.random((row_count, point_count))
    y = cases.draw_noisy_sine(rng, x)
    y[::2][rng.random(y[::2].shape) < 0.2] = np.nan
    y[1], x[3], x[5, 0] = np.nan, np.sort(x[3]), np.nan
    return y, x


@pytest.mark.parametrize(("point_count", "frac"), SHAPES)
def test_fit_takes_one_launch_and_matches_the_reference(
    occupied_gpu, launched_kernels, rng, point_count, frac
):
    y, x = draw_batch(rng, point_count, max(12, 2400 // point_count))
    actual = gpusmooth.lowess(y, x=x, frac=frac, it=2, device="cuda")
    assert launched_kernels == ["fit_series_kernel"]
    assert_allclose(actual, gpusmooth.lowess(y, x=x, frac=frac, it=2, engine="matrix"), 0, 1e-9)
    assert_allclose(actual[0], reference.smooth(y[0], x[0], frac=frac, it=2), 0, 1e-9)


@pytest.mark.parametrize(("point_count", "frac"), [(60, 0.3), (400, 0.15)])
@pytest.mark.parametrize(
    "options", [{}, {"max_gap": 0.02, "extrapolate": False}], ids=["default", "masked"]
)
def test_weights_and_targets_take_one_launch(
    occupied_gpu, launched_kernels, rng, point_count, frac, options
):
    y, x = draw_batch(rng, point_count)
    y[abs(x - 0.5) < 0.12] = np.nan  # a gap that is interpolated
    weights = rng.integers(0, 6, y.shape) * rng.choice([1.0, np.nan], y.shape, p=[0.98, 0.02])
    at = np.r_[rng.uniform(-0.02, 1.02, 2 * point_count + 7), np.nan]
    for targets in (None, at):
        arguments = {"x": x, "frac": frac, "weights": weights, "at": targets, **options}
        actual = gpusmooth.lowess(y, device="cuda", **arguments)
        assert_allclose(actual, gpusmooth.lowess(y, engine="matrix", **arguments), 1e-9, 1e-9)
    assert launched_kernels == ["fit_series_kernel"] * 2


@pytest.mark.parametrize(("point_count", "frac"), [(60, 0.4), (500, 0.1)])
def test_fill_values_need_no_second_attempt(occupied_gpu, launched_kernels, rng, point_count, frac):
    y = cases.draw_noisy_sine(rng, np.tile(np.linspace(0, 1, point_count), (24, 1)))
    y[rng.random(y.shape) < 0.01], y[:4, 0], y[4:8, -2:] = -9999, -9999, -9999
    actual, expected = (
        gpusmooth.fit(y, frac=frac, **options)
        for options in ({"device": "cuda"}, {"engine": "matrix"})
    )
    assert_allclose(actual.fitted, expected.fitted, 1e-9, 1e-9)
    assert launched_kernels == ["fit_series_kernel"]
    assert_array_equal(actual.iterations, expected.iterations)
    assert expected.iterations.max() > 3
    assert_allclose(actual.robust_weights, expected.robust_weights, 0, 1e-8)


def test_degenerate_series_do_not_affect_others_in_their_warp(occupied_gpu, rng):
    y = cases.draw_noisy_sine(rng, np.tile(np.arange(24.0), (160, 1)))
    y[0], y[1], y[2, 1:], y[3] = np.nan, 7.0, np.nan, rng.poisson(1, 24)
    y[4, 5], y[5], y[6] = 1e308, 1e-320 * np.arange(24), 10.0 ** -np.arange(0, 240, 10)
    actual, expected = gpusmooth.lowess(y, device="cuda"), gpusmooth.lowess(y, engine="matrix")
    assert_allclose(actual, expected, 1e-9, 1e-9)


def test_real_series_rarely_need_the_general_path(launched_kernels, monkeypatch):
    datasets = pytest.importorskip("statsmodels.datasets")
    co2 = datasets.co2.load_pandas().data["co2"].to_numpy()
    y = np.lib.stride_tricks.sliding_window_view(co2, 400)[::18].copy()
    retried_counts, make_attempt = [], CudaEngine.make_attempt

    def record_attempt(engine, row_count, is_first):
        retried_counts.append(0 if is_first else row_count)
        return make_attempt(engine, row_count, is_first)

    monkeypatch.setattr(CudaEngine, "make_attempt", record_attempt)
    for frac in (0.05, 0.3):
        actual = gpusmooth.lowess(y, frac=frac, device="cuda")
        assert_allclose(actual, gpusmooth.lowess(y, frac=frac), 1e-11)
    assert sum(retried_counts) < 0.02 * 2 * len(y)


@pytest.mark.parametrize("span", [{"frac": 0.3}, {"frac": 1.5}, {"bandwidth": 0.15}])
def test_single_pass_needs_no_stored_windows(occupied_gpu, launched_kernels, rng, span):
    y, x = draw_batch(rng, 300)
    actual, expected = (
        gpusmooth.fit(y, x=x, it=0, noise="independent", **span, **options)
        for options in ({"device": "cuda"}, {"engine": "matrix"})
    )
    assert_allclose(actual.leverage, expected.leverage, 1e-9)
    assert "smooth_series_kernel" in launched_kernels
    assert "find_windows_kernel" not in launched_kernels
    at = np.linspace(0, 1, 350)
    assert_allclose(
        actual.predict(at, derivative=1), expected.predict(at, derivative=1), 1e-8, 1e-8
    )


@pytest.mark.parametrize("shape", [(70, 1), (70, 5), (9, 64), (3, 1000), (1, 5001)])
def test_sort_matches_numpy(occupied_gpu, cupy, rng, shape):
    values = np.where(rng.random(shape) < 0.1, np.inf, rng.standard_normal(shape).round(2))
    rows, expected = CudaEngine(get_cuda_device()).rows, np.sort(values)
    assert_array_equal(rows.sort(cupy.asarray(values)).get(), expected)
    order = rows.argsort(cupy.asarray(values)).get()
    assert_array_equal(np.take_along_axis(values, order, 1), expected)
    assert_array_equal(np.sort(order), np.broadcast_to(np.arange(shape[1]), shape))


def test_float32_fit_takes_one_launch(occupied_gpu, launched_kernels, monkeypatch, rng):
    monkeypatch.setattr(tuning, "MIN_SLOWDOWN_FOR_FLOAT32", 0)
    x = 1.7e9 + np.cumsum(rng.random(600))
    y = cases.draw_noisy_sine(rng, np.tile(x, (8, 1))).astype(np.float32)
    for at in (None, x[5::3] - 0.1):
        actual = gpusmooth.lowess(y, x=x, frac=0.2, at=at, device="cuda")
        assert_allclose(actual, gpusmooth.lowess(y.astype(float), x=x, frac=0.2, at=at), 0, 1e-4)
    assert launched_kernels == ["fit_series_kernel"] * 2
