"""The validated arrays of a call, aligned so that the smoothed axis is last, without copying."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import array_api_compat as compat
import numpy as np

from .._lib.arrays import (
    get_namespace,
    get_widest_dtype,
    has_dtype_kind,
    move_axis,
    to_host,
    use_device_of,
)
from .._lib.typing import Array, DType
from . import times
from .arrays import NUMERIC_KINDS, as_array, check_length, check_not_column_vector, check_span
from .options import ExecutionOptions, ModelOptions, check_integer


class BatchArrays(NamedTuple):
    """The arrays of a call. All have y's number of axes, and each batch axis is y's length or 1.

    The last axis runs over the points or the targets, and has length 1 for a per-series value.
    """

    y: Array
    x: tuple[Array, ...] = ()  # one for each predictor; empty for 0, 1, 2, ...
    at: tuple[Array, ...] = ()  # one for each predictor; empty if the targets are the points
    weights: Array | None = None
    span: Array | None = None
    inputs: Mapping[str, Array] = {}  # those that a `StatisticSpec` declares, by name

    def flatten(self) -> list[Array]:
        arrays = (self.y, *self.x, *self.at, self.weights, self.span, *self.inputs.values())
        return [array for array in arrays if array is not None]

    def unflatten(self, arrays: Iterable[Array]) -> "BatchArrays":
        """Return the same structure filled with `arrays`, which are in the order of `flatten`."""
        iterator = iter(arrays)
        return self.map(lambda _: next(iterator))

    def map(self, function: Callable[[Array], Array]) -> "BatchArrays":
        return BatchArrays(
            function(self.y),
            tuple(map(function, self.x)),
            tuple(map(function, self.at)),
            None if self.weights is None else function(self.weights),
            None if self.span is None else function(self.span),
            {name: function(array) for name, array in self.inputs.items()},
        )


@dataclass(frozen=True)
class Batch:
    """The arrays and the options of one computation. `shape` is that of y's batch axes."""

    arrays: BatchArrays
    model: ModelOptions = ModelOptions()
    execution: ExecutionOptions = ExecutionOptions()
    axis: int = 0  # the index of the smoothed axis in the caller's y

    @classmethod
    def from_y(
        cls, raw_y: object, axis: int | None, model: ModelOptions, execution: ExecutionOptions
    ) -> "Batch":
        y = as_array("y", raw_y)
        if y.ndim == 0:
            raise ValueError(f"y={raw_y!r} is a scalar. Pass a series, or an array of series.")
        if axis is None:
            check_not_column_vector(tuple(y.shape))
            axis = -1
        check_integer("axis", axis, -y.ndim, y.ndim - 1)
        check_length("y", y.shape[axis])
        return cls(BatchArrays(move_axis(y, axis, -1)), model, execution, int(axis) % y.ndim)

    @property
    def y(self) -> Array:
        return self.arrays.y

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.y.shape[:-1])

    @property
    def result_dtype(self) -> DType:
        """y's dtype if it is a float, and else the widest float of its device."""
        if has_dtype_kind(self.y, "real floating"):
            return np.dtype(self.y.dtype.type) if isinstance(self.y, np.ndarray) else self.y.dtype
        return self.widest_float

    @property
    def widest_float(self) -> DType:
        return self._get_widest_dtype("float")

    @property
    def widest_int(self) -> DType:
        return self._get_widest_dtype("int")

    def _get_widest_dtype(self, kind: str) -> DType:
        """Return the widest "float" or "int" dtype on y's device."""
        xp = np if compat.is_dask_array(self.y) else get_namespace(self.y)
        return get_widest_dtype(xp, compat.device(self.y), kind)

    @property
    def tick(self) -> np.timedelta64 | None:
        """The time unit of x, which is 1 after conversion to numbers. None unless x holds times."""
        if not (self.arrays.x and has_dtype_kind(self.arrays.x[0], "time")):
            return None
        unit, unit_count = np.datetime_data(self.arrays.x[0].dtype)
        return np.timedelta64(unit_count, unit)  # type: ignore[call-overload]

    def with_arrays(self, arrays: BatchArrays) -> "Batch":
        return Batch(arrays, self.model, self.execution, self.axis)

    def replace_arrays(self, **arrays: Any) -> "Batch":
        """Return a copy with these fields of `BatchArrays`, which must already be aligned."""
        return self.with_arrays(self.arrays._replace(**arrays))

    def with_execution(self, **execution: Any) -> "Batch":
        """Return a copy with these fields of `ExecutionOptions`."""
        return dataclasses.replace(self, execution=dataclasses.replace(self.execution, **execution))

    def restore_axis(self, array: Array) -> Array:
        """Move the last axis of `array` to the index of the smoothed axis in the caller's y."""
        return move_axis(array, -1, self.axis)

    def _match_y_device(self, name: str, array: Array) -> Array:
        """Return `array`, computed unless y is lazy. Raise unless it is NumPy or on y's device."""
        y = self.y
        if isinstance(array, np.ndarray) or compat.is_dask_array(y):
            return array
        if compat.is_dask_array(array):
            return self._match_y_device(name, cast(Any, array).compute())
        device, y_device = compat.device(array), compat.device(y)  # None under JAX's transforms
        is_other_device = device != y_device and None not in (device, y_device)
        if is_other_device or get_namespace(array) is not get_namespace(y):
            library, y_library = (type(value).__module__.split(".")[0] for value in (array, y))
            raise ValueError(
                f"{name} is from {library} on {device}, but y is from {y_library} on {y_device}. "
                f"Move {name} to y's device."
            )
        return array

    def _can_broadcast(self, shape: tuple[int, ...]) -> bool:
        return all(size in (1, y_size) for size, y_size in zip(shape, self.shape, strict=True))

    def align_per_point(self, name: str, array: Array, allows_any_length: bool = False) -> Array:
        """Align `array`, a vector for all series or laid out like y, with the smoothed axis."""
        shape, ndim, length = tuple(array.shape), self.y.ndim, self.y.shape[-1]
        if 1 <= len(shape) <= ndim:
            array = self._match_y_device(name, array)[(None,) * (ndim - len(shape)) + (...,)]
            array = move_axis(array, self.axis, -1) if len(shape) > 1 else array
            if (allows_any_length or array.shape[-1] == length) and self._can_broadcast(
                array.shape[:-1]
            ):
                return array
        y_shape = tuple(self.restore_axis(self.y).shape)
        expected_shape = "a vector" if allows_any_length else f"a vector of length {length}"
        raise ValueError(
            f"{name} has shape {shape}, which does not match y's {y_shape} along axis {self.axis}. "
            f"Pass {expected_shape} for all series, or an array laid out like y, or check axis."
        )

    def align_per_series(self, name: str, array: Array) -> Array:
        """Align `array`, a scalar or one value per series, to shape (..., 1)."""
        padding = (1,) * (len(self.shape) - array.ndim)
        if array.ndim > len(self.shape) or not self._can_broadcast((*padding, *array.shape)):
            raise ValueError(
                f"{name} has shape {tuple(array.shape)}, but y's series are laid out as "
                f"{self.shape}. Pass one number, or one for each series."
            )
        return self._match_y_device(name, array)[(None,) * len(padding) + (..., None)]

    def with_x(self, raw_x: object) -> "Batch":
        x = times.to_days_or_finer(as_array("x", raw_x, *NUMERIC_KINDS, "time"))
        return self.replace_arrays(x=(self.align_per_point("x", x),))

    def with_targets(self, raw_at: object) -> "Batch":
        """Return a copy with the targets `raw_at`. Times in it and in x get their finer unit."""
        x = None if self.tick is None else self.arrays.x[0]
        raw_at = raw_at if x is None else times.parse_time_targets(raw_at, x)
        at = as_array("at", raw_at, *NUMERIC_KINDS, "time")
        at = times.to_days_or_finer(at[None] if at.ndim == 0 else at)
        at = self.align_per_point("at", at, allows_any_length=True)
        if x is None and not has_dtype_kind(at, "time"):
            return self.replace_arrays(at=(at,))
        if x is None or at.dtype.kind != x.dtype.kind:
            x_type = self.arrays.x[0].dtype if self.arrays.x else "positions"
            raise TypeError(f"at holds {at.dtype} but x holds {x_type}. Pass at of the same kind.")
        dtype = np.promote_types(x.dtype, at.dtype)
        x, at = times.cast_time_unit("x", x, dtype), times.cast_time_unit("at", at, dtype)
        return self.replace_arrays(x=(x,), at=(at,))

    def _parse_distance(self, name: str, raw_distance: object) -> Array:
        """Return a distance along x: as durations if x holds times, and else as numbers."""
        if self.tick is not None:
            distance = times.as_duration(name, raw_distance)
            times.check_minutes_ambiguity(name, raw_distance, distance, self.arrays.x[0])
            return distance
        if times.is_duration(raw_distance):
            raise TypeError(
                f"{name} is a duration or text, {raw_distance!r}, but x holds numbers. Pass a "
                "number in the units of x, or pass x as times."
            )
        return as_array(name, raw_distance, "integral", "real floating")

    def with_distance(self, name: str, raw_distance: object) -> "Batch":
        """Return a copy with the field `name` of `ModelOptions` set to one distance along x."""
        distance = to_host(self._parse_distance(name, raw_distance))
        if distance.size != 1:
            raise ValueError(f"{name} has shape {distance.shape}. Pass one value for all series.")
        check_span(name, distance)
        value: Any = distance.flat[0]
        value = value if has_dtype_kind(distance, "time") else float(value)
        return dataclasses.replace(self, model=dataclasses.replace(self.model, **{name: value}))

    def with_span(self, raw_span: object) -> "Batch":
        """Return a copy with `raw_span`, validated as the model's `span_kind`."""
        kind = self.model.span_kind
        if kind == "bandwidth":
            span = self._parse_distance(kind, raw_span)
        else:
            span = as_array(kind, raw_span, "integral", "real floating")
        if not compat.is_dask_array(span):
            with use_device_of(span):
                check_span(kind, span)
        return self.replace_arrays(span=self.align_per_series(kind, span))
