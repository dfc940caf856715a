"""The package in a process: imports, threads, forks, signals and missing extras."""

import os
import platform
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import gpusmooth
from gpusmooth._engines.row_ops import RowOps

SCRIPT_PRELUDE = (
    "import sys, numpy as np, gpusmooth\ny = np.random.default_rng(0).random((300, 300))\n"
)


def run_script(code, directory, **environment):
    (script := directory / "script.py").write_text(SCRIPT_PRELUDE + textwrap.dedent(code))
    process = subprocess.run(
        [sys.executable, script],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert process.returncode == 0, process.stderr
    return process


def test_import_and_a_small_job_load_no_extra(tmp_path):
    code = "gpusmooth.lowess(y[0, :100]); gpusmooth.compat.lowess(*y[:2, :99]); print(*sys.modules)"
    extras = "numba cupy scipy pandas xarray dask torch jax matplotlib tqdm statsmodels"
    assert not set(run_script(code, tmp_path).stdout.split()) & set(extras.split())


def test_large_job_without_numba_warns_once(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("always")
        sys.modules["numba"] = None
        gpusmooth.lowess(y[:20], frac=0.05)
        print("small", file=sys.stderr)
        large_y = np.tile(y[:, :30], (30, 1))
        for _ in range(2):
            assert np.isfinite(gpusmooth.lowess(large_y, x=large_y[::-1])).all()
        try:
            gpusmooth.lowess(y, engine="compiled")
        except ImportError as error:
            print(error)
    """
    process = run_script(code, tmp_path)
    assert process.stderr.startswith("small") and process.stderr.count("numba extra") == 1
    assert "script.py" in process.stderr and "needs Numba" in process.stdout


def get_blas_thread_counts():
    return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


def test_concurrent_callers_get_identical_results(rng, engine):
    before = get_blas_thread_counts()
    batches = rng.standard_normal((8, 400, 60))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda y: gpusmooth.lowess(y, engine=engine), batches))
    assert_array_equal(results, [gpusmooth.lowess(y, engine=engine) for y in batches])
    assert before.items() <= get_blas_thread_counts().items()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools_give_identical_results(tmp_path, method):
    code = f"""
        import multiprocessing, threading
        if __name__ == "__main__":
            expected = gpusmooth.lowess(y)
            threading.Thread(target=gpusmooth.lowess, args=[np.tile(y, (30, 1))]).start()
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                results = pool.map(gpusmooth.lowess, [y] * 3)
            print(all(np.array_equal(actual, expected) for actual in results))
    """
    assert run_script(code, tmp_path).stdout.strip() == "True"


def test_numba_runs_without_a_cache_directory(tmp_path):
    pytest.importorskip("numba")
    code = """
        import numba.core.caching
        numba.core.caching.CacheImpl._locator_classes = []
        actual = gpusmooth.lowess(y[0, :30], engine="compiled", it=0)
        print(np.allclose(actual, gpusmooth.lowess(y[0, :30], it=0)))
    """
    assert run_script(code, tmp_path).stdout.strip() == "True"


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address space limit")
def test_long_series_fits_under_a_memory_limit(tmp_path, engine):
    code = f"""
        import resource
        def smooth(y):
            return gpusmooth.lowess(y, engine="{engine}", neighbors=50, it=1, workers=2)
        smooth(y), smooth(y[0])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        print(np.isfinite(smooth(y.ravel())).all())  # its full matrix would take 65 GB
    """
    assert run_script(code, tmp_path).stdout.strip() == "True"


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_ctrl_c_stops_all_worker_threads(tmp_path, engine):
    code = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def smooth(n, it):
            gpusmooth.lowess(np.resize(y, n), it=it, engine="{engine}")
        smooth(300, 1)
        threading.Timer(1, os.kill, [os.getpid(), {int(signal.SIGINT)}]).start()
        try:
            smooth(10**6, 10**5)
        except KeyboardInterrupt:
            print(sum(thread.name.startswith("gpusmooth") for thread in threading.enumerate()))
    """
    assert run_script(code, tmp_path).stdout.strip() == "0"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_kernels_compile_without_avx_512(tmp_path):
    pytest.importorskip("numba")
    code = """
        y[:, ::7], x = np.nan, np.random.default_rng(1).random((300, 2))
        for function, options in [(gpusmooth.lowess, {}), (gpusmooth.lowess_nd, {"x": x})]:
            a, b = (function(y[:2], frac=0.1, engine=e, **options) for e in ("compiled", "matrix"))
            np.testing.assert_allclose(a, b, atol=1e-9)
    """
    run_script(code, tmp_path, NUMBA_CPU_NAME="generic")


def test_progress_bar_counts_all_series(rng, capsys):
    pytest.importorskip("tqdm")
    gpusmooth.lowess(rng.random((3000, 30)), progress=True)
    assert "3000/3000" in capsys.readouterr().err


def test_demo_prints_device_and_small_error(capsys, monkeypatch):
    from gpusmooth import __main__ as demo

    monkeypatch.setattr(demo, "SERIES_COUNT", 20)
    demo.main()
    stdout = capsys.readouterr().out
    assert stdout.startswith("Device: ") and float(stdout.split("signal: ")[1].split()[0]) < 0.06


@pytest.mark.parametrize("kind", ["normal", "ties", "geometric", "signed", "adjacent"])
def test_selection_equals_sorting_on_extreme_rows(rng, kind):
    cpu = pytest.importorskip("gpusmooth._engines.cpu.engine", exc_type=ModuleNotFoundError)
    shape = (50, 301)
    values = {
        "normal": rng.standard_normal(shape),
        "ties": rng.integers(-1, 2, shape).astype(float),
        "geometric": 10.0 ** rng.uniform(-300, 300, shape),
        "signed": rng.choice([-1, 0, 1], shape) * 10.0 ** rng.uniform(-320, 308, shape),
        "adjacent": 1 + 2.0 ** -rng.integers(1, 53, shape),
    }[kind]
    values[rng.random(shape) < 0.2] = np.inf
    engine = cpu.CpuEngine(0)
    doubled_ranks = rng.integers(0, 2 * engine.rows.count_true(values < np.inf) - 1, (50, 9))
    arguments = (values, np.array([[301]]), doubled_ranks)
    actual = engine.rows.select_ranks(*arguments)
    expected = RowOps(engine.arrays, engine.cancellation).select_ranks(*arguments)
    assert_allclose(actual, expected, 0, 1e-323)  # halving rounds the last bit of a subnormal


def test_blas_limits_are_restored_after_overlapping_calls(tmp_path):
    code = """
        import threading, threadpoolctl
        from gpusmooth._stats import smoother
        def get_thread_counts():
            return [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        def run_blocked(chunk):
            it = chunk.model.it
            started[it].set(), released[it].wait()
            return original(chunk)
        def run_call(it):
            gpusmooth.lowess(y, it=it, frac=0.05, engine="matrix", workers=2)
            ended[it].set(), finished.wait()  # keep the thread alive, as a pool does
        started, released, ended = ([threading.Event(), threading.Event()] for _ in range(3))
        before, finished = get_thread_counts(), threading.Event()
        original = smoother.compute_lowess.function
        blocked_spec = smoother.compute_lowess.make_variant("blocked", function=run_blocked)
        smoother.compute_lowess = blocked_spec
        for it in range(2):
            threading.Thread(target=run_call, args=[it]).start(), started[it].wait()
        during = get_thread_counts()
        for it in range(2):
            released[it].set(), ended[it].wait()
        with threadpoolctl.threadpool_limits(1):
            settable = get_thread_counts()
        print(before == get_thread_counts(), set(during), set(settable)), finished.set()
    """
    assert run_script(code, tmp_path, OPENBLAS_NUM_THREADS="2").stdout.strip() == "True {1} {1}"


def test_call_succeeds_after_the_main_thread_has_ended(tmp_path, engine):
    code = f"""
        import threading
        def smooth_after_main_thread():
            threading.main_thread().join()
            for data in (y, y.ravel()):
                print(gpusmooth.lowess(data, neighbors=9, it=0, engine="{engine}", workers=2).size)
        threading.Thread(target=smooth_after_main_thread).start()
    """
    assert run_script(code, tmp_path).stdout.split() == ["90000"] * 2


COMPILE_ONE_KERNEL = """
    from gpusmooth._engines.cpu import compile, engine
    values, mask = np.array([[1.0, 2.0]]), np.array([[False, True]])
    print(engine.CpuEngine(0).rows.compact(values, mask, 5.0)[0, 1])
    (kernel,) = compile._kernel_cache.values()
    print(len(kernel.stats.cache_hits))
"""


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_truncated_files_in_numba_cache_are_replaced(tmp_path, suffix):
    pytest.importorskip("numba")

    def get_result_and_hits():
        process = run_script(COMPILE_ONE_KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
        return process.stdout.split()

    assert get_result_and_hits() == ["5.0", "0"]
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert get_result_and_hits() == ["5.0", "0"]
    assert get_result_and_hits() == ["5.0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_full_disk_only_disables_the_cache(tmp_path):
    pytest.importorskip("numba")
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    process = run_script(limit + COMPILE_ONE_KERNEL, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    assert process.stdout.split() == ["5.0", "0"]


def test_editing_engine_source_invalidates_the_numba_cache(tmp_path):
    pytest.importorskip("numba")
    package = tmp_path / "gpusmooth"
    shutil.copytree(gpusmooth.__path__[0], package, ignore=shutil.ignore_patterns("__pycache__"))

    def get_result_and_hits(first_line=""):
        return run_script(f"\n    {first_line}{COMPILE_ONE_KERNEL}", tmp_path).stdout.split()

    def format_edit(name, old, new):
        file = package / "_engines" / name
        assert old in file.read_bytes()
        path = f"__import__('pathlib').Path({str(file)!r})"
        return f"{path}.write_bytes({path}.read_bytes().replace({old!r}, {new!r}))"

    # An upgrade under a running program must not store the old code as the new.
    edit = format_edit("kernels/rows.py", b"splat(fill_value)", b"splat(2.0 * fill_value)")
    assert get_result_and_hits(f"import gpusmooth._engines.kernels.rows; {edit}") == ["5.0", "0"]
    assert get_result_and_hits() == ["10.0", "0"]
    edit = format_edit("specialize.py", b"Specialization", b"Copying")
    assert get_result_and_hits(edit) == ["10.0", "0"]


def test_disabled_numba_jit_falls_back_to_matrix_engine(tmp_path):
    pytest.importorskip("numba")
    code = """
        print(np.allclose(gpusmooth.lowess(y[:20])[0], gpusmooth.lowess(y[0])))
        try:
            gpusmooth.lowess(y, engine="compiled")
        except ImportError as error:
            print(error)
    """
    stdout = run_script(code, tmp_path, NUMBA_DISABLE_JIT="1").stdout
    assert stdout.startswith("True") and "NUMBA_DISABLE_JIT is set" in stdout
