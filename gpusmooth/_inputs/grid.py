"""Fit evenly spaced grids to one series' x on the host, and convert periods to their steps."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from .times import Period

STEP_RTOL = 1e-3  # the fraction of a step by which floats may miss an exact grid
MAX_JITTER = 0.48  # in steps: the range of the offsets of x from an approximate grid
# Days as decimal years drift by up to a step between leap years. So a series of over a year may
# have a wider range, if each of its steps is this close to an integer.
MAX_LEAP_DRIFT, MAX_STEP_ERROR = 1.25, 0.3
PERIOD_ATOL = 0.1  # in steps: by which a duration may miss a multiple of an approximate step
MIN_UNIT_STEP_FRACTION = 0.05  # a shortest step that is rarer than this comes from an outlier
MAX_SLOTS_PER_POINT, MIN_SLOT_LIMIT = 100, 4096
MIN_POINTS_FOR_STEP = 12  # fewer points can have a common step by chance
MAX_DAY_OF_MONTH_RANGE = 5  # monthly dates may differ by this, as the months' last weekdays do
HOUR, DAY = np.timedelta64(1, "h"), np.timedelta64(1, "D")
MONTH = np.timedelta64(2_629_746, "s")  # the Gregorian mean

_DEFAULT_PERIODS = {"months": {1: 12, 3: 4}, "weekdays": {1: 5}}
_DEFAULT_PERIODS_BY_DURATION = ((HOUR, 24), (DAY, 7), (7 * DAY, 52), (MONTH, 12), (3 * MONTH, 4))


class GridError(ValueError):
    """One series cannot be put on a grid. The caller fills in "{value}" and "{series}"."""

    def __init__(self, template: str, index: int = 0) -> None:
        super().__init__(template)
        self.index = index  # of the first offending value in the sorted x


class SortedX(NamedTuple):
    """The non-missing x of one series, strictly increasing."""

    values: np.ndarray
    get_local_times: Callable[[], np.ndarray]  # the same in x's zone or calendar

    @property
    def ticks(self) -> np.ndarray:
        return _to_ticks(self.values)


class Grid(NamedTuple):
    """An evenly spaced grid through x. The functions that fit one return None if they fail."""

    slots: np.ndarray  # each point's number of steps from the first
    step: Any  # a number or a duration
    unit: Literal["distance", "months", "weekdays"] = "distance"
    is_exact: bool = True  # if not, `step` is a mean

    def has_step(self, duration: np.timedelta64) -> bool:
        """Return whether the step equals `duration`, within 1% if the grid is approximate."""
        if not isinstance(self.step, np.timedelta64):
            return False
        return bool(abs(self.step / duration - 1) <= (0 if self.is_exact else 0.01))

    def get_default_period(self) -> int:
        """Return statsmodels' period for hourly, daily, weekly, monthly or quarterly data."""
        if self.unit != "distance":
            period = _DEFAULT_PERIODS[self.unit].get(self.step)
        else:
            periods = (count for step, count in _DEFAULT_PERIODS_BY_DURATION if self.has_step(step))
            period = next(periods, None)
        if period is None:
            raise GridError(
                f"period is required, because x{{series}} has a step of {self.format_step()} and "
                "is not hourly, daily, weekly, monthly or quarterly. Pass the number of steps in "
                "one cycle."
            )
        return period

    def count_steps(self, period: Period) -> int:
        """Return `period` as an integer number of steps, or raise if it is not one."""
        count, is_convertible = period.size, True
        if period.unit != "steps":
            size = period.size * MONTH if period.unit == "months" else period.size
            step = self.step * MONTH if self.unit == "months" else self.step
            if isinstance(size, np.timedelta64) != isinstance(step, np.timedelta64):
                raise GridError(
                    f"{period.text} is not in the unit of x{{series}}, whose step is "
                    f"{self.format_step()}. Pass the number of steps in a cycle as an integer."
                )
            count = size / step
            is_convertible = (period.unit == "months") == (self.unit == "months")
        step_count = max(round(count), 2)
        tolerance = STEP_RTOL if self.is_exact else PERIOD_ATOL
        if abs(count - step_count) > tolerance or (self.is_exact and not is_convertible):
            raise GridError(
                f"{period.text} is {'' if is_convertible else 'on average '}{count:g} steps of "
                f"x{{series}}, whose step is {self.format_step()}. Pass a fixed integer number of "
                f"steps, at least 2, such as {period.name}={step_count}."
            )
        return step_count

    def format_step(self) -> str:
        if isinstance(self.step, np.timedelta64):
            candidates = (self.step.astype(f"m8[{unit}]") for unit in ("D", "h", "m", "s", "ms"))
            exact_step = next((step for step in candidates if step == self.step), self.step)
            step_text, unit = str(exact_step).split()
            if not self.is_exact and self.step >= DAY:
                step_text, unit = f"{self.step / DAY:.4g}", "days"
        else:
            step_text, unit = f"{self.step:g}", "" if self.unit == "distance" else self.unit
        return f"{step_text} {unit.removesuffix('s') if step_text == '1' else unit}".strip()


def _to_ticks(values: np.ndarray) -> np.ndarray:
    """Return floats as float64, and integers and times as int64 counts of their unit."""
    return values.astype(float if values.dtype.kind == "f" else np.int64, copy=False)


def _make_grid(multiples: np.ndarray, step: Any, dtype: np.dtype, is_exact: bool) -> Grid | None:
    """Return the grid whose consecutive points are `multiples` steps apart.

    `step` is in ticks of x's `dtype`. The result is None if the grid would be nearly empty.
    """
    if multiples.sum(dtype=float) > max(MAX_SLOTS_PER_POINT * (len(multiples) + 1), MIN_SLOT_LIMIT):
        return None
    slots = np.zeros(len(multiples) + 1, np.int64)
    np.cumsum(multiples, out=slots[1:], dtype=np.int64)
    if dtype.kind in "mM":
        tick = np.ones((), dtype.str.replace("M", "m", 1))[()]
        step = step * (tick if is_exact else tick + np.timedelta64(0, "us"))
    return Grid(slots, step, is_exact=is_exact)


def fit_exact_grid(values: np.ndarray) -> Grid | None:
    """Fit the grid whose step is the shortest distance between `values`."""
    steps = np.diff(_to_ticks(values))
    if (step := steps.min()) <= 0:
        return None
    if steps.dtype.kind == "f":
        multiples = np.rint(steps / step)
        step = steps[multiples == 1].mean()
        is_regular = (abs(steps / step - multiples) <= STEP_RTOL * multiples).all()
    else:
        multiples, remainders = np.divmod(steps, step)
        is_regular = not remainders.any()
    if not is_regular or np.count_nonzero(multiples == 1) < MIN_UNIT_STEP_FRACTION * len(steps):
        return None
    return _make_grid(multiples, step.item(), values.dtype, True)


def _estimate_step(steps: np.ndarray) -> float:
    """Return the mean step. Each iteration adds the longer gaps that it can now resolve."""
    short_step = np.sort(steps)[len(steps) // 10]
    step = steps[(steps > 0.6 * short_step) & (steps < 1.6 * short_step)].mean()
    for max_multiple in (1, 8, 64, np.inf):
        multiples = np.rint(steps / step)
        if (is_included := (multiples >= 1) & (multiples <= max_multiple)).any():
            step = steps[is_included].sum() / multiples[is_included].sum()
    return float(step)


def _fit_approximate_grid(x: SortedX) -> Grid | None:
    """Fit a grid that x follows without drift, as rounded values and composites do."""
    steps = np.diff(x.ticks).astype(float)
    multiples = np.rint(steps / _estimate_step(steps))
    if multiples.min() < 1 or np.mean(multiples == 1) < MIN_UNIT_STEP_FRACTION:
        return None
    slots, distances = (np.append(0.0, np.cumsum(array)) for array in (multiples, steps))
    centered_slots = slots - slots.mean()
    step = np.sum(centered_slots * distances) / np.sum(centered_slots * centered_slots)
    may_drift = slots[-1] > 365 and abs(steps / step - multiples).max() < MAX_STEP_ERROR
    max_jitter = MAX_JITTER * min(len(slots) / MIN_POINTS_FOR_STEP, 1.0)
    if np.ptp(distances / step - slots) > (MAX_LEAP_DRIFT if may_drift else max_jitter):
        return None
    return _make_grid(multiples, float(step), x.values.dtype, False)


def _fit_monthly_grid(dates: np.ndarray) -> Grid | None:
    """Fit dates that keep their position in the month: its start, its end or any day."""
    months = dates.astype("M8[M]")
    if np.ptp((dates - months) / DAY) > MAX_DAY_OF_MONTH_RANGE:
        return None
    grid = fit_exact_grid(months.astype(np.int64))
    return grid and grid._replace(unit="months")


def _fit_sparse_daily_grid(dates: np.ndarray) -> Grid | None:
    """Fit a daily grid to `dates`, unless a longer step explains nearly all of them."""
    step_days, remainders = np.divmod(np.diff(dates), DAY)
    if remainders.any() or step_days.min() < 1:
        return None
    median_days = np.sort(step_days)[len(step_days) // 2]
    if len(dates) >= MIN_POINTS_FOR_STEP and np.mean(step_days % median_days == 0) > 0.9:
        return None
    return _make_grid(step_days, 1, np.dtype("M8[D]"), True)


def iterate_grids(x: SortedX, has_duration: bool, allows_days: bool) -> Iterator[Grid]:
    """Yield the grids that fit x, the most likely first.

    `has_duration` says that a period is a duration of fixed length, and `allows_days` that the
    periods also make sense in days where no two dates are consecutive.
    """
    exact_grid, daily_grid = fit_exact_grid(x.values), None
    is_subdaily = (
        exact_grid and isinstance(exact_grid.step, np.timedelta64) and exact_grid.step < DAY
    )
    is_daily = exact_grid and exact_grid.has_step(DAY)
    is_coarse_time = x.values.dtype.kind in "mM" and not (is_subdaily or is_daily)
    if is_coarse_time and (dates := x.get_local_times()).dtype.kind == "M":
        exact_grid = exact_grid or fit_exact_grid(dates)  # a local day may have 23 or 25 hours
        may_be_monthly = not exact_grid or (exact_grid.step >= 28 * DAY and not has_duration)
        if may_be_monthly and (monthly_grid := _fit_monthly_grid(dates)):
            yield monthly_grid
            return
        daily_grid = _fit_sparse_daily_grid(dates) if allows_days else None
    grid = exact_grid or _fit_approximate_grid(x)
    if daily_grid and grid and not exact_grid:
        # Mondays, Wednesdays and Fridays are nearly even too, but a period of 7 means days.
        is_coarse = len(x.values) >= MIN_POINTS_FOR_STEP and grid.step > 6 * DAY
        grid = grid if is_coarse else None
    yield from filter(None, (grid, daily_grid))


def make_spacing_error(x: SortedX) -> GridError:
    """Return the error for an x that no grid fits, with the first value that is off its step."""
    steps = np.diff(x.ticks).astype(float)
    step_ratios = steps / np.sort(steps)[(len(steps) - 1) // 2]
    if step_ratios.max() > max(0.5 * MAX_SLOTS_PER_POINT * len(x.values), 0.5 * step_ratios.sum()):
        index = int(step_ratios.argmax())
        index += 2 * (index + 1) >= len(x.values)  # on the side that has fewer points
        cause = "is so far from the other values that the grid would be over 99% empty"
    else:
        step_errors = abs(step_ratios - np.maximum(np.rint(step_ratios), 1))
        index = int(np.argmax(step_errors >= 0.5 * step_errors.max())) + 1
        cause = "is not an integer number of steps after the previous value"
    return GridError(
        f"x is not evenly spaced{{series}}, even allowing for absent rows: {{value}} {cause}. "
        "Resample y to a regular grid, correct or drop that row, or pass x=False to count each "
        "row as one step.",
        index,
    )


def invert_slots(slots: np.ndarray) -> np.ndarray:
    """Return the index of the point in each slot of the grid, or -1 if its row is absent."""
    size = max(int(slots.max(initial=0)) + 1, 1)
    indices = np.full((len(slots), size + 1), -1)  # points without a slot go to the last column
    np.put_along_axis(indices, slots, np.arange(slots.shape[1])[None, :], axis=1)
    return indices[:, :size]
