"""`grt check`: every obstacle at once, or else all that the cloud would learn."""

import hashlib
import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import grt
from grt.model import Model
from grt.model.check import survey
from grt.model.disclosure import disclosure
from support.lookup import lookup_model
from support.networks import graph_model, small_network

X = {"x": np.zeros((2, 6), np.float32)}
TO = {"to": np.array([3, 4])}


def troubled():
    nodes = [
        make_node("Det", ["square"], ["a"], "inferred"),
        make_node("Relu", ["a"], ["b"], "attribute", alpha=1.0),
        make_node("Odd", ["x"], ["c"], "noted", domain="vendor"),
        make_node("Not", ["c"], ["d"], "type"),
        make_node("Unsqueeze", ["x", "to"], ["e"], "pin"),
        make_node("Relu", ["e"], ["f"], "hidden"),
        make_node("Even", ["f"], ["g"], "hidden but unsupported", domain="vendor"),
        make_node("Odd", ["x"], ["dead"], domain="vendor"),
    ]
    model = graph_model(nodes, X | TO, ["b", "d", "g"], {"square": np.eye(2, dtype=np.float32)})
    model.graph.value_info.append(helper.make_tensor_value_info("c", TensorProto.FLOAT, [2, 6]))
    return model


def found(model, shapes=None, dims=None, pins=None):
    return survey(model, shapes or {}, dims or {}, pins or {})


def test_every_obstacle_is_listed_and_hidden_nodes_are_counted():
    obstacles, unchecked, skeleton, *_ = found(troubled())
    assert [(each.node.split("'")[1], each.pins) for each in obstacles] == [
        ("inferred", ()),
        ("attribute", ()),
        ("noted", ()),
        ("type", ()),
        ("pin", ("to",)),
        ("hidden but unsupported", ()),
    ]
    assert (unchecked, skeleton) == (1, None)


def test_open_dimensions_hide_no_obstacle_and_invent_none():
    nodes = [
        make_node("Reshape", ["x", "fixed"], ["a"], "fits some sizes"),
        make_node("Softmax", ["x"], ["b"], "attribute", unheard=1),
        make_node("Unsqueeze", ["b", "to"], ["c"], "pin"),
    ]
    model = graph_model(nodes, TO, ["a", "c"], {"fixed": [7, 5]})
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch size", "n"]))
    (dimensions, *others), unchecked, *_ = found(model)
    assert "give --dim 'batch size'=N --dim n=N or --shape x=NxN, where" in dimensions.message
    assert ([each.op for each in others], unchecked) == (["Softmax", "Unsqueeze"], 1)
    assert not found(model).lacks_only_sizes


@pytest.mark.slow
def test_the_command_says_when_a_model_lacks_only_sizes(device):
    onnx.save(lookup_model(), device.folder / "model.onnx")
    done = device.attempt("check", "model.onnx")
    first, *_, last = done.stdout.splitlines()
    assert (done.returncode, last) == (2, "No other obstacle was found.") and "needs sizes" in first


def test_obstacles_inside_a_loop_are_listed_once():
    ports = [onnx.ValueInfoProto(name=name) for name in ("i", "go", "a", "b")]
    inside = [make_node("Odd", ["x"], ["a"], "first"), make_node("Neg", ["x"], ["b"], "second", axis=0)]
    body = helper.make_graph(inside, "body", ports[:2], ports[1:])
    model = graph_model([make_node("Loop", ["n", ""], ["y", "z"], "loop", body=body)], X, weights={"n": 9})
    assert [each.node for each in found(model).obstacles] == [
        "node 'loop' (Loop) > node 'first' (Odd)",
        "node 'loop' (Loop) > node 'second' (Neg)",
    ]


@pytest.mark.parametrize(("opset", "causes"), [(17, ["string", "Odd"]), (6, ["opset 6", "string", "Odd"])])
def test_obstacles_of_the_whole_model_are_listed_with_the_rest(opset, causes):
    nodes = [make_node("Odd", ["x"], ["y"]), make_node("Shape", ["words"], ["z"])]
    obstacles, unchecked, *_ = found(
        graph_model(nodes, X | {"words": np.array(["a"], object)}, "yz", opset=opset)
    )
    assert all(cause in each.message for cause, each in zip(causes, obstacles, strict=True))
    assert unchecked == 1


def test_a_model_that_is_too_large_as_a_whole_has_that_obstacle():
    model = graph_model([make_node("Neg", ["x"], ["y"])], {})
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [150_000_000_000]))
    (obstacle,) = found(model).obstacles
    assert "GPU memory" in obstacle.message


def test_the_disclosure_is_of_the_very_bytes_that_are_sent():
    sent = Model.load(small_network(0)).split().skeleton
    assert found(small_network(1)) == ([], 0, sent, {}, False)
    facts = disclosure(sent)
    assert (facts["bytes"], facts["sha256"]) == (len(sent), hashlib.sha256(sent).hexdigest())
    assert facts["operators"] == {"Conv": 2, "Relu": 1, "Add": 1, "MaxPool": 1, "Flatten": 1, "Gemm": 1}
    assert facts["nodes"][0] == {
        "op": "Conv",
        "opset": 17,
        "inputs": [0, 1, 2],
        "attributes": {"pads": [1, 1, 1, 1]},
        "outputs": [{"tensor": 6, "dtype": "float32", "shape": [1, 8, 16, 16]}],
    }


def test_the_command_shows_values_and_pins_and_no_name_or_weight(device):
    nodes = [make_node("Reshape", ["x", "to"], ["secret"]), make_node("Clip", ["secret", "low"], ["y"])]
    model = graph_model(nodes, X | TO | {"low": np.array(0, np.float32)})
    onnx.save(model, device.folder / "un modèle.onnx")
    words = ("check", "un modèle.onnx", "--pin", "to=[4,-1]", "--pin", "low=-Infinity")
    text = device.run(*words, "--verbose")
    for shown in ("Reshape[4,-1]", "input 2 = float32[] [-inf]", "t2: float32[4x3] = Reshape(t0, [4,-1])"):
        assert shown in text
    assert "secret" not in text
    pins = device.report(*words)["skeleton"]["pins"]
    assert [(pin["input"], pin["items"]) for pin in pins] == [(1, [4, -1]), (2, ["-inf"])]
    assert not device.home.exists()


def test_the_command_exits_with_2_for_obstacles(device):
    onnx.save(troubled(), device.folder / "model.onnx")
    done = device.attempt("check", "model.onnx")
    lines = done.stdout.splitlines()
    assert (done.returncode, len(lines)) == (2, 8)
    assert lines[0].endswith("6 obstacles.") and lines[-1].startswith("1 node could not be checked")
    done = device.attempt("check", "model.onnx", "--json")
    assert (done.returncode, len(json.loads(done.stdout)["obstacles"])) == (2, 6)


def test_the_command_lists_the_bounds(device):
    onnx.save(graph_model([make_node("Tile", ["x", "to"], ["y"])], X | TO), device.folder / "model.onnx")
    assert "'y' = 9" in device.run("check", "model.onnx", "--bound", "9")
    assert device.report("check", "model.onnx")["bounds"] == {"y": 1024}


def test_dropping_an_operator_is_advised_only_if_the_model_computes_something_else():
    forest = make_node("TreeEnsembleRegressor", ["x"], ["a"], domain="ai.onnx.ml")
    whole = graph_model([forest, make_node("Identity", ["a"], ["y"])], X)
    part = graph_model([forest, make_node("Relu", ["a"], ["y"])], X)
    for model, advice in ((whole, "the model computes nothing else"), (part, "export the model without it")):
        (obstacle,) = found(model).obstacles
        assert advice in obstacle.message
        with pytest.raises(grt.InputError, match=advice):
            Model.load(model).split()


def test_advice_to_pin_says_that_the_recorder_sees_the_value():
    model = graph_model([make_node("Unsqueeze", ["x", "to"], ["y"])], X | TO)
    with pytest.raises(grt.InputError, match=r"--pin NAME=VALUE \(the recorder then sees the value"):
        Model.load(model).split()
