"""The span of the reference fit: the local quadratic whose band is a fit's bias-corrected band.

Calonico, Cattaneo and Farrell (2018), "On the effect of bias estimation on coverage accuracy in
nonparametric inference", Journal of the American Statistical Association 113, 767-779, keep the
fit's span. That presumes a span near the optimal one, so here it is capped, and then narrowed
while an approximate F test finds lack of fit (Cleveland and Devlin, 1988).
"""

import math
from dataclasses import replace
from typing import NamedTuple

from ..._engines.base import Engine, Span
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.local_fit import PassSpec, clamp_neighbor_count
from ..._engines.fusion import fuse_rows
from ..._engines.surface import MAX_TERMS
from ..._inputs.chunk import Chunk
from ..._inputs.options import ModelOptions
from ..._lib.typing import Array
from ..formulas import clip_below
from ..prepare.segments import LaggedValues, LagStatistics, compute_autocorrelations
from ..prepare.series import PreparedSeries
from ..prepare.surface import PreparedSurface, prepare_chunk
from ..spec import OutputSpec, declare_statistic
from .formulas import compute_weighted_residual, debias_rho
from .iid import compute_nonrobust_df, sum_leverages
from .kernel_constants import (
    EquivalentKernelConstants,
    compute_kernel_constants,
    compute_product_constants,
    compute_relative_radius,
)
from .local_means import normalize_prior_weights

# The widest tricube window holds MAX_FRAC of up to this many points, and less of a longer series.
MAX_FRAC, MAX_FRAC_POINT_COUNT = 2 / 3, 64.0
NARROW_CAP_RATIO = 0.55  # the cap on `narrow_neighbors` over the cap on `curve_neighbors`
MAX_WIDENING = 1.5
MIN_NEIGHBORS_PER_TERM = 4.0
TRIAL_SPAN_RATIOS = (1.0, 1 / 3, 1 / 9)  # to the widest span that is allowed
MAX_RELATIVE_BIAS = 0.06  # the squared bias over the variance, which falls like radius^(6 + d)
MAX_ADAPTIVE_IT = 2  # under `it=None`; more follow while gross errors move the fit
CRITICAL_Z = 2.5  # the critical z-score of the lack-of-fit test


class ReferenceSpans(NamedTuple):
    """The neighbor counts of the reference fits. Each field is (B, 1)."""

    curve_neighbors: Array  # for the curve's band and for the noise
    narrow_neighbors: Array  # for a derivative's or a simultaneous band, where bias matters more
    has_residuals: Array  # 1 if the series has more points than its fit has terms, and else 0


def _get_reference_degree(model: ModelOptions, predictor_count: int) -> int:
    """Return 2, or the model's degree (at least 1) if a quadratic has more than MAX_TERMS."""
    return 2 if math.comb(predictor_count + 2, 2) <= MAX_TERMS else max(model.degree, 1)


def make_reference_model(model: ModelOptions, predictor_count: int) -> ModelOptions:
    """Return the model of the reference fit. Its span is a field of `ReferenceSpans`."""
    degree = _get_reference_degree(model, predictor_count)
    it = min(model.it, MAX_ADAPTIVE_IT) if model.has_adaptive_iterations else model.it
    return replace(model, span_kind="neighbors", degree=degree, it=it, is_reference=True)


def _count_neighbors(series: PreparedSeries) -> Array:
    """Return the point count of a window, (B, 1), or of a typical one for a bandwidth."""
    engine, xp, span = series.engine, series.engine.xp, series.compute_span(series.point_count)
    if not span.is_fixed:
        return span.values
    df = compute_nonrobust_df(series)
    predictor_count = len(series.chunk.x)
    kernel_peak = compute_product_constants(series.model.pass_spec, predictor_count).peak
    unit_ball_volume = math.pi ** (predictor_count / 2) / math.gamma(predictor_count / 2 + 1)
    volume = 1.0 if series.model.side == "left" else unit_ball_volume
    point_count = xp.astype(series.point_count, engine.coord_dtype)
    return volume * kernel_peak * point_count / xp.astype(clip_below(df, 1.0), engine.coord_dtype)


class SpanRule(NamedTuple):
    """The constants of the span selection, which depend only on the model."""

    kernel_scale: float  # the neighbor count over that of the tricube which smooths as much
    widening: float  # the reference fit's neighbor count over the fit's
    min_count: float
    bias_exponent: float  # the neighbor count varies as the relative squared bias to this power
    term_count: float  # of the fit's polynomial

    def clamp_count(self, engine: Engine, count: Array, point_count: Array) -> Array:
        return clamp_neighbor_count(engine.xp.floor(count + 1e-6), point_count, self.min_count)


def _make_span_rule(model: ModelOptions, pass_spec: PassSpec, predictor_count: int) -> SpanRule:
    """Return the rule for the reference fit of `model`, which has `pass_spec`."""
    kernel_scale = compute_relative_radius(pass_spec) ** predictor_count
    reference_term_count = math.comb(predictor_count + pass_spec.degree, predictor_count)
    min_count = max(float(round(kernel_scale * MIN_NEIGHBORS_PER_TERM * reference_term_count)), 2.0)
    # The higher degree gets a wider window, which brings its variance close to that of the fit.
    norm = compute_kernel_constants(pass_spec).squared_norm
    widening = (norm / compute_kernel_constants(model.pass_spec).squared_norm) ** predictor_count
    widening = 1.0 if model.side == "left" else min(widening, MAX_WIDENING)
    term_count = float(math.comb(predictor_count + model.degree, predictor_count))
    bias_exponent = predictor_count / (6 + predictor_count)
    return SpanRule(kernel_scale, widening, min_count, bias_exponent, term_count)


class SpanLimits(NamedTuple):
    """The counts before the lack-of-fit test narrows them. Each is (B, 1), in `coord_dtype`."""

    point_count: Array
    curve_neighbors: Array
    narrow_neighbors: Array


@fuse_rows
def _compute_span_limits(
    engine: Engine, point_count: Array, neighbor_count: Array, rule: SpanRule
) -> tuple[SpanLimits, list[Array]]:
    """Return the limits for a fit with `neighbor_count`, and the neighbor count of each trial."""
    xp, n = engine.xp, engine.xp.astype(point_count, engine.coord_dtype)
    relative_count = clip_below(n / MAX_FRAC_POINT_COUNT, 1.0)
    count_cap = rule.kernel_scale * MAX_FRAC * n * relative_count**-0.2
    max_count = xp.minimum(rule.widening * neighbor_count, count_cap)
    limits = SpanLimits(n, max_count, xp.minimum(neighbor_count, NARROW_CAP_RATIO * count_cap))
    return limits, [rule.clamp_count(engine, ratio * max_count, n) for ratio in TRIAL_SPAN_RATIOS]


class LackOfFitTrial(NamedTuple):
    """Statistics of the residuals at one span. Each field is (B, 1)."""

    sum_of_squares: Array  # weighted by the prior weights
    lag1_correlation: Array | float  # 0 for a surface
    df: Array


class LackOfFitDesign(NamedTuple):
    """What all trials of a series have in common."""

    x_count: Array  # (B, 1): the number of distinct x
    cycle_count: Array | float | None  # as in `LagStatistics`; None for a surface
    kernel: EquivalentKernelConstants


@fuse_rows
def _replace_outliers(
    engine: Engine, y: Array, center: Array, prior_weights: Array, weights: Array, fitted: Array
) -> Array:
    """Return the centered `y`, with the robust fit in place of each point that it rejected."""
    return engine.xp.where((weights == 0.0) & (prior_weights > 0.0), fitted - center, y)


@fuse_rows
def _compute_trial_residuals(
    engine: Engine,
    y: Array,
    y_scale: Array,
    prior_weights: Array,
    sqrt_weights: Array,
    fit: Array,
    influence: Array,
    is_surface: bool,
) -> tuple[Array, Array]:
    """Return the weighted residuals of `fit`, and its degrees of freedom."""
    if is_surface:  # the fit at a missing point may be NaN
        fit = engine.xp.where(prior_weights > 0.0, fit, 0.0)
    residuals = compute_weighted_residual(y, fit, y_scale, sqrt_weights)
    return residuals, sum_leverages(engine, prior_weights, influence)


@fuse_rows
def _summarize_trials(
    engine: Engine, trial_residuals: list[LaggedValues]
) -> list[tuple[Array, list[Array]]]:
    return [compute_autocorrelations(engine, residuals) for residuals in trial_residuals]


class LackOfFitTest:
    """Non-robust fits to a series whose outliers are replaced by the robust fit."""

    def __init__(
        self,
        series: PreparedSeries,
        pass_spec: PassSpec,
        final_weights: Array | None,
        fitted: Array | None,
    ) -> None:
        self.series, self.pass_spec, self.y = series, pass_spec, series.y
        engine, xp, prior_weights = series.engine, series.engine.xp, series.prior_weights
        if final_weights is not None and fitted is not None:
            weights = series.points.to_engine_order(final_weights, 0.0)
            fitted = series.points.to_engine_order(fitted, 0.0)
            fitted = fitted if series.overflow_scale is None else fitted / series.overflow_scale
            self.y = _replace_outliers(
                engine, self.y, series.center, prior_weights, weights, fitted
            )
        self.y_scale, self.sqrt_weights = series.nonzero_y_scale, prior_weights
        if series.is_weighted:
            self.sqrt_weights = xp.sqrt(normalize_prior_weights(series))
        kernel = compute_product_constants(pass_spec, len(series.chunk.x))
        self.lags = None if isinstance(series, PreparedSurface) else LagStatistics(series)
        if self.lags is None:
            x_count, cycle_count = xp.astype(series.point_count, engine.value_dtype), None
        else:
            x_count, cycle_count = self.lags.unique_x_count, self.lags.cycle_count
        self.design: LackOfFitDesign = LackOfFitDesign(x_count, cycle_count, kernel)

    def _compute_residuals(self, span: Span) -> tuple[LaggedValues, Array]:
        """Fit at `span`, and return the residuals at each distinct x and the degrees of freedom."""
        series, weights, lags = self.series, self.series.prior_weights, self.lags
        windows = series.build_windows(False, span, self.pass_spec)
        fit, influence = windows.smooth(weights, self.y, series, needs_influence=True)
        arrays = self.y, self.y_scale, weights, self.sqrt_weights, fit, influence
        residuals, df = _compute_trial_residuals(series.engine, *arrays, lags is None)
        if lags is None:
            return LaggedValues.from_lags(residuals), df
        return LaggedValues.from_lags(lags.aggregate_ties(residuals), 1), df

    def run_trials(self, spans: list[Span]) -> list[LackOfFitTrial]:
        """Fit at each of `spans`, and return the statistics of the residuals."""
        engine, xp, trials = self.series.engine, self.series.engine.xp, []
        residuals, dfs = zip(*map(self._compute_residuals, spans), strict=True)
        for (rss, correlations), df in zip(
            _summarize_trials(engine, [*residuals]), dfs, strict=True
        ):
            if engine.uses_float32:
                engine.requirements.require_resolution(xp.sqrt(rss), xp.sqrt(self.design.x_count))
            trials.append(LackOfFitTrial(rss, correlations[0] if correlations else 0.0, df))
        return trials


def _compare_trials(
    engine: Engine,
    wide_trial: LackOfFitTrial,
    narrow_trial: LackOfFitTrial,
    design: LackOfFitDesign,
) -> tuple[Array, Array]:
    """Return `wide_trial`'s squared bias over its variance, and whether it is significant.

    Both trials' residuals are whitened as AR(1) noise, with the ρ of `narrow_trial`.
    """
    xp, (x_count, cycle_count, kernel), rho = engine.xp, design, narrow_trial.lag1_correlation
    if cycle_count is not None:
        frequency = kernel.frequencies[0] * cycle_count * narrow_trial.df / (kernel.peak * x_count)
        absorption = clip_value(kernel.absorption_ratio * narrow_trial.df / x_count, 0.0, 0.49)
        rho = clip_below(debias_rho(rho, x_count, absorption, frequency, 0.0), 0.0)
    rounding_error = x_count * (1e3 * engine.residual_rtol) ** 2
    wide_rss, narrow_rss = (
        xp.maximum(rss, rounding_error) * (1.0 + rho * (rho - 2.0 * correlation))
        for rss, correlation, _ in (wide_trial, narrow_trial)
    )
    extra_df = clip_below(kernel.absorption_ratio * (narrow_trial.df - wide_trial.df), 1.0)
    residual_df = clip_below(x_count - kernel.absorption_ratio * narrow_trial.df, 0.0)
    chi2 = residual_df * (wide_rss / narrow_rss - 1.0)
    excess_chi2 = clip_below(chi2 - extra_df, 0.0)
    return excess_chi2 / wide_trial.df, excess_chi2 > CRITICAL_Z * xp.sqrt(2.0 * extra_df)


@fuse_rows
def _narrow_spans(
    engine: Engine,
    limits: SpanLimits,
    trials: list[LackOfFitTrial],
    design: LackOfFitDesign,
    rule: SpanRule,
) -> ReferenceSpans:
    """Return the spans that remain of `limits` where the `trials` show a lack of fit."""
    xp, (n, *max_counts) = engine.xp, limits
    span_factor, has_lack_of_fit = xp.ones_like(n), n > 0.0
    for ratio, wide_trial, narrow_trial in zip(TRIAL_SPAN_RATIOS, trials, trials[1:], strict=False):
        relative_bias, is_significant = _compare_trials(engine, wide_trial, narrow_trial, design)
        trial_factor = ratio * (1.0 + relative_bias / MAX_RELATIVE_BIAS) ** -rule.bias_exponent
        uses_trial = has_lack_of_fit & is_significant if ratio < 1 else has_lack_of_fit
        trial_factor = xp.minimum(span_factor, xp.astype(trial_factor, engine.coord_dtype))
        span_factor = xp.where(uses_trial, trial_factor, span_factor)
        has_lack_of_fit = has_lack_of_fit & is_significant
    has_ties = xp.astype(n, engine.value_dtype) > design.x_count
    has_residuals = xp.astype((n > rule.term_count) | has_ties, engine.coord_dtype)
    counts = (rule.clamp_count(engine, span_factor * count, n) for count in max_counts)
    return ReferenceSpans._make((*counts, has_residuals))


@declare_statistic(
    "reference_spans",
    dict.fromkeys(ReferenceSpans._fields, OutputSpec(1, "float", 1)),
    inputs=("final_weights", "fitted"),
    is_stepwise=True,
)
def select_reference_spans(
    chunk: Chunk, final_weights: Array | None = None, fitted: Array | None = None
) -> ReferenceSpans:
    """Select the spans. The inputs, (B, N), are those of a robust fit, and None for `it=0`."""
    series, engine = prepare_chunk(chunk), chunk.engine
    model, predictor_count = chunk.model, len(chunk.x)
    pass_spec = PassSpec(model.kernel, _get_reference_degree(model, predictor_count))
    rule = _make_span_rule(model, pass_spec, predictor_count)
    limits, counts = _compute_span_limits(
        engine, series.point_count, _count_neighbors(series), rule
    )
    spans = [
        Span(count, False, max(ratio * rule.widening * chunk.max_neighbors + 1, rule.min_count))
        for ratio, count in zip(TRIAL_SPAN_RATIOS, counts, strict=True)
    ]
    fit_test = LackOfFitTest(series, pass_spec, final_weights, fitted)
    return _narrow_spans(engine, limits, fit_test.run_trials(spans), fit_test.design, rule)
