"""Detect an ambiguous default x: stale row labels, or row indices beside a date column."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from .._inputs.calendars import has_one_row_per_step
from .._inputs.grid import SortedX
from .._inputs.objects import format_value

# Properties of x. Every result depends on "spacing", and one with `at` on all but "grid".
# "scale" is the size of a step, and "grid" the regular grid, with gaps, that the values lie on.
XProperty = Literal["spacing", "direction", "scale", "grid"]
MIN_RUN_LENGTH = 12  # equal label steps that imply a grid; random row removal gives fewer


class XAmbiguity(NamedTuple):
    """The properties in which two interpretations of x differ, and the error message."""

    properties: frozenset[XProperty]
    message: str


class RowSequence(NamedTuple):
    """The rows of a table in their order within each group, one group after another."""

    rows: np.ndarray
    groups: np.ndarray  # the group of each item of `rows`
    format_group: Callable[[int], str]  # returns a phrase such as " in group 'a'"

    @classmethod
    def from_length(cls, length: int) -> "RowSequence":
        """Return the sequence of a single group of `length` rows."""
        return cls(np.arange(length), np.zeros(length, int), lambda _: "")

    def find_adjacent_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the earlier row, the later row and the group of each consecutive pair."""
        is_pair = self.groups[1:] == self.groups[:-1]
        return self.rows[:-1][is_pair], self.rows[1:][is_pair], self.groups[1:][is_pair]


def _find_interleaved_pairs(
    labels: np.ndarray, earlier_rows: np.ndarray, later_rows: np.ndarray
) -> np.ndarray:
    """Return a mask of the pairs of rows whose `labels` enclose another row's label."""
    sorted_labels = np.sort(labels)
    if (sorted_labels[1:] == sorted_labels[:-1]).any():  # the labels restart in each group
        return np.zeros(len(earlier_rows), bool)
    ranks = np.searchsorted(sorted_labels, labels)
    return np.asarray(ranks[later_rows] - ranks[earlier_rows] > 1)


def _find_long_runs(steps: np.ndarray) -> np.ndarray:
    """Return a mask of the `steps` that start a run of `MIN_RUN_LENGTH` equal steps above 1."""
    run_starts = np.flatnonzero(np.diff(steps, prepend=0))
    is_long_run_start = np.zeros(len(steps), bool)
    is_long_run_start[run_starts] = np.diff(run_starts, append=len(steps)) >= MIN_RUN_LENGTH
    return is_long_run_start & (steps > 1)


def compare_row_labels(labels: np.ndarray, sequence: RowSequence) -> XAmbiguity | None:
    """Return how `labels`, an unnamed integer index, and the row order differ as x, or None.

    Increasing labels, as after `dropna`, are accepted as x. Reordered or interleaved ones are
    stale: they only record the row numbers from before a sort or a grouping.
    """
    earlier_rows, later_rows, groups = sequence.find_adjacent_rows()
    steps = labels[later_rows].astype(np.int64) - labels[earlier_rows].astype(np.int64)
    if (steps == 1).all():
        return None
    is_uneven = np.isin(groups, groups[1:][(np.diff(steps) != 0) & (np.diff(groups) == 0)])
    is_stale = (steps < 0) | (not steps.any())
    if len(steps) < len(labels) - 1:
        is_stale |= _find_interleaved_pairs(labels, earlier_rows, later_rows)
    conflict_masks: dict[XProperty, np.ndarray] = {
        "spacing": is_stale & (is_uneven | (steps == 0)),
        "grid": is_uneven & _find_long_runs(steps),
        "direction": steps < 0,
        "scale": is_stale & (abs(steps) != 1),
    }
    properties = [name for name, mask in conflict_masks.items() if mask.any()]
    if not properties:
        return None
    i = int(conflict_masks[properties[0]].argmax())
    return XAmbiguity(
        frozenset(properties),
        f"x is ambiguous: y's unnamed integer index goes from {labels[earlier_rows[i]]} to "
        f"{labels[later_rows[i]]}{sequence.format_group(int(groups[i]))}, as row labels do after "
        "sorting, filtering or grouping. Pass the time column as x, or x=False to count the rows "
        "in their order, or the index itself as x if its labels are the positions.",
    )


def compare_date_column(
    name: object, dates: np.ndarray, sequence: RowSequence, to_local: Callable[..., np.ndarray]
) -> XAmbiguity | None:
    """Return how the `dates` of the column `name` and the row order differ as x, or None.

    No date in `sequence` is NaT. `to_local` converts dates to their time zone or calendar.
    """
    earlier_rows, later_rows, groups = sequence.find_adjacent_rows()
    steps = (dates[later_rows] - dates[earlier_rows]).astype(np.int64)
    is_uneven = steps == 0
    is_uneven[1:] |= (np.diff(steps) != 0) & (np.diff(groups) == 0)

    def make_ambiguity(x_property: XProperty, i: int) -> XAmbiguity:
        start_date, end_date = map(format_value, to_local(dates[[earlier_rows[i], later_rows[i]]]))
        return XAmbiguity(
            frozenset([x_property]),
            f"x is ambiguous: the table's column {name!r} goes from {start_date} to {end_date} in "
            f"one row{sequence.format_group(int(groups[i]))}. Pass x={name!r} to use those dates, "
            "or x=False to count the rows in their order.",
        )

    checked_dates = set()
    for group in np.unique(groups[is_uneven]).tolist():
        start, stop = np.searchsorted(groups, [group, group + 1])
        group_dates = dates[np.append(earlier_rows[start], later_rows[start:stop])]
        if group_dates.tobytes() in checked_dates:
            continue
        checked_dates.add(group_dates.tobytes())
        group_steps = steps[start:stop] * (1 if group_dates[-1] >= group_dates[0] else -1)
        if group_steps.min() <= 0:
            return make_ambiguity("spacing", start + int(np.argmax(group_steps <= 0)))
        group_dates = np.sort(group_dates)
        if not has_one_row_per_step(SortedX(group_dates, partial(to_local, group_dates))):
            deviations = abs(group_steps - np.median(group_steps))
            offset = int(np.argmax(deviations >= 0.5 * deviations.max()))
            return make_ambiguity("spacing", start + offset)
    return make_ambiguity("direction", int(np.argmax(steps < 0))) if (steps < 0).any() else None
