"""Weightings, which convert the residuals of a fit, (B, N), to the weights of the next pass."""

from math import inf
from statistics import NormalDist
from typing import NamedTuple, Protocol

from ..._engines.base import Engine, IterationResult
from ..._engines.formulas import robust
from ..._engines.formulas.adaptive import MIN_ZERO_RESIDUAL_FRACTION
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import sqrt_grad_safe
from ..._lib.typing import Array
from ..formulas import FLAT_TOP_FRACTION, clip_below, restore_weight
from ..prepare.base import PreparedData
from .discrete import Discreteness, Restorations, WeightRestoration, compute_scale_floor

MAX_FUSED_ITERATIONS = 15  # in one call of the engine, which Ctrl-C may have to wait for
MIN_SCALE_RATIO = 0.005  # of the scale floor, so that a series iterates if most residuals are 0
NORMAL_CUTOFF = robust.BISQUARE_CUTOFF * NormalDist().inv_cdf(0.75)  # in standard deviations


class WeightState(NamedTuple):
    weights: Array  # prior × robustness, (B, N)
    scale: Array | None  # of the residuals, (B, 1); None before the first pass


class Weighting(Protocol):
    @property
    def weighted_variance_ratio(self) -> float:
        """Under normal noise, the weighted mean square of the residuals over their variance."""

    def update_weights(
        self, data: PreparedData, fit: Array, state: WeightState
    ) -> WeightState | None:
        """Return the state that follows `state` and its `fit`, or None if all series finished."""

    def compute_psi_derivative(self, robustness_weights: Array) -> Array:
        """Return ψ′, where ψ(r) = r · w(r), at the residuals that have `robustness_weights`."""


def _get_min_zero_fraction(data: PreparedData) -> float:
    """Return the fraction of zero residuals from which the scale excludes them."""
    return MIN_ZERO_RESIDUAL_FRACTION if data.model.has_adaptive_iterations else 1.0


def _estimate_scale(data: PreparedData, residuals: Array, state: WeightState) -> tuple[Array, bool]:
    """Return the scale of the absolute `residuals`, (B, 1), and whether any may be 0."""
    rows, min_fraction = data.engine.rows, _get_min_zero_fraction(data)
    return rows.compute_residual_scale(residuals, data.summary, state.scale, min_fraction)


class Bisquare:
    """Cleveland's (1979) weights, (1 - (r / 6s)²)², where s is the median absolute residual."""

    weighted_variance_ratio = (1 - 6 / NORMAL_CUTOFF**2 + 15 / NORMAL_CUTOFF**4) / (
        1 - 2 / NORMAL_CUTOFF**2 + 3 / NORMAL_CUTOFF**4
    )

    def update_weights(
        self, data: PreparedData, fit: Array, state: WeightState
    ) -> WeightState | None:
        prior = data.prior_weights
        residuals = data.engine.rows.map_formula(robust.compute_abs_residual, data.y, fit, prior)
        scale, has_zero_scale = _estimate_scale(data, residuals, state)
        if not has_zero_scale:
            return WeightState(
                data.engine.rows.map_formula(robust.compute_bisquare, residuals, scale, prior),
                scale,
            )
        if data.engine.rows.may_have_true(lambda: scale > 0.0):
            weights = robust.compute_next_weight(residuals, scale, prior, state.weights)
            return WeightState(weights, scale)
        return None

    def run_fused_iterations(self, data: PreparedData) -> IterationResult | None:
        """Run all `it` iterations in one call of the engine, or return None if it cannot."""
        engine, iteration_count, windows = data.engine, int(data.model.it), data.point_windows
        if iteration_count > MAX_FUSED_ITERATIONS or not windows.can_fuse_iterations:
            return None
        # Each row has a tolerance for zero residuals, and their minimum fraction.
        zero_thresholds = engine.arrays.full((len(data.y), 2), _get_min_zero_fraction(data))
        # The range of y is an upper bound on `y_scale`.
        zero_thresholds[:, :1] = engine.residual_rtol * data.summary.range
        prior = data.prior_weights
        return windows.run_robust_iterations(prior, data.y, data, iteration_count, zero_thresholds)

    def compute_psi_derivative(self, robustness_weights: Array) -> Array:
        sqrt_weights = sqrt_grad_safe(robustness_weights)
        return sqrt_weights * (5.0 * sqrt_weights - 4.0)


def compute_min_scale(restorations: Restorations) -> Array:
    return MIN_SCALE_RATIO * compute_scale_floor(restorations)


@fuse_rows
def _assess_first_fit(
    engine: Engine, y: Array, fit: Array, prior: Array, restorations: Restorations
) -> tuple[Array, Array, Array]:
    """Return the absolute residuals, the mask of the series to iterate, and the initial scale.

    The first fit is final, with a scale of 0, if one rule restores the prior weight of every point.
    """
    xp, residuals = engine.xp, engine.rows.map_formula(robust.compute_abs_residual, y, fit, prior)
    max_residual = xp.max(xp.where(prior > 0.0, residuals, 0.0), axis=1, keepdims=True)
    is_level_restored, is_zero_restored = (
        (blend == 1.0) & (max_residual <= FLAT_TOP_FRACTION * cutoff)
        for blend, cutoff in restorations
    )
    is_active = ~(is_level_restored | is_zero_restored)
    return residuals, is_active, xp.where(is_active, inf, engine.arrays.scalar(0.0))


def restore_weights(
    engine: Engine, weights: Array, prior: Array, residuals: Array, rule: WeightRestoration
) -> Array:
    """Return `restore_weight` under `rule`, which a CPU skips if every `blend` is 0."""
    has_effect = engine.rows.may_have_true(lambda: rule.blend > 0.0)
    return restore_weight(weights, prior, residuals, *rule) if has_effect else weights


@fuse_rows
def _compute_blended_weights(
    engine: Engine,
    residuals: Array,
    scale: Array,
    prior: Array,
    restorations: Restorations,
    state: WeightState,
) -> tuple[Array, Array]:
    """Return the weights and the scale that follow `state`, from the `scale` of the `residuals`."""
    xp, min_scale = engine.xp, compute_min_scale(restorations)
    is_finished = (min_scale > 0.0) & (state.scale == 0.0)
    scale = xp.where(is_finished, 0.0, clip_below(scale, min_scale))
    weights = engine.rows.map_formula(
        robust.compute_bisquare, residuals, xp.where(scale > 0.0, scale, 1.0), prior
    )
    for rule in restorations:
        weights = restore_weights(engine, weights, prior, residuals, rule)
    return xp.where(scale > 0.0, weights, state.weights), scale


class BlendedBisquare(Bisquare):
    """The bisquare for series with tied values, which restores some or all of the lost weight."""

    def __init__(self, discreteness: Discreteness) -> None:
        self.restorations = discreteness.restorations

    def update_weights(
        self, data: PreparedData, fit: Array, state: WeightState
    ) -> WeightState | None:
        engine, prior, rules = data.engine, data.prior_weights, self.restorations
        if state.scale is None:
            residuals, is_active, scale = _assess_first_fit(engine, data.y, fit, prior, rules)
            if not engine.rows.any_true(is_active):  # the synchronization can save three passes
                return None
            state = WeightState(state.weights, scale)
        else:
            residuals = engine.rows.map_formula(robust.compute_abs_residual, data.y, fit, prior)
        scale, _ = _estimate_scale(data, residuals, state)
        weights, scale = _compute_blended_weights(engine, residuals, scale, prior, rules, state)
        has_active_series = engine.rows.may_have_true(lambda: scale > 0.0)
        return WeightState(weights, scale) if has_active_series else None


BISQUARE = Bisquare()
