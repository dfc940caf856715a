"""The stored state of each result class. Importing this module registers it with `pickle`."""

import copyreg
from collections.abc import Callable, Sequence
from typing import Any

from .._adapters import Adapter, get_x_encoding
from .._adapters.grouped_column import GroupedColumn
from .._adapters.groups import GroupBucket, GroupedAdapter
from .._api.call import LabeledBatch, ParsedCall
from .._api.events import EventEffect
from .._api.fit.gaussian import BatchFit
from .._api.fit.glm import GlmBatchFit
from .._api.fit.quantile import QuantileBatchFit
from .._api.fit.residency import download_state
from .._api.fit.result import Fit
from .._api.fit.surface import SurfaceBatchFit, SurfaceFit
from .._api.polyfit import BatchPolyFit, PolyFit
from .._api.stl import Decomposition
from .._api.surface import SurfaceBatch
from .._execution.block import BlockFunction
from .._execution.frameworks import state as encoding
from .._execution.frameworks.state import State
from .._inputs.batch import Batch, BatchArrays
from .._stats.glm.local_scoring import GlmState
from .._stats.polynomial.fit import PolynomialArrays
from .._stats.prepare.grid import GridFlags
from .containers import make_container_state, restore_container

# The keys of the fields of `BatchArrays`, of `PolynomialArrays`, and of `GlmState[2:]`.
_BATCH_KEYS = "y", "x", "at", "weights", "span", "inputs"
_POLYNOMIAL_KEYS = "fitted", "mape", "coefficients", "domain", "singular_values", "moments"
_GLM_KEYS = "observed_rates", "robustness_weights", "noise_std", "residual_df"


def _make_part_state(part: LabeledBatch) -> State:
    state: State = {
        "key": part.adapter.part_key,
        "group_ids": part.adapter.group_ids if isinstance(part.adapter, GroupBucket) else None,
        "options": encoding.encode_options(part.batch.model, part.batch.execution),
        "axis": part.batch.axis,
        **dict(zip(_BATCH_KEYS, part.batch.arrays, strict=True)),
    }
    if isinstance(part, SurfaceBatch):
        state["predictor_names"] = part.column_names
        state["predictor_samples"] = [x_encoding.make_sample() for x_encoding in part.x_encodings]
    return state


def _restore_part(state: State, parent: Adapter) -> LabeledBatch:
    arrays = BatchArrays(*(state[key] for key in _BATCH_KEYS))
    batch = Batch(arrays, *encoding.decode_options(state["options"]), state["axis"])
    adapter: Adapter
    if isinstance(parent, GroupedAdapter):
        adapter = GroupBucket(parent, state["key"], state["group_ids"], batch.y.shape[-1])
    else:
        adapter = next(part for part in parent.get_parts() if part.part_key == state["key"])
    if not state.get("predictor_samples"):
        return LabeledBatch(batch, adapter)
    names, x_encodings = (
        state["predictor_names"],
        [*map(get_x_encoding, state["predictor_samples"])],
    )
    return SurfaceBatch(batch, adapter, column_names=names, x_encodings=x_encodings)


def _make_call_state(
    adapter: Adapter, parts: Sequence[LabeledBatch], part_items: Sequence[State]
) -> State:
    """Return the state of `adapter` and its `parts`, each with its `part_items` added."""
    if adapter.container_kind == "array":  # only the part has the unit of a Poisson rate
        adapter = parts[0].adapter
    parts_with_items = zip(parts, part_items, strict=True)
    part_states = [{**_make_part_state(part), **items} for part, items in parts_with_items]
    return {"container": make_container_state(adapter), "parts": part_states}


def _restore_call(state: State) -> ParsedCall:
    adapter = restore_container(state["container"])
    return ParsedCall(adapter, [_restore_part(part, adapter) for part in state["parts"]])


def _get_fitted_arrays(fit: BatchFit) -> State:
    """Return the arrays that the constructor of `fit` computed, without its lazy statistics."""
    state: State = {"fitted": fit.fitted}
    if isinstance(fit, GlmBatchFit | QuantileBatchFit):
        working_fit = fit._working_fit
        values, weights = working_fit.batch.y, working_fit.batch.arrays.weights
        state["working"] = {"values": values, "weights": weights, "fitted": working_fit.fitted}
    elif fit.batch.model.it:
        state |= {"final_weights": fit._final_weights, "iterations": fit._iteration_counts}
    if isinstance(fit, GlmBatchFit):
        state.update(zip(_GLM_KEYS, fit._state[2:], strict=True))
    return state


def _restore_batch_fit(part: LabeledBatch, state: State) -> BatchFit:
    if working_state := state.get("working"):
        working_series = working_state["values"], working_state["weights"]
        if part.batch.model.quantile is not None:
            return QuantileBatchFit(part, state["fitted"], working_series, working_state["fitted"])
        glm_state = GlmState._make([*working_series, *(state[key] for key in _GLM_KEYS)])
        return GlmBatchFit(part, state["fitted"], glm_state, working_state["fitted"])
    fit = (SurfaceBatchFit if isinstance(part, SurfaceBatch) else BatchFit)(part, state["fitted"])
    if part.batch.model.it:
        fit._final_weights, fit._iteration_counts = state["final_weights"], state["iterations"]
    return fit


def _make_fit_state(result: Fit) -> State:
    fits = result._batch_fits
    parts = [fit.part for fit in fits]
    state = _make_call_state(result._adapter, parts, [*map(_get_fitted_arrays, fits)])
    return state | {"parts": [*map(download_state, fits, state["parts"])]}


def _restore_fit(state: State) -> Fit:
    adapter, parts = _restore_call(state)
    result = object.__new__(SurfaceFit if isinstance(parts[0], SurfaceBatch) else Fit)
    result._adapter, result._batch_fits = adapter, [*map(_restore_batch_fit, parts, state["parts"])]
    return result


def _make_polyfit_state(result: PolyFit) -> State:
    solutions = [
        dict(zip(_POLYNOMIAL_KEYS, fit.solution, strict=True)) for fit in result._batch_fits
    ]
    return _make_call_state(result._adapter, [fit.part for fit in result._batch_fits], solutions)


def _restore_polyfit(state: State) -> PolyFit:
    result, call = object.__new__(PolyFit), _restore_call(state)
    result._adapter, result._batch_fits = call.adapter, []
    for part, part_state in zip(call.parts, state["parts"], strict=True):
        fit = object.__new__(BatchPolyFit)
        fit.part, fit.solution = (
            part,
            PolynomialArrays(*map(part_state.__getitem__, _POLYNOMIAL_KEYS)),
        )
        result._batch_fits.append(fit)
    return result


def _make_decomposition_state(result: Decomposition) -> State:
    adapter, parts = result._call
    return {"period": result.period, **_make_call_state(adapter, parts, [{}] * len(parts))}


def _restore_decomposition(state: State) -> Decomposition:
    result = Decomposition(*state["fields"])
    result.period, result._call = state["period"], _restore_call(state)
    return result


def _make_event_state(result: EventEffect) -> State:
    seasons = [
        {"season": season and [season[0], list(season[1])]} for season in result._season_specs
    ]
    return {"method": result._method, **_make_call_state(*result._call, seasons)}


def _restore_event(state: State) -> EventEffect:
    result, seasons = EventEffect(*state["fields"]), [part["season"] for part in state["parts"]]
    result._call, result._method = _restore_call(state), state["method"]
    result._season_specs = [season and (season[0], GridFlags(*season[1])) for season in seasons]
    return result


# Maps the "type" of a state to its class, and to the functions that make and restore the state.
_STORED_TYPES: dict[str, tuple[type, Callable[[Any], State], Callable[[State], object]]] = {
    "Fit": (Fit, _make_fit_state, _restore_fit),
    "PolyFit": (PolyFit, _make_polyfit_state, _restore_polyfit),
    "Decomposition": (Decomposition, _make_decomposition_state, _restore_decomposition),
    "EventEffect": (EventEffect, _make_event_state, _restore_event),
    "grouped": (
        GroupedColumn,
        lambda y: {"table": y.table, "column": y.column, "by": y.by},
        lambda state: GroupedColumn(state["table"], state["column"], state["by"]),
    ),
    "dask_task": (
        BlockFunction,
        lambda task: {"operation": encoding.encode_operation(task.operation)},
        lambda state: BlockFunction(encoding.decode_operation(*state["operation"])),
    ),
}


def restore_object(state: dict[str, Any]) -> Any:
    """Rebuild a result from its stored state, without fitting. Every pickle of a result calls this.

    Parameters
    ----------
    state : dict
        Plain values, arrays and the caller's containers, with the keys "format" and "type".

    Returns
    -------
    object
        A `Fit`, `PolyFit`, `Decomposition` or `EventEffect`, or what such a result depends on.

    Examples
    --------
    >>> import pickle, gpusmooth
    >>> data = pickle.dumps(gpusmooth.fit([1, 3, 5, 7]), protocol=0)
    >>> data.split()[:2], pickle.loads(data)
    ([b'cgpusmooth', b'restore_object'], <Fit of 1 series of 4 points>)
    """
    encoding.check_format(state)
    result_class, _, restore = _STORED_TYPES[state["type"]]
    is_bare_tuple = "fields" in state and "parts" not in state
    return result_class(*state["fields"]) if is_bare_tuple else restore(state)


def _reduce_object(value: Any) -> tuple[Callable[[State], object], tuple[State]]:
    """Return the `copyreg` reduction of `value`: `restore_object`, and the state to pass to it."""
    name = next(name for name, (cls, _, _) in _STORED_TYPES.items() if isinstance(value, cls))
    state: State = {"format": encoding.FORMAT_VERSION, "type": name}
    if isinstance(value, tuple):
        state["fields"] = tuple(value)
    if vars(value):  # a named tuple from `_replace` has only its fields
        state |= _STORED_TYPES[name][1](value)
    return restore_object, (state,)


restore_object.__module__ = "gpusmooth"  # the path that pickles store
for _stored_class in (SurfaceFit, *(cls for cls, _, _ in _STORED_TYPES.values())):
    copyreg.pickle(_stored_class, _reduce_object)
