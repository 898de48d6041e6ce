"""onnxruntime's own operators, against onnxruntime."""

import numpy as np
import pytest
from onnx import helper

from grt.errors import InputError
from grt.model import Model
from support.networks import assert_matches_oracle, oracle, run_on_engine
from support.single_nodes import single

RNG = np.random.default_rng(0)
SCALE, ZERO = np.float32(0.037), np.uint8(121)
RESULT = (np.float32(0.0213), np.uint8(97))


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def levels(*shape, dtype=np.uint8):
    return RNG.integers(0, 100, shape).astype(dtype)


def quantised(*shape):
    return RNG.integers(0, 256, shape, np.uint8), SCALE, ZERO


def scales(*shape):
    return RNG.uniform(0.001, 0.01, shape).astype(np.float32)


def contrib(op, *inputs, **options):
    opset = options.pop("opset", None)  # QLinearSoftmax has an attribute of that name
    model, feeds = single(op, *inputs, **{"domain": "com.microsoft"} | options)
    if opset:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    if "" in options.get("outputs", ()):
        named = [port for port in model.graph.output if port.name]
        model.graph.ClearField("output")
        model.graph.output.extend(named)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def case(op, *inputs, **options):
    return pytest.param(*contrib(op, *inputs, **options), id=op)


def lstm(directions, *columns):
    weights = [levels(directions, rows, 16, dtype=np.int8) - 50 for rows in (5, 4)]
    states = [real(directions, 2, 4) for _ in range(2)]
    settings = [scales(directions, *columns), np.zeros((directions, *columns), np.int8)]
    return real(6, 2, 5), *weights, real(directions, 32), None, *states, real(directions, 12), *settings * 2


TOKENS, MASK = levels(2, 5, dtype=np.int32), np.array([[1, 1, 1, 0, 0], [1] * 5], np.int32)
SELF = (real(2, 5, 8), real(8, 24), real(24))
EMBEDDINGS = (TOKENS, TOKENS % 2, real(100, 8), real(7, 8), real(2, 8), real(8), real(8))
SKIP_OUTPUTS, THREE = ("y", "", "", "sum"), ("y", "second", "third")

REAL_RESULTS = [
    case("FusedConv", real(1, 2, 5, 5), real(3, 2, 3, 3), real(3), real(1, 3, 3, 3), activation="Relu"),
    case("FusedConv", real(1, 2, 5), real(3, 2, 3), activation="Clip", activation_params=[-1.0, 2.0]),
    case("FusedConv", real(1, 2, 5), real(3, 2, 3), activation="HardSigmoid", activation_params=[0.1, 0.4]),
    case(
        "FusedGemm", real(2, 3), real(4, 3), real(4), transB=1, activation="LeakyRelu", activation_alpha=0.3
    ),
    case("FusedMatMul", real(2, 4, 3), real(5, 4), transA=1, transB=1, alpha=0.5),
    case("FusedMatMul", real(3, 2, 6, 4), real(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    case("Gelu", real(9)),
    case("BiasGelu", real(2, 9), real(9)),
    case("FastGelu", real(2, 9), real(9)),
    case("QuickGelu", real(9)),
    case("SimplifiedLayerNormalization", real(2, 3, 4), real(4), domain="", epsilon=0.1),
    case(
        "SkipLayerNormalization",
        real(2, 3, 4),
        real(2, 3, 4),
        real(4),
        real(4),
        real(4),
        outputs=SKIP_OUTPUTS,
    ),
    case("SkipSimplifiedLayerNormalization", real(2, 3, 4), real(2, 3, 4), real(4), real(4), epsilon=0.1),
    case("EmbedLayerNormalization", *EMBEDDINGS, MASK, outputs=THREE),
    case("EmbedLayerNormalization", *EMBEDDINGS, None, TOKENS % 7, outputs=THREE[:2]),
    case(
        "QEmbedLayerNormalization",
        *(TOKENS, TOKENS % 2, levels(100, 8), levels(7, 8), levels(2, 8), levels(8), levels(8), MASK),
        *scales(5),
        *levels(5),
        outputs=THREE[:2],
    ),
    case("Attention", *SELF, np.array([3, 5], np.int32), num_heads=2),
    case("Attention", *SELF, MASK, None, real(1, 2, 5, 5), num_heads=2, scale=0.1, mask_filter_value=-2.0),
    case("Attention", *SELF, levels(2, 5, 5, dtype=np.int32) % 2 | np.eye(5, dtype=np.int32), num_heads=4),
    case("Attention", *SELF, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
    case("Attention", *SELF, None, real(2, 2, 2, 3, 4), num_heads=2, unidirectional=1, outputs=THREE[:2]),
    case("QAttention", levels(2, 5, 8), levels(8, 24), real(24), SCALE, scales(24), MASK, ZERO, num_heads=2),
    case("MultiHeadAttention", real(2, 3, 8), real(2, 5, 8), real(2, 5, 4), real(20), MASK, num_heads=2),
    case(
        "MultiHeadAttention",
        *(real(2, 3, 8), real(2, 3, 8), real(2, 3, 8), None, MASK, None, real(2, 2, 2, 4), real(2, 2, 2, 4)),
        num_heads=2,
        unidirectional=1,
        outputs=THREE,
    ),
    case("DequantizeLinear", levels(2, 3, dtype=np.int16), scales(2), levels(2, dtype=np.int16), axis=0),
    case("QGemm", *quantised(3, 2), levels(4, 3), scales(4), levels(4), transA=1, transB=1, alpha=0.5),
    case("MatMulIntegerToFloat", levels(2, 3), levels(3, 4), SCALE, scales(4), ZERO, levels(4), real(4)),
    case("DynamicQuantizeMatMul", real(2, 2, 3), levels(3, 4), scales(4), levels(4), real(4)),
    case("MatMulNBits", real(2, 40), levels(3, 3, 8) * 2 + 1, scales(9), K=40, N=3, bits=4, block_size=16),
    case("MatMulNBits", real(2, 40), levels(3, 3, 8), scales(9), levels(6), K=40, N=3, bits=4, block_size=16),
    case(
        "MatMulNBits", real(2, 32), levels(3, 2, 16), scales(6), levels(6), K=32, N=3, bits=8, block_size=16
    ),
    case("DynamicQuantizeLSTM", *lstm(1), hidden_size=4, direction="reverse", outputs=THREE),
    case("DynamicQuantizeLSTM", *lstm(2, 16), hidden_size=4, direction="bidirectional", outputs=THREE),
]

QUANTISED_RESULTS = [
    case("QuantizeLinear", real(2, 9), SCALE, np.uint16(300)),
    case("QLinearAdd", *quantised(4, 9), *quantised(9), *RESULT),
    case("QLinearAdd", *(levels(9, dtype=np.int8), SCALE, np.int8(0)) * 2, np.float32(0.1)),
    case("QLinearMul", *quantised(4, 9), *quantised(4, 1), *RESULT),
    case("QLinearSigmoid", *quantised(30), *RESULT),
    case("QLinearLeakyRelu", *quantised(30), *RESULT, alpha=0.2),
    case("QLinearSoftmax", *quantised(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=13),
    case("QLinearSoftmax", *quantised(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=11),
    case("QLinearAveragePool", *quantised(1, 2, 5, 5), *RESULT, kernel_shape=[3, 2], pads=[1] * 4),
    case("QLinearGlobalAveragePool", *quantised(2, 3, 4, 5), *RESULT, channels_last=1),
    case("QLinearConcat", *RESULT, *quantised(2, 3), *quantised(2, 5), axis=1),
    case("QLinearWhere", real(9) > 0, *quantised(9), *quantised(9), *RESULT),
    case("QGemm", *quantised(2, 3), *quantised(3, 4), levels(4, dtype=np.int32) * 9, np.float32(0.3), ZERO),
]


@pytest.mark.parametrize(("model", "feeds"), REAL_RESULTS)
def test_real_results(model, feeds):
    assert_matches_oracle(model, feeds)


@pytest.mark.parametrize(("model", "feeds"), QUANTISED_RESULTS)
def test_quantised_results_are_within_one_level(model, feeds):
    have, want = run_on_engine(Model.load(model).split(), feeds)["y"], oracle(model, feeds)["y"]
    assert (have.dtype, have.shape) == (want.dtype, want.shape)
    assert np.abs(have.astype(int) - want).max() <= 1 < len(np.unique(want))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (contrib("Attention", *SELF, num_heads=2, do_rotary=1), "do_rotary=1 is not supported"),
        (contrib("Attention", *SELF, levels(4, dtype=np.int32), num_heads=2), r"mask of shape \[4\]"),
        (contrib("QLinearSigmoid", *quantised(3), *RESULT, odd=1), "through Sigmoid, where attribute 'odd'"),
        (contrib("SkipLayerNormalization", real(1, 2), real(1, 2), real(2), outputs=THREE), "output 1"),
        (contrib("QLinearAdd", *quantised(3)), "input 3 is missing"),
    ],
)
def test_what_is_not_implemented_is_refused(node, message):
    with pytest.raises(InputError, match=message):
        Model.load(node[0]).split()
