"""`fit` and its result, which adds derivatives, bands and diagnostics to the curve."""

import math
from collections.abc import Callable, Sequence

from ..._adapters import ABSOLUTE, DIFFERENCE, DIMENSIONLESS, ResultKind
from ..._inputs.options import (
    Device,
    EngineName,
    ExecutionOptions,
    Family,
    Kernel,
    ModelOptions,
    NoiseKind,
    Side,
    check_integer,
)
from ..._lib.arrays import copy_array
from ..._lib.caching import cached
from ..._lib.typing import Array
from ..call import LabeledBatch, ParsedCall, resolve_span
from ..docstrings import Axis, Data, Result, expand_docstring, wrap_public_function
from ..responses import fit_batch, prepare_response, resolve_response_options
from .gaussian import BatchFit, IntervalKind
from .intervals import compute_interval
from .residency import BatchFitOwner, download_results


class Fit(BatchFitOwner):
    """The result of `fit`. Everything but `fitted` is computed on first use.

    Values for each point are laid out and labeled like y, with NaN where y is missing. Values for
    each series are like y without its axis.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> y = np.random.default_rng(0).normal(0, 0.5, (3, 200)) + np.arange(200) / 10
    >>> fit = gpusmooth.fit(y)
    >>> fit.fitted.shape, fit.sigma.round(1)
    ((3, 200), array([0.5, 0.5, 0.5]))
    """

    def __init__(
        self, call: ParsedCall, make_batch_fit: Callable[[LabeledBatch], BatchFit] = BatchFit
    ) -> None:
        self._adapter = call.adapter
        super().__init__(call.parts, make_batch_fit)

    def __repr__(self) -> str:
        series_count = sum(math.prod(fit.batch.shape) for fit in self._batch_fits)
        lengths = {fit.batch.y.shape[-1] for fit in self._batch_fits}
        qualifier = "up to " if len(lengths) > 1 else ""
        return f"<Fit of {series_count} series of {qualifier}{max(lengths)} points>"

    @property
    def _model(self) -> ModelOptions:
        return self._batch_fits[0].batch.model

    def _pair_with_targets(self, at: Data) -> list[tuple[BatchFit, LabeledBatch]]:
        """Return each batch's fit, with its batch whose targets are `at`."""
        labeled_batches = [batch_fit.part for batch_fit in self._batch_fits]
        call = ParsedCall(self._adapter, labeled_batches).with_targets(at)
        return list(zip(self._batch_fits, call.parts, strict=True))

    def _compute_arrays(
        self, at: Data, compute: Callable[[BatchFit, LabeledBatch], Sequence[Array]]
    ) -> list[tuple[LabeledBatch, Sequence[Array]]]:
        """Return each batch's targets, with `compute(batch_fit, targets)` in y's array library."""
        return self._call_with_recovery(
            lambda: [
                (targets, download_results(batch_fit, compute(batch_fit, targets)))
                for batch_fit, targets in self._pair_with_targets(at)
            ]
        )

    def _evaluate_at_targets(
        self, at: Data, compute: Callable[[BatchFit, LabeledBatch], Array], kind: ResultKind
    ) -> Result:
        """Call `compute(batch_fit, targets)` for each batch, and label and join the results."""
        pairs = self._compute_arrays(at, lambda fit, targets: [compute(fit, targets)])
        results = [targets.wrap_result(array, kind) for targets, (array,) in pairs]
        return self._adapter.join_results(results)

    def _wrap_per_point(self, get_array: Callable[[BatchFit], Array], kind: ResultKind) -> Result:
        """Return a labeled copy of each batch's array, so that the caller may write to it."""
        return self._evaluate_at_targets(None, lambda fit, _: copy_array(get_array(fit)), kind)

    def _wrap_per_series(self, get_array: Callable[[BatchFit], Array], kind: ResultKind) -> Result:
        pairs = self._compute_arrays(None, lambda fit, _: [copy_array(get_array(fit))])
        results = [part.wrap_series(array, kind) for part, (array,) in pairs]
        return self._adapter.join_results(results)

    @cached
    def fitted(self) -> Result:
        """The curve at the observed points, as `lowess` gives it."""
        return self._wrap_per_point(lambda fit: fit.fitted, ABSOLUTE)

    @cached
    def residuals(self) -> Result:
        """y minus `fitted`. Poisson counts are first divided by their exposures."""
        return self._evaluate_at_targets(None, lambda fit, _: fit.compute_residuals(), DIFFERENCE)

    @property
    def robust_weights(self) -> Result:
        """The robustness weights that the last pass used, from 0 (an outlier) to 1."""
        return self._wrap_per_point(lambda fit: fit.robust_weights, DIMENSIONLESS)

    @property
    def leverage(self) -> Result:
        """The weight of each point in its fitted value, under the final weights."""
        return self._wrap_per_point(lambda fit: fit.leverage.hat_diagonal, DIMENSIONLESS)

    @property
    def df(self) -> Result:
        """Each series' effective degrees of freedom: the sum of its leverages."""
        return self._wrap_per_series(lambda fit: fit.leverage.df, DIMENSIONLESS)

    @property
    def sigma(self) -> Result:
        """Each series' noise: the standard deviation of a point of weight 1, without outliers.

        For a rate or a probability it is the noise over that of independent counts, so about 1
        unless they are overdispersed. A quantile has none.
        """
        if self._model.quantile is not None:
            raise ValueError(
                f"A fit with quantile={self._model.quantile} has no sigma. For the scale of the "
                "noise, take the distance between the curves of two quantiles."
            )
        result_kind = DIFFERENCE if self._model.family == "gaussian" else DIMENSIONLESS
        return self._wrap_per_series(lambda fit: fit.iid_noise.sigma, result_kind)

    @property
    def iterations(self) -> Result:
        """Each series' number of robustness iterations. A series that fits exactly needs none."""
        return self._wrap_per_series(lambda fit: fit.count_iterations(), DIMENSIONLESS)

    @property
    def autocorrelation(self) -> Result:
        """Each series' correlation between the noise at one observed x and at the next."""
        return self._wrap_per_series(lambda fit: fit.noise_model.autocorrelation, DIMENSIONLESS)

    def _parse_derivative(self, derivative: int) -> int:
        degree = self._model.degree
        check_integer("derivative", derivative, 0, 2)
        if derivative > degree:
            raise ValueError(
                f"derivative={derivative} is above the fit's degree={degree}. "
                f"Fit with degree={derivative}."
            )
        return int(derivative)

    @expand_docstring
    def predict(self, at: Data = None, derivative: int = 0, *, unit: Data = "D") -> Result:
        """Evaluate the curve, or one of its derivatives.

        Parameters
        ----------
        {at, derivative}

        Returns
        -------
        array or table
            Laid out like y, with M values along the axis if `at` is given.

        Examples
        --------
        >>> import gpusmooth
        >>> fit = gpusmooth.fit([1, 3, 5, 7, 9, 11])
        >>> fit.predict([2.5]).round(6), fit.predict([2.5], derivative=1).round(6)
        (array([6.]), array([2.]))
        """
        derivative = self._parse_derivative(derivative)
        if at is None and derivative == 0:
            return self._wrap_per_point(lambda fit: fit.fitted, ABSOLUTE)
        result_kind = ABSOLUTE.with_derivative(derivative, unit)
        return self._evaluate_at_targets(
            at, lambda fit, targets: fit.compute_curve(targets, derivative, unit), result_kind
        )

    @expand_docstring
    def stderr(self, at: Data = None, derivative: int = 0, *, unit: Data = "D") -> Result:
        """Return the standard error of the curve, or of one of its derivatives, at each target.

        Parameters
        ----------
        {at, derivative}

        Returns
        -------
        array or table
            Laid out like the result of `predict`.

        Examples
        --------
        >>> import numpy as np, gpusmooth
        >>> fit = gpusmooth.fit(np.random.default_rng(0).normal(size=200))
        >>> fit.stderr([0, 100]).round(1)  # larger at the ends
        array([0.2, 0.1])
        """
        derivative = self._parse_derivative(derivative)
        result_kind = DIFFERENCE.with_derivative(derivative, unit)
        if at is None and derivative == 0:  # the array may be cached
            return self._wrap_per_point(lambda fit: fit.compute_stderr(fit.part), result_kind)
        return self._evaluate_at_targets(
            at, lambda fit, targets: fit.compute_stderr(targets, derivative, unit), result_kind
        )

    @expand_docstring
    def interval(
        self,
        at: Data = None,
        *,
        level: float = 0.95,
        kind: IntervalKind = "confidence",
        derivative: int = 0,
        unit: Data = "D",
        simultaneous: bool = False,
    ) -> tuple[Result, Result]:
        """Return a band for the true curve, or for one of its derivatives. It needs SciPy.

        Under ``noise="auto"`` it allows for the fit's bias, so it need not be centered on the fit.

        Parameters
        ----------
        {at, level, kind, derivative}
        simultaneous : bool, default False
            If true, `level` is the probability that the band covers the entire curve, over the
            range of the observed x.

        Returns
        -------
        lower, upper : array or table
            The bounds of the band, each laid out like the result of `predict`.

        Examples
        --------
        >>> import numpy as np, gpusmooth
        >>> y = np.random.default_rng(0).normal(size=(100, 200))
        >>> lower, upper = gpusmooth.fit(y).interval(kind="prediction")
        >>> bool(0.94 < np.mean((lower < y) & (y < upper)) < 0.97)
        True
        """
        options = level, kind, self._parse_derivative(derivative), unit, simultaneous
        result_kind = ABSOLUTE.with_derivative(derivative, unit)
        pairs = self._compute_arrays(
            at, lambda fit, targets: compute_interval(fit, targets, *options)
        )
        part_bounds = [
            [targets.wrap_result(bound, result_kind) for bound in bounds]
            for targets, bounds in pairs
        ]
        lower, upper = map(self._adapter.join_results, zip(*part_bounds, strict=True))
        return lower, upper

    @expand_docstring
    def plot(
        self,
        series: Data = None,
        *,
        level: float | None = 0.95,
        kind: IntervalKind = "confidence",
        ax: Data = None,
    ) -> Result:
        """Draw the points, the curve, its band and the outliers, with Matplotlib.

        Parameters
        ----------
        series : int or list of int, optional
            Indices into the flattened batch, each of which gets a panel. The default is the first
            twelve.
        level : float or None, default 0.95
            The band's coverage at each point. None leaves the band out.
        {kind}
        ax : Axes or list of Axes, optional
            Existing panels to draw on, one for each series.

        Returns
        -------
        Figure
            Or a dict of them, where the fit has several batches: one for each variable of a
            Dataset, or for each range of lengths among groups that differ widely.

        Examples
        --------
        >>> import numpy as np, gpusmooth
        >>> fit = gpusmooth.fit(np.random.default_rng(0).normal(size=(20, 50)))
        >>> len(fit.plot([3, 17]).axes)
        2
        """
        from ..plot import plot_fit

        figures = self._call_with_recovery(
            lambda: {
                batch_fit.part.adapter.part_key: plot_fit(batch_fit, series, level, kind, ax)
                for batch_fit in self._batch_fits
            }
        )
        return figures if len(figures) > 1 else figures.popitem()[1]


@wrap_public_function
def fit(
    y: Data,
    *,
    x: Data = None,
    frac: Data = None,
    neighbors: Data = None,
    bandwidth: Data = None,
    it: int | None = None,
    degree: int = 1,
    kernel: Kernel = "tricube",
    weights: Data = None,
    extrapolate: bool = True,
    noise: NoiseKind = "auto",
    period: Data = None,
    side: Side = "both",
    max_gap: Data = None,
    family: Family = "gaussian",
    quantile: float | None = None,
    axis: Axis = None,
    device: Device | None = None,
    engine: EngineName = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> Fit:
    """Fit as `lowess` does, and store what slopes, bands and diagnostics need.

    Parameters
    ----------
    {y, x, spans, it, degree, kernel, weights, extrapolate, noise}
    {period, side, max_gap, response}
    {axis, device, engine, workers, progress}

    Returns
    -------
    Fit
        It keeps a copy of the inputs, so later changes to them do not affect it.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> x = np.linspace(0, 6, 200)
    >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.2, (50, 200))
    >>> fit = gpusmooth.fit(y, x=x, frac=0.3, degree=2)
    >>> slopes = fit.predict(np.pi, derivative=1)
    >>> slopes.shape, bool(abs(slopes.mean() + 1) < 0.1)
    ((50,), True)
    >>> lower, upper = fit.interval()
    """
    span_kind, span = resolve_span(frac, neighbors, bandwidth, side)
    model = ModelOptions.from_arguments(
        span_kind, it, degree, kernel, extrapolate, noise, side, family, quantile
    )
    execution = ExecutionOptions(device, engine, workers, progress)
    model = resolve_response_options(model)
    call = ParsedCall.from_arguments(y, axis, model, execution, x, weights, span)
    call = prepare_response(call, weights).with_window_options(period, max_gap)
    return Fit(call, fit_batch)
