"""Constants of the equivalent kernel l(u) inside a long, evenly spaced series, by quadrature."""

import functools
from typing import NamedTuple

import numpy as np

from ..._engines.base import get_array_formulas
from ..._engines.formulas.local_fit import PassSpec


class EquivalentKernelConstants(NamedTuple):
    peak: float  # l(0); a point's leverage is this over the point count in one radius
    squared_norm: float  # ∫ l²
    frequencies: tuple[float, ...]  # √(∫ l′² / ∫ l²) of the curve's l and each derivative's
    resmoothing_gains: tuple[float, ...]  # the fraction of each error left by a second pass

    @property
    def absorption_ratio(self) -> float:
        """The fraction of white noise that a fit absorbs, over its mean leverage."""
        return 2.0 - self.squared_norm / self.peak


@functools.cache
def compute_kernel_constants(pass_spec: PassSpec) -> EquivalentKernelConstants:
    u, step = np.linspace(-1, 1, 2001, retstep=True)
    support_radius = pass_spec.constants["SUPPORT_RADIUS"]
    u, step, center = u * support_radius, step * support_radius, len(u) // 2
    powers = np.vander(u, pass_spec.degree + 1, increasing=True)
    weighted_powers = powers.T * get_array_formulas(np, pass_spec).compute_kernel_weight(u)
    kernels = np.linalg.solve(weighted_powers @ powers, weighted_powers) / step
    squared_sums = np.sum(kernels**2, axis=1)
    # A causal kernel's jump to 0 at the target does not count toward its frequency.
    continuous_kernels = kernels[:, : center + 1] if pass_spec.is_causal else kernels
    frequencies = np.sqrt(np.sum(np.diff(continuous_kernels) ** 2, axis=1) / squared_sums) / step
    convolutions = np.stack([np.convolve(kernel, kernels[0], "same") * step for kernel in kernels])
    gains = tuple((np.sum(convolutions * kernels, axis=1) / squared_sums).tolist())
    peak, squared_norm = float(kernels[0, center]), float(squared_sums[0] * step)
    return EquivalentKernelConstants(peak, squared_norm, tuple(frequencies.tolist()), gains)


def compute_product_constants(pass_spec: PassSpec, axis_count: int) -> EquivalentKernelConstants:
    """Return the constants of a product of 1-D kernels, which is close to the radial kernel.

    `resmoothing_gains` is unchanged: most windows of a surface meet its boundary, where less of an
    error is smoothed away.
    """
    kernel = compute_kernel_constants(pass_spec)
    peak, squared_norm = kernel.peak**axis_count, kernel.squared_norm**axis_count
    return kernel._replace(peak=peak, squared_norm=squared_norm)


def compute_relative_radius(pass_spec: PassSpec) -> float:
    """Return the radius at which this kernel smooths like the tricube at radius 1.

    The polynomial kernels share the tricube's support, and count as 1.
    """
    if pass_spec.is_polynomial:
        return 1.0
    tricube_peak = compute_kernel_constants(PassSpec()).peak
    return compute_kernel_constants(PassSpec(pass_spec.kernel)).peak / tricube_peak
