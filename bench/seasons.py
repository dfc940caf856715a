"""Compare STL with statsmodels and R, using the same windows and iterations, and jumps of 1."""

import math
import shutil
from functools import partial

import numpy as np

import gpusmooth

from . import peers
from .measure import (
    check_agreement,
    describe_machine,
    format_ms,
    format_ratio,
    format_table,
    measure_seconds,
)

# Series count, point count, period, and whether the fit is robust.
CASES = [
    (5000, 460, 23, False),
    (1000, 460, 23, True),
    (280, 8760, 24, False),
    (272, 3650, 365, False),
]

R_SCRIPT = """
args <- commandArgs(TRUE); v <- as.integer(args[-1]); n <- v[1]; rows <- v[2]
y <- matrix(readBin(file.path(args[1], "y"), "double", n * rows), n)
ys <- lapply(1:rows, function(b) ts(y[, b], frequency = v[3]))
decompose <- function(y) stl(y, s.window = 7, s.degree = 1, t.window = v[4], l.window = v[5],
  s.jump = 1, t.jump = 1, l.jump = 1, inner = v[6], outer = v[7])
best <- Inf
for (attempt in 1:3) {
  start <- Sys.time(); fits <- lapply(ys, decompose)
  best <- min(best, as.numeric(Sys.time() - start, units = "secs"))
}
writeBin(as.vector(sapply(fits, function(f) f$time.series[, "trend"])), file.path(args[1], "fit"))
cat(best)
"""


def make_seasonal_batch(series_count, point_count, period):
    """Return a slow sine plus a seasonal sine, with noise and 2% outliers."""
    rng, t = np.random.default_rng(0), np.arange(point_count)
    phase = rng.uniform(0, 6, (series_count, 1))
    y = np.sin(6 * t / point_count) + np.sin(2 * np.pi * t / period + phase)
    return y + 0.3 * rng.standard_normal(y.shape) + 5 * (rng.random(y.shape) < 0.02)


def time_statsmodels_stl(y, period, robust):
    from statsmodels.tsa.seasonal import STL

    return peers.time_series_loop(
        lambda row: STL(y[row], period, robust=robust).fit().trend, len(y)
    )


def time_r_stl(y, period, robust):
    if shutil.which("Rscript") is None:
        return None
    (series_count, point_count), (inner, outer) = y.shape, (2, 15) if robust else (5, 0)
    trend_window, low_pass_window = math.ceil(1.5 * period / (1 - 1.5 / 7)) | 1, (period + 1) | 1
    cost_per_series = point_count * (trend_window + low_pass_window) * inner * (outer + 1)
    timed_count = int(np.clip(1e8 / cost_per_series, 1, series_count))
    arguments = point_count, timed_count, period, trend_window, low_pass_window, inner, outer
    seconds, values = peers.run_r_script(R_SCRIPT, {"y": y[:timed_count]}, arguments)
    return peers.TimedResult(peers.extrapolate_seconds(seconds, timed_count, series_count), values)


def make_row(series_count, point_count, period, robust):
    y = make_seasonal_batch(series_count, point_count, period)
    call = partial(gpusmooth.stl, period=period, robust=robust)
    elapsed, trend = measure_seconds(lambda: call(y)), call(y).trend
    statsmodels_result = time_statsmodels_stl(y, period, robust)
    r_result = time_r_stl(y, period, robust)
    check_agreement("statsmodels", trend, statsmodels_result.values, 1e-4 if robust else 1e-8)
    # For an even length, R's robust fit differs from statsmodels'.
    if r_result is not None and not robust:
        check_agreement("R", trend, r_result.values)
    y[np.random.default_rng(1).random(y.shape) < 0.2] = np.nan
    times = [elapsed, statsmodels_result.seconds, r_result and r_result.seconds]
    label = f"{series_count:,} × {point_count:,}, period {period}{', robust' * robust}"
    reference_seconds = min(filter(None, times[1:]))
    return [
        label,
        *map(format_ms, times),
        format_ratio(reference_seconds, elapsed),
        format_ms(measure_seconds(lambda: call(y))),
    ]


def generate_tables():
    header = ["series × points", "gpusmooth, ms", "statsmodels, ms", "R, ms"]
    header += ["speedup over the faster", "with 20% missing, ms"]
    table = format_table(header, (make_row(*case) for case in CASES))
    yield "seasons", f"{table}\n\n{describe_machine()}"
