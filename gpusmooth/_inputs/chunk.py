"""A chunk of a batch's rows, converted lazily to an engine's floats, with NaN where missing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import array_api_compat as compat
import numpy as np

from .._engines.base import Engine
from .._engines.row_ops import ArrayFlags
from .._lib.arrays import any_true, get_namespace, get_widest_dtype, has_dtype_kind, take_rows
from .._lib.caching import cached
from .._lib.typing import Array
from .arrays import find_invalid_weight, make_weights_error
from .batch import BatchArrays
from .options import Distance, ModelOptions

T = TypeVar("T")


class SharedFlags(NamedTuple):
    """Whether each array is the same in every chunk of the batch. An absent array is shared."""

    x: bool = False
    at: bool = False
    weights: bool = False
    span: bool = False


def _split_mask(array: Array) -> tuple[Array, Array | None]:
    """Return `array` as unmasked numbers (times as ticks), and its missing mask or None."""
    if not isinstance(array, np.ndarray):
        return array, None
    missing_mask: Any = np.ma.getmaskarray(array) if np.ma.isMaskedArray(array) else None
    values = np.asarray(array)
    if values.dtype.kind in "mM":
        missing_mask = np.isnat(values) if missing_mask is None else missing_mask | np.isnat(values)
        values = values.astype(np.int64)
    return values, missing_mask if missing_mask is not None and any_true(missing_mask) else None


def _fill_masked(array: Array, missing_mask: Array | None) -> Array:
    if missing_mask is None:
        return array
    return get_namespace(array).where(missing_mask, np.nan, array)


def _subtract_origin(array: Array, origin: Array) -> Array:
    """Return `array - origin` as floats. Integers are subtracted first, to keep their precision."""
    xp, device = get_namespace(array), compat.device(array)
    float_dtype, int_dtype = (get_widest_dtype(xp, device, kind) for kind in ("float", "int"))
    float_offsets = xp.astype(array, float_dtype) - xp.astype(origin, float_dtype)
    if not (has_dtype_kind(array, "integral") and has_dtype_kind(origin, "integral")):
        return float_offsets
    int_offsets = xp.astype(xp.astype(array, int_dtype) - xp.astype(origin, int_dtype), float_dtype)
    is_in_range = abs(float_offsets) < xp.iinfo(int_dtype).max / 2
    return xp.where(is_in_range, int_offsets, float_offsets)


def _select_origin(raw_x: Array, raw_y: Array | None) -> Array:
    """Return one observed x per row, shape (rows, 1). The x of a missing y may be a fill value."""
    x, missing_mask = _split_mask(raw_x)
    xp = get_namespace(x)
    observed_mask = xp.isfinite(x) if missing_mask is None else ~missing_mask & xp.isfinite(x)
    if raw_y is None or x.shape[0] != raw_y.shape[0] or get_namespace(raw_y) is not xp:
        # No single row of y corresponds to this x, so use the median of x.
        float_dtype = get_widest_dtype(xp, compat.device(x), "float")
        sort_keys = xp.where(observed_mask, xp.astype(x, float_dtype), np.inf)
        order = xp.argsort(sort_keys, axis=1, stable=False)
        median_rank = xp.count_nonzero(observed_mask, axis=1, keepdims=True) // 2
        return take_rows(xp, x, take_rows(xp, order, median_rank))
    y, missing_mask = _split_mask(raw_y)
    if has_dtype_kind(y, "real floating"):
        observed_mask = observed_mask & xp.isfinite(y)
    if missing_mask is not None:
        observed_mask = observed_mask & ~missing_mask
    return take_rows(xp, x, xp.argmax(xp.astype(observed_mask, xp.int8), axis=1, keepdims=True))


@dataclass
class Chunk:
    """Some rows of a batch. Each of `raw_arrays` is 2-D, with a row per series or one for all.

    The properties `y`, `x`, `at` and `weights` are those arrays on the engine, with their flags.
    """

    raw_arrays: BatchArrays
    model: ModelOptions
    engine: Engine
    max_neighbors: float  # a bound on the points in a window of the call's span
    shared: SharedFlags
    shared_cache: dict[Hashable, object]  # values that depend only on the shared arrays
    tick: np.timedelta64 | None = None  # as in `Batch`

    def get_or_compute(self, key: Hashable, is_shared: bool, compute: Callable[[], T]) -> T:
        """Return `compute()`, which is cached for the whole batch if `is_shared`."""
        if not is_shared:
            return compute()
        if key not in self.shared_cache:
            self.shared_cache.setdefault(key, compute())
        return cast(T, self.shared_cache[key])

    def to_floats(self, array: Array, is_coordinate: bool = False) -> Array:
        """Convert `array` to the engine's `value_dtype`, or `coord_dtype` if `is_coordinate`."""
        dtype = self.engine.coord_dtype if is_coordinate else self.engine.value_dtype
        return self.engine.arrays.to_device(_fill_masked(*_split_mask(array)), dtype)

    def to_coordinates(
        self, array: Array, predictor: int = 0, uses_observed_origin: bool = True
    ) -> Array:
        """Convert x or `at` to floats, minus an origin if x has more digits than they hold.

        The origin is the median of x. If `uses_observed_origin` and x is not shared, it is an x at
        which the series' y is observed.
        """
        x = self.raw_arrays.x[predictor] if self.raw_arrays.x else None
        if x is None or not (
            has_dtype_kind(x, "integral", "time")
            or (self.engine.coord_eps and isinstance(x, np.ndarray))
        ):
            return self.to_floats(array, is_coordinate=True)
        y = self.raw_arrays.y if uses_observed_origin and not self.shared.x else None
        origin = _select_origin(x, y)
        values, missing_mask = _split_mask(array)
        if get_namespace(values) is not get_namespace(origin):
            return self.to_floats(array, is_coordinate=True) - self.to_floats(
                origin, is_coordinate=True
            )
        offsets = _subtract_origin(values, origin)
        return self.to_floats(_fill_masked(offsets, missing_mask), is_coordinate=True)

    def make_default_x(self) -> Array:
        """Return 0, 1, 2, ... in the engine's `coord_dtype`."""
        return self.engine.arrays.arange(self.raw_arrays.y.shape[1], self.engine.coord_dtype)

    @cached
    def y_values(self) -> Array:
        return self.to_floats(self.raw_arrays.y)

    @cached
    def y(self) -> ArrayFlags:
        return self.engine.rows.inspect(self.y_values)

    @cached
    def x(self) -> list[ArrayFlags]:
        if not self.raw_arrays.x:
            flags = ArrayFlags(self.engine.xp, self.make_default_x())
            flags.has_nonfinite = flags.is_unsorted = False
            return [flags]
        columns = [self.to_coordinates(column, i) for i, column in enumerate(self.raw_arrays.x)]
        return [self.engine.rows.inspect(column) for column in columns]

    @cached
    def at(self) -> list[ArrayFlags]:
        columns = (self.to_coordinates(column, i) for i, column in enumerate(self.raw_arrays.at))
        return [self.engine.rows.inspect(column) for column in columns]

    @cached
    def _weights(self) -> ArrayFlags | None:
        """The weights before validation, which would synchronize a GPU."""
        if (weights := self.raw_arrays.weights) is None:
            return None
        return self.engine.rows.inspect(self.to_floats(weights, is_coordinate=True))

    @property
    def weights(self) -> ArrayFlags | None:
        if self._weights is not None and self._weights.has_invalid_weights:
            raise make_weights_error(find_invalid_weight(self.raw_arrays.weights))
        return self._weights

    @cached
    def span(self) -> Array:
        span = self.raw_arrays.span
        assert span is not None
        if has_dtype_kind(span, "time"):
            span = span / self.tick
        values = self.to_floats(span, is_coordinate=True)
        if self.model.span_kind == "frac" and has_dtype_kind(span, "real floating"):
            float_info = get_namespace(span).finfo(span.dtype)
            if float_info.bits < 64:  # 0.7 may have been rounded down, and would lose a neighbor
                return values * (1 + float(float_info.eps))
        return values

    def convert_distance(self, distance: Distance) -> float:
        """Return the model's `period` or `max_gap` in the units of `to_coordinates`."""
        return float(np.divide(distance, 1 if self.tick is None else self.tick))

    @cached
    def inputs(self) -> dict[str, Array]:
        return {name: self.to_floats(array) for name, array in self.raw_arrays.inputs.items()}

    def prefetch_flags(self) -> None:
        """On a GPU, enqueue all inspections before any is read, to synchronize only once."""
        if self.engine.is_async:
            _ = self.y, self.x, self.at, self._weights

    def to_engine_arrays(self) -> BatchArrays:
        """Return all of `raw_arrays`, converted to the engine's floats."""
        return BatchArrays(
            self.y.values,
            tuple(column.values for column in self.x[: len(self.raw_arrays.x)]),
            tuple(column.values for column in self.at),
            None if self._weights is None else self._weights.values,
            None if self.raw_arrays.span is None else self.span,
            self.inputs,
        )
