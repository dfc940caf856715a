"""Full windows over evenly spaced points of equal weight, on the CPU.

All have the same equivalent kernel, which at degree 0 or 1 is the kernel itself. So their pass is a
convolution, whose cost by FFT does not depend on the window length.
"""

import numpy as np

from ..._engines.formulas.local_fit import compute_kernel_weight
from ..._lib.arrays import ceil_div
from ..._lib.typing import Array


def _find_fast_fft_length(min_length: int) -> int:
    """Return a length from `min_length` on that is a power of two times a few threes and fives."""
    odd_factors = (1, 3, 5, 9, 15, 25, 45)
    return min(factor << (ceil_div(min_length, factor) - 1).bit_length() for factor in odd_factors)


class Convolution:
    """Tricube windows of an odd `window_length`, in rows of `row_length` points."""

    def __init__(self, row_length: int, window_length: int) -> None:
        self.output_columns = slice(window_length - 1, row_length)
        self.fft_length = _find_fast_fft_length(row_length)
        weights = compute_kernel_weight(np.linspace(-1.0, 1.0, window_length))
        self.spectrum = np.fft.rfft(weights / weights.sum(), self.fft_length)

    def smooth(self, y: Array) -> np.ndarray:
        """Return the fits of `y`, (B, row_length), that are at least half a window from an end."""
        spectra = np.fft.rfft(np.asarray(y), self.fft_length)
        spectra *= self.spectrum
        return np.fft.irfft(spectra, self.fft_length)[:, self.output_columns]
