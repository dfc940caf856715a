"""Convert arrays of Python objects and of ISO date strings to NumPy dtypes."""

import datetime
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

_MICROSECOND = datetime.timedelta(microseconds=1)
_EPOCH = datetime.datetime(1970, 1, 1)
_EPOCH_UTC = _EPOCH.replace(tzinfo=datetime.UTC)
_NULL_STRINGS = ("", "nan", "nat", "none", "<na>")  # NumPy turns a NaN among text into "nan"


class ParsedDates(NamedTuple):
    values: np.ndarray  # in UTC, if they have zones
    zones: list[datetime.tzinfo]  # without duplicates
    offsets: np.ndarray | None = None  # of each value from UTC, if there are several zones


def is_null(item: object) -> bool:
    """Return whether `item` is None, NaN, NaT, pandas' NA or NumPy's masked constant."""
    if item is None or item is np.ma.masked or type(item).__name__ == "NAType":
        return True
    return isinstance(item, (float, np.generic, datetime.date)) and bool(item != item)


def find_first_item(value: object) -> object:
    """Return the first non-null item of nested lists or an object array, or else `value` itself."""
    items: Iterable[object]
    if isinstance(value, (list, tuple)):
        items = map(find_first_item, value)
    elif isinstance(value, np.ndarray) and value.dtype.kind in "OUT":
        items = value.flat
    else:
        return value
    for item in items:
        if not is_null(item):
            return item
    return None


def mask_missing(values: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Return `values` with NaN or NaT at `missing_mask`, or masked if the dtype has neither."""
    if not missing_mask.any():
        return values
    if values.dtype.kind in "fmM":
        fill_value = np.array("nan" if values.dtype.kind == "f" else "NaT", values.dtype)
        return np.where(missing_mask, fill_value, values)
    return np.ma.MaskedArray(values, missing_mask)


def format_value(value: object) -> str:
    """Return a value of x or a group's key as an error message shows it."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    return repr(str(value)) if isinstance(value, str) else str(value)


def find_first_non_number(items: Iterable[object]) -> object:
    """Return the first item that `float` rejects, or else the first that is not null."""
    first_item = None
    for item in items:
        if not is_null(item):
            first_item = item if first_item is None else first_item
            try:
                float(item)  # type: ignore[arg-type]
            except (TypeError, ValueError):
                return item
    return first_item


def _parse_iso_date(name: str, text: str) -> object:
    """Return `text` as a datetime or a datetime64, or None if it is one of `_NULL_STRINGS`."""
    if (text := text.strip()).lower() in _NULL_STRINGS:
        return None
    try:
        if len(text) <= len("2024-01"):  # `fromisoformat` rejects a bare year or month
            return np.datetime64(text)
        time = datetime.datetime.fromisoformat(text)
        return np.datetime64(text) if time.tzinfo is None and "." in text else time  # nanoseconds
    except ValueError:
        raise ValueError(
            f"{name} holds {text!r}, which is not an ISO date. Write '2024-01-31' or "
            "'2024-01-31T12:00+01:00', or convert the text first."
        ) from None


def _to_numpy_time(time: object) -> object:
    """Convert a pandas scalar or a datetime to NumPy, in UTC. Return other values unchanged."""
    if hasattr(time, "to_numpy"):  # a pandas scalar, which may hold nanoseconds
        return time.to_numpy()
    if isinstance(time, datetime.datetime):
        elapsed = time - (_EPOCH if time.tzinfo is None else _EPOCH_UTC)
        return np.datetime64(elapsed // _MICROSECOND, "us")
    return time


def parse_dates(name: str, array: np.ndarray) -> ParsedDates:
    """Parse an array of dates, times, pandas periods or ISO strings. Nulls become NaT."""

    def parse_item(item: object) -> object:
        if is_null(item):
            return None
        if isinstance(item, str):
            return _parse_iso_date(name, item)
        if isinstance(item, datetime.date | np.datetime64):
            return item
        if hasattr(item, "to_timestamp"):
            return item.to_timestamp()
        raise TypeError(f"{name} holds {item!r} among its dates. Use NaT for a missing value.")

    times = [parse_item(item) for item in array.ravel().tolist()]
    zones = [getattr(time, "tzinfo", None) for time in times if time is not None]
    zones_by_name = {str(zone): zone for zone in {id(zone): zone for zone in zones}.values()}
    if len(zones_by_name) > 1 and "None" in zones_by_name:
        raise ValueError(f"{name} mixes times with and without a zone. Give all of them a zone.")
    values = np.array([_to_numpy_time(time) for time in times], "M8").reshape(array.shape)
    offsets = None
    if len(zones_by_name) > 1:
        offsets = np.array([time and cast(Any, time).utcoffset() for time in times], "m8[s]")
    unique_zones = [zone for zone in zones_by_name.values() if zone is not None]
    return ParsedDates(values, unique_zones, offsets)


def has_dates(array: np.ndarray) -> bool:
    """Return whether `array` holds dates. Text must start with "YYYY-", unlike a number."""
    item = find_first_item(array)
    if isinstance(item, str):
        texts = (str(element).strip() for element in array.flat)
        item = next((text for text in texts if text.lower() not in _NULL_STRINGS), "")
        return item[:4].isdigit() and item[4:5] == "-"
    return isinstance(item, datetime.date | np.datetime64) or hasattr(item, "to_timestamp")


def convert_object_array(name: str, array: np.ndarray) -> np.ndarray:
    """Return `array` as numbers, booleans, dates or durations if possible, and else unchanged."""
    if has_dates(array):
        return parse_dates(name, array).values
    if array.dtype != object:
        return array
    items = array.ravel().tolist()
    if not (types := set(map(type, items))) <= {int, float}:
        items = [None if is_null(item) else item for item in items]
        types = set(map(type, items)) - {type(None)}
    if types and types <= {bool, np.bool_}:
        missing_mask = np.array([item is None for item in items])
        return mask_missing(np.array(items, bool), missing_mask).reshape(array.shape)
    if types and all(issubclass(cls, datetime.timedelta | np.timedelta64) for cls in types):
        return np.array([_to_numpy_time(item) for item in items], "m8").reshape(array.shape)
    if any(issubclass(cls, str | bytes | np.datetime64 | np.timedelta64) for cls in types):
        return array
    try:
        return np.array(items, float).reshape(array.shape)
    except (TypeError, ValueError):
        return array
