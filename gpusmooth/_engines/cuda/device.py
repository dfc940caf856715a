"""A CUDA device through CuPy: its properties, streams and memory, and transfers to and from it."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Iterator, Sequence

import array_api_compat as compat
import numpy as np

from ..._lib.typing import Array, Operand
from . import support

STREAM_COUNT = 4  # chunks of host data in flight, so that transfers overlap with kernels
MAX_UPLOAD_BYTES_UNDER_LOCK = 2**16  # copied in less time than a switch of threads takes
MIN_PROBE_BYTES = 2**20  # `get_available_bytes` does not retry with a smaller allocation


@functools.cache
def get_cuda_unavailable_reason() -> str | None:
    """Return the reason and the remedy if no GPU can be used, and otherwise None."""
    return support.get_runtime_error() or support.get_nvrtc_error()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=get_cuda_unavailable_reason.cache_clear)


class _ThreadState(threading.local):
    holds_launch_lock = False
    copy_thread_count = 1  # threads that copy this thread's transfers to and from pinned memory


class CudaDevice:
    def __init__(self, device_id: int) -> None:
        import array_api_compat.cupy
        import cupy

        from . import pinned, transfers

        if architecture_error := support.get_architecture_error(device_id):
            raise support.UnsupportedDeviceError(f"{architecture_error}.")
        self.cupy, self.xp = cupy, array_api_compat.cupy
        self._pinned, self._transfers = pinned, transfers
        self.device = cupy.cuda.Device(device_id)
        self._launch_lock, self._thread_state = threading.Lock(), _ThreadState()
        self._get_total_bytes = cupy.memoize()(lambda: self.device.mem_info[1])
        # CuPy pools memory by stream, so the same few streams serve every call.
        self._stream_pool: queue.LifoQueue[Operand] = queue.LifoQueue()
        with self.make_current():
            for _ in range(STREAM_COUNT):
                self._stream_pool.put(cupy.cuda.Stream(non_blocking=True))

    @property
    def name(self) -> str:
        return self.cupy.cuda.runtime.getDeviceProperties(self.device.id)["name"].decode()

    @property
    def multiprocessor_count(self) -> int:
        return self.device.attributes["MultiProcessorCount"]

    @property
    def max_shared_bytes(self) -> int:
        """The shared memory that a block can have, if its kernel has no static shared memory."""
        return self.device.attributes["MaxSharedMemoryPerBlockOptin"]

    @property
    def float64_slowdown(self) -> int:
        """The throughput of float32 relative to float64: 2 on an H100, and 64 on most GPUs."""
        return self.device.attributes["SingleToDoublePrecisionPerfRatio"]

    @property
    def total_bytes(self) -> int:
        return self._get_total_bytes()

    def make_current(self) -> contextlib.AbstractContextManager[object]:
        """Return a context in which CuPy uses this device, on the caller's stream."""
        return self.cupy.cuda.Device(self.device.id)

    @contextlib.contextmanager
    def use_copy_threads(self, thread_count: int) -> Iterator[None]:
        """Split the host's copies for the calling thread's transfers among `thread_count`."""
        self._thread_state.copy_thread_count = thread_count
        try:
            yield
        finally:
            self._thread_state.copy_thread_count = 1

    @contextlib.contextmanager
    def acquire_stream(self) -> Iterator[None]:
        """Make this device and a pooled stream current. Blocks while all streams are in use."""
        stream = self._stream_pool.get()
        try:
            with self.make_current(), stream:
                yield
        finally:
            self._stream_pool.put(stream)

    @contextlib.contextmanager
    def hold_launch_lock(self) -> Iterator[None]:
        """Serialize launches, so that the threads do not each compile CuPy's kernels."""
        with self._launch_lock:
            self._thread_state.holds_launch_lock = True
            try:
                yield
            finally:
                self._thread_state.holds_launch_lock = False

    @contextlib.contextmanager
    def _release_launch_lock(self) -> Iterator[None]:
        """Release the lock, if this thread holds it, during a transfer or a synchronization."""
        if not self._thread_state.holds_launch_lock:
            yield
            return
        self._launch_lock.release()
        try:
            yield
        finally:
            self._launch_lock.acquire()

    def synchronize_stream(self) -> None:
        """Wait for the work on this device's current stream."""
        with self.make_current(), self._release_launch_lock():
            self.cupy.cuda.get_current_stream().synchronize()

    def get_available_bytes(self, requested_bytes: int) -> int:
        """Return how much of `requested_bytes` the current allocator can provide.

        The driver reports the pool of another allocator, such as RMM's, as used memory. CuPy has no
        query for such a pool, so it is probed with allocations of decreasing size.
        """
        cuda, pool = self.cupy.cuda, self.cupy.get_default_memory_pool()
        with self.make_current():
            free_bytes, limit = self.device.mem_info[0] + pool.free_bytes(), pool.get_limit()
            free_bytes = max(0, min(free_bytes, limit - pool.used_bytes()) if limit else free_bytes)
            while requested_bytes > free_bytes and cuda.get_allocator() != pool.malloc:
                try:
                    cuda.alloc(requested_bytes)
                    return requested_bytes
                except Exception as error:
                    if not support.is_out_of_memory(error):
                        raise
                if requested_bytes < 2 * MIN_PROBE_BYTES:
                    break
                requested_bytes //= 2
        return int(min(free_bytes, requested_bytes))

    def upload(self, array: np.ndarray) -> Array:
        """Copy `array` to the GPU on the current stream. The copy has the same order of strides."""
        if array.nbytes <= MAX_UPLOAD_BYTES_UNDER_LOCK:
            return self._transfers.upload_array(array, 1)
        with self._release_launch_lock():
            return self._transfers.upload_array(array, self._thread_state.copy_thread_count)

    def download(self, array: Array) -> np.ndarray:
        """Copy a small `array` to the host, which synchronizes with the current stream."""
        contiguous_array = self.cupy.ascontiguousarray(array)
        with self._release_launch_lock():
            return contiguous_array.get(out=self._pinned.allocate_pinned(array.shape, array.dtype))

    def download_into(self, arrays: Sequence[Array], targets: Sequence[np.ndarray]) -> None:
        """Copy each of `arrays` to its target, which has the same size and any layout and dtype."""
        pairs = zip(arrays, targets, strict=True)
        downloads = [self._transfers.prepare_download(*pair) for pair in pairs if pair[1].size]
        with self._release_launch_lock():
            self._transfers.run_downloads(downloads, self._thread_state.copy_thread_count)


_device_cache_lock = threading.Lock()  # keeps concurrent threads from each creating a CudaDevice
_devices: dict[int, CudaDevice] = {}


def get_cuda_device(array: Array | None = None) -> CudaDevice:
    """Return the device that holds the CuPy `array`, or the current device."""
    import cupy

    device_id = cupy.cuda.runtime.getDevice() if array is None else compat.device(array).id
    if device_id not in _devices:
        with _device_cache_lock:
            if device_id not in _devices:
                _devices[device_id] = CudaDevice(device_id)
    return _devices[device_id]
