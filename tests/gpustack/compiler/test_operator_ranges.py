"""Operators with a batch, a sequence or a space whose size varies, each split once and run at many sizes."""

import numpy as np
import pytest
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from grt.errors import InputError, SizeRefused
from support.engines import ENGINES
from support.layers import real
from support.networks import OnEngine, compiled
from support.ranges import RangedModel, Varying, ranged_node

SIZES = {"n": [1, 3], "t": [1, 2, 7]}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def reference(model, feeds):
    """For what onnxruntime lacks."""
    results = ReferenceEvaluator(model).run(None, feeds)
    return dict(zip((output.name for output in model.graph.output), results, strict=True))


def whole(*shape, below, dtype=np.int64):
    """Whole numbers that count up, and stay below a number or a dimension."""

    def fill(shape, sizes):
        return (np.arange(np.prod(shape)).reshape(shape) * 5 + 1) % sizes.get(below, below)

    return Varying(*shape, dtype=dtype, fill=fill)


def small(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 100, shape, dtype)


def recurrent(op, steps="t", direction="bidirectional", inputs=8, **attributes):
    count, width = 1 + (direction == "bidirectional"), GATES[op] * 5
    weights = [real(count, width, 2) / 2, real(count, width, 5) / 4, real(count, 2 * width) / 2]
    lengths = Varying(
        "n", dtype=np.int32, fill=lambda shape, sizes: [sizes.get(steps, steps), 1, 0][: shape[0]]
    )
    given = [Varying(steps, "n", 2), *weights, lengths, Varying(count, "n", 5)]
    given += [Varying(count, "n", 5), real(count, 15)] if op == "LSTM" else []
    outputs = 2 + (op == "LSTM")
    return ranged_node(op, *given[:inputs], outputs=outputs, direction=direction, hidden_size=5, **attributes)


def with_functions(names, alphas, betas):
    return {"activations": names.split(), "activation_alpha": alphas, "activation_beta": betas}


@pytest.mark.parametrize(
    ("op", "options"),
    [
        *((op, {"inputs": inputs}) for op in GATES for inputs in (3, 8)),
        ("RNN", {"direction": "reverse", "activations": ["Relu"]}),
        ("RNN", with_functions("Affine ScaledTanh", [0.3, 0.4], [0.5, 0.6])),
        ("GRU", {"linear_before_reset": 1, "clip": 0.8}),
        ("GRU", {"linear_before_reset": 1, "inputs": 3, "direction": "forward"}),
        ("GRU", with_functions("HardSigmoid LeakyRelu Softsign Elu", [0.3, 0.4, 0.5], [0.6])),
        ("LSTM", {"input_forget": 1, "clip": 0.8}),
        (
            "LSTM",
            {"direction": "forward", **with_functions("Sigmoid Softplus ThresholdedRelu", [0.3], [1.0])},
        ),
    ],
)
def test_recurrent_layers(op, options):
    recurrent(op, **options).check(**SIZES)
    recurrent(op, steps=3, **options).check(n=[1, 3])


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_runs_a_recurrence(engine):
    recurrent("LSTM").check(engine=ENGINES[engine](), **SIZES)


def test_a_length_that_varies_is_not_unrolled():
    assert len(compiled(recurrent("LSTM").split(n=[1, 3], t=[1, 100_000])).jobs) < 30


@pytest.mark.parametrize("count", [1, 2])
def test_quantised_lstm(count):
    settings = [np.full(count, 0.01, np.float32), np.full(count, 50, np.uint8)]
    inputs = [Varying("t", "n", 2), small(count, 2, 20), small(count, 5, 20), real(count, 40), None]
    inputs += [Varying(count, "n", 5), None, None, *settings, *settings]
    direction = ["reverse", "bidirectional"][count - 1]
    model = ranged_node(
        "com.microsoft.DynamicQuantizeLSTM", *inputs, outputs=3, hidden_size=5, direction=direction
    )
    model.check(**SIZES)


def attention_with_past(mask, **attributes):
    new = [Varying("n", heads, "t", 4) for heads in (4, 2, 2)]
    past = [Varying("n", 2, "past", 4)] * 2
    return ranged_node("Attention", *new, mask, *past, outputs=3, **attributes)


def test_attention_over_a_cache_that_starts_empty():
    attention_with_past(None, opset=23, is_causal=1).check(judge=reference, past=[0, 1, 5], **SIZES)


def test_attention_with_a_mask_of_its_own_length():
    model = attention_with_past(Varying("n", 1, "t", "keys"), opset=23)
    running = OnEngine(model.split(past=[0, 5], keys=[1, 12], **SIZES))
    feeds = model.feeds(n=2, t=3, past=4, keys=7)
    np.testing.assert_allclose(running.run(feeds)["out0"], reference(model.model, feeds)["out0"], atol=1e-5)
    with pytest.raises(SizeRefused):
        running.run(model.feeds(n=2, t=3, past=4, keys=6))
    padded = attention_with_past(Varying("t", "keys"), opset=24)
    padded.check(judge=reference, n=[1, 2], t=[2, 3], past=[1, 4], keys=[1, 3])


SCALE, ZERO = np.float32(0.1), np.uint8(7)
TOKENS = Varying("n", "t", 8)
IMAGES = Varying("n", 4, "t", 3)
BYTES = Varying("n", 4, "t", 3, dtype=np.uint8)
GRID = Varying("n", 2, "t", 2)
VISIBLE = Varying("n", "t", dtype=np.int32, fill=lambda shape, _: np.arange(shape[1]) < 4)
LENGTHS = Varying("n", dtype=np.int32, fill=lambda _, sizes: max(sizes["t"] - 1, 1))
NORM = [real(8), real(8, seed=1)]
NODES = {
    "Attention": (["Attention", TOKENS, TOKENS, TOKENS], {"opset": 23, "q_num_heads": 2, "kv_num_heads": 2}),
    "RotaryEmbedding": (
        ["RotaryEmbedding", TOKENS, real(9, 2), real(9, 2, seed=1), whole("n", "t", below=9)],
        {"opset": 23, "num_heads": 2},
    ),
    "RotaryEmbedding of given angles": (
        ["RotaryEmbedding", Varying("n", 2, "t", 6), Varying("n", "t", 2), Varying("n", "t", 2)],
        {"opset": 23, "rotary_embedding_dim": 4, "interleaved": 1},
    ),
    "Einsum": (["Einsum", TOKENS, TOKENS, TOKENS], {"equation": "bid,bjd,bje->ibe"}),
    "Einsum of a diagonal": (["Einsum", Varying("n", "t", "t")], {"equation": "...ii->...i"}),
    "QuantizeLinear": (["QuantizeLinear", IMAGES, Varying("t"), Varying("t", dtype=np.uint8)], {"axis": 2}),
    "DynamicQuantizeLinear": (["DynamicQuantizeLinear", IMAGES], {"outputs": 3}),
    "MatMulInteger": (
        ["MatMulInteger", Varying("n", "t", dtype="u1"), Varying("t", 3, dtype="u1"), ZERO],
        {},
    ),
    "QLinearMatMul": (["QLinearMatMul", BYTES, SCALE, ZERO, small(3, 5), SCALE, ZERO, 1.3, ZERO], {}),
    "QLinearConv": (
        ["QLinearConv", BYTES, SCALE, ZERO, small(2, 4, 3, 3), SCALE, ZERO, 7.3, ZERO],
        {"pads": [1] * 4},
    ),
    "ConvInteger": (["ConvInteger", BYTES, small(2, 4, 1, 3), ZERO], {}),
    "GridSample": (["GridSample", IMAGES, GRID], {"mode": "cubic"}),
    "GridSample reflected": (["GridSample", IMAGES, GRID], {"padding_mode": "reflection"}),
    "GridSample at corners": (
        ["GridSample", IMAGES, GRID],
        {"padding_mode": "reflection", "align_corners": 1},
    ),
    "DFT": (["DFT", Varying("n", "t", 2)], {"inverse": 1}),
    "DFT of a fixed length": (["DFT", Varying("n", "t", 1), np.int64(4)], {"onesided": 1}),
    "GroupNormalization": (["GroupNormalization", IMAGES, real(4), real(4, seed=1)], {"num_groups": 2}),
    "PRelu": (["PRelu", IMAGES, Varying("t", 1)], {}),
    "Compress": (["Compress", IMAGES, np.array([True, False, True, True])], {"axis": 2}),
    "SkipLayerNormalization": (["com.microsoft.SkipLayerNormalization", TOKENS, TOKENS, *NORM], {}),
    **{
        f"EmbedLayerNormalization {name}": (
            [
                "com.microsoft.EmbedLayerNormalization",
                *(whole("n", "t", below=rows, dtype=np.int32) for rows in (9, 2)),
                *(real(rows, 8) for rows in (9, 7, 2)),
                *NORM,
                mask,
            ],
            {"outputs": 2},
        )
        for name, mask in {"with a mask": VISIBLE, "without": None}.items()
    },
    **{
        f"onnxruntime's Attention {name}": (
            ["com.microsoft.Attention", TOKENS, real(8, 24), real(24), mask],
            {"num_heads": 2, "unidirectional": int(mask is None)},
        )
        for name, mask in {"with a mask": VISIBLE, "with lengths": LENGTHS, "causal": None}.items()
    },
    "MultiHeadAttention": (
        ["com.microsoft.MultiHeadAttention", Varying("n", 3, 8), TOKENS, TOKENS, real(24), VISIBLE],
        {"num_heads": 2},
    ),
    "DynamicQuantizeMatMul": (["com.microsoft.DynamicQuantizeMatMul", TOKENS, small(8, 3), SCALE, ZERO], {}),
    "MatMulNBits": (
        ["com.microsoft.MatMulNBits", TOKENS, small(3, 1, 8), real(3)],
        {"K": 8, "N": 3, "block_size": 16},
    ),
}


@pytest.mark.parametrize("name", NODES)
def test_batch_and_length(name):
    inputs, attributes = NODES[name]
    ranged_node(*inputs, **attributes).check(**SIZES)


def test_short_time_fourier_transform():
    model = ranged_node("STFT", Varying("n", "t", 1), np.int64(3), real(8), np.int64(8))
    model.check(n=[1, 2], t=[8, 10, 11, 30])
    with pytest.raises(SizeRefused):
        OnEngine(model.split(n=[1, 2], t=[0, 30])).run(model.feeds(n=1, t=7))


@pytest.mark.parametrize("options", [{}, {"strides": [2, 1], "pads": [1, 0, 1, 0]}, {"dilations": [1, 2]}])
def test_columns_to_images_of_any_size(options):
    nodes = [
        make_node("Conv", ["x", "filters"], ["blocks"], **options),
        make_node("Reshape", ["blocks", "flat"], ["columns"]),
        make_node("Shape", ["x"], ["sides"], start=2),
        make_node("Col2Im", ["columns", "sides", "block"], ["y"], **options),
    ]
    tensors = {
        "x": Varying("n", 1, "h", "w"),
        "filters": real(12, 1, 3, 2),
        "flat": [0, 0, -1],
        "block": [3, 2],
    }
    RangedModel(nodes, tensors).check(n=[1, 2], h=[3, 4, 8], w=[3, 6])


def test_a_short_input_may_lose_a_phase_of_a_transposed_convolution():
    options = {"dilations": [2], "pads": [2, 2], "strides": [4]}
    ranged_node("ConvTranspose", Varying("n", 4, "t"), real(4, 2, 3), **options).check(**SIZES)


def test_a_size_that_can_only_fit_as_one_broadcasts():
    model = ranged_node("Add", Varying("n"), real(3))
    running, feeds = OnEngine(model.split(n=[0, 2])), model.feeds(n=1)
    np.testing.assert_array_equal(running.run(feeds)["out0"], feeds["in0"] + real(3))
    with pytest.raises(SizeRefused):
        running.run(model.feeds(n=2))


def test_a_sequence_of_parts_whose_sizes_vary():
    nodes = [
        make_node("Shape", ["x"], ["sizes"]),
        make_node("ReduceSum", ["sizes"], ["total"], keepdims=0),
        make_node("Range", ["zero", "total", "one"], ["numbers"]),
        make_node("SplitToSequence", ["numbers", "sizes"], ["parts"]),
        make_node("SequenceAt", ["parts", "one"], ["y"]),
    ]
    RangedModel(nodes, {"x": Varying("n", "t"), "zero": np.int64(0), "one": np.int64(1)}).check(**SIZES)


@pytest.mark.parametrize("engine", ENGINES)
def test_hardmax_of_rows_that_may_be_empty(engine):
    ranged_node("Hardmax", Varying(2, "t")).check(engine=ENGINES[engine](), t=[0, 1, 4])


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        (["Attention", *[Varying(1, 2, 3, "n")] * 3], {"opset": 23}),
        (["Conv", real(1, 1, 9), Varying(1, 1, "n")], {}),
        (["RNN", Varying(2, 1, 2), Varying(1, "n", 2), Varying(1, "n", "n")], {}),
        (["DFT", Varying(1, 4, "n")], {}),
    ],
)
def test_a_size_that_must_be_fixed_is_named(inputs, attributes):
    with pytest.raises(InputError, match="must be the same in every run; give the inputs fixed shapes"):
        ranged_node(*inputs, **attributes).split(n=[1, 4])
