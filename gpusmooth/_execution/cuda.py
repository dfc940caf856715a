"""Running a chunk on a GPU: the retry of flagged series, and recovery from failures."""

import dataclasses
from typing import NamedTuple, cast

import numpy as np

from .._engines.cuda.engine import CudaEngineBase
from .._engines.cuda.support import KernelError, is_out_of_memory
from .._inputs.batch import BatchArrays
from .._lib.arrays import any_true, ceil_div
from .._lib.typing import Array, DType
from .plan import ExecutionPlan, plan_cuda
from .process import warn_at_caller
from .statistic import ChunkEvaluator


class Attempt(NamedTuple):
    """The arrays on the GPU from one attempt at B rows."""

    results: list[Array]  # each (B, width)
    retry_mask: Array  # (B or 1, 1), or (0, 1) if no row can have been flagged


def _select_rows(rows: BatchArrays, index: slice | np.ndarray) -> BatchArrays:
    """Return `rows` at `index`. An array with one row is shared, and is not indexed."""
    return rows.map(lambda array: array if len(array) == 1 else array[index])


class CudaChunkRunner:
    """Each method takes the arrays `rows`, (B or 1, width), on the host or on the GPU."""

    def __init__(self, evaluator: ChunkEvaluator, plan: ExecutionPlan) -> None:
        self.evaluator, self.plan, self.gpu = evaluator, plan, cast(CudaEngineBase, plan.engine).gpu

    def compute_chunk(self, rows: BatchArrays) -> list[Array]:
        """Compute all rows, and then recompute those that the first attempt flagged."""
        results, device_mask = self.run_attempt(rows, is_first=True)
        if not len(device_mask) or not any_true(retry_mask := self.gpu.download(device_mask)):
            return results
        indices = np.flatnonzero(np.broadcast_to(retry_mask, (len(rows.y), 1)))
        retry_results = self.run_attempt(_select_rows(rows, indices), is_first=False).results
        results, device_indices = [*map(self.gpu.xp.array, results)], self.gpu.upload(indices)
        for result, retried_rows in zip(results, retry_results, strict=True):
            result[device_indices] = retried_rows
        return results

    def _get_device_dtype(self, dtype: DType) -> DType:
        """Return `dtype`, or float64 for host data, whose dtype CuPy may lack."""
        return dtype if not self.plan.is_streamed or dtype == np.float32 else np.float64

    def _evaluate_rows(self, rows: BatchArrays, engine: CudaEngineBase, is_first: bool) -> Attempt:
        statistic = self.evaluator.statistic
        is_first = is_first and not statistic.spec.needs_exact_attempt
        engine = engine.make_attempt(len(rows.y), is_first)
        dtypes = [self._get_device_dtype(output.dtype) for output in statistic.outputs]
        results = self.evaluator.compute_chunk(rows, engine)
        results = [*map(engine.xp.ascontiguousarray, results, dtypes)]
        return Attempt(results, engine.retry_policy.retry_mask)

    def _join_attempts(self, attempts: list[Attempt]) -> Attempt:
        xp, columns = self.gpu.xp, []
        for results, mask in attempts:
            mask = mask if len(mask) else xp.zeros((1, 1), dtype=bool)
            columns.append([*results, xp.broadcast_to(mask, (len(results[0]), 1))])
        *results, mask = (xp.concat(parts, axis=0) for parts in zip(*columns, strict=True))
        return Attempt(results, mask)

    def run_attempt(self, rows: BatchArrays, is_first: bool) -> Attempt:
        """Compute `rows`. A first attempt skips slow paths; any other is exact and flags no row.

        The rows are halved if memory runs out, and go to the matrix engine if a kernel fails.
        """
        plan, row_count = self.plan, len(rows.y)
        try:
            return self._evaluate_rows(rows, cast(CudaEngineBase, plan.engine), is_first)
        except KernelError as error:
            if plan is self.plan:  # otherwise another stream has already replaced it
                execution = dataclasses.replace(self.evaluator.batch.execution, engine="matrix")
                self.plan = plan_cuda(plan.profile, execution, self.gpu, plan.is_streamed)
                self.plan.engine.cancellation = plan.engine.cancellation
                message = "A CUDA kernel failed, so this call uses the slower matrix engine."
                warn_at_caller(f"{message} The cause: {error}", RuntimeWarning)
            step = self.plan.chunk_rows
        except Exception as error:
            if row_count == 1 or not is_out_of_memory(error):
                raise
            step = ceil_div(row_count, 2)
        # Outside the handler, the exception no longer references the failed attempt's arrays. Their
        # memory returns to the driver only when CuPy's pool releases it.
        self.gpu.cupy.get_default_memory_pool().free_all_blocks()
        subsets = (_select_rows(rows, slice(i, i + step)) for i in range(0, row_count, step))
        return self._join_attempts([self.run_attempt(subset, is_first) for subset in subsets])
