"""The calls that the GPU benchmark times, with their targets on an H100.

`python -m bench.gpu_calls NAME ...` runs each named call once, which fills CuPy's kernel cache.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from support.cases import make_batch

import gpusmooth

DEFAULT_SHAPE = 10_000, 1000


class UnavailableError(Exception):
    """A call needs a library that this machine lacks."""


class TimedCall(NamedTuple):
    label: str
    make_call: Callable  # generates the data, and returns a function of no arguments
    floor_ms: float | None = None  # the longest acceptable time
    aim_ms: float | None = None


def is_emulated():
    return "emulated_cuda" in sys.modules


def to_gpu(array):
    import cupy

    return cupy.asarray(array)


def limit_shape(series_count, point_count):
    """Return the shape unchanged, or a small one on the emulator."""
    if not is_emulated():
        return series_count, point_count
    return (
        (min(series_count, 2), 5000) if point_count > 1000 else (min(series_count, 4), point_count)
    )


@functools.cache
def get_batch(shape, layout):
    return make_batch(*limit_shape(*shape), layout)


def make_series_call(
    shape=DEFAULT_SHAPE, layout="shared", function=gpusmooth.lowess, convert=None, **options
):
    """Return a call of `function` on `get_batch`, whose y and x pass through `convert`.

    The data is on the GPU unless `options` has a `device`. The span defaults to `frac=0.1`.
    """
    y, x = get_batch(shape, layout)
    if convert:
        y, x = convert(y, x)
    if "device" not in options:
        y, x = to_gpu(y), to_gpu(x)
    if function is not gpusmooth.select_frac and not {"neighbors", "bandwidth"} & set(options):
        options.setdefault("frac", 0.1)
    return partial(function, y, x=x, **options)


def compute_band(y, **options):
    return gpusmooth.fit(y, **options).interval()


def draw_counts(y, x):
    return np.random.default_rng(0).poisson(4, y.shape).astype(float), x


def insert_fill_values(y, x):
    return np.where(np.random.default_rng(0).random(y.shape) < 0.002, -9999.0, y), x


def shuffle_points(y, x):
    order = np.random.default_rng(0).permutation(y.shape[1])
    return y.take(order, axis=1), x.take(order, axis=1)


def convert_to_float32(y, x):
    return y.astype(np.float32), x


def make_stl_call(missing_fraction=0.0, **options):
    rng, shape = np.random.default_rng(0), limit_shape(20_000, 460)
    y = np.sin(2 * np.pi * np.arange(shape[1]) / 23) + 0.3 * rng.standard_normal(shape)
    y[rng.random(shape) < missing_fraction] = np.nan
    return partial(gpusmooth.stl, y if "device" in options else to_gpu(y), period=23, **options)


def make_surface_call(shape, frac):
    rng, shape = np.random.default_rng(0), limit_shape(*shape)
    x = rng.random((shape[1], 2))
    y = np.sin(4 * x[:, 0]) * x[:, 1] + 0.1 * rng.standard_normal(shape)
    y[rng.random(shape) < 0.2] = np.nan
    return partial(gpusmooth.lowess_nd, to_gpu(y), x=to_gpu(x), frac=frac)


def make_polyfit_call():
    y, x = map(to_gpu, get_batch(DEFAULT_SHAPE, "shared"))
    return partial(gpusmooth.polyfit, y, x=x, degree=5)


def make_gradient_call():
    if is_emulated() or not importlib.util.find_spec("torch"):
        raise UnavailableError("it needs PyTorch and a real GPU")
    import torch

    if not torch.cuda.is_available():
        raise UnavailableError("this PyTorch has no CUDA")
    y, x = (torch.tensor(array, device="cuda") for array in get_batch(DEFAULT_SHAPE, "shared"))
    y.requires_grad_()
    return lambda: torch.autograd.grad(gpusmooth.lowess(y, x=x, frac=0.1).sum(), y)


def declare_series_call(label, floor_ms=None, aim_ms=None, **options):
    return TimedCall(label, partial(make_series_call, **options), floor_ms, aim_ms)


# The data is 10,000 × 1,000 in float64 at frac=0.1, on the GPU, unless the label says otherwise.
HEADLINE_CALLS = {
    "shared": declare_series_call("shared x", 3.2, 1.5),
    "per_series": declare_series_call("per-series x", 3.2, 1.5, layout="per-series"),
    "missing": declare_series_call("20% missing", 3.2, 1.5, layout=0.2),
    "wide_shared": declare_series_call("shared x, `frac=2/3`", 3.2, 1.5, frac=2 / 3),
    "wide_per_series": declare_series_call(
        "per-series x, `frac=2/3`", 3.2, 1.5, layout="per-series", frac=2 / 3
    ),
    "wide_missing": declare_series_call(
        "20% missing, `frac=2/3`", 3.2, 1.5, layout=0.2, frac=2 / 3
    ),
    "n20": declare_series_call("500,000 × 20, `frac=0.5`", 2.5, 1.5, shape=(500_000, 20), frac=0.5),
    "n100": declare_series_call(
        "100,000 × 100, `frac=0.3`", 2.5, 1.5, shape=(100_000, 100), frac=0.3
    ),
    "n365": declare_series_call(
        "27,400 × 365, 20% missing", 2.5, 1.5, shape=(27_400, 365), layout=0.2
    ),
    "it0": declare_series_call("`it=0`, shared x", 0.6, 0.3, it=0),
    "small": declare_series_call("4 × 100, `frac=0.3`", 0.5, 0.2, shape=(4, 100), frac=0.3),
    "numpy": declare_series_call("NumPy in and out", 8, 4, device="cuda"),
}
FEATURE_CALLS = {
    "numpy_band": declare_series_call(
        "a band, NumPy in and out", 40, 20, function=compute_band, device="cuda"
    ),
    "counts": declare_series_call("counts", 6, 3, convert=draw_counts),
    "fill_values": declare_series_call("0.2% fill values", 6, 3, convert=insert_fill_values),
    "unsorted": declare_series_call(
        "unsorted per-series x", 6, 3, layout="per-series", convert=shuffle_points
    ),
    "band": declare_series_call("a band", 12, 6, function=compute_band),
    "select_frac": declare_series_call("`select_frac`", 12, 6, function=gpusmooth.select_frac),
    "quantile": declare_series_call("`quantile=0.9`", 12, 6, quantile=0.9),
    "gaussian": declare_series_call(
        "the Gaussian, σ 3% of the range", 10, 5, kernel="gaussian", bandwidth=0.03
    ),
    "stl": TimedCall("`stl`, 20,000 × 460", make_stl_call, 6, 2.5),
    "stl_missing": TimedCall("`stl`, 20% missing", partial(make_stl_call, 0.2), 20, 8),
    "stl_robust": TimedCall(
        "`stl`, 20% missing, robust", partial(make_stl_call, 0.2, robust=True), 60, 25
    ),
    "large_surface": TimedCall(
        "surface, 1 × 100,000, `frac=0.002`", partial(make_surface_call, (1, 100_000), 0.002), 20, 5
    ),
    "many_surfaces": TimedCall(
        "surfaces, 1,000 × 1,000, `frac=0.3`", partial(make_surface_call, (1000, 1000), 0.3), 40, 15
    ),
    "torch": TimedCall("PyTorch, forward and backward", make_gradient_call, 20, 10),
    "left": declare_series_call('`side="left"`, 100 neighbors', side="left", neighbors=100),
    "degree2": declare_series_call("`degree=2`", degree=2),
    "period": declare_series_call("`period`", period=1.001),
    "poisson": declare_series_call("Poisson", convert=draw_counts, family="poisson"),
    "polyfit": TimedCall("`polyfit`, degree 5", make_polyfit_call),
    "float32": declare_series_call(
        "float32, per-series x", layout="per-series", convert=convert_to_float32
    ),
    "n10000": declare_series_call(
        "1,000 × 10,000, per-series x", shape=(1000, 10_000), layout="per-series"
    ),
    "long": declare_series_call(
        "10 × 1,000,000, per-series x, `frac=2/3`",
        shape=(10, 10**6),
        layout="per-series",
        frac=2 / 3,
    ),
    "numpy_stl": TimedCall("`stl`, NumPy in and out", partial(make_stl_call, device="cuda")),
}
CALLS = HEADLINE_CALLS | FEATURE_CALLS

if __name__ == "__main__":
    for name in sys.argv[1:]:
        CALLS[name].make_call()()
