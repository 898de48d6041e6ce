"""RNN, GRU and LSTM with random options, against onnxruntime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from grt.errors import InputError
from grt.model import Model
from support.engines import cpu_engine
from support.layers import Node, examples, real
from support.networks import compiled, graph_model
from support.ranges import Varying, ranged_node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}
PARAMETERS = {
    **dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"], 0),
    **dict.fromkeys(["LeakyRelu", "ThresholdedRelu", "Elu"], 1),
    **dict.fromkeys(["Affine", "ScaledTanh", "HardSigmoid"], 2),
}


def inputs_of(op, steps=4, directions=1):
    """All of them, for a batch of 3 with 2 features and 5 hidden units."""
    width = GATES[op] * 5
    weights = [
        real(directions, width, 2) / 2,
        real(directions, width, 5) / 4,
        real(directions, 2 * width) / 2,
    ]
    inputs = [real(steps, 3, 2), *weights, np.array([steps, 1, 0], np.int32), real(directions, 3, 5)]
    return [*inputs, real(directions, 3, 5, seed=1), real(directions, 15)] if op == "LSTM" else inputs


@examples(150)
@given(st.sampled_from(sorted(GATES)), st.sampled_from(["forward", "reverse", "bidirectional"]), st.data())
def test_random_layers(op, direction, data):
    def maybe(value):
        return value if data.draw(st.booleans()) else None

    directions = 1 + (direction == "bidirectional")
    inputs = inputs_of(op, directions=directions)
    options = {"opset": maybe(9) or 22, "direction": direction, "hidden_size": 5, "clip": maybe(0.8)}
    if op != "RNN":
        options["input_forget" if op == "LSTM" else "linear_before_reset"] = maybe(1)
    if maybe(True):
        # In an RNN, onnxruntime hands out alpha and beta by direction, whether a function takes them or not.
        names = [name for name, count in PARAMETERS.items() if op != "RNN" or directions == 1 or count == 2]
        chosen = [data.draw(st.sampled_from(names)) for _ in range(FUNCTIONS[op] * directions)]
        for least, attribute in enumerate(("activation_alpha", "activation_beta"), 1):
            values = [0.3 + i / 20 for i, name in enumerate(chosen) if PARAMETERS[name] >= least]
            options[attribute] = values or [1.0]
        options["activations"] = chosen
    Node(op, *inputs[:3], *map(maybe, inputs[3:]), outputs=2 + (op == "LSTM"), **options).check()


@pytest.mark.parametrize("op", GATES)
def test_batch_first_layout(op):
    inputs = inputs_of(op, directions=2)
    options = {"direction": "bidirectional", "hidden_size": 5, "outputs": 2 + (op == "LSTM")}
    y, *states = Node(op, *inputs, **options).expected()
    swapped = [
        array.swapaxes(0, 1) if position in (0, 5, 6) else array for position, array in enumerate(inputs)
    ]
    wanted = [y.transpose(2, 0, 1, 3), *(array.swapaxes(0, 1) for array in states)]
    Node(op, *swapped, layout=1, **options).check(wanted)


@pytest.mark.parametrize("op", GATES)
def test_half_precision(op):
    inputs = [array.astype(np.float16) for array in inputs_of(op)[:4]]
    (wanted,) = Node(op, *(array.astype(np.float32) for array in inputs), hidden_size=5).expected()
    Node(op, *inputs).check([wanted.astype(np.float16)])


@pytest.mark.parametrize("op", GATES)
def test_the_jobs_do_not_grow_with_the_steps(op):
    short, long = (
        Node(op, *inputs_of(op, steps, 2)[:4], direction="bidirectional").jobs() for steps in (4, 20_000)
    )
    assert long == short < 10


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_impossible_length_is_flagged(bad):
    with pytest.raises(IndexError):
        Node("GRU", *inputs_of("GRU")[:4], np.array([1, bad, 2], np.int32)).run()


@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        (0, {}, "at least 1 step"),
        (2, {"hidden_size": 4}, "should be"),
        (2, {"activations": ["Swish"]}, "'swish' is not supported"),
        (2, {"activations": ["ScaledTanh"]}, "needs activation_alpha"),
    ],
)
def test_refusals(steps, options, message):
    with pytest.raises(InputError, match=message):
        Node("RNN", *inputs_of("RNN", steps)[:3], **options).run()


def test_recurrent_weights_stay_in_half_precision():
    hidden = 256
    x, w, r = (real(*shape, dtype=np.float16) / 16 for shape in [(3, 1, 2), (1, 1024, 2), (1, 1024, hidden)])
    model = graph_model(
        [helper.make_node("LSTM", ["x", "w", "r"], ["y"])], {"x": x}, weights={"w": w, "r": r}
    )
    assert sum(compiled(Model.load(model).split()).region_sizes.values()) < 1.2 * r.nbytes


@pytest.mark.parametrize("op", GATES)
def test_sizes_that_vary_run_in_c(op, monkeypatch):
    engine, left_to_numpy = cpu_engine(), []
    monkeypatch.setattr(engine, "watched_fallbacks", left_to_numpy)
    weights = inputs_of(op, directions=2)[1:4]
    layer = ranged_node(
        op, Varying("t", "n", 2), *weights, hidden_size=5, direction="bidirectional", clip=3.0
    )
    layer.check(engine=engine, t=[1, 9], n=[1, 4])
    assert not left_to_numpy
