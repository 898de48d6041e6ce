"""Arithmetic, logic, casts and activations, element by element against onnxruntime."""

import itertools
import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from gpustack.compiler.dtypes import BY_ONNX_CODE, FLOATS, INTEGERS
from grt.errors import InputError
from grt.model import Model
from support.networks import compiled, graph_model, oracle, run_on_engine

MAGNITUDES = np.array([0, 1e-20, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 7, 20, 100, 1e4, 1e30, np.inf])
EDGES = np.concatenate([-MAGNITUDES, MAGNITUDES, [np.nan]]).astype(np.float32)


def one_node(op, inputs, opset, attributes):
    feeds = {f"in{position}": np.asarray(array) for position, array in enumerate(inputs)}
    return graph_model([helper.make_node(op, list(feeds), ["y"], **attributes)], feeds, opset=opset), feeds


def run(op, *inputs, opset=22, **attributes):
    model, feeds = one_node(op, inputs, opset, attributes)
    return run_on_engine(Model.load(model).split(), feeds)["y"]


def check(op, *inputs, opset=22, **attributes):
    """Each element to its own precision: the largest must not excuse an error in the others."""
    have = run(op, *inputs, opset=opset, **attributes)
    want = oracle(*one_node(op, inputs, opset, attributes))["y"]
    if want.dtype.kind == "f":
        slack = 2e-3 if want.dtype == np.float16 else 1e-6
        np.testing.assert_allclose(have, want, rtol=2 * slack, atol=slack, strict=True)
    else:
        np.testing.assert_array_equal(have, want, strict=True)


def extremes(dtype):
    limits = np.iinfo(dtype)
    numbers = (limits.min, limits.min + 1, -7, -2, -1, 0, 1, 2, 7, limits.max - 1, limits.max)
    return np.array(sorted({number for number in numbers if number >= limits.min}), dtype)


UNARY = {
    9: "Abs Neg Sign Reciprocal Exp Log Sqrt Erf Floor Ceil Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh "
    "Acosh Atanh IsNaN Relu Sigmoid HardSigmoid LeakyRelu Elu Selu Softplus Softsign Shrink",
    12: "IsInf ThresholdedRelu Round Celu",
    20: "HardSwish Mish Gelu",
    24: "Swish",
}


@pytest.mark.parametrize(("op", "opset"), [(op, opset) for opset, ops in UNARY.items() for op in ops.split()])
def test_one_input_from_tiny_to_infinite(op, opset):
    check(op, EDGES, opset=opset)
    assert run(op, EDGES[:0], opset=opset).shape == (0,)
    assert run(op, EDGES[3], opset=opset).shape == ()


@pytest.mark.parametrize("op", ["Sigmoid", "Softplus", "Mish", "Gelu", "Selu", "Softsign", "HardSwish"])
def test_half_precision_is_rounded_once(op):
    x = np.linspace(-30, 30, 1001).astype(np.float16)
    want = run(op, x.astype(np.float32)).astype(np.float16)
    np.testing.assert_allclose(run(op, x), want, rtol=0, atol=3e-7, strict=True)  # engines' erfs differ


@pytest.mark.parametrize("alpha", [-0.5, 0.25, 1.0, 3.0])
@pytest.mark.parametrize(
    "op", ["LeakyRelu", "Elu", "Selu", "Celu", "HardSigmoid", "ThresholdedRelu", "Swish"]
)
def test_activation_takes_alpha(op, alpha):
    check(op, EDGES[np.abs(EDGES) < 10], opset=24, alpha=alpha)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("LeakyRelu", {"alpha": 0.0}),
        ("Selu", {"gamma": 2.0}),
        ("HardSigmoid", {"beta": -0.25}),
        ("Shrink", {"bias": 1.5, "lambd": 2.5}),
        ("Shrink", {"bias": -1.0, "lambd": -1.0}),
        ("Gelu", {"approximate": "tanh"}),
        ("IsInf", {"detect_negative": 0}),
        ("IsInf", {"detect_positive": 0}),
        ("IsInf", {"detect_negative": 0, "detect_positive": 0}),
    ],
)
def test_other_attributes(op, attributes):
    check(op, EDGES, **attributes)


@pytest.mark.parametrize(
    ("op", "exact"), [("Erf", math.erf), ("Expm1", math.expm1), ("Log1p", math.log1p), ("Asinh", math.asinh)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_results_keep_their_precision(op, exact, dtype):
    x = np.concatenate([np.geomspace(1e-30, 1, 300), np.linspace(-0.99, 8, 5000)]).astype(dtype)
    want = [exact(number) for number in x.tolist()]
    np.testing.assert_allclose(run(op, x, opset=29), want, rtol=5 * np.finfo(dtype).eps)


def test_erf_stays_at_one():
    x = np.geomspace(4.5, 3e38, 20_000).astype(np.float32)
    assert (run("Erf", x) == 1).all()


@pytest.mark.parametrize(
    ("op", "activation", "attributes"),
    [("SwiGLU", "Swish", {"alpha": 0.5}), ("GeGLU", "Gelu", {}), ("GeGLU", "Gelu", {"approximate": "tanh"})],
)
def test_a_gate_multiplies_its_activation(op, activation, attributes):
    gate, linear = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    want = oracle(*one_node(activation, [gate], 24, attributes))["y"] * linear
    np.testing.assert_allclose(run(op, gate, linear, opset=29, **attributes), want, atol=1e-6)


COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


@pytest.mark.parametrize("op", [*COMPARISONS, "Max", "Min", "Sum", "Mean", "Pow"])
def test_every_pair_of_edges(op):
    check(op, EDGES[:, None], EDGES, opset=13)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, -1])
def test_one_exponent_for_all(exponent):
    check("Pow", EDGES[-np.inf < EDGES], np.float32(exponent))


def test_a_half_precision_base_does_not_round_its_exponent():
    assert run("Pow", np.float16(-1), np.int64(2049)) == -1


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("op", [*COMPARISONS, "BitwiseAnd", "BitwiseOr", "BitwiseXor"])
def test_every_pair_of_integers(op, dtype):
    check(op, extremes(dtype)[:, None], extremes(dtype))


@pytest.mark.parametrize("dtype", sorted(INTEGERS))
def test_one_integer_input(dtype):
    for op in ("Abs", "Sign", "BitwiseNot"):
        check(op, extremes(dtype))
    check("Shrink", np.arange(9, dtype=dtype), bias=1.5, lambd=2.5)


@pytest.mark.parametrize("dtype", sorted(INTEGERS))
def test_integer_arithmetic_is_exact_at_the_extremes(dtype):
    def remainder(a, b):
        return (abs(a) % abs(b)) * (-1 if a < 0 else 1)

    numbers, bits = extremes(dtype), np.iinfo(dtype).bits
    divisors, counts = numbers[numbers != 0], np.array([0, 1, bits - 1, bits, 100, -1]).astype(dtype)
    for op, attributes, others, exact in (
        ("Max", {}, numbers, max),
        ("Min", {}, numbers, min),
        ("Mod", {}, divisors, lambda a, b: a % b),
        ("Mod", {"fmod": 1}, divisors, remainder),
        ("Div", {}, divisors, lambda a, b: (a - remainder(a, b)) // b),
        ("BitShift", {"direction": "LEFT"}, counts, lambda a, b: a << b if 0 <= b < bits else 0),
        ("BitShift", {"direction": "RIGHT"}, counts, lambda a, b: a >> (b if 0 <= b < bits else bits)),
    ):
        want = [[exact(a, b) % 2**64 for b in others.tolist()] for a in numbers.tolist()]
        have = run(op, numbers[:, None], others, opset=28, **attributes)
        np.testing.assert_array_equal(have, np.array(want, np.uint64).astype(dtype), op, strict=True)


@pytest.mark.parametrize("fmod", [0, 1])
def test_a_remainder_by_zero_does_not_fault(fmod):
    assert run("Mod", np.array([0, 5]), np.array([0, 0]), fmod=fmod).tolist() == [0, 0]


def test_float_remainders_take_the_right_sign():
    check("Mod", EDGES[:, None], EDGES, opset=10, fmod=1)
    floored = run("Mod", np.float32([5.5, -5.5, 0, 1]), np.float32([-2, 2, -2, -np.inf]), opset=28)
    assert floored.tobytes() == np.float32([-0.5, 0.5, -0.0, -np.inf]).tobytes()


@pytest.mark.parametrize("op", ["And", "Or", "Xor", "Equal"])
def test_truth_tables(op):
    check(op, [[False], [True]], [False, True], opset=9)
    check("Not", [False, True], opset=9)


@pytest.mark.parametrize("count", [1, 3, 150])
@pytest.mark.parametrize("op", ["Max", "Min", "Sum", "Mean"])
def test_any_number_of_inputs(op, count):
    rng, shapes = np.random.default_rng(0), itertools.cycle([(3, 1), (), (2, 1, 4)])
    check(op, *(rng.random(next(shapes), np.float32) for _ in range(count)), opset=9)


def test_where_broadcasts_all_three_and_ignores_what_it_does_not_choose():
    check("Where", [[[True]], [[False]]], EDGES[:, None], EDGES, opset=9)
    check("Where", [True, False], 2**62 + 1, [[3], [4]])


@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 1), (2, 3, 4)])
def test_prelu_broadcasts_its_slope(shape):
    rng = np.random.default_rng(0)
    check(
        "PRelu", rng.standard_normal((2, 3, 4), np.float32), rng.standard_normal(shape, np.float32), opset=9
    )


# onnxruntime takes and gives no arrays of bfloat16.
NUMPY_TYPES = {code: dtype for code, dtype in BY_ONNX_CODE.items() if dtype != "bfloat16"}


@pytest.mark.parametrize(("code", "dtype"), NUMPY_TYPES.items())
def test_casts_through_bfloat16(code, dtype):
    feeds = {
        "x": np.array([0, 0.4, 1, 2.5, 99.9, *([257, 259, 1001] if "8" not in dtype else [])]).astype(dtype)
    }
    nodes = [
        helper.make_node("Cast", ["x"], ["narrow"], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", ["narrow"], ["y"], to=code),
    ]
    model = graph_model(nodes, feeds)
    have = run_on_engine(Model.load(model).split(), feeds)["y"]
    np.testing.assert_array_equal(have, oracle(model, feeds)["y"], strict=True)


@pytest.mark.parametrize("source", sorted(NUMPY_TYPES.values()))
def test_casts_between_all_types(source):
    x = extremes(source) if source in INTEGERS else np.array([0, 0.4, 1, 2.5, 99.9]).astype(source)
    for code, dtype in NUMPY_TYPES.items():
        values = EDGES.astype(float).clip(-6e4, np.inf) if source in FLOATS and dtype not in INTEGERS else x
        with np.errstate(over="ignore"):
            check("Cast", values.astype(source), opset=13, to=code)
        check("CastLike", x, np.zeros((2, 0), dtype), opset=15)


def test_bitcast_keeps_bits_within_a_fused_job():
    feeds = {"x": EDGES}
    nodes = [
        helper.make_node("Neg", ["x"], ["a"]),
        helper.make_node("BitCast", ["a"], ["b"], to=TensorProto.UINT32),
        helper.make_node("BitwiseNot", ["b"], ["y"]),
    ]
    split = Model.load(graph_model(nodes, feeds, opset=26)).split()
    assert len(compiled(split).jobs) == 1
    np.testing.assert_array_equal(run_on_engine(split, feeds)["y"], ~(-EDGES).view(np.uint32), strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "cause"),
    [
        ("BitCast", [EDGES], {"to": TensorProto.INT64}, "differ in width"),
        ("BitShift", [1, 1], {}, "LEFT or RIGHT"),
        ("Cast", [EDGES], {"to": TensorProto.FLOAT8E5M2}, "type 19 is not supported"),
        ("Gelu", [EDGES], {"approximate": "fast"}, "only none, tanh"),
        ("Less", [EDGES, 1], {}, "different types"),
        ("Max", [EDGES, np.float16(1)], {}, "different types"),
        ("PRelu", [EDGES, EDGES[:, None]], {}, "does not fit"),
        ("Sigmoid", [EDGES], {"alpha": 2.0}, "'alpha' is not supported"),
        ("SwiGLU", [EDGES, EDGES[:1]], {}, "differ in shape"),
        ("Where", [1, EDGES, EDGES], {}, "input 0 is int64"),
    ],
)
def test_refusal_names_the_cause(op, inputs, attributes, cause):
    with pytest.raises(InputError, match=cause):
        run(op, *inputs, opset=29, **attributes)


def test_an_integer_power_never_faults_on_its_data():
    base, least = np.int32([1, -1, 2, -1, 3]), np.iinfo(np.int32).min
    assert run("Pow", base, np.int32([least, least, least, -3, 4])).tolist() == [1, 1, 0, -1, 81]
    assert run("Pow", np.int32([-1, 1]), np.int64([2**31 + 1, 2**31])).tolist() == [-1, 1]
