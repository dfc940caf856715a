"""The robustness loop (fit, update the weights, and fit again), and the curves that it gives.

Weights and fits at the points are (B, N), in engine order. Fits are centered.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from ..._engines.base import Windows
from ..._engines.formulas import adaptive
from ..._engines.formulas.robust import exceeds_change_tolerance
from ..._engines.series_job import FitResult
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..prepare.base import PreparedData
from ..prepare.gaps import interpolate_gaps
from ..prepare.series import PreparedSeries
from ..spec import COUNT_PER_SERIES, PER_POINT, WIDE_PER_POINT
from .bisquare import BISQUARE, BlendedBisquare, Weighting, WeightState
from .bounds import BoundsProjection, constrain_causal_curve
from .causal import CausalBisquare, Warmup
from .discrete import Discreteness, detect_discreteness, find_fill_values
from .single_launch import fit_prepared_in_one_launch

# Maps the weights of the points to values at some targets. Where a window has no weight, the value
# comes from the second argument, the fallback, unless that is None.
Smoother = Callable[[Array, Array | None], Array]


class IterationStep(NamedTuple):
    weights: Array  # prior × robustness
    fit: Array | None  # whose residuals gave `weights`; None for the first pass
    scale: Array | None  # (B, 1): 0 where the weights are unchanged, inf where they restart


FIT_RESULT_OUTPUTS = {"curve": PER_POINT, "weights": WIDE_PER_POINT, "iterations": COUNT_PER_SERIES}


def make_smoother(data: PreparedData, windows: Windows, derivative: int = 0) -> Smoother:
    """Return the `Smoother` that fits `data.y`, or its `derivative`, in `windows`."""
    return partial(windows.smooth_with_fallback, data.y, data, derivative)


def _has_few_extremes(data: PreparedData) -> Array:
    """Return whether few points lie over half as far from the median as the farthest, (B, 1)."""
    distances = abs(data.y)
    max_distance = data.engine.xp.max(distances, axis=1, keepdims=True)
    count = data.engine.rows.count_true(
        distances > adaptive.EXTREME_DISTANCE_FRACTION * max_distance
    )
    return adaptive.MIN_POINTS_PER_EXTREME * count <= data.point_count


def _find_series_to_restart(data: PreparedData, weights: Array, fit: Array) -> tuple[Array, Array]:
    """Return the mask of the fill values, and that of the series to restart, (B, 1)."""
    count_true, is_fill = data.engine.rows.count_true, find_fill_values(data)
    is_fitted_fill = is_fill & adaptive.is_point_fitted(weights, fit, data.y_scale)
    rejected_count = count_true((weights == 0.0) & (data.prior_weights > 0.0) & ~is_fill)
    has_distant_fill = count_true(find_fill_values(data, adaptive.DISTANT_FILL_VALUE_RATIO)) > 0
    return is_fill, adaptive.should_restart(
        count_true(is_fitted_fill), has_distant_fill, rejected_count
    )


@dataclass
class RobustIteration:
    """The robustness loop over `data`. `smoother` defaults to a pass over `data.point_windows`."""

    data: PreparedData
    weighting: Weighting = BISQUARE
    smoother: Smoother | None = None
    # The fit under the last step's weights, once it has shown that all series have finished.
    _final_fit: Array | None = field(default=None, init=False)

    @cached
    def discreteness(self) -> Discreteness | None:
        """The rules for tied values under `it=None` and `side="both"`, if any series needs them."""
        model = self.data.model
        if model.has_adaptive_iterations and model.side == "both" and self.weighting is BISQUARE:
            return detect_discreteness(self.data)
        return None

    @cached
    def _resolved_weighting(self) -> Weighting:
        """`weighting`, or the variant of the bisquare that the model and the values require."""
        data, is_default = self.data, self.weighting is BISQUARE
        if is_default and isinstance(data, PreparedSeries) and data.model.pass_spec.is_causal:
            return CausalBisquare(data)
        return self.weighting if self.discreteness is None else BlendedBisquare(self.discreteness)

    @cached
    def _warmup(self) -> Warmup | None:
        """The gross errors among the first points under `side="left"`, or None if none exist."""
        weighting = self._resolved_weighting if self.data.model.it > 0 else None
        return weighting.warmup if isinstance(weighting, CausalBisquare) else None

    def _smooth_points(self, weights: Array, fallback: Array | None) -> Array:
        smoother = self.smoother or make_smoother(self.data, self.data.point_windows)
        return smoother(weights, fallback)

    def iterate_steps(self) -> Iterator[IterationStep]:
        """Yield the inputs of each pass. A series that has finished repeats its weights."""
        data, model = self.data, self.data.model
        state, fit, previous_fit = WeightState(data.prior_weights, None), None, None
        yield IterationStep(state.weights, None, None)
        if self._warmup is not None:
            fit = self._smooth_points(state.weights, None)
            state = WeightState(self._warmup.prior_weights, None)
            yield IterationStep(state.weights, fit, data.engine.arrays.scalar(0.0))
        for _ in range(model.it):
            fit, previous_fit = self._smooth_points(state.weights, fit), fit
            next_state = self._resolved_weighting.update_weights(data, fit, state)
            if next_state is None:
                self._final_fit = fit
                return
            state = next_state
            yield IterationStep(state.weights, fit, state.scale)
        if fit is None or previous_fit is None:  # `it` is below 2, so convergence cannot be tested
            return
        if model.has_adaptive_iterations and model.side == "both":
            yield from self._iterate_to_convergence(state, fit, previous_fit)

    def _iterate_to_convergence(
        self, state: WeightState, fit: Array, previous_fit: Array
    ) -> Iterator[IterationStep]:
        """Yield extra steps for the series whose fit still changes because of gross errors.

        The pass under `state.weights` has not run yet, so the first test uses the two before it.
        """
        data, engine, xp = self.data, self.data.engine, self.data.engine.xp
        rows, summary, scale = engine.rows, data.summary, state.scale
        assert scale is not None
        test_scale = adaptive.get_convergence_factor(data.model.it) * scale
        changed_count = rows.count_formula(exceeds_change_tolerance, fit, previous_fit, test_scale)
        y_quantiles = summary.minimum, summary.median, summary.maximum
        if not engine.requirements.needs_slow_path(
            adaptive.is_unconverged(changed_count, scale, *y_quantiles)
        ):
            return

        is_fill, needs_restart = _find_series_to_restart(data, state.weights, fit)
        needs_restart = needs_restart & (scale > 0.0)
        if rows.any_true(needs_restart):
            weights = xp.where(
                needs_restart, xp.where(is_fill, 0.0, data.prior_weights), state.weights
            )
            yield IterationStep(weights, fit, xp.where(needs_restart, inf, xp.zeros_like(scale)))
            state = state._replace(weights=weights)

        is_active = (changed_count > 0) & _has_few_extremes(data)  # a level shift never converges
        for _ in range(adaptive.MAX_EXTRA_ITERATIONS):
            if not rows.any_true(is_active | needs_restart):
                return
            fit, previous_fit = self._smooth_points(state.weights, fit), fit
            final_state = state._replace(scale=xp.zeros_like(scale))
            weights, scale = (
                self._resolved_weighting.update_weights(data, fit, state) or final_state
            )
            assert scale is not None
            changed_count = rows.count_formula(exceeds_change_tolerance, fit, previous_fit, scale)
            is_active = needs_restart | (is_active & (changed_count > 0))
            needs_restart = xp.zeros_like(needs_restart)
            weights = xp.where(is_active, weights, state.weights)
            state = WeightState(weights, xp.where(is_active, scale, 0.0))
            yield IterationStep(weights, fit, state.scale)

    def _iterate_fused_steps(self) -> Iterator[tuple[IterationStep, Array | int, Array | None]]:
        """Yield as `iterate_steps` does, but merge the steps that the engine can run at once.

        Each step comes with its iteration count, and with the fit under its weights if computed.
        """
        model, steps = self.data.model, self.iterate_steps()
        can_fuse = model.it > 0 and self.smoother is None and self._resolved_weighting is BISQUARE
        if can_fuse and (fit := fit_prepared_in_one_launch(self.data)):
            yield IterationStep(fit.weights, None, None), fit.iterations, fit.curve
            return
        if can_fuse and (result := BISQUARE.run_fused_iterations(self.data)):
            step = IterationStep(result.weights, result.previous_fit, result.scale)
            yield step, model.it, result.fit
            if not model.has_adaptive_iterations:
                return
            fits = result.previous_fit, result.second_previous_fit
            steps = self._iterate_to_convergence(WeightState(result.weights, result.scale), *fits)
        for step in steps:
            yield step, 1, None
        if self._final_fit is not None:
            yield step, 0, self._final_fit

    def run_to_last_step(self) -> tuple[IterationStep, Array | None]:
        """Return the last step, and the fit under its weights if the engine computed it."""
        step, _, fit = deque(self._iterate_fused_steps(), maxlen=1)[0]
        return step, fit

    def compute_final_weights(self) -> Array:
        return self.run_to_last_step()[0].weights

    def fit_points(self) -> Array:
        """Return the robust fit at the points, centered and in engine order."""
        step, fit = self.run_to_last_step()
        return self._smooth_points(step.weights, step.fit) if fit is None else fit

    def compute_result(self) -> Array:
        """Return the robust fit at the targets, in input order and units."""
        return self._evaluate_step(*self.run_to_last_step())

    def compute_result_with_weights(self) -> FitResult:
        """Return the robust fit at the points, with the final weights and the iteration count."""
        data, engine = self.data, self.data.engine
        total_count = engine.arrays.scalar(0)
        for step, iteration_count, fit in self._iterate_fused_steps():  # noqa: B007
            if step.scale is not None:
                is_active = engine.xp.astype(step.scale > 0.0, engine.index_dtype)
                total_count = total_count + iteration_count * is_active
            elif not isinstance(iteration_count, int):  # the engine counted them for each series
                total_count = iteration_count
        curve = self._evaluate_step(step, fit)
        return FitResult(curve, data.finalize_weights(step.weights), total_count)

    def smooth_with_fallback(self, smoother: Smoother, weights: Array) -> Array:
        """Apply `smoother` to the final `weights`, or to the last that left a window any weight.

        That fallback is rarely needed, so the earlier weights are recomputed and not stored.
        """
        data, xp, result = self.data, self.data.engine.xp, smoother(weights, None)
        rows = data.engine.rows
        if data.model.it > 0 and rows.any_true(xp.isnan(result) & (data.point_count > 0)):
            fallback = None
            for step in self.iterate_steps():
                fallback = smoother(step.weights, fallback)
            return rows.fill_nan(result, fallback)
        return result

    def smooth_windows(self, windows: Windows, weights: Array, derivative: int = 0) -> Array:
        """Return `smooth_with_fallback` for a pass of `data.y` over `windows`."""
        return self.smooth_with_fallback(make_smoother(self.data, windows, derivative), weights)

    def _evaluate_targets(self, weights: Array, derivative: int, fit: Array | None) -> Array:
        """Return the centered curve at the targets. `fit` is the fit at the points, if computed."""
        data, model = self.data, self.data.model

        def evaluate_points() -> Array:
            nonlocal fit
            if fit is None:
                fit = self.smooth_windows(data.point_windows, weights)
            return fit

        if data.has_separate_targets or derivative:
            values = self.smooth_windows(data.target_windows, weights, derivative)
            values = interpolate_gaps(data, values, evaluate_points, derivative)
        else:
            values = evaluate_points()
        if derivative or not model.has_adaptive_iterations:
            return values
        if isinstance(data, PreparedSeries) and model.side == "left":
            return constrain_causal_curve(data, weights, values)
        if self.discreteness is None:
            return values
        is_discrete = self.discreteness.blend > 0.0
        return BoundsProjection(data, weights, evaluate_points(), is_discrete).apply(values)

    def compute_curve(
        self, weights: Array, derivative: int = 0, step: float = 1.0, fit: Array | None = None
    ) -> Array:
        """Return the fit, or its `derivative` per `step` of x, in input order and units, (B, M).

        `fit` is the pass at the points under `weights`, if that is already computed.
        """
        data, values = self.data, self._evaluate_targets(weights, derivative, fit)
        if self._warmup is not None:
            warmup_values = self._evaluate_targets(data.prior_weights, derivative, None)
            values = data.engine.xp.where(self._warmup.target_mask, warmup_values, values)
        values = data.rescale_derivative(values, derivative, step)
        values = data.to_input_units(values) if derivative else data.undo_centering(values)
        return data.finalize_output(values)

    def _evaluate_step(self, step: IterationStep, fit: Array | None) -> Array:
        """Return the curve of the last `step`, whose `fit` at the points may already exist."""
        if self.data.has_separate_targets:
            return self.compute_curve(step.weights)
        fit = self._smooth_points(step.weights, step.fit) if fit is None else fit
        return self.compute_curve(step.weights, fit=fit)

    def get_causal_weights(self, weights: Array) -> Array:
        """Return each point's weight at the time when it was the last point, for `side="left"`."""
        if self._warmup is None:
            return weights
        return self.data.engine.xp.where(self._warmup.point_mask, self.data.prior_weights, weights)
