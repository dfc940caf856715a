"""The quantile fit of one batch."""

from ..._execution.schedule import run_statistic
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..._stats.inference import iid
from ..._stats.quantile.fit import clip_curve, compute_working_series
from ..._stats.quantile.stderr import compute_scores, compute_stderr_factor, scale_stderr
from ..call import LabeledBatch
from .gaussian import BatchFit, IntervalOptions
from .working import WorkingSeriesBatchFit, make_plain_batch, make_target_batch


class QuantileBatchFit(WorkingSeriesBatchFit):
    """The curve is a plain fit to the working series. Its errors come from a fit to the scores."""

    def __init__(
        self,
        part: LabeledBatch,
        fitted: Array | None = None,
        working_series: tuple[Array, Array] | None = None,
        working_fitted: Array | None = None,
    ) -> None:
        """Fit `part`, unless a stored result supplies the other arguments."""
        working_series = working_series or run_statistic(part.batch, compute_working_series)
        self._store_batch(part)
        self._working_fit = BatchFit(make_plain_batch(part, *working_series), working_fitted)
        self.fitted = self.compute_curve(self.part) if fitted is None else fitted

    @cached
    def _residuals(self) -> Array:
        return run_statistic(
            self.batch, iid.compute_wide_residuals, fitted=self._working_fit.fitted
        )

    @cached
    def _score_fit(self) -> BatchFit:
        """The plain fit to the scores, which are the winsorized `_residuals`."""
        scores = run_statistic(self.batch.replace_arrays(y=self._residuals), compute_scores)
        return BatchFit(make_plain_batch(self.part, scores, self.batch.arrays.weights))

    def _get_noise_fit(self) -> BatchFit:
        return self._score_fit

    @cached
    def iid_noise(self) -> iid.IidNoise:
        return self._score_fit.iid_noise

    def compute_curve(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        curve = self._compute_working_curve(targets, derivative, unit)
        if derivative:
            return self._to_result_dtype(curve)
        return run_statistic(targets.batch, clip_curve, curve=curve)

    def compute_stderr(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        score_fit = self._score_fit
        stderr = score_fit.compute_stderr(make_target_batch(score_fit, targets), derivative, unit)
        rho = score_fit.noise_model.rho if targets.batch.model.noise == "auto" else None
        batch = targets.batch.replace_arrays(y=self._residuals)
        factor = run_statistic(batch, compute_stderr_factor, derivative=derivative, score_rho=rho)
        return run_statistic(targets.batch, scale_stderr, score_stderr=stderr, factor=factor)

    def compute_bounds(
        self, targets: LabeledBatch, options: IntervalOptions
    ) -> tuple[Array, Array]:
        if options.kind == "prediction":
            raise ValueError(
                f"kind='prediction' cannot be combined with quantile={self.batch.model.quantile}. "
                "For a band that covers new points, fit two quantiles, such as 0.025 and 0.975."
            )
        return super().compute_bounds(targets, options)
