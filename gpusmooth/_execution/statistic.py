"""Binding a `StatisticSpec` to its arguments, and evaluating it on chunks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._engines.base import Engine
from .._inputs.batch import Batch, BatchArrays
from .._inputs.chunk import Chunk, SharedFlags
from .._inputs.options import ExecutionOptions
from .._lib.typing import Array, DType
from .._stats.spec import Arguments, OutputSpec, StatisticSpec


class OutputLayout(NamedTuple):
    """An `OutputSpec`, resolved for one batch."""

    width: int
    dtype: DType
    empty_value: float


def _resolve_output(spec: OutputSpec, batch: Batch, arguments: Arguments) -> OutputLayout:
    width, dtype_spec, empty_value = spec
    if isinstance(width, str):
        targets = batch.arrays.at if width == "targets" else ()
        width = (targets[0] if targets else batch.y).shape[-1]
    elif callable(width):
        width = width(batch, arguments)
    if callable(dtype_spec):
        dtype = dtype_spec(batch)
    elif dtype_spec == "result":
        dtype = batch.result_dtype
    else:
        dtype = batch.widest_float if dtype_spec == "float" else batch.widest_int
    empty_value = empty_value(arguments) if callable(empty_value) else empty_value
    return OutputLayout(width, dtype, empty_value)


def _resolve_outputs(
    spec: StatisticSpec[..., Any], batch: Batch, arguments: Arguments
) -> list[OutputLayout]:
    return [_resolve_output(output, batch, arguments) for output in spec.output_specs]


def format_cotangent_name(output_index: int) -> str:
    """Return the key in a vjp's inputs of the gradient with respect to one output."""
    return f"cotangent_{output_index}"


class BoundStatistic(NamedTuple):
    """A statistic with its parameter values and resolved outputs, or the vjp of one."""

    spec: StatisticSpec[..., Any]
    parameters: Arguments
    outputs: Sequence[OutputLayout]
    gradient_names: tuple[str, ...] = ()  # for a vjp, the arrays whose gradients are the outputs

    @property
    def leading_name(self) -> str:
        """The name of the array in `BatchArrays.y`, which sets the batch's shape and library."""
        return "y" if self.spec.reads_series else self.spec.inputs[0]

    def with_dtypes(self, convert_dtype: Callable[[DType], DType]) -> "BoundStatistic":
        outputs = [output._replace(dtype=convert_dtype(output.dtype)) for output in self.outputs]
        return self._replace(outputs=outputs)

    def evaluate(self, chunk: Chunk) -> Sequence[Array]:
        """Return the statistic's outputs for `chunk`, or for a vjp the gradients."""
        spec, keywords = self.spec, dict(self.parameters)
        if not spec.reads_series:
            keywords[self.leading_name] = chunk.to_floats(chunk.raw_arrays.y)
        for name in chunk.raw_arrays.inputs:
            if name in spec.keywords:
                keywords[name] = chunk.inputs[name]
        if not self.gradient_names:
            result = spec.function(chunk, **keywords)
            return tuple(result) if spec.result_type else [result]
        assert spec.vjp is not None
        cotangents = [chunk.inputs[format_cotangent_name(i)] for i in range(len(spec.output_specs))]
        gradients = spec.vjp(chunk, spec.make_result(cotangents), **keywords)
        return [gradients[name] for name in self.gradient_names]


def bind_statistic(
    batch: Batch, spec: StatisticSpec[..., Any], arguments: Arguments
) -> tuple[Batch, BoundStatistic]:
    """Check `arguments`, and move the arrays among them into the batch. None omits an argument."""
    if spec.reads_series:
        arguments = {**batch.arrays.inputs, **arguments}
    if not (arguments or spec.inputs or spec.parameters):  # the common case, with no name to check
        return batch, BoundStatistic(spec, {}, _resolve_outputs(spec, batch, {}))
    spec.check_names(arguments)
    outputs = _resolve_outputs(spec, batch, arguments)
    input_names = spec.inputs + spec.optional_inputs
    inputs = {name: arguments[name] for name in input_names if arguments.get(name) is not None}
    parameters = {name: arguments[name] for name in spec.parameters if name in arguments}
    if not spec.reads_series:
        arrays = BatchArrays(inputs.pop(input_names[0]), inputs=inputs)
        batch = Batch(arrays, batch.model, ExecutionOptions(workers=batch.execution.workers))
    elif inputs:
        batch = batch.replace_arrays(inputs=inputs)
    return batch, BoundStatistic(spec, parameters, outputs)


@dataclass
class ChunkEvaluator:
    """Evaluates `statistic` on chunks of `batch`. `rows` are a chunk's arrays, (B or 1, width)."""

    statistic: BoundStatistic
    batch: Batch
    max_neighbors: float
    shared_flags: SharedFlags
    cache: dict[Hashable, object] = field(default_factory=dict)

    def make_chunk(self, rows: BatchArrays, engine: Engine) -> Chunk:
        # One stream's results are not ready for another, so the chunks on a GPU share no cache.
        cache = {} if engine.is_async else self.cache
        model, tick = self.batch.model, self.batch.tick
        return Chunk(rows, model, engine, self.max_neighbors, self.shared_flags, cache, tick)

    def compute_chunk(self, rows: BatchArrays, engine: Engine) -> list[Array]:
        """Return the outputs, each broadcast to (B, width)."""
        row_count = rows.y.shape[0]
        return [
            engine.arrays.copy_if_shared(result)
            if result.shape[0] == row_count
            else engine.xp.broadcast_to(result, (row_count, result.shape[1]))
            for result in self.statistic.evaluate(self.make_chunk(rows, engine))
        ]
