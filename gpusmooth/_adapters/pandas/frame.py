"""Adapters for a Series or a wide DataFrame, which is smoothed along its index by default."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..._lib.typing import Array
from ..base import Adapter, PredictorColumns, stack_columns, unwrap_values
from ..result_kind import ResultKind
from ..x_ambiguity import RowSequence, compare_row_labels
from ..x_encoding import DEFAULT_ENCODING, XEncoding
from . import values
from .values import SeriesOrFrame, Vector, align_labels, as_pandas, is_column, read_vector


class PandasValueAdapter(Adapter):
    """Reads any pandas object. A y without an index is treated as an unlabeled array."""

    @classmethod
    def get_values(cls, name: str, value: SeriesOrFrame) -> object:
        if isinstance(value, pd.DataFrame):
            dtypes = value.dtypes.unique()
            if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
                return value.to_numpy(np.result_type(*dtypes) if len(dtypes) else float)
            return stack_columns(name, value.items(), read_vector)
        if isinstance(value, pd.Series | pd.Index):
            return read_vector(name if value.name is None else f"{name} ({value.name!r})", value)
        if isinstance(value, pd.api.extensions.ExtensionArray):
            return read_vector(name, pd.Index(value))
        if isinstance(value, pd.offsets.BaseOffset):
            return values.read_offset(name, value)
        return read_vector(name, pd.Index([value]))[0]

    @classmethod
    def get_x_encoding(cls, value: SeriesOrFrame) -> XEncoding:
        if isinstance(value, pd.DataFrame):
            return cls.get_x_encoding(value.iloc[:, 0]) if value.shape[1] else DEFAULT_ENCODING
        vector = value if isinstance(value, pd.Series) else values.as_index(value)
        return values.get_vector_encoding(vector)

    @classmethod
    def get_metadata_lost_in_list(cls, row: SeriesOrFrame) -> str | None:
        if isinstance(row, pd.DataFrame):
            return "columns"
        return "index" if isinstance(row, pd.Series) and not values.has_default_index(row) else None

    @classmethod
    def split_columns(cls, table: SeriesOrFrame, y_adapter: Adapter) -> PredictorColumns:
        frame = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
        columns = [column for _, column in frame.items()]
        return PredictorColumns(columns, list(frame.columns), frame.index)

    @staticmethod
    def make_placeholder_y(x: object) -> object:
        return pd.Series(0.0, x.index) if isinstance(x, pd.Series) else None

    @staticmethod
    def label_matrix(matrix: Array, x: Any, at: Any) -> object:
        if matrix.ndim != 2 or np.ndim(x) != 1:
            return matrix
        point_labels = x.index if isinstance(x, pd.Series) else pd.Index(x)
        if at is None or (isinstance(x, pd.Series) and is_column(at)):
            return pd.DataFrame(
                matrix, point_labels if at is None else at.index, point_labels, copy=False
            )
        target_labels = values.make_target_index(PandasValueAdapter.get_x_encoding(x), at)
        return pd.DataFrame(matrix, target_labels, point_labels, copy=False)


class PandasAdapter(PandasValueAdapter):
    """A Series or a DataFrame."""

    container_kind = "pandas"

    def __init__(self, y: SeriesOrFrame, axis: object) -> None:
        is_along_columns = y.ndim == 2 and axis in (1, -1, "columns")
        if not is_along_columns and axis not in (None, 0, -y.ndim, "index"):
            raise ValueError(
                f"axis={axis!r} is not an axis of y. Use 'index', or 'columns' for a DataFrame."
            )
        super().__init__(y, int(is_along_columns))
        self.y, self.index = y.copy(deep=False), y.axes[self.axis]  # the user may modify y later
        self.series_labels = y.axes[1 - self.axis] if y.ndim == 2 else None
        self.x_argument: object = None  # x as the caller passed it
        self.x_column: tuple[int, pd.Series] | None = None  # the index and values of x's column

    @classmethod
    def from_y(cls, y: SeriesOrFrame, axis: object, x: object) -> Adapter:
        if not (isinstance(x, str) and y.ndim == 2 and list(y.columns).count(x) == 1):
            return cls(y, axis)
        adapter = cls(y.drop(columns=x), axis)
        if adapter.axis:
            raise ValueError(f"x={x!r} is a column, which runs along the index. Leave out axis.")
        adapter.x_column = y.columns.get_loc(x), y[x].copy()
        return adapter

    def _get_named_x(self, x: str) -> Vector:
        """Return the column of y, or the level of its index, that is named `x`."""
        if self.x_column is not None:
            return self.x_column[1]
        if x not in self.index.names:
            raise ValueError(
                f"x={x!r} is not a column of y or a level of its index. Pass the column itself, "
                f"as table[{x!r}]."
            )
        return self.index.get_level_values(x)

    def resolve_x(self, x: object) -> object:
        self.x_argument = x
        if x is not None:
            x = self._get_named_x(x) if isinstance(x, str) else as_pandas(x)
            self.labeled_x = align_labels("x", x, self.index) if isinstance(x, pd.Series) else x
            return self.align_per_point("x", self.labeled_x)
        if isinstance(self.index, pd.MultiIndex):
            raise TypeError(
                f"y's index has the levels {list(self.index.names)}. Group y by all but one of "
                "them, or pass x."
            )
        self.labeled_x = index = self.index
        if not self.axis and values.has_row_labels(index) and getattr(index, "step", None) != 1:
            sequence = RowSequence.from_length(len(index))
            self.x_ambiguity = compare_row_labels(index.to_numpy(np.int64), sequence)
        try:
            return read_vector("y's index", index)
        except TypeError as error:
            raise TypeError(f"{str(error).rsplit('. ', 1)[0]}. Convert it, or pass x.") from None

    def resolve_targets(self, at: object) -> object:
        """Treat `at=x` as y's rows, whether x is a name, a column or an unlabeled array."""
        x, x_argument = self.labeled_x, self.x_argument
        is_x_name = isinstance(at, str) and isinstance(x_argument, str) and at == x_argument
        is_x_array = at is x_argument and not isinstance(at, pd.Series)
        if not (is_x_name or is_x_array) or np.ndim(x) != 1:
            return at
        return x if isinstance(x, pd.Series) else _RowTargets(x)

    def align_per_point(self, name: str, value: object) -> object:
        if isinstance(value := as_pandas(value), pd.Series):
            value = align_labels(name, value, self.index)
        elif isinstance(value, pd.DataFrame) and self.series_labels is not None:
            value = align_labels(name, align_labels(name, value, self.y.index), self.y.columns, 1)
        return unwrap_values(name, value)

    def align_per_series(self, name: str, value: object) -> object:
        if isinstance(value := as_pandas(value), pd.Series) and self.series_labels is not None:
            value = align_labels(name, value, self.series_labels)
        return unwrap_values(name, value)

    def encode_targets(self, at: object) -> object:
        if isinstance(at, pd.DataFrame) and self.series_labels is not None:
            at = align_labels("at", at, self.series_labels, 1 - self.axis)
        return super().encode_targets(at.values if isinstance(at, _RowTargets) else at)

    def _wrap_array(self, array: Array, index: pd.Index, keep_dtypes: bool = True) -> SeriesOrFrame:
        """Wrap `array` like y, with `index` on the smoothed axis.

        With `keep_dtypes`, each column gets the float dtype that corresponds to its dtype in y.
        """
        y = self.y
        if y.ndim == 1:
            dtype = values.get_result_dtype(y.dtype) if keep_dtypes else None
            return pd.Series(array, index, dtype, y.name, copy=False).__finalize__(y)
        axes = (self.series_labels, index) if self.axis else (index, self.series_labels)
        dtypes = {dtype: values.get_result_dtype(dtype) for dtype in y.dtypes.unique()}
        if not keep_dtypes or all(dtype == array.dtype for dtype in dtypes.values()):
            return pd.DataFrame(array, *axes, copy=False).__finalize__(y)
        if self.axis:  # each result depends on several columns
            dtype = next(iter(dtypes.values())) if len(set(dtypes.values())) == 1 else None
            return pd.DataFrame(array, *axes, dtype=dtype).__finalize__(y)
        columns = {
            i: pd.array(array[:, i], dtypes[dtype], copy=False) for i, dtype in enumerate(y.dtypes)
        }
        return pd.DataFrame(columns, index, copy=False).set_axis(y.columns, axis=1).__finalize__(y)

    def wrap_rows(self, array: Array, index: pd.Index, x: "pd.Series | None" = None) -> object:
        """Wrap `array` with the row labels `index`, and insert `x` if y had a column for x."""
        result = self._wrap_array(array, index)
        if self.x_column is not None and x is not None:
            result.insert(self.x_column[0], self.x_column[1].name, x.array.copy())
        return result

    def wrap_points(self, array: Array) -> object:
        return self.wrap_rows(array, self.index, self.x_column and self.x_column[1])

    def make_target_index(self, at: object, axis_name: str | None) -> pd.Index:
        """Return `at` as an index. With `axis_name`, it holds labels instead of values of x."""
        index = values.as_index(at) if axis_name else values.make_target_index(self.x_encoding, at)
        return (
            index
            if index.name
            else index.rename(axis_name or getattr(self.labeled_x, "name", None))
        )

    def wrap_targets(self, array: Array, at: Any, axis_name: str | None = None) -> object:
        if array.ndim < self.y.ndim:
            return self.wrap_series(array)
        if isinstance(at, _RowTargets):
            return self.wrap_points(array)
        if isinstance(at, pd.Series) and (is_column(at) or at.index.equals(self.index)):
            return self.wrap_rows(array, at.index, at)
        if np.ndim(at) > 1:  # per-series targets
            is_labeled = isinstance(at, pd.DataFrame)
            index = at.axes[self.axis] if is_labeled else pd.RangeIndex(array.shape[self.axis])
            return self._wrap_array(array, index)
        return self._wrap_array(
            array, self.make_target_index(at, axis_name), keep_dtypes=axis_name != "term"
        )

    def wrap_series(self, array: Array) -> object:
        return array[()] if self.series_labels is None else pd.Series(array, self.series_labels)

    def attach_metadata(self, result: object, result_kind: ResultKind) -> object:
        if isinstance(result, pd.Series | pd.DataFrame) and result.attrs:
            result.attrs = result_kind.filter_attributes(result.attrs)
        return result

    def format_title(self, batch_index: tuple[int, ...]) -> str:
        name = self.y.name if self.series_labels is None else self.series_labels[batch_index[0]]
        return "" if name is None else str(name)


@dataclass
class _RowTargets:
    """Marks targets that are x itself but have no index, so that the result gets y's index."""

    values: object
