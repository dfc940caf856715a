"""A slow extended-precision LOWESS for one series, which shares no code with the package.

It follows docs/method.md step by step, and solves each window by Householder reflections. All
arrays are 1-D.
"""

import numpy as np

EXTENDED_DTYPE = np.longdouble
SUPPORT_EDGE = 1 - 1e-9
KERNEL_POWERS = {"tricube": (3, 3), "epanechnikov": (2, 1), "biweight": (2, 2)}


def compute_kernel_weights(distance, radius, kernel, has_fixed_bandwidth):
    if radius == 0:
        return (distance == 0).astype(EXTENDED_DTYPE)
    scaled_distance = distance / radius
    if kernel == "gaussian":
        return np.exp(-scaled_distance * scaled_distance / 2) * (scaled_distance < 9)
    inner_power, outer_power = KERNEL_POWERS[kernel]
    if not has_fixed_bandwidth and scaled_distance.min() >= SUPPORT_EDGE:
        return (scaled_distance * SUPPORT_EDGE <= 1).astype(EXTENDED_DTYPE)
    weights = (1 - np.minimum(scaled_distance, 1) ** inner_power) ** outer_power
    return weights * (scaled_distance < SUPPORT_EDGE)


def fit_polynomial(u, y, w, degree):
    """Return the coefficients of a polynomial in `u` fitted to `y` with weights `w`, and a margin.

    The margin is the smallest ratio, at least 1, between a pivot and the rank threshold.
    """
    order = np.argsort(-w)[: np.count_nonzero(w)]  # largest weight first, for stability
    u, y, sqrt_w = (u[order], y[order], np.sqrt(w[order]))
    augmented = np.column_stack([u**power for power in range(degree + 1)] + [y]) * sqrt_w[:, None]
    norms, rank, margin = (augmented**2).sum(axis=0), 0, np.inf
    for power in range(degree + 1):
        reflector = augmented[power:, power].copy()
        pivot = reflector @ reflector
        if pivot > 0:
            relative_pivot = pivot / norms[power] / 1e-10
            margin = min(margin, max(relative_pivot, 1 / relative_pivot))
        if pivot <= 1e-10 * norms[power]:
            break
        reflector[0] += np.copysign(np.sqrt(pivot), reflector[0])
        projection = 2 * (reflector @ augmented[power:]) / (reflector @ reflector)
        augmented[power:] -= np.outer(reflector, projection)
        rank += 1
    beta = np.zeros(3, EXTENDED_DTYPE)
    for power in reversed(range(rank)):
        row = augmented[power]
        beta[power] = (row[-1] - row[power + 1 : rank] @ beta[power + 1 : rank]) / row[power]
    return beta, margin


def compute_window(x, target, neighbor_count, bandwidth, kernel, side, radius_factor):
    """Return the kernel weight of each point for `target`, and the window radius."""
    usable = x <= target if side == "left" else np.ones(x.size, bool)
    distance, weights = abs(x - target)[usable], np.zeros(x.size, EXTENDED_DTYPE)
    if not distance.size:
        return weights, 0
    radius = bandwidth or np.sort(distance)[:neighbor_count][-1] * radius_factor
    weights[usable] = compute_kernel_weights(distance, radius, kernel, bandwidth)
    return weights, radius


def is_within_max_gap(x, target, max_gap, side):
    left_distance = np.min(target - x[x <= target], initial=np.inf)
    right_distance = np.min(x[x > target] - target, initial=np.inf)
    if side == "left" or left_distance == 0:
        return left_distance * SUPPORT_EDGE <= max_gap
    gap = left_distance + right_distance
    return (gap if gap < np.inf else min(left_distance, right_distance)) * SUPPORT_EDGE <= max_gap


def compute_y_scale(y):
    """Return the interquartile range of the finite values of `y`, or their range if that is 0."""
    y = np.sort(y[np.isfinite(y)])
    if not y.size:
        return 0.0
    quartile_index = y.size // 4
    lower, upper = y[quartile_index], y[-1 - quartile_index]
    return upper - lower if upper > lower else y[-1] - y[0]


def smooth(
    y, x=None, frac=2 / 3, neighbors=None, bandwidth=None, it=3, degree=1, kernel="tricube",
    weights=None, at=None, derivative=0, period=None, side="both", max_gap=None, details=None,
):  # fmt: skip
    """Return the LOWESS of one series. With `side="left"`, only `it=0` is supported.

    If `details` is a dict, it receives the final robustness weights under "robustness" and the
    minimum margin of `fit_polynomial` under "margin".
    """
    y = np.array(y, EXTENDED_DTYPE)
    x = np.arange(y.size, dtype=EXTENDED_DTYPE) if x is None else np.array(x, EXTENDED_DTYPE)
    prior_weights = np.ones_like(y) if weights is None else np.array(weights, EXTENDED_DTYPE)
    active_mask = np.isfinite(x) & np.isfinite(y) & np.isfinite(prior_weights)
    output_x = np.where(active_mask, x, np.nan) if at is None else np.array(at, EXTENDED_DTYPE)
    has_zero_weights = (prior_weights[active_mask] == 0).any()
    active_mask &= prior_weights > 0
    x, y, prior_weights = x[active_mask], y[active_mask], prior_weights[active_mask]
    details = {} if details is None else details
    details["margin"] = np.inf
    if not (prior_weights > 0).any():
        return np.full(output_x.size, np.nan)
    neighbor_count = neighbors or int(frac * y.size + 1e-10)
    neighbor_count = min(max(neighbor_count, 2), y.size * (2 if period else 1))
    radius_factor = 1 if period else max(frac, 1) ** 0.5
    copy_count, extended_x = 1, x
    if period:
        x, output_x = x % period, output_x % period
        bandwidth = bandwidth and min(bandwidth, period)
        copy_count, extended_x = 3, np.concatenate([x - period, x, x + period])
    y_median = np.median(y[prior_weights > 0])
    residual_tolerance = 1e-10 * compute_y_scale(y[prior_weights > 0])

    def run_pass(targets, w, output, order):
        """Write derivative `order` of the fit to `output`, skipping empty windows."""
        for i, target in enumerate(targets):
            if np.isfinite(target):
                window_weights, radius = compute_window(
                    extended_x, target, neighbor_count, bandwidth, kernel, side, radius_factor
                )
                window_weights = window_weights * np.tile(w, copy_count)
                if window_weights.any():
                    u = (extended_x - target) / radius if radius else 0 * extended_x
                    beta, margin = fit_polynomial(
                        u, np.tile(y - y_median, copy_count), window_weights, degree
                    )
                    details["margin"] = min(details["margin"], margin)
                    output[i] = beta[order] * max(order, 1) / (radius or 1) ** order

    fit = np.full(y.size, np.nan, EXTENDED_DTYPE)
    result = np.full(output_x.size, np.nan, EXTENDED_DTYPE)
    robustness, scale = np.ones_like(y), np.inf
    for remaining in range(it, -1, -1):
        run_pass(output_x, prior_weights * robustness, result, derivative)
        if not remaining:
            break
        if at is None and not derivative and not has_zero_weights:
            fit = result[active_mask]
        else:
            run_pass(x, prior_weights * robustness, fit, 0)
        abs_residuals = abs(y - y_median - fit)
        scale_sample = abs_residuals[prior_weights > 0]
        if np.median(scale_sample) <= residual_tolerance:
            scale_sample = scale_sample[scale_sample > residual_tolerance]
            if not scale_sample.size or np.median(scale_sample) >= scale:
                break
        scale = np.median(scale_sample)
        cutoff = 6 * scale
        robustness = np.where(abs_residuals < cutoff, (1 - (abs_residuals / cutoff) ** 2) ** 2, 0)
    if max_gap:
        active_x = extended_x[np.tile(prior_weights > 0, copy_count)]
        in_gap = [not is_within_max_gap(active_x, target, max_gap, side) for target in output_x]
        result[in_gap] = np.nan
    details["robustness"] = robustness.astype(float)
    return (result if derivative else result + y_median).astype(float)
