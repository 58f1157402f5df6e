"""A SIMD vector of floats for Numba kernels, which LLVM maps to the CPU's widest registers.

Every operation also accepts plain floats. The argument types therefore decide whether a kernel is
vectorized across rows or across quadrature points.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types

Vector: TypeAlias = Any

_extending: Any = extending
_DOUBLE = ir.DoubleType()


class _VectorType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(name=f"vector{width}")


def _get_width(numba_type: Any) -> int:
    return getattr(numba_type, "width", 1)


def _get_llvm_type(numba_type: Any) -> Any:
    is_vector = isinstance(numba_type, _VectorType)
    return ir.VectorType(_DOUBLE, numba_type.width) if is_vector else _DOUBLE


@_extending.register_model(_VectorType)  # type: ignore[untyped-decorator]
def _create_data_model(manager: Any, numba_type: Any) -> Any:
    return _extending.models.PrimitiveModel(manager, numba_type, _get_llvm_type(numba_type))


def _define_intrinsic(typer: Callable[..., Any]) -> Callable[..., Vector]:
    intrinsic: Callable[..., Vector] = _extending.intrinsic(prefer_literal=True)(typer)
    return intrinsic


def _emit_broadcast(builder: Any, value: Any, numba_type: Any) -> Any:
    """Emit code that repeats a float across the lanes of `numba_type`."""
    llvm_type = _get_llvm_type(numba_type)
    if value.type == llvm_type:
        return value
    first = builder.insert_element(llvm_type(ir.Undefined), value, ir.IntType(32)(0))
    zero_indices = ir.VectorType(ir.IntType(32), numba_type.width)(None)
    return builder.shuffle_vector(first, first, zero_indices)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit code for the address that `load` and `store` access."""
    array_type, index_type, item_type = signature.args
    data = context.make_array(array_type)(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], index_type, types.intp)
    start = builder.mul(index, index.type(_get_width(item_type)))
    return builder.bitcast(builder.gep(data, [start]), _get_llvm_type(item_type).as_pointer())


@_define_intrinsic
def zeros(_: Any, width: Any) -> Any:
    """Return a vector of zeros. `width` must be a compile-time constant."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector_type = _VectorType(width.literal_value)
    return vector_type(width), lambda *_: _get_llvm_type(vector_type)(None)


@_define_intrinsic
def count_lanes(_: Any, like: Any) -> Any:
    """Return the number of lanes in `like`, which is 1 for a float."""
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, _get_width(like))


@_define_intrinsic
def load(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Return item `index` of a contiguous array, viewed as an array of the type of `like`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=8)

    return like(array, index, like), generate_code


@_define_intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Set item `index` of a contiguous array, viewed as an array of the type of `value`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=8)

    return types.void(array, index, value), generate_code


@_define_intrinsic
def broadcast(_: Any, value: Any, like: Any) -> Any:
    """Return the float `value`, repeated to the type of `like`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, arguments[0], like)

    return like(types.float64, like), generate_code


@_define_intrinsic
def compare_less_equal(_: Any, values: Any, threshold: Any, nan_result: Any) -> Any:
    """Return 1.0 where `values <= threshold`, `nan_result` where it is NaN, and otherwise 0.0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, bound, fallback, one, zero = (
            _emit_broadcast(builder, operand, values)
            for operand in (*arguments, _DOUBLE(1.0), _DOUBLE(0.0))
        )
        result = builder.select(builder.fcmp_ordered("<=", value, bound), one, zero)
        return builder.select(builder.fcmp_unordered("uno", value, value), fallback, result)

    return values(values, types.float64, types.float64), generate_code


def _register_operator(operation: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make a Python operator compile to an LLVM `instruction` when an operand is a vector."""

    @_define_intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        result_type = left if isinstance(left, _VectorType) else right

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            operands = [_emit_broadcast(builder, argument, result_type) for argument in arguments]
            return getattr(builder, instruction)(*operands, flags=("contract",))

        return result_type(left, right), generate_code

    # Numba requires this signature to equal the lambda's, so it has no annotations.
    def select_overload(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, _VectorType) or isinstance(right, _VectorType):
            return lambda left, right: apply_instruction(left, right)  # noqa: PLW0108
        return None

    _extending.overload(operation)(select_overload)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
