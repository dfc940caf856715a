"""Selecting the next engine after a job has failed because of the machine or an installation."""

import dataclasses
import logging

import array_api_compat as compat
import numpy as np

from .._engines.cuda import support
from .._engines.versions import CompilationError
from .._inputs.options import ExecutionOptions
from .._lib.typing import Array
from .numba_support import disable_numba
from .plan import ExecutionPlan
from .process import warn_once

_logger = logging.getLogger("gpusmooth")


def select_fallback(
    error: Exception, y: Array, execution: ExecutionOptions, plan: ExecutionPlan | None
) -> ExecutionOptions | None:
    """Return the options with which to retry the job, or None if `error` must propagate.

    `plan` is None if planning raised `error`. A CUDA error that propagates gets its remedy appended
    and keeps its type, which callers may catch.
    """
    if isinstance(error, CompilationError) and execution.engine == "auto":
        disable_numba(str(error))
        return execution
    is_host_data = isinstance(y, np.ndarray)
    may_use_gpu = execution.device in ("auto", "cuda") if is_host_data else compat.is_cupy_array(y)
    is_cpu_plan = plan is not None and not plan.engine.is_async
    if not may_use_gpu or is_cpu_plan or not support.is_cuda_error(error):
        return None
    remedy = support.get_remedy(error)
    if is_host_data and execution.device == "auto":
        _logger.debug("Retrying on the CPU after %s: %s", type(error).__name__, str(error))
        if remedy is None:  # errors with a remedy (out of memory, a fork) are expected
            warn_once(f"device='auto' uses the CPU, because the GPU failed: {error}", key="gpu")
        return dataclasses.replace(execution, device=None)
    if remedy:
        alternative = ", or pass device='auto'" if is_host_data else ""
        error.args = (f"{str(error).rstrip('.')}. {remedy}{alternative}.",)
    return None
