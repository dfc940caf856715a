"""Metadata that x's array omits, such as a time zone or a unit, and its effect on `at`."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from .._inputs.arrays import NUMERIC_KINDS, as_array
from .._inputs.objects import ParsedDates, find_first_item, parse_dates
from .._inputs.times import as_duration, import_pandas


class ValueReader(Protocol):
    """The part of `Adapter` that reads values. Each `reader` is its argument's adapter class."""

    accepts_lists: ClassVar[bool]

    @classmethod
    def get_values(cls, name: str, value: Any) -> Any: ...

    @classmethod
    def get_x_encoding(cls, value: Any) -> "XEncoding": ...


def get_text_targets(at: object, reader: type[ValueReader]) -> np.ndarray | None:
    """Return `at` as an array if it holds strings, or else None."""
    if reader.accepts_lists or getattr(getattr(at, "dtype", None), "kind", "O") not in "OUT":
        return None
    array = np.asarray(at)
    return array if isinstance(find_first_item(array), str) else None


class XEncoding:
    """The encoding of numbers and of dates without a time zone, and the base class of others."""

    description: str | None = None  # names the metadata in error messages
    is_absolute = False  # whether a time denotes the same instant in every time zone

    def make_sample(self) -> object:
        """Return an x value from which `get_x_encoding` restores this encoding after unpickling.

        It is None for the default encoding, and for a time zone, which is stored directly.
        """
        return None

    def check_targets(self, at: object, reader: type[ValueReader]) -> None:
        """Raise if `at` has a time zone or a calendar that x's encoding does not support."""
        if (description := reader.get_x_encoding(at).description) not in (None, self.description):
            raise TypeError(
                f"at has {description}, but x has {self.description or 'not'}. Pass times of the "
                "same kind."
            )

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        """Return the values of `at` on the scale of x's array."""
        self.check_targets(at, reader)
        return reader.get_values("at", at)

    def convert_distance(self, name: str, distance: object, reader: type[ValueReader]) -> object:
        """Convert `distance` to the unit of x, if x has one."""
        return distance

    def make_target_labels(self, at: object, reader: type[ValueReader]) -> Any:
        """Return `at` in the original representation of x, to label a result."""
        if type(self) is XEncoding and (texts := get_text_targets(at, reader)) is not None:
            return parse_dates("at", texts).values
        return as_array("at", self.encode_targets(at, reader), *NUMERIC_KINDS, "time")

    def decode_for_display(self, x: np.ndarray) -> np.ndarray:
        """Convert the encoded `x` to the values that a plot shows."""
        return x

    def to_local_times(self, x: np.ndarray) -> np.ndarray:
        """Convert the encoded `x` to the dates and times of its time zone or calendar."""
        return self.decode_for_display(x)


class DurationEncoding(XEncoding):
    """The encoding of an x of durations, for which strings in `at` are parsed as durations."""

    def make_sample(self) -> object:
        return np.timedelta64(1, "s")

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        texts = get_text_targets(at, reader)
        return super().encode_targets(at, reader) if texts is None else as_duration("at", texts)


class TimeZoneEncoding(XEncoding):
    """The encoding of times with a time zone, whose array is in UTC."""

    description, is_absolute = "a time zone", True
    _offsets: tuple[np.ndarray, np.ndarray] | None = None  # sorted instants and their UTC offsets

    def __init__(self, zones: Sequence[object], dates: ParsedDates | None = None) -> None:
        self.zone = zones[0] if len(zones) == 1 else None
        if dates is not None and dates.offsets is not None:
            instants, indices = np.unique(dates.values, return_index=True)
            self._offsets = instants, dates.offsets[indices]

    def to_local_times(self, x: np.ndarray) -> np.ndarray:
        if self._offsets is None:
            return self.decode_for_display(x)
        instants, offsets = self._offsets
        return np.asarray(x + offsets.take(np.searchsorted(instants, x), mode="clip"))

    def _localize_times(self, times: np.ndarray, zone: object) -> Any:
        """Return the naive `times`, interpreted in `zone`, as a flat `pandas.DatetimeIndex`."""
        pandas = import_pandas("Reading times in x's zone", "pass at with a time zone")
        return pandas.DatetimeIndex(times.ravel()).tz_localize(zone)

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        """Return `at` in UTC. Dates without a time zone are interpreted in that of x."""
        times: Any = super().encode_targets(at, reader)
        if (texts := get_text_targets(at, reader)) is not None:
            times = parse_dates("at", texts).values
        times = as_array("at", times, *NUMERIC_KINDS, "time")
        if reader.get_x_encoding(at).is_absolute or times.dtype.kind != "M":
            return times
        if self.zone is None:
            raise ValueError(
                "at has no zone, and the times in x have several zones or offsets. Pass at with "
                "an offset, as in '2024-07-01T12:00+02:00'."
            )
        try:
            zoned_times = self._localize_times(times, self.zone)
        except ImportError:
            raise
        except Exception as error:  # pandas 2 raises pytz's own errors
            raise ValueError(
                f"at cannot be read in x's zone, {self.zone}: {str(error).split('. ')[0]}. Give "
                "at an offset, as in '2024-10-27T02:30+02:00'."
            ) from error
        return zoned_times.tz_convert(None).to_numpy().reshape(times.shape)

    def make_target_labels(self, at: object, reader: type[ValueReader]) -> Any:
        return self._convert_from_utc(super().make_target_labels(at, reader))

    def _convert_from_utc(self, times: np.ndarray) -> Any:
        return self._localize_times(times, "UTC").tz_convert(self.zone or "UTC")

    def decode_for_display(self, x: np.ndarray) -> np.ndarray:
        return np.reshape(self._convert_from_utc(x).tz_localize(None).to_numpy(), x.shape)


DEFAULT_ENCODING = XEncoding()
