"""STL with missing values and weights, one window at a time, as docs/seasons.md defines it."""

import math

import numpy as np


def compute_loess(y, observed, weights, window, halo_width=0):
    """Return the loess of `y` at the indices from -halo_width to len(y) - 1 + halo_width."""
    (x,), point_count = np.nonzero(observed), len(y)
    output_x = np.arange(-halo_width, point_count + halo_width)
    if not len(x):
        return np.full(len(output_x), np.nan)
    horizon = int(len(x) >= min(window, point_count)) if halo_width else window // 2
    ends = max(x[0] - horizon, output_x[0]), min(x[-1] + horizon, output_x[-1])
    fits = {}
    for target in [*x, *(end for end in ends if end not in x)]:
        distance = abs(x - target)
        radius = np.sort(distance)[:window][-1] + max(window - len(x), 0) // 2
        kernel_weights = weights[x] * np.clip(1 - (distance / radius) ** 3, 0, None) ** 3
        if not kernel_weights.any():
            fits[target] = y[target] if target in x else fits[np.clip(target, x[0], x[-1])]
            continue
        center = kernel_weights @ x / kernel_weights.sum()
        kernel_weights = kernel_weights / kernel_weights.sum()
        if math.sqrt(variance := kernel_weights @ (x - center) ** 2) > 0.001 * (point_count - 1):
            kernel_weights = kernel_weights * (1 + (target - center) * (x - center) / variance)
        fits[target] = kernel_weights @ y[x]
    return np.interp(output_x, sorted(fits), [fits[target] for target in sorted(fits)])


def compute_stl(y, period, prior=None, inner=5, outer=0):
    """Return (trend, seasonal) for the 1-D series `y`, with optional weights `prior`."""
    point_count, prior = len(y), np.ones(len(y)) if prior is None else prior
    observed = np.isfinite(y) & (prior > 0)
    trend = np.zeros(point_count)
    robustness_weights = np.ones(point_count)
    counts = np.array([observed[phase_index::period].sum() for phase_index in range(period)])
    is_rare = counts < min(7, counts.max() / 3)
    if not observed.all():
        (x,) = np.nonzero(observed)
        design = np.column_stack([x, x[:, None] % period == np.arange(period)])
        trend = np.linalg.lstsq(design, y[x])[0][0] * np.arange(point_count)
    for remaining in range(outer, -1, -1):
        weights = prior * robustness_weights
        for _ in range(inner):
            cycles = np.empty(point_count + 2 * period)
            for phase_index in range(period):
                phase = slice(phase_index, None, period)
                cycles[phase] = compute_loess(
                    (y - trend)[phase], observed[phase], weights[phase], 7, 1
                )
                if is_rare[phase_index] and (
                    is_rare[phase_index - 1] or is_rare[(phase_index + 1) % period]
                ):
                    cycles[phase] = np.nan
            (finite_indices,) = np.nonzero(np.isfinite(cycles))
            low_pass = cycles = np.interp(
                np.arange(len(cycles)), finite_indices, cycles[finite_indices]
            )
            for length in (period, period, 3):
                low_pass = np.convolve(low_pass, np.ones(length) / length, "valid")
            low_pass = compute_loess(
                low_pass, np.ones(point_count, bool), np.ones(point_count), (period + 1) | 1
            )
            season = cycles[period:-period] - low_pass
            trend = compute_loess(
                y - season, observed, weights, math.ceil(1.5 * period / (1 - 1.5 / 7)) | 1
            )
        if remaining:
            abs_residuals = abs(y - season - trend)
            scaled_residuals = abs_residuals / (6 * np.median(abs_residuals[observed]))
            robustness_weights = np.where(
                scaled_residuals <= 0.001,
                1,
                np.where(scaled_residuals <= 0.999, (1 - scaled_residuals**2) ** 2, 0),
            )
    return trend, season
