"""Trains a PyTorch module and its export side by side."""

import io
import warnings

import numpy as np

from grt.training import Plan, TrainingStep
from support.networks import oracle
from support.training import by_name, take_steps


def assert_trains_as_in_pytorch(module, x, loss="cross-entropy", folded=False, steps=3, **options):
    """Compares the losses, the trained model's output, and unless constants are `folded`, each parameter."""
    import torch

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, x, file, input_names=["x"], dynamo=False, do_constant_folding=folded, opset_version=20
        )
    step = TrainingStep(file.getvalue(), loss=loss, **options)
    shape = (step.batch, *step.fields[-1].shape)
    wanted = torch.randint(step.recipe.classes, shape) if step.recipe.classes else torch.randn(shape)
    measure = torch.nn.CrossEntropyLoss() if step.recipe.classes else torch.nn.MSELoss()
    optimiser, theirs = torch.optim.SGD(module.parameters(), 0.2, momentum=0.9), []
    for _ in range(steps):
        optimiser.zero_grad()
        (value := measure(module(x), wanted)).backward()
        optimiser.step()
        theirs.append(value.item())

    batch = {"x": x.numpy(), step.fields[-1].name: wanted.numpy()}
    ours, (weights, *_) = take_steps(step, [batch] * steps, Plan(1, 0.2, "constant"))
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert abs(theirs[-1] / theirs[0] - 1) > 1e-3
    written = oracle(step.model(weights), {"x": x.numpy()})
    np.testing.assert_allclose(*written.values(), module(x).detach(), rtol=1e-3, atol=1e-4)
    assert len(weights) == sum(tensor.numel() for tensor in module.parameters())
    before, after = by_name(step, step.initial), by_name(step, weights)
    for name, tensor in () if folded else module.named_parameters():
        trained = tensor.detach().numpy()
        assert np.linalg.norm(after[name] - trained) <= 0.01 * np.linalg.norm(trained - before[name]), name
