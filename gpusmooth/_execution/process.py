"""Process-wide state: CPU counts, BLAS thread limits, the allocator, and warnings."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from .._lib.threads import map_in_threads

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

THREAD_LIMIT_VARIABLES = ("OMP_NUM_THREADS", "NUMBA_NUM_THREADS")

_issued_warnings: dict[str, object] = {}
_blas_lock = threading.Lock()
_blas_restore_callbacks: list[Callable[[], None]] = []  # one for each running call

if hasattr(os, "register_at_fork"):  # a child must not inherit the lock while it is held
    os.register_at_fork(
        before=_blas_lock.acquire,
        after_in_parent=_blas_lock.release,
        after_in_child=_blas_lock.release,
    )


def apply_thread_limit(thread_count: int) -> int:
    """Cap `thread_count` at each of `THREAD_LIMIT_VARIABLES` that is set to a positive integer."""
    for name in THREAD_LIMIT_VARIABLES:
        value = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows one for each level
        if value.isdecimal() and int(value) > 0:
            thread_count = min(thread_count, int(value))
    return thread_count


@functools.cache
def _apply_cpu_quota(cpu_count: int) -> int:
    """Cap `cpu_count` at the cgroup's CPU quota, which joblib reads."""
    try:
        import joblib
    except (ImportError, RuntimeError):  # its import fails once the main thread has ended
        return cpu_count
    return min(cpu_count, joblib.cpu_count())


def get_default_workers() -> int:
    """Return the default `workers`: the minimum of affinity, CPU quota and thread limits."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpu_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    cpu_count = apply_thread_limit(cpu_count)
    return _apply_cpu_quota(cpu_count) if cpu_count > 1 else 1


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first stack frame outside this package."""
    frame, stack_level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("gpusmooth."):
        frame, stack_level = frame.f_back, stack_level + 1
    warnings.warn(message, category, stacklevel=stack_level)


def warn_once(message: str, category: type[Warning] = UserWarning, *, key: str) -> None:
    """Issue at most one warning for each `key` in this process, from whichever thread is first."""
    token = object()
    if _issued_warnings.setdefault(key, token) is token:
        warn_at_caller(message, category)


@functools.cache
def _get_blas_controller() -> "ThreadpoolController":
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def limit_blas_threads() -> None:
    """Limit BLAS to one thread, since more in each worker would oversubscribe the cores."""
    _get_blas_controller().limit(limits=1)


@contextlib.contextmanager
def preserve_blas_limits() -> Iterator[None]:
    """Restore the process-wide BLAS thread limits when the last concurrent call exits.

    threadpoolctl lets only the thread that last set a limit set it again, while that thread lives.
    So limits are set only by this package's threads, all of which end with the call.
    """
    with _blas_lock:
        if _blas_restore_callbacks:
            restore_limits = _blas_restore_callbacks[0]
        else:
            restore_limits = _get_blas_controller().limit(limits=None).restore_original_limits
        _blas_restore_callbacks.append(restore_limits)
    try:
        yield
    finally:
        with _blas_lock:
            restore_limits = _blas_restore_callbacks.pop()
            if not _blas_restore_callbacks:
                list(map_in_threads(lambda _: restore_limits(), [None], 1))


@functools.cache
def raise_malloc_trim_threshold() -> None:
    """Keep glibc from returning each chunk's memory to the system, to be faulted in again.

    Freeing a large block raises the trim threshold. Its pages are never written.
    """
    np.empty(2**24, np.uint8)
