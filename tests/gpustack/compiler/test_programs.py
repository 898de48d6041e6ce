"""What the compiler makes of a whole graph: its jobs, its memory and its edge cases."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx.helper import make_node

import grt_models
from gpuspec import shader_code
from gpustack.compiler.ir import MAX_TERMS
from gpustack.program import Region
from grt.model import Model
from support.networks import assert_matches_oracle, compiled, graph_model, run_on_engine, small_network

X = {"x": np.linspace(-2, 2, 24, dtype=np.float32).reshape(2, 3, 4)}


def labels(nodes, outputs=("y",), weights=None):
    split = assert_matches_oracle(graph_model(nodes, X, outputs, weights), X)
    return [job.label for job in compiled(split).jobs]


def test_elementwise_consumers_join_their_producer():
    program = compiled(Model.load(small_network(0)).split())
    assert [job.label for job in program.jobs] == [
        "Layout",
        "Conv+Relu",
        "Conv+Add",
        "MaxPool+Flatten",
        "Gemm",
    ]
    assert [job.label for job in program.setup_jobs] == ["Layout"] * 2


def test_a_value_that_one_job_uses_twice_is_not_stored():
    nodes = [
        make_node("MatMul", ["x", "w"], ["h"]),
        make_node("Erf", ["h"], ["e"]),
        make_node("Mul", ["h", "e"], ["y"]),
    ]
    assert labels(nodes, weights={"w": np.eye(4, dtype=np.float32)}) == ["MatMul+Erf+Mul"]


def test_views_cost_no_job():
    nodes = [
        make_node("Transpose", ["x"], ["a"], perm=[2, 0, 1]),
        make_node("Reshape", ["a", "shape"], ["b"]),
        make_node("Slice", ["b", "one", "three"], ["c"]),
        make_node("Relu", ["c"], ["d"]),
        make_node("Flatten", ["d"], ["y"], axis=0),
    ]
    assert labels(nodes, weights={"shape": [4, 6], "one": [1], "three": [3]}) == ["Relu"]


def test_a_long_elementwise_run_is_cut_into_bounded_shaders():
    names = ["x", *(f"t{number}" for number in range(1500)), "y"]
    nodes = [make_node("Add", [a, "x"], [b]) for a, b in itertools.pairwise(names)]
    jobs = compiled(assert_matches_oracle(graph_model(nodes, X), X)).jobs
    assert len(jobs) < len(nodes) / 10
    assert max(len(shader_code.decode(job.code).program) for job in jobs) <= MAX_TERMS


def test_outputs_may_be_inputs_weights_constants_and_repeats():
    feeds = X | {"unused": np.zeros(3, np.int64), "empty": np.zeros((0, 2), np.float32)}
    nodes = [
        make_node("Constant", [], ["number"], value_float=2.5),
        make_node("Constant", [], ["list"], value_ints=[1, 2]),
        make_node("Relu", ["x"], ["y"]),
        make_node("Identity", ["y"], ["same"]),
        make_node("Relu", ["empty"], ["nothing"]),
    ]
    outputs = ["x", "w", "number", "list", "y", "same", "y", "nothing", "empty"]
    model = graph_model(nodes, feeds, outputs, {"w": np.arange(3)})
    split = Model.load(model).split()
    got = run_on_engine(split, feeds)
    positive = np.maximum(X["x"], 0)
    wanted = [X["x"], [0, 1, 2], 2.5, [1, 2], positive, positive, positive, feeds["empty"], feeds["empty"]]
    for name, value in zip(outputs, wanted, strict=True):
        assert np.array_equal(got[name], value), name
    program = compiled(split)
    assert [info.name for info in split.outputs] == outputs
    assert len(program.inputs) == 3
    assert {tensor.place.region for tensor in program.outputs} == {Region.OUTPUTS}
    assert len({tensor.place for tensor in program.outputs[:7]}) == 7


def test_places_are_aligned_inside_their_regions_and_never_alias_within_a_job():
    program = compiled(Model.load(grt_models.build("squeezenet")).split())
    for job in program.jobs:
        for place in job.buffers:
            assert place.offset % 64 == 0
            assert 0 < place.size <= program.region_sizes[place.region] - place.offset
        for a, b in itertools.combinations(job.buffers, 2):
            assert a.region != b.region or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


@pytest.mark.parametrize("layers", [3, 1000])
def test_a_chain_has_a_job_per_layer_and_reuses_its_arena(layers):
    feeds = {"input": np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 16)}
    program = compiled(assert_matches_oracle(grt_models.chain(layers), feeds))
    assert len(program.jobs) == layers
    assert program.region_sizes[Region.ARENA] == 2 * 64


def test_another_process_compiles_the_same_program_without_numpy_or_onnx():
    split = Model.load(small_network(0)).split()
    script = """
import pickle, sys
from gpustack import compiler, skeleton
program = compiler.compile_skeleton(skeleton.decode(sys.stdin.buffer.read()), 0x6000, 8)
pickle.dump((program, {"numpy", "onnx"} & set(sys.modules)), sys.stdout.buffer)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], input=split.skeleton, capture_output=True, check=True
    )
    assert pickle.loads(done.stdout) == (compiled(split), set())
