"""Splitting the axes of an array into chunks that are contiguous in C order."""

import itertools
import math

from .arrays import ceil_div

ChunkSlices = tuple[slice, ...]  # one for each axis that is split


def split_into_chunks(shape: tuple[int, ...], max_size: int) -> list[ChunkSlices]:
    """Return chunks of at most `max_size` items that cover the axes `shape`."""
    if math.prod(shape) <= max_size:
        return [tuple(slice(0, length) for length in shape)]
    axis_slices: list[list[slice]] = []
    for length in reversed(shape):
        step = ceil_div(length, ceil_div(length, max(max_size, 1)))
        axis_slices.insert(0, [slice(i, min(i + step, length)) for i in range(0, length, step)])
        max_size //= length
    return list(itertools.product(*axis_slices))
