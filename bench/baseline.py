"""A naive LOWESS implementation, the baseline of the GPU benchmark."""

import numpy as np


def compute_naive_lowess(xp, y, x, frac, it=3):
    """Return LOWESS computed from dense N×N matrices, which are sorted to find each radius.

    `y` has shape (B, N), and `x` has shape (N,) or (B, N). With offset d = x - target, s_p = Σ K w
    d^p and m_p = Σ K w y d^p, the fit is (s2 m0 - s1 m1) / (s0 s2 - s1²).
    """
    observed = xp.isfinite(y)
    y, w = xp.where(observed, y, 0), observed.astype(y.dtype)
    offset = x[..., None, :] - x[..., :, None]
    distance = (
        abs(offset) if observed.all() else xp.where(observed[:, None, :], abs(offset), np.inf)
    )
    neighbors = (frac * observed.sum(axis=1) + 1e-10).astype(int)
    neighbors = neighbors[: len(distance) if distance.ndim > 2 else 1]
    sorted_distance = xp.sort(distance.reshape(len(neighbors), *distance.shape[-2:]), axis=-1)
    radius = xp.take_along_axis(sorted_distance, neighbors[:, None, None] - 1, axis=-1)
    kernel = (1 - xp.minimum(distance / radius, 1) ** 3) ** 3
    matrices = [kernel, kernel * offset, kernel * offset**2]

    def multiply(matrix, vectors):
        return (
            vectors @ matrix[0].T if len(matrix) == 1 else (matrix @ vectors[:, :, None])[:, :, 0]
        )

    for _ in range(it + 1):
        s0, s1, s2 = (multiply(matrix, w) for matrix in matrices)
        m0, m1 = (multiply(matrix, w * y) for matrix in matrices[:2])
        fit = (s2 * m0 - s1 * m1) / (s0 * s2 - s1 * s1)
        abs_residual = xp.where(observed, abs(y - fit), np.nan)
        scale = xp.nanmedian(abs_residual, axis=1, keepdims=True)
        w = xp.where(observed, (1 - xp.minimum(abs_residual / (6 * scale), 1) ** 2) ** 2, 0)
    return xp.where(observed, fit, np.nan)
