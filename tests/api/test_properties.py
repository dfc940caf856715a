"""Seeded properties of the defaults, over all options in combination."""

import numpy as np
from numpy.testing import assert_allclose
from support import cases

import gpusmooth

SERIES_COUNT = 3


def draw_case(seed):
    """Return y, the arguments of `fit`, and dense targets. The series have long gaps."""
    rng = np.random.default_rng([seed, 19])
    n = int(rng.choice([30, 90, 200]))
    x = np.arange(n, dtype=float) if rng.random() < 0.5 else np.sort(rng.uniform(0, n, n))
    x = np.floor(x / 2) * 2 if rng.random() < 0.2 else np.round(x * 64) / 64
    phase = rng.uniform(0, 6, (SERIES_COUNT, 1))
    signal = np.sin(2 * np.pi * rng.choice([0.5, 2, 5]) * x / n + phase)
    options = {"x": x, "degree": int(rng.integers(3))}
    options["kernel"] = str(rng.choice(cases.KERNELS, p=[0.7, 0.1, 0.1, 0.1]))

    response = rng.choice(["normal", "skewed", "counts", "rain", "poisson", "binomial", "quantile"])
    y = signal + 0.3 * rng.standard_normal(signal.shape)
    if response == "skewed":
        y = np.exp(y)
    elif response in ("counts", "poisson"):
        y = 1.0 * rng.poisson(rng.choice([0.3, 6]) * np.exp(signal))
    elif response == "rain":
        y = (rng.random(y.shape) < 0.4 + 0.3 * signal) * rng.gamma(0.8, 5, y.shape)
    elif response == "binomial":
        y = rng.binomial(8, 0.5 + 0.45 * signal) / 8
    if response in ("poisson", "binomial"):
        options["family"] = str(response)
    if response == "quantile":
        options["quantile"] = float(rng.choice([0.02, 0.5, 0.8, 0.99]))

    window = rng.choice(["plain", "period", "left"], p=[0.6, 0.2, 0.2])
    if window == "period":
        options["period"] = 1.25 * n
    elif window == "left" and response != "quantile":
        options["side"] = "left"
    neighbors = int(rng.choice([8, 15, 30]))
    spans = {"neighbors": neighbors, "bandwidth": neighbors / 2 + 0.25, "frac": neighbors / n}
    kind = rng.choice(list(spans)[: 2 if "side" in options else 3])
    options[str(kind)] = spans[kind]
    if rng.random() < 0.3:
        options["weights"] = rng.uniform(1, 3, n) * (rng.random(n) > 0.1)
    if rng.random() < 0.2:
        options["max_gap"] = 0.1 * n

    for row in y:
        start = rng.integers(n // 5, n // 2)
        row[start : start + rng.integers(n // 3)] = np.nan
    y[rng.random(y.shape) < 0.05] = np.nan
    return y, options, np.arange(0.125, n, 0.75)


def compute_results(y, options, at):
    """Return the curve, its standard error and its bands at the targets, stacked."""
    fit = gpusmooth.fit(y, **options)
    results = [gpusmooth.lowess(y, at=at, **options), fit.predict(at), fit.stderr(at)]
    results += [*fit.interval(at), *fit.interval(at, simultaneous=True)]
    if "quantile" not in options:
        results += fit.interval(at, kind="prediction")
    return np.stack(results)


def transform_point_arrays(options, transform):
    return options | {
        name: transform(options[name]) for name in ("x", "weights") if name in options
    }


def assert_results_close(actual, expected, y):
    assert_allclose(actual, expected, 1e-5, 1e-6 * np.nanmax(np.abs(y)))


def test_the_curve_stays_near_the_range_of_the_data_between_observations(seed):
    y, options, at = draw_case(seed)
    weights, curves = options.get("weights", 1.0), gpusmooth.lowess(y, at=at, **options)
    rates = y / np.where(weights > 0, weights, 1) if options.get("family") == "poisson" else y
    # A causal window extrapolates to its own end, and a parabola does so farthest.
    margin = 1.0 * max(options["degree"], 1) if "side" in options else 0.5
    for row, curve in zip(np.where(weights > 0, rates, np.nan), curves, strict=True):
        observed_x = options["x"][np.isfinite(row)]
        interior_curve = curve[(at >= observed_x.min()) & (at <= observed_x.max())]
        low, high = np.nanmin(row), np.nanmax(row)
        assert not (interior_curve < low - margin * (high - low)).any()
        assert not (interior_curve > high + margin * (high - low)).any()


def test_lowess_equals_the_prediction_of_fit(seed):
    y, options, at = draw_case(seed)
    fit = gpusmooth.fit(y, **options)
    assert_results_close(fit.predict(at), gpusmooth.lowess(y, at=at, **options), y)
    assert_results_close(fit.fitted, gpusmooth.lowess(y, **options), y)


def test_results_do_not_depend_on_row_order_padding_or_other_series(seed):
    y, options, at = draw_case(seed)
    expected, rng = compute_results(y, options, at), np.random.default_rng(seed)
    order = rng.permutation(y.shape[1])
    shuffled = compute_results(y[:, order], transform_point_arrays(options, lambda a: a[order]), at)
    assert_results_close(shuffled, expected, y)
    padded_y = np.pad(y[1], (0, 77), constant_values=np.nan)
    padded = compute_results(
        padded_y, transform_point_arrays(options, lambda a: np.r_[a, 1.0:78]), at
    )
    assert_results_close(padded, expected[:, 1], y)


def test_results_scale_with_the_unit_of_y(seed):
    y, options, at = draw_case(seed)
    options.pop("family", None)  # counts and proportions have no unit
    expected = compute_results(y, options, at)
    for unit in (19.99, 1e-7):
        assert_results_close(compute_results(unit * y, options, at) / unit, expected, y)
