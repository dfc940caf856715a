"""Convert what gpusmooth 0.2.0 pickled (format 1) to the states of format 2.

Those pickles name private classes and functions, which are unpickled as inert stubs. The attribute
names read from stubs are those of 0.2.0. This module imports nothing from the rest of the package.
"""

import base64
import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

State = dict[str, Any]

_STUB_MODULES = (
    *("_api.", "_containers.", "_stats.", "_execution.task", "_execution.tensors.operation"),
    *("_inputs.batch", "_inputs.options", "_inputs.surface"),
)
# The classes of 0.2.0 whose stubs must be tuples.
_NAMED_TUPLES = {
    *("Arrays", "Call", "Estimate", "Independent", "Leverage", "Output", "Placing", "Polynomial"),
    *("Rule", "Scored", "Season", "Settings", "Spectrum", "Totals", "Work"),
}
# The globals that the pickle of an exported operation may name, besides stubs.
_OPERATION_GLOBALS = {
    *("functools.partial", "numpy.dtype", "numpy.ndarray", "numpy._core.numeric._frombuffer"),
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
    *("numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray", "numpy.ma.core._mareconstruct"),
}
_GRID_INPUTS = ("point_to_grid", "grid_to_point")
_NOISE_INPUTS = ("variance", "feedback", "rho", "frequency", "autocorrelation", "residual_df", "df")
# Maps a function's path in `_stats` to its statistic's name, then the names of its `extras`,
# which is 0.2.0's tuple of additional input arrays.
_STATISTICS = {
    "bands.t_quantile": ("t_quantile", "path_length"),
    "events.effect": ("event_effect", "during"),
    "events.seasonal_effect": ("seasonal_event_effect", "during", *_GRID_INPUTS),
    "events.seasonal_totals": ("seasonal_event_totals", "during", *_GRID_INPUTS),
    "events.totals": ("event_totals", "during"),
    "families.link_curve": ("glm_link_curve", "working_values", "working_weights"),
    "families.lowess": ("glm_lowess",),
    "families.scored": ("glm_local_scoring",),
    "families.slope_on_level": ("glm_slope_level_ratio",),
    "inference.independent": ("iid_noise", "final_weights"),
    "inference.leverage": ("leverage", "final_weights"),
    "inference.predict": ("predict", "final_weights"),
    "inference.residuals": ("residuals", "fitted"),
    "inference.robust_weights": ("robustness_weights", "final_weights"),
    "inference.unit_stderr": ("iid_unit_stderr", "final_weights"),
    "links.band": ("link_confidence_bounds", "lower", "upper", "other_lower", "other_upper"),
    "links.derivative": ("link_derivative", "eta_slope", "eta_curvature"),
    "links.larger": ("wide_maximum", "second"),
    "links.level": ("link_inverse",),
    "links.new_point": ("link_prediction_bounds", "eta_stderr", "noise_std", "min_noise_std"),
    "links.slope_stderr": (
        "link_slope_stderr",
        *("eta_stderr", "eta_slope", "eta_slope_stderr", "slope_level_ratio"),
    ),
    "links.stderr": ("link_stderr", "eta_stderr"),
    "matrices.row": ("matrix_row",),
    "noise.deviation": ("noise_std", *_NOISE_INPUTS),
    "noise.noise": ("noise_model", "final_weights"),
    "noise.stderr": ("noise_stderr", *_NOISE_INPUTS),
    "polynomial.fit": ("polynomial_fit",),
    "polynomial.predict": ("polynomial_predict", "coefficients", "domain"),
    "polynomial.spectrum": ("polynomial_spectrum", "moments"),
    "quantiles.lowess": ("quantile_lowess",),
    "quantiles.signs": ("quantile_scores",),
    "quantiles.sparsity": ("quantile_stderr_factor",),
    "quantiles.stderr": ("quantile_stderr", "factor"),
    "quantiles.working": ("quantile_working_series",),
    "robust.fixed_iterations": ("fixed_iterations",),
    "robust.lowess": ("lowess",),
    "robust.lowess_with_weights": ("lowess_with_weights",),
    "seasons.decompose": ("stl", *_GRID_INPUTS),
    "selection.best_frac": ("select_frac",),
    "surface.lowess": ("lowess",),
    "surface.lowess_with_weights": ("lowess_with_weights",),
    "surface.matched_freedom": ("surface_satterthwaite_df",),
}
_RENAMED_PARAMETERS = {
    "largest": "max_float",
    "placing": "grid_flags",
    "series": "series_count",
    "settings": "stl_params",
    "solved": "is_equivalent_kernel",
}


class _TupleStub(tuple[Any, ...]):
    """The base class of the stub of a named tuple, which is unpickled from its fields."""

    def __new__(cls, *fields: object) -> "_TupleStub":
        return super().__new__(cls, fields)


@functools.cache
def make_stub_class(module: str, name: str) -> type:
    """Return an empty class that stands for the class or function `name` of 0.2.0's `module`."""
    if not module.removeprefix("gpusmooth.").startswith(_STUB_MODULES):
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a result of gpusmooth 0.2.0.")
    return type(name, (_TupleStub,) if name in _NAMED_TUPLES else (), {"__module__": module})


def _migrate_options(model: Any, execution: Any) -> State:
    keywords = "it degree kernel extrapolate noise side family quantile period max_gap normalize"
    return {
        **{keyword: getattr(model, keyword, None) for keyword in keywords.split()},
        **vars(execution),
        "span_keyword": model.span,
        "is_adaptive": model.adaptive,
        "interpolates_gaps": False,  # 0.2.0 extrapolated into long gaps
        "is_reference": False,
    }


def _migrate_statistic(function: Any) -> tuple[str, list[str], State]:
    """Return the name, input names and parameters of a function stub, or of a partial of one."""
    keywords, function = getattr(function, "keywords", {}), getattr(function, "func", function)
    path = f"{function.__module__.removeprefix('gpusmooth._stats.')}.{function.__name__}"
    name, *input_names = _STATISTICS[path]
    parameters = {_RENAMED_PARAMETERS.get(key, key): value for key, value in keywords.items()}
    if path.startswith("events."):
        season = [keywords["period"], list(keywords["placing"])] if keywords else None
        parameters = {"method": "robust", "season": season}
    elif name == "link_confidence_bounds":
        parameters["simultaneous"] = False
    return name, input_names, parameters


class _OperationUnpickler(pickle.Unpickler):
    """Refuses every global that an operation does not need, so that its text cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("gpusmooth._"):
            return make_stub_class(module, name)
        if f"{module}.{name}" not in _OPERATION_GLOBALS:
            raise pickle.UnpicklingError(f"An exported operation must not name {module}.{name}.")
        return super().find_class(module, name)


def migrate_operation(text: str, encode_array: Callable[[Any], object]) -> State:
    """Return the state of an exported operation, whose `text` is a pickle in base64."""
    operation = _OperationUnpickler(io.BytesIO(base64.b64decode(text))).load()
    gradient = None
    if operation.forward is not None:
        dtypes = [dtype for _, dtype, _ in operation.work[1]]
        gradient = {"cotangent_outputs": list(operation.seeded), "dtypes": dtypes}
        operation = operation.forward
    function, outputs, *_ = operation.work
    name, input_names, parameters = _migrate_statistic(function)
    _, x, at, weights, span, extras = operation.layout
    options = _migrate_options(operation.model, operation.execution)
    return {
        "format": 2,
        "statistic": name,
        "parameters": parameters,
        "options": {**options, "it": 0} if name == "stl" else options,  # `it` counted its passes
        "outputs": [{"dtype": dtype, "empty": empty} for _, dtype, empty in outputs],
        "arrays": {
            "x": list(map(encode_array, x)),
            "at": list(map(encode_array, at)),
            "weights": encode_array(weights),
            "span": encode_array(span),
            "inputs": dict(zip(input_names, map(encode_array, extras), strict=False)),
        },
        "vjp_tensors": list(operation.fast),
        "gradient": gradient,
    }


def _migrate_container(container: Any) -> State:
    """Return the state of the stub `container`, which is 0.2.0's equivalent of an adapter."""
    state: State
    match type(container).__name__:
        case "Table" | "SortedTable":
            state = {"kind": "pandas", "y": container.y, "axis": container.axis}
            state |= {"x_argument": container.given_x, "x_column": container.carried}
        case "Tabular" | "Arrow":
            x, names = container.carried, container.names
            y = container.y if names is None else container.y[:, names]  # without later columns
            state = {"kind": "table", "y": y, "original": container.given}
            state |= {
                "axis": container.axis,
                "x_column": None if x is None else (container.place, x),
            }
        case "Cube" | "Variable":
            kind = "dataset_variable" if hasattr(container, "key") else "data_array"
            state = {"kind": kind, "y": container.y, "dim": container.dim, "x_name": container.name}
        case "Variables":
            variables = list(map(_migrate_container, container._parts))
            return {
                "kind": "dataset",
                "y": container.y,
                "dim": container.dim,
                "variables": variables,
            }
        case "GroupBy":
            state = {"kind": "groupby", "keys": container.index}
        case "LongTable":
            state = {"kind": "long_table", "table": container.table, "original": container.given}
            state |= {
                "keys": container.key_table,
                "column_name": container.name,
                "by": container.by,
            }
        case _:
            y = getattr(container, "one", np.zeros(1))  # a quantity of 1 in y's unit
            if getattr(container, "own_mask", False):
                from astropy.utils.masked import Masked

                y = Masked(y)
            state = {"kind": "array", "y": y, "is_masked": np.ma.isMaskedArray(container.values)}
    if not hasattr(container, "grouping"):
        return {**state, "x": {"values": container.coordinate}}
    group_index = container.grouping
    groups = {"rows": group_index.order, "starts": group_index.starts, "sizes": group_index.sizes}
    return {**state, "groups": groups, "column": _migrate_container(container.column)}


def _migrate_part(part: Any, *input_names: str) -> State:
    """Return the state of one batch, whose leading `extras` become the inputs `input_names`."""
    y, x, at, weights, span, extras = part.batch.arrays
    return {
        "key": getattr(part.labels, "key", None),
        "group_ids": getattr(part.labels, "members", None),
        "options": _migrate_options(part.batch.model, part.batch.execution),
        "axis": part.batch.axis,
        "y": y,
        "x": x,
        "at": at,
        "weights": weights,
        "span": span,
        "inputs": dict(zip(input_names, extras, strict=False)),
        "predictor_names": getattr(part, "names", None),
        "predictor_samples": [getattr(item, "one", None) for item in getattr(part, "rulers", ())],
    }


def _convert_rates_to_counts(y: Any, exposures: Any, rates: Any) -> Any:
    """Return Poisson counts: `y`, times `exposures` where 0.2.0 interpreted it as the `rates`."""
    if not (isinstance(y, np.ndarray) and isinstance(exposures, np.ndarray)) or y.dtype.kind != "f":
        return y
    counts, is_rate = y.copy(), np.ma.filled(y == rates, False)
    counts[is_rate] *= np.broadcast_to(exposures, y.shape)[is_rate]
    return counts


def _migrate_batch_fit(fit: Any) -> State:
    state = {**_migrate_part(fit.part), "fitted": fit.fitted}
    if hasattr(fit, "_working"):  # a GLM or a quantile
        values, _, _, weights, _, _ = fit._working.part.batch.arrays
        state["working"] = {"values": values, "weights": weights, "fitted": fit._working.fitted}
    elif state["options"]["it"]:
        state |= {"final_weights": fit.part.batch.arrays[-1][0], "iterations": fit._iterations}
    if hasattr(fit, "_scored"):
        keys = "observed_rates", "robustness_weights", "noise_std", "residual_df"
        state |= dict(zip(keys, fit._scored[2:], strict=True))
    if state["options"]["family"] == "poisson":
        state["y"] = _convert_rates_to_counts(state["y"], state["weights"], state["observed_rates"])
    return state


def migrate_result(type_name: str, result: Any, attributes: State) -> State:
    """Return the state of a result, given its pickled `attributes`. Cached values are dropped."""
    state: State = {"format": 2, "type": type_name}
    if isinstance(result, tuple):
        state["fields"] = tuple(result)
        container, parts = attributes["_call"]
    else:
        container, parts = attributes["_container"], [fit.part for fit in attributes["_parts"]]
    if type_name == "Fit":
        state["parts"] = list(map(_migrate_batch_fit, attributes["_parts"]))
    elif type_name == "PolyFit":
        keys = "fitted", "mape", "coefficients", "domain", "singular_values", "moments"
        state["parts"] = [
            {**_migrate_part(fit.part), **dict(zip(keys, fit.found, strict=True))}
            for fit in attributes["_parts"]
        ]
    elif type_name == "Decomposition":
        state["period"] = attributes["period"]
        season_names = [f"season_{i}" for i in range(np.size(state["period"]))]
        state["parts"] = [_migrate_part(part, "resid", "weights", *season_names) for part in parts]
    else:
        state["method"], state["parts"] = "robust", []
        for part, function in zip(parts, attributes["_statistics"], strict=True):
            _, input_names, parameters = _migrate_statistic(function)
            season = parameters["season"]
            state["parts"].append({**_migrate_part(part, *input_names), "season": season})
    # The part of a quantity has a container of its own if its unit is that of a rate.
    is_quantity = hasattr(container, "one")
    return {**state, "container": _migrate_container(parts[0].labels if is_quantity else container)}


def migrate_estimator(attributes: State) -> State:
    """Return the state of a scikit-learn estimator, given its pickled `attributes`."""
    state = {key: value for key, value in attributes.items() if key != "_surface"}
    return {**state, "format": 2, "surface_arguments": attributes.get("_surface")}
