"""Workloads for the emulated GPU, and counts of their instructions, launches and host syncs."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpusmooth
from support.cases import make_batch


class Workload(NamedTuple):
    series_count: int = 76  # the load per multiprocessor of 10,000 series on an H100
    point_count: int = 1000
    frac: float = 0.1
    layout: str | float = "shared"  # as for `make_batch`
    gpu: str = "h100,multiprocessors=1"
    dtype: str = "float64"


LAYOUTS = ("shared", "per-series", 0.2)
BATCHES = [Workload(frac=frac, layout=layout) for frac in (0.1, 0.3, 2 / 3) for layout in LAYOUTS]
SHORT_SERIES = [Workload(512, 20, 0.5), Workload(128, 100, 0.3), Workload(64, 365, 0.1, 0.2)]
LONG_SERIES = [Workload(1, 20_000, frac, gpu="h100") for frac in (0.1, 2 / 3)]
FLOAT32_BATCHES = [
    Workload(frac=frac, layout=layout, gpu="l4,multiprocessors=1", dtype="float32")
    for frac in (0.1, 2 / 3)
    for layout in LAYOUTS
]


def make_predictors(x):
    """Return (N, 2) points in the unit square, computed from `x` on its device."""
    return x[:, None].repeat(2, axis=1).cumsum(axis=1) * 17 % 1


# Each key is the label of a row in the documentation's table.
FUNCTIONS = {
    "`lowess`": gpusmooth.lowess,
    "`lowess`, `at` and `weights`": lambda y, x, **options: gpusmooth.lowess(
        y, x=x, at=x[::2], weights=x + 1, **options
    ),
    "`fit` and a band": lambda y, **options: gpusmooth.fit(y, **options).interval(),
    "`period`": partial(gpusmooth.lowess, period=1.01),
    '`side="left"`': partial(gpusmooth.lowess, side="left", neighbors=126),
    "`at` and `max_gap`": lambda y, x, **options: gpusmooth.lowess(
        y, x=x, at=x, max_gap=0.01, **options
    ),
    '`family="poisson"`': lambda y, **options: gpusmooth.lowess(
        abs(y).round(), family="poisson", **options
    ),
    "`quantile`": lambda y, x, **_: gpusmooth.lowess(y, x=x, quantile=0.9),
    "`stl`": lambda y, x, it=5: gpusmooth.stl(y, period=12, inner_iter=it),
    "`select_frac`": gpusmooth.select_frac,
    "`event_effect`": lambda y, x, **options: gpusmooth.event_effect(
        y, x=x, during=abs(x - 0.5) < 0.02, **options
    ),
    "`lowess_nd`": lambda y, x, **options: gpusmooth.lowess_nd(y, x=make_predictors(x), **options),
    "`fit_nd` and a band": lambda y, x, **options: gpusmooth.fit_nd(
        y, x=make_predictors(x), **options
    ).interval(),
    "`polyfit`, degree 40, ill-conditioned": lambda y, x, **_: (
        gpusmooth.polyfit(y, x=x**3, degree=40).rank
    ),
    "`smoother_matrix`": lambda y, x, **_: gpusmooth.smoother_matrix(x, weights=x + 1),
}
COLD_CALL_SCRIPT = """
import time, numpy as np, emulated_cuda
emulated_cuda.install()
import gpusmooth
from cupy.cuda import compiler
from gpusmooth._engines import tuning
original_compile, durations, sources = compiler._NVRTCProgram.compile, [], []
def compile_and_time(program, *arguments, **options):
    if "__global__" in program.src:  # CuPy's probes of the compiler have no kernel
        sources.append(program.src)
    start = time.thread_time()
    result = original_compile(program, *arguments, **options)
    durations.append(time.thread_time() - start)
    return result
compiler._NVRTCProgram.compile, tuning.STREAMED_CHUNK_POINTS = compile_and_time, 2000
y = np.random.default_rng(0).random((16, 1000))
y[8:, ::9] = np.nan
with emulated_cuda.count_operations() as counts:
    gpusmooth.lowess(y, frac=0.1, device="cuda")
print(counts.modules, len(counts.launches), sum(durations), len(sources) - len(set(sources)))
"""


class ColdCall(NamedTuple):
    module_count: float
    kernel_count: float
    nvrtc_seconds: float
    duplicate_module_count: float


def count_call(function, workload, **options):
    """Return the emulator's counts for one call whose inputs and outputs stay on the GPU."""
    import emulated_cuda

    emulated_cuda.install(workload.gpu)  # this must precede the import of CuPy
    import cupy

    y, x = make_batch(workload.series_count, workload.point_count, workload.layout)
    y, x = cupy.asarray(y.astype(workload.dtype)), cupy.asarray(x)
    with emulated_cuda.count_operations() as counts:
        function(y, x=x, **options)
    return counts


def get_slots_per_point(counts, workload, category):
    return counts.issue_slots[category] / (workload.series_count * workload.point_count)


def measure_cold_call():
    """Run the first call of a new process, with host data on four streams and no kernel cache."""
    python_path = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    environment = os.environ | {"CUPY_CACHE_IN_MEMORY": "1", "PYTHONPATH": python_path}
    process = subprocess.run(
        [sys.executable, "-c", COLD_CALL_SCRIPT], env=environment, capture_output=True, check=True
    )
    return ColdCall(*map(float, process.stdout.split()))
