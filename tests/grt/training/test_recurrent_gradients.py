"""The gradients of RNN, GRU and LSTM against finite differences, and exported models against PyTorch."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.training import TrainingStep
from grt.training.autodiff.recurrent_layer import MAX_TIME_STEPS
from support.exported_training import assert_trains_as_in_pytorch
from support.recurrent_layers import GATES, layer
from support.training import assert_gradients, stored


def assert_layer(op, given="", *arguments, **attributes):
    model = layer(op, given, *arguments, **attributes)
    step = assert_gradients(model, also_train=sorted(stored(model).keys() & {"h", "c"}))
    assert step.fixed == []


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {}),
        ("GRU", {}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_both_directions_with_lengths_and_initial_states(op, attributes):
    assert_layer(op, "B lengths h c", "Y Yh Yc", direction="bidirectional", **attributes)


def test_peepholes_and_the_batch_first():
    assert_layer("LSTM", "B lengths h c P", "Yc", direction="reverse", layout=1)


@st.composite
def layers(draw):
    op = draw(st.sampled_from(list(GATES)))
    attributes = {
        "direction": draw(st.sampled_from(["forward", "reverse", "bidirectional"])),
        "layout": draw(st.integers(0, 1)),
    }
    if op != "RNN":
        attributes["linear_before_reset" if op == "GRU" else "input_forget"] = draw(st.integers(0, 1))
    if draw(st.booleans()):
        attributes["clip"] = 0.75
    given = draw(st.sets(st.sampled_from(["B", "lengths", "h", "c", "P"])))
    used = draw(st.sets(st.sampled_from(["Y", "Yh", "Yc"][: 2 + (op == "LSTM")]), min_size=1))
    return (op, " ".join(given), " ".join(used), draw(st.integers(1, 9))), attributes


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(layers())
def test_any_layer(drawn):
    arguments, attributes = drawn
    assert_layer(*arguments, **attributes)


@pytest.mark.parametrize(
    "functions",
    [
        ["HardSigmoid", "Relu", "Softsign", "Sigmoid", "Elu", "ScaledTanh"],
        ["Softplus", "LeakyRelu", "Affine", "Sigmoid", "ThresholdedRelu", "Tanh"],
    ],
)
def test_each_direction_has_its_own_activations(functions):
    parameters = {"activation_alpha": [0.3, 0.6, 0.2], "activation_beta": [0.4, 0.7]}
    assert_layer("LSTM", "B h c", direction="bidirectional", activations=functions, **parameters)


def test_stored_initial_states_stay_as_they_are():
    step = TrainingStep(layer("LSTM", "B h c"), loss="squared-error")
    assert (sorted(step.trained), sorted(step.fixed)) == (["B", "R", "W", "first"], ["c", "h"])


def test_too_many_steps_are_refused():
    with pytest.raises(grt.InputError, match=r"GRU that makes 'Y': it takes 2,049 time steps.* shorter"):
        TrainingStep(layer("GRU", steps=MAX_TIME_STEPS + 1), loss="squared-error")


@pytest.mark.slow
@pytest.mark.parametrize("folded", [False, True])
def test_a_text_classifier_trains_as_in_pytorch(folded):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(50, 8)
            self.lstm = torch.nn.LSTM(8, 12, num_layers=2, bidirectional=True, batch_first=True)
            self.head = torch.nn.Linear(24, 3)

        def forward(self, tokens):
            _, (last, _) = self.lstm(self.words(tokens))
            return self.head(torch.cat([last[-2], last[-1]], 1))

    torch.manual_seed(0)
    assert_trains_as_in_pytorch(Classifier(), torch.randint(50, (4, 100)), folded=folded)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("GRU", {"num_layers": 2}), ("RNN", {"nonlinearity": "relu"})])
def test_a_forecaster_trains_as_in_pytorch(kind, options):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(torch.nn, kind)(3, 8, batch_first=True, **options)
            self.head = torch.nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.layer(x)[0])

    torch.manual_seed(0)
    assert_trains_as_in_pytorch(Forecaster(), torch.randn(4, 20, 3), loss="squared-error")
