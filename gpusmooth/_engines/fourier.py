"""The discrete Fourier transform of rows in portable array code; see `RowOps.compute_dft`."""

from math import pi

import numpy as np

from .._lib.typing import Array
from .array_factory import ArrayFactory

RADIX = 32  # the size of the dense transforms that a longer one is factored into

ComplexPair = tuple[Array, Array]  # the real and the imaginary part


def _make_twiddles(
    arrays: ArrayFactory, row_count: int, column_count: int, length: int
) -> ComplexPair:
    """Return exp(2πi·j·k / length) for each row j and column k."""
    xp, products = arrays.xp, arrays.arange(row_count).mT * arrays.arange(column_count)
    angles = xp.astype(products % length, arrays.value_dtype) * (2.0 * pi / length)
    return xp.cos(angles), xp.sin(angles)


def _transform_by_matmul(arrays: ArrayFactory, real: Array, imaginary: Array | None) -> ComplexPair:
    """Return the transform of whole rows, by the Cooley-Tukey algorithm in matrix products."""
    xp, (row_count, length) = arrays.xp, real.shape
    radix = min(length, RADIX)
    sub_length = length // radix

    def split_rows(array: Array) -> Array:
        return xp.reshape(xp.reshape(array, (row_count, radix, sub_length)).mT, (-1, radix))

    cos, sin = _make_twiddles(arrays, radix, radix, radix)
    real = split_rows(real)
    a, b = real @ cos, real @ sin
    if imaginary is not None:
        imaginary = split_rows(imaginary)
        a, b = a - imaginary @ sin, b + imaginary @ cos
    if sub_length == 1:
        return a, b
    a, b = (xp.reshape(part, (row_count, sub_length, radix)) for part in (a, b))
    cos, sin = _make_twiddles(arrays, sub_length, radix, length)
    twiddled_parts = a * cos - b * sin, a * sin + b * cos
    parts = (xp.reshape(part.mT, (-1, sub_length)) for part in twiddled_parts)
    a, b = (
        xp.reshape(xp.reshape(part, (row_count, radix, sub_length)).mT, (row_count, length))
        for part in _transform_by_matmul(arrays, *parts)
    )
    return a, b


def compute_padded_dft(arrays: ArrayFactory, values: Array, frequency_count: int) -> ComplexPair:
    """Implement `RowOps.compute_dft` without `xp.fft`, which is an optional extension."""
    xp = arrays.xp
    if xp is np:
        spectrum = xp.fft.fft(values, 2 * values.shape[1])[:, :frequency_count]
        return spectrum.real.copy(), -spectrum.imag
    padded_values = xp.concat([values, xp.zeros_like(values)], axis=1)
    real, imaginary = _transform_by_matmul(arrays, padded_values, None)
    return real[:, :frequency_count], imaginary[:, :frequency_count]
