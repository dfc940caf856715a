"""Convert objects that have no adapter to arrays, unless that would drop metadata."""

import array_api_compat as compat
import numpy as np

# Maps the attributes in which libraries commonly store metadata to its name in error messages.
_METADATA_ATTRIBUTES = {
    "columns": "columns",
    "colnames": "columns",
    "column_names": "columns",
    "index": "index",
    "coords": "coordinates",
    "mask": "mask",
    "unit": "unit",
    "units": "unit",
    "tz": "time zone",
}
_DATAFRAME_PROTOCOLS = ("__arrow_c_stream__", "__dataframe__", "__narwhals_dataframe__")


def find_lost_metadata(value: object) -> str | None:
    """Return the name of the metadata that `numpy.asarray` would drop from `value`, or None."""
    for attribute, description in _METADATA_ATTRIBUTES.items():
        metadata = getattr(value, attribute, None)
        if metadata is None or callable(metadata) or (isinstance(metadata, str) and not metadata):
            continue
        if not (attribute == "mask" and isinstance(value, np.ma.MaskedArray)):
            return description
    return "columns" if any(hasattr(value, method) for method in _DATAFRAME_PROTOCOLS) else None


def format_type_name(value: object) -> str:
    return f"{type(value).__module__.partition('.')[0]}'s {type(value).__name__}"


def as_unlabeled_array(name: str, value: object) -> object:
    """Return an array API object unchanged, and convert other array-likes to NumPy."""
    if compat.is_array_api_obj(value) and not isinstance(value, np.ndarray):
        return value
    if metadata := find_lost_metadata(value):
        error_hint = "Convert it to a NumPy, pandas or xarray object."
        for method in ("to_pandas", "compute", "collect"):
            if callable(getattr(value, method, None)):
                error_hint = f"Call its {method}() first."
        raise TypeError(
            f"{name} is {format_type_name(value)}, which cannot be read without losing its "
            f"{metadata}. {error_hint}"
        )
    return np.asanyarray(value) if hasattr(value, "__array__") else value
