"""Read-only device arrays that all calls and streams share, so that a constant costs no launch."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.typing import Array
from .device import CudaDevice

ARENA_BYTES = 2**21
ALIGNMENT_BYTES = 256
MAX_CONSTANT_WIDTH = 2**13  # a wider row would fill the arena too quickly


@dataclass
class CacheEntry:
    array: Array
    upload_event: Any  # None once the upload is known to be complete


class ConstantCache:
    """The constants of one device, which occupy one arena. A full arena is replaced by a new one.

    CuPy's pool would reuse a block while another stream still reads it, so an arena comes from
    `cudaMalloc`. It is freed with its last array, and `cudaFree` waits for all streams.
    """

    def __init__(self, gpu: CudaDevice) -> None:
        self._cupy, self._lock = gpu.cupy, threading.Lock()
        self._arena_type = type("ConstantArena", (gpu.cupy.cuda.Memory,), {})
        self._arena: Any = None
        self._used_bytes = ARENA_BYTES
        self._entries: dict[Hashable, CacheEntry] = {}
        self._host_scalars: dict[int, np.ndarray] = {}  # by the id of an array in `_entries`

    def get_array(self, key: Hashable, build_host_array: Callable[[], np.ndarray]) -> Array:
        """Return the constant for `key`, which is ready for use on the current stream."""
        entry = self._entries.get(key) or self._upload_entry(key, build_host_array())
        if (event := entry.upload_event) is not None:
            if event.done:
                entry.upload_event = None
            else:
                self._cupy.cuda.get_current_stream().wait_event(event)
        return entry.array

    def _upload_entry(self, key: Hashable, host_array: np.ndarray) -> CacheEntry:
        cuda, byte_count = self._cupy.cuda, host_array.nbytes
        with self._lock:
            if key in self._entries:
                return self._entries[key]
            if self._used_bytes + byte_count > ARENA_BYTES:
                self._arena, self._used_bytes = self._arena_type(ARENA_BYTES), 0
                self._host_scalars.clear()
                self._entries.clear()
            pointer = cuda.MemoryPointer(self._arena, self._used_bytes)
            self._used_bytes += ceil_div(byte_count, ALIGNMENT_BYTES) * ALIGNMENT_BYTES
            array = self._cupy.ndarray(host_array.shape, host_array.dtype, pointer)
            # The driver stages pageable memory before it returns, so `host_array` may be freed.
            stream, event = cuda.get_current_stream(), cuda.Event(disable_timing=True)
            pointer.copy_from_host_async(host_array.ctypes.data, byte_count, stream)
            event.record(stream)
            entry = self._entries[key] = CacheEntry(array, event)
            if host_array.size == 1:
                self._host_scalars[id(array)] = host_array
            return entry

    def get_host_scalar(self, array: Array) -> np.ndarray | None:
        """Return the host's copy of `array` if it is a cached (1, 1) constant."""
        return self._host_scalars.get(id(array))

    def is_constant(self, array: Array) -> bool:
        """Return whether `array` is a constant or a view of one."""
        return isinstance(array.data.mem, self._arena_type)  # type: ignore[attr-defined]


_cache_lock = threading.Lock()
_get_cached_constants = functools.cache(ConstantCache)


def get_constant_cache(gpu: CudaDevice) -> ConstantCache:
    with _cache_lock:
        return _get_cached_constants(gpu)
