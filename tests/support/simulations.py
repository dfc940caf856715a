"""Simulations with a known true curve, for the tests and for bench/defaults.py.

A simulator takes (rng, shape, x), with shape = (series, N) and x of shape (N,). It returns y of
that shape, the true curve of shape (N,), and a dict of additional arguments for `gpusmooth.fit`.
"""

import numpy as np
from scipy.signal import lfilter

import gpusmooth
from gpusmooth._stats.span_selection.criteria import make_default_candidates


def draw_ar1_noise(rng, shape, rho):
    """Return stationary AR(1) noise with variance 1 and lag-1 autocorrelation `rho`."""
    innovations = rng.standard_normal(shape)
    innovations[:, 0] /= np.sqrt(1 - rho**2)
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], innovations)


def make_line_simulator(draw_noise):
    """Return a simulator of the line 2x plus `draw_noise(rng, shape, x)`."""
    return lambda rng, shape, x: (2 * x + draw_noise(rng, shape, x), 2 * x, {})


def make_ar1_simulator(rho):
    return make_line_simulator(lambda rng, shape, x: draw_ar1_noise(rng, shape, rho))


def make_curve_simulator(curve):
    """Return a simulator of `curve(x)` plus normal noise with standard deviation 0.25."""
    return lambda rng, shape, x: (curve(x) + 0.25 * rng.standard_normal(shape), curve(x), {})


def make_large_weight_simulator(inverse_variance):
    """Return a simulator in which 2% of the points have weight 100.

    The noise variance is 1 / weight if `inverse_variance` is true, and 1 otherwise.
    """

    def simulate(rng, shape, x):
        weights = np.where(rng.random(shape) < 0.02, 100.0, 1.0)
        noise = rng.standard_normal(shape) / (np.sqrt(weights) if inverse_variance else 1)
        return 2 * x + noise, 2 * x, {"weights": weights}

    return simulate


def simulate_missing_values(rng, shape, x):
    y, true_curve, _ = make_ar1_simulator(0.8)(rng, shape, x)
    return np.where(rng.random(shape) < 0.3, np.nan, y), true_curve, {}


def simulate_irregular_x(rng, shape, x):
    """Sample an AR(1) process at a random quarter of the positions of a finer grid."""
    fine_noise = draw_ar1_noise(rng, (shape[0], 4 * shape[1]), 0.5**0.25)
    indices = rng.choice(fine_noise.shape[1], shape[1], replace=False)
    x = indices / fine_noise.shape[1]
    return 2 * x + fine_noise[:, indices], 2 * x, {"x": x}


def simulate_weighted_ar1(rng, shape, x):
    weights = rng.lognormal(0, 1, shape)
    return 2 * x + draw_ar1_noise(rng, shape, 0.7) / np.sqrt(weights), 2 * x, {"weights": weights}


def simulate_binary_outcomes(rng, shape, x):
    probability = 0.1 + 0.2 * x
    return 1.0 * (rng.random(shape) < probability), probability, {}


def simulate_growing_noise(rng, shape, x):
    return 2 * x + (1 + 9 * x) * rng.standard_normal(shape), 2 * x, {}


def simulate_outliers(rng, shape, x):
    noise = rng.standard_normal(shape) + 20 * (rng.random(shape) < 0.03)
    return 2 * x + noise, 2 * x, {}


COVERAGE_CASES = {  # name: (simulator, keyword arguments for `estimate_coverage`)
    "white": (make_ar1_simulator(0), {}),
    "3% outliers": (simulate_outliers, {}),
    "AR(1), ρ = 0.5": (make_ar1_simulator(0.5), {}),
    "AR(1), ρ = 0.8": (make_ar1_simulator(0.8), {}),
    "ρ = 0.8, 30% missing": (simulate_missing_values, {}),
    "ρ = 0.5, irregular x": (simulate_irregular_x, {}),
    "growing tenfold, first tenth": (simulate_growing_noise, {"x_range": (0, 0.1)}),
    "growing tenfold, last tenth": (simulate_growing_noise, {"x_range": (0.9, 1)}),
    "2% at 100 times the weight": (make_large_weight_simulator(inverse_variance=True), {}),
    "the same, but no less noisy": (make_large_weight_simulator(inverse_variance=False), {}),
    "log-normal weights, ρ = 0.7": (simulate_weighted_ar1, {}),
    "0/1 outcomes": (simulate_binary_outcomes, {}),
    "sin 6x": (make_curve_simulator(lambda x: np.sin(6 * x)), {}),
    "sin 20x": (make_curve_simulator(lambda x: np.sin(20 * x)), {}),
    "exp(3x) / 10": (make_curve_simulator(lambda x: np.exp(3 * x) / 10), {}),
    "slope, white": (make_ar1_simulator(0), {"derivative": 1}),
    "slope, ρ = 0.5": (make_ar1_simulator(0.5), {"derivative": 1}),
    "whole curve, white": (make_ar1_simulator(0), {"simultaneous": True}),
    "whole curve, ρ = 0.5": (make_ar1_simulator(0.5), {"simultaneous": True}),
}


def estimate_coverage(
    rng, shape, simulate, x_range=(0, 1), derivative=0, simultaneous=False, **options
):
    """Return the fraction of points in `x_range` whose 95% interval contains the true curve.

    With `simultaneous`, return the fraction of series that are covered at every point. With
    `derivative=1`, the true slope is assumed to be 2. `options` are passed to `gpusmooth.fit`.
    """
    x = np.linspace(0, 1, shape[1])
    y, true_curve, fit_arguments = simulate(rng, shape, x)
    fit = gpusmooth.fit(y, **({"x": x} | fit_arguments), **options)
    lower, upper = fit.interval(derivative=derivative, simultaneous=simultaneous)
    expected = 2 if derivative else true_curve
    uncovered = ~((lower <= expected) & (expected <= upper)) & ~np.isnan(y)
    if simultaneous:
        return 1 - uncovered.any(axis=1).mean()
    selected = (x >= x_range[0]) & (x <= x_range[1]) & ~np.isnan(y)
    return 1 - uncovered.sum(where=selected) / selected.sum()


def estimate_span_loss(rng, shape, cycle_count, sigma, rho, **options):
    """Return the mean squared error with `select_frac`, relative to that of the best fixed span.

    The data are `cycle_count` periods of a sine plus AR(1) noise with standard deviation `sigma`.
    """
    true_curve = np.sin(2 * np.pi * cycle_count * np.linspace(0, 1, shape[1]))
    y = true_curve + sigma * draw_ar1_noise(rng, shape, rho)

    def compute_error(frac):
        return np.mean((gpusmooth.lowess(y, frac=frac) - true_curve) ** 2)

    min_error = min(map(compute_error, make_default_candidates(shape[1])))
    return compute_error(gpusmooth.select_frac(y, **options)) / min_error
