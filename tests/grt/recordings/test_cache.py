import os
import shutil
import time

import numpy as np
import onnx
import pytest

import grt
from support.commands import Device
from support.lookup import lookup_model
from support.networks import assert_same_outputs, oracle, small_network

NOWHERE = "ws://127.0.0.1:1"


@pytest.fixture
def device(served, tmp_path, monkeypatch):
    """It has an empty cache, and a model in a folder with an awkward name."""
    device = Device(tmp_path / "mes modèles")
    shutil.copytree(served[0].home, device.home, ignore=shutil.ignore_patterns("recordings"))
    onnx.save(lookup_model(), device.folder / "mon modèle.onnx")
    monkeypatch.setenv("GRT_HOME", str(device.home))
    return device


def ids(length):
    return {"ids": np.arange(length)}


def test_shapes_recorded_ahead_run_offline_and_a_miss_names_them(device, served):
    add = ("cache", "add", "mon modèle.onnx", "--server", served[1])
    assert device.report(*add, "--dim", "length=2,3") == {"recorded": 2, "cached": 0}
    assert device.report(*add, "--dim", "length=3,4", "--chain", 1) == {"recorded": 1, "cached": 1}
    grt.record(small_network(0), server=served[1])
    outputs = device.outputs("run", "mon modèle.onnx", "--offline", "--chain", 0, feeds=ids(3))
    assert_same_outputs(outputs, oracle(lookup_model(), ids(3)))

    np.savez(device.folder / "in.npz", **ids(9))
    for how in (("--offline",), ("--server", NOWHERE)):
        line = device.refusal(4, "run", "mon modèle.onnx", "--input", "in.npz", "-o", "never.npz", *how)
        assert sorted(line.partition("cached for: ")[2].rstrip(")").split("; ")) == [
            "ids=2",
            "ids=3",
            "ids=4",
        ]


def test_list_and_prune(device, served):
    assert "no recording" in device.run("cache", "list")
    with grt.Session(device.folder / "mon modèle.onnx", server=served[1]) as session:
        session.prepare({"ids": [2]})
        session.prepare(dims={"length": 5})
    grt.record(small_network(0), server=served[1])
    listed = device.report("cache", "list")["recordings"]
    assert sorted(entry["inputs"] for entry in listed) == ["ids=2", "ids=5", "x=1x3x16x16"]
    assert "mon modèle.onnx" in device.run("cache", "list")

    (old,) = (entry["file"] for entry in listed if entry["inputs"] == "ids=2")
    os.utime(old, (time.time() - 10 * 86_400,) * 2)
    for options in (("--older-than", 7), ("--model", "mon modèle.onnx"), ()):
        assert device.report("cache", "prune", *options)["removed"] == 1
    assert list((device.home / "recordings").iterdir()) == []


def test_processes_may_race_for_one_recording(device, served):
    np.savez(device.folder / "in.npz", **ids(4))
    run = ("run", "mon modèle.onnx", "--input", "in.npz", "--server", served[1], "-o")
    for number, process in enumerate([device.start(*run, f"{number}.npz") for number in range(3)]):
        assert (process.communicate()[0].startswith("wrote"), process.returncode) == (True, 0)
        assert_same_outputs(dict(np.load(device.folder / f"{number}.npz")), oracle(lookup_model(), ids(4)))
    assert sorted(path.suffix for path in (device.home / "recordings").iterdir()) == [".grt", ".json"]


def test_several_sessions_and_several_recordings_at_once(device, served):
    model, image = lookup_model(), {"x": np.ones((1, 3, 16, 16), np.float32)}
    recordings = [grt.record(model, dims={"length": length}, server=served[1]) for length in (2, 3)]
    with (
        grt.Session(model, recording=recordings) as first,
        grt.Session(small_network(0), providers=["CPUExecutionProvider"], server=served[1]) as second,
    ):
        for length in (3, 2, 3):
            assert np.array_equal(first.run(["y"], ids(length))[0], oracle(model, ids(length))["y"])
            assert_same_outputs({"y": second.run(None, image)[0]}, oracle(small_network(0), image))
        with pytest.raises(grt.InputError, match="recordings are for: ids=2; ids=3"):
            first.run(None, ids(4))


def test_run_verifies_against_onnxruntime(device, served):
    onnx.save(small_network(0), device.folder / "small.onnx")
    np.save(device.folder / "x.npy", np.asfortranarray(np.random.default_rng(0).normal(size=(1, 3, 16, 16))))
    run = ("run", "small.onnx", "--input", "x.npy", "--server", served[1], "--verify")
    assert 0 <= device.report(*run, "-o", "out.npz")["errors"]["y"] < 1e-5
