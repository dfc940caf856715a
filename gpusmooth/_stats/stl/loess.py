"""STL's rules for smoothing rows of evenly spaced values, as passes of the engine.

They are those of Cleveland, Cleveland, McRae and Terpenning (1990), as in statsmodels and R.
Missing values are this library's addition: a window holds the nearest observed points, and a
missing point is interpolated from the fits on either side, as is a point that `jump` skips.
Values, weights and masks are (rows, size), and window lengths are (rows, 1).
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from ..._engines.base import Engine, Points, Span, Windows
from ..._engines.formulas.local_fit import PassSpec
from ..._engines.fusion import fuse_rows
from ..._engines.tuning import MIN_WIDTH_FOR_FFT
from ..._lib.caching import cached
from ..._lib.typing import Array
from .convolution import Convolution
from .knots import (
    GridRows,
    Knots,
    LinearInterpolator,
    clip_index,
    compact_coordinates,
    compute_mask_ranks,
    find_end_slots,
    find_knots,
    get_observed_mask,
    interpolate_knots,
    make_interpolator,
    to_column_indices,
)

# A window is degenerate, and gets no slope, if the standard deviation of its x is below this
# fraction of the row's length.
MIN_X_STD_FRACTION = 0.001


class LoessParams(NamedTuple):
    window: int | None  # in points; None for a window that is far wider than any row
    degree: int
    jump: int  # every `jump`-th point is fitted, and the others are interpolated

    @property
    def has_last_point_window(self) -> bool:
        """Whether `jump` is so large that the last point has the window of the previous knot."""
        return self.window is not None and self.jump - 1 > self.window // 2


@dataclass
class LazyScales:
    """The `ReferenceScales` for weights of at most 1. Few passes read `y_scale`."""

    engine: Engine
    compute_y_scale: Callable[[], Array]

    @cached
    def y_scale(self) -> Array:
        return self.compute_y_scale()

    @cached
    def typical_weight(self) -> Array:
        return self.engine.arrays.scalar(1.0)


LoessSmoother = Callable[[Array, LazyScales], Array]


def make_unit_scales(engine: Engine) -> LazyScales:
    return LazyScales(engine, lambda: engine.arrays.scalar(1.0))


@fuse_rows
def compute_min_x_std(engine: Engine, lengths: Array) -> Array:
    """Return the standard deviation of x up to which a window is degenerate, (rows, 1)."""
    return MIN_X_STD_FRACTION * (engine.xp.astype(lengths, engine.value_dtype) - 1.0)


class Sentinels(NamedTuple):
    """The two points that `Neighborhoods` adds to a short row. Each field is (rows, 1)."""

    is_present: Array
    left_x: Array
    right_x: Array
    point_count: Array  # of the row, with the sentinels
    neighbor_count: Array  # of its windows, likewise


@fuse_rows
def _find_sentinels(engine: Engine, mask: Array, window: Array) -> Sentinels:
    xp, count = engine.xp, engine.rows.count_true(mask)
    first_x, last_x = find_end_slots(engine, mask, engine.rows.get_column_indices(mask))
    is_short, overhang = (window > count) & (count > 0), (window - count) // 2
    count = xp.where(is_short, count + 2, count)
    window = xp.where(is_short, count, xp.where(count > 0, window, 1))
    return Sentinels(is_short, first_x - overhang, last_x + overhang, count, window)


@fuse_rows
def _find_source_columns(engine: Engine, x: Array, sentinels: Sentinels) -> tuple[Array, Array]:
    """Return the column of each point of `x` and a weight of 1. Sentinels and padding get 0."""
    xp, ranks = engine.xp, engine.rows.get_column_indices(x)
    first_rank = xp.astype(sentinels.is_present, engine.index_dtype)
    is_point = (ranks >= first_rank) & (ranks < sentinels.point_count - first_rank)
    columns = xp.astype(xp.where(is_point, x, 0.0), engine.index_dtype)
    return columns, xp.astype(is_point, engine.value_dtype)


@fuse_rows
def _gather_columns(engine: Engine, values: Array, columns: Array, factors: Array | None) -> Array:
    """Return the `columns` of each row of `values`, times `factors` unless that is None."""
    values = engine.rows.gather(values, columns)
    return values if factors is None else values * factors


@fuse_rows
def _fill_empty_windows(
    engine: Engine,
    fit: Array,
    values: Array,
    target_x: Array,
    target_count: Array,
    first_x: Array,
    last_x: Array,
) -> Array:
    """Replace NaN in `fit` by the point's value, or beyond an end by the result at that end."""
    xp, rows, columns = engine.xp, engine.rows, to_column_indices(engine, target_x)
    point_columns = xp.minimum(xp.maximum(columns, first_x), last_x)
    point_indices = rows.get_column_indices(fit) - xp.sign(columns - point_columns)
    point_fit = rows.gather(fit, clip_index(engine, point_indices, target_count - 1))
    point_fit = xp.where(xp.isnan(point_fit), rows.gather(values, point_columns), point_fit)
    return xp.where(xp.isnan(fit), point_fit, fit)


class Neighborhoods:
    """The windows of `targets`, each of which holds the `window` nearest points of its row.

    A window for more points than the row has is widened by half of the excess. Two sentinel points
    of weight 0, that far beyond the ends of the row, make the engine's search find that radius.
    """

    def __init__(
        self, engine: Engine, rows: GridRows, targets: Points, window: Array, max_window: int
    ) -> None:
        xp, columns = engine.xp, engine.arrays.arange(rows.size)
        self.engine, self.targets = engine, targets
        self.source_columns: Array | None = None  # of the points; None for the identity
        self.unit_weights = engine.arrays.full((1, rows.size), 1.0)
        x, count = xp.astype(columns, engine.coord_dtype), engine.arrays.scalar(rows.size)
        if rows.observed_mask is not None or max_window > rows.size:
            mask = get_observed_mask(engine, rows)
            sentinels = _find_sentinels(engine, mask, window)
            is_present, left_x, right_x, count, window = sentinels
            x = xp.concat([left_x, xp.broadcast_to(columns, mask.shape), right_x], axis=1)
            x = compact_coordinates(engine, x, xp.concat([is_present, mask, is_present], axis=1))
            self.source_columns, self.unit_weights = _find_source_columns(engine, x, sentinels)
        self.points, max_window = Points(x, count), min(max_window, rows.size + 2)
        self._span = Span(xp.astype(window, engine.coord_dtype), False, max_window)
        self._windows_by_degree: dict[int, Windows] = {}

    def get_windows(self, degree: int) -> Windows:
        if degree not in self._windows_by_degree:
            self._windows_by_degree[degree] = self.engine.find_windows(
                self.points, self.targets, self._span, PassSpec("tricube", degree)
            )
        return self._windows_by_degree[degree]

    def to_engine_order(self, values: Array) -> Array:
        columns = self.source_columns
        return values if columns is None else _gather_columns(self.engine, values, columns, None)

    def gather_weights(self, weights: Array | None) -> Array:
        """Return `weights`, or 1 if None, in engine order, with 0 at sentinels and padding."""
        if weights is None:
            return self.unit_weights
        if self.source_columns is None:
            return weights
        return _gather_columns(self.engine, weights, self.source_columns, self.unit_weights)


class WeightedLoess:
    """A `LoessSmoother` for the targets of `neighborhoods`, under fixed `weights`."""

    def __init__(self, loess: "Loess", neighborhoods: Neighborhoods, weights: Array | None) -> None:
        self.loess, self.neighborhoods = loess, neighborhoods
        self.weights = neighborhoods.gather_weights(weights)
        # The first pass finds the degenerate windows, unless there can be none.
        self._is_degeneracy_known = loess.params.degree == 0 or (
            weights is None and loess.has_wide_windows
        )
        self._degenerate_mask: Array | None = None

    def _find_degenerate_windows(self, influence: Array) -> Array | None:
        """Return the mask of degenerate windows, or None. `influence` usually rules them out.

        A host synchronization costs a GPU less than the passes that it saves.
        """
        engine, xp, loess = self.loess.engine, self.loess.engine.xp, self.loess
        if not engine.rows.any_true(influence > 0.999 / loess.max_degenerate_weight):
            return None
        x, half_size = self.neighborhoods.points.values, 0.5 * loess.rows.size
        x = xp.where(self.neighborhoods.unit_weights > 0.0, x / half_size - 1.0, 0.0)
        x, shape = xp.astype(x, engine.value_dtype), (self.weights.shape[0], x.shape[1])
        windows = self.neighborhoods.get_windows(0)
        scales = make_unit_scales(engine)
        mean, mean_square = (
            windows.smooth(self.weights, xp.broadcast_to(power, shape), scales)[0]
            for power in (x, x * x)
        )
        min_std = compute_min_x_std(engine, loess.rows.lengths) / half_size
        mask = mean_square - mean * mean <= min_std**2
        return mask if engine.rows.any_true(mask) else None

    def __call__(self, values: Array, scales: LazyScales) -> Array:
        y = self.neighborhoods.to_engine_order(values)
        windows = self.neighborhoods.get_windows(self.loess.params.degree)
        fit, influence = windows.smooth(
            self.weights, y, scales, needs_influence=not self._is_degeneracy_known
        )
        if not self._is_degeneracy_known:
            self._degenerate_mask = self._find_degenerate_windows(influence)
            self._is_degeneracy_known = True
        if self._degenerate_mask is None:
            return fit
        mean, _ = self.neighborhoods.get_windows(0).smooth(self.weights, y, scales)
        return self.loess.engine.xp.where(self._degenerate_mask, mean, fit)


class Loess:
    """The smoother of `rows` under `params`. Results have `margin` (0 or 1) more slots at each end.

    `window` gives each row its own window length, up to `params.window`, which is the default.
    """

    def __init__(
        self,
        engine: Engine,
        rows: GridRows,
        params: LoessParams,
        window: Array | None = None,
        margin: int = 0,
    ) -> None:
        assert params.window is not None
        self.engine, self.rows, self.params, self.margin = engine, rows, params, margin
        self.max_window = params.window
        window = engine.arrays.scalar(params.window) if window is None else window
        self._interpolator: LinearInterpolator | None = None
        # The last point's window and its mask among the targets, if `jump` makes it a special case.
        self._last_point_window: tuple[Neighborhoods, Array] | None = None
        if rows.observed_mask is None and params.jump == 1:
            width = rows.size // 2 if rows.parent_size else rows.size + 2 * margin
            x = engine.xp.astype(engine.arrays.arange(width) - margin, engine.coord_dtype)
            targets = Points(x, engine.arrays.scalar(width))
            self._end_x = engine.arrays.scalar(0), engine.arrays.scalar(rows.size - 1)
        else:
            knots = find_knots(engine, rows, window, params.jump, margin)
            x = compact_coordinates(engine, knots.columns, knots.mask)
            self._interpolator = make_interpolator(
                engine, knots.mask, x, knots.knot_count, is_compact=True
            )
            targets = Points(x - margin if margin else x, knots.knot_count)
            self._end_x = knots.first_x, knots.last_x
            if params.has_last_point_window:
                is_last = targets.values == engine.xp.astype(knots.last_x, engine.coord_dtype)
                self._last_point_window = self._find_last_point_window(knots, window), is_last
        self._neighborhoods = Neighborhoods(engine, rows, targets, window, self.max_window)
        # Weights of at most 1 that add up to m, one step apart, have a variance of at least
        # (m² - 1) / 12. So this bounds a degenerate window's weight, and its inverse the influence.
        min_std = MIN_X_STD_FRACTION * ((rows.parent_size or rows.size) - 1)
        self.max_degenerate_weight = sqrt(1.0 + 12.0 * min_std**2)
        is_wide = min(self.max_window, rows.size) - 1 > 2.0 * self.max_degenerate_weight
        self.has_wide_windows = rows.observed_mask is None and is_wide

    def _find_last_point_window(self, knots: Knots, window: Array) -> Neighborhoods:
        """Return the window of each row's last point, which ends where the previous knot's does."""
        engine, xp, jump, count = self.engine, self.engine.xp, self.params.jump, knots.point_count
        mask = get_observed_mask(engine, self.rows)
        previous_rank = xp.where(count > jump, (count - 1) // jump * jump, count)
        end_rank = xp.maximum(previous_rank + window // 2 + 1, window)
        last_point = Points(xp.astype(knots.last_x, engine.coord_dtype), xp.sign(count))
        mask = mask & (compute_mask_ranks(engine, mask) < end_rank)
        prefix_rows = self.rows._replace(observed_mask=mask)
        return Neighborhoods(engine, prefix_rows, last_point, window, self.max_window)

    @cached
    def _unweighted_smoother(self) -> LoessSmoother:
        """Wide windows over complete rows are a convolution, with a pass only near the ends."""
        engine, xp, rows, window = self.engine, self.engine.xp, self.rows, self.max_window
        can_convolve = self._interpolator is None and not self.margin and xp is np
        if not (can_convolve and MIN_WIDTH_FOR_FFT <= window <= rows.size // 2):
            return self._make_pass_smoother(None)
        end_rows = GridRows(window, rows.lengths, parent_size=rows.size)
        smooth_ends = Loess(engine, end_rows, self.params)._make_pass_smoother(None)
        convolution = Convolution(rows.size, window)

        def smooth_by_convolution(values: Array, scales: LazyScales) -> Array:
            end_values = xp.concat([values[:, :window], values[:, : -window - 1 : -1]])
            end_scales = LazyScales(engine, lambda: xp.tile(scales.y_scale, (2, 1)))
            end_fits = smooth_ends(end_values, end_scales)
            start_fit, end_fit = end_fits[: len(values)], end_fits[len(values) :, ::-1]
            return xp.concat([start_fit, convolution.smooth(values), end_fit], axis=1)

        return smooth_by_convolution

    def make_smoother(self, weights: Array | None) -> LoessSmoother:
        """Return the smoother under `weights`, which are at most 1 and are not broadcast."""
        return self._unweighted_smoother if weights is None else self._make_pass_smoother(weights)

    def _make_pass_smoother(self, weights: Array | None) -> LoessSmoother:
        engine, targets, interpolator = self.engine, self._neighborhoods.targets, self._interpolator
        smooth_targets = WeightedLoess(self, self._neighborhoods, weights)
        last_neighborhoods, is_last = self._last_point_window or (None, None)
        smooth_last_point = last_neighborhoods and WeightedLoess(self, last_neighborhoods, weights)

        def smooth_rows(values: Array, scales: LazyScales) -> Array:
            fit = smooth_targets(values, scales)
            if smooth_last_point:
                fit = engine.xp.where(is_last, smooth_last_point(values, scales), fit)
            may_be_empty = weights is not None or smooth_last_point
            if may_be_empty and engine.rows.may_have_true(lambda: engine.xp.isnan(fit)):
                fit = _fill_empty_windows(
                    engine, fit, values, targets.values, targets.point_count, *self._end_x
                )
            return fit if interpolator is None else interpolate_knots(engine, interpolator, fit)

        return smooth_rows
