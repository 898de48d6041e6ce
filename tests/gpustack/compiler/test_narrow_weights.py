"""Floats of 16 bits stay that wide in GPU memory, and the cpu engine computes with them in C."""

import math
import random

import numpy as np
import pytest
from onnx import helper

from gpuspec import shader_code
from gpuspec.shaders import NARROW_FLOATS
from gpustack.compiler import views
from gpustack.compiler.emit import schedule
from gpustack.compiler.ir import cast, placeholder, stored
from gpustack.compiler.narrow_weights import unwidened
from gpustack.compiler.operators.indexing import gather
from gpustack.compiler.operators.matmul import product
from grt.model import Model
from grt.tensors.arrays import little_endian
from simgpu.engine.cpu import JobBatch
from simgpu.engine.reference import bind
from support.engines import cpu_engine
from support.networks import OnEngine, graph_model, oracle, run_on_engine


def noise(dtype, *shape):
    return (np.random.default_rng(shape).standard_normal(shape) / 2).astype(little_endian(dtype))


def evaluated(tensor, contents):
    """Returns a tensor's values, on the numpy engine. `contents` has those of the buffers with no kernels."""
    memory = {buffer: array.ravel().view("u1") for buffer, array in contents.items()}
    result = views.copy(tensor)
    for job in schedule([result.buffer], 0, 1):
        bind(job.shader, [memory.setdefault(it, np.zeros(it.size, "u1")).data for it in job.buffers])()
    return memory[result.buffer].view(result.dtype).reshape(result.shape)


def random_view(draw, tensor, array):
    for _ in range(draw.randint(0, 3)):
        kind, axis = draw.random(), draw.randrange(array.ndim)
        if kind < 0.35:
            order = draw.sample(range(array.ndim), array.ndim)
            tensor, array = views.transpose(tensor, order), array.transpose(order)
        elif kind < 0.7:
            size = array.shape[axis]
            positions = range(draw.randrange(size // 2 + 1), size, draw.choice((1, 1, 2)))
            positions = positions[:: draw.choice((1, 1, -1))]
            tensor, array = views.select(tensor, axis, positions), array.take(positions, axis)
        else:
            array = array.reshape(math.gcd(array.size, draw.choice((2, 3, 4, 6, 12))), -1)
            tensor = views.reshape(tensor, array.shape)
    return tensor, array


def test_any_view_of_a_cast_is_read_from_16_bits():
    numbers, copied = np.arange(4 * 6 * 8, dtype=np.float16).reshape(4, 6, 8), 0
    for seed in range(300):
        draw, weight = random.Random(seed), placeholder("float16", numbers.shape, known=True)
        tensor, want = random_view(draw, weight, numbers)
        tensor, want = random_view(draw, stored(cast(tensor, "float32")), want)
        narrow = unwidened(tensor)
        np.testing.assert_array_equal(evaluated(narrow, {weight.buffer: numbers}), want, strict=True)
        copied += narrow.buffer is not weight.buffer
    assert 0 < copied < 100


def weight_copies(results):
    """Returns the types of the copies of weights that the results' main ops read."""
    jobs = schedule([stored(result).buffer for result in results], 0, 1)
    return list(
        {
            job.buffers[view.buffer]: view.dtype
            for job in jobs
            for view in job.shader.operands
            if view.shape and job.buffers[view.buffer].known and not job.buffers[0].known
        }.values()
    )


@pytest.mark.parametrize("dtype", NARROW_FLOATS)
@pytest.mark.parametrize("heights", [(1, 64), (64, 1)])
def test_products_of_any_height_share_one_narrow_copy(dtype, heights):
    weight = placeholder(dtype, (48, 32), known=True)
    rows = [placeholder("float32", (height, 32), known=False) for height in heights]
    results = [product(x, views.transpose(cast(weight, "float32"), (1, 0))) for x in rows]
    assert weight_copies(results) == [dtype]


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, "float32"])
def test_a_tied_table_is_kept_once(dtype):
    table = stored(cast(placeholder(dtype, (48, 32), known=True), "float32"))
    rows = gather(table, placeholder("int64", (64,), known=False), 0)
    assert weight_copies([product(rows, views.transpose(table, (1, 0)))]) == [dtype]


def network(dtype):
    """Returns a model with each kind of main op, its feeds, and its weights."""
    node = helper.make_node
    nodes = [
        node("Conv", ["x", "filters"], ["a"], pads=[1] * 4),
        node("Conv", ["a", "depthwise"], ["b"], group=16),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2]),
        node("AveragePool", ["c"], ["d"], kernel_shape=[2, 2]),
        node("Gather", ["table", "ids"], ["e"]),
        node("MatMul", ["d", "e"], ["f"]),
        node("LayerNormalization", ["f", "scale"], ["g"]),
        node("Pow", ["g", "two"], ["h"]),
        node("MatMul", ["h", "dense"], ["i"]),
        node("Softmax", ["i"], ["j"]),
        node("ReduceSum", ["j", "axes"], ["y"]),
    ]
    shapes = {"filters": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3), "table": (9, 24), "dense": (24, 20)}
    weights = {name: noise("bfloat16", *shape) for name, shape in (shapes | {"scale": (24,)}).items()}
    weights = {name: value.astype("f").astype(dtype) for name, value in weights.items()}
    weights |= {"two": np.array(2, dtype), "axes": np.array([1])}
    feeds = {"x": noise("bfloat16", 2, 16, 9, 9).astype("f").astype(dtype), "ids": np.arange(5)}
    return graph_model(nodes, feeds, weights=weights), feeds


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.01), ("bfloat16", 0.08)])
def test_a_whole_network_runs_in_c(dtype, tolerance):
    model, feeds = network(dtype)
    split = Model.load(model).split()
    have, want = run_on_engine(split, feeds)["y"], oracle(*network("float32"))["y"]
    assert have.dtype == dtype
    np.testing.assert_allclose(have.astype("f"), want, atol=tolerance * want.max())
    running = OnEngine(split, cpu_engine())
    for job in (*running.program.setup_jobs, *running.program.jobs):
        assert isinstance(running.prepare(job), JobBatch), job.label
    assert {shader_code.decode(job.code).output.dtype for job in running.program.setup_jobs} == {dtype}
