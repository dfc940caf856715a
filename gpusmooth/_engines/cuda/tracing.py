"""Symbolic 2-D arrays, which record the operations of a row function; see `fusion.fuse_rows`.

This module is also their array namespace. Result dtypes follow NumPy's promotion rules.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._lib.typing import DType, Namespace

float32, float64 = np.dtype("float32"), np.dtype("float64")
finfo = np.finfo


@dataclass(frozen=True, eq=False)
class Symbol:
    """The result of `operation` on `operands`. Its operators are defined at the module's end."""

    operation: str  # "argument", "constant", a ufunc's name, or another key in `row_kernels`
    operands: tuple["Symbol", ...]
    dtype: DType
    width_id: int = 0  # 0 for one column; otherwise equal for arrays of equal width
    value: Any = None  # of a constant, the index of an argument, or the ufunc of a reduction
    is_weak: bool = False  # as a Python scalar is, it takes the dtype of the other operand

    __array_ufunc__ = None  # so that a NumPy scalar defers to the reflected operator

    def __array_namespace__(self, api_version: str | None = None) -> Namespace:
        return sys.modules[__name__]

    def __bool__(self) -> bool:
        raise ValueError("A row function cannot branch on the value of an array or of a float.")


def asarray(value: Any) -> Symbol:
    if isinstance(value, Symbol):
        return value
    is_weak = type(value) in (int, float)
    return Symbol("constant", (), np.result_type(value), value=value, is_weak=is_weak)


def _get_promotion_type(symbol: Symbol) -> Any:
    return type(symbol.dtype.type().item()) if symbol.is_weak else symbol.dtype


def _broadcast_widths(*symbols: Symbol) -> int:
    width_ids = {symbol.width_id for symbol in symbols} - {0}
    if len(width_ids) > 1:
        raise ValueError("A row function cannot combine arrays of different widths.")
    return max(width_ids, default=0)


def astype(symbol: Symbol, dtype: DType, copy: bool = True) -> Symbol:
    if symbol.dtype == dtype and not symbol.is_weak:
        return symbol
    return Symbol("astype", (symbol,), np.dtype(dtype), symbol.width_id)


def apply_ufunc(name: str, *values: Any) -> Symbol:
    symbols = [*map(asarray, values)]
    if name == "power" and symbols[1].operation == "constant" and symbols[1].value in (2, 0.5):
        base = symbols[0]
        return apply_ufunc("multiply", base, base) if symbols[1].value == 2 else sqrt(base)
    *dtypes, dtype = getattr(np, name).resolve_dtypes((*map(_get_promotion_type, symbols), None))
    is_weak = dtype.kind != "b" and all(symbol.is_weak for symbol in symbols)
    operands = tuple(map(astype, symbols, dtypes))
    return Symbol(name, operands, dtype, _broadcast_widths(*symbols), is_weak=is_weak)


def where(mask: Any, if_true: Any, if_false: Any) -> Symbol:
    choices = asarray(if_true), asarray(if_false)
    dtype = np.result_type(*(c.dtype.type().item() if c.is_weak else c.dtype for c in choices))
    operands = asarray(mask), *(astype(choice, dtype) for choice in choices)
    return Symbol("where", operands, dtype, _broadcast_widths(*operands))


def sign(symbol: Symbol) -> Symbol:
    """Return NumPy's `sign`. `cupyx.jit` supports it only for integers."""
    is_positive, is_negative = (apply_ufunc(name, symbol, 0) for name in ("greater", "less"))
    return where(is_positive, 1, where(is_negative, -1, symbol))


def full_like(symbol: Symbol, value: float, dtype: DType = None) -> Symbol:
    constant = astype(asarray(value), dtype or symbol.dtype)
    return Symbol("broadcast", (constant, symbol), constant.dtype, symbol.width_id)


def _reduce_rows(ufunc_name: str, symbol: Symbol, axis: int, keepdims: bool) -> Symbol:
    if axis != 1 or not keepdims:
        raise ValueError(f"Reduce with axis=1 and keepdims=True, got {axis=} and {keepdims=}.")
    if not symbol.width_id:
        return symbol
    return Symbol("reduce", (symbol,), symbol.dtype, value=ufunc_name)


def _find_extreme_index(ufunc_name: str, symbol: Symbol, axis: int, keepdims: bool) -> Symbol:
    """Return the first column of the minimum or maximum, or of a NaN if there is one."""
    extreme = _reduce_rows(ufunc_name, symbol, axis, keepdims)
    columns = Symbol("column", (), np.dtype("int64"), symbol.width_id)
    is_extreme = apply_ufunc("equal", symbol, extreme), apply_ufunc("isnan", symbol)
    indices = where(apply_ufunc("bitwise_or", *is_extreme), columns, np.iinfo(np.int32).max)
    return _reduce_rows("minimum", indices, axis, keepdims)


def count_nonzero(symbol: Symbol, axis: int, keepdims: bool) -> Symbol:
    mask = astype(symbol, np.dtype("bool"))
    return astype(_reduce_rows("add", astype(mask, np.int32), axis, keepdims), np.int64)


def cumulative_sum(symbol: Symbol, axis: int) -> Symbol:
    if axis != 1:
        raise ValueError(f"Sum cumulatively with axis=1, got {axis=}.")
    return Symbol("scan", (symbol,), symbol.dtype, symbol.width_id) if symbol.width_id else symbol


def _make_operator(ufunc_name: str, is_reflected: bool) -> Callable[..., Symbol]:
    return lambda *values: apply_ufunc(ufunc_name, *(values[::-1] if is_reflected else values))


sqrt = functools.partial(apply_ufunc, "sqrt")
argmin, argmax = (functools.partial(_find_extreme_index, name) for name in ("minimum", "maximum"))
zeros_like, ones_like = (functools.partial(full_like, value=value) for value in (0, 1))

_UFUNC_NAMES = "ceil cos exp floor hypot isfinite isnan log log1p log2 maximum minimum sin"
_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
_OPERATORS = {  # by the name of the special method
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power",
    "floordiv": "floor_divide", "mod": "remainder", "neg": "negative", "abs": "absolute",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "invert",
    "rshift": "right_shift", "eq": "equal", "ne": "not_equal",
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
for _name, _ufunc_name in _OPERATORS.items():
    setattr(Symbol, f"__{_name}__", _make_operator(_ufunc_name, False))
    setattr(Symbol, f"__r{_name}__", _make_operator(_ufunc_name, True))


def __getattr__(name: str) -> Callable[..., Symbol]:
    """Return the remaining functions of the namespace, some of which would shadow builtins."""
    if name in _REDUCTIONS:
        return functools.partial(_reduce_rows, _REDUCTIONS[name])
    if name in (*_UFUNC_NAMES.split(), "abs", "round"):
        return functools.partial(apply_ufunc, "rint" if name == "round" else name)
    raise AttributeError(f"A row function cannot use xp.{name}.")
