"""One small model for each way in which ONNX stores narrow weights, and what each split made of them.

It needs only numpy and onnx. Run by a release's Python, it prints that release's `splits.json`.
"""

import hashlib
import json
from functools import partial

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

DEPTH, COLUMNS = 256, 190


class Writer:
    """Writes a model of one input, "x". An array among a node's inputs becomes a weight."""

    def __init__(self):
        self.random = np.random.RandomState(0)  # Its stream never changes.
        self.nodes, self.weights, self.x = [], [], None

    def __call__(self, op, *inputs, outputs=1, **attributes):
        domain, _, op = op.rpartition(":")
        names = [f"t{len(self.nodes)}_{number}" for number in range(outputs)]
        inputs = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        self.nodes.append(
            helper.make_node(op, inputs, names, domain=domain and "com.microsoft", **attributes)
        )
        return names if outputs > 1 else names[0]

    def weight(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def input(self, array):
        self.x = array
        return "x"

    def floats(self, *shape, dtype="float32"):
        return self.random.standard_normal(shape).astype(dtype)

    def scales(self, *shape, dtype="float32"):
        return np.asarray(self.random.uniform(0.002, 0.004, shape), dtype)

    def codes(self, dtype, *shape):
        """Signed ones have 7 bits, since onnxruntime's products of more saturate on some processors."""
        low, high = (-64, 64) if dtype == "int8" else (0, 256)
        return np.asarray(self.random.randint(low, high, shape), dtype)

    def dequantised(self, shape, dtype="int8", axis=None, block=0, zero=True, real="float32"):
        settings, attributes = (), {}
        if axis is not None:
            blocked = tuple(-(-size // max(block, 1)) if n == axis else size for n, size in enumerate(shape))
            settings, attributes = blocked if block else (shape[axis],), {"axis": axis, "block_size": block}
        scale, zeros = self.scales(*settings, dtype=real), [self.codes(dtype, *settings)] * zero
        return self("DequantizeLinear", self.codes(dtype, *shape), scale, *zeros, **attributes)

    def quantised_input(self, *shape):
        settings = np.float32(0.03), np.uint8(120)
        return self("QuantizeLinear", self.input(self.floats(*shape)), *settings), *settings

    def model(self, y):
        x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(self.x.dtype), self.x.shape)
        graph = helper.make_graph(self.nodes, "narrow", [x], [ValueInfoProto(name=y)], self.weights)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _rows(g, quantised=False, dtype="float32"):
    if quantised:
        return g("DequantizeLinear", *g.quantised_input(7, DEPTH))
    return g.input(g.floats(7, DEPTH, dtype=dtype))


def _matmul(g, quantised=False, shape=(DEPTH, COLUMNS), **options):
    return g("MatMul", _rows(g, quantised, options.get("real", "float32")), g.dequantised(shape, **options))


def _gemm(g, quantised):
    weights = g.dequantised((COLUMNS, DEPTH), axis=0)
    return g("Gemm", _rows(g, quantised), weights, g.floats(COLUMNS), transB=1, alpha=0.5, beta=2.0)


def _conv(g, quantised, filters=(48, 20, 3, 3), group=1, normalised=False):
    shape = (2, filters[1] * group, 9, 8)
    x = g("DequantizeLinear", *g.quantised_input(*shape)) if quantised else g.input(g.floats(*shape))
    weights, bias = g.dequantised(filters, axis=0), g.floats(filters[0])
    y = g("Conv", x, weights, bias, pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2], group=group)
    return g("BatchNormalization", y, *(g.scales(filters[0]) for _ in range(4))) if normalised else y


def _indices(g):
    return g.input(np.array([[3, -1, 0], [150, 3, 77]]))


def _gather(g, width=DEPTH, **options):
    return g("Gather", g.dequantised((COLUMNS, width), **options), _indices(g))


def _gather_first(g):
    rows = g("Gather", g.codes("uint8", COLUMNS, DEPTH), _indices(g))
    return g("DequantizeLinear", rows, g.scales(), g.codes("uint8"))


def _tied(g):
    table = g.dequantised((COLUMNS, DEPTH), axis=0)
    return g("MatMul", g("Gather", table, _indices(g)), g("Transpose", table))


def _linear_matmul(g):
    weights = g.codes("int8", DEPTH, COLUMNS), g.scales(COLUMNS), np.zeros(COLUMNS, np.int8)
    return g("QLinearMatMul", *g.quantised_input(7, DEPTH), *weights, np.float32(0.05), np.uint8(128))


def _linear_conv(g, filters=(48, 20, 3, 3), group=1):
    x, count = g.quantised_input(2, filters[1] * group, 9, 8), filters[0]
    weights = g.codes("int8", *filters), g.scales(count), np.zeros(count, np.int8)
    result = np.float32(0.05), np.uint8(128), g.codes("int8", count).astype(np.int32)
    return g("QLinearConv", *x, *weights, *result, pads=[1] * 4, group=group)


def _linear_gemm(g):
    weights = g.codes("int8", COLUMNS, DEPTH), g.scales(), np.int8(0)
    return g("ms:QGemm", *g.quantised_input(7, DEPTH), *weights, transB=1)


def _integer(g, op, shape, weights):
    x, _, zero = g("DynamicQuantizeLinear", g.input(g.floats(*shape)), outputs=3)
    return g(op, x, g.codes("uint8", *weights), zero, g.codes("uint8"))


def _dynamic_matmul(g):
    weights = g.codes("int8", DEPTH, COLUMNS), g.scales(COLUMNS), g.codes("int8", COLUMNS)
    return g("ms:DynamicQuantizeMatMul", _rows(g), *weights)


def _matmul_to_float(g):
    x, scale, zero = g.quantised_input(7, DEPTH)
    return g("ms:MatMulIntegerToFloat", x, g.codes("int8", DEPTH, COLUMNS), scale, g.scales(), zero)


def _dynamic_lstm(g):
    weights = [g.codes("int8", 2, 48, 4 * 48) for _ in range(2)]
    settings = [each for _ in weights for each in (g.scales(2), np.zeros(2, np.int8))]
    inputs = g.input(g.floats(3, 2, 48)), *weights, *[""] * 5, *settings
    return g("ms:DynamicQuantizeLSTM", *inputs, hidden_size=48, direction="bidirectional")


def _four_bits(g, block, float_zeros=False, bits=4, packed_zeros=False):
    blocks, columns = DEPTH // block, 300
    weights = [g.codes("uint8", columns, blocks, block * bits // 8), g.scales(columns * blocks)]
    weights += [8 + g.floats(columns * blocks)] * float_zeros
    weights += [g.codes("uint8", columns * blocks * bits // 8)] * packed_zeros
    return g("ms:MatMulNBits", _rows(g), *weights, K=DEPTH, N=columns, block_size=block, bits=bits)


def _widened(g, *shape):
    return g("Cast", g.floats(*shape, dtype="float16"), to=TensorProto.FLOAT)


def _widened_layers(g):
    """The set-up packs them, for which it needs the room of one more."""
    x = g.input(g.floats(7, 80))
    for _ in range(6):
        x = g("MatMul", x, g("Transpose", _widened(g, 80, 80)))
    return x


def _cast_and_scaled(g):
    return g(
        "MatMul", _rows(g), g("Mul", g("Cast", g.codes("int8", DEPTH, COLUMNS), to=1), g.scales(COLUMNS))
    )


KINDS = {
    "per tensor": partial(_matmul, dtype="uint8"),
    "per column": partial(_matmul, axis=1, zero=False),
    "per column, unsigned": partial(_matmul, dtype="uint8", axis=1, zero=False),
    "per column, in half precision": partial(_matmul, axis=1, real="float16"),
    "per row": partial(_matmul, axis=0),
    "blocks of 96": partial(_matmul, axis=0, block=96),
    "blocks of 20": partial(_matmul, axis=0, block=20),
    "few columns": partial(_matmul, shape=(DEPTH, 20), axis=1),
    "stacked": partial(_matmul, shape=(3, DEPTH, 20)),
    "QDQ MatMul": partial(_matmul, quantised=True, axis=1),
    "QDQ MatMul, in blocks": partial(_matmul, quantised=True, axis=0, block=32),
    "Gemm": partial(_gemm, quantised=False),
    "QDQ Gemm": partial(_gemm, quantised=True),
    "Conv": partial(_conv, quantised=False),
    "Conv and BatchNormalization": partial(_conv, quantised=False, normalised=True),
    "QDQ Conv": partial(_conv, quantised=True),
    "QDQ Conv, in groups": partial(_conv, quantised=True, group=3),
    "QDQ Conv, depthwise": partial(_conv, quantised=True, filters=(480, 1, 3, 3), group=480),
    "table": _gather,
    "table, per column": partial(_gather, axis=1),
    "table, in blocks": partial(_gather, axis=1, block=20),
    "thin table, per row": partial(_gather, width=40, axis=0),
    "table, looked up first": _gather_first,
    "tied table": _tied,
    "QLinearMatMul": _linear_matmul,
    "QLinearConv": _linear_conv,
    "QLinearConv, in groups": partial(_linear_conv, filters=(128, 32, 3, 3), group=8),
    "QGemm": _linear_gemm,
    "MatMulInteger": partial(_integer, op="MatMulInteger", shape=(2, 7, 255), weights=(255, COLUMNS)),
    "ConvInteger": partial(_integer, op="ConvInteger", shape=(1, 65, 11), weights=(64, 65, 5)),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _matmul_to_float,
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "4 bits": partial(_four_bits, block=32),
    "4 bits, in blocks of 16": partial(_four_bits, block=16),
    "4 bits, with float zeros": partial(_four_bits, block=32, float_zeros=True),
    **{
        f"{bits} bits, in blocks of 16 with zeros": partial(
            _four_bits, block=16, bits=bits, packed_zeros=True
        )
        for bits in (2, 4, 8)
    },
    "cast and scaled": _cast_and_scaled,
    "float16 MatMul": _widened_layers,
    "float16 table": lambda g: g("Gather", _widened(g, COLUMNS, DEPTH), _indices(g)),
    "float32": lambda g: g("MatMul", _rows(g), g("Transpose", g.floats(COLUMNS, DEPTH))),
    "small": partial(_matmul, shape=(DEPTH, 16), axis=1),
}


def narrow_model(kind):
    """Returns a model and its feeds."""
    g = Writer()
    return g.model(KINDS[kind](g)), {"x": g.x}


def fingerprint(split):
    weights = hashlib.sha256(b"".join(weight.tobytes() for weight in split.weights()))
    return f"{hashlib.sha256(split.skeleton).hexdigest()[:32]} {weights.hexdigest()[:32]}"


if __name__ == "__main__":
    from grt.model import Model

    print(
        json.dumps({kind: fingerprint(Model.load(narrow_model(kind)[0]).split()) for kind in KINDS}, indent=1)
    )
