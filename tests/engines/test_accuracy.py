"""Accuracy of every engine, compared with the extended-precision reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import cases, reference

import gpusmooth


def test_random_options_match_the_reference(backend, seed):
    y, options = cases.draw_case(seed)
    assert cases.compute_max_error(backend.lowess(y, axis=-1, **options), y, **options) < 1e-9
    # Repeat series 2 in a batch with shared windows.
    series_options = cases.select_series_options(options, 2)
    batch_fit = backend.lowess(np.tile(y[2], (27, 1)), axis=-1, **series_options)
    assert cases.compute_max_error(batch_fit[-1:], y[2:], **series_options) < 1e-9


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("kind", cases.X_KINDS)
def test_wide_windows_are_accurate_on_ill_conditioned_x(backend, rng, kind, degree):
    x = cases.X_KINDS[kind](rng, 500)
    y = cases.draw_noisy_sine(rng, x[None])
    options = {"x": x, "frac": 0.6, "it": 1, "degree": degree}
    assert cases.compute_max_error(backend.lowess(y, axis=-1, **options), y, **options) < 1e-9


@pytest.mark.parametrize("it", [0, 3])
@pytest.mark.parametrize("extreme_value", [1e12, -9999, 9.96921e36, -np.finfo(float).max])
def test_fit_is_accurate_near_extreme_values(backend, rng, extreme_value, it):
    x = rng.random(500)
    y = cases.draw_noisy_sine(rng, x[None])
    y[0, :3] = extreme_value
    options = {"x": x, "frac": 0.3, "it": it}
    assert cases.compute_max_error(backend.lowess(y, axis=-1, **options), y, **options) < 1e-9


@pytest.mark.parametrize("kind", ["grid", "far clusters", "heavily tied", "log-normal"])
@pytest.mark.parametrize(
    "options",
    [
        {"it": 0},
        {"it": 2, "frac": 0.1},
        {"it": 2, "neighbors": 4, "degree": 2},
        {"it": 1, "bandwidth": 0.4, "at": np.array([3.0, np.nan, 0.5, -7.0, 0.5])},
        {"it": 1, "kernel": "gaussian", "frac": 0.1, "weights": np.arange(70.0) % 5},
    ],
)
def test_shared_windows_match_the_reference(backend, rng, kind, options):
    """The batch is large enough to cache the kernel weights or the equivalent kernel."""
    x = cases.X_KINDS[kind](rng, 70)
    y = cases.draw_noisy_sine(rng, np.broadcast_to(x, (29, 70)))
    rows = [0, 13, 28]
    actual = backend.lowess(y, x=x, **options)[rows]
    assert cases.compute_max_error(actual, y[rows], x=x, **options) < 1e-9


@pytest.mark.parametrize("kernel", cases.KERNELS[:3])
def test_long_series_is_accurate_at_sparse_targets(backend, rng, kernel):
    x = np.cumsum(rng.exponential(1, 30_000))
    y = cases.draw_noisy_sine(rng, x[None])
    options = {"x": x, "frac": 0.4, "it": 0, "kernel": kernel, "at": x[::1500] + 0.1}
    assert cases.compute_max_error(backend.lowess(y, axis=-1, **options), y, **options) < 1e-9


@pytest.mark.parametrize("degree", [0, 1, 2])
def test_running_sums_do_not_drift(rng, degree):
    pytest.importorskip("numba")
    x = np.cumsum(rng.exponential(1, 200_000))
    y = cases.draw_noisy_sine(rng, x)
    actual = gpusmooth.lowess(y, x=x, it=0, degree=degree)[::19_999]
    assert_allclose(actual, reference.smooth(y, x, it=0, degree=degree, at=x[::19_999]), 0, 1e-10)


def test_float32_is_accurate_with_epoch_x(backend, rng):
    x = 1.7e9 + np.cumsum(rng.random(200))
    y = cases.draw_noisy_sine(rng, x[None]).astype(np.float32)
    actual = backend.lowess(y, x=x, frac=0.2)
    assert actual.dtype == np.float32
    assert cases.compute_max_error(actual, y, x=x, frac=0.2) < 1e-6


def test_window_with_zero_robust_weight_keeps_its_previous_fit(backend, rng):
    y = 0.01 * rng.standard_normal((1, 60))
    y[0, 25:35] = [9, -9] * 5
    for at in (None, np.array([29.5, 3.0])):
        actual = backend.lowess(y, neighbors=6, at=at)
        assert not np.isnan(actual).any()
        assert cases.compute_max_error(actual, y, neighbors=6, at=at) < 1e-9


def test_neighbors_all_on_the_boundary_get_equal_weights(backend):
    y, x = np.array([1.0, 3.0, 5.0, 9.0]), np.array([0.0, 0.0, 2.0, 2.0])
    assert_allclose(backend.lowess(y, x=x, neighbors=2, it=0, at=np.array([1.0, -1.0])), [4.5, 2.0])


def test_wide_windows_without_weight_return_nan(backend, rng):
    y, w = rng.standard_normal((1, 700)), 1.0 * (abs(np.arange(700) - 350) > 200)
    actual = backend.lowess(y, bandwidth=75.0, it=1, weights=w)
    assert np.isnan(actual[0, 300:400]).all()
    assert cases.compute_max_error(actual, y, bandwidth=75.0, it=1, weights=w) < 1e-9


@pytest.mark.parametrize(("residual", "is_downweighted"), [(0.8e-10, False), (1.3e-10, True)])
def test_residual_below_1e_10_of_the_y_scale_counts_as_zero(backend, residual, is_downweighted):
    y = np.repeat([0.0, 1.0], 20)  # each half is a separate window
    y[0] = residual * 20 / 19
    fit = backend.fit(y, x=np.repeat([0.0, 1.0], 20), neighbors=5, it=1)
    assert (fit.robust_weights[0] < 0.99) == is_downweighted


def assert_engines_agree(y, stride, **options):
    """Compare leverage and stderr with the matrix engine, and the fit with the reference."""
    pytest.importorskip("numba")
    compiled_fit, matrix_fit = (
        gpusmooth.fit(y, it=0, noise="independent", engine=engine, **options)
        for engine in ("compiled", "matrix")
    )
    assert_allclose(compiled_fit.leverage, matrix_fit.leverage, rtol=1e-7, atol=1e-12)
    assert_allclose(compiled_fit.stderr(), matrix_fit.stderr(), rtol=1e-7)
    expected = reference.smooth(y, it=0, at=options["x"][::stride], **options)
    assert_allclose(compiled_fit.fitted[::stride], expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("width", [1e-3, 1e-7])
@pytest.mark.parametrize(
    "options",
    [{"frac": 0.6}, {"frac": 0.6, "degree": 2}, {"side": "left", "neighbors": 1440}],
    ids=str,
)
def test_wide_windows_are_accurate_over_tight_clusters(rng, width, options):
    x = rng.choice([0.0, 1, 2, 5], 2400) + width * rng.standard_normal(2400)
    assert_engines_agree(cases.draw_noisy_sine(rng, x), 97, x=x, **options)


@pytest.mark.parametrize("span", [{"bandwidth": 0.03}, {"frac": 0.1}, {"frac": 0.7}], ids=str)
@pytest.mark.parametrize("degree", [1, 2])
def test_gaussian_taylor_series_is_accurate(rng, span, degree):
    x = rng.random(1200) ** 2
    y = cases.draw_noisy_sine(rng, x)
    y[5] = -9999
    assert_engines_agree(y, 41, x=x, kernel="gaussian", degree=degree, **span)


@pytest.mark.parametrize(
    ("case", "span"),
    [
        ("fill value", {"frac": 0.06}),
        ("fill value", {"bandwidth": 500.0}),
        ("zero weights", {"bandwidth": 500.0}),
        ("long gap", {"frac": 0.06}),
        ("long gap", {"bandwidth": 500.0}),
    ],
    ids=str,
)
def test_gaussian_tails_are_summed_by_the_moment_tree(rng, monkeypatch, case, span):
    """Windows that the Taylor series cannot resolve must not fall back to O(N) direct sums."""
    pytest.importorskip("numba")
    from gpusmooth._engines.cpu.launcher import CpuLauncher

    x = np.arange(16_000.0)
    y, options = cases.draw_noisy_sine(rng, x), {"kernel": "gaussian", "it": 0, **span}
    if case == "fill value":
        y[8000] = 9.96921e36
    elif case == "zero weights":
        options["weights"] = 1.0 * (abs(x - 8000) > 3000)
    else:
        x[8000:] += 160_000 if "frac" in span else 6000
        options["x"] = x
    at = np.linspace(0, x[-1], 4000)

    kernel_names, original_launch = [], CpuLauncher.launch

    def record_launch(launcher, key, item_count, **arguments):
        kernel_names.append(key.kernel_name)
        original_launch(launcher, key, item_count, **arguments)

    monkeypatch.setattr(CpuLauncher, "launch", record_launch)
    actual = gpusmooth.lowess(y, at=at, engine="compiled", **options)
    assert "deferred_pass_kernel" in kernel_names
    assert_allclose(actual[::97], reference.smooth(y, at=at[::97], **options), 1e-9, 1e-9)


@pytest.mark.parametrize("has_shared_x", [False, True])
def test_merged_ties_match_the_reference(rng, engine, has_shared_x):
    x = rng.integers(0, 40, 400 if has_shared_x else (8, 400)).astype(float)
    y = cases.draw_noisy_sine(rng, np.broadcast_to(x, (8, 400)))
    at = np.arange(-1, 41, 0.25).round()
    for options in [{"frac": 0.01}, {"frac": 0.5, "it": 0}, {"frac": 0.2, "at": at + 0.5}]:
        options |= {"x": x, "weights": 1.0 * (np.arange(400) % 7)}
        actual = gpusmooth.lowess(y, engine=engine, **options)
        assert cases.compute_max_error(actual[:1], y[:1], **options) < 1e-9


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["values", "keep_mask"], "'out'.* missing"),
        (["values", "keep_mask", "out", "size"], "'size'.* unknown"),
    ],
)
def test_launch_rejects_missing_and_unknown_arguments(names, message):
    pytest.importorskip("numba")
    from gpusmooth._engines.cpu.compile import KernelKey
    from gpusmooth._engines.cpu.launcher import CpuLauncher

    with pytest.raises(TypeError, match=message):
        CpuLauncher(1).launch(KernelKey("expand_rows_kernel"), 1, **dict.fromkeys(names))
