"""The base of the GLM and quantile fits, each of which is a plain fit to a working series.

A plain fit is least squares without robustness iterations. The working series is the values and
weights whose plain fit gives the quantile curve, or the GLM's curve on the link scale.
"""

from dataclasses import replace

from ..._inputs.options import NoiseKind
from ..._lib.arrays import get_namespace, use_device_of
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..._stats.inference.noise_model import NoiseModel
from ..._stats.inference.reference import ReferenceSpans
from ..call import LabeledBatch
from .gaussian import BatchFit


def make_plain_batch(
    source: LabeledBatch, y: Array, weights: Array | None, noise: NoiseKind | None = None
) -> LabeledBatch:
    """Return `source` for a least-squares fit to `y` and `weights`, at its x, span and targets."""
    batch = source.batch.replace_arrays(y=y, weights=weights).with_execution(progress=False)
    noise = noise or batch.model.noise
    model = replace(batch.model, it=0, family="gaussian", quantile=None, noise=noise)
    return source.with_batch(replace(batch, model=model))


def make_target_batch(plain_fit: BatchFit, targets: LabeledBatch) -> LabeledBatch:
    """Return the batch of `plain_fit`, with the targets of `targets`."""
    batch = plain_fit.batch
    return make_plain_batch(targets, batch.y, batch.arrays.weights, batch.model.noise)


class WorkingSeriesBatchFit(BatchFit):
    """A fit whose curve derives from `_working_fit`, the plain fit to its working series."""

    _working_fit: BatchFit

    def _to_result_dtype(self, array: Array) -> Array:
        with use_device_of(array):
            return get_namespace(array).astype(array, self.batch.result_dtype, copy=False)

    def _get_noise_fit(self) -> BatchFit:
        """Return the plain fit whose residuals give the noise model."""
        return self._working_fit

    def _compute_working_curve(
        self, targets: LabeledBatch, derivative: int = 0, unit: object = "D"
    ) -> Array:
        targets = make_target_batch(self._working_fit, targets)
        return self._working_fit.compute_curve(targets, derivative, unit)

    @cached
    def reference_spans(self) -> ReferenceSpans:
        return self._working_fit.reference_spans

    @cached
    def noise_model(self) -> NoiseModel:
        noise = self._get_noise_fit().noise_model
        return noise._replace(autocorrelation=self._to_result_dtype(noise.autocorrelation))
