"""Branches, loops and sequences, which the host resolves before anything is sent."""

import time

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from gpustack import skeleton
from grt.errors import InputError
from grt.model import Model
from grt.model.flatten import loops
from support.networks import assert_matches_oracle, graph_model, run_on_engine

X = {"x": np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, 3, 4)}
_PORTS = {"i": (TensorProto.INT64, []), "go": (TensorProto.BOOL, [])}


def body(nodes, inputs=(), outputs=("r",), **weights):
    ports = [helper.make_tensor_value_info(name, *_PORTS.get(name, (1, None))) for name in inputs]
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    return helper.make_graph(nodes, "body", ports, [onnx.ValueInfoProto(name=n) for n in outputs], stored)


def unary(op, source="x", result="r"):
    return body([make_node(op, [source], [result])], outputs=[result])


def choice(condition, then, otherwise, result="y"):
    return make_node("If", [condition], [result], "choice", then_branch=then, else_branch=otherwise)


def operators(split):
    return [node.op for node in skeleton.decode(split.skeleton).nodes]


@pytest.mark.parametrize(("rows", "op"), [(1, "Neg"), (2, "Abs"), (3, "Exp")])
def test_nested_branches_follow_a_shape_and_capture_from_every_scope(rows, op):
    inner = [
        make_node("Equal", ["rows", "two"], ["pair"]),
        choice("pair", unary("Abs", "t", "s"), unary("Exp", "t", "s"), "r"),
    ]
    nodes = [
        make_node("Tanh", ["x"], ["t"]),
        make_node("Shape", ["x"], ["rows"], end=1),
        make_node("Equal", ["rows", "one"], ["single"]),
        choice("single", unary("Neg", "t"), body(inner, two=[2])),
    ]
    feeds = {"x": np.linspace(-1, 1, rows * 2, dtype=np.float32).reshape(rows, 2)}
    split = assert_matches_oracle(graph_model(nodes, feeds, weights={"one": [1]}), feeds)
    assert operators(split) == ["Tanh", op]


def test_the_branch_that_is_not_taken_may_hold_anything():
    junk = body([make_node("Unheard", ["nowhere"], ["r"]), make_node("Neg", ["r"], ["r"])], text=["a"])
    model = graph_model([choice("c", junk, unary("Neg"))], X, weights={"c": False})
    assert np.array_equal(run_on_engine(Model.load(model).split(), X)["y"], -X["x"])


def test_a_pin_settles_a_branch_on_data():
    nodes = [make_node("Equal", ["rate", "usual"], ["c"]), choice("c", unary("Neg"), unary("Abs"))]
    model = Model.load(graph_model(nodes, X | {"rate": np.array(0)}, weights={"usual": 16000}))
    assert {"Neg", "Abs"} <= set(operators(model.split()))
    assert [operators(model.split(pins={"rate": rate})) for rate in (16000, 8000)] == [["Neg"], ["Abs"]]


def test_a_branchs_own_weight_hides_an_outer_one():
    branch = body([make_node("Mul", ["x", "w"], ["r"])], w=np.float32(2))
    nodes = [choice("c", branch, branch, "t"), make_node("Add", ["t", "w"], ["y"])]
    model = graph_model(nodes, X, weights={"c": True, "w": np.float32(7)})
    assert np.array_equal(run_on_engine(Model.load(model).split(), X)["y"], X["x"] * 2 + 7)


def recurrence(count, first, going, outputs=("y", "all"), **weights):
    step = [
        make_node("Transpose", ["w"], ["turned"]),
        make_node("MatMul", ["h", "turned"], ["m"]),
        make_node("Tanh", ["m"], ["next"]),
        make_node("Neg", ["next"], ["seen"]),
        going,
    ]
    graph = body(step, ["i", "go", "h"], ["on", "next", "seen"])
    node = make_node("Loop", [count, first, "x"], outputs, "loop", body=graph)
    weights["w"] = np.random.default_rng(0).random((4, 4), np.float32)
    return graph_model([node], X, outputs, weights | {"yes": True, "no": False})


ALWAYS = make_node("Identity", ["go"], ["on"])
BELOW = make_node("Less", ["i", "last"], ["on"])


@pytest.mark.parametrize(
    ("count", "first", "going", "trips"),
    [("n", "", ALWAYS, 5), ("n", "yes", ALWAYS, 5), ("", "yes", BELOW, 3), ("n", "yes", BELOW, 3)],
)
def test_a_loop_is_unrolled_and_stores_its_weight_once(count, first, going, trips):
    split = assert_matches_oracle(recurrence(count, first, going, n=5, last=2), X)
    assert operators(split).count("MatMul") == trips
    assert len(list(split.weights())) == 1


def test_a_loop_that_never_runs_passes_its_state_on():
    split = Model.load(recurrence("n", "no", ALWAYS, ["y"], n=5)).split()
    assert np.array_equal(run_on_engine(split, X)["y"], X["x"])


@pytest.mark.parametrize(
    ("count", "first", "going", "cause"),
    [
        ("n", "no", ALWAYS, "never runs"),
        ("n", "", BELOW, "runtimes differ"),
        ("huge", "yes", ALWAYS, "more than 4,096 times"),
        ("w", "yes", ALWAYS, "must be one value"),
    ],
)
def test_a_loop_that_cannot_be_unrolled_is_refused(count, first, going, cause):
    with pytest.raises(InputError, match=rf"^node 'loop' \(Loop\): .*{cause}"):
        Model.load(recurrence(count, first, going, n=5, last=2, huge=2**63 - 1)).split()


def counter(trips):
    step = [make_node("Add", ["h", "one"], ["next"]), make_node("Less", ["next", "end"], ["on"])]
    nodes = [
        make_node("Loop", ["", "yes", "zero"], ["n"], body=body(step, ["i", "go", "h"], ["on", "next"])),
        make_node("Add", ["x", "n"], ["y"]),
    ]
    weights = {"yes": True, "zero": np.float32(0), "one": np.float32(1), "end": np.float32(trips)}
    return Model.load(graph_model(nodes, X, weights=weights))


def test_the_trips_of_a_loop_are_limited(monkeypatch):
    monkeypatch.setattr(loops, "MAX_TRIPS", 300)
    assert np.array_equal(run_on_engine(counter(300).split(), X)["y"], X["x"] + 300)
    with pytest.raises(InputError, match="more than 300 times"):
        counter(301).split()


def test_a_long_loop_over_a_long_body_is_refused_after_one_trip():
    step = [make_node("Neg", [f"h{at or ''}"], [f"h{at + 1}"]) for at in range(100)]
    node = make_node("Loop", ["n", "", "x"], ["y"], body=body(step, ["i", "go", "h"], ["go", "h100"]))
    started = time.process_time()
    with pytest.raises(InputError, match="over 200,000 nodes"):
        Model.load(graph_model([node], X, weights={"n": 2001})).split()
    assert time.process_time() - started < 0.5


@pytest.mark.parametrize(
    "courses",
    [
        {},
        {"scan_input_axes": [1, -2], "scan_input_directions": [1, 0]},
        {"scan_input_axes": [2, 2], "scan_output_axes": [-1], "scan_output_directions": [1]},
    ],
)
def test_a_scan_runs_along_any_axis_in_either_direction(courses):
    step = [
        make_node("Sub", ["a", "h"], ["d"]),
        make_node("Mul", ["d", "b"], ["seen"]),
        make_node("ReduceMean", ["seen"], ["next"], keepdims=0),
    ]
    graph = body(step, ["h", "a", "b"], ["next", "seen"])
    node = make_node("Scan", ["start", "x", "x"], ["y", "all"], body=graph, num_scan_inputs=2, **courses)
    assert_matches_oracle(graph_model([node], X, ["y", "all"], {"start": np.float32(1)}), X)


@pytest.mark.parametrize(
    ("sizes", "keepdims", "new_axis"), [(None, 0, 1), (None, 1, 0), (3, 1, 0), ([1, 0, 3], 1, 0), (2, 1, 1)]
)
def test_sequences_are_cut_edited_and_joined(sizes, keepdims, new_axis):
    nodes = [
        make_node("SplitToSequence", ["x", "sizes" if sizes else ""], ["s"], axis=-1, keepdims=keepdims),
        make_node("SequenceAt", ["s", "last"], ["tail"]),
        make_node("Neg", ["tail"], ["negated"]),
        make_node("SequenceInsert", ["s", "negated", "last"], ["longer"]),
        make_node("SequenceErase", ["longer", "zero"], ["shorter"]),
        make_node("SequenceInsert", ["shorter", "tail"], ["final"]),
        make_node("SequenceLength", ["final"], ["length"]),
        make_node("ConcatFromSequence", ["final"], ["y"], axis=-1, new_axis=new_axis),
    ]
    weights = {"sizes": sizes or 0, "last": -1, "zero": 0}
    assert_matches_oracle(graph_model(nodes, X, ["y", "length"], weights), X)


def test_a_sequence_is_mapped_through_a_loop_that_builds_another():
    nodes = [
        make_node("Abs", ["x"], ["t"]),
        make_node("SequenceConstruct", ["x", "t"], ["s"]),
        make_node("SequenceMap", ["s"], ["mapped"], body=body([make_node("Exp", ["a"], ["r"])], ["a"])),
        make_node("ConcatFromSequence", ["mapped"], ["y"], axis=0),
    ]
    nodes[2].attribute[0].g.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_matches_oracle(graph_model(nodes, X), X)


@pytest.mark.parametrize(("given", "sign"), [(["x"], 1), ([], -1)])
def test_a_branch_may_ask_whether_an_optional_has_a_value(given, sign):
    nodes = [
        make_node("Optional", given, ["maybe"], type=helper.make_tensor_type_proto(TensorProto.FLOAT, None)),
        make_node("OptionalHasElement", ["maybe"], ["c"]),
        choice("c", unary("OptionalGetElement", "maybe"), unary("Neg")),
    ]
    assert np.array_equal(run_on_engine(Model.load(graph_model(nodes, X)).split(), X)["y"], sign * X["x"])


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (make_node("SequenceAt", ["s", "two"], ["y"]), "2 tensors has no position 2"),
        (make_node("SequenceAt", ["x", "two"], ["y"]), "given a tensor where it needs a sequence"),
        (make_node("Relu", ["s"], ["y"]), "given a sequence where it needs a tensor"),
        (make_node("SequenceInsert", ["s", "two"], ["y"]), "float32 cannot hold int64"),
        (make_node("SequenceLength", ["s"], ["y"], axis=0), "attribute 'axis'"),
        (make_node("Identity", ["s"], ["y"]), "output 'y' is not a plain tensor"),
    ],
)
def test_a_misused_sequence_is_refused(node, cause):
    nodes = [make_node("SplitToSequence", ["x"], ["s"]), node]
    with pytest.raises(InputError, match=cause):
        Model.load(graph_model(nodes, X, weights={"two": 2})).split()
