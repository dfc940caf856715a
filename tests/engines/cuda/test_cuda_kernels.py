"""The algorithms that only the CUDA engine has, on a real or an emulated GPU."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases, reference

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.formulas import local_fit, robust
from gpusmooth._engines.matrix.engine import MatrixEngine
from gpusmooth._stats import formulas as statistics_formulas
from gpusmooth._stats.glm import formulas as glm_formulas
from gpusmooth._stats.inference import formulas as noise_formulas
from gpusmooth._stats.quantile import formulas as quantile_formulas

pytestmark = pytest.mark.usefixtures("cupy")


def compute_relative_error(actual, expected, y):
    """Return the largest error relative to the scale of each row of `y` plus |expected|."""
    assert_array_equal(np.isnan(actual), np.isnan(expected))
    y_scales = np.array([reference.compute_y_scale(row.astype(float)) for row in y])[:, None]
    return np.nanmax(abs(actual - expected) / (y_scales + abs(expected) + 1e-300), initial=0)


def compute_gpu_error(y, **options):
    """Return the error against the CPU in float64, which other tests compare with the reference."""
    actual = gpusmooth.lowess(y, device="cuda", **options)
    assert actual.dtype == y.dtype
    return compute_relative_error(actual, gpusmooth.lowess(y.astype(float), **options), y)


@pytest.fixture
def force_float32(monkeypatch):
    """Treat every GPU as slow in float64."""
    monkeypatch.setattr(tuning, "MIN_SLOWDOWN_FOR_FLOAT32", 0)


@pytest.fixture
def engine():
    from gpusmooth._engines.cuda.engine import CudaEngine

    return CudaEngine(get_cuda_device())


@pytest.mark.parametrize("is_tiled", [False, True], ids=["series", "tiled"])
@pytest.mark.parametrize("degree", [0, 1, 2])
@pytest.mark.parametrize("kernel", cases.KERNELS[:3])
def test_pass_matches_the_reference(rng, monkeypatch, kernel, degree, is_tiled):
    if is_tiled:
        monkeypatch.setattr("gpusmooth._engines.cuda.series_launch.MAX_SERIES_POINTS", 0)
    x, at = rng.random(500), np.linspace(-0.05, 1.05, 150)
    y, options = (
        cases.draw_noisy_sine(rng, x),
        {"frac": 0.4, "kernel": kernel, "degree": degree, "it": 0},
    )
    fit = gpusmooth.fit(y, x=x, device="cuda", noise="independent", **options)
    for derivative in range(degree + 1):
        expected = reference.smooth(y, x, at=at, derivative=derivative, **options)
        assert_allclose(fit.predict(at, derivative), expected, 1e-9, 1e-9)
    matrix = gpusmooth.smoother_matrix(x, frac=0.4, kernel=kernel, degree=degree)
    assert_allclose(fit.stderr(), fit.sigma * np.linalg.norm(matrix, axis=1), 1e-8)


@pytest.mark.parametrize("x_kind", cases.X_KINDS)
@pytest.mark.parametrize("span", ["neighbors", "bandwidth"])
def test_moment_tree_matches_cpu(rng, x_kind, span):
    x = np.stack([cases.X_KINDS[x_kind](rng, 4001) for _ in range(3)])
    y = cases.draw_noisy_sine(rng, x)
    y[1, rng.random(4001) < 0.3], y[2, 9] = np.nan, -9999
    iqr = np.subtract(*np.quantile(x, [0.75, 0.25], axis=1))
    spans = np.array([3500, 1600, 90]) if span == "neighbors" else iqr * [1, 0.3, 0.03]
    assert compute_gpu_error(y, x=x, it=1, **{span: spans}) < 1e-9


def test_three_level_tree_matches_cpu_at_sparse_and_dense_targets(rng):
    x = np.cumsum(rng.exponential(1, 50_000))
    y, at = cases.draw_noisy_sine(rng, x[None]), np.r_[x[::4000], x[20_000] + np.arange(300) / 9]
    fit, expected = (
        gpusmooth.fit(y, x=x, it=0, degree=2, device=device) for device in ("cuda", None)
    )
    assert_allclose(fit.predict(at), expected.predict(at), 0, 1e-9)
    assert_allclose(fit.predict(at[:13])[0], reference.smooth(y[0], x, it=0, degree=2, at=at[:13]))
    assert_allclose(fit.stderr(at), expected.stderr(at), 1e-8)


def test_large_random_workloads_match_cpu(seed):
    y, options = cases.draw_case(2000 + seed, sizes=(700, 2500))
    min_y_scale = np.nanmin([reference.compute_y_scale(row) for row in y])
    y[abs(y) > 1e11 * min_y_scale] = np.nan  # beyond the accuracy that docs/method.md states
    assert compute_gpu_error(y, **options | {"kernel": "tricube"}) < 1e-9


def test_random_workloads_in_float32_match_cpu(force_float32, seed):
    y, options = cases.draw_case(4000 + seed, sizes=(7, 130, 700, 2500))
    y = (y / (reference.compute_y_scale(y[0]) or 1) * 10.0 ** (seed % 7 * 8 - 24)).astype(
        np.float32
    )
    assert compute_gpu_error(y, **options | {"kernel": "tricube"}) < 1e-4


def test_series_that_are_inaccurate_in_float32_are_recomputed(force_float32, cupy, rng):
    x = 1.7e9 + np.cumsum(rng.random(400))
    y = cases.draw_noisy_sine(rng, np.broadcast_to(x, (7, 400)))
    y[1], y[2], y[3] = np.arange(400) > 150, np.sin((x - x[0]) / 900), 1e30 * y[3]
    y[4, 70], y[5, ::2], y[6] = -9999, np.nan, 1e-30 * y[6]
    y, w = y.astype(np.float32), np.ones((7, 400))
    w[5] = 1e200
    assert compute_gpu_error(y, x=x, frac=0.3, weights=w) < 1e-4
    actual, expected = (
        gpusmooth.fit(cupy.asarray(y), x=x, frac=0.3),
        gpusmooth.fit(y, x=x, frac=0.3),
    )
    assert compute_relative_error(actual.fitted.get(), expected.fitted, y) < 1e-4
    assert_allclose(actual.stderr().get(), expected.stderr(), 1e-3)
    assert_allclose(actual.df.get(), expected.df, 1e-3)
    assert_array_equal(gpusmooth.select_frac(y, device="cuda"), gpusmooth.select_frac(y))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_real_datasets_match_cpu(force_float32, cupy, dtype):
    datasets = pytest.importorskip("statsmodels.datasets")
    years = np.arange(1960, 2014)
    fertility = datasets.fertility.load_pandas().data[years.astype(str)].to_numpy(dtype)
    co2 = datasets.co2.load_pandas().data["co2"]
    tolerance = 1e-9 if dtype == "float64" else 1e-4
    for y, x in [(fertility, years), (co2.to_numpy(dtype)[None], co2.index.to_numpy())]:
        for frac in (0.1, 0.3, 0.9):
            actual = gpusmooth.lowess(cupy.asarray(y), x=x, frac=frac).get()
            expected = gpusmooth.lowess(y.astype(float), x=x, frac=frac)
            assert compute_relative_error(actual, expected, y) < tolerance


@pytest.mark.parametrize(("row_count", "width"), [(300, 70), (2, 5000), (2, 140_001)])
@pytest.mark.parametrize("kind", ["normal", "ties", "periodic"])
def test_row_ops_match_the_portable_code(engine, cupy, rng, row_count, width, kind):
    values = rng.standard_normal((row_count, width))
    if kind != "normal":  # brackets from a sample overflow, or miss
        values = values.round() if kind == "ties" else values + 9 * (np.arange(width) % 51 == 0)
    mask, portable = rng.random(values.shape) < 0.8, MatrixEngine.from_namespace(np, "cpu").rows
    mask[0, width // 3 :] = False
    compacted = engine.rows.compact(cupy.asarray(values), cupy.asarray(mask), np.inf)
    assert_array_equal(compacted.get(), portable.compact(values, mask, np.inf))
    expanded = engine.rows.expand(compacted, cupy.asarray(mask))
    assert_array_equal(expanded.get(), np.where(mask, values, np.nan))
    count = engine.rows.count_true(cupy.asarray(mask))
    assert_array_equal(count.get(), portable.count_true(mask))
    _, kept_count = engine.rows.compact_and_count(cupy.asarray(values), cupy.asarray(mask), np.inf)
    assert_array_equal(kept_count.get(), count.get())
    actual = engine.rows.summarize(compacted, count, count)
    expected = portable.summarize(compacted.get(), count.get(), count.get())
    for name in ("minimum", "median", "maximum", "y_scale"):
        assert_array_equal(getattr(actual, name).get(), getattr(expected, name))


def test_multiblock_selection_matches_cpu(rng, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_POINTS_FOR_MULTIBLOCK_SELECT", 2**13)
    y = rng.standard_normal((3, 20_001))
    y[0, ::11], y[1] = np.nan, np.where(np.arange(20_001) > 15_000, y[1], 0)
    assert compute_gpu_error(y, it=2, frac=0.1) < 1e-9


def test_no_result_depends_on_the_order_of_threads(install_device, cupy, rng, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_POINTS_FOR_MULTIBLOCK_SELECT", 2**12)
    y = rng.standard_normal((2, 5000))
    y[0, ::11] = np.nan

    def compute_results(reverse_threads):
        install_device(multiprocessors=2, reverse_thread_order=reverse_threads)
        fits = [gpusmooth.lowess(y, it=1, neighbors=k, device="cuda") for k in (20, 100, 700, 3000)]
        polynomial = gpusmooth.polyfit(y[:, :60], x=np.arange(60) ** 3, degree=35, device="cuda")
        return [*fits, polynomial.coefficients, gpusmooth.lowess(y[:, :900], device="cuda")]

    for actual, expected in zip(compute_results(True), compute_results(False), strict=True):
        assert_array_equal(actual, expected)


def test_batched_ill_conditioned_polyfit_matches_cpu(rng):
    x, y = rng.random((9, 90)) ** 3, rng.standard_normal((9, 90))
    y[1, 20:], y[2] = np.nan, np.nan
    actual, expected = (
        gpusmooth.polyfit(y, x=x, degree=22, device=device) for device in ("cuda", None)
    )
    assert_array_equal(actual.rank, expected.rank)
    assert_allclose(actual.singular_values, expected.singular_values, 1e-6, 1e-13)
    is_well_conditioned = expected.singular_values[:, -1] > 1e-7
    assert is_well_conditioned.sum() > 3
    assert_allclose(
        actual.fitted[is_well_conditioned], expected.fitted[is_well_conditioned], 0, 1e-7
    )


FORMULA_MODULES = (
    local_fit,
    robust,
    statistics_formulas,
    glm_formulas,
    noise_formulas,
    quantile_formulas,
)
FUSED_FORMULAS = {
    name: function
    for module in FORMULA_MODULES
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
    and hasattr(function, "__wrapped__")
    and name != "flag_below_threshold"
}


@pytest.mark.parametrize("name", FUSED_FORMULAS)
def test_fused_formulas_match_numpy(cupy, rng, name):
    function = FUSED_FORMULAS[name]
    arguments = [
        rng.random() if parameter.annotation is float else rng.normal(1, 1.5, (1, 500)) ** 3
        for parameter in inspect.signature(function).parameters.values()
    ]
    actual = function(*(cupy.asarray(value) if np.ndim(value) else value for value in arguments))
    with np.errstate(all="ignore"):
        expected = np.array(function(*arguments), float)
    assert_allclose(
        cupy.stack(actual if expected.ndim == 3 else [actual]).get().ravel(),
        expected.ravel(),
        1e-9,
        1e-12,
    )
