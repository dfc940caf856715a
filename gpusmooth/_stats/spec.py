"""The declaration of a statistic: its function, outputs and scheduling requirements."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Concatenate, Generic, Literal, NamedTuple, ParamSpec, TypeVar, cast

from .._inputs.batch import Batch
from .._inputs.chunk import Chunk
from .._inputs.options import ModelOptions, SurfaceModelOptions
from .._lib.typing import Array, DType

P = ParamSpec("P")
R = TypeVar("R")
Arguments = Mapping[str, Any]  # a statistic's keyword arguments


class OutputSpec(NamedTuple):
    """One array of a result, (B, width). Dask and the tracers need it before the statistic runs.

    The dtype "result" is `Batch.result_dtype`, and "float" and "int" are the widest of their kind.
    """

    width: Literal["points", "targets"] | int | Callable[[Batch, Arguments], int]
    dtype: Literal["result", "float", "int"] | Callable[[Batch], DType] = "result"
    empty_value: float | Callable[[Arguments], float] = math.nan  # for a series of no points


PER_POINT, PER_TARGET, PER_SERIES = OutputSpec("points"), OutputSpec("targets"), OutputSpec(1)
# Intermediate results, which later statistics need in full precision.
WIDE_PER_POINT, WIDE_PER_TARGET = OutputSpec("points", "float"), OutputSpec("targets", "float")
WIDE_PER_SERIES, COUNT_PER_SERIES = OutputSpec(1, "float"), OutputSpec(1, "int", 0)

_REGISTRY: dict[str, "StatisticSpec[..., Any]"] = {}


@dataclass(frozen=True, eq=False)
class StatisticSpec(Generic[P, R]):
    """A function of a `Chunk`, and how to schedule it.

    Exported programs store `name`, the names in `inputs` and `parameters`, and the order of
    `outputs`, so those must not change once they are released.
    """

    function: Callable[Concatenate[Chunk, P], R]
    name: str
    outputs: OutputSpec | Mapping[str, OutputSpec]  # a mapping for the fields of a NamedTuple
    # Arrays aligned with y. `function` gets those that it has a keyword for; the batch carries the
    # others, which are read from `Chunk.inputs`. One is optional if its keyword has a default.
    inputs: tuple[str, ...] = ()
    # The other keywords, each with the function that restores its value from JSON.
    parameters: Mapping[str, Callable[[Any], object]] = field(default_factory=dict)
    optional_inputs: tuple[str, ...] = ()  # further inputs that the batch may carry
    reads_series: bool = True  # if False, it reads only `inputs`, of which the first is full-size
    # Takes the chunk, the cotangent of the result and the keywords of `function`. Returns the
    # gradients of "y" and of the float inputs by name. Without it, the framework derives them.
    vjp: Callable[..., Mapping[str, Array]] | None = None
    is_stepwise: bool = False  # the results are piecewise constant, so their gradient is 0
    calls_scipy: bool = False  # so PyTorch and JAX cannot trace `function`
    is_matrix_only: bool = False  # no compiled engine can run it
    needs_exact_attempt: bool = False  # a GPU must compute all rows at once, in float64
    # Returns the pass count and the neighbors in the widest window, for the planner. By default
    # they follow from `it` and the span.
    estimate_cost: Callable[[Arguments], tuple[int, float]] | None = None

    def __post_init__(self) -> None:
        keywords = set(self.keywords)
        if not set(self.parameters) <= keywords <= {*self.parameters, *self.inputs}:
            raise TypeError(
                f"Statistic {self.name!r} has the keywords {sorted(keywords)}, but declares "
                f"inputs={self.inputs} and parameters={tuple(self.parameters)}."
            )
        if self.result_type and tuple(self.outputs) != self.result_type._fields:
            raise TypeError(
                f"Statistic {self.name!r} returns {self.result_type._fields}, but declares "
                f"outputs={tuple(self.outputs)}."
            )
        if _REGISTRY.setdefault(self.name, self).function.__code__ is not self.function.__code__:
            raise ValueError(f"A statistic with name={self.name!r} is already declared.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle this package's statistics by name, since their module attribute is the spec."""
        if self.function.__module__.startswith(f"{__package__}."):
            return get_statistic, (self.name,)
        return super().__reduce_ex__(protocol)

    @cached_property
    def keywords(self) -> dict[str, bool]:
        """Maps each parameter of `function` after the chunk to whether it is required."""
        _, *parameters = inspect.signature(self.function).parameters.values()
        return {parameter.name: parameter.default is parameter.empty for parameter in parameters}

    @cached_property
    def result_type(self) -> Any:
        """The NamedTuple that `function` returns, or None if it returns one array."""
        is_single_array = isinstance(self.outputs, OutputSpec)
        return None if is_single_array else self.function.__annotations__["return"]

    @cached_property
    def output_specs(self) -> list[OutputSpec]:
        outputs = self.outputs
        return [outputs] if isinstance(outputs, OutputSpec) else list(outputs.values())

    def make_result(self, arrays: list[Array]) -> R:
        """Return the result of `function` from `arrays`, one for each of `output_specs`."""
        return cast(R, self.result_type(*arrays) if self.result_type else arrays[0])

    def make_variant(self, name: str, **changes: Any) -> "StatisticSpec[P, R]":
        """Declare the same function under another `name`, with `changes` to the other fields."""
        return replace(self, name=name, **changes)

    def check_names(self, arguments: Arguments) -> None:
        """Raise TypeError if `arguments` lacks a required name, or has an undeclared one."""
        names = (*self.inputs, *self.parameters)
        extra_names = [name for name in arguments if name not in names + self.optional_inputs]
        missing_names = [
            n for n in names if arguments.get(n) is None and self.keywords.get(n, True)
        ]
        if extra_names or missing_names:
            raise TypeError(
                f"Statistic {self.name!r} takes {names}, but got the unknown names {extra_names} "
                f"and is missing {missing_names}."
            )

    def has_vjp(self, model: ModelOptions) -> bool:
        """Return whether `vjp` applies: not to surfaces, or to periodic or one-sided windows."""
        if self.vjp is None or not self.reads_series:
            return self.vjp is not None
        is_surface = isinstance(model, SurfaceModelOptions)
        return not is_surface and model.period is None and model.side == "both"


def declare_statistic(
    name: str, outputs: OutputSpec | Mapping[str, OutputSpec], **fields: Any
) -> Callable[[Callable[Concatenate[Chunk, P], R]], StatisticSpec[P, R]]:
    """Return a decorator that replaces a function with its `StatisticSpec`."""
    return lambda function: StatisticSpec(function, name, outputs, **fields)


def get_statistic(name: str) -> StatisticSpec[..., Any]:
    if name not in _REGISTRY:
        raise ValueError(f"No statistic has name={name!r}. A newer gpusmooth may declare it.")
    return _REGISTRY[name]
