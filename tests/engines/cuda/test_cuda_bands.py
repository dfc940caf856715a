"""Bands on a GPU: their values, their launch counts, and the quantiles of Student's t."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.cases import make_batch

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.engine import CudaEngine
from gpusmooth._stats.inference import autocorrelation, local_means, student_t
from gpusmooth._stats.prepare.segments import Segments

stats = pytest.importorskip("scipy.stats")


def assert_band_matches_cpu(cupy, y, x, noise="auto", **band_options):
    actual = gpusmooth.fit(cupy.asarray(y), x=x, frac=0.1, noise=noise).interval(**band_options)
    cpu_fit = gpusmooth.fit(y, x=x, frac=0.1, noise=noise, engine="matrix")
    assert_allclose(cupy.stack(actual).get(), cpu_fit.interval(**band_options), atol=1e-8)


@pytest.mark.parametrize(
    ("layout", "noise", "band_options", "max_launches"),
    [
        ("shared", "auto", {}, 60),
        (0.2, "auto", {}, 85),
        ("shared", "auto", {"simultaneous": True}, 61),
        ("shared", "auto", {"kind": "prediction"}, 80),
        ("shared", "independent", {}, 30),
    ],
    ids=["complete", "gaps", "simultaneous", "prediction", "independent"],
)
def test_band_matches_the_cpu_within_its_launch_limit(
    cupy, install_device, layout, noise, band_options, max_launches
):
    y, x = make_batch(2, 300, layout)
    with sys.modules["emulated_cuda"].count_operations() as counts:
        assert_band_matches_cpu(cupy, y, x, noise, **band_options)
    assert counts.launches.total() <= max_launches


def test_short_series_among_long_ones_get_their_own_local_means(cupy):
    y, x = make_batch(4, local_means.MIN_WIDTH_FOR_SHARED_RADIUS, 0.2)
    y *= 1 + 4 * x  # so that the local variance has weight
    y[1, np.arange(len(x)) % 5 > 0], y[2], y[3, 1:] = np.nan, np.nan, np.nan
    assert_band_matches_cpu(cupy, y, x)


def test_run_sums_match_bincount(cupy, rng):
    values, end_mask = rng.random((3, 70)), rng.random((3, 70)) < 0.4
    end_mask[:, -1] = True
    segments = Segments(CudaEngine(get_cuda_device()), cupy.asarray(end_mask))
    run_indices = np.cumsum(end_mask, axis=1) - end_mask
    expected = [np.bincount(runs, row)[runs] for runs, row in zip(run_indices, values, strict=True)]
    assert_allclose(segments.broadcast_sums(cupy.asarray(values)).get(), expected, atol=1e-13)


def test_block_variance_matches_a_triangular_convolution(cupy, rng):
    values, run_count, lengths = rng.normal(1.0, 1.0, (3, 90)), 80, np.array([[2], [4], [10]])
    sum_of_squares, frequency = np.sum(values**2, 1, keepdims=True), 1 / (4.5 * lengths + 1)
    arrays = np.cumsum(values, axis=1), sum_of_squares, np.array([[run_count]]), frequency
    engine = CudaEngine(get_cuda_device())
    actual = autocorrelation._compute_block_variance(engine, *map(cupy.asarray, arrays)).ratio.get()
    for row, (length,), (ratio,) in zip(values, lengths, actual, strict=True):
        taper = np.convolve(np.ones(length), np.ones(length))
        sums = np.convolve(row, taper)[2 * length : run_count]
        assert_allclose(ratio, np.mean(sums**2) / (taper @ taper * (row @ row) / run_count))


@pytest.mark.parametrize("tail_probability", [0.45, 0.025, 1e-9, "per-series"])
def test_interpolated_quantiles_match_scipy(rng, tail_probability):
    df = 10 ** rng.uniform(-0.5, 6, (2 * tuning.MIN_SERIES_FOR_INTERPOLATION, 1))
    df[:4, 0] = np.nan, np.inf, student_t.MIN_DF, 1.0
    if tail_probability == "per-series":
        tail_probability = 10 ** rng.uniform(-8, -0.4, df.shape)
        tail_probability[4] = np.nan
    actual = student_t.interpolate_upper_quantile(df, np.asarray(tail_probability))
    assert_allclose(actual, stats.t.isf(tail_probability, df), rtol=1e-12)
