"""The table of supported libraries, whose adapter modules are imported on first use."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

# Maps the top-level package of a type, or its exact module, to the module with its adapters.
ADAPTER_MODULES = {
    "astropy": ".astropy",
    "cftime": ".cftime",
    "gpusmooth._adapters.grouped_column": ".narwhals.long_table",
    "narwhals": ".narwhals.frame",
    "pandas": ".pandas",
    "pint": ".pint",
    "polars": ".narwhals.frame",
    "pyarrow": ".narwhals.arrow",
    "xarray": ".xarray.adapter",
}


@functools.cache
def import_adapter_resolver(value_type: type) -> Callable[[object], Any] | None:
    """Return the `get_adapter_class` registered for `value_type` or a base class, or None."""
    for base_class in value_type.__mro__:
        for key in (base_class.__module__, base_class.__module__.partition(".")[0]):
            if key in ADAPTER_MODULES:
                return importlib.import_module(ADAPTER_MODULES[key], __package__).get_adapter_class
    return None
