"""A drop-in replacement for statsmodels' `lowess`, including its error messages."""

import numpy as np
from numpy.typing import ArrayLike

from ._adapters import get_adapter_class, get_x_encoding, unwrap_values
from ._api.call import ParsedCall
from ._api.lowess import lowess as _lowess
from ._execution.schedule import run_statistic
from ._inputs.objects import convert_object_array
from ._inputs.options import ExecutionOptions, ModelOptions
from ._stats.smoother import compute_interpolated_lowess, select_anchors

__all__ = ["lowess"]


def _to_float_array(name: str, value: object) -> np.ndarray:
    """Convert `value` to floats as statsmodels does, but with NaN for every missing value."""
    values = np.asanyarray(unwrap_values(name, value))
    if values.dtype == object:
        values = convert_object_array(name, values)
    if values.dtype.kind in "mM":
        values = np.ma.masked_where(np.isnat(values), values)
    return np.ma.filled(values.astype(float, copy=False), np.nan)


def _convert_xvals(xvals: object, exog: object) -> np.ndarray:
    """Return `xvals` as floats in the unit of `exog`."""
    targets = np.asanyarray(get_x_encoding(exog).encode_targets(xvals, get_adapter_class(xvals)))
    is_time = targets.dtype.kind in "mM"
    if is_time and (x := np.asanyarray(unwrap_values("x", exog))).dtype.kind in "mM":
        origin = np.zeros((), x.dtype)
        return _to_float_array("at", (targets - origin) / (np.ones((), x.dtype) - origin))
    return _to_float_array("at", targets)


def _fit_with_delta(y: np.ndarray, x: np.ndarray, frac: float, it: int, delta: float) -> np.ndarray:
    """Fit at points up to `delta` apart, and interpolate linearly between them."""
    observed_mask = np.isfinite(x) & np.isfinite(y)
    if not observed_mask.any():
        return np.full(len(y), np.nan)
    call = ParsedCall.from_arguments(y, -1, ModelOptions(it=it), ExecutionOptions(), x, None, frac)
    batch = call.parts[0].batch.with_targets(select_anchors(np.sort(x[observed_mask]), delta))
    return np.asarray(run_statistic(batch, compute_interpolated_lowess))


def lowess(
    endog: ArrayLike,
    exog: ArrayLike,
    frac: float = 2.0 / 3.0,
    it: int = 3,
    delta: float = 0.0,
    xvals: ArrayLike | None = None,
    is_sorted: bool = False,
    missing: str = "drop",
    return_sorted: bool = True,
) -> np.ndarray:
    """Smooth one series, with the arguments of `statsmodels.nonparametric.lowess`.

    Parameters
    ----------
    endog, exog : vector
        y and x, in that order.
    frac : float, default 2/3
        The fraction of the points in each window.
    it : int, default 3
        The number of robustness iterations, each of which down-weights outliers and refits.
    delta : float, default 0
        If above 0, fit only at points up to this far apart, and interpolate between them.
    xvals : vector, optional
        Where to evaluate the curve.
    is_sorted : bool, default False
        Whether `exog` is already sorted, so that the result need not be sorted.
    missing : {"drop", "raise", "none"}, default "drop"
        Whether NaN and inf are dropped, raise an error, or are kept as rows whose fit is NaN.
    return_sorted : bool, default True
        Whether to return (x, fit) rows in the order of x.

    Returns
    -------
    numpy.ndarray
        The values at `xvals` if they are given. Otherwise the (x, fit) rows, or with
        ``return_sorted=False`` the fit in the order of the input.

    Examples
    --------
    >>> from gpusmooth.compat import lowess
    >>> lowess([6, 2, 4], [3, 1, 2], frac=1).round(6)
    array([[1., 2.],
           [2., 4.],
           [3., 6.]])
    """
    y, x = _to_float_array("y", endog), _to_float_array("x", exog)
    for name, array in (("exog", x), ("endog", y)):
        if array.ndim != 1:
            raise ValueError(f"{name} must be a vector")
    if len(x) != len(y):
        raise ValueError("exog and endog must have same length")
    if xvals is not None and (xvals := np.atleast_1d(_convert_xvals(xvals, exog))).ndim != 1:
        raise ValueError("exog_predict must be a vector")
    if missing not in ("drop", "raise", "none"):
        raise ValueError("missing can only be 'none', 'drop' or 'raise'")
    observed_mask = np.isfinite(x) & np.isfinite(y)
    if missing == "raise" and not observed_mask.all():
        raise ValueError("nan or inf found in data")
    if xvals is not None and delta != 0.0:
        raise ValueError("Cannot have non-zero 'delta' and 'xvals' values")
    if xvals is not None and missing == "raise" and not np.isfinite(xvals).all():
        raise ValueError("NaN values in xvals with missing='raise'")
    if not 0 <= frac <= 1:
        raise ValueError("Lowess `frac` must be in the range [0,1]!")
    frac = max(frac, 1e-300)  # statsmodels takes 0 for the smallest window

    if xvals is not None:
        return np.asarray(_lowess(y, x=x, frac=frac, it=it, at=xvals))
    fitted = (
        _fit_with_delta(y, x, frac, it, delta) if delta > 0 else _lowess(y, x=x, frac=frac, it=it)
    )
    if not return_sorted:
        return np.asarray(fitted)
    if missing != "none" and not observed_mask.all():
        x, fitted = x[observed_mask], fitted[observed_mask]
    order = slice(None) if is_sorted else np.argsort(x)
    return np.column_stack([x[order], fitted[order]])
