"""What sealed jobs do for models of real size: streams in any pieces, and a lack of memory."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import grt
from grt.tee import free_memory
from grt_trust.errors import Refused
from grt_trust.jobs.sealed_streams import Purpose, StreamReader, StreamWriter
from grt_trust.os.machine_memory import MachineMemory
from support.sealed import World, opened

KEY = bytes(32)


@pytest.fixture
def world(tmp_path):
    with (world := World(tmp_path)).recorder:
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
