"""Point sets for surfaces, and a reference fit by least squares."""

import itertools

import numpy as np

from support.reference import compute_kernel_weights


def compute_reference_surface(y, x, at, weights, degree=1, kernel="tricube", **span):
    """Return the unnormalized surface of y (N,) over x (N, D) at `at` (M, D), by `lstsq`."""
    observed_mask = np.isfinite(y)
    y, x, w = y[observed_mask], x[observed_mask], weights[observed_mask]
    neighbor_count, values = span.get("neighbors") or int(span.get("frac", 0) * len(y) + 1e-10), []
    for offsets in x - at[:, None, :]:
        distance = np.linalg.norm(offsets, axis=1)
        radius = span.get("bandwidth") or np.sort(distance)[neighbor_count - 1]
        sqrt_weights = np.sqrt(
            w * compute_kernel_weights(distance, radius, kernel, "bandwidth" in span)
        )
        terms = [
            np.prod(offsets[:, list(term)], axis=1) * sqrt_weights
            for power in range(degree + 1)
            for term in itertools.combinations_with_replacement(range(x.shape[1]), power)
        ]
        values.append(
            np.linalg.lstsq(np.transpose(terms).astype(float), y * sqrt_weights.astype(float))[0][0]
        )
    return np.array(values)


def make_points(rng, kind, n, d):
    if kind == "grid":  # whose distances tie
        side = round(n ** (1 / d))
        return rng.permutation(np.indices((side,) * d).reshape(d, -1).T.astype(float))
    if kind == "uniform":
        return rng.random((n, d))
    x = rng.standard_normal((n, d))
    if kind == "clusters":  # between which the radius jumps
        x = x * rng.choice([0.01, 1], (n, 1)) + 30 * rng.integers(0, 3, (n, 1))
    return x
