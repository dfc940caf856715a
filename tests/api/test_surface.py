import logging
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.surface_cases import compute_reference_surface, make_points

import gpusmooth
from gpusmooth._lib.threads import Cancelled


@pytest.mark.parametrize("name", ["0", "1", "2", "0w", "1w", "2w"])
def test_surface_matches_r(backend, r_values, name):
    options = {"x": np.column_stack([r_values["x"], r_values["x2"]]), "frac": 0.5, "it": 0}
    options |= {"degree": int(name[0]), "weights": r_values["w"] if "w" in name else None}
    actual = backend.lowess_nd(r_values["y"], normalize=False, **options)
    assert_allclose(actual, r_values["surface" + name], 0, 1e-8)
    assert_allclose(backend.lowess_nd(r_values["y"], **options), r_values["scaled" + name], 0, 1e-8)


@pytest.mark.parametrize("degree", [1, 2])
@pytest.mark.parametrize("at", [None, np.array([2.0, np.nan, 7.5])])
def test_collinear_predictors_reduce_to_one_predictor(backend, r_values, degree, at):
    def make_collinear_columns(x):
        return None if x is None else np.column_stack([x, 3 * x - 1, np.full_like(x, 0.1)])

    actual = backend.lowess_nd(
        r_values["y"],
        x=make_collinear_columns(r_values["x"]),
        degree=degree,
        at=make_collinear_columns(at),
    )
    assert_allclose(
        actual, gpusmooth.lowess(r_values["y"], x=r_values["x"], degree=degree, at=at), 0, 1e-9
    )


def test_surface_ignores_missing_values_and_predictor_units(backend, rng):
    x, y = rng.random((70, 2)), rng.standard_normal((4, 70))
    y[0], y[1, ::3], y[2, 1:], x[7, 1] = np.nan, np.nan, np.nan, np.nan
    actual = backend.lowess_nd(y, x=x * [1e-9, 1e6] + [0, 1e7], frac=np.array([1, 0.5, 1, 0.7]))
    observed_mask = ~np.isnan(y[1] + x[:, 1])
    expected = gpusmooth.lowess_nd(y[1, observed_mask], x=x[observed_mask], frac=0.5)
    assert_allclose(actual[1, observed_mask], expected, 0, 1e-10)
    assert np.isnan(actual[0]).all() and np.isnan(actual[1, ~observed_mask]).all()
    assert actual[2, 0] == y[2, 0]


def test_quadratic_is_recovered_despite_outliers(backend, rng):
    def evaluate_quadratic(x):
        return 1 + x[:, 0] * x[:, 1] - x[:, 2] ** 2

    x, at = rng.random((300, 3)), np.array([[0.5, 0.4, 0.6], [2.0, 0.5, 0.5]])
    y = evaluate_quadratic(x) + 1e-3 * rng.standard_normal(300) + 5 * (np.arange(300) % 40 == 0)
    actual = backend.lowess_nd(y, x=x, degree=2, at=at, extrapolate=False)
    assert_allclose(actual, [evaluate_quadratic(at)[0], np.nan], 0, 1e-3)


def test_repeated_points_get_their_mean(backend):
    x, y = np.repeat([[0.0, 0.0], [3.0, 4.0]], 5, axis=0), np.arange(10.0)
    for span in ({"neighbors": 3}, {"bandwidth": 4.9, "normalize": False}):
        assert_allclose(backend.lowess_nd(y, x=x, it=0, **span), np.repeat([2, 7], 5))


@pytest.mark.parametrize("fill", [1e20, 1e100, -np.finfo(float).max])
def test_fill_value_in_x_of_missing_point_is_ignored(backend, rng, fill):
    x, y = rng.random((50, 2)), rng.standard_normal((2, 50))
    expected = gpusmooth.lowess_nd(y[:, 1:], x=x[1:], degree=2)
    x[0], y[:, 0] = fill, np.nan
    assert_allclose(backend.lowess_nd(y, x=x, degree=2)[:, 1:], expected, 0, 1e-10)


@pytest.mark.parametrize(
    ("kind", "n", "d", "options"),
    [
        ("normal", 4500, 2, {"frac": 0.01}),
        ("normal", 513, 2, {"frac": 1.0, "degree": 2}),
        ("normal", 700, 3, {"neighbors": 60, "degree": 2}),
        ("normal", 600, 2, {"neighbors": 9, "kernel": "gaussian"}),
        ("grid", 900, 2, {"neighbors": 29, "degree": 2}),
        ("grid", 900, 2, {"bandwidth": 3.0}),
        ("grid", 400, 2, {"bandwidth": 1e200, "degree": 2}),
        ("clusters", 1000, 2, {"frac": 0.05, "degree": 0}),
    ],
)
def test_kdtree_windows_hold_the_nearest_points(rng, kind, n, d, options):
    pytest.importorskip("numba")
    x = make_points(rng, kind, n, d)
    y, w = rng.standard_normal((2, len(x))), rng.uniform(0.5, 2, len(x))
    y[1, rng.random(len(x)) < 0.2] = np.nan
    options = options | {"weights": w}
    arguments = {"x": x, "it": 0, "normalize": False, "engine": "compiled"} | options
    at_points, at = gpusmooth.lowess_nd(y, **arguments), x[:150] + 0.3
    at_targets = gpusmooth.lowess_nd(y, at=at, **arguments)
    for row in range(2):
        indices = np.flatnonzero(np.isfinite(y[row]))[:40]
        expected = compute_reference_surface(y[row], x, x[indices], **options)
        assert_allclose(at_points[row, indices], expected, 0, 1e-9)
        assert_allclose(
            at_targets[row, :20], compute_reference_surface(y[row], x, at[:20], **options), 0, 1e-9
        )
    assert_array_equal(np.isnan(at_points), np.isnan(y))


def test_engines_agree_on_degenerate_surfaces(seed):
    """Cover ties, uniform and empty windows, missing values, outliers and degenerate series."""
    pytest.importorskip("numba")
    rng = np.random.default_rng(seed)
    n = int(rng.choice([1, 2, 8, 9, 65, 150]))
    x = rng.standard_normal((n, 2)) if seed % 2 else rng.integers(0, 4, (n, 2)).astype(float)
    y = rng.standard_normal((5, n)) + 30 * (rng.random((5, n)) < 0.03)
    y[1], y[2, 1:], y[3, rng.random(n) < 0.4], y[4] = np.nan, np.nan, np.nan, 7
    x[rng.random(x.shape) < 0.03] = np.nan
    spans = [{"neighbors": 2}, {"frac": rng.uniform(0.3, 1, 5)}, {"bandwidth": 0.7}]
    options = spans[seed % 3] | {"x": x * [1e-3, 1e4], "axis": -1, "it": 2}
    options["degree"] = int(seed % 3 == 1 and n > 9)  # or its windows are ill-conditioned
    if seed % 5 < 2:
        options["at"] = np.append(rng.integers(0, 8, (9, 2)) / 2, [[np.nan, 1]], 0) * [1e-3, 1e4]
    if seed % 7 < 3:
        options["weights"] = rng.integers(0, 4, y.shape)
    actual, expected = (
        gpusmooth.lowess_nd(y, engine=engine, **options) for engine in ("compiled", "matrix")
    )
    assert_allclose(actual, expected, 0, 1e-8)


def test_target_with_equidistant_neighbors_gets_their_mean(backend):
    x = np.array([[1.0, 0], [0, 1], [-1, 0], [0, -1], [5, 5]])
    actual = backend.lowess_nd(
        np.arange(5.0), x=x, neighbors=2, at=np.zeros((1, 2)), normalize=False, it=0
    )
    assert_allclose(actual, [1.5])


def test_results_are_bit_identical_for_any_workers_and_batch(rng):
    pytest.importorskip("numba")
    x, y = make_points(rng, "clusters", 1500, 2), rng.standard_normal((3, 1500))
    y[1, ::3], y[2] = np.nan, np.nan
    serial, *others = (gpusmooth.lowess_nd(y, x=x, frac=0.03, workers=w) for w in (1, 2, 5))
    for other in others:
        assert_array_equal(other, serial)
    for row in range(2):
        assert_array_equal(gpusmooth.lowess_nd(y[row], x=x, frac=0.03), serial[row])


@pytest.mark.parametrize("normalize", [False, True])
def test_scipy_is_not_needed(rng, monkeypatch, normalize):
    x, y = rng.random((500, 2)), rng.standard_normal(500)
    expected = gpusmooth.lowess_nd(y, x=x, frac=0.1, normalize=normalize)
    monkeypatch.setitem(sys.modules, "scipy.spatial", None)
    assert_allclose(gpusmooth.lowess_nd(y, x=x, frac=0.1, normalize=normalize), expected, 0, 1e-12)


def test_kdtree_built_in_parts_gives_the_same_surface(rng, monkeypatch):
    pytest.importorskip("numba")
    x, y = rng.random((501, 2)), rng.standard_normal(501)
    expected = gpusmooth.lowess_nd(y, x=x, frac=0.1)
    monkeypatch.setattr("gpusmooth._engines.cpu.kdtree.MAX_KDTREE_POINTS", 100)
    assert_allclose(gpusmooth.lowess_nd(y, x=x, frac=0.1), expected, 0, 1e-12)


def test_new_process_loads_kernels_from_disk_cache(rng):
    pytest.importorskip("numba")
    gpusmooth.lowess_nd(rng.random(9), x=rng.random((9, 2)), engine="compiled")
    code = """
from gpusmooth._engines.cpu.compile import KernelKey, get_compiled_kernel
for name in ("find_radii_kernel", "surface_pass_kernel"):
    assert get_compiled_kernel(KernelKey(name, predictor_count=2)).stats.cache_hits
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_memory_does_not_grow_with_the_span(rng):
    pytest.importorskip("numba")
    x, y = rng.random((4000, 2)), rng.standard_normal(4000)
    gpusmooth.lowess_nd(y[:500], x=x[:500])
    tracemalloc.start()
    gpusmooth.lowess_nd(y, x=x, frac=0.5, it=1, workers=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * y.nbytes


@pytest.mark.parametrize("span", [{"frac": 0.5}, {"bandwidth": 1.0}])
def test_kernels_stop_after_cancellation(rng, monkeypatch, span):
    pytest.importorskip("numba")
    from gpusmooth._engines.cpu.surface import TreeWindows

    launch, outputs = TreeWindows._launch_kernel, []

    def cancel_and_launch(windows, *arguments, **keywords):
        windows.engine.cancellation.cancel()
        outputs.append(keywords.get("values", keywords["radii"]))
        launch(windows, *arguments, **keywords)

    monkeypatch.setattr(TreeWindows, "_launch_kernel", cancel_and_launch)
    with pytest.raises(Cancelled):
        gpusmooth.lowess_nd(rng.random(500), x=rng.random((500, 2)), **span)
    assert len(outputs) == 1 and not outputs[0].any()


@pytest.mark.parametrize(
    ("shape", "frac", "logged"),
    [
        ((1, 300), 0.5, "MatrixEngine (the job is too small"),
        ((1, 500), 0.5, "SurfaceEngine"),
        ((64, 100), 0.7, "MatrixEngine (many surfaces share"),
        ((64, 100), 0.1, "SurfaceEngine"),
    ],
)
def test_the_choice_of_engine_is_logged(rng, caplog, shape, frac, logged):
    pytest.importorskip("numba")
    with caplog.at_level(logging.DEBUG, "gpusmooth"):
        gpusmooth.lowess_nd(np.ones(shape), x=rng.random((shape[1], 2)), frac=frac)
    assert logged in caplog.text
