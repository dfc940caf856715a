"""Parse a call's arguments into validated batches, each with the adapter for its results."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .._adapters import DIMENSIONLESS, Adapter, ResultKind, get_adapter_class, unwrap_values
from .._inputs.arrays import as_array
from .._inputs.batch import Batch
from .._inputs.options import ExecutionOptions, ModelOptions, Side, SpanKind
from .._inputs.times import count_ticks
from .._lib.arrays import copy_array
from .._lib.typing import Array
from .docstrings import Axis, Data, Result

DEFAULT_FRAC = 2 / 3


def resolve_span(
    frac: Data, neighbors: Data, bandwidth: Data, side: Side = "both"
) -> tuple[SpanKind, Data]:
    """Return the name and the value of the span argument that is set, or the default `frac`."""
    spans: dict[SpanKind, Data] = {"frac": frac, "neighbors": neighbors, "bandwidth": bandwidth}
    passed_spans = [(kind, span) for kind, span in spans.items() if span is not None]
    if len(passed_spans) > 1:
        names = " and ".join(kind for kind, _ in passed_spans)
        values = " and ".join(repr(span) for _, span in passed_spans)
        raise ValueError(f"{names} each set the span, got {values}. Pass only one of them.")
    if isinstance(side, str) and side == "left" and neighbors is None and bandwidth is None:
        value_text = f"={frac!r}" if isinstance(frac, int | float) else ""
        subject = "The default span, frac=2/3," if frac is None else f"frac{value_text}"
        raise ValueError(
            f"side='left' requires neighbors or bandwidth. {subject} is a fraction of the whole "
            "series, so appending data would change past values. For the same windows on a series "
            "of n points, pass neighbors=int(frac * n)."
        )
    return passed_spans[0] if passed_spans else ("frac", DEFAULT_FRAC)


@dataclass(frozen=True)
class LabeledBatch:
    """One part of y, as a batch and its adapter: a whole array, or a variable of a Dataset."""

    batch: Batch
    adapter: Adapter
    at: Data = None  # the caller's targets, with their labels
    is_scalar_target: bool = False  # whether `at` is a scalar, so that the result drops the axis

    def with_batch(self, batch: Batch) -> "LabeledBatch":
        return LabeledBatch(batch, self.adapter, self.at, self.is_scalar_target)

    def copy_arrays(self) -> "LabeledBatch":
        """Return a copy that later changes to the caller's arrays do not affect."""
        return self.with_batch(self.batch.with_arrays(self.batch.arrays.map(copy_array)))

    def align_per_point(self, name: str, value: Data, *dtype_kinds: str) -> Array:
        """Return the per-point argument `value` as an array that is aligned with y."""
        values = self.adapter.align_per_point(name, self.adapter.select_for_part(value))
        if isinstance(values, str):
            raise TypeError(
                f"{name}={values!r} is a column name, which requires `grouped` data. Pass an array."
            )
        return self.batch.align_per_point(name, as_array(name, values, *dtype_kinds))

    def with_distance(self, name: str, value: Data) -> "LabeledBatch":
        """Return a copy whose model has `name`, "period" or "max_gap", set to `value`."""
        self.adapter.check_x("scale")
        distance = self.adapter.convert_distance(name, self.adapter.select_for_part(value))
        distance = self.adapter.align_per_series(name, distance)
        return self.with_batch(self.batch.with_distance(name, distance))

    def with_targets(self, at: Data) -> "LabeledBatch":
        """Return a copy that is evaluated at `at`, or `self` if `at` is None."""
        if at is None:
            return self
        self.adapter.check_x("direction", "scale")
        targets = self.adapter.encode_targets(at := self.adapter.select_for_part(at))
        ndim = getattr(targets, "ndim", int(hasattr(targets, "__len__")))
        is_scalar = ndim == 0 or isinstance(targets, str)
        return LabeledBatch(self.batch.with_targets(targets), self.adapter, at, is_scalar)

    def get_derivative_step(self, unit: Data) -> float:
        """Return the length of a derivative's `unit` in ticks of x, or 1 if x holds numbers."""
        self.adapter.check_x("direction", "scale")
        tick = self.batch.tick
        return 1.0 if tick is None else count_ticks(unwrap_values("unit", unit), tick)

    def wrap_result(self, array: Array, kind: ResultKind, axis_name: str | None = None) -> object:
        """Label `array`, whose last axis runs over the targets or else over the points."""
        adapter = self.adapter
        array = array[..., 0] if self.is_scalar_target else self.batch.restore_axis(array)
        if self.at is None:
            return adapter.attach_metadata(adapter.wrap_points(array), kind)
        return adapter.attach_metadata(adapter.wrap_targets(array, self.at, axis_name), kind)

    def wrap_series(self, array: Array, kind: ResultKind = DIMENSIONLESS) -> object:
        """Label `array`, of shape (..., 1), which has one value for each series."""
        return self.adapter.attach_metadata(self.adapter.wrap_series(array[..., 0]), kind)


class ParsedCall(NamedTuple):
    """The adapter of the whole of y, and the batches into which it splits y."""

    adapter: Adapter
    parts: list[LabeledBatch]

    @classmethod
    def from_arguments(
        cls,
        y: Data,
        axis: Axis,
        model: ModelOptions,
        execution: ExecutionOptions,
        x: Data,
        weights: Data,
        span: Data = None,
    ) -> "ParsedCall":
        """Validate and align the arrays. With `x=False`, y's index or coordinate is ignored."""
        span_kind = model.span_kind

        def parse_part(adapter: Adapter) -> LabeledBatch:
            batch = Batch.from_y(adapter.values, adapter.axis, model, execution)
            part_x = None if x is False else adapter.resolve_x(adapter.select_for_part(x))
            if part_x is not None:
                batch = batch.with_x(part_x)
            if span is not None:
                part_span = adapter.select_for_part(span)
                if span_kind == "bandwidth":
                    part_span = adapter.convert_distance(span_kind, part_span)
                batch = batch.with_span(adapter.align_per_series(span_kind, part_span))
            if weights is not None:
                part_weights = LabeledBatch(batch, adapter).align_per_point("weights", weights)
                batch = batch.replace_arrays(weights=part_weights)
            return LabeledBatch(batch, adapter)

        y_adapter = get_adapter_class(y).from_y(y, axis, None if x is False else x)
        x = x if x is False else y_adapter.resolve_argument("x", x)
        weights = y_adapter.resolve_argument("weights", weights)
        span = y_adapter.resolve_argument(span_kind, span)
        parts = [parse_part(adapter) for adapter in y_adapter.get_parts()]
        y_adapter.check_x("spacing")
        if model.side == "left":
            y_adapter.check_x("direction")
        if span_kind == "bandwidth":
            y_adapter.check_x("scale")
        return cls(y_adapter, parts)

    def with_window_options(self, period: Data, max_gap: Data) -> "ParsedCall":
        """Return a copy whose parts have `period` and `max_gap`, each unless it is None."""
        parts = self.parts
        for name, value in (("period", period), ("max_gap", max_gap)):
            if value is not None:
                distance = self.adapter.resolve_argument(name, value)
                parts = [part.with_distance(name, distance) for part in parts]
        return ParsedCall(self.adapter, parts)

    def with_targets(self, at: Data) -> "ParsedCall":
        if at is None:
            return self
        at = self.adapter.resolve_argument("at", at)
        return self.map_parts(lambda part: part.with_targets(at))

    def map_parts(self, transform: Callable[[LabeledBatch], LabeledBatch]) -> "ParsedCall":
        return ParsedCall(self.adapter, [transform(part) for part in self.parts])

    def map_and_join(self, compute: Callable[[LabeledBatch], object]) -> Result:
        """Call `compute` on each part, and join the wrapped results that it returns."""
        return self.adapter.join_results([compute(part) for part in self.parts])
