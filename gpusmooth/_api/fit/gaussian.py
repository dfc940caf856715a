"""The least-squares fit of one batch, which computes each statistic on first use and caches it."""

import importlib
import numbers
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from ..._execution.schedule import run_statistic
from ..._inputs.batch import Batch
from ..._lib.arrays import sqrt_grad_safe, use_device_of
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..._stats import smoother
from ..._stats.inference import iid, intervals, noise, prediction, reference
from ..._stats.inference.kernel_constants import compute_kernel_constants
from ..call import LabeledBatch

IntervalKind = Literal["confidence", "prediction"]


class IntervalOptions(NamedTuple):
    """The checked arguments of `Fit.interval`."""

    level: float
    kind: IntervalKind
    derivative: int
    unit: object
    simultaneous: bool


def check_level(level: object) -> None:
    """Raise unless `level` is between 0 and 1, and SciPy, which bands need, is installed."""
    if not (isinstance(level, numbers.Real) and 0 < float(level) < 1):
        raise ValueError(f"level={level!r} is out of range. Pass a probability such as 0.95.")
    try:
        importlib.import_module("scipy.special")
    except ImportError as error:
        raise ImportError("interval needs SciPy. Install gpusmooth's bands extra.") from error


def compute_t_quantile(
    part: LabeledBatch, level: float, df: Array, path_length: Array | None = None
) -> Array:
    """Return each series' critical value of Student's t. `df` and `path_length` are (..., 1).

    A `path_length`, that of the tube formula, gives the value for a simultaneous band.
    """
    batch, spec = part.batch, intervals.compute_t_quantile
    return run_statistic(batch, spec, level=float(level), df=df, path_length=path_length)


def _attach_noise(part: LabeledBatch, noise_model: noise.NoiseModel) -> Batch:
    """Return the batch of `part`, with `noise_model` as its `NOISE_INPUTS`."""
    inputs = dict(zip(noise.NOISE_INPUTS, noise_model[:-1], strict=True))
    return part.batch.replace_arrays(inputs=inputs)


class BatchFit:
    """The fit of one batch. Its arrays are unlabeled, with the point axis last.

    A `targets` argument is `part` itself, or `part.with_targets(at)`.
    """

    _final_weights: Array | None = None  # of a robust fit's last pass

    def __init__(self, part: LabeledBatch, fitted: Array | None = None) -> None:
        """Fit `part`, unless a stored result supplies the curve `fitted`."""
        batch = part.batch
        if fitted is not None:
            self.fitted = fitted
        elif batch.model.it:
            robust_fit = run_statistic(batch, smoother.compute_lowess_with_weights)
            self.fitted, self._final_weights, self._iteration_counts = robust_fit
        else:
            self.fitted = run_statistic(batch, smoother.compute_lowess)
        self._store_batch(part)

    def _store_batch(self, part: LabeledBatch) -> None:
        """Store `part` for the later statistics, which show no progress bar."""
        batch = part.batch.with_execution(progress=False)
        self.part = part.with_batch(batch)

    @property
    def batch(self) -> Batch:
        return self.part.batch

    def count_iterations(self) -> Array:
        if self.batch.model.it:
            return self._iteration_counts
        return run_statistic(self.batch, smoother.get_fixed_iterations)

    def compute_residuals(self) -> Array:
        return run_statistic(self.batch, iid.compute_residuals, fitted=self.fitted)

    @cached
    def robust_weights(self) -> Array:
        spec = iid.compute_robustness_weights
        return run_statistic(self.batch, spec, final_weights=self._final_weights)

    @cached
    def leverage(self) -> iid.Leverage:
        return run_statistic(self.batch, iid.compute_leverage, final_weights=self._final_weights)

    @cached
    def iid_noise(self) -> iid.IidNoise:
        """The noise estimate for independent points, as under `noise="independent"`."""
        return run_statistic(self.batch, iid.estimate_iid_noise, final_weights=self._final_weights)

    @cached
    def reference_spans(self) -> reference.ReferenceSpans:
        """The neighbor counts of `reference_fit` and `narrow_reference_fit`."""
        spec, weights = reference.select_reference_spans, self._final_weights
        fitted = None if weights is None else self.fitted
        return run_statistic(self.batch, spec, final_weights=weights, fitted=fitted)

    def _fit_reference(self, neighbors: Array) -> Self:
        """Refit under the reference model, with a span of `neighbors`, of shape (..., 1)."""
        batch = self.batch.replace_arrays(span=neighbors)
        model = reference.make_reference_model(batch.model, len(batch.arrays.x) or 1)
        return type(self)(self.part.with_batch(replace(batch, model=model)))

    @cached
    def reference_fit(self) -> "BatchFit":
        """The fit of the same class with negligible bias, which gives the noise and the bands."""
        return self._fit_reference(self.reference_spans.curve_neighbors)

    @cached
    def narrow_reference_fit(self) -> "BatchFit":
        """The reference fit for a derivative or a simultaneous band, where bias matters more."""
        return self._fit_reference(self.reference_spans.narrow_neighbors)

    def with_targets_of(self, targets: LabeledBatch) -> LabeledBatch:
        """Return this fit's batch, with the targets of `targets`, which has the same points."""
        arrays = targets.batch.arrays
        return targets.with_batch(self.batch.replace_arrays(x=arrays.x, at=arrays.at))

    @cached
    def noise_model(self) -> noise.NoiseModel:
        """The noise model from the reference fit, whose residuals contain no lack of fit."""
        if self.batch.model.is_reference:
            weights = self._final_weights
            return run_statistic(self.batch, noise.estimate_noise, final_weights=weights)
        noise_model = self.reference_fit.noise_model
        pass_spec = self.reference_fit.batch.model.pass_spec
        batch = _attach_noise(self.part, noise_model)
        transferred_noise = run_statistic(batch, noise.transfer_noise, reference_spec=pass_spec)
        return noise_model._replace(**transferred_noise._asdict())

    def get_residual_df(self) -> Array:
        """Return the degrees of freedom of Student's t for the bands."""
        is_auto_noise = self.batch.model.noise == "auto"
        return (self.noise_model if is_auto_noise else self.iid_noise).residual_df

    def compute_noise_std(self, targets: LabeledBatch) -> Array:
        """Return the standard deviation of the noise at each target, for prediction bands."""
        return run_statistic(_attach_noise(targets, self.noise_model), noise.compute_point_std)

    def compute_curve(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        if targets.at is None and derivative == 0:
            return self.fitted
        step = targets.get_derivative_step(unit) if derivative else 1.0
        spec, weights = iid.predict_curve, self._final_weights
        return run_statistic(
            targets.batch, spec, derivative=derivative, step=step, final_weights=weights
        )

    def compute_stderr(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        step = targets.get_derivative_step(unit) if derivative else 1.0
        is_cached = targets.at is None and derivative == 0
        if targets.batch.model.noise == "auto":
            if is_cached:
                return self.noise_model.stderr
            batch = _attach_noise(targets, self.noise_model)
            return run_statistic(batch, noise.compute_stderr, derivative=derivative, step=step)
        unit_stderr, weights = self.iid_noise.unit_stderr, self._final_weights
        if not is_cached:
            batch, spec = targets.batch, iid.compute_unit_stderr
            unit_stderr = run_statistic(
                batch, spec, derivative=derivative, step=step, final_weights=weights
            )
        return intervals.scale_nan_safe(unit_stderr, self.iid_noise.stderr_scale)

    def compute_bounds(
        self, targets: LabeledBatch, options: IntervalOptions
    ) -> tuple[Array, Array]:
        """Return the lower and upper bounds around this fit itself, without bias correction."""
        level, kind, derivative, unit, simultaneous = options
        model, path_lengths = targets.batch.model, []
        is_auto_noise, constants = model.noise == "auto", compute_kernel_constants(model.pass_spec)
        if simultaneous:
            df = self.noise_model.df if is_auto_noise else self.leverage.df
            length_per_df = constants.frequencies[derivative] / constants.peak
            path_lengths = [intervals.scale_nan_safe(df, length_per_df)]
            if model.side == "left":  # each new point enters with full weight, so the path is rough
                point_count = run_statistic(self.batch, iid.compute_point_count)
                with use_device_of(df):
                    path_lengths = [sqrt_grad_safe(intervals.scale_nan_safe(df, point_count))]
        t_quantile = compute_t_quantile(targets, level, self.get_residual_df(), *path_lengths)
        curve = self.compute_curve(targets, derivative, unit)
        stderr = self.compute_stderr(targets, derivative, unit)
        multipliers, sigma = (intervals.scale_nan_safe(t_quantile, -1.0), t_quantile), None
        if kind == "prediction" and is_auto_noise:
            sigma = self.compute_noise_std(targets)
            noise_std = sigma if targets.at is None else self.compute_noise_std(self.part)
            multipliers = self._compute_multipliers(level, t_quantile, noise_std)
        elif kind == "prediction":
            sigma = self.iid_noise.sigma
        return intervals.compute_bounds(curve, stderr, *multipliers, sigma)

    def _compute_multipliers(
        self, level: float, t_quantile: Array, noise_std: Array
    ) -> prediction.IntervalMultipliers:
        """Return a prediction band's lower and upper multipliers, from the fit's residuals."""
        return run_statistic(
            self.batch,
            prediction.compute_multipliers,
            level=float(level),
            fitted=self.fitted,
            noise_std=noise_std,
            stderr=self.noise_model.stderr,
            robustness_weights=self.robust_weights,
            student_t=t_quantile,
        )
