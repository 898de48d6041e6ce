"""A `Session` answers as an `onnxruntime.InferenceSession` does, or refuses."""

import json
import queue
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime import OrtValue

import grt
from grt.inference.stand_in import node_args
from grt.inference.stand_in.feeds import to_feed
from grt.inference.stand_in.io_binding import IOBinding
from grt.model.load.graph import read_graph
from support.networks import graph_model
from support.training import node

X = np.arange(6, dtype=np.float32).reshape(2, 3)
W = np.array([1, 2, 3], np.float32)
SUM, NEGATIVE = X + W, -X


def open_model(nodes, outputs=("y",), weights=None, shape=("n", 3)):
    model = graph_model(nodes, {"x": X}, outputs, weights)
    denotations = ["DATA_BATCH", *[""] * (len(shape) - 1)]
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info("x", TensorProto.FLOAT, shape, shape_denotation=denotations)
    )
    return model


def two_outputs():
    """Returns a model with the outputs y = x + w and z = -x, in which w is overridable."""
    model = open_model([node("Add", "x w"), node("Neg", "x", "z")], ("y", "z"), {"w": W})
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))
    return model.SerializeToString()


MODEL = two_outputs()


@pytest.fixture(scope="module")
def session(served):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRT_HOME", str(served[0].home))
        opened = grt.Session(path_or_bytes=MODEL, server=served[1], disabled_optimizers=["GeluFusion"])
    with opened:
        yield opened


def described(args):
    return [(arg.name, arg.type, arg.shape) for arg in args]


def test_it_has_every_public_method():
    assert not {name for name in dir(onnxruntime.InferenceSession) if name[0] != "_"} - set(dir(grt.Session))
    assert not {name for name in dir(onnxruntime.IOBinding) if name[0] != "_"} - set(dir(IOBinding))


def test_it_describes_itself_as_onnxruntime_does(session):
    theirs = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    session.set_providers(["CPUExecutionProvider"])
    session.disable_fallback()
    for name in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert described(getattr(session, name)()) == described(getattr(theirs, name)())
    for name in ("get_providers", "get_provider_options", "get_tuning_results", "end_profiling"):
        assert getattr(session, name)() == getattr(theirs, name)()
    for name in ("get_input_memory_infos", "get_output_memory_infos", "get_input_epdevices"):
        assert list(map(type, getattr(session, name)())) == list(map(type, getattr(theirs, name)()))
    assert (session._model_path, session._model_bytes) == (None, MODEL)
    assert isinstance(session.get_session_options(), onnxruntime.SessionOptions)


def test_wrong_keywords_are_refused():
    with pytest.raises(TypeError, match="ofline"):
        grt.Session(MODEL, ofline=True)
    for arguments in ({}, {"model": MODEL, "path_or_bytes": MODEL}):
        with pytest.raises(grt.InputError, match="give one model"):
            grt.Session(**arguments)


def partly_declared():
    model = open_model([node("Relu", "x")])
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", "columns"]))
    return model


@pytest.mark.parametrize(
    "model",
    [
        open_model([node("MatMul", "x w")], weights={"w": np.ones((3, 100), np.float32)}),
        open_model([node("Reshape", "x s")], weights={"s": np.array([0, 1, 3])}),
        open_model([node("Shape", "x", "s"), node("Expand", "w s")], weights={"w": np.float32(1)}),
        open_model([node("NonZero", "x")]),
        open_model([node("Relu", "x")], shape=(None, "m")),
        open_model([node("ReduceSum", "x", keepdims=0)]),
        partly_declared(),
    ],
    ids=["large weight", "small weight", "computed shape", "from data", "unnamed", "scalar", "declared"],
)
def test_outputs_are_inferred_as_onnxruntime_infers_them(model):
    data = model.SerializeToString()
    ours = map(node_args.describe, node_args.inferred_outputs(read_graph(data)))
    assert described(ours) == described(onnxruntime.InferenceSession(data).get_outputs())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1, 2], "float32"),
        ([0.1, float("inf")], "float16"),
        ([2.0, 2**53 + 1], "int64"),
        ([[1, 0]], "bool"),
        ([True, 255], "uint8"),
        ([np.arange(2), np.arange(2)], "int32"),
        ([], "int64"),
        (3, "float32"),
    ],
)
def test_a_list_takes_the_inputs_type(value, dtype):
    np.testing.assert_array_equal(to_feed("x", value, dtype), np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([1.5], "int64"),
        ([float("nan")], "int32"),
        ([-1], "uint8"),
        ([np.array([300])], "uint8"),
        ([2], "bool"),
        ([2**24 + 1], "float32"),
        ([1e300], "float32"),
    ],
)
def test_a_list_that_would_change_is_refused(value, dtype):
    with pytest.raises(grt.InputError, match="cannot hold"):
        to_feed("x", value, dtype)


def test_it_takes_lists_and_ort_values(session):
    value = OrtValue.ortvalue_from_numpy(X)
    for feed in (X.astype(int).tolist(), value):
        np.testing.assert_array_equal(session.run(["y"], {"x": feed})[0], SUM, strict=True)
    (z,) = session.run_with_ort_values(["z"], {"x": value})
    assert isinstance(z, OrtValue) and np.array_equal(z.numpy(), NEGATIVE)
    feeds, fetches = (onnxruntime.capi._pybind_state.OrtValueVector() for _ in range(2))
    feeds.push_back(value._get_c_value())
    session.run_with_ortvaluevector(None, ["x"], feeds, ["y"], fetches, [])
    assert np.array_equal(fetches[0].numpy(), SUM)
    with pytest.raises(grt.InputError, match="has an initializer"):
        session.run(None, {"x": X, "w": W})


def test_runs_in_the_background_keep_their_order_and_report_errors(session):
    results, x = queue.Queue(), X.copy()
    for number, names in enumerate((["y"], ["missing"], ["y"])):
        session.run_async(names, {"x": x}, lambda *result: results.put(result), number)
        x += 1
    first, failed, last = (results.get(timeout=120) for _ in range(3))
    assert first[1:] == (0, "") and np.array_equal(first[0][0], SUM)
    assert failed[:2] == ([], 1) and "no output 'missing'" in failed[2]
    assert last[1:] == (2, "") and np.array_equal(last[0][0], SUM + 2)


@pytest.mark.parametrize("make", [grt.Session.io_binding, onnxruntime.IOBinding], ids=["ours", "theirs"])
def test_a_binding_reads_and_writes_the_callers_memory(session, make):
    binding, x, y = make(session), np.zeros_like(X), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, TensorProto.FLOAT, y.shape, y.ctypes.data)
    x[...] = X
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    assert np.array_equal(y, SUM)
    assert np.array_equal(binding.copy_outputs_to_cpu(), [NEGATIVE, SUM])
    assert np.array_equal([value.numpy() for value in binding.get_outputs()], [NEGATIVE, SUM])
    assert np.array_equal(binding.get_outputs_as_ortvaluevector()[1].numpy(), SUM)

    binding.clear_binding_outputs()
    value = session.create_ortvalue_from_shape_and_type(X.shape, np.float32, "cpu")
    binding.bind_ortvalue_input("x", OrtValue.ortvalue_from_numpy(2 * X))
    binding.bind_ortvalue_output("z", value)
    session.run_with_iobinding(binding)
    assert np.array_equal(value.numpy(), -2 * X) and np.array_equal(y, SUM)
    binding.clear_binding_inputs()
    with pytest.raises(grt.InputError, match="'x' is missing"):
        session.run_with_iobinding(binding)


def test_a_binding_that_cannot_work_is_refused(session):
    binding, y, z = session.io_binding(), np.zeros_like(X), np.zeros(3, np.float32)
    binding.bind_cpu_input("x", X)
    for call, cause in (
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: session.run_with_iobinding(onnxruntime.InferenceSession(MODEL).io_binding()), "not this"),
        (lambda: binding.bind_cpu_input("other", X), "no input 'other'"),
        (lambda: binding.bind_output("y", "cuda"), "use 'cpu'"),
        (lambda: binding.bind_output("y", buffer_ptr=y.ctypes.data), "element_type and shape"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, (2, 3), 0), "address"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, (-1, 3), y.ctypes.data), "whole numbers"),
        (lambda: binding.bind_input("x", "cpu", 0, object, (1,), y.ctypes.data), "as object"),
    ):
        with pytest.raises(grt.InputError, match=cause):
            call()
    for name, buffer in (("y", y), ("z", z)):
        binding.bind_output(name, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    with pytest.raises(grt.InputError, match="its buffer is float32 of shape 3"):
        session.run_with_iobinding(binding)
    assert not y.any()
    with pytest.raises(grt.InputError, match="has not been computed"):
        binding.copy_outputs_to_cpu()


@pytest.mark.parametrize(("way", "name"), [("name", "n"), ("denotation", "DATA_BATCH")])
def test_overrides_of_free_dimensions_and_profiling_are_honoured(server, tmp_path, way, name):
    options = onnxruntime.SessionOptions()
    getattr(options, f"add_free_dimension_override_by_{way}")(name, 2)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    with grt.Session(MODEL, options, server=server) as session:
        assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
        assert np.array_equal(session.run(None, {"x": X})[0], SUM)
        with pytest.raises(grt.InputError, match="expects 2x3"):
            session.run(None, {"x": X[:1]})
        assert session.get_session_options() is options and options.enable_profiling
        profile = Path(session.end_profiling())
    assert list(tmp_path.iterdir()) == [profile]
    assert [event["name"] for event in json.loads(profile.read_text())] == ["model_run"]


def test_options_that_change_the_weights_are_refused(session, tmp_path):
    value = OrtValue.ortvalue_from_numpy(2 * W)
    shared, external = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    shared.add_initializer("w", value)
    external.add_external_initializers(["w"], [value])
    for options, cause in ((shared, "replace the initializer 'w'"), (external, "external initializers")):
        with pytest.raises(grt.InputError, match=cause):
            grt.Session(MODEL, options)

    stored, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    stored.set_parameters({"w": value})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    options = onnxruntime.RunOptions()
    assert np.array_equal(session.run(None, {"x": X}, options)[0], SUM)
    options.add_active_adapter(adapter)
    with pytest.raises(grt.InputError, match="activate an adapter"):
        session.run(None, {"x": X}, options)
    options.terminate = True
    with pytest.raises(grt.InputError, match="terminate"):
        session.run(None, {"x": X}, options)


WITHOUT_ONNXRUNTIME = """
import sys
sys.modules["onnxruntime"] = None
import pytest, grt
with grt.Session(sys.argv[1], server=sys.argv[2]) as session:
    binding = session.io_binding()
    binding.bind_cpu_input("x", [[0, 0, 0], [1, 1, 1]])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [[1, 2, 3], [2, 3, 4]]
    for call in (binding.get_outputs, grt.replace_onnxruntime, lambda: grt.Session(sys.argv[1], verify=True)):
        with pytest.raises(grt.InputError, match="pip install onnxruntime"):
            call()
"""


def test_it_works_without_onnxruntime(server, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    subprocess.run([sys.executable, "-c", WITHOUT_ONNXRUNTIME, path, server], check=True, timeout=120)
