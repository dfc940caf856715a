"""Validate `family` and `quantile`, and choose the statistic and the fit class for them."""

import copy
import dataclasses
import numbers

from .._adapters import get_adapter_class
from .._adapters.quantities import QuantityAdapter
from .._execution.schedule import run_statistic
from .._inputs.options import ModelOptions
from .._lib.arrays import has_dtype_kind
from .._lib.typing import Array
from .._stats import smoother
from .._stats.glm.local_scoring import compute_glm_curve
from .._stats.quantile.fit import compute_quantile_curve
from .call import LabeledBatch, ParsedCall
from .docstrings import Data
from .fit.gaussian import BatchFit
from .fit.glm import GlmBatchFit, get_max_float
from .fit.quantile import QuantileBatchFit


def resolve_response_options(model: ModelOptions) -> ModelOptions:
    """Validate `model.quantile`, and resolve `it=None` to 0 for a quantile or a GLM."""
    tau = model.quantile
    if tau is None and model.family == "gaussian":
        return model
    if model.has_adaptive_iterations:
        model = dataclasses.replace(model, it=0, has_adaptive_iterations=False)
    if tau is None:
        if model.it and model.side == "left":
            raise ValueError(
                f"it={model.it} cannot be combined with family={model.family!r} and side='left', "
                "because the residual scale uses later points. Pass it=None."
            )
        return model
    message = f"quantile={tau!r} is not valid. Pass one fraction between 0 and 1, such as 0.9."
    if isinstance(tau, bool) or not isinstance(tau, numbers.Real):
        raise TypeError(message)
    if not 0 < float(tau) < 1:
        raise ValueError(message)
    for has_conflict, reason in [
        (model.family != "gaussian", f"family={model.family!r}, which fits a mean"),
        (model.it > 0, f"it={model.it}, because a quantile is already robust"),
        (model.side == "left", "side='left', because it is calibrated on all points"),
    ]:
        if has_conflict:
            raise ValueError(f"quantile={tau} cannot be combined with {reason}. Omit one of them.")
    return dataclasses.replace(model, quantile=float(tau))


def _is_quantity(value: Data) -> bool:
    """Return whether `value` is a quantity, or an xarray object that wraps one."""
    data = getattr(value, "data", None) if hasattr(value, "dims") else value
    return issubclass(get_adapter_class(data), QuantityAdapter)


def _attach_rate_unit(part: LabeledBatch, weights: Data) -> LabeledBatch:
    """Divide the result's unit by that of the exposures `weights`, if both have units."""
    adapter, exposure = part.adapter, part.adapter.select_for_part(weights)
    exposure_class = get_adapter_class(exposure)
    if isinstance(adapter, QuantityAdapter) and issubclass(exposure_class, QuantityAdapter):
        exposure_unit = exposure_class.get_unit(exposure_class.as_quantity(exposure))
        adapter, count_unit = copy.copy(adapter), adapter.unit_quantity
        adapter.unit_quantity = count_unit / adapter.make_quantity(1.0, exposure_unit, count_unit)
        return dataclasses.replace(part, adapter=adapter)
    if _is_quantity(getattr(adapter, "y", None)) and _is_quantity(exposure):
        raise TypeError(
            "weights has a unit, which a labeled array of rates would lose. Pass the exposures as "
            "plain numbers, and the curve is then per that unit."
        )
    return part


def prepare_response(call: ParsedCall, weights: Data) -> ParsedCall:
    """Check that y and `weights` suit the family, and attach the unit of a Poisson rate."""

    def prepare_part(part: LabeledBatch) -> LabeledBatch:
        y, family = part.batch.y, part.batch.model.family
        if family == "binomial" and has_dtype_kind(y, "integral"):
            raise TypeError(
                f"y has dtype {y.dtype}, but family='binomial' with weights takes proportions. "
                "Pass successes / trials as y, or booleans if each point is one outcome."
            )
        return _attach_rate_unit(part, weights) if family == "poisson" else part

    return call if weights is None else call.map_parts(prepare_part)


def compute_curve(part: LabeledBatch) -> Array:
    """Return the unlabeled result of `lowess` for `part`."""
    model = part.batch.model
    if model.family != "gaussian":
        return run_statistic(part.batch, compute_glm_curve, max_float=get_max_float(part))
    spec = smoother.compute_lowess if model.quantile is None else compute_quantile_curve
    return run_statistic(part.batch, spec)


def fit_batch(part: LabeledBatch) -> BatchFit:
    """Fit `part` with the `BatchFit` class for its family and quantile."""
    model = part.batch.model
    if model.family != "gaussian":
        return GlmBatchFit(part)
    return BatchFit(part) if model.quantile is None else QuantileBatchFit(part)
