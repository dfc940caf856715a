"""Parameter types, parameter documentation and decorators that the public functions share."""

import functools
import re
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeAlias, TypeVar

from .._lib.arrays import may_be_dynamo_traced

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., object])

Data: TypeAlias = object  # a number, a list, or an array or a table of any library
Result: TypeAlias = Any  # of y's type, or a NumPy array for a list
Axis: TypeAlias = Hashable  # a number, the name of a dimension, or None for y's default

PARAMETER_DOCS = {
    "y": """y : array or table, shape (..., N)
    The series: NumPy, CuPy, PyTorch, JAX, Dask, pandas, Polars, Arrow, xarray or astropy data, or a
    `grouped` column of a long table. NaN, inf, nulls and masked values are missing.""",
    "x": """x : array, shape (N,) or like y, or str, or False, optional
    Numbers, dates or durations, in any order, or the name of a column or a coordinate. The default
    is y's index or coordinate, or else 0, 1, 2, ... False uses the row numbers.""",
    "spans": """frac : float or array, optional
    The span, as the fraction of a series' observed points in each window. Like `neighbors` and
    `bandwidth`, it is a scalar or has one value per series. If none is set, `frac` is 2/3. Above 1,
    a window holds all points and its radius grows with ``sqrt(frac)``, as in R's `loess`.
neighbors : int or array, optional
    The span as a number of points.
bandwidth : float, duration or array, optional
    The span as a distance to each side, in the units of x. For times it is a duration.""",
    "period": """period : float or duration, optional
    The length of a cycle, such as 365 for days of the year. x is then periodic, so windows
    continue from the end of the cycle to its start.""",
    "side": """side : {"both", "left"}, default "both"
    With "left", the value at a point uses no later point, so appending data changes no past value.
    The span of a fit must then be `neighbors` or `bandwidth`.""",
    "max_gap": """max_gap : float or duration, optional
    The result is NaN inside a longer gap in the observed x, and farther than this outside them.""",
    "response": """family : {"gaussian", "poisson", "binomial"}, default "gaussian"
    "poisson" fits a rate to counts on the log scale, per unit of `weights`, which are exposures.
    "binomial" fits a probability on the logit scale to outcomes or proportions, never to numbers
    of successes, and `weights` are trials. A negative value, or a proportion above 1, is a missing
    value. With either, outliers are down-weighted only if `it` is given.
quantile : float, optional
    Fit the curve that has this fraction of the points below it, such as 0.9 for an envelope. It
    stays within the range of y between observations, resists outliers, and takes no `it`.""",
    "it": """it : int, optional
    The number of robustness iterations, each of which down-weights outliers and refits. By default
    continuous data gets 3, and more while gross errors still affect the curve. Counts, rare events
    and coarsely rounded data get their local mean without gross errors, which keeps their sign.""",
    "noise": """noise : {"auto", "independent"}, default "auto"
    "auto" accounts for serial correlation, for a variance that changes along x, and in bands for
    the curve's bias. "independent" accounts for none of them, as R's `loess` does.""",
    "derivative": """derivative : {0, 1, 2}, default 0
    The order of the derivative of the local polynomial, at most the fit's `degree`.
unit : str or duration, default "D"
    If x holds times, a derivative is per this much time: one of "W", "D", "h", "m", "s", "ms",
    "us" and "ns", or a duration.""",
    "degree": """degree : {0, 1, 2}, default 1
    The degree of the polynomial that is fitted in each window.""",
    "kernel": """kernel : {"tricube", "epanechnikov", "biweight", "gaussian"}, default "tricube"
    The weight as a function of distance. For "gaussian", the window's radius is σ.""",
    "weights": """weights : array, shape (N,) or like y, or str, optional
    The weights of the squared residuals. NaN and 0 both mark a missing value, but a point of
    weight 0 still gets a fit. For `grouped` data this may be the name of a column.""",
    "at": """at : number or array, shape (M,) or laid out like y, optional
    Where to evaluate the curve, as values of the same type as x. The default is the observed
    points. ``at=x`` fills missing values, and a scalar drops the axis. For `grouped` data, a
    table with the key columns and x's gives each group its own targets.""",
    "matrix_x": """x : array, shape (..., N)
    Numbers, dates or durations, in any order. A `grouped` column gives a dict of matrices.""",
    "matrix_at": """at : array, shape (M,) or (..., M), optional
    The targets, as values of the same type as x. The default is x itself.""",
    "extrapolate": """extrapolate : bool, default True
    If false, targets outside a series' observed x give NaN.""",
    "predictors": """x : array or table, shape (N, d)
    A column for each predictor, shared by all series. For `grouped` data, a list of names.
normalize : bool, default True
    Whether to divide each predictor by its 10% trimmed standard deviation before distances are
    taken. `bandwidth` is then in those units. Pass False for predictors in the same unit.""",
    "extrapolate_nd": """extrapolate : bool, default True
    If false, targets outside the bounding box of a series' observed points give NaN.""",
    "axis": """axis : int or str, optional
    The axis, or the name of the dimension, that runs along each series. By default a table is
    smoothed down its columns, xarray data along its time dimension, and an array along its last
    axis. A raster with no time dimension, such as (band, y, x), requires it.""",
    "device": """device : {None, "cuda", "auto"}, default None
    None computes where the data is. "cuda" streams NumPy data through the GPU, and "auto" does so
    if that is estimated to be faster than the CPU.""",
    "engine": """engine : {"auto", "matrix", "compiled"}, default "auto"
    The implementation to use. It affects only the speed and the rounding error.""",
    "workers": """workers : int, optional
    The number of threads. The default is the number of cores that the process may use, capped by
    a container's CPU quota, `OMP_NUM_THREADS` and `NUMBA_NUM_THREADS`, or one for each block of a
    Dask array. A GPU takes at most four.""",
    "progress": """progress : bool, default False
    Whether to show a tqdm bar.""",
    "level": """level : float, default 0.95
    The coverage probability of the band at each point.""",
    "kind": """kind : {"confidence", "prediction"}, default "confidence"
    Whether the band is for the curve, or for a new point of weight 1.""",
}


def expand_docstring(function: F) -> F:
    """Replace each docstring line such as `{y, x}` with those entries of `PARAMETER_DOCS`."""

    def expand_line(match: re.Match[str]) -> str:
        text = "\n".join(PARAMETER_DOCS[name] for name in match["names"].split(", "))
        return textwrap.indent(text, match["indent"])

    pattern = r"(?m)^(?P<indent> *)\{(?P<names>[a-z_, ]+)\}$"
    function.__doc__ = function.__doc__ and re.sub(pattern, expand_line, function.__doc__)
    return function


def wrap_public_function(function: Callable[P, R]) -> Callable[P, R]:
    """Expand the docstring, allow only y as a positional argument, and support `torch.compile`."""

    @functools.wraps(expand_docstring(function))
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > 1:
            raise TypeError(f"Only y is positional. Write {function.__name__}(y, x=x, ...).")
        if args and may_be_dynamo_traced(args[0]):
            from .._execution.frameworks.dynamo import call_under_dynamo

            return call_under_dynamo(function, args[0], kwargs)
        return function(*args, **kwargs)

    wrapper.__module__ = "gpusmooth"  # the path that a pickle of the function stores
    return wrapper
