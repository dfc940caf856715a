"""The backward step of the bisquare's `update_weights`, with or without the rules for tied values.

Arrays are (B, N), in engine order, and scales are (B, 1).
"""

from typing import NamedTuple

from ..._engines.base import Engine
from ..._engines.formulas import robust
from ..._engines.formulas.robust import BISQUARE_CUTOFF
from ..._engines.fusion import fuse_rows
from ..._lib.arrays import row_dot
from ..._lib.typing import Array
from ..formulas import FLAT_TOP_FRACTION, compute_restored_fraction
from ..robust.bisquare import MIN_SCALE_RATIO, compute_min_scale
from ..robust.discrete import EVENT_CUTOFF, LEVEL_CUTOFF, CutoffTerms, Restorations

MEDIAN_RTOL = 2.0**-50  # the relative rounding error of the mean of two residuals


class Gradients(NamedTuple):
    y: Array
    weights: Array


class DifferentiatedRules(NamedTuple):
    restorations: Restorations
    cutoff_gradients: tuple[Array, Array]  # of each rule's cutoff with respect to y


def compute_mean_weights(engine: Engine, mask: Array) -> Array:
    """Return the gradient of a value that all points in `mask` share: 1 over their count."""
    return mask * (1.0 / engine.xp.maximum(engine.rows.count_true(mask), 1))


@fuse_rows
def compute_cutoff_gradients(
    engine: Engine, y: Array, median: Array, terms: CutoffTerms
) -> tuple[Array, Array]:
    """Return the gradients of both cutoffs with respect to the uncentered `y`, split among ties."""
    xp, offsets = engine.xp, y - median
    grad_distance = terms.compute_distance_weights(xp, abs(offsets)) * xp.sign(offsets)
    grad_median = -xp.sum(grad_distance, axis=1, keepdims=True)
    grad_distance += grad_median * compute_mean_weights(engine, offsets == 0.0)
    grad_decile = compute_mean_weights(engine, y == terms.decile_y) * xp.sign(terms.decile_y)
    grad_level = grad_distance + terms.dispersion * grad_decile
    return LEVEL_CUTOFF * grad_level, EVENT_CUTOFF * grad_decile


def _backpropagate_median(
    engine: Engine, residuals: Array, scale: Array, grad_scale: Array
) -> Array:
    """Return the cotangents of `residuals`. `scale` is one of them, or the mean of two."""
    xp, count_true, offsets = engine.xp, engine.rows.count_true, residuals - scale
    distances = abs(offsets)
    is_nearest = distances <= xp.min(distances, axis=1, keepdims=True) + MEDIAN_RTOL * scale
    is_below, is_above = is_nearest & (offsets <= 0.0), is_nearest & (offsets >= 0.0)
    gradient = xp.where(is_below, 0.5 * grad_scale / xp.maximum(count_true(is_below), 1), 0.0)
    gradient += xp.where(is_above, 0.5 * grad_scale / xp.maximum(count_true(is_above), 1), 0.0)
    return gradient


def _backpropagate_restorations(
    engine: Engine,
    rules: Restorations,
    residuals: Array,
    scale: Array,
    prior: Array,
    grad_weights: Array,
) -> tuple[Array, Array, list[Array]]:
    """Return the cotangents of the bisquare weights, the absolute `residuals` and the cutoffs.

    The weight is prior + (bisquare - prior) · Π(1 - fraction), over the restored fractions.
    """
    xp, grad_ramps, grad_cutoffs = engine.xp, [], []
    remainders = [1.0 - compute_restored_fraction(residuals, *rule) for rule in rules]
    bisquare = engine.rows.map_formula(robust.compute_bisquare, residuals, scale, prior)
    grad_product = grad_weights * (bisquare - prior)
    for (blend, cutoff), other_remainder in zip(rules, reversed(remainders), strict=True):
        is_in_ramp = (residuals > FLAT_TOP_FRACTION * cutoff) & (residuals < cutoff)
        divisor = xp.where(cutoff > 0.0, cutoff, 1.0)
        slope = blend / ((1.0 - FLAT_TOP_FRACTION) * divisor)
        grad_ramps.append(xp.where(is_in_ramp, grad_product * other_remainder * slope, 0.0))
        grad_cutoffs.append(
            -row_dot(grad_ramps[-1], xp.where(is_in_ramp, residuals, 0.0)) / divisor
        )
    return grad_weights * remainders[0] * remainders[1], grad_ramps[0] + grad_ramps[1], grad_cutoffs


@fuse_rows
def backpropagate_weight_update(
    engine: Engine,
    y: Array,
    fit: Array,
    prior: Array,
    scale: Array,
    rules: DifferentiatedRules | None,
    gradients: Gradients,
) -> tuple[Array, Gradients]:
    """Return the cotangents of `fit`, and the `gradients` of y and of the previous weights.

    A series whose `scale` is 0 has unchanged weights.
    """
    xp, rows, is_active, grad_y = engine.xp, engine.rows, scale > 0.0, gradients.y
    grad_previous_weights = gradients.weights * xp.astype(scale == 0.0, engine.value_dtype)
    scale, grad_bisquare = xp.where(is_active, scale, 1.0), is_active * gradients.weights
    residuals = rows.map_formula(robust.compute_abs_residual, y, fit, prior)
    if rules is not None:
        grad_bisquare, grad_ramps, grad_cutoffs = _backpropagate_restorations(
            engine, rules.restorations, residuals, scale, prior, grad_bisquare
        )
    # The weight is prior · (1 - z²)², where z = min(residual / (BISQUARE_CUTOFF · scale), 1).
    z = xp.minimum(residuals * (1.0 / (BISQUARE_CUTOFF * scale)), 1.0)
    grad_residuals = z * z
    grad_residuals -= 1.0
    for factor in (z, prior, grad_bisquare, (4.0 / BISQUARE_CUTOFF) / scale):
        grad_residuals *= factor
    grad_scale = -BISQUARE_CUTOFF * row_dot(grad_residuals, z)
    if rules is not None:
        grad_residuals += grad_ramps
        is_at_floor = scale == compute_min_scale(rules.restorations)
        grad_floor = xp.where(is_at_floor, MIN_SCALE_RATIO / BISQUARE_CUTOFF * grad_scale, 0.0)
        grad_scale = xp.where(is_at_floor, 0.0, grad_scale)
        for rule, cutoff_gradient, grad_cutoff in zip(*rules, grad_cutoffs, strict=True):
            grad_y = grad_y + (grad_cutoff + grad_floor * rule.blend) * cutoff_gradient
    grad_residuals += _backpropagate_median(engine, residuals, scale, grad_scale)
    grad_residuals *= xp.sign(rows.map_formula(robust.center_values, fit, y, prior))
    return grad_residuals, Gradients(grad_y - grad_residuals, grad_previous_weights)
