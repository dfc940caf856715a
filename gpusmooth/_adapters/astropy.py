"""Adapters for astropy's masked arrays, quantities, table columns and times."""

from typing import Any

import numpy as np
from astropy import units
from astropy.table import Column
from astropy.time import Time, TimeDelta
from astropy.utils.masked import Masked

from .._inputs.arrays import as_array
from .._inputs.objects import mask_missing
from .._lib.typing import Array
from .base import Adapter
from .quantities import Quantity, QuantityAdapter
from .x_encoding import TimeZoneEncoding, ValueReader, XEncoding

_JULIAN_DAY_RANGE = (2_333_937, 2_547_238)  # about 1678 to 2262, the range of datetime64[ns]


def _to_numpy_masked(values: object) -> Any:
    """Convert an astropy masked array to NumPy's, and return other `values` unchanged."""
    return np.ma.MaskedArray(values.unmasked, values.mask) if isinstance(values, Masked) else values


class AstropyMaskedAdapter(Adapter):
    """A masked array or a table's column, without a unit."""

    def __init__(self, y: object, axis: object) -> None:
        super().__init__(y, axis)
        self.has_astropy_mask = isinstance(y, Masked)

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        return value.data if isinstance(value, Column) else _to_numpy_masked(value)

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        return Adapter.get_x_encoding(cls.get_values("x", value))

    @classmethod
    def get_metadata_lost_in_list(cls, row: object) -> str | None:
        return None

    def wrap_points(self, array: Array) -> object:
        if self.has_astropy_mask:
            return Masked(array, np.isnan(np.asarray(array)))
        return super().wrap_points(array)


class AstropyQuantityAdapter(QuantityAdapter):
    """A quantity, a `TimeDelta`, or a table's column that has a unit."""

    @staticmethod
    def as_quantity(value: object) -> Quantity:
        if isinstance(value, list | tuple):
            rows = [AstropyQuantityAdapter.as_quantity(row) for row in value]
            has_mask = any(isinstance(row, Masked) for row in rows)
            return np.stack([Masked(row) for row in rows] if has_mask else rows)
        if isinstance(value, Column):
            return AstropyQuantityAdapter.make_quantity(value.data, value.unit, None)
        return value.to(units.day) if isinstance(value, TimeDelta) else value

    @staticmethod
    def make_quantity(values: object, unit: object, template: Quantity) -> Quantity:
        if isinstance(values, np.ma.MaskedArray):
            return Masked(values.data << units.Unit(unit), np.ma.getmaskarray(values))
        return values << units.Unit(unit)

    @staticmethod
    def get_unit(quantity: Quantity) -> object:
        return quantity.unit

    @staticmethod
    def get_magnitude(quantity: Quantity) -> Any:
        return _to_numpy_masked(quantity.value)


class TimeScaleEncoding(XEncoding):
    """The time scale of x. Targets are converted to it, or interpreted in it if they have none."""

    is_absolute = True

    def __init__(self, scale: str) -> None:
        self.scale = scale

    def make_sample(self) -> object:
        return Time("2000-01-01", scale=self.scale)

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        if isinstance(reader.get_x_encoding(at), TimeZoneEncoding):
            at = Time(as_array("at", reader.get_values("at", at), "time"), scale="utc")
        elif reader is not AstropyTimeAdapter:
            return super().encode_targets(at, reader)
        return _to_datetime64("at", getattr(Time(at), self.scale))


def _to_datetime64(name: str, times: Time) -> np.ndarray:
    """Convert `times` to datetime64[ns] without changing their time scale."""
    missing_mask = np.broadcast_to(times.mask, times.shape)
    instants, dates = times.unmasked[~missing_mask], np.zeros(times.shape, "M8[ns]")
    try:
        if np.any((instants.jd < _JULIAN_DAY_RANGE[0]) | (instants.jd > _JULIAN_DAY_RANGE[1])):
            raise ValueError("they lie outside the years 1678 to 2261")
        dates[~missing_mask] = instants.datetime64
    except ValueError as error:  # `datetime64` also raises for a leap second
        raise ValueError(
            f"{name} has times that NumPy's dates cannot hold: {error}. Pass {name}.mjd instead."
        ) from error
    return mask_missing(dates, missing_mask)


class AstropyTimeAdapter(Adapter):
    """A `Time`, or a list of them."""

    accepts_lists = True

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        """Return `value` as datetime64. Targets become UTC, for an x that has no time scale."""
        times = Time(value)
        return _to_datetime64(name, times.utc if name == "at" else times)

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        return TimeScaleEncoding(Time(value).scale)


def get_adapter_class(value: object) -> type[Adapter]:
    has_unit = isinstance(value, Column) and value.unit is not None
    if has_unit or isinstance(value, units.Quantity | TimeDelta):
        return AstropyQuantityAdapter
    if isinstance(value, Time):
        return AstropyTimeAdapter
    return AstropyMaskedAdapter if isinstance(value, Masked | Column) else Adapter
