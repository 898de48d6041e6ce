"""Lowers ONNX's MatMul and Gemm operators, and provides the matrix product that other lowerings use."""

from collections.abc import Callable

from gpuspec.shaders import MatrixProduct
from gpustack.compiler.assumptions import equal
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS, NUMBERS, integer_range
from gpustack.compiler.ir import Value, accumulator, broadcast_shapes, cast, main_op, same_type, widened
from gpustack.compiler.layouts import packed_matrix
from gpustack.compiler.narrow_weights import unwidened
from gpustack.compiler.table import operator
from gpustack.compiler.views import broadcasts_to, reshape, transpose
from gpustack.skeleton import SkeletonError


def product(a: Value, b: Value) -> Value:
    """Multiplies two stacks of matrices, and returns the result in the accumulator's type."""
    if not equal(a.shape[-1], b.shape[-2]):
        raise SkeletonError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    dtype = accumulator(same_type(a, b))
    a, b = unwidened(a), unwidened(b)
    packed = packed_matrix(a, b)
    return main_op(MatrixProduct(packed=bool(packed)), (a, packed or b), dtype, shape)


def matrix_product(a: Value, b: Value, multiply: Callable[[Value, Value], Value] = product) -> Value:
    """Multiplies stacks of matrices. A vector counts as a row on the left, and as a column on the right."""
    if not (a.rank and b.rank):
        raise SkeletonError("a scalar has no matrix product")
    if a.rank > 1 and b.rank > 1:
        return multiply(a, b)
    left = a if a.rank > 1 else reshape(a, (1, *a.shape))
    right = b if b.rank > 1 else reshape(b, (*b.shape, 1))
    y = multiply(left, right)
    rows = a.shape[-2:-1]
    columns = b.shape[-1:] if b.rank > 1 else ()
    return reshape(y, y.shape[:-2] + rows + columns)


def transpose_matrices(matrices: Value) -> Value:
    """Returns a view with the last two axes swapped."""
    axes = tuple(range(matrices.rank))
    return transpose(matrices, axes[:-2] + axes[-2:][::-1])


@operator("MatMul")
def matmul(call: Call) -> Value:
    a = call.input(0, NUMBERS, min_rank=1)
    b = call.input(1, NUMBERS, min_rank=1)
    return cast(matrix_product(a, b), a.dtype)


@operator("Gemm")
def gemm(call: Call) -> Value:
    a = call.input(0, NUMBERS, min_rank=1)
    b = call.input(1, NUMBERS)
    c = call.optional(2)
    if b.rank != 2 or (a.rank != 2 and call.opset < 29):
        raise SkeletonError(f"shapes {list(a.shape)} and {list(b.shape)} are not both of matrices")
    alpha = call.number("alpha", 1.0)
    beta = call.number("beta", 1.0)
    if a.dtype not in FLOATS:
        least, greatest = integer_range(a.dtype)
        if not all(least <= factor <= greatest and factor % 1 == 0 for factor in (alpha, beta)):
            raise SkeletonError(f"on integers, alpha and beta must be whole numbers that fit in {a.dtype}")
    left = transpose_matrices(a) if call.flag("transA") else a
    right = transpose_matrices(b) if call.flag("transB") else b
    y = _scale(matrix_product(left, right), alpha)
    if c is not None and beta:
        same_type(a, c)
        if not broadcasts_to(c.shape, y.shape):
            raise SkeletonError(f"a bias of shape {list(c.shape)} does not fit the product, {list(y.shape)}")
        y += _scale(widened(c), beta)
    return cast(y, a.dtype)


def _scale(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor
