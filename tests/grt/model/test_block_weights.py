"""Weights in ggml's blocks, from their bytes through the split and the kernels, against the gguf package."""

import gguf
import numpy as np
import pytest
from onnx import helper

import grt
from gpustack.program import Region
from grt.model import Model
from grt.model.flatten.block_weights import GGML_TYPES
from simgpu.engine.reference.blocks import rounded
from support.engines import ENGINES
from support.networks import compiled, graph_model, run_on_engine

ROWS, DEPTH = 37, 512


def random_blocks(type_name, rows=ROWS):
    """Every bit of the codes and multipliers is random."""
    rng, kind = np.random.default_rng(len(type_name)), gguf.GGMLQuantizationType[type_name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, DEPTH // weights, size), np.uint8)
    scales = blocks[..., GGML_TYPES[type_name].scales].view(np.float16)
    scales[...] = rng.uniform(-0.01, 0.01, scales.shape)
    return blocks.reshape(rows, -1), gguf.dequantize(blocks.reshape(rows, -1), kind)


def split_of(type_name, blocks, feeds):
    nodes = [
        helper.make_node("BlockMatMul", ["x", "w"], ["y"], domain="ai.grt", type=type_name),
        helper.make_node("BlockGather", ["w", "i"], ["rows"], domain="ai.grt", type=type_name),
    ]
    model = graph_model(nodes, feeds, ("y", "rows"), {"w": blocks})
    model.opset_import.append(helper.make_opsetid("ai.grt", 1))
    return Model.load(model).split()


def feeds_of(count):
    return {
        "x": np.random.default_rng(0).standard_normal((count, DEPTH), np.float32),
        "i": np.arange(ROWS)[::-1].copy(),
    }


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("type_name", GGML_TYPES)
def test_blocks_mean_what_they_do_in_ggml(type_name, engine):
    blocks, values = random_blocks(type_name)
    feeds = feeds_of(5)
    outputs = run_on_engine(split_of(type_name, blocks, feeds), feeds, ENGINES[engine]())
    np.testing.assert_allclose(outputs["rows"], values[::-1], atol=1e-6 * abs(values).max())
    exact = feeds["x"] @ values.T
    np.testing.assert_allclose(outputs["y"], rounded(feeds["x"]) @ values.T, atol=1e-5 * abs(exact).max())
    np.testing.assert_allclose(outputs["y"], exact, atol=0.02 * abs(exact).max())


@pytest.mark.parametrize("type_name", GGML_TYPES)
def test_a_matrix_takes_its_stored_size_once_however_it_is_used(type_name):
    blocks, _ = random_blocks(type_name, rows=64)
    split = split_of(type_name, blocks, feeds_of(1))
    assert split.weight_bytes == compiled(split).region_sizes[Region.WEIGHTS] == blocks.nbytes


@pytest.mark.parametrize("type_name", GGML_TYPES)
def test_a_row_gives_the_same_bits_alone_and_among_others(type_name):
    blocks, _ = random_blocks(type_name)
    many = feeds_of(9)
    one = many | {"x": many["x"][4:5]}
    together, alone = (run_on_engine(split_of(type_name, blocks, feeds), feeds)["y"] for feeds in (many, one))
    assert np.array_equal(together[4:5], alone)


@pytest.mark.parametrize(
    ("type_name", "change", "cause"),
    [
        ("Q2_K", lambda blocks: blocks, "type='Q2_K' is not supported"),
        ("Q4_0", lambda blocks: blocks[:, 1:], "whole Q4_0 blocks"),
        ("Q4_0", lambda blocks: blocks.view(np.int8), "matrix of bytes"),
        ("Q4_0", lambda blocks: blocks[:, 18:], "does not end in the weights' depth, 480"),
    ],
)
def test_what_is_no_matrix_of_blocks_is_refused(type_name, change, cause):
    with pytest.raises(grt.InputError, match=cause):
        split_of(type_name, change(random_blocks("Q4_0")[0]).copy(), feeds_of(1))
