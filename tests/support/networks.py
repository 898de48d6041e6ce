"""A small network to test with, and onnxruntime as the judge of every answer."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


def small_network(seed):
    """A residual CNN from "x" [1, 3, 16, 16] to "y" [1, 10]. The seed changes only the weights."""
    rng = np.random.default_rng(seed)
    shapes = {"k1": (8, 3, 3, 3), "b1": (8,), "k2": (8, 8, 3, 3), "dense": (512, 10), "bias": (10,)}
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 8, name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["x", "k1", "b1"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "k2"], ["c"], pads=[1] * 4),
        helper.make_node("Add", ["b", "c"], ["d"]),
        helper.make_node("MaxPool", ["d"], ["e"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["e"], ["f"]),
        helper.make_node("Gemm", ["f", "dense", "bias"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 3, 16, 16])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [1, 10])
    graph = helper.make_graph(nodes, "small", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def oracle(model, feeds):
    """onnxruntime's outputs by name, for a ModelProto, its bytes or its path."""
    if isinstance(model, onnx.ModelProto):
        model = model.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # Its graph rewrites could only stand between a test and the operators' own definitions.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, bytes) else os.fspath(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_outputs()]
    return dict(zip(names, session.run(None, dict(feeds)), strict=True))
