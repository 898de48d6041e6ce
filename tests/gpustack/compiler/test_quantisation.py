"""Quantised operators and whole quantised networks, against onnxruntime and exact arithmetic."""

import itertools

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from onnxruntime import quantization

from grt.errors import InputError
from grt.model import Model
from support.networks import assert_matches_oracle, graph_model, oracle, run_on_engine, small_network

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
RANDOMS = st.integers(0, 2**32).map(np.random.default_rng)
BYTES = ("uint8", "int8")
ONE, ZERO = np.float32(1), np.uint8(0)


def integers(rng, dtype, shape=()):
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def scales(rng, shape=()):
    return np.asarray(rng.uniform(0.01, 0.1, shape), np.float32)


def one_node(op, inputs, opset, attributes):
    """An input of None is left out."""
    names = ["" if array is None else f"in{position}" for position, array in enumerate(inputs)]
    feeds = {name: np.asarray(array) for name, array in zip(names, inputs, strict=True) if name}
    outputs = ["y", "scale", "zero"] if op == "DynamicQuantizeLinear" else ["y"]
    node = helper.make_node(op, names, outputs, **attributes)
    return graph_model([node], feeds, outputs, opset=opset), feeds


def run(op, *inputs, opset=21, **attributes):
    model, feeds = one_node(op, inputs, opset, attributes)
    return run_on_engine(Model.load(model).split(), feeds)["y"]


def check(op, *inputs, opset=21, **attributes):
    assert_matches_oracle(*one_node(op, inputs, opset, attributes), tolerance=0)


@SEEDED
@given(
    rng=RANDOMS,
    shape=st.lists(st.integers(2, 7), min_size=1, max_size=4),
    dtype=st.sampled_from([*BYTES, "int16", "uint16"]),
    granularity=st.sampled_from(["tensor", "axis", "block"]),
    block=st.integers(2, 9),
    symmetric=st.booleans(),
)
def test_both_directions_at_every_granularity(rng, shape, dtype, granularity, block, symmetric):
    axis = int(rng.integers(-len(shape), len(shape)))
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // block)
    setting_shape = {"tensor": (), "axis": (shape[axis],), "block": blocked}[granularity]
    attributes = {"axis": axis, "block_size": block if granularity == "block" and max(blocked) > 1 else 0}
    scale, zero = scales(rng, setting_shape), None if symmetric else integers(rng, dtype, setting_shape)
    x = rng.standard_normal(shape, np.float32) * np.iinfo(dtype).max / 30
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    check("QuantizeLinear", x, scale, zero, output_dtype=code, **attributes)
    check("DequantizeLinear", integers(rng, dtype, shape), scale, zero, **attributes)


@pytest.mark.parametrize("opset", [10, 13, 19, 23])
@pytest.mark.parametrize("zero", [None, np.uint8(127), np.int8(-3), np.int8([5])])
def test_ties_go_to_even_before_the_zero_point_is_added(zero, opset):
    x = np.float32([-np.inf, -1e30, -5, -3, -1, 1, 3, 5, 509, 511, 1e30, np.inf, np.nan])
    check("QuantizeLinear", x, np.full(np.shape(zero), 2, np.float32), zero, opset=opset)


@pytest.mark.parametrize("opset", [19, 21, 23])
def test_half_precision(opset):
    rng = np.random.default_rng(0)
    x, scale = rng.standard_normal(500).astype(np.float16), np.float16(0.013)
    check("QuantizeLinear", x, scale, np.int8(3), opset=opset)
    check("DequantizeLinear", integers(rng, "int8", 500), scale, np.int8(3), opset=opset)


def test_the_types_of_opset_23():
    x = np.float32([2049, 4097])
    assert run("QuantizeLinear", x, ONE, np.int16(0), opset=23).tolist() == [2049, 4097]
    halved = run("QuantizeLinear", x, ONE, np.int16(0), opset=23, precision=TensorProto.FLOAT16)
    assert halved.tolist() == [2048, 4096]
    y = run("DequantizeLinear", np.int16([2049]), ONE, opset=23, output_dtype=TensorProto.FLOAT16)
    np.testing.assert_array_equal(y, np.float16([2048]), strict=True)


def test_biases_of_32_bits():
    rng = np.random.default_rng(0)
    check("DequantizeLinear", integers(rng, "int32", 6), scales(rng, 6), np.zeros(6, np.int32), axis=0)
    assert run("QuantizeLinear", np.int32([5, 7, -9, 2**30]), np.float32(2), opset=10).tolist() == [
        2,
        4,
        0,
        255,
    ]


@pytest.mark.parametrize("shape", [(), (1,), (3, 4, 50)])
@pytest.mark.parametrize(("low", "high"), [(-1, 3), (2, 9), (-9, -2), (0, 0), (-1e-30, 1e-30), (-1e30, 1e30)])
def test_dynamic_quantisation(shape, low, high):
    check("DynamicQuantizeLinear", np.float32(np.random.default_rng(0).uniform(low, high, shape)), opset=11)


@pytest.mark.parametrize("depth", [0, 1, 258, 259, 1000, 4128, 4129, 40_000])
@pytest.mark.parametrize("zero", [0, 255])
def test_products_are_exact_with_the_largest_terms(depth, zero):
    """Single precision would round these sums, and the deepest overflows 32 bits."""
    rng = np.random.default_rng(0)
    a, b = (255 - (rng.random(shape) < 0.01).astype(np.uint8) for shape in ((5, depth), (depth, 6)))
    want = ((a.astype(np.int64) @ b) * (-1 if zero else 1)).astype(np.int32)
    a = 255 - a if zero else a
    np.testing.assert_array_equal(run("MatMulInteger", a, b, np.uint8(zero)), want, strict=True)
    if depth:
        have = run("ConvInteger", a[..., None], b.T[..., None], np.uint8(zero))
        np.testing.assert_array_equal(have[..., 0], want, strict=True)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, BYTES)))
@pytest.mark.parametrize(
    ("a_shape", "rows", "b_shape", "columns"),
    [
        ((3, 300), (3,), (300, 3), (3,)),
        ((2, 3, 300), (2, 3, 1), (2, 300, 4), (2, 1, 4)),
        ((2, 1, 3, 5), (1,), (4, 5, 6), (6,)),
        ((300,), (), (2, 300, 4), (2, 1, 4)),
        ((2, 3, 300), (2, 3, 1), (300,), ()),
        ((5,), (), (5,), ()),
    ],
)
def test_settings_by_row_and_by_column(left, right, a_shape, rows, b_shape, columns):
    rng = np.random.default_rng(0)
    a, a_zero, a_scale = integers(rng, left, a_shape), integers(rng, left, rows), scales(rng, rows)
    b, b_zero, b_scale = integers(rng, right, b_shape), integers(rng, right, columns), scales(rng, columns)
    upright = (-1, 1) if len(rows) == 1 else rows
    a_steps, b_steps = a.astype(np.int32) - a_zero.reshape(upright), b.astype(np.int32) - b_zero
    np.testing.assert_array_equal(run("MatMulInteger", a, b, a_zero, b_zero), a_steps @ b_steps, strict=True)

    real = (a_steps * a_scale.reshape(upright)) @ (b_steps * b_scale)
    y_scale = np.float32(np.abs(real).max() / 100)
    y = run("QLinearMatMul", a, a_scale, a_zero, b, b_scale, b_zero, y_scale, np.int8(-7))
    np.testing.assert_allclose(y, real / y_scale - 7, rtol=0, atol=0.501)


@pytest.mark.parametrize("columns", [(), (9,)])
def test_a_quantised_product_rounds_as_onnxruntime_does(columns):
    rng = np.random.default_rng(0)
    a = integers(rng, "uint8", (2, 30, 300)), scales(rng), np.uint8(120)
    b = integers(rng, "uint8", (300, 9)), scales(rng, columns), np.full(columns, 131, np.uint8)
    check("QLinearMatMul", *a, *b, np.float32(3), np.uint8(100), opset=10)


@SEEDED
@given(
    rng=RANDOMS,
    rank=st.integers(1, 3),
    groups=st.integers(1, 3),
    channels=st.sampled_from([1, 2, 40]),
    by_channel=st.booleans(),
    biased=st.booleans(),
)
def test_convolutions(rng, rank, groups, channels, by_channel, biased):
    def draw(least, most, count=rank):
        return rng.integers(least, most + 1, count).tolist()

    window = {"group": groups, "strides": draw(1, 2), "dilations": draw(1, 2), "pads": draw(0, 2, 2 * rank)}
    x = integers(rng, "uint8", (2, groups * channels, *draw(5, 7)))
    filters = integers(rng, "uint8", (2 * groups, channels, *draw(1, 3)))
    x_zero, filter_zero, y_zero = (integers(rng, "uint8") for _ in range(3))
    check("ConvInteger", x, filters, x_zero if biased else None, filter_zero, opset=10, **window)

    setting_shape = (2 * groups,) if by_channel else ()
    bias = rng.integers(-9999, 9999, 2 * groups, np.int32) if biased else None
    inputs = x, scales(rng), x_zero, filters, scales(rng, setting_shape), np.full(setting_shape, filter_zero)
    check("QLinearConv", *inputs, np.float32(channels / 2), y_zero, bias, opset=10, **window)


def test_filters_may_each_have_a_zero_point():
    rng = np.random.default_rng(0)
    x, filters, zero = (integers(rng, "int8", shape) for shape in ((1, 2, 3), (4, 2, 3), (4,)))
    want = ((filters.astype(np.int32) - zero[:, None, None]) * x).sum((1, 2))
    np.testing.assert_array_equal(run("ConvInteger", x, filters, None, zero).ravel(), want)


MATRIX = np.zeros((4, 6), np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("DequantizeLinear", [MATRIX, np.ones(4, np.float32)], {}, r"\[4\] does not fit .* on axis 1"),
        ("DequantizeLinear", [MATRIX, np.ones((4, 2), np.float32)], {"block_size": 2}, "in blocks of 2"),
        ("DequantizeLinear", [MATRIX, ONE], {"block_size": -1}, "must not be negative"),
        ("DequantizeLinear", [MATRIX, ONE, np.int8(0)], {}, "input 2 is int8"),
        ("QuantizeLinear", [ONE, ONE, ZERO], {"output_dtype": TensorProto.INT8}, "input 2 is uint8"),
        ("QuantizeLinear", [ONE, ONE], {"output_dtype": TensorProto.INT4}, "type 22 is not supported"),
        ("MatMulInteger", [MATRIX, MATRIX], {}, "cannot be multiplied"),
        ("MatMulInteger", [MATRIX, MATRIX.T, MATRIX], {}, "by row"),
        ("ConvInteger", [MATRIX[None], MATRIX[None], MATRIX[0]], {}, "should be one number"),
    ],
)
def test_refusal_names_the_cause(op, inputs, attributes, cause):
    with pytest.raises(InputError, match=cause):
        run(op, *inputs, **attributes)


def image(seed):
    return {"x": np.random.default_rng(seed).standard_normal((1, 3, 16, 16), np.float32)}


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self._images = map(image, range(1, 5))

    def get_next(self):
        return next(self._images, None)


@pytest.fixture
def quantise(tmp_path):
    def quantised(quantiser, *arguments, **options):
        onnx.save(small_network(0), tmp_path / "float.onnx")
        # With 7-bit weights onnxruntime's own products cannot saturate, as they do on some processors.
        quantiser(tmp_path / "float.onnx", tmp_path / "int.onnx", *arguments, reduce_range=True, **options)
        return onnx.load(tmp_path / "int.onnx")

    return quantised


def operators(model):
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [quantization.QuantType.QUInt8, quantization.QuantType.QInt8])
def test_a_qdq_network(quantise, per_channel, activations):
    model = quantise(
        quantization.quantize_static, Calibration(), per_channel=per_channel, activation_type=activations
    )
    assert {"QuantizeLinear", "DequantizeLinear", "Conv"} <= operators(model)
    # A sum that falls on a tie may round either way, which moves an output by one step in 255.
    assert_matches_oracle(model, image(0), tolerance=0.01)


def with_integer_operators(quantise, **options):
    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    return quantise(quantization.quantize_static, Calibration(), form, activation_type=unsigned, **options)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_network_of_integer_operators(quantise, per_channel):
    standard = ["Conv", "MatMul", "Relu", "MaxPool"]
    model = with_integer_operators(quantise, per_channel=per_channel, op_types_to_quantize=standard)
    assert "QLinearConv" in operators(model)
    assert_matches_oracle(model, image(0))


def test_a_dynamically_quantised_network(quantise):
    model = quantise(quantization.quantize_dynamic, weight_type=quantization.QuantType.QUInt8)
    assert {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"} <= operators(model)
    assert_matches_oracle(model, image(0), tolerance=1e-3)


def test_quantised_minilm_gives_onnxruntimes_embeddings():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [17]])).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    def embeddings(outputs):
        pooled = (outputs["last_hidden_state"] * mask[..., None]).sum(1)
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    split = Model.load(path).split(shapes=dict.fromkeys(feeds, ids.shape))
    cosines = embeddings(run_on_engine(split, feeds)) @ embeddings(oracle(path, feeds)).T
    assert cosines.diagonal().min() >= 0.99
    assert cosines[0, 1] < 0.9
