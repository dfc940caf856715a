"""Selection of a job's engine, device, chunk size and thread count.

The engine depends only on the job, so CPU results are bit-identical regardless of earlier calls.
The thresholds are in `_engines.tuning`. `n` is the number of points in a series. `thread_count`
threads run the chunks, and each splits a kernel launch among `launch_threads` threads.
"""

import functools
import logging
import math
import sys
from typing import TYPE_CHECKING, NamedTuple

import array_api_compat as compat
import numpy as np

from .._engines import tuning
from .._engines.base import Engine
from .._engines.cuda import device, support
from .._engines.cuda.device import CudaDevice
from .._engines.matrix.engine import MatrixEngine
from .._engines.versions import IncompatibilityReason, get_version_error
from .._inputs.options import ExecutionOptions
from .._lib.arrays import ceil_div, get_namespace
from .._lib.typing import Array
from .cost import (
    estimate_cost_per_point,
    estimate_cpu_ns,
    estimate_kernel_ns,
    estimate_launch_ns,
    estimate_transfer_ns,
)
from .numba_support import get_numba_unavailable_reason
from .process import apply_thread_limit, get_default_workers, warn_once
from .workload import WorkloadProfile

if TYPE_CHECKING:
    from .._engines.cpu.engine import CpuEngine

MAX_POINTS_FOR_FLOAT32 = 2**22  # float32 represents half-integer ranks up to this series length
MIN_CPU_NS_FOR_GPU = 2e6  # a shorter job does not import CuPy under device="auto"
TAPE_MEMORY_FACTOR = 8  # memory of a gradient, which records a dozen passes, relative to a fit's

# The reasons for an engine, as they are logged.
_REASON_DEFAULT, _REASON_REQUESTED, _REASON_MATRIX_ONLY = (
    "the default",
    "it was requested",
    "no other supports the job",
)
_REASON_SMALL_JOB = "the job is too small to justify compilation"

_logger = logging.getLogger("gpusmooth")


class ExecutionPlan(NamedTuple):
    profile: WorkloadProfile
    engine: Engine
    reason: str  # why `engine` was selected
    chunk_rows: int  # series in a chunk
    thread_count: int = 0  # worker threads; with 0 the calling thread computes the chunks
    is_streamed: bool = False  # whether host data is transferred to a GPU and back


def _count_workers(execution: ExecutionOptions) -> int:
    return execution.workers or get_default_workers()


def _get_numba_fallback_reason(is_large_job: bool) -> str | None:
    """Return the reason for the matrix engine if Numba is unusable, and warn once about it."""
    if not (reason := get_numba_unavailable_reason()):
        return None
    if isinstance(reason, IncompatibilityReason):
        message = f"Using the slower matrix engine, because Numba is unusable: {reason}."
        warn_once(message, RuntimeWarning, key="numba")
    elif is_large_job:
        warn_once(f"This job would run several times faster with Numba, but {reason}.", key="numba")
    return "Numba cannot be used"


def _can_build_cuda_kernels() -> bool:
    """Return whether the installed CuPy can build the kernels, and warn once if it cannot."""
    if reason := support.get_transpiler_error():
        message = f"Using a slower engine, because the CUDA kernels cannot be built: {reason}."
        warn_once(message, RuntimeWarning, key="cupy")
    return not reason


def get_tensor_view_error() -> str | None:
    """Return why CuPy cannot operate on the CUDA tensors of PyTorch or JAX, or None if it can."""
    return device.get_cuda_unavailable_reason() or get_version_error(sys.modules["cupy"])


def suggest_cupy(y: Array) -> None:
    """Warn once that the CUDA tensor `y` would be smoothed faster with CuPy, if it is large."""
    if math.prod(y.shape) > 10**5:
        message = "Tensors on a GPU are smoothed far faster with CuPy, but"
        warn_once(f"{message} {get_tensor_view_error()}.", key="cupy")


def _get_surface_matrix_reason(job: WorkloadProfile) -> str | None:
    """Return the reason to fit surfaces on the matrix engine, or None for the compiled one."""
    if job.series_count * job.surface_pair_count <= tuning.MAX_SURFACE_PAIRS_WITHOUT_JIT:
        return _REASON_SMALL_JOB
    has_many_series = job.shares_windows and job.series_count >= tuning.MIN_SURFACES_FOR_MATRIX
    has_wide_windows = job.support_points >= tuning.MIN_SURFACE_FRAC_FOR_MATRIX * job.point_count
    if (
        has_many_series
        and has_wide_windows
        and job.point_count <= tuning.MAX_SURFACE_POINTS_FOR_MATRIX
    ):
        return "many surfaces share wide windows"
    return _get_numba_fallback_reason(job.series_count * job.surface_pair_count > 10**7)


def _get_matrix_reason(job: WorkloadProfile, execution: ExecutionOptions) -> str | None:
    """Return the first reason for the matrix engine on the CPU, or None for the compiled one."""
    if execution.engine == "compiled":
        if reason := get_numba_unavailable_reason():
            message = f"engine='compiled' needs Numba, but {reason}, or leave engine='auto'."
            raise ImportError(message)
        return None
    if execution.engine == "matrix":
        return _REASON_REQUESTED
    if job.surface_pair_count:
        return _get_surface_matrix_reason(job)
    if not job.is_compilable:
        return _REASON_MATRIX_ONLY
    if job.total_points <= tuning.MAX_POINTS_WITHOUT_JIT:
        return _REASON_SMALL_JOB
    is_single_matmul = job.pass_count <= 1 and job.shares_windows
    is_large_job = job.total_points * job.pass_count > 10**6
    return _get_numba_fallback_reason(is_large_job and not is_single_matmul)


def _get_matrix_chunk_rows(engine: MatrixEngine, job: WorkloadProfile, chunk_points: int) -> int:
    """Return the series in a chunk of the matrix engine, given a budget of `chunk_points`."""
    n = job.point_count
    if not job.max_neighbors:  # without windows, the fixed cost of a chunk dominates
        return max(chunk_points, 2**18 * job.shares_windows) // n
    if job.shares_windows:  # enough series that the products outweigh building the matrix
        return max(chunk_points, min(128 * n, 2**20)) // n
    if not job.is_compilable:  # series with different missing values still share a surface's terms
        return min(32, 2**20 // n)
    entry_count = n * min(n, job.max_neighbors + 32) * (2 * job.model.degree + 1)
    return int(min(chunk_points // n, engine.max_cached_entries // 2 // entry_count))


def _plan_surface(job: WorkloadProfile, workers: int) -> ExecutionPlan:
    """Plan surfaces on the CPU. A few large ones are each split across all `workers`."""
    from .._engines.cpu.surface import SurfaceEngine

    is_large = job.point_count >= tuning.MIN_SURFACE_POINTS_FOR_SPLIT
    is_split = is_large and job.series_count < 4 * workers
    threads, launch_threads = (1, workers) if is_split else (min(workers, job.series_count), 1)
    rows = min(ceil_div(job.series_count, threads), tuning.SURFACE_CHUNK_POINTS // job.point_count)
    return ExecutionPlan(job, SurfaceEngine(launch_threads), _REASON_DEFAULT, max(1, rows), threads)


@functools.cache
def _import_cpu_engine() -> "type[CpuEngine]":
    """Import the compiled engine on first use, since that imports Numba."""
    from .._engines.cpu.engine import CpuEngine

    return CpuEngine


def _should_use_sliding_sums(job: WorkloadProfile) -> bool:
    """Return whether the windows are wide enough that running sums outperform direct sums."""
    fits_cache = job.point_count * (job.max_neighbors + 8) <= tuning.MAX_CACHED_KERNEL_ENTRIES // 2
    if fits_cache and job.pass_count >= 3 and job.model.side == "both":
        return job.max_neighbors >= tuning.MIN_NEIGHBORS_FOR_SLIDING_IF_CACHED
    return job.max_neighbors >= tuning.MIN_NEIGHBORS_FOR_SLIDING


def _plan_cpu(job: WorkloadProfile, execution: ExecutionOptions) -> ExecutionPlan:
    n, total_points = job.point_count, job.total_points
    is_small = total_points <= tuning.MAX_POINTS_WITHOUT_THREADS and total_points * n <= 2**24
    workers = 0 if is_small else _count_workers(execution)
    rows_per_worker = ceil_div(job.series_count, max(workers, 1))
    if reason := _get_matrix_reason(job, execution):
        matrix_engine = MatrixEngine.from_namespace(np, "cpu")
        rows = min(
            rows_per_worker, _get_matrix_chunk_rows(matrix_engine, job, tuning.NUMPY_CHUNK_POINTS)
        )
        return ExecutionPlan(job, matrix_engine, reason, max(1, rows), workers)
    if job.surface_pair_count:
        return _plan_surface(job, _count_workers(execution))
    threads = min(workers, job.series_count)
    launch_threads = workers // threads if threads and n >= tuning.MIN_POINTS_FOR_SPLIT else 1
    chunks_per_worker = ceil_div(rows_per_worker, max(1, tuning.NUMBA_CHUNK_POINTS // n))
    engine = _import_cpu_engine()(_should_use_sliding_sums(job), launch_threads)
    rows = ceil_div(rows_per_worker, chunks_per_worker)
    return ExecutionPlan(job, engine, _REASON_DEFAULT, rows, threads)


def _should_use_float32(job: WorkloadProfile, gpu: CudaDevice) -> bool:
    if not (job.allows_float32 and job.is_compilable) or job.point_count > MAX_POINTS_FOR_FLOAT32:
        return False
    return gpu.float64_slowdown >= tuning.MIN_SLOWDOWN_FOR_FLOAT32


def _count_streams(execution: ExecutionOptions) -> int:
    return min(device.STREAM_COUNT, execution.workers or apply_thread_limit(device.STREAM_COUNT))


def count_copy_threads(execution: ExecutionOptions) -> int:
    """Return the number of threads that copy host data to and from pinned memory."""
    return min(tuning.MAX_COPY_THREADS, _count_workers(execution))


def _get_streamed_chunk_points(job: WorkloadProfile) -> int:
    """Return the points in a chunk of host data, on a GPU with enough memory."""
    factor = tuning.MANY_LAUNCHES_CHUNK_FACTOR if job.has_many_launches else 1
    return factor * tuning.STREAMED_CHUNK_POINTS


def _get_max_chunk_points(job: WorkloadProfile, gpu: CudaDevice, stream_count: int) -> int:
    """Return the chunk size that fits in GPU memory. `stream_count` is 0 for data on the GPU."""
    tuned_points = _get_streamed_chunk_points(job) if stream_count else tuning.GPU_CHUNK_POINTS
    requested_points = min(job.total_points, max(tuned_points, job.point_count))
    copy_count = (TAPE_MEMORY_FACTOR if job.is_backward else 1) * max(stream_count, 1)
    bytes_per_point = tuning.GPU_BYTES_PER_POINT * copy_count
    requested_bytes = requested_points * bytes_per_point
    if (
        not stream_count
        and requested_bytes <= tuning.MAX_UNCHECKED_MEMORY_FRACTION * gpu.total_bytes
    ):
        return requested_points  # the query is slow, and a chunk that does not fit is halved
    return gpu.get_available_bytes(requested_bytes) // bytes_per_point


def _is_gpu_faster(job: WorkloadProfile, execution: ExecutionOptions) -> bool:
    """Return whether streaming host data through a GPU is estimated to be faster than the CPU."""
    core_ns, slots = estimate_cost_per_point(job)
    cpu_ns = estimate_cpu_ns(job, core_ns, _count_workers(execution))
    transfer_ns = estimate_transfer_ns(job, count_copy_threads(execution))
    if cpu_ns < max(MIN_CPU_NS_FOR_GPU, estimate_launch_ns(job) + transfer_ns):
        return False
    if reason := device.get_cuda_unavailable_reason():
        if isinstance(reason, IncompatibilityReason):
            warn_once(f"device='auto' uses the CPU, because {reason}.", key="gpu")
        return False
    if execution.engine != "matrix" and not _can_build_cuda_kernels():
        return False
    gpu = device.get_cuda_device()
    chunk_points = _get_max_chunk_points(job, gpu, _count_streams(execution))
    if chunk_points < job.point_count:
        return False
    kernel_ns = estimate_kernel_ns(job, slots, gpu, _should_use_float32(job, gpu))
    launch_ns = ceil_div(job.total_points, chunk_points) * estimate_launch_ns(job)
    # The three overlap, except at the start of the first chunk and the end of the last.
    *shorter_ns, longest_ns = sorted([launch_ns, transfer_ns, kernel_ns])
    return longest_ns + sum(shorter_ns) / 3 < cpu_ns


def _make_cuda_engine(
    gpu: CudaDevice, is_surface: bool, is_compilable: bool, uses_float32: bool
) -> tuple[Engine, str]:
    """Return an engine that uses this package's kernels, and the reason for it."""
    from .._engines.cuda.engine import CudaEngine, CudaMatrixEngine
    from .._engines.cuda.surface import CudaSurfaceEngine

    if is_surface:
        return CudaSurfaceEngine(gpu), _REASON_DEFAULT
    if not is_compilable:
        return CudaMatrixEngine(gpu), _REASON_MATRIX_ONLY
    reason = "in float32, as this GPU is slow at float64" if uses_float32 else "in float64"
    return CudaEngine(gpu, uses_float32), reason


# Each attempt copies its engine, so calls can share one. A call with threads needs its own, because
# it may cancel the engine's token.
_get_shared_cuda_engine = functools.cache(_make_cuda_engine)


def plan_cuda(
    job: WorkloadProfile, execution: ExecutionOptions, gpu: CudaDevice, is_streamed: bool
) -> ExecutionPlan:
    """Plan `job` on `gpu`. If `is_streamed`, its data is on the host and must be transferred."""
    stream_count = _count_streams(execution) if is_streamed else 0
    chunk_points = _get_max_chunk_points(job, gpu, stream_count)
    chunk_rows = chunk_points // job.point_count
    engine: Engine
    if execution.engine == "matrix" or not _can_build_cuda_kernels():
        from .._engines.cuda.engine import CupyMatrixEngine

        engine = CupyMatrixEngine(gpu, is_speculative=True)
        chunk_rows = min(chunk_rows, _get_matrix_chunk_rows(engine, job, chunk_points))
        reason = _REASON_REQUESTED if execution.engine == "matrix" else "CuPy is not supported"
    else:
        get_engine = _make_cuda_engine if is_streamed else _get_shared_cuda_engine
        is_surface, uses_float32 = bool(job.surface_pair_count), _should_use_float32(job, gpu)
        engine, reason = get_engine(gpu, is_surface, job.is_compilable, uses_float32)
    return ExecutionPlan(job, engine, reason, max(1, chunk_rows), stream_count, is_streamed)


def _get_library_name(y: Array) -> str:
    return type(y).__module__.split(".")[0]


def check_device(y: Array, execution: ExecutionOptions) -> None:
    """Raise ValueError if `y`, which is from neither NumPy nor CuPy, would have to be moved."""
    if execution.device == "cuda" and "cuda" not in str(compat.device(y)).lower():
        raise ValueError(
            f"device='cuda' moves NumPy data only, and y is from {_get_library_name(y)}. Move y to "
            "the GPU yourself, and it is smoothed there."
        )


def check_framework_engine(library: str, execution: ExecutionOptions) -> None:
    """Raise ValueError if the compiled engine is requested for an array only `library` can read."""
    if execution.engine == "compiled":
        raise ValueError(
            "engine='compiled' takes NumPy and CuPy arrays, and PyTorch's and JAX's on the CPU or, "
            f"with CuPy installed, on one CUDA GPU. This y from {library} is none of those. "
            "Leave engine='auto'."
        )


def _plan_tensors(y: Array, job: WorkloadProfile, execution: ExecutionOptions) -> ExecutionPlan:
    """Plan `job` on the matrix engine in y's own library, which is neither NumPy nor CuPy."""
    library = _get_library_name(y)
    check_framework_engine(library, execution)
    check_device(y, execution)
    engine = MatrixEngine.from_namespace(get_namespace(y), compat.device(y))
    chunk_rows = max(1, _get_matrix_chunk_rows(engine, job, tuning.TENSOR_CHUNK_POINTS))
    return ExecutionPlan(job, engine, f"y is from {library}", chunk_rows)


def plan_execution(y: Array, job: WorkloadProfile, execution: ExecutionOptions) -> ExecutionPlan:
    requires_gpu = execution.device == "cuda"
    if not isinstance(y, np.ndarray):
        if compat.is_cupy_array(y):
            plan = plan_cuda(job, execution, device.get_cuda_device(y), is_streamed=False)
        else:
            plan = _plan_tensors(y, job, execution)
    elif requires_gpu and (reason := device.get_cuda_unavailable_reason()):
        raise RuntimeError(f"device='cuda' cannot be used: {reason}, or pass device='auto'.")
    elif requires_gpu or (execution.device == "auto" and _is_gpu_faster(job, execution)):
        plan = plan_cuda(job, execution, device.get_cuda_device(), is_streamed=True)
    else:
        plan = _plan_cpu(job, execution)
    _logger.debug(
        "%d series of %d points: %s (%s), in chunks of %d series on %d threads",
        job.series_count, job.point_count, type(plan.engine).__name__, plan.reason,
        plan.chunk_rows, max(plan.thread_count, 1),
    )  # fmt: skip
    return plan
