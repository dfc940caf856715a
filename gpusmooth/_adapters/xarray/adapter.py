"""Adapters for a DataArray or a Dataset, which is smoothed along a named dimension."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from ..._inputs.arrays import check_not_column_vector
from ..._lib.typing import Array
from .. import base
from ..base import DISTANCE_ARGUMENTS, Adapter, PredictorColumns, get_x_encoding, unwrap_values
from ..pandas.values import find_label_indices, get_vector_encoding, make_target_index
from ..result_kind import ABSOLUTE, ResultKind
from ..x_encoding import XEncoding
from . import cf, metadata


def _get_default_dimension(y: xr.DataArray | xr.Dataset, x: object) -> Hashable:
    """Return the dimension of `x`, or else that of time, or else the last unless it is spatial."""
    x = y.coords[x] if isinstance(x, str) and x in y.coords else x
    if isinstance(x, xr.DataArray) and x.ndim == 1 and x.dims[0] in y.dims:
        return x.dims[0]
    if len(time_dims := cf.find_time_dimensions(y)) > 1:
        raise ValueError(
            f"axis is needed, as y has several time dimensions. Name one of {time_dims}."
        )
    if time_dims or (isinstance(y, xr.DataArray) and y.ndim == 0):
        return time_dims[0] if time_dims else -1
    if isinstance(y, xr.Dataset) and len(y.dims) > 1:
        raise ValueError(f"axis is needed, as y has no time dimension. Name one of {list(y.dims)}.")
    check_not_column_vector(tuple(y.sizes.values()))
    if isinstance(y, xr.DataArray) and max(y.shape[:-1], default=0) > 1:
        *other_dims, last_dim = y.dims
        if cf.is_spatial_dimension(y, last_dim):
            candidates = (dim for dim in other_dims if not cf.is_spatial_dimension(y, dim))
            suggestion = next(candidates, other_dims[0])
            raise ValueError(
                f"axis is needed, as y has no time dimension among {list(y.dims)}, and the last is "
                f"spatial. Pass axis={suggestion!r} or another dimension, or axis={last_dim!r} to "
                "smooth across space."
            )
    return -1


def _resolve_dimension(y: xr.DataArray | xr.Dataset, axis: object, x: object = None) -> Hashable:
    """Return the name of the dimension `axis`, or of the default dimension if `axis` is None."""
    axis = _get_default_dimension(y, x) if axis is None else axis
    dims = list(y.dims)
    if axis in dims:
        return axis
    has_axis_order = isinstance(y, xr.DataArray) or len(dims) == 1
    if has_axis_order and isinstance(axis, int | np.integer) and -len(dims) <= axis < len(dims):
        return dims[axis]
    raise ValueError(f"axis={axis!r} does not name a dimension of y. Use one of {dims}.")


def _get_decoded_data(value: xr.DataArray | xr.Variable) -> Any:
    """Return the array of `value`, with its CF packing and fill values decoded."""
    return cf.decode_variable(value.variable if isinstance(value, xr.DataArray) else value).data


class XarrayValueAdapter(Adapter):
    """Reads any xarray object. A y without coordinates is treated as an unlabeled array."""

    @classmethod
    def from_y(cls, y: Any, axis: object, x: object) -> Adapter:
        if isinstance(y, xr.DataArray | xr.Dataset):
            axis = _resolve_dimension(y, axis, x)
        elif isinstance(y, xr.Variable) and y.ndim:
            axis = y.dims.index(_resolve_dimension(xr.DataArray(y), axis, x))
        return cls(y, axis)

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        if isinstance(value, pd.Index):
            return unwrap_values(name, np.asarray(value, object))
        if not isinstance(value, xr.DataArray | xr.Variable):
            raise TypeError(f"{name} is a {type(value).__name__}. Pass a DataArray.")
        variable = value.variable if isinstance(value, xr.DataArray) else value
        variable = cf.convert_objects(name, variable) if name == "y" else variable
        return unwrap_values(name, _get_decoded_data(variable))

    @classmethod
    def get_x_encoding(cls, value: Any) -> XEncoding:
        if isinstance(value, pd.Index):
            return get_vector_encoding(value)
        if isinstance(value.dtype, pd.api.extensions.ExtensionDtype) and value.ndim == 1:
            return get_vector_encoding(value.to_index())
        return get_x_encoding(value.data)

    @classmethod
    def get_metadata_lost_in_list(cls, row: object) -> str | None:
        return "coordinates" if set(getattr(row, "indexes", ())) else None

    @classmethod
    def split_columns(cls, table: xr.DataArray, y_adapter: Adapter) -> PredictorColumns:
        table = table.expand_dims("predictor", -1) if table.ndim == 1 else table
        if table.dims[1] == getattr(y_adapter, "dim", None):
            table = table.T
        row_dim, predictor_dim = table.dims
        columns = [table.isel({predictor_dim: i}, drop=True) for i in range(table.shape[1])]
        names = list(table.indexes[predictor_dim]) if predictor_dim in table.indexes else None
        return PredictorColumns([*columns], names, table[row_dim])

    @staticmethod
    def make_placeholder_y(x: object) -> object:
        if isinstance(x, xr.DataArray) and isinstance(x.data, np.ndarray):
            return x.copy(deep=False, data=np.broadcast_to(0.0, x.shape))
        return None

    @staticmethod
    def label_matrix(matrix: Array, x: Any, at: Any) -> object:
        if not isinstance(x, xr.DataArray):
            return matrix
        result = xr.DataArray(matrix, x.coords, (*x.dims[:-1], "target", x.dims[-1]))
        if np.ndim(at := x if at is None else at) > 1:
            return result
        index = make_target_index(get_x_encoding(x), at)
        return result.assign_coords(target=index.rename("target"))


class DataArrayAdapter(XarrayValueAdapter):
    """Adapts a DataArray. Its other dimensions are the batch axes."""

    container_kind = "data_array"

    def __init__(self, y: xr.DataArray, axis: object) -> None:
        self.y, self.dim = y.copy(deep=False), _resolve_dimension(y, axis)
        self.batch_dims = [dim for dim in y.dims if dim != self.dim]
        self.x_name: Hashable = self.dim  # the name of the coordinate that is x
        super().__init__(y, y.dims.index(self.dim))

    def _align_to_dims(self, name: str, value: object, dims: list[Hashable]) -> object:
        """Return a labeled `value` aligned with y on `dims`, with one axis for each of them."""
        if isinstance(value, pd.Series | pd.DataFrame):
            value = xr.DataArray(value)
        if not isinstance(value, xr.DataArray):
            return value
        if extra_dims := [dim for dim in value.dims if dim not in dims]:
            raise ValueError(f"{name} has the dimensions {extra_dims}. It may have only {dims}.")
        for dim in set(value.indexes) & set(self.y.indexes) & set(value.dims):
            indices = find_label_indices(name, value.indexes[dim], self.y.indexes[dim])
            value = value.isel({dim: indices})
        variable = cf.decode_variable(value.variable)
        return variable if variable.dims == (self.dim,) else variable.set_dims(dims)

    def resolve_x(self, x: Any) -> object:
        if x is None and self.dim not in self.y.coords:
            return None
        if x is None or isinstance(x, str):
            self.x_name = self.dim if x is None else x
            if self.x_name not in self.y.coords:
                raise ValueError(f"x={x!r} is not a coordinate. Use one of {list(self.y.coords)}.")
            x = self.y.coords[self.x_name]
            if self.x_name in self.y.indexes and x.dtype.kind not in "iuf":
                x = self.y.indexes[self.x_name]
        else:
            self.x_name = x.name if getattr(x, "name", None) in self.y.coords else "at"
        self.labeled_x = x
        return self.align_per_point("x", x)

    def align_per_point(self, name: str, value: object) -> object:
        if isinstance(value, pd.Series):
            value = xr.DataArray(value, dims=[self.dim])
        return unwrap_values(name, self._align_to_dims(name, value, list(self.y.dims)))

    def align_per_series(self, name: str, value: object) -> object:
        value = self._align_to_dims(name, value, self.batch_dims)
        if name in DISTANCE_ARGUMENTS and isinstance(value, xr.Variable):
            value = self.convert_distance(name, value.data)
        return unwrap_values(name, value)

    def _get_target_dim(self, at: xr.DataArray) -> Hashable:
        """Return the dimension of `at` that is not a batch dimension. Raise unless there is one."""
        target_dims = [dim for dim in at.dims if dim not in self.batch_dims]
        if len(target_dims) != 1:
            raise ValueError(f"at has dimensions {at.dims}. Use one besides {self.batch_dims}.")
        return target_dims[0]

    def encode_targets(self, at: object) -> object:
        units = [getattr(value, "attrs", {}).get("units") for value in (at, self.labeled_x)]
        if isinstance(at, xr.DataArray) and None not in units and units[0] != units[1]:
            raise ValueError(
                f"at has units={units[0]!r}, but x has units={units[1]!r}. Convert at to x's."
            )
        if isinstance(at, xr.DataArray) and at.ndim > 1:
            dim = self._get_target_dim(at)
            at = at.drop_vars([name for name, coord in at.coords.items() if dim in coord.dims])
            at = self._align_to_dims("at", at.rename({dim: self.dim}), list(self.y.dims))
        if isinstance(at, xr.DataArray | xr.Variable):
            data = _get_decoded_data(at)
            at = data if base.get_adapter_class(data).accepts_lists else at
        return super().encode_targets(at)

    def _make_data_array(
        self, array: Array, dims: list[Hashable], coords: dict[Hashable, object]
    ) -> xr.DataArray:
        """Wrap `array` with `coords`, and with y's coordinates that are not along its axis."""
        grid_mappings = metadata.find_referenced_names(self.y, "grid_mapping")
        batch_coords = metadata.drop_dimension(self.y.coords.to_dataset(), self.dim, grid_mappings)
        return xr.DataArray(array, batch_coords.coords, dims, self.y.name).assign_coords(coords)

    def _get_x_attributes(self) -> dict[Hashable, object]:
        """Return the attributes of x that apply to targets, such as its units and calendar."""
        x = self.labeled_x
        if not isinstance(x, xr.DataArray) and self.x_name in self.y.coords:
            x = self.y.coords[self.x_name]
        attrs = ABSOLUTE.filter_attributes(x.attrs) if isinstance(x, xr.DataArray) else {}
        return {key: value for key, value in attrs.items() if key not in metadata.BOUNDS_KEYS}

    def has_same_axis(self, result: xr.DataArray) -> bool:
        """Return whether `result` is at y's points, so that y's metadata along the axis applies."""
        if result.sizes.get(self.dim) != self.y.sizes[self.dim]:
            return False
        names = [name for name, coord in result.coords.variables.items() if self.dim in coord.dims]
        if shared_names := [name for name in names if name == self.dim or name in self.y.coords]:
            coords, y_coords = result.coords.variables, self.y.coords.variables
            indices = xr.Variable([self.dim], np.arange(result.sizes[self.dim]))
            return all(coords[name].equals(y_coords.get(name, indices)) for name in shared_names)
        if self.x_name in names and np.ndim(self.labeled_x) == 1:  # x is not a coordinate of y
            x = make_target_index(self.x_encoding, self.labeled_x)
            return x.equals(pd.Index(result[self.x_name].values))
        return not names and self.dim not in self.y.coords

    def wrap_points(self, array: Array) -> object:
        return self.y.copy(deep=False, data=array)

    def wrap_targets(self, array: Array, at: Any, axis_name: str | None = None) -> object:
        if array.ndim < self.y.ndim:
            return self.wrap_series(array)
        dim = axis_name or self.dim
        coords: dict[Hashable, object] = {}
        if isinstance(at, xr.DataArray):
            dim = self._get_target_dim(at)
            coords = {key: at[key].variable for key in at.coords if at[key].dims == (dim,)}
        if np.ndim(at) == 1 and (axis_name or self.x_name) not in coords and dim not in coords:
            labels = np.asarray(at) if axis_name else make_target_index(self.x_encoding, at)
            labels = at if axis_name and isinstance(at, pd.Index) else labels
            coords[axis_name or self.x_name] = (dim, labels)
        dims = [dim if y_dim == self.dim else y_dim for y_dim in self.y.dims]
        # The copy shares no metadata with `at`.
        result = self._make_data_array(array, dims, coords).copy(deep=False)
        variables = result.coords.variables
        if axis_name is None and self.x_name in coords:
            variables[self.x_name].attrs = self._get_x_attributes() | variables[self.x_name].attrs
        if not self.has_same_axis(result):  # no bounds are known for the targets
            keys = metadata.BOUNDS_KEYS
            names = (metadata.find_referenced_names(result[key], *keys) for key in coords)
            return metadata.drop_references(result, set().union(*names))
        for key in coords.keys() & self.y.coords.keys():
            variables[key].attrs, variables[key].encoding = self.y[key].attrs, self.y[key].encoding
        return result

    def wrap_series(self, array: Array) -> object:
        return self._make_data_array(array, self.batch_dims, {})

    def attach_metadata(self, result: xr.DataArray, result_kind: ResultKind) -> object:
        y = self.y
        if (data_class := base.get_adapter_class(y.data)).accepts_lists:  # the data is a quantity
            data_adapter = data_class(y.data, self.axis)
            data_adapter.labeled_x, data_adapter.x_encoding = self.labeled_x, self.x_encoding
            result = result.copy(data=data_adapter.attach_metadata(result.data, result_kind))
        attrs = result_kind.filter_attributes(y.attrs)
        if not self.has_same_axis(result):
            attrs = metadata.drop_per_band_attributes(attrs, y, self.dim)
        packing_keys = cf.find_band_packing_keys(y.variable)
        result.attrs = {key: value for key, value in attrs.items() if key not in packing_keys}
        # The rest of the encoding, such as packing into integers, would corrupt the result.
        reference_keys = metadata.DATA_REFERENCE_KEYS
        result.encoding = {key: y.encoding[key] for key in reference_keys if key in y.encoding}
        return metadata.drop_references(result, set(y.coords) - set(result.coords))

    def format_title(self, batch_index: tuple[int, ...]) -> str:
        dim_indices = zip(self.batch_dims, batch_index, strict=True)
        title = ", ".join(f"{dim} = {self.y[dim].values[index]}" for dim, index in dim_indices)
        return title or str(self.y.name or "")


class DatasetVariableAdapter(DataArrayAdapter):
    """Adapts one variable of a Dataset."""

    container_kind = "dataset_variable"

    def __init__(self, y: xr.DataArray, axis: object) -> None:
        super().__init__(y, axis)
        self.part_key = y.name

    @classmethod
    def get_values(cls, name: str, value: Any) -> object:
        variable = cf.convert_objects(f"{name}'s variable {value.name!r}", value.variable)
        return super().get_values(name, variable)

    def select_for_part(self, argument: object) -> object:
        return argument[self.part_key] if isinstance(argument, xr.Dataset) else argument


class DatasetAdapter(XarrayValueAdapter):
    """Adapts a Dataset's measurements along one dimension. Other variables pass through."""

    container_kind = "dataset"

    def __init__(self, y: xr.Dataset, axis: object, parts: Sequence[Any] = ()) -> None:
        """Adapt each measurement of `y`, unless a stored result supplies the adapters `parts`."""
        self.y, self.dim = y.copy(deep=False), _resolve_dimension(y, axis)
        self._parts: Sequence[DatasetVariableAdapter] = parts or [
            DatasetVariableAdapter(y[name], self.dim) for name in cf.find_measurements(y, self.dim)
        ]
        if not self._parts:
            raise ValueError(f"y has no numeric variable along {self.dim!r}. Check axis.")

    def get_parts(self) -> Sequence[Adapter]:
        return self._parts

    def join_results(self, results: Sequence[xr.DataArray]) -> object:
        names = [part.part_key for part in self._parts]
        dataset = self.y.drop_vars(names)
        if not self._parts[0].has_same_axis(results[0]):
            grid_mappings = metadata.find_referenced_names(self.y, "grid_mapping")
            dataset = metadata.drop_dimension(dataset, self.dim, grid_mappings)
        for result in results:  # add only new coordinates, as y's bounds depend on y's coordinates
            if not set(result.coords) <= set(dataset.coords):
                dataset = dataset.assign_coords(result.coords).assign_coords(dataset.coords)
        variables = [result.variable for result in results]
        dataset = dataset.assign(dict(zip(names, variables, strict=True)))
        return metadata.drop_references(dataset, set(self.y.variables) - set(dataset.variables))


def get_adapter_class(value: object) -> type[Adapter]:
    if isinstance(value, xr.Dataset):
        return DatasetAdapter
    return DataArrayAdapter if isinstance(value, xr.DataArray) else XarrayValueAdapter
