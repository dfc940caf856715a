"""The Python source of the kernel that evaluates a graph of `Symbol`s.

A thread group evaluates one row. It makes a sweep over the columns for each stage of reductions,
and recomputes the elementwise values in each sweep, so only the results are written to memory.
"""

import functools
import linecache
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Annotated, NamedTuple

import numpy as np

from ..kernels.intrinsics import Row
from .tracing import Symbol

ROW_OPERATIONS = "reduce", "select"  # which need the whole row of their first operand
_EXPRESSIONS = {
    "where": "{1} if {0} else {2}",
    "broadcast": "{0}",
    "gather": "get_row({0}, row)[{1}]",
    "select": "select_rank({0}[row], get_width({0}), {1})",
}


class RowKernel(NamedTuple):
    module: ModuleType  # defines the kernel, with the parameters `argument_i` and `output_i`
    outputs: list[Symbol]  # the results, followed by the arrays that selections read
    needs_whole_rows: bool


def sort_graph(roots: Sequence[Symbol]) -> list[Symbol]:
    """Return the symbols that `roots` depend on, each after its operands."""
    ordered_symbols: dict[int, Symbol] = {}

    def visit_symbol(symbol: Symbol) -> None:
        if id(symbol) not in ordered_symbols:
            for operand in symbol.operands:
                visit_symbol(operand)
            ordered_symbols[id(symbol)] = symbol

    for root in roots:
        visit_symbol(root)
    return [*ordered_symbols.values()]


class KernelWriter:
    """Writes the body of the kernel. A symbol's stage is the number of sweeps that precede it."""

    def __init__(self, results: Sequence[Symbol], array_indices: set[int]) -> None:
        self.symbols, self.array_indices = sort_graph(results), array_indices
        self.indices = {id(symbol): i for i, symbol in enumerate(self.symbols)}
        selected = [symbol.operands[0] for symbol in self.symbols if symbol.operation == "select"]
        self.outputs = [*results, *{id(symbol): symbol for symbol in selected}.values()]
        self.output_names = {id(symbol): f"output_{i}" for i, symbol in enumerate(self.outputs)}
        self.stages: dict[int, int] = {}
        for symbol in self.symbols:
            stages = [self.stages[id(operand)] for operand in symbol.operands] or [0]
            stages[0] += symbol.operation in ROW_OPERATIONS
            self.stages[id(symbol)] = max(stages)

    def get_name(self, symbol: Symbol) -> str:
        return f"value_{self.indices[id(symbol)]}"

    def format_expression(self, symbol: Symbol) -> str:
        operation, names = symbol.operation, [*map(self.get_name, symbol.operands)]
        if operation == "constant":
            return format_constant(symbol.value, symbol)
        if operation == "argument":
            name, column = f"argument_{symbol.value}", "column" if symbol.width_id else 0
            return f"get_row({name}, row)[{column}]" if symbol.value in self.array_indices else name
        if operation == "column":
            return "np.int64(column)" if symbol.width_id else format_constant(0, symbol)
        if operation == "astype":
            return f"np.{symbol.dtype}({names[0]})"
        if operation == "gather":
            names[0] = f"argument_{symbol.operands[0].value}"
        elif operation == "select":
            names[0] = self.output_names[id(symbol.operands[0])]
        return _EXPRESSIONS.get(operation, f"cupy.{operation}({', '.join(names)})").format(*names)

    def find_wide_operands(self, symbols: Sequence[Symbol]) -> list[Symbol]:
        """Return the symbols that a sweep evaluates in each column for `symbols`, in order."""
        needed_ids = {id(symbol) for symbol in symbols}
        for symbol in reversed(self.symbols):
            if symbol.width_id and id(symbol) in needed_ids:
                needed_ids.update(map(id, symbol.operands[symbol.operation == "gather" :]))
        return [symbol for symbol in self.symbols if symbol.width_id and id(symbol) in needed_ids]

    def write_stores(self, symbol: Symbol, condition: str, column: str) -> Iterator[str]:
        for i, output in enumerate(self.outputs):
            if output is symbol:
                yield f"if {condition} and row < get_row_count(output_{i}):"
                yield f"    output_{i}[row][{column}] = {self.get_name(symbol)}"

    def write_sweep(self, stage: int, width_id: int) -> Iterator[str]:
        """Yield the loop that stores the outputs of `stage`, and reduces its symbols."""

        def is_in_sweep(symbol: Symbol) -> bool:
            return (self.stages[id(symbol)], symbol.width_id) == (stage, width_id)

        reductions = [s for s in self.symbols if s.operation == "reduce"]
        reductions = [s for s in reductions if is_in_sweep(s.operands[0])]
        outputs = [*filter(is_in_sweep, self.outputs)]
        symbols = self.find_wide_operands([*outputs, *(s.operands[0] for s in reductions)])
        if not symbols:
            return
        for symbol in (*reductions, *(s for s in symbols if s.operation == "scan")):
            yield f"{self.get_name(symbol)} = {format_constant(get_identity(symbol), symbol)}"
        yield f"for first_column in range(start, min(stop, width_{width_id}), LANES):"
        yield f"    column = min(first_column + get_lane_index(), width_{width_id} - 1)"
        yield "    is_valid = column == first_column + get_lane_index()"
        for symbol in symbols:
            name = self.get_name(symbol)
            if symbol.operation == "scan":
                yield f"    {name} = continue_scan({name}, {self.get_name(symbol.operands[0])})"
            else:
                yield f"    {name} = {self.format_expression(symbol)}"
            if is_in_sweep(symbol):
                yield from (f"    {s}" for s in self.write_stores(symbol, "is_valid", "column"))
        for symbol in reductions:
            name, term = self.get_name(symbol), self.get_name(symbol.operands[0])
            yield f"    {name} = cupy.{symbol.value}({name}, {term}) if is_valid else {name}"
        for symbol in reductions:
            name = self.get_name(symbol)
            yield "for bit in jit.range(LOG2_WARP_SIZE, unroll=True):"
            yield f"    {name} = cupy.{symbol.value}({name}, shuffle_xor({name}, bit))"

    def write_body(self) -> Iterator[str]:
        for stage in range(max(self.stages.values()) + 1):
            for symbol in self.symbols:
                if self.stages[id(symbol)] == stage and not symbol.width_id:
                    if symbol.operation != "reduce":
                        yield f"{self.get_name(symbol)} = {self.format_expression(symbol)}"
                    yield from self.write_stores(symbol, "start + get_lane_index() == 0", "0")
            for width_id in sorted({symbol.width_id for symbol in self.symbols} - {0}):
                yield from self.write_sweep(stage, width_id)


def get_identity(symbol: Symbol) -> float:
    """Return the initial value of the reduction or cumulative sum `symbol`."""
    if symbol.value not in ("minimum", "maximum"):
        return 0
    max_value = np.inf if symbol.dtype.kind == "f" else np.iinfo(symbol.dtype).max
    return max_value if symbol.value == "minimum" else -max_value


def format_constant(value: float, symbol: Symbol) -> str:
    return f"splat(np.{symbol.dtype}({symbol.dtype.type(value).item()!r}))"


@functools.cache
def _load_module(source: str) -> ModuleType:
    """Return the module of `source`, which `cupyx.jit` reads back through `inspect`."""
    import cupy

    filename = f"<row kernel {hash(source)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    module = ModuleType(filename)
    vars(module).update(Annotated=Annotated, Row=Row, cupy=cupy, np=np)
    exec(compile(source, filename, "exec"), vars(module))
    return module


def build_row_kernel(
    name: str, arguments: Sequence[Symbol], results: Sequence[Symbol]
) -> RowKernel:
    """Return the kernel `name`, which computes `results`. A weak argument is a scalar."""
    writer = KernelWriter(results, {s.value for s in arguments if not s.is_weak})
    parameters = ["row_count: int", "segment_length: int", "max_width: int"]
    parameters += [f"width_{i}: int" for i in sorted({s.width_id for s in arguments} - {0})]
    for i, symbol in enumerate(arguments):
        role = "scalar" if symbol.is_weak else "strided"
        parameters.append(f"argument_{i}: Annotated[Row, '{symbol.dtype}', '{role}']")
    for i, symbol in enumerate(writer.outputs):
        parameters.append(f"output_{i}: Annotated[Row, '{symbol.dtype}', 'out']")
    lines = [
        f"def {name}({', '.join(parameters)}):",
        "    row, start, stop = locate_segment(get_group_index(), segment_length, max_width)",
        "    if row < row_count:",
        *(f"        {line}" for line in writer.write_body()),
    ]
    needs_whole_rows = any(s.operation in (*ROW_OPERATIONS, "scan") for s in writer.symbols)
    return RowKernel(_load_module("\n".join(lines) + "\n"), writer.outputs, needs_whole_rows)
