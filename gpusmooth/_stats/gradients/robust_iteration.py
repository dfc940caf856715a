"""The robustness loop in reverse: the gradient of a curve with respect to y.

The loop is run again and recorded on a tape. Its passes and weight updates are then differentiated
from the last to the first. The center of y has no cotangent, since every pass reproduces a
constant. Arrays are (B, N) or (B, M), in engine order, and scales are (B, 1).

A window with no weight takes its value from an earlier pass, so its cotangent stays *pending* until
the backward pass reaches that one.
"""

from typing import NamedTuple

from ..._engines.base import Adjoint, Engine, LocalFits, Windows
from ..._engines.fusion import fuse_rows
from ..._engines.geometry import WindowInputs
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..prepare.gaps import find_gap_interpolation, interpolate_gaps
from ..prepare.series import PreparedSeries, SortedLayout
from ..robust.bounds import BoundsProjection
from ..robust.iteration import IterationStep, RobustIteration
from .weight_update import (
    DifferentiatedRules,
    Gradients,
    backpropagate_weight_update,
    compute_cutoff_gradients,
    compute_mean_weights,
)


class TapeEntry(NamedTuple):
    """Weights, the pass under them, and the step of the loop that followed."""

    weights: Array
    fits: LocalFits | None  # None before a restart, which takes no pass
    step: IterationStep


class Tape:
    """A run of the robustness loop that records the local fits of each pass."""

    def __init__(self, series: PreparedSeries, adjoint: Adjoint) -> None:
        recorded_fits: list[LocalFits] = []

        def smooth_and_record(weights: Array, fallback: Array | None) -> Array:
            recorded_fits.append(adjoint.compute_local_fits(weights, series.y, series, 0))
            return series.engine.rows.fill_nan(recorded_fits[-1].value, fallback)

        steps = RobustIteration(series, smoother=smooth_and_record).iterate_steps()
        self.final_weights = next(steps).weights
        self.entries: list[TapeEntry] = []
        for step in steps:
            fits = recorded_fits.pop() if recorded_fits else None
            self.entries.append(TapeEntry(self.final_weights, fits, step))
            self.final_weights = step.weights


@fuse_rows
def _split_pending_cotangents(
    engine: Engine, values: Array, point_count: Array, cotangents: Array, addend: Array | None
) -> tuple[Array, Array | None]:
    """Split `cotangents` + `addend` into those of a pass's `values`, and the pending ones."""
    xp, is_empty = engine.xp, engine.xp.isnan(values)
    cotangents = cotangents if addend is None else cotangents + addend
    if not engine.rows.may_have_true(lambda: is_empty):
        return cotangents, None
    pending_cotangents = xp.where(is_empty & (point_count > 0), cotangents, 0.0)
    return xp.where(is_empty, 0.0, cotangents), pending_cotangents


@fuse_rows
def _accumulate_gradients(
    engine: Engine, totals: Gradients, weights: Array, grad_y: Array, grad_weights: Array | None
) -> tuple[Array, Array | None]:
    """Return `totals` plus the results of `Adjoint.compute_vjp` for a pass under `weights`."""
    total_y = grad_y * weights
    total_y += totals.y
    return total_y, None if grad_weights is None else totals.weights + grad_weights


class BackwardPass:
    """The accumulators `grad_y` and `grad_weights`, with the backward step of each operation."""

    def __init__(self, series: PreparedSeries) -> None:
        self.series, self.engine, self.xp = series, series.engine, series.engine.xp
        self.grad_y, self.grad_weights = (self.xp.zeros(series.y.shape) for _ in range(2))
        self._iteration = RobustIteration(series)

    def _make_adjoint(self, windows: Windows, targets: SortedLayout) -> Adjoint:
        points, pass_spec = self.series.points, self.series.model.pass_spec
        span = self.series.compute_span(points.point_count)
        return windows.make_adjoint(WindowInputs(points, targets, span, pass_spec))

    @cached
    def _point_adjoint(self) -> Adjoint:
        return self._make_adjoint(self.series.point_windows, self.series.points)

    @cached
    def _target_adjoint(self) -> Adjoint:
        if self.series.targets is self.series.points:
            return self._point_adjoint
        return self._make_adjoint(self.series.target_windows, self.series.targets)

    @cached
    def tape(self) -> Tape:
        return Tape(self.series, self._point_adjoint)

    def to_pass_cotangents(
        self, cotangents: Array, derivative: int = 0, step: float = 1.0
    ) -> Array:
        """Convert the cotangents of `RobustIteration.compute_curve` to those of its pass."""
        series = self.series
        cotangents = series.targets.to_engine_order(cotangents, 0.0)
        if series.output_mask is not None:
            cotangents = self.xp.where(series.output_mask, cotangents, 0.0)
        return series.rescale_derivative(cotangents, derivative, step)

    def to_input_order(self, gradient: Array) -> Array:
        """Return `gradient` in input order, with 0 at the missing points."""
        points, xp = self.series.points, self.xp
        if points.sorted_observed_mask is None:
            return points.to_input_order(gradient)
        zeros = self.engine.arrays.full((1, gradient.shape[1]), 0.0)
        is_missing = xp.isnan(points.to_input_order(zeros))
        return xp.where(is_missing, 0.0, points.to_input_order(gradient))

    def _backpropagate_smooth(
        self,
        adjoint: Adjoint,
        weights: Array,
        fits: LocalFits,
        cotangents: Array,
        addend: Array | None = None,
    ) -> Array | None:
        """Accumulate one pass's gradients for `cotangents` + `addend`; return any pending ones."""
        engine, series, is_robust = (
            self.engine,
            self.series,
            weights is not self.series.prior_weights,
        )
        cotangents, grad_pending = _split_pending_cotangents(
            engine, fits.value, series.point_count, cotangents, addend
        )
        grad_y, grad_weights = adjoint.compute_vjp(fits, cotangents, series.y, series, is_robust)
        totals = Gradients(self.grad_y, self.grad_weights)
        self.grad_y, total_weights = _accumulate_gradients(
            engine, totals, weights, grad_y, grad_weights if is_robust else None
        )
        if total_weights is not None:
            self.grad_weights = total_weights
        return grad_pending

    def _backpropagate_target_pass(
        self, weights: Array, cotangents: Array, derivative: int = 0
    ) -> Array | None:
        series, y = self.series, self.series.y
        if weights is series.prior_weights:  # the result is independent of y, so series share it
            y = self.engine.arrays.full((1, y.shape[1]), 0.0)
        fits = self._target_adjoint.compute_local_fits(weights, y, series, derivative)
        return self._backpropagate_smooth(self._target_adjoint, weights, fits, cotangents)

    def _backpropagate_projection(
        self, weights: Array, cotangents: Array
    ) -> tuple[Array, Array | None]:
        """Return the cotangents of the unclipped curve at the targets, and at the points."""
        series, iteration = self.series, self._iteration
        if iteration.discreteness is None:
            return cotangents, None
        values = fit = iteration.smooth_windows(series.point_windows, weights)
        if series.has_separate_targets:
            values = iteration.smooth_windows(series.target_windows, weights)
            values = interpolate_gaps(series, values, lambda: fit)
        projection = BoundsProjection(series, weights, fit, iteration.discreteness.blend > 0.0)
        grad_values, grad_fit, grad_bounds = projection.split_cotangents(values, cotangents)
        # A bound is 0, which has no gradient, or the value of an outcome.
        for bound, grad_bound in zip(projection.bounds, grad_bounds, strict=True):
            mask = (series.y == bound) & (weights > 0.0) & (bound != -series.center)
            self.grad_y += grad_bound * compute_mean_weights(self.engine, mask)
        return grad_values, grad_fit

    def backpropagate_interpolated_curve(
        self, weights: Array, cotangents: Array, derivative: int = 0
    ) -> tuple[Array | None, Array | None]:
        """Differentiate `RobustIteration.compute_curve` under fixed `weights`.

        Return the pending cotangents at the points and the targets, for `backpropagate_iterations`.
        """
        series, pending_points, grad_fit = self.series, None, None
        if derivative == 0:
            cotangents, grad_fit = self._backpropagate_projection(weights, cotangents)
        if interpolation := find_gap_interpolation(series, derivative):
            cotangents, grad_neighbors = interpolation.split_cotangents(cotangents)
            grad_fit = grad_neighbors if grad_fit is None else grad_fit + grad_neighbors
        if not (series.has_separate_targets or derivative):
            cotangents = cotangents if grad_fit is None else cotangents + grad_fit
            return self._backpropagate_target_pass(weights, cotangents), None
        if grad_fit is not None:
            fits = self._point_adjoint.compute_local_fits(weights, series.y, series, 0)
            pending_points = self._backpropagate_smooth(
                self._point_adjoint, weights, fits, grad_fit
            )
        return pending_points, self._backpropagate_target_pass(weights, cotangents, derivative)

    @cached
    def _tie_rules(self) -> DifferentiatedRules | None:
        if (discreteness := self._iteration.discreteness) is None:
            return None
        summary, terms = self.series.summary, discreteness.cutoff_terms
        gradients = compute_cutoff_gradients(self.engine, summary.y, summary.median, terms)
        return DifferentiatedRules(discreteness.restorations, gradients)

    def _backpropagate_weight_update(self, fit: Array, scale: Array) -> Array:
        """Return the cotangents of `fit`, and update both accumulators."""
        series, gradients = self.series, Gradients(self.grad_y, self.grad_weights)
        grad_fit, (self.grad_y, self.grad_weights) = backpropagate_weight_update(
            self.engine, series.y, fit, series.prior_weights, scale, self._tie_rules, gradients
        )
        return grad_fit

    def has_pending_cotangents(self, cotangents: Array | None) -> bool:
        rows, needs_slow_path = self.engine.rows, self.engine.requirements.needs_slow_path
        return cotangents is not None and needs_slow_path(rows.any_per_row(cotangents != 0.0))

    def backpropagate_iterations(
        self, pending_points: Array | None, pending_targets: Array | None, derivative: int = 0
    ) -> None:
        """Propagate `grad_weights` and the pending cotangents through the tape to `grad_y`."""
        for weights, fits, (_, fit, scale) in reversed(self.tape.entries):
            assert fit is not None and scale is not None
            if fits is None:
                self.grad_weights *= self.xp.astype(scale == 0.0, self.engine.value_dtype)
            else:
                grad_fit = self._backpropagate_weight_update(fit, scale)
                pending_points = self._backpropagate_smooth(
                    self._point_adjoint, weights, fits, grad_fit, pending_points
                )
            if pending_targets is not None and self.has_pending_cotangents(pending_targets):
                pending_targets = self._backpropagate_target_pass(
                    weights, pending_targets, derivative
                )
            else:
                pending_targets = None

    def backpropagate_result(self, cotangents: Array) -> Array:
        """Return the gradient of y in input order, from the `cotangents` of `compute_result`."""
        weights, cotangents = self.tape.final_weights, self.to_pass_cotangents(cotangents)
        self.backpropagate_iterations(*self.backpropagate_interpolated_curve(weights, cotangents))
        return self.to_input_order(self.grad_y)
