"""State that stays in the TEE, in a plain session and on the command line."""

import os
import signal

import numpy as np
import onnx
import pytest
from onnx import helper

import grt
from support.networks import graph_model

ONES = np.ones((1, 2), np.float32)


def counter():
    nodes = [helper.make_node("Add", ["x", "h"], ["next"]), helper.make_node("Neg", ["next"], ["y"])]
    model = graph_model(nodes, {"x": ONES, "h": ONES}, ("next", "y"))
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@pytest.fixture
def session(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    with grt.Session(counter(), server=served[1], state={"next": "h"}) as session:
        yield session


def step(session, x=ONES):
    (y,) = session.run(None, {"x": x})
    return -y[0, 0]


def test_state_carries_over_until_it_is_reset(session):
    assert [port.name for port in (*session.get_inputs(), *session.get_outputs())] == ["x", "y"]
    assert [step(session) for _ in range(3)] == [1, 2, 3]
    session.reset_state({"h": 10 * ONES})
    assert [step(session) for _ in range(2)] == [11, 12]
    session.reset_state()
    with pytest.raises(grt.InputError, match="set it with reset_state"):
        session.run(None, {"x": ONES, "h": ONES})
    assert step(session) == 1


def test_state_is_never_lost_silently(session):
    step(session)
    with pytest.raises(grt.InputError, match="would lose the state"):
        step(session, np.ones((3, 2), np.float32))
    assert step(session) == 2
    os.kill(session._backend.provider.tee.pid, signal.SIGKILL)
    with pytest.raises(grt.GpuError, match="state was lost"):
        step(session)
    session.reset_state()
    assert step(session, np.ones((3, 2), np.float32)) == 1


def test_state_must_name_the_models_inputs_and_outputs(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    with pytest.raises(grt.InputError, match="no input 'c'"):
        grt.Session(counter(), state={"next": "c"})


@pytest.fixture(scope="module")
def commands(served, tmp_path_factory):
    """The device, and the start of a `grt run` and of a `grt replay` of the counter."""
    device, url = served
    folder = tmp_path_factory.mktemp("counter")
    model, recording = folder / "counter.onnx", folder / "counter.grt"
    onnx.save(counter(), model)
    device.run("record", model, "--dim", "batch=1", "-o", recording, "--server", url)
    return device, {"run": ("run", model, "--server", url), "replay": ("replay", recording, "--model", model)}


@pytest.mark.parametrize("command", ["run", "replay"])
@pytest.mark.parametrize(("initial", "last"), [({}, 3), ({"h": 10 * ONES}, 13)], ids=["zeros", "given"])
def test_a_command_carries_state_between_repeats_and_writes_the_rest(commands, command, initial, last):
    device, starts = commands
    outputs = device.outputs(
        *starts[command], "--state", "next=h", "--repeat", 3, feeds={"x": ONES} | initial
    )
    assert {name: array.tolist() for name, array in outputs.items()} == {"y": [[-last, -last]]}


def test_state_needs_no_room_in_an_npy_and_is_verified_over_all_repeats(commands, tmp_path):
    device, starts = commands
    np.save(tmp_path / "x.npy", ONES)
    np.save(tmp_path / "h.npy", 5 * ONES)
    files = ("--input", tmp_path / "x.npy", "--input", f"h={tmp_path / 'h.npy'}", "-o", tmp_path / "y.npy")
    facts = device.report(
        *starts["run"], *files, "--state", "next=h", "--repeat", 4, "--verify", "--layers", ":"
    )
    assert facts["errors"] == {"y": 0} and facts["layers"]
    assert np.load(tmp_path / "y.npy").tolist() == [[-9, -9]]


@pytest.mark.parametrize(
    ("pairs", "initial", "cause"),
    [
        (["next"], ONES, "--state OUTPUT=INPUT"),
        (["next=c"], ONES, "no input 'c'"),
        (["next=h", "y=x"], ONES, "none to write"),
        (["next=h"], np.ones(5, np.float32), "input 'h'"),
    ],
    ids=["syntax", "name", "all", "shape"],
)
def test_a_command_refuses_bad_state(commands, tmp_path, pairs, initial, cause):
    device, starts = commands
    np.savez(tmp_path / "in.npz", x=ONES, h=initial)
    words = ("--input", tmp_path / "in.npz", "-o", "never.npz", *(f"--state={pair}" for pair in pairs))
    for start in starts.values():
        assert cause in device.refusal(2, *start, *words)
