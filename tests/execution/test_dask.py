import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth
from gpusmooth._execution import plan

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


@pytest.fixture
def y(rng):
    y = rng.standard_normal((30, 4, 5))
    y[::4, 1] = np.nan
    return y


def raise_if_computed(*arguments, **options):
    raise AssertionError("computed too early")


def call_every_function(y, weights):
    x = np.arange(30).astype("M8[D]")
    options = {"x": x, "axis": 0, "weights": weights}
    fit = gpusmooth.fit(y, frac=gpusmooth.select_frac(y, **options), **options)
    poly = gpusmooth.polyfit(y, degree=2, **options)
    return [
        gpusmooth.lowess(y, at=x[3], bandwidth=np.timedelta64(9, "D"), **options),
        gpusmooth.lowess_nd(y, x=np.column_stack([np.arange(30), np.arange(30) % 4]), axis=0),
        *gpusmooth.event_effect(y, during=weights > 0.9, **options),
        *fit.interval(x[:3], kind="prediction"),
        *(fit.residuals, fit.df, fit.predict(derivative=1), poly.mape, poly.rank, poly.predict(x)),
    ]


@pytest.mark.parametrize("chunks", [(30, 3, 2), (7, 4, 5)])
def test_every_function_stays_lazy(y, rng, chunks):
    weights = rng.random((30, 4, 1))
    with dask.config.set(scheduler=raise_if_computed):
        lazy = call_every_function(da.from_array(y, chunks), da.from_array(weights, 9))
    for declared, actual, expected in zip(
        lazy, dask.compute(*lazy), call_every_function(y, weights), strict=True
    ):
        assert (declared.shape, declared.dtype) == (expected.shape, expected.dtype)
        assert_allclose(actual, expected, 0, 1e-10)


def test_each_block_runs_on_one_thread(y, monkeypatch):
    workers, original_plan = [], plan.plan_execution

    def record_workers(y, job, execution):
        workers.append(execution.workers)
        return original_plan(y, job, execution)

    monkeypatch.setattr(plan, "plan_execution", record_workers)
    gpusmooth.lowess(da.from_array(y, (10, 2, 5))).compute()
    assert workers == [1] * 6


def test_zarr_cube_matches_eager_result_on_two_processes(rng, tmp_path):
    distributed, xr = pytest.importorskip("distributed"), pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    values = rng.standard_normal((60, 20, 30)).astype(np.float32)
    values[rng.random(values.shape) < 0.1] = np.nan
    cube = xr.DataArray(values, {"time": np.arange(60).astype("M8[D]")}, ["time", "y", "x"], "v")
    cube.chunk(time=10, y=10).to_zarr(tmp_path / "in", consolidated=False)
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster):
        lazy = gpusmooth.lowess(xr.open_zarr(tmp_path / "in", consolidated=False), axis="time")
        assert lazy["v"].chunks[0] == (60,)
        lazy.to_zarr(tmp_path / "out", consolidated=False)
    actual = xr.open_zarr(tmp_path / "out", consolidated=False)["v"]
    assert actual.dtype == np.float32
    assert_allclose(actual, gpusmooth.lowess(cube, axis="time"), 0, 1e-6)


def test_empty_batches_and_chunks_are_accepted():
    assert gpusmooth.lowess(da.zeros((0, 5))).compute().shape == (0, 5)
    assert_allclose(gpusmooth.lowess(da.ones((1, 5), chunks=((0, 1), 5))), 1)


def test_every_result_can_be_pickled(y, rng):
    weights, lazy_y = rng.random((30, 4, 1)), da.from_array(y, (7, 3, 5))
    results = [*call_every_function(lazy_y, weights), gpusmooth.stl(lazy_y, period=5, axis=0).trend]
    restored = pickle.loads(pickle.dumps(results))
    for actual, expected in zip(dask.compute(*restored), dask.compute(*results), strict=True):
        assert_allclose(actual, expected)


@pytest.mark.parametrize(
    ("shape", "chunks"),
    [
        ((30, 1441, 577), (15, 360, 64)),
        ((30, 9, 5), (30, (1, 4, 4), (2, 3))),
        ((30, 9, 5), ((10, 20), (4, 0, 5), (5, 0))),
    ],
)
def test_result_chunks_are_regular(shape, chunks):
    lazy_y = da.zeros(shape, chunks=chunks)
    fit = gpusmooth.fit(lazy_y, axis=0)
    results = [fit.fitted, fit.residuals, fit.sigma, *fit.interval([1, 2])]
    results += [*gpusmooth.event_effect(lazy_y, during=np.arange(30) == 9, axis=0)]
    decomposition = gpusmooth.stl(lazy_y, period=5, axis=0)
    results += [decomposition.trend, decomposition.resid]
    for index, result in enumerate(results):
        for sizes in result.chunks:
            assert len(set(sizes[:-1])) <= 1 and 0 < sizes[-1] <= sizes[0], index
