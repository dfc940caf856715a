"""The statistics of a quantile fit: its curve, within the range of y, and its working series."""

from ..._engines.base import Engine
from ..._engines.fusion import fuse_rows
from ..._inputs.chunk import Chunk
from ..._lib.arrays import apply_nan_safe, take_rows
from ..._lib.typing import Array
from ..formulas import clip_to_bounds
from ..prepare.gaps import interpolate_gaps
from ..prepare.series import PreparedSeries
from ..ranks import convert_point_count
from ..spec import PER_TARGET, WIDE_PER_POINT, declare_statistic
from ..working_series import WorkingSeries, make_unit_scales
from . import formulas
from .irls import is_frequent_extreme, run_irls

MAX_RELATIVE_SLOPE = 10.0  # of a bound past the ends, in ranges of y per extent of x


@fuse_rows
def _undo_scaling(engine: Engine, values: Array, y_scale: Array, center: Array) -> Array:
    return apply_nan_safe(lambda finite_values: finite_values * y_scale, values) + center


def _clip_to_range(series: PreparedSeries, curve: Array) -> Array:
    """Clip `curve`, (B, M) in input order, to the range of y, which widens past the ends of x.

    An extreme that many points have, such as the 0 of rain, is a bound there too.
    """
    engine, xp, summary = series.engine, series.engine.xp, series.summary
    lower, upper = summary.minimum, summary.maximum
    if series.has_separate_targets and series.period is None:
        x, targets = series.points.values, series.targets.values
        first_x, last_x = x[:, :1], take_rows(xp, x, summary.max_rank)
        distance = formulas.compute_extrapolation_ratio(targets, first_x, last_x)
        distance = series.targets.to_input_order(distance)
        distance = xp.astype(xp.where(xp.isnan(distance), 0.0, distance), engine.value_dtype)
        margin = MAX_RELATIVE_SLOPE * summary.range * distance
        point_count = convert_point_count(engine, series.point_count)
        has_lower_bound, has_upper_bound = (
            is_frequent_extreme(engine, summary.y, extreme, point_count)
            for extreme in (lower, upper)
        )
        lower = xp.where(has_lower_bound, lower, lower - margin)
        upper = xp.where(has_upper_bound, upper, upper + margin)
    lower, upper = series.to_input_units(lower), series.to_input_units(upper)
    return clip_to_bounds(curve, lower, upper)


@declare_statistic("quantile_clip", PER_TARGET, inputs=("curve",))
def clip_curve(chunk: Chunk, curve: Array) -> Array:
    """Clip `curve`, which is at the chunk's targets, as `lowess` does."""
    return _clip_to_range(PreparedSeries(chunk), curve)


@declare_statistic("quantile_lowess", PER_TARGET)
def compute_quantile_curve(chunk: Chunk) -> Array:
    series = PreparedSeries(chunk)
    engine, result = chunk.engine, run_irls(series)
    if series.has_separate_targets:
        values, weights = result.shift_values(engine), result.working_series.weights
        fit = series.target_windows.smooth(weights, values, make_unit_scales(series, weights))[0]
        fit = interpolate_gaps(series, fit, lambda: result.shift_fit(engine))
    else:
        fit = result.shift_fit(engine)
    fit = series.to_input_units(_undo_scaling(engine, fit, result.y_scale, series.center))
    return _clip_to_range(series, series.finalize_output(fit))


@declare_statistic("quantile_working_series", dict.fromkeys(WorkingSeries._fields, WIDE_PER_POINT))
def compute_working_series(chunk: Chunk) -> WorkingSeries:
    series = PreparedSeries(chunk)
    result = run_irls(series)
    values = series.undo_centering(result.shift_values(chunk.engine) * result.y_scale)
    return result.working_series._replace(values=values).to_input_order(series)
