"""Every use of PyTorch's private API. Importing this module does not import PyTorch."""

import sys
from collections.abc import Sequence

import numpy as np

from .typing import Operand


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_traced_tensor(tensor: Operand) -> bool:
    """Return whether `tensor` is batched by `vmap`, or is a compiler's fake tensor."""
    from torch._C import _functorch
    from torch._subclasses.fake_tensor import is_fake

    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            return True
        tensor = _functorch.get_unwrapped(tensor)
    return is_fake(tensor)


def is_dispatch_mode_active() -> bool:
    """Return whether a tracer is recording PyTorch operators."""
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode

    return is_in_torch_dispatch_mode()


def needs_native_operators(tensors: Sequence[Operand]) -> bool:
    """Return whether a transform is active that a custom autograd function cannot serve.

    These are forward mode, where a custom rule gives zeros when nested, and the legacy `vmap`
    behind `is_grads_batched`, which accepts no custom rule.
    """
    torch = sys.modules["torch"]
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))


def tensor_to_numpy(tensor: Operand) -> np.ndarray:
    tensor = tensor.detach().cpu()
    tensor = tensor.float() if "bfloat" in str(tensor.dtype) else tensor
    with sys.modules["torch"]._C._DisableFuncTorch():  # `torch.func.grad` hides the storage
        return tensor.numpy()
