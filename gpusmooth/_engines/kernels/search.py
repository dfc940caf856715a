"""Binary searches in a sorted row of x."""

from math import inf

from ..formulas.local_fit import Lanes, Mask, should_advance_window
from .intrinsics import Row


def is_before(x: Lanes, value: float, is_inclusive: bool) -> Mask:
    if is_inclusive:
        return x <= value
    return x < value


def bisect_row(x: Row, low: int, high: int, origin: float, value: float, is_inclusive: bool) -> int:
    """Return the first index in low..high at which `is_before(x - origin, value)` is false."""
    while low < high:
        middle = (low + high) >> 1
        if is_before(x[middle] - origin, value, is_inclusive):
            low = middle + 1
        else:
            high = middle
    return low


def find_window_start(x: Row, n: int, k: int, target: float) -> int:
    """Return the index of the first of the k points nearest to `target`, among n points."""
    low, high = 0, n - k
    while low < high:
        middle = (low + high) >> 1
        if should_advance_window(target, x[middle], x[middle + k]):
            low = middle + 1
        else:
            high = middle
    return low


def compute_neighbor_distances(x: Row, n: int, index: int, target: float) -> tuple[float, float]:
    """Return the distances from `target` to points `index - 1` and `index`, or inf if absent."""
    left_distance, right_distance = inf, inf
    if index > 0:
        left_distance = target - x[index - 1]
    if index < n:
        right_distance = x[index] - target
    return left_distance, right_distance
