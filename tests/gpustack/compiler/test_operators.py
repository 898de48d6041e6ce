"""Each operator, with its attributes and opsets, against onnxruntime."""

import itertools
import re

import numpy as np
import pytest
from onnx import TensorProto, helper

from gpustack.compiler.operators import OPERATORS
from grt.model import Model
from support.networks import assert_matches_oracle, graph_model, run_on_engine
from support.paths import ROOT

RNG = np.random.default_rng(0)
CASES = []


def real(*shape, dtype=np.float32):
    return np.asarray(RNG.standard_normal(shape)).astype(dtype)


def positive(*shape):
    return np.asarray(np.abs(real(*shape)) + np.float32(0.1))


def case(op, *inputs, opsets=(17,), outputs=("y",), **attributes):
    """An array is fed as an input, a list is stored in the model, and None is left out."""
    for opset in opsets:
        name = f"{op}-{opset}-{len(CASES)}"
        CASES.append(pytest.param(op, inputs, opset, outputs, attributes, id=name))


for op in ("Add", "Sub", "Mul", "Div"):
    case(op, real(2, 1, 4), positive(3, 1), opsets=(9, 14))
    case(op, real(), positive())
    case(op, real(0, 3), positive(3))
    case(op, real(5, dtype=np.float16), positive(5).astype(np.float16))
    for dtype in (np.int32, np.int64):
        case(op, np.array([7, -7, 7, -7, 0], dtype), np.array([2, 2, -2, -2, 3], dtype))
case("Add", np.array([200, 3], np.uint8), np.array([100, 4], np.uint8))
case("Pow", positive(2, 3), real(3), opsets=(9, 15))
case("Pow", real(4), np.array([0, 1, 2, 3]))
case("Pow", np.array([2, -3, 1, -1, 5]), np.array([3, 3, -2, -3, -1]))
case("Pow", np.array([4, 9], np.int32), np.array([0.5, 2], np.float32))
for op in ("Relu", "Tanh", "Erf", "Identity"):
    case(op, 3 * real(4, 50), opsets=(9, 21))
case("Relu", np.array([-3, 4], np.int32))
case("Sqrt", real(9))
case("Tanh", real(9, dtype=np.float64))

EXTREMES = np.array([-np.inf, -2, 0.25, 2, np.inf], np.float32)
case("Clip", EXTREMES, opsets=(9,), min=-1.0, max=0.5)
case("Clip", EXTREMES, opsets=(10,), max=0.5)
case("Clip", EXTREMES, real() - 1, positive(), opsets=(11, 13))
case("Clip", EXTREMES, None, positive(), opsets=(11,))
case("Clip", EXTREMES, np.array(1, np.float32), np.array(-1, np.float32))
case("Clip", np.array([-100, 5, 100], np.int8), np.array(-3, np.int8))

for source, to in itertools.product((np.float32, np.int64, np.bool_), ("FLOAT16", "INT32", "BOOL", "DOUBLE")):
    case("Cast", np.array([-2.7, 0, 0.4, 300.5]).astype(source), opsets=(9,), to=getattr(TensorProto, to))
case("Cast", np.array([300, -1]), opsets=(19,), to=TensorProto.UINT8, saturate=1)

case("Dropout", real(3, 2), opsets=(9, 10), ratio=0.3)
case("Dropout", real(3, 2), np.array(0.3, np.float32), opsets=(12, 22), outputs=("y", "mask"), seed=4)

case("Shape", real(2, 0, 4), opsets=(9, 21))
case("Shape", real())
for start, end in ((1, 3), (-2, 9), (-9, -1), (2, 1)):
    case("Shape", real(2, 3, 4), start=start, end=end)
for shape in ([4, 6], [-1], [0, -1, 2], [1, 24, 1]):
    case("Reshape", real(2, 3, 4), shape, opsets=(9, 21))
case("Reshape", real(0, 3), [3, 0], allowzero=1)
case("Reshape", real(1, 1), [])
for axis in (0, 1, 3, -1):
    case("Flatten", real(2, 3, 4), axis=axis)
case("Squeeze", real(1, 3, 1), opsets=(9, 13))
case("Squeeze", real(1, 3, 1), opsets=(11,), axes=[-1])
case("Squeeze", real(1, 3, 1), [0])
case("Squeeze", real(1, 3, 1), [])
case("Unsqueeze", real(2, 3), opsets=(9, 11), axes=[3, 0])
case("Unsqueeze", real(2, 3), [-1, 1])
case("Transpose", real(2, 3, 4), opsets=(9, 21))
case("Transpose", real(2, 3, 4), perm=[1, 2, 0])

case("Concat", real(2, 3), real(2, 0), real(2, 1), opsets=(9, 13), axis=1)
case("Concat", real(2, 3), axis=-2)
case("Gather", real(4, 3), np.array([[3, -4], [0, -1]]), opsets=(11, 13))
case("Gather", real(2, 4, 3), np.array(2, np.int32), axis=-2)
case("Gather", real(2, 4), np.zeros(0, np.int64), axis=1)
case("Gather", np.array([True, False]), np.array([1, 1, 0]))
case("Slice", real(5, 6), opsets=(9,), starts=[1, -4], ends=[99, -1])
case("Slice", real(5, 6), opsets=(9,), starts=[2], ends=[4], axes=[1])
case("Slice", real(5, 6), [1], [3], opsets=(10,))
for start, end, step in itertools.product((-99, -2, 1, 99), (-(2**63), -1, 3, 99), (2, -1, 2**62)):
    case("Slice", real(2, 6), [start], [end], [-1], [step])

for a, b in (((3, 4), (4, 5)), ((4,), (4,)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((2, 1, 3, 4), (5, 4, 2))):
    case("MatMul", real(*a), real(*b), opsets=(9, 13))
case("MatMul", real(3, 0), real(0, 2))
case("MatMul", np.arange(6).reshape(2, 3), np.arange(6).reshape(3, 2))
for bias in ((), (5,), (3, 1), (3, 5)):
    case("Gemm", real(3, 4), real(4, 5), real(*bias), opsets=(9, 13), alpha=0.5, beta=-2.0)
case("Gemm", real(4, 3), real(5, 4), opsets=(11,), transA=1, transB=1)
case("Gemm", real(3, 4), real(4, 1), np.full(1, np.nan, np.float32), beta=0.0)

for axis in (0, 1, -1):
    case("Softmax", 40 * real(2, 3, 4), opsets=(11, 13), axis=axis)
case("Softmax", real(2, 3, 4), opsets=(9, 12, 13))
case("Softmax", real(2, 300, dtype=np.float16))
for keep in (0, 1):
    case("ReduceMean", real(2, 3, 4), opsets=(11, 17), axes=[0, -1], keepdims=keep)
    case("ReduceMean", real(2, 3, 4), [1], opsets=(18,), keepdims=keep)
    case("ReduceMean", real(2, 3, 4), opsets=(9, 18), keepdims=keep)
    case("ReduceMean", real(2, 3), [], opsets=(18,), noop_with_empty_axes=keep)
case("ReduceMean", np.array([[1, 2], [-1, -2]], np.int32), axes=[1])
case("GlobalAveragePool", real(2, 3, 5))
case("GlobalAveragePool", real(2, 3, 4, 5), opsets=(9, 22))

for shape in ((2, 3), (2, 3, 4, 5)):
    statistics = real(3), real(3), real(3), positive(3)
    case("BatchNormalization", real(*shape), *statistics, opsets=(9, 15), epsilon=0.1, momentum=0.5)
case("LRN", 5 * real(2, 7, 3, 3), opsets=(9, 13), size=3, alpha=0.2, beta=0.6, bias=2.0)
case("LRN", 50 * real(1, 2, 3, 3), size=5)

case("Conv", real(2, 3, 9), real(4, 3, 3), real(4), opsets=(9, 22), strides=[2], pads=[2, 0])
case("Conv", real(1, 4, 7, 8), real(6, 2, 3, 2), group=2, dilations=[2, 3], pads=[1, 0, 2, 3])
case("Conv", real(2, 4, 7, 8), real(8, 1, 3, 3), real(8), group=4, strides=[2, 1], pads=[1] * 4)
case("Conv", real(1, 2, 4, 5, 6), real(3, 2, 2, 3, 1), kernel_shape=[2, 3, 1], strides=[1, 2, 3])
case("Conv", real(1, 2, 3, 3), real(2, 2, 1, 1), pads=[2] * 4)
case("Conv", real(1, 64, 70, 70), real(2, 64, 3, 3))
case("Conv", real(0, 2, 3, 3), real(2, 2, 1, 1))
case("Conv", *(real(*shape, dtype=np.float16) for shape in ((1, 3, 5, 5), (2, 3, 3, 3), (2,))))
for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
    case("Conv", real(1, 2, 7, 8), real(3, 2, 4, 3), auto_pad=padding, strides=[2, 2])
    for op in ("MaxPool", "AveragePool"):
        case(op, real(1, 2, 7, 8), opsets=(9, 19), kernel_shape=[4, 3], auto_pad=padding, strides=[2, 2])
for ceil, pads, dilations in itertools.product((0, 1), ([0] * 4, [1, 0, 2, 1]), ([1, 1], [2, 3])):
    window = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": pads, "ceil_mode": ceil}
    case("MaxPool", real(2, 2, 8, 9) - 3, opsets=(10, 22), dilations=dilations, **window)
    for count in (0, 1):
        case(
            "AveragePool",
            real(2, 2, 8, 9),
            opsets=(19,),
            dilations=dilations,
            count_include_pad=count,
            **window,
        )
case("MaxPool", RNG.integers(-128, 0, (1, 2, 6), np.int8), kernel_shape=[3], pads=[1, 1])
case("AveragePool", real(1, 2, 4, 5, 6), opsets=(11,), kernel_shape=[2, 3, 3], pads=[1] * 6)


@pytest.mark.parametrize(("op", "inputs", "opset", "outputs", "attributes"), CASES)
def test_operator_matches_onnxruntime(op, inputs, opset, outputs, attributes):
    given = {f"in{position}": value for position, value in enumerate(inputs)}
    feeds = {name: np.asarray(v) for name, v in given.items() if not isinstance(v, list | None)}
    weights = {name: np.array(v, np.int64) for name, v in given.items() if isinstance(v, list)}
    names = [name if value is not None else "" for name, value in given.items()]
    node = helper.make_node(op, names, outputs, **attributes)
    assert_matches_oracle(graph_model([node], feeds, outputs, weights, opset), feeds)


def test_every_operator_is_named_in_a_test():
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))
    assert [name for name in OPERATORS if not re.search(rf"\b{name}\b", tests)] == []


def run_alone(node, feeds, opset=17):
    return run_on_engine(Model.load(graph_model([node], feeds, opset=opset)).split(), feeds)["y"]


@pytest.mark.parametrize("shape", [(4,), (2, 4, 3)])
def test_gemm_takes_any_rank_from_opset_29(shape):
    feeds = {"a": real(*shape), "b": real(4, 5), "c": real(5)}
    y = run_alone(helper.make_node("Gemm", list(feeds), ["y"], transA=1), feeds, opset=29)
    a = feeds["a"].swapaxes(-1, -2) if len(shape) > 1 else feeds["a"]
    np.testing.assert_allclose(y, a @ feeds["b"] + feeds["c"], atol=1e-5)


@pytest.mark.parametrize("bad", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_raises_the_flag(bad):
    with pytest.raises(IndexError, match="clamped"):
        run_alone(helper.make_node("Gather", ["x", "i"], ["y"]), {"x": real(3), "i": np.array([0, bad])})


@pytest.mark.parametrize("op", ["Div", "Pow"])
def test_kernels_do_not_fault_on_the_zeros_of_a_dry_run(op):
    feeds = {"a": np.zeros(2, np.int64), "b": np.zeros(2, np.int64)}
    assert run_alone(helper.make_node(op, ["a", "b"], ["y"]), feeds).tolist() == [op == "Pow"] * 2


def test_the_manual_lists_every_operator():
    page = (ROOT / "docs" / "models.md").read_text()
    supported = set(re.findall(r"\w+", page.partition("## Operators")[2].partition("| by ONNX's")[0]))
    assert supported >= OPERATORS.keys(), "run scripts/operator_table.py"
