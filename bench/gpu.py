"""The GPU benchmark: the headline calls, the test suite on CuPy, the other calls, and the sweeps.

GPU time is scarce, so each row is printed when it is known, and a step that fails does not stop the
others. It only sets the exit status.
"""

import collections
import concurrent.futures
import contextlib
import importlib.util
import subprocess
import sys
import time
import warnings
from functools import partial
from unittest import mock

import gpusmooth
from gpusmooth._engines.cuda.device import get_cuda_device, get_cuda_unavailable_reason
from gpusmooth._engines.cuda.launcher import CudaLauncher

from . import peers
from .baseline import compute_naive_lowess
from .gpu_calls import (
    CALLS,
    DEFAULT_SHAPE,
    FEATURE_CALLS,
    HEADLINE_CALLS,
    UnavailableError,
    get_batch,
    is_emulated,
    to_gpu,
)
from .gpu_sweeps import SWEEPS
from .measure import (
    CORE_COUNT,
    ROOT,
    check_agreement,
    format_layout,
    format_ms,
    format_ratio,
    format_table,
    measure_seconds,
)

TEST_TIMEOUT_SECONDS = 240
WARM_UP_TIMEOUT_SECONDS = 90  # for one call
LAST_START_SECONDS = 480  # no row starts later than this
MIN_TIMED_SECONDS = 0.2  # for which a call is repeated
GPU_BYTES_PER_PROCESS = 6 * 2**30  # that a process of the warm-up may need

PROFILED_CALL_NAMES = "shared", "per_series", "band", "stl_missing", "long"
COMPARED_BATCHES = [(frac, layout) for frac in (0.1, 2 / 3) for layout in ("shared", "per-series")]
HOST_DATA = {  # conversions of y; the series stay along the last axis
    "rows of float64": lambda y: y,
    "rows of float32": lambda y: y.astype("float32"),
    "time first, float64": lambda y: y.copy("F"),
    "time first, int16": lambda y: (1000 * y).astype("int16", "F"),
    "a tenth of the rows": lambda y: y[: -(-len(y) // 10)],
    "a hundredth of the rows": lambda y: y[: -(-len(y) // 100)],
}


def format_verdict(milliseconds, floor_ms, aim_ms):
    if milliseconds > floor_ms:
        return "MISSES THE FLOOR"
    return "meets the floor" if milliseconds > aim_ms else "meets the aim"


def run_call_in_subprocess(name):
    """Run the call `name` once. A failure is ignored, since the call's own row reports it."""
    command = [sys.executable, "-m", "bench.gpu_calls", name]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, cwd=ROOT, capture_output=True, timeout=WARM_UP_TIMEOUT_SECONDS)


class GpuBenchmark:
    """Each `measure_` method returns one table row."""

    def __init__(self):
        import cupy

        self.xp, self.gpu, self.start_time = cupy, get_cuda_device(), time.perf_counter()
        self.failures = []

    @property
    def elapsed_seconds(self):
        return time.perf_counter() - self.start_time

    @contextlib.contextmanager
    def warm_kernel_cache(self, names):
        """Compile the kernels of the calls `names` in other processes, during the `with` block."""
        process_count = max(1, min(CORE_COUNT, self.gpu.total_bytes // GPU_BYTES_PER_PROCESS))
        with concurrent.futures.ThreadPoolExecutor(process_count) as pool:
            pool.map(run_call_in_subprocess, [] if is_emulated() else names)
            yield

    def generate_rows(self, measure, cases):
        """Yield `measure(*case)` for each of `cases`, or a row that says why it is missing."""
        for index, case in enumerate(cases):
            if self.elapsed_seconds > LAST_START_SECONDS and not is_emulated():
                yield [f"no time left for {len(cases) - index} more rows"]
                return
            try:
                # A failed kernel must fail its row, instead of timing the matrix engine.
                with warnings.catch_warnings(action="error", category=RuntimeWarning):
                    row = measure(*case)
            except UnavailableError as error:
                row = [f"{case[0]}: skipped, {error}"]
            except (Exception, SystemExit) as error:
                self.failures.append(f"{str(case[0])[:60]}: {type(error).__name__}: {error}"[:300])
                row = [f"FAILED: {self.failures[-1]}"]
            self.xp.get_default_memory_pool().free_all_blocks()
            yield row

    def make_table(self, header, measure, cases):
        return format_table(header, self.generate_rows(measure, list(cases)))

    def time_call(self, call):
        """Return the shortest wall time of `call` and of the GPU's work that it starts."""

        def call_and_synchronize():
            call()
            self.gpu.device.synchronize()

        if not is_emulated():
            return measure_seconds(call_and_synchronize, MIN_TIMED_SECONDS)
        start_time = time.perf_counter()
        call_and_synchronize()
        return time.perf_counter() - start_time

    def measure_call(self, label, make_call, floor_ms, aim_ms):
        seconds = self.time_call(make_call())
        if floor_ms is None:
            return [label, format_ms(seconds), "–", "–", "–"]
        verdict = format_verdict(1000 * seconds, floor_ms, aim_ms)
        return [label, format_ms(seconds), floor_ms, aim_ms, verdict]

    def measure_sweep(self, timed_call, constant_name, values, module):
        call, entries = timed_call.make_call(), []
        labeled_values = values.items() if isinstance(values, dict) else [(v, v) for v in values]
        for label, value in list(labeled_values)[: 1 if is_emulated() else None]:
            with mock.patch.object(module, constant_name, value):
                entries.append(f"{label}: {format_ms(self.time_call(call))}")
        return [timed_call.label, constant_name, "; ".join(entries)]

    def measure_kernels(self, name):
        """Measure each kernel's fraction of a call. The rest is CuPy's kernels and idle time."""
        call = CALLS[name].make_call()
        total_time, events = self.time_call(call), []
        original_launch = CudaLauncher.launch_grid

        def launch_with_events(launcher, module, kernel_name, grid, **arguments):
            start, end = self.xp.cuda.Event(), self.xp.cuda.Event()
            start.record()
            original_launch(launcher, module, kernel_name, grid, **arguments)
            end.record()
            events.append((kernel_name, start, end))

        with mock.patch.object(CudaLauncher, "launch_grid", launch_with_events):
            call()
        self.gpu.device.synchronize()
        fractions = collections.Counter()
        for kernel_name, start, end in events:
            fractions[kernel_name] += self.xp.cuda.get_elapsed_time(start, end) / 1000 / total_time
        entries = ", ".join(f"{key} {fraction:.0%}" for key, fraction in fractions.most_common())
        return [CALLS[name].label, format_ms(total_time), entries, f"{1 - fractions.total():.0%}"]

    def measure_host_input(self, label, convert):
        y, x = get_batch(DEFAULT_SHAPE, "shared")
        call = partial(gpusmooth.lowess, convert(y), x=x, frac=0.1)
        times = [self.time_call(partial(call, device=name)) for name in ("cuda", None, "auto")]
        return [label, *map(format_ms, times)]

    def measure_speedups(self, frac, layout):
        """Compare `lowess` with the full-matrix baseline on the GPU, and with the CPU libraries."""
        y, x = get_batch(DEFAULT_SHAPE, layout)
        call = partial(gpusmooth.lowess, to_gpu(y), x=to_gpu(x), frac=frac)
        gpu_time = self.time_call(call)
        row_count = len(y) if layout == "shared" else 1 if is_emulated() else 200
        gpu_y, gpu_x = to_gpu(y[:row_count]), to_gpu(x[:row_count] if x.ndim > 1 else x)
        call_baseline = partial(compute_naive_lowess, self.xp, gpu_y, gpu_x, frac)
        baseline_time = self.time_call(call_baseline) * len(y) / row_count
        check_agreement("the baseline", call().get(), call_baseline().get())
        cpu_speedup = "–"
        if timings := peers.time_exact_references(y, x, frac, 3, include_slow=False):
            cpu_time, library = min((timing.seconds, name) for name, timing in timings.items())
            cpu_speedup = f"{format_ratio(cpu_time, gpu_time)} {library}"
        label = f"{frac:.2g}, {format_layout(layout)}"
        return [label, format_ms(gpu_time), format_ratio(baseline_time, gpu_time), cpu_speedup]

    def measure_throughput(self, label):
        source = self.xp.ones(2**12 if is_emulated() else 2**27)
        matrix = self.xp.ones((64 if is_emulated() else 8000,) * 2)
        bandwidth = 2 * source.nbytes / self.time_call(source.copy)
        flops = 2 * len(matrix) ** 3 / self.time_call(lambda: matrix @ matrix)
        return [label, f"{bandwidth / 1e9:,.0f}", f"{flops / 1e12:.2f}"]

    def run_tests(self, timeout):
        """Run the tests on CuPy, and return a sentence with the result."""
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=20"]
        if is_emulated():  # a dry run needs only one test; the full suite runs separately
            command += ["-p", "emulated_cuda", "-k", "mauna_loa and cupy-compiled"]
        else:
            command += ["-k", "(cupy or cuda) and not compiles"]
            if importlib.util.find_spec("xdist"):
                command += ["-n", str(min(CORE_COUNT, 16))]
        try:
            if not subprocess.run(command, cwd=ROOT, timeout=timeout).returncode:
                return "The tests passed."
            self.failures.append("a test failed")
        except subprocess.TimeoutExpired:
            self.failures.append(f"the tests were stopped after {timeout:.0f} s")
        return f"FAILED: {self.failures[-1]}."


def generate_sections(benchmark):
    """Yield the benchmark's tables and sentences, the most important first."""
    make_table, call_header = benchmark.make_table, ["call", "ms", "floor", "aim", "result"]
    with benchmark.warm_kernel_cache(HEADLINE_CALLS):
        get_batch(DEFAULT_SHAPE, "shared")
    yield make_table(call_header, benchmark.measure_call, HEADLINE_CALLS.values())
    with benchmark.warm_kernel_cache(FEATURE_CALLS):
        yield benchmark.run_tests(TEST_TIMEOUT_SECONDS)
    yield make_table(call_header, benchmark.measure_call, FEATURE_CALLS.values())
    yield make_table(["call", "constant", "ms"], benchmark.measure_sweep, SWEEPS)
    header = ["call", "ms", "kernels", "other"]
    yield make_table(header, benchmark.measure_kernels, zip(PROFILED_CALL_NAMES))
    header = ["NumPy data", '`device="cuda"` ms', f"on {CORE_COUNT} cores ms", '`"auto"` ms']
    yield make_table(header, benchmark.measure_host_input, HOST_DATA.items())
    header = ["frac, x", "ms", "speedup over the baseline", "over the fastest CPU library"]
    yield make_table(header, benchmark.measure_speedups, COMPARED_BATCHES)
    header = ["GPU", "copies GB/s", "float64 products TFLOP/s"]
    yield make_table(header, benchmark.measure_throughput, [[benchmark.gpu.name]])
    yield f"FAILED: {'; '.join(benchmark.failures)}." if benchmark.failures else "Nothing failed."


def generate_tables():
    if reason := get_cuda_unavailable_reason():
        raise SystemExit(f"There is no GPU: {reason}. `python -m bench dry_run` needs none.")
    benchmark = GpuBenchmark()
    for text in generate_sections(benchmark):
        yield None, f"{text}\n\n({benchmark.gpu.name}, after {benchmark.elapsed_seconds:.0f} s)"
    if benchmark.failures:
        raise SystemExit(1)
