"""Convert labeled containers to arrays, and wrap results in the same containers.

`registry.py` names the module for each library, which is imported when one of that library's
objects is first passed. Its `get_adapter_class(value)` returns a subclass of `Adapter`.
"""

from .base import Adapter, PredictorColumns, get_adapter_class, get_x_encoding, unwrap_values
from .result_kind import ABSOLUTE, DIFFERENCE, DIMENSIONLESS, ResultKind
from .x_encoding import XEncoding

__all__ = [
    "ABSOLUTE",
    "DIFFERENCE",
    "DIMENSIONLESS",
    "Adapter",
    "PredictorColumns",
    "ResultKind",
    "XEncoding",
    "get_adapter_class",
    "get_x_encoding",
    "unwrap_values",
]
