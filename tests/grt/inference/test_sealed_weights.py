"""A file of sealed weights in the model's place, on the command line and in Python."""

import gc
import hashlib
import os
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import grt
from grt.cli import main
from grt.model import Model
from grt.model.sealed_weights import SealedWeightsModel
from grt.sealed import Party
from support.commands import Device
from support.networks import graph_model
from support.parties import next_release
from support.ranged_model import DIMS, ranged_feeds, ranged_model, ranged_split

MARKER = b"a secret weight!"
ROWS = 40_000  # so that the weights fill two chunks, and part of a third
FEEDS = {"x": np.linspace(-1, 1, 16, dtype=np.float32).reshape(1, 16)}
HEADER_SIZE = 76


def marked_model(seed=0):
    """A step with the state "h", a weight that is folded on the host, and an axis that must be pinned."""
    table = np.random.default_rng(seed).standard_normal((ROWS, 16), np.float32)
    table[::1000, :4] = np.frombuffer(MARKER, np.float32)
    nodes = [
        helper.make_node("Gather", ["table", "rows"], ["picked"]),
        helper.make_node("MatMul", ["x", "picked"], ["mixed"]),
        helper.make_node("Mul", ["gain", "gain"], ["folded"]),
        helper.make_node("Mul", ["mixed", "folded"], ["scaled"]),
        helper.make_node("Add", ["scaled", "h"], ["next"]),
        helper.make_node("CumSum", ["next", "axis"], ["y"]),
    ]
    weights = {"table": table, "gain": np.full(16, seed + 1.5, np.float32)}
    return graph_model(nodes, INPUTS | {"axis": np.int64(1)}, ("y", "next"), weights)


INPUTS = FEEDS | {"h": FEEDS["x"], "rows": np.arange(16) * 2499 + 1}
RUN = ("--input", "in.npz", "-o", "out.npz")


@pytest.fixture(scope="module")
def owner(served, tmp_path_factory):
    """A device with m.weights and its recording m.grt, and without the ONNX file."""
    device = Device(tmp_path_factory.mktemp("owner"))
    shutil.copytree(served[0].home, device.home, ignore=shutil.ignore_patterns("recordings"))
    (device.home / "recordings").mkdir(exist_ok=True)
    onnx.save(marked_model(), device.folder / "m.onnx")
    device.facts = device.report("seal", "weights", "m.onnx", "-o", "m.weights", "--pin", "axis=1")
    (device.folder / "m.onnx").unlink()
    device.run("record", "m.weights", "-o", "m.grt", "--server", served[1])
    np.savez(device.folder / "in.npz", **INPUTS)
    return device


@pytest.fixture(autouse=True)
def _at_the_owners(owner, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(owner.home))
    monkeypatch.chdir(owner.folder)


@pytest.fixture(scope="module")
def expected(owner):
    """The plain model's "y" in each of three runs with state."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRT_HOME", str(owner.home))
        with grt.Session(marked_model(), pin={"axis": 1}, state={"next": "h"}, offline=True) as session:
            session.reset_state({"h": INPUTS["h"]})
            return [session.run(None, FEEDS | {"rows": INPUTS["rows"]})[0].tobytes() for _ in range(3)]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Runs a command in this process, and returns its one line of error."""
    for module, name in ((signal, "signal"), (gc, "set_threshold"), (gc, "freeze")):
        monkeypatch.setattr(module, name, lambda *_: None)

    def refused(code, *words):
        monkeypatch.setattr("sys.argv", ["grt", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        (line,) = capsys.readouterr().err.splitlines()
        assert ending.value.code == code, line
        return line

    return refused


def test_the_commands_give_the_plain_models_bits(owner, expected):
    replayed = owner.outputs("replay", "m.grt", "--model", "m.weights", "--seed", 1, feeds=INPUTS)
    assert replayed["y"].tobytes() == expected[0]
    facts = owner.report("run", "m.weights", *RUN, "--state", "next=h", "--repeat", 3, "--layers", ":")
    assert facts["cached"] and facts["layers"]
    assert np.load("out.npz")["y"].tobytes() == expected[2]
    assert owner.report("cache", "add", "m.weights", "--pin", "axis=1") == {"recorded": 0, "cached": 1}


def test_a_session_reloads_them_into_a_new_tee(expected, monkeypatch, tmp_path):
    with grt.Session("m.weights", offline=True) as session:
        assert [arg.name for arg in session.get_inputs()] == ["x", "h", "rows"]
        assert session.get_outputs()[0] == ("y", "tensor(float)", [1, 16])
        assert session.run(["y"], INPUTS)[0].tobytes() == expected[0]
        assert MARKER not in bytes(session._backend.runner.tee.window)
        os.kill(session._backend.runner.tee.pid, signal.SIGKILL)
        monkeypatch.chdir(tmp_path)
        assert session.run(["y"], INPUTS | {"axis": 1})[0].tobytes() == expected[0]


def test_a_range_of_shapes_gives_the_plain_models_bits(served, tmp_path):
    grt.seal_weights(ranged_model(), path := tmp_path / "ranged.weights", dims=DIMS)
    stored, fresh = SealedWeightsModel(path).split(), ranged_split()
    for field in ("skeleton", "input_spec", "inputs", "outputs", "bounds", "check_origins", "weight_bytes"):
        assert getattr(stored, field) == getattr(fresh, field), field
    with (
        grt.Session(path, server=served[1], dims={"batch": range(1, 3)}) as sealed,
        grt.Session(ranged_model(), dims=DIMS, offline=True) as plain,
    ):
        assert sealed.get_inputs()[0].shape == ["batch", "length", 4]
        for feeds in ranged_feeds():
            for have, want in zip(sealed.run(None, feeds), plain.run(None, feeds), strict=True):
                assert (have.shape, have.tobytes()) == (want.shape, want.tobytes())
        with pytest.raises(grt.InputError, match=r"sealed for 1\.\.3x3\.\.9x4; seal the weights again"):
            sealed.run(None, {"x": np.zeros((4, 3, 4), np.float32)})
        with pytest.raises(grt.InputError, match="seal the weights again"):
            sealed.prepare(dims={"length": range(3, 11)})
        assert sealed.run(None, feeds)[0].tobytes() == plain.run(None, feeds)[0].tobytes()


def test_a_bound_is_not_raised(served, tmp_path):
    nodes = [helper.make_node("Range", ["zero", "n", "step"], ["y"])]
    model = graph_model(nodes, {"n": np.int64(0)}, weights={"zero": np.int64(0), "step": np.int64(1)})
    grt.seal_weights(model, path := tmp_path / "bound.weights", bounds={"y": 8})
    with grt.Session(path, server=served[1], bounds={"*": 8}) as session:
        with pytest.raises(grt.BoundExceeded, match="seal the weights with a larger --bound y=N"):
            session.run(None, {"n": 9})
        assert session.run(None, {"n": 8})[0].tolist() == list(range(8))
    with pytest.raises(grt.InputError, match="sealed with 8 for the bound 'y'"):
        grt.record(path, bounds={"y": 9})


def test_only_the_chunks_depend_on_the_weights(owner, tmp_path):
    data = (owner.folder / "m.weights").read_bytes()
    split = Model.load(marked_model()).split(pins={"axis": 1})
    assert MARKER in b"".join(weight.tobytes() for weight in split.weights()) and MARKER not in data
    assert owner.facts == {
        "skeleton_hash": hashlib.sha256(split.skeleton).hexdigest(),
        "weight_bytes": split.weight_bytes,
        "bytes": len(data),
    }
    grt.seal_weights(marked_model(seed=1), tmp_path / "other", pin={"axis": 1})
    clear = slice(HEADER_SIZE, len(data) - split.weight_bytes - 3 * 60)
    assert data[clear].endswith(split.skeleton) and data[clear] == (tmp_path / "other").read_bytes()[clear]


def test_what_needs_the_plain_weights_is_refused(refusal):
    for words in [
        ("run", "m.weights", *RUN, "--verify"),
        ("native", "m.weights", *RUN),
        ("check", "m.weights"),
        ("seal", "weights", "m.weights", "-o", "again"),
    ]:
        assert "give the ONNX model" in refusal(2, *words)
    with pytest.raises(grt.InputError, match="ONNX model for --verify"):
        grt.Session("m.weights", verify=True)
    with pytest.raises(grt.InputError, match="give the ONNX model"):
        Party.create("owner").seal_model("m.weights", "again")
    with pytest.raises(grt.InputError, match="give its path"):
        Model.load(Path("m.weights").read_bytes())
    assert not Path("again").exists()


def test_other_shapes_and_pins_are_refused(refusal, served, tmp_path):
    assert "not sealed with 'axis' pinned" in refusal(2, "run", "m.weights", *RUN, "--pin", "axis=0")
    assert "cannot have shape" in refusal(2, "record", "m.weights", "-o", "r.grt", "--shape", "x=2x16")
    grt.record(marked_model(), pin={"axis": 0}, server=served[1]).save(other := tmp_path / "other.grt")
    assert "record their file" in refusal(2, "replay", other, "--model", "m.weights", *RUN)


def test_a_failed_sealing_leaves_the_old_file(tmp_path):
    onnx.save(ranged_model(), path := tmp_path / "model.onnx")
    (output := tmp_path / "old").write_bytes(b"old")
    with pytest.raises(grt.InputError, match="has a dynamic shape"):
        grt.seal_weights(path, output)
    with pytest.raises(grt.InputError, match="would replace the model"):
        grt.seal_weights(path, path, dims=DIMS)
    assert output.read_bytes() == b"old" and sorted(tmp_path.iterdir()) == [path, output]


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def test_a_damaged_cut_or_later_file_is_refused(refusal, tmp_path):
    data, path = Path("m.weights").read_bytes(), tmp_path / "damaged"
    clear = HEADER_SIZE + sum(struct.unpack_from("<II", data, 12))
    cut = [data[:size] for size in (8, 12, 50, clear - 1, clear, clear + (1 << 20) + 60, len(data) - 1)]
    for wrong in (*cut, data + b"\0", *(flipped(data, at) for at in (8, *range(12, clear, 11)))):
        path.write_bytes(wrong)
        with pytest.raises(grt.TrustError, match="altered or cut short"):
            SealedWeightsModel(path)
    path.write_bytes(flipped(data, -1))
    assert "weights were altered" in refusal(3, "run", path, *RUN)
    path.write_bytes(data[:8] + b"\2" + data[9:])
    assert "later release" in refusal(2, "run", path, *RUN)


def test_another_device_can_record_them_and_cannot_open_them(owner, device, served):
    device.run("init", "--authority", served[0].home)
    words = ("run", owner.folder / "m.weights", "--input", owner.folder / "in.npz", "-o", "out.npz")
    assert "sealed on another device" in device.refusal(3, *words, "--server", served[1])
    assert list((device.home / "recordings").glob("*.grt"))


def test_after_an_upgrade_they_open_once_the_new_code_is_endorsed(owner, device, expected, monkeypatch):
    shutil.copytree(owner.home, device.home, ignore=shutil.ignore_patterns("authority"))
    monkeypatch.setenv("PYTHONPATH", next_release(device.folder / "next"))
    replay = ("replay", owner.folder / "m.grt", "--model", owner.folder / "m.weights")
    assert "update certificate" in device.refusal(3, *replay, "--input", owner.folder / "in.npz", "-o", "o")
    owner.run("trust", "endorse", "-o", device.folder / "update.json")
    device.run("trust", "add", "update.json")
    assert device.outputs(*replay, feeds=INPUTS)["y"].tobytes() == expected[0]
