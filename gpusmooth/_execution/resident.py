"""Keeping a batch of NumPy arrays on a GPU, for a result that computes many statistics from it."""

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import array_api_compat as compat
import numpy as np

from .._engines import tuning
from .._engines.cuda import device, support
from .._inputs.batch import Batch
from .._lib.arrays import copy_array
from .._lib.threads import hold_lock
from .._lib.typing import Array
from .plan import count_copy_threads

FLOAT_DTYPE_CHARS = "efd"
CUPY_DTYPE_CHARS = f"?bBhHiIlLqQ{FLOAT_DTYPE_CHARS}"

_reservation_lock = threading.Lock()
_resident_batches: "weakref.WeakSet[ResidentBatch]" = weakref.WeakSet()


def _can_upload(array: Any, dtype_chars: str) -> bool:
    """Return whether `array` is unmasked, and has a native dtype among `dtype_chars`."""
    return type(array) is np.ndarray and array.dtype.isnative and array.dtype.char in dtype_chars


def _select_uploads(batch: Batch) -> list[Array] | None:
    """Return the arrays to keep on the GPU, or None if `batch` must be streamed.

    Masks, times and integer x are converted on the host for each statistic, which is cheap only
    for a row that all series share.
    """
    arrays, uploads = batch.arrays, []
    values = [(array, CUPY_DTYPE_CHARS) for array in (arrays.y, arrays.weights)]
    for array, dtype_chars in [*values, *((column, FLOAT_DTYPE_CHARS) for column in arrays.x)]:
        if array is None:
            continue
        if _can_upload(array, dtype_chars):
            uploads.append(array)
        elif array is arrays.y or math.prod(array.shape[:-1]) > 1:
            return None
    return uploads


class ResidentBatch:
    """A copy of a NumPy batch on a GPU. Statistics of `batch` return CuPy arrays."""

    batch: Batch

    def __init__(self, host_batch: Batch) -> None:
        y = host_batch.y
        self._gpu = device.get_cuda_device()
        self._point_count, self._process_id = math.prod(y.shape), os.getpid()
        self._lock = threading.RLock()
        self._thread_count = count_copy_threads(host_batch.execution)
        # A minimal array with y's axis order in memory, as the prototype of the results.
        self._layout_prototype = np.empty_like(
            y, bool, shape=[min(length, 2) for length in y.shape]
        )

    @classmethod
    def from_host(cls, batch: Batch) -> "ResidentBatch | None":
        """Upload a batch with `device="cuda"`. Return None if it is to be streamed instead."""
        if batch.execution.device != "cuda" or not (uploads := _select_uploads(batch)):
            return None
        if 0 in batch.y.shape or device.get_cuda_unavailable_reason():
            return None
        try:
            resident = cls(batch)
            if not resident._reserve_memory():
                return None
            resident._upload_batch(batch, uploads)
        except Exception as error:
            if not support.is_cuda_error(error):
                raise
            return None  # streaming needs less memory, and reports any other error with its remedy
        return resident

    def _reserve_memory(self) -> bool:
        """Count this batch among the resident ones, if the GPU has memory for its statistics."""
        gpu = self._gpu
        with _reservation_lock:
            point_count = sum(
                other._point_count for other in _resident_batches if other._gpu is gpu
            )
            reserved_bytes = (point_count + self._point_count) * tuning.RESIDENT_BYTES_PER_POINT
            if reserved_bytes > tuning.MAX_RESIDENT_MEMORY_FRACTION * gpu.total_bytes:
                return False
            _resident_batches.add(self)
        bytes_per_point = tuning.RESIDENT_BYTES_PER_POINT + tuning.GPU_BYTES_PER_POINT
        required_bytes = self._point_count * bytes_per_point
        return gpu.get_available_bytes(required_bytes) == required_bytes

    def _upload_batch(self, batch: Batch, uploads: list[Array]) -> None:
        def copy_input(array: Any) -> Array:
            is_upload = any(array is upload for upload in uploads)
            return self._gpu.upload(array) if is_upload else copy_array(array)

        with self._gpu.use_copy_threads(self._thread_count):
            self.batch = batch.with_arrays(batch.arrays.map(copy_input))

    @contextlib.contextmanager
    def hold_exclusively(self) -> Iterator[None]:
        """Lock the batch, and wait for the stream at the end, as its next use may be on another."""
        if os.getpid() != self._process_id:
            raise RuntimeError(
                "This Fit has device='cuda', and its data is on the GPU of the parent process. "
                "Pass the Fit to the child process as an argument, which pickles it."
            )
        with hold_lock(self._lock), self._gpu.make_current():
            try:
                yield
            finally:
                self._gpu.synchronize_stream()

    def download_results(self, results: Sequence[Array]) -> list[np.ndarray]:
        """Return `results`, each (*batch.shape, width), as NumPy arrays with y's memory layout."""
        targets = [np.empty_like(self._layout_prototype, r.dtype, shape=r.shape) for r in results]
        with self._gpu.use_copy_threads(self._thread_count):
            self._gpu.download_into(results, targets)
        return targets

    def download_state(self, value: Any) -> Any:
        """Return `value` with NumPy copies of its CuPy arrays, also in dicts and plain tuples."""
        if isinstance(value, dict):
            return {key: self.download_state(item) for key, item in value.items()}
        if type(value) is tuple:
            return tuple(map(self.download_state, value))
        return self.download_results([value])[0] if compat.is_cupy_array(value) else value

    def download_batch(self) -> Batch:
        return self.batch.with_arrays(self.batch.arrays.map(self.download_state))
