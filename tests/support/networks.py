"""Networks to test with, a way to run them with no GPU, and onnxruntime as the judge of every answer."""

import itertools
import math
import os
from functools import cache

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from gpuspec import shader_code
from gpustack import skeleton
from gpustack.compiler import compile_skeleton
from gpustack.program import Place, Region
from grt import engine_build
from grt.inference.stand_in.library import open_real_session
from grt.model import Model
from grt.model.inputs import conform
from replayer.sizes import CheckFailed, Sizes
from simgpu.engine import JobBuffer
from simgpu.engine.varying_job import prepare_job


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
    session = open_real_session(source, options)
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
    prepare_job(engine or default_engine(), shader_code.decode(job.code), list(map(JobBuffer, buffers)))()


class OnEngine:
    """A split model whose jobs run straight on the engine: one by one at first, and then as a chain."""

    _region_numbers = itertools.count()

    def __init__(self, split, engine=None, seed=None):
        self.split, self.engine, self.program = split, engine or default_engine(), compiled(split)
        program = self.program
        # An engine outlives its models, and may take an address for the memory that it first saw there.
        self._bases = {region: next(self._region_numbers) << 40 for region in Region}
        # Memory starts as NaNs, so that a read of anything unwritten shows. Not all of a large bound is used.
        self.regions = {region: np.zeros(size, np.uint8) for region, size in program.region_sizes.items()}
        for memory in self.regions.values():
            memory[: 64 << 20] = 0xFF
        for tensor, value in zip(program.weights, split.weights(), strict=True):
            assert value.shape == tensor.shape
            self.write(tensor, value)
        for job in program.setup_jobs:
            self.prepare(job)()
        self.kernels, self.chain, self.sizes = [], None, None
        if table := program.size_table:
            capacities = [math.prod(tensor.shape) for tensor in program.inputs + program.outputs]
            self.sizes = Sizes(table.layout, lambda: self.memory(table.place).data, capacities)
            if seed is not None:
                self.sizes.seed(seed, 0)

    def address(self, place):
        return self._bases[place.region] + place.offset

    def memory(self, place):
        self.engine.release(self.address(place), place.size)
        return self.regions[place.region][place.offset : place.offset + place.size]

    def array(self, tensor, shape):
        return self.memory(tensor.place).view(tensor.dtype)[: math.prod(shape)].reshape(shape)

    def write(self, tensor, value):
        assert (value.dtype, value.flags.c_contiguous) == (tensor.dtype, True)
        self.array(tensor, value.shape)[...] = value

    def prepare(self, job):
        # Only the size table has an address, so the cuda engine keeps no copy of anything else.
        table = self.program.size_table and self.program.size_table.place
        buffers = [
            JobBuffer(self.memory(place).data, self.address(place) if place == table else None)
            for place in job.buffers
        ]
        return prepare_job(self.engine, shader_code.decode(job.code), buffers)

    def run_jobs(self):
        if self.kernels:
            self.chain = self.chain or self.engine.join(self.kernels)
            return self.chain()
        kernels = []
        for job in self.program.jobs:
            kernels.append(self.prepare(job))
            kernels[-1]()
        self.kernels = kernels
        return None

    def run(self, feeds):
        """Raises IndexError if a job flags a bad index, and SizeRefused if a check of sizes fails."""
        program, flag = self.program, Place(Region.STATUS, 0, 4)
        inputs = conform(feeds, self.split)
        self.memory(flag)[:] = 0
        if self.sizes:
            self.sizes.set_input_shapes(dict(enumerate(value.shape for value in inputs)))
            self.sizes.begin_run()
        for tensor, value in zip(program.inputs, inputs, strict=True):
            self.write(tensor, value)
        self.run_jobs()
        shapes = [tensor.shape for tensor in program.outputs]
        if self.sizes:
            try:
                self.sizes.end_run()
            except CheckFailed as failure:
                raise self.split.explain(failure.check) from None
            shapes = self.sizes.output_shapes
        if self.memory(flag).any():
            raise IndexError("a kernel clamped an index")
        outputs = zip(self.split.outputs, program.outputs, shapes, strict=True)
        return {info.name: self.array(tensor, shape).copy() for info, tensor, shape in outputs}


def run_on_engine(split, feeds, engine=None):
    return OnEngine(split, engine).run(feeds)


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
