"""The base adapter for arrays with physical units, independent of their library."""

from typing import Any, TypeAlias

import numpy as np

from .._inputs.objects import mask_missing
from .._inputs.times import as_duration, count_ticks, is_duration
from .base import DISTANCE_ARGUMENTS, Adapter, unwrap_values
from .result_kind import ResultKind
from .x_encoding import DurationEncoding, ValueReader, XEncoding

Quantity: TypeAlias = Any
_SECONDS_PER_UNIT = {"day": 86400, "h": 3600, "min": 60, "s": 1}


class UnitEncoding(XEncoding):
    """The encoding of an x that has a unit. Numbers without a unit are interpreted in it."""

    def __init__(self, adapter_class: type["QuantityAdapter"], unit_quantity: Quantity) -> None:
        self.adapter_class, self.unit_quantity = adapter_class, unit_quantity

    @property
    def unit_distance(self) -> Quantity:
        """A distance of 1 in the unit of x."""
        return self.adapter_class.as_difference(self.unit_quantity)

    def make_sample(self) -> object:
        return self.unit_quantity

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        self.check_targets(at, reader)
        return unwrap_values("at", self.convert_distance("at", at, reader))

    def convert_distance(self, name: str, distance: object, reader: type[ValueReader]) -> object:
        """Convert `distance` to the unit of x. If `name` is "at", it is an absolute position."""
        adapter = self.adapter_class
        if issubclass(reader, QuantityAdapter):
            quantity = reader.as_quantity(distance)
        elif is_duration(distance):
            seconds = as_duration(name, reader.get_values(name, distance)) / np.timedelta64(1, "s")
            quantity = adapter.make_quantity(seconds, "s", self.unit_quantity)
        else:
            return distance
        unit = adapter.get_unit(self.unit_quantity)
        if name in DISTANCE_ARGUMENTS:  # a distance of 5 °C is 5 K
            quantity, unit = adapter.as_difference(quantity), adapter.get_unit(self.unit_distance)
        try:
            return adapter.get_magnitude(quantity.to(unit))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} is in {adapter.get_unit(quantity)}, which cannot be converted to x's "
                f"unit, {unit}. Pass it in a unit of the same dimension."
            ) from error


class QuantityAdapter(Adapter):
    """Adapts arrays with a unit. A subclass implements the four static methods for its library."""

    accepts_lists = True

    def __init__(self, y: object, axis: object) -> None:
        super().__init__(y := self.as_quantity(y), axis)
        self.unit_quantity = self.make_quantity(1.0, self.get_unit(y), y)

    @staticmethod
    def as_quantity(value: object) -> Quantity:
        """Convert `value`, one of the library's objects or a list of them, to a quantity."""
        raise NotImplementedError

    @staticmethod
    def make_quantity(values: object, unit: object, template: Quantity) -> Quantity:
        """Return `values` with `unit`, in the class and the unit registry of `template`."""
        raise NotImplementedError

    @staticmethod
    def get_unit(quantity: Quantity) -> object:
        raise NotImplementedError

    @staticmethod
    def get_magnitude(quantity: Quantity) -> Any:
        raise NotImplementedError

    @classmethod
    def as_difference(cls, quantity: Quantity) -> Quantity:
        """Return `quantity` as a difference, which changes offset and logarithmic units."""
        return quantity - cls.make_quantity(0.0, cls.get_unit(quantity), quantity)

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        """Return the magnitude. Except in y, x and weights, it must be dimensionless or a time."""
        quantity = cls.as_quantity(value)
        if name in ("y", "x", "weights"):
            return cls.get_magnitude(quantity)
        for unit in ("", "us"):  # dimensionless, then microseconds
            try:
                values = cls.get_magnitude(quantity.to(unit))
            except (TypeError, ValueError):
                continue
            return _to_timedelta64(values) if unit else values
        raise TypeError(
            f"{name} is in {cls.get_unit(quantity)}, but x has no unit to convert that to. Pass "
            "numbers without a unit, or a vector x with a unit."
        )

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        quantity = cls.as_quantity(value)
        return UnitEncoding(cls, cls.make_quantity(1.0, cls.get_unit(quantity), quantity))

    @classmethod
    def get_metadata_lost_in_list(cls, row: object) -> str | None:
        return "unit"

    def _get_derivative_unit(self, time_unit: object) -> Quantity:
        """Return the denominator of a derivative's unit, which is `time_unit` if x holds times."""
        if isinstance(self.x_encoding, UnitEncoding):
            return self.x_encoding.unit_distance
        x = np.asarray(unwrap_values("x", self.labeled_x))
        has_times = isinstance(self.x_encoding, DurationEncoding) or x.dtype.kind in "mMOU"
        if not has_times or x.ndim == 0:
            return 1.0
        seconds = count_ticks(unwrap_values("unit", time_unit), np.timedelta64(1, "s"))
        name = next((name for name, size in _SECONDS_PER_UNIT.items() if seconds >= size), "s")
        return self.make_quantity(seconds / _SECONDS_PER_UNIT[name], name, self.unit_quantity)

    def attach_metadata(self, result: object, result_kind: ResultKind) -> object:
        if result_kind.category == "dimensionless":
            return result
        template = self.unit_quantity
        if result_kind.category == "difference":
            template = self.as_difference(template)
        quantity = self.make_quantity(result, self.get_unit(template), template)
        if derivative_order := result_kind.derivative_order:
            return quantity / self._get_derivative_unit(result_kind.time_unit) ** derivative_order
        return quantity


def _to_timedelta64(microseconds: object) -> np.ndarray:
    """Convert `microseconds` to timedelta64[ns], or to timedelta64[us] if that would overflow."""
    values: np.ndarray = np.ma.filled(np.ma.asarray(microseconds, float), np.nan)
    missing_mask = ~np.isfinite(values)
    values = np.where(missing_mask, 0, values)
    ticks_per_us, dtype = (1000, "m8[ns]") if np.all(abs(values) < 2**62 / 1000) else (1, "m8[us]")
    return mask_missing(np.asarray(np.rint(values * ticks_per_us).astype(dtype)), missing_mask)
