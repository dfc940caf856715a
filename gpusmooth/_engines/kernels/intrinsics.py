"""Declarations of the lane operations that kernels use. Each device implements them.

A kernel processes LANES consecutive points at a time. On the CPU a `Lanes` value is one SIMD
vector; on a GPU it is one scalar in each of LANES threads.
"""

from typing import Annotated, Any

from ..formulas.local_fit import Lanes, Mask

LANES = 8
WORKSPACE_SIZE = 1024

Row = Any  # one row of an array

# The types of a kernel's array parameters, which `signature` reads. All arrays are 2-D and
# C-contiguous, and one with a single row serves every series. "value_dtype" is float64, or float32
# where a GPU computes in single precision.
Reals = Annotated[Row, "value_dtype", "in"]
Integers = Annotated[Row, "int64", "in"]
Flags = Annotated[Row, "bool", "in"]
Indices = Annotated[Row, "int32", "in"]
OutReals = Annotated[Row, "value_dtype", "out"]
OutIntegers = Annotated[Row, "int64", "out"]
OutIndices = Annotated[Row, "int32", "out"]


def where(mask: Mask, if_true: Lanes, if_false: Lanes) -> Lanes:
    """Return `if_true` in the lanes set in `mask`, and `if_false` in the others."""


def minimum(a: Lanes, b: Lanes) -> Lanes:
    """Return the minimum of `a` and `b` in each lane. Neither may be NaN."""


def maximum(a: Lanes, b: Lanes) -> Lanes:
    """Return the maximum of `a` and `b` in each lane. Neither may be NaN."""


def exp(a: Lanes) -> Lanes:
    """Return the exponential of `a`, which must be between -41 and 0."""


def splat(value: float) -> Lanes:
    """Broadcast `value` to all lanes."""


def reduce_sum(a: Lanes) -> Lanes:
    """Return the sum over the lanes, as a scalar."""


def reduce_min(a: Lanes) -> Lanes:
    """Return the minimum over the lanes, as a scalar."""


def reduce_max(a: Lanes) -> Lanes:
    """Return the maximum over the lanes, as a scalar."""


def count_true(mask: Mask) -> Lanes:
    """Return the number of lanes set in `mask`, as a scalar integer."""


def allocate_workspace() -> Row:
    """Return WORKSPACE_SIZE floats on the CPU's stack, valid until the calling kernel returns."""


def get_row(array: Row, b: int) -> Row:
    """Return row `b` of `array`, or its only row."""


def load(row: Row, start: int, stop: int, fill_value: float) -> Lanes:
    """Return `row[start + lane]`, or `fill_value` where that index is at least `stop`."""


def store(row: Row, start: int, stop: int, value: Lanes) -> None:
    """Write `value` to `row[start + lane]` where that index is below `stop`."""


def load_packed(row: Row, start: int, mask: Mask, fill_value: float) -> Lanes:
    """Load consecutive values from `start` into the lanes of `mask`, and `fill_value` elsewhere."""


def store_packed(row: Row, start: int, mask: Mask, value: Lanes) -> None:
    """Write the lanes of `value` that are set in `mask` consecutively, from index `start`."""
