"""Compare gpusmooth with the exact reference implementations on typical batches."""

import tracemalloc
from functools import partial

import numpy as np
from support.cases import make_batch

import gpusmooth

from . import peers
from .measure import (
    CORE_COUNT,
    check_agreement,
    describe_machine,
    format_layout,
    format_ms,
    format_number,
    format_ratio,
    format_table,
    measure_seconds,
)

BATCHES = [  # series, points, frac, it, layout
    (10_000, 100, 0.3, 3, "shared"),
    (10_000, 365, 0.1, 3, "shared"),
    (10_000, 365, 0.1, 3, 0.2),
    (10_000, 1_000, 0.1, 3, "per-series"),
    (10_000, 1_000, 2 / 3, 3, "per-series"),
    (200, 10_000, 0.1, 3, "shared"),
    (10_000, 1_000, 0.1, 0, "shared"),
]
SCALING_SHAPES = [(1_000, 1_000), (10_000, 1_000), (1_000, 10_000), (1, 10**5), (1, 10**6)]
RUNNING_SUM_MULTIPLICATIONS = 450  # for each point and pass, independent of the window size


def measure_working_megabytes(call):
    """Return the peak memory that `call` allocates, excluding its result."""
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (peak - result.nbytes) / 1e6


def count_multiplications(y, frac, it, layout):
    """Return the minimum number of multiplications for smoothing `y`.

    One neighbor costs 10 in a pass, 6 if its kernel weight is cached, 5 with the weight cache of
    shared x, and 1 with precomputed smoother rows.
    """
    point_count = np.isfinite(y).sum()
    neighbor_count = frac * point_count / len(y)
    costs_per_pass = [1] + [5] * it if layout == "shared" else [10] + [6] * it
    return point_count * sum(
        min(cost * neighbor_count, RUNNING_SUM_MULTIPLICATIONS) for cost in costs_per_pass
    )


def generate_tables():
    yield "machine", describe_machine()
    square = np.ones((2000, 2000))
    multiply_add_rate = 2000**3 / measure_seconds(lambda: square @ square)
    speed_rows, cost_rows = [], []
    for series_count, point_count, frac, it, layout in BATCHES:
        y, x = make_batch(series_count, point_count, layout)
        call = partial(gpusmooth.lowess, y, x=x, frac=frac, it=it)
        elapsed, fit = measure_seconds(call, 2), call()
        references = peers.time_exact_references(y, x, frac, it)
        for name, reference in references.items():
            check_agreement(name, fit, reference.values)
        times = {name: reference.seconds for name, reference in references.items()}
        r_default = peers.time_r_lowess(y, x, frac, it, exact=False)
        label = f"{series_count:,} × {point_count:,}, {frac:.2g}, {it}, {format_layout(layout)}"
        speed_rows.append(
            [
                label,
                format_ms(elapsed),
                format_ms(times.get("R")),
                format_ms(times.get("fastlowess")),
                f"**{format_ratio(min(times.values()), elapsed)}**",
                format_ratio(times.get("statsmodels"), elapsed),
                format_ratio(r_default and r_default.seconds, elapsed),
            ]
        )
        # The matrix engine is slow, and its time is linear in the number of series.
        subset_size = series_count if layout == "shared" else series_count // 20
        subset_call = partial(
            call.func, y[:subset_size], x=x[:subset_size] if x.ndim > 1 else x, frac=frac, it=it
        )
        matrix_seconds = (
            measure_seconds(partial(subset_call, engine="matrix")) * series_count / subset_size
        )
        lower_bound = max(
            count_multiplications(y, frac, it, layout) / multiply_add_rate,
            measure_seconds(y.copy, 0.1) / CORE_COUNT,
        )
        memory = [
            format_number(measure_working_megabytes(function))
            for function in (call, partial(subset_call, engine="matrix"))
        ]
        cost_rows.append(
            [
                label,
                format_ms(lower_bound),
                format_ratio(elapsed, lower_bound),
                format_ms(matrix_seconds),
                format_ratio(min(times.values()), matrix_seconds),
                *memory,
            ]
        )
    label_header = "series × points, frac, it, x"
    header = [label_header, "gpusmooth ms", "R `delta=0` ms", "fastlowess ms"]
    header += ["speedup over the fastest exact reference", "over statsmodels", "over R's default"]
    yield "main", format_table(header, speed_rows)
    header = [label_header, "lower bound ms", "gpusmooth relative to the bound", "matrix engine ms"]
    header += ["its speedup over the reference", "working MB", "matrix engine MB"]
    note = f"\n\nThe measured rate is {multiply_add_rate / 1e9:.0f} billion multiply-adds a second."
    yield "limits", format_table(header, cost_rows) + note

    scaling_rows = []
    for series_count, point_count in SCALING_SHAPES:
        y, x = make_batch(series_count, point_count, "per-series")
        call = partial(gpusmooth.lowess, y, x=x)
        scaling_rows.append(
            [
                f"{series_count:,} × {point_count:,}",
                format_ms(measure_seconds(call)),
                format_number(measure_working_megabytes(call)),
            ]
        )
    yield "scaling", format_table(["series × points", "ms", "working MB"], scaling_rows)
