"""An `Operation` in PyTorch: an autograd function, around a custom operator for its compilers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._inputs.batch import Batch
from ..._lib import torch_internals
from ..._lib.typing import Array, Operand
from ..plan import get_tensor_view_error, suggest_cupy
from ..statistic import BoundStatistic
from .dlpack import CPU_VIEW_FUNCTIONS, ViewFunctions, open_views
from .operation import Operation, run_as_operation
from .state import decode_operation, encode_operation

F = TypeVar("F", bound=Callable[..., object])


def can_view(device_type: str) -> bool:
    """Return whether NumPy or CuPy can read tensors on `device_type` without a copy."""
    return device_type == "cpu" or (device_type == "cuda" and not get_tensor_view_error())


def _disable_dynamo(function: F) -> F:
    """Keep Dynamo from tracing the NumPy code in `function`, without the cost of importing it."""
    return torch.compiler.disable(function) if torch_internals.is_dynamo_loaded() else function


def _allocate_outputs(operation: Operation, y: Tensor) -> list[Tensor]:
    return [
        y.new_empty((*y.shape[:-1], output.width), dtype=getattr(torch, output.dtype))
        for output in operation.statistic.outputs
    ]


@contextlib.contextmanager
def _open_device_views(device: torch.device) -> Iterator[ViewFunctions]:
    if device.type == "cpu":
        yield CPU_VIEW_FUNCTIONS
        return
    stream = torch.cuda.current_stream(device).cuda_stream
    with torch.cuda.device(device), open_views(device.index, stream) as views:
        yield views


def _compute_outputs(operation: Operation, tensors: Sequence[Tensor]) -> list[Tensor]:
    results = _allocate_outputs(operation, tensors[0])
    with _open_device_views(tensors[0].device) as (view_input, view_output):
        views = [view_input(tensor.detach().resolve_neg()) for tensor in tensors]
        operation.run_on_views(views, [view_output(result) for result in results])
    return results


_OPERATOR_SCHEMA = "(str text, SymInt[] widths, Tensor[] tensors) -> Tensor[]"
# A CUDA graph cannot record a host synchronization. PyTorch 2.8 added a tag for such operators.
_UNSAFE_TAG = getattr(torch.Tag, "cudagraph_unsafe", None)
_OPERATOR_OPTIONS: Operand = {"tags": [_UNSAFE_TAG]} if _UNSAFE_TAG else {}


@torch.library.custom_op(
    "gpusmooth::run", mutates_args=(), schema=_OPERATOR_SCHEMA, **_OPERATOR_OPTIONS
)
def _run_operator(text: str, widths: list[int], tensors: list[Tensor]) -> list[Tensor]:
    return _compute_outputs(decode_operation(text, widths), tensors)


@_run_operator.register_fake
def _run_fake_operator(text: str, widths: list[int], tensors: list[Tensor]) -> list[Tensor]:
    return _allocate_outputs(decode_operation(text, widths), tensors[0])


class _AutogradFunction(torch.autograd.Function):
    @staticmethod
    def forward(operation: Operation, *tensors: Tensor) -> tuple[Tensor, ...]:
        if torch_internals.is_dispatch_mode_active():  # a tracer cannot follow DLPack views
            return tuple(_run_operator(*encode_operation(operation), list(tensors)))
        return tuple(_disable_dynamo(_compute_outputs)(operation, tensors))

    @staticmethod
    def setup_context(context: Operand, inputs: Operand, output: Operand) -> None:
        context.operation, *tensors = inputs
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Operand, *output_grads: Tensor | None) -> tuple[Array | None, ...]:
        operation: Operation = context.operation
        tensors, indexed_grads = context.saved_tensors, enumerate(output_grads)
        cotangents = {
            i: grad for i, grad in indexed_grads if grad is not None and grad.is_floating_point()
        }
        inputs = [i for i, needs_grad in enumerate(context.needs_input_grad[1:]) if needs_grad]
        if not cotangents:
            input_grads = {}
        elif set(inputs) <= set(operation.vjp_input_indices):
            backward = operation.make_backward(tensors, list(cotangents))
            results = _apply_operation(backward, [*tensors, *cotangents.values()])
            input_grads = dict(zip(operation.vjp_input_indices, results, strict=True))
        else:
            function = operation.make_function(tensors, inputs, torch.func.vjp, list(cotangents))
            pullback = torch.func.vjp(function, *(tensors[i] for i in inputs))[1]
            input_grads = dict(zip(inputs, pullback(tuple(cotangents.values())), strict=True))
        return None, *(input_grads.get(i) for i in range(len(tensors)))

    @staticmethod
    def vmap(
        info: object, axes: Sequence[int | None], operation: Operation, *tensors: Tensor
    ) -> tuple[Sequence[Array], int]:
        return _apply_operation(operation, operation.align_vmap_axes(tensors, axes[1:])), 0


def _apply_operation(operation: Operation, tensors: Sequence[Operand]) -> Sequence[Array]:
    """Return the outputs of `operation`, differentiable under the active transform."""
    if torch_internals.needs_native_operators(tensors):
        return operation.make_function(tensors, (), torch.func.vjp)()
    return _AutogradFunction.apply(operation, *tensors)


def run_on_tensors(batch: Batch, statistic: BoundStatistic) -> list[Array] | None:
    """Return the outputs, or None if neither NumPy nor CuPy can view the tensors' device."""
    y: Operand = batch.y
    if torch.jit.is_tracing():  # the sizes are then tensors
        outputs = [output._replace(width=int(output.width)) for output in statistic.outputs]
        statistic = statistic._replace(outputs=outputs)
    if can_view(y.device.type):
        return _disable_dynamo(run_as_operation)(batch, statistic, _apply_operation, Tensor.detach)
    if statistic.spec.calls_scipy:  # only on the CPU are its value and gradient available
        results: Operand = run_on_tensors(batch.replace_arrays(y=y.cpu()), statistic)
        return [result.to(y.device) for result in results]
    if y.is_cuda and torch.version.cuda:
        suggest_cupy(y)
    return None
