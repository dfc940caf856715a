"""The `polyfit` function, which fits one weighted polynomial to each series."""

import math
from collections.abc import Callable

import numpy as np

from .._adapters import ABSOLUTE, DIFFERENCE, DIMENSIONLESS, ResultKind
from .._execution.schedule import run_statistic
from .._inputs.batch import BatchArrays
from .._inputs.options import Device, ExecutionOptions, ModelOptions, check_integer
from .._lib.arrays import copy_array, has_dtype_kind
from .._lib.caching import cached
from .._lib.typing import Array
from .._stats.polynomial import fit as polynomial
from .call import LabeledBatch, ParsedCall
from .docstrings import Axis, Data, Result, wrap_public_function

MAX_POLYFIT_DEGREE = 200


class BatchPolyFit:
    """The polynomials of one batch of a `PolyFit`."""

    def __init__(self, part: LabeledBatch, degree: int) -> None:
        batch = part.batch
        self.solution = run_statistic(
            batch, polynomial.fit_coefficients, degree=degree, series_count=math.prod(batch.shape)
        )
        # Prediction needs only the shape of y, and x only for the origin of integers and times.
        is_on_host = isinstance(self.solution.fitted, np.ndarray)
        x = tuple(
            column if is_on_host and has_dtype_kind(column, "real floating") else copy_array(column)
            for column in batch.arrays.x
        )
        arrays = BatchArrays(self.solution.fitted, x)
        self.part = part.with_batch(batch.with_arrays(arrays).with_execution(progress=False))

    @cached
    def spectrum(self) -> polynomial.Spectrum:
        """The singular values and the rank of the weighted design matrix."""
        batch, spec = self.part.batch.with_execution(workers=1), polynomial.compute_spectrum
        values, moments = self.solution.singular_values, self.solution.moments
        return run_statistic(batch, spec, singular_values=values, moments=moments)

    def wrap_terms(self, array: Array, kind: ResultKind = DIMENSIONLESS) -> object:
        """Label a copy of `array`, whose last axis runs over the polynomial's terms."""
        term_part = LabeledBatch(self.part.batch, self.part.adapter, np.arange(array.shape[-1]))
        return term_part.wrap_result(copy_array(array), kind, "term")

    def predict(self, at: Data) -> object:
        part, spec = self.part.with_targets(at), polynomial.evaluate_polynomial
        coefficients, domain = self.solution.coefficients, self.solution.domain
        predictions = run_statistic(part.batch, spec, coefficients=coefficients, domain=domain)
        return part.wrap_result(predictions, ABSOLUTE)


class PolyFit:
    """The result of `polyfit`. It keeps no copy of y.

    Examples
    --------
    >>> import gpusmooth
    >>> poly = gpusmooth.polyfit([1, 2, 5, 10], degree=2)
    >>> poly.fitted.round(6), int(poly.rank)
    (array([ 1.,  2.,  5., 10.]), 3)
    """

    def __init__(self, call: ParsedCall, degree: int) -> None:
        self._adapter = call.adapter
        self._batch_fits = [BatchPolyFit(part, degree) for part in call.parts]

    def _map_and_join(self, compute: Callable[[BatchPolyFit], object]) -> Result:
        return self._adapter.join_results([compute(fit) for fit in self._batch_fits])

    @cached
    def fitted(self) -> Result:
        """The polynomial at the observed points, laid out like y."""
        return self._map_and_join(lambda fit: fit.part.wrap_result(fit.solution.fitted, ABSOLUTE))

    @cached
    def mape(self) -> Result:
        """Each series' mean absolute error in percent of y, over its weighted nonzero points."""
        return self._map_and_join(lambda fit: fit.part.wrap_series(fit.solution.mape))

    @property
    def coefficients(self) -> Result:
        """The Chebyshev coefficients, with the range of a series' points mapped to -1..1."""
        self._adapter.check_x("direction", "scale")
        return self._map_and_join(lambda fit: fit.wrap_terms(fit.solution.coefficients, DIFFERENCE))

    @property
    def singular_values(self) -> Result:
        """The singular values of each series' weighted design matrix, largest first.

        Values within rounding error of 0 are set to 0.
        """
        return self._map_and_join(lambda fit: fit.wrap_terms(fit.spectrum.singular_values))

    @property
    def rank(self) -> Result:
        """The number of nonzero singular values of each series."""
        return self._map_and_join(lambda fit: fit.part.wrap_series(copy_array(fit.spectrum.rank)))

    def predict(self, at: Data) -> Result:
        """Evaluate the polynomial.

        Parameters
        ----------
        at : number or array, shape (M,) or laid out like y
            Where to evaluate it, as values of the same type as x. A scalar drops the axis.

        Returns
        -------
        array or table
            Laid out like y, with M values along the axis.

        Examples
        --------
        >>> import gpusmooth
        >>> gpusmooth.polyfit([1, 2, 5, 10], degree=2).predict([4, 5]).round(6)
        array([17., 26.])
        """
        if at is None:
            return self.fitted
        at = self._adapter.resolve_argument("at", at)
        return self._map_and_join(lambda fit: fit.predict(at))


@wrap_public_function
def polyfit(
    y: Data,
    *,
    x: Data = None,
    degree: int = 1,
    weights: Data = None,
    axis: Axis = None,
    device: Device | None = None,
    workers: int | None = None,
    progress: bool = False,
) -> PolyFit:
    """Fit one polynomial to each whole series, by weighted least squares.

    It uses the Chebyshev basis on scaled x, so high degrees and large x stay accurate. With more
    terms than points, it returns the minimum-norm coefficients.

    Parameters
    ----------
    {y, x}
    degree : int, default 1
        The degree of the polynomial, from 0 to 200.
    weights : array, shape (N,) or like y, optional
        The weights of the squared residuals, so pass ``w**2`` for `numpy.polyfit`'s `w`.
    {axis, device, workers, progress}

    Returns
    -------
    PolyFit

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> years = np.arange(1990, 2025)
    >>> y = np.stack([(years - 2000) ** 2, 3 * years])
    >>> gpusmooth.polyfit(y, x=years, degree=2).predict(2030).round(6)
    array([ 900., 6090.])
    """
    check_integer("degree", degree, 0, MAX_POLYFIT_DEGREE)
    execution = ExecutionOptions(device, "auto", workers, progress)
    call = ParsedCall.from_arguments(y, axis, ModelOptions(), execution, x, weights)
    return PolyFit(call, int(degree))
