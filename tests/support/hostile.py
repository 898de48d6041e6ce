"""Feeds altered recordings and messages to the real code, for property tests and the fuzzer.

Each function returns what became of its input, and raises only if the product has failed: by an untyped
exception, or by an access outside secure memory.
"""

from functools import cache

import msgspec

import grt_models
from cloud_recorder.ipc import worker_messages
from cloud_recorder.worker.dry_run import DryRun
from cloud_recorder.worker.request import BadRequest, compile_request
from cloud_recorder.worker.runner import run_to_outcome
from drivershim.item_stream import ReportLog
from gpushim import messages
from gpushim.messages import Batch, ProtocolError, Report, Request
from gpushim.shim import GpuShim, StrayGpuAccess
from grt_trust.errors import Malformed, Refused
from replayer.interpreter import Divergence
from replayer.replay import BadIndex, Replayer
from replayer.verify import parse_verified, verify
from support.loopback import Loopback, TracedGpu, hello_for, record, skeleton_of, stack


class WatchedGpu(TracedGpu):
    def __init__(self):
        super().__init__()
        honest = self.memory.gpu_view

        def watched(address, size, writing=False):
            assert self.memory.is_secure(address, size), f"the GPU reached {address:#x}"
            return honest(address, size, writing)

        self.memory.gpu_view = watched


@cache
def _skeleton():
    return skeleton_of(grt_models.chain(2))


@cache
def _honest_run():
    return record(_skeleton(), "pipelined", history=record(_skeleton(), "pipelined").history)


def honest_recording():
    return msgspec.msgpack.encode(_honest_run().result)


def honest_batch():
    """A whole recording's items, as one message."""
    items = [item for batch in _honest_run().wire.sent for item in batch.items]
    return messages.encode(Batch(0, items), compress=False)


@cache
def honest_device_messages():
    """A hello, and the replies of a recording with no history."""
    replies = []

    class Listening(Loopback):
        def receive(self):
            replies.append(super().receive())
            return replies[-1]

    wire = Listening(TracedGpu())
    hello = hello_for(wire.gpu, Request(_skeleton(), "md"))
    DryRun(
        compile_request("a-device", hello, stack().drivers), stack(), wire, ReportLog(), lambda: None
    ).run()
    return [messages.encode(message, compress=False) for message in (hello, *replies)]


def replay_body(body):
    """Verifies and replays `body`, as if its signature were valid."""
    gpu = WatchedGpu()
    try:
        recording = parse_verified(body)
        verify(recording, "a-device", gpu.sku, gpu.memory)
    except (Malformed, Refused):
        assert not gpu.trace
        return "refused"
    return replay_recording(recording, gpu)


def replay_recording(recording, gpu):
    try:
        player = Replayer(gpu, recording)
        player.set_up()
        player.run()
        player.run()
        player.tear_down()
    except (Divergence, BadIndex):
        return "stopped"
    return "ran"


def obey_cloud(data):
    gpu = WatchedGpu()
    try:
        message = messages.decode_from_cloud(data)
        if isinstance(message, Batch):
            replies = GpuShim(gpu, gpu.sku).execute(message)
            for reply in replies:
                messages.encode(reply)
            if any(isinstance(reply, Report) and reply.mispredicted for reply in replies):
                return "stopped"
    except (ProtocolError, Refused):
        return "refused"
    except (Divergence, StrayGpuAccess):
        return "stopped"
    return "ran"


class _Script:
    """A device that says what it was going to say, whatever it is sent."""

    def __init__(self, replies):
        self._replies = iter(replies)

    def send(self, batch):
        messages.encode(batch)

    def receive(self):
        return messages.decode_reply(next(self._replies, b""))


def obey_device(first, *replies):
    try:
        compiled = compile_request("a-device", messages.decode_hello(first), stack().drivers)
    except (ProtocolError, BadRequest):
        return "refused"
    outcome = run_to_outcome(DryRun(compiled, stack(), _Script(replies), ReportLog(), lambda: None), None)
    return "ran" if isinstance(outcome, worker_messages.UnsignedRecording) else "refused"


INTERESTING = (0, 1, 2, 3, 6, 7, -1, 0x30, 0x2400, 0x2418, 0x2430, 0x4000, 0x4000_0000, 0x4000_0443)
INTERESTING += (0x8000_0000, 0x8000_0443, 0xFFFF_FFFF, 1 << 32, (1 << 63) - 1, (1 << 64) - 1, -(1 << 63))


def altered(data, rng, changes):
    """Alters msgpack in its structure, so that most results get past the parser."""
    root = [msgspec.msgpack.decode(data)]
    places, images = [], []
    pending = [root]
    while pending:
        container = pending.pop()
        for key, value in container.items() if type(container) is dict else enumerate(container):
            places.append((container, key))
            kind = type(value)  # This walk is most of a test's time, and isinstance is slower.
            if kind is list or kind is dict:
                pending.append(value)
            elif kind is bytes:
                images.append(places[-1])
    for _ in range(changes):
        container, key = rng.choice(images if images and rng.random() < 0.4 else places)
        other, other_key = rng.choice(places)
        container[key] = _changed(container[key], rng) if rng.random() < 0.85 else _copy(other[other_key])
    return msgspec.msgpack.encode(root[0])


def _copy(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def _changed(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return rng.choice((rng.choice(INTERESTING), value ^ 1 << rng.randrange(32)))
    if isinstance(value, bytes) and value:
        at = rng.randrange(len(value))
        if rng.random() < 0.7:
            return value[:at] + bytes([value[at] ^ 1 << rng.randrange(8)]) + value[at + 1 :]
        word = (rng.choice(INTERESTING) % (1 << 64)).to_bytes(8, "little")
        return value[: at & ~7] + word + value[(at & ~7) + 8 :]
    if isinstance(value, list) and value:
        return (
            [_copy(item) for item in rng.choices(value, k=len(value))] if rng.random() < 0.5 else value[:-1]
        )
    return rng.choice((None, "", "\x1b[2J", b"", [], 0.5))
