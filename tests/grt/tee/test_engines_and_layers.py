"""Choosing an engine, and replaying layer by layer, through real TEEs."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import grt
from client_tee.protocol.commands import Done, Get, Put, Run
from grt import engine_build
from grt.cli.timing import LayerRange
from grt.home.folder import Home
from grt.model import Model
from grt.tee.attestation_report import make_report
from grt.tee.client import Tee
from simgpu.engine.config import EngineConfig
from support.networks import assert_same_outputs, oracle, small_network

MODEL = small_network(0)
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}
LABELS = ["Layout", "Conv+Relu", "Conv+Add", "MaxPool+Flatten", "Gemm"]
REPLAY = ("replay", "layered.grt", "--model", "layered.onnx", "--input", "layered.npz")


@pytest.fixture(scope="module")
def recorded(served):
    device, url = served
    onnx.save(MODEL, device.folder / "layered.onnx")
    np.savez(device.folder / "layered.npz", **FEEDS)
    device.run("record", "layered.onnx", "-o", "layered.grt", "--server", url)
    return device


@pytest.fixture
def recording(recorded, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(recorded.home))
    return grt.Recording.load(recorded.folder / "layered.grt")


def test_without_a_compiler_the_numpy_engine_replays_and_says_so(recorded, recording, monkeypatch):
    done = recorded.attempt(*REPLAY, "-o", "slow.npz", "--json", CC="no-such-compiler")
    assert json.loads(done.stdout)["engine"] == "numpy" and "slower" in done.stderr
    assert_same_outputs(dict(np.load(recorded.folder / "slow.npz")), oracle(MODEL, FEEDS))
    assert "no C compiler" in recorded.refusal(2, *REPLAY, "-o", "no.npz", "--engine", "cpu", CC="no-such")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match="slower"):
        grt.Session(MODEL, recording=recording).close()


@pytest.mark.slow
def test_a_damaged_library_is_built_again(recording, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library = engine_build.build_library()
    code = library.read_bytes()
    middle = len(code) // 2
    library.write_bytes(code[:middle] + bytes([code[middle] ^ 1]) + code[middle + 1 :])
    with grt.Session(MODEL, recording=recording, engine="cpu") as session:
        assert_same_outputs({"y": session.run(None, FEEDS)[0]}, oracle(MODEL, FEEDS))
    assert library.read_bytes() == code


def test_bad_settings_are_named(monkeypatch):
    with pytest.raises(grt.InputError, match="cpu, numpy, cuda"):
        grt.Session(MODEL, engine="gpu")
    for text in ("0", "65", "two"):
        monkeypatch.setenv("GRT_THREADS", text)
        with pytest.raises(grt.InputError, match="GRT_THREADS"):
            engine_build.choose()
    monkeypatch.setenv("GRT_THREADS", "64")
    assert engine_build.choose().threads == 64


def test_the_engines_library_is_measured(device, tmp_path, monkeypatch):
    device.run("init", "--production")
    fast, plain = (json.loads(device.run("attest", "--engine", name)) for name in ("cpu", "numpy"))
    assert [(each["engine"], each["endorsed"]) for each in (fast, plain)] == [("cpu", True), ("numpy", True)]
    assert fast["measurement"] != plain["measurement"]

    (tmp_path / "other.so").write_bytes(engine_build.choose().code() + b"\0")
    monkeypatch.setattr(
        engine_build, "choose", lambda name: EngineConfig("cpu", os.fsencode(tmp_path / "other.so"))
    )
    with Tee(Home(device.home)) as tee:
        assert not make_report(Home(device.home), tee, "a nonce")["endorsed"]


def test_layers_run_in_ranges_and_end_in_the_same_outputs(recording):
    with grt.Session(MODEL, recording=recording) as session:
        first, second = session.run_layers(FEEDS, 2), session.run_layers(stop=np.int64(3))
        last = session.run_layers()
        layers = [*first.layers, *second.layers, *last.layers]
        assert [layer[:2] for layer in layers] == list(enumerate(LABELS))
        assert all(layer.seconds > 0 for layer in layers) and first.outputs is second.outputs is None
        np.testing.assert_array_equal(last.outputs[0], session.run(None, FEEDS)[0])
        with pytest.raises(grt.InputError, match="no inference is half way"):
            session.run_layers()
        session.run_layers(FEEDS, 2)
        for stop in (2, 6, -1):
            with pytest.raises(grt.InputError, match="from 3 to 5"):
                session.run_layers(stop=stop)
        session.run(None, FEEDS)
        with pytest.raises(grt.InputError, match="no inference is half way"):
            session.run_layers()


def test_a_thread_never_finishes_the_inference_of_another(recording):
    others = {"x": -FEEDS["x"]}
    with grt.Session(MODEL, recording=recording) as session, ThreadPoolExecutor(1) as thread:
        session.run_layers(FEEDS, 2)
        thread.submit(session.run_layers, others, 2).result()
        with pytest.raises(grt.InputError, match="another thread's"):
            session.run_layers()
        (finished,) = thread.submit(session.run_layers).result().outputs
        assert_same_outputs({"y": finished}, oracle(MODEL, others))


def test_the_command_times_a_range(recorded):
    facts = recorded.report(*REPLAY, "--layers", "1:3", "--repeat", 2)
    assert [(layer["number"], layer["label"]) for layer in facts["layers"]] == [
        (1, LABELS[1]),
        (2, LABELS[2]),
    ]
    assert all(
        0 < inside < whole
        for inside, whole in zip(facts["kernel_seconds"], facts["run_seconds"], strict=True)
    )
    assert "MaxPool" in recorded.run(*REPLAY, "--layers", ":4", "-o", "whole.npz")
    assert_same_outputs(dict(np.load(recorded.folder / "whole.npz")), oracle(MODEL, FEEDS))
    assert "within 0:5" in recorded.refusal(2, *REPLAY, "--layers", "3:9")
    assert "-o" in recorded.refusal(2, *REPLAY)


@pytest.mark.parametrize(
    "command", [("run", "absent.onnx", "-o", "never.npz"), REPLAY], ids=["run", "replay"]
)
def test_a_malformed_range_is_refused_before_anything_is_read(device, command):
    assert "--layers must be A:B" in device.refusal(2, *command, "--layers", "junk")
    assert not device.home.exists()


@pytest.mark.parametrize("text", ["", "3", "-1:2", "1:2:3", "3:3", "4:2", ":0"])
def test_a_range_that_fits_no_recording_is_refused_at_once(text):
    with pytest.raises(grt.InputError, match="must be A:B"):
        LayerRange.parse(text)


def test_a_range_must_end_within_the_recording():
    for text, chosen in ((":", range(5)), ("4:", range(4, 5)), (" :5", range(5)), ("1:3", range(1, 3))):
        assert LayerRange.parse(text).within(5) == chosen
    for text in ("5:", "0:6"):
        layers = LayerRange.parse(text)
        with pytest.raises(grt.InputError, match=f"within 0:5 for this recording, not '{text}'"):
            layers.within(5)


@pytest.mark.parametrize("command", [Run(0, 0, (3, 4)), Get(0, 4), Put("weights", 0, 4)], ids=str)
def test_the_tee_refuses_a_skipped_layer_early_outputs_and_late_weights(recorded, recording, command):
    with Tee(Home(recorded.home)) as tee:
        tee.load(Model.load(MODEL).split_as(tee.open(recording.data)))
        tee.run([FEEDS["x"]], range(2))
        with pytest.raises(RuntimeError, match=r"cannot follow|no outputs before|out of turn"):
            tee.invoke(command, Done)
