"""The stored form of an `Operation`: JSON that names no private class or function.

Every key here is part of the format. The output widths are passed separately, since under
`torch.export` they may be symbolic: first the operation's, then those of its forward operation.
"""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._inputs.batch import BatchArrays
from ..._inputs.options import ExecutionOptions, ModelOptions, SurfaceModelOptions
from ..._stats.spec import get_statistic
from ..statistic import BoundStatistic, OutputLayout
from .operation import TENSOR_PLACEHOLDER, Operation

FORMAT_VERSION = 2
State = dict[str, Any]


def check_format(state: State) -> None:
    """Raise ValueError unless `state` has the current `FORMAT_VERSION`."""
    if state["format"] != FORMAT_VERSION:
        raise ValueError(
            f"The stored state has format {state['format']}, but this gpusmooth reads formats up "
            f"to {FORMAT_VERSION}. Upgrade gpusmooth."
        )


def _encode_array(array: Any) -> State | None:
    if array is None:
        return None
    if array.dtype == object:  # TENSOR_PLACEHOLDER
        return {"tensor": True}
    return {
        "dtype": array.dtype.str,
        "shape": list(array.shape),
        "data": base64.b64encode(np.asarray(array).tobytes()).decode(),
        "mask": _encode_array(np.ma.getmaskarray(array)) if np.ma.isMaskedArray(array) else None,
    }


def _decode_array(state: State | None) -> Any:
    if state is None:
        return None
    if state.get("tensor"):
        return TENSOR_PLACEHOLDER
    buffer = bytearray(base64.b64decode(state["data"]))
    array = np.frombuffer(buffer, state["dtype"]).reshape(state["shape"])
    return np.ma.masked_array(array, _decode_array(state["mask"])) if state["mask"] else array


def _encode_distance(distance: object) -> object:
    return _encode_array(distance) if isinstance(distance, np.timedelta64) else distance


def _decode_distance(state: Any) -> Any:
    return _decode_array(state)[()] if isinstance(state, dict) else state


def encode_options(model: ModelOptions, execution: ExecutionOptions) -> State:
    return {
        "span_keyword": model.span_kind,
        "it": model.it,
        "degree": model.degree,
        "kernel": model.kernel,
        "extrapolate": model.extrapolate,
        "is_adaptive": model.has_adaptive_iterations,
        "noise": model.noise,
        "side": model.side,
        "family": model.family,
        "quantile": model.quantile,
        "period": _encode_distance(model.period),
        "max_gap": _encode_distance(model.max_gap),
        "interpolates_gaps": model.interpolates_gaps,
        "is_reference": model.is_reference,
        "normalize": model.normalize if isinstance(model, SurfaceModelOptions) else None,
        "device": execution.device,
        "engine": execution.engine,
        "workers": execution.workers,
        "progress": execution.progress,
    }


def decode_options(options: State) -> tuple[ModelOptions, ExecutionOptions]:
    model = ModelOptions(
        span_kind=options["span_keyword"],
        it=options["it"],
        degree=options["degree"],
        kernel=options["kernel"],
        extrapolate=options["extrapolate"],
        has_adaptive_iterations=options["is_adaptive"],
        noise=options["noise"],
        side=options["side"],
        family=options["family"],
        quantile=options["quantile"],
        period=_decode_distance(options["period"]),
        max_gap=_decode_distance(options["max_gap"]),
        interpolates_gaps=options["interpolates_gaps"],
        is_reference=options["is_reference"],
    )
    if options["normalize"] is not None:
        model = SurfaceModelOptions.from_model(model, options["normalize"])
    keys = "device", "engine", "workers", "progress"
    return model, ExecutionOptions(*(options[key] for key in keys))


def make_state(operation: Operation) -> State:
    """Return the state of `operation`. For a gradient, it extends that of the forward operation."""
    statistic, template = operation.statistic, operation.array_template
    if operation.forward is not None:
        dtypes = [output.dtype for output in statistic.outputs]
        gradient_state = {"cotangent_outputs": list(operation.cotangent_outputs), "dtypes": dtypes}
        return {**make_state(operation.forward), "gradient": gradient_state}
    return {
        "format": FORMAT_VERSION,
        "statistic": statistic.spec.name,
        "parameters": dict(statistic.parameters),  # a NamedTuple becomes a list of its values
        "options": encode_options(operation.model, operation.execution),
        "outputs": [{"dtype": o.dtype, "empty": o.empty_value} for o in statistic.outputs],
        "arrays": {  # the operator's tensors follow this order, after y
            "x": [_encode_array(array) for array in template.x],
            "at": [_encode_array(array) for array in template.at],
            "weights": _encode_array(template.weights),
            "span": _encode_array(template.span),
            "inputs": {name: _encode_array(array) for name, array in template.inputs.items()},
        },
        "vjp_tensors": list(operation.vjp_input_indices),
        "gradient": None,
    }


def restore_operation(state: State, widths: Sequence[int]) -> Operation:
    check_format(state)
    spec, arrays = get_statistic(state["statistic"]), state["arrays"]
    parameters = {
        name: None if value is None else spec.parameters[name](value)
        for name, value in state["parameters"].items()
    }
    pairs = zip(widths[-len(state["outputs"]) :], state["outputs"], strict=True)
    outputs = [OutputLayout(width, output["dtype"], output["empty"]) for width, output in pairs]
    template = BatchArrays(
        TENSOR_PLACEHOLDER,
        tuple(map(_decode_array, arrays["x"])),
        tuple(map(_decode_array, arrays["at"])),
        _decode_array(arrays["weights"]),
        _decode_array(arrays["span"]),
        {name: _decode_array(array) for name, array in arrays["inputs"].items()},
    )
    statistic, options = BoundStatistic(spec, parameters, outputs), state["options"]
    operation = Operation(
        statistic, template, *decode_options(options), tuple(state["vjp_tensors"])
    )
    if gradient_state := state["gradient"]:
        layouts = [
            OutputLayout(w, d, 0.0) for w, d in zip(widths, gradient_state["dtypes"], strict=False)
        ]
        return operation.make_backward_from_layouts(layouts, gradient_state["cotangent_outputs"])
    return operation


def _convert_scalar(value: Any) -> object:
    """Return the Python number for a NumPy scalar, a 0-d tensor or a symbolic integer."""
    return value.item() if hasattr(value, "item") else int(value)


def encode_operation(operation: Operation) -> tuple[str, list[int]]:
    """Return the JSON text and the output widths, which are arguments of the PyTorch operator."""
    operations = filter(None, (operation, operation.forward))
    widths = [output.width for op in operations for output in op.statistic.outputs]
    text = json.dumps(make_state(operation), default=_convert_scalar, separators=(",", ":"))
    return text, widths


def decode_operation(text: str, widths: Sequence[int]) -> Operation:
    if not text.startswith("{"):  # format 1, a base64 pickle
        from ..._storage.format1 import migrate_operation

        return restore_operation(migrate_operation(text, _encode_array), widths)
    return restore_operation(json.loads(text), widths)
