"""The entry point that runs a statistic on a batch of any array library."""

from typing import ParamSpec, TypeVar

import array_api_compat as compat
import numpy as np

from .._inputs.batch import Batch
from .._lib.typing import Array
from .._stats.spec import StatisticSpec
from .eager import is_empty_batch, run_eager
from .plan import check_device
from .statistic import BoundStatistic, bind_statistic

P = ParamSpec("P")
R = TypeVar("R")


def _dispatch_tensors(batch: Batch, statistic: BoundStatistic) -> list[Array] | None:
    """Run PyTorch or JAX tensors on the NumPy or CuPy engines; return None if that cannot work."""
    if compat.is_torch_array(batch.y):
        from .frameworks.torch import run_on_tensors
    elif compat.is_jax_array(batch.y):
        from .frameworks.jax import run_on_tensors
    else:
        return None
    check_device(batch.y, batch.execution)
    return run_on_tensors(batch, statistic)


def _dispatch_batch(batch: Batch, statistic: BoundStatistic) -> list[Array]:
    if isinstance(batch.y, np.ndarray):
        return run_eager(batch, statistic)
    if compat.is_dask_array(batch.y) and 0 not in batch.shape:
        from .dask import run_with_dask

        return run_with_dask(batch, statistic)
    if batch.execution.engine == "matrix" or is_empty_batch(batch):
        return run_eager(batch, statistic)
    return _dispatch_tensors(batch, statistic) or run_eager(batch, statistic)


def run_statistic(
    batch: Batch, spec: StatisticSpec[P, R], /, *args: P.args, **arguments: P.kwargs
) -> R:
    """Return the result of `spec` for `batch`, in y's array library, with its own axis last.

    `arguments` are the inputs and parameters of `spec`.
    """
    if args:
        raise TypeError(f"Statistic {spec.name!r} takes only keywords, got {len(args)} positional.")
    return spec.make_result(_dispatch_batch(*bind_statistic(batch, spec, arguments)))
