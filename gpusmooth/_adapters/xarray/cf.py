"""Interpret the values and dimensions of xarray objects by the CF conventions."""

import functools
import numbers
import operator
import re
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..._inputs.arrays import as_array
from .metadata import BOUNDS_KEYS, find_referenced_names

_FILL_VALUE_KEYS = ("_FillValue", "missing_value", "nodata")
_PACKING_KEYS = ("scale_factor", "add_offset", "_Unsigned")
_BAND_PACKING_KEYS = {"scales": "scale_factor", "offsets": "add_offset"}  # rioxarray's, per band
_TIME_NAMES = ("time", "times", "t", "date", "dates", "datetime", "timestamp", "valid_time")
_TIME_STEP_NAMES = ("year", "month", "week", "day", "dayofyear", "hour")
_GEOGRAPHIC_PATTERN = re.compile(  # in a name, a standard name or a unit
    r"(^|_)([nrx]?(lon|lat)|longitude|latitude|easting|northing|west_east|south_north)(_|\d*$)"
    r"|^x?long$|^projection_[xy]_|^degrees?_?(east|north|e|n)$",
    re.IGNORECASE,
)
# These can also name a non-spatial x, so two of them are required to identify a raster.
_RASTER_NAMES = frozenset(
    {"x", "y", "nx", "ny", "xc", "yc", "i", "j", "ni", "nj", "xdim", "ydim", "width", "height"}
    | {"row", "rows", "col", "cols", "column", "columns"}
)


def _has_numbers(variable: xr.Variable) -> bool:
    """Return whether any value is a number. Dask blocks are read until one is not all null."""
    if variable.dtype.kind != "O" or isinstance(variable.dtype, pd.CategoricalDtype):
        return variable.dtype.kind in "biufc"
    for block in variable.data.blocks.ravel() if variable.chunks else [variable.values]:
        values = np.asarray(block).ravel()
        if item_types := set(map(type, values[pd.notna(values)])):
            item_types -= {np.timedelta64}  # a subclass of NumPy's integers
            return any(issubclass(item_type, numbers.Number | np.bool_) for item_type in item_types)
    return False


def _convert_block(block: np.ndarray, name: str) -> np.ndarray:
    """Return `block`, an array of objects, as float64 with NaN for missing values."""
    return np.ma.filled(np.asanyarray(as_array(name, block), float), np.nan)


def convert_objects(name: str, variable: xr.Variable) -> xr.Variable:
    """Return numbers of dtype object as float64. `name` is for errors. Dask data stays lazy."""
    if variable.dtype.kind != "O" or not _has_numbers(variable):
        return variable
    if variable.chunks:
        data = variable.data.map_blocks(functools.partial(_convert_block, name=name), dtype=float)
    else:
        data = _convert_block(variable.values, name)
    return xr.Variable(variable.dims, data, variable.attrs, variable.encoding)


def find_band_packing_keys(variable: xr.Variable) -> list[str]:
    """Return the attributes that hold a scale or an offset for each band of `variable`."""
    shape = (variable.sizes.get("band"),)
    return [name for name in _BAND_PACKING_KEYS if np.shape(variable.attrs.get(name, 0)) == shape]


def _unpack_values(variable: xr.Variable) -> xr.Variable:
    """Apply the declared packing in the data's own library, as `decode_cf` needs NumPy or Dask."""
    result = xr.Variable(variable.dims, variable.data)
    packing = {key: variable.attrs[key] for key in _PACKING_KEYS if key in variable.attrs}
    band_keys = find_band_packing_keys(variable)
    if not (packing or band_keys):
        return result

    def get_decoded_dtype(attrs: dict[str, Any]) -> np.dtype:
        empty_variable = xr.Variable("index", np.empty(0, variable.dtype), attrs)
        return xr.decode_cf(xr.Dataset({"values": empty_variable}))["values"].dtype

    if "_Unsigned" in packing and variable.dtype.kind in "iu":
        result = result.astype(get_decoded_dtype({"_Unsigned": packing["_Unsigned"]}))
    dtype = np.dtype(float) if band_keys else get_decoded_dtype(packing)
    result = result.astype(dtype)
    for band_key, apply_operator in (("scales", operator.mul), ("offsets", operator.add)):
        if band_key in band_keys:
            template = getattr(result.data, "_meta", result.data)  # the block type of Dask data
            band_values = np.asarray(variable.attrs[band_key], dtype, like=template)
            result = apply_operator(result, xr.Variable("band", band_values))
        elif (value := packing.get(_BAND_PACKING_KEYS[band_key])) is not None:
            result = apply_operator(result, np.asarray(value).item())
    return result


def decode_variable(variable: xr.Variable) -> xr.Variable:
    """Unpack `variable`, and replace its declared fill values with NaN. Dask data stays lazy."""
    attrs = variable.attrs
    encoding_keys = (*_FILL_VALUE_KEYS, *_PACKING_KEYS, *_BAND_PACKING_KEYS)
    if variable.dtype.kind not in "iuf" or not any(key in attrs for key in encoding_keys):
        return variable
    raw_values, result = xr.Variable(variable.dims, variable.data), _unpack_values(variable)
    arrays = [np.ravel(attrs[key]) for key in _FILL_VALUE_KEYS if attrs.get(key) is not None]
    fill_values = np.concatenate([[], *(array for array in arrays if array.dtype.kind in "iuf")])
    if not (fill_values := fill_values[~np.isnan(fill_values)]).size:
        return result
    if raw_values.dtype.kind == "f":  # a fill value declared in float64 was stored in y's precision
        with np.errstate(over="ignore"):
            fill_values = fill_values.astype(raw_values.dtype)
    result = result if result.dtype.kind == "f" else result.astype(float)
    # Python scalars compare with arrays on any device, unlike the NumPy array that `isin` takes.
    valid_masks = (raw_values != fill_value for fill_value in fill_values.tolist())
    return result.where(functools.reduce(operator.and_, valid_masks))


def _is_time_dimension(y: xr.DataArray | xr.Dataset, dim: Hashable) -> bool:
    if str(dim).lower() in _TIME_NAMES:
        return True
    if dim not in y.coords:
        return False
    attrs, index = y.coords[dim].attrs, y.indexes.get(dim)
    return (
        isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex | xr.CFTimeIndex)
        or str(attrs.get("axis")) == "T"
        or str(attrs.get("standard_name")) == "time"
        or " since " in str(attrs.get("units"))
    )


def find_time_dimensions(y: xr.DataArray | xr.Dataset) -> list[Hashable]:
    """Return the time dimensions of `y`, or else those named after a calendar unit."""
    time_dims = [dim for dim in y.dims if _is_time_dimension(y, dim)]
    return time_dims or [dim for dim in y.dims if str(dim).lower() in _TIME_STEP_NAMES]


def _is_geographic(name: Hashable, attrs: dict[Hashable, object]) -> bool:
    """Return whether `name` or `attrs` denote a longitude, a latitude or a projected axis."""
    names = (str(name), str(attrs.get("standard_name")), str(attrs.get("units")))
    return str(attrs.get("axis")) in ("X", "Y") or any(map(_GEOGRAPHIC_PATTERN.search, names))


def is_spatial_dimension(y: xr.DataArray, dim: Hashable) -> bool:
    """Return whether the names or the CF metadata of `y` identify `dim` as a raster axis."""
    # The lon(sample) of a track or a profile is not a map axis, but lon(j, i) on a grid marks two.
    attrs_by_name: dict[Hashable, dict[Hashable, object]] = {dim: {}}
    for name, coordinate in y.coords.items():
        if name == dim or (dim in coordinate.dims and coordinate.ndim > 1 and y.ndim > 2):
            attrs_by_name[name] = coordinate.attrs
    if any(_is_geographic(name, attrs) for name, attrs in attrs_by_name.items()):
        return True
    other_names = {str(other_dim).lower() for other_dim in y.dims if other_dim != dim}
    if y.ndim > 2 and other_names & {"band", "bands"}:
        return True
    is_georeferenced = "spatial_ref" in y.coords or bool(find_referenced_names(y, "grid_mapping"))
    has_second_axis = bool(other_names & _RASTER_NAMES)
    return str(dim).lower() in _RASTER_NAMES and (has_second_axis or is_georeferenced)


def find_measurements(y: xr.Dataset, dim: Hashable) -> list[Hashable]:
    """Return the numeric variables along `dim`, except cell bounds, grid mappings and flags."""
    excluded_names = find_referenced_names(y, *BOUNDS_KEYS, "grid_mapping")
    excluded_names |= {
        f"{name}_{suffix}" for name in {*y.coords, *y.dims} for suffix in ("bnds", "bounds")
    }
    return [
        name
        for name, array in y.data_vars.items()
        if dim in array.dims
        and name not in excluded_names
        and not {"flag_values", "flag_masks"} & set(array.attrs)
        and _has_numbers(array.variable)
    ]
