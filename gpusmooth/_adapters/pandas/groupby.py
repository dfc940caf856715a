"""The adapter for `table.groupby(key)[column]`."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ..._lib.typing import Array
from ..group_index import GroupIndex, GroupTargets
from ..groups import GroupedAdapter
from ..x_ambiguity import compare_row_labels
from .frame import PandasAdapter
from .values import align_labels, as_pandas, has_row_labels


def select_x_level(index: pd.Index, group_index: GroupIndex) -> pd.Index:
    """Return `index`, or the only level of a MultiIndex that varies within the groups."""
    if not isinstance(index, pd.MultiIndex):
        return index
    levels = [i for i, codes in enumerate(index.codes) if group_index.has_varying_values(codes)]
    if len(levels) > 1:
        raise ValueError(
            f"y's index has several levels that vary within a group: "
            f"{[index.names[i] or i for i in levels]}. Pass one as x, or group by the others too."
        )
    return index.get_level_values(levels[0] if levels else -1)


class GrouperSortedAdapter(PandasAdapter):
    """A table that a Grouper has sorted, so that only labels can match an argument to its rows."""

    def align_per_point(self, name: str, value: object) -> object:
        is_labeled = isinstance(as_pandas(value), pd.Series) and self.index.is_unique
        if not (is_labeled or value is self.index):
            raise ValueError(
                f"{name} cannot be matched to the rows, which the Grouper has reordered. Pass it "
                "as a column of a table whose index is unique, or leave out the Grouper's sort."
            )
        return super().align_per_point(name, value)


class GroupByAdapter(GroupedAdapter):
    container_kind = "groupby"
    column_adapter: PandasAdapter

    def __init__(self, groupby: pd.api.typing.SeriesGroupBy, axis: object) -> None:
        if not isinstance(y := groupby.obj, pd.Series):
            raise TypeError("y is a grouped DataFrame. Pass table.groupby(key)[column].")
        sizes = groupby.size()
        if isinstance(sizes, pd.DataFrame):  # as_index=False
            sizes = sizes.set_index(list(sizes.columns[:-1])).iloc[:, 0]
        self.group_keys = sizes.index[sizes > 0]
        group_numbers = np.nan_to_num(groupby.ngroup().to_numpy(float), nan=-1).astype(np.intp)
        # Empty bins and unused categories may have numbers too.
        is_used = np.bincount(group_numbers + 1, minlength=1)[1:] > 0
        codes = np.append(np.cumsum(is_used) - 1, -1)[group_numbers]
        adapter_class = PandasAdapter
        if isinstance(groupby.keys, pd.Grouper) and groupby.keys.sort:
            # pandas has sorted the table. It records how only for bins of time, and privately.
            if groupby.keys.freq is None:
                adapter_class = GrouperSortedAdapter
            elif (sort_order := groupby._grouper.indexer) is not None:
                inverse_order = np.argsort(sort_order)
                y, codes = y.iloc[inverse_order], codes[inverse_order]
        super().__init__(adapter_class(y, None), GroupIndex(codes, len(self.group_keys)), axis)

    def get_keys(self) -> Sequence[Hashable]:
        return self.group_keys

    def get_default_x(self) -> object:
        index = select_x_level(self.column_adapter.index, self.group_index)
        if has_row_labels(index):
            self.x_ambiguity = compare_row_labels(index.to_numpy(np.int64), self.get_row_sequence())
        return index

    def find_column(self, name: str, value: object) -> object:
        index = self.column_adapter.index
        if isinstance(value, str) and value in index.names:
            return index.get_level_values(value)
        if isinstance(value, str) and name != "at":
            raise ValueError(
                f"{name}={value!r} names a column, but y's groups do not hold their table. Pass "
                f"table[{value!r}], or group with gpusmooth.grouped."
            )
        if name == "at" and isinstance(value, pd.Series) and len(value) == len(index):
            return align_labels(name, value, index)
        return None

    def find_group_targets(self, table: object) -> GroupTargets | None:
        if isinstance(table, pd.DataFrame) and table.index.equals(self.column_adapter.index):
            return GroupTargets(self.group_index, self.wrap_points)
        return None

    def align_per_group(self, name: str, value: object) -> object:
        pandas_value = pd.Series(value) if isinstance(value, dict) else as_pandas(value)
        if isinstance(pandas_value, pd.Series):
            return align_labels(name, pandas_value, self.group_keys).copy()
        return value

    def wrap_series(self, array: Array) -> object:
        return pd.Series(array, self.group_keys)

    def wrap_grid(self, values: np.ndarray, at: object, name: str | None) -> object:
        index = self.column_adapter.make_target_index(at, name)
        return pd.DataFrame(values.T, index, self.group_keys)
