"""Properties of every call: invariances, shapes, dtypes, degenerate series and memory layouts."""

import datetime
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import cases

import gpusmooth


@pytest.fixture
def y(rng):
    y = np.sin(np.arange(50) / 6) + 0.3 * rng.standard_normal((6, 50))
    y[1, ::7] = np.nan
    return y


def assert_close_at_scale(actual, expected, y):
    max_abs_y = np.nanmax(np.where(np.isfinite(y), abs(y), 0), initial=0)
    scale = max_abs_y + np.nanmax(abs(expected), initial=0)
    assert_allclose(actual, expected, 0, 1e-9 * scale)


def test_a_series_does_not_depend_on_its_batch_or_its_order(backend, seed):
    y, options = cases.draw_case(1000 + seed, sizes=(20, 130))
    series_options = cases.select_series_options(options, 1)
    order = np.random.default_rng(seed).permutation(y.shape[1])
    series_options |= {
        name: series_options[name][order] for name in ("x", "weights") if name in series_options
    }
    batch_result = backend.lowess(y, **options)[1]
    expected = batch_result if "at" in series_options else batch_result[order]
    assert_close_at_scale(backend.lowess(y[1, order], **series_options), expected, y[1])


@pytest.mark.parametrize("unit", [1e-150, 1e-9, 3.0, 1e150])
@pytest.mark.parametrize("frac", [0.1, 0.6])
def test_fit_is_invariant_to_origin_and_units(backend, rng, unit, frac):
    x = rng.random(200)
    y = cases.draw_noisy_sine(rng, x)
    transformed = backend.lowess(
        unit * (y + 100), x=(50 - x) / unit, frac=frac, weights=np.full(200, unit)
    )
    assert_allclose(transformed / unit - 100, backend.lowess(y, x=x, frac=frac), 0, 1e-9)


@pytest.mark.parametrize("at", [None, np.array([2.0, 70.0])])
def test_degenerate_series_are_defined_and_do_not_affect_other_rows(backend, y, at):
    degenerate = np.full((4, 50), np.nan)
    degenerate[1], degenerate[2, 2], degenerate[3] = 7.0, -3.0, np.inf
    actual = backend.lowess(np.concatenate([degenerate, y]), at=at)
    assert np.isnan(actual[[0, 3]]).all() and (actual[1] == 7).all()
    assert_array_equal(actual[2], degenerate[2] if at is None else [-3, -3])
    assert_allclose(actual[4:], backend.lowess(y, at=at), 0, 1e-12)


def test_empty_inputs_give_empty_or_nan_results(backend):
    assert backend.lowess(np.zeros((3, 0))).shape == (3, 0)
    assert backend.lowess(np.zeros((0, 5))).shape == (0, 5)
    assert backend.lowess(np.zeros((2, 5)), at=np.zeros(0)).shape == (2, 0)
    assert np.isnan(backend.lowess(np.zeros((2, 0)), at=np.ones(3))).all()
    assert np.isnan(backend.lowess(np.ones(5), weights=np.zeros(5))).all()
    assert_array_equal(backend.lowess(np.array([4.0])), [4.0])


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
def test_arguments_broadcast_along_any_axis(backend, rng, axis):
    y, x, frac = rng.random((3, 4, 30)), rng.random((3, 1, 30)), rng.uniform(0.3, 1, 4)
    expected = [
        [backend.lowess(y[i, j], x=x[i, 0], frac=frac[j].item()) for j in range(4)]
        for i in range(3)
    ]
    actual = backend.lowess(
        np.moveaxis(y, 2, axis), x=np.moveaxis(x, 2, axis), frac=frac, axis=axis
    )
    assert_allclose(np.moveaxis(actual, axis, 2), expected, 0, 1e-11)


def test_targets_fill_missing_values_and_respect_extrapolate(backend, y):
    filled = backend.lowess(y, at=np.arange(50))
    assert not np.isnan(filled).any()
    assert_allclose(np.where(np.isnan(y), np.nan, filled), backend.lowess(y), 0, 1e-12)
    assert_allclose(backend.lowess(y.T, at=7, axis=0), filled[:, 7], 0, 1e-12)
    bounded = backend.lowess(y, at=np.array([-1, 0, 49, 49.5]), extrapolate=False)
    assert_array_equal(np.isnan(bounded[:2]), [[1, 0, 0, 1], [1, 1, 1, 1]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32, np.float64])
def test_result_dtype_follows_y(backend, dtype):
    y = (np.arange(30) % 3).astype(dtype)
    actual = backend.lowess(y)
    assert actual.dtype == (np.float32 if dtype == np.float32 else np.float64)
    assert_allclose(actual, backend.lowess(y.astype(float)), 1e-6)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(50) + (2**62 + 1),
        np.arange(50, dtype=np.uint64) + np.uint64(2**64 - 60),
        (np.arange(50) * 5 - 125).astype(np.int8),
        (np.arange(50) - 25) * 2**58,
        np.datetime64("2024-01-01", "ns") + np.arange(50),
        np.arange(50).astype("m8[h]"),
    ],
)
def test_integer_and_time_x_keep_full_precision(backend, y, x):
    assert_allclose(backend.lowess(y, x=x, frac=0.3), backend.lowess(y, frac=0.3), 0, 1e-12)
    assert_allclose(
        backend.lowess(y, x=x, at=x[::-9]), backend.lowess(y, at=np.arange(50)[::-9]), 0, 1e-12
    )


def test_x_of_missing_value_is_not_used_as_origin(backend, y):
    x = np.where(np.isnan(y), 0, np.arange(50) + 2**62)
    assert_allclose(backend.lowess(y, x=x), backend.lowess(y), 0, 1e-12)
    y[1, :35] = np.nan  # so that most of this series' x are fill values
    assert_allclose(backend.lowess(y, x=np.where(np.isnan(y), 0, x)), backend.lowess(y), 0, 1e-12)
    shared_x, y[:, 0] = np.r_[2 - 2**63, 1:50], np.nan
    assert_allclose(backend.lowess(y, x=shared_x), backend.lowess(y), 0, 1e-12)
    assert_allclose(backend.polyfit(y, x=shared_x).fitted, backend.polyfit(y).fitted, 0, 1e-12)


def test_float32_frac_gives_the_same_neighbor_count(backend, y):
    assert_allclose(
        backend.lowess(y[0], frac=np.array(0.7, np.float32)), backend.lowess(y[0], neighbors=35)
    )


def test_time_targets_may_be_text_or_empty(y):
    hours = np.arange(50).astype("m8[h]")
    expected = gpusmooth.lowess(y, at=[24])
    assert_allclose(
        gpusmooth.lowess(y, x=hours + np.datetime64(0, "h"), at=np.array(["1970-01-02"])), expected
    )
    assert gpusmooth.lowess(y, x=hours, at=[]).shape == (6, 0)
    pytest.importorskip("pandas")
    assert_allclose(gpusmooth.lowess(y, x=hours, at=["1D"]), expected)


def test_dates_match_numeric_x(backend, y):
    days = np.arange(50.0)
    dates = np.datetime64("2024-01-01") + np.arange(50)
    dates[3], days[3] = np.datetime64("NaT", "D"), np.nan
    noon = np.array(["2024-01-11T12"], "M8[h]")
    expected = backend.lowess(y, x=days, bandwidth=7.5, at=np.array([10.5]))
    for bandwidth in (np.timedelta64(180, "h"), datetime.timedelta(7.5)):
        assert_allclose(
            backend.lowess(y, x=dates, bandwidth=bandwidth, at=noon), expected, 0, 1e-12
        )
    assert_allclose(backend.lowess(y, x=dates.tolist()), backend.lowess(y, x=days), 0, 1e-12)
    months = np.datetime64("2020-01") + np.arange(50)
    assert_allclose(
        backend.lowess(y, x=months), backend.lowess(y, x=months.astype("M8[s]")), 0, 1e-12
    )


def test_masked_values_are_missing_and_stay_masked(y, engine):
    masked = np.ma.masked_equal(np.nan_to_num(y, nan=-9999), -9999).reshape(2, 3, 50)
    x = np.ma.masked_equal(np.arange(50) + np.zeros((2, 1, 1), int), 4)
    actual = gpusmooth.lowess(masked, x=x, engine=engine)
    y[:, 4] = np.nan
    assert_array_equal(actual.mask.reshape(6, 50), np.isnan(y))
    assert_allclose(actual.filled(np.nan).reshape(6, 50), gpusmooth.lowess(y), 0, 1e-12)


def test_lists_may_hold_masked_rows_and_none():
    masked = np.ma.masked_equal([1, 2, -9999, 4], -9999)
    assert_allclose(gpusmooth.lowess([[masked]], it=0), [[[1, 2, np.nan, 4]]])
    assert_allclose(gpusmooth.lowess([[1, 2, None, 4]], x=(0, 1, 2, 3)), [[1, 2, np.nan, 4]])


def test_memory_layout_does_not_change_results(y, engine, tmp_path):
    np.save(tmp_path / "y.npy", y)
    unaligned = np.frombuffer(b"." + y.tobytes(), offset=1).reshape(y.shape)
    views = [y.astype(">f8"), np.asfortranarray(y), np.repeat(y, 2, 1)[:, ::2], unaligned]
    expected = gpusmooth.lowess(y, engine=engine)
    for view in [*views, np.load(tmp_path / "y.npy", mmap_mode="r")]:
        actual = gpusmooth.lowess(view, x=np.arange(50, dtype=">i4"), engine=engine)
        assert type(actual) is np.ndarray and actual.flags.f_contiguous == view.flags.f_contiguous
        assert_array_equal(actual, expected)


def test_chunks_and_workers_change_only_rounding(rng, engine):
    y = rng.standard_normal((7, 300, 40))
    y[3, 100:, ::5] = np.nan
    expected = gpusmooth.lowess(y, engine=engine, workers=3)
    assert_array_equal(gpusmooth.lowess(y, engine=engine, workers=3), expected)
    assert_allclose(gpusmooth.lowess(y, engine=engine, workers=1), expected, 0, 1e-11)
    assert_allclose(gpusmooth.lowess(y[3, 250]), expected[3, 250], 0, 1e-11)


def test_one_long_series_is_independent_of_worker_count(rng):
    pytest.importorskip("numba")
    y = rng.standard_normal(50_001)
    serial, parallel = (gpusmooth.lowess(y, frac=0.1, workers=n) for n in (1, 5))
    assert_allclose(serial, parallel, 0, 1e-11)


def test_working_memory_does_not_grow_with_the_batch(rng, engine):
    def measure_peak_bytes(series_count):
        y = rng.standard_normal((50, series_count // 100, 100)).transpose(1, 0, 2)
        tracemalloc.start()
        gpusmooth.lowess(y, it=1, frac=0.1, engine=engine, workers=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes - y.nbytes

    measure_peak_bytes(100)  # compiles
    # Both batches span several chunks.
    assert measure_peak_bytes(160_000) < 1.3 * measure_peak_bytes(32_000)


def test_public_names_match_all():
    names = {name for name in vars(gpusmooth) if not name.startswith("_")}
    assert names - {"sklearn"} == set(gpusmooth.__all__)  # sklearn is imported lazily
