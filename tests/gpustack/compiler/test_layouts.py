"""Layouts, packing, and what moves into the set-up."""

import numpy as np
import pytest
from onnx.helper import make_node

from gpuspec import shader_code, shaders
from gpustack.program import Region
from grt.model import Model
from support.networks import assert_matches_oracle, compiled, graph_model, run_on_engine

RNG = np.random.default_rng(0)


def real(*shape):
    return RNG.standard_normal(shape, np.float32)


def checked(nodes, x, **weights):
    return compiled(assert_matches_oracle(graph_model(nodes, {"x": x}, weights=weights), {"x": x}))


def main_ops(jobs):
    return [shader_code.decode(job.code).main_op for job in jobs]


@pytest.mark.parametrize(("side", "stride", "tile"), [(30, 1, 4), (9, 1, 2), (2, 1, 0), (30, 2, 0)])
def test_winograd_is_used_where_it_pays(side, stride, tile):
    conv = make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4, strides=[stride] * 2)
    program = checked([conv], real(1, 24, side, side), w=real(20, 24, 3, 3))
    assert main_ops(program.setup_jobs) == [shaders.Pack(1, tile, keeps_taps=bool(tile))]
    assert main_ops(program.jobs)[-1].tile == tile


def test_integer_convolutions_stay_exact():
    x, w = (RNG.integers(0, 256, shape, np.uint8) for shape in ((1, 16, 30, 30), (16, 16, 3, 3)))
    program = checked([make_node("ConvInteger", ["x", "w"], ["y"])], x, w=w)
    assert shaders.IntegerProduct() in main_ops(program.jobs)


def test_a_weight_is_packed_once_for_all_its_readers_and_not_for_a_single_row():
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    assert main_ops(checked(nodes, real(9, 32), w=real(32, 32)).setup_jobs) == [shaders.Pack()]
    assert not checked(nodes, real(1, 32), w=real(32, 32)).setup_jobs


def test_packed_weights_take_the_room_of_those_already_packed():
    names = ["x", *"abcdefg", "y"]
    nodes = [make_node("MatMul", [names[n], f"w{n}"], [names[n + 1]]) for n in range(8)]
    program = checked(nodes, real(9, 64), **{f"w{n}": real(64, 64) for n in range(8)})
    assert program.region_sizes[Region.WEIGHTS] == 9 * 64 * 64 * 4


def test_a_weight_that_is_also_read_as_it_is_survives_its_packing():
    nodes = [make_node("MatMul", ["x", "w"], ["a"]), make_node("MatMul", ["a", "v"], ["b"])]
    checked([*nodes, make_node("Add", ["b", "w"], ["y"])], real(16, 16), w=real(16, 16), v=real(16, 16))


def test_images_are_laid_out_once_through_a_shuffle_an_enlargement_and_a_join():
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("Reshape", ["a", "apart"], ["b"]),
        make_node("Transpose", ["b"], ["c"], perm=[0, 2, 1, 3, 4]),
        make_node("Reshape", ["c", "whole"], ["d"]),
        make_node("Concat", ["a", "d"], ["e"], axis=1),
        make_node("Resize", ["e", "", "scales"], ["f"]),
        make_node("Conv", ["f", "v"], ["y"]),
    ]
    shapes = {"apart": [1, 2, 4, 5, 5], "whole": [1, 8, 5, 5], "scales": np.float32([1, 1, 2, 2])}
    program = checked(nodes, real(1, 3, 5, 5), w=real(8, 3, 1, 1), v=real(4, 16, 1, 1), **shapes)
    assert [number for number, job in enumerate(program.jobs) if "Layout" in job.label] == [0]


def test_a_nan_passes_through_a_fused_clamp():
    x = real(9, 16)
    x[3, 5] = np.nan
    nodes = [make_node("MatMul", ["x", "w"], ["h"]), make_node("Relu", ["h"], ["y"])]
    split = Model.load(graph_model(nodes, {"x": x}, weights={"w": real(16, 32)})).split()
    assert np.isnan(run_on_engine(split, {"x": x})["y"]).sum(1).tolist() == [0, 0, 0, 32, 0, 0, 0, 0, 0]
