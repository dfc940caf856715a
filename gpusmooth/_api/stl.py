"""The `stl` function, which decomposes series into a trend, seasons and residuals."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .._adapters import ABSOLUTE, DIFFERENCE, DIMENSIONLESS, ResultKind
from .._execution.schedule import run_statistic
from .._inputs.options import (
    Device,
    EngineName,
    ExecutionOptions,
    ModelOptions,
    check_flag,
    check_integer,
)
from .._stats.stl.decompose import StlParams, StlPeriodParams, decompose_chunk
from .._stats.stl.loess import LoessParams
from .call import LabeledBatch, ParsedCall
from .docstrings import Axis, Data, Result, wrap_public_function
from .grid import GridBatch, split_by_grid

SeasonalWindow = int | Literal["periodic"]
MAX_WINDOW_POINTS = 2**30


class _DecompositionFields(NamedTuple):
    trend: Result
    seasonal: Result
    resid: Result
    weights: Result


class Decomposition(_DecompositionFields):
    """The result of `stl`. It unpacks into its four arrays, each laid out and labeled like y.

    Attributes
    ----------
    trend : array or table
        The trend at every x, including where y is missing.
    seasonal : array or table, or a tuple of them
        The season at every x. If `period` is a tuple, there is one per period, in the same order.
    resid : array or table
        y minus the trend and the seasons, and NaN where y is missing.
    weights : array or table
        The robustness weights, which are 1 unless the fit is robust, and NaN where y is missing.
    period : int or tuple of int
        The period in steps of x. If it differs between groups, each int becomes a per-group table.

    Examples
    --------
    >>> import gpusmooth
    >>> trend, seasonal, resid, weights = gpusmooth.stl([1, 3] * 4, period=2)
    >>> seasonal.round(6)
    array([-1.,  1., -1.,  1., -1.,  1., -1.,  1.])
    """

    period: Result
    _call: ParsedCall  # whose batches hold the results, as `plot_decomposition` takes them

    def plot(self, series: Data = None) -> Result:
        """Draw y with its trend, each season, and the residuals, with Matplotlib.

        Residuals whose robustness weight is under 0.1 are drawn as crosses.

        Parameters
        ----------
        series : int or list of int, optional
            Indices into the flattened batch, each of which gets a column. The default is the first.

        Returns
        -------
        Figure
            A dict of figures if there are several batches, as for `Fit.plot`.

        Examples
        --------
        >>> import numpy as np, gpusmooth
        >>> y = np.random.default_rng(0).normal(size=(20, 60))
        >>> len(gpusmooth.stl(y, period=12).plot([3, 17]).axes)
        6
        """
        from .plot import plot_decomposition

        periods = self.period if isinstance(self.period, tuple) else (self.period,)
        labels = [f"season of {steps}" if isinstance(steps, int) else "season" for steps in periods]
        parts = self._call.parts
        figures = {
            part.adapter.part_key: plot_decomposition(part, series, labels) for part in parts
        }
        return figures if len(figures) > 1 else figures.popitem()[1]


class _SmootherArguments(NamedTuple):
    """The arguments of `stl` for one smoother: `name`, `name_deg` and `name_jump`."""

    name: str
    degree: int
    jump: int

    def make_params(self, window: int, min_window: int) -> LoessParams:
        """Validate the arguments and `window`, an odd point count of at least `min_window`."""
        name, degree, jump = self
        try:
            check_integer(name, window, min_window, MAX_WINDOW_POINTS)
            if window % 2 == 0:
                raise ValueError
        except (TypeError, ValueError) as error:
            periodic_hint = ", or 'periodic'" if name == "seasonal" else ""
            raise type(error)(
                f"{name}={window!r} is not valid. Pass an odd number of points, at least "
                f"{_round_up_to_odd(min_window)}{periodic_hint}."
            ) from None
        check_integer(f"{name}_deg", degree, 0, 1)
        check_integer(f"{name}_jump", jump, 1)
        return LoessParams(int(window), int(degree), min(int(jump), MAX_WINDOW_POINTS))


def _round_up_to_odd(value: int) -> int:
    return value | 1


def _make_period_params(
    period: int,
    seasonal_window: SeasonalWindow,
    trend_window: int | None,
    low_pass_window: int | None,
    smoothers: Sequence[_SmootherArguments],
) -> StlPeriodParams:
    """Validate the three windows for `period`, and fill in statsmodels' defaults."""
    seasonal_smoother, trend_smoother, low_pass_smoother = smoothers
    if isinstance(seasonal_window, str) and seasonal_window == "periodic":
        seasonal_params = seasonal_smoother.make_params(3, 3)._replace(window=None, degree=0)
        default_trend_window = 3 * period // 2 + 1
    else:
        seasonal_params = seasonal_smoother.make_params(seasonal_window, 3)
        default_trend_window = math.ceil(1.5 * period / (1 - 1.5 / seasonal_window))
    trend_window = _round_up_to_odd(default_trend_window) if trend_window is None else trend_window
    low_pass_window = _round_up_to_odd(period + 1) if low_pass_window is None else low_pass_window
    trend_params = trend_smoother.make_params(trend_window, period + 1)
    low_pass_params = low_pass_smoother.make_params(low_pass_window, max(period, 3))
    return StlPeriodParams(period, seasonal_params, trend_params, low_pass_params)


def _list_seasonal_windows(seasonal: Any, order: list[int], is_mstl: bool) -> list[SeasonalWindow]:
    """Return the seasonal window of each period, in the `order` that sorts the periods."""
    if seasonal is None:
        return [11 + 4 * rank if is_mstl else 7 for rank in range(len(order))]
    if not _is_sequence(seasonal):
        return [seasonal] * len(order)
    if len(seasonal) != len(order):
        raise ValueError(f"seasonal={seasonal!r} has the wrong length. Pass {len(order)} value(s).")
    return [seasonal[i] for i in order]


def _is_sequence(value: object) -> bool:
    return isinstance(value, tuple | list) or (type(value) is np.ndarray and value.ndim == 1)


def _list_periods(period: Any) -> list[Data]:
    if not _is_sequence(period):
        return [] if period is None else [period]
    if not len(period):
        raise ValueError(f"period={period!r} is empty. Pass at least one period, or None.")
    return list(period)


def _decompose_batch(grid: GridBatch, stl_params: StlParams, order: list[int]) -> LabeledBatch:
    """Return `grid.part` with the trend as its y, and the other components as its inputs.

    `order` holds the indices that sort the periods. The outputs are numbered as before sorting.
    """
    batch, point_count = grid.part.batch, grid.part.batch.y.shape[-1]
    components = run_statistic(
        batch.replace_arrays(x=()), decompose_chunk, stl_params=stl_params, grid_flags=grid.flags
    )
    inputs = {"resid": components.resid, "weights": components.weights}
    for rank, index in enumerate(order):
        columns = slice(rank * point_count, (rank + 1) * point_count)
        inputs[f"season_{index}"] = components.seasons[..., columns]
    batch = batch.replace_arrays(y=components.trend, weights=None, inputs=inputs)
    return grid.part.with_batch(batch)


def _get_period(call: ParsedCall, grids: Sequence[GridBatch], index: int) -> Result:
    """Return the period at `index` in steps: one integer, or one for each group if they differ."""
    if len({grid.periods[index] for grid in grids}) == 1:
        return grids[0].periods[index]
    results = [
        part.wrap_series(np.full((*part.batch.shape, 1), periods[index]))
        for part, _, periods, _ in grids
    ]
    return call.adapter.join_results(results)


@wrap_public_function
def stl(
    y: Data,
    *,
    period: Data = None,
    seasonal: SeasonalWindow | Sequence[SeasonalWindow] | None = None,
    robust: bool = False,
    x: Data = None,
    weights: Data = None,
    trend: int | None = None,
    low_pass: int | None = None,
    seasonal_deg: int = 1,
    trend_deg: int = 1,
    low_pass_deg: int = 1,
    seasonal_jump: int = 1,
    trend_jump: int = 1,
    low_pass_jump: int = 1,
    inner_iter: int | None = None,
    outer_iter: int | None = None,
    iterate: int = 2,
    axis: Axis = None,
    device: Device | None = None,
    engine: EngineName = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> Decomposition:
    """Decompose each series into a trend, a season and residuals, by STL.

    The options, their defaults and the results are those of statsmodels' `STL`, or of its `MSTL`
    for several periods. Series may also have missing values and weights.

    Parameters
    ----------
    {y}
    period : int, duration, or a tuple of them, optional
        The length of a cycle: a number of x's steps, or for dates a duration such as "7D" or "1Y".
        The default is 24 for hours, 7 for days, 5 for weekdays, 52 for weeks, 12 for months and 4
        for quarters. If x has the same k positions in every cycle, such as six days of each week,
        a period of k counts those positions.
    seasonal : int or "periodic", or a tuple of them, optional
        The odd number of cycles over which the season is smoothed. "periodic" makes it the same in
        every cycle. The default is 7, or 11, 15, 19, ... from the shortest of a tuple of periods.
    robust : bool, default False
        Whether outliers are down-weighted, so that they stay in the residuals.
    x : array, shape (N,) or like y, or str, or False, optional
        Numbers, dates or durations on a regular grid, in any order, or the name of a column or a
        coordinate. Absent rows are missing values. The default is y's index or coordinate, and
        False counts each row as one step.
    {weights}
    trend, low_pass : int, optional
        The odd numbers of points in the windows of the trend and of the low-pass filter. The
        defaults are 1.5 × period / (1 − 1.5 / seasonal) and period + 1, rounded up to odd.
    seasonal_deg, trend_deg, low_pass_deg : {0, 1}, default 1
        The degree of each smoother.
    seasonal_jump, trend_jump, low_pass_jump : int, default 1
        Each smoother is evaluated this many points apart, and interpolated between them.
    inner_iter : int, optional
        The number of updates of the season and the trend for each set of robustness weights.
        The default is 5, or 2 if `robust`.
    outer_iter : int, optional
        The number of updates of the robustness weights. The default is 0, or 15 if `robust`.
    iterate : int, default 2
        With several periods, the number of times that each season is fitted.
    {axis, device, engine, workers, progress}

    Returns
    -------
    Decomposition
        The `trend`, `seasonal`, `resid` and `weights`, and a `plot`.

    References
    ----------
    Cleveland, Cleveland, McRae and Terpenning (1990), "STL: A Seasonal-Trend Decomposition
    Procedure Based on Loess", Journal of Official Statistics 6, 3-73.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> y = 0.5 * np.arange(24) + np.tile([3, -1, -4, 2], 6)
    >>> y[9] = np.nan
    >>> parts = gpusmooth.stl(y, period=4)
    >>> float(parts.trend[9].round(6)), float(parts.seasonal[9].round(6))
    (4.5, -1.0)
    """
    check_flag("robust", robust)
    inner_iter = (2 if robust else 5) if inner_iter is None else inner_iter
    outer_iter = (15 if robust else 0) if outer_iter is None else outer_iter
    check_integer("inner_iter", inner_iter, 1)
    check_integer("outer_iter", outer_iter, 0)
    check_integer("iterate", iterate, 1)
    is_mstl = _is_sequence(period)
    execution = ExecutionOptions(device, engine, workers, progress)
    call = ParsedCall.from_arguments(y, axis, ModelOptions("neighbors"), execution, x, weights)
    grids = split_by_grid(call, "period", _list_periods(period))
    smoothers = (
        _SmootherArguments("seasonal", seasonal_deg, seasonal_jump),
        _SmootherArguments("trend", trend_deg, trend_jump),
        _SmootherArguments("low_pass", low_pass_deg, low_pass_jump),
    )

    def decompose_part(grid: GridBatch) -> LabeledBatch:
        order = sorted(range(len(grid.periods)), key=grid.periods.__getitem__)
        seasonal_windows = _list_seasonal_windows(seasonal, order, is_mstl)
        period_params = tuple(
            _make_period_params(grid.periods[i], window, trend, low_pass, smoothers)
            for i, window in zip(order, seasonal_windows, strict=True)
        )
        sweep_count = int(iterate) if len(order) > 1 else 1
        params = StlParams(period_params, int(inner_iter), int(outer_iter), sweep_count, is_mstl)
        return _decompose_batch(grid, params, order)

    call = ParsedCall(call.adapter, [decompose_part(grid) for grid in grids])
    periods = [_get_period(call, grids, i) for i in range(len(grids[0].periods))]

    def wrap_component(name: str, kind: ResultKind) -> Result:
        results = [part.wrap_result(part.batch.arrays.inputs[name], kind) for part in call.parts]
        return call.adapter.join_results(results)

    seasons = tuple(wrap_component(f"season_{i}", DIFFERENCE) for i in range(len(periods)))
    result = Decomposition(
        call.map_and_join(lambda part: part.wrap_result(part.batch.y, ABSOLUTE)),
        seasons if is_mstl else seasons[0],
        wrap_component("resid", DIFFERENCE),
        wrap_component("weights", DIMENSIONLESS),
    )
    result.period, result._call = tuple(periods) if is_mstl else periods[0], call
    return result
