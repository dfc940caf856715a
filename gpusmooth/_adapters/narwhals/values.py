"""Read and create the columns of any table that Narwhals supports."""

from typing import Any, TypeAlias

import numpy as np

from ..._inputs.objects import find_first_non_number, format_value, mask_missing
from ..base import decode_categories, get_adapter_class, get_x_encoding
from ..unlabeled import format_type_name
from ..x_encoding import DEFAULT_ENCODING, DurationEncoding, TimeZoneEncoding, XEncoding

try:
    import narwhals as nw
except ImportError as error:
    raise ImportError("This table needs Narwhals. Install gpusmooth's tables extra.") from error

Series: TypeAlias = nw.Series[Any]
Frame: TypeAlias = nw.DataFrame[Any]


def as_narwhals(name: str, value: object) -> "Series | Frame":
    data = nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(data, nw.Series | nw.DataFrame):
        return data
    if isinstance(data, nw.LazyFrame):
        raise TypeError(
            f"{name} is {format_type_name(value)}, which is lazy and has no rows to align results "
            "with. Load it first, as with collect(), compute() or pl()."
        )
    raise TypeError(
        f"{name} is {format_type_name(value)}. Pass a table or a column that Narwhals reads, "
        "and name groups with gpusmooth.grouped."
    )


def to_input_type(input_value: object, result: "Series | Frame") -> object:
    """Return `result` in a Narwhals wrapper only if the caller's `input_value` has one."""
    return result if isinstance(input_value, nw.Series | nw.DataFrame) else result.to_native()


def needs_factorization(column: Series) -> bool:
    """Return whether `column` holds strings or objects, which are parsed once per unique value."""
    dtype = column.dtype
    return not (dtype.is_numeric() or dtype.is_temporal() or dtype == nw.Boolean)


def factorize_column(column: Series) -> tuple[list[Any], np.ndarray]:
    """Return the sorted unique values of `column`, and each row's index in them (-1 for null)."""
    if column.dtype == nw.String:  # so that `unique` and `replace_strict` do not both hash text
        column = column.cast(nw.Categorical)
    values = column.unique().drop_nulls().to_list()
    values.sort(key=lambda value: (type(value).__name__, value))
    if not values:
        return values, np.full(len(column), -1)
    codes = column.replace_strict(values, range(len(values)), default=-1, return_dtype=nw.Int32)
    return values, codes.to_numpy()


def read_column(name: str, column: Series) -> np.ndarray:
    """Return `column` as a NumPy array. Times with a time zone become UTC."""
    dtype = column.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        column = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    elif dtype == nw.Decimal:
        column = column.cast(nw.Float64)
    elif (dtype.is_integer() or dtype == nw.Boolean) and column.null_count():
        filled_column = column.fill_null(False if dtype == nw.Boolean else 0)
        return mask_missing(filled_column.to_numpy(), column.is_null().to_numpy())
    elif dtype.is_nested() or dtype == nw.Time:
        raise TypeError(f"{name} holds {dtype}, not numbers or dates. Convert it or leave it out.")
    elif column.null_count() == len(column) and needs_factorization(column):
        return np.full(len(column), np.nan)
    elif needs_factorization(column):
        values, codes = factorize_column(column)
        try:
            return decode_categories(name, np.array(values, object), codes)
        except TypeError:
            item = find_first_non_number(column.to_list())
            raise TypeError(
                f"{name} holds {dtype} values such as {format_value(item)}, not numbers or "
                "times. Convert it or leave it out."
            ) from None
    return column.to_numpy()


def get_column_encoding(column: Series) -> XEncoding:
    dtype = column.dtype
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return TimeZoneEncoding([dtype.time_zone])
    if dtype == nw.Duration:
        return DurationEncoding()
    if needs_factorization(column):
        return get_x_encoding(column.unique().drop_nulls().to_list())
    return DEFAULT_ENCODING


def make_column(name: Any, values: np.ndarray, backend: Any) -> Series:
    """Return `values` as a column in which NaN is null, the missing value of these libraries."""
    column = nw.new_series(name, np.ascontiguousarray(values), backend=backend)
    return column.fill_nan(None) if values.dtype.kind == "f" and np.isnan(values).any() else column


def make_target_column(
    name: str, at: object, encoding: XEncoding, x: object, backend: object
) -> Series:
    """Return `at` as a column. Times get the unit of `x` if that is exact, to allow a join."""
    values = np.ravel(XEncoding.make_target_labels(encoding, at, get_adapter_class(at)))
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    dtype = x.dtype if isinstance(x, nw.Series) else None
    if values.dtype.kind in "mM":
        x_unit = "D" if dtype == nw.Date else getattr(dtype, "time_unit", "us")
        for unit in (x_unit, "us", "ns"):
            cast_values = values.astype(f"{values.dtype.kind}8[{unit}]")
            if np.array_equal(cast_values, values, equal_nan=True):
                break
        values = cast_values
    column = make_column(name, values, backend)
    if isinstance(encoding, TimeZoneEncoding):
        zone = getattr(dtype, "time_zone", None) or "UTC"
        return column.dt.replace_time_zone("UTC").dt.convert_time_zone(zone)
    return column
