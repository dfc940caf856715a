"""Interval bounds from standard errors. Except in `compute_t_quantile`, arrays hold a batch."""

from functools import partial

import numpy as np

from ..._inputs.chunk import Chunk
from ..._lib.arrays import apply_nan_safe, get_namespace, to_host, use_device_of
from ..._lib.typing import Array
from ..spec import PER_SERIES, declare_statistic
from .formulas import compute_bound, widen_bounds
from .student_t import compute_upper_quantile, interpolate_upper_quantile

DIFFERENCE_STEP = 1e-5  # the step of a central difference, relative to the value


def compute_tail_probability(level: float, df: np.ndarray, *path_lengths: np.ndarray) -> np.ndarray:
    """Return the probability of one tail of Student's t with `df`, for an interval at `level`.

    For a simultaneous band, pass the length of the path of the curve's equivalent kernel on the
    unit sphere, as in the tube formula of Sun and Loader (1994).
    """
    from scipy.special import ndtri

    alpha = np.float64((1 - level) / 2)
    for length in path_lengths:
        # The effective number of tests changes little with t, so an approximate t suffices.
        nu = np.maximum(df, 3.0)
        for _ in range(2):
            fraction = -np.expm1(-(ndtri(alpha) ** 2) * (nu - 1.5) / (nu - 1) ** 2)  # t² / (ν + t²)
            alpha = (1 - level) / 2 / (1 + length * np.sqrt(nu * fraction / (2 * np.pi)))
    return np.asarray(alpha)


def compute_critical_value(level: float, df: np.ndarray, *path_lengths: np.ndarray) -> np.ndarray:
    """Return the half-width of an interval in standard errors. See `compute_tail_probability`."""
    return compute_upper_quantile(df, compute_tail_probability(level, df, *path_lengths))


def _compute_t_quantile_vjp(
    chunk: Chunk, cotangent: Array, level: float, **inputs: Array
) -> dict[str, Array]:
    """Use central differences, since SciPy has no derivative by the degrees of freedom."""
    xp = chunk.engine.xp
    gradients: dict[str, Array] = {}
    host_inputs = {name: to_host(inputs[name]) for name in ("df", "path_length") if name in inputs}
    for name, value in host_inputs.items():
        low_t, high_t = (
            compute_critical_value(level, *{**host_inputs, name: value * (1.0 + step)}.values())
            for step in (-DIFFERENCE_STEP, DIFFERENCE_STEP)
        )
        derivative = chunk.to_floats((high_t - low_t) / (2.0 * DIFFERENCE_STEP * value))
        gradients[name] = xp.where(xp.isfinite(derivative), derivative * cotangent, 0.0)
    return gradients


@declare_statistic(
    "t_quantile",
    PER_SERIES,
    inputs=("df", "path_length"),
    parameters={"level": float},
    vjp=_compute_t_quantile_vjp,
    calls_scipy=True,
    reads_series=False,
    is_matrix_only=True,
)
def compute_t_quantile(
    chunk: Chunk, level: float, df: Array, path_length: Array | None = None
) -> Array:
    """Return each series' critical value. `df` and `path_length` are (B, 1)."""
    path_lengths = () if path_length is None else (to_host(path_length),)
    alpha = compute_tail_probability(level, host_df := to_host(df), *path_lengths)
    # SciPy's time for each series is negligible on a CPU, but equals that of a whole band on a GPU.
    find_quantile = interpolate_upper_quantile if chunk.engine.is_async else compute_upper_quantile
    return chunk.to_floats(find_quantile(host_df, alpha))


def scale_nan_safe(array: Array, scale: Array | float) -> Array:
    """Return `scale` times `array`, whose NaN do not reach the gradient of `scale`."""
    with use_device_of(array):
        return apply_nan_safe(lambda values: scale * values, array)


def compute_bounds(
    curve: Array, stderr: Array, lower_t: Array, upper_t: Array, sigma: Array | None = None
) -> tuple[Array, Array]:
    """Return `curve` plus `lower_t` and `upper_t` times `stderr`, with the noise `sigma` added."""
    xp = get_namespace(stderr)
    with use_device_of(curve):
        if sigma is not None:
            stderr = apply_nan_safe(lambda values: xp.hypot(values, sigma), stderr)
        lower, upper = (
            apply_nan_safe(partial(compute_bound, curve, t), stderr) for t in (lower_t, upper_t)
        )
    return lower, upper


def widen_to_curve(lower: Array, upper: Array, curve: Array, mask: Array) -> tuple[Array, Array]:
    """Return the band that also contains `curve`, and NaN in the rows where `mask` is 0."""
    xp = get_namespace(curve)
    with use_device_of(curve):
        bounds = widen_bounds(lower, upper, curve, mask)
        # A formula computes a single value in float64, whatever its dtype.
        lower, upper = (xp.astype(bound, lower.dtype, copy=False) for bound in bounds)
    return lower, upper
