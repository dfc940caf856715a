"""Measure the accuracy and band coverage of fitted rates, probabilities and quantiles.

A simulator takes (rng, shape) and returns y, the true curve, and options for `gpusmooth.fit`.
"""

import numpy as np
from scipy import signal, stats

import gpusmooth

from .measure import format_table

POINTS_PER_SIMULATION = 400_000  # for each table cell
SIZES = [(120, 0.4), (250, 0.2), (500, 0.08), (800, 0.67), (1500, 0.15)]  # point count, frac
BIAS_CASES = [(0.02, 10), (0.1, 10), (0.1, 40), (1, 10), (1, 40)]  # rate, neighbors
QUANTILE_LEVELS = [0.5, 0.9, 0.99, 0.999]


def draw_correlated_uniform(rng, shape, rho=0.0):
    """Return uniform values whose normal scores are AR(1) with autocorrelation `rho`."""
    innovations = rng.standard_normal((shape[0], shape[1] + 50)) * (1 - rho**2) ** 0.5
    return stats.norm.cdf(signal.lfilter([1], [1, -rho], innovations)[:, 50:])


def make_poisson_simulator(rate, rho=0.0, size=None, has_exposure=False):
    """Return a simulator of counts whose rate grows by a factor of e along the series.

    With `size`, the counts are negative binomial with that shape parameter.
    """

    def simulate(rng, shape):
        true_curve = rate * np.exp(np.linspace(-0.5, 0.5, shape[1]))
        exposure = rng.lognormal(0, 1, shape) if has_exposure else None
        mean = true_curve * (exposure if has_exposure else np.ones(shape))
        if size:
            mean = mean * stats.gamma(size, scale=1 / size).rvs(shape, rng)
        y = (
            stats.poisson.ppf(draw_correlated_uniform(rng, shape, rho), mean)
            if rho
            else rng.poisson(mean)
        )
        return y, true_curve, {"family": "poisson", "weights": exposure}

    return simulate


def make_binomial_simulator(probability, trials=1, rho=0.0):
    """Return a simulator of proportions whose odds grow by a factor of e along the series."""

    def simulate(rng, shape):
        true_curve = 1 / (1 + (1 / probability - 1) * np.exp(np.linspace(0.5, -0.5, shape[1])))
        y = rng.binomial(trials, true_curve, shape)
        if rho:
            y = stats.binom.ppf(draw_correlated_uniform(rng, shape, rho), trials, true_curve)
        return y / trials, true_curve, {"family": "binomial", "weights": np.full(shape[1], trials)}

    return simulate


def make_quantile_simulator(quantile, distribution, growth=1.0, rho=0.0):
    """Return a simulator of a line plus noise whose scale grows from 1 to `growth`."""

    def simulate(rng, shape):
        x = np.linspace(0, 1, shape[1])
        scale = 1 + (growth - 1) * x
        y = 3 * x + scale * distribution.ppf(draw_correlated_uniform(rng, shape, rho))
        return y, 3 * x + scale * distribution.ppf(quantile), {"quantile": quantile}

    return simulate


FAMILY_CASES = {
    "rate 0.1": make_poisson_simulator(0.1),
    "rate 1": make_poisson_simulator(1),
    "rate 30": make_poisson_simulator(30),
    "rate 0.1, log-normal exposures": make_poisson_simulator(0.1, has_exposure=True),
    "rate 5, variance 3.5 times that": make_poisson_simulator(5, size=2),
    "rate 0.3, variance twice that": make_poisson_simulator(0.3, size=0.3),
    "rate 5, ρ = 0.6": make_poisson_simulator(5, rho=0.6),
    "probability 0.1": make_binomial_simulator(0.1),
    "probability 0.5": make_binomial_simulator(0.5),
    "probability 0.98, 20 trials": make_binomial_simulator(0.98, 20),
    "probability 0.3, ρ = 0.6": make_binomial_simulator(0.3, rho=0.6),
}
QUANTILE_CASES = {
    "0.9, normal": make_quantile_simulator(0.9, stats.norm),
    "0.9, log-normal": make_quantile_simulator(0.9, stats.lognorm(1)),
    "0.9, exponential, growing tenfold": make_quantile_simulator(0.9, stats.expon, 10),
    "0.9, normal, ρ = 0.6": make_quantile_simulator(0.9, stats.norm, rho=0.6),
    "0.5, exponential": make_quantile_simulator(0.5, stats.expon),
    "0.1, Student's t with 2 df": make_quantile_simulator(0.1, stats.t(2)),
}


def generate_fits(simulate):
    for point_count, frac in SIZES:
        y, true_curve, options = simulate(
            np.random.default_rng(0), (POINTS_PER_SIMULATION // point_count, point_count)
        )
        yield y, true_curve, gpusmooth.fit(y, frac=frac, **options)


def format_coverage(true_curve, fit, simultaneous=False):
    lower, upper = fit.interval(simultaneous=simultaneous)
    inside = (lower <= true_curve) & (true_curve <= upper)
    return f"{np.mean(inside.all(axis=1) if simultaneous else inside):.1%}"


def generate_family_rows():
    for name, simulate in FAMILY_CASES.items():
        yield [
            name,
            *(format_coverage(true_curve, fit) for _, true_curve, fit in generate_fits(simulate)),
        ]
    for name in ("rate 0.1", "rate 30"):
        cells = (
            format_coverage(true_curve, fit, simultaneous=True)
            for _, true_curve, fit in generate_fits(FAMILY_CASES[name])
        )
        yield [f"whole curve, {name}", *cells]


def generate_quantile_rows():
    for name, simulate in QUANTILE_CASES.items():
        cells = [
            (np.mean(y < fit.fitted), format_coverage(true_curve, fit))
            for y, true_curve, fit in generate_fits(simulate)
        ]
        yield [name, *(f"{fraction_below:.1%}; {coverage}" for fraction_below, coverage in cells)]


def generate_bias_rows():
    """Yield the relative bias of a constant rate in series of 100 points."""
    for side in ("both", "left"):
        for degree in (1, 2):
            options, cells = {"family": "poisson", "side": side, "degree": degree}, []
            for rate, neighbors in BIAS_CASES:
                y = np.random.default_rng(0).poisson(rate, (POINTS_PER_SIMULATION // 100, 100))
                curve = gpusmooth.lowess(y, neighbors=neighbors, **options)
                cells.append(f"{curve.mean() / y.mean() - 1:+.1%}")
            yield [f"{side}, {degree}", *cells]


def generate_error_rows():
    """Yield the root mean squared error of a quantile of 365 standard normal points."""
    y = np.random.default_rng(0).standard_normal((200, 365))
    for neighbors, degree in [(7, 1), (7, 2), (30, 1), (243, 1)]:
        options = {"neighbors": neighbors, "degree": degree}
        errors = (
            gpusmooth.lowess(y, quantile=level, **options) - stats.norm.ppf(level)
            for level in QUANTILE_LEVELS
        )
        yield [f"{neighbors}, {degree}", *(f"{np.mean(error**2) ** 0.5:.2f}" for error in errors)]


def generate_tables():
    cases = [f"{rate}, {neighbors}" for rate, neighbors in BIAS_CASES]
    header = ["`side`, `degree`; rate, `neighbors`", *cases]
    yield "rate-bias", format_table(header, generate_bias_rows())
    header = ["`neighbors`, `degree`; quantile", *map(str, QUANTILE_LEVELS)]
    yield "quantile-error", format_table(header, generate_error_rows())
    sizes = [f"{point_count:,}, {frac}" for point_count, frac in SIZES]
    yield "family-coverage", format_table(["data; points, `frac`", *sizes], generate_family_rows())
    header = ["quantile, noise; points, `frac`", *sizes]
    yield "quantile-coverage", format_table(header, generate_quantile_rows())
