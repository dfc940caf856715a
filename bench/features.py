"""Compare each feature with a reference implementation, on 1,000 series of 1,000 points."""

from functools import partial

import numpy as np
from skmisc.loess import loess
from support.cases import make_batch

import gpusmooth

from . import peers
from .measure import (
    check_agreement,
    format_comparison,
    format_ms,
    format_ratio,
    format_table,
    measure_relative_time,
    measure_seconds,
)

SPANS = [0.05, 0.08, 0.12, 0.16, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9]


def fit_skmisc_loess(x, y, frac, degree, statistics, **options):
    model = loess(
        x, y, span=frac, degree=degree, surface="direct", statistics=statistics, **options
    )
    model.fit()
    return model


def generate_comparison_rows():
    rng = np.random.default_rng(1)
    y, shared_x = make_batch(1000, 1000)
    per_series_x = make_batch(1000, 1000, "per-series")[1]
    weights = rng.random(y.shape)
    predictors = rng.random((1000, 2))
    during = np.arange(1000) % 100 < 3

    def make_row(name, reference_name, call, process_series, tolerance=1e-8):
        reference, elapsed = peers.time_series_loop(process_series, len(y)), measure_seconds(call)
        if tolerance:
            check_agreement(name, call(), reference.values, tolerance)
        return [name, reference_name, *format_comparison(elapsed, reference.seconds)]

    yield make_row(
        "standard errors, per-series x, frac 0.3",
        "scikit-misc `loess`",
        lambda: gpusmooth.fit(y, x=per_series_x, frac=0.3, it=0, noise="independent").stderr(),
        lambda row: np.array(
            fit_skmisc_loess(per_series_x[row], y[row], 0.3, 1, "exact")
            .predict(per_series_x[row], True)
            .stderr
        ),
    )
    yield make_row(
        "degree 2, per-series x, frac 0.3",
        "scikit-misc `loess`",
        lambda: gpusmooth.lowess(y, x=per_series_x, frac=0.3, it=0, degree=2),
        lambda row: np.array(
            fit_skmisc_loess(per_series_x[row], y[row], 0.3, 2, "approximate").outputs.fitted_values
        ),
    )
    for name, values in [("", y), (", 20% missing", make_batch(1000, 1000, 0.2)[0][:40])]:

        def fit_reference_surface(row, values=values):
            observed, fit = np.isfinite(values[row % len(values)]), np.full(1000, np.nan)
            model = fit_skmisc_loess(
                predictors[observed],
                values[row % len(values), observed],
                frac=0.3,
                degree=2,
                statistics="approximate",
                normalize=False,
            )
            fit[observed] = model.outputs.fitted_values
            return fit

        def call(values=values):
            return gpusmooth.lowess_nd(
                values, x=predictors, frac=0.3, it=0, degree=2, normalize=False
            )

        reference = peers.time_series_loop(fit_reference_surface, len(y))
        elapsed = measure_seconds(call) * len(y) / len(values)
        check_agreement("surface", call(), reference.values[: len(values)])
        label = f"quadratic surface in 2 predictors{name}"
        yield [label, "scikit-misc `loess`", *format_comparison(elapsed, reference.seconds)]
    cross_validator = peers.make_exact_fastlowess(
        0.5, 3, cv={"fractions": SPANS, "method": "kfold", "k": 5}
    )
    yield make_row(
        "selecting among 10 spans, per-series x",
        "fastlowess, 5-fold",
        lambda: gpusmooth.select_frac(y, x=per_series_x, candidates=SPANS),
        lambda row: cross_validator.fit(per_series_x[row], y[row]).fraction_used,
        tolerance=None,  # the selection criteria differ
    )
    for degree, layout in [(3, "shared"), (10, "shared"), (3, "per-series")]:
        x = shared_x if layout == "shared" else per_series_x
        broadcast_x = np.broadcast_to(x, y.shape)
        yield make_row(
            f"polynomial of degree {degree}, per-series weights, {layout} x",
            "`numpy.polyfit`",
            lambda degree=degree, x=x: (
                gpusmooth.polyfit(y, x=x, degree=degree, weights=weights).fitted
            ),
            lambda row, degree=degree, x=broadcast_x: np.polyval(
                np.polyfit(x[row], y[row], degree, w=weights[row] ** 0.5), x[row]
            ),
        )
    from statsmodels.nonparametric.smoothers_lowess import lowess

    yield make_row(
        "event baselines, frac 0.3",
        "statsmodels",
        lambda: gpusmooth.event_effect(y, during=during, x=shared_x, frac=0.3, it=3).baseline,
        lambda row: lowess(y[row, ~during], shared_x[~during], 0.3, xvals=shared_x),
    )


def generate_feature_cost_rows():
    """Yield the time of a band and of `select_frac`, relative to `lowess`."""
    for layout, frac, it in [
        ("shared", 2 / 3, 3),
        ("shared", 0.1, 3),
        ("per-series", 2 / 3, 3),
        ("per-series", 0.1, 3),
        ("shared", 2 / 3, 0),
        ("shared", 0.1, 0),
        ("per-series", 2 / 3, 0),
    ]:
        y, x = make_batch(1000, 1000, layout)
        lowess_seconds = measure_seconds(lambda: gpusmooth.lowess(y, x=x, frac=frac, it=it))  # noqa: B023
        band_seconds = measure_seconds(lambda: gpusmooth.fit(y, x=x, frac=frac, it=it).interval())  # noqa: B023
        selection_seconds = measure_seconds(lambda: gpusmooth.select_frac(y, x=x, it=it))  # noqa: B023
        yield [
            f"{layout}, {frac:.2g}, {it}",
            format_ms(lowess_seconds),
            format_ratio(band_seconds, lowess_seconds),
            format_ratio(selection_seconds, lowess_seconds),
        ]


def generate_response_cost_rows():
    """Yield times relative to the default call, which runs three robustness iterations."""
    rng = np.random.default_rng(2)
    for layout, frac in [
        ("shared", 2 / 3),
        ("shared", 0.1),
        ("per-series", 2 / 3),
        ("per-series", 0.1),
    ]:
        y, x = make_batch(1000, 1000, layout)
        counts = rng.poisson(np.exp(np.minimum(y, 2))).astype(float)
        for name, values, options in [
            ('`family="poisson"`', counts, {"family": "poisson"}),
            ('`family="binomial"`', np.sign(counts), {"family": "binomial"}),
            ("`quantile=0.9`", y, {"quantile": 0.9}),
        ]:
            default_call = partial(gpusmooth.lowess, y, x=x, frac=frac)
            call = partial(gpusmooth.lowess, values, x=x, frac=frac, **options)
            yield [
                name,
                f"{layout}, {frac:.2g}",
                format_ms(measure_seconds(call)),
                measure_relative_time(call, default_call),
            ]


def generate_tables():
    header = ["job", "reference", "gpusmooth ms", "reference ms", "speedup"]
    yield "features", format_table(header, generate_comparison_rows())
    header = ["x, frac, it", "`lowess` ms", "fit and band", "selecting among 10 spans"]
    yield "feature-costs", format_table(header, generate_feature_cost_rows())
    header = ["response", "x, frac", "ms", "relative to the default `lowess`"]
    yield "response-costs", format_table(header, generate_response_cost_rows())
