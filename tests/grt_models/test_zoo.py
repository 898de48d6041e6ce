"""Whole networks against onnxruntime, and what the cloud learns of them."""

import io

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import grt_models
from gpustack import skeleton
from grt.model import Model
from support.networks import assert_matches_oracle, oracle

SMALLER = ("mnist", "mobilenet", "squeezenet", "resnet12")


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")


def scramble(model):
    """Redraws every float, in initializers and Constant nodes, and renames every tensor and node."""
    rng = np.random.default_rng(1)
    in_nodes = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in (*model.graph.initializer, *in_nodes):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(rng.random(tuple(tensor.dims), np.float32), tensor.name))
    graph = model.graph
    for named in (*graph.initializer, *graph.input, *graph.output, *graph.node):
        named.name += "_renamed"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}_renamed" for name in names]
    return model


@pytest.mark.parametrize("name", SMALLER)
def test_network_matches_onnxruntime_and_depends_on_its_input(name):
    model = grt_models.build(name)
    onnx.checker.check_model(model, full_check=True)
    rng, shape = np.random.default_rng(0), Model.load(model).inputs[0].shape
    feeds, others = ({"input": rng.standard_normal(shape, np.float32)} for _ in range(2))
    assert_matches_oracle(model, feeds)
    first, second = oracle(model, feeds)["output"], oracle(model, others)["output"]
    assert np.abs(first - second).max() > 0.05 * first.max()


def test_minilm_matches_onnxruntime(minilm):
    ids = np.random.default_rng(0).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [17]])).astype(np.int64)
    assert_matches_oracle(minilm, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})


@pytest.mark.parametrize("name", SMALLER)
def test_the_skeleton_is_the_same_after_scrambling(name):
    before, after = (
        Model.load(grt_models.build(name)).split(),
        Model.load(scramble(grt_models.build(name))).split(),
    )
    assert before.skeleton == after.skeleton
    assert not any(map(np.array_equal, before.weights(), after.weights()))


def test_minilms_skeleton_is_small_and_the_same_after_scrambling(minilm):
    dims = {"batch_size": 1, "sequence_length": 8}
    before = Model.load(minilm).split(dims=dims).skeleton
    assert before == Model.load(scramble(onnx.load(minilm))).split(dims=dims).skeleton
    assert len(before) < 10_000


def test_batch_normalisation_is_folded_before_the_cloud_sees_it():
    nodes = skeleton.decode(Model.load(grt_models.build("mobilenet")).split().skeleton).nodes
    assert [node.op for node in nodes[:4]] == ["Conv", "Clip", "Conv", "Clip"]


def test_a_saved_network_is_what_protobuf_would_write():
    file = io.BytesIO()
    grt_models.save("mnist", file)
    assert onnx.load_model_from_string(file.getvalue()) == grt_models.build("mnist")
    assert len(file.getvalue()) == grt_models.build("mnist").ByteSize()


def test_an_unknown_network_is_a_key_error():
    with pytest.raises(KeyError):
        grt_models.build("lenet")
