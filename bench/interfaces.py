"""Time each public function through each container library."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import xarray as xr
from statsmodels.nonparametric import smoothers_lowess
from support.cases import make_batch

import gpusmooth

from .measure import (
    CORE_COUNT,
    check_agreement,
    format_comparison,
    format_ms,
    format_ratio,
    format_table,
    measure_seconds,
)


def make_functions(point_count):
    predictors = np.random.default_rng(0).random((point_count, 2))
    during = np.arange(point_count) % 10 == 3
    functions = {
        "lowess": gpusmooth.lowess,
        "fit, band": lambda y, **options: gpusmooth.fit(y, **options).interval(),
        "select_frac": gpusmooth.select_frac,
        "polyfit": lambda y, **options: gpusmooth.polyfit(y, degree=3, **options).fitted,
        "event_effect": partial(gpusmooth.event_effect, during=during),
    }
    if point_count <= 1000:
        functions["lowess_nd"] = lambda y, **options: gpusmooth.lowess_nd(
            y, **options | {"x": predictors}
        )
    return functions


def generate_adapter_rows():
    for series_count, point_count in [(1000, 1000), (1, 50), (200_000, 20), (3, 300_000)]:
        y = make_batch(series_count, point_count)[0]
        x = np.arange(point_count).astype("M8[s]")
        frame = pd.DataFrame(y.T, x)
        cube = xr.DataArray(y, {"time": x}, ["series", "time"])
        dask_array = da.from_array(y, (-(-series_count // CORE_COUNT), -1))
        for name, function in make_functions(point_count).items():
            numpy_seconds = measure_seconds(partial(function, y, x=x), 0.3)
            calls = [
                partial(function, frame),
                partial(function, cube, axis="time"),
                lambda: dask.compute(function(dask_array, x=x)),  # noqa: B023
            ]
            ratios = [format_ratio(measure_seconds(call, 0.3), numpy_seconds) for call in calls]
            yield [f"{series_count:,} × {point_count:,}", name, format_ms(numpy_seconds), *ratios]


def compute_statsmodels_rows():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(10_000), rng.integers(150, 251, 10_000))
    x = rng.random(len(groups))
    frame = pd.DataFrame({"g": groups, "x": x, "y": np.sin(6 * x) + rng.normal(0, 0.3, len(x))})
    subset = frame[frame["g"] < 100]

    def run_gpusmooth():
        return gpusmooth.lowess(frame.groupby("g")["y"], x=frame["x"]).to_numpy()

    def run_statsmodels():
        fits = subset.groupby("g").apply(
            lambda group: smoothers_lowess.lowess(group["y"], group["x"], return_sorted=False)
        )
        return np.concatenate(fits.to_numpy())

    check_agreement("groups", run_gpusmooth()[None, : len(subset)], run_statsmodels()[None])
    timings = [
        (
            "10,000 ragged groups of about 200 rows",
            measure_seconds(run_gpusmooth),
            measure_seconds(run_statsmodels) * 100 / CORE_COUNT,
        )
    ]
    for point_count, delta in [(50, 0), (100, 0), (1000, 0), (5000, 0), (100_000, 0.01)]:
        y, x = (array[0] for array in make_batch(1, point_count, "per-series"))
        calls = [
            partial(function, y, x, delta=delta)
            for function in (gpusmooth.compat.lowess, smoothers_lowess.lowess)
        ]
        check_agreement("compat", *(call()[None, :, 1] for call in calls))
        name = f"`compat.lowess`, {point_count:,} points" + f", `delta={delta}`" * bool(delta)
        timings.append((name, *map(measure_seconds, calls)))
    return [[name, *format_comparison(*times)] for name, *times in timings]


def generate_long_table_rows(group_count=30_000):
    """Yield times for a long table of ten million rows.

    The budget is twice the time of the padded NumPy call, plus one sort of the keys.
    """
    rng = np.random.default_rng(0)
    sizes = rng.integers(250, 417, group_count)
    store = np.repeat(np.arange(group_count), sizes)
    day = np.arange(len(store)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    sales = np.sin(day / 50) + rng.normal(0, 0.3, len(day))
    y, x = np.full((2, group_count, sizes.max()), np.nan)
    y[store, day], x[store, day] = sales, day
    expected = gpusmooth.lowess(y, x=x)[store, day]
    permutation = rng.permutation(len(day))
    padded_seconds = measure_seconds(partial(gpusmooth.lowess, y, x=x))
    sort_seconds = measure_seconds(partial(np.argsort, store[permutation], kind="stable"))
    names = pl.Series([f"store {i}" for i in range(group_count)])
    sorted_frame = pl.DataFrame({"number": store, "name": names[store], "day": day, "sales": sales})

    def smooth(container, by):
        return gpusmooth.lowess(gpusmooth.grouped(container, "sales", by=by), x="day")

    for order, rows in [("sorted", slice(None)), ("shuffled", permutation)]:
        frame = sorted_frame[rows]
        check_agreement("long table", smooth(frame, "name").to_numpy()[None], expected[None, rows])
        for by in ("number", "name"):
            containers = (frame.to_pandas(), frame, frame.to_arrow())
            times = [
                format_ms(measure_seconds(partial(smooth, container, by)))
                for container in containers
            ]
            yield [
                order,
                by,
                format_ms(padded_seconds),
                format_ms(2 * padded_seconds + sort_seconds),
                *times,
            ]


def generate_tables():
    header = ["series × points", "function", "NumPy ms", "pandas", "xarray", "Dask"]
    yield "adapters", format_table(header, generate_adapter_rows())
    header = ["job", "gpusmooth ms", "statsmodels ms", "speedup"]
    yield "statsmodels", format_table(header, compute_statsmodels_rows())
    header = ["rows", "key", "padded NumPy ms", "budget ms", "pandas ms", "Polars ms", "Arrow ms"]
    yield "long-tables", format_table(header, generate_long_table_rows())
