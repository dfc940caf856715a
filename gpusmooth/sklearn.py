"""LOWESS as scikit-learn estimators, for pipelines and searches."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ._api.docstrings import Data, expand_docstring
from ._api.fit.result import Fit, fit
from ._api.lowess import lowess
from ._api.surface import lowess_nd
from ._execution.frameworks.state import FORMAT_VERSION, State, check_format
from ._inputs.options import Device, Family, Kernel, check_flag

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, RegressorMixin, TransformerMixin
    from sklearn.utils import Tags
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "gpusmooth.sklearn needs scikit-learn 1.6 or later. Install gpusmooth's sklearn extra."
    ) from error

__all__ = ["LowessRegressor", "LowessSmoother"]

MAX_MEAN_REPEATS = 10  # integer sample weights repeat their rows if their mean is at most this


def _get_options(estimator: BaseEstimator, *excluded_names: str) -> dict[str, Any]:
    """Return the estimator's parameters that are not None and not in `excluded_names`."""
    parameters = estimator.get_params(deep=False).items()
    return {
        key: value for key, value in parameters if key not in excluded_names and value is not None
    }


def _resolve_sample_weight(
    sample_weight: object, X: np.ndarray, family: Family
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the indices of the rows to fit, and their weights.

    scikit-learn requires a weight of 2 to equal a repeated row. A window counts rows whatever their
    weights, so only repeating them achieves that, and large counts would multiply the cost.
    Exposures and trials are part of one observation, so they never repeat a row.
    """
    if sample_weight is None:
        return np.arange(len(X)), None
    weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
    if not (rows := np.flatnonzero(weights)).size:
        raise ValueError("sample_weight is all zero. Give at least one sample a weight.")
    is_repeat_count = family == "gaussian" and np.all(weights % 1 == 0)
    if is_repeat_count and weights[rows].mean() <= MAX_MEAN_REPEATS:
        return np.repeat(rows, weights[rows].astype(np.intp)), None
    return rows, weights[rows]


class _VersionedEstimator(BaseEstimator):
    """Pickles its parameters and fitted attributes as a versioned state."""

    def __getstate__(self) -> State:
        state = {**super().__getstate__(), "format": FORMAT_VERSION}
        state["surface_arguments"] = state.pop("_surface_options", None)
        return state

    def __setstate__(self, state: State) -> None:
        if "format" not in state:
            from ._storage.format1 import migrate_estimator

            state = migrate_estimator(state)
        check_format(state)
        attributes = {key: value for key, value in state.items() if key != "format"}
        if (surface_options := attributes.pop("surface_arguments")) is not None:
            self._surface_options = surface_options
        super().__setstate__(attributes)


@expand_docstring
class LowessRegressor(RegressorMixin, _VersionedEstimator):
    """Robust local regression of one or several outputs on one or several predictors.

    With one predictor it is `gpusmooth.fit`. With several it is `gpusmooth.lowess_nd`, which runs
    in each call of `predict`, in time proportional to the sample count times the window size.

    Parameters
    ----------
    {spans, it, degree, kernel}
    family : {"gaussian", "poisson", "binomial"}, default "gaussian"
        With one predictor, "poisson" fits a rate on the log scale and "binomial" a probability on
        the logit scale. y holds rates or proportions, and `sample_weight` exposures or trials.
    quantile : float, optional
        With one predictor, fit the curve that has this fraction of the samples below it.
    normalize : bool, default True
        Whether several predictors are each divided by their 10% trimmed standard deviation before
        distances are taken. `bandwidth` is then in those units. One predictor is never scaled.
    {extrapolate, device, workers}

    Attributes
    ----------
    fit_ : Fit or None
        With one predictor, the fit, for slopes and bands. Each output is one of its series.
    n_features_in_ : int
        The number of predictors.
    feature_names_in_ : array of str
        Their names, if X was a table.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmooth.sklearn import LowessRegressor
    >>> X = np.linspace(0, 6, 200)[:, None]
    >>> LowessRegressor(frac=0.1, degree=2).fit(X, np.sin(X[:, 0])).predict([[1.0]]).round(3)
    array([0.841])
    """

    def __init__(
        self,
        *,
        frac: Data = None,
        neighbors: Data = None,
        bandwidth: Data = None,
        it: int | None = None,
        degree: int = 1,
        kernel: Kernel = "tricube",
        family: Family = "gaussian",
        quantile: float | None = None,
        normalize: bool = True,
        extrapolate: bool = True,
        device: Device | None = None,
        workers: int | None = None,
    ) -> None:
        self.frac, self.neighbors, self.bandwidth = frac, neighbors, bandwidth
        self.it, self.degree, self.kernel = it, degree, kernel
        self.family, self.quantile = family, quantile
        self.normalize, self.extrapolate = normalize, extrapolate
        self.device, self.workers = device, workers

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the outputs to the predictors.

        Parameters
        ----------
        X : array or table, shape (n_samples, n_features)
            The predictors.
        y : array or table, shape (n_samples,) or (n_samples, n_outputs)
            The outputs.
        sample_weight : array, shape (n_samples,), optional
            With family="poisson" or "binomial", the exposures or the numbers of trials. Otherwise
            integers that average at most 10 repeat their rows, and other weights multiply the
            squared residuals without changing a window's size. A row of weight 0 is left out.

        Returns
        -------
        LowessRegressor
            The fitted estimator.
        """
        x, outputs = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        if not isinstance(outputs, np.ndarray):
            raise TypeError(f"y is sparse ({type(outputs).__name__}). Pass y.toarray().")
        check_flag("normalize", self.normalize)
        rows, weights = _resolve_sample_weight(sample_weight, x, self.family)
        x, outputs = x[rows], outputs[rows].astype(np.float64)
        options = _get_options(self, "normalize", "family", "quantile")
        options |= {"weights": weights, "axis": 0}
        if x.shape[1] == 1:
            if self.family == "poisson" and weights is not None:  # from rates to counts
                outputs = (outputs.T * weights).T
            options |= {"family": self.family, "quantile": self.quantile}
            self.fit_: Fit | None = fit(outputs, x=x[:, 0], **options)
        elif self.family != "gaussian" or self.quantile is not None:
            raise ValueError(
                f"family={self.family!r} with quantile={self.quantile!r} requires one predictor, "
                f"but X has {x.shape[1]}. Pass one column, or use the defaults of both."
            )
        else:
            options |= {"y": outputs, "x": x, "normalize": self.normalize}
            lowess_nd(at=x[:0], **options)  # checks the parameters
            self.fit_, self._surface_options = None, options
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Evaluate the curve or the surface.

        Parameters
        ----------
        X : array or table, shape (n_samples, n_features)
            Where to evaluate it.

        Returns
        -------
        array, shape (n_samples,) or (n_samples, n_outputs)
            NaN where a `bandwidth` reaches no sample, or beyond them if `extrapolate` is false.
        """
        check_is_fitted(self)
        at = validate_data(self, X, dtype=np.float64, reset=False)
        if self.fit_ is None:
            return lowess_nd(at=at, **self._surface_options)
        return self.fit_.predict(at[:, 0])


@expand_docstring
class LowessSmoother(OneToOneFeatureMixin, TransformerMixin, _VersionedEstimator):
    """Smooth each row across its columns, as for spectra. It learns nothing from the data.

    Parameters
    ----------
    x : array, shape (n_features,), optional
        The x of each column, such as its wavelength. The default is 0, 1, 2, ...
    {spans, it, degree, kernel, response}
    derivative : {0, 1, 2}, default 0
        Which derivative of the curve to return. It is at most `degree`.
    fill_gaps : bool, default False
        Whether a NaN gets the curve's value, or stays a NaN.
    {device, workers}

    Attributes
    ----------
    n_features_in_ : int
        The number of columns.
    feature_names_in_ : array of str
        Their names, if X was a table.

    Examples
    --------
    >>> import numpy as np
    >>> from gpusmooth.sklearn import LowessSmoother
    >>> LowessSmoother(frac=1, fill_gaps=True).fit_transform([[1, 2, np.nan, 4, 5]]).round(6)
    array([[1., 2., 3., 4., 5.]])
    """

    def __init__(
        self,
        *,
        x: Data = None,
        frac: Data = None,
        neighbors: Data = None,
        bandwidth: Data = None,
        it: int | None = None,
        degree: int = 1,
        kernel: Kernel = "tricube",
        family: Family = "gaussian",
        quantile: float | None = None,
        derivative: int = 0,
        fill_gaps: bool = False,
        device: Device | None = None,
        workers: int | None = None,
    ) -> None:
        self.x, self.frac, self.neighbors, self.bandwidth = x, frac, neighbors, bandwidth
        self.it, self.degree, self.kernel = it, degree, kernel
        self.family, self.quantile = family, quantile
        self.derivative, self.fill_gaps = derivative, fill_gaps
        self.device, self.workers = device, workers

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _validate_rows(self, X: ArrayLike, reset: bool) -> np.ndarray:
        """Return `X` as floats. `reset` records its columns instead of checking them."""
        if np.ma.isMaskedArray(X):  # scikit-learn would drop the mask
            X = np.ma.filled(np.ma.asarray(X).astype(np.result_type(np.asarray(X), 1.0)), np.nan)
        float_dtypes = [np.float64, np.float32]
        return validate_data(self, X, reset=reset, dtype=float_dtypes, ensure_all_finite=False)

    def _smooth_rows(self, rows: np.ndarray) -> np.ndarray:
        check_flag("fill_gaps", self.fill_gaps)
        options = _get_options(self, "derivative", "fill_gaps")
        x = np.arange(rows.shape[1]) if self.x is None else self.x
        at = x if self.fill_gaps else None
        if self.derivative == 0:
            return lowess(rows, at=at, axis=-1, **options)
        return fit(rows, axis=-1, **options).predict(at, self.derivative)

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Check the parameters, and record the number and the names of the columns.

        Parameters
        ----------
        X : array or table, shape (n_samples, n_features)
            A series in each row.
        y : ignored

        Returns
        -------
        LowessSmoother
            The fitted estimator.
        """
        rows = self._validate_rows(X, reset=True)
        # An empty leading axis checks per-row parameters against X's shape, and computes nothing.
        self._smooth_rows(rows[None][:0])
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Smooth each row.

        Parameters
        ----------
        X : array or table, shape (n_samples, n_features)
            A series in each row. NaN and inf are missing values.

        Returns
        -------
        array, shape (n_samples, n_features)
            The curves.
        """
        return self._smooth_rows(self._validate_rows(X, reset=False))
