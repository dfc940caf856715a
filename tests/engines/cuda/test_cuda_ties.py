"""The rules for tied values and for `side="left"` on a GPU: their results and their launches."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.cases import make_batch

import gpusmooth
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.engine import CudaEngine
from gpusmooth._stats.robust.discrete import MIN_RAMP_LENGTH, estimate_discreteness
from gpusmooth._stats.robust.levels import OrderStatistics, find_levels

POINT_COUNT = 200


def make_tied_series(rng):
    """Return counts, negated counts, rain, rounded readings, and degenerate series."""
    counts = rng.poisson([[4], [0.3], [2], [30]], (4, POINT_COUNT)) * [[1], [1], [-1], [1]]
    rain = (rng.random(POINT_COUNT) < 0.6) * rng.gamma(0.7, 5, POINT_COUNT)
    readings = np.round(20 + rng.standard_normal(POINT_COUNT), 1)
    y = np.vstack([counts, rain, readings, np.zeros(POINT_COUNT), np.full(POINT_COUNT, np.nan)])
    y[1:4, 50:60] = np.nan
    return y


def count_lowess_call(cupy, y, **options):
    y = cupy.asarray(y)
    with sys.modules["emulated_cuda"].count_operations() as counts:
        gpusmooth.lowess(y, **options)
    return counts


def test_statistics_of_levels_match_those_of_the_points(cupy, rng):
    y = make_tied_series(rng)[:5]
    series = [np.sort(row[np.isfinite(row)]) for row in y]
    columns = zip(*((len(s), s[0], s[(len(s) - 1) // 2], s[-1]) for s in series), strict=True)
    order = OrderStatistics(*(cupy.asarray(column)[:, None] for column in columns))
    engine, padded_y = CudaEngine(get_cuda_device()), cupy.asarray(np.where(y == y, y, np.inf))
    x = cupy.arange(float(POINT_COUNT))[None, :]
    levels = find_levels(engine, engine.rows.sort(padded_y), padded_y, x)
    row_mask = order.point_count > 0
    actual = estimate_discreteness(engine, levels, order, order.median, row_mask, MIN_RAMP_LENGTH)
    for row, values in enumerate(series):
        distances = abs(values - values[(len(values) - 1) // 2])
        distances, events = np.sort(distances[distances > 0]), np.sort(abs(values[values != 0]))
        nearest_quarter = distances[: int(0.25 * (len(distances) - 1) + 0.51) + 1]
        decile = events[int(0.9 * (len(events) - 1) + 0.51)]
        terms = actual.cutoff_terms
        assert terms.quartile_distance[row].item() == nearest_quarter[-1]
        assert abs(terms.decile_y[row].item()) == decile
        expected_cutoff = 7.5 * (nearest_quarter.mean() + terms.dispersion[row].item() * decile)
        assert_allclose(actual.restorations.level_rule.cutoff[row].item(), expected_cutoff, 1e-13)
        min_step = np.diff(np.unique(values)).min()
        assert actual.step[row].item() == actual.blend[row].item() * min_step
        assert levels.leading_zero_count[row].item() == np.flatnonzero(y[row])[0]


@pytest.mark.parametrize("side", ["both", "left"])
def test_tied_series_match_the_cpu(cupy, rng, side):
    y = make_tied_series(rng)
    y[0, [2, 120]] = -9999, 90
    options = {"neighbors": 40, "side": side}
    expected = gpusmooth.lowess(y, engine="matrix", **options)
    assert_allclose(gpusmooth.lowess(cupy.asarray(y), **options).get(), expected, 1e-8, 1e-8)


def test_counts_take_one_pass_in_the_second_attempt(cupy, install_device, rng):
    y = rng.poisson(4, (8, 1000)).astype(float)
    counts, first_attempt = (count_lowess_call(cupy, y, frac=0.1, it=it) for it in (None, 3))
    assert counts.launches["estimate_discreteness_kernel"] == 1
    assert counts.launches["compute_blended_weights_kernel"] == 0
    assert counts.launches.total() - first_attempt.launches.total() <= 25
    assert counts.issue_slots["all"] - first_attempt.issue_slots["all"] < 4000 * y.size


def test_causal_fit_stays_within_its_counts(cupy, install_device):
    y, _ = make_batch(8, 1000, "shared")
    counts = count_lowess_call(cupy, y, neighbors=100, side="left")
    assert counts.launches.total() <= 35 and counts.synchronizations <= 2
    assert counts.issue_slots["all"] < 12_000 * y.size
