"""Every operator's gradient against finite differences, and whole steps against PyTorch's."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import grt_models
from grt.errors import InputError
from grt.model import Model
from grt.training import Plan, TrainingStep
from grt.training.autodiff.backward import TRAINABLE
from support import gradient_cases, resampling_cases
from support.recurrent_layers import GATES, layer
from support.training import (
    after_a_layer,
    assert_gradients,
    by_name,
    floats,
    ints,
    network,
    node,
    operators,
    random_batch,
    take_steps,
)

PLAIN = (
    *(
        "Neg",
        "Relu",
        "LeakyRelu",
        "Elu",
        "Sigmoid",
        "Tanh",
        "Softplus",
        "HardSigmoid",
        "Swish",
        "Gelu",
        "Erf",
    ),
    *("Softmax", "LogSoftmax", "Identity", "Flatten", "GlobalAveragePool", "GlobalMaxPool"),
)
NORM = {"s": (4,), "b": (4,), "m": (4,), "v": floats(1, 2, 3, 4)}
MEAN = node("GlobalAveragePool", "a", "mean")
CASES = {
    **{op: after_a_layer(node(op, "a"), opset=24) for op in PLAIN},
    **{
        f"{op} that broadcasts": after_a_layer(
            MEAN,
            node("Softplus", "mean", "positive"),
            node(op, "a positive", "b"),
            node(op, "positive b", "y"),
        )
        for op in ("Add", "Sub", "Mul")
    },
    "Div": after_a_layer(MEAN, node("Softplus", "mean", "positive"), node("Div", "a positive")),
    "Sum": after_a_layer(MEAN, node("Sum", "a mean a")),
    "HardSwish": after_a_layer(node("Mul", "a k", "b"), node("HardSwish", "b"), k=np.float32(4)),
    "Gelu by tanh": after_a_layer(node("Gelu", "a", approximate="tanh")),
    "slopes": after_a_layer(node("LeakyRelu", "a", "b", alpha=0.3), node("Elu", "b", alpha=0.5)),
    "PRelu": after_a_layer(node("PRelu", "a slope"), slope=(4, 1, 1)),
    "Clip": after_a_layer(node("Clip", "a low high"), low=np.float32(-0.3), high=np.float32(0.5)),
    "Clip from above": after_a_layer(node("Clip", "a  high"), high=np.float32(0.5)),
    "old Clip": after_a_layer(node("Clip", "a", min=-0.3, max=0.5), opset=10),
    "old Softmax": after_a_layer(node("Softmax", "a", axis=2), opset=11),
    "ReduceMean": after_a_layer(node("ReduceMean", "a axes", keepdims=0), axes=ints(-1, 1)),
    "old ReduceMean": after_a_layer(node("ReduceMean", "a", axes=[2, 3]), opset=13),
    "ReduceSum": after_a_layer(node("ReduceSum", "a axes", "b"), node("Mul", "a b"), axes=ints(0, 2)),
    "ReduceMax": after_a_layer(node("ReduceMax", "a axes", keepdims=0), axes=ints(2, 3)),
    "Where": after_a_layer(MEAN, node("Greater", "a x", "above"), node("Where", "above a mean")),
    "views": after_a_layer(
        node("Transpose", "a", "b", perm=[0, 2, 3, 1]),
        node("Unsqueeze", "b one", "c"),
        node("Squeeze", "c one", "d"),
        node("Reshape", "d sizes"),
        one=ints(1),
        sizes=ints(0, 10, -1),
    ),
    "Concat": after_a_layer(node("Tanh", "a", "b"), node("Concat", "a x b", axis=-3)),
    "Slice": after_a_layer(
        node("Slice", "a from to axes by"),
        **{"from": ints(1, -1, 1)},
        to=ints(9, 0, 3),
        axes=ints(2, 3, 1),
        by=ints(2, -3, 1),
    ),
    "Pad": after_a_layer(node("Pad", "a pads"), pads=ints(0, 2, -1, 0, 0, 1, 2, -2)),
    "Pad by axes": after_a_layer(node("Pad", "a pads  axes"), pads=ints(2, 1), axes=ints(-1)),
    "BatchNormalization": after_a_layer(node("BatchNormalization", "a s b m v", epsilon=0.1), **NORM),
    "BatchNormalization of vectors": network(
        [node("Gemm", "x w", "a"), node("BatchNormalization", "a s b m v")], (6, 3), {"w": (3, 4)} | NORM
    ),
    "Gemm": after_a_layer(
        node("Flatten", "a", "f"),
        node("Gemm", "w f c", "g", transB=1, alpha=0.5, beta=2.0),
        node("Gemm", "g u d", transA=1),
        w=(7, 120),
        c=(7, 1),
        u=(7, 2),
        d=(2,),
    ),
    "MatMul and a bias": after_a_layer(node("MatMul", "a w", "p"), node("Add", "b p"), w=(5, 2), b=(2,)),
    "MatMul of stacks": after_a_layer(
        node("MatMul", "w a", "p"), node("MatMul", "p u"), w=(4, 2, 6), u=(1, 5, 3)
    ),
    "MatMul of vectors": after_a_layer(node("MatMul", "w a", "p"), node("MatMul", "p u"), w=(6,), u=(5,)),
    "tied weights": after_a_layer(
        node("MatMul", "a w", "p"), node("Transpose", "w", "back"), node("MatMul", "p back"), w=(5, 2)
    ),
    "depthwise": after_a_layer(node("Conv", "a w b", group=4, pads=[1] * 4), w=(4, 1, 3, 3), b=(4,)),
    "Winograd": after_a_layer(node("Conv", "a w", pads=[1] * 4), shape=(2, 16, 9, 8), w=(20, 16, 3, 3)),
    "a stride past the window": after_a_layer(
        node("Conv", "a w", strides=[5, 6], auto_pad="SAME_UPPER"), shape=(2, 2, 10, 12), w=(3, 2, 1, 2)
    ),
    "ConvTranspose": after_a_layer(node("ConvTranspose", "a w b", strides=[2, 2]), w=(4, 3, 2, 2), b=(3,)),
    "MaxPool": after_a_layer(node("MaxPool", "a", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)),
    "AveragePool": after_a_layer(node("AveragePool", "a", kernel_shape=[6, 5])),
}


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_matches_finite_differences(name):
    assert_gradients(CASES[name])


def test_no_operator_is_left_out():
    models = [*CASES.values(), *resampling_cases.CASES.values(), *map(layer, GATES)]
    models += [case.model for case in gradient_cases.CASES.values()]
    in_onnx = set(TRAINABLE) - {"BlockProduct"}  # which only a language model with an adapter has
    assert set().union(*map(operators, models)) == {*in_onnx, "AffineGrid", "Greater", "IsNaN"}


@st.composite
def windowed(draw):
    op, rank = (
        draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])),
        draw(st.integers(1, 3)),
    )

    def sizes(least, most, count=rank):
        return draw(st.lists(st.integers(least, most), min_size=count, max_size=count))

    shape, weights = (2, draw(st.sampled_from([2, 6])), *sizes(1, 14 // rank + 1)), {}
    attributes = {"kernel_shape": sizes(1, 3), "strides": sizes(1, 4), "dilations": sizes(1, 2)}
    if draw(st.integers(0, 3)):
        attributes["pads"] = sizes(0, 2, 2 * rank)
    else:
        attributes["auto_pad"] = draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    if "Conv" in op:
        attributes["group"] = groups = draw(st.sampled_from([1, 2]))
        channels = (4, shape[1] // groups) if op == "Conv" else (shape[1], 4 // groups)
        weights = {"w": (*channels, *attributes["kernel_shape"]), "b": (4,)}
    else:
        attributes["ceil_mode"] = draw(st.booleans())
    if op == "ConvTranspose":
        attributes["output_padding"] = [draw(st.integers(0, stride - 1)) for stride in attributes["strides"]]
    if op == "AveragePool":
        attributes["count_include_pad"] = draw(st.booleans())
    return after_a_layer(node(op, " ".join(["a", *weights]), **attributes), shape=shape, **weights)


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(windowed())
def test_any_window_that_can_be_run_has_the_right_gradient(model):
    try:
        Model.load(model).split()
    except InputError:
        assume(False)
    assert_gradients(model)


@pytest.mark.parametrize("pool", [node("MaxPool", "a", kernel_shape=[2, 2]), node("GlobalMaxPool", "a")])
def test_equal_maxima_share_one_gradient(pool):
    step = TrainingStep(
        network(
            [node("Conv", "x w b", "a"), pool],
            (1, 1, 2, 2),
            {"w": np.zeros((1, 1, 1, 1), "f4"), "b": floats(3)},
        ),
        loss="squared-error",
        batch=1,
    )
    batch = {"x": floats(5, 7, 11, 13).reshape(1, 1, 2, 2), "targets": np.zeros((1, 1, 1, 1), "f4")}
    gradients = by_name(step, take_steps(step, [batch], Plan(1, 0.1))[1][1])
    assert (gradients["b"].item(), gradients["w"].item()) == (6, 6 * 5)


@pytest.mark.parametrize(
    "ending",
    [
        [node("Flatten", "a")],
        [node("Flatten", "a", "f"), node("Softmax", "f")],
        [node("Flatten", "a", "f"), node("LogSoftmax", "f")],
        [node("GlobalAveragePool", "a")],
        [node("Softmax", "a", axis=1)],  # a class for each pixel
    ],
)
def test_cross_entropy(ending):
    assert_gradients(after_a_layer(*ending), "cross-entropy")


def test_frozen_statistics_normalise_in_training_too():
    step = assert_gradients(CASES["BatchNormalization"], training=False, freeze=["m"])
    assert (sorted(step.trained), step.statistics) == (["b", "first", "s"], [])


@pytest.mark.parametrize(
    ("name", "optimiser", "steps"), [("resnet20", "sgd", 1), ("digits", "sgd", 3), ("digits", "adam", 3)]
)
def test_steps_match_pytorchs(name, optimiser, steps):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from grt.bench.pytorch import TorchNetwork

    model = grt_models.build(name)
    plan = Plan(1, 0.01, "constant", momentum=0.8, weight_decay=0.01, beta2=0.99, epsilon=1e-3)
    step, theirs = TrainingStep(model, optimiser=optimiser, batch=8), TorchNetwork(model, dtype="float64")
    batches = [random_batch(step, seed) for seed in range(steps)]
    if optimiser == "sgd":
        update = torch.optim.SGD(theirs.parameters, 0.01, momentum=0.8, weight_decay=0.01)
    else:
        update = torch.optim.Adam(theirs.parameters, 0.01, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.01)
    losses, (weights, *_) = take_steps(step, batches, plan)
    np.testing.assert_allclose(losses, [theirs.step(update, *batch.values()) for batch in batches], rtol=1e-4)

    before, after = by_name(step, step.initial), by_name(step, weights)
    assert after.keys() == theirs.tensors.keys()  # the running statistics too
    for name, tensor in theirs.tensors.items():
        wanted = tensor.detach().numpy()
        assert np.linalg.norm(after[name] - wanted) <= 0.01 * np.linalg.norm(wanted - before[name]), name
