"""State that stays in the TEE of a plain session."""

import os
import signal

import numpy as np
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
    os.kill(session._device.tee.pid, signal.SIGKILL)
    with pytest.raises(grt.GpuError, match="state was lost"):
        step(session)
    session.reset_state()
    assert step(session, np.ones((3, 2), np.float32)) == 1


def test_state_must_name_the_models_ports(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    with pytest.raises(grt.InputError, match="no input 'c'"):
        grt.Session(counter(), state={"next": "c"})
