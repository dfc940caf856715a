"""Time the reference implementations: R, fastlowess and statsmodels.

Each runs on one core on the first few series of a batch. Its time is extrapolated to the full batch
and divided by the core count, which assumes perfect parallel scaling.
"""

import importlib.util
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .measure import CORE_COUNT

R_SCRIPT = """
args <- commandArgs(TRUE); n <- as.integer(args[2]); rows <- as.integer(args[3])
read_matrix <- function(name) matrix(readBin(file.path(args[1], name), "double", n * rows), n)
x <- read_matrix("x"); y <- read_matrix("y"); frac <- as.numeric(args[4]); it <- as.integer(args[5])
observed <- lapply(1:rows, function(b) which(!is.na(y[, b])))
xs <- lapply(1:rows, function(b) x[observed[[b]], b])
ys <- lapply(1:rows, function(b) y[observed[[b]], b])
smooth <- function(b) if (args[6] == "exact") lowess(xs[[b]], ys[[b]], frac, it, 0)$y else
  lowess(xs[[b]], ys[[b]], frac, it)$y
best <- Inf
for (attempt in 1:3) {
  start <- Sys.time(); fits <- lapply(1:rows, smooth)
  best <- min(best, as.numeric(Sys.time() - start, units = "secs"))
}
for (b in 1:rows) y[observed[[b]][order(xs[[b]])], b] <- fits[[b]]
writeBin(as.vector(y), file.path(args[1], "fit")); cat(best)
"""


class TimedResult(NamedTuple):
    seconds: float  # extrapolated to the full batch on all cores
    values: np.ndarray  # results of the series that were timed


def extrapolate_seconds(seconds, timed_count, series_count):
    """Scale the single-core time of `timed_count` series to the full batch on all cores."""
    return seconds / timed_count * series_count / min(CORE_COUNT, series_count)


def time_series_loop(process_series, series_count, max_seconds=0.4):
    """Time `process_series(row)` for as many rows as fit in `max_seconds`.

    The same rows are then repeated, and the minimum time is used.
    """
    values, start = [], time.perf_counter()
    while len(values) < series_count and time.perf_counter() - start < max_seconds:
        values.append(process_series(len(values)))
    min_seconds = time.perf_counter() - start
    for _ in range(1 if min_seconds > 0.05 else 20):
        start = time.perf_counter()
        for row in range(len(values)):
            process_series(row)
        min_seconds = min(min_seconds, time.perf_counter() - start)
    return TimedResult(
        extrapolate_seconds(min_seconds, len(values), series_count), np.array(values)
    )


def time_smoother(smooth, y, x):
    """Time `smooth(y, x)` in a loop over the series, with their missing values removed."""
    x, has_missing = np.broadcast_to(x, y.shape), np.isnan(y).any()

    def process_series(row):
        if not has_missing:
            return smooth(y[row], x[row])
        observed, fit = ~np.isnan(y[row]), np.full(y.shape[1], np.nan)
        fit[observed] = smooth(y[row, observed], x[row, observed])
        return fit

    return time_series_loop(process_series, len(y))


def time_statsmodels(y, x, frac, it):
    from statsmodels.nonparametric.smoothers_lowess import lowess

    return time_smoother(lambda y, x: lowess(y, x, frac, it, return_sorted=False), y, x)


def make_exact_fastlowess(frac, it, **options):
    from fastlowess import Lowess

    exact_options = {"delta": 0.0, "boundary_policy": "noboundary", "scaling_method": "mar"}
    return Lowess(frac, iterations=it, parallel=False, **exact_options, **options)


def time_fastlowess(y, x, frac, it):
    # fastlowess needs over five minutes for a million points, even with narrow windows.
    if importlib.util.find_spec("fastlowess") is None or y.shape[1] > 10**5:
        return None
    model = make_exact_fastlowess(frac, it)
    return time_smoother(lambda y, x: model.fit(x, y).y, y, x)


def run_r_script(script, arrays, arguments):
    """Return the seconds that `script` prints, and its file "fit" with a row for each series.

    Its command line is a directory with one binary file for each of `arrays`, then `arguments`.
    """
    with tempfile.TemporaryDirectory() as directory:
        for name, array in arrays.items():
            array.tofile(Path(directory, name))
        (script_path := Path(directory, "run.R")).write_text(script)
        command = ["Rscript", script_path, directory, *map(str, arguments)]
        seconds = float(subprocess.run(command, capture_output=True, check=True).stdout)
        return seconds, np.fromfile(Path(directory, "fit")).reshape(len(arrays["y"]), -1)


def time_r_lowess(y, x, frac, it, exact=True):
    if shutil.which("Rscript") is None:
        return None
    series_count, point_count = y.shape
    cost_per_series = point_count * (point_count * frac + 20) * (it + 1)
    timed_count = int(np.clip(6e7 / cost_per_series, 1, min(series_count, 5000)))
    arrays = {"x": np.broadcast_to(x, y.shape)[:timed_count], "y": y[:timed_count]}
    arguments = point_count, timed_count, frac, it, "exact" if exact else "default"
    seconds, values = run_r_script(R_SCRIPT, arrays, arguments)
    return TimedResult(extrapolate_seconds(seconds, timed_count, series_count), values)


def time_exact_references(y, x, frac, it, include_slow=True):
    """Return {name: TimedResult} for each installed implementation of exact LOWESS.

    Without `include_slow`, statsmodels is timed only if no other implementation is available.
    """
    timers = {"R": time_r_lowess, "fastlowess": time_fastlowess}
    results = {name: timer(y, x, frac, it) for name, timer in timers.items()}
    if importlib.util.find_spec("statsmodels") and (include_slow or not any(results.values())):
        results["statsmodels"] = time_statsmodels(y, x, frac, it)
    return {name: result for name, result in results.items() if result is not None}
