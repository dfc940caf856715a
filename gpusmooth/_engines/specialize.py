"""Specialization of plain Python functions for a kernel, a degree or an array library."""

import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, ParamSpec

import array_api_compat as compat
import numpy as np

from .._lib.arrays import get_namespace
from .._lib.typing import Namespace

P = ParamSpec("P")
_SCALAR_TYPES = (float, int, np.generic)
ARRAY_FUNCTIONS = ("where", "minimum", "maximum", "abs", "exp", "log", "floor")


def _get_globals(module: ModuleType) -> dict[str, Any]:
    """Return the globals of `module`, with each `@fused` function replaced by its formula."""
    return {
        name: inspect.unwrap(value) if isinstance(value, FunctionType) else value
        for name, value in vars(module).items()
        if not name.startswith("__")
    }


def _get_functions(modules: Iterable[ModuleType]) -> dict[str, FunctionType]:
    """Return the functions that `modules` define, as opposed to those that they import."""
    return {
        name: value
        for module in modules
        for name, value in _get_globals(module).items()
        if isinstance(value, FunctionType) and value.__module__ == module.__name__
    }


def _get_names_read(functions: Iterable[FunctionType]) -> set[str]:
    """Return the global and attribute names that `functions` use."""
    return {name for function in functions for name in function.__code__.co_names}


def _add_imported_modules(roots: Sequence[ModuleType], package: str) -> list[ModuleType]:
    """Return `roots` and the modules in `package` whose functions they import, recursively."""
    modules = list(roots)
    for importer in modules:
        for value in _get_globals(importer).values():
            if isinstance(value, FunctionType) and value.__module__.startswith(package):
                defining_module = sys.modules[value.__module__]
                if defining_module not in modules and value is not fused:
                    modules.append(defining_module)
    return modules


def bind(
    modules: Sequence[ModuleType],
    values: Mapping[str, object],
    wrap: Callable[[FunctionType], object] = lambda function: function,
    override_modules: Sequence[ModuleType] = (),
) -> dict[str, Any]:
    """Copy the functions of `modules` into one namespace, in which `values` replace globals.

    This is how one source serves every kernel, degree and device. The kernel function reads
    its exponents from globals, so a copy with other values is another kernel:

    >>> from gpusmooth._engines.formulas import local_fit
    >>> from gpusmooth._engines.specialize import bind
    >>> values = {"INNER_IS_CUBIC": False, "OUTER_EXPONENT": 1}
    >>> epanechnikov = bind([local_fit], values)["compute_kernel_weight"]
    >>> float(epanechnikov(0.5)), float(local_fit.compute_kernel_weight(0.5))
    (0.75, 0.669921875)

    The modules of `formulas` that they import functions from are copied too. Each copy passes
    through `wrap`, which may be a compiler. Compilers treat globals as constants, so a branch on
    one costs nothing. The functions of `override_modules` replace those of the same name. Any other
    name with two definitions raises ValueError, as does a name in `values` that no module uses.
    """
    overrides = _get_functions(override_modules)
    namespace: dict[str, Any] = {"__name__": modules[-1].__name__, "__builtins__": builtins}
    modules = _add_imported_modules(modules, f"{__package__}.formulas")
    functions = _get_functions(modules) | overrides
    origins: dict[str, str] = {}
    for module in (*modules, *override_modules):
        for name, value in _get_globals(module).items():
            origin = origins.setdefault(name, module.__name__)
            is_replaced = name in values or name in overrides
            if namespace.setdefault(name, value) is not value and not is_replaced:
                raise ValueError(f"{name} differs in {origin} and {module.__name__}. Rename one.")
    if unknown := values.keys() - namespace.keys() - _get_names_read(functions.values()):
        raise ValueError(f"No bound module defines or reads {sorted(unknown)}. Check the spelling.")
    for name, function in functions.items():
        function_copy = FunctionType(function.__code__, namespace, name)
        function_copy.__annotations__ = function.__annotations__
        namespace[name] = wrap(function_copy)
    namespace.update(values)
    return namespace


@functools.cache
def bind_to_library(module: ModuleType, xp: Namespace, **values: object) -> SimpleNamespace:
    """Return the formulas of `module` for arrays of library `xp`, with `values` as globals."""
    modules = _add_imported_modules([module], "gpusmooth")
    names_read = _get_names_read(_get_functions(modules).values())
    functions = {name: getattr(xp, name) for name in ARRAY_FUNCTIONS if name in names_read}
    if xp is not np and "minimum" in functions:  # some libraries' `minimum` rejects Python scalars
        functions["minimum"] = lambda a, b: xp.where(a < b, a, b)
    return SimpleNamespace(**bind(modules, functions | values))


def _select_scalar(condition: bool, if_true: float, if_false: float) -> np.float64:
    return np.float64(if_true if condition else if_false)


@functools.cache
def _specialize(formula: FunctionType, xp: Namespace, is_scalar_call: bool) -> Callable[..., Any]:
    """Return the copy of `formula` for arrays of `xp`, or for scalars if `is_scalar_call`."""
    module, name = sys.modules[formula.__module__], formula.__name__
    if compat.is_cupy_namespace(xp):
        cupy = sys.modules["cupy"]
        return cupy.fuse(kernel_name=name)(getattr(bind_to_library(module, cupy), name))
    values = {"where": _select_scalar} if is_scalar_call else {}
    return getattr(bind_to_library(module, xp, **values), name)


def fused(formula: Callable[P, Any]) -> Callable[P, Any]:
    """Make an elementwise formula, written for NumPy, accept the arrays of any library.

    The arguments are positional 2-D arrays of one library, and scalars. On CuPy arrays the whole
    formula runs as one kernel. It must not depend on the kernel or the degree.
    """

    @functools.wraps(formula)
    def dispatch(*arguments: Any) -> Any:
        scalars = []
        for value in arguments:
            if type(value) is np.ndarray:
                if value.shape != (1, 1):
                    return _specialize(formula, np, False)(*arguments)
                value = value[0, 0]
            elif not isinstance(value, _SCALAR_TYPES):
                break
            scalars.append(value)
        else:  # a call on one short series is 10 to 20% faster with scalars than (1, 1) arrays
            # A tuple of results becomes a first axis, along which it unpacks.
            return np.array(_specialize(formula, np, True)(*scalars))[..., None, None]
        arrays = [value for value in arguments if not isinstance(value, _SCALAR_TYPES)]
        if compat.is_cupy_array(arrays[0]):  # CuPy 14.2 would combine Python scalars in float16
            dtypes = {array.dtype.name for array in arrays}
            dtype = np.float32 if "float32" in dtypes and "float64" not in dtypes else np.float64
            arguments = tuple(dtype(a) if isinstance(a, float | int) else a for a in arguments)
        return _specialize(formula, get_namespace(arrays[0]), False)(*arguments)

    return dispatch  # type: ignore[return-value]
