"""Taking a chunk of a batch by slicing its batch axes, so that no full array is reshaped."""

import math

import numpy as np

from .._lib.arrays import get_namespace
from .._lib.slicing import ChunkSlices
from .._lib.typing import Array


def get_chunk_shape(slices: ChunkSlices) -> tuple[int, ...]:
    return tuple(axis_slice.stop - axis_slice.start for axis_slice in slices)


def slice_chunk(array: Array, slices: ChunkSlices) -> Array:
    """Return the chunk of `array`, (..., width), as (B, width), or (1, width) if it is shared."""
    if array.ndim == 2 and array.shape[0] in (1, *get_chunk_shape(slices)):
        return array  # it is shared, or the chunk is the whole batch
    width, xp = array.shape[-1], get_namespace(array)
    if math.prod(array.shape[:-1]) == 1:
        is_numpy = isinstance(array, np.ndarray)  # the method is faster than `np.reshape`
        return array.reshape(1, width) if is_numpy else xp.reshape(array, (1, width))  # type: ignore[attr-defined]
    index = [s if n > 1 else slice(None) for s, n in zip(slices, array.shape, strict=False)]
    array, shape = array[(*index, ...)], (*get_chunk_shape(slices), width)
    if tuple(array.shape) != shape and np.ma.isMaskedArray(array):  # `broadcast_to` drops a mask
        array = array[np.ix_(*(np.arange(n) % m for n, m in zip(shape, array.shape, strict=True)))]
    elif tuple(array.shape) != shape:
        array = xp.broadcast_to(array, shape)
    return xp.reshape(array, (-1, width))
