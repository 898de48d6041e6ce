"""Operators that rescale a tensor by statistics."""

import math

from gpuspec.shaders import Geometry, Window
from gpustack.compiler.call import Call
from gpustack.compiler.dtypes import FLOATS
from gpustack.compiler.ir import Value, accumulator, apply, cast, head, widened
from gpustack.compiler.table import operator
from gpustack.compiler.views import per_channel, reshape
from gpustack.skeleton import MAX_LIST, SkeletonError


@operator("BatchNormalization")
def batch_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    if call.flag("training_mode", since=14):
        raise SkeletonError("training mode is not supported; export the model for inference")
    call.number("momentum", 0.9)  # only training uses it
    scale, bias, mean, variance = (
        cast(per_channel(call.input(position, FLOATS), x.shape), accumulator(x.dtype))
        for position in range(1, 5)
    )
    factor = scale / apply("sqrt", variance + call.number("epsilon", 1e-5))
    return cast((widened(x) - mean) * factor + bias, x.dtype)


@operator("LRN")
def local_response_normalization(call: Call) -> Value:
    x = call.input(0, FLOATS, min_rank=2)
    size = call.integer("size")
    if not 1 <= size <= MAX_LIST:
        raise SkeletonError(f"size must be from 1 to {MAX_LIST}, not {size}")
    wide = widened(x)
    # Seen as an image with a row for each channel, so that a window can slide over the channels.
    squares = reshape(wide * wide, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = Window("sum", Geometry((size, 1), (1, 1), (1, 1), ((size - 1) // 2, 0)))
    sums = head(window, (squares,), wide.dtype, squares.shape)
    base = sums * (call.number("alpha", 1e-4) / size) + call.number("bias", 1.0)
    y = widened(reshape(x, squares.shape)) / apply("pow", base, call.number("beta", 0.75))
    return reshape(cast(y, x.dtype), x.shape)
