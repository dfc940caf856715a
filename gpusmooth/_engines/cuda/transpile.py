"""Compilation of the kernels' Python source. Only this module uses private parts of `cupyx.jit`."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import cupy
import numpy as np
from cupyx import jit
from cupyx.jit import _compile, _cuda_typerules, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from ..._lib.threads import hold_lock
from ..formulas import local_fit as local_fit_formulas
from ..kernels import adjoint, direct, error_bound, polynomials, power_sums, records, rows
from ..kernels import search as shared_search
from ..signature import KernelParameter, get_kernel_parameters, make_argument_orderer
from ..specialize import bind
from .kernels import (
    compaction,
    coordinates,
    histogram_selection,
    intrinsics,
    jacobi,
    local_fit,
    moment_tree,
    prefix_sums,
    search,
    selection,
    thread_group,
    weighted_pass,
)
from .modules import ModuleSpec
from .rewrite import disable_loop_unrolling, replace_standard_library

SOURCE_MODULES = (
    *(local_fit_formulas, direct, power_sums, error_bound, shared_search, rows, records),
    *(compaction, selection, search, moment_tree, prefix_sums, local_fit, weighted_pass, jacobi),
    *(polynomials, adjoint, thread_group, histogram_selection),
)
OVERRIDE_MODULES = intrinsics, coordinates  # their functions replace those of the same name
MAX_FUNCTION_COUNT = 400  # CuPy counts each function once per signature, and operators' preambles

_patch_lock = threading.Lock()
_compile_lock = threading.Lock()  # keeps concurrent threads from each compiling the same module


class CompiledKernel(NamedTuple):
    function: cupy.RawKernel
    order_arguments: Callable[[Mapping[str, Any]], tuple[Any, ...]]
    converters: list[Callable[[Any], Any]]  # one for each ordered argument


class _TranspilerMode(str):
    """CuPy's "cuda" mode, with 32-bit integers, in which float literals have `value_dtype`."""

    value_dtype: type

    @classmethod
    def from_dtype(cls, dtype: str) -> "_TranspilerMode":
        mode = cls("cuda")
        mode.value_dtype = np.dtype(dtype).type
        return mode


class _Float64Call(BuiltinFunc):
    """The implementation of `intrinsics.call_in_float64`."""

    def call(self, env: _compile.Environment, function: Any, *arguments: Data) -> Data:
        values = [Data.init(argument, env) for argument in arguments]
        types, mode = tuple(value.ctype for value in values), _TranspilerMode.from_dtype("float64")
        name, result_type = _compile._transpile_func_obj(
            function.obj._func, ["__device__"], mode, types, None, env.generated
        )
        return Data(f"{name}({', '.join(value.code for value in values)})", result_type)


class _NamedTupleType(_cuda_types.Tuple):
    """The type of a NamedTuple, which `cupyx.jit` lacks."""

    def __init__(self, fields: tuple[str, ...], types: list[_cuda_types.TypeBase]) -> None:
        super().__init__(types)
        for index, name in enumerate(fields):
            setattr(self, name, MethodType(functools.partial(self._get_field, index), self))

    @staticmethod
    def _get_field(index: int, tuple_type: "_NamedTupleType", value: Data) -> Data:
        return Data(f"STD::get<{index}>({value.code})", tuple_type.types[index])

    def _instantiate(self, env: _compile.Environment, *arguments: Data) -> Data:
        """Return the C++ expression for a constructor call. CuPy calls this method by name."""
        values = [Data.init(argument, env) for argument in arguments]
        fields = tuple(name for name in vars(self) if name != "types")
        tuple_type = _NamedTupleType(fields, [value.ctype for value in values])
        items = (f"({value.ctype})({value.code})" for value in values)
        return Data(f"{tuple_type}{{{', '.join(items)}}}", tuple_type)


class _LocalMemoryType(_cuda_types.SharedMem):
    def declvar(self, name: str, init: Data | None) -> str:
        return f"{self.child_type} {name}[{self._size}]"


class _ConstantPointerType(_cuda_types.Ptr):
    def __str__(self) -> str:
        return f"const {self.child_type}*"


class _LocalArrayAllocator(BuiltinFunc):
    """The implementation of `intrinsics.allocate_local`."""

    def call_const(self, env: _compile.Environment, dtype: type, size: int) -> Data:
        name, ctype = env.get_fresh_variable_name("_local"), _cuda_typerules.to_ctype(dtype)
        env.decls[name] = env.locals[name] = Data(name, _LocalMemoryType(ctype, size))
        return Data(name, _cuda_types.Ptr(ctype))


class _CudaFunction(BuiltinFunc):
    """A function of CUDA that `cupyx.jit` lacks."""

    def __init__(self, name: str, result_dtype: type) -> None:
        self.name, self.result_type = name, _cuda_types.Scalar(result_dtype)

    def call(self, env: _compile.Environment, *arguments: Data) -> Data:
        codes = (Data.init(argument, env).code for argument in arguments)
        return Data(f"{self.name}({', '.join(codes)})", self.result_type)


class _MaskedShuffle(BuiltinFunc):
    """The implementation of `intrinsics.shuffle_xor_masked`. `cupyx.jit` needs a constant mask."""

    def call(self, env: _compile.Environment, mask: Data, value: Data, bits: Data) -> Data:
        return Data(f"__shfl_xor_sync({mask.code}, {value.code}, {bits.code})", value.ctype)


class _UnrolledRange(BuiltinFunc):
    """The implementation of `intrinsics.unroll_range`."""

    def call(
        self, env: _compile.Environment, start: Data, stop: Data, step: Data, factor: Any
    ) -> Any:
        indices = jit.range.call(env, start, stop, step)
        indices.unroll = factor.obj
        return indices


_BUILTINS = {
    "call_in_float64": _Float64Call(),
    "shuffle_xor_masked": _MaskedShuffle(),
    "unroll_range": _UnrolledRange(),
    "allocate_local": _LocalArrayAllocator(),
    "ballot_sync": _CudaFunction("__ballot_sync", np.uint32),
    "count_set_bits": _CudaFunction("__popc", np.int32),
    "find_first_set_bit": _CudaFunction("__ffs", np.int32),
}


@contextlib.contextmanager
def _patch_cupy() -> Iterator[None]:
    """Extend `cupyx.jit` temporarily. Code that other threads transpile meanwhile is unchanged."""
    with hold_lock(_patch_lock), contextlib.ExitStack() as restore_stack:
        get_default_type, index_default = _cuda_typerules.get_ctype_from_scalar, _compile._indexing

        def get_literal_type(mode: str, value: object) -> _cuda_types.Scalar:
            if isinstance(mode, _TranspilerMode) and type(value) is float:
                return _cuda_types.Scalar(mode.value_dtype)
            return get_default_type(mode, value)

        def index_array(array: Any, index: Any, env: _compile.Environment) -> Any:
            result = index_default(array, index, env)
            is_row = isinstance(result, Data) and isinstance(result.ctype, _cuda_types.CArray)
            if is_row and isinstance(env.mode, _TranspilerMode):
                return Data(f"slice_row({array.code}, {Data.init(index, env).code})", result.ctype)
            return result

        for owner, name, replacement in [
            (_compile, "_indexing", index_array),
            (_cuda_typerules, "get_ctype_from_scalar", get_literal_type),
            # Tuple defines __eq__ without __hash__, so no device function could take a tuple.
            (_cuda_types.Tuple, "__hash__", lambda self: hash(str(self))),
            (jit, "_n_functions_upperlimit", max(jit._n_functions_upperlimit, MAX_FUNCTION_COUNT)),
        ]:
            restore_stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _bind_kernel_namespace(spec: ModuleSpec, value_dtype: type) -> dict[str, Any]:
    """Return the kernel source's globals, with its functions specialized for `spec`."""
    bindings: dict[str, object] = {"jit": jit, "value_dtype": value_dtype, "to_index": np.int32}
    bindings |= {name: getattr(cupy, name) for name in ("abs", "exp", "floor", "log", "sqrt")}
    bindings |= spec.constants
    source_modules = (*SOURCE_MODULES, *spec.source_modules)
    for module in (*source_modules, *OVERRIDE_MODULES):
        for name, value in vars(module).items():
            if isinstance(value, type) and hasattr(value, "_fields"):
                bindings[name] = _NamedTupleType(value._fields, [])
    bindings |= _BUILTINS | {"multiply_add": _CudaFunction("fma", value_dtype)}
    for name, _ in spec.index_tables:
        bindings[name] = Data(name, _ConstantPointerType(_cuda_types.int32))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return bind(source_modules, bindings, jit.rawkernel(device=True), OVERRIDE_MODULES)


def _get_cuda_type(parameter: KernelParameter) -> _cuda_types.TypeBase:
    if parameter.role == "scalar":
        return _cuda_types.Scalar(parameter.dtype)
    return _cuda_types.CArray(parameter.dtype, 2, parameter.role != "strided", False)


def transpile_module(
    spec: ModuleSpec,
) -> tuple[str, tuple[str, ...], dict[str, list[KernelParameter]]]:
    """Return the CUDA source of `spec`, its compiler options, and the parameters of each kernel."""
    generated_code, mode = _compile.Generated(), _TranspilerMode.from_dtype(spec.value_dtype)
    signatures, mangled_names = {}, {}
    with _patch_cupy(), warnings.catch_warnings():
        # `bind` removes this decorator from the function, but CuPy finds it in the source.
        warnings.filterwarnings("ignore", "Decorator fused", RuntimeWarning)
        namespace = _bind_kernel_namespace(spec, mode.value_dtype)
        for name in spec.kernel_names:
            function = namespace[name]._func
            signatures[name] = get_kernel_parameters(function, "int32", spec.value_dtype)
            cuda_types = tuple(map(_get_cuda_type, signatures[name]))
            mangled_names[name], _ = _compile._transpile_func_obj(
                function,
                ['extern "C"', "__global__"],
                mode,
                cuda_types,
                _cuda_types.void,
                generated_code,
            )
    headers = [f'#include "cupy/{name}"' for name in ("carray.cuh", "math_constants.h")]
    tables = [
        f"__device__ constexpr int {name}[] = {{{', '.join(map(str, indices))}}};"
        for name, indices in spec.index_tables
    ]
    code = replace_standard_library("\n".join(generated_code.codes))
    source = "\n".join(
        [*headers, *tables, code if spec.unrolls_loops else disable_loop_unrolling(code)]
    )
    for name, mangled_name in mangled_names.items():
        source = source.replace(f" {mangled_name}(", f" {name}(")
    options = [option for option in generated_code.options if option != "-DCUPY_JIT_MODE"]
    # NDEBUG disables CuPy's assertion on the strides of an indexed row, which an empty array fails.
    return source, (*options, "-DNDEBUG", *spec.compiler_options), signatures


def _make_converter(parameter: KernelParameter) -> Callable[[Any], Any]:
    """Return a function that converts an argument to the type of `parameter`."""
    dtype = np.dtype(parameter.dtype)
    if parameter.role == "scalar":
        return dtype.type
    if parameter.role == "strided":
        return lambda array: array
    return lambda array: cupy.ascontiguousarray(array, dtype)


@functools.cache
def _compile_module(spec: ModuleSpec, device_id: int) -> dict[str, CompiledKernel] | Exception:
    """Return the kernels of `spec`, or a compile error, which is cached because it would recur."""
    try:
        source, options, signatures = transpile_module(spec)
        get_function = cupy.RawModule(code=source, options=options).get_function
        return {
            name: CompiledKernel(
                get_function(name),
                make_argument_orderer(parameters),
                [*map(_make_converter, parameters)],
            )
            for name, parameters in signatures.items()
        }
    except (MemoryError, cupy.cuda.driver.CUDADriverError, cupy.cuda.runtime.CUDARuntimeError):
        raise
    except Exception as error:
        return error


@functools.cache  # so that only the first use takes the lock
def get_kernel(spec: ModuleSpec, name: str, device_id: int) -> CompiledKernel:
    """Return the kernel `name`, and compile its module `spec` on first use."""
    with hold_lock(_compile_lock):
        result = _compile_module(spec, device_id)
    if isinstance(result, Exception):
        raise result.with_traceback(None)
    return result[name]
