"""Rates and probabilities, by local scoring on the log or logit scale.

docs/responses.md has the method, after Hastie and Tibshirani (1986), "Generalized additive models",
Statistical Science 1, 297-310. Values for each point are (B, N).
"""

from dataclasses import replace
from math import inf, nan
from typing import NamedTuple

from ..._engines.base import Windows
from ..._engines.formulas.adaptive import clip_value
from ..._engines.formulas.robust import compute_abs_residual
from ..._inputs.chunk import Chunk
from ..._lib.arrays import safe_divide, sqrt_grad_safe
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..formulas import clip_below
from ..prepare.series import PreparedSeries
from ..spec import (
    PER_POINT,
    PER_TARGET,
    WIDE_PER_POINT,
    WIDE_PER_SERIES,
    WIDE_PER_TARGET,
    declare_statistic,
)
from ..working_series import WorkingSeries, find_mean_windows, make_rate_scales, make_unit_scales
from .formulas import clip_scoring_step, compute_flat_top_weight
from .links import apply_to_eta, get_link
from .shrinkage import Shrinkage

SCORING_ITERATIONS = 8  # fixed, so that a fit depends on neither other series nor later points
PSEUDO_EVENTS = 0.25  # added to each window's kernel-weighted count
LINK_BOUND_MARGIN = 0.5  # by which a log or a logit may pass its bound
PROPORTION_ATOL = 1e-6  # by which a proportion may lie outside 0..1
MAX_EVENT_COUNT = 1e18  # a larger count is a fill value
NORMAL_LIMIT_DF = 1e7  # degrees of freedom, at which Student's t is normal
NORMAL_MAD = 0.6745  # the median absolute value of a standard normal variable


class GlmState(NamedTuple):
    """The arrays of a local scoring fit that a `Fit` stores."""

    values: Array  # (B, N): the working series
    weights: Array
    observed_rates: Array  # (B, N): each point's rate or proportion
    robustness_weights: Array  # (B, N)
    noise_std: Array  # (B, 1): of a working value of weight 1, if the counts are independent
    residual_df: Array  # (B, 1): of `noise_std`, which is known and not estimated


class LocalScoring:
    """A chunk's series as rates or proportions. A value that is out of range is missing."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk, self.engine, self.link = chunk, chunk.engine, get_link(chunk.model)
        xp, y = chunk.engine.xp, chunk.to_floats(chunk.raw_arrays.y)
        valid_mask = (y >= 0.0) & (y < MAX_EVENT_COUNT)
        if self.link.is_bounded:
            valid_mask = (y >= -PROPORTION_ATOL) & (y <= 1.0 + PROPORTION_ATOL)
            y = xp.where(y < 0.0, 0.0, xp.where(y > 1.0, 1.0, y))
        arrays = chunk.raw_arrays._replace(y=xp.where(valid_mask, y, nan))
        self.series = series = PreparedSeries(replace(chunk, raw_arrays=arrays))
        self.active_mask = series.prior_weights > 0.0
        self.rates = xp.where(self.active_mask, series.points.to_engine_order(y, 0.0), 0.0)
        if series.is_weighted and not self.link.is_bounded:
            self.rates = self.rates / xp.where(self.active_mask, series.prior_weights, 1.0)

    @cached
    def weights(self) -> Array:
        """Exposures or trials, times the robustness weights."""
        series, engine, rates = self.series, self.engine, self.rates
        weights = prior_weights = series.prior_weights
        if series.model.it == 0:
            return weights
        # On these scales a point of weight 1 has a variance of about 1, whatever its mean.
        if self.link.is_bounded:
            sqrt_rates = 2.0**0.5 * (sqrt_grad_safe(rates) - sqrt_grad_safe(1.0 - rates))
        else:
            sqrt_rates = 2.0 * sqrt_grad_safe(rates)
        fit, sqrt_prior, summary = sqrt_rates, sqrt_grad_safe(prior_weights), series.summary
        for _ in range(series.model.it):
            scales = make_unit_scales(series)
            fit = series.point_windows.smooth_with_fallback(sqrt_rates, scales, 0, weights, fit)
            abs_residuals = self.engine.rows.map_formula(
                compute_abs_residual, sqrt_rates * sqrt_prior, fit * sqrt_prior, prior_weights
            )
            median = engine.rows.select_ranks(abs_residuals, summary.widths, summary.max_rank)
            scale = clip_below(median / NORMAL_MAD, 1.0)
            weights = compute_flat_top_weight(abs_residuals, scale, prior_weights)
        return weights

    @cached
    def _mean_windows(self) -> Windows:
        return find_mean_windows(self.series, at_targets=False)

    def _initialize_eta(self) -> tuple[Array, Array]:
        """Return the link of each window's mean, and the pseudo-count per unit of weight."""
        series, engine, xp = self.series, self.engine, self.engine.xp
        windows, scales = self._mean_windows, make_rate_scales(series)
        engine.requirements.require_range(self.rates)
        mean, influence = windows.smooth(
            series.prior_weights, self.rates, scales, needs_influence=True
        )
        if self.weights is not series.prior_weights:
            mean = windows.smooth_with_fallback(self.rates, scales, 0, self.weights, mean)
        pseudo_count = PSEUDO_EVENTS * xp.where(self.active_mask, influence, 1.0)
        mean = clip_value(mean, 0.0, 1.0 if self.link.is_bounded else inf)
        return self.link.forward(mean, pseudo_count), pseudo_count

    def _compute_eta_bounds(self, pseudo_count: Array) -> tuple[Array, Array]:
        """Return the bounds on eta that each point's events, averaged over its window, imply.

        Without them, a step from far below a large count would overshoot without limit.
        """
        engine, apply_link = self.engine, self.link.forward
        leverage = pseudo_count * self.weights / PSEUDO_EVENTS  # its weight in the local mean
        min_eta = apply_link(leverage * self.rates, pseudo_count) - LINK_BOUND_MARGIN
        if not self.link.is_bounded:
            return min_eta, engine.arrays.scalar(inf)
        return min_eta, LINK_BOUND_MARGIN - apply_link(leverage * (1.0 - self.rates), pseudo_count)

    def run_scoring(self) -> WorkingSeries:
        """Return the working series, over which one more pass gives the fit on the link scale."""
        series, link = self.series, self.link
        eta, pseudo_count = self._initialize_eta()
        min_eta, max_eta = self._compute_eta_bounds(pseudo_count)
        responses = [self.rates + pseudo_count]
        if link.is_bounded:
            responses.append((1.0 - self.rates) + pseudo_count)
            responses = [response / (1.0 + 2.0 * pseudo_count) for response in responses]
        for _ in range(SCORING_ITERATIONS - 1):
            values, weights = link.compute_working_response(eta, self.weights, *responses)
            scales = make_unit_scales(series, weights)
            next_eta = series.point_windows.smooth_with_fallback(values, scales, 0, weights, eta)
            eta = clip_scoring_step(eta, next_eta, min_eta, max_eta)
        return WorkingSeries(*link.compute_working_response(eta, self.weights, *responses))

    def compute_link_curve(self, working_series: WorkingSeries) -> Array:
        """Return the fit on the link scale at the targets, in the input order."""
        shrinkage = Shrinkage(
            self.series, self.rates, self.weights, working_series, self._mean_windows
        )
        return self.series.finalize_output(shrinkage.compute_link_curve())


@declare_statistic("glm_lowess", PER_TARGET, parameters={"max_float": float})
def compute_glm_curve(chunk: Chunk, max_float: float) -> Array:
    """Return the fitted rate or probability. `max_float` is the maximum of the result dtype."""
    scoring = LocalScoring(chunk)
    eta = scoring.compute_link_curve(scoring.run_scoring())
    return apply_to_eta(chunk.engine, scoring.link.inverse, eta, max_float)


@declare_statistic(
    "glm_local_scoring",
    dict.fromkeys(GlmState._fields, WIDE_PER_POINT)
    | dict.fromkeys(("noise_std", "residual_df"), WIDE_PER_SERIES)
    | {"robustness_weights": PER_POINT},
)
def compute_glm_state(chunk: Chunk) -> GlmState:
    scoring, xp = LocalScoring(chunk), chunk.engine.xp
    series, active_mask, arrays = scoring.series, scoring.active_mask, chunk.engine.arrays
    rates = series.points.to_input_order(xp.where(active_mask, scoring.rates, nan))
    robustness = series.finalize_weights(safe_divide(scoring.weights, series.prior_weights))
    working_series = scoring.run_scoring().to_input_order(series)
    return GlmState(
        *working_series, rates, robustness, arrays.scalar(1.0), arrays.scalar(NORMAL_LIMIT_DF)
    )


@declare_statistic(
    "glm_link_curve", WIDE_PER_TARGET, inputs=("working_values", "working_weights", "rates")
)
def compute_link_curve(
    chunk: Chunk, working_values: Array, working_weights: Array, rates: Array | None = None
) -> Array:
    """Return eta at the targets, from the working series and the `rates` it was fitted to."""
    scoring = LocalScoring(chunk)
    to_engine_order = scoring.series.points.to_engine_order
    values, weights = to_engine_order(working_values, 0.0), to_engine_order(working_weights, 0.0)
    if rates is not None:  # they differ from the chunk's in a 0.2.0 `Fit` that read y as rates
        scoring.rates = chunk.engine.xp.where(scoring.active_mask, to_engine_order(rates, 0.0), 0.0)
    return scoring.compute_link_curve(WorkingSeries(values, weights))


@declare_statistic("glm_slope_level_ratio", PER_TARGET, parameters={"step": float})
def compute_slope_level_ratio(chunk: Chunk, step: float) -> Array:
    """Return cov(slope, level) / var(level) of a working series' fit, with the slope per `step`.

    Both are read from the inverse of the window's normal equations.
    """
    series = PreparedSeries(chunk)
    level_influence, slope_influence = (
        series.target_windows.smooth(series.prior_weights, series.y, series, derivative, True)[1]
        for derivative in (0, 1)
    )
    ratio = safe_divide(slope_influence, level_influence)
    return series.finalize_output(series.rescale_derivative(ratio, 1, step))
