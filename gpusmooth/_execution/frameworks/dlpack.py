"""NumPy or CuPy views of a framework's tensors, on the framework's own CUDA stream."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._lib.typing import Operand


class ViewFunctions(NamedTuple):
    """Functions that return a read-only view of an input, and a writable view of an output."""

    view_input: Callable[[Operand], Operand]
    view_output: Callable[[Operand], Operand]


LEGACY_STREAM_HANDLE = 1  # cudaStreamLegacy
CPU_VIEW_FUNCTIONS = ViewFunctions(np.from_dlpack, np.asarray)  # DLPack < 1.0 is read-only


class _ExternalStream(NamedTuple):
    """A stream's handle, in the CUDA stream protocol."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@contextlib.contextmanager
def open_views(device_id: int | None, stream: int = 0) -> Iterator[ViewFunctions]:
    """Make the CUDA device `device_id` and its `stream` current. `device_id` None is the CPU."""
    if device_id is None:
        yield CPU_VIEW_FUNCTIONS
        return
    import cupy

    # In PyTorch and JAX, handle 0 is the legacy default stream. With this variable set, CuPy
    # would use the per-thread default stream, which PyTorch's `__dlpack__` rejects.
    if not stream and int(os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM") or 0):
        stream = LEGACY_STREAM_HANDLE
    with cupy.cuda.Device(device_id):
        external_stream = (
            cupy.cuda.Stream.from_external(_ExternalStream(stream)) if stream else None
        )
        with external_stream or cupy.cuda.Stream.null:
            yield ViewFunctions(cupy.from_dlpack, cupy.from_dlpack)
