"""The `grouped` function, which selects the series of a long table."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from .._adapters.grouped_column import GroupedColumn
from .docstrings import Data


def grouped(table: Data, column: str, *, by: str | Sequence[str]) -> GroupedColumn:
    """Select one column of a long table as y, with a series for each group of its rows.

    `x`, `weights`, `during` and `at` may then be the names of other columns. Requires Narwhals.

    Parameters
    ----------
    table : table
        A DataFrame of pandas, Polars, Modin or cuDF, or an Arrow table. Its rows may come in any
        order, and its groups may differ in size.
    column : str
        The name of the values to smooth.
    by : str or list of str
        The names of the key columns. A row whose key is missing belongs to no group.

    Returns
    -------
    GroupedColumn
        Pass it as y. Per-point results are then returned as a column of the table's library, in
        its row order. Per-series results are returned as a table with the key columns.

    Examples
    --------
    >>> import polars as pl, gpusmooth
    >>> table = pl.DataFrame({"store": [1, 2] * 3, "day": [1, 1, 2, 2, 4, 4]})
    >>> table = table.with_columns(sales=pl.col("store") * pl.col("day"))
    >>> sales = gpusmooth.grouped(table, "sales", by="store")
    >>> gpusmooth.lowess(sales, x="day").round(6).to_list()
    [1.0, 2.0, 2.0, 4.0, 4.0, 8.0]
    """
    from .._adapters.narwhals.frame import get_named_column
    from .._adapters.narwhals.long_table import as_table

    keys = tuple(dict.fromkeys(by)) if isinstance(by, list | tuple) else (by,)
    if not keys:
        raise ValueError(f"by={by!r} is empty. Name at least one key column.")
    frame = as_table("table", table)
    for name, label in [("column", column), *(("by", key) for key in keys)]:
        if type(label) is not int and not isinstance(label, str):
            description = repr(label) if np.isscalar(label) else f"a {type(label).__name__}"
            raise TypeError(f"{name} is {description}, not a string. Pass the name of a column.")
        get_named_column(name, cast(str, label), frame)
    return GroupedColumn(table, column, keys)
