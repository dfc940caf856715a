"""Whether Numba is usable in this process, and the remedy if it is not."""

import functools
import importlib

from .._engines.versions import (
    IncompatibilityReason,
    classify_import_error,
    format_api_error,
    get_version_error,
)

_compilation_failure: str | None = None


@functools.cache
def _get_import_error() -> str | None:
    """Import Numba and the CPU engine. Return the reason and the remedy if that fails."""
    try:
        numba = importlib.import_module("numba")
    except Exception as error:
        reason = f"it cannot be imported ({error}). Install gpusmooth's numba extra"
        return classify_import_error("numba", error, reason)
    if version_error := get_version_error(numba):
        return version_error
    try:
        if numba.config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT is set. Unset it"
        importlib.import_module(".._engines.cpu.engine", __package__)
    except Exception as error:
        return format_api_error(numba, error)
    return None


def get_numba_unavailable_reason() -> str | None:
    """Return the reason and the remedy if Numba cannot compile the kernels."""
    return _compilation_failure or _get_import_error()


def disable_numba(reason: str) -> None:
    """Record a compilation failure, so that later jobs select the matrix engine."""
    global _compilation_failure
    _compilation_failure = IncompatibilityReason(reason)
