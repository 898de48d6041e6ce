"""Transformers as PyTorch's two exporters write them have PyTorch's gradients, for every parameter."""

import numpy as np
import pytest

from gpustack import skeleton
from grt.bench import distilbert
from grt.training import TrainingStep
from support.tapes import model_gradients
from support.transformers_models import FAMILIES, UNUSUAL_FAMILIES, export, tiny_transformer

pytestmark = pytest.mark.slow

TORCHSCRIPT = {"dynamo": False, "do_constant_folding": False}
DYNAMO = {"dynamo": True, "optimize": False}
OPEN_SIZES = {"dynamic_axes": {"x": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}}
# The attention, whether the parameters all differ, and the exporter's options.
EXPORTS = {
    "norms written out": ("eager", False, TORCHSCRIPT | {"opset_version": 14}),
    "open sizes": ("sdpa", True, TORCHSCRIPT | OPEN_SIZES | {"opset_version": 17}),
    "opset 20": ("sdpa", False, TORCHSCRIPT | {"opset_version": 20}),
    "dynamo": ("eager", False, DYNAMO),
    "dynamo with Attention": ("sdpa", True, DYNAMO | {"opset_version": 23}),
}


def assert_trains_as_in_pytorch(module, inputs, path):
    torch = pytest.importorskip("torch")
    output = module(*inputs.values())
    direction = torch.randn_like(output)
    output.backward(direction)
    feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
    result, found = model_gradients(path, feeds, direction.numpy())
    np.testing.assert_allclose(result, output.detach(), atol=1e-4)

    def is_exported_as(name, exported):  # TorchScript drops the start of some names
        return name == exported or name.endswith(f".{exported}")

    assert len(found) == sum(it.grad is not None for it in module.parameters())
    largest = max(np.abs(gradient).max() for gradient in found.values())
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for exported, gradient in found.items():
        (wanted,) = (it.grad for name, it in parameters.items() if is_exported_as(name, exported))
        np.testing.assert_allclose(gradient, wanted, rtol=1e-3, atol=1e-5 * largest, err_msg=exported)


@pytest.mark.parametrize("how", EXPORTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_of_a_transformer_has_pytorchs_gradient(family, how, tmp_path):
    attention, perturbed, options = EXPORTS[how]
    module, inputs = tiny_transformer(family, attention, perturbed)
    if family == "vit":
        options = options | {"dynamic_axes": {"x": {0: "batch"}} if "dynamic_axes" in options else None}
    assert_trains_as_in_pytorch(module, inputs, export(module, inputs, tmp_path / "model.onnx", **options))


@pytest.mark.parametrize("family", UNUSUAL_FAMILIES)
def test_shared_layers_and_relative_or_interpolated_positions_have_pytorchs_gradients(family, tmp_path):
    module, inputs = tiny_transformer(family, attention=None)
    path = export(module, inputs, tmp_path / "model.onnx", **TORCHSCRIPT, opset_version=17)
    assert_trains_as_in_pytorch(module, inputs, path)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_an_export_in_training_mode_keeps_every_dropout(attention, tmp_path):
    module, inputs = tiny_transformer("bert", attention)
    mode = pytest.importorskip("torch").onnx.TrainingMode.TRAINING
    step = TrainingStep(export(module.train(), inputs, tmp_path / "model.onnx", **TORCHSCRIPT, training=mode))
    draws = [node for node in skeleton.decode(step.split.skeleton).nodes if node.op == "RandomDraw"]
    assert len(draws) == 1 + 2 * 3 + 1  # after the embeddings, in each of the layers, and before the head


def test_the_benchmark_gives_pytorch_the_same_work():
    pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 50,
        "dim": 16,
        "n_heads": 2,
        "hidden_dim": 24,
        "n_layers": 1,
        "initializer_range": 0.5,
    }
    timing = distilbert.measure(2, **sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    assert timing.loss_difference < 1e-4
    assert distilbert.table(timing).rows[0][-1] == f"{timing.ratio:.2f}"
