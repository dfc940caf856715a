"""Quantile curves on the emulated GPU: their results, and limits on their counts."""

import numpy as np
from numpy.testing import assert_allclose
from support.cases import make_batch
from support.cuda_counts import Workload, count_call, get_slots_per_point

import gpusmooth


def test_weighted_curve_equals_the_cpu(install_device, cupy, rng):
    y, x = make_batch(3, 80, "shared")
    y[1, ::7] = np.nan
    options = {"x": x, "weights": rng.uniform(0.5, 2, 80), "frac": 0.3, "quantile": 0.9}
    actual = gpusmooth.lowess(cupy.asarray(y), **options).get()
    assert_allclose(actual, gpusmooth.lowess(y, engine="matrix", **options), 0, 1e-9)


def test_curve_stays_within_its_counts(install_device):
    workload = Workload(4)
    counts = count_call(gpusmooth.lowess, workload, frac=workload.frac, quantile=0.9)
    assert counts.launches.total() <= 50 and counts.synchronizations <= 2
    assert get_slots_per_point(counts, workload, "all") < 23_000
