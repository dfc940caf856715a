"""The GPU's compiled engine for surfaces: its windows, its choice of algorithm, and its counts."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.surface_cases import compute_reference_surface, make_points

import gpusmooth
from gpusmooth._engines import tuning


def smooth_on_gpu(cupy, y, **options):
    options = {k: cupy.asarray(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    return gpusmooth.lowess_nd(cupy.asarray(y), **options).get()


def count_operations(cupy, shape, missing_fraction=0.2, kind="uniform", **options):
    rng = np.random.default_rng(0)
    x, y = make_points(rng, kind, shape[1], 2), rng.standard_normal(shape)
    y[rng.random(shape) < missing_fraction] = np.nan
    y, x = cupy.asarray(y), cupy.asarray(x)
    with sys.modules["emulated_cuda"].count_operations() as counts:
        gpusmooth.lowess_nd(y, x=x, **options)
    return counts


@pytest.mark.parametrize(
    ("kind", "n", "d", "options"),
    [
        ("normal", 1100, 2, {"frac": 0.02}),  # two levels of boxes
        ("normal", 400, 2, {"frac": 0.9}),  # more candidates than the buffer holds
        ("clusters", 600, 2, {"frac": 0.1}),
        ("grid", 400, 2, {"neighbors": 29}),
        ("grid", 400, 2, {"bandwidth": 3.0}),
        ("grid", 100, 2, {"bandwidth": 1e200}),
        ("normal", 200, 2, {"neighbors": 5, "degree": 0, "kernel": "gaussian"}),
    ],
)
def test_windows_hold_the_nearest_points(cupy, rng, kind, n, d, options):
    x = make_points(rng, kind, n, d)
    y, w = rng.standard_normal(len(x)), rng.uniform(0.5, 2, len(x))
    y[rng.random(len(x)) < 0.05] = np.nan
    options, at = options | {"weights": w}, x[:20] + 0.3
    arguments = options | {"x": x, "it": 0, "normalize": False}
    actual, indices = smooth_on_gpu(cupy, y, **arguments), np.flatnonzero(np.isfinite(y))[::7]
    assert_allclose(
        actual[indices], compute_reference_surface(y, x, x[indices], **options), 0, 1e-9
    )
    assert_array_equal(np.isnan(actual), np.isnan(y))
    expected = compute_reference_surface(y, x, at, **options)
    assert_allclose(smooth_on_gpu(cupy, y, at=at, **arguments), expected, 0, 1e-9)


def test_three_levels_of_boxes_hold_the_nearest_points(cupy, rng):
    x, y, at = rng.random((33_000, 2)), rng.standard_normal(33_000), rng.random((40, 2))
    options = {"neighbors": 300, "weights": np.ones(33_000)}
    actual = smooth_on_gpu(cupy, y, x=x, at=at, it=0, normalize=False, **options)
    assert_allclose(actual, compute_reference_surface(y, x, at, **options), 0, 1e-9)


@pytest.mark.parametrize(
    "device", ["multiprocessors=1", "multiprocessors=1,reverse_thread_order=1"]
)
def test_ties_and_fill_values_in_x_match_the_reference(install_device, cupy, rng, device):
    """The 300 tied points exceed the buffer, and the fill values stretch the first bracket."""
    install_device(f"h100,{device}")
    x, y = rng.standard_normal((350, 2)), rng.standard_normal((2, 350))
    x[:3], x[50:] = [[1e20, 0], [-9999, 1], [0, 1e100]], 0.5
    options = {"weights": np.ones(350), "degree": 0}
    neighbor_counts, indices = np.array([100, 330]), np.arange(3, 55)
    actual = smooth_on_gpu(
        cupy, y, x=x, neighbors=neighbor_counts, it=0, normalize=False, **options
    )
    for row, count in enumerate(neighbor_counts):
        expected = compute_reference_surface(y[row], x, x[indices], neighbors=count, **options)
        assert_allclose(actual[row, indices], expected, 0, 1e-9)


@pytest.mark.parametrize("at", [None, [[0.5, 0.5], [2.0, 0.1]]])
def test_each_group_has_its_own_index(cupy, rng, at):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(rng.random((150, 3)), columns=["a", "b", "y"])
    y = frame.groupby(np.repeat([0, 1, 2], [48, 50, 52]))["y"]
    actual, expected = (
        gpusmooth.lowess_nd(y, x=frame[["a", "b"]], at=at, frac=0.5, it=1, **options)
        for options in ({"device": "cuda"}, {"engine": "matrix"})
    )
    assert_allclose(actual, expected, 0, 1e-9)


@pytest.mark.parametrize("case_index", range(12))
def test_degenerate_surfaces_match_the_matrix_engine(cupy, case_index):
    rng = np.random.default_rng(case_index)
    n = [1, 2, 33, 65][case_index % 4]
    x = rng.standard_normal((n, 2)) if case_index % 8 < 4 else rng.integers(0, 4, (n, 2)) / 1.0
    y = rng.standard_normal((5, n)) + 30 * (rng.random((5, n)) < 0.03)
    y[1], y[2, 1:], y[3, rng.random(n) < 0.4], y[4] = np.nan, np.nan, np.nan, 7
    x[rng.random(x.shape) < 0.03] = np.nan
    spans = [{"neighbors": 2}, {"frac": rng.uniform(0.3, 1.5, 5)}, {"bandwidth": 0.7}]
    options = spans[case_index % 3] | {"x": x * [1e-3, 1e4], "axis": -1, "it": 2, "degree": 0}
    if case_index % 5 < 2:
        options["at"] = np.append(rng.integers(0, 8, (9, 2)) / 2, [[np.nan, 1]], 0) * [1e-3, 1e4]
    if case_index % 7 < 3:
        options["weights"] = rng.integers(0, 4, y.shape)
    expected = gpusmooth.lowess_nd(y, engine="matrix", **options)
    assert_allclose(smooth_on_gpu(cupy, y, **options), expected, 0, 1e-8)


def test_overflowing_distances_do_not_affect_other_points(cupy, rng):
    x, y = rng.random((70, 2)), rng.standard_normal(70)
    options = {"neighbors": 20, "it": 0, "normalize": False}
    expected = gpusmooth.lowess_nd(y[2:], x=x[2:], engine="matrix", **options)
    x[0], x[1] = 1e308, -1e308
    assert_allclose(smooth_on_gpu(cupy, y, x=x, **options), [*y[:2], *expected], 0, 1e-9)


@pytest.mark.parametrize("kind", ["uniform", "clusters"])
def test_work_of_a_narrow_surface_is_linear(install_device, cupy, kind):
    install_device("h100,multiprocessors=1")
    small, large = (
        count_operations(cupy, (1, n), kind=kind, neighbors=50, it=0) for n in (1100, 4400)
    )
    assert large.issue_slots["all"] < 4.7 * small.issue_slots["all"]


def test_wide_surfaces_stay_within_their_counts(install_device, cupy):
    install_device("h100,multiprocessors=1")
    counts = count_operations(cupy, (2, 1000), frac=0.3)
    assert counts.launches.total() <= 55 and counts.synchronizations == 2
    assert counts.issue_slots["all"] < 2000 * 185_000
    resources = sys.modules["emulated_cuda"].get_resources("surface_pass_kernel")
    assert resources.registers <= 128 and resources.stack_bytes == 0


@pytest.mark.parametrize(
    ("missing_fraction", "frac", "expected"), [(0, 0.5, 0), (0, 0.1, 1), (0.2, 0.5, 1)]
)
def test_matrix_serves_only_many_surfaces_that_share_wide_windows(
    install_device, cupy, monkeypatch, missing_fraction, frac, expected
):
    monkeypatch.setattr(tuning, "MIN_SURFACES_FOR_GPU_MATRIX", 4)
    monkeypatch.setattr(tuning, "MIN_SURFACE_PAIRS_FOR_GPU_MATRIX", 0)
    counts = count_operations(cupy, (4, 60), missing_fraction, frac=frac, it=0)
    assert counts.launches["surface_pass_kernel"] == expected


def test_matrix_serves_many_predictors(install_device, cupy, rng):
    x, y = rng.random((30, 17)), rng.standard_normal(30)
    with sys.modules["emulated_cuda"].count_operations() as counts:
        actual = smooth_on_gpu(cupy, y, x=x, degree=0, it=0)
    assert not counts.launches["surface_pass_kernel"]
    assert_allclose(actual, gpusmooth.lowess_nd(y, x=x, degree=0, it=0, engine="matrix"), 0, 1e-9)
