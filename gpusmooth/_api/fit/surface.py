"""The result of `fit_nd`: a `Fit` over several predictors."""

from ..._execution.schedule import run_statistic
from ..._inputs.options import check_integer
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..._stats import smoother
from ..call import LabeledBatch, ParsedCall
from ..docstrings import Data, Result
from .gaussian import BatchFit, IntervalOptions
from .result import Fit

MAX_POINTS_FOR_SATTERTHWAITE_DF = 2048  # bounds the cost of the N × N smoother matrix


class SurfaceBatchFit(BatchFit):
    """The fit of one batch over several predictors."""

    @cached
    def _satterthwaite_df(self) -> Array:
        batch = self.batch
        if batch.execution.engine == "compiled":
            batch = batch.with_execution(engine="auto")
        return run_statistic(batch, smoother.compute_satterthwaite_df)

    def get_residual_df(self) -> Array:
        batch = self.batch
        matches_r_loess = batch.model.noise == "independent" and not batch.model.it
        if matches_r_loess and batch.y.shape[-1] <= MAX_POINTS_FOR_SATTERTHWAITE_DF:
            return self._satterthwaite_df
        return super().get_residual_df()

    def compute_bounds(
        self, targets: LabeledBatch, options: IntervalOptions
    ) -> tuple[Array, Array]:
        if options.simultaneous:
            raise ValueError(
                "simultaneous=True is for a curve, and this fit is a surface. For a band that "
                "covers M targets at once, pass level=1 - 0.05 / M."
            )
        return super().compute_bounds(targets, options)


class SurfaceFit(Fit):
    """A `Fit` whose methods take `at` of shape (M, d). Members that need ordered points raise."""

    def __init__(self, call: ParsedCall) -> None:
        super().__init__(call, SurfaceBatchFit)

    def _pair_with_targets(self, at: Data) -> list[tuple[BatchFit, LabeledBatch]]:
        return [(fit, fit.part.with_targets(at)) for fit in self._batch_fits]

    def _parse_derivative(self, derivative: int) -> int:
        check_integer("derivative", derivative, 0, 2)
        if derivative:
            raise ValueError(
                f"derivative={derivative} is for a curve, and this fit is a surface. Take "
                "differences of predict(at) along one predictor."
            )
        return 0

    @property
    def autocorrelation(self) -> Result:
        """Not available for a surface."""
        raise AttributeError(
            "autocorrelation is between consecutive points, and the points of a surface have "
            "no order. Look for patterns in residuals."
        )

    def plot(self, series: Data = None, **options: object) -> Result:
        """Raise TypeError, since a surface cannot be drawn as a curve."""
        raise TypeError(
            "plot draws curves, and this fit is a surface. Draw predict(at) on a grid of targets, "
            "for example with Matplotlib's contourf."
        )
