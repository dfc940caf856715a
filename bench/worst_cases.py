"""Time the worst cases of the direct algorithms: short series, ties, clusters, the Gaussian."""

from functools import partial

import numpy as np
from support.cases import make_batch

import gpusmooth

from . import peers
from .measure import (
    check_agreement,
    format_comparison,
    format_layout,
    format_ms,
    format_ratio,
    format_table,
    measure_relative_time,
    measure_seconds,
)


def generate_r_comparison_rows():
    cases = [
        (f"1 × {point_count}, 0.67", *make_batch(1, point_count, "per-series"), 2 / 3)
        for point_count in (120, 200, 400, 900)
    ]
    for series_count, point_count, frac, missing_fraction in [
        (10_000, 365, 0.1, 0.2),
        (5_000, 500, 0.15, 0.3),
    ]:
        label = f"{series_count:,} × {point_count}, {frac}, {missing_fraction:.0%} missing"
        cases.append((label, *make_batch(series_count, point_count, missing_fraction), frac))
    for series_count, point_count, frac, tie_count in [
        (3_000, 730, 0.2, 10),
        (2_000, 1_000, 2 / 3, 10),
    ]:
        y, x = make_batch(series_count, point_count, "per-series")
        label = (
            f"{series_count:,} × {point_count:,}, {frac:.2g}, per-series x with {tie_count} ties"
        )
        cases.append((label, y, np.round(x * point_count / tie_count), frac))
    for label, y, x, frac in cases:
        call = partial(gpusmooth.lowess, y, x=x, frac=frac)
        repeats = [
            (measure_seconds(call, 0.4), peers.time_r_lowess(y, x, frac, 3)) for _ in range(3)
        ]
        elapsed = min(duration for duration, _ in repeats)
        r_seconds = min(r_result.seconds for _, r_result in repeats)
        check_agreement("R", call(), repeats[0][1].values, 1e-6)
        yield [label, *format_comparison(elapsed, r_seconds)]


def generate_cluster_rows():
    rng = np.random.default_rng(4)
    for width, degree in [(1e-2, 1), (1e-3, 1), (1e-3, 2), (1e-6, 1)]:
        times = []
        for point_count in (2_000, 20_000, 200_000):
            x = rng.choice([0.0, 1, 2, 5], point_count) + width * rng.standard_normal(point_count)
            y = rng.standard_normal(point_count)
            times.append(
                measure_seconds(partial(gpusmooth.lowess, y, x=x, degree=degree, workers=1), 0.3)
            )
        yield [f"{width:g}, {degree}", *map(format_ms, times), *map(format_ratio, times[1:], times)]


def generate_gaussian_rows():
    for series_count, point_count, layout, sigma in [
        (1_000, 730, "per-series", 0.01),
        (1_000, 730, "per-series", 0.08),
        (1_000, 730, "shared", 0.03),
        (200, 5_000, 0.2, 0.05),
        (1, 1_000_000, "per-series", 0.01),
    ]:
        y, x = make_batch(series_count, point_count, layout)
        default_call, costs = partial(gpusmooth.lowess, y, x=x), []
        for name, span in [("bandwidth", sigma), ("frac", 2 * sigma)]:
            gaussian_call = partial(default_call, kernel="gaussian", **{name: span})
            costs.append(
                measure_relative_time(gaussian_call, partial(default_call, **{name: 3 * span}))
            )
        yield [f"{series_count:,} × {point_count:,}, {sigma}, {format_layout(layout)}", *costs]


def generate_tables():
    header = ["series × points, frac", "ms", "R ms", "speedup"]
    yield "hard", format_table(header, generate_r_comparison_rows())
    header = ["width, degree", "2,000 points, ms", "20,000", "200,000"]
    header += ["first tenfold", "second tenfold"]
    yield "clusters", format_table(header, generate_cluster_rows())
    header = ["series × points, σ, x", "`bandwidth`", "`frac`"]
    yield "gaussian", format_table(header, generate_gaussian_rows())
