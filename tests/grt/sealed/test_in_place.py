"""A cache that is updated in place, and ways of feeding state back that would overwrite it."""

import numpy as np
import pytest
from onnx import helper

import grt
from grt.model import Model
from grt.sealed import new_manifest
from support.networks import compiled, graph_model
from support.sealed import World

FEEDS = {"new": np.ones((1, 1, 2), np.float32), "at": np.int64([0])}


def remembering():
    """`updated` takes the place of `cache`. `shifted` holds a weight."""
    nodes = [
        helper.make_node("Remember", ["cache", "new", "at"], ["updated"], domain="ai.grt"),
        helper.make_node("Add", ["updated", "secret"], ["shifted"]),
    ]
    feeds = FEEDS | {"cache": np.zeros((1, 3, 2), np.float32)}
    model = graph_model(nodes, feeds, ("updated", "shifted"), {"secret": np.float32([777])})
    model.opset_import.append(helper.make_opsetid("ai.grt", 1))
    return model


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    world = World(tmp_path_factory.mktemp("world"))
    yield world
    world.recorder.close()


def test_a_session_feeds_such_a_cache_only_from_its_update(world, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(world.host.folder))
    with grt.Session(remembering(), server=world.recorder.url(), state={"updated": "cache"}) as session:
        session.run(None, FEEDS)
        (shifted,) = session.run(None, FEEDS | {"at": np.int64([2])})
    assert shifted[0, :, 0].tolist() == [778, 777, 778]
    crossed = grt.Session(remembering(), offline=True, state={"shifted": "cache"})
    with crossed, pytest.raises(grt.InputError, match="only if it is fed from that output"):
        crossed.run(None, FEEDS)


def test_no_manifest_lets_state_overwrite_a_result(world):
    def manifest(source):
        model, recording = world.seal(remembering(), source, state={source: "cache"})
        return new_manifest(model, recording, [world.bob.public], allow_unconfined=True, home=world.host)

    assert manifest("updated")
    with pytest.raises(grt.InputError, match="only if it is fed from that output"):
        manifest("shifted")


def test_a_cache_that_another_stage_only_reads_is_not_overwritten():
    model = remembering()
    model.graph.node[1].input[0] = "cache"
    program = compiled(Model.load(model).split(entries=[["updated"], ["shifted"]]))
    assert not {tensor.place for tensor in program.inputs} & {tensor.place for tensor in program.outputs}
