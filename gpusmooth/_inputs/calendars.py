"""Decide whether a period counts the steps of a series' grid, or the positions that x occupies.

If x takes the same k positions in every cycle, such as six days of each week or twelve of each
hundred integers, then a period of k counts those positions, and the others are not missing. A
point's slot is its index in the evenly spaced series, counting from the first point.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .grid import (
    DAY,
    MAX_SLOTS_PER_POINT,
    Grid,
    GridError,
    SortedX,
    fit_exact_grid,
    iterate_grids,
    make_spacing_error,
)
from .times import Period

CALENDAR_PERIOD_DAYS = (7, 14, 28, 364, 365)  # periods that count every day, even if x skips some
NUMERIC_CYCLE_LENGTHS = (7, 10, 24, 100, 168, 1000)  # in steps: numbered days, hours and digits
RARE_POSITION_RATIO = 4  # a position is rare if the most frequent one has this many times its rows
# Bounds on the probability that rows which are absent at random leave a cycle's positions empty.
MAX_P_VALUE_TO_SKIP, MAX_P_VALUE_TO_RAISE = 5e-3, 1e-5
MIN_CYCLE_OCCUPANCY = 0.8  # above this occupancy, a calendar cycle needs no such bound


class SeriesGrid(NamedTuple):
    slots: np.ndarray  # of each point
    periods: tuple[int, ...]  # in slots


class Cycle:
    """The points of a series as cycle indices, and positions in a cycle of `length` steps."""

    def __init__(self, cycle_indices: np.ndarray, positions: np.ndarray, length: int) -> None:
        self.cycle_indices, self.length = cycle_indices - cycle_indices[0], length
        if positions.dtype.kind == "i" and length <= max(NUMERIC_CYCLE_LENGTHS):  # avoids a sort
            counts = np.bincount(positions)
            ranks, counts = (np.cumsum(counts > 0) - 1)[positions], counts[counts > 0]
        else:
            _, ranks, counts = np.unique(positions, return_inverse=True, return_counts=True)
        self.position_ranks, self.points_per_position = ranks, counts
        self.is_frequent = RARE_POSITION_RATIO * counts > counts.max()
        self.frequent_position_count = int(
            np.count_nonzero(self.is_frequent)
        )  # without the rare ones
        self.is_calendar_cycle = False  # whether a calendar suggests it, and not only the data

    def compute_slots(self) -> np.ndarray:
        """Return each point's grid slot, skipping the positions that no point occupies."""
        slots = self.cycle_indices * len(self.points_per_position) + self.position_ranks
        return np.asarray(slots - slots[0])

    def compute_p_value(self) -> float:
        """Bound the probability of so many rare positions, by Chernoff's and Markov's bounds."""
        rare_count = self.length - self.frequent_position_count
        if rare_count <= 0 or not (trial_count := np.count_nonzero(np.diff(self.cycle_indices))):
            return 1.0
        point_count = self.points_per_position[self.is_frequent].sum()
        first, last = np.cumsum(self.is_frequent)[self.position_ranks[[0, -1]]]
        slot_count = max(trial_count * self.frequent_position_count + last - first + 1, point_count)
        occupancy = (point_count + 1) / (slot_count + 2)
        rare_occupancy = (len(self.position_ranks) - point_count) / (rare_count * trial_count)
        if rare_occupancy >= occupancy:
            return 1.0
        divergence = (1 - rare_occupancy) * math.log((1 - rare_occupancy) / (1 - occupancy))
        if rare_occupancy:
            divergence += rare_occupancy * math.log(rare_occupancy / occupancy)
        return self.length / rare_count * math.exp(-trial_count * divergence)

    def matches_period(self, period: int) -> bool:
        """Return whether the series repeats exactly `period` positions of this cycle."""
        point_count, occupied_count = len(self.position_ranks), len(self.points_per_position)
        if occupied_count != period or period >= self.length or 2 * point_count < 3 * period:
            return False
        if self.cycle_indices[-1] * period > MAX_SLOTS_PER_POINT * point_count:
            return False
        if self.is_calendar_cycle and point_count > MIN_CYCLE_OCCUPANCY * self.compute_slots()[-1]:
            return True
        # A rare position may be an outlier of x, which must not make a cycle.
        return (
            self.frequent_position_count == period and self.compute_p_value() < MAX_P_VALUE_TO_SKIP
        )


def _make_cycle(ticks: np.ndarray, length: int, is_calendar_cycle: bool = False) -> Cycle:
    """Return the integers `ticks` as a `Cycle` that restarts at each multiple of `length`."""
    cycle = Cycle(*np.divmod(ticks, length), length)
    cycle.is_calendar_cycle = is_calendar_cycle
    return cycle


def _iterate_year_alignments(dates: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield (years, offsets in the year, leap day's index), for two alignments of the years.

    The first gives equal dates equal offsets, so its leap day is index 59, February 29. The second
    counts the days of the year, so its leap day is the last, index 365.
    """
    starts = dates.astype("M8[Y]")
    years, offsets = starts.astype(np.int64), dates - starts
    is_common_year = (starts + np.timedelta64(1, "Y")).astype("M8[D]") - starts == 365 * DAY
    yield years, offsets + DAY * (is_common_year & (offsets >= 59 * DAY)), 59
    yield years, offsets, 365


def _has_packed_digits(ticks: np.ndarray) -> bool:
    """Return whether the last two digits are a counter that restarts early, as in 20240131."""
    if ticks.dtype.kind == "f" or ticks[0] < 10_000:
        return False
    counters = ticks % 100
    restart_values = counters[1:][np.diff(ticks // 100) > 0]
    if not restart_values.size or counters.max() >= 60:  # no calendar or clock field reaches 60
        return False
    return bool(np.median(restart_values) < 5 and np.diff(ticks).min() == 1)


def _has_nested_fields(x: SortedX) -> bool:
    """Return whether integers such as 2024013123 skip values in two of their pairs of digits."""
    return x.values.dtype.kind in "iu" and all(
        _has_packed_digits(ticks) for ticks in (x.ticks, np.unique(x.ticks // 100))
    )


def _count_steps_per_day(grid: Grid) -> int:
    """Return the number of steps of `grid` in a day, or 0 unless the step divides a day."""
    if not isinstance(grid.step, np.timedelta64):
        return 0
    count = round(DAY / grid.step)
    return count if count and abs(DAY / grid.step / count - 1) < 1e-3 else 0


def _list_grid_cycles(x: SortedX, grid: Grid) -> list[Cycle]:
    """Return the conventional cycles for x's type that are a multiple of the grid's step."""
    if x.values.dtype.kind not in "mM":
        is_packed = _has_packed_digits(x.ticks)
        lengths = [length for length in NUMERIC_CYCLE_LENGTHS if length <= grid.slots[-1]]
        return [_make_cycle(grid.slots, length, is_packed and length == 100) for length in lengths]
    steps_per_day = _count_steps_per_day(grid)
    lengths = [steps_per_day, 7 * steps_per_day, 12 // grid.step if grid.unit == "months" else 0]
    return [_make_cycle(grid.slots, length, True) for length in lengths if length > 1]


def _has_shorter_cycle(positions: np.ndarray, length: int) -> bool:
    """Return whether the sorted positions repeat within `length`, as two weeks' days do."""
    steps = np.diff(positions, append=positions[0] + length)
    divisors = np.flatnonzero(len(steps) % np.arange(1, len(steps)) == 0) + 1
    return any(np.array_equal(steps, np.roll(steps, shift)) for shift in divisors)


def _iterate_period_cycles(x: SortedX, grid: Grid | None, period: int) -> Iterator[Cycle]:
    """Yield the candidate cycles of which x may occupy `period` positions.

    Their lengths are the minimum distance between points `period` rows apart, each of
    `NUMERIC_CYCLE_LENGTHS`, and a year.
    """
    ticks = grid.slots if grid else x.ticks
    if len(ticks) > 2 * period and ticks.dtype.kind != "f":
        length = int((ticks[period:] - ticks[:-period]).min())
        if length > period and not _has_shorter_cycle(np.unique(ticks % length), length):
            yield _make_cycle(ticks - ticks[0], length)
    if x.values.dtype.kind in "iu" and not (grid and grid.is_exact):
        yield from (_make_cycle(x.ticks, length) for length in NUMERIC_CYCLE_LENGTHS)
    if x.values.dtype.kind == "M" and x.values[-1] - x.values[0] > 365 * DAY:
        for years, offsets, _ in _iterate_year_alignments(x.get_local_times()):
            if (np.diff(offsets)[np.diff(years) == 0] > 0 * DAY).all():  # no repeated local time
                yield Cycle(years, offsets, 366 * max(_count_steps_per_day(grid) if grid else 1, 1))


def _make_ambiguity_error(
    grid: Grid, periods: Sequence[Period], cause: str, index: int
) -> GridError:
    """Return the error for periods with two meanings. `index` is where x first shows `cause`."""
    return GridError(
        f"x{{series}} {cause}, first at {{value}}, so {periods[0].name}="
        f"{', '.join(str(period.size) for period in periods)} may count either steps of "
        f"{grid.format_step()} or only the positions that have rows. For steps, add the absent "
        "rows with NaN as y. For positions, number them 0, 1, 2, ... and pass that as x, or pass "
        "x=False if the rows are sorted and none is absent. Convert numbers that encode dates to "
        "dates.",
        index,
    )


def _skip_leap_days(x: SortedX, grid: Grid, periods: Sequence[Period]) -> np.ndarray:
    """Return the slots, without the leap days if a period is 365 days and x has none of them."""
    steps_per_day = _count_steps_per_day(grid)
    if x.values.dtype.kind != "M" or not steps_per_day:
        return grid.slots
    sizes = [period.size for period in periods]
    if all(size % (365 * steps_per_day) for size in sizes):
        return grid.slots
    dates = x.get_local_times()
    for years, offsets, leap_day in _iterate_year_alignments(dates):
        days = offsets // DAY
        common_year_days = 365 * years + days - (days > leap_day)
        leap_day_counts = dates.astype("M8[D]").astype(np.int64) - common_year_days
        if (days == leap_day).any() or leap_day_counts[-1] == leap_day_counts[0]:
            continue
        absent_fraction = 1 - len(dates) / (grid.slots[-1] + 1)
        if absent_fraction ** int(leap_day_counts[-1] - leap_day_counts[0]) >= MAX_P_VALUE_TO_SKIP:
            continue  # so many rows are absent that the leap days may be ordinary gaps
        if any(size % (7 * steps_per_day) == 0 for size in sizes):  # weeks do count the leap day
            index = int(np.argmax(leap_day_counts > leap_day_counts[0]))
            raise _make_ambiguity_error(grid, periods, "skips the leap days", index)
        return np.asarray(grid.slots - steps_per_day * (leap_day_counts - leap_day_counts[0]))
    return grid.slots


def _fit_weekday_grid(x: SortedX, grid: Grid) -> Grid | None:
    """Return the daily `grid` without its weekends, or None unless x holds only weekdays."""
    if x.values.dtype.kind not in "mM" or not (grid.is_exact and grid.has_step(DAY)):
        return None
    dates = x.get_local_times()
    if dates.dtype.kind != "M" or not np.is_busday(days := dates.astype("M8[D]")).all():
        return None
    weekday_grid = fit_exact_grid(np.busday_count(days[0], days))
    return weekday_grid and weekday_grid._replace(unit="weekdays")


def _is_calendar_period(grid: Grid, period: int) -> bool:
    """Return whether `period` steps are a day, weeks or a year, whichever rows are absent."""
    if grid.unit == "months":
        return bool(period * grid.step % 12 == 0)
    steps_per_day = _count_steps_per_day(grid)
    return steps_per_day > 0 and period / steps_per_day in (1, *CALENDAR_PERIOD_DAYS)


def _find_matching_cycle(x: SortedX, grid: Grid | None, period: int) -> Cycle | None:
    """Return the cycle of which x occupies `period` positions, if there is one."""
    if grid and (grid.slots[period:] - grid.slots[:-period] == period).any():
        return None  # it has more consecutive positions than that
    if grid and _make_cycle(grid.slots, period).compute_p_value() < MAX_P_VALUE_TO_RAISE:
        return None  # the absent rows recur with the period itself, so they are its gaps
    cycles = _list_grid_cycles(x, grid) if grid else []
    cycles += _iterate_period_cycles(x, grid, period)
    matches = (cycle for cycle in cycles if cycle.matches_period(period))
    return min(matches, key=lambda cycle: cycle.cycle_indices[-1], default=None)  # the fewest gaps


def _check_skipped_positions(x: SortedX, grid: Grid, periods: Sequence[Period]) -> None:
    """Raise if x skips part of a cycle that the periods neither count nor span."""
    is_time, steps_per_day = x.values.dtype.kind in "mM", _count_steps_per_day(grid)
    for cycle in _list_grid_cycles(x, grid):
        is_packed = cycle.is_calendar_cycle and not is_time
        if not is_packed and cycle.compute_p_value() >= MAX_P_VALUE_TO_RAISE:
            continue
        for size in (period.size for period in periods):
            if size % cycle.length == 0 or (cycle.length == 7 and size in CALENDAR_PERIOD_DAYS):
                continue
            is_aligned = _is_calendar_period(grid, size) or (
                size != cycle.frequent_position_count
                and not is_packed
                and (cycle.length % size == 0 or (steps_per_day > 1 and size % steps_per_day == 0))
            )
            if is_aligned or _make_cycle(grid.slots, size).compute_p_value() < MAX_P_VALUE_TO_RAISE:
                continue
            cause = (
                f"has rows at only {cycle.frequent_position_count} of every {cycle.length} steps"
            )
            is_rare = ~cycle.is_frequent[cycle.position_ranks]
            if is_rare.any():
                cause, index = f"{cause}, with exceptions", int(is_rare.argmax())
            else:
                cause, index = f"{cause} and jumps", int(np.argmax(np.diff(grid.slots) > 1)) + 1
            raise _make_ambiguity_error(grid, periods, cause, index)


def _compute_period_slots(x: SortedX, grid: Grid | None, periods: Sequence[Period]) -> np.ndarray:
    """Return each point's slot, for `periods` in steps. `grid` is None if none fits x."""
    sizes = sorted((period.size for period in periods), reverse=True)
    if grid and grid.slots[-1] == len(grid.slots) - 1:
        return grid.slots
    calendar_sizes = [size for size in sizes if grid and _is_calendar_period(grid, size)]
    for size in sizes:
        if size in calendar_sizes or not (cycle := _find_matching_cycle(x, grid, size)):
            continue
        slots = cycle.compute_slots()
        if grid and np.array_equal(slots, grid.slots):
            break
        is_nested = _has_nested_fields(x)
        if grid and (is_nested or any(size % other for other in calendar_sizes)):
            index = int(np.argmax(slots != grid.slots))
            raise _make_ambiguity_error(grid, periods, "skips part of each cycle", index)
        return slots
    if grid is None:
        raise make_spacing_error(x)
    if not calendar_sizes and (weekday_grid := _fit_weekday_grid(x, grid)):
        return weekday_grid.slots
    if len(calendar_sizes) < len(sizes):
        _check_skipped_positions(x, grid, periods)
    return _skip_leap_days(x, grid, periods)


def has_one_row_per_step(x: SortedX) -> bool:
    """Return whether x fills a grid, or the same positions in each of its days, weeks or years."""
    if (grid := next(iterate_grids(x, False, False), None)) is None:
        return False
    grid, last = _fit_weekday_grid(x, grid) or grid, len(x.values) - 1
    return grid.slots[-1] == last or any(
        cycle.compute_slots()[-1] == last and cycle.compute_p_value() < MAX_P_VALUE_TO_SKIP
        for cycle in _list_grid_cycles(x, grid)
    )


def find_series_grid(x: SortedX, periods: Sequence[Period]) -> SeriesGrid:
    """Return the slots of x (2 or more points), and `periods` in steps, or the default period."""
    has_duration = any(period.unit == "distance" for period in periods)
    allows_days = all(
        period.unit == "distance"
        or (period.unit == "steps" and period.size in CALENDAR_PERIOD_DAYS)
        for period in periods
    )
    grids = iterate_grids(x, has_duration, allows_days and bool(periods))
    if periods and all(period.unit == "steps" for period in periods):
        slots = _compute_period_slots(x, next(grids, None), periods)
        return SeriesGrid(slots, tuple(period.size for period in periods))
    errors = []
    for grid in grids:
        try:
            if periods:
                return SeriesGrid(grid.slots, tuple(map(grid.count_steps, periods)))
            grid = _fit_weekday_grid(x, grid) or grid
            return SeriesGrid(grid.slots, (grid.get_default_period(),))
        except GridError as error:
            errors.append(error)
    raise errors[0] if errors else make_spacing_error(x)
