"""Running a statistic in y's own array library, chunk by chunk."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence

import array_api_compat as compat
import numpy as np

from .._engines.matrix.engine import MatrixEngine
from .._inputs.batch import Batch, BatchArrays
from .._inputs.chunk import SharedFlags
from .._lib.arrays import get_namespace, is_traced, use_device_of
from .._lib.slicing import ChunkSlices, split_into_chunks
from .._lib.threads import map_in_threads
from .._lib.typing import Array
from . import plan as planning
from . import process
from .chunking import get_chunk_shape, slice_chunk
from .fallback import select_fallback
from .plan import ExecutionPlan
from .statistic import BoundStatistic, ChunkEvaluator
from .workload import find_shared_arrays, profile_workload


@contextlib.contextmanager
def _open_progress_bar(is_enabled: bool, series_count: int) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the progress bar by a number of series."""
    if not is_enabled:
        yield lambda count: None
        return
    try:
        from tqdm.auto import tqdm
    except ImportError as error:
        message = "progress=True needs tqdm. Install gpusmooth's progress extra."
        raise ImportError(message) from error
    with tqdm(total=series_count, unit=" series") as bar:
        yield bar.update


def _process_chunks(
    run_chunk: Callable[[ChunkSlices], None], chunks: list[ChunkSlices], plan: ExecutionPlan
) -> Generator[ChunkSlices]:
    """Call `run_chunk` on each of `chunks`, and yield each as it completes."""
    cancel = plan.engine.cancellation.cancel
    if not plan.thread_count:
        for slices in chunks:
            run_chunk(slices)
            yield slices
    elif isinstance(plan.engine, MatrixEngine):

        def run_with_one_blas_thread(slices: ChunkSlices) -> None:
            process.limit_blas_threads()
            run_chunk(slices)

        with process.preserve_blas_limits():
            yield from map_in_threads(run_with_one_blas_thread, chunks, plan.thread_count, cancel)
    else:
        yield from map_in_threads(run_chunk, chunks, plan.thread_count, cancel)


def _wait_for_chunks(completed_chunks: Generator[ChunkSlices], batch: Batch) -> None:
    """Exhaust `completed_chunks`, with a progress bar if `batch` asks for one."""
    with (
        _open_progress_bar(batch.execution.progress, math.prod(batch.shape)) as advance_progress,
        contextlib.closing(completed_chunks),
    ):
        for slices in completed_chunks:
            advance_progress(math.prod(get_chunk_shape(slices)))


def _execute_plan(evaluator: ChunkEvaluator, plan: ExecutionPlan, out: list[Array]) -> list[Array]:
    """Return the outputs, (*batch.shape, width), written to the arrays `out` if there are any."""
    batch, outputs = evaluator.batch, evaluator.statistic.outputs
    y, shape, xp = batch.y, batch.shape, get_namespace(batch.y)
    process.raise_malloc_trim_threshold()
    chunks = split_into_chunks(shape, plan.chunk_rows)
    if not out and isinstance(y, np.ndarray):  # with the memory layout of y
        out = [np.empty_like(y, o.dtype, subok=False, shape=(*shape, o.width)) for o in outputs]
    elif not out and compat.is_cupy_array(y) and len(chunks) > 1:
        out = [xp.empty((*shape, o.width), dtype=o.dtype) for o in outputs]
    if plan.is_streamed:
        from .streaming import StreamedBatch

        _wait_for_chunks(StreamedBatch(evaluator, plan, out).process_chunks(chunks), batch)
        return out
    compute_chunk: Callable[[BatchArrays], list[Array]]
    if plan.engine.is_async:
        from .cuda import CudaChunkRunner

        compute_chunk = CudaChunkRunner(evaluator, plan).compute_chunk
    else:
        compute_chunk = functools.partial(evaluator.compute_chunk, engine=plan.engine)

    # Libraries without in-place writes collect `chunk_results`, which are concatenated at the end.
    chunk_results: list[list[Array]] = []

    def run_chunk(slices: ChunkSlices) -> None:
        plan.engine.cancellation.raise_if_cancelled()
        with np.errstate(all="ignore"):
            results = compute_chunk(batch.arrays.map(lambda array: slice_chunk(array, slices)))
            for array, result in zip(out, results, strict=False):
                array[slices] = xp.reshape(result, (*get_chunk_shape(slices), array.shape[-1]))
            if not out:
                pairs = zip(results, outputs, strict=True)
                chunk_results.append([xp.astype(r, o.dtype, copy=False) for r, o in pairs])

    if len(chunks) == 1 and not (plan.thread_count or batch.execution.progress):
        run_chunk(chunks[0])
    else:
        _wait_for_chunks(_process_chunks(run_chunk, chunks, plan), batch)
    for parts in zip(*chunk_results, strict=True):
        joined_result = parts[0] if len(parts) == 1 else xp.concat(parts, axis=0)
        result_shape = (*shape, joined_result.shape[1])
        out.append(joined_result if len(shape) == 1 else xp.reshape(joined_result, result_shape))
    return out


def is_empty_batch(batch: Batch) -> bool:
    return any(0 in array.shape for array in batch.arrays.flatten())


def run_eager(batch: Batch, statistic: BoundStatistic, out: Sequence[Array] = ()) -> list[Array]:
    """Return the outputs of `statistic`. NumPy and CuPy can write them to the arrays `out`."""
    y, execution = batch.y, batch.execution
    if is_empty_batch(batch):  # also reached through `vmap` over an empty axis
        xp, device = get_namespace(y), None if compat.is_dask_array(y) else compat.device(y)
        return [
            xp.full((*batch.shape, o.width), o.empty_value, dtype=o.dtype, device=device)
            for o in statistic.outputs
        ]
    with use_device_of(y):
        shared = find_shared_arrays(batch)
        profile = profile_workload(batch, shared, statistic)
        shared = shared if profile.series_count > 1 else SharedFlags()
        while True:
            evaluator, plan = ChunkEvaluator(statistic, batch, profile.max_neighbors, shared), None
            try:
                plan = planning.plan_execution(y, profile, execution)
                if is_traced(y) and compat.is_jax_array(y):
                    from .frameworks.jax_loop import run_under_jit

                    return run_under_jit(evaluator, plan.engine, profile.point_count)
                return _execute_plan(evaluator, plan, list(out))
            except Exception as error:
                if (fallback_options := select_fallback(error, y, execution, plan)) is None:
                    raise
                execution = fallback_options
