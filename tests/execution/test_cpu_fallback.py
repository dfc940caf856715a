"""Incompatible Numba installations, thread limits, and interruptible waits."""

import os
import queue
import threading
import time
import tomllib
from pathlib import Path

import joblib
import pytest
from execution.test_runtime import run_script

import gpusmooth
from gpusmooth._engines.versions import MIN_VERSIONS
from gpusmooth._execution import process
from gpusmooth._lib import threads

NUMBA_FAULTS = {
    "0.60.0 is not supported": "numba.__version__ = '0.60.0'",
    "LiteralUnroll": "del numba.core.untyped_passes.LiteralUnroll",  # fails at import
    "_module_pass_manager": "del numba.core.codegen.CPUCodegen._module_pass_manager",
    "cannot be imported": "sys.modules['llvmlite'] = None; del sys.modules['numba']",
}


@pytest.mark.parametrize("cause", NUMBA_FAULTS)
def test_incompatible_numba_warns_once_and_uses_the_matrix_engine(tmp_path, cause):
    pytest.importorskip("numba")
    code = f"""
        import warnings, numba
        {NUMBA_FAULTS[cause]}
        warnings.simplefilter("always")
        for data in (y[:60], y[0]):
            actual = gpusmooth.lowess(data, frac=0.1, workers=2)
            expected = gpusmooth.lowess(data, frac=0.1, workers=2, engine="matrix")
            assert np.array_equal(actual, expected)
        try:
            gpusmooth.lowess(y, engine="compiled")
        except ImportError as error:
            print(error)
    """
    result = run_script(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path))
    assert result.stderr.count("Warning: ") == 1 and "script.py" in result.stderr
    assert cause in result.stderr and cause in result.stdout


def test_minimum_versions_match_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    for extra, library in [("numba", "numba"), ("cuda12", "cupy"), ("cuda13", "cupy")]:
        assert ">={}.{}".format(*MIN_VERSIONS[library]) in extras[extra][0]


@pytest.fixture
def set_cpu_limits(monkeypatch):
    """Simulate 16 cores, and return a function that sets the CPU quota and thread limits."""

    def set_limits(quota, variables):
        monkeypatch.setattr(joblib, "cpu_count", lambda: quota)
        for name, value in zip(process.THREAD_LIMIT_VARIABLES, variables, strict=True):
            monkeypatch.setenv(name, value)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(process, "_apply_cpu_quota", process._apply_cpu_quota.__wrapped__)
    return set_limits


@pytest.mark.parametrize(
    ("quota", "variables", "workers", "expected"),
    [
        (16, ("", ""), None, 16),
        (3, ("", ""), None, 3),
        (16, ("4,2", ""), None, 4),
        (16, ("8", " 5"), None, 5),
        (16, ("0", "all"), None, 16),
        (16, ("64", "-1"), None, 16),
        (2, ("1", "1"), 6, 6),
    ],
)
def test_thread_count_follows_the_limits(
    set_cpu_limits, caplog, rng, quota, variables, workers, expected
):
    set_cpu_limits(quota, variables)
    with caplog.at_level("DEBUG", "gpusmooth"):
        gpusmooth.lowess(rng.random((600, 30)), it=0, engine="matrix", workers=workers)
    assert f"on {expected} threads" in caplog.text


def test_default_workers_run_after_the_main_thread_has_ended(tmp_path):
    code = """
        import threading
        def smooth_after_main_thread():
            threading.main_thread().join()
            print(gpusmooth.lowess(y, neighbors=9, it=0, engine="matrix").size)
        threading.Thread(target=smooth_after_main_thread).start()
    """
    assert run_script(code, tmp_path, OMP_NUM_THREADS="2").stdout.strip() == "90000"


def test_every_wait_for_a_worker_has_a_timeout(monkeypatch):
    timeouts, original_join = [], threading.Thread.join

    class RecordingQueue(queue.SimpleQueue):
        def get(self, timeout=None):
            timeouts.append(timeout)
            return super().get(timeout=timeout)

    def record_join(thread, timeout=None):
        timeouts.append(timeout)
        original_join(thread, timeout)

    def sleep_and_fail(seconds):
        time.sleep(seconds)
        raise ValueError(seconds)

    monkeypatch.setattr(queue, "SimpleQueue", RecordingQueue)
    monkeypatch.setattr(threading.Thread, "join", record_join)
    with pytest.raises(ValueError):
        list(threads.map_in_threads(sleep_and_fail, [0.15, 0.4], 2))
    assert set(timeouts) == {threads.POLL_INTERVAL_SECONDS}
    assert not any(thread.name == "gpusmooth" for thread in threading.enumerate())
