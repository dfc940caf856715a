"""Rough estimates of a job's time on the CPU and on a GPU, which `device="auto"` compares.

The CPU's figures come from docs/performance.md, and the GPU's from an H100 with 16 host cores.
"""

import importlib.util

from .._engines import tuning
from .._engines.cuda.device import CudaDevice
from .workload import WorkloadProfile

SERIAL_NS_PER_POINT = 2.3  # on the CPU: the Python time of the chunks, which threads cannot share
BUS_NS_PER_POINT = 0.4  # for a float64 point to the GPU and back, with enough threads that copy
COPY_NS_PER_POINT = 3.0  # for one thread to copy that point to and from pinned memory
SLOTS_PER_NS = 100  # that one multiprocessor issues
FLOAT64_SLOT_FRACTION = 1 / 3


def estimate_cost_per_point(job: WorkloadProfile) -> tuple[float, float]:
    """Return a CPU core's nanoseconds and a GPU's issue slots for one point in one pass.

    The estimates are functions of the n points in a series and the k points in a window.
    """
    n, k = job.point_count, job.support_points
    has_numba = importlib.util.find_spec("numba") is not None
    if job.surface_pair_count:
        return (600 + 1.5 * k if has_numba else 5 * n), 60 * k + 30_000
    if not job.is_compilable:  # a surface with an entry for each pair of points, or a polynomial
        return (n / 10, 15 * n) if job.max_neighbors else (10, 300)
    slots = 1500 if job.is_gaussian else min(30 * k + 300, 1000)
    if not has_numba:
        return (45 + 0.15 * k if job.shares_windows else 60 + 5 * k), slots
    window_ns = min(0.7 * k, 120) if job.is_gaussian else min(0.3 * k, 35)
    if job.shares_windows and job.series_count >= tuning.MIN_SERIES_FOR_WEIGHT_CACHE:
        window_ns = min(window_ns, (0.05 if job.pass_count == 1 else 0.2) * k)
    return 10 + window_ns, slots


def estimate_cpu_ns(job: WorkloadProfile, core_ns: float, workers: int) -> float:
    """Return the time on `workers` threads, given `core_ns` for one point in one pass."""
    min_split_points = tuning.MIN_POINTS_FOR_SPLIT
    if job.surface_pair_count:
        min_split_points = tuning.MIN_SURFACE_POINTS_FOR_SPLIT
    thread_count = min(workers, max(job.series_count, job.point_count // min_split_points))
    return job.total_points * max(job.pass_count * core_ns / thread_count, SERIAL_NS_PER_POINT)


def estimate_transfer_ns(job: WorkloadProfile, copy_thread_count: int) -> float:
    """Return the time to move y, the result, and x if it is not shared."""
    size_factor = (0.5 if job.allows_float32 else 1) * (1 if job.shares_windows else 1.5)
    ns_per_point = max(BUS_NS_PER_POINT, COPY_NS_PER_POINT / copy_thread_count)
    return job.total_points * size_factor * ns_per_point


def estimate_launch_ns(job: WorkloadProfile) -> float:
    """Return the Python time for one chunk on a GPU."""
    return 1e6 + 3e5 * job.pass_count if job.has_many_launches else 5e5


def estimate_kernel_ns(
    job: WorkloadProfile, slots: float, gpu: CudaDevice, uses_float32: bool
) -> float:
    """Return the time of the kernels, given `slots` for one point in one pass."""
    slowdown = 1 if uses_float32 else max(FLOAT64_SLOT_FRACTION * gpu.float64_slowdown, 1)
    total_slots = job.total_points * job.pass_count * slots
    return total_slots * slowdown / (SLOTS_PER_NS * gpu.multiprocessor_count)
