"""Operators on quantised tensors. Most dequantise, apply ONNX's operator, and quantise again."""

from collections.abc import Sequence
from functools import partial

from gpustack.skeleton import MAX_LIST, OPSETS, SkeletonError, UnsupportedOperator
from grt.model.flatten.ort_ops.rewrite import Rewrite, rewrites
from grt.model.flatten.values import Edge


def _real(node: Rewrite, first: int) -> Edge:
    """Of three inputs in a row: a tensor, its scale and its zero point."""
    return node("DequantizeLinear", node.input(first), node.input(first + 1), node.optional(first + 2))


def _quantised(node: Rewrite, y: Edge, scale: int, like: int) -> Edge:
    """The zero point follows the scale. Without one, the result has the type of input `like`."""
    zero = node.optional(scale + 1) or node.number(0, node.input(like))
    return node("QuantizeLinear", y, node.input(scale), zero)


def _as_standard(op: str, node: Rewrite) -> Edge:
    return node(op, node.input(0), node.input(1), node.optional(2), **node.attributes.rest())


def _on_real_values(op: str, arity: int, node: Rewrite) -> Edge:
    operands = [_real(node, 3 * each) for each in range(arity)]
    return _quantised(node, node(op, *operands, **node.attributes.rest()), 3 * arity, like=0)


def _pool(op: str, node: Rewrite) -> Edge:
    if not node.attributes.flag("channels_last"):
        return _on_real_values(op, 1, node)
    x = _real(node, 0)
    last = x.tensor.rank - 1
    y = node(op, node("Transpose", x, perm=(0, last, *range(1, last))), **node.attributes.rest())
    return _quantised(node, node("Transpose", y, perm=(0, *range(2, last + 1), 1)), 3, like=0)


for _op in ("QuantizeLinear", "DequantizeLinear"):
    rewrites(_op, 3)(partial(_as_standard, _op))
for _op, _arity in {"Add": 2, "Mul": 2, "Sigmoid": 1, "LeakyRelu": 1}.items():
    rewrites(f"QLinear{_op}", 3 * _arity + 2)(partial(_on_real_values, _op, _arity))
for _op in ("AveragePool", "GlobalAveragePool"):
    rewrites(f"QLinear{_op}", 5)(partial(_pool, _op))


@rewrites("QLinearSoftmax", 5)
def softmax(node: Rewrite) -> Edge:
    opset = min(max(node.attributes.integer("opset"), OPSETS[0]), OPSETS[-1])
    (y,) = node.several("Softmax", 1, [_real(node, 0)], {"axis": node.attributes.integer("axis", -1)}, opset)
    return _quantised(node, y, 3, like=0)


@rewrites("QLinearConcat", None)
def concat(node: Rewrite) -> Edge:
    parts = [_real(node, first) for first in range(2, node.arity, 3)]
    return _quantised(node, node("Concat", *parts, **node.attributes.rest()), 0, like=2)


@rewrites("QLinearWhere", 9)
def where(node: Rewrite) -> Edge:
    return _quantised(node, node("Where", node.input(0), _real(node, 1), _real(node, 4)), 7, like=1)


def rescaled(node: Rewrite, sums: Edge, left_scale: Edge, right_scale: Edge) -> Edge:
    """The real values of a product of integers."""
    return node("Mul", node.cast(sums, left_scale.tensor.dtype), node("Mul", left_scale, right_scale))


@rewrites("QGemm", 9)
def gemm(node: Rewrite) -> Edge:
    a, b = (
        node("Transpose", node.input(position, 2)) if node.attributes.flag(name) else node.input(position, 2)
        for position, name in ((0, "transA"), (3, "transB"))
    )
    sums = node.plus(node("MatMulInteger", a, b, node.optional(2), node.optional(5)), node.optional(6))
    y = rescaled(node, sums, node.scaled(node.input(1), node.attributes.number("alpha", 1.0)), node.input(4))
    return _quantised(node, y, 7, like=0) if node.optional(7) else y


@rewrites("MatMulIntegerToFloat", 7)
def matmul_to_float(node: Rewrite) -> Edge:
    sums = node("MatMulInteger", node.input(0), node.input(1), node.optional(4), node.optional(5))
    return node.plus(rescaled(node, sums, node.input(2), node.input(3)), node.optional(6))


@rewrites("DynamicQuantizeMatMul", 5)
def dynamic_matmul(node: Rewrite) -> Edge:
    a, scale, zero = node.several("DynamicQuantizeLinear", 3, [node.input(0)], {})
    sums = node("MatMulInteger", a, node.input(1), zero, node.optional(3))
    return node.plus(rescaled(node, sums, scale, node.input(2)), node.optional(4))


@rewrites("MatMulNBits", 6)
def matmul_packed(node: Rewrite) -> Edge:
    """The host unpacks the weights, so on the GPU they take the room of floats."""
    depth, columns, block = map(node.attributes.integer, ("K", "N", "block_size"))
    bits = node.attributes.integer("bits", 4)
    node.require(weight_prepacked=0)
    node.attributes.integer("accuracy_level", 0)  # it permits a coarser product, and demands none
    if bits not in (2, 4, 8) or min(depth, columns, block) < 1:
        raise UnsupportedOperator("bits must be 2, 4 or 8, and K, N and block_size positive")
    if node.optional(4):
        raise UnsupportedOperator("g_idx is not supported; quantise the model without reordering")
    scales, zeros, blocks = node.input(2), node.optional(3), -(-depth // block)

    def unpacked(packed: Edge) -> Edge:
        shifts = node.builder.literal(range(0, 8, bits), "uint8")
        fields = node("BitShift", node.reshape(packed, -1, 1), shifts, direction="RIGHT")
        return node.cast(node("BitwiseAnd", fields, node.number(2**bits - 1, fields)), scales.tensor.dtype)

    if zeros is None:
        zeros = node.number(2 ** (bits - 1), scales)
    else:
        zeros = node.reshape(unpacked(zeros) if zeros.tensor.dtype == "uint8" else zeros, columns, -1, 1)
        zeros = node.builder.cut(zeros, 1, 0, blocks)
    steps = node("Sub", node.reshape(unpacked(node.input(1)), columns, blocks, block), zeros)
    rows = node.reshape(node("Mul", steps, node.reshape(scales, columns, blocks, 1)), columns, -1)
    weights = node("Transpose", node.builder.cut(rows, 1, 0, depth))
    return node.plus(node("MatMul", node.input(0), weights), node.optional(5))


@rewrites("DynamicQuantizeLSTM", 12)
def dynamic_lstm(node: Rewrite) -> Sequence[Edge]:
    """The state is quantised anew at each step, so each step is an LSTM of its own."""
    x, cut, join = _rounded(node, node.input(0, 3)), node.builder.cut, node.builder.join
    steps = x.tensor.shape[0]
    if node.optional(4):
        raise UnsupportedOperator("sequence_lens is not supported; leave this LSTM out when quantising")
    if not 1 <= steps <= MAX_LIST:
        raise SkeletonError(f"a sequence must have from 1 to {MAX_LIST:,} steps, not {steps:,}")
    direction = node.attributes.choice("direction", "forward", "reverse", "bidirectional")
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    settings = node.attributes.rest()
    if len(backward) > 1 and any(name.startswith("activation") for name in settings):
        raise UnsupportedOperator(
            "activations are not supported both ways; leave this LSTM out when quantising"
        )
    given = [_lstm_weights(node, 1, 8), _lstm_weights(node, 2, 10), *map(node.optional, (3, 5, 6, 7))]
    if any(each and each.tensor.shape[:1] != (len(backward),) for each in given):
        raise SkeletonError(f"its weights and states do not fit direction={direction}")
    runs = []
    for lane, reverse in enumerate(backward):
        w, r, bias, h, c, peepholes = (each and cut(each, 0, lane, lane + 1) for each in given)
        history: list[Edge] = []
        for step in reversed(range(steps)) if reverse else range(steps):
            inputs = [cut(x, 0, step, step + 1), w, r, bias, None, h and _rounded(node, h), c, peepholes]
            y, h, c = node.several("LSTM", 3, inputs, settings)
            history.append(y)
        runs.append((join(history[::-1] if reverse else history, 0, new_axis=False), h, c))
    parts = zip((1, 0, 0), zip(*runs, strict=True), strict=True)
    return [join(edges, axis, new_axis=False) for axis, edges in parts]


def _rounded(node: Rewrite, x: Edge) -> Edge:
    return node("DequantizeLinear", *node.several("DynamicQuantizeLinear", 3, [x], {}))


def _lstm_weights(node: Rewrite, position: int, scale_position: int) -> Edge:
    """As LSTM takes them. There is a scale for each direction, or for each of its columns."""
    stored = node.cast(node.input(position, 3), "float32")
    scale, zero = (
        node.reshape(node.cast(node.input(each), "float32"), stored.tensor.shape[0], 1, -1)
        for each in (scale_position, scale_position + 1)
    )
    return node("Transpose", node("Mul", node("Sub", stored, zero), scale), perm=(0, 2, 1))
