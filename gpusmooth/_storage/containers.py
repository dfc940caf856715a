"""The stored state of an adapter: the caller's containers, from which it labels results.

The adapter modules are imported only when needed, because each imports its library.
"""

from typing import Any

import numpy as np

from .._adapters import ABSOLUTE, Adapter, get_adapter_class, get_x_encoding
from .._adapters.group_index import GroupIndex
from .._adapters.x_ambiguity import XAmbiguity
from .._adapters.x_encoding import TimeZoneEncoding
from .._execution.frameworks.state import State


def _to_native(value: Any) -> Any:
    """Replace a Narwhals wrapper, whose attributes are private, with a dict of what it wraps."""
    if not type(value).__module__.startswith("narwhals."):
        return value
    return {"native": value.to_native(), "name": getattr(value, "name", None)}


def _from_native(state: Any) -> Any:
    """Invert `_to_native`: rebuild the Narwhals wrapper if `state` is a dict."""
    if not isinstance(state, dict):
        return state
    import narwhals as nw

    wrapper = nw.from_native(state["native"], allow_series=True)
    return wrapper if state["name"] is None else wrapper.alias(state["name"])


def _make_x_state(adapter: Adapter) -> State:
    """Return x and its encoding, which later changes to the caller's x must not affect."""
    encoding = adapter.x_encoding
    if isinstance(encoding, TimeZoneEncoding):
        return {"values": _to_native(adapter.labeled_x), "time_zone": encoding.zone}
    return {"values": _to_native(adapter.labeled_x), "sample": encoding.make_sample()}


def _restore_x(adapter: Adapter, state: State) -> None:
    adapter.labeled_x = _from_native(state["values"])
    if "time_zone" in state:
        adapter.x_encoding = TimeZoneEncoding([state["time_zone"]])
    else:
        adapter.x_encoding = get_x_encoding(state.get("sample", adapter.labeled_x))


def _make_y_state(adapter: Any) -> State:
    """Return the items of the state that are specific to `adapter.container_kind`."""
    match adapter.container_kind:
        case "pandas":
            x_items = {"x_argument": adapter.x_argument, "x_column": adapter.x_column}
            return {"y": adapter.y, "axis": adapter.axis, **x_items}
        case "table":
            y, x = adapter.y, adapter.x_column
            return {
                "y": _to_native(y if adapter.column_names is None else y[:, adapter.column_names]),
                "original": _to_native(adapter.original_y),
                "axis": adapter.axis,
                "x_column": None if x is None else (adapter.x_column_index, _to_native(x)),
            }
        case "data_array" | "dataset_variable":
            return {"y": adapter.y, "dim": adapter.dim, "x_name": adapter.x_name}
        case "dataset":
            variables = [make_container_state(part) for part in adapter.get_parts()]
            return {"y": adapter.y, "dim": adapter.dim, "variables": variables}
        case "groupby":
            return {"keys": adapter.group_keys}
        case "long_table":
            return {
                "table": _to_native(adapter.table),
                "original": _to_native(adapter.original_table),
                "keys": _to_native(adapter.key_table),
                "column_name": adapter.column_name,
                "by": adapter.by,
            }
    # An array has no labels, so one element with its type and unit replaces it.
    y = adapter.attach_metadata(adapter.wrap_points(np.zeros(1)), ABSOLUTE)
    return {"y": y, "is_masked": np.ma.isMaskedArray(adapter.values)}


def make_container_state(adapter: Any) -> State:
    """Return the state from which `restore_container` rebuilds `adapter`."""
    state = {"kind": adapter.container_kind, **_make_y_state(adapter)}
    if ambiguity := adapter.x_ambiguity:
        state["x_ambiguity"] = sorted(ambiguity.properties), ambiguity.message
    if adapter.is_ragged:
        group_index = adapter.group_index
        state["groups"] = {
            "rows": group_index.row_order,
            "starts": group_index.starts,
            "sizes": group_index.sizes,
        }
        state["column"] = make_container_state(adapter.column_adapter)
    elif adapter.container_kind != "dataset":
        state["x"] = _make_x_state(adapter)
    return state


def _restore_grouped(state: State) -> Adapter:
    """Return the adapter of grouped rows, without grouping them again."""
    from .._adapters.groups import GroupedAdapter

    adapter: GroupedAdapter
    if state["kind"] == "groupby":
        from .._adapters.pandas.groupby import GroupByAdapter

        adapter = object.__new__(GroupByAdapter)
        adapter.group_keys = state["keys"]
    else:
        from .._adapters.narwhals.long_table import LongTableAdapter

        adapter = object.__new__(LongTableAdapter)
        adapter.table, adapter.key_table = _from_native(state["table"]), _from_native(state["keys"])
        adapter.original_table = _from_native(state["original"])
        adapter.column_name, adapter.by = state["column_name"], state["by"]
        adapter.backend = adapter.table.implementation
    index, groups = object.__new__(GroupIndex), state["groups"]
    index.row_order, index.starts, index.sizes = groups["rows"], groups["starts"], groups["sizes"]
    GroupedAdapter.__init__(adapter, restore_container(state["column"]), index, None)
    return adapter


def _restore_y(state: State) -> Adapter:
    """Return the adapter of `state`, without the x that `_restore_x` sets."""
    adapter: Adapter
    match state["kind"]:
        case "groupby" | "long_table":
            return _restore_grouped(state)
        case "pandas":
            from .._adapters.pandas.frame import PandasAdapter

            adapter = PandasAdapter(state["y"], state["axis"])
            adapter.x_argument, adapter.x_column = state["x_argument"], state["x_column"]
        case "table":
            from .._adapters.narwhals.frame import NarwhalsAdapter

            adapter = NarwhalsAdapter(_from_native(state["y"]), state["axis"])
            adapter.original_y = _from_native(state["original"])
            if state["x_column"] is not None:
                adapter.x_column_index, x = state["x_column"]
                adapter.x_column = _from_native(x)
        case "data_array" | "dataset_variable" as kind:
            from .._adapters.xarray.adapter import DataArrayAdapter, DatasetVariableAdapter

            adapter_class = DataArrayAdapter if kind == "data_array" else DatasetVariableAdapter
            adapter = adapter_class(state["y"], state["dim"])
            adapter.x_name = state["x_name"]
        case "dataset":
            from .._adapters.xarray.adapter import DatasetAdapter

            variables = [restore_container(variable) for variable in state["variables"]]
            return DatasetAdapter(state["y"], state["dim"], variables)
        case _:
            adapter = get_adapter_class(state["y"])(state["y"], None)
            adapter.values = np.ma.masked if state["is_masked"] else None
    return adapter


def restore_container(state: State) -> Adapter:
    adapter = _restore_y(state)
    if "x" in state:
        _restore_x(adapter, state["x"])
    if ambiguity := state.get("x_ambiguity"):
        adapter.x_ambiguity = XAmbiguity(frozenset(ambiguity[0]), ambiguity[1])
    return adapter
