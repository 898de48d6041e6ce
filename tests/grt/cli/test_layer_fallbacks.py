"""`--layers` shows the jobs that are left to numpy."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

from support.layers import real
from support.networks import graph_model

FEEDS = {"x": real(6, 1, 4)}
RUN = ("--input", "left.npz", "-o", "left-out.npz", "--layers", ":", "--repeat", 2)


@pytest.fixture(scope="module")
def recorded(served):
    """A recurrent layer, which the C runs, then a product whose epilogue it lacks, and a sort."""
    device, url = served
    nodes = [
        helper.make_node("GRU", ["x", "w", "r"], ["states"], hidden_size=4),
        helper.make_node("MatMul", ["states", "dense"], ["mixed"]),
        helper.make_node("Atanh", ["mixed"], ["bent"]),
        helper.make_node("TopK", ["bent", "k"], ["best", "y"]),
    ]
    weights = {"w": real(1, 12, 4), "r": real(1, 12, 4), "dense": real(4, 3) / 9, "k": np.array([2])}
    onnx.save(graph_model(nodes, FEEDS, weights=weights), device.folder / "left.onnx")
    np.savez(device.folder / "left.npz", **FEEDS)
    device.run("record", "left.onnx", "-o", "left.grt", "--server", url)
    return device


def test_each_layer_lists_its_own_and_nothing_warns(recorded):
    done = recorded.attempt("replay", "left.grt", "--model", "left.onnx", *RUN, "--json", GRT_ENGINE="cpu")
    facts = json.loads(done.stdout)
    assert facts["fallbacks"] == [] and "numpy" not in done.stderr
    assert [layer["fallbacks"] for layer in facts["layers"]] == [
        [],
        [],
        ["MatrixProduct to float32 [6, 1, 1, 3]: its epilogue only, since the C lacks atanh"],
        ["Sort to int64 [6, 1, 1, 2]: the C has no kernel for this form of it on float32"],
    ]


def test_the_table_is_followed_by_the_list(recorded):
    text = recorded.run("replay", "left.grt", "--model", "left.onnx", *RUN, "--engine", "cpu")
    assert "Left to numpy:\n  layer 2: MatrixProduct" in text


def test_sealed_weights_keep_them_secret(recorded):
    recorded.run("seal", "weights", "left.onnx", "-o", "left.weights")
    facts = recorded.report("replay", "left.grt", "--model", "left.weights", *RUN, "--engine", "cpu")
    assert [layer["fallbacks"] for layer in facts["layers"]] == [None] * 4 and facts["fallbacks"] == []
