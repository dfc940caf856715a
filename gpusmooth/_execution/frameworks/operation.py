"""A statistic as a differentiable function from tensors to tensors."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..._inputs.arrays import check_span
from ..._inputs.batch import Batch, BatchArrays
from ..._inputs.options import ExecutionOptions, ModelOptions
from ..._lib.arrays import get_namespace, has_dtype_kind, move_axis
from ..._lib.typing import Array, DType, Operand
from ..eager import run_eager
from ..statistic import BoundStatistic, OutputLayout, format_cotangent_name

Vjp = Callable[..., Operand]  # `torch.func.vjp` or `jax.vjp`

TENSOR_PLACEHOLDER: Operand = np.empty((), object)  # marks a tensor's position among NumPy arrays


def _is_placeholder(array: Array) -> bool:
    """Return whether `array` is `TENSOR_PLACEHOLDER`, the only 0-d array in a template."""
    return array.ndim == 0


def _get_dtype_name(dtype: DType) -> str:
    return str(dtype).removeprefix("torch.")


def _is_non_numpy_float(dtype: DType) -> bool:
    """Return whether `dtype` is a floating-point type that NumPy lacks, such as bfloat16."""
    name = _get_dtype_name(dtype)
    return "float" in name and name not in ("float16", "float32", "float64")


@dataclass(frozen=True, eq=False)
class Operation:
    """A statistic whose inputs are a batch's tensors, in the order of `BatchArrays.flatten`.

    The backward pass of an operation is another operation, whose last inputs are the cotangents.
    """

    statistic: BoundStatistic  # its output dtypes are given by name
    array_template: BatchArrays  # the NumPy arrays, and TENSOR_PLACEHOLDER for each tensor
    model: ModelOptions
    execution: ExecutionOptions
    vjp_input_indices: tuple[
        int, ...
    ]  # indices of the inputs whose gradient the statistic's vjp gives
    forward: "Operation | None" = None  # set for a backward pass
    cotangent_outputs: tuple[int, ...] = ()  # indices of `forward`'s outputs with a cotangent

    @property
    def float_output_indices(self) -> list[int]:
        """The indices of the outputs that are differentiable."""
        return [i for i, output in enumerate(self.statistic.outputs) if "float" in output.dtype]

    def _make_batch(self, arrays: Sequence[Array], execution: ExecutionOptions) -> Batch:
        """Fill the template with `arrays`, and give its NumPy arrays the axes that `vmap` added."""
        inputs, ndim = iter(arrays), arrays[0].ndim
        batch_arrays = self.array_template.map(
            lambda a: next(inputs) if _is_placeholder(a) else a[(None,) * (ndim - a.ndim) + (...,)]
        )
        return Batch(batch_arrays, self.model, execution)

    def run_on_views(self, views: Sequence[Array], out: Sequence[Array] = ()) -> list[Array]:
        """Return the outputs for NumPy or CuPy `views` of the inputs, written to `out` if given."""
        batch = self._make_batch(views, self.execution)
        if batch.arrays.span is not None:  # its values were unknown during tracing
            check_span(self.model.span_kind, batch.arrays.span)
        if self.forward is not None:
            xp = get_namespace(batch.y)
            zero = xp.zeros(())
            zero_cotangents = {
                format_cotangent_name(i): xp.broadcast_to(zero, (*batch.shape, output.width))
                for i, output in enumerate(self.forward.statistic.outputs)
            }
            batch = batch.replace_arrays(inputs={**zero_cotangents, **batch.arrays.inputs})
        return run_eager(batch, self.statistic.with_dtypes(np.dtype), out)

    def run_in_framework(self, tensors: Sequence[Array], vjp: Vjp) -> tuple[Array, ...]:
        """Return the outputs through the framework's own operators, which it can differentiate."""
        if forward := self.forward:
            primal_count, indices = (
                len(tensors) - len(self.cotangent_outputs),
                forward.vjp_input_indices,
            )
            primals, cotangents = tensors[:primal_count], tuple(tensors[primal_count:])
            function = forward.make_function(primals, indices, vjp, self.cotangent_outputs)
            return tuple(vjp(function, *(primals[i] for i in indices))[1](cotangents))
        xp = get_namespace(tensors[0])
        batch = self._make_batch(tensors, dataclasses.replace(self.execution, engine="matrix"))
        return tuple(run_eager(batch, self.statistic.with_dtypes(lambda name: getattr(xp, name))))

    def make_function(
        self,
        tensors: Sequence[Array],
        input_indices: Sequence[int],
        vjp: Vjp,
        output_indices: Sequence[int] | None = None,
    ) -> Callable[..., tuple[Array, ...]]:
        """Return `run_in_framework` as a function of the `tensors` at `input_indices`.

        It returns the outputs at `output_indices`, by default all of them.
        """
        if self.statistic.spec.calls_scipy:
            raise NotImplementedError(
                "interval has only a first derivative in reverse mode. For others, build the band "
                "from predict and stderr."
            )

        def compute_outputs(*inputs: Array) -> tuple[Array, ...]:
            overrides = dict(zip(input_indices, inputs, strict=True))
            outputs = self.run_in_framework(
                [overrides.get(i, t) for i, t in enumerate(tensors)], vjp
            )
            return outputs if output_indices is None else tuple(outputs[i] for i in output_indices)

        return compute_outputs

    def make_backward(self, tensors: Sequence[Array], output_indices: Sequence[int]) -> "Operation":
        """Return the backward pass at `tensors`, given cotangents at `output_indices`."""
        inputs = [tensors[i] for i in self.vjp_input_indices]
        layouts = [OutputLayout(t.shape[-1], _get_dtype_name(t.dtype), 0.0) for t in inputs]
        return self.make_backward_from_layouts(layouts, output_indices)

    def make_backward_from_layouts(
        self, gradient_layouts: Sequence[OutputLayout], output_indices: Sequence[int]
    ) -> "Operation":
        """Like `make_backward`, given the gradient layout for each of `vjp_input_indices`."""
        template = self.array_template
        names = [name for name, array in template.inputs.items() if _is_placeholder(array)]
        tensor_count = sum(map(_is_placeholder, template.flatten()))
        input_names = [
            names[i - tensor_count] for i in self.vjp_input_indices[1:]
        ]  # they come last
        statistic = self.statistic._replace(
            outputs=gradient_layouts, gradient_names=(self.statistic.leading_name, *input_names)
        )
        cotangents = {format_cotangent_name(i): TENSOR_PLACEHOLDER for i in output_indices}
        template = template._replace(inputs={**template.inputs, **cotangents})
        execution = dataclasses.replace(self.execution, progress=False)
        return Operation(
            statistic, template, self.model, execution, (), self, tuple(output_indices)
        )

    def align_vmap_axes(self, tensors: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        """Return `tensors` with their `vmap` `axes` as one more leading batch axis."""
        xp, pairs = get_namespace(tensors[0]), list(zip(tensors, axes, strict=True))
        vmap_size = next(tensor.shape[axis] for tensor, axis in pairs if axis is not None)
        aligned = [t[None, ...] if axis is None else move_axis(t, axis, 0) for t, axis in pairs]
        for i in {0, *(self.forward or self).vjp_input_indices}:  # each series has its own gradient
            aligned[i] = xp.broadcast_to(aligned[i], (vmap_size, *aligned[i].shape[1:]))
        return aligned


def run_as_operation(
    batch: Batch,
    statistic: BoundStatistic,
    apply_operation: Callable[[Operation, Sequence[Array]], Sequence[Array]],
    detach: Callable[[Operand], Operand],
) -> list[Array]:
    """Return the outputs of `statistic`, through a framework's `apply_operation` and `detach`."""
    xp, arrays = get_namespace(batch.y), batch.arrays
    if batch.model.span_kind != "bandwidth" and not isinstance(arrays.span, np.ndarray | None):
        arrays = arrays._replace(span=detach(arrays.span))  # a neighbor count has no gradient
    tensors = [
        xp.astype(array, xp.float32) if _is_non_numpy_float(array.dtype) else array
        for array in arrays.flatten()
        if not isinstance(array, np.ndarray)
    ]
    if statistic.spec.is_stepwise:
        tensors = [detach(tensor) for tensor in tensors]
    # A backward pass or a traced call runs later, when the NumPy arrays may have been modified.
    template = arrays.map(lambda a: a.copy() if isinstance(a, np.ndarray) else TENSOR_PLACEHOLDER)
    first_named_index = len(tensors) - sum(map(_is_placeholder, template.inputs.values()))
    named_indices = range(first_named_index, len(tensors))
    vjp_inputs = (0, *(i for i in named_indices if has_dtype_kind(tensors[i], "real floating")))
    operation = Operation(
        statistic.with_dtypes(
            lambda d: "float32" if _is_non_numpy_float(d) else _get_dtype_name(d)
        ),
        template,
        batch.model,
        dataclasses.replace(batch.execution, device=None),
        vjp_inputs if statistic.spec.has_vjp(batch.model) else (),
    )
    pairs = zip(apply_operation(operation, tensors), statistic.outputs, strict=True)
    return [xp.astype(r, o.dtype) if _is_non_numpy_float(o.dtype) else r for r, o in pairs]
