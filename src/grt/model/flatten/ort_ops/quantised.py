"""Rewrites onnxruntime's operators on quantised tensors as standard ones.

Most dequantise their inputs, apply the standard operator, and quantise the result. The numbers in the rules
are the positions of inputs in onnxruntime's schemas.
"""

from collections.abc import Sequence
from functools import partial

from gpuspec.shaders import Shape
from gpuspec.sizes import varies
from gpuspec.weight_blocks import GROUP
from gpustack.skeleton import MAX_LIST, NARROW_SPLIT, OPSETS, SkeletonError, UnsupportedOperator
from grt.model.flatten.block_weights import from_codes
from grt.model.flatten.builder import FlatGraphBuilder
from grt.model.flatten.host_call import HostCall
from grt.model.flatten.rewrite import add_optional, rewrite, scaled
from grt.model.flatten.values import Edge, require_tensor

_INT8_ACCURACY = 4  # the accuracy_level of MatMulNBits that lets its input be rounded to bytes


def _dequantise(g: FlatGraphBuilder, node: HostCall, first: int) -> Edge:
    """Returns the real values of three inputs in a row: a tensor, its scale and its zero point."""
    return g("DequantizeLinear", node.tensor(first), node.tensor(first + 1), node.optional(first + 2))


def _quantise(g: FlatGraphBuilder, node: HostCall, y: Edge, scale: int, like: int) -> Edge:
    """Quantises `y` by the input at position `scale`, and by the zero point that follows it.

    Without a zero point, the result has the type of the input at position `like`.
    """
    zero = node.optional(scale + 1) or g.literal(0, node.tensor(like).tensor.dtype)
    return g("QuantizeLinear", y, node.tensor(scale), zero)


def _as_standard(op: str, g: FlatGraphBuilder, node: HostCall) -> Edge:
    """Applies the standard operator that has the same name and inputs."""
    return g(op, node.tensor(0), node.tensor(1), node.optional(2), **node.attributes.rest())


def _on_real_values(op: str, arity: int, g: FlatGraphBuilder, node: HostCall) -> Edge:
    """Dequantises `arity` operands, applies `op`, and quantises the result."""
    operands = [_dequantise(g, node, 3 * number) for number in range(arity)]
    return _quantise(g, node, g(op, *operands, **node.attributes.rest()), 3 * arity, like=0)


def _pool(op: str, g: FlatGraphBuilder, node: HostCall) -> Edge:
    if not node.attributes.flag("channels_last"):
        return _on_real_values(op, 1, g, node)
    x = _dequantise(g, node, 0)
    last = x.tensor.rank - 1
    y = g(op, g("Transpose", x, perm=(0, last, *range(1, last))), **node.attributes.rest())
    return _quantise(g, node, g("Transpose", y, perm=(0, *range(2, last + 1), 1)), 3, like=0)


def softmax(g: FlatGraphBuilder, node: HostCall) -> Edge:
    opset = min(max(node.attributes.integer("opset"), OPSETS[0]), OPSETS[-1])
    (y,) = g.apply(
        "Softmax", [_dequantise(g, node, 0)], {"axis": node.attributes.integer("axis", -1)}, opset=opset
    )
    return _quantise(g, node, y, 3, like=0)


def concat(g: FlatGraphBuilder, node: HostCall) -> Edge:
    parts = [_dequantise(g, node, first) for first in range(2, len(node.inputs), 3)]
    return _quantise(g, node, g("Concat", *parts, **node.attributes.rest()), 0, like=2)


def where(g: FlatGraphBuilder, node: HostCall) -> Edge:
    return _quantise(
        g, node, g("Where", node.tensor(0), _dequantise(g, node, 1), _dequantise(g, node, 4)), 7, like=1
    )


def rescaled(g: FlatGraphBuilder, sums: Edge, left_scale: Edge, right_scale: Edge) -> Edge:
    """Returns the real values of a matrix product of quantised integers."""
    return g("Mul", g.cast(sums, left_scale.tensor.dtype), g("Mul", left_scale, right_scale))


def gemm(g: FlatGraphBuilder, node: HostCall) -> Edge:
    def operand(position: int, flag: str) -> Edge:
        matrix = node.tensor(position, rank=2)
        return g("Transpose", matrix) if node.attributes.flag(flag) else matrix

    a, b = operand(0, "transA"), operand(3, "transB")
    sums = add_optional(g, g("MatMulInteger", a, b, node.optional(2), node.optional(5)), node.optional(6))
    y = rescaled(g, sums, scaled(g, node.tensor(1), node.attributes.number("alpha", 1.0)), node.tensor(4))
    return _quantise(g, node, y, 7, like=0) if node.optional(7) else y


def matmul_to_float(g: FlatGraphBuilder, node: HostCall) -> Edge:
    sums = g("MatMulInteger", node.tensor(0), node.tensor(1), node.optional(4), node.optional(5))
    return add_optional(g, rescaled(g, sums, node.tensor(2), node.tensor(3)), node.optional(6))


def dynamic_matmul(g: FlatGraphBuilder, node: HostCall) -> Edge:
    a, scale, zero = g.apply("DynamicQuantizeLinear", [node.tensor(0)], {}, outputs=3)
    sums = g("MatMulInteger", a, node.tensor(1), zero, node.optional(3))
    return add_optional(g, rescaled(g, sums, scale, node.tensor(2)), node.optional(4))


def matmul_packed(g: FlatGraphBuilder, node: HostCall) -> Edge:
    """Multiplies by weights of 2, 4 or 8 bits. They stay packed, if the GPU has their layout."""
    depth, columns, block = map(node.attributes.integer, ("K", "N", "block_size"))
    bits = node.attributes.integer("bits", 4)
    node.require_defaults(weight_prepacked=0)
    rounds_inputs = node.attributes.integer("accuracy_level", 0) == _INT8_ACCURACY
    if bits not in (2, 4, 8) or min(depth, columns, block) < 1:
        raise UnsupportedOperator("bits must be 2, 4 or 8, and K, N and block_size positive")
    if node.optional(4):
        raise UnsupportedOperator("g_idx is not supported; quantise the model without reordering")
    scales, zeros = node.tensor(2), node.optional(3)
    blocks = (depth + block - 1) // block

    if g.keeps_narrow and not (node.tensor(0).tensor.known or block % GROUP) and _is_stored_plainly(node):
        g.split_version = NARROW_SPLIT
        codes = g.reshape(node.tensor(1), columns, blocks * block * bits // 8)
        zeros = zeros and g.reshape(zeros, columns, (blocks * bits + 7) // 8)
        matrix = from_codes(g, bits, depth, block, codes, g.reshape(scales, columns, blocks), zeros)
        return add_optional(g, matrix.product(g, node.tensor(0), rounds_inputs), node.optional(5))

    weights = (
        _widened_in_each_run
        if g.keeps_narrow and _are_weights(node) and block * bits % 8 == 0
        else _widened_ahead
    )
    widened = weights(g, node, bits, (columns, blocks, block), depth)
    return add_optional(g, g("MatMul", node.tensor(0), widened), node.optional(5))


def _fields(g: FlatGraphBuilder, packed: Edge, bits: int) -> Edge:
    """Returns a row for each byte, with its fields from the low bits up."""
    shifts = g.literal(range(0, 8, bits), "uint8")
    return g("BitwiseAnd", g("BitShift", g.reshape(packed, -1, 1), shifts, direction="RIGHT"), 2**bits - 1)


def _widened_ahead(g: FlatGraphBuilder, node: HostCall, bits: int, shape: Shape, depth: int) -> Edge:
    """Returns the matrix of a MatMulNBits, as the first split does. `shape` is [N, blocks, block]."""
    columns, blocks, _ = shape
    scales, zeros = node.tensor(2), node.optional(3)

    def unpacked(packed: Edge) -> Edge:
        return g.cast(_fields(g, packed, bits), scales.tensor.dtype)

    if zeros is None:
        zeros = g.literal(2 ** (bits - 1), scales.tensor.dtype)
    else:
        zeros = g.reshape(unpacked(zeros) if zeros.tensor.dtype == "uint8" else zeros, columns, -1, 1)
        zeros = g.slice(zeros, 1, 0, blocks)
    steps = g("Sub", g.reshape(unpacked(node.tensor(1)), *shape), zeros)
    rows = g.reshape(g("Mul", steps, g.reshape(scales, columns, blocks, 1)), columns, -1)
    return g("Transpose", g.slice(rows, 1, 0, depth))


def _widened_in_each_run(g: FlatGraphBuilder, node: HostCall, bits: int, shape: Shape, depth: int) -> Edge:
    """Returns the same matrix in a way that suits the GPU: in floats, and with the columns innermost."""
    columns, blocks, block = shape
    scales, zeros = node.tensor(2), node.optional(3)
    real, fields = scales.tensor.dtype, 8 // bits

    def by_block(setting: Edge) -> Edge:
        return g.reshape(g("Transpose", setting), blocks, 1, 1, columns)

    if zeros is None:
        zeros = g.literal(2 ** (bits - 1), real)
    elif zeros.tensor.dtype == "uint8":
        zeros = g.cast(by_block(g.slice(g.reshape(_fields(g, zeros, bits), columns, -1), 1, 0, blocks)), real)
    else:
        zeros = by_block(g.slice(g.reshape(zeros, columns, -1), 1, 0, blocks))
    packed = g("Transpose", g.reshape(node.tensor(1), columns, blocks * block // fields))
    codes = g.cast(g.reshape(packed, blocks, block // fields, 1, columns), "float32")
    if fields > 1:
        shifts = [[0.5 ** (bits * field)] for field in range(fields + 1)]
        shifted, above = (
            g("Floor", g("Mul", codes, g.literal(factors, "float32")))
            for factors in (shifts[:-1], shifts[1:])
        )
        codes = g("Sub", shifted, g("Mul", above, 2**bits))
    values = g("Mul", g("Sub", g.cast(codes, real), zeros), by_block(g.reshape(scales, columns, blocks)))
    return g.slice(g.reshape(values, blocks * block, columns), 0, 0, depth)


def _are_weights(node: HostCall) -> bool:
    """Returns whether the codes, scales and zero points of a MatMulNBits are weights, and the codes bytes."""
    given = filter(None, map(node.optional, (1, 2, 3)))
    return node.tensor(1).tensor.dtype == "uint8" and all(edge.tensor.known for edge in given)


def _is_stored_plainly(node: HostCall) -> bool:
    """Returns whether the codes, scales and zero points of a MatMulNBits are weights, of the usual types."""
    types = zip(map(node.optional, (1, 2, 3)), ({"uint8"}, {"float16", "float32"}, {"uint8"}), strict=True)
    return all(edge.tensor.known and edge.tensor.dtype in usual for edge, usual in types if edge)


def dynamic_lstm(g: FlatGraphBuilder, node: HostCall) -> Sequence[Edge]:
    """Rewrites an LSTM whose state is quantised anew at each time step. A fixed length is unrolled."""
    x = _rounded(g, node.tensor(0, rank=3))
    steps = x.tensor.shape[0]
    if node.optional(4):
        raise UnsupportedOperator("sequence_lens is not supported; leave this LSTM out when quantising")
    if not varies(steps) and not 1 <= steps <= MAX_LIST:
        raise SkeletonError(f"a sequence must have from 1 to {MAX_LIST:,} steps, not {steps:,}")
    direction = node.attributes.choice("direction", "forward", "reverse", "bidirectional")
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    settings = node.attributes.rest()
    if len(backward) > 1 and any(name.startswith("activation") for name in settings):
        raise UnsupportedOperator(
            "activations are not supported in a bidirectional LSTM; leave this LSTM out when quantising"
        )
    given = [_lstm_weights(g, node, 1, 8), _lstm_weights(g, node, 2, 10), *map(node.optional, (3, 5, 6, 7))]
    if any(edge and edge.tensor.shape[:1] != (len(backward),) for edge in given):
        raise SkeletonError(f"its weights and states do not fit direction={direction}")
    if varies(steps):
        inputs = [x, *given[:3], None, *given[3:]]
        return g.apply("QuantisedStateLSTM", inputs, settings | {"direction": direction}, outputs=3)
    outputs, hidden_states, cell_states = [], [], []  # each has one tensor for each direction
    for index, reverse in enumerate(backward):
        w, r, bias, h, c, peepholes = [g.slice(edge, 0, index, index + 1) if edge else None for edge in given]
        results: list[Edge] = []
        for step in reversed(range(steps)) if reverse else range(steps):
            x_step = g.slice(x, 0, step, step + 1)
            inputs = [x_step, w, r, bias, None, _rounded(g, h) if h else None, c, peepholes]
            y, h, c = g.apply("LSTM", inputs, settings, outputs=3)
            results.append(y)
        outputs.append(g.concat(results[::-1] if reverse else results, 0, new_axis=False))
        hidden_states.append(require_tensor(h))
        cell_states.append(require_tensor(c))
    return [
        g.concat(outputs, 1, new_axis=False),
        g.concat(hidden_states, 0, new_axis=False),
        g.concat(cell_states, 0, new_axis=False),
    ]


def _rounded(g: FlatGraphBuilder, x: Edge) -> Edge:
    """Returns `x` after dynamic quantisation and dequantisation."""
    return g("DequantizeLinear", *g.apply("DynamicQuantizeLinear", [x], {}, outputs=3))


def _lstm_weights(g: FlatGraphBuilder, node: HostCall, position: int, scale_position: int) -> Edge:
    """Dequantises weights into LSTM's layout. There is a scale for each direction, or for each column."""
    stored = g.cast(node.tensor(position, rank=3), "float32")

    def by_direction(position: int) -> Edge:
        return g.reshape(g.cast(node.tensor(position), "float32"), stored.tensor.shape[0], 1, -1)

    scale, zero = by_direction(scale_position), by_direction(scale_position + 1)
    return g("Transpose", g("Mul", g("Sub", stored, zero), scale), perm=(0, 2, 1))


OPERATORS = {
    "com.microsoft.QuantizeLinear": rewrite(partial(_as_standard, "QuantizeLinear"), max_inputs=3),
    "com.microsoft.DequantizeLinear": rewrite(partial(_as_standard, "DequantizeLinear"), max_inputs=3),
    "com.microsoft.QLinearAdd": rewrite(partial(_on_real_values, "Add", 2), max_inputs=8),
    "com.microsoft.QLinearMul": rewrite(partial(_on_real_values, "Mul", 2), max_inputs=8),
    "com.microsoft.QLinearSigmoid": rewrite(partial(_on_real_values, "Sigmoid", 1), max_inputs=5),
    "com.microsoft.QLinearLeakyRelu": rewrite(partial(_on_real_values, "LeakyRelu", 1), max_inputs=5),
    "com.microsoft.QLinearAveragePool": rewrite(partial(_pool, "AveragePool"), max_inputs=5),
    "com.microsoft.QLinearGlobalAveragePool": rewrite(partial(_pool, "GlobalAveragePool"), max_inputs=5),
    "com.microsoft.QLinearSoftmax": rewrite(softmax, max_inputs=5),
    "com.microsoft.QLinearConcat": rewrite(concat),
    "com.microsoft.QLinearWhere": rewrite(where, max_inputs=9),
    "com.microsoft.QGemm": rewrite(gemm, max_inputs=9),
    "com.microsoft.MatMulIntegerToFloat": rewrite(matmul_to_float, max_inputs=7),
    "com.microsoft.DynamicQuantizeMatMul": rewrite(dynamic_matmul, max_inputs=5),
    "com.microsoft.MatMulNBits": rewrite(matmul_packed, max_inputs=6),
    "com.microsoft.DynamicQuantizeLSTM": rewrite(dynamic_lstm, max_inputs=12),
}
