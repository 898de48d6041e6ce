"""Networks to test with, a way to run them with no GPU, and onnxruntime as the judge of every answer."""

import os
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gpuspec import shaders
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.program import Region
from grt import engine_build
from grt.model import Model
from grt.model.inputs import conform
from simgpu.engine import JobBuffer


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


def graph_model(nodes, feeds, outputs=("y",), weights=None, opset=17):
    """A model of the given nodes, with inputs typed after `feeds` and outputs left for inference."""
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    stored = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    graph = helper.make_graph(
        nodes, "test", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], stored
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def compiled(split):
    return compile_skeleton(skeleton.decode(split.skeleton), gpu_id=0x6000, cores=8)


@cache
def default_engine():
    """Set GRT_ENGINE to hold another against the oracle."""
    return engine_build.choose().start()


def run_job(job, buffers, engine=None):
    (engine or default_engine()).prepare(shaders.decode(job.code), list(map(JobBuffer, buffers)))()


def run_on_engine(split, feeds, engine=None):
    """Runs a split model's jobs straight on the engine. Raises IndexError if one flags a bad index."""
    program = compiled(split)
    # Memory starts as NaNs, so that a read of anything unwritten shows.
    regions = {region: np.full(size, 0xFF, np.uint8) for region, size in program.region_sizes.items()}
    regions[Region.STATUS][:] = 0

    def memory(place):
        return regions[place.region][place.offset : place.offset + place.size]

    def array(tensor):
        return memory(tensor.place).view(tensor.dtype).reshape(tensor.shape)

    for tensors, values in ((program.weights, split.weights()), (program.inputs, conform(feeds, split))):
        for tensor, value in zip(tensors, values, strict=True):
            assert (value.dtype, value.shape, value.flags.c_contiguous) == (tensor.dtype, tensor.shape, True)
            array(tensor)[...] = value
    for job in program.setup_jobs + program.jobs:
        run_job(job, [memory(place).data for place in job.buffers], engine)
    if regions[Region.STATUS].any():
        raise IndexError("a kernel clamped an index")
    ports = zip(split.outputs, program.outputs, strict=True)
    return {port.name: array(tensor) for port, tensor in ports}


def assert_same_outputs(have, want, tolerance=1e-4):
    """Integers exactly, and floats relative to the largest finite value."""
    assert have.keys() == want.keys()
    for name, wanted in want.items():
        assert (have[name].dtype, have[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3))
            slack = max(tolerance, 4 * float(np.finfo(wanted.dtype).eps)) * largest
            np.testing.assert_allclose(have[name], wanted, rtol=0, atol=slack, err_msg=name)
        else:
            np.testing.assert_array_equal(have[name], wanted, err_msg=name)


def assert_matches_oracle(model, feeds, tolerance=1e-4):
    split = Model.load(model).split(shapes={name: array.shape for name, array in feeds.items()})
    assert_same_outputs(run_on_engine(split, feeds), oracle(model, feeds), tolerance)
    return split
