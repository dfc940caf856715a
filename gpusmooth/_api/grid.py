"""Map each series of a call to its own regular grid, as `stl` and seasonal events require.

A slot is an index into the grid: a point's number of steps from the start of its series.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from .._adapters import get_adapter_class, unwrap_values
from .._inputs.calendars import SeriesGrid, find_series_grid
from .._inputs.grid import MIN_POINTS_FOR_STEP, GridError, SortedX, invert_slots
from .._inputs.objects import format_value
from .._inputs.times import Period
from .._lib.arrays import to_host
from .._stats.prepare.grid import GRID_INPUTS, GridFlags
from .call import LabeledBatch, ParsedCall
from .docstrings import Data

if TYPE_CHECKING:
    from .._adapters.groups import GroupBucket

Periods = tuple[int, ...]  # the length of each cycle, in steps of the grid


class GridBatch(NamedTuple):
    """A batch whose series have the same periods."""

    part: LabeledBatch
    flags: GridFlags
    periods: Periods
    grid_length: int  # of its longest series


class _GridFinder:
    """Finds the grid of each distinct row of a part's x. Its arrays have shape (rows, N)."""

    def __init__(self, part: LabeledBatch, periods: Sequence[Period]) -> None:
        self.part, self.periods = part, periods
        batch, valid_mask = part.batch, part.adapter.valid_mask
        raw_x = to_host(batch.arrays.x[0]) if batch.arrays.x else np.arange(batch.y.shape[-1])
        x = np.asarray(raw_x)
        valid_x_mask = ~np.ma.getmaskarray(raw_x) & np.isfinite(x)
        if valid_mask is not None and not valid_mask.all():
            x, valid_x_mask = np.broadcast_arrays(x, valid_x_mask & valid_mask)
        self.batch_shape = (1,) * (batch.y.ndim - x.ndim) + x.shape[:-1]
        shape = (int(np.prod(self.batch_shape)), x.shape[-1])
        self.x, self.valid_x_mask = x.reshape(shape), valid_x_mask.reshape(shape)
        self.point_to_grid = np.full(shape, -1)  # each point's slot, or -1 if it has none
        self.row_periods: list[Periods | None] = [None] * len(self.x)  # None without a grid
        self.short_series_error: ValueError | None = None  # the first error of a short series

    @functools.cached_property
    def local_times(self) -> np.ndarray:
        return self.part.adapter.x_encoding.to_local_times(self.x)

    def _count_observed(self) -> np.ndarray:
        """Return an upper bound on the number of observed points for each row of x."""
        y, is_grouped = self.part.batch.y, self.part.adapter.valid_mask is not None
        if not isinstance(y, np.ndarray) or (len(self.x) == 1 and not is_grouped):
            return np.count_nonzero(self.valid_x_mask, axis=1)
        counts = np.count_nonzero(np.ma.filled(np.isfinite(y), False), axis=-1)
        shared_axes = tuple(i for i, size in enumerate(self.batch_shape) if size == 1)
        return np.ravel(counts.max(axis=shared_axes, initial=0))

    def format_title(self, row: int) -> str:
        """Return the label of the series that `row` of x belongs to, for error messages."""
        index = tuple(map(int, np.unravel_index(row, self.batch_shape)))
        return self.part.adapter.format_title(index)

    def _make_error(self, error: GridError, row: int, columns: np.ndarray) -> ValueError:
        """Fill in the placeholders of `error`. `columns` sorts the valid x of `row`."""
        adapter, location = self.part.adapter, ""
        if adapter.valid_mask is not None:
            bucket = cast("GroupBucket", adapter)
            location = bucket.parent.format_group(bucket.group_ids[row])
        elif len(self.x) > 1:
            location = f" in {self.format_title(row)}"
        x_text = format_value(self.local_times[row, columns[error.index]])
        return ValueError(str(error).replace("{value}", x_text).replace("{series}", location))

    def _find_grid(self, row: int, columns: np.ndarray, sorted_values: np.ndarray) -> SeriesGrid:
        """Return the grid of `sorted_values`, which is `self.x[row, columns]`."""
        if (is_repeated := sorted_values[1:] == sorted_values[:-1]).any():
            raise _RepeatedValueError(
                "x repeats {value}{series}, and a season needs one row for each step. Average "
                "the repeats, or group a long table by all of its keys.",
                int(is_repeated.argmax()),
            )
        sorted_x = SortedX(sorted_values, lambda: self.local_times[row, columns])
        return find_series_grid(sorted_x, self.periods)

    def find_grids(self) -> None:
        """Fill in `point_to_grid` and `row_periods`, or raise if a row of x fits no grid."""
        period_sizes = [period.size for period in self.periods if period.unit == "steps"]
        # A series with fewer points that fits no grid gives NaN instead of an error.
        min_count = min([MIN_POINTS_FOR_STEP, *period_sizes])
        grid_cache: dict[bytes, SeriesGrid] = {}
        for row, observed_count in enumerate(self._count_observed().tolist()):
            columns = np.flatnonzero(self.valid_x_mask[row])
            if len(columns) < 2 or not observed_count:
                self.point_to_grid[row, columns[:1]] = 0
                continue
            columns = columns[np.argsort(self.x[row, columns], kind="stable")]
            sorted_values = self.x[row, columns]
            if (key := sorted_values.tobytes()) not in grid_cache:
                try:
                    grid_cache[key] = self._find_grid(row, columns, sorted_values)
                except GridError as error:
                    if observed_count < 2:
                        continue
                    if observed_count >= min_count or isinstance(error, _RepeatedValueError):
                        raise self._make_error(error, row, columns) from None
                    if self.short_series_error is None:
                        self.short_series_error = self._make_error(error, row, columns)
                    continue
            self.point_to_grid[row, columns], self.row_periods[row] = grid_cache[key]

    def clear_short_row_periods(self, default_periods: Periods) -> None:
        """Clear the periods of each row that is shorter than all of them and `default_periods`."""
        for row, periods in enumerate(self.row_periods):
            if not periods or periods == default_periods:
                continue
            if self.point_to_grid[row].max() + 1 < min(periods + default_periods):
                self.row_periods[row] = None


class _RepeatedValueError(GridError):
    """x has a duplicate value. Unlike other grid errors, it is raised for short series too."""


def _attach_grid_mapping(
    part: LabeledBatch, slots: np.ndarray, batch_shape: tuple[int, ...], periods: Periods
) -> GridBatch:
    """Add the `GRID_INPUTS` to the batch, unless `slots`, (rows, N), fills the grid in order."""
    batch = part.batch
    if not slots.size or (slots == np.arange(slots.shape[1])).all():
        return GridBatch(part, GridFlags(), periods, slots.shape[1])
    if (slots == slots[0]).all():
        slots, batch_shape = slots[:1], (1,) * len(batch_shape)
    point_indices = invert_slots(slots)
    mappings = (array.reshape(*batch_shape, -1) for array in (slots, point_indices))
    flags = GridFlags(True, bool((point_indices < 0).any()), bool(np.ptp(slots.max(axis=1))))
    inputs = {**batch.arrays.inputs, **dict(zip(GRID_INPUTS, mappings, strict=True))}
    part = part.with_batch(batch.replace_arrays(inputs=inputs))
    return GridBatch(part, flags, periods, point_indices.shape[1])


def _select_groups(part: LabeledBatch, rows: np.ndarray, subset_key: int) -> LabeledBatch:
    """Return the groups at `rows` of `part`. `subset_key` distinguishes it from other subsets."""
    arrays = part.batch.arrays.map(lambda array: array if len(array) == 1 else array[rows])
    adapter = cast("GroupBucket", part.adapter).select_groups(rows, subset_key)
    return LabeledBatch(part.batch.with_arrays(arrays), adapter)


def _split_by_periods(finder: _GridFinder, default_periods: Periods) -> Iterator[GridBatch]:
    """Yield a batch for each set of periods, and for groups each range of grid lengths."""
    from .._adapters.group_index import split_by_length

    part, slots = finder.part, finder.point_to_grid
    row_periods = [periods or default_periods for periods in finder.row_periods]
    unique_periods = list(dict.fromkeys(row_periods)) or [default_periods]
    subsets = []
    if part.adapter.valid_mask is not None and len(slots) > 1:
        lengths = slots.max(axis=1, initial=0) + 1
        for periods in unique_periods:
            rows = np.flatnonzero([candidate == periods for candidate in row_periods])
            subsets += [(rows[i], periods) for i in split_by_length(lengths[rows]).values()]
    elif len(unique_periods) > 1:
        first, second = (
            f"{periods[0]} steps in {finder.format_title(row_periods.index(periods))}"
            for periods in unique_periods[:2]
        )
        raise ValueError(
            f"x has different steps, so a cycle has {first} and {second}. Pass those series "
            "in separate calls, or as groups of a long table."
        )
    if len(subsets) < 2:
        yield _attach_grid_mapping(part, slots, finder.batch_shape, unique_periods[0])
        return
    for subset_key, (rows, periods) in enumerate(subsets):
        subset = _select_groups(part, rows, subset_key)
        yield _attach_grid_mapping(subset, slots[rows], (len(rows),), periods)


def split_by_grid(call: ParsedCall, name: str, raw_periods: Sequence[Data]) -> list[GridBatch]:
    """Return the call's series on their grids. With no `raw_periods`, infer the period from x."""

    def unwrap_value(value: object) -> object:
        if (adapter_class := get_adapter_class(value)).accepts_lists:  # a quantity
            x_encoding = call.parts[0].adapter.x_encoding
            value = x_encoding.convert_distance("period", value, adapter_class)
        return unwrap_values(name, value)

    periods = [Period.from_argument(name, value, unwrap_value) for value in raw_periods]
    for period in periods:
        if period.unit == "steps" and period.size < 2:
            raise ValueError(f"{period.text} is too short. Pass at least 2 steps of x.")
    call.adapter.check_x("grid")
    finders = [_GridFinder(part, periods) for part in call.parts]
    slot_counts: Counter[Periods] = Counter()
    for finder in finders:
        finder.find_grids()
        lengths = (finder.point_to_grid.max(axis=1, initial=0) + 1).tolist()
        for row_periods, length in zip(finder.row_periods, lengths, strict=True):
            if row_periods:
                slot_counts[row_periods] += length
    errors = [finder.short_series_error for finder in finders if finder.short_series_error]
    if not slot_counts and errors:
        raise errors[0]
    if not slot_counts and not periods:
        raise ValueError(
            "period is required, because no series has two values of x. Pass the number of steps "
            "in a cycle, such as period=12."
        )
    default_periods = tuple(period.size if period.unit == "steps" else 2 for period in periods)
    default_periods = slot_counts.most_common(1)[0][0] if slot_counts else default_periods
    for finder in finders:
        finder.clear_short_row_periods(default_periods)
    return [batch for finder in finders for batch in _split_by_periods(finder, default_periods)]
