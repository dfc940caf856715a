"""Plot a fit or a decomposition with Matplotlib, in one panel or column for each series."""

import math
import operator
from typing import Any

import numpy as np

from .._inputs.batch import Batch
from .._lib.arrays import ceil_div, to_host
from .._lib.typing import Array
from .call import LabeledBatch
from .docstrings import Data
from .fit.gaussian import BatchFit, IntervalKind
from .fit.intervals import compute_interval

try:
    from matplotlib import dates, pyplot
except ImportError as error:
    raise ImportError("plot needs Matplotlib. Install gpusmooth's plot extra.") from error

DEFAULT_PANEL_COUNT = 12
OUTLIER_WEIGHT_THRESHOLD = 0.1  # a point with a lower robustness weight is drawn as a cross


def _select_series(part: LabeledBatch, series: Any, default_count: int) -> tuple[list[str], Batch]:
    """Return the titles and a host batch of the series at the flat indices `series`."""
    batch, count = part.batch, math.prod(part.batch.shape)
    flat_indices = np.arange(min(count, default_count)) if series is None else np.atleast_1d(series)
    if (
        not flat_indices.size
        or flat_indices.dtype.kind not in "iu"
        or ((flat_indices < -count) | (flat_indices >= count)).any()
    ):
        raise ValueError(f"series={series!r} is not valid. Pass indices below {count}.")
    indices = [tuple(map(int, np.unravel_index(i % count, batch.shape))) for i in flat_indices]

    def gather_rows(array: Array) -> np.ndarray:
        rows = [to_host(array[(*map(operator.mod, index, array.shape), ...)]) for index in indices]
        return np.ma.stack(rows) if isinstance(array, np.ma.MaskedArray) else np.stack(rows)

    batch = batch.with_arrays(batch.arrays.map(gather_rows))
    titles = [part.adapter.format_title(index) for index in indices]
    return titles, batch.with_execution(device=None, engine="auto")


def _get_display_x(part: LabeledBatch, batch: Batch) -> np.ndarray:
    """Return the decoded x of `batch`, which holds the series selected from `part`."""
    x = to_host(batch.arrays.x[0]) if batch.arrays.x else np.arange(batch.y.shape[1])
    return np.broadcast_to(part.adapter.x_encoding.decode_for_display(x), batch.y.shape)


def _configure_x_axis(panel: Any, x: np.ndarray) -> np.ndarray:
    """Set up a panel's horizontal axis, and return x as it is to be drawn."""
    if x.dtype.kind == "m":
        panel.set_xlabel("seconds")
        return x / np.timedelta64(1, "s")
    if x.dtype.kind == "M":
        panel.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
        panel.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    return x


def _argsort_observed(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the indices at which the vector `values` is not NaN, sorted by `x`."""
    (indices,) = np.nonzero(~np.isnan(values))
    return indices[np.argsort(x[indices], kind="stable")]


def _plot_points(panel: Any, x: np.ndarray, y: np.ndarray, robust_weights: np.ndarray) -> None:
    is_outlier = robust_weights < OUTLIER_WEIGHT_THRESHOLD
    panel.plot(x[~is_outlier], y[~is_outlier], ".", color="0.6", markersize=3, label="points")
    panel.plot(x[is_outlier], y[is_outlier], "x", color="C3", markersize=5, label="outliers")


def plot_fit(
    batch_fit: BatchFit, series: Data, level: float | None, kind: IntervalKind, ax: Any
) -> object:
    """Plot `series` after refitting them, so that a lazy or GPU batch is not fetched in full."""
    part = batch_fit.part
    titles, batch = _select_series(part, series, DEFAULT_PANEL_COUNT)
    refit = type(batch_fit)(part.with_batch(batch))
    band = None if level is None else compute_interval(refit, refit.part, level, kind)
    y, fitted, robust_weights = map(to_host, (batch.y, refit.fitted, refit.robust_weights))
    if batch.model.family == "poisson":  # counts are drawn as rates
        y = fitted + to_host(refit.compute_residuals())
    x = _get_display_x(part, batch)
    if ax is None:
        column_count = min(len(y), 2 if len(y) == 4 else 3)
        row_count = ceil_div(len(y), column_count)
        figure_size = (max(4.2 * column_count, 7), max(2.8 * row_count, 4))
        figure = pyplot.figure(figsize=figure_size, layout="constrained")
        ax = [figure.add_subplot(row_count, column_count, i + 1) for i in range(len(y))]
    axes = np.ravel(ax)
    if len(axes) < len(y):
        raise ValueError(f"ax has {len(axes)} Axes for {len(y)} series. Select fewer with series=.")
    for row, panel in enumerate(axes[: len(y)]):
        order = _argsort_observed(x[row], robust_weights[row])
        panel_x, panel_y = _configure_x_axis(panel, x[row, order]), np.asarray(y[row, order])
        _plot_points(panel, panel_x, panel_y, robust_weights[row, order])
        panel.plot(panel_x, fitted[row, order], color="C0", label="fit")
        if band is not None:
            bounds = (to_host(bound)[row, order] for bound in band)
            panel.fill_between(panel_x, *bounds, color="C0", alpha=0.25, linewidth=0, label="band")
        panel.set_title(titles[row], fontsize="medium")
    axes[0].legend(fontsize="small")
    return axes[0].figure


def plot_decomposition(part: LabeledBatch, series: Data, season_names: list[str]) -> object:
    """Plot a column for each of `series`. `part` has the trend as y, and the rest as inputs."""
    titles, batch = _select_series(part, series, 1)
    trends, x = to_host(batch.y), _get_display_x(part, batch)
    panel_labels = ["y and trend", *season_names, "residual"]
    figure_size = (max(4.2 * len(titles), 8), 1.9 * len(panel_labels))
    figure, axes = pyplot.subplots(
        len(panel_labels),
        len(titles),
        sharex="col",
        squeeze=False,
        figsize=figure_size,
        layout="constrained",
    )
    for row, (top_panel, *season_panels, resid_panel) in enumerate(axes.T):
        order = _argsort_observed(x[row], trends[row])
        panel_x, trend = _configure_x_axis(resid_panel, x[row, order]), trends[row, order]
        inputs = {name: to_host(array)[row, order] for name, array in batch.arrays.inputs.items()}
        seasons = [inputs[f"season_{i}"] for i in range(len(season_names))]
        top_panel.plot(panel_x, trend + sum(seasons) + inputs["resid"], color="0.6", linewidth=0.8)
        top_panel.plot(panel_x, trend, color="C0")
        top_panel.set_title(titles[row], fontsize="medium")
        for panel, season in zip(season_panels, seasons, strict=True):
            panel.plot(panel_x, season, color="C0", linewidth=0.8)
        _plot_points(resid_panel, panel_x, inputs["resid"], inputs["weights"])
    for panel, name in zip(axes[:, 0], panel_labels, strict=True):
        panel.set_ylabel(name)
    return figure
