"""Transfers between NumPy arrays and a GPU on the current stream, through pinned buffers.

An array moves in its own memory order, because the GPU transposes far faster than the host. A large
one moves in segments, so that the bus transfers one while the host copies the next. That copy is
split among threads, since one thread reaches only a fraction of the bus's bandwidth.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cupy
import numpy as np

from ..._lib.slicing import ChunkSlices, split_into_chunks
from ..._lib.threads import ThreadPool
from ..._lib.typing import Operand
from .. import tuning
from .pinned import allocate_pinned

_copy_pool = ThreadPool("gpusmooth-copy")


class Download(NamedTuple):
    """A C-contiguous device array, and the host array of the same shape that receives it."""

    source: Operand
    target: np.ndarray


def _get_axis_order(array: np.ndarray) -> list[int]:
    """Return the axes of `array` by decreasing stride, after those that are broadcast."""
    if array.flags.c_contiguous:
        return list(range(array.ndim))
    return sorted(range(array.ndim), key=lambda axis: -(abs(array.strides[axis]) or np.inf))


def _split_by_bytes(array: Operand, max_bytes: int) -> list[ChunkSlices]:
    return split_into_chunks(array.shape, max_bytes // array.itemsize)


def _copy_in_threads(source: np.ndarray, target: np.ndarray, thread_count: int) -> None:
    """Assign `source` to `target`, whose dtype may be narrower."""

    def copy_block(slices: ChunkSlices) -> None:
        with np.errstate(all="ignore"):
            target[slices] = source[slices]

    if thread_count == 1 or source.nbytes <= tuning.COPY_BLOCK_BYTES:
        copy_block(())
        return
    _copy_pool.grow_to(thread_count)
    list(_copy_pool.map(copy_block, _split_by_bytes(source, tuning.COPY_BLOCK_BYTES), thread_count))


def _copy_to_pinned(source: np.ndarray, thread_count: int) -> np.ndarray | None:
    """Return a pinned copy of `source`, or None if no pinned memory is available."""
    buffer = allocate_pinned(source.shape, source.dtype)
    if buffer is not None:
        _copy_in_threads(source, buffer, thread_count)
    return buffer


def _upload_segments(source: np.ndarray, thread_count: int) -> Operand:
    """Upload `source` one segment at a time, and wait for the last."""
    target, stream = cupy.empty(source.shape, source.dtype), cupy.cuda.get_current_stream()
    try:
        for slices in _split_by_bytes(source, tuning.TRANSFER_SEGMENT_BYTES):
            next_buffer = _copy_to_pinned(source[slices], thread_count)
            stream.synchronize()  # the previous buffer may be released only after its transfer
            buffer = np.asarray(source[slices], order="C") if next_buffer is None else next_buffer
            target[slices].set(buffer, stream)
    finally:
        stream.synchronize()
    return target


def upload_array(array: np.ndarray, thread_count: int) -> Operand:
    """Return a copy of `array` on the GPU, with the same order of strides."""
    order = _get_axis_order(array)
    source, buffer = array.transpose(order), None
    if array.nbytes <= tuning.TRANSFER_SEGMENT_BYTES:
        buffer = _copy_to_pinned(source, thread_count)
    # `asarray` is asynchronous, and keeps a pinned buffer alive until its transfer has ended. It
    # would stage a pageable array in CuPy's unbounded pinned pool.
    target = _upload_segments(source, thread_count) if buffer is None else cupy.asarray(buffer)
    return target.transpose(sorted(range(array.ndim), key=order.__getitem__))


def prepare_download(source: Operand, target: np.ndarray) -> Download:
    """Rearrange `source`, which has the size of `target`, into the memory order of `target`."""
    order = _get_axis_order(target)
    source = source.reshape(target.shape).transpose(order)
    return Download(cupy.ascontiguousarray(source), target.transpose(order))


def _group_segments(downloads: Sequence[Download]) -> Iterator[list[Download]]:
    """Yield the segments of `downloads`, in groups that each take one synchronization."""
    group: list[Download] = []
    for source, target in downloads:
        for slices in _split_by_bytes(source, tuning.TRANSFER_SEGMENT_BYTES):
            if 2 * sum(item.source.nbytes for item in group) > tuning.TRANSFER_SEGMENT_BYTES:
                yield group
                group = []
            group.append(Download(source[slices], target[slices]))
    yield group


def run_downloads(downloads: Sequence[Download], thread_count: int) -> None:
    """Copy each source to its target, which synchronizes with the current stream."""
    stream = cupy.cuda.get_current_stream()
    received: list[tuple[np.ndarray, np.ndarray]] = []  # pairs of a buffer and its target
    for group in _group_segments(downloads):
        pending = []
        try:
            for source, target in group:
                buffer = allocate_pinned(source.shape, source.dtype)
                pending.append((source.get(out=buffer, blocking=buffer is None), target))
            while received:
                _copy_in_threads(*received.pop(), thread_count)
        finally:
            stream.synchronize()  # a buffer may be released only after its transfer
        received = pending
    for buffer, target in received:
        _copy_in_threads(buffer, target, thread_count)
