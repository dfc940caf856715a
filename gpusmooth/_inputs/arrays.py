"""Convert one argument to an array, and validate its dtype and its range."""

import contextlib
from typing import Any

import array_api_compat as compat
import numpy as np

from .._lib.arrays import any_true, get_namespace, has_dtype_kind, to_host
from .._lib.typing import Array
from .objects import convert_object_array

NUMERIC_KINDS = ("bool", "integral", "real floating")
MAX_SERIES_LENGTH = 2**30  # the kernels use 32-bit indices
_SPAN_RANGE_DESCRIPTIONS = {
    "frac": "a finite fraction of the points, greater than 0",
    "neighbors": "an integer number of points, at least 1",
}


def as_array(name: str, value: Any, *kinds: str) -> Array:
    """Return `value` as an array with a dtype of one of `kinds`, by default `NUMERIC_KINDS`."""
    array: Any
    if type(value) is np.ndarray and value.dtype.kind in "biufmM":
        array = value
    elif type(value) is float:
        array = np.asarray(value)
    elif np.ma.isMaskedArray(value):
        array = value if value is not np.ma.masked else np.asarray(np.nan)
        if array.dtype.kind in "OU":
            objects = np.where(np.ma.getmaskarray(array), np.array(None), array)
            array = convert_object_array(name, objects)
    elif compat.is_array_api_obj(value) and not isinstance(value, np.ndarray | np.generic):
        array = value
    elif _has_masked_rows(value):
        array = np.ma.stack([np.asanyarray(as_array(name, row, *kinds)) for row in value])
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            message = f"{name} is not rectangular. Pad series of different lengths with NaN."
            raise ValueError(message) from error
        if kinds == ("bool",) and isinstance(value, list | tuple) and array.dtype.kind == "f":
            array = np.array(value, object)  # a NaN has promoted the booleans to floats
        if array.dtype.kind in "OUT":
            array = convert_object_array(name, array)
    if not has_dtype_kind(array, *(kinds or NUMERIC_KINDS)):
        expected = "real numbers, dates or durations" if "time" in kinds else "real numbers"
        expected = "booleans" if kinds == ("bool",) else expected
        remedy = f"Convert it to {expected}."
        if has_dtype_kind(array, "time") and name == "y":
            remedy = "Pass times as x."
        if "complex" in str(array.dtype):
            remedy = "Pass its real and imaginary parts separately."
        raise TypeError(f"{name} has dtype {array.dtype}, but must hold {expected}. {remedy}")
    return array


def _has_masked_rows(value: object) -> bool:
    """Return whether the nested lists `value` hold a masked array, which `asarray` would unmask."""
    if not isinstance(value, list | tuple) or not value or not hasattr(value[0], "__len__"):
        return False
    return any(np.ma.isMaskedArray(row) or _has_masked_rows(row) for row in value)


def check_not_column_vector(shape: tuple[int, ...]) -> None:
    """Raise if y's `shape` is a column vector's, which the default axis would not smooth."""
    if shape[-1:] == (1,) and max(shape) > 1:
        raise ValueError(
            f"y has shape {shape}, so along its last axis each series has one point. Pass the axis "
            "that runs along the series, such as axis=0, or axis=-1 if one point is meant."
        )


def check_length(name: str, length: int) -> None:
    if length > MAX_SERIES_LENGTH:
        raise ValueError(
            f"{name} has {length:,} points in a series, and the limit is {MAX_SERIES_LENGTH:,}. "
            "Smooth it in overlapping segments."
        )


def find_invalid_spans(kind: str, span: Array) -> Array:
    """Return a mask of the values of `span` that are out of range for the argument `kind`."""
    if isinstance(span.dtype, np.dtype) and span.dtype.kind == "m":
        span = np.asanyarray(span).astype(np.int64)  # NaT is negative
    is_valid = (span > 0) & get_namespace(span).isfinite(span)
    if kind == "neighbors":
        is_valid = is_valid & (span % 1 == 0)
    return ~np.ma.filled(is_valid, False) if np.ma.isMaskedArray(is_valid) else ~is_valid


def check_span(kind: str, span: Array, location: str = "") -> None:
    """Raise if a value of `span` is out of range. `location` names its group in the message."""
    is_scalar = type(span) is np.ndarray and span.shape == () and span.dtype.kind != "m"
    # A NumPy scalar is faster than a 0-d array.
    is_invalid = find_invalid_spans(kind, span[()] if is_scalar else span)
    if any_true(is_invalid, if_traced=False):
        value_text = ""
        with contextlib.suppress(TypeError):  # a JAX tracer cannot be copied to the host
            values = np.ravel(span if isinstance(span, np.generic) else to_host(span))
            value_text = f", got {values[to_host(find_invalid_spans(kind, values)).argmax()]}"
        expected_range = _SPAN_RANGE_DESCRIPTIONS.get(kind, "a finite distance greater than 0")
        raise ValueError(f"{kind} is out of range{value_text}{location}. Pass {expected_range}.")


def find_invalid_weight(weights: Any) -> object:
    """Return the first negative or infinite weight, or None if there is none or it is traced."""
    with contextlib.suppress(TypeError):  # as in `check_span`
        values = np.ma.compressed(to_host(weights))
        return next(iter(values[(values < 0) | np.isinf(values)]), None)
    return None


def make_weights_error(value: object = None, location: str = "") -> ValueError:
    """Return the error for the first invalid weight `value`, if known, in the group `location`."""
    detail = "" if value is None else f", first {value}{location}"
    return ValueError(
        f"weights has negative or infinite values{detail}. Pass finite weights of 0 or more, and "
        "NaN to leave a point out."
    )
