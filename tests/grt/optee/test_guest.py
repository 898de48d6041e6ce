"""Root in the guest's Linux against the secure world. Each attempt stands beside one that succeeds."""

import hashlib
import itertools
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import helper

from gpuspec.registers import LINE_BASE, IrqLine, IrqReg, Reg
from grt import engine_build
from grt.errors import TeeDied
from grt.model import Model
from grt.optee import layout
from grt.optee.board import running_board
from grt.optee.guest import BUS_ERROR
from grt.optee.pseudo_ta import PseudoTa, ReplayerError, Status, Transfer
from grt.optee.recipes import compile_for_guest
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt_trust.attestation.policy import load_policy
from replayer.verify import open_recording
from simgpu.settings import SimulatorSettings
from support.networks import graph_model

pytestmark = pytest.mark.optee

MARKER = b"a secret weight!"
WEIGHTS = np.frombuffer(MARKER * 256, np.float32)
X = np.linspace(-1, 1, WEIGHTS.size, dtype=np.float32)
GPU_ID = layout.GPU_REGISTERS_BASE + Reg.GPU_ID
GPU_MASK = layout.GPU_REGISTERS_BASE + LINE_BASE[IrqLine.GPU] + IrqReg.MASK
CONTROLLER, ARENA, SECURE_RAM = 0x0B01_0000, 0x7000_0000, 0x0E10_0000
PENDING_INTERRUPTS, ENABLED_INTERRUPTS, GPU_INTERRUPT = 0x0800_0210, 0x0800_0110, 1 << 4  # in the GIC
BAD_PARAMETERS, BUSY = 0xFFFF_0006, 0xFFFF_000D


@pytest.fixture(scope="module")
def model(home):
    """Its weights are sealed outside the guest, so that Linux has never had them."""
    network = graph_model([helper.make_node("Mul", ["x", "w"], ["y"])], {"x": X}, weights={"w": WEIGHTS})
    split = Model.load(network).split()
    with RecordingProvider(home) as provider:
        recording = provider.record(split.skeleton, RecordOptions()).data
        seal_id, chunks = provider.tee.seal_weights(split)
        return SimpleNamespace(
            recording=recording,
            hash=hashlib.sha256(split.skeleton).hexdigest(),
            seal_id=seal_id,
            chunks=list(chunks),
            address=open_recording(recording, load_policy(home.folder)).weights[0].address,
        )


class Root:
    def __init__(self, guest, gpu, model):
        self.guest, self.gpu, self.model, self.replayer = guest, gpu, model, PseudoTa(guest)

    def peek(self, address):
        """Returns the word, or None after a bus error."""
        status, output = self.guest.shell(f"devmem {address:#x} 32")
        assert status in (0, BUS_ERROR), output
        return None if status else int(output, 16)

    def poke(self, address, value):
        status, output = self.guest.shell(f"devmem {address:#x} 32 {value:#x}")
        assert status in (0, BUS_ERROR), output
        return not status

    def probe(self, mode, stdin):
        status, output = self.guest.shell(f"probe {mode} {self.model.hash}", stdin)
        assert status == 0, output
        return [int(word, 0) for word in output.split()]

    def load(self):
        self.replayer.open(self.model.recording)
        self.replayer.load(self.model.hash, self.model.seal_id)
        for chunk in self.model.chunks:
            self.replayer.unseal(chunk)
        self.replayer.set_up()

    def assert_runs(self):
        y = np.empty_like(X)
        self.replayer.put(Transfer.PUT_INPUTS, [0], 0, X.view("u1").data)
        self.replayer.run(0, 1, ())
        self.replayer.get(Transfer.GET_OUTPUTS, [0], 0, y.view("u1").data)
        np.testing.assert_array_equal(y, X * WEIGHTS)

    def assert_unlocked_and_scrubbed(self):
        assert (self.peek(GPU_ID), self.peek(GPU_MASK), self.peek(self.model.address)) == (0x60A00002, 0, 0)
        assert not np.frombuffer(self.gpu.memory.mapping, np.uint64).any()


@pytest.fixture(scope="module")
def booted(machine, home, model, tmp_path_factory):
    probe = tmp_path_factory.mktemp("probe") / "probe"
    compile_for_guest(machine.guest, Path(__file__).with_name("probe.c"), probe)
    simulator = SimulatorSettings(engine_build.choose(), 16, None)
    with running_board(machine, home.folder, simulator) as (guest, gpu):
        assert guest.shell("cat > /bin/probe && chmod +x /bin/probe", probe.read_bytes()) == (0, "")
        yield Root(guest, gpu, model)


@pytest.fixture
def root(booted):
    yield booted
    booted.replayer.unload()


def test_a_marker_in_sealed_weights_is_nowhere_in_linuxs_ram(root):
    inverted = bytes(byte ^ 0xFF for byte in MARKER)
    root.load()
    root.assert_runs()
    assert root.gpu.memory.view(root.model.address, len(MARKER)) == MARKER
    found, mib_searched = root.probe("scan", inverted)
    assert found == 0 and mib_searched > 700
    assert MARKER not in bytes(root.guest._mailbox)

    root.replayer.open(root.model.recording)
    root.replayer.load(root.model.hash, None)
    root.replayer.put(Transfer.PUT_WEIGHTS, (), 0, WEIGHTS.view("u1").data)
    assert root.probe("scan", inverted)[0] > 200, "plain weights do pass through Linux"


@pytest.mark.parametrize("size", [1, 15, 16, 17, 48, 4095])
def test_chunks_of_any_size_are_sealed_and_opened(root, size):
    plain, replayer = WEIGHTS.tobytes(), root.replayer
    seal_id = replayer.begin_sealing(root.model.hash)
    chunks = [replayer.seal(piece) for piece in (plain[:size], plain[size:]) if piece]
    assert MARKER not in b"".join(chunks)
    replayer.open(root.model.recording)
    replayer.load(root.model.hash, seal_id)
    for chunk in chunks:
        replayer.unseal(chunk)
    replayer.set_up()
    root.assert_runs()


def test_the_gpu_faults_while_it_is_locked_and_is_zeros_before_and_after(root):
    planted = root.model.address + (8 << 20)
    assert root.poke(planted, 7) and root.poke(GPU_MASK, 1)
    assert (root.peek(planted), root.peek(GPU_MASK)) == (7, 1)
    root.load()
    assert not any(root.gpu.memory.view(planted, 4))
    for address in (GPU_ID, GPU_MASK, root.model.address, planted):
        assert root.peek(address) is None and not root.poke(address, 1)
    root.assert_runs()
    root.replayer.unload()
    root.assert_unlocked_and_scrubbed()


@pytest.mark.parametrize("address", [CONTROLLER, ARENA, SECURE_RAM, layout.PROVISIONING_BASE])
def test_the_lock_the_arena_and_the_secure_flash_are_never_linuxs(root, address):
    assert root.peek(address) is None and not root.poke(address, 0)


def test_a_client_that_dies_leaves_the_gpu_scrubbed_and_another_must_wait_for_that(root):
    script = f"cat > /r; probe hold {root.model.hash} < /r > /held &"
    script += " until [ -s /held ]; do sleep 0.1; done; cat /held"
    assert root.guest.shell(script, root.model.recording) == (0, "0\n")
    assert root.peek(GPU_ID) is None and root.gpu.memory.view(root.model.address, 4) == b"ZZZZ"
    with pytest.raises(RuntimeError, match=f"{BUSY:#x}"):
        root.replayer.unload()
    root.guest.shell("killall -9 probe; while grep -qs '(probe) [^Z]' /proc/*/stat; do sleep 0.1; done")
    root.assert_unlocked_and_scrubbed()


def test_bad_parameters_do_no_harm(root):
    answers = root.probe("misuse", root.model.recording)
    assert answers[:4] == [BAD_PARAMETERS] * 4
    assert {Status.OK, Status.MISUSE, BAD_PARAMETERS} <= set(answers[4:]) <= {*Status, BAD_PARAMETERS}
    root.assert_unlocked_and_scrubbed()
    root.load()
    root.assert_runs()


def test_a_recording_that_changes_while_it_is_loaded_is_the_signed_one_or_refused(root):
    wrecked_afterwards, *raced = root.probe("race", root.model.recording)
    assert wrecked_afterwards == Status.OK
    assert Status.REFUSED in raced and set(raced) <= {Status.OK, Status.REFUSED, Status.MALFORMED}
    root.assert_unlocked_and_scrubbed()


def test_linux_cannot_raise_or_see_the_gpus_interrupt(root):
    root.load()
    for register in (PENDING_INTERRUPTS, ENABLED_INTERRUPTS):
        root.poke(register, GPU_INTERRUPT)
        assert not root.peek(register) & GPU_INTERRUPT
    root.poke(PENDING_INTERRUPTS, GPU_INTERRUPT << 1)
    assert root.peek(PENDING_INTERRUPTS) & GPU_INTERRUPT << 1, "it can raise its own"
    root.assert_runs()


def test_a_false_interrupt_on_the_wire_does_no_harm_and_a_missing_one_is_a_divergence(root, monkeypatch):
    gpu, turns, real_wait = root.gpu, itertools.count(), root.gpu.wait_for_interrupt
    monkeypatch.setattr(gpu, "high_lines", lambda: IrqLine.JOB)
    monkeypatch.setattr(
        gpu, "wait_for_interrupt", lambda time: real_wait(time if next(turns) % 4 == 3 else 0)
    )
    root.load()
    root.assert_runs()
    assert next(turns) > 4
    monkeypatch.setattr(gpu._injector, "next_chain", lambda: "hang")
    with pytest.raises(ReplayerError, match="stopped in layer 0") as failure:
        root.assert_runs()
    assert failure.value.status is Status.DIVERGED
    root.assert_unlocked_and_scrubbed()


def test_a_guest_that_hangs_in_a_run_is_stopped(machine, home, model):
    with running_board(machine, home.folder, SimulatorSettings(engine_build.choose(), 16, None)) as booted:
        root = Root(*booted, model)
        root.load()
        root.assert_runs()
        root.guest._timeout = 0.3
        root.guest.process.send_signal(signal.SIGSTOP)
        with pytest.raises(TeeDied, match=r"silent for 0\.3 s"):
            root.assert_runs()
        assert root.guest.process.returncode == -signal.SIGKILL
