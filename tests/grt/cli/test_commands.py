"""The command line, through real processes and sockets."""

import os
import shlex
import shutil
import signal
import socket
import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper

import grt_models
from gpuspec.skus import SKUS
from support.commands import GRT, WAIT_SECONDS, Device, descendants, is_running, wait_until
from support.networks import assert_same_outputs, graph_model, oracle, small_network

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)}
REPLAY = ("--model", "model.onnx", "--input", "x.npy", "-o", "never.npz")


@pytest.fixture(scope="module")
def recorded(served):
    """A device with model.onnx, its recording r.grt, and an input x.npy."""
    device, url = served
    onnx.save(small_network(0), device.folder / "model.onnx")
    np.save(device.folder / "x.npy", FEEDS["x"])
    device.run("record", "model.onnx", "-o", "r.grt", "--server", url)
    return device


@pytest.mark.parametrize("sku", SKUS)
def test_a_recording_replays_offline_with_weights_that_it_never_saw(device, sku):
    assert device.report("init", "--sku", sku)["created"]
    onnx.save(small_network(0), device.folder / "model.onnx")
    facts = device.report("record", "model.onnx", "-o", "r.grt")
    assert (facts["sku"], facts["mode"], facts["jobs"]) == (sku, "pipelined", 8)
    onnx.save(retrained := small_network(1), device.folder / "model.onnx")
    outputs = device.outputs("replay", "r.grt", "--model", "model.onnx", "--repeat", 2, feeds=FEEDS)
    assert_same_outputs(outputs, oracle(retrained, FEEDS))


def test_native_and_run_agree_and_run_keeps_its_recording(recorded, served):
    want = oracle(small_network(0), FEEDS)
    assert_same_outputs(recorded.outputs("native", "model.onnx", "--chain", 2, "--json", feeds=FEEDS), want)
    assert_same_outputs(recorded.outputs("run", "model.onnx", "--server", served[1], feeds=FEEDS), want)
    again = recorded.report(
        "run", "model.onnx", *REPLAY[2:4], "-o", "out.npz", "--repeat", 3, "--server", "ws://127.0.0.1:1"
    )
    assert (again["cached"], len(again["run_seconds"])) == (True, 3)


def test_a_copy_of_the_home_works_elsewhere(recorded, device):
    shutil.copytree(recorded.folder, device.folder, dirs_exist_ok=True)
    outputs = device.outputs("replay", "r.grt", "--model", "model.onnx", feeds=FEEDS)
    assert_same_outputs(outputs, oracle(small_network(0), FEEDS))


def test_inspect_and_diff(recorded, served):
    server = ("--server", served[1])
    facts = recorded.report("inspect", "r.grt", "--actions")
    assert facts["layers"] == ["Layout", "Conv+Relu", "Conv+Add", "MaxPool+Flatten", "Gemm"]
    assert any(line.endswith("read GPU_ID, expect 0x60a00002") for line in facts["listing"])
    assert "float32[1, 3, 16, 16]" in recorded.run("inspect", "r.grt")
    recorded.run("record", "model.onnx", "-o", "naive.grt", "--mode", "naive", *server)
    recorded.run("record", "model.onnx", "-o", "chained.grt", "--chain", 0, *server)
    assert recorded.report("diff", "r.grt", "naive.grt")["same"]
    different = recorded.attempt("diff", "r.grt", "chained.grt")
    assert (different.returncode, "set-up, action" in different.stdout) == (1, True)


def test_the_link_is_emulated_and_a_new_model_takes_five_round_trips(recorded, served):
    facts = recorded.report(
        "record", "zoo:mnist", "-o", "m.grt", "--server", served[1], "--link", "200ms,1gbps"
    )
    assert facts["blocking_round_trips"] == 5
    assert facts["seconds"] >= 5 * 0.2
    history = (recorded.home / "history").read_bytes()
    cold = recorded.report("record", "zoo:mnist", "-o", "m.grt", "--server", served[1], "--cold")
    assert 5 < cold["blocking_round_trips"] <= 60
    assert (recorded.home / "history").read_bytes() == history


def test_shapes_and_pins_are_part_of_a_recording(served, device):
    shutil.copytree(served[0].home, device.home)
    feeds = {"x": np.arange(12, dtype=np.float32).reshape(2, 6), "to": np.array([3, 4])}
    nodes = [helper.make_node("Reshape", ["x", "to"], ["r"]), helper.make_node("Sqrt", ["r"], ["y"])]
    model = graph_model(nodes, feeds)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, device.folder / "model.onnx")
    record = ("record", "model.onnx", "-o", "r.grt", "--server", served[1])
    assert "--dim batch=N" in device.refusal(2, *record)
    device.run(*record, "--shape", "x=2x6", "--pin", "to=[3,4]")
    for given in (feeds, {"x": feeds["x"]}):
        outputs = device.outputs("replay", "r.grt", "--model", "model.onnx", feeds=given)
        assert_same_outputs(outputs, oracle(model, feeds))


def test_bad_models_are_refused(recorded):
    (recorded.folder / "corrupt.onnx").write_bytes((recorded.folder / "model.onnx").read_bytes()[:500])
    onnx.save(
        graph_model([helper.make_node("Det", ["x"], ["y"])], FEEDS),
        recorded.folder / "det.onnx",
    )
    for name, cause in {
        "missing.onnx": "missing.onnx",
        "corrupt.onnx": "corrupt.onnx",
        "det.onnx": "Det is not supported",
        "zoo:gpt": "choose one of mnist",
    }.items():
        assert cause in recorded.refusal(2, "record", name, "-o", "never.grt")


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"image": FEEDS["x"]}, "'x'"),
        ({"x": FEEDS["x"][..., :8]}, "1x3x16x16"),
        ({"x": FEEDS["x"].astype(np.int32)}, "float32"),
    ],
    ids=["name", "shape", "type"],
)
def test_bad_inputs_are_refused(recorded, feeds, cause):
    np.savez(recorded.folder / "bad.npz", **feeds)
    rest = ("--input", "bad.npz", "-o", "never.npz")
    for command in (("replay", "r.grt", "--model"), ("run",), ("native",)):
        assert cause in recorded.refusal(2, *command, "model.onnx", *rest)


def test_bad_recordings_are_refused(recorded):
    deeper = small_network(0)
    deeper.graph.node[1].op_type = "Tanh"
    onnx.save(deeper, recorded.folder / "other.onnx")
    for other in ("other.onnx", "zoo:mnist"):
        assert "another model" in recorded.refusal(2, "replay", "r.grt", "--model", other, *REPLAY[2:])
    altered = bytearray((recorded.folder / "r.grt").read_bytes())
    altered[len(altered) // 2] ^= 1
    (recorded.folder / "altered.grt").write_bytes(altered)
    assert "altered" in recorded.refusal(3, "replay", "altered.grt", *REPLAY)
    assert "altered" in recorded.refusal(3, "inspect", "altered.grt")
    assert "not a grt recording" in recorded.refusal(2, "replay", "x.npy", *REPLAY)


def test_trust_goes_both_ways_and_a_recording_stays_with_its_gpu(tmp_path):
    cloud, guest = Device(tmp_path / "cloud"), Device(tmp_path / "guest")
    guest.run("init", "--sku", "g52-mp2")
    for name, party in (("cloud", cloud), ("guest", guest)):
        (tmp_path / f"{name}.pem").write_text(party.run("trust", "export"))
    with cloud.serving() as (url, _):
        record = ("record", "zoo:mnist", "-o", "r.grt", "--server", url)
        assert "recorder is not trusted by this device" in guest.refusal(3, *record)
        guest.run("trust", "add", tmp_path / "cloud.pem")
        assert "recorder does not trust this device" in guest.refusal(3, *record)
        cloud.run("trust", "add", tmp_path / "guest.pem")
        assert guest.report(*record)["sku"] == "g52-mp2"
    replay = ("replay", guest.folder / "r.grt", "--model", "zoo:mnist", "-o", "never.npz")
    assert "for a g52-mp2 GPU, not a g71-mp8" in cloud.refusal(3, *replay)


def test_bad_options_are_refused(recorded):
    record = ("record", "model.onnx", "-o", "never.grt")
    for options, cause in {
        ("--mode", "fast"): "choose one of naive",
        ("--link", "5g"): "20ms,80mbps",
        ("--shape", "x=big"): "1..4x3x224x224",
        ("--server", "http://127.0.0.1:1"): "ws://",
        ("--mode", "m", "--inject-mispredictions", 1): "predicts nothing",
        ("--driver", "other"): "it offers mali",
        ("--driver", "\udcff"): "not a driver's name",
        ("-o", "./model.onnx"): "would replace model.onnx",
        ("-o", "/dev/stdout"): "carries the report",
        ("-o", "no/such/folder"): "cannot write",
    }.items():
        assert cause in recorded.refusal(2, *record, *options)
    assert "cannot become" in recorded.refusal(2, "init", "--sku", "t860-mp4")


@pytest.mark.parametrize(("sink", "code"), [("> /dev/full", 2), ("| true", 141)])
def test_a_report_that_cannot_be_written_is_no_crash(recorded, sink, code):
    line = f"set -o pipefail; {shlex.join(GRT)} inspect r.grt --actions {sink}"
    env = os.environ | {"GRT_HOME": str(recorded.home)}
    done = subprocess.run(["bash", "-c", line], cwd=recorded.folder, env=env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (code, False)


def test_an_unreachable_recorder_and_a_taken_port_are_reported(recorded):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        line = recorded.refusal(4, "record", "model.onnx", "-o", "never.grt", "--server", f"127.0.0.1:{port}")
        assert f"cannot reach the recorder at ws://127.0.0.1:{port}: connection refused" in line
        assert "cannot listen" in recorded.refusal(2, "serve", "--port", port)


def test_without_a_c_compiler_or_its_builds_only_replay_works(recorded, tmp_path):
    bare = {"PATH": str(recorded.folder), "CC": "", "XDG_CACHE_HOME": str(tmp_path)}
    for command in (
        ("record", "model.onnx", "-o", "never.grt"),
        ("native", *REPLAY[1:]),
        ("serve", "--port", 0),
    ):
        assert "no C compiler found" in recorded.refusal(2, *command, **bare)
    assert recorded.attempt("replay", "r.grt", *REPLAY[:4], "-o", "out.npz", **bare).returncode == 0


def start_slow_recording(device, *options):
    return device.start("record", "zoo:mnist", "-o", "r.grt", "--mode", "m", "--link", "wifi", *options)


def runners(pid):
    """A runner is a fork of a worker, which is a fork of the fork server."""
    forks = [
        child for child, command in descendants(pid).items() if "cloud_recorder.worker.fork_server" in command
    ]
    return forks and [runner for worker in descendants(forks[0]) for runner in descendants(worker)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_recording_leaves_no_process_and_no_file(device, number):
    process = start_slow_recording(device)
    wait_until(lambda: runners(process.pid))
    children = descendants(process.pid)
    os.killpg(process.pid, number)
    _, errors = process.communicate(timeout=WAIT_SECONDS)
    assert process.returncode == (-number if number == signal.SIGKILL else 130)
    assert "Traceback" not in errors
    wait_until(lambda: not any(map(is_running, children)))
    assert list(device.folder.iterdir()) == [device.home]


def test_a_recorder_that_dies_is_a_lost_link(device, monkeypatch):
    monkeypatch.setenv("GRT_RETRY_SECONDS", "2")
    with device.serving() as (url, daemon):
        process = start_slow_recording(device, "--server", url)
        wait_until(lambda: runners(daemon.pid))
        family = descendants(daemon.pid)
        daemon.kill()
        _, errors = process.communicate(timeout=WAIT_SECONDS)
        assert (process.returncode, " attempts)" in errors) == (4, True), errors
        wait_until(lambda: not any(map(is_running, family)))
        assert not (device.folder / "r.grt").exists()


def test_zoo_writes_the_network(device):
    device.run("zoo", "mnist", "-o", "mnist.onnx")
    assert onnx.load(device.folder / "mnist.onnx") == grt_models.build("mnist")


def test_the_demo_shows_every_mode_and_leaves_the_home_alone(device):
    rows = [line.split() for line in device.run("demo").splitlines() if line.endswith(" s ")]
    assert [row[0] for row in rows] == ["naive", "m", "md", "mds", "pipelined"]
    assert rows[-1][1] == "5"
    assert not device.home.exists()
