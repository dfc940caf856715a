"""Host code of the GPU engines: streams, chunks, error recovery and device selection."""

import functools
import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda.device import get_cuda_unavailable_reason
from gpusmooth._execution.plan import plan_execution
from gpusmooth._execution.workload import WorkloadProfile
from gpusmooth._inputs.options import ExecutionOptions, ModelOptions


@pytest.fixture
def y(rng):
    y = rng.standard_normal((23, 120))
    y[::3, ::7] = np.nan
    return y


def assert_matches_cpu(y, **options):
    actual = gpusmooth.lowess(y, device="cuda", **options)
    assert isinstance(actual, np.ndarray)
    assert_allclose(actual, gpusmooth.lowess(y, **options), 0, 1e-9)


def test_host_data_streams_in_chunks(cupy, y, rng, monkeypatch):
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 3 * 120)
    assert_matches_cpu(y, x=rng.random(y.shape), frac=rng.uniform(0.2, 1, 23))
    assert_matches_cpu(np.ma.masked_invalid(y.T), axis=0, x=np.arange(120).astype("M8[D]"))


@pytest.mark.parametrize(
    "dtype", ["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", ">f8", ">i2", "g"]
)
def test_streaming_preserves_the_dtype_and_layout_of_3d_arrays(cupy, rng, monkeypatch, dtype):
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 5 * 40)
    cube = rng.integers(0, 2 if dtype == "?" else 200, (40, 3, 4)).astype(dtype)
    for view in (cube, cube[::-1, :, ::-2], np.asfortranarray(cube)):
        actual = gpusmooth.lowess(view, axis=0, it=0, device="cuda")
        expected = gpusmooth.lowess(view, axis=0, it=0)
        assert (actual.dtype, actual.strides) == (expected.dtype, expected.strides)
        assert_allclose(actual, expected, max(np.finfo(actual.dtype).eps, 1e-12), 1e-9)


def test_call_works_on_the_callers_stream_with_transposed_input(cupy, y):
    with cupy.cuda.Stream(non_blocking=True):
        actual = gpusmooth.lowess(cupy.asarray(y.T) + 1, axis=0).get()
    assert_allclose(actual.T, gpusmooth.lowess(y) + 1, 0, 1e-9)


def test_xarray_backed_by_cupy_matches_cpu(cupy, y):
    xr = pytest.importorskip("xarray")
    cube = xr.DataArray(cupy.asarray(y), {"time": np.arange(120).astype("M8[D]")}, ["b", "time"])
    assert_allclose(gpusmooth.lowess(cube, axis="time").data.get(), gpusmooth.lowess(y), 0, 1e-9)


def test_call_succeeds_under_a_pool_limit(cupy, y):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 2**19)
    try:
        assert_matches_cpu(np.tile(y, (8, 1)), it=1)
    finally:
        pool.set_limit(0)


@pytest.fixture
def fault(cupy, monkeypatch):
    """Make `fit_series_kernel` raise `fault.error` if `fault.predicate(row_count)` is true."""
    from gpusmooth._engines.cuda import transpile

    def get_faulty_kernel(spec, name, device_id):
        kernel = original_get_kernel(spec, name, device_id)

        def launch(grid, block, arguments, **options):
            fault.launch_count += 1
            row_count = max(len(argument) for argument in arguments if np.ndim(argument))
            if name == "fit_series_kernel" and fault.predicate(row_count):
                raise fault.error
            kernel.function(grid, block, arguments, **options)

        return kernel._replace(function=launch)

    original_get_kernel, fault = transpile.get_kernel, SimpleNamespace(launch_count=0)
    monkeypatch.setattr(transpile, "get_kernel", get_faulty_kernel)
    return fault


@pytest.mark.parametrize("source", ["pool", "driver", "runtime"])
def test_out_of_memory_halves_the_chunk_and_keeps_the_kernels(cupy, fault, y, source):
    fault.error = {
        "pool": MemoryError(),
        "driver": make_cuda_error(cupy.cuda.driver.CUDADriverError, 2),
        "runtime": make_cuda_error(cupy.cuda.runtime.CUDARuntimeError, 2),
    }[source]
    fault.predicate = lambda row_count: row_count > 5
    assert_matches_cpu(y, it=1)  # a warning would be an error
    fault.predicate = lambda _: True
    with pytest.raises(type(fault.error)):
        gpusmooth.lowess(y, device="cuda")


def make_cuda_error(error_type, status):
    """Bypass the constructor of `error_type`, which queries the driver for the message."""
    error = error_type.__new__(error_type)
    error.status = status
    return error


def test_failed_launch_disables_the_kernels_for_one_call_only(cupy, fault, y, monkeypatch):
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 6 * 120)
    fault.error, fault.predicate = RuntimeError("too many resources"), lambda _: True
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_matches_cpu(y)
    assert len(caught) == 1 and "too many resources" in str(caught[0].message)
    fault.predicate, fault.launch_count = lambda _: False, 0
    assert_matches_cpu(y)
    assert fault.launch_count >= 4  # one for each chunk


def test_compile_error_is_cached_and_does_not_affect_other_modules(cupy, y, monkeypatch):
    from gpusmooth._engines.cuda import transpile

    def transpile_or_fail(spec):
        if spec.pass_spec.degree == 0:
            attempts.append(spec)
            raise TypeError("no such intrinsic")
        return original_transpile(spec)

    original_transpile, attempts = transpile.transpile_module, []
    monkeypatch.setattr(transpile, "transpile_module", transpile_or_fail)
    for name in ("_compile_module", "get_kernel"):  # each gets an empty cache
        monkeypatch.setattr(transpile, name, functools.cache(getattr(transpile, name).__wrapped__))
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="no such intrinsic"):
            assert_matches_cpu(y, degree=0)
    assert_matches_cpu(y)
    assert len(attempts) == 1


@pytest.mark.parametrize(
    ("model", "series_count", "dtype", "workers", "expects_gpu"),
    [
        ("h100", 10, "float64", 2, False),
        ("h100", 10_000, "float64", 16, True),
        ("l4", 10_000, "float64", 2, True),
        ("l4", 10_000, "float64", 16, False),
        ("l4", 10_000, "float32", 16, True),
    ],
)
def test_auto_selects_the_gpu_only_where_it_is_faster(
    install_device, model, series_count, dtype, workers, expects_gpu
):
    install_device(model)
    options, is_float32 = ModelOptions(it=3), dtype == "float32"
    workload = WorkloadProfile(options, 4, series_count, 1000, 667, False, True, is_float32)
    plan = plan_execution(np.empty(0), workload, ExecutionOptions("auto", workers=workers))
    assert plan.is_streamed == expects_gpu


@pytest.mark.parametrize(
    ("series_count", "it", "workers", "expects_gpu"),
    [(10_000, 0, 16, True), (1000, 3, 16, True), (10_000, 0, 1, True), (100, 0, 16, False)],
)
def test_auto_selects_an_h100_for_shared_narrow_windows(
    install_device, series_count, it, workers, expects_gpu
):
    install_device("h100")
    options = ModelOptions(it=it)
    workload = WorkloadProfile(options, it + 1, series_count, 1000, 100, True, True, False)
    plan = plan_execution(np.empty(0), workload, ExecutionOptions("auto", workers=workers))
    assert plan.is_streamed == expects_gpu


def test_without_cupy_the_error_says_what_to_install(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('not here')")
    code = """
import numpy as np, gpusmooth
assert (gpusmooth.lowess(np.ones((3000, 1000)), it=0, device="auto") == 1).all()
gpusmooth.lowess(np.ones(5), device="cuda")
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    error = process.stderr.decode().splitlines()[-1]
    assert (
        error.startswith("RuntimeError") and "(not here)" in error and "cuda12 or cuda13" in error
    )


@pytest.mark.parametrize(("status", "message"), [(35, "driver is missing"), (100, "no CUDA GPU")])
def test_error_distinguishes_a_missing_driver_from_a_missing_gpu(monkeypatch, status, message):
    runtime = pytest.importorskip("cupy").cuda.runtime

    def raise_runtime_error():
        raise runtime.CUDARuntimeError(status)

    monkeypatch.setattr(runtime, "getDeviceCount", raise_runtime_error)
    assert message in get_cuda_unavailable_reason.__wrapped__()
