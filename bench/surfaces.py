"""Compare surfaces with R's direct `loess`; measure band coverage and `polyfit`'s memory."""

import shutil
import tracemalloc
from functools import partial
from typing import NamedTuple

import numpy as np

import gpusmooth

from . import peers
from .measure import (
    CORE_COUNT,
    check_agreement,
    format_comparison,
    format_ratio,
    format_table,
    measure_seconds,
)

R_SCRIPT = """
args <- commandArgs(TRUE); o <- as.numeric(args[-1])
n <- o[1]; d <- o[2]; rows <- o[3]; m <- o[4]
read <- function(name, r, c) matrix(readBin(file.path(args[1], name), "double", r * c), r, c)
x <- read("x", n, d); y <- read("y", n, rows); at <- read("at", m, d)
smooth <- function(b) {
  observed <- !is.na(y[, b]); v <- y[observed, b]; p <- x[observed, ]
  model <- loess(v ~ p, span = o[5], degree = o[6], surface = "direct", statistics = "none",
                 family = if (o[7] > 0) "symmetric" else "gaussian", iterations = o[7] + 1)
  if (m > 0) predict(model, at) else replace(y[, b], observed, fitted(model))
}
best <- Inf
for (attempt in 1:2) {
  start <- Sys.time(); fits <- sapply(1:rows, smooth)
  best <- min(best, as.numeric(Sys.time() - start, units = "secs"))
  if (best > 3) break
}
writeBin(as.vector(fits), file.path(args[1], "fit")); cat(best)
"""


class SurfaceCase(NamedTuple):
    series_count: int
    point_count: int
    frac: float
    predictor_count: int = 2
    degree: int = 1
    it: int = 0
    missing_fraction: float = 0.0
    target_count: int = 0

    def __str__(self):
        text = f"{self.series_count:,} × {self.point_count:,}, {self.frac:.2g}, "
        text += f"{self.predictor_count}, {self.degree}, {self.it}"
        if self.missing_fraction:
            text += f", {self.missing_fraction:.0%} missing"
        if self.target_count:
            text += f", {self.target_count:,} targets"
        return text


SPEED_CASES = [
    SurfaceCase(1, 16_000, 0.02),
    SurfaceCase(1, 16_000, 0.02, degree=2),
    SurfaceCase(1, 16_000, 0.02, degree=2, it=3),
    SurfaceCase(1, 16_000, 0.02, predictor_count=3),
    SurfaceCase(1, 16_000, 0.02, predictor_count=4, degree=2),
    SurfaceCase(1, 16_000, 0.02, target_count=10_000),
    SurfaceCase(1, 4_000, 0.02),
    SurfaceCase(1, 4_000, 0.5),
    SurfaceCase(1, 1_000, 0.3, degree=2, it=3),
    SurfaceCase(200, 1_000, 0.3, degree=2, missing_fraction=0.2),
    SurfaceCase(200, 1_000, 0.05, missing_fraction=0.2),
    SurfaceCase(200, 1_000, 0.75, it=3, missing_fraction=0.2),
    SurfaceCase(200, 1_000, 0.3, predictor_count=4, degree=2, missing_fraction=0.2),
    SurfaceCase(2_000, 200, 0.3, missing_fraction=0.2),
    SurfaceCase(20, 5_000, 0.1, missing_fraction=0.6),
    SurfaceCase(1_000, 1_000, 0.3, degree=2),
]
COVERAGE_CASES = [
    SurfaceCase(400, 120, 0.5),
    SurfaceCase(100, 400, 0.15),
    SurfaceCase(100, 600, 0.5, 4, 2),
    SurfaceCase(20, 2_500, 0.02),
]


def time_r_loess(case, y, x, at):
    """Return R's time for the full batch, as if it used every core, and its first surfaces."""
    timed_count = int(np.clip(2e7 / (case.point_count**2 * (case.it + 1)), 1, case.series_count))
    arrays = {"x": x.T, "y": y[:timed_count], "at": at.T}
    sizes = case.point_count, case.predictor_count, timed_count, case.target_count
    arguments = *sizes, case.frac, case.degree, case.it
    min_seconds, surfaces = peers.run_r_script(R_SCRIPT, arrays, arguments)
    return min_seconds / timed_count * case.series_count / CORE_COUNT, surfaces


def generate_speed_rows():
    for case in SPEED_CASES:
        rng = np.random.default_rng(0)
        x = rng.random((case.point_count, case.predictor_count))
        at = rng.random((case.target_count, case.predictor_count))
        noise = rng.normal(0, 0.3, (case.series_count, case.point_count))
        y = np.sin(6 * x[:, 0]) * x[:, 1] + noise
        y[rng.random(y.shape) < case.missing_fraction] = np.nan
        options = {"frac": case.frac, "degree": case.degree, "it": case.it}
        call = partial(gpusmooth.lowess_nd, y, x=x, at=at if case.target_count else None, **options)
        elapsed, r_seconds = measure_seconds(call, 0.5), None
        if shutil.which("Rscript"):
            r_seconds, values = time_r_loess(case, y, x, at)
            check_agreement("R's loess", call(), values, 1e-5 if case.it else 1e-8)
        yield [str(case), *format_comparison(elapsed, r_seconds)]


def estimate_coverage(case, noise):
    """Return how often the default 95% band contains the true plane under the named `noise`.

    Where the noise level varies, only the points in the region that `noise` names are counted.
    """
    rng = np.random.default_rng(1)
    x = rng.random((case.point_count, case.predictor_count))
    shape = (case.series_count, case.point_count)
    true_surface, errors, weights = 0.2 + 0.6 * x.mean(axis=1), rng.standard_normal(shape), None
    selected = np.full(case.point_count, True)
    if noise == "3% outliers":
        errors += rng.choice([-10, 0, 10], shape, p=[0.015, 0.97, 0.015])
    elif noise.startswith("growing"):
        errors *= 10 ** x[:, 0]
        selected = x[:, 0] > 0.9 if "last" in noise else x[:, 0] < 0.1
    elif noise == "tripled in a patch":
        errors *= 1 + 2 * (selected := np.hypot(*(x[:, :2] - 0.5).T) < 0.25)
    elif noise == "log-normal weights":
        errors /= np.sqrt(weights := rng.lognormal(size=case.point_count))
    y = rng.random(shape) < true_surface if noise == "0/1 outcomes" else true_surface + errors
    fit = gpusmooth.fit_nd(y, x=x, frac=case.frac, degree=case.degree, weights=weights)
    lower, upper = fit.interval()
    return np.mean(((lower < true_surface) & (true_surface < upper))[:, selected])


def make_coverage_table(cases=COVERAGE_CASES):
    noises = ["white", "3% outliers", "growing tenfold, first tenth", "growing tenfold, last tenth"]
    noises += ["tripled in a patch", "log-normal weights", "0/1 outcomes"]
    sizes = [
        f"{case.point_count:,}, {case.frac}, {case.predictor_count}, {case.degree}"
        for case in cases
    ]
    rows = (
        [noise, *(f"{estimate_coverage(case, noise):.1%}" for case in cases)] for noise in noises
    )
    return format_table(["noise; points, `frac`, predictors, degree", *sizes], rows)


def measure_relative_peak_memory(y):
    """Format the peak memory of a degree-18 `polyfit` relative to the size of `y`."""
    gpusmooth.polyfit(y[:30])  # warm-up: exclude imports and one-time allocations
    tracemalloc.start()
    gpusmooth.polyfit(y, degree=18)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return format_ratio(peak, y.nbytes)


def make_memory_table(sizes=(30_000, 100_000, 1_000_000)):
    def make_row(size):
        y = np.random.default_rng(2).standard_normal(size)
        y_with_gap = np.where(abs(np.arange(size) / size - 0.5) < 0.3, np.nan, y)
        return [
            f"{size:,}",
            *map(measure_relative_peak_memory, (y, y_with_gap, y.astype(np.float32))),
        ]

    return format_table(["points", "float64", "with a long gap", "float32"], map(make_row, sizes))


def generate_tables():
    header = ["series × points, frac, predictors, degree, it", "ms", "R ms", "speedup"]
    yield "surfaces", format_table(header, generate_speed_rows())
    yield "surface coverage", make_coverage_table()
    yield "polynomial memory", make_memory_table()
