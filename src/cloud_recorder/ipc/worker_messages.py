"""The messages that a runner sends to its worker, and a worker to the recorder's server.

A worker serves one device, and its runner is the fork of it that runs the GPU stack. Their last message is
an `Outcome`: the recording, or the tunnel's own `Failed`. The server passes a `Failed` on to the device and
never logs its reason, which may quote the model. In the other direction the pipes carry the device's own
messages, still encoded.
"""

import msgspec

from gpushim.messages import Failed, ProtocolError
from gpushim.recording_stats import CloudStats


class _WorkerMessage(msgspec.Struct, tag=True):
    pass


class Confined(_WorkerMessage):
    """A worker's first message. It names the mechanisms that the worker has found to confine it."""

    mechanisms: tuple[str, ...]


class ToDevice(_WorkerMessage, tag="Relay"):
    """An encoded message to pass on to the device."""

    message: bytes
    awaited: bool = False  # whether the runner now waits for the device's report


class MispredictionInjected(_WorkerMessage):
    """A runner's notice that it made the prediction at this position wrong on purpose."""

    position: int


class Heartbeat(_WorkerMessage):
    """A sign that a runner or a worker is making progress or waiting, though it has nothing to send."""


class KernelLog(_WorkerMessage):
    """The lines that the driver printed. They are sent only once none can rest on a wrong prediction."""

    lines: list[str]


class BugTrace(_WorkerMessage):
    """The redacted traceback of an unexpected exception, for the log. A `Failed` follows it."""

    where: list[str]


class UnsignedRecording(_WorkerMessage):
    """A recording's body, for the server to sign. The device has confirmed every prediction in it."""

    body: bytes
    history: bytes
    stats: CloudStats
    version: int = 1  # of the recording's file


Outcome = UnsignedRecording | Failed
WorkerMessage = Confined | ToDevice | MispredictionInjected | Heartbeat | KernelLog | BugTrace | Outcome

pack = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[WorkerMessage] = msgspec.msgpack.Decoder(WorkerMessage)
unpack = _decoder.decode


def protocol_failure(error: ProtocolError) -> Failed:
    """Returns the failure to report when the device has broken the protocol."""
    return Failed("link", f"the recorder received {error}")
