"""Array operations that the array API lacks."""

import contextlib
import math
import sys
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from .torch_internals import is_dynamo_loaded, is_traced_tensor, tensor_to_numpy
from .typing import Array, DType, Namespace

_DTYPE_KIND_NAMES = {"b": "bool", "f": "real floating"} | dict.fromkeys("iu", "integral")
_DTYPE_KIND_NAMES |= dict.fromkeys("mM", "time")


def get_namespace(array: Array) -> Namespace:
    # NumPy needs no compatibility wrapper, whose overhead would dominate a small job.
    return np if isinstance(array, (np.ndarray, np.generic)) else compat.array_namespace(array)


def get_widest_dtype(xp: Namespace, device: object, kind: str) -> DType:
    """Return the 64-bit dtype of `kind` "float" or "int", or 32-bit if `device` lacks it."""
    if xp is np:
        return np.dtype(f"{kind}64")
    dtypes_by_name = xp.__array_namespace_info__().dtypes(device=device)
    return dtypes_by_name.get(f"{kind}64", dtypes_by_name[f"{kind}32"])


def has_dtype_kind(array: Array, *kinds: str) -> bool:
    """Return `isdtype` of `array` for `kinds`. "time" matches datetime64 and timedelta64."""
    if isinstance(dtype := array.dtype, np.dtype) and dtype.isbuiltin != 2:  # not JAX's bfloat16
        return _DTYPE_KIND_NAMES.get(dtype.kind) in kinds
    return bool(get_namespace(array).isdtype(array.dtype, tuple(k for k in kinds if k != "time")))


def may_be_dynamo_traced(value: object) -> bool:
    """Return whether `value` is a PyTorch tensor that `torch.compile` may be tracing."""
    return is_dynamo_loaded() and isinstance(value, sys.modules["torch"].Tensor)


def any_true(mask: Array, if_traced: bool = True) -> bool:
    """Return whether `mask` has a true entry, or `if_traced` if it is traced without values."""
    if isinstance(mask, (np.ndarray, np.generic)):
        return bool(mask if mask.size == 1 else np.count_nonzero(mask))
    if compat.is_torch_array(mask) and is_traced_tensor(mask):
        return if_traced
    try:
        return bool(get_namespace(mask).any(mask))
    except TypeError:
        return if_traced


def is_traced(array: Array) -> bool:
    """Return whether JAX or PyTorch is tracing `array`, so that its values are unknown."""
    if isinstance(array, np.ndarray):
        return False
    if compat.is_torch_array(array):
        return is_traced_tensor(array)
    # `any_true` of an empty slice is False, unless the slice is traced.
    return compat.is_jax_array(array) and any_true(array[..., None][..., :0] != 0)


def to_host(array: Any) -> np.ndarray:
    """Return `array`, from any library or device, as a NumPy array."""
    if isinstance(array, np.ndarray):
        return array
    if compat.is_cupy_array(array):
        return array.get()
    if compat.is_torch_array(array):
        return tensor_to_numpy(array)
    if compat.is_jax_array(array) or compat.is_dask_array(array):
        return np.asarray(array)
    return np.from_dlpack(array, device="cpu")


def use_device_of(array: Array) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the GPU that holds `array` is CuPy's current device."""
    return compat.device(array) if compat.is_cupy_array(array) else contextlib.nullcontext()


def copy_array(array: Any) -> Array:
    """Return an independent copy of `array` that keeps its mask and its autograd history."""
    if compat.is_torch_array(array):
        return array.clone()
    if isinstance(array, np.ndarray):
        return array.copy(order="K")
    if compat.is_dask_array(array):
        return array.copy()
    with use_device_of(array):
        xp = get_namespace(array)
        return array if compat.is_lazy_array(array) else xp.asarray(array, copy=True)


def supports_autograd(array: Array) -> bool:
    """Return whether `array` has autograd, where an unused inf or NaN still reaches gradients."""
    return compat.is_torch_array(array) or compat.is_jax_array(array)


def apply_nan_safe(function: Callable[[Array], Array], array: Array) -> Array:
    """Apply an elementwise `function`, so that NaN in `array` reach no other operand's gradient."""
    if not supports_autograd(array):
        return function(array)
    xp = get_namespace(array)
    nan_mask = xp.isnan(array)
    return xp.where(nan_mask, math.nan, function(xp.where(nan_mask, 1.0, array)))


def sqrt_grad_safe(array: Array) -> Array:
    """Return the square root, with a gradient of 0 where `array` is 0 or NaN."""
    xp = get_namespace(array)
    if not supports_autograd(array):
        return xp.sqrt(array)
    is_zero, is_positive = array == 0.0, array > 0.0
    roots = xp.sqrt(xp.where(is_positive, array, 1.0))
    return xp.where(is_zero, 0.0, xp.where(is_positive, roots, math.nan))


def move_axis(array: Array, source: int, destination: int) -> Array:
    """Replace `moveaxis`, which PyTorch does not support under `vmap`."""
    source, destination = source % array.ndim, destination % array.ndim
    if source == destination:
        return array
    order = [axis for axis in range(array.ndim) if axis != source]
    order.insert(destination, source)
    return get_namespace(array).permute_dims(array, tuple(order))


def take_rows(xp: Namespace, array: Array, indices: Array) -> Array:
    """Return `array[b, index[b, j]]`, (B, M), for `array` (B or 1, N) and `index` (B or 1, M)."""
    if indices.shape[0] == 1:
        if isinstance(array, np.ndarray):  # the method avoids the overhead of `np.take`
            return array.take(np.asarray(indices)[0], axis=1)
        return xp.take(array, indices[0, :], axis=1)
    if array.shape[0] > 1:  # a flat `take` is several times faster than `take_along_axis`
        size, width = math.prod(array.shape), array.shape[1]
        indices = indices + xp.arange(0, size, width, device=compat.device(indices))[:, None]
    return xp.reshape(xp.take(xp.reshape(array, (-1,)), xp.reshape(indices, (-1,))), indices.shape)


def batched_matvec(matrix: Array, values: Array) -> Array:
    """Return `matrix`, (B or 1, M, N), times `values`, (B, N), as (B, M)."""
    if matrix.shape[0] == 1:
        return values @ matrix[0, ...].mT
    return (matrix @ values[:, :, None])[:, :, 0]


def row_dot(a: Array, b: Array) -> Array:
    """Return Σ a·b along each row, (B, 1), for (B or 1, N) arrays."""
    xp = get_namespace(a)
    return xp.vecdot(a, b)[:, None] if xp is np else xp.sum(a * b, axis=1, keepdims=True)


def invert_permutation(xp: Namespace, order: Array) -> Array:
    """Return the inverse of the permutation in each row of `order`, (B, N)."""
    if not (xp is np or compat.is_cupy_array(order)):
        return xp.argsort(order, axis=1)
    row_count, width = order.shape
    inverse_order = xp.empty((row_count * width,), dtype=order.dtype)
    inverse_order[order + xp.arange(0, row_count * width, width)[:, None]] = xp.arange(width)
    return xp.reshape(inverse_order, order.shape)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def safe_divide(numerator: Array | float, denominator: Array) -> Array:
    """Return the quotient, or `numerator` itself where `denominator` is not positive."""
    return numerator / get_namespace(denominator).where(denominator > 0.0, denominator, 1.0)
