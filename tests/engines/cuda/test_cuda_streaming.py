"""NumPy data on a GPU: segmented transfers, the retry of flagged series, and the pooled threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.cases import make_batch

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import STREAM_COUNT, get_cuda_device


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(tuning, "TRANSFER_SEGMENT_BYTES", 2**11)
    monkeypatch.setattr(tuning, "COPY_BLOCK_BYTES", 2**9)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_segmented_transfers_preserve_any_layout(cupy, small_segments, rng, thread_count):
    gpu, cube = get_cuda_device(), rng.random((3, 7, 300))
    views = cube, cube.T, cube.transpose(2, 0, 1), cube[::-1, 1::2], cube[0, :1], cube[:, :0]
    for view in (*views, np.broadcast_to(cube[:1, :1], cube.shape)):
        targets = [np.empty_like(view), np.empty(view.shape, np.float32, "F")]
        with gpu.use_copy_threads(thread_count):
            device_array = gpu.upload(view)
            gpu.download_into([device_array, device_array], targets)
        assert_array_equal(device_array.get(), view)
        for target in targets:
            assert_array_equal(target, view.astype(target.dtype))


def test_each_array_is_transferred_once(cupy, install_device, monkeypatch):
    count_operations = sys.modules["emulated_cuda"].count_operations
    y, x = make_batch(12, 120)
    device_y, device_x = cupy.asarray(y), cupy.asarray(x)
    gpusmooth.lowess(device_y, x=device_x)
    with count_operations() as device_counts:
        gpusmooth.lowess(device_y, x=device_x)
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 3 * 120)
    with count_operations() as counts:
        gpusmooth.lowess(y, x=x, device="cuda", workers=4)
    assert counts.bytes_to_device < y.nbytes + 1.5 * x.nbytes
    assert counts.bytes_to_host < y.nbytes + x.nbytes
    # The results arrive with the retry mask, and x takes one more synchronization.
    assert counts.synchronizations <= 4 * device_counts.synchronizations + 1


@pytest.mark.parametrize("shape", [(), (1,), (11,), (3, 4)])
def test_flagged_series_are_recomputed(cupy, rng, monkeypatch, shape):
    from gpusmooth._execution.cuda import CudaChunkRunner

    def flag_positive_rows(runner, rows, is_first):
        attempt = original_run_attempt(runner, rows, is_first)
        if not is_first:
            retried_row_counts.append(len(rows.y))
            return attempt
        mask = cupy.asarray(rows.y[:, :1] > 0)
        return attempt._replace(results=[attempt.results[0] + mask], retry_mask=mask)

    original_run_attempt, retried_row_counts = CudaChunkRunner.run_attempt, []
    monkeypatch.setattr(CudaChunkRunner, "run_attempt", flag_positive_rows)
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 4 * 120)
    y = rng.standard_normal((*shape, 120))
    y[..., 0] = np.resize([1, -1, -1], shape)
    options = {"it": 1, "frac": rng.uniform(0.4, 1, shape[-1:]), "x": np.arange(120.0)}
    actual = gpusmooth.lowess(y, device="cuda", **options)
    assert_allclose(actual, gpusmooth.lowess(y, engine="matrix", **options), 0, 1e-9)
    assert retried_row_counts == [np.count_nonzero(y[..., 0] > 0)]


def test_thread_pool_grows_only_with_concurrent_callers(cupy, small_segments, monkeypatch):
    def smooth_batch(batch):
        return gpusmooth.lowess(batch, it=1, device="cuda", workers=3)

    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 2 * 120)
    batches = make_batch(36, 120)[0].reshape(6, 6, 120)
    expected = [*map(smooth_batch, batches)]
    thread_count = threading.active_count()
    assert_array_equal([*map(smooth_batch, batches)], expected)
    assert threading.active_count() == thread_count
    with ThreadPoolExecutor(6) as pool:
        assert_array_equal(list(pool.map(smooth_batch, batches)), expected)
    assert threading.active_count() <= thread_count + 5 * STREAM_COUNT
