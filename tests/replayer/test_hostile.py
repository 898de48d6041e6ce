"""Altered recordings and messages: a typed refusal, a stop, or a run; never a crash or an escape."""

import random
import struct
from collections import Counter

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from grt_trust.attestation.authority import provision
from grt_trust.attestation.policy import load_policy
from grt_trust.errors import Malformed, Refused
from grt_trust.identity import RecorderIdentity
from grt_trust.signed_file import sign
from replayer.actions import WriteMemory
from replayer.verify import RECORDING, open_recording, parse_verified, verify
from simgpu.memory import NORMAL_BASE
from support import hostile
from support.loopback import TracedGpu


@pytest.fixture(scope="module")
def signing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorder")
    provision(folder, "g71-mp8")
    return RecorderIdentity.load(folder).signer, load_policy(folder)


def explore(attempt, examples):
    """What became of each of many seeded alterations."""
    fates = Counter()

    @settings(derandomize=True, deadline=None, database=None, max_examples=examples)
    @given(st.integers(0, 1 << 32), st.integers(1, 3))
    def one(seed, changes):
        fates[attempt(random.Random(seed), changes)] += 1

    one()
    return fates


def test_altered_recordings_under_a_trusted_signature(signing):
    signer, policy = signing
    body = hostile.honest_recording()

    def attempt(rng, changes):
        try:
            recording = open_recording(sign(RECORDING, hostile.altered(body, rng, changes), signer), policy)
        except (Malformed, Refused):
            return "refused"
        return hostile.replay_body(msgspec.msgpack.encode(recording))

    assert attempt(random.Random(), 0) == "ran"
    assert explore(attempt, 250).keys() == {"refused", "stopped", "ran"}


def test_altered_messages_from_the_cloud():
    honest = hostile.honest_batch()
    assert hostile.obey_cloud(honest) == "ran"
    fates = explore(lambda rng, n: hostile.obey_cloud(honest[:1] + hostile.altered(honest[1:], rng, n)), 200)
    assert fates.keys() == {"refused", "stopped", "ran"}


def test_altered_messages_from_the_device():
    honest = hostile.honest_device_messages()
    assert hostile.obey_device(*honest) == "ran"

    def attempt(rng, changes):
        script, index = list(honest), rng.choice((0, rng.randrange(len(honest))))
        script[index] = honest[index][:1] + hostile.altered(honest[index][1:], rng, changes)
        return hostile.obey_device(*script)

    assert explore(attempt, 150).keys() == {"refused", "ran"}


def test_without_the_verifier_a_signed_recording_could_leak_its_output():
    honest = parse_verified(hostile.honest_recording())
    page = honest.outputs[0].address

    def redirected(action):
        if not isinstance(action, WriteMemory) or len(action.data) % 8:
            return action
        words = [word for (word,) in struct.iter_unpack("<Q", action.data)]
        words = [word - page + NORMAL_BASE if word & 0xFF_FFFF_F001 == page | 1 else word for word in words]
        return replace(action, data=struct.pack(f"<{len(words)}Q", *words))

    leaky = replace(honest, setup=replace(honest.setup, actions=tuple(map(redirected, honest.setup.actions))))
    gpu = TracedGpu()
    gpu.memory.normal[:4] = b"mine"
    assert hostile.replay_recording(leaky, gpu) == "ran"
    assert gpu.memory.normal[:4] != b"mine"
    with pytest.raises(Refused, match=f"mapped memory at {NORMAL_BASE:#x} lies outside secure memory"):
        verify(leaky, "a-device", gpu.sku, gpu.memory)
