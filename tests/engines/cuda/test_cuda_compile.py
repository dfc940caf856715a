"""Compile the kernels to machine code with CuPy's transpiler and NVRTC, without a GPU."""

import io
import itertools
import re
from types import SimpleNamespace

import pytest
from support import cases

from gpusmooth._engines.cuda import modules
from gpusmooth._engines.cuda.banded import make_product_module
from gpusmooth._engines.cuda.gaussian import make_gaussian_pass_module
from gpusmooth._engines.cuda.series_launch import make_series_module
from gpusmooth._engines.formulas.local_fit import PassSpec

pytestmark = pytest.mark.usefixtures(
    "install_device"
)  # these are slow, so they run with the emulator


def generate_module_cases():
    """Yield (module, architecture): float64 for an H100 or an A100, and float32 for an L4."""
    fixed_modules = modules.JACOBI_MODULE, modules.CAUSAL_SEARCH_MODULE, modules.BRACKETS_MODULE
    yield from itertools.product(fixed_modules, ("80", "90"))
    for dtype, arch in [("float64", "90"), ("float32", "89"), ("float64", "80")]:
        yield modules.make_row_module(dtype), arch
        yield modules.make_long_row_module(dtype), arch
        for kernel, degree, is_variance in itertools.product(
            cases.KERNELS, range(3), (False, True)
        ):
            if arch == "80" and (kernel, degree) != ("tricube", 1):
                continue
            pass_spec = PassSpec(kernel, degree, is_variance)
            yield modules.make_pass_module(dtype, pass_spec, is_tiled=False, use_tree=False), arch
            for use_tree in (False, True) if pass_spec.is_polynomial else ():
                yield modules.make_pass_module(dtype, pass_spec, True, use_tree), arch


def format_test_id(value):
    if isinstance(value, str):
        return value
    return "-".join(map(str, (value.kernel_names[-1], value.value_dtype, *value.pass_spec)))


def compile_module(cupy, spec, arch, monkeypatch):
    """Return the CUDA source of `spec`, and the most bytes that one of its kernels spills."""
    from cupy.cuda import compiler

    from gpusmooth._engines.cuda.transpile import transpile_module

    class UnloadedModule(cupy.cuda.function.Module):
        def load(self, code):
            self.code = code

    # Only the query of the GPU's architecture and the loading of the binary are mocked.
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    monkeypatch.setattr(compiler, "function", SimpleNamespace(Module=UnloadedModule))
    monkeypatch.setattr(compiler, "_get_arch", lambda: arch)
    monkeypatch.setattr(
        compiler, "_get_arch_for_options_for_nvrtc", lambda arch: (f"-arch=sm_{arch}", "cubin")
    )
    (source, options, _), log = transpile_module(spec), io.StringIO()
    options = (*options, "--ptxas-options=-v")
    module = cupy._core.core.compile_with_cache(source, options, arch, log_stream=log)
    assert module.code.startswith(b"\x7fELF") and f"for 'sm_{arch}'" in log.getvalue()
    register_count = max(map(int, re.findall(r"Used (\d+) registers", log.getvalue())))
    assert register_count * max(128, spec.group_size) <= 2**16  # or a block could not launch
    return source, max(map(int, re.findall(r"(\d+) bytes spill", log.getvalue())))


@pytest.mark.parametrize(("spec", "arch"), list(generate_module_cases()), ids=format_test_id)
def test_module_compiles_without_spills(cupy, spec, arch, monkeypatch):
    source, spilled_bytes = compile_module(cupy, spec, arch, monkeypatch)
    if spec.value_dtype == "float64":
        # The only float32 literals are those of the tile layout, which are exact.
        assert set(re.findall(r"\b[\d.]+(?:e-?\d+)?f\b", source)) <= {"0.25f", "0.5f", "1.0f"}
    assert spilled_bytes == 0


@pytest.mark.parametrize(
    ("spec", "arch"),
    [
        (make_series_module("fit_series_kernel", "float64", PassSpec(), True), "90"),
        (make_series_module("fit_series_kernel", "float64", PassSpec(degree=2), True), "80"),
        (make_series_module("fit_series_kernel", "float32", PassSpec(), False), "89"),
        (make_series_module("smooth_series_kernel", "float64", PassSpec(), True), "90"),
        (make_gaussian_pass_module("float64", PassSpec("gaussian"), False), "90"),
        (make_product_module("float64"), "90"),
    ],
    ids=format_test_id,
)
def test_large_kernel_compiles_with_few_spills(cupy, spec, arch, monkeypatch):
    assert compile_module(cupy, spec, arch, monkeypatch)[1] <= 700
