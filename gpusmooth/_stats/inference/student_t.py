"""Quantiles of Student's t on the host, for NumPy arrays of degrees of freedom."""

import functools

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander

from ..._engines import tuning

# The domain of the interpolant. z is the normal quantile of the same tail probability.
MIN_DF, MIN_Z, MAX_Z = 4.0, 0.5, 5.0
Z_DEGREE, DF_DEGREE = 24, 20  # which give a relative error of about 1e-14


def compute_upper_quantile(df: np.ndarray, tail_probability: np.ndarray) -> np.ndarray:
    """Return the t that is exceeded with `tail_probability`, in about 1 µs for each value."""
    from scipy.special import stdtrit

    return -stdtrit(df, tail_probability)


@functools.cache
def _fit_coefficients() -> np.ndarray:
    """Return the Chebyshev coefficients of log(t / z), with z on axis 0 and 1 / df on axis 1."""
    from scipy.special import ndtr

    z_nodes, df_nodes = chebpts1(Z_DEGREE + 1), chebpts1(DF_DEGREE + 1)
    z = (MIN_Z + 0.5 * (z_nodes + 1.0) * (MAX_Z - MIN_Z))[:, None]
    log_ratios = np.log(compute_upper_quantile(2.0 * MIN_DF / (df_nodes + 1.0), ndtr(-z)) / z)
    z_coefficients = np.linalg.solve(chebvander(z_nodes, Z_DEGREE), log_ratios)
    return np.linalg.solve(chebvander(df_nodes, DF_DEGREE), z_coefficients.T).T


def interpolate_upper_quantile(df: np.ndarray, tail_probability: np.ndarray) -> np.ndarray:
    """Return `compute_upper_quantile` within rounding, and far faster for many values of `df`.

    `tail_probability` has no axes, or has the shape of `df`.
    """
    from scipy.special import ndtri

    if df.size < tuning.MIN_SERIES_FOR_INTERPOLATION:
        return compute_upper_quantile(df, tail_probability)
    z = -ndtri(np.ravel(tail_probability))
    z_terms = chebvander(2.0 * (z - MIN_Z) / (MAX_Z - MIN_Z) - 1.0, Z_DEGREE)
    df_terms = chebvander(2.0 * MIN_DF / np.maximum(df.ravel(), MIN_DF) - 1.0, DF_DEGREE)
    log_ratios = np.einsum("ij,ij->i", z_terms @ _fit_coefficients(), df_terms)
    quantiles = z * np.exp(log_ratios)
    is_outside = (df.ravel() < MIN_DF) | (z < MIN_Z) | (z > MAX_Z)
    outside_probability = np.broadcast_to(tail_probability, df.shape).ravel()[is_outside]
    quantiles[is_outside] = compute_upper_quantile(df.ravel()[is_outside], outside_probability)
    return quantiles.reshape(df.shape)
