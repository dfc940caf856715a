"""Smooth a Zarr cube that is larger than the memory of the Dask workers."""

import tempfile
import time

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster

import gpusmooth

from .measure import check_agreement, format_table

SHAPE = (365, 1000, 1000)  # 2.9 GB
WORKER_MEMORY_BYTES = 600e6  # for each of two workers


def generate_tables():
    cluster = LocalCluster(
        2,
        threads_per_worker=1,
        memory_limit=WORKER_MEMORY_BYTES,
        host="127.0.0.1",
        dashboard_address=None,
    )
    with cluster, Client(cluster), tempfile.TemporaryDirectory() as directory:
        values = da.random.default_rng(0).standard_normal(SHAPE, chunks=(365, 50, 100))
        days = {"time": np.arange(365).astype("M8[D]")}
        input_path, output_path = f"{directory}/in", f"{directory}/out"
        xr.DataArray(values, days, ["time", "y", "x"], "v").to_zarr(input_path, consolidated=False)
        cube, start = xr.open_zarr(input_path, consolidated=False), time.perf_counter()
        gpusmooth.lowess(cube, axis="time", frac=0.1).to_zarr(output_path, consolidated=False)
        elapsed = time.perf_counter() - start
        actual = xr.open_zarr(output_path, consolidated=False)["v"][:, -1].values
        expected = gpusmooth.lowess(cube["v"][:, -1].values.T, frac=0.1)
        check_agreement("one process", actual.T, expected, 1e-12)
    row = [
        " × ".join(f"{size:,}" for size in SHAPE),
        f"{values.nbytes / 1e9:.1f} GB",
        f"2 × {WORKER_MEMORY_BYTES / 1e9} GB",
        f"{elapsed:.1f}",
    ]
    yield "cube", format_table(["cube", "size", "workers' memory", "seconds, Zarr to Zarr"], [row])
