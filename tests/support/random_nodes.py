"""Draws a node of any operator, with random attributes. Each function adds one that reads `x`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper

from support import random_shapes as shapes
from support.random_graphs import RandomGraph

TYPES = (*[np.float32] * 4, np.float64, np.int64, np.int32, np.int8, np.uint8, np.bool_)


def plain(g, op, x):
    g.add(op, x)


def curve(g, op, x):
    alpha = g.pick([None, 0.5]) if op in ("LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid") else None
    g.add(op, x, alpha=alpha, rounds=True)


def binary(g, op, x, exact=False):
    fitting = [each.shape for each in g.tensors if _broadcasts(each.shape, x.shape)]
    own = [g.pick([1, size]) for size in x.shape[g.between(0, x.rank) :]]
    other = g.partner(g.pick([own, x.shape, g.pick(fitting)]), x.dtype, exact)
    return g.add(op, *g.pick([(x, other), (other, x)]))


def _broadcasts(a, b):
    return all(1 in pair or pair[0] == pair[1] for pair in zip(a[::-1], b[::-1], strict=False))


def comparison(g, op, x):
    return binary(g, op, x, exact=True)


def division(g, op, x):
    divisor = g.data(g.rng.choice([2, 3, 4], x.shape[-1:]).astype(x.dtype))
    g.add(op, x, divisor, fmod=int(x.dtype.kind == "f" or g.chance()) if op == "Mod" else None, rounds=True)


def where(g, op, x):
    g.add(op, g.partner(x.shape[g.between(0, x.rank) :], np.bool_), x, g.partner(x.shape, x.dtype))


def clip(g, op, x):
    if g.opset < 11:
        g.add(op, x, min=-0.5, max=g.pick([None, 1.0]))
    else:
        g.add(op, x, *(g.pick([None, g.partner((), x.dtype)]) for _ in range(2)))


def cast(g, op, x):
    dtype = np.dtype(g.pick(TYPES))
    if dtype.kind != "u" or (x.array >= 0).all():
        g.add(op, x, to=helper.np_dtype_to_tensor_dtype(dtype))


def quantised(g, op, x):
    scale, zero = g.fixed(0.5, np.float32), g.data(g.random((), g.pick([np.int8, np.uint8])))
    if narrow := g.add("QuantizeLinear", x, scale, zero):
        g.add("DequantizeLinear", narrow, scale, zero)


def reduce(g, op, x):
    since = 13 if op == "ReduceSum" else 18
    axes = g.axes(x.rank) if g.chance(0.8) else g.pick([None, []])
    rounds = x.dtype.kind == "f" and op not in ("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1")
    flags = {"keepdims": g.flag(), "noop_with_empty_axes": g.flag(since)}
    if op == "ReduceLogSum":
        x = g.add("Exp", x, rounds=True)
    if x:
        shapes.listed(g, op, x, "axes", axes, since, rounds=rounds, **flags)


def global_pool(g, op, x):
    g.add(op, x, p=g.between(1, 3) if op == "GlobalLpPool" else None, rounds=op != "GlobalMaxPool")


def over_axis(g, op, x):
    g.add(op, x, axis=g.axis(x.rank) if x.rank < 2 or g.chance(0.8) else None, rounds=op != "Hardmax")


def best(g, op, x):
    g.add(op, x, axis=g.axis(x.rank), keepdims=g.flag(), select_last_index=g.flag(12))


def running(g, op, x):
    axis = g.fixed(g.axis(x.rank), g.pick([np.int32, np.int64]))
    g.add(op, x, axis, exclusive=g.flag(), reverse=g.flag(), rounds=op == "CumProd" and x.dtype.kind == "f")


def top_k(g, op, x):
    axis = g.axis(x.rank)
    k = g.between(1, x.shape[axis])
    if g.opset < 10:
        g.add(op, x, k=k, axis=axis, outputs=2)
    else:
        g.add(op, x, g.fixed([k]), axis=axis, largest=g.flag(11), outputs=2)


def product(g, op, x):
    depth, width = x.shape[-1], g.between(1, 4)
    if op == "MatMul":
        shape = g.pick([(depth,), (depth, width), (*x.shape[:-2], depth, width)])
        g.add(op, x, g.partner(shape, x.dtype))
    elif op == "Einsum":
        equation = g.pick(["...i,ij->...j", "...i,ij->j...", "...i,ij->...ij"])
        g.add(op, x, g.partner((depth, width), x.dtype), equation=equation)
    elif x.rank == 2:
        bias = g.partner(g.pick([(), (width,), (x.shape[0], 1)]), x.dtype)
        g.add(op, x, g.partner((width, depth), x.dtype), bias, transB=1, alpha=g.pick([None, 0.5]))


def _window(g, x):
    sizes = [g.between(1, min(length, 3)) for length in x.shape[2:]]
    pads = [g.between(0, size - 1) for size in sizes * 2]
    return {"kernel_shape": sizes, "strides": [g.between(1, 2) for _ in sizes], "pads": pads}


def pool(g, op, x):
    g.add(op, x, rounds=op != "MaxPool", **_window(g, x))


def convolution(g, op, x):
    window, groups = _window(g, x), g.pick([1, min(x.shape[1], 8) if x.shape[1] <= 8 else 1])
    channels = 2 * groups
    leading = (channels, x.shape[1] // groups) if op == "Conv" else (x.shape[1], 2)
    filters = g.partner((*leading, *window["kernel_shape"]), x.dtype)
    y = g.add(op, x, filters, g.pick([None, g.partner((channels,), x.dtype)]), group=groups, **window)
    if y and g.chance():
        normalisation(g, "BatchNormalization", y)


def normalisation(g, op, x):
    """The large epsilon keeps a flat row from magnifying rounding errors."""
    axis = g.axis(x.rank) if op in ("LayerNormalization", "RMSNormalization") else None
    shape = x.shape[1:2] if axis is None else x.shape[axis:]
    inputs = [g.partner(shape, x.dtype) for _ in range(1 if op == "RMSNormalization" else 2)]
    if op == "BatchNormalization":
        inputs += [g.data(g.random(shape, x.dtype)), g.data(abs(g.random(shape, x.dtype)))]
    g.add(op, x, *inputs, axis=axis, epsilon=0.25, rounds=True)


def resize(g, op, x):
    scales = g.fixed([1, 1, *(g.pick([1, 2, 3]) for _ in x.shape[2:])], np.float32)
    region = [] if g.opset < 11 else [g.fixed([], np.float32)]
    g.add(op, x, *region, scales, mode=g.pick(["nearest", "linear"]), rounds=True)


class Draw(NamedTuple):
    function: Callable
    min_rank: int = 0
    jumps: bool = False  # a rounding error in its input could change its result greatly
    empties: bool = False  # it may read a tensor without elements
    floats: bool = False  # it may read nothing else


_DRAWS = {
    "Identity Relu Abs Neg Not BitwiseNot": Draw(plain, empties=True),
    "Floor Ceil Round Sign": Draw(plain, jumps=True),
    "Tanh Erf Sigmoid Sin Cos Atan Softplus Softsign Exp Mish Gelu HardSwish": Draw(curve, floats=True),
    "LeakyRelu Elu Selu Celu HardSigmoid": Draw(curve, floats=True),
    "Add Sub Mul Max Min Sum And Or Xor BitwiseAnd BitwiseXor": Draw(binary),
    "Equal Less Greater LessOrEqual GreaterOrEqual": Draw(comparison, jumps=True),
    "Div": Draw(division),
    "Mod": Draw(division, jumps=True),
    "Where": Draw(where),
    "Clip": Draw(clip),
    "Cast": Draw(cast, jumps=True),
    "QuantizeLinear": Draw(quantised, jumps=True, floats=True),
    "ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceL1 ReduceSumSquare": Draw(reduce),
    "ReduceL2 ReduceLogSum ReduceLogSumExp": Draw(reduce, floats=True),
    "GlobalAveragePool GlobalMaxPool GlobalLpPool": Draw(global_pool, 3),
    "Softmax LogSoftmax": Draw(over_axis, 1, empties=True),
    "Hardmax": Draw(over_axis, 1, jumps=True, empties=True),
    "ArgMax ArgMin": Draw(best, 1, jumps=True),
    "CumSum CumProd": Draw(running, 1, empties=True),
    "TopK": Draw(top_k, 1, jumps=True),
    "MatMul Gemm Einsum": Draw(product, 1),
    "MaxPool AveragePool LpPool": Draw(pool, 3),
    "Conv ConvTranspose": Draw(convolution, 3),
    "BatchNormalization LayerNormalization RMSNormalization": Draw(normalisation, 2),
    "InstanceNormalization": Draw(normalisation, 3),
    "Resize": Draw(resize, 3, floats=True),
    "Reshape": Draw(shapes.reshape, empties=True),
    "Shape": Draw(shapes.shape_arithmetic, 1),
    "Flatten": Draw(shapes.flatten, 1, empties=True),
    "Squeeze": Draw(shapes.squeeze, empties=True),
    "Unsqueeze": Draw(shapes.unsqueeze, empties=True),
    "Transpose": Draw(shapes.transpose, empties=True),
    "Expand": Draw(shapes.expand, empties=True),
    "Tile": Draw(shapes.tile, 1, empties=True),
    "DepthToSpace SpaceToDepth": Draw(shapes.blocks, 4),
    "Size ConstantOfShape EyeLike": Draw(shapes.like, empties=True),
    "Range": Draw(shapes.number_range),
    "Concat": Draw(shapes.concat, 1, empties=True),
    "Split": Draw(shapes.split, 1, empties=True),
    "Slice": Draw(shapes.take_slice, 1, empties=True),
    "Pad": Draw(shapes.pad, 1),
    "CenterCropPad": Draw(shapes.center_crop_pad, 1),
    "Trilu": Draw(shapes.trilu, 2, empties=True),
    "OneHot": Draw(shapes.one_hot, 1, jumps=True),
    "NonZero Compress": Draw(shapes.by_mask, 1, empties=True),
    "Gather": Draw(shapes.gather, 1),
    "GatherElements Scatter ScatterElements": Draw(shapes.elements, 1),
    "GatherND ScatterND": Draw(shapes.coordinates, 1),
    "TensorScatter": Draw(shapes.tensor_scatter, 2),
    "ReverseSequence": Draw(shapes.reverse_sequence, 2),
}
DRAWS = {op: draw for names, draw in _DRAWS.items() for op in names.split()}


def grow(g, op, x):
    """Adds a node that reads `x`, if the operator can."""
    draw = DRAWS[op]
    if (
        x.rank >= draw.min_rank
        and (x.exact or not draw.jumps)
        and (x.array.size or draw.empties)
        and (x.dtype.kind == "f" or not draw.floats)
    ):
        draw.function(g, op, x)


def new_input(g, types=TYPES, smallest=1):
    shape = g.rng.integers(smallest, 6, g.pick([0, 1, 2, 2, 3, 3, 4, 4]))
    g.tensors.append(g.fed(g.random(shape, g.pick(types))))
    return g.tensors[-1]


def check_alone(op, examples=20):
    """Holds random nodes of one operator to onnxruntime, in more types than whole graphs have."""
    checked = 0
    for seed in range(100 * examples):
        g = RandomGraph([seed, *op.encode()])
        grow(g, op, new_input(g, (*TYPES, np.float16, np.int16, np.uint32), smallest=g.pick([0, 1, 1])))
        if any(node.op_type == op for node in g.nodes):
            g.check()
            checked += 1
        if checked == examples:
            return
    raise AssertionError(f"onnxruntime accepted only {checked} nodes of {op}")
