"""`stl` on the emulated GPU: its results, and limits on its launches and issue slots."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import stl_reference

import gpusmooth
from gpusmooth._engines import tuning


def make_series(rng, series_count, point_count, period, missing_fraction=0.0):
    y = np.sin(2 * np.pi * np.arange(point_count) / period)
    y = y + rng.standard_t(3, (series_count, point_count))
    return np.where(rng.random(y.shape) < missing_fraction, np.nan, y)


def run_and_count(cupy, y, **options):
    """Return the result of `stl` on the GPU, and the emulator's counts."""
    device_y = cupy.asarray(y)
    with sys.modules["emulated_cuda"].count_operations() as counts:
        result = gpusmooth.stl(device_y, **options)
    return result, counts


def assert_matches_cpu(actual, y, **options):
    expected = gpusmooth.stl(y, engine="matrix", **options)
    for actual_component, expected_component in zip(actual, expected, strict=True):
        if isinstance(actual_component, tuple):
            actual_component = [season.get() for season in actual_component]
        else:
            actual_component = actual_component.get()
        assert_allclose(actual_component, expected_component, 0, 1e-9)


@pytest.mark.parametrize("device", ["h100", "h100,reverse_thread_order=1"])
def test_missing_values_equal_the_reference(install_device, cupy, rng, device):
    install_device(device)
    y = make_series(rng, 5, 150, 7, missing_fraction=0.3)
    y[1, :70], y[2, 2::7], y[3, 30:120] = np.nan, np.nan, np.nan
    y[4, 60:95] += 300 * rng.standard_normal(35)  # gives empty and degenerate windows
    actual, _ = run_and_count(cupy, y, period=7, inner_iter=2, outer_iter=2)
    for row, series in enumerate(y):
        with np.errstate(invalid="ignore"):
            expected = stl_reference.compute_stl(series, 7, inner=2, outer=2)
        assert_allclose([actual.trend[row].get(), actual.seasonal[row].get()], expected, 0, 1e-8)


@pytest.mark.parametrize("max_neighbors", [tuning.MAX_GRID_PASS_NEIGHBORS, 0])
def test_ragged_series_equal_the_cpu(install_device, cupy, rng, monkeypatch, max_neighbors):
    """A limit of 0 selects the passes that long series and wide windows use."""
    monkeypatch.setattr(tuning, "MAX_GRID_PASS_NEIGHBORS", max_neighbors)
    y, x = make_series(rng, 3, 60, 4, missing_fraction=0.1), np.tile(np.arange(60.0), (3, 1))
    x[1, 45:], x[2, 3:] = np.nan, np.nan
    options = {"x": x, "period": 4, "trend_jump": 3, "inner_iter": 1, "outer_iter": 1}
    assert_matches_cpu(run_and_count(cupy, y, **options)[0], y, **options)


@pytest.mark.parametrize(("period", "seasonal"), [(4, 7), ((3, 8), "periodic")])
def test_many_complete_series_are_matrix_products(install_device, cupy, rng, period, seasonal):
    y, options = make_series(rng, 200, 30, 4), {"period": period, "seasonal": seasonal}
    y[1] = 0.1
    actual, counts = run_and_count(cupy, y, **options)
    assert_matches_cpu(actual, y, **options)
    assert (actual.trend[1].get() == 0.1).all()
    _, half_counts = run_and_count(cupy, y[:100], **options)
    slot_counts = [c.kernels["grid_pass_kernel"].issue_slots["all"] for c in (counts, half_counts)]
    assert slot_counts[0] == slot_counts[1]


def test_missing_values_stay_within_the_counts(install_device, cupy, rng):
    y = make_series(rng, 4, 230, 23, missing_fraction=0.2)
    _, counts = run_and_count(cupy, y, period=23)
    assert counts.launches.total() <= 44 and counts.synchronizations == 2
    _, robust_counts = run_and_count(cupy, y, period=23, inner_iter=3, outer_iter=1)
    assert robust_counts.launches.total() <= counts.launches.total() + 3
    assert robust_counts.synchronizations == 2
    slots_per_iteration = robust_counts.issue_slots["all"] - counts.issue_slots["all"]
    assert slots_per_iteration < 2600 * y.size


def test_long_series_fills_the_largest_block(install_device, cupy, rng):
    """It also needs more than the default shared memory, and has no low-pass matrix."""
    y, options = make_series(rng, 1, 4300, 7, missing_fraction=0.1), {"period": 7, "inner_iter": 1}
    actual, counts = run_and_count(cupy, y, **options)
    assert counts.launches["grid_pass_kernel"] == 3
    assert_matches_cpu(actual, y, **options)
