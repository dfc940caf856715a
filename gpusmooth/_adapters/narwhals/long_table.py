"""The adapter for `gpusmooth.grouped`: a long table whose columns are selected by name."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._inputs.objects import format_value, has_dates
from ..._lib.typing import Array
from .. import base
from ..base import get_x_encoding, unwrap_values
from ..group_index import GroupIndex, GroupTargets
from ..grouped_column import GroupedColumn
from ..groups import GroupedAdapter, ResolvedArgument
from ..x_ambiguity import RowSequence, XAmbiguity, compare_date_column
from .frame import get_named_column
from .values import (
    Frame,
    Series,
    as_narwhals,
    factorize_column,
    make_column,
    make_target_column,
    needs_factorization,
    nw,
    to_input_type,
)


def as_table(name: str, value: object) -> Frame:
    if not isinstance(table := as_narwhals(name, value), nw.DataFrame):
        raise TypeError(f"{name} is one column. Pass the table that holds it.")
    return table


def _unwrap_if_pandas(column: Series) -> object:
    """Unwrap a pandas column, as its adapter handles indexes and dtypes that Narwhals does not."""
    return column.to_native() if column.implementation.is_pandas() else column


def _read_dates(column: Series) -> np.ndarray | None:
    """Return the dates in `column`, which may be objects or ISO text, or None if it has none."""
    if not isinstance(column.dtype, nw.Date | nw.Datetime):
        if not needs_factorization(column) or column.dtype.is_nested():
            return None
        if not has_dates(np.fromiter(column.drop_nulls().head(1).to_list(), object)):
            return None
    try:
        return np.asarray(unwrap_values("x", _unwrap_if_pandas(column)))
    except (TypeError, ValueError):  # only the first string is a date
        return None


def _compute_dense_ranks(values: np.ndarray, missing_mask: np.ndarray) -> np.ndarray:
    """Return each value's index among the sorted unique `values`, or -1 at `missing_mask`."""
    if missing_mask.any():
        ranks = np.full(len(values), -1)
        ranks[~missing_mask] = _compute_dense_ranks(values[~missing_mask], missing_mask[:0])
        return ranks
    if values.dtype.kind in "iu" and values.size:
        minimum = values.min()
        if int(values.max()) - int(minimum) < 2 * values.size:  # counting avoids a sort
            offsets = np.subtract(values, minimum, dtype=np.intp, casting="unsafe")
            return (np.cumsum(np.bincount(offsets) > 0, dtype=np.int32) - 1)[offsets]
    return np.searchsorted(np.unique(values), values)


def _compute_group_codes(table: Frame, by: Sequence[str]) -> np.ndarray:
    """Return each row's group ID, in sorted key order, or -1 if one of its keys is missing."""
    codes = None
    for column in map(table.get_column, by):
        if needs_factorization(column):
            ranks = factorize_column(column)[1]
        else:
            values = unwrap_values("by", _unwrap_if_pandas(column))
            missing_mask = np.ma.getmaskarray(values) | (np.asarray(values) != np.asarray(values))
            ranks = _compute_dense_ranks(np.asarray(values), missing_mask)
        if codes is not None:
            combined_codes = codes.astype(np.int64) * (ranks.max(initial=0) + 1) + ranks
            ranks = _compute_dense_ranks(combined_codes, (codes < 0) | (ranks < 0))
        codes = ranks
    return np.zeros(len(table), np.intp) if codes is None else codes


def _group_rows(table: Frame, by: Sequence[str]) -> tuple[np.ndarray, GroupIndex, Frame]:
    """Return each row's group ID, the group index, and a table with the keys of each group."""
    codes = _compute_group_codes(table, by)
    group_index = GroupIndex(codes, int(codes.max(initial=-1)) + 1)
    key_table = table[:, list(by)][group_index.get_first_rows(), :]
    return codes, group_index, nw.maybe_reset_index(key_table)


def _list_keys(table: Frame, by: Sequence[str]) -> list[Hashable]:
    columns = [table.get_column(label).to_list() for label in by]
    return columns[0] if len(by) == 1 else list(zip(*columns, strict=True))


class LongTableAdapter(GroupedAdapter):
    container_kind = "long_table"

    def __init__(self, y: GroupedColumn, axis: object) -> None:
        self.original_table, self.column_name, self.by = y.table, y.column, y.by
        self.table = as_table("y's table", y.table)
        self.backend = self.table.implementation
        if self.backend.is_pandas():  # the user may modify the table later
            self.table = as_table("y's table", self.table.to_native().copy(deep=False))
        _, group_index, self.key_table = _group_rows(self.table, self.by)
        column = _unwrap_if_pandas(self.table.get_column(self.column_name))
        super().__init__(base.get_adapter_class(column)(column, None), group_index, axis)

    def get_keys(self) -> Sequence[Hashable]:
        return _list_keys(self.key_table, self.by)

    def get_default_x(self) -> object:
        """Return the pandas index, or None if there is none or it only numbers the rows."""
        index = nw.maybe_get_index(self.table) if self.backend.is_pandas() else None
        if index is None or (index.name is None and index.dtype.kind in "iu"):
            self.x_ambiguity = self._compare_date_columns()
            return None
        from ..pandas.groupby import select_x_level

        return select_x_level(index, self.group_index)

    def _compare_date_columns(self) -> XAmbiguity | None:
        """Return a conflict between a date column and the row order, or None if one agrees."""
        ambiguities, sequence = [], None
        for label in self.table.columns:
            column = self.table.get_column(label)
            if label in (self.column_name, *self.by) or (dates := _read_dates(column)) is None:
                continue
            sequence = sequence or self.get_row_sequence()
            has_date = ~np.isnat(dates[sequence.rows])
            rows, group_ids = sequence.rows[has_date], sequence.groups[has_date]
            dated_rows = RowSequence(rows, group_ids, self.format_group)
            earlier_rows, later_rows, _ = dated_rows.find_adjacent_rows()
            if (dates[earlier_rows] == dates[later_rows]).all():  # constant within each group
                continue
            encoding = get_x_encoding(_unwrap_if_pandas(column))
            ambiguity = compare_date_column(label, dates, dated_rows, encoding.to_local_times)
            if ambiguity is None:
                return None
            ambiguities.append(ambiguity)
        return min(ambiguities, key=lambda item: "spacing" in item.properties, default=None)

    def find_column(self, name: str, value: object) -> object:
        if isinstance(value, str):
            index = nw.maybe_get_index(self.table)
            if value not in self.table.columns and index is not None and value in index.names:
                return index.get_level_values(value)
            # Other text in `at` is a date or a duration.
            if name != "at" or value in self.table.columns or not any(map(str.isdigit, value)):
                return _unwrap_if_pandas(get_named_column(name, value, self.table))
        elif name == "at":
            column = nw.from_native(value, allow_series=True, pass_through=True)
            if isinstance(column, nw.Series) and len(column) == len(self.table):
                return self._align_to_rows(column)
        return None

    def _align_to_rows(self, column: Series) -> object:
        """Align the `at` column with the table's index if both are from pandas."""
        if not (self.backend.is_pandas() and column.implementation.is_pandas()):
            return column
        from ..pandas.values import align_labels

        return align_labels("at", column.to_native(), nw.maybe_get_index(self.table))

    def resolve_predictors(self, x: object) -> object:
        names = [x] if isinstance(x, str) else x
        if not (isinstance(names, list | tuple) and names and isinstance(names[0], str)):
            return x
        labels = [get_named_column("x", label, self.table).name for label in names]
        table = self.table[:, labels]
        return table.to_native() if self.backend.is_pandas() else table

    def find_group_targets(self, table: object) -> GroupTargets | None:
        """Group `table` by its key columns, or like y if it has y's rows, or return None."""
        if not isinstance(target_table := nw.from_native(table, pass_through=True), nw.DataFrame):
            return None
        if not set(self.by) <= set(target_table.columns):
            index, y_index = nw.maybe_get_index(target_table), nw.maybe_get_index(self.table)
            if len(target_table) == len(self.table) and (index is None or index.equals(y_index)):
                return GroupTargets(self.group_index, self.wrap_points)
            return None
        codes, _, keys = _group_rows(target_table, self.by)
        id_by_key = {key: group_id for group_id, key in enumerate(self.get_keys())}
        group_ids = np.array([id_by_key.get(key, -1) for key in _list_keys(keys, self.by)] + [-1])
        group_index = GroupIndex(group_ids[codes], self.group_count)
        return GroupTargets(group_index, partial(self._wrap_for_table, target_table))

    def _wrap_for_table(self, table: Frame, values: np.ndarray) -> object:
        """Wrap `values`, one for each row of `table`, as a column of y's library."""
        if self.backend.is_pandas() and table.implementation.is_pandas():
            adapter: Any = self.column_adapter
            series = adapter.wrap_rows(values, nw.maybe_get_index(table))
            return to_input_type(self.original_table, nw.from_native(series, series_only=True))
        column = make_column(self.column_name, values, self.backend)
        if table.implementation is self.backend:  # the column takes the table's index, if any
            column = table[:, list(self.by)].with_columns(column).get_column(self.column_name)
        return to_input_type(self.original_table, column)

    def resolve_targets(self, at: object) -> ResolvedArgument | GroupTargets:
        if not isinstance(table := nw.from_native(at, pass_through=True), nw.DataFrame):
            return super().resolve_targets(at)
        names = [*self.by, getattr(self.column_adapter.labeled_x, "name", "x")]
        targets = self.find_group_targets(at) if set(names) <= set(table.columns) else None
        if targets is None:
            raise ValueError(
                f"at is a table, but lacks some of the columns {names}: it has {table.columns}. "
                "Include the keys and x's column, and pass x by its name."
            )
        column = _unwrap_if_pandas(table.get_column(names[-1]))
        targets.values = self.column_adapter.encode_targets(column)
        return targets

    def align_per_group(self, name: str, value: object) -> object:
        table = nw.from_native(value, pass_through=True)
        if isinstance(table, nw.DataFrame):
            value_columns = [label for label in table.columns if label not in self.by]
            if len(value_columns) != 1 or len(table.columns) != len(self.by) + 1:
                raise ValueError(
                    f"{name} has the columns {table.columns}. Pass {list(self.by)} and one more."
                )
            keys, values = _list_keys(table, self.by), table.get_column(value_columns[0])
            values = unwrap_values(name, _unwrap_if_pandas(values))
        elif isinstance(value, Mapping):
            keys, values = list(value), unwrap_values(name, list(value.values()))
        elif hasattr(value, "keys"):  # a pandas Series
            keys, values = list(value.keys()), unwrap_values(name, value)
        else:
            return value
        key_indices = {key: index for index, key in enumerate(keys)}
        problems = [("misses", key) for key in self.get_keys() if key not in key_indices]
        problems += [("repeats", key) for i, key in enumerate(keys) if key_indices[key] != i]
        if problems:
            verb, key = problems[0]
            raise ValueError(f"{name} {verb} group {format_value(key)}. Pass one value per group.")
        return np.asanyarray(values)[[key_indices[key] for key in self.get_keys()]]

    def wrap_points(self, array: Array) -> object:
        return self._wrap_for_table(self.table, np.asarray(array))

    def _make_result_table(self, table: Frame, values: np.ndarray, *labels: Series) -> object:
        """Append the columns `labels` and `values` to `table`. A duplicate name gets a "_"."""
        for column in (*labels, make_column(self.column_name, values, self.backend)):
            name = column.name
            while name in table.columns:
                name = f"{name}_"
            table = table.with_columns(column.alias(name))
        return to_input_type(self.original_table, table)

    def wrap_series(self, array: Array) -> object:
        return self._make_result_table(self.key_table, np.asarray(array))

    def wrap_grid(self, values: np.ndarray, at: object, name: str | None) -> object:
        """Return a long table with one row for each group and target."""
        group_ids, target_indices = np.indices(values.shape).reshape(2, -1)
        keys = nw.maybe_reset_index(self.key_table[group_ids, :])
        labels = nw.maybe_reset_index(self._make_target_labels(at, name)[target_indices])
        return self._make_result_table(keys, values.ravel(), labels)

    def _make_target_labels(self, at: object, axis_name: str | None) -> Series:
        """Return `at` as a column. With `axis_name`, it holds labels instead of values of x."""
        adapter, x = self.column_adapter, self.column_adapter.labeled_x
        label = axis_name or getattr(x, "name", None) or "at"
        if hasattr(adapter, "make_target_index"):
            labels = adapter.make_target_index(at, axis_name).to_flat_index().to_series(name=label)
            return nw.from_native(labels, series_only=True)
        if axis_name:
            return make_column(axis_name, np.asarray(at), self.backend)
        x = nw.from_native(x, allow_series=True, pass_through=True)
        return make_target_column(label, at, adapter.x_encoding, x, self.backend)


def get_adapter_class(value: object) -> type[base.Adapter]:
    return LongTableAdapter
