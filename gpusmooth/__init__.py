"""Exact LOWESS for thousands of series at once, on a GPU or on the CPU."""

from . import compat
from ._api.events import EventEffect, event_effect
from ._api.fit.result import Fit, fit
from ._api.grouped import grouped
from ._api.lowess import lowess, select_frac
from ._api.matrices import kernel_matrix, smoother_matrix
from ._api.polyfit import PolyFit, polyfit
from ._api.stl import Decomposition, stl
from ._api.surface import fit_nd, lowess_nd
from ._storage.loading import load
from ._storage.results import restore_object

__version__ = "0.2.0"
__all__ = [
    "Decomposition",
    "EventEffect",
    "Fit",
    "PolyFit",
    "compat",
    "event_effect",
    "fit",
    "fit_nd",
    "grouped",
    "kernel_matrix",
    "load",
    "lowess",
    "lowess_nd",
    "polyfit",
    "restore_object",
    "select_frac",
    "smoother_matrix",
    "stl",
]


def __getattr__(name: str) -> object:
    if name != "sklearn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return importlib.import_module(".sklearn", __name__)  # lazy: the import takes a second
