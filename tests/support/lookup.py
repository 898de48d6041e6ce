"""A small model with a dynamic shape."""

import numpy as np
from onnx import helper

from support.networks import graph_model


def lookup_model():
    """Dynamic in its length, with two outputs."""
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Relu", ["rows"], ["y"]),
    ]
    weights = {"table": np.random.default_rng(1).standard_normal((10, 4), np.float32)}
    model = graph_model(nodes, {"ids": np.zeros(3, np.int64)}, ("y", "rows"), weights)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "length"
    return model
