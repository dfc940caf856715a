"""Checks of whether CUDA is usable in this process, and the remedies if it is not."""

import functools
import os

from ..formulas.local_fit import PassSpec
from ..versions import (
    IncompatibilityReason,
    classify_import_error,
    format_api_error,
    get_version_error,
)
from .modules import make_pass_module

# Status codes, which are equal in the driver API and the runtime API.
OUT_OF_MEMORY, INITIALIZATION_ERROR, NO_DEVICE = 2, 3, 100

INSTALL_ADVICE = (
    "Install gpusmooth's cuda12 or cuda13 extra: cuda13 if nvidia-smi shows CUDA 13 or later and "
    "the GPU has compute capability 7.5 or later, otherwise cuda12 (V100, P100, GTX 10xx)"
)
FORK_REASON = (
    "CUDA cannot be initialized in a process that was forked after its parent used CUDA. Start "
    "worker processes with multiprocessing's 'spawn' method"
)

_cuda_process_id: int | None = None  # the process in which this module initialized CUDA


class KernelError(RuntimeError):
    """A kernel could not be built or launched."""


class UnsupportedDeviceError(RuntimeError):
    """The installed NVRTC cannot compile for the selected GPU."""


def get_architecture_error(device_id: int) -> str | None:
    """Return the reason and the remedy if NVRTC cannot compile for the GPU `device_id`."""
    import cupy

    try:
        nvrtc = cupy.cuda.nvrtc
        nvrtc_major, min_capability = nvrtc.getVersion()[0], min(nvrtc.getSupportedArchs())
    except Exception as error:
        return f"NVRTC cannot be loaded ({error}). {INSTALL_ADVICE}"
    capability = int(cupy.cuda.Device(device_id).compute_capability)
    if capability >= min_capability:
        return None
    remedy = "Uninstall cupy-cuda13x and install gpusmooth's cuda12 extra"
    return (
        f"GPU {device_id} has compute capability {capability / 10}, and NVRTC {nvrtc_major} "
        f"requires {min_capability / 10} or later. "
        + (remedy if nvrtc_major >= 13 else "Use a newer GPU")
    )


def get_runtime_error() -> str | None:
    """Return the reason and the remedy if CuPy, the driver or a GPU is missing."""
    global _cuda_process_id
    if _cuda_process_id not in (None, os.getpid()):
        return FORK_REASON
    try:
        import cupy
    except Exception as error:
        reason = f"CuPy cannot be imported ({str(error).strip()}). {INSTALL_ADVICE}"
        return classify_import_error("cupy", error, reason)
    try:
        if cupy.cuda.runtime.getDeviceCount():
            _cuda_process_id = os.getpid()
            return None
    except Exception as error:
        status = getattr(error, "status", None)
        if status == INITIALIZATION_ERROR:
            return FORK_REASON
        if status != NO_DEVICE:
            return (
                f"the NVIDIA driver is missing or too old for this CuPy ({error}). Install a "
                "driver for CuPy's CUDA version"
            )
    return "no CUDA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def get_nvrtc_error() -> str | None:
    """Return the reason and the remedy if NVRTC can compile for none of the visible GPUs."""
    import cupy

    errors = [get_architecture_error(i) for i in range(cupy.cuda.runtime.getDeviceCount())]
    return IncompatibilityReason(errors[0]) if all(errors) else None


@functools.cache
def get_transpiler_error() -> str | None:
    """Return the reason and the remedy if this CuPy cannot transpile gpusmooth's kernels.

    The probe transpiles one small module, and does not invoke NVRTC.
    """
    import cupy

    if version_error := get_version_error(cupy):
        return version_error
    try:
        from .transpile import transpile_module  # an incompatible CuPy may fail at this import

        transpile_module(make_pass_module("float64", PassSpec(), is_tiled=False, use_tree=False))
    except Exception as error:
        return format_api_error(cupy, error)
    return None


def _get_status(error: BaseException) -> int | None:
    """Return the CUDA status code of a driver or runtime `error`, and None for any other."""
    has_status = type(error).__name__ in ("CUDADriverError", "CUDARuntimeError")
    return getattr(error, "status", None) if has_status else None


def is_out_of_memory(error: BaseException) -> bool:
    """Match the errors of CuPy's pool, RMM, PyTorch's allocator, the driver and the runtime."""
    is_pool_error = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return is_pool_error or _get_status(error) == OUT_OF_MEMORY


def is_cuda_error(error: BaseException) -> bool:
    """Return whether `error` comes from the GPU or its libraries, and not from the arguments."""
    return (
        is_out_of_memory(error)
        or isinstance(error, KernelError | UnsupportedDeviceError)
        or type(error).__module__.startswith(("cupy", "cuda", "nvmath"))
    )


def get_remedy(error: BaseException) -> str | None:
    """Return the remedy for a CUDA error whose own message gives none."""
    if is_out_of_memory(error):
        return "The GPU is out of memory. Free GPU memory (see nvidia-smi), or select another GPU"
    return FORK_REASON if _get_status(error) == INITIALIZATION_ERROR else None
