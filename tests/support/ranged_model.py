"""A small model with all that needs the size table: ranges, a branch on data, and a size from data."""

from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

from grt.model import Model

DIMS = {"batch": range(1, 4), "length": range(3, 10)}


def _branch(op):
    node = helper.make_node(op, ["rest"], [op])
    return helper.make_graph([node], op, [], [onnx.ValueInfoProto(name=op)])


def ranged_model():
    """From "x" [batch, length, 4] to "y" [batch, length - 2, 4], and "found", where that is positive."""
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["mixed"]),
        helper.make_node("Slice", ["mixed", "two", "end", "one"], ["rest"]),
        helper.make_node("ReduceSum", ["x"], ["total"], keepdims=0),
        helper.make_node("Greater", ["total", "zero"], ["positive"]),
        helper.make_node("If", ["positive"], ["y"], then_branch=_branch("Tanh"), else_branch=_branch("Neg")),
        helper.make_node("Relu", ["y"], ["kept"]),
        helper.make_node("NonZero", ["kept"], ["found"]),
    ]
    weights = {"w": np.random.default_rng(0).standard_normal((4, 4), np.float32), "zero": np.float32(0)}
    weights |= {"one": [1], "two": [2], "end": [1 << 40]}
    graph = helper.make_graph(
        nodes,
        "ranged",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "length", 4])],
        [onnx.ValueInfoProto(name=name) for name in ("y", "found")],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@cache
def ranged_split():
    return Model.load(ranged_model()).split(dims=DIMS)


def ranged_feeds():
    """Yields inputs of several shapes, some of them twice, that take both branches."""
    numbers = np.random.default_rng(1)
    for number, shape in enumerate(((1, 3), (3, 9), (3, 9), (2, 5), (1, 3), (1, 3), (3, 4))):
        yield {"x": numbers.standard_normal((*shape, 4), np.float32) + np.float32((-1) ** number)}
