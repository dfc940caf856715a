"""Keep the metadata of an xarray result consistent with its variables, so that it can be saved."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeVar

import xarray as xr

XarrayObject = TypeVar("XarrayObject", xr.DataArray, xr.Dataset)

# CF attributes that name other variables. `decode_coords="all"` moves most of them to the encoding.
BOUNDS_KEYS = ("bounds", "climatology")
DATA_REFERENCE_KEYS = ("grid_mapping", "cell_measures", "geometry")
_REFERENCE_KEYS = (
    *BOUNDS_KEYS,
    *DATA_REFERENCE_KEYS,
    *("ancillary_variables", "coordinates", "formula_terms"),
)
# Sequences that describe the grid, even if their length equals the band count.
_GRID_KEYS = {"transform", "geotransform", "res", "resolution", "bounds", "bbox", "extent", "shape"}


def _parse_reference(key: str, text: object) -> list[str]:
    """Return the variable names in a CF attribute, such as `cell_measures="area: cell_area"`."""
    tokens = text.split() if isinstance(text, str) else []
    if key == "grid_mapping":  # "crs", or the extended form "crs: x y wgs84: lat lon"
        return [token[:-1] for token in tokens if token.endswith(":")] or tokens
    return [token for token in tokens if not token.endswith(":")]


def find_referenced_names(y: xr.DataArray | xr.Dataset, *keys: str) -> set[str]:
    """Return the variables that are named under `keys`, in any attributes or encoding of `y`."""
    variables = y.variables.values() if isinstance(y, xr.Dataset) else [y.variable]
    return {
        name
        for variable in variables
        for metadata in (variable.attrs, variable.encoding)
        for key in keys
        for name in _parse_reference(key, metadata.get(key))
    }


def drop_dimension(data: xr.Dataset, dim: Hashable, grid_mappings: set[str]) -> xr.Dataset:
    """Drop the variables along `dim`, except for `grid_mappings`, which only lose that dimension.

    `xarray.concat` repeats a grid mapping along `dim`, and only its attributes have a meaning.
    """
    names = [name for name, variable in data.variables.items() if dim in variable.dims]
    result = data.drop_vars(names)
    for name in grid_mappings.intersection(names) if data.sizes.get(dim) else ():
        updates = {name: data.variables[name].isel({dim: 0})}
        result = result.assign_coords(updates) if name in data.coords else result.assign(updates)
    return result


def drop_references(result: XarrayObject, removed_names: Collection[Hashable]) -> XarrayObject:
    """Return `result` without the CF attributes that name any of `removed_names`."""

    def filter_metadata(metadata: Mapping[Any, object]) -> dict[Any, object]:
        metadata = dict(metadata)
        for key in _REFERENCE_KEYS:
            names = _parse_reference(key, metadata.get(key))
            kept_names = [name for name in names if name not in removed_names]
            if kept_names == names:
                continue
            if kept_names and key in ("ancillary_variables", "coordinates"):  # lists of names
                metadata[key] = " ".join(kept_names)
            else:
                del metadata[key]
        return metadata

    if not removed_names:
        return result
    result = result.copy(deep=False)
    if isinstance(result, xr.Dataset):
        variables = [*result.variables.values()]
    else:
        variables = [result.variable, *result.coords.variables.values()]
    for variable in variables:
        variable.attrs = filter_metadata(variable.attrs)
        variable.encoding = filter_metadata(variable.encoding)
    return result


def drop_per_band_attributes(
    attrs: Mapping[Hashable, Any], y: xr.DataArray, dim: Hashable
) -> dict[Hashable, object]:
    """Return `attrs` without those that have one item for each index of `y` along `dim`.

    rioxarray's `long_name` and `units` are examples. Text that all bands share becomes one string.
    """
    dim_size, result = y.sizes[dim], {}
    matches_band_dim = dim != "band" and y.sizes.get("band") == dim_size
    for name, value in attrs.items():
        if str(name).startswith(f"NETCDF_DIM_{dim}_"):  # GDAL's copy of the coordinate
            continue
        is_sequence = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        is_grid_key = str(name).lower().rpartition(":")[2] in _GRID_KEYS  # as in "proj:transform"
        if not is_sequence or len(value) != dim_size or is_grid_key or matches_band_dim:
            result[name] = value
        elif all(isinstance(item, str) for item in value) and len(set(value)) == 1:
            result[name] = value[0]
    return result
