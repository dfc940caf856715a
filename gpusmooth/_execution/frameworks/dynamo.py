"""Calling a public function on a PyTorch tensor while TorchDynamo may be tracing.

Dynamo cannot trace the argument checks, so the call becomes one node of its graph. The compiler's
later stages run that node on fake tensors, and record the custom operator in it.
"""

import importlib
from collections.abc import Callable

import numpy as np
import torch

from ..._lib.typing import Operand
from .torch import can_view

TRACEABLE_FUNCTION_NAMES = ("lowess", "lowess_nd", "select_frac")
_TRACEABLE_TYPES = (torch.Tensor, np.ndarray, int, float, str, list, tuple, type(None))

_can_view = torch.compiler.assume_constant_result(can_view)


@torch.compiler.allow_in_graph
def _call_in_graph(module: str, name: str, y: torch.Tensor, **keywords: object) -> object:
    """Call the public function `name` of `module`, undecorated, as one node of Dynamo's graph."""
    return getattr(importlib.import_module(module), name).__wrapped__(y, **keywords)


@torch.compiler.disable
def _call_outside_graph(
    function: Callable[..., Operand], y: torch.Tensor, **keywords: object
) -> Operand:
    return function(y, **keywords)


def call_under_dynamo(
    function: Callable[..., Operand], y: Operand, keywords: dict[str, object]
) -> Operand:
    """Call `function` as one node of Dynamo's graph if possible, and else with a graph break."""
    if (
        torch.compiler.is_dynamo_compiling()
        and function.__name__ in TRACEABLE_FUNCTION_NAMES
        and keywords.get("engine") != "matrix"
        and _can_view(y.device.type)
        and all(isinstance(value, _TRACEABLE_TYPES) for value in keywords.values())
    ):
        arrays = {name: v for name, v in keywords.items() if isinstance(v, np.ndarray)}
        keywords = keywords | {k: torch.as_tensor(v, device=y.device) for k, v in arrays.items()}
        return _call_in_graph(function.__module__, function.__name__, y, **keywords)
    return _call_outside_graph(function, y, **keywords)
