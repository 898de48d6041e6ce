"""The TEE on a platform that has none of the simulator's optional capabilities, as a board would be."""

import hashlib
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from onnx import helper

from client_tee.protocol import commands
from client_tee.service import TeeService
from gpushim.modes import MODES
from gpuspec.hardware import TrackedMemory
from gpuspec.skus import DEFAULT_SKU
from grt.model import Model
from grt_trust.attestation.authority import provision
from grt_trust.boot.measurement import measure
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.signed_file import sign
from replayer.verify import RECORDING
from support.loopback import TracedGpu, record, skeleton_of
from support.networks import graph_model, small_network

WEIGHT, INPUT = np.arange(4, dtype=np.float32), np.full(4, 10, np.float32)


class PlainGpu:
    """Offers only what `gpuspec.hardware.Gpu` asks for."""

    def __init__(self, gpu):
        self.sku = gpu.sku
        memory = gpu.memory
        self.memory = SimpleNamespace(base=memory.base, size=memory.size, view=memory.view, zero=memory.zero)
        self.read, self.write = gpu.read, gpu.write
        self.delay, self.wait_for_interrupt = gpu.delay, gpu.wait_for_interrupt


class Board:
    kernel_stats = normal_world_bus = None

    def __init__(self, identity):
        self.identity, self.calls, self._gpu = identity, [], TracedGpu()
        self.gpu = PlainGpu(self._gpu)

    def lock(self):
        self.calls.append("lock")

    def unlock(self):
        self.calls.append("unlock")

    def reset(self):
        self.calls.append("reset")
        self._gpu.reset()

    def scrub(self):
        self.calls.append("scrub")
        self._gpu.scrub()


@pytest.mark.parametrize("mode", MODES)
def test_the_recording_is_the_same_without_tracked_memory(mode):
    skeleton, plain = skeleton_of(small_network(0)), PlainGpu(TracedGpu())
    assert isinstance(TracedGpu().memory, TrackedMemory) and not isinstance(plain.memory, TrackedMemory)
    untracked = record(skeleton, mode, gpu=plain)
    assert untracked.result == record(skeleton, mode).result
    assert untracked.stats.memory_sync_bytes < 64 << 20, "it must not send back all of the memory"


def test_a_model_runs_and_the_gpu_is_wiped_whenever_it_changes_hands(tmp_path):
    provision(tmp_path, DEFAULT_SKU)
    model = graph_model([helper.make_node("Add", ["x", "w"], ["y"])], {"x": INPUT}, weights={"w": WEIGHT})
    skeleton = Model.load(model).split().skeleton
    board, window = Board(DeviceIdentity.load(tmp_path)), memoryview(bytearray(WEIGHT.nbytes))
    body = replace(
        record(skeleton, "md").result,
        device=board.identity.id,
        stack_measurement=measure("recorder").measurement,
    )
    recording = sign(RECORDING, msgspec.msgpack.encode(body), RecorderIdentity.load(tmp_path).signer)
    tee = TeeService(board, window)

    assert isinstance(tee.answer(commands.Open(recording)), commands.Opened)
    assert board.calls[-3:] == ["lock", "reset", "scrub"]
    assert tee.answer(commands.Load(hashlib.sha256(skeleton).hexdigest())) == commands.Done()
    window[:] = WEIGHT.tobytes()
    assert tee.answer(commands.Put("weights", 0, len(window))) == commands.Done()
    assert tee.answer(commands.SetUp([commands.IoMap([0], [0], [])])) == commands.Done()
    window[:] = INPUT.tobytes()
    assert tee.answer(commands.Run(0, len(window))) == commands.Ran(0.0, [])
    assert np.array_equal(np.frombuffer(window, np.float32), WEIGHT + INPUT)

    assert "do not pass the TEE" in tee.answer(commands.BusAccess("read register")).cause.reason
    tee.unload()
    assert board.calls[-3:] == ["reset", "scrub", "unlock"]
