"""A model past a limit is refused before anything large is allocated or computed."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from grt.errors import InputError
from grt.model import Model
from grt.model.flatten import flat_graph
from grt.model.load.nodes import MAX_GRAPH_NODES
from support.networks import graph_model

X = {"x": np.ones(1, np.float32)}


@pytest.fixture
def nothing_large():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20


def folded(nodes, shape, structural):
    """`nodes` make "c" of "big", and its sum is then a weight, or decides a shape."""
    nodes = [
        make_node("ConstantOfShape", ["shape"], ["big"]),
        *nodes,
        make_node("ReduceSum", ["c"], ["sum"]),
        make_node("Cast", ["sum"], ["count"], to=7),
        make_node("Reshape", ["count", "one"], ["repeats"]),
        make_node("Tile", ["x", "repeats"], ["y"]) if structural else make_node("Add", ["x", "sum"], ["y"]),
    ]
    return Model.load(graph_model(nodes, X, weights={"shape": shape, "one": [1]}))


@pytest.mark.usefixtures("nothing_large")
def test_the_work_on_constants_is_limited():
    product = [make_node("MatMul", ["big", "big"], ["c"])]
    folded(product, [2900, 2900], structural=False).split()
    for structural in (False, True):
        with pytest.raises(InputError, match=r"takes 5\.\de\+10 operations, and the limit is 5e\+10"):
            folded(product, [2950, 2950], structural).split()


@pytest.mark.usefixtures("nothing_large")
def test_the_memory_for_constants_is_limited():
    """A running sum holds its operand and its result at once."""
    nodes = [make_node("CumSum", ["big", "axis"], ["t"]), make_node("CumSum", ["t", "axis"], ["c"])]
    nodes.append(make_node("Constant", [], ["axis"], value_int=0))
    folded(nodes, [447 << 20], structural=False).split()
    for structural in (False, True):
        with pytest.raises(InputError, match=r"over 3\.5 GiB of memory"):
            folded(nodes, [449 << 20], structural).split()


@pytest.mark.usefixtures("nothing_large")
def test_a_constant_too_large_for_the_gpu_is_refused():
    with pytest.raises(InputError, match=r"ConstantOfShape.*exceeds the limit of 1,024 GiB"):
        folded([make_node("Neg", ["big"], ["c"])], [10**6, 10**6], structural=False).split()


def test_a_file_with_too_many_nodes_is_refused_unread():
    model = graph_model([make_node("Neg", ["x"], ["y"])], X)
    model.graph.MergeFromString(onnx.GraphProto(node=model.graph.node).SerializeToString() * MAX_GRAPH_NODES)
    with pytest.raises(InputError, match="over 200,000 nodes"):
        Model.load(model)


def test_only_nodes_that_depend_on_the_inputs_count_against_the_gpus_limit(monkeypatch):
    def chain(length):
        nodes = [make_node("Neg", ["w"], ["folded"]), make_node("Add", ["x", "folded"], ["t1"])]
        nodes += [make_node("Neg", [f"t{at}"], [f"t{at + 1}"]) for at in range(1, length)]
        return Model.load(graph_model(nodes, X, [f"t{length}"], {"w": np.float32(1)}))

    monkeypatch.setattr(flat_graph, "MAX_NODES", 100)
    chain(100).split()
    with pytest.raises(InputError, match=r"over 100 nodes that depend on its inputs"):
        chain(101).split()
