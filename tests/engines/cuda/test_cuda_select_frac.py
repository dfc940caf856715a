"""`select_frac` on a GPU: its Fourier transform, its spans, and its launch count."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.cuda_counts import Workload, count_call

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.engine import CudaEngine


@pytest.mark.parametrize("device", ["h100", "h100,reverse_thread_order=1"])
@pytest.mark.parametrize("length", [2, 64, 4096])
def test_dft_kernel_matches_numpy(install_device, cupy, rng, device, length):
    install_device(device)
    values, rows = rng.standard_normal((2, length)), CudaEngine(get_cuda_device()).rows
    real, imaginary = rows.compute_dft(cupy.asarray(values), 2 * length - 1)
    expected = np.fft.fft(values, 2 * length)[:, :-1]
    assert_allclose(real.get() - 1j * imaginary.get(), expected, 0, 1e-10)


@pytest.mark.parametrize("max_stacked_points", [0, 2**24])
def test_spans_match_the_cpu(cupy, rng, monkeypatch, max_stacked_points):
    monkeypatch.setattr(tuning, "MAX_STACKED_POINTS", max_stacked_points)
    x = np.linspace(0, 1, 120)
    y = np.sin(np.geomspace(1, 70, 8)[:, None] * x) + 0.2 * rng.standard_t(4, (8, 120))
    y[0], y[1, 1:], y[2, 30], y[3, ::4] = np.nan, np.nan, 8.0, np.nan
    expected = gpusmooth.select_frac(y, x=x, engine="matrix")
    assert_array_equal(gpusmooth.select_frac(cupy.asarray(y), x=cupy.asarray(x)).get(), expected)
    assert len(set(expected)) >= 4


@pytest.mark.parametrize("layout", ["shared", 0.2])
def test_select_frac_stays_within_its_counts(install_device, layout):
    counts = count_call(gpusmooth.select_frac, Workload(2, 200, layout=layout))
    assert counts.launches.total() <= 75 and counts.synchronizations <= 2
