"""The call of a row function on a GPU, which traces it once for each type of its arguments."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.threads import CancellationToken
from ..._lib.typing import Array, DType
from .. import tuning
from ..array_factory import ArrayFactory
from ..base import Engine
from ..matrix.engine import MatrixEngine
from ..row_ops import RowOps
from . import tracing
from .kernels.intrinsics import WARP_SIZE
from .launcher import CudaLauncher
from .modules import ModuleSpec
from .row_kernels import build_row_kernel, sort_graph
from .tracing import Symbol

SEGMENT_LENGTH = 256  # columns for each warp, in a kernel without reductions


class ArgumentType(NamedTuple):
    dtype: DType
    width_id: int
    is_scalar: bool


class TupleType(NamedTuple):
    constructor: type
    item_types: tuple[Hashable, ...]


class Constant(NamedTuple):
    value: Hashable
    value_type: type  # since 1 == True


class CompiledRowFunction(NamedTuple):
    module: ModuleSpec
    result: Any  # with a `Symbol` for each array
    outputs: list[tuple[Symbol, list[int]]]  # each with the arguments that set its row count
    needs_whole_rows: bool


class TracingArrayFactory(ArrayFactory):
    def __init__(self, value_dtype: DType) -> None:
        super().__init__(np, None, value_dtype)
        self.xp = tracing

    def scalar(self, value: Any, dtype: DType = None) -> Any:
        default_dtype = self.index_dtype if isinstance(value, int) else self.value_dtype
        return tracing.astype(tracing.asarray(value), dtype or default_dtype)


class TracingRowOps(RowOps):
    """The row operations on symbols. Those of `RowOps` that need only `xp` work too."""

    is_async = True  # so that `may_have_true` reads no value

    def get_column_indices(self, values: Any) -> Any:
        return Symbol("column", (), self.arrays.index_dtype, values.width_id)

    def gather(self, values: Any, indices: Any) -> Any:
        """Return the expression of `values` with its arguments read at `indices`."""
        if values.operation == "argument":
            return Symbol("gather", (values, indices), values.dtype, indices.width_id)
        if not values.width_id:
            return Symbol("broadcast", (values, indices), values.dtype, indices.width_id)
        if values.operation == "column":
            return tracing.astype(indices, values.dtype)
        if values.operation == "scan":
            raise ValueError("A row function cannot gather from a cumulative sum.")
        is_gather = values.operation == "gather"  # whose first operand is an entire argument
        operands = values.operands[:is_gather] + tuple(
            self.gather(s, indices) if s.width_id else s for s in values.operands[is_gather:]
        )
        return dataclasses.replace(values, operands=operands, width_id=indices.width_id)

    def shift(self, values: Any, count: int, fill_value: float) -> Any:
        indices = self.get_column_indices(values) - count
        shifted_values = self.gather(values, self.xp.maximum(indices, 0))
        return tracing.where(indices >= 0, shifted_values, fill_value)

    def select_ranks(self, values: Any, widths: Any, doubled_ranks: Any) -> Any:
        if doubled_ranks.width_id or values.dtype != self.arrays.value_dtype:
            raise ValueError("A row function selects one rank at a time, in `value_dtype`.")
        if not values.width_id:
            return tracing.where(values < np.inf, values, 0.0)
        return Symbol("select", (values, doubled_ranks), values.dtype)

    def make_rank_selector(self, values: Any, widths: Any) -> Callable[[Any], Any]:
        return functools.partial(self.select_ranks, values, widths)


def describe_value(value: Any, leaves: list[Any], width_ids: dict[int, int]) -> Hashable:
    """Return the type of `value`, append its arrays and floats to `leaves`, and number widths."""
    if isinstance(value, tuple | list):
        return TupleType(type(value), tuple(describe_value(v, leaves, width_ids) for v in value))
    if isinstance(value, float):
        leaves.append(value)
        return ArgumentType(tracing.float64, 0, True)
    if getattr(value, "ndim", 0) == 2:
        leaves.append(value)
        width_id = width_ids.setdefault(value.shape[1], len(width_ids))
        return ArgumentType(value.dtype, width_id, False)
    return Constant(value, type(value))


def _make_tuple(constructor: type, items: Iterator[Any]) -> Any:
    return getattr(constructor, "_make", constructor)(items)


def make_symbols(value_type: Any, arguments: list[Symbol]) -> Any:
    """Return the symbolic value of `value_type`, and append its symbols to `arguments`."""
    if isinstance(value_type, TupleType):
        items = (make_symbols(item_type, arguments) for item_type in value_type.item_types)
        return _make_tuple(value_type.constructor, items)
    if isinstance(value_type, Constant):
        return value_type.value
    dtype, width_id, is_scalar = value_type
    arguments.append(Symbol("argument", (), dtype, width_id, len(arguments), is_scalar))
    return arguments[-1]


def map_symbols(function: Callable[[Symbol], Any], value: Any) -> Any:
    """Return `value` with `function` applied to each of its symbols."""
    if isinstance(value, tuple | list):
        return _make_tuple(type(value), (map_symbols(function, item) for item in value))
    return function(value) if isinstance(value, Symbol) else value


@functools.cache
def compile_row_function(
    function: Callable[..., Any], call_type: Hashable, value_dtype: DType
) -> CompiledRowFunction:
    rows = TracingRowOps(TracingArrayFactory(value_dtype), CancellationToken())
    engine, arguments, results = MatrixEngine(rows), list[Symbol](), list[Symbol]()
    del engine.requirements, rows.requirements  # so that a requirement raises, and is not lost
    args, keyword_pairs = make_symbols(call_type, arguments)
    result = function(engine, *args, **dict(keyword_pairs))
    map_symbols(results.append, result)
    name = f"{function.__name__.strip('_')}_kernel"
    kernel = build_row_kernel(name, arguments, results)
    array_indices = [symbol.value for symbol in arguments if not symbol.is_weak]
    outputs = [
        (output, [s.value for s in sort_graph([output]) if _is_array_argument(s)])
        for output in kernel.outputs[: len(results)]
    ]
    outputs += [(output, array_indices) for output in kernel.outputs[len(results) :]]
    group_size = WARP_SIZE if any(symbol.width_id for symbol in arguments) else 1
    module = ModuleSpec((name,), value_dtype.name, group_size, source_modules=(kernel.module,))
    return CompiledRowFunction(module, result, outputs, kernel.needs_whole_rows)


def _is_array_argument(symbol: Symbol) -> bool:
    return symbol.operation == "argument" and not symbol.is_weak


def launch_row_function(
    engine: Engine,
    launcher: CudaLauncher,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Return the result of `function`. A few long rows get CuPy's kernels, which split a row."""
    leaves: list[Any] = []
    width_ids = {1: 0}
    call_type = describe_value((args, tuple(kwargs.items())), leaves, width_ids)
    compiled = compile_row_function(function, call_type, engine.value_dtype)
    widths, max_width = [*width_ids], max(width_ids)
    row_count = max((len(leaf) for leaf in leaves if not isinstance(leaf, float)), default=1)
    segment_length = max_width if compiled.needs_whole_rows else SEGMENT_LENGTH
    if segment_length > tuning.MAX_FUSED_WIDTH * row_count**0.5:
        return function(engine, *args, **kwargs)
    outputs: list[Array] = [
        engine.arrays.empty(
            max((len(leaves[i]) for i in indices), default=1), widths[symbol.width_id], symbol.dtype
        )
        for symbol, indices in compiled.outputs
    ]
    launcher.launch(
        compiled.module,
        compiled.module.kernel_names[0],
        row_count * ceil_div(max_width, segment_length) * compiled.module.group_size,
        row_count=row_count,
        segment_length=segment_length,
        max_width=max_width,
        **{f"width_{i}": width for i, width in enumerate(widths) if i},
        **{f"argument_{i}": leaf for i, leaf in enumerate(leaves)},
        **{f"output_{i}": output for i, output in enumerate(outputs)},
    )
    remaining_outputs = iter(outputs)
    return map_symbols(lambda _: next(remaining_outputs), compiled.result)
