"""Streaming a batch of NumPy arrays through a GPU, with several chunks in flight."""

import math
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import numpy as np

from .._engines.cuda.device import STREAM_COUNT
from .._inputs.batch import BatchArrays
from .._lib.slicing import ChunkSlices
from .._lib.threads import ThreadPool
from .._lib.typing import Array
from .chunking import get_chunk_shape, slice_chunk
from .cuda import CudaChunkRunner
from .plan import ExecutionPlan, count_copy_threads
from .statistic import ChunkEvaluator

T = TypeVar("T")
SeriesIndices = tuple[np.ndarray, ...]  # one array for each batch axis

_stream_threads = ThreadPool("gpusmooth-stream")
# Each concurrent call gets its own threads, so that it does not wait for a call on another GPU.
_active_batches: "weakref.WeakSet[StreamedBatch]" = weakref.WeakSet()


def _is_shared_row(array: Any) -> bool:
    """Return whether `array` is one row for all series, and needs no conversion on the host."""
    is_unmasked_float64 = type(array) is np.ndarray and array.dtype == np.float64
    return is_unmasked_float64 and 1 < array.size == array.shape[-1]


def _gather_series(array: Array, indices: SeriesIndices) -> Array:
    """Return the rows of `array` at `indices`, (B, width), or (1, width) if it is shared."""
    if math.prod(array.shape[:-1]) == 1:
        return slice_chunk(array, ())
    return array[tuple(index % length for index, length in zip(indices, array.shape, strict=False))]


class StreamedBatch:
    """Computes the NumPy arrays `out`, each (*batch.shape, width), on the streams of a GPU.

    The series that the chunks flag are recomputed together at the end, because a second attempt
    takes many launches however few rows it has.
    """

    def __init__(self, evaluator: ChunkEvaluator, plan: ExecutionPlan, out: Sequence[Any]) -> None:
        batch, self._runner = evaluator.batch, CudaChunkRunner(evaluator, plan)
        self._arrays, self._out, self._gpu = batch.arrays, out, self._runner.gpu
        self._thread_count, self._cancellation = plan.thread_count, plan.engine.cancellation
        self._copy_thread_count = count_copy_threads(batch.execution)
        # `using_allocator` is thread-local, so the pool's threads do not inherit the caller's.
        self._allocator = self._gpu.cupy.cuda.get_allocator()
        self._retry_mask = np.zeros((*batch.shape, 1), bool)
        _active_batches.add(self)

    def _map_on_streams(self, function: Callable[[T], None], items: Sequence[T]) -> Generator[T]:
        """Yield each of `items` once `function` has run on it, in a thread that has a stream."""
        gpu, cancellation = self._gpu, self._cancellation

        def run_on_stream(item: T) -> None:
            with (
                gpu.cupy.cuda.using_allocator(self._allocator),
                gpu.acquire_stream(),
                gpu.use_copy_threads(self._copy_thread_count),
                gpu.hold_launch_lock(),
                np.errstate(all="ignore"),
            ):
                cancellation.raise_if_cancelled()
                function(item)

        _stream_threads.grow_to(STREAM_COUNT * len(_active_batches))
        return _stream_threads.map(run_on_stream, items, self._thread_count, cancellation.cancel)

    def _upload_shared_rows(self, arrays: BatchArrays) -> None:
        def upload_if_shared(array: Any) -> Array:
            return self._gpu.upload(array) if _is_shared_row(array) else array

        self._arrays = arrays.map(upload_if_shared)
        self._gpu.synchronize_stream()  # the other streams read them too

    def _run_chunk(self, slices: ChunkSlices) -> None:
        rows = self._arrays.map(lambda array: slice_chunk(array, slices))
        results, device_mask = self._runner.run_attempt(rows, is_first=True)
        mask = np.empty(device_mask.shape, bool)
        self._gpu.download_into([device_mask, *results], [mask, *(a[slices] for a in self._out)])
        if mask.any():
            row_mask = np.broadcast_to(mask, (len(rows.y), 1))
            self._retry_mask[slices] = row_mask.reshape(*get_chunk_shape(slices), 1)

    def _retry_series(self, indices: SeriesIndices) -> None:
        rows = self._arrays.map(lambda array: _gather_series(array, indices))
        results = self._runner.run_attempt(rows, is_first=False).results
        host_results = [np.empty(result.shape, result.dtype) for result in results]
        self._gpu.download_into(results, host_results)
        for array, host_result in zip(self._out, host_results, strict=True):
            array[indices] = host_result

    def process_chunks(self, chunks: Sequence[ChunkSlices]) -> Generator[ChunkSlices]:
        """Yield each of `chunks` after its first attempt, and then recompute the flagged series."""
        if len(chunks) > 1 and any(map(_is_shared_row, self._arrays.flatten())):
            list(self._map_on_streams(self._upload_shared_rows, [self._arrays]))
        yield from self._map_on_streams(self._run_chunk, chunks)
        *indices, column_indices = np.nonzero(self._retry_mask)
        step = self._runner.plan.chunk_rows
        starts = range(0, len(column_indices), step)
        groups = [tuple(index[start : start + step] for index in indices) for start in starts]
        list(self._map_on_streams(self._retry_series, groups))
