"""Shrinkage of the local scoring fit of a rate or a probability.

A polynomial on the link scale is biased upward in windows with few events. There the curve falls
back on the least-squares fit to the rates themselves, and where that is imprecise too, on their
local mean. Both are linear in the counts, so they are unbiased for a constant rate. Past the data
the trend is damped. Each step reads only local windows, so a causal fit stays causal.
"""

from math import inf, nan
from typing import NamedTuple

from ..._engines.base import Windows
from ..._engines.formulas.adaptive import clip_value
from ..._lib.arrays import apply_nan_safe, take_rows
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..inference.local_means import FixedScales
from ..prepare.gaps import GapInterpolation, find_gap_interpolation
from ..prepare.series import PreparedSeries
from ..working_series import WorkingSeries, find_mean_windows, make_rate_scales, make_unit_scales
from .formulas import compute_squared_loo_residual, damp_trend
from .links import apply_to_eta, get_link

MAX_RATE, MIN_RATE = 1e30, 1e-30  # in float32's range; they bound the line across a gap


class ShrunkenFit(NamedTuple):
    eta: Array  # on the link scale
    link_weight: Array  # the weight of the scoring fit in `eta`, from 0 to 1


class Shrinkage:
    """The shrunken fit of one chunk. Arrays are (B, N) in the engine's order.

    `rates` may be proportions, and `weights` are their exposures or trials. `mean_windows` are the
    points' windows at degree 0.
    """

    def __init__(
        self,
        series: PreparedSeries,
        rates: Array,
        weights: Array,
        working_series: WorkingSeries,
        mean_windows: Windows,
    ) -> None:
        self.series, self.rates, self.weights, self.working_series = (
            series,
            rates,
            weights,
            working_series,
        )
        self.engine, self.link = series.engine, get_link(series.model)
        self._working_scales = make_unit_scales(series, working_series.weights)
        self._rate_scales, self._mean_windows = make_rate_scales(series), mean_windows

    def _clip_rate(self, rate: Array) -> Array:
        return clip_value(rate, 0.0, 1.0 if self.link.is_bounded else inf)

    def _shrink_fit(self, eta: Array, windows: Windows, mean_windows: Windows) -> ShrunkenFit:
        """Shrink the scoring fit `eta` at the targets of `windows`."""
        xp, unit_weights = self.engine.xp, self.series.points.make_unit_weights()

        def fit_rates(rate_windows: Windows) -> tuple[Array, Array]:
            fit = rate_windows.smooth(self.weights, self.rates, self._rate_scales)[0]
            return fit, rate_windows.compute_variance(self.weights, unit_weights)

        mean, mean_variance = fit_rates(mean_windows)
        linear_fit, linear_variance = mean, xp.full_like(mean_variance, inf)
        if self.series.model.degree > 0:  # at degree 0 the mean is the exact local likelihood fit
            linear_fit, linear_variance = fit_rates(windows)
        valid_mask = ~xp.isnan(eta) & (mean_variance > 0.0) & (linear_variance > 0.0)
        eta, link_weight = self.link.shrink_fit(
            xp.where(valid_mask, eta, 0.0),
            xp.where(valid_mask, linear_fit, 0.0),
            self._clip_rate(mean),
            xp.where(valid_mask, linear_variance, 1.0),
            xp.where(valid_mask, mean_variance, 1.0),
        )
        return ShrunkenFit(xp.where(valid_mask, eta, nan), link_weight)

    @cached
    def _point_scoring_fit(self) -> tuple[Array, Array]:
        """The scoring fit at the points and its influence, with 0 in the padding."""
        values, weights = self.working_series
        xp, active_mask = self.engine.xp, self.series.prior_weights > 0.0
        windows = self.series.point_windows
        eta, influence = windows.smooth(weights, values, self._working_scales, needs_influence=True)
        return xp.where(active_mask, eta, 0.0), xp.where(active_mask, influence, 0.0)

    @cached
    def _point_fit(self) -> ShrunkenFit:
        """The shrunken fit at the points."""
        windows = self.series.point_windows, self._mean_windows
        return self._shrink_fit(self._point_scoring_fit[0], *windows)

    def _interpolate_gaps(self, fit: ShrunkenFit, gaps: GapInterpolation) -> Array:
        """Return eta with each long gap interpolated, (B, M).

        Linear interpolation of eta follows a trend, and that of the rate is unbiased. `link_weight`
        blends the two.
        """
        engine, link, fits = self.engine, self.link, (fit, self._point_fit)
        eta, link_weight = map(gaps.apply, *fits)
        rate = gaps.apply(*(apply_to_eta(engine, link.inverse, f.eta, MAX_RATE) for f in fits))
        rate_eta = link.forward(self._clip_rate(rate), MIN_RATE)
        gap_eta = apply_nan_safe(lambda values: rate_eta + link_weight * (values - rate_eta), eta)
        return engine.xp.where(gaps.line_weight > 0.0, gap_eta, fit.eta)

    def _extrapolate_trend(self, eta: Array, mask: Array) -> Array:
        """Continue the curve from its end point to the targets in `mask`, on a damped trend.

        `eta` is the scoring fit. Its variance is scaled by the dispersion near the end point, so
        that overdispersed counts or a last burst are not mistaken for a trend.
        """
        series, engine, xp = self.series, self.engine, self.engine.xp
        unit_weights, one = series.points.make_unit_weights(), engine.arrays.scalar(1.0)
        loo_squares = compute_squared_loo_residual(*self.working_series, *self._point_scoring_fit)
        dispersion = self._mean_windows.smooth(unit_weights, loo_squares, FixedScales(one, one))[0]
        target_variance, point_variance = (
            windows.compute_variance(self.working_series.weights, unit_weights)
            for windows in (series.target_windows, series.point_windows)
        )

        preceding_count = series.brackets.preceding_count
        index, valid_mask = preceding_count - xp.sign(preceding_count), mask & ~xp.isnan(eta)
        end_eta, link_weight, end_scoring_eta, end_variance, dispersion = (
            xp.where(valid_mask, take_rows(xp, array, index), 0.0)
            for array in (*self._point_fit, self._point_scoring_fit[0], point_variance, dispersion)
        )
        eta_change = xp.where(valid_mask, eta, 0.0) - end_scoring_eta
        variance_increase = xp.where(valid_mask, target_variance, 0.0) - end_variance
        damped_eta = end_eta + link_weight * damp_trend(eta_change, variance_increase, dispersion)
        return xp.where(valid_mask, damped_eta, nan)

    def compute_link_curve(self) -> Array:
        """Return the curve's link at the targets, in the engine's order."""
        series, engine, (values, weights) = self.series, self.engine, self.working_series
        if not series.has_separate_targets:
            return self._point_fit.eta
        scoring_eta = series.target_windows.smooth(weights, values, self._working_scales)[0]
        fit = self._shrink_fit(scoring_eta, series.target_windows, find_mean_windows(series, True))
        eta, (_, left_distance, right_distance) = fit.eta, series.brackets
        if series.model.side == "left":
            outside_mask = left_distance > 0.0
        else:
            outside_mask = (left_distance > 0.0) & (left_distance + right_distance == inf)
            if gaps := find_gap_interpolation(series):
                eta = self._interpolate_gaps(fit, gaps)
        if engine.rows.any_true(outside_mask):
            extrapolated_eta = self._extrapolate_trend(scoring_eta, outside_mask)
            eta = engine.xp.where(outside_mask, extrapolated_eta, eta)
        return eta
