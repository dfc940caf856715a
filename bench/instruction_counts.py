"""Instructions, launches and synchronizations of the CUDA engine, counted on an emulated GPU."""

import sys

from support import cuda_counts

import gpusmooth

from .measure import format_layout, format_table, import_emulator


def count_lowess_workloads(workloads):
    """Yield a table row for each of `workloads`."""
    for workload in workloads:
        series_count, point_count, frac, layout, gpu, dtype = workload
        counts = cuda_counts.count_call(gpusmooth.lowess, workload, frac=frac)
        kernel_name = max(counts.kernels, key=lambda name: counts.kernels[name].issue_slots["all"])
        resources = import_emulator().get_resources(kernel_name)
        yield [
            f"{series_count} × {point_count:,}, {frac:.2g}, {format_layout(layout)}",
            f"{dtype} on {gpu.split(',')[0].upper()}",
            f"{cuda_counts.get_slots_per_point(counts, workload, 'float64'):,.0f}",
            f"{cuda_counts.get_slots_per_point(counts, workload, 'all'):,.0f}",
            counts.launches.total(),
            counts.synchronizations,
            f"{resources.registers}, {resources.spill_store_bytes}",
        ]


def count_functions():
    """Yield a table row for each public function."""
    for label, function in cuda_counts.FUNCTIONS.items():
        counts = cuda_counts.count_call(function, cuda_counts.Workload(20, 300, layout=0.2))
        yield [label, counts.launches.total(), counts.synchronizations]


def generate_tables():
    header = ["series × points, frac, x", "dtype and GPU", "float64 slots", "all slots"]
    header += ["launches", "synchronizations", "registers and spilled bytes of the main kernel"]
    workloads = cuda_counts.BATCHES + cuda_counts.SHORT_SERIES + cuda_counts.LONG_SERIES
    workloads += cuda_counts.FLOAT32_BATCHES
    yield "counts", format_table(header, count_lowess_workloads(workloads))
    header = ["20 × 300 with missing values", "launches", "synchronizations"]
    yield "function-counts", format_table(header, count_functions())
    module_count, kernel_count, nvrtc_seconds, _ = cuda_counts.measure_cold_call()
    version = sys.modules["cupy"].__version__
    yield (
        "cold-call",
        f"With CuPy {version}, a first call on four streams takes {nvrtc_seconds:.1f} s of NVRTC "
        f"on the CPU\n(modules: {module_count:.0f}, kernels: {kernel_count:.0f}).",
    )
