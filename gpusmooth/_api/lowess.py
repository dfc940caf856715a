"""The `lowess` function, and `select_frac`, which chooses its span."""

from typing import get_args

import numpy as np

from .._adapters import ABSOLUTE, unwrap_values
from .._execution.schedule import run_statistic
from .._inputs.arrays import as_array
from .._inputs.options import (
    Device,
    EngineName,
    ExecutionOptions,
    Family,
    Kernel,
    ModelOptions,
    NoiseKind,
    Side,
    check_choice,
)
from .._lib.arrays import to_host
from .._stats.span_selection.criteria import Criterion, select_best_frac
from .call import LabeledBatch, ParsedCall, resolve_span
from .docstrings import Axis, Data, Result, wrap_public_function
from .responses import compute_curve, prepare_response, resolve_response_options


@wrap_public_function
def lowess(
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
    at: Data = None,
    extrapolate: bool = True,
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
) -> Result:
    """Smooth each series of `y` by robust local regression.

    Parameters
    ----------
    {y, x, spans, it, degree, kernel, weights, at, extrapolate}
    {period, side, max_gap, response}
    {axis, device, engine, workers, progress}

    Returns
    -------
    array or table
        The curve, with y's type, device and precision. It has y's shape with NaN where y is
        missing, or M values along `axis` if `at` is given.

    Raises
    ------
    TypeError, ValueError
        If an argument is invalid. The values in `y` never cause an error.

    See Also
    --------
    fit : The same curve, with slopes, bands and diagnostics.
    select_frac : A span for each series, chosen from the data.

    References
    ----------
    W. S. Cleveland (1979), "Robust locally weighted regression and smoothing scatterplots",
    Journal of the American Statistical Association 74, 829-836.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> x = np.linspace(0, 6, 200)
    >>> y = np.sin(x) + np.random.default_rng(0).normal(0, 0.1, (50, 200))
    >>> y[:, 70] = 99  # an outlier in every series
    >>> smooth = gpusmooth.lowess(y, x=x, frac=0.15)
    >>> smooth.shape, bool(abs(smooth - np.sin(x)).max() < 0.2)
    ((50, 200), True)
    >>> gpusmooth.lowess(y, x=x, frac=0.15, at=[1.0, 2.5]).shape
    (50, 2)
    """
    span_kind, span = resolve_span(frac, neighbors, bandwidth, side)
    model = ModelOptions.from_arguments(
        span_kind, it, degree, kernel, extrapolate, "auto", side, family, quantile
    )
    execution = ExecutionOptions(device, engine, workers, progress)
    model = resolve_response_options(model)
    call = ParsedCall.from_arguments(y, axis, model, execution, x, weights, span)
    call = prepare_response(call, weights).with_window_options(period, max_gap).with_targets(at)
    return call.map_and_join(lambda part: part.wrap_result(compute_curve(part), ABSOLUTE))


def _parse_candidates(candidates: Data) -> list[float]:
    fracs = to_host(as_array("candidates", unwrap_values("candidates", candidates)))
    if fracs.ndim != 1 or not fracs.size or not np.all((fracs > 0) & (fracs < np.inf)):
        raise ValueError(f"candidates={fracs} is not valid. Pass a list of finite fracs above 0.")
    return np.unique(fracs).astype(float).tolist()


@wrap_public_function
def select_frac(
    y: Data,
    *,
    x: Data = None,
    candidates: Data = None,
    criterion: Criterion = "aicc",
    noise: NoiseKind = "auto",
    it: int | None = None,
    degree: int = 1,
    kernel: Kernel = "tricube",
    weights: Data = None,
    period: Data = None,
    side: Side = "both",
    max_gap: Data = None,
    axis: Axis = None,
    device: Device | None = None,
    engine: EngineName = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> Result:
    """Choose the `frac` that minimizes a model selection criterion, for each series.

    Ties, and series that are too short to score, get the largest candidate.

    Parameters
    ----------
    {y, x}
    candidates : list of float, optional
        The values of `frac` to try. The default is ten from 0.02 to 1, and for a long series
        narrower ones too, down to about ten neighbors.
    criterion : {"aicc", "gcv", "loocv"}, default "aicc"
        The corrected Akaike criterion, generalized cross-validation, or leave-one-out
        cross-validation.
    noise : {"auto", "independent"}, default "auto"
        "auto" accounts for serial correlation, which "independent" treats as signal, and for
        heteroscedastic or skewed noise. It does not treat a periodic component as correlation.
    it : int, optional
        As in `lowess`, for a narrow robust fit that runs first. By default the scores exclude only
        the gross errors that this fit finds. With an integer, they exclude every point it rejects.
    {degree, kernel, weights, period, side, max_gap, axis, device, engine, workers, progress}

    Returns
    -------
    array or table
        A span for each series, laid out like y without its axis, and ready to be passed as `frac`.

    References
    ----------
    C. M. Hurvich, J. S. Simonoff and C.-L. Tsai (1998), "Smoothing parameter selection in
    nonparametric regression using an improved Akaike information criterion", Journal of the Royal
    Statistical Society B 60, 271-293.

    Examples
    --------
    >>> import numpy as np, gpusmooth
    >>> x = np.linspace(0, 1, 300)
    >>> y = np.stack([np.sin(40 * x), x]) + np.random.default_rng(0).normal(0, 0.2, (2, 300))
    >>> frac = gpusmooth.select_frac(y, x=x, candidates=[0.05, 0.2, 1])
    >>> frac
    array([0.05, 1.  ])
    >>> smooth = gpusmooth.lowess(y, x=x, frac=frac)
    """
    model = ModelOptions.from_arguments("frac", it, degree, kernel, noise=noise, side=side)
    execution = ExecutionOptions(device, engine, workers, progress)
    check_choice("criterion", criterion, get_args(Criterion))
    fracs = None if candidates is None else _parse_candidates(candidates)
    max_frac = fracs[-1] if fracs else 1.0

    def select_part_frac(part: LabeledBatch) -> object:
        frac = run_statistic(part.batch, select_best_frac, criterion=criterion, candidates=fracs)
        return part.wrap_series(frac)

    call = ParsedCall.from_arguments(y, axis, model, execution, x, weights, max_frac)
    return call.with_window_options(period, max_gap).map_and_join(select_part_frac)
