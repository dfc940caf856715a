"""Measure the accuracy and the cost of the default options on simulated data."""

from functools import partial

import numpy as np
from support import simulations
from support.cases import make_batch

import gpusmooth

from .measure import format_layout, format_table, measure_relative_time

SIZES = [(120, 0.4), (250, 0.2), (500, 0.08), (800, 2 / 3), (1500, 0.15)]  # point count, frac
POINTS_PER_SIMULATION = 1_000_000


def generate_coverage_rows(rng):
    for name, (simulate, options) in simulations.COVERAGE_CASES.items():
        row = [name]
        for point_count, frac in SIZES:
            shape = (POINTS_PER_SIMULATION // point_count, point_count)
            fraction = simulations.estimate_coverage(rng, shape, simulate, frac=frac, **options)
            row.append(f"{fraction:.1%}")
        yield row


def generate_span_loss_rows(rng):
    for point_count, cycle_count, sigma in [
        (150, 1.5, 0.4),
        (400, 3, 0.5),
        (1200, 6, 1),
        (1200, 20, 0.3),
        (100_000, 150, 0.5),
    ]:
        shape = (max(2, 200_000 // point_count), point_count)
        estimate_loss = partial(simulations.estimate_span_loss, rng, shape, cycle_count, sigma)
        losses = [estimate_loss(rho) for rho in (0, 0.5, 0.8)]
        losses.append(estimate_loss(0.5, noise="independent"))
        yield [f"{point_count:,}, {cycle_count}, {sigma}", *(f"{loss:.2f}" for loss in losses)]


def generate_cost_rows():
    for series_count, point_count, frac, layout in [
        (10_000, 365, 0.1, "shared"),
        (5_000, 365, 0.1, 0.2),
        (1_000, 1_000, 2 / 3, "per-series"),
        (20_000, 60, 0.3, "shared"),
        (1, 1_000_000, 0.01, "shared"),
        (1, 100, 0.3, "shared"),
    ]:
        y, x = make_batch(series_count, point_count, layout)
        call, fit = (
            partial(function, y, x=x, frac=frac) for function in (gpusmooth.lowess, gpusmooth.fit)
        )
        yield [
            f"{series_count:,} × {point_count:,}, {frac:.2g}, {format_layout(layout)}",
            measure_relative_time(call, partial(call, it=3), 7),
            measure_relative_time(lambda fit=fit: fit().interval(), call),
            measure_relative_time(
                lambda fit=fit: fit().interval(derivative=1, simultaneous=True), call
            ),
        ]


def generate_tables():
    rng = np.random.default_rng(0)
    sizes = [f"{point_count:,}, {frac:.2g}" for point_count, frac in SIZES]
    yield "coverage", format_table(["noise; points, `frac`", *sizes], generate_coverage_rows(rng))
    header = ["points, cycles, noise", "white", "ρ = 0.5", "ρ = 0.8", 'ρ = 0.5, `"independent"`']
    yield "span-loss", format_table(header, generate_span_loss_rows(rng))
    header = ["series × points, frac, x", "default relative to `it=3`"]
    header += ["`fit` and a band relative to default", "a slope's simultaneous band"]
    yield "default-cost", format_table(header, generate_cost_rows())
