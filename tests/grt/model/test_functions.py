"""A model's own functions, and ONNX's function bodies for the operators that have no lowering."""

import time

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper, numpy_helper
from onnx.helper import make_node

from gpustack import skeleton
from grt.errors import InputError
from grt.model import Model
from grt.model.load.functions import MAX_NESTING
from support.networks import assert_matches_oracle, assert_same_outputs, graph_model, oracle, run_on_engine

X = {"x": np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, 3, 4)}


def function(name, nodes, inputs=("a",), outputs=("b",), opset=17, **more):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, inputs, outputs, nodes, imports, **more)


def call(name, inputs=("x",), outputs=("y",), **more):
    return make_node(name, inputs, outputs, domain="own", **more)


def referring(node, name, kind, to):
    node.attribute.append(AttributeProto(name=name, type=kind, ref_attr_name=to))
    return node


def model_of(nodes, functions, **more):
    model = graph_model(nodes, X, **more)
    model.ir_version = 10
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.functions.extend(functions)
    return model


def test_attributes_pass_through_nested_functions_with_their_defaults():
    leaky = referring(make_node("LeakyRelu", ["a"], ["b"]), "alpha", AttributeProto.FLOAT, "slope")
    inner = referring(call("Inner", ["a"], ["b"]), "slope", AttributeProto.FLOAT, "outer")
    functions = [
        function("Inner", [leaky], attribute_protos=[helper.make_attribute("slope", 0.5)]),
        function("Outer", [inner], attributes=["outer"]),
        function("Bare", [leaky], attributes=["slope"]),
    ]
    nodes = [
        call("Outer", outputs=["given"], outer=0.25),
        call("Outer", outputs=["default"]),
        call("Bare", outputs=["the operator's"]),
    ]
    slopes = {"given": 0.25, "default": 0.5, "the operator's": 0.01}
    have = run_on_engine(Model.load(model_of(nodes, functions, outputs=slopes)).split(), X)
    assert_same_outputs(have, {name: np.maximum(X["x"], X["x"] * slope) for name, slope in slopes.items()})


def test_overloads_are_told_apart():
    functions = [function("F", [make_node(op, ["a"], ["b"])], overload=op) for op in ("Neg", "Abs")]
    nodes = [call("F", outputs=["t"], overload="Abs"), call("F", ["t"], overload="Neg")]
    have = run_on_engine(Model.load(model_of(nodes, functions)).split(), X)
    assert np.array_equal(have["y"], -abs(X["x"]))


def test_a_function_keeps_its_own_opset():
    """Softmax flattens in opset 11, and takes one axis in 17."""
    old = function("Old", [make_node("Softmax", ["a"], ["b"], axis=1)], opset=11)
    nodes = [call("Old"), make_node("Softmax", ["x"], ["z"], axis=1)]
    have = run_on_engine(Model.load(model_of(nodes, [old], outputs=["y", "z"])).split(), X)
    want = {
        name: oracle(graph_model([make_node("Softmax", ["x"], ["y"], axis=1)], X, opset=opset), X)["y"]
        for name, opset in (("y", 11), ("z", 17))
    }
    assert_same_outputs(have, want)


def test_a_call_may_leave_out_inputs_and_outputs():
    body = [make_node("Clip", ["a", "low", "high"], ["b"]), make_node("Unheard", ["a"], ["unused"])]
    clip = function("Clip", body, ["a", "low", "high"], ["unused", "b"])
    model = model_of([call("Clip", ["x", "", "top"], ["", "y"])], [clip], weights={"top": np.float32(1)})
    assert np.array_equal(run_on_engine(Model.load(model).split(), X)["y"], X["x"].clip(max=1))


def test_weights_passed_as_attributes_stay_out_of_the_skeleton():
    constant = referring(make_node("Constant", [], ["w"]), "value", AttributeProto.TENSOR, "weight")
    scale = function("Scale", [constant, make_node("Mul", ["a", "w"], ["b"])], attributes=["weight"])
    skeletons = set()
    for factors in ((2, 2), (3, 5)):
        first, second = (numpy_helper.from_array(np.float32(factor)) for factor in factors)
        nodes = [call("Scale", outputs=["t"], weight=first), call("Scale", ["t"], weight=second)]
        skeletons.add(assert_matches_oracle(model_of(nodes, [scale]), X).skeleton)
    assert len(skeletons) == 1


def test_an_error_names_the_call_and_the_node_inside():
    broken = function("F", [make_node("Softmax", ["a"], ["b"], "inner", axis=7)])
    with pytest.raises(InputError, match=r"^node 1 \(own.F\) > node 'inner' \(Softmax\): axis 7"):
        Model.load(model_of([make_node("Relu", ["x"], ["t"]), call("F", ["t"])], [broken])).split()


def test_recursion_is_refused():
    functions = [function("F", [call("G", ["a"], ["b"])]), function("G", [call("F", ["a"], ["b"])])]
    with pytest.raises(InputError, match="'F' calls itself"):
        Model.load(model_of([call("F")], functions)).split()


def tower(height, width):
    """Each function calls the one below it `width` times."""
    names = ["a", *(f"t{number}" for number in range(1, width)), "b"]
    functions = [function("F1", [make_node("Neg", ["a"], ["b"])])]
    for level in range(1, height):
        calls = [call(f"F{level}", [names[at]], [names[at + 1]]) for at in range(width)]
        functions.append(function(f"F{level + 1}", calls))
    return Model.load(model_of([call(f"F{height}")], functions))


def test_nesting_is_limited():
    assert np.array_equal(run_on_engine(tower(MAX_NESTING, 1).split(), X)["y"], -X["x"])
    with pytest.raises(InputError, match=f"nested past the limit of {MAX_NESTING}"):
        tower(MAX_NESTING + 1, 1).split()


def test_a_model_that_would_expand_without_end_is_refused_unexpanded():
    started = time.process_time()
    with pytest.raises(InputError, match="over 200,000 nodes"):
        tower(40, 2).split()
    assert time.process_time() - started < 0.5


@pytest.mark.parametrize("opset", [12, 13, 17, 21])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_a_loss_runs_through_its_definition_in_any_opset(opset, reduction):
    feeds = X | {"labels": np.array([[0, 1, 2, 1], [2, 2, 0, 1]])}
    node = make_node(
        "SoftmaxCrossEntropyLoss", ["x", "labels", "w"], ["y", "logs"], reduction=reduction, ignore_index=1
    )
    weights = {"w": np.array([0.5, 2, 3], np.float32)}
    assert_matches_oracle(graph_model([node], feeds, ["y", "logs"], weights, opset), feeds)


def test_a_definition_takes_the_operators_default_attributes():
    nodes = [make_node("HannWindow", ["size"], ["w"]), make_node("Mul", ["x", "w"], ["y"])]
    split = assert_matches_oracle(graph_model(nodes, X, weights={"size": np.int64(4)}), X)
    assert [node.op for node in skeleton.decode(split.skeleton).nodes] == ["Mul"]


@pytest.mark.parametrize(
    ("inputs", "attributes", "cause"),
    [
        (["x", "labels"], {"unheard": 1}, "Unrecognized attribute: unheard"),
        (["x"], {}, "input size 1"),
        (["x", "x"], {}, "Target rank"),
        (["x", "labels"], {"reduction": "median"}, "reduction='median'"),
    ],
)
def test_a_node_that_its_definition_does_not_cover_is_refused_by_name(inputs, attributes, cause):
    node = make_node("NegativeLogLikelihoodLoss", inputs, ["y"], "loss", **attributes)
    model = graph_model([node], X, weights={"labels": np.zeros((2, 4), np.int64)})
    with pytest.raises(InputError, match=rf"^node 'loss' \(NegativeLogLikelihoodLoss\): .*{cause}"):
        Model.load(model).split()


def test_an_error_inside_a_definition_names_the_users_node():
    node = make_node("AffineGrid", ["x", "size"], ["y"], "grid")
    model = graph_model([node], X, weights={"size": [1, 1, 2, 2]}, opset=20)
    with pytest.raises(InputError, match=r"^node 'grid' \(AffineGrid\): ONNX defines it through "):
        Model.load(model).split()


def test_a_model_with_a_byte_changed_splits_or_gives_one_line():
    leaky = referring(make_node("LeakyRelu", ["a"], ["b"]), "alpha", AttributeProto.FLOAT, "slope")
    branch = helper.make_graph([call("F", slope=0.1, outputs=["r"])], "", [], [onnx.ValueInfoProto(name="r")])
    nodes = [
        make_node("If", ["c"], ["t"], then_branch=branch, else_branch=branch),
        make_node("NegativeLogLikelihoodLoss", ["t", "labels"], ["y"], reduction="sum"),
    ]
    weights = {"c": True, "labels": np.zeros((2, 4), np.int32)}
    original = model_of(nodes, [function("F", [leaky])], weights=weights).SerializeToString()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        data = bytearray(original)
        data[rng.integers(len(data))] = rng.integers(256)
        try:
            Model.load(bytes(data)).split()
        except InputError as error:
            assert "\n" not in str(error)
            refused += 1
    assert 500 < refused < 1500
