"""The adapter for a column or a wide table without an index, as in Polars and Arrow."""

from collections.abc import Container
from typing import Any

import numpy as np

from ..._lib.typing import Array
from ..base import Adapter, PredictorColumns, stack_columns, unwrap_values
from ..x_encoding import DEFAULT_ENCODING, XEncoding
from . import values
from .values import Frame, Series, make_column, make_target_column, nw, to_input_type


def get_named_column(name: str, label: str, table: Frame) -> Series:
    if label not in table.columns:
        raise ValueError(f"{name}={label!r} is not a table column. Use one of {table.columns}.")
    return table.get_column(label)


class NarwhalsAdapter(Adapter):
    """A column, or a table whose columns are the series. Rows are matched by position."""

    container_kind = "table"

    def __init__(self, y: object, axis: object, x: Series | None = None) -> None:
        """Adapt `y`. `x` is the column of `y` that holds x, and is not smoothed."""
        self.original_y, self.y, self.x_column = y, self.to_narwhals("y", y), x
        if x is not None and isinstance(self.y, nw.DataFrame):
            self.x_column_index, self.y = self.y.columns.index(x.name), self.y.drop(x.name)
        self.column_names = self.y.columns if isinstance(self.y, nw.DataFrame) else None
        self.backend = self.y.implementation
        is_along_columns = len(self.y.shape) == 2 and x is None and axis in (1, -1, "columns")
        if not is_along_columns and axis not in (None, 0, -len(self.y.shape), "index"):
            raise ValueError(
                f"axis={axis!r} is not an axis of y. Use 0, or 1 for a table without a column x."
            )
        super().__init__(self.y, int(is_along_columns))

    @staticmethod
    def to_narwhals(name: str, value: object) -> "Series | Frame":
        return values.as_narwhals(name, value)

    @classmethod
    def from_y(cls, y: object, axis: object, x: object) -> Adapter:
        if nw.maybe_get_index(table := cls.to_narwhals("y", y)) is not None:
            raise TypeError("y wraps a table whose index would be lost. Pass y.to_native().")
        if isinstance(x, str) and isinstance(table, nw.DataFrame):
            return cls(y, axis, get_named_column("x", x, table))
        return cls(y, axis)

    @classmethod
    def get_values(cls, name: str, value: object) -> object:
        data = cls.to_narwhals(name, value)
        if isinstance(data, nw.DataFrame):
            columns = ((column.name, column) for column in data.iter_columns())
            return stack_columns(name, columns, values.read_column)
        return values.read_column(f"{name} ({data.name!r})" if data.name else name, data)

    @classmethod
    def get_x_encoding(cls, value: object) -> XEncoding:
        data = cls.to_narwhals("at", value)
        if isinstance(data, nw.DataFrame):
            return cls.get_x_encoding(data[:, 0]) if data.columns else DEFAULT_ENCODING
        return values.get_column_encoding(data)

    @classmethod
    def get_metadata_lost_in_list(cls, row: object) -> str | None:
        return "columns" if isinstance(cls.to_narwhals("y", row), nw.DataFrame) else None

    @classmethod
    def split_columns(cls, table: object, y_adapter: Adapter) -> PredictorColumns:
        data = cls.to_narwhals("x", table)
        frame = data if isinstance(data, nw.DataFrame) else data.to_frame()
        return PredictorColumns([*frame.iter_columns()], [*frame.columns], np.arange(len(frame)))

    def _check_has_y_columns(self, name: str, labels: Container[str]) -> None:
        if missing_labels := [label for label in self.column_names or () if label not in labels]:
            raise ValueError(
                f"{name} lacks y's columns {missing_labels}. Pass a value for each column."
            )

    def _select_y_columns(self, name: str, value: object) -> object:
        """Select y's columns in y's order if `value` is a table, or else return it unchanged."""
        table = nw.from_native(value, pass_through=True)
        if self.column_names is None or not isinstance(table, nw.DataFrame):
            return value
        self._check_has_y_columns(name, table.columns)
        return table[:, self.column_names]

    def resolve_x(self, x: object) -> object:
        if isinstance(x, str) and self.x_column is None:
            raise ValueError(f"x={x!r} is a name, but y is one column. Pass table[{x!r}].")
        return super().resolve_x(x if self.x_column is None else self.x_column)

    def resolve_targets(self, at: object) -> object:
        is_x_name = isinstance(at, str) and at == getattr(self.x_column, "name", None)
        return self.x_column if is_x_name else at

    def align_per_point(self, name: str, value: object) -> object:
        return unwrap_values(name, self._select_y_columns(name, value))

    def align_per_series(self, name: str, value: Any) -> object:
        if self.axis or self.column_names is None:
            return unwrap_values(name, value)
        if hasattr(value, "keys") and not hasattr(value, "columns"):  # a dict or a pandas Series
            self._check_has_y_columns(name, value)
            return unwrap_values(name, [value[label] for label in self.column_names])
        array = unwrap_values(name, selection := self._select_y_columns(name, value))
        return array[0] if selection is not value and len(array) == 1 else array

    def encode_targets(self, at: object) -> object:
        return super().encode_targets(at if self.axis else self._select_y_columns("at", at))

    def _make_table(self, columns: list[Series]) -> object:
        table = nw.from_dict({column.name: column for column in columns}, backend=self.backend)
        return to_input_type(self.original_y, table)

    def _wrap_array(self, array: Array, names: list[str] | None, x: Series | None = None) -> object:
        """Wrap `array`, of shape (rows,) or (rows, len(names)), and insert the column `x`."""
        array = np.asarray(array)
        if isinstance(self.y, nw.Series):
            return to_input_type(self.original_y, make_column(self.y.name, array, self.backend))
        columns, schema = [], self.y.schema
        for name, column in zip(names or (), array.T, strict=True):
            if not self.axis and column.dtype.kind == "f" and schema[name] == nw.Float32:
                column = column.astype(np.float32)
            columns.append(make_column(name, column, self.backend))
        if x is not None:
            columns.insert(self.x_column_index, x)
        return self._make_table(columns)

    def wrap_points(self, array: Array) -> object:
        return self._wrap_array(array, self.column_names, self.x_column)

    def wrap_targets(self, array: Array, at: object, axis_name: str | None = None) -> object:
        if array.ndim < len(self.y.shape):
            return self.wrap_series(array)
        if self.axis:
            return self._wrap_array(
                array, [f"{axis_name or 'at'}_{i}" for i in range(array.shape[1])]
            )
        x = self.x_column
        if x is None or axis_name or len(getattr(at, "shape", ())) > 1:
            return self._wrap_array(array, self.column_names)
        labels = x if at is x else make_target_column(x.name, at, self.x_encoding, x, self.backend)
        return self._wrap_array(array, self.column_names, labels)

    def wrap_series(self, array: Array) -> object:
        """Wrap one value per column as a table with one row, as these libraries do for a mean."""
        if self.column_names is None:
            return array[()]
        if self.axis:
            return to_input_type(self.original_y, make_column("", np.asarray(array), self.backend))
        cells = zip(self.column_names, np.asarray(array)[:, None], strict=True)
        return self._make_table([make_column(name, cell, self.backend) for name, cell in cells])

    def format_title(self, batch_index: tuple[int, ...]) -> str:
        if isinstance(self.y, nw.Series):
            return self.y.name
        return super().format_title(batch_index) if self.axis else self.y.columns[batch_index[0]]


def get_adapter_class(value: object) -> type[Adapter]:
    return NarwhalsAdapter
