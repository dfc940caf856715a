"""The adapter for dates in climate-model calendars, which are encoded as the time since 1970."""

import contextlib
import itertools
from typing import Any

import cftime
import numpy as np

from .._inputs.objects import find_first_item, is_null, mask_missing
from .base import Adapter, unwrap_values
from .x_encoding import ValueReader, XEncoding, get_text_targets

_TIME_UNITS = "microseconds since 1970-01-01"
_DATE_FORMATS = tuple(itertools.accumulate(["%Y", "-%m", "-%d", "T%H", ":%M", ":%S", ".%f"]))


class CalendarEncoding(XEncoding):
    """The calendar of x, which is that of `reference_date`, any one of its dates."""

    def __init__(self, reference_date: Any) -> None:
        self.reference_date = reference_date
        self.calendar, self.has_year_zero = reference_date.calendar, reference_date.has_year_zero
        self.description = f"cftime dates in the {self.calendar!r} calendar"

    def make_sample(self) -> object:
        return self.reference_date

    def _parse_date(self, item: object) -> object:
        """Interpret `item`, a string or a NumPy date, as a date and time in the calendar of x."""
        if is_null(item) or isinstance(item, cftime.datetime):
            return item
        text = str(item).strip().replace(" ", "T")
        for pattern in _DATE_FORMATS:
            with contextlib.suppress(ValueError):
                date = cftime.datetime.strptime(text, pattern, self.calendar, self.has_year_zero)
                # The sum has the class of x's dates, which xarray's index requires.
                return self.reference_date + (date - self.reference_date)
        raise ValueError(
            f"at holds {str(item)!r}, which is not in x's {self.calendar!r} calendar. Write "
            "'2024-01-30' or '2024-01-30T12:00'."
        )

    def make_target_labels(self, at: object, reader: type[ValueReader]) -> Any:
        if (texts := get_text_targets(at, reader)) is None:
            self.check_targets(at, reader)
        dates = np.asarray(at)
        if dates.dtype.kind == "M":
            dates = np.where(np.isnat(dates), np.array(None), np.datetime_as_string(dates, "us"))
        elif dates.dtype.kind != "O" and dates.size and texts is None:
            raise TypeError(f"at holds {dates.dtype} but x holds dates. Pass at of the same kind.")
        return np.array(list(map(self._parse_date, dates.flat)), object).reshape(dates.shape)

    def encode_targets(self, at: object, reader: type[ValueReader]) -> object:
        return unwrap_values("at", self.make_target_labels(at, reader))

    def decode_for_display(self, x: np.ndarray) -> np.ndarray:
        """Return the nearest Gregorian dates. February 30 of a 360-day year is in early March."""
        ticks = np.where(np.isnat(x), 0, x.astype(np.int64)).ravel()
        dates = cftime.num2date(ticks, _TIME_UNITS, self.calendar, has_year_zero=self.has_year_zero)
        months = np.array([12 * (d.year - 1970) + d.month - 1 for d in dates], "M8[M]")
        seconds = [(d.day - 1) * 86400 + d.hour * 3600 + d.minute * 60 + d.second for d in dates]
        return np.reshape(months + np.array(seconds, "m8[s]"), x.shape)


class CftimeAdapter(Adapter):
    accepts_lists = True

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        dates = np.asarray(value, object)
        missing_mask = np.array([is_null(date) for date in dates.flat]).reshape(dates.shape)
        calendars = {getattr(date, "calendar", None) for date in dates[~missing_mask]}
        if len(calendars) > 1:
            raise TypeError(f"{name} mixes calendars: {calendars}. Convert its dates to one.")
        ticks = np.zeros(dates.shape, "m8[us]")
        microseconds = cftime.date2num(dates[~missing_mask], _TIME_UNITS)
        ticks[~missing_mask] = np.asarray(microseconds, np.int64)
        return mask_missing(ticks, missing_mask)

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        return CalendarEncoding(find_first_item(value))


def get_adapter_class(value: object) -> type[Adapter]:
    return CftimeAdapter
