"""A host that misuses sealed weights, against a real TEE process."""

import hashlib
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from onnx import helper

import grt
from client_tee.protocol.commands import (
    MAX_WEIGHT_CHUNK,
    BeginSealing,
    BusAccess,
    BusValue,
    Bytes,
    DecryptForDevice,
    Done,
    EncryptForDevice,
    Failure,
    Get,
    IoMap,
    Load,
    Put,
    Run,
    SetUp,
    Unload,
)
from grt.home.folder import Home
from grt.model import Model
from grt.recordings.provider import RecordingProvider
from grt.recordings.recording import RecordOptions
from grt_trust.identity import DeviceIdentity
from simgpu.memory import BASE
from support.networks import graph_model

MARKER = b"a secret weight!"
PLAIN = [MARKER, bytes(range(48, 64)), MARKER[::-1]]  # the weights, in three chunks
WEIGHTS = np.frombuffer(b"".join(PLAIN), np.float32)
X = np.zeros(12, np.float32)
SET_UP = SetUp([IoMap([0], [0], [])])
MEMORY_SIZE = 8 << 20


def recorded(provider, op):
    model = graph_model([helper.make_node(op, ["x", "w"], ["y"])], {"x": X}, weights={"w": WEIGHTS})
    skeleton = Model.load(model).split().skeleton
    data = provider.record(skeleton, RecordOptions()).data
    return SimpleNamespace(hash=hashlib.sha256(skeleton).hexdigest(), recording=data)


class Host:
    """`honest` multiplies the weights by zeros. `telling` has the same sizes, and would output them."""

    def __init__(self, provider):
        self.tee = provider.tee
        self.home = provider.home
        self.honest, self.telling = recorded(provider, "Mul"), recorded(provider, "Add")
        self.seal_id, self.chunks = self.seal(PLAIN)

    def seal(self, plain, model=None):
        seal_id = self.tee.invoke(BeginSealing((model or self.honest).hash), Bytes).data
        return seal_id, [self.tee.invoke(EncryptForDevice(each, weights=True), Bytes).data for each in plain]

    def begin(self, chunks, seal_id=None, model=None):
        model = model or self.honest
        self.tee.open(model.recording)
        self.tee.invoke(Load(model.hash, seal_id or self.seal_id), Done)
        for chunk in chunks:
            self.tee.invoke(DecryptForDevice(chunk, weights=True), Done)

    def run(self, x=X):
        self.tee.invoke(SET_UP, Done)
        self.tee.window[: x.nbytes] = x.tobytes()
        assert not isinstance(self.tee.exchange(Run(0, x.nbytes)), Failure)
        return bytes(self.tee.window[: x.nbytes])

    def assert_unloaded_and_well(self):
        """Checks that the GPU is scrubbed and unlocked, and that an honest load then works."""
        self.tee.invoke(BusAccess("read memory", BASE, MEMORY_SIZE), BusValue)
        assert bytes(self.tee.window[:MEMORY_SIZE]) == bytes(MEMORY_SIZE)
        self.begin(self.chunks)
        assert self.run(X + 2) == (2 * WEIGHTS).tobytes()


@pytest.fixture(scope="module")
def host(served):
    with RecordingProvider(Home(served[0].home), served[1]) as provider:
        yield Host(provider)


def test_each_chunk_is_device_bound_data_with_the_specified_purpose(host):
    identity = DeviceIdentity.load(host.home.folder)
    for offset, chunk, plain in zip((0, 16, 32), host.chunks, PLAIN, strict=True):
        purpose = f"weights {host.honest.hash} {host.seal_id.hex()} {offset}"
        assert identity.decrypt_for_device(purpose, chunk) == plain
    assert len(host.seal_id) == 16 and host.seal(PLAIN)[0] != host.seal_id


def test_they_do_not_load_under_another_skeleton(host):
    seal_id, chunks = host.seal(PLAIN, host.telling)
    host.begin(chunks, seal_id, host.telling)
    assert MARKER in host.run(), "this skeleton does give its weights away"
    with pytest.raises(grt.TrustError, match="for another model"):
        host.begin(host.chunks, model=host.telling)
    host.tee.open(host.telling.recording)
    with pytest.raises(grt.InputError, match="made for another model"):
        host.tee.invoke(Load(host.honest.hash, host.seal_id), Done)
    host.assert_unloaded_and_well()


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2), (1, 2), (0, 0, 2), (0, 1, 2, 2)])
def test_chunks_cannot_be_swapped_dropped_or_repeated(host, order):
    with pytest.raises(grt.TrustError, match="were altered"):
        host.begin([host.chunks[number] for number in order])
    host.assert_unloaded_and_well()


def test_the_host_cannot_mix_in_chunks_of_its_own(host):
    own_id, own = host.seal([bytes(16)] * 3)
    as_host_data = host.tee.invoke(EncryptForDevice(bytes(16)), Bytes).data
    for seal_id, chunks in [
        (host.seal_id, [host.chunks[0], *own[1:]]),
        (own_id, [*own[:2], host.chunks[2]]),
        (host.seal_id, [host.chunks[0], as_host_data]),
    ]:
        with pytest.raises(grt.TrustError, match="were altered"):
            host.begin(chunks, seal_id)
    host.assert_unloaded_and_well()
    host.begin(own, own_id)
    assert host.run(X + 2) == X.tobytes()


@pytest.mark.parametrize("loaded", [0, 1, 3, "and set up"])
def test_plain_weights_are_refused_among_sealed_ones(host, loaded):
    host.begin(host.chunks if isinstance(loaded, str) else host.chunks[:loaded])
    if isinstance(loaded, str):
        host.run()
    with pytest.raises(grt.TrustError, match="cannot be mixed"):
        host.tee.invoke(Put("weights", 16, 16), Done)
    host.assert_unloaded_and_well()


def test_sealed_weights_are_refused_among_plain_ones(host):
    host.tee.open(host.honest.recording)
    host.tee.invoke(Load(host.honest.hash), Done)
    with pytest.raises(grt.TrustError, match="out of turn"):
        host.tee.invoke(DecryptForDevice(host.chunks[0], weights=True), Done)
    host.assert_unloaded_and_well()


@pytest.mark.parametrize("loaded", [0, 2])
def test_the_set_up_waits_for_all_the_weights(host, loaded):
    host.begin(host.chunks[:loaded])
    with pytest.raises(grt.TrustError, match="are missing"):
        host.tee.invoke(SET_UP, Done)
    host.assert_unloaded_and_well()


def test_no_chunk_goes_past_the_end(host):
    for plain in ([*PLAIN, b"1"], [bytes(49)]):
        seal_id, chunks = host.seal(plain)
        with pytest.raises(grt.TrustError, match="more sealed weights"):
            host.begin(chunks, seal_id)
    host.assert_unloaded_and_well()


def test_a_chunk_does_not_decrypt_as_the_hosts_data(host):
    own = host.tee.invoke(EncryptForDevice(MARKER), Bytes).data
    for prepare in (lambda: host.begin([]), lambda: host.seal([]), host.tee.abandon):
        prepare()
        assert host.tee.invoke(DecryptForDevice(own), Bytes).data == MARKER
        with pytest.raises(grt.TrustError, match="another purpose"):
            host.tee.invoke(DecryptForDevice(host.chunks[0]), Bytes)


def test_no_answer_and_no_part_of_the_window_holds_a_weight(host):
    tee = host.tee
    tee.window[:] = bytes(len(tee.window))
    loading = [Load(host.honest.hash, host.seal_id), *(DecryptForDevice(it, True) for it in host.chunks)]
    honest = [*loading, SET_UP, Run(0, X.nbytes), Get(0, X.nbytes)]
    peek = BusAccess("read memory", BASE, MEMORY_SIZE)
    tee.open(host.honest.recording)
    for command in [*honest, Get(0, 4096), peek]:
        answer = tee.exchange(command)
        assert isinstance(answer, Failure) == (command == Get(0, 4096))
        assert MARKER not in msgspec.msgpack.encode(answer) + bytes(tee.window[:MEMORY_SIZE])
    assert MARKER not in b"".join(host.chunks) + bytes(tee.window)
    host.begin(host.chunks[:1])
    with pytest.raises(grt.TrustError):
        tee.invoke(peek, BusValue)


def test_a_fault_is_reported_without_details(host):
    host.begin(host.chunks)
    host.run()
    assert host.tee.exchange(Get(0, 4096)).cause.reason == (
        "the sealed model failed with IndexError; load it again"
    )


def test_what_is_malformed_is_not_a_trust_failure(host):
    first = host.chunks[0]
    for chunk, words in [(b"X" + first[1:], "not device-bound"), (first[:8] + b"\3" + first[9:], "later")]:
        with pytest.raises(grt.InputError, match=words):
            host.begin([chunk])
    with pytest.raises(grt.InputError, match="16 bytes"):
        host.begin([], host.seal_id[:15])
    with pytest.raises(grt.InputError, match="64 lower-case"):
        host.tee.invoke(BeginSealing(f"{host.honest.hash} {host.seal_id.hex()}"), Bytes)
    for size in (0, MAX_WEIGHT_CHUNK + 1):
        with pytest.raises(grt.InputError, match="1 to 1,048,576"):
            host.seal([bytes(size)])
    assert [len(chunk) for chunk in host.seal([b"1", bytes(MAX_WEIGHT_CHUNK)])[1]] == [61, 1_048_636]


def test_sealing_unloads_the_model_and_ends_with_an_unload(host):
    host.begin(host.chunks)
    host.run()
    host.seal(PLAIN[:1])
    host.tee.invoke(BusAccess("read memory", BASE, 16), BusValue)
    host.tee.invoke(EncryptForDevice(MARKER, weights=True), Bytes)
    host.tee.invoke(Unload(), Done)
    with pytest.raises(grt.TrustError, match="out of turn"):
        host.tee.invoke(EncryptForDevice(MARKER, weights=True), Bytes)
