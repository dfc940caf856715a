"""Time shapes and options that the engines were not tuned for, and the startup."""

import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
from support.cases import make_batch

import gpusmooth

from . import peers
from .measure import (
    CORE_COUNT,
    check_agreement,
    format_ms,
    format_ratio,
    format_table,
    measure_relative_time,
    measure_seconds,
)

SHAPES = [  # series, points, frac, it, layout
    (1, 50, 2 / 3, 3, "per-series"),
    (1, 100, 2 / 3, 3, "per-series"),
    (1, 1_500, 2 / 3, 3, "per-series"),
    (30, 80, 0.5, 3, "per-series"),
    (700, 61, 0.25, 1, "shared"),
    (1_000_000, 20, 0.5, 3, "shared"),
    (1_000_000, 20, 0.5, 3, "per-series"),
    (200_000, 20, 0.5, 3, "unsorted"),
    (20_000, 230, 0.05, 0, "per-series"),
    (3_000, 730, 0.015, 3, "per-series"),
    (3_000, 730, 0.2, 3, "unsorted"),
    (3_000, 730, 0.2, 3, "tied"),
    (3_000, 730, 0.2, 3, "bursty"),
    (3_000, 730, 0.2, 3, "1% missing"),
    (3_000, 730, 0.2, 3, "60% missing"),
    (3, 1_000_000, 0.0001, 3, "per-series"),
    (4, 20_000, 0.3, 3, "bursty"),
]


def make_case_batch(series_count, point_count, layout):
    """Return (y, x) for one of the layouts named in SHAPES."""
    rng = np.random.default_rng(2)
    if layout.endswith("missing"):
        return make_batch(series_count, point_count, float(layout.split("%")[0]) / 100)
    y, x = make_batch(series_count, point_count, "shared" if layout == "shared" else "per-series")
    if layout == "unsorted":
        order = rng.permutation(point_count)
        return np.ascontiguousarray(y[:, order]), np.ascontiguousarray(x[:, order])
    if layout == "bursty":  # a long gap after every 50 points on average
        x = np.cumsum(rng.exponential(1, x.shape) * np.where(rng.random(x.shape) < 0.02, 1e3, 1), 1)
    return y, np.round(x * point_count / 8) if layout == "tied" else x


def generate_shape_rows():
    for series_count, point_count, frac, it, layout in SHAPES:
        y, x = make_case_batch(series_count, point_count, layout)
        call = partial(gpusmooth.lowess, y, x=x, frac=frac, it=it)
        auto_seconds = measure_seconds(call, 0.5)
        compiled_seconds = measure_seconds(partial(call, engine="compiled"), 0.5)
        subset_size = (
            series_count
            if layout == "shared"
            else int(np.clip(3e7 / (point_count**2 * frac + 500 * point_count), 1, series_count))
        )
        subset_call = partial(
            call.func, y[:subset_size], x=x[:subset_size] if x.ndim > 1 else x, frac=frac, it=it
        )
        matrix_seconds = (
            measure_seconds(partial(subset_call, engine="matrix"), 0.3) * series_count / subset_size
        )
        references = peers.time_exact_references(y, x, frac, it, include_slow=False)
        name = min(references, key=lambda name: references[name].seconds)
        # R and fastlowess drop the slope of a window that is narrow relative to the range of x.
        if layout not in ("bursty", "tied") and frac >= 0.05:
            check_agreement(name, call(), references[name].values, 1e-6)
        reference_seconds = references[name].seconds
        label = f"{series_count:,} × {point_count:,}, {frac:.2g}, {it}, {layout}"
        yield [
            label,
            format_ms(auto_seconds),
            f"{format_ratio(reference_seconds, auto_seconds)} {name}",
            format_ratio(auto_seconds, min(compiled_seconds, matrix_seconds)),
            format_ratio(reference_seconds, matrix_seconds),
        ]


def generate_option_rows():
    rng, columns = np.random.default_rng(3), []
    for layout, frac in [
        ("shared", 0.07),
        ("per-series", 0.07),
        ("shared", 0.5),
        ("per-series", 0.5),
    ]:
        y, x = make_batch(3000, 730, layout)
        default_arguments, order = {"y": y, "x": x, "frac": frac}, rng.permutation(730)
        variants = {
            "float32": {"y": y.astype(np.float32)},
            "`axis=0`, C order": {"y": y.T.copy(), "x": x.T.copy(), "axis": 0},
            "Fortran order": {"y": np.asfortranarray(y)},
            "unsorted x": {"y": y[:, order].copy(), "x": x[..., order].copy()},
            "dates as x": {"x": (x * 1e15).astype("M8[ns]")},
            "degree 0": {"degree": 0},
            "degree 2": {"degree": 2},
            "Epanechnikov": {"kernel": "epanechnikov"},
            "biweight": {"kernel": "biweight"},
            "Gaussian, σ a third of the radius": {"kernel": "gaussian", "frac": frac / 3},
            "bandwidth": {"frac": None, "bandwidth": frac / 2},
            "weights for each series": {"weights": rng.random(y.shape)},
            "a span for each series": {"frac": frac * rng.uniform(0.8, 1.2, len(y))},
            "`at`, 730 targets": {"at": rng.random(730)},
        }
        default_call = partial(gpusmooth.lowess, **default_arguments)
        costs = [
            measure_relative_time(partial(default_call, **variant), default_call)
            for variant in variants.values()
        ]
        columns.append([f"{format_ms(measure_seconds(default_call))} ms", *costs])
    return zip(["the default call", *variants], *columns, strict=True)


def generate_startup_rows():
    def time_in_subprocess(setup, code, **environment):
        script = f"from time import time; {setup}; t = time(); {code}; print(time() - t)"
        process = subprocess.run(
            [sys.executable, "-c", script],
            env=os.environ | environment,
            capture_output=True,
            check=True,
        )
        return float(process.stdout)

    yield [
        "`import gpusmooth`, after NumPy",
        format_ms(min(time_in_subprocess("import numpy", "import gpusmooth") for _ in range(5))),
    ]
    setup_code = "import numpy as np, gpusmooth; y = np.random.rand(1000, 1000)"
    yield [
        "first call, one series of 100 points",
        format_ms(time_in_subprocess(setup_code, "gpusmooth.lowess(y[0, :100])")),
    ]
    with tempfile.TemporaryDirectory() as cache_directory:
        calls = "lowess(y, frac=0.03)", "lowess(y)", "lowess(y, degree=2)", "fit(y).interval()"
        elapsed = time_in_subprocess(
            setup_code,
            "; ".join(f"gpusmooth.{call}" for call in calls),
            NUMBA_CACHE_DIR=cache_directory,
        )
        yield [
            "four first calls of an installation: narrow, wide, degree 2, a band",
            format_ms(elapsed),
        ]
    with tempfile.TemporaryDirectory() as cache_directory:
        for name in ("first call of an installation", "first call of a later process"):
            elapsed = time_in_subprocess(
                setup_code, "gpusmooth.lowess(y)", NUMBA_CACHE_DIR=cache_directory
            )
            yield [f"{name}, 1,000 × 1,000", format_ms(elapsed)]
    slow_call = "gpusmooth.lowess(np.resize(y, 10**6), it=10**5)"
    for name, disable_numba in [("", "0"), (", without Numba", "sys.modules['numba'] = None")]:
        warmup = "gpusmooth.lowess(y[:3], it=20)"
        # A background job ignores SIGINT unless a handler is installed.
        install_handler = "signal.signal(2, signal.default_int_handler)"
        imports = "import os, signal, sys, threading"
        setup = "; ".join([imports, install_handler, disable_numba, setup_code, warmup])
        schedule_interrupt = "threading.Timer(3, os.kill, [os.getpid(), 2]).start()"
        code = (
            f"{schedule_interrupt}; exec('''try: {slow_call}\\nexcept KeyboardInterrupt: pass''')"
        )
        yield [
            f"from Ctrl-C to the prompt{name}",
            format_ms(max(time_in_subprocess(setup, code) - 3, 1e-4)),
        ]
    build_matrix = partial(gpusmooth.smoother_matrix, np.arange(2000), frac=0.3)
    yield [
        f"`smoother_matrix` of 2,000 points, {CORE_COUNT} cores",
        format_ms(measure_seconds(build_matrix)),
    ]


def generate_tables():
    header = ["series × points, frac, it, x", "ms", "speedup over the fastest exact reference"]
    header += ['"auto" relative to the faster engine', "speedup without Numba"]
    yield "shapes", format_table(header, generate_shape_rows())
    header = [
        "3,000 × 730, it 3",
        "shared x, frac 0.07",
        "per-series x, 0.07",
        "shared x, 0.5",
        "per-series x, 0.5",
    ]
    yield "options", format_table(header, generate_option_rows())
    yield "start-up", format_table(["", "ms"], generate_startup_rows())
