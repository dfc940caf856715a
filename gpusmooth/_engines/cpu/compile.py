"""Specialization, compilation and caching of the CPU's kernels."""

import contextlib
import functools
import gc
import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, get_args

import numba
import numpy as np

from ..._lib.threads import hold_lock
from ..formulas import elimination, local_fit, robust
from ..formulas.local_fit import PassSpec
from ..kernels import (
    adjoint,
    direct,
    error_bound,
    intrinsics,
    node_sums,
    polynomials,
    power_sums,
    records,
)
from ..kernels import rows as shared_rows
from ..kernels import search as shared_search
from ..kernels import surface as shared_surface
from ..signature import get_kernel_parameters
from ..specialize import bind
from ..surface import make_index_tables, make_surface_sizes
from ..versions import CompilationError, format_api_error
from . import simd  # this import also registers the intrinsics with Numba
from .kernels import (
    gauss_transform,
    groups,
    moment_tree,
    robust_iteration,
    rows,
    search,
    sliding,
    surface,
    ties,
    weight_cache,
    weighted_pass,
)
from .numba_internals import jit_inline, jit_kernel

SERIES_MODULES = (
    *(local_fit, shared_rows, shared_search, direct, power_sums, error_bound, records, polynomials),
    *(rows, groups, search, sliding, gauss_transform, moment_tree, robust_iteration),
    *(node_sums, robust, weighted_pass, weight_cache, ties, adjoint),
)
SURFACE_MODULES = (local_fit, shared_rows, elimination, shared_surface, surface)
# These replace the NumPy functions that the formulas import.
INTRINSICS = {name: getattr(intrinsics, name) for name in ("where", "minimum", "maximum", "exp")}

_SOURCE_PATTERNS = (
    *("cpu/**/*.py", "formulas/*.py", "kernels/*.py"),
    *("signature.py", "specialize.py", "surface.py", "tuning.py"),
)
_SOURCE_FILES = [
    path for pattern in _SOURCE_PATTERNS for path in sorted(Path(__file__).parents[1].glob(pattern))
]
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCE_FILES))).digest()

# One thread compiles while the others wait. A fork also waits, because its child would inherit
# Numba's locks from a thread that does not exist in it.
_compile_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compile_lock.acquire,
        after_in_parent=_compile_lock.release,
        after_in_child=_compile_lock.release,
    )


class KernelKey(NamedTuple):
    """The name of a launchable kernel, and its compile-time options."""

    kernel_name: str
    pass_spec: PassSpec = PassSpec()
    uses_running_sums: bool = False
    stores_coefficients: bool = False
    predictor_count: int = 0  # positive only for a surface


_kernel_cache: dict[KernelKey, Callable[..., None]] = {}
# Kernels share an inlined function unless it reads a constant in which they differ.
_inline_function_cache: dict[str, object] = {}


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Suspend garbage collection, which Numba's many objects would make slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_compiled_kernel(key: KernelKey) -> Callable[..., None]:
    if key not in _kernel_cache:
        with hold_lock(_compile_lock), _disable_gc():
            if key not in _kernel_cache:
                try:
                    _kernel_cache[key] = _compile_kernel(key)
                except MemoryError:
                    raise
                except Exception as error:
                    raise CompilationError(format_api_error(numba, error)) from error
    return _kernel_cache[key]


@functools.cache
def _find_dependencies(modules: tuple[ModuleType, ...]) -> dict[str, frozenset[str]]:
    """Return the global names that each function reads, directly or through its callees."""
    namespace = bind(modules, INTRINSICS)

    @functools.cache
    def collect_names(name: str) -> frozenset[str]:
        function = namespace.get(name)
        if not (isinstance(function, FunctionType) and function.__globals__ is namespace):
            return frozenset([name])
        names_read = set(function.__code__.co_names) - {name}
        return frozenset([name]).union(*map(collect_names, names_read))

    return {name: collect_names(name) for name in namespace}


def _compute_fingerprint(names: frozenset[str], namespace: dict[str, object]) -> str:
    """Return a hash of the source files, and of the code and constants of `names` in `namespace`.

    Numba identifies a cached function only by its name and its file, so the name includes this
    hash. The objects in memory differ from the files if the package is upgraded while it runs.
    """
    digest = hashlib.sha256(_SOURCE_HASH + repr(numba.config.BOUNDSCHECK).encode())
    for name in sorted(names):
        value = namespace.get(name)
        if isinstance(value, FunctionType) and value.__module__.startswith("gpusmooth"):
            code = value.__code__
            digest.update(repr((name, code.co_code, code.co_consts, code.co_names)).encode())
        elif isinstance(value, int | float):
            digest.update(repr((name, value)).encode())
        elif isinstance(value, np.ndarray):
            digest.update(name.encode() + value.tobytes())
    return digest.hexdigest()[:16]


def _get_numba_types(kernel_or_record: Any) -> Iterator[object]:
    """Yield the Numba type of each parameter of a kernel, or of each field of a named tuple."""
    for parameter in get_kernel_parameters(kernel_or_record, "int64", "float64"):
        if parameter.dtype == "record":
            record_class = get_args(kernel_or_record.__annotations__[parameter.name])[0]
            yield numba.types.NamedTuple(tuple(_get_numba_types(record_class)), record_class)
        else:
            element_type = numba.from_dtype(np.dtype(parameter.dtype))
            array_type = numba.types.Array(element_type, 2, "C", readonly=parameter.role == "in")
            yield element_type if parameter.role == "scalar" else array_type


def _make_surface_constants(predictor_count: int, pass_spec: PassSpec) -> dict[str, object]:
    """Return the compile-time constants of `kernels/surface.py`."""
    tables = make_index_tables(predictor_count, pass_spec.degree)
    # Numba indexes an array at run time, and `simd.add_products` a tuple at compile time.
    arrays = {name: np.array(tables[name]) for name in ("FACTOR_INDICES", "PRODUCT_INDICES")}
    sizes = make_surface_sizes(predictor_count, pass_spec)
    return {**sizes, **tables, **arrays, "add_products": simd.add_products}


def _compile_kernel(key: KernelKey) -> Callable[..., None]:
    modules = SURFACE_MODULES if key.predictor_count else SERIES_MODULES
    constants = INTRINSICS | key.pass_spec.constants
    if key.predictor_count:
        constants |= _make_surface_constants(key.predictor_count, key.pass_spec)
    else:
        constants |= records.compute_record_layout(key.pass_spec) | {
            "USES_RUNNING_SUMS": key.uses_running_sums,
            "STORES_COEFFICIENTS": key.stores_coefficients,
            "CAN_ITERATE": not (key.stores_coefficients or key.pass_spec.is_variance),
        }
    namespace, dependencies = bind(modules, constants), _find_dependencies(modules)

    def wrap_function(function: FunctionType) -> object:
        """Add the fingerprint to a used function's name, and make the kernel's callees inline."""
        name = function.__name__
        if name not in dependencies[key.kernel_name]:
            return function
        function.__qualname__ = f"{name}_{_compute_fingerprint(dependencies[name], namespace)}"
        if name == key.kernel_name:
            return function
        if function.__qualname__ not in _inline_function_cache:
            _inline_function_cache[function.__qualname__] = jit_inline(function)
        return _inline_function_cache[function.__qualname__]

    kernel = bind(modules, constants, wrap_function)[key.kernel_name]
    return jit_kernel(kernel, tuple(_get_numba_types(kernel)))
