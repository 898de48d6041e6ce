"""The host against the GPU's lock, through a real TEE process."""

from unittest.mock import Mock

import numpy as np
import pytest
from onnx import helper

import grt
from client_tee.platforms.interface import acquire_gpu, release_gpu
from client_tee.platforms.simulated import SimulatedPlatform
from client_tee.protocol.commands import BusAccess, BusValue, Done, Exchange, Record, Unload
from gpushim.messages import Request
from gpuspec.registers import Reg
from gpuspec.skus import SKUS
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from simgpu.engine import Engine
from simgpu.gpu import SimulatedGpu
from simgpu.memory import BASE, NORMAL_BASE
from support.networks import graph_model

SIZE = 8 << 20
MARKER = np.frombuffer(b"a secret weight!", np.float32)
FEEDS = {"x": np.zeros(4, np.float32)}
MODEL = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], FEEDS, weights={"w": MARKER})
ACCESSES = [
    BusAccess("read register", Reg.GPU_ID),
    BusAccess("write register", Reg.GPU_COMMAND, 1),
    BusAccess("read memory", BASE, SIZE),
    BusAccess("write memory", BASE, SIZE),
    BusAccess("clock", value=1),
    BusAccess("power", value=0),
]


@pytest.fixture
def provider(served):
    with RecordingProvider(Home(served[0].home), served[1]) as provider:
        yield provider


def load(provider):
    split = Model.load(MODEL).split()
    provider.tee.open(provider.record(split.skeleton, RecordOptions()).data)
    provider.tee.load(split)


def bus(provider, *access):
    return provider.tee.invoke(BusAccess(*access), BusValue).value


def test_the_normal_world_faults_while_the_tee_holds_the_gpu(provider):
    assert bus(provider, "read register", Reg.GPU_ID) == 0x60A00002
    for access in ACCESSES:
        provider.tee.invoke(access, BusValue)
    assert bus(provider, "read register", Reg.GPU_ID) == 0, "it is the host's to switch off"
    load(provider)
    for access in ACCESSES:
        with pytest.raises(grt.TrustError, match="while the TEE holds it"):
            provider.tee.invoke(access, BusValue)
    bus(provider, "write memory", NORMAL_BASE, 16)
    assert provider.tee.run([FEEDS["x"]])["y"].tobytes() == MARKER.tobytes()


def test_the_normal_world_faults_during_a_recording_too(provider):
    provider.tee.invoke(Record(Request(b"a skeleton", "pipelined")), Exchange)
    for access in ACCESSES:
        with pytest.raises(grt.TrustError, match="while the TEE holds it"):
            provider.tee.invoke(access, BusValue)


def test_the_gpu_is_reset_and_scrubbed_before_the_tee_uses_it(provider):
    provider.tee.window[:SIZE] = b"\xff" * SIZE
    bus(provider, "write memory", BASE, SIZE)
    bus(provider, "write register", Reg.JM_CONFIG, 0xABCD)
    load(provider)  # page tables in dirty memory would map nothing rightly
    assert provider.tee.run([FEEDS["x"]])["y"].tobytes() == MARKER.tobytes()


@pytest.mark.parametrize("change", [acquire_gpu, release_gpu])
def test_each_change_of_owner_scrubs_by_itself(change):
    """The TEE often makes both in a row, so that either would hide the other's lapse."""
    gpu = SimulatedGpu(SKUS["g71-mp8"], SIZE, engine=Mock(Engine))
    gpu.memory.view(BASE + SIZE - 16, 16)[:] = MARKER.tobytes()
    gpu.write(Reg.JM_CONFIG, 0xABCD)
    gpu.cores.engine.reset_mock()
    change(SimulatedPlatform(Mock(), gpu))
    assert gpu.memory.view(BASE + SIZE - 16, 16) == bytes(16)
    assert gpu.read(Reg.JM_CONFIG) == 0
    gpu.cores.engine.scrub.assert_called()


def test_after_unloading_the_gpu_is_unlocked_with_nothing_left_in_it(provider):
    load(provider)
    provider.tee.run([FEEDS["x"]])
    provider.tee.invoke(Unload(), Done)
    bus(provider, "read memory", BASE, SIZE)
    assert bytes(provider.tee.window[:SIZE]).count(0) == SIZE


def test_after_an_error_the_gpu_is_unlocked_with_nothing_left_in_it(provider):
    load(provider)
    provider.tee.run([FEEDS["x"]])
    with pytest.raises(grt.InputError):
        provider.tee.open(b"not a recording")
    bus(provider, "read memory", BASE, SIZE)
    assert provider.tee.window[:SIZE] == bytes(SIZE)
    assert [bus(provider, "read register", register) for register in (0x140, 0x2400)] == [0, 0]


def test_a_model_that_does_not_fit_is_told_how_much_it_needs(served, monkeypatch):
    monkeypatch.setenv("GRT_HOME", str(served[0].home))
    feeds = {"x": np.ones(1_300_000, np.float32)}
    model = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], feeds, weights={"w": feeds["x"]})
    monkeypatch.setenv("GRT_SECURE_MEMORY", "8MiB")
    with pytest.raises(
        grt.InputError, match=r"needs 2\d MiB of secure memory, and this device has 8;"
    ) as told:
        grt.record(model, server=served[1])
    monkeypatch.setenv("GRT_SECURE_MEMORY", str(told.value).rpartition("=")[2])
    recording = grt.record(model, server=served[1])
    with grt.Session(model, recording=recording) as session:
        assert (session.run(None, feeds)[0] == 2).all()
    for size, cause in (
        ("8", "the recording needs .* MiB"),
        ("lots", "must be a size"),
        ("1024GiB", "must be a size"),
    ):
        monkeypatch.setenv("GRT_SECURE_MEMORY", size)
        with pytest.raises(grt.InputError, match=cause):
            grt.Session(model, recording=recording)
