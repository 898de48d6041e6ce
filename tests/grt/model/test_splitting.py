"""Shapes, pins and signatures, and what a split refuses."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from gpustack import skeleton
from grt.errors import InputError
from grt.model import Model, NeedsPins, ValueInfo
from support.networks import assert_matches_oracle, graph_model, run_on_engine, small_network

X = {"x": np.arange(36, dtype=np.float32).reshape(1, 4, 3, 3)}


def adder(first, second):
    model = graph_model([make_node("Add", ["a", "b"], ["y"])], {})
    for name, shape in (("a", first), ("b", second)):
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return Model.load(model)


def reshaper():
    nodes = [make_node("Identity", ["to"], ["shape"]), make_node("Reshape", ["x", "shape"], ["y"], "flatten")]
    return Model.load(graph_model(nodes, X | {"to": np.zeros(2, np.int64)}))


def test_dynamic_dimensions_are_read_in_every_spelling():
    assert adder(["n", -1, "?", None, 0], None).inputs == (
        ValueInfo("a", "float32", ("n", None, None, None, 0)),
        ValueInfo("b", "float32", None),
    )


@pytest.mark.parametrize("given", [{"dims": {"n": 5}}, {"shapes": {"b": np.array([5, 1])}}])
def test_a_named_dimension_is_settled_for_every_input(given):
    split = adder(["n", 3], ["n", 1]).split(**given)
    assert [port.shape for port in split.inputs + split.outputs] == [(5, 3), (5, 1), (5, 3)]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "give --dim n=N or --shape a=Nx3, where"),
        ({"dims": {"n": 2}}, "'b' has a dynamic shape.*give --shape b=N, where"),
        ({"dims": {"n": (1, 8)}}, r"such as range\(1, 513\), not \(1, 8\)"),
        ({"shapes": (2, 3)}, "in a dictionary, by the names of the inputs: 'a', 'b'"),
        ({"shapes": {"a": [3]}}, "cannot have shape 3.*add the batch axis"),
        ({"dims": {"m": 2}}, "no dimension 'm'.*'n'"),
        ({"dims": {"n": -2}}, "whole numbers"),
        ({"shapes": {"c": [1]}}, "no input 'c'.*'a', 'b'"),
        ({"pins": {"c": 1}}, "no input 'c'"),
        ({"shapes": {"a": [2, 4]}}, "cannot have shape 2x4"),
        ({"shapes": {"a": [2]}}, "cannot have shape 2"),
        ({"shapes": {"a": [2, 3]}, "dims": {"n": 4}}, "contradicts --dim n=4"),
        ({"shapes": {"a": [2, 3], "b": [2]}}, r"node 0 \(Add\).*do not broadcast"),
        ({"shapes": {"b": [3]}, "pins": {"b": [1.0]}}, "pinned to a value of shape 1"),
        ({"shapes": {"a": [2**70, 3], "b": [3]}}, "input 'a'.*limit"),
        ({"shapes": {"a": [60_000_000_000, 3], "b": [3]}}, "GPU memory"),
    ],
)
def test_bad_shapes_are_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        adder(["n", 3], [None]).split(**given)


@pytest.mark.parametrize(
    ("declared", "given", "advice"),
    [
        (
            [2, 3],
            {"shapes": {"a": [4, 3]}},
            "expects 2x3; for other sizes, export the model with dynamic axes",
        ),
        ([2, 3], {"dims": {"batch": 4}}, "their shapes are fixed"),
        ([None, 3], {"dims": {"batch": 4}}, "they name none, so give --shape"),
    ],
)
def test_a_size_that_the_export_has_not_named_is_refused_with_the_way_out(declared, given, advice):
    with pytest.raises(InputError, match=advice):
        adder(declared, [3]).split(**given)


def test_a_pin_settles_a_shape_that_depends_on_data():
    with pytest.raises(InputError, match="int64, which cannot hold"):
        reshaper().split(pins={"to": [4.5, 8]})
    split = reshaper().split(pins={"to": np.array([4, -1], np.int32)})
    assert [port.name for port in split.inputs] == ["x"]
    assert np.array_equal(run_on_engine(split, X)["y"], X["x"].reshape(4, 9))


def test_a_signature_brings_back_the_same_split():
    first = reshaper().split(pins={"to": [4, 9]})
    again = reshaper().split_as(skeleton.decode(first.skeleton).input_spec)
    assert again.skeleton == first.skeleton
    assert again.pins["to"].tolist() == [4, 9]


def test_another_models_signature_is_refused():
    input_spec = skeleton.decode(Model.load(small_network(0)).split().skeleton).input_spec
    for model in (reshaper(), Model.load(graph_model([make_node("Relu", ["x"], ["y"])], X))):
        with pytest.raises(InputError, match="made for another model"):
            model.split_as(input_spec)
    with pytest.raises(InputError, match="record the model again"):
        Model.load(small_network(0)).split_as(input_spec[:-1])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "opset", "cause"),
    [
        ("Unheard", ["x"], {}, 17, "operator Unheard is not supported"),
        ("Relu", ["x"], {"domain": "com.example"}, 17, "operator com.example.Relu"),
        ("Relu", ["x"], {"alpha": 0.1}, 17, "attribute 'alpha'"),
        ("Relu", ["missing"], {}, 17, "'missing' is never computed"),
        ("Relu", ["y"], {}, 17, "computed from itself"),
        ("Add", ["x", "one"], {}, 17, "different types"),
        ("Clip", ["x"], {"min": 0.0}, 11, "attribute 'min' is not supported in opset 11"),
        ("Unsqueeze", ["x", "one"], {"axes": [0]}, 11, "input 1 is not supported in opset 11"),
        ("ReduceMean", ["x"], {"axes": [0]}, 18, "attribute 'axes'"),
        ("MaxPool", ["x"], {"kernel_shape": [2, 2], "ceil_mode": 1}, 9, "attribute 'ceil_mode'"),
        ("MaxPool", ["x"], {"kernel_shape": [2, 2], "ceil_mode": 2}, 17, "0 or 1"),
        ("MaxPool", ["x"], {"kernel_shape": [2, 2], "auto_pad": "SAME"}, 17, "auto_pad='SAME'"),
        ("MaxPool", ["x"], {"kernel_shape": [4, 4]}, 17, "does not fit"),
        ("MaxPool", ["x"], {"kernel_shape": [1, 1], "pads": [1] * 4}, 17, "nothing but padding"),
        ("Conv", ["x", "x"], {"group": 2}, 17, "do not fit"),
        ("Cast", ["x"], {"to": TensorProto.STRING}, 17, "ONNX type 8"),
        ("Dropout", ["x", "", "true"], {}, 17, "training mode"),
        ("Softmax", ["x"], {"axis": 4}, 17, "axis 4"),
        ("Constant", [], {"value_string": "text"}, 17, "tensor of numbers"),
    ],
)
def test_a_node_that_cannot_be_compiled_is_refused_by_name(op, inputs, attributes, opset, cause):
    node = make_node(op, inputs, ["y"], "culprit", **attributes)
    model = Model.load(graph_model([node], X, weights={"one": [1], "true": True}, opset=opset))
    with pytest.raises(InputError, match=f"^node 'culprit' .*{cause}"):
        model.split()


def test_nodes_may_be_out_of_order_and_dead_ones_unsupported():
    nodes = [
        make_node("Relu", ["a"], ["y"]),
        make_node("Tanh", ["x"], ["a"]),
        make_node("Unheard", ["x"], ["dead"]),
    ]
    have = run_on_engine(Model.load(graph_model(nodes, X)).split(), X)
    assert np.allclose(have["y"], np.tanh(X["x"]))


@pytest.mark.parametrize(
    ("outputs", "fed", "folded"),
    [(["y"], [], True), (["y", "c"], [], False), (["y"], ["mean"], False), (["y"], ["k"], False)],
)
def test_batch_normalisation_folds_only_into_a_constant_convolution_that_it_alone_reads(outputs, fed, folded):
    rng = np.random.default_rng(0)
    shapes = {"k": (2, 4, 2, 2), "b": 2, "scale": 2, "shift": 2, "mean": 2, "variance": 2}
    weights = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    feeds = X | {name: weights.pop(name) for name in fed}
    nodes = [
        make_node("Conv", ["x", "k", "b"], ["c"]),
        make_node("BatchNormalization", ["c", "scale", "shift", "mean", "variance"], ["y"], epsilon=0.5),
    ]
    split = assert_matches_oracle(graph_model(nodes, feeds, outputs, weights), feeds)
    assert len(skeleton.decode(split.skeleton).nodes) == (1 if folded else 2)


def test_a_constant_lookup_is_folded_and_a_bad_one_refused_at_once():
    nodes = [make_node("Gather", ["table", "row"], ["w"]), make_node("Add", ["x", "w"], ["y"])]
    good, bad = (graph_model(nodes, X, weights={"table": np.eye(3, dtype="f4"), "row": n}) for n in (2, 7))
    split = Model.load(good).split()
    assert [node.op for node in skeleton.decode(split.skeleton).nodes] == ["Add"]
    assert [each.tolist() for each in split.weights()] == [[0, 0, 1]]
    with pytest.raises(InputError, match=r"index is out of range.*'w'"):
        Model.load(bad).split()


def test_the_value_of_a_constant_of_shape_stays_on_the_device():
    skeletons = set()
    for fill in (0.0, 0.123):
        value = helper.make_tensor("value", TensorProto.FLOAT, [1], [fill])
        nodes = [
            make_node("Shape", ["x"], ["shape"]),
            make_node("ConstantOfShape", ["shape"], ["w"], value=value),
            make_node("Add", ["x", "w"], ["y"]),
        ]
        skeletons.add(assert_matches_oracle(graph_model(nodes, X), X).skeleton)
    assert len(skeletons) == 1


def test_a_normalisation_that_trains_is_not_folded():
    rng = np.random.default_rng(0)
    weights = {"k": rng.random((2, 4, 2, 2), np.float32)}
    weights |= {name: rng.random(2, np.float32) for name in "sbmv"}
    nodes = [
        make_node("Conv", ["x", "k"], ["c"]),
        make_node("BatchNormalization", ["c", *"sbmv"], ["y", "mean", "variance"], training_mode=1),
    ]
    assert_matches_oracle(graph_model(nodes, X, weights=weights), X)


def test_all_the_inputs_that_one_node_needs_pinned_are_named_at_once():
    feeds = X | {"from": np.array([0]), "to": np.array([1]), "axes": np.array([0]), "steps": np.array([1])}
    with pytest.raises(NeedsPins) as caught:
        Model.load(graph_model([make_node("Slice", list(feeds), ["y"])], feeds)).split()
    assert caught.value.inputs == ("axes", "steps")
