"""A `Fit` of NumPy data with `device="cuda"`, whose arrays stay on the GPU."""

import gc
import os
import pickle
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.cases import make_batch

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_device


def compute_results(fit):
    return fit.fitted, fit.sigma, fit.predict([0.25, 0.5]), fit.robust_weights, *fit.interval()


def assert_same_results(actual_fit, expected_fit):
    for actual, expected in zip(*map(compute_results, (actual_fit, expected_fit)), strict=True):
        assert type(actual) is np.ndarray
        assert (actual.dtype, actual.strides) == (expected.dtype, expected.strides)
        assert_allclose(actual, expected, 0, 1e-8)


def test_fit_uploads_its_data_once(install_device):
    y, x = make_batch(8, 120)
    gpusmooth.fit(y, x=x, device="cuda").interval()
    with sys.modules["emulated_cuda"].count_operations() as counts:
        gpusmooth.fit(y, x=x, device="cuda").interval()
    assert counts.bytes_to_device < 1.25 * y.nbytes and counts.bytes_to_host < 2.25 * y.nbytes


def test_fit_is_independent_of_its_input_and_is_stored_as_numpy(cupy):
    y, x = make_batch(6, 120)
    y = np.ascontiguousarray(y.T)
    expected = gpusmooth.fit(y, x=x, axis=0, engine="matrix")
    actual = gpusmooth.fit(y, x=x, axis=0, device="cuda")
    y[:], x[:] = 0, 0
    assert_same_results(actual, expected)
    assert b"cupy" not in (stored_fit := pickle.dumps(actual))
    assert_same_results(pickle.loads(stored_fit), expected)


def test_fits_stay_within_their_memory_bound_and_free_it(cupy, monkeypatch):
    def get_used_bytes():
        return cupy.get_default_memory_pool().used_bytes()

    y, _ = make_batch(40, 120)
    gpusmooth.fit(y, it=1, device="cuda")
    gc.collect()
    max_bytes = 1.5 * y.size * tuning.RESIDENT_BYTES_PER_POINT
    fraction = max_bytes / get_cuda_device().total_bytes
    monkeypatch.setattr(tuning, "MAX_RESIDENT_MEMORY_FRACTION", fraction)
    initial_bytes = get_used_bytes()
    for _ in range(2):
        resident_fit = gpusmooth.fit(y, it=1, device="cuda")
        assert (resident_bytes := get_used_bytes()) >= initial_bytes + 3 * y.nbytes
        streamed_fit = gpusmooth.fit(y, it=1, device="cuda")
        assert get_used_bytes() < resident_bytes + y.nbytes
        assert_allclose(streamed_fit.fitted, resident_fit.fitted, 0, 1e-12)
        del resident_fit
        assert get_used_bytes() < initial_bytes + y.nbytes


def test_fit_returns_to_streaming_when_memory_runs_out(cupy):
    def allocate_small_blocks(size):
        if size >= y.nbytes:
            raise MemoryError
        return original_allocator(size)

    y, _ = make_batch(16, 120)
    original_allocator, fit = cupy.cuda.get_allocator(), gpusmooth.fit(y, it=1, device="cuda")
    with cupy.cuda.using_allocator(allocate_small_blocks), pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "STREAMED_CHUNK_POINTS", 120)
        actual = fit.residuals
    assert_allclose(actual, y - gpusmooth.lowess(y, it=1, engine="matrix"), 0, 1e-9)


def test_inherited_fit_raises_in_a_forked_process(cupy, monkeypatch):
    fit = gpusmooth.fit(make_batch(2, 60)[0], device="cuda")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    for use_fit in (lambda: fit.fitted, lambda: pickle.dumps(fit)):
        with pytest.raises(RuntimeError, match="parent process"):
            use_fit()
