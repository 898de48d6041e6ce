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
def test_a_text_classifier_trains_as_in_pytorch(torch, folded):
    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words = torch.nn.Embedding(50, 8)
            self.lstm = torch.nn.LSTM(8, 12, num_layers=2, bidirectional=True, batch_first=True)
            self.head = torch.nn.Linear(24, 3)

        def forward(self, tokens):
            _, (last, _) = self.lstm(self.words(tokens))
            return self.head(torch.cat([last[-2], last[-1]], 1))

    assert_trains_as_in_pytorch(Classifier(), torch.randint(50, (4, 30)), folded=folded)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("GRU", {"num_layers": 2}), ("RNN", {"nonlinearity": "relu"})])
def test_a_forecaster_trains_as_in_pytorch(torch, kind, options):
    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = getattr(torch.nn, kind)(3, 8, batch_first=True, **options)
            self.head = torch.nn.Linear(8, 2)

        def forward(self, x):
            return self.head(self.layer(x)[0])

    assert_trains_as_in_pytorch(Forecaster(), torch.randn(4, 20, 3), loss="squared-error")


def module_of(forward, **layers):
    """A PyTorch module with these layers. `forward` takes the module and its input."""
    import torch

    module = type("Module", (torch.nn.Module,), {"forward": forward})()
    for name, each in layers.items():
        setattr(module, name, each)
    return module


@pytest.fixture
def torch():
    library = pytest.importorskip("torch", reason="PyTorch is not installed")
    library.manual_seed(0)
    return library


@pytest.mark.slow
def test_packed_sequences_train_as_in_pytorch(torch):
    nn = torch.nn

    def forward(self, tokens):
        packed = nn.utils.rnn.pack_padded_sequence(self.words(tokens), (tokens > 0).sum(1), True, False)
        each, (last, _) = self.lstm(packed)
        each, _ = nn.utils.rnn.pad_packed_sequence(each, True, total_length=5)
        return self.head(each.sum(1) + torch.cat([last[0], last[1]], 1))

    lstm = nn.LSTM(3, 4, bidirectional=True, batch_first=True)
    module = module_of(forward, words=nn.Embedding(10, 3), lstm=lstm, head=nn.Linear(8, 3))
    assert_trains_as_in_pytorch(module, torch.tensor([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8], [9, 0, 0, 0, 0]]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RNNCell", "GRUCell", "LSTMCell"])
def test_an_unrolled_cell_trains_as_in_pytorch_and_still_starts_from_zeros(torch, kind):
    def forward(self, x):
        state = None
        for features in x.unbind(1):
            state = self.cell(features, state)
        return state[0] if kind == "LSTMCell" else state

    assert_trains_as_in_pytorch(module_of(forward, cell=getattr(torch.nn, kind)(3, 5)), torch.randn(4, 6, 3))


@pytest.mark.slow
def test_a_decoder_trains_its_encoder_and_a_learned_state_as_in_pytorch(torch):
    def forward(self, x):
        _, state = self.encoder(x, self.start.expand(2, len(x), 4).contiguous())
        return self.decoder(x.flip(1), state)[0]

    layers = {
        name: torch.nn.GRU(3, 4, 2, name == "encoder", batch_first=True) for name in ("encoder", "decoder")
    }
    module = module_of(forward, start=torch.nn.Parameter(torch.randn(2, 1, 4)), **layers)
    assert_trains_as_in_pytorch(module, torch.randn(4, 6, 3), "squared-error", also_train=["start"])
