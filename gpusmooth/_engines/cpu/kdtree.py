"""The spatial index of a surface: points in k-d tree order, and bounding boxes of their ranges.

Any order gives the same windows. A good order makes the boxes small, so a window intersects few.
"""

import functools
from math import inf
from typing import Any, NamedTuple

import numpy as np

from ..._lib.arrays import ceil_div
from ..._lib.threads import CancellationToken
from ..._lib.typing import Array
from .. import tuning
from ..kernels.intrinsics import LANES

MAX_KDTREE_POINTS = 2**18  # larger sets are split first, because Ctrl-C cannot interrupt `KDTree`
MAX_COORDINATE = 1e100  # fill values are clipped to this, so that differences cannot overflow


def _compute_kdtree_order(x: np.ndarray, cancellation: CancellationToken) -> np.ndarray:
    """Return the indices of the points `x`, (d, N), in the order of a k-d tree's leaves."""
    from scipy.spatial import KDTree

    cancellation.raise_if_cancelled()
    if (point_count := x.shape[1]) <= MAX_KDTREE_POINTS:
        return KDTree(x.T, leafsize=LANES // 2).indices
    order = np.argpartition(x[np.argmax(np.ptp(x, axis=1))], point_count // 2)
    halves = np.split(order, [point_count // 2])
    half_orders = [half[_compute_kdtree_order(x[:, half], cancellation)] for half in halves]
    return np.concatenate(half_orders)


def _compute_row_order(x: Any, is_normalized: bool, cancellation: CancellationToken) -> np.ndarray:
    """Return the spatial order of one row's points `x`, (d, N).

    If `is_normalized`, each predictor is first divided by an estimate of its interdecile range.
    """
    x = np.clip(np.where(np.isfinite(x), x, np.nan), -MAX_COORDINATE, MAX_COORDINATE)
    sample = np.sort(x[:, :: max(1, x.shape[1] // 1000) | 1], axis=1)  # NaN sorts last
    finite_counts = np.count_nonzero(sample == sample, axis=1, keepdims=True)
    quantile_ranks = (finite_counts - 1) * np.array([0, 1, 9, 10]) // 10
    min_x, q10, q90, max_x = np.take_along_axis(sample, quantile_ranks, axis=1).T[:, :, None]
    scales = np.where(q90 > q10, q90 - q10, np.where(max_x > min_x, max_x - min_x, 1.0))
    x = (x - q10) / (scales if is_normalized else 1.0)
    x = np.nan_to_num(x, copy=False, posinf=MAX_COORDINATE, neginf=-MAX_COORDINATE)
    try:
        return _compute_kdtree_order(x, cancellation)
    except ImportError:  # without SciPy, sort along one predictor
        return np.argsort(x[0 if is_normalized else np.argmax(scales)], kind="stable")


def compute_spatial_order(
    columns: list[Array], is_normalized: bool, cancellation: CancellationToken
) -> Array:
    """Return a permutation of each row's points, (rows, N), that keeps nearby points together."""
    width = columns[0].shape[1]
    if width < tuning.MIN_POINTS_FOR_KDTREE:
        return np.arange(width)[None, :]
    rows = np.stack(np.broadcast_arrays(*map(np.asarray, columns)), axis=1)
    return np.stack([_compute_row_order(x, is_normalized, cancellation) for x in rows])


def _pad_level(level: np.ndarray, width: int) -> np.ndarray:
    """Pad the last axis of `level`, the boxes at one depth of a `BoxTree`, to `width` with inf."""
    padding = np.full((*level.shape[:2], width - level.shape[2]), inf)
    return np.concatenate([level, padding], axis=2)


def _compute_parent_level(level: np.ndarray) -> np.ndarray:
    """Return the minimum of every LANES consecutive entries along the last axis of `level`."""
    level = _pad_level(level, ceil_div(level.shape[2], LANES) * LANES)
    return functools.reduce(np.minimum, (level[:, :, i::LANES] for i in range(LANES)))


class BoxTree(NamedTuple):
    """A tree with root 0, in which the children of node i are the LANES nodes from LANES × i + 1.

    Each leaf holds LANES consecutive points. A box is the minimum of x for each predictor, followed
    by the minimum of -x for each. An empty box is all inf.
    """

    x: np.ndarray  # (rows, d, N): the observed points, padded with inf
    boxes: np.ndarray  # (rows, 2 × d, nodes)
    first_leaf: int

    @classmethod
    def from_points(cls, x: np.ndarray, point_counts: Array) -> "BoxTree":
        observed_mask = np.arange(x.shape[2]) < np.asarray(point_counts)[:, :, None]
        x, negated_x = np.where(observed_mask, x, inf), np.where(observed_mask, -x, inf)
        levels = [np.concatenate([*map(_compute_parent_level, (x, negated_x))], axis=1)]
        while len(levels) == 1 or levels[0].shape[2] > 1:
            levels.insert(0, _compute_parent_level(levels[0]))
        widths = [LANES**depth for depth in range(len(levels) - 1)] + [LANES * levels[-2].shape[2]]
        return cls(x, np.concatenate([*map(_pad_level, levels, widths)], axis=2), sum(widths[:-1]))

    @property
    def predictor_ranges(self) -> np.ndarray:
        """The range of each predictor, (rows, d), or -inf in a row with no points."""
        return -np.sum(self.boxes[:, :, 0].reshape(len(self.x), 2, -1), axis=1)
