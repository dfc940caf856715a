"""An `Operation` in JAX: a primitive that runs eagerly on arrays, or calls back from XLA."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ..._inputs.batch import Batch
from ..._lib.typing import Array, Operand
from ..plan import check_framework_engine, get_tensor_view_error, suggest_cupy
from ..statistic import BoundStatistic
from .dlpack import open_views
from .operation import Operation, run_as_operation

DLPACK_CPU, DLPACK_CUDA = 1, 2

_primal_primitive = Primitive("gpusmooth")
# The directional derivative along the tangents of some inputs, which reverse mode transposes. Its
# operands are the tensors, then the tangents of those whose indices are in its parameter `inputs`.
_tangent_primitive = Primitive("gpusmooth_tangents")
_primal_primitive.multiple_results = _tangent_primitive.multiple_results = True


def _get_cuda_device_id(array: Operand) -> int | None:
    """Return the index of the GPU that holds `array`, or None on the CPU."""
    device_type, device_id = array.__dlpack_device__()
    return None if device_type == DLPACK_CPU else device_id


def _has_cupy(y: jax.Array) -> bool:
    """Return whether CuPy can view CUDA tensors. If not, warn once for a large `y`."""
    if get_tensor_view_error():
        suggest_cupy(y)
    return not get_tensor_view_error()


def _can_view(y: jax.Array) -> bool:
    """Return whether NumPy or CuPy can read `y` without a copy."""
    if y.device.platform in ("gpu", "cuda"):
        return y.__dlpack_device__()[0] == DLPACK_CUDA and _has_cupy(y)
    return y.device.platform == "cpu"


def _run_in_jax(*tensors: jax.Array, operation: Operation) -> Sequence[Array]:
    """Run `operation` on the matrix engine, in JAX's own operators."""
    check_framework_engine("jax", operation.execution)
    return operation.run_in_framework(tensors, jax.vjp)


@_primal_primitive.def_impl
def _evaluate_primal(*operands: jax.Array, operation: Operation) -> Sequence[Array]:
    y, *other_inputs = tensors = [jnp.asarray(tensor) for tensor in operands]
    if any(len(tensor.devices()) > 1 for tensor in tensors):  # XLA gathers the shards
        return jax.jit(partial(_primal_primitive.bind, operation=operation))(*tensors)
    if not _can_view(y):
        return _run_in_jax(*tensors, operation=operation)
    with open_views(device_id := _get_cuda_device_id(y)) as views, jax.default_device(y.device):
        inputs = y, *jax.device_put(other_inputs, y.device)
        results = operation.run_on_views([*map(views.view_input, inputs)])
        if device_id is None:
            return jax.device_put(results, y.device if y.committed else None)
        # Neither library waits for the other's queued work when it frees memory. So XLA copies the
        # results, and the copies complete before anything is freed.
        return jax.block_until_ready([jnp.array(jnp.from_dlpack(r), copy=True) for r in results])


@_primal_primitive.def_abstract_eval
def _infer_output_shapes(y: Operand, *other_inputs: Operand, operation: Operation) -> list[Operand]:
    return [
        y.update(shape=(*y.shape[:-1], output.width), dtype=np.dtype(output.dtype), weak_type=False)
        for output in operation.statistic.outputs
    ]


def _run_as_callback(*tensors: jax.Array, operation: Operation) -> Sequence[Array]:
    """Run `operation` in a callback from XLA, on NumPy or CuPy views of its buffers."""

    def compute_outputs(context: Operand, results: Sequence[Operand], *buffers: Operand) -> None:
        device_id = _get_cuda_device_id(buffers[0])
        with open_views(device_id, 0 if device_id is None else context.stream) as views:
            outputs = [*map(views.view_output, results)]
            operation.run_on_views([*map(views.view_input, buffers)], outputs)

    shapes = _infer_output_shapes(*map(jax.typeof, tensors), operation=operation)
    return buffer_callback(compute_outputs, shapes)(*tensors)


def _run_on_cuda(*tensors: jax.Array, operation: Operation) -> Sequence[Array]:
    run_operation = _run_as_callback if _has_cupy(tensors[0]) else _run_in_jax
    return run_operation(*tensors, operation=operation)


def _batch_primal(
    tensors: Sequence[Array], axes: Sequence[int | None], *, operation: Operation
) -> tuple[Sequence[Array], list[int]]:
    """Apply the `vmap` rule: return the outputs, and the mapped axis of each."""
    results = _primal_primitive.bind(*operation.align_vmap_axes(tensors, axes), operation=operation)
    return results, [0] * len(results)


def _drop_symbolic_zeros(values: Sequence[Operand]) -> dict[int, Array]:
    """Return the `values` that are not `ad.Zero`, by index."""
    return {i: value for i, value in enumerate(values) if type(value) is not ad.Zero}


def _differentiate_primal(
    tensors: Sequence[Array], all_tangents: Sequence[Operand], *, operation: Operation
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Apply the jvp rule: return the outputs and their tangents."""
    tangents = _drop_symbolic_zeros(all_tangents)
    input_indices = tuple(tangents)
    if not set(input_indices) <= set(operation.vjp_input_indices):
        function = operation.make_function(tensors, input_indices, jax.vjp)
        return jax.jvp(function, [tensors[i] for i in input_indices], list(tangents.values()))
    results = _primal_primitive.bind(*tensors, operation=operation)
    operands = *tensors, *tangents.values()
    float_tangents = _tangent_primitive.bind(*operands, operation=operation, inputs=input_indices)
    output_tangents = dict(zip(operation.float_output_indices, float_tangents, strict=True))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [output_tangents.get(i, zero) for i, zero in enumerate(zeros)]


@_tangent_primitive.def_abstract_eval
def _infer_tangent_shapes(
    *operands: Operand, operation: Operation, inputs: object
) -> list[Operand]:
    shapes = _infer_output_shapes(*operands, operation=operation)
    return [shapes[i] for i in operation.float_output_indices]


@_tangent_primitive.def_impl
def _evaluate_tangents(
    *operands: Array, operation: Operation, inputs: tuple[int, ...]
) -> Sequence[Array]:
    """Return the output tangents, which JAX derives from the matrix engine's array code."""
    tensors, tangents = operands[: -len(inputs)], operands[-len(inputs) :]
    function = operation.make_function(tensors, inputs, jax.vjp, operation.float_output_indices)
    return jax.jvp(function, tuple(tensors[i] for i in inputs), tangents)[1]


def _transpose_tangents(
    grads: Sequence[Operand], *operands: Operand, operation: Operation, inputs: tuple[int, ...]
) -> list[Array | None]:
    """Return the gradient of each operand: None for the tensors, then one for each tangent."""
    tensors, cotangents, input_grads = operands[: -len(inputs)], _drop_symbolic_zeros(grads), {}
    if cotangents:
        output_indices = [operation.float_output_indices[i] for i in cotangents]
        backward = operation.make_backward(tensors, output_indices)
        results = _primal_primitive.bind(*tensors, *cotangents.values(), operation=backward)
        input_grads = dict(zip(operation.vjp_input_indices, results, strict=True))
    return [*(None for _ in tensors), *map(input_grads.get, inputs)]


def _batch_tangents(
    operands: Sequence[Array], axes: Sequence[int | None], **options: Operand
) -> tuple[Sequence[Array], list[int]]:
    """Apply the `vmap` rule of `_tangent_primitive`."""
    results = jax.vmap(partial(_evaluate_tangents, **options), tuple(axes))(*operands)
    return results, [0] * len(results)


def _differentiate_tangents(
    operands: Sequence[Array], tangents: Sequence[Operand], **options: Operand
) -> tuple[Sequence[Array], Sequence[Array]]:
    """Apply the jvp rule of `_tangent_primitive`, for higher derivatives."""
    dense_tangents = [*map(ad.instantiate_zeros, tangents)]
    return jax.jvp(partial(_evaluate_tangents, **options), [*operands], dense_tangents)


_LOWERINGS = {None: _run_in_jax, "cpu": _run_as_callback, "cuda": _run_on_cuda}
for _platform, _function in _LOWERINGS.items():
    mlir.register_lowering(_primal_primitive, mlir.lower_fun(_function), _platform)
batching.primitive_batchers[_primal_primitive] = _batch_primal
ad.primitive_jvps[_primal_primitive] = _differentiate_primal

mlir.register_lowering(_tangent_primitive, mlir.lower_fun(_evaluate_tangents))
batching.primitive_batchers[_tangent_primitive] = _batch_tangents
ad.primitive_jvps[_tangent_primitive] = _differentiate_tangents
ad.primitive_transposes[_tangent_primitive] = _transpose_tangents


def run_on_tensors(batch: Batch, statistic: BoundStatistic) -> list[Array]:
    def bind_primitive(operation: Operation, tensors: Sequence[Array]) -> Sequence[Array]:
        return _primal_primitive.bind(*tensors, operation=operation)

    return run_as_operation(batch, statistic, bind_primitive, jax.lax.stop_gradient)
