"""A model whose inputs, weights and outputs are bfloat16, through the recorder and a TEE."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import grt
from support.networks import graph_model

RNG = np.random.default_rng(0)
X, W = (RNG.integers(-9, 10, shape).astype(ml_dtypes.bfloat16) for shape in ((5, 40), (40, 3)))
# The sums are exact, and are rounded once.
Y = (X.astype(np.float32) @ W.astype(np.float32)).astype(ml_dtypes.bfloat16)
MODEL = graph_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, weights={"w": W})


@pytest.mark.parametrize("engine", ["cpu", "numpy"])
def test_a_session_takes_and_gives_it(served, monkeypatch, engine):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    with grt.Session(MODEL, server=served[1], engine=engine) as session:
        assert session.get_outputs()[0].type == "tensor(bfloat16)"
        for x in (X, X.tolist()):
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], Y, strict=True)


def test_files_hold_it_as_float32(served):
    device, url = served
    onnx.save(MODEL, device.folder / "bfloat16.onnx")
    np.save(device.folder / "wide.npy", X.astype(np.float32))
    device.run("run", "bfloat16.onnx", "--server", url, "--input", "wide.npy", "-o", "product.npy")
    np.testing.assert_array_equal(np.load(device.folder / "product.npy"), Y.astype(np.float32), strict=True)
