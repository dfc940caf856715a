"""Parse dates, durations and seasonal periods that are passed as arguments."""

import contextlib
import datetime
import importlib
import numbers
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from .._lib.typing import Array
from .arrays import NUMERIC_KINDS, as_array
from .objects import find_first_item, parse_dates

_TIME_UNITS = ("W", "D", "h", "m", "s", "ms", "us", "ns")
# pandas would read the months of "P2M" as minutes and of "2MS" as milliseconds, and "1,5D" as 15.
_AMBIGUOUS_DURATION_PATTERN = r"^P[^T]*M|MS|\d,\d"
_MONTHS_PER_UNIT = {"y": 12, "q": 3, "m": 1}  # by the unit's first letter
_MONTHS_PATTERN = re.compile(r"\s*(\d*)\s*(?:([YQM])[SE]?|(year|y|quarter|q|month|mo)s?)\s*")


def import_pandas(feature: str, alternative: str) -> ModuleType:
    """Return pandas, or raise an ImportError that names the `feature` and an `alternative`."""
    try:
        return importlib.import_module("pandas")
    except ImportError as error:
        raise ImportError(f"{feature} needs pandas. Install it, or {alternative}.") from error


def _parse_duration(name: str, text: str) -> object:
    """Return `text` as a pandas Timedelta, or None if it is invalid or ambiguous."""
    if text.replace(".", "").strip().isdigit() or re.search(_AMBIGUOUS_DURATION_PATTERN, text):
        return None
    pandas = import_pandas(f"{name}={text!r}", "pass a numpy.timedelta64")
    with contextlib.suppress(ValueError):
        return pandas.Timedelta(text)
    return None


def is_duration(value: object) -> bool:
    """Return whether `value` holds durations, or text that may represent them."""
    item = find_first_item(value)
    kind = getattr(getattr(item, "dtype", None), "kind", "")
    return kind == "m" or isinstance(item, str | datetime.timedelta)


def as_duration(name: str, value: object) -> Array:
    """Return `value`, which may be text, as a timedelta64 array. Months and years raise."""
    durations = value
    if isinstance(find_first_item(value), str):
        texts = np.asarray(value, object)
        parsed = {text: _parse_duration(name, str(text)) for text in set(texts.flat)}
        objects = np.array([parsed[text] for text in texts.flat], object).reshape(texts.shape)
        durations = 0 if None in parsed.values() else objects  # 0 raises below
    array = as_array(name, durations, *NUMERIC_KINDS, "time")
    is_timedelta = getattr(array.dtype, "kind", "") == "m"
    if is_timedelta and np.datetime_data(array.dtype)[0] not in ("Y", "M", "generic"):
        return array
    raise TypeError(
        f"{name} must be a duration of fixed length, unlike months and years, because x holds "
        f"times, got {value!r}. Pass one such as '30D', '365.25D' or numpy.timedelta64(30, 'D')."
    )


def check_minutes_ambiguity(name: str, value: object, distance: Array, x: Array) -> None:
    """Raise if `value` is text such as "2m" that, in minutes, is within the median step of `x`."""
    if not (isinstance(text := find_first_item(value), str) and re.search(r"\d\s*m\s*$", text)):
        return
    steps = np.diff(np.sort(np.asarray(x), axis=-1), axis=-1)
    steps = steps[steps > np.timedelta64(0, "s")]
    if steps.size and np.median(steps) >= np.max(np.asarray(distance)):
        raise ValueError(
            f"{name}={text!r} is in minutes, not months, and the points of x lie further apart "
            "than that. For months pass days, such as '61D'; for minutes write 'min'."
        )


def parse_time_targets(at: object, x: Array) -> Any:
    """Convert `at` to times like those of `x` if it is text, empty or entirely null."""
    if isinstance(at, list | tuple | np.ndarray) and find_first_item(at) is None:
        return np.full(np.shape(at), "NaT", x.dtype)
    if isinstance(at, np.ndarray) and at.size == 0:
        return np.empty(at.shape, x.dtype)
    if not isinstance(find_first_item(at), str):
        return at
    return (
        as_duration("at", at) if x.dtype.kind == "m" else parse_dates("at", np.asarray(at)).values
    )


def cast_time_unit(name: str, times: Any, dtype: np.dtype) -> Array:
    """Cast `times` to the finer `dtype`. Raise on overflow, which NumPy before 2.5 ignores."""
    if times.dtype == dtype or not isinstance(times, np.ndarray):
        return times.astype(dtype, copy=False)
    with contextlib.suppress(OverflowError):
        cast_times = times.astype(dtype)
        if np.all((cast_times.astype(times.dtype) == times) | np.isnat(times)):
            return cast_times
    raise ValueError(
        f"{name} has times from {times.min()} to {times.max()}, beyond the range of {dtype}, "
        "the finer unit of x and at. Convert both to a coarser unit, such as seconds."
    )


def to_days_or_finer(array: Any) -> Array:
    """Convert dates in months or years to days, because those units vary in length."""
    if getattr(array.dtype, "kind", "") == "M" and np.datetime_data(array.dtype)[0] in ("Y", "M"):
        return array.astype("M8[D]")
    return array


def count_ticks(unit: object, tick: np.timedelta64) -> float:
    """Return the number of ticks in a derivative's `unit`: a unit's name or a duration."""
    unit = np.ones((), f"m8[{unit}]") if isinstance(unit, str) and unit in _TIME_UNITS else unit
    return float(as_duration("unit", unit) / tick)


class Period(NamedTuple):
    """A cycle of `size` times `unit`. A "distance" is a number in x's unit, or a duration."""

    size: Any
    unit: Literal["steps", "months", "distance"]
    text: str  # "name=value" of the argument, for messages

    @property
    def name(self) -> str:
        return self.text.partition("=")[0]

    @classmethod
    def from_argument(
        cls, name: str, argument: object, unwrap: Callable[[object], Any]
    ) -> "Period":
        """Parse `argument`. `unwrap` removes the labels or the unit of another library's object."""
        text = f"{name}={argument!r}"
        if month_count := _count_months(argument):
            return cls(month_count, "months", text)
        if isinstance(argument, numbers.Integral) and not isinstance(argument, np.timedelta64):
            return cls(int(argument), "steps", text)
        value: Any = argument if isinstance(argument, numbers.Real) else unwrap(argument)
        kind = np.asarray(value).dtype.kind if np.ndim(value) == 0 else ""
        if kind in ("m", "U") or isinstance(value, datetime.timedelta):
            try:
                return cls(as_duration(name, value)[()], "distance", text)
            except TypeError:
                kind = ""
        if kind in ("i", "u", "f") and value is not argument:
            return cls(float(value), "distance", text)
        is_number = isinstance(argument, numbers.Real) and 2 <= float(argument) < np.inf
        example = round(float(value)) if is_number else 12
        raise TypeError(
            f"{text} is not valid. Pass an integer number of steps of x, such as {name}={example}."
        )


def _count_months(value: Any) -> int:
    """Return the number of calendar months in `value`, or 0 if it is not such a duration."""
    if isinstance(value, str) and (match := _MONTHS_PATTERN.fullmatch(value)):
        return int(match[1] or 1) * _MONTHS_PER_UNIT[(match[2] or match[3])[0].lower()]
    if isinstance(value, np.timedelta64) and np.datetime_data(value.dtype)[0] in ("Y", "M"):
        return int(value.astype("m8[M]").astype(np.int64))
    offset_fields = getattr(value, "kwds", None)  # set on a pandas DateOffset
    if offset_fields and set(offset_fields) <= {"years", "months"}:
        return int(value.n * (12 * offset_fields.get("years", 0) + offset_fields.get("months", 0)))
    if type(value).__name__.startswith(("Year", "Quarter", "Month")):
        return _count_months(value.freqstr.split("-")[0])
    return 0
