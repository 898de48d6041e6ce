"""The TEE runs the static verifier wherever a recording comes in, even under a trusted signature."""

import hashlib

import msgspec
import pytest
from msgspec.structs import replace

from client_tee.platforms.simulated import SimulatedPlatform
from client_tee.protocol.commands import Failure, Open, Opened
from client_tee.recording_session import RecordingSession
from client_tee.service import TeeService
from gpushim import messages
from gpushim.recording_stats import CloudStats
from gpuspec.skus import DEFAULT_SKU
from grt_trust.attestation.authority import provision
from grt_trust.boot.measurement import measure
from grt_trust.errors import Refused
from grt_trust.identity import DeviceIdentity, RecorderIdentity
from grt_trust.signed_file import sign
from grt_trust.tls import Channel
from replayer.actions import WriteMemory
from replayer.recording import Segment
from replayer.verify import RECORDING, parse_verified
from simgpu.memory import NORMAL_BASE
from support import hostile
from support.loopback import TracedGpu

SKELETON = b"a skeleton"
UNSAFE = "unsafe in set-up, action 0"


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    """A device, and from its own recorder an honest recording and one that writes normal memory."""
    provision(folder := tmp_path_factory.mktemp("home"), DEFAULT_SKU)
    device, signer = DeviceIdentity.load(folder), RecorderIdentity.load(folder).signer
    honest = replace(
        parse_verified(hostile.honest_recording()),
        device=device.id,
        stack_measurement=measure("recorder").measurement,
        skeleton_hash=hashlib.sha256(SKELETON).hexdigest(),
    )
    setup = Segment(honest.setup.label, 0, (WriteMemory(NORMAL_BASE, b"mine"), *honest.setup.actions))
    both = (honest, replace(honest, setup=setup))
    return device, *(sign(RECORDING, msgspec.msgpack.encode(each), signer) for each in both)


def test_an_unsafe_recording_is_not_opened(signed):
    device, honest, unsafe = signed
    service = TeeService(SimulatedPlatform(device, TracedGpu()), memoryview(bytearray()))
    assert isinstance(service.answer(Open(honest)), Opened)
    refusal = service.answer(Open(unsafe))
    assert isinstance(refusal, Failure) and refusal.cause.blame == "trust" and UNSAFE in refusal.cause.reason


def test_an_unsafe_recording_is_not_accepted_from_a_recorder(signed, monkeypatch):
    device, honest, unsafe = signed
    session = RecordingSession(
        SimulatedPlatform(device, TracedGpu()), messages.Request(SKELETON, "pipelined")
    )
    monkeypatch.setattr(Channel, "feed", lambda _, message: [message])

    def finish(recording):
        return session.deliver(messages.encode(messages.Finished(recording, b"", CloudStats(0))))

    assert finish(honest).recorded.recording == honest
    with pytest.raises(Refused, match=UNSAFE):
        finish(unsafe)
