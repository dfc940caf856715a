"""The pass over shared windows and weights as a matrix product, on a real or an emulated GPU."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import reference

import gpusmooth
from gpusmooth._engines.base import Points, Span
from gpusmooth._engines.cuda.banded import select_product
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.formulas.local_fit import PassSpec
from gpusmooth._engines.matrix.engine import MatrixEngine
from gpusmooth._inputs.batch import BatchArrays
from gpusmooth._inputs.chunk import Chunk, SharedFlags
from gpusmooth._inputs.options import ModelOptions
from gpusmooth._stats.banded_fit import fit_by_banded_product

pytestmark = pytest.mark.usefixtures("cupy")

SERIES_COUNT = 131  # the second tile overlaps the first


def make_engine(use_float32=False):
    from gpusmooth._engines.cuda.engine import CudaEngine

    return CudaEngine(get_cuda_device(), use_float32).make_attempt(SERIES_COUNT, is_first=True)


def fit_chunk(engine, y, x, frac):
    arrays = BatchArrays(y, () if x is None else (x[None],), span=np.array([[frac]]))
    shared = SharedFlags(True, True, True, True)
    chunk = Chunk(arrays, ModelOptions(it=0), engine, frac * y.shape[1], shared, {})
    return fit_by_banded_product(chunk)


@pytest.mark.parametrize(
    ("span", "is_fixed"), [(2, False), (30, False), (140, False), (0.04, True)]
)
@pytest.mark.parametrize("spec", [PassSpec(), PassSpec("gaussian", 2, is_causal=True)], ids=str)
def test_product_matches_the_matrix_engine(cupy, rng, span, is_fixed, spec):
    """The points have ties, a gap and padding, and the targets extend far beyond them."""
    x = np.r_[
        np.sort(np.r_[rng.random(100) * 0.4, [0.5] * 10, 0.8 + rng.random(37) / 5]), [np.inf] * 3
    ]
    targets = np.r_[np.linspace(-0.9, 1.2, 99), np.inf]
    w, y = rng.random((1, 150)) * (x < np.inf), rng.standard_normal((SERIES_COUNT, 150))
    w[:, 20:30] = 0

    def run_passes(engine, convert):
        points, target_points = (
            Points(convert(values[None]), convert(np.isfinite(values).sum()[None, None]))
            for values in (x, targets)
        )
        max_points = 20 if is_fixed else span
        window_span = Span(convert(np.array([[span]], float)), is_fixed, max_points)
        windows = engine.find_windows(points, target_points, window_span, spec)
        weights, values = convert(w), convert(y)
        fit, influence = windows.smooth(weights, values, scales, needs_influence=True)
        return [
            fit,
            engine.xp.where(engine.xp.isnan(fit), 0.0, influence),
            windows.smooth_with_fallback(values, scales, 1, weights, values[:, :100]),
            windows.compute_variance(weights, abs(values)),
        ]

    scales = object()  # which a product does not read
    with np.errstate(all="ignore"):
        expected_results = run_passes(MatrixEngine.from_namespace(np, "cpu"), np.asarray)
    results = run_passes(make_engine(), cupy.asarray)
    for actual, expected in zip(results, expected_results, strict=True):
        assert_allclose(actual.get(), expected, 1e-7, 1e-9)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_uncentered_fit_is_accurate_despite_offsets_and_fill_values(rng, dtype):
    x, y = rng.random(70), rng.standard_normal((SERIES_COUNT, 70))
    y[0], y[1], y[-1] = 0.1, y[1] + 1e6, np.where(x < 0.6, 1e11, y[-1])
    x[5], y = np.nan, y.astype(dtype)
    actual = fit_chunk(make_engine(dtype == "float32"), y, x, 0.1).get()
    assert_array_equal(actual[0], np.where(np.isnan(x), np.nan, y[0]))
    tolerance = 1e-12 if dtype == "float64" else 1e-5
    for row in (1, 2, 127, 128):
        expected = reference.smooth(y[row].astype(float), x, frac=0.1, it=0)
        assert_allclose(actual[row], expected, tolerance, tolerance)
    # No window of a target beyond 0.8 contains a fill value.
    expected = reference.smooth(np.where(x < 0.6, 0.0, y[-1]), x, frac=0.1, it=0)
    assert_allclose(actual[-1, x > 0.8], expected[x > 0.8], tolerance, tolerance)


def test_incomplete_series_get_no_product(rng):
    y = rng.standard_normal((SERIES_COUNT, 40))
    y[77, 3] = np.nan
    assert fit_chunk(make_engine(), y, None, 0.3) is None


def test_robust_fit_with_separate_targets_matches_cpu(rng):
    y, options = rng.standard_normal((SERIES_COUNT, 40)), {"frac": 0.3, "at": [3.5, 50], "it": 1}
    expected = gpusmooth.lowess(y, engine="matrix", **options)
    assert_allclose(gpusmooth.lowess(y, device="cuda", **options), expected, 1e-9, 1e-9)


def test_fit_stays_within_its_counts_in_either_thread_order(install_device, cupy, rng):
    emulator, y, results = sys.modules["emulated_cuda"], rng.standard_normal((256, 500)), []
    for is_reversed in (False, True):
        install_device(reverse_thread_order=is_reversed)
        with emulator.count_operations() as counts:
            results.append(fit_chunk(make_engine(), cupy.asarray(y), None, 0.2))
        assert counts.launches.total() <= 4 and counts.synchronizations == 1
        assert counts.kernels["banded_product_kernel"].issue_slots["all"] < 330 * y.size
    assert_array_equal(results[0].get(), results[1].get())
    assert emulator.get_resources("banded_product_kernel").spill_store_bytes == 0


@pytest.mark.parametrize(
    ("model", "shape", "max_neighbors", "expected"),
    [
        ("h100", (10_000, 1000), 100, "banded"),
        ("h100", (10_000, 1000), 667, "dense"),
        ("l4", (10_000, 1000), 667, None),
        ("h100", (100, 1000), 100, None),
        ("h100", (10_000, 2000), 1000, None),
        ("h100", (1000, 100_000), 100, None),
    ],
)
def test_product_applies_only_where_it_is_faster(
    install_device, model, shape, max_neighbors, expected
):
    install_device(model)
    launcher = make_engine().launcher
    assert select_product(launcher, PassSpec(), (*shape, shape[1]), max_neighbors) == expected
