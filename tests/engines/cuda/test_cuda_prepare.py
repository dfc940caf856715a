"""The preparation of series on a GPU: its results, its launches, and the shared constants."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth
from gpusmooth._engines.cuda import constants
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._inputs.batch import BatchArrays
from gpusmooth._inputs.chunk import Chunk, SharedFlags
from gpusmooth._inputs.options import ModelOptions
from gpusmooth._stats.prepare.series import PreparedSeries

pytestmark = pytest.mark.usefixtures("cupy")


@pytest.fixture
def engine():
    from gpusmooth._engines.cuda.engine import CudaEngine

    return CudaEngine(get_cuda_device())


def count_launches(call):
    with sys.modules["emulated_cuda"].count_operations() as counts:
        call()
    return counts.launches.total()


def make_chunk(engine, y, x):
    arrays = BatchArrays(y, () if x is None else (x,), span=np.array([[0.3]]))
    return Chunk(arrays, ModelOptions(it=3), engine, 0.3 * y.shape[1], SharedFlags(), {})


@pytest.mark.parametrize(
    ("x_kind", "has_gaps", "max_launches"),
    [("default", False, 2), ("sorted", False, 3), ("default", True, 5), ("sorted", True, 6)],
)
def test_preparation_stays_within_its_launches(
    install_device, engine, rng, x_kind, has_gaps, max_launches
):
    y, x = rng.standard_normal((4, 50)), np.sort(rng.random((4, 50)))
    y[:, ::5] = np.nan if has_gaps else 1.0
    chunk, results = make_chunk(engine, y, None if x_kind == "default" else x), []

    def prepare_series():
        results.append(series := PreparedSeries(chunk))
        return series.y, series.nonzero_y_scale, series.typical_weight, series.summary.max_rank

    assert count_launches(prepare_series) <= max_launches
    assert count_launches(lambda: results[0].point_windows) <= 1 + has_gaps
    medians = np.nanquantile(y, 0.5, axis=1, keepdims=True, method="lower")
    assert_array_equal(results[0].finalize_output(results[0].y).get(), y - medians)


@pytest.mark.parametrize("x_rows", [1, 5])
@pytest.mark.parametrize("options", [{}, {"side": "left"}, {"extrapolate": False}, {"period": 0.8}])
def test_unsorted_incomplete_series_match_cpu(rng, x_rows, options):
    x, y = rng.random((x_rows, 70)), rng.standard_normal((5, 70))
    x[(x > 0.3) & (x < 0.6)], y[1, ::3], y[2] = np.nan, np.nan, np.nan
    options = options | {"x": x, "at": np.linspace(1.1, -0.1, 33), "neighbors": 15}
    options |= {"weights": rng.random(y.shape), "it": 1}
    expected = gpusmooth.lowess(y, engine="matrix", **options)
    assert_allclose(gpusmooth.lowess(y, device="cuda", **options), expected, 1e-9, 1e-9)


def test_constants_cost_no_launch_on_any_stream(install_device, cupy, engine):
    def check_constants():
        assert np.isnan(engine.arrays.scalar(np.nan).get()).all()
        assert engine.arrays.scalar(3).dtype == np.int64
        assert engine.arrays.scalar(3.0).dtype == np.float64
        assert_array_equal(engine.arrays.arange(7, np.float64).get(), [range(7)])
        assert_array_equal(engine.arrays.get_constant_row(3, 2.5).get(), [[2.5] * 3])

    assert count_launches(check_constants) == 0
    with cupy.cuda.Stream(non_blocking=True):
        assert count_launches(check_constants) == 0


def test_full_arena_is_replaced_and_its_constants_stay_valid(engine):
    width = constants.MAX_CONSTANT_WIDTH
    row_count = 2 * constants.ARENA_BYTES // (8 * width)
    rows = [engine.arrays.get_constant_row(width, i + 0.5) for i in range(row_count)]
    assert [row.get()[0, -1] for row in rows] == [i + 0.5 for i in range(row_count)]
    assert engine.arrays.get_constant_row(width, 0.5) is not rows[0]


def test_modifying_a_result_changes_no_constant(cupy, engine):
    gpusmooth.fit(cupy.arange(9.0), it=0).robust_weights[...] = -1
    assert_array_equal(engine.arrays.get_constant_row(9, 1.0).get(), np.ones((1, 9)))


def test_float32_requirements_flag_their_rows(cupy):
    from gpusmooth._engines.cuda.engine import CudaEngine

    policy = CudaEngine(get_cuda_device(), use_float32=True).make_attempt(5, True).retry_policy
    magnitudes, differences = np.ones((2, 5, 40), np.float32)
    magnitudes[0, 39], magnitudes[1, 0], magnitudes[2, 3], differences[3, 7] = 1e13, 1e-13, 0, 1e-4
    policy.require_range(cupy.asarray(magnitudes))
    policy.require_resolution(cupy.asarray(differences), cupy.ones((5, 1), np.float32))
    assert_array_equal(policy.retry_mask.get()[:, 0], [True, True, False, True, False])


@pytest.mark.parametrize(("mask_count", "max_launches"), [(1, 0), (7, 1), (20, 3)])
def test_retry_flags_are_merged_together(install_device, cupy, engine, mask_count, max_launches):
    policy = engine.make_attempt(30, is_first=True).retry_policy
    masks = [cupy.asarray(np.arange(30)[:, None] == i) for i in range(mask_count)]

    def merge_flags():
        assert not any(map(policy.needs_slow_path, masks))
        return policy.retry_mask

    assert count_launches(merge_flags) <= max_launches
    assert_array_equal(policy.retry_mask.get()[:, 0], np.arange(30) < mask_count)


@pytest.mark.parametrize("width", [1, 3, 20, 100, 1000])
def test_selection_matches_a_sort(cupy, engine, rng, width):
    values = rng.standard_normal((12, width))
    values[0], values[1], values[2] = np.inf, 2.5, values[2].round()
    values[3], values[4], values[5] = 4e307 * values[3], 1e-320 * values[4], np.sort(values[5])
    values[6], values[7, ::2], values[8, ::3] = values[6] ** 15, np.inf, -9999
    max_ranks = np.maximum((values < np.inf).sum(axis=1, keepdims=True) - 1, 0)
    doubled_ranks = np.c_[0 * max_ranks, max_ranks, 2 * max_ranks]
    doubled_ranks = np.c_[doubled_ranks, rng.integers(0, 2 * max_ranks + 1, (12, 6))]
    sorted_values = np.sort(values)
    low, high = (np.take_along_axis(sorted_values, (doubled_ranks + i) // 2, 1) for i in (0, 1))
    expected = np.where(low == high, low, 0.5 * low + 0.5 * high)
    arguments = cupy.asarray(values), engine.arrays.scalar(width), cupy.asarray(doubled_ranks)
    actual = engine.rows.select_ranks(*arguments).get()
    assert_allclose(actual, np.where(expected < np.inf, expected, 0), 0, 1e-323)


def test_summary_stays_within_its_slots_in_either_thread_order(install_device, cupy, engine, rng):
    y, count = rng.standard_normal((8, 1000)), engine.arrays.scalar(1000)
    y[rng.random(y.shape) < 0.02] += 50
    sorted_y, prior = np.sort(y), engine.arrays.get_constant_row(1000, 1.0)
    for is_reversed in (False, True):
        install_device(reverse_thread_order=is_reversed)
        summary = engine.rows.summarize(cupy.asarray(y), count, count)
        with sys.modules["emulated_cuda"].count_operations() as counts:
            centered = summary.subtract_median(prior)
        assert_array_equal(centered.get(), y - sorted_y[:, 499:500])
        assert_array_equal(summary.y_scale.get()[:, 0], sorted_y[:, 749] - sorted_y[:, 250])
        assert counts.issue_slots["all"] < 165 * y.size
