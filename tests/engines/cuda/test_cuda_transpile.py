"""The transpiler's temporary patches of CuPy, and the launcher's check of kernel arguments."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpusmooth._engines.cuda import modules
from gpusmooth._engines.cuda.device import get_cuda_device
from gpusmooth._engines.cuda.launcher import CudaLauncher


@pytest.fixture
def transpile(cupy):
    from gpusmooth._engines.cuda import transpile

    return transpile


def assert_cupy_is_unpatched():
    from cupyx import jit
    from cupyx.jit import _cuda_typerules, _cuda_types

    assert _cuda_typerules.get_ctype_from_scalar.__module__ == _cuda_typerules.__name__
    assert _cuda_types.Tuple.__hash__ is None
    assert jit._n_functions_upperlimit == 100


def test_cupy_is_restored_after_transpiling(transpile):
    assert_cupy_is_unpatched()
    transpile.transpile_module(modules.BRACKETS_MODULE)
    assert_cupy_is_unpatched()


def test_cupy_is_restored_after_an_error(transpile):
    with pytest.raises(KeyError, match="undefined_kernel"):
        transpile.transpile_module(modules.ModuleSpec(("undefined_kernel",)))
    assert_cupy_is_unpatched()


def test_cupy_is_restored_after_concurrent_transpiling(transpile):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(transpile.transpile_module, [modules.BRACKETS_MODULE] * 8))
    assert all(result == results[0] for result in results)
    assert_cupy_is_unpatched()


@pytest.mark.parametrize("mode", ["cuda", "numpy"])
def test_patches_do_not_change_the_kernels_of_other_threads(transpile, mode):
    from cupyx.jit import _compile, _cuda_types

    def scale(values):
        first, second = values[0], values[1]
        values[0] = first * 0.1 + second * 2

    def generate_source():
        types = (_cuda_types.CArray("float32", 1, True, True),)
        return _compile.transpile(scale, ["__global__"], mode, types, _cuda_types.void).code

    expected = generate_source()
    with transpile._patch_cupy(), ThreadPoolExecutor(1) as executor:
        assert executor.submit(generate_source).result() == expected


def test_kernel_function_names_are_unique(transpile):
    """`bind` merges the modules, so one function would replace another of the same name."""
    names = [
        name
        for module in transpile.SOURCE_MODULES
        for name, value in vars(module).items()
        if callable(value) and getattr(value, "__module__", None) == module.__name__
    ]
    assert len(names) == len(set(names))


def test_launch_checks_argument_names(cupy):
    def launch(**arguments):
        launcher = CudaLauncher(get_cuda_device())
        launcher.launch(modules.FLOAT64_ROW_MODULE, "count_true_kernel", 32, **arguments)

    mask, counts = cupy.ones((1, 5), bool), cupy.zeros((1, 1), np.int64)
    launch(counts=counts, mask=mask, segment_length=32)
    assert counts.item() == 5
    with pytest.raises(TypeError, match=r"\['segment_length'\] are missing"):
        launch(counts=counts, mask=mask)
    with pytest.raises(TypeError, match=r"\['fill'\] are unknown"):
        launch(counts=counts, mask=mask, segment_length=32, fill=0.0)
