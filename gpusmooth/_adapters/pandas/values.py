"""Read pandas values, align arguments by label, and label targets."""

from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api import types

from ..._inputs.objects import find_first_item, find_first_non_number, format_value, mask_missing
from ..._lib.typing import DType
from ..base import Adapter, decode_categories, get_adapter_class, get_x_encoding
from ..x_encoding import (
    DEFAULT_ENCODING,
    DurationEncoding,
    TimeZoneEncoding,
    XEncoding,
    get_text_targets,
)

SeriesOrFrame: TypeAlias = "pd.Series | pd.DataFrame"
Vector: TypeAlias = "pd.Series | pd.Index"

_INFERRED_NUMERIC_TYPES = ("floating", "integer", "mixed-integer-float", "decimal", "empty")
_FIXED_UNITS = {"weeks", "days", "hours", "minutes", "seconds", "microseconds", "nanoseconds"}


def read_vector(name: str, vector: Vector) -> np.ndarray:
    """Return `vector` as a NumPy array. Times with a time zone become UTC."""
    dtype = vector.dtype
    if isinstance(dtype, pd.PeriodDtype):
        return pd.PeriodIndex(vector).to_timestamp().to_numpy()
    if dtype.kind == "M":
        times = pd.DatetimeIndex(vector)
        return (times if times.tz is None else times.tz_convert(None)).to_numpy()
    if dtype.kind == "m":
        return pd.TimedeltaIndex(vector).to_numpy()
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return vector.to_numpy()
    if dtype.kind in "biuf":
        numpy_dtype = getattr(dtype, "numpy_dtype", None)
        if dtype.kind == "f":
            return vector.to_numpy(numpy_dtype, na_value=np.nan)
        values = vector.to_numpy(numpy_dtype, na_value=False if dtype.kind == "b" else 0)
        return mask_missing(values, np.asarray(vector.isna()))
    if (inferred_type := types.infer_dtype(vector, skipna=True)) in _INFERRED_NUMERIC_TYPES:
        return vector.to_numpy(float, na_value=np.nan)
    try:
        if isinstance(dtype, pd.CategoricalDtype):
            return decode_categories(name, dtype.categories, vector.array.codes)
        codes, categories = pd.factorize(vector)
        return decode_categories(name, np.asarray(categories, object), codes)
    except TypeError:
        item = find_first_non_number(vector)
        raise TypeError(
            f"{name} holds {inferred_type} values such as {format_value(item)}, not numbers or "
            "times. Convert it or leave it out."
        ) from None


def read_offset(name: str, offset: Any) -> np.timedelta64:
    """Return the duration of the date offset `offset`. Raise if it has no fixed length."""
    if isinstance(offset, pd.offsets.Week):
        return np.timedelta64(offset.n, "W")
    if isinstance(offset, pd.offsets.Tick | pd.offsets.Day):
        return pd.Timedelta(offset.nanos).to_numpy()
    if type(offset) is pd.DateOffset and set(offset.kwds) <= _FIXED_UNITS:
        return (offset.n * pd.Timedelta(**offset.kwds or {"days": 1})).to_numpy()
    raise TypeError(f"{name}={offset!r} has no fixed length. Pass a duration such as '30D'.")


def get_vector_encoding(vector: Vector) -> XEncoding:
    dtype = vector.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return get_vector_encoding(dtype.categories)
    if zone := getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None):
        return TimeZoneEncoding([zone])
    if dtype.kind == "m":
        return DurationEncoding()
    # `unique` avoids parsing repeated strings, but would merge one instant in two zones.
    if types.is_object_dtype(dtype) and not isinstance(find_first_item(vector.to_numpy()), str):
        return get_x_encoding(vector.to_numpy())
    if types.is_string_dtype(dtype):
        return get_x_encoding(np.asarray(vector.unique(), object))
    return DEFAULT_ENCODING


def has_row_labels(index: pd.Index) -> bool:
    """Return whether `index` may derive from pandas' default numbering of the rows."""
    return index.name is None and index.dtype.kind in "iu" and not index.hasnans


def as_index(at: Any) -> pd.Index:
    return at if isinstance(at, pd.Index) else pd.Index(at if np.ndim(at) else [at])


def has_default_index(series: pd.Series) -> bool:
    return series.index.equals(pd.RangeIndex(len(series)))


def is_column(at: object) -> bool:
    """Return whether `at` is a table's column: a Series with a name or a non-default index."""
    return isinstance(at, pd.Series) and (at.name is not None or not has_default_index(at))


def make_target_index(encoding: XEncoding, at: object) -> pd.Index:
    """Return `at` as an index, converted with x's `encoding` only if that is required."""
    reader = get_adapter_class(at)
    is_pandas_readable = reader is Adapter or isinstance(at, pd.Index | pd.Series | pd.Period)
    has_zone = getattr(getattr(at, "dtype", None), "tz", None) is not None
    if (
        is_pandas_readable
        and (has_zone or encoding is DEFAULT_ENCODING)
        and get_text_targets(at, reader) is None
        and not (isinstance(at, list | tuple) and find_first_item(at) is None)
    ):
        return as_index(at)
    labels = encoding.make_target_labels(at, reader)
    labels = labels if isinstance(labels, pd.Index) else np.ravel(labels)
    return pd.Index(labels, name=getattr(at, "name", None) or None)


def find_label_indices(name: str, labels: pd.Index, y_labels: pd.Index) -> slice | np.ndarray:
    """Return the index in `labels` of each of `y_labels`. Raise if one is missing or repeated."""
    if labels.equals(y_labels):
        return slice(None)
    if labels.is_unique and (indices := labels.get_indexer(y_labels)).min(initial=0) >= 0:
        return indices
    if labels.is_unique:
        problem = f"{format_value(y_labels[indices.argmin()])} is missing"
    else:
        problem = f"{format_value(labels[labels.duplicated().argmax()])} is repeated"
    raise ValueError(
        f"{name}'s labels cannot be aligned with y's: {problem}. Give it y's labels, or pass "
        f"{name}.to_numpy() to match by position."
    )


def align_labels(name: str, value: SeriesOrFrame, index: pd.Index, axis: int = 0) -> SeriesOrFrame:
    """Return `value` with exactly the labels `index` along `axis`."""
    indices = find_label_indices(name, value.axes[axis], index)
    return value.iloc[:, indices] if axis else value.iloc[indices]


def as_pandas(value: Any) -> Any:
    """Convert an xarray object with indexes to pandas, and return any other `value` unchanged."""
    return value.to_pandas() if hasattr(value, "coords") and value.indexes else value


def get_result_dtype(dtype: DType) -> DType:
    """Return the floating-point dtype with the same backend and precision as `dtype`."""
    is_float32 = getattr(dtype, "numpy_dtype", dtype) == np.float32
    if isinstance(dtype, pd.ArrowDtype):
        return "float32[pyarrow]" if is_float32 else "float64[pyarrow]"
    if hasattr(dtype, "numpy_dtype"):
        return "Float32" if is_float32 else "Float64"
    return dtype if isinstance(dtype, np.dtype) and dtype.kind == "f" else np.dtype(float)
