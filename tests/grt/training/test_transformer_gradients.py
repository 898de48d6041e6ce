"""The gradient of each operator that transformers use, against PyTorch's."""

import numpy as np
import pytest

from support.gradient_cases import CASES
from support.tapes import model_gradients
from support.training import stored


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_matches_pytorchs(name):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    model, trained, reference = CASES[name]
    tensors = {name: torch.tensor(it, requires_grad=name in trained) for name, it in stored(model).items()}
    wanted = reference(torch, *tensors.values())
    direction = np.random.default_rng(1).standard_normal(wanted.shape, np.float32)
    wanted.backward(torch.tensor(direction))
    zeros = np.zeros(tensors["start"].shape, np.float32)
    y, found = model_gradients(model, {"x": zeros}, direction, also_train=trained)
    np.testing.assert_allclose(y, wanted.detach(), rtol=1e-4, atol=1e-5)
    assert sorted(found) == sorted(trained)
    for name in trained:
        np.testing.assert_allclose(found[name], tensors[name].grad, rtol=1e-3, atol=2e-5, err_msg=name)
