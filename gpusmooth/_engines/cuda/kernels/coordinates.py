"""Access to x in a pass: as float64, or as float32 pairs from `search.split_float_float_kernel`.

The difference of two pairs has float32's relative accuracy, however far both lie from the origin.
"""

from ...formulas.local_fit import Lanes
from ...kernels.intrinsics import Row

USE_FLOAT32 = False  # set by `bind`


def load_coordinate(x_row: Row, j: int) -> Lanes:
    """Return the x of point `j`: a float64, or a float32 pair (high, low) whose sum is x."""
    if USE_FLOAT32:
        coordinate = x_row[2 * j], x_row[2 * j + 1]
    else:
        coordinate = x_row[j]
    return coordinate


def subtract_coordinates(coordinate: Lanes, origin: Lanes) -> float:
    if USE_FLOAT32:
        (x_high, x_low), (origin_high, origin_low) = coordinate, origin
        difference = (x_high - origin_high) + (x_low - origin_low)
    else:
        difference = coordinate - origin
    return difference


def compute_offset(x_row: Row, j: int, target: Lanes) -> float:
    """Return the x of point `j` minus `target`. This overrides `direct.compute_offset`."""
    return subtract_coordinates(load_coordinate(x_row, j), target)
