"""The lane intrinsics as LLVM vector instructions for Numba, which are SIMD on any CPU.

Numba's vectorizer handles only simple inner loops, and would have to reorder sums. With an explicit
vector type, the entire fit runs on LANES targets at once, including the solve and the error bound.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ..kernels import intrinsics
from ..kernels.intrinsics import LANES, WORKSPACE_SIZE

Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Args: TypeAlias = Sequence[ir.Value]
Emitter: TypeAlias = Callable[..., Value]  # appends the instructions of one operation
Definition: TypeAlias = tuple[Signature, Emitter] | None  # the result of an `@intrinsic` function

_INT32, _INT64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()
_LLVM_VECTOR, _LLVM_MASK = ir.VectorType(_DOUBLE, LANES), ir.VectorType(ir.IntType(1), LANES)
_FMA_FLAGS = ("contract",)  # allows fused multiply-adds, and no other fast-math optimization


class SimdType(types.Type):
    def __init__(self, name: str, llvm_type: ir.VectorType) -> None:
        self.llvm_type = llvm_type
        super().__init__(f"gpusmooth_{name}")


@register_model(SimdType)
class _SimdModel(models.PrimitiveModel):
    def __init__(self, manager: object, simd_type: SimdType) -> None:
        super().__init__(manager, simd_type, simd_type.llvm_type)


FLOAT_VECTOR, MASK_VECTOR = SimdType("floats", _LLVM_VECTOR), SimdType("mask", _LLVM_MASK)


def _emit_splat(builder: Builder, scalar: Value) -> Value:
    """Return a vector with `scalar` in every lane."""
    vector = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    vector = builder.insert_element(vector, scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)(None))


def _emit_llvm_call(
    builder: Builder, name: str, result_type: ir.Type, *args: Value, flags: tuple[str, ...] = ()
) -> Value:
    """Call the LLVM intrinsic `name`, in which `{}` stands for the type suffix of a vector."""
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    name = "llvm." + name.format(f"v{LANES}f64")
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, args, fastmath=flags)


def _register_elementwise(
    function: object, arity: int, result_type: types.Type, emit: Emitter
) -> None:
    """Define `function` on vectors. Scalar arguments are broadcast to all lanes."""

    def infer_type(*arg_types: types.Type) -> types.Type:
        return result_type if any(isinstance(type_, SimdType) for type_ in arg_types) else None

    # Numba reads the arity from the typer's signature.
    typers = (
        lambda a: infer_type(a),
        lambda a, b: infer_type(a, b),
        lambda a, b, c: infer_type(a, b, c),
    )
    type_callable(function)(lambda context: typers[arity - 1])

    def lower(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
        vectors = list(args)
        for i, arg_type in enumerate(signature.args):
            if not isinstance(arg_type, SimdType):
                scalar = context.cast(builder, args[i], arg_type, types.float64)
                vectors[i] = _emit_splat(builder, scalar)
        return emit(builder, *vectors)

    for scalar_bits in range(2**arity - 1):  # every combination with at least one vector
        arg_types = [types.Number if scalar_bits >> i & 1 else SimdType for i in range(arity)]
        lower_builtin(function, *arg_types)(lower)


def _emit_abs(builder: Builder, value: Value) -> Value:
    return _emit_llvm_call(builder, "fabs.{}", _LLVM_VECTOR, value)


def _emit_exp(builder: Builder, value: Value) -> Value:
    """Emit exp(value / 64) ** 64 from a Taylor series, since `llvm.exp` is not vectorized."""
    scaled_value, result = builder.fmul(value, _LLVM_VECTOR([1 / 64] * LANES)), _LLVM_VECTOR(None)
    for power in range(15, -1, -1):
        coefficient = _LLVM_VECTOR([1 / math.factorial(power)] * LANES)
        product = builder.fmul(result, scaled_value, flags=_FMA_FLAGS)
        result = builder.fadd(product, coefficient, flags=_FMA_FLAGS)
    for _ in range(6):
        result = builder.fmul(result, result)
    return result


def _make_arithmetic_emitter(opcode: str) -> Emitter:
    return lambda builder, a, b: getattr(builder, opcode)(a, b, flags=_FMA_FLAGS)


def _make_comparison_emitter(symbol: str) -> Emitter:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _make_extremum_emitter(symbol: str) -> Emitter:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def _make_reduction_emitter(opcode: str, *start_values: Value) -> Emitter:
    """Return an emitter that reduces the lanes. Only "fadd" takes `start_values`, exactly one."""
    name = f"vector.reduce.{opcode}.{{}}"
    flags = ("reassoc", "nsz") if start_values else ("nnan", "nsz")
    return lambda builder, a: _emit_llvm_call(builder, name, _DOUBLE, *start_values, a, flags=flags)


def emit_compress(builder: Builder, value: Value, mask: Value) -> Value:
    """Move the lanes of `value` selected by `mask` to the front. The other lanes are undefined.

    LLVM 20 and 22 miscompile `vector.compress` for SVE, so only x86 uses that intrinsic. There the
    passthrough operand must be undefined, because without AVX-512 LLVM aborts on a constant.
    """
    if builder.module.triple.startswith("x86_64"):
        name, passthrough = "experimental.vector.compress.{}", _LLVM_VECTOR(ir.Undefined)
        return _emit_llvm_call(builder, name, _LLVM_VECTOR, value, mask, passthrough)
    stack_slot = cgutils.alloca_once(builder, _LLVM_VECTOR)
    address = builder.bitcast(stack_slot, _DOUBLE.as_pointer())
    _emit_llvm_call(builder, "masked.compressstore.{}", ir.VoidType(), value, address, mask)
    return builder.load(stack_slot)


def _emit_popcount(builder: Builder, mask: Value) -> Value:
    return builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(LANES)), _INT64))


for _definition in [
    (operator.add, 2, FLOAT_VECTOR, _make_arithmetic_emitter("fadd")),
    (operator.sub, 2, FLOAT_VECTOR, _make_arithmetic_emitter("fsub")),
    (operator.mul, 2, FLOAT_VECTOR, _make_arithmetic_emitter("fmul")),
    (operator.truediv, 2, FLOAT_VECTOR, _make_arithmetic_emitter("fdiv")),
    (operator.lt, 2, MASK_VECTOR, _make_comparison_emitter("<")),
    (operator.le, 2, MASK_VECTOR, _make_comparison_emitter("<=")),
    (operator.gt, 2, MASK_VECTOR, _make_comparison_emitter(">")),
    (operator.eq, 2, MASK_VECTOR, _make_comparison_emitter("==")),
    (operator.and_, 2, MASK_VECTOR, Builder.and_),
    (operator.or_, 2, MASK_VECTOR, Builder.or_),
    (operator.neg, 1, FLOAT_VECTOR, Builder.fneg),
    (abs, 1, FLOAT_VECTOR, _emit_abs),
    (intrinsics.exp, 1, FLOAT_VECTOR, _emit_exp),
    (intrinsics.where, 3, FLOAT_VECTOR, Builder.select),
    (intrinsics.minimum, 2, FLOAT_VECTOR, _make_extremum_emitter("<")),
    (intrinsics.maximum, 2, FLOAT_VECTOR, _make_extremum_emitter(">")),
    (intrinsics.reduce_sum, 1, types.float64, _make_reduction_emitter("fadd", _DOUBLE(0.0))),
    (intrinsics.reduce_min, 1, types.float64, _make_reduction_emitter("fmin")),
    (intrinsics.reduce_max, 1, types.float64, _make_reduction_emitter("fmax")),
    (intrinsics.count_true, 1, types.int64, _emit_popcount),
]:
    _register_elementwise(*_definition)


def _register_lowering(function: object, typer: Callable[..., types.Type]) -> Emitter:
    """Return a decorator that defines `function` for all argument types, with int32 widened."""
    type_callable(function)(lambda context: typer)

    def register_emitter(emit: Emitter) -> Emitter:
        def lower(
            context: BaseContext, builder: Builder, signature: Signature, args: Args
        ) -> Value:
            arg_types = [types.int64 if type_ == types.int32 else type_ for type_ in signature.args]
            cast_args = zip(args, signature.args, arg_types, strict=True)
            widened_args = [context.cast(builder, *cast_arg) for cast_arg in cast_args]
            return emit(context, builder, signature.return_type(*arg_types), widened_args)

        return lower_builtin(function, types.VarArg(types.Any))(lower)

    return register_emitter


def _emit_range_mask(builder: Builder, start: Value, stop: Value) -> Value:
    """Return the mask of the lanes for which `start + lane < stop`."""
    lane_indices = ir.VectorType(_INT64, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lane_indices, _emit_splat(builder, builder.sub(stop, start)))


def _emit_address(
    context: BaseContext, builder: Builder, signature: Signature, args: Args, mask: Value
) -> Value:
    """Return the address of `row[start]`, the first two `args`. Bounds checks cover `mask`."""
    array, start = context.make_array(signature.args[0])(context, builder, args[0]), args[1]
    if config.BOUNDSCHECK:
        active_count = _emit_popcount(builder, mask)
        with builder.if_then(builder.icmp_signed(">", active_count, _INT64(0))):
            for index in (start, builder.add(start, builder.sub(active_count, _INT64(1)))):
                cgutils.do_boundscheck(context, builder, index, array.nitems)
    return builder.gep(array.data, [start])


@_register_lowering(intrinsics.splat, lambda value: FLOAT_VECTOR)
def _lower_splat(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
    return _emit_splat(builder, args[0])


@_register_lowering(intrinsics.get_row, lambda array, index: array.copy(ndim=1))
def _lower_get_row(
    context: BaseContext, builder: Builder, signature: Signature, args: Args
) -> Value:
    array, index = args
    shape = context.make_array(signature.args[0])(context, builder, array).shape
    has_one_row = builder.icmp_signed("==", builder.extract_value(shape, 0), _INT64(1))
    index = builder.select(has_one_row, _INT64(0), index)
    return context.get_function(operator.getitem, signature)(builder, (array, index))


@_register_lowering(
    intrinsics.load,
    lambda row, start, stop, fill_value: MASK_VECTOR if row.dtype == types.bool_ else FLOAT_VECTOR,
)
def _lower_load(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
    _, start, stop, fill_value = args
    mask, is_boolean = _emit_range_mask(builder, start, stop), signature.return_type == MASK_VECTOR
    address = _emit_address(context, builder, signature, args, mask)
    fill_value = builder.zext(fill_value, ir.IntType(8)) if is_boolean else fill_value
    fill_vector = _emit_splat(builder, fill_value)
    name = f"masked.load.v{LANES}i8.p0" if is_boolean else "masked.load.{}.p0"
    value = _emit_llvm_call(builder, name, fill_vector.type, address, _INT32(1), mask, fill_vector)
    return builder.icmp_unsigned("!=", value, fill_vector.type(None)) if is_boolean else value


@_register_lowering(intrinsics.store, lambda row, start, stop, value: types.none)
def _lower_store(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
    _, start, stop, value = args
    mask = _emit_range_mask(builder, start, stop)
    address = _emit_address(context, builder, signature, args, mask)
    _emit_llvm_call(builder, "masked.store.{}.p0", ir.VoidType(), value, address, _INT32(1), mask)
    return context.get_dummy_value()


@_register_lowering(intrinsics.load_packed, lambda row, start, mask, fill_value: FLOAT_VECTOR)
def _lower_load_packed(
    context: BaseContext, builder: Builder, signature: Signature, args: Args
) -> Value:
    mask, fill_vector = args[2], _emit_splat(builder, args[3])
    address = _emit_address(context, builder, signature, args, mask)
    return _emit_llvm_call(
        builder, "masked.expandload.{}", _LLVM_VECTOR, address, mask, fill_vector
    )


@_register_lowering(intrinsics.store_packed, lambda row, start, mask, value: types.none)
def _lower_store_packed(
    context: BaseContext, builder: Builder, signature: Signature, args: Args
) -> Value:
    row, start, mask, value = args
    # Compress in a register, because AMD's Zen 4 takes hundreds of cycles to compress into memory.
    packed_value = emit_compress(builder, value, mask)
    stop = builder.add(start, _emit_popcount(builder, mask))
    return _lower_store(context, builder, signature, (row, start, stop, packed_value))


@_register_lowering(intrinsics.allocate_workspace, lambda: types.Array(types.float64, 1, "C"))
def _lower_allocate_workspace(
    context: BaseContext, builder: Builder, signature: Signature, args: Args
) -> Value:
    data, itemsize = cgutils.alloca_once(builder, _DOUBLE, size=WORKSPACE_SIZE), _INT64(8)
    data.align = 8 * LANES
    row = context.make_array(signature.return_type)(context, builder)
    layout = {"shape": [_INT64(WORKSPACE_SIZE)], "strides": [itemsize], "itemsize": itemsize}
    context.populate_array(row, data=data, meminfo=None, **layout)
    return row._getvalue()


# Only the kernels for surfaces use the remaining intrinsics, which have no CUDA counterpart.


@intrinsic(prefer_literal=True)
def allocate_vectors(typing_context: object, count: types.Type) -> Definition:
    """Allocate a constant `count` of vectors on the stack of the calling function.

    LLVM keeps them in registers once it has unrolled the loops that index them.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def lower(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
        buffer = cgutils.alloca_once(builder, ir.ArrayType(_LLVM_VECTOR, count.literal_value))
        return builder.bitcast(buffer, _LLVM_VECTOR.as_pointer())

    return types.CPointer(FLOAT_VECTOR)(count), lower


@intrinsic
def sqrt_lanes(typing_context: object, value: types.Type) -> Definition:
    def lower(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
        return _emit_llvm_call(builder, "sqrt.{}", _LLVM_VECTOR, *args)

    return FLOAT_VECTOR(FLOAT_VECTOR), lower


@intrinsic
def compress_lanes(typing_context: object, value: types.Type, mask: types.Type) -> Definition:
    def lower(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
        return emit_compress(builder, *args)

    return FLOAT_VECTOR(FLOAT_VECTOR, MASK_VECTOR), lower


@intrinsic
def add_products(
    typing_context: object,
    sums: types.Type,
    left: types.Type,
    right: types.Type,
    left_indices: types.Type,
    right_indices: types.Type,
) -> Definition:
    """Add `left[left_indices[i]] * right[right_indices[i]]` to `sums[i]`, for constant indices.

    The loop over i is fully unrolled, which LLVM would not do for a long one.
    """

    def lower(context: BaseContext, builder: Builder, signature: Signature, args: Args) -> Value:
        for i in range(len(left_indices)):
            factors = [
                builder.load(builder.gep(buffer, [builder.extract_value(indices, i)]))
                for buffer, indices in zip(args[1:3], args[3:], strict=True)
            ]
            address = builder.gep(args[0], [_INT64(i)])
            operands = *factors, builder.load(address)
            builder.store(_emit_llvm_call(builder, "fmuladd.{}", _LLVM_VECTOR, *operands), address)
        return context.get_dummy_value()

    return types.none(sums, left, right, left_indices, right_indices), lower
