"""The `event_effect` function, which compares events with a baseline fitted without them."""

from typing import NamedTuple

import numpy as np

from .._adapters import ABSOLUTE, DIFFERENCE, DIMENSIONLESS
from .._execution.schedule import run_statistic
from .._inputs.options import Device, EngineName, ExecutionOptions, Kernel, ModelOptions
from .._lib.arrays import copy_array
from .._lib.caching import cached
from .._stats.events import effect
from .._stats.events.baseline import BaselineMethod
from .call import LabeledBatch, ParsedCall, resolve_span
from .docstrings import Axis, Data, Result, wrap_public_function
from .fit.gaussian import check_level, compute_t_quantile
from .grid import split_by_grid


class _EventEffectFields(NamedTuple):
    baseline: Result
    ratio: Result
    difference: Result


class EventEffect(_EventEffectFields):
    """The result of `event_effect`. Each array is laid out and labeled like y.

    It unpacks into its three per-point attributes. An event is a run of consecutive marked
    points, and `total` and `interval` repeat its value at each of them.

    Attributes
    ----------
    baseline : array or table
        The curve through the points outside the events, at every x.
    ratio : array or table
        y divided by the baseline. It is NaN outside the events, and where the baseline is zero.
    difference : array or table
        y minus the baseline, or NaN outside the events.

    Examples
    --------
    >>> import gpusmooth
    >>> during = [False, False, True, False, False]
    >>> baseline, ratio, difference = gpusmooth.event_effect([5, 5, 8, 5, 5], during=during)
    >>> difference
    array([nan, nan,  3., nan, nan])
    """

    _call: ParsedCall
    _method: BaselineMethod
    _season_specs: list[effect.SeasonSpec | None]  # one for each of the call's parts

    @cached
    def _totals(self) -> list[tuple[LabeledBatch, effect.EventTotals]]:
        part_totals = []
        for part, season in zip(self._call.parts, self._season_specs, strict=True):
            spec = effect.compute_totals if season is None else effect.compute_seasonal_totals
            totals = run_statistic(part.batch, spec, method=self._method, season=season)
            part_totals.append((part, totals))
        return part_totals

    @property
    def total(self) -> Result:
        """The sum of `difference` over the observed points of each event, and NaN outside them."""
        part_totals = self._totals
        results = [
            part.wrap_result(copy_array(totals.total), DIFFERENCE) for part, totals in part_totals
        ]
        return self._call.adapter.join_results(results)

    def interval(self, *, level: float = 0.95) -> tuple[Result, Result]:
        """Return a confidence interval for each event's total effect. Requires SciPy.

        It includes the noise in the event's points and in the baseline, as ``noise="auto"`` does.

        Parameters
        ----------
        level : float, default 0.95
            The coverage probability for each event.

        Returns
        -------
        lower, upper : array or table
            Each laid out like `total`.

        Examples
        --------
        >>> import numpy as np, gpusmooth
        >>> during = np.isin(np.arange(100), [40, 41, 42])
        >>> y = np.random.default_rng(0).normal(size=100) + 5 * during
        >>> lower, upper = gpusmooth.event_effect(y, during=during).interval()
        >>> bool(10 < lower[40] < 15 < upper[40] < 22)
        True
        """
        check_level(level)
        part_bounds = []
        for part, totals in self._totals:
            t_quantile = compute_t_quantile(part, level, totals.residual_df)
            bounds = effect.compute_total_interval(totals, t_quantile)
            part_bounds.append([part.wrap_result(bound, DIFFERENCE) for bound in bounds])
        lower, upper = map(self._call.adapter.join_results, zip(*part_bounds, strict=True))
        return lower, upper


def _attach_event_mask(part: LabeledBatch, during: Data) -> LabeledBatch:
    """Add `during` as an input and x as the targets. Copy the arrays, since `total` is lazy."""
    inputs = {"during": part.align_per_point("during", during, "bool")}
    batch = part.with_batch(part.batch.replace_arrays(inputs=inputs)).copy_arrays().batch
    if not batch.arrays.x:
        batch = batch.with_x(np.arange(batch.y.shape[-1]))
    return part.with_batch(batch.replace_arrays(at=batch.arrays.x))


@wrap_public_function
def event_effect(
    y: Data,
    *,
    during: Data,
    season: Data = None,
    x: Data = None,
    frac: Data = None,
    neighbors: Data = None,
    bandwidth: Data = None,
    it: int | None = None,
    degree: int | None = None,
    kernel: Kernel = "tricube",
    weights: Data = None,
    extrapolate: bool = True,
    axis: Axis = None,
    device: Device | None = None,
    engine: EngineName = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> EventEffect:
    """Compare the points of events with a baseline that is fitted without them.

    The baseline is the local mean of the other points, without their gross errors, so no event can
    affect it. The span counts only those points. If none is set, it is selected for each series.
    With `season`, the baseline also has the pattern that those points show over that cycle.

    Parameters
    ----------
    {y}
    during : array of bool, shape (N,) or like y, or str
        True at the points of the events; a null counts as False. For `grouped` data it may be the
        name of a column.
    season : int or duration, optional
        The length of a cycle whose pattern belongs in the baseline, such as 7 or "7D" for the days
        of the week. It is read as `stl` reads its period, so x must lie on a regular grid.
    {x}
    frac, neighbors, bandwidth : optional
        The span, as in `lowess`. By default each series gets a `frac` of 2/3, or a narrower one if
        its points outside the events show a cycle or other curvature.
    it : int, optional
        If set, the baseline is `lowess` with that many robustness iterations, and nothing is
        selected: the default `frac` is 2/3 and the default `degree` is 1. A robust fit lies below
        the mean of right-skewed values, so it overstates their events.
    degree : int, optional
        0, 1 or 2. The default is 2 where a narrower span is selected, and else 1.
    {kernel, weights, extrapolate}
    {axis, device, engine, workers, progress}

    Returns
    -------
    EventEffect
        The `baseline`, and each event point's `ratio` to it and `difference` from it. Its
        `total` and `interval` are those of each event as a whole.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> promotion = np.isin(np.arange(14), [6, 7])
    >>> sales = (100 + 3.0 * np.arange(14)) * np.where(promotion, 1.5, 1)
    >>> gpusmooth.event_effect(sales, during=promotion).ratio[promotion].round(6)
    array([1.5, 1.5])
    """
    span_kind, span = resolve_span(frac, neighbors, bandwidth)
    method: BaselineMethod = "select_span_and_degree" if degree is None else "select_span"
    if it is not None:
        method = "robust"
    elif any(value is not None for value in (frac, neighbors, bandwidth)):
        method = "mean"
    degree = 1 if degree is None else degree
    model = ModelOptions.from_arguments(span_kind, it, degree, kernel, extrapolate)
    execution = ExecutionOptions(device, engine, workers, progress)
    call = ParsedCall.from_arguments(y, axis, model, execution, x, weights, span)
    during = call.adapter.resolve_argument("during", during)
    call = call.map_parts(lambda part: _attach_event_mask(part, during))
    seasons: list[effect.SeasonSpec | None] = [None] * len(call.parts)
    if season is not None:
        grids = split_by_grid(call, "season", [season])
        call = ParsedCall(call.adapter, [grid.part for grid in grids])
        # Phases beyond the length of the grid would have no points.
        seasons = [(min(grid.periods[0], max(grid.grid_length, 2)), grid.flags) for grid in grids]

    def compute_part(part: LabeledBatch, season: effect.SeasonSpec | None) -> list[object]:
        spec = effect.compute_effect if season is None else effect.compute_seasonal_effect
        arrays = run_statistic(part.batch, spec, method=method, season=season)
        return [
            part.wrap_result(arrays.baseline, ABSOLUTE),
            part.wrap_result(arrays.ratio, DIMENSIONLESS),
            part.wrap_result(arrays.difference, DIFFERENCE),
        ]

    wrapped_fields = zip(*map(compute_part, call.parts, seasons), strict=True)
    result = EventEffect(*map(call.adapter.join_results, wrapped_fields))
    call = call.map_parts(lambda part: part.with_batch(part.batch.with_execution(progress=False)))
    result._call, result._method, result._season_specs = call, method, seasons
    return result
