"""Weights that stay as narrow as they are stored, and the first version of the split, which widened them."""

import json

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

import grt
from gpuspec import shader_code, shaders
from gpustack import skeleton
from gpustack.program import Region
from grt.errors import InputError
from grt.model import Model
from simgpu.engine.cpu.batches import VaryingBatch
from support.engines import cpu_engine
from support.narrow_models import KINDS, Writer, fingerprint, narrow_model
from support.networks import OnEngine, assert_matches_oracle, assert_same_outputs, compiled, oracle
from support.paths import ROOT

RELEASE_0_1 = json.loads((ROOT / "tests/grt/release_0_1/splits.json").read_text())
RELEASE_0_2 = json.loads((ROOT / "tests/grt/release_0_2/splits.json").read_text())
WIDE = ("float32", "small")
UNTOUCHED = (*WIDE, "table, looked up first")
NOWHERE = "ws://127.0.0.1:1"


def first_split(model):
    return model.split_as(skeleton.take_split_version(model.split().input_spec)[1])


@pytest.mark.parametrize("kind", KINDS)
def test_each_split_is_that_of_its_release(kind):
    model = Model.load(narrow_model(kind)[0])
    assert fingerprint(first_split(model)) == RELEASE_0_1[kind]
    split = model.split()
    assert fingerprint(split) == RELEASE_0_2[kind]
    assert (fingerprint(split) == RELEASE_0_1[kind]) == (kind in UNTOUCHED)
    assert fingerprint(model.split_as(split.input_spec)) == fingerprint(split)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in WIDE])
def test_weights_keep_their_size_and_give_onnxruntimes_answer(kind):
    model, feeds = narrow_model(kind)
    split = assert_matches_oracle(model, feeds, tolerance=2e-3 if "LSTM" in kind else 1e-5)
    stored = sum(numpy_helper.to_array(weight).nbytes for weight in model.graph.initializer)
    assert split.weight_bytes <= 1.2 * stored
    assert compiled(split).region_sizes[Region.WEIGHTS] <= 1.2 * stored


@pytest.mark.parametrize(
    ("main_op", "kinds"),
    [
        (shaders.BlockProduct("q8", 8), ["per tensor", "per column", "Gemm", "tied table"]),
        (shaders.BlockProduct("q8", 3), ["blocks of 96"]),
        (shaders.BlockLookup("q8", 190, 8), ["table", "tied table"]),
        (shaders.Gather(0), ["table, per column", "table, in blocks", "thin table, per row"]),
        (
            shaders.IntegerProduct(packed=True),
            ["QDQ MatMul", "QDQ Gemm", "QDQ Conv", "QLinearMatMul", "QLinearConv", "QGemm", "ConvInteger"],
        ),
    ],
)
def test_the_common_cases_widen_no_whole_weight(main_op, kinds):
    for kind in kinds:
        split = Model.load(narrow_model(kind)[0]).split()
        jobs = [shader_code.decode(job.code) for job in compiled(split).jobs]
        assert main_op in [job.main_op for job in jobs], kind
        largest = max(weight.size for weight in split.weights())
        assert all(np.prod(job.output.shape) < largest for job in jobs if job.output.dtype == "float32"), kind


@pytest.mark.parametrize(
    "kind", ["per row", "Gemm", "QDQ Conv", "QLinearConv", "MatMulInteger", "tied table"]
)
def test_sizes_that_vary(kind):
    model, feeds = narrow_model(kind)
    x = feeds["x"]
    axes = (0, 2, 3) if "Conv" in kind else range(x.ndim - (x.dtype == np.float32))
    shape = list(x.shape)
    for axis in axes:
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
        shape[axis] = range(1, shape[axis] + 1)
    running = OnEngine(split := Model.load(model).split({"x": shape}), cpu_engine())
    assert split.weight_bytes <= 1.01 * Model.load(model).split({"x": x.shape}).weight_bytes
    assert ("Conv" in kind) == any(
        "Conv" in node.op != "Conv" for node in skeleton.decode(split.skeleton).nodes
    )
    for part in (x, x[tuple(slice(int(axis in axes), None) for axis in range(x.ndim))]):
        assert_same_outputs(running.run({"x": part}), oracle(model, {"x": part}), 1e-5)
    for job, kernel in zip(running.program.jobs, running.kernels, strict=True):
        if isinstance(shader_code.decode(job.code).main_op, shaders.IntegerProduct):
            assert isinstance(kernel, VaryingBatch), "it must be planned once, for all sizes"


def test_a_widened_weight_can_still_decide_a_shape():
    g = Writer()
    sizes = g("Cast", g("Cast", np.full(5000, 4, np.uint8), to=TensorProto.FLOAT), to=TensorProto.INT64)
    y = g("Reshape", g.input(g.floats(16)), g("Slice", sizes, np.array([0]), np.array([2])))
    assert assert_matches_oracle(g.model(y), {"x": g.x}).weight_bytes == 0


def test_bfloat16_stays_narrow_too():
    g = Writer()
    weight = g.floats(96, 96).astype(ml_dtypes.bfloat16)
    y = g("Gather", g("Cast", weight, to=TensorProto.FLOAT), g.input(np.array([5, 0])))
    split = assert_matches_oracle(g.model(y), {"x": g.x})
    assert compiled(split).region_sizes[Region.WEIGHTS] == weight.nbytes


def test_a_weight_that_is_cast_like_an_input_stays_narrow():
    g = Writer()
    x, weight = g("Neg", g.input(g.floats(80, 80))), g.floats(80, 80, dtype="float16")
    split = assert_matches_oracle(g.model(g("Mul", x, g("CastLike", weight, x))), {"x": g.x})
    assert compiled(split).region_sizes[Region.WEIGHTS] == weight.nbytes


def test_a_small_part_of_a_widened_weight_is_folded():
    g = Writer()
    mask = g("Cast", np.tri(800, dtype=np.uint8), to=TensorProto.FLOAT)
    y = g("Mul", g.input(g.floats(80, 80)), g("Slice", mask, np.array([0, 0]), np.array([80, 80])))
    assert assert_matches_oracle(g.model(y), {"x": g.x}).weight_bytes == g.x.nbytes


def test_default_bounds_stay_within_modest_memory_and_a_model_need_not():
    g = Writer()
    zeros = g("ConstantOfShape", g.input(np.array([2])))
    model = Model.load(g.model(g("Expand", zeros, np.array([1 << 19, 1]))))
    assert list(model.split().bounds.values()) == [1024]  # 2 GiB, where 4096 would take 8
    assert compiled(model.split(bounds={"*": 4096})).region_sizes[Region.OUTPUTS] == 8 << 30


def test_a_later_version_of_the_split_is_refused():
    model = Model.load(narrow_model("Gemm")[0])
    spec = skeleton.decode_input_spec(model.split().input_spec)
    with pytest.raises(InputError, match=r"split is of version 3.*record the model again"):
        model.split_as(skeleton.encode_input_spec(spec, skeleton.NARROW_SPLIT + 1))


def test_a_session_finds_a_cached_recording_of_the_first_split(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    model, feeds = narrow_model("QDQ Gemm")
    with monkeypatch.context() as earlier:
        first = first_split(Model.load(model))
        earlier.setattr(Model, "split", lambda *_, **__: first)
        with grt.Session(model, server=served[1]) as session:
            (before,) = session.run(None, feeds)
    with grt.Session(model, server=NOWHERE) as session:
        assert np.array_equal(session.run(None, feeds)[0], before)
