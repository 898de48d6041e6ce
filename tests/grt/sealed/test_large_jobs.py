"""What sealed jobs do for models of real size: streams in any pieces, caches, and a lack of memory."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.sealed import new_manifest
from grt.tee import free_memory
from grt_models.onnx_writer import OnnxWriter
from grt_trust.errors import Refused
from grt_trust.jobs.sealed_streams import Purpose, StreamReader, StreamWriter
from grt_trust.os.machine_memory import MachineMemory
from support.sealed import World, opened

KEY = bytes(32)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with (world := World(tmp_path_factory.mktemp("world"))).recorder:
        yield world


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.binary(min_size=1, max_size=80), max_size=6), st.integers(1, 200), st.integers(0, 9999))
def test_a_stream_opens_in_pieces_of_any_size_and_gives_nothing_altered(writes, step, damage):
    writer = StreamWriter(KEY, Purpose.WEIGHTS)
    stream = bytearray(b"".join(map(writer.write, writes)) + writer.end(b"the end"))

    def read(frames):
        reader = StreamReader(KEY, Purpose.WEIGHTS, "it")
        for start in range(0, len(stream) + step, step):
            window = stream[start : start + step]
            frames += map(bytes, reader.frames(window))
            window[:] = bytes(len(window))  # The host may change its window between calls.
        return frames, reader.closing_message

    assert read([]) == (writes, b"the end")
    stream[12 + damage % (len(stream) - 12)] ^= 1
    before_the_damage = []
    with pytest.raises(Refused):
        read(before_the_damage)
    assert before_the_damage == writes[: len(before_the_damage)]


def test_weights_without_room_are_refused_unread_and_the_job_stays_as_it_was(world, monkeypatch):
    def set_available(size):
        monkeypatch.setattr(free_memory, "machine_memory", lambda: MachineMemory(1 << 30, size))

    monkeypatch.setattr(free_memory, "_LEAST_CHECKED", 0)
    manifest = world.manifest(max_requests=2)
    with world.approved(manifest) as job:
        set_available(10)
        with pytest.raises(
            grt.InputError, match="need 1 MiB of memory, and this machine has 0 MiB available"
        ):
            world.run(job, world.requests(manifest))
        for available in (1 << 20, 10):  # Once the weights are loaded, they need no more room.
            set_available(available)
            assert opened(world.bob, manifest, world.run(job, world.requests(manifest))["bob"])


def test_no_request_finds_what_the_last_one_left_in_a_cache(world):
    g = OnnxWriter("cache")
    cache, new = g.input("cache", np.float32, 2, 8192, 64), g.input("new", np.float32, 1, 2, 64)
    kept = g("ai.grt.Remember", cache, new, g.input("position", np.int64, 1))
    g.output("total", g("ReduceSum", kept, keepdims=0))
    g.output("kept", kept)
    model, recording = world.seal(g.to_lazy(), "cache", state={"kept": "cache"})
    parties = [party.public for party in world.parties]
    options = {
        "owners": {"new": "bob", "position": "bob"},
        "receivers": {"total": ["bob"]},
        "max_requests": 2,
    }
    manifest = new_manifest(model, recording, parties, allow_unconfined=True, home=world.host, **options)
    with world.attest(manifest, recording) as job:
        for party in world.parties:
            job.add(party.approve(manifest, job.attestation, recording))
        for positions in ([0, 1003, 8191], [5, 4000]):
            records = [{"new": np.ones((1, 2, 64)), "position": [position]} for position in positions]
            results = world.run(job, {"bob": world.request(manifest, world.bob, records)}, model)
            totals = [step["total"] for step in opened(world.bob, manifest, results["bob"])]
            assert totals == [128 * count for count in range(1, len(positions) + 1)]
