"""Adapters for pandas objects."""

import pandas as pd

from ..base import Adapter
from .frame import PandasAdapter, PandasValueAdapter
from .groupby import GroupByAdapter


def get_adapter_class(value: object) -> type[Adapter]:
    if isinstance(value, pd.api.typing.SeriesGroupBy | pd.api.typing.DataFrameGroupBy):
        return GroupByAdapter
    return PandasAdapter if isinstance(value, pd.Series | pd.DataFrame) else PandasValueAdapter
