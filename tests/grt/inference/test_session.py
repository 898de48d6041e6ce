import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import grt
from client_tee.protocol.commands import WINDOW_SIZE
from support.commands import descendants
from support.lookup import lookup_model
from support.networks import assert_same_outputs, graph_model, oracle, small_network

RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((1, 3, 16, 16), np.float32)}
NOWHERE = "ws://127.0.0.1:1"


@pytest.fixture
def server(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    return served[1]


def test_it_records_each_shape_once_and_then_works_offline(server):
    model = lookup_model()
    feeds = [{"ids": np.array(ids)} for ids in ([1, 2], [9, -1, 0], [3, 3])]
    for url in (server, NOWHERE):
        with grt.Session(model, server=url) as session:
            for feed in feeds:
                y, rows = session.run(None, feed)
                assert_same_outputs({"y": y, "rows": rows}, oracle(model, feed))
            assert np.array_equal(session.run(["rows"], feed)[0], rows)
    with grt.Session(model, server=NOWHERE) as session, pytest.raises(grt.LinkError):
        session.run(None, {"ids": np.arange(70) % 9})


def test_it_describes_its_inputs_and_outputs_as_onnxruntime_does(server):
    with grt.Session(small_network(0).SerializeToString()) as session:
        (x,), (y,) = session.get_inputs(), session.get_outputs()
    assert (x.name, x.type, x.shape, y.name) == ("x", "tensor(float)", [1, 3, 16, 16], "y")


def test_a_pin_that_was_rounded_still_finds_its_recording(server):
    feeds = {"x": np.ones(3, np.float32)}
    model = graph_model(
        [helper.make_node("Mul", ["x", "by"], ["y"])], feeds | {"by": np.array(0, np.float32)}
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    recording = grt.record(model, dims={"n": range(1, 9)}, pin={"by": 0.1}, server=server)
    for source in ({"recording": recording}, {"offline": True}):
        with grt.Session(model, pin={"by": 0.1}, **source) as session:
            assert np.array_equal(session.run(None, feeds)[0], np.full(3, 0.1, np.float32))
    with pytest.raises(grt.InputError, match="does not pin 'by'"):
        grt.Session(model, pin={"by": 0.2}, recording=recording)
    with grt.Session(model, pin={"by": [0.1]}, recording=recording) as session:
        assert np.array_equal(session.run(None, feeds)[0], np.full(3, 0.1, np.float32))


def test_errors_leave_it_usable(server):
    with grt.Session(lookup_model(), server=server) as session:
        for names, feed, cause in (
            (None, {"ids": np.array([1, 10])}, "index is out of range"),
            (None, {"tokens": np.array([1, 2])}, "no input 'tokens'"),
            (None, {}, "'ids'"),
            (None, {"ids": np.array([0.5, 1.0])}, "int64"),
            (None, {"ids": [[1], [2, 3]]}, "not a rectangular"),
            (["z"], {"ids": np.array([1, 2])}, "no output 'z'"),
        ):
            with pytest.raises(grt.InputError, match=cause):
                session.run(names, feed)
            assert session.run(None, {"ids": np.array([1, 9])})[0].shape == (2, 4)
    with pytest.raises(grt.Error, match="closed"):
        session.run(None, {"ids": np.array([1, 9])})


def test_a_saved_recording_serves_retrained_weights(server, tmp_path):
    recording = grt.record(small_network(0), shapes={"x": (1, 3, 16, 16)}, server=server, chain=0)
    assert recording.report["jobs"] == 8
    recording.save(tmp_path / "model.grt")
    onnx.save(retrained := small_network(5), tmp_path / "model.onnx")
    with grt.Session(tmp_path / "model.onnx", recording=tmp_path / "model.grt") as session:
        assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(retrained, FEEDS))
    with pytest.raises(grt.InputError, match="another model"):
        grt.Session(lookup_model(), recording=recording)


def test_tensors_larger_than_the_window_are_transferred_whole(server):
    feeds = {"x": RNG.standard_normal(WINDOW_SIZE // 4 + 1000, np.float32)}
    weights = {"w": RNG.standard_normal(feeds["x"].size, np.float32)}
    with grt.Session(
        graph_model([helper.make_node("Add", ["x", "w"], ["y"])], feeds, weights=weights), server=server
    ) as session:
        assert np.array_equal(session.run(None, feeds)[0], feeds["x"] + weights["w"])


def test_it_works_in_a_running_event_loop_with_no_server_and_from_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(tmp_path))
    model = small_network(0)
    feeds = [{"x": RNG.standard_normal((1, 3, 16, 16), np.float32)} for _ in range(12)]
    before = descendants(os.getpid())

    async def notebook():
        with grt.Session(model) as session, ThreadPoolExecutor(4) as pool:
            session.run(None, feeds[0])
            return list(pool.map(lambda feed: session.run(None, feed)[0], feeds))

    for feed, y in zip(feeds, asyncio.run(notebook()), strict=True):
        assert_same_outputs({"y": y}, oracle(model, feed))
    assert descendants(os.getpid()).keys() <= before.keys()


def test_it_describes_the_model_as_onnxruntime_does(server):
    model = small_network(0)
    model.producer_name, model.doc_string, model.model_version = "maker", "a network", 3
    helper.set_model_props(model, {"names": "{0: 'chat', 1: 'élan'}"})
    theirs = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    with grt.Session(model.SerializeToString(), server=server) as session:
        ours, wanted = session.get_modelmeta(), theirs.get_modelmeta()
        assert ours._asdict() == {name: getattr(wanted, name) for name in ours._fields}
        assert session.get_providers() == theirs.get_providers()


def test_a_damaged_cache_and_a_dead_tee_are_replaced(server, served):
    before = descendants(os.getpid())
    with grt.Session(small_network(0), server=server) as session:
        (first,) = session.run(None, FEEDS)
        for path in (served[0].home / "recordings").glob("*.grt"):
            path.write_bytes(path.read_bytes()[:-1])
        running = descendants(os.getpid())
        (tee,) = (pid for pid in running.keys() - before.keys() if "client_tee" in running[pid])
        os.kill(tee, signal.SIGKILL)
        os.waitid(os.P_PID, tee, os.WEXITED | os.WNOWAIT)
        assert np.array_equal(session.run(None, FEEDS)[0], first)


FORKING = """
import os, sys, numpy, grt
with grt.Session(sys.argv[1], server=sys.argv[2]) as session:
    feeds = {"x": numpy.ones((1, 3, 16, 16), "f4")}
    (first,) = session.run(None, feeds)
    child = os.fork()
    same = all(numpy.array_equal(session.run(None, feeds)[0], first) for _ in range(200))
sys.exit(not same or (child and os.waitpid(child, 0)[1] != 0))
"""


FORKING_IN_ANOTHERS_TURN = """
import os, signal, sys, threading, numpy, grt
inside, forked = threading.Event(), threading.Event()
class Slow(dict):
    def items(self):
        inside.set(), forked.wait()
        return super().items()
with grt.Session(sys.argv[1], server=sys.argv[2]) as session:
    feeds = {"x": numpy.ones((1, 3, 16, 16), "f4")}
    (first,) = session.run(None, feeds)
    threading.Thread(target=session.run, args=(None, Slow(feeds))).start()
    inside.wait()
    child = os.fork()
    forked.set(), signal.alarm(60)
    same = numpy.array_equal(session.run(None, feeds)[0], first)
sys.exit(not same or (child and os.waitpid(child, 0)[1] != 0))
"""


@pytest.mark.parametrize("script", [FORKING, FORKING_IN_ANOTHERS_TURN], ids=["idle", "busy"])
def test_a_forked_child_gets_a_tee_of_its_own(server, tmp_path, script):
    onnx.save(small_network(0), tmp_path / "model.onnx")
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.onnx", server], check=True, timeout=120)


def test_a_naive_recording_carries_more_than_one_frame_of_write_backs(server):
    feeds = {"x": np.zeros(17_000_000, np.float32)}
    model = graph_model([helper.make_node("Relu", ["x"], ["y"])], feeds)
    assert grt.record(model, server=server, mode="naive").report["bytes_sent"] > feeds["x"].nbytes


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        (
            "client_tee.platforms.simulated, client_tee.service",
            {"gpustack", "drivershim", "onnx", "aiohttp", "grt"},
        ),
        ("cloud_recorder.worker.supervisor", {"simgpu", "numpy", "onnx", "clang", "cryptography"}),
        ("grt.inference.session", {"grt_models", "aiohttp"}),
    ],
)
def test_each_process_loads_only_what_it_needs(module, absent):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True)
    assert not absent & set(loaded.stdout.split())
