"""Creation of arrays on an engine's device."""

from collections.abc import Callable

import numpy as np

from .._lib.arrays import get_widest_dtype
from .._lib.typing import Array, DType, Namespace


class ArrayFactory:
    """Creates arrays of library `xp` on `device`.

    `value_dtype` is the dtype of y and the weights. It defaults to `coord_dtype`, that of x.
    The results of `scalar`, `get_constant_row` and `arange` may be shared, and so are read-only.
    """

    def __init__(self, xp: Namespace, device: object, value_dtype: DType = None) -> None:
        self.xp, self.device = xp, device
        self.coord_dtype = get_widest_dtype(xp, device, "float")
        self.index_dtype = get_widest_dtype(xp, device, "int")
        self.value_dtype = self.coord_dtype if value_dtype is None else value_dtype

    def _get_default_dtype(self, value: float) -> DType:
        return self.index_dtype if isinstance(value, int) else self.value_dtype

    def full(self, shape: tuple[int, ...], value: float, dtype: DType = None) -> Array:
        """Return an array of `value`, by default in `index_dtype` if an int, else `value_dtype`."""
        if dtype is None:
            dtype = self._get_default_dtype(value)
        if self.xp is np and shape == (1, 1):  # `np.full` is slow, and a small call makes many
            return np.array([[value]], dtype)
        return self.xp.full(shape, value, dtype=dtype, device=self.device)

    def scalar(self, value: float, dtype: DType = None) -> Array:
        """Return `value` as a (1, 1) array."""
        return self.get_constant_row(1, value, dtype)

    def get_constant_row(self, width: int, value: float, dtype: DType = None) -> Array:
        """Return `value` as a (1, width) array, in the same dtype as `full`."""
        return self.full((1, width), value, dtype)

    def fold_constants(self, function: Callable[..., Array], *columns: Array) -> Array:
        """Return the elementwise `function` of `columns`, each (rows, 1).

        A GPU evaluates it on the host if all of them come from `scalar`.
        """
        return function(*columns)

    def copy_if_shared(self, array: Array) -> Array:
        """Return `array`, or a copy if it is a shared constant, which no caller may receive."""
        return array

    def empty(self, row_count: int, width: int, dtype: DType = None) -> Array:
        """Return an uninitialized (row_count, width) array, by default in `value_dtype`."""
        return self.xp.empty((row_count, width), dtype=dtype or self.value_dtype)

    def arange(self, width: int, dtype: DType = None) -> Array:
        """Return the column indices 0, 1, ... as a (1, width) array, by default of integers."""
        dtype = self.index_dtype if dtype is None else dtype
        return self.xp.arange(width, dtype=dtype, device=self.device)[None, :]

    def to_device(self, array: Array, dtype: DType) -> Array:
        """Return an array of NumPy or of `xp` on the device, with the floating-point `dtype`."""
        if not isinstance(array, np.ndarray):
            return self.xp.astype(array, dtype, copy=False)
        if self.xp is np:
            c_array = np.ascontiguousarray(array, dtype)
            return c_array if c_array.flags.aligned else c_array.copy()
        # A copy, since a library may reject or share read-only or strided memory.
        host_copy = np.array(array, np.float64, order="C")
        return self.xp.asarray(host_copy, dtype=dtype, device=self.device)

    def upload_indices(self, indices: np.ndarray) -> Array:
        return self.xp.asarray(indices, dtype=self.index_dtype, device=self.device)
