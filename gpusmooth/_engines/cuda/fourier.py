"""The launch that computes the discrete Fourier transform of rows."""

import functools

import numpy as np

from ..._lib.typing import Array, DType
from .. import tuning
from ..fourier import ComplexPair
from .kernels import fourier
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec


@functools.cache
def _make_twiddle_tables(bit_count: int, dtype: DType) -> tuple[np.ndarray, np.ndarray]:
    """Return `twiddles` and `butterfly_twiddles` of `compute_dft_kernel`, on the host."""
    width = 2**bit_count
    angles = np.arange(2 * width) * (np.pi / width)
    twiddles = np.stack([np.cos(angles), np.sin(angles)]).astype(dtype)
    indices = [2 * fourier.reverse_bits(group, bit_count - 1) for group in range(width // 2)]
    return twiddles, twiddles.take(indices, axis=1)


def compute_dft_in_shared_memory(
    launcher: CudaLauncher, values: Array, frequency_count: int
) -> ComplexPair | None:
    """Implement `RowOps.compute_dft`, or return None if a row exceeds shared memory."""
    gpu, (row_count, width), dtype = launcher.gpu, values.shape, values.dtype
    shared_bytes = 2 * fourier.get_padded_index(width) * dtype.itemsize
    if width < 2 or shared_bytes > gpu.max_shared_bytes:
        return None
    bit_count = width.bit_length() - 1
    twiddles, butterfly_twiddles = map(gpu.upload, _make_twiddle_tables(bit_count, dtype))
    real, imaginary = (gpu.xp.empty((row_count, frequency_count), dtype=dtype) for _ in range(2))
    launcher.launch_grid(
        ModuleSpec(("compute_dft_kernel",), dtype.name, source_modules=(fourier,)),
        "compute_dft_kernel",
        (row_count, min(max(width // 2, WARP_SIZE), tuning.MAX_DFT_BLOCK_SIZE), shared_bytes),
        values=values,
        bit_count=bit_count,
        twiddles=twiddles,
        butterfly_twiddles=butterfly_twiddles,
        real_parts=real,
        imaginary_parts=imaginary,
    )
    return real, imaginary
