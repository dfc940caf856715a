"""The Poisson or binomial fit of one batch."""

import copy
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from ..._execution.schedule import run_statistic
from ..._lib.arrays import get_namespace
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..._stats import smoother
from ..._stats.glm import links, local_scoring
from ..._stats.inference import iid
from ..._stats.spec import R, StatisticSpec
from ..call import LabeledBatch
from .gaussian import BatchFit, IntervalOptions
from .working import WorkingSeriesBatchFit, make_plain_batch, make_target_batch


def get_max_float(part: LabeledBatch) -> float:
    """Return the largest finite value of the result dtype."""
    batch = part.batch
    xp = np if compat.is_dask_array(batch.y) else get_namespace(batch.y)
    return float(xp.finfo(batch.result_dtype).max)


class KnownNoiseBatchFit(BatchFit):
    """`working_fit` with the noise variance that the family implies, instead of an estimate."""

    def __init__(self, working_fit: BatchFit, state: local_scoring.GlmState) -> None:
        working_part = working_fit.part
        self.part = make_plain_batch(working_part, state.values, state.weights, "independent")
        self.fitted, self._working_fit, self._state = working_fit.fitted, working_fit, state

    @cached
    def iid_noise(self) -> iid.IidNoise:
        estimated_noise, state = self._working_fit.iid_noise, self._state
        return estimated_noise._replace(stderr_scale=state.noise_std, residual_df=state.residual_df)


class GlmBatchFit(WorkingSeriesBatchFit):
    """Standard errors are those of the working series' fit, mapped back from the link scale."""

    # In a reference fit, the original fit, whose curve the band must contain.
    _source_fit: "GlmBatchFit | None" = None

    def __init__(
        self,
        part: LabeledBatch,
        fitted: Array | None = None,
        state: local_scoring.GlmState | None = None,
        working_fitted: Array | None = None,
    ) -> None:
        """Fit `part`, unless a stored result supplies the other arguments."""
        state = state or run_statistic(part.batch, local_scoring.compute_glm_state)
        self._state = state
        self._store_batch(part)
        self._max_float = get_max_float(part)
        working_batch = make_plain_batch(part, state.values, state.weights, "auto")
        self._working_fit = BatchFit(working_batch, working_fitted)
        # The known noise comes first. An estimate of the noise may widen a band, never narrow it.
        self._noise_fits: list[BatchFit] = [KnownNoiseBatchFit(self._working_fit, state)]
        if self.batch.model.noise == "auto":
            self._noise_fits.append(self._working_fit)
        self.fitted = self.compute_curve(self.part) if fitted is None else fitted

    def _fit_reference(self, neighbors: Array) -> Self:
        reference_fit = super()._fit_reference(neighbors)
        reference_fit._source_fit = copy.copy(self)  # a copy, which avoids a reference cycle
        return reference_fit

    def _run_link_statistic(
        self, targets: LabeledBatch, spec: StatisticSpec[..., R], **arguments: Any
    ) -> R:
        """Run `spec`, a statistic of `links` that maps from the link scale to that of y."""
        return run_statistic(targets.batch, spec, max_float=self._max_float, **arguments)

    def _compute_eta(self, targets: LabeledBatch) -> Array:
        """Return eta, the curve on the link (log or logit) scale, at the targets."""
        return run_statistic(
            targets.batch,
            local_scoring.compute_link_curve,
            working_values=self._state.values,
            working_weights=self._state.weights,
            rates=self._state.observed_rates,
        )

    @cached
    def _point_eta(self) -> Array:
        return self._compute_eta(self.part)

    def _get_eta(self, targets: LabeledBatch) -> Array:
        """Return eta at the targets. It is cached for the observed points."""
        return self._point_eta if targets.at is None else self._compute_eta(targets)

    def _compute_eta_stderr(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        """Return the largest standard error of eta among `_noise_fits`."""
        stderrs = [
            noise_fit.compute_stderr(make_target_batch(noise_fit, targets), derivative, unit)
            for noise_fit in self._noise_fits
        ]
        known_stderr, estimated_stderr = stderrs[0], stderrs[-1]
        return run_statistic(
            targets.batch, links.select_wide_maximum, first=known_stderr, second=estimated_stderr
        )

    def count_iterations(self) -> Array:
        return run_statistic(self.batch, smoother.get_fixed_iterations)

    def compute_residuals(self) -> Array:
        rates, spec = self._state.observed_rates, iid.compute_rate_residuals
        return run_statistic(self.batch, spec, observed=rates, fitted=self.fitted)

    @cached
    def robust_weights(self) -> Array:
        return self._state.robustness_weights

    @cached
    def leverage(self) -> iid.Leverage:
        return iid.Leverage(*map(self._to_result_dtype, self._working_fit.leverage))

    @cached
    def iid_noise(self) -> iid.IidNoise:
        known_noise = self._noise_fits[0].iid_noise
        return known_noise._replace(sigma=self._to_result_dtype(known_noise.sigma))

    def compute_curve(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        eta = self._get_eta(targets)
        if derivative == 0:
            return self._run_link_statistic(targets, links.compute_mean_response, eta=eta)
        slope = self._compute_working_curve(targets, 1, unit)
        curvature = self._compute_working_curve(targets, 2, unit) if derivative == 2 else None
        return self._run_link_statistic(
            targets, links.compute_derivative, eta=eta, eta_slope=slope, eta_curvature=curvature
        )

    def compute_stderr(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        if derivative == 2:
            raise ValueError(
                f"derivative=2 has no standard error or band with "
                f"family={self.batch.model.family!r}. Pass derivative=0 or 1."
            )
        spec: StatisticSpec[..., Array] = links.compute_stderr
        inputs = {"eta_stderr": self._compute_eta_stderr(targets)}
        if derivative == 1:
            spec, step = links.compute_slope_stderr, targets.get_derivative_step(unit)
            working_batch = make_target_batch(self._working_fit, targets).batch
            inputs["eta_slope"] = self._compute_working_curve(targets, 1, unit)
            inputs["eta_slope_stderr"] = self._compute_eta_stderr(targets, 1, unit)
            inputs["slope_level_ratio"] = run_statistic(
                working_batch, local_scoring.compute_slope_level_ratio, step=step
            )
        # The working fit's pseudo-counts keep `working_stderr` above 0.
        etas = self._get_eta(targets), self._compute_working_curve(targets)
        stderr, working_stderr = (
            self._run_link_statistic(targets, spec, eta=eta, **inputs) for eta in etas
        )
        return run_statistic(
            targets.batch, links.select_maximum, first=stderr, second=working_stderr
        )

    def _compute_prediction_bounds(
        self, targets: LabeledBatch, level: float
    ) -> tuple[Array, Array]:
        noise_std, working_fit = self._state.noise_std, self._working_fit
        if targets.batch.model.noise == "auto":
            noise_std = working_fit.compute_noise_std(make_target_batch(working_fit, targets))
        return self._run_link_statistic(
            targets,
            links.compute_prediction_bounds,
            eta=self._compute_working_curve(targets),
            eta_stderr=self._compute_eta_stderr(targets),
            noise_std=noise_std,
            min_noise_std=self._state.noise_std,
            tail=(1 - float(level)) / 2,
        )

    def compute_bounds(
        self, targets: LabeledBatch, options: IntervalOptions
    ) -> tuple[Array, Array]:
        if options.derivative:  # its band is symmetric
            return super().compute_bounds(targets, options)
        if options.kind == "prediction":
            return self._compute_prediction_bounds(targets, options.level)
        eta_bounds = [
            noise_fit.compute_bounds(make_target_batch(noise_fit, targets), options)
            for noise_fit in self._noise_fits
        ]
        (lower, upper), (other_lower, other_upper) = eta_bounds[0], eta_bounds[-1]
        source_fit = self._source_fit or self
        return self._run_link_statistic(
            targets,
            links.compute_confidence_bounds,
            eta=source_fit._get_eta(source_fit.with_targets_of(targets)),
            lower=lower,
            upper=upper,
            other_lower=other_lower,
            other_upper=other_upper,
            simultaneous=bool(options.simultaneous),
        )
