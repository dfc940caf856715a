"""The three steps of STL's inner loop: the cycle-subseries, the low-pass filter and the trend.

A smoother is one `Engine.smooth_grid` where the engine supports its size, and otherwise a `Loess`.
Values and weights are (B, size), on the series' regular grid.
"""

from collections.abc import Callable

from ..._engines import tuning
from ..._engines.base import Engine, Points
from ..._engines.fusion import fuse_rows
from ..._engines.grid_windows import GridWindows
from ..._lib.arrays import ceil_div, take_rows
from ..._lib.typing import Array
from ..prepare.grid import repeat_rows
from .knots import GridRows, compact_coordinates, find_knots, get_observed_mask, interpolate_knots
from .loess import LazyScales, Loess, LoessParams, compute_min_x_std, make_unit_scales
from .phases import Phases, split_phases

# From y and a baseline or None to the fit of their difference.
Smoother = Callable[[Array, Array | None], Array]
# From weights of at most 1, or None, and the scales of y to the smoother under those weights.
SmootherFactory = Callable[[Array | None, LazyScales], Smoother]


def concat_columns(engine: Engine, arrays: list[Array]) -> Array:
    """Concatenate `arrays` along axis 1, or return the only one without a copy."""
    return engine.xp.concat(arrays, axis=1) if len(arrays) > 1 else arrays[0]


def prefers_dense_matrix(engine: Engine, size: int) -> bool:
    """Return whether a linear function of rows of `size` slots is faster as a matrix product."""
    return engine.is_async and size <= tuning.MAX_SIZE_FOR_DENSE_MATRIX


def _subtract_baseline(y: Array, baseline: Array | None) -> Array:
    return y if baseline is None else y - baseline


def _build_grid_pass(
    engine: Engine, rows: GridRows, params: LoessParams, window: Array, period: int, margin: int
) -> SmootherFactory:
    """Return the smoother of `rows`, of which each series has `period`, as one kernel."""
    mask = get_observed_mask(engine, rows)
    knots = find_knots(engine, rows._replace(observed_mask=mask), window, params.jump, margin)
    windows = GridWindows(
        Points(compact_coordinates(engine, knots.columns[:, : rows.size], mask), knots.point_count),
        Points(compact_coordinates(engine, knots.columns, knots.mask), knots.knot_count),
        window,
        compute_min_x_std(engine, rows.lengths),
        params.degree,
        period,
        margin,
    )
    return lambda weights, _: lambda y, baseline: engine.smooth_grid(windows, weights, y, baseline)


def _can_use_grid_pass(engine: Engine, params: LoessParams, size: int, slot_count: int) -> bool:
    """Return whether `Engine.smooth_grid` supports rows of `size`, with `slot_count` per series."""
    assert params.window is not None
    is_supported = engine.can_smooth_grid(slot_count, min(params.window, size))
    return is_supported and not params.has_last_point_window


def build_series_smoother(engine: Engine, rows: GridRows, params: LoessParams) -> SmootherFactory:
    """Return the smoother along each whole series."""
    assert params.window is not None
    if _can_use_grid_pass(engine, params, rows.size, rows.size):
        return _build_grid_pass(engine, rows, params, engine.arrays.scalar(params.window), 1, 0)
    loess = Loess(engine, rows, params)

    def make_smoother(weights: Array | None, scales: LazyScales) -> Smoother:
        smooth_rows = loess.make_smoother(weights)
        return lambda y, baseline: smooth_rows(_subtract_baseline(y, baseline), scales)

    return make_smoother


@fuse_rows
def _compute_impulse_responses(
    engine: Engine, input_slots: Array, output_slots: Array, period: Array
) -> tuple[Array, Array]:
    """Return the matrix that drops a cycle at each end, and that of `compute_cycle_means`.

    Two moving sums of `period` values make a triangular filter, and the third adds three shifts.
    """
    xp, lags = engine.xp, input_slots - output_slots - period
    triangles = [period - abs(lags + shift) for shift in (-1, 0, 1)]
    sums = sum(xp.where(triangle > 0, triangle, 0) for triangle in triangles)
    means = xp.astype(sums, engine.value_dtype) / xp.astype(3 * period * period, engine.value_dtype)
    return xp.astype(lags == 0, engine.value_dtype), means


def build_low_pass_filter(
    engine: Engine, rows: GridRows, period: int, params: LoessParams
) -> Callable[[Array, LazyScales], Array]:
    """Return the function from the smoothed cycles, (B, size + 2 × period), to the season."""
    make_smoother = build_series_smoother(engine, rows, params)

    def remove_drift(cycles: Array, scales: LazyScales) -> Array:
        drift = make_smoother(None, scales)(engine.rows.compute_cycle_means(cycles, period), None)
        return cycles[:, period:-period] - drift

    width = rows.size + 2 * period
    if rows.observed_mask is not None or not prefers_dense_matrix(engine, width):
        return remove_drift
    slots = engine.arrays.arange(width)
    trim_matrix, mean_matrix = _compute_impulse_responses(
        engine, slots.mT, slots[:, : rows.size], engine.arrays.scalar(period)
    )
    matrix = trim_matrix - make_smoother(None, make_unit_scales(engine))(mean_matrix, None)
    return lambda cycles, _: cycles @ matrix


class PhaseGroups:
    """The phases of each series as rows of a `Loess`, which adds a cycle at each end.

    Phases that have the same number of points, and none missing, share their windows. So without
    `masked_rows`, the first phases of a series that ends within a cycle form a separate group.
    """

    def __init__(
        self,
        engine: Engine,
        size: int,
        period: int,
        params: LoessParams,
        masked_rows: GridRows | None,
        window: Array | None,
    ) -> None:
        self.engine, xp, (full_cycle_count, remainder) = engine, engine.xp, divmod(size, period)
        phase_ranges = [(0, remainder, full_cycle_count + 1), (remainder, period, full_cycle_count)]
        if masked_rows is not None:
            phase_ranges = [(0, period, masked_rows.size)]
        self._groups: list[tuple[Array, Loess]] = []  # input columns, and their smoother
        slots, offset = engine.arrays.arange(size + 2 * period), 0
        self._output_indices = xp.zeros_like(slots)  # into the groups' concatenated fits
        for start, stop, cycle_count in phase_ranges:
            if start == stop:
                continue
            phases = engine.arrays.arange(stop - start) + start
            columns = xp.reshape(phases.mT + period * engine.arrays.arange(cycle_count), (1, -1))
            if masked_rows is not None:
                columns = xp.where(columns < size, columns, 0)
            rows = masked_rows or GridRows(cycle_count, engine.arrays.scalar(cycle_count))
            self._groups.append((columns, Loess(engine, rows, params, window, margin=1)))
            slot_phases = slots % period - start
            indices = offset + slot_phases * (cycle_count + 2) + slots // period
            self._output_indices = xp.where(slot_phases >= 0, indices, self._output_indices)
            offset += (stop - start) * (cycle_count + 2)

    def make_smoother(self, weights: Array | None, scales: LazyScales) -> Smoother:
        engine, xp = self.engine, self.engine.xp

        def make_group_smoother(columns: Array, loess: Loess) -> Callable[[Array], Array]:
            def to_phase_rows(array: Array) -> Array:
                return xp.reshape(take_rows(xp, array, columns), (-1, loess.rows.size))

            row_count = columns.shape[1] // loess.rows.size
            row_scales = LazyScales(engine, lambda: repeat_rows(engine, scales.y_scale, row_count))
            smoother = loess.make_smoother(None if weights is None else to_phase_rows(weights))
            return lambda y: xp.reshape(smoother(to_phase_rows(y), row_scales), (y.shape[0], -1))

        smoothers = [make_group_smoother(*group) for group in self._groups]

        def smooth_phases(y: Array, baseline: Array | None) -> Array:
            y = _subtract_baseline(y, baseline)
            fits = concat_columns(engine, [smoother(y) for smoother in smoothers])
            return take_rows(xp, fits, self._output_indices)

        return smooth_phases


def build_subseries_smoother(
    engine: Engine, rows: GridRows, period: int, params: LoessParams, phases: Phases | None
) -> SmootherFactory:
    """Return the smoother of each phase from cycle to cycle. Its results have two more cycles.

    `phases` are those of `rows` if they have missing values, and otherwise None.
    """
    window = None
    if params.window is None:
        params = params._replace(window=10 * rows.size + 1)
        window = None if phases is None else repeat_rows(engine, 10 * rows.lengths + 1, period)
    assert params.window is not None
    cycle_count = ceil_div(rows.size, period)
    if _can_use_grid_pass(engine, params, cycle_count, (cycle_count + 2) * period):
        phase_rows = (phases or split_phases(engine, rows, period)).rows
        window = engine.arrays.scalar(params.window) if window is None else window
        make_smoother = _build_grid_pass(engine, phase_rows, params, window, period, 1)
    else:
        masked_rows = None if phases is None else phases.rows
        groups = PhaseGroups(engine, rows.size, period, params, masked_rows, window)
        make_smoother = groups.make_smoother
    if phases is None or (interpolator := phases.interpolator) is None:
        return make_smoother

    def make_interpolating_smoother(weights: Array | None, scales: LazyScales) -> Smoother:
        smoother = make_smoother(weights, scales)
        return lambda y, baseline: interpolate_knots(engine, interpolator, smoother(y, baseline))

    return make_interpolating_smoother
