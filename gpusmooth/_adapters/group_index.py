"""The assignment of a long table's rows to groups."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ResultWrapper = Callable[[np.ndarray], object]


def split_by_length(lengths: np.ndarray) -> dict[int, np.ndarray]:
    """Map bucket IDs to the indices of `lengths` that are within a factor of 2 of each other.

    There is only one bucket if padding all `lengths` to the maximum costs little memory.
    """
    max_length = lengths.max(initial=1)
    if len(lengths) * max_length <= max(2 * lengths.sum(), 2**16):
        return {0: np.arange(len(lengths))}
    bucket_ids = np.log2(max_length / lengths).astype(int)
    return {
        bucket: np.flatnonzero(bucket_ids == bucket) for bucket in np.unique(bucket_ids).tolist()
    }


class GroupIndex:
    """The row indices of each group. `codes` holds each row's group ID, or -1 if it has none."""

    def __init__(self, codes: np.ndarray, group_count: int) -> None:
        bin_ids = (codes + 1).astype(np.min_scalar_type(group_count))  # 16 bits get a radix sort
        bin_sizes = np.bincount(bin_ids, minlength=group_count + 1)
        self.sizes, self.starts = bin_sizes[1:], np.cumsum(bin_sizes)[:-1]
        self.row_order = np.argsort(bin_ids, kind="stable")

    def __len__(self) -> int:
        """Return the number of rows, including those without a group."""
        return len(self.row_order)

    def get_first_rows(self) -> np.ndarray:
        """Return the index of each group's first row."""
        return self.row_order[self.starts]

    def get_grouped_rows(self) -> np.ndarray:
        """Return a view of `row_order` without the rows that have no group."""
        return self.row_order[len(self) - self.sizes.sum() :]

    def make_padded_indices(
        self, group_ids: np.ndarray, min_width: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each group's row indices, padded with its last, and the mask of valid entries."""
        sizes = self.sizes[group_ids, None]
        offsets = np.arange(sizes.max(initial=min_width))
        indices = np.minimum(offsets, sizes - 1)
        indices += self.starts[group_ids, None]
        return self.row_order.take(indices), offsets < sizes

    def sort_by_shared_x(self, x: np.ndarray) -> None:
        """Sort each group's rows by `x`, if the first two groups suggest that all share it."""
        if len(self.sizes) < 2 or np.ptp(self.sizes) or np.ma.isMaskedArray(x):
            return
        rows = self.get_grouped_rows().reshape(len(self.sizes), -1)
        first_x, second_x = x[rows[:2]]
        if (first_x != second_x).any() and np.array_equal(np.unique(first_x), np.sort(second_x)):
            rows[...] = np.take_along_axis(rows, np.argsort(x[rows], axis=1), axis=1)

    def has_varying_values(self, values: np.ndarray) -> bool:
        """Return whether `values`, one for each row, vary within any group."""
        first_values = np.repeat(values[self.get_first_rows()], self.sizes)
        return bool(np.any(values[self.get_grouped_rows()] != first_values))


@dataclass
class GroupTargets:
    """Targets that are the rows of a table, each of which belongs to one group."""

    group_index: GroupIndex
    wrapper: ResultWrapper  # wraps an array with one value for each of those rows
    values: Any = None  # the encoded target of each row; None for a surface
