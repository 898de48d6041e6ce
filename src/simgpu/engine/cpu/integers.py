"""Plans the exact product of matrices of bytes, for `kernels/integer_product.c`."""

from collections.abc import Sequence
from ctypes import c_void_p

from gpuspec.shaders import IntegerProduct, Shape
from gpuspec.sizes import varies
from gpuspec.weight_blocks import packed_bytes_shape
from simgpu.engine.cpu.abi import ByAxis, CKind, CStructure, MainOpPlan, int64_fields
from simgpu.engine.cpu.address_spans import (
    AddressSpan,
    MergedAxis,
    axes_of,
    merge_axes,
    repeating_strides,
    require,
    require_at_most,
)

_MAX_DEPTH = 1 << 20  # Scratch grows with it.


class CBytes(CStructure):
    """A stack of matrices of bytes, or of their zero points."""

    _fields_ = (("data", c_void_p), *int64_fields("is_signed row_step column_step"), ("steps", ByAxis))


class CIntegerProduct(CStructure):
    """A stack of products of bytes."""

    _fields_ = (
        *((name, CBytes) for name in ("a", "b", "a_zero", "b_zero")),
        *int64_fields("packed height depth axes"),
        ("sizes", ByAxis),
    )


def describe(main_op: IntegerProduct, operands: Sequence[AddressSpan], shape: Shape) -> MainOpPlan:
    require(len(operands) == 4 and len(shape) >= 2)
    a, b, a_zero, b_zero = operands
    require(a.dtype == a_zero.dtype and b.dtype == b_zero.dtype and {a.dtype, b.dtype} <= {"int8", "uint8"})
    require(len(a.shape) >= 2 and a.shape[-2] == shape[-2])
    *stack_shape, height, columns = shape
    depth = a.shape[-1]
    require_at_most(depth, _MAX_DEPTH)
    if main_op.packed:
        require(not varies(depth, columns))
        require(b.shape == packed_bytes_shape(depth, columns) and b.is_contiguous)
        b = AddressSpan(b.address, b.dtype, (depth, columns), (0, 0))
    require(b.shape[-2:] == (depth, columns))
    spans = (a, b, a_zero, b_zero)
    matrices = ((height, depth), (depth, columns), (height, 1), (1, columns))
    shapes = [(*stack_shape, *matrix) for matrix in matrices]
    strides = list(map(repeating_strides, spans, shapes))

    # If all the matrices of `a` meet the same `b`, and are evenly spaced, they merge into one tall matrix.
    a_steps, b_steps, a_zero_steps, b_zero_steps = (steps[:-1] for steps in strides)
    stack = merge_axes(axes_of(shape[:-1], [a_steps, (*b_steps[:-1], 0), a_zero_steps, b_zero_steps]))
    has_row_axis = bool(stack) and stack[-1].steps[1] == stack[-1].steps[3] == 0
    rows = stack.pop() if has_row_axis else MergedAxis(1, (0,) * len(spans))
    row_steps = (rows.steps[0], b_steps[-1], rows.steps[2], 0)
    described = [
        CBytes(
            span.address, span.dtype == "int8", row_step, steps[-1], tuple(axis.steps[n] for axis in stack)
        )
        for n, (span, row_step, steps) in enumerate(zip(spans, row_steps, strides, strict=True))
    ]
    sizes = tuple(axis.size for axis in stack)
    product = CIntegerProduct(*described, main_op.packed, rows.size, depth, len(stack), sizes)
    return MainOpPlan(CKind.INTEGER_PRODUCT, product, len(shape) - 1)
