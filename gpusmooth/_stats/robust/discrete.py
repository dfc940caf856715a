"""Series with tied values: outcomes, counts, rain, sales after a launch, and rounded readings.

The bisquare pulls their curve to the mode, so a fraction, `blend`, of the weight that it removes is
restored to every point but a gross error. `blend` is 0 for continuous values and 1 for the local
mean. It is a continuous function of counts and of ratios of y, so one more tie changes it little
and the unit of y does not change it. docs/method.md has the rules.

A *level* is a distinct value of y, an *event* is a nonzero value, and a *dropout* is a spurious 0.
"""

from math import inf, log
from typing import NamedTuple

import numpy as np

from ..._engines.base import Engine
from ..._engines.formulas.adaptive import (
    FILL_VALUE_DISTANCE_RATIO,
    MAX_DISCRETE_LEVELS,
    MIN_TIE_FRACTION,
    clip_value,
    has_one_sided_extreme,
    is_fill_distance,
    is_frequent,
)
from ..._engines.formulas.robust import BISQUARE_CUTOFF, equals_either
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot, safe_divide, supports_autograd
from ..._lib.typing import Array, Namespace
from .. import formulas
from ..formulas import clip_below, compute_ramp
from ..prepare.base import PreparedData
from ..prepare.series import PreparedSeries
from .levels import Levels, OrderStatistics, find_levels

# Each pair is the interval over which a ramp goes from 0 to 1.
ZERO_FRACTIONS = (MIN_TIE_FRACTION, 0.12)  # of zeros, where the other values extend down to 0
DROPOUT_FRACTIONS = (0.15, 0.32)  # of zeros, where they do not
COUNT_LEVELS = (MAX_DISCRETE_LEVELS, 24.0)  # of distinct values, where they extend down to 0
MEASUREMENT_LEVELS = (16.0, 8.0)  # and where they do not
TIED_FRACTIONS = (0.5, 0.7)  # from 0.5 on, a single tied value is the median
VARIATION_COEFFICIENTS = (0.2, 0.55)  # of the nonzero values
OPPOSITE_SIGN_FRACTIONS = (0.22, 0.07)
NEAR_DEVIATION_FRACTIONS = (0.0, 0.045)  # of points near the median that differ from it
FAR_DEVIATION_FRACTIONS = (0.04, 0.12)  # the same for points far from it
FAR_LEVELS = (3.0, 9.0)  # and the number of distinct values that those need
MIN_RAMP_LENGTH = 17.0  # of a ramp over a count of points

MIN_EVENTS_FOR_SCALE = 5  # fewer cannot show that a far larger value is a fill value
# The cutoffs over the distance between levels or the upper decile of counts, and over the upper
# decile of zero-inflated values, whose tail is far longer.
LEVEL_CUTOFF, EVENT_CUTOFF = 7.5, 30.0
# Rounding the dispersion to this many steps makes `blend` piecewise constant, with gradient 0.
DISPERSION_STEP_COUNT = 64.0


class WeightRestoration(NamedTuple):
    """One rule's arguments of `restore_weight`, each (B, 1)."""

    blend: Array  # from 0 for the bisquare to 1 for the local mean
    cutoff: Array  # the absolute residual from which a point is a gross error


class Restorations(NamedTuple):
    level_rule: WeightRestoration  # for values on a few levels
    zero_rule: WeightRestoration  # for values among which 0 is common


class CutoffTerms(NamedTuple):
    """What the cutoffs, and so their gradients, depend on. Each is (B, 1).

    The distance between levels is the mean of the smallest quarter of the nonzero distances to
    the median, which are those up to `quartile_distance`.
    """

    quartile_distance: Array
    inner_weight: Array  # in that mean, of a point that is nearer than `quartile_distance`
    edge_weight: Array  # and of one at `quartile_distance`
    decile_y: Array  # the event at the upper decile of their magnitudes, or 0 without events
    dispersion: Array

    def compute_distance_weights(self, xp: Namespace, distances: Array) -> Array:
        """Return the weight of each of the `distances` to the median in that between levels."""
        is_inner = distances < self.quartile_distance
        weights = xp.where(is_inner, self.inner_weight, self.edge_weight)
        return xp.where((distances > 0.0) & (distances <= self.quartile_distance), weights, 0.0)


class Discreteness(NamedTuple):
    """The two rules for each series, and the smallest distance between its values."""

    restorations: Restorations
    blend: Array  # the fraction that both rules restore together
    step: Array  # times `blend`, so 0 for continuous values
    cutoff_terms: CutoffTerms


def compute_scale_floor(restorations: Restorations) -> Array:
    """Return the residual scale at which the bisquare would reject only the gross errors."""
    level_rule, zero_rule = restorations
    weighted_cutoff = level_rule.blend * level_rule.cutoff + zero_rule.blend * zero_rule.cutoff
    return weighted_cutoff / BISQUARE_CUTOFF


@fuse_rows
def _find_fill_mask(
    engine: Engine,
    centered_y: Array,
    multiplicities: Array | None,  # of each column, or None if all are 1
    order: OrderStatistics,
    min_ratio: float,
) -> Array:
    xp, distances = engine.xp, abs(centered_y)
    max_distance = xp.max(distances, axis=1, keepdims=True)
    other_distances = xp.where(distances < max_distance, distances, 0.0)
    next_distance = xp.max(other_distances, axis=1, keepdims=True)
    is_one_sided = has_one_sided_extreme(order.minimum, order.median, order.maximum)
    mask = (distances == max_distance) & is_one_sided
    count = xp.astype(engine.rows.count_true(mask), engine.value_dtype)
    count = count if multiplicities is None else count * multiplicities
    return mask & is_fill_distance(max_distance, next_distance, count, min_ratio)


def find_fill_values(data: PreparedData, min_ratio: float = FILL_VALUE_DISTANCE_RATIO) -> Array:
    """Return the mask of a value, such as -9999, `min_ratio` times as distant as all the others."""
    order = OrderStatistics.from_summary(data.summary)
    return _find_fill_mask(data.engine, data.y, None, order, min_ratio)


class TieStatistics:
    """The terms of each row's `Discreteness`, (B, 1), from arrays with a column for each level."""

    def __init__(
        self,
        engine: Engine,
        levels: Levels,
        order: OrderStatistics,
        center: Array,
        min_ramp_length: float,
    ) -> None:
        xp, rows, median = engine.xp, engine.rows, order.median
        self.engine, self.xp, self.levels, self.median = engine, xp, levels, median
        self.min_ramp_length = min_ramp_length
        self.active_count = xp.astype(order.point_count, engine.value_dtype)
        self.point_count = clip_below(self.active_count, 1.0)

        stops = xp.minimum(levels.stops, self.active_count)
        self.starts = rows.shift(stops, 1, 0.0)
        self.multiplicities = stops - self.starts
        is_level = self.multiplicities > 0.0
        self.level_count = xp.astype(rows.count_true(is_level), engine.value_dtype)
        self.y = self._gather_sorted(self.starts, is_level)
        has_previous = is_level & (self.starts > 0.0)
        steps = self.y - self._gather_sorted(self.starts - 1.0, has_previous)
        self.min_distance = xp.min(xp.where(has_previous, steps, inf), axis=1, keepdims=True)

        offsets = self.y - median
        self.distances, deviation_mask = abs(offsets), offsets != 0.0
        self.deviation_count = self._count_points(deviation_mask)
        self.quartile_distance = self._select_quartile_distance(is_level)
        count_above, count_below = (
            self._count_points(abs(offsets - offset) < 0.01 * self.quartile_distance)
            for offset in (self.quartile_distance, -self.quartile_distance)
        )
        # There is a level at that distance if it has too many points for a coincidence.
        tie_count = count_above + count_below
        has_level = (10.0 * tie_count > self.deviation_count) & (tie_count > 2.0)
        self.is_two_sided = (count_above > 0.0) & (count_below > 0.0) & has_level
        self.is_adjacent_to_zero = self.quartile_distance == abs(median)

        # One negative level among zeros is a fill value, and several are negated events.
        is_mostly_negative = rows.count_true(self.y < 0.0) > rows.count_true(self.y > 0.0) + 1
        self.is_negated = (median < 0.0) | ((median == 0.0) & is_mostly_negative)
        self.magnitudes = xp.where(self.is_negated, -self.y, self.y)
        # A median that is not one level among others is a baseline, as 0 is, and not an event.
        is_median_event = has_level | self.is_adjacent_to_zero
        self.event_mask = (self.magnitudes > 0.0) & (deviation_mask | is_median_event)
        centered_y = xp.where(is_level, self.y - center, 0.0)
        fill_arguments = centered_y, self.multiplicities, order, FILL_VALUE_DISTANCE_RATIO
        scale_mask = self.event_mask & ~_find_fill_mask(engine, *fill_arguments)
        has_enough_events = self._count_points(scale_mask) >= MIN_EVENTS_FOR_SCALE
        can_exclude_fills = has_enough_events | (median != 0.0)
        self.upper_decile = self._select_upper_decile(
            xp.where(can_exclude_fills, scale_mask, self.event_mask)
        )

    def _gather_sorted(self, indices: Array, mask: Array) -> Array:
        """Return the sorted y at the float `indices` in `mask`, and the median elsewhere."""
        engine, xp = self.engine, self.xp
        indices = xp.astype(xp.where(mask, indices, 0.0), engine.index_dtype)
        return xp.where(mask, engine.rows.gather(self.levels.sorted_y, indices), self.median)

    def _sum_over_points(self, level_values: Array) -> Array:
        return self.xp.sum(self.multiplicities * level_values, axis=1, keepdims=True)

    def _count_points(self, level_mask: Array) -> Array:
        return self._sum_over_points(self.xp.astype(level_mask, self.engine.value_dtype))

    def _compute_rank(self, count: Array, tau: float) -> Array:
        """Return the index, among `count` sorted values, of the one nearest to quantile `tau`."""
        return clip_below(self.xp.floor(tau * (count - 1.0) + 0.51), 0.0)

    def _select_quartile_distance(self, is_level: Array) -> Array:
        """Return the lower quartile of the nonzero distances to the median, or 0 if none exist.

        The k points nearest to the median are consecutive in the sorted row. So the kth smallest
        distance is the minimum, over the runs of k points, of the larger distance of a run's ends.
        """
        xp, median_count = self.xp, self.active_count - self.deviation_count
        last_indices = self.starts + (median_count + self._compute_rank(self.deviation_count, 0.25))
        is_run = is_level & (last_indices < self.active_count)
        last_distances = abs(self._gather_sorted(last_indices, is_run) - self.median)
        run_distances = xp.where(is_run, xp.maximum(self.distances, last_distances), inf)
        distance = xp.min(run_distances, axis=1, keepdims=True)
        return xp.where(distance < inf, distance, 0.0)

    def _select_upper_decile(self, level_mask: Array) -> Array:
        """Return the upper decile of the magnitudes in `level_mask`, or 0 if it has no point."""
        xp, count = self.xp, self._count_points(level_mask)
        rank = self._compute_rank(count, 0.9)
        rank = xp.where(self.is_negated, count - 1.0 - rank, rank)
        multiplicities = xp.where(level_mask, self.multiplicities, 0.0)
        stops = xp.cumulative_sum(multiplicities, axis=1)
        has_rank = (stops - multiplicities <= rank) & (rank < stops)
        return xp.sum(xp.where(has_rank, self.magnitudes, 0.0), axis=1, keepdims=True)

    def compute_cutoff_terms(self) -> CutoffTerms:
        xp, distance, decile = self.xp, self.quartile_distance, self.upper_decile
        quartile_count = self._compute_rank(self.deviation_count, 0.25) + 1.0
        inner_count = self._count_points((self.distances > 0.0) & (self.distances < distance))
        edge_count = clip_below(self._count_points(self.distances == distance), 1.0)
        # With a median of 0, only events set the distance, and fill values do not.
        is_fill = (self.median == 0.0) & (distance > decile)
        inner_weight = xp.where(is_fill, 0.0, 1.0 / quartile_count)
        edge_weight = inner_weight * (quartile_count - inner_count) / edge_count
        decile_y = xp.where(self.is_negated, -decile, decile)
        dispersion = self._compute_dispersion()
        return CutoffTerms(distance, inner_weight, edge_weight, decile_y, dispersion)

    def compute_level_distance(self, terms: CutoffTerms) -> Array:
        """Return the distance between levels, as `CutoffTerms` defines it."""
        xp, sorted_y = self.xp, self.levels.sorted_y
        if supports_autograd(sorted_y):  # a sum over the points splits the gradient among ties
            distances = xp.where(sorted_y < inf, abs(sorted_y - self.median), 0.0)
            return row_dot(terms.compute_distance_weights(xp, distances), distances)
        weights = terms.compute_distance_weights(xp, self.distances)
        return self._sum_over_points(weights * self.distances)

    def _compute_count_ramp(self, count: Array, start: Array | float, end: Array | float) -> Array:
        arguments = count, self.point_count, start, end, self.min_ramp_length
        return formulas.compute_count_ramp(*arguments)

    def _compute_dispersion(self) -> Array:
        """Return a score from 0 to 1 for nonzero values that have one sign and extend down to 0."""
        xp = self.xp
        decile = xp.where(self.upper_decile > 0.0, self.upper_decile, 1.0)
        winsorized_y = xp.minimum(xp.where(self.event_mask, self.magnitudes, 0.0), decile) / decile
        total, sum_of_squares = map(self._sum_over_points, (winsorized_y, winsorized_y**2))
        event_count = self._count_points(self.event_mask)
        moment_ratio = sum_of_squares * event_count / xp.where(total > 0.0, total, 1.0) ** 2
        variation_coefficient = xp.sqrt(clip_below(moment_ratio - 1.0, 1e-6))
        opposite_fraction = self._count_points(self.magnitudes < 0.0) / self.point_count
        dispersion = compute_ramp(variation_coefficient, *VARIATION_COEFFICIENTS)
        dispersion = dispersion * compute_ramp(opposite_fraction, *OPPOSITE_SIGN_FRACTIONS)
        return xp.round(dispersion * DISPERSION_STEP_COUNT) / DISPERSION_STEP_COUNT

    def compute_zero_score(self, dispersion: Array) -> Array:
        """Return a score from 0 for zeros that are dropouts to 1 for zeros that are data."""
        zero_count = self._count_points(self.y == 0.0)
        leading_fraction = safe_divide(self.levels.leading_zero_count, zero_count)
        data_score = self.xp.maximum(dispersion, leading_fraction)
        fraction_pairs = zip(ZERO_FRACTIONS, DROPOUT_FRACTIONS, strict=True)
        start, end = (
            dropout_fraction + data_score * (zero_fraction - dropout_fraction)
            for zero_fraction, dropout_fraction in fraction_pairs
        )
        return self._compute_count_ramp(zero_count, start, end)

    def compute_level_score(self, dispersion: Array) -> Array:
        """Return a score from 0 to 1 for values that lie on a few levels.

        The effective number of levels is the exponential of their entropy.
        """
        xp, counts = self.xp, self.multiplicities
        total_log_count = self._sum_over_points(xp.log(xp.where(counts > 0.0, counts, 1.0)))
        entropy = xp.log(self.point_count) - total_log_count / self.point_count
        level_pairs = zip(MEASUREMENT_LEVELS, COUNT_LEVELS, strict=True)
        start, end = (
            log(measurement_levels) + dispersion * log(count_levels / measurement_levels)
            for measurement_levels, count_levels in level_pairs
        )
        tied_fraction = 1.0 - self._count_points(counts == 1.0) / self.point_count
        return compute_ramp(entropy, start, end) * compute_ramp(tied_fraction, *TIED_FRACTIONS)

    def compute_variation_score(self) -> Array:
        """Return 0 for a constant with a few errors, rising to 1 for a series that varies."""
        xp, median, distance = self.xp, abs(self.median), self.quartile_distance
        # Errors lie on one side of a constant, and are rare or far larger than it is.
        count = xp.where(self.is_two_sided, 3.0 * self.deviation_count, self.deviation_count)
        near_score = self._compute_count_ramp(count, *NEAR_DEVIATION_FRACTIONS)
        far_score = self._compute_count_ramp(count, *FAR_DEVIATION_FRACTIONS)
        far_score = far_score * compute_ramp(self.level_count, *FAR_LEVELS)
        score = xp.where(self.is_two_sided | (distance < 2.2 * median), near_score, far_score)
        has_events = xp.where(median == 0.0, self.upper_decile > 0.0, self.is_adjacent_to_zero)
        return xp.where(has_events, 1.0, score)


@fuse_rows
def estimate_discreteness(
    engine: Engine,
    levels: Levels,
    order: OrderStatistics,
    center: Array,
    row_mask: Array,
    min_ramp_length: float,
) -> Discreteness:
    """Return the `Discreteness` of each row. Its `blend` is 0 outside `row_mask`.

    Fill values are recognized by their distance from `center`.
    """
    xp, statistics = engine.xp, TieStatistics(engine, levels, order, center, min_ramp_length)
    terms, decile = statistics.compute_cutoff_terms(), statistics.upper_decile
    dispersion, distance = terms.dispersion, statistics.compute_level_distance(terms)
    variation_score = xp.where(row_mask, statistics.compute_variation_score(), 0.0)
    # The mean is about linear in `blend`, so the squares equalize its relative changes.
    level_blend = variation_score * statistics.compute_level_score(dispersion) ** 2
    zero_blend = variation_score * statistics.compute_zero_score(dispersion) ** 2
    level_rule = WeightRestoration(level_blend, LEVEL_CUTOFF * (distance + dispersion * decile))
    zero_rule = WeightRestoration(zero_blend, EVENT_CUTOFF * decile)
    blend = 1.0 - (1.0 - level_blend) * (1.0 - zero_blend)
    step = xp.where(statistics.level_count > 1.0, statistics.min_distance, 0.0)
    return Discreteness(Restorations(level_rule, zero_rule), blend, blend * step, terms)


@fuse_rows
def has_repeated_values(engine: Engine, y: Array, order: OrderStatistics) -> Array:
    """Return whether each row repeats its median, or the point of its range nearest to 0."""
    nearest_to_zero = clip_value(0.0, order.minimum, order.maximum)
    tie_count = engine.rows.count_formula(equals_either, y, order.median, nearest_to_zero)
    tie_count = engine.xp.astype(tie_count, engine.value_dtype)
    point_count = engine.xp.astype(order.point_count, engine.value_dtype)
    return is_frequent(tie_count, point_count, MIN_TIE_FRACTION)


def detect_discreteness(data: PreparedData) -> Discreteness | None:
    """Return the `Discreteness` of each series, or None if every `blend` is 0."""
    engine, y, order = data.engine, data.summary.y, OrderStatistics.from_summary(data.summary)
    row_mask = has_repeated_values(engine, y, order)
    if not engine.requirements.needs_slow_path(row_mask):
        return None

    def estimate_rows(
        y: Array, x: Array, center: Array, mask: Array, *order: Array
    ) -> Discreteness:
        levels, order = find_levels(engine, engine.rows.sort(y), y, x), OrderStatistics(*order)
        return estimate_discreteness(engine, levels, order, center, mask, MIN_RAMP_LENGTH)

    # The points of a surface have no order, so they get a constant x.
    x = data.points.values if isinstance(data, PreparedSeries) else engine.arrays.scalar(0.0)
    arrays = y, x, data.center, row_mask, *order
    # In a batch of finely rounded values, a few rows repeat their median by coincidence.
    if engine.xp is np and 4 * len(rows := np.flatnonzero(np.asarray(row_mask))) < len(row_mask):
        subset = estimate_rows(*(array if len(array) == 1 else array[rows] for array in arrays))
        if not engine.rows.any_true(subset.blend > 0.0):
            return None
    discreteness = estimate_rows(*arrays)
    return discreteness if engine.rows.may_have_true(lambda: discreteness.blend > 0.0) else None
