"""Unusable GPUs, incompatible CuPy installations, allocators, pinned memory and default streams."""

import gc
import multiprocessing
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpusmooth
from gpusmooth._engines import tuning
from gpusmooth._engines.cuda import device as cuda_device
from gpusmooth._engines.cuda import support
from gpusmooth._execution import plan, process
from gpusmooth._execution.frameworks.dlpack import open_views


@pytest.fixture(autouse=True)
def reset_cuda_state(cupy, monkeypatch):
    """Clear the cached checks, and make the cost model prefer the GPU for a small workload."""
    monkeypatch.setattr(plan, "estimate_cost_per_point", lambda workload: (1e6, 1))
    monkeypatch.setattr(tuning, "MAX_POINTS_WITHOUT_JIT", 10**4)  # so the CPU compiles nothing
    monkeypatch.setattr(process, "_issued_warnings", {})
    cached_checks = cuda_device.get_cuda_unavailable_reason, support.get_transpiler_error
    for check in cached_checks:
        check.cache_clear()
    yield
    for check in cached_checks:
        check.cache_clear()


@pytest.fixture
def y(rng):
    return np.where(rng.random((12, 60)) < 0.1, np.nan, rng.standard_normal((12, 60)))


def check_result(y, device, convert=np.asarray):
    """Compare two calls with the CPU's matrix engine, and return the messages of their warnings."""
    expected = gpusmooth.lowess(y, it=1, engine="matrix")
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            actual = gpusmooth.lowess(convert(y), it=1, device=device)
            assert_allclose(actual if convert is np.asarray else actual.get(), expected, 0, 1e-9)
    return [str(warning.message) for warning in caught]


def raise_out_of_memory(*arguments):
    raise sys.modules["cupy"].cuda.runtime.CUDARuntimeError(support.OUT_OF_MEMORY)


def test_auto_uses_a_working_gpu(y, caplog):
    with caplog.at_level("DEBUG", "gpusmooth"):
        assert not check_result(y, "auto")
    assert "CudaEngine" in caplog.text and "Retrying" not in caplog.text


@pytest.mark.parametrize("stage", ["planning", "context creation", "execution"])
def test_auto_falls_back_and_cuda_raises_when_out_of_memory(
    cupy, install_device, monkeypatch, caplog, y, stage
):
    gc.collect()  # arrays of earlier tests would keep partly free blocks in the pool
    cupy.get_default_memory_pool().free_all_blocks()
    if stage == "planning":
        install_device(free_memory=0)
    elif stage == "context creation":
        monkeypatch.setattr(cuda_device, "get_cuda_device", raise_out_of_memory)
    allocator = cupy.cuda.get_allocator() if stage == "context creation" else raise_out_of_memory
    with cupy.cuda.using_allocator(allocator), caplog.at_level("DEBUG", "gpusmooth"):
        assert not check_result(y, "auto")
        assert ("Retrying on the CPU" in caplog.text) == (stage != "planning")
        with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="Free GPU memory.*'auto'"):
            gpusmooth.lowess(y, device="cuda")


def test_gpu_too_old_for_nvrtc_reports_the_remedy(cupy, monkeypatch, y):
    monkeypatch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: (990,))
    monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", lambda: (13, 0))
    (message,) = check_result(y, "auto")
    assert "cuda12 extra" in message
    with pytest.raises(RuntimeError, match="compute capability.*cuda12 extra"):
        gpusmooth.lowess(y, device="cuda")


def check_forked_child(y):
    assert not check_result(y, "auto")
    with pytest.raises(RuntimeError, match="'spawn'"):
        gpusmooth.lowess(y, device="cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_child_forked_after_cuda_initialization_uses_the_cpu(y):
    check_result(y, "cuda")
    child = multiprocessing.get_context("fork").Process(
        target=check_forked_child, args=[y], daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_fork_after_another_library_initialized_cuda_uses_the_cpu(cupy, monkeypatch, y):
    def raise_initialization_error():
        raise cupy.cuda.runtime.CUDARuntimeError(support.INITIALIZATION_ERROR)

    monkeypatch.setattr(cuda_device, "get_cuda_device", raise_initialization_error)
    check_forked_child(y)


@pytest.mark.parametrize("cause", ["13.6.0 is not supported", "_transpile_func_obj"])
def test_incompatible_cupy_warns_once(cupy, monkeypatch, caplog, y, cause):
    if cause == "_transpile_func_obj":
        monkeypatch.delattr("cupyx.jit._compile._transpile_func_obj")
    else:
        monkeypatch.setattr(cupy, "__version__", "13.6.0")
        assert cause in plan.get_tensor_view_error()
    with caplog.at_level("DEBUG", "gpusmooth"):
        (message,) = check_result(y, "auto")
        assert cause in message and "CupyMatrixEngine" not in caplog.text
        assert not check_result(y, "cuda") + check_result(y, None, cupy.asarray)
    assert "CupyMatrixEngine" in caplog.text and "CudaEngine" not in caplog.text


def test_transfers_work_without_pinned_memory(cupy, install_device, monkeypatch, y):
    from gpusmooth._engines.cuda import pinned

    monkeypatch.setattr(pinned, "_pool", cupy.cuda.PinnedMemoryPool(raise_out_of_memory))
    assert not check_result(y, "cuda") + check_result(np.asfortranarray(y)[::-1], "cuda")


def test_pinned_memory_is_bounded(install_device, monkeypatch):
    from emulated_cuda import memory

    from gpusmooth._engines.cuda import pinned

    monkeypatch.setattr(pinned, "MAX_POOL_BYTES", 2**18)
    monkeypatch.setattr(tuning, "TRANSFER_SEGMENT_BYTES", 2**17)
    pinned._pool.free_all_blocks()
    gpu, initial_bytes = cuda_device.get_cuda_device(), memory.pinned.used_bytes()
    for exponent in range(8, 18):
        array = np.arange(2.0**exponent + 1)[None]
        for actual in [gpu.download(gpu.upload(array)) for _ in range(4)]:
            assert np.array_equal(actual, array)
            assert memory.pinned.used_bytes() - initial_bytes <= 2**18


def test_auto_uses_an_allocator_that_has_reserved_all_memory(cupy, install_device, caplog, y):
    """As with RMM's pool, the driver reports no free memory although allocations succeed."""

    def allocate_reserved(size):
        address = sys.modules["emulated_cuda"].runtime.memory.device.allocate(size)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, 0), 0)

    def allocate(size):
        sizes.append(size)
        return pool.malloc(size and size + 1)

    pool, sizes = cupy.cuda.MemoryPool(allocate_reserved), []
    cupy.get_default_memory_pool().free_all_blocks()
    install_device(free_memory=0)
    with cupy.cuda.using_allocator(allocate), caplog.at_level("DEBUG", "gpusmooth"):
        assert not check_result(y, "auto")
    assert f"CudaEngine (in float64), in chunks of {len(y)} series" in caplog.text
    assert "Retrying" not in caplog.text and y.nbytes in sizes


def test_thread_limit_caps_the_streams(monkeypatch, caplog, y):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(tuning, "STREAMED_CHUNK_POINTS", 3 * y.shape[1])
    with caplog.at_level("DEBUG", "gpusmooth"):
        gpusmooth.lowess(y, it=1, device="cuda")
    assert "on 2 threads" in caplog.text


def test_tensors_use_the_legacy_stream_under_per_thread_default_stream(cupy, monkeypatch):
    class Tensor:
        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, stream, **options):
            assert stream == 1
            return array.__dlpack__(stream=stream, **options)

    monkeypatch.setenv("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "1")
    array = cupy.zeros(3)
    with open_views(0) as views:
        assert cupy.cuda.get_current_stream().ptr == 1
        assert views.view_input(Tensor()).data.ptr == array.data.ptr
