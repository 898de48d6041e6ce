"""What the recorder's processes tell each other: runner to worker, and worker to daemon."""

import msgspec

from cloud_recorder.server.logs import whereabouts
from gpushim.messages import Blame, Failed, ProtocolError, encode
from gpushim.recording_stats import CloudStats


class _Note(msgspec.Struct, array_like=True, tag=True):
    pass


class Relay(_Note):
    """An encoded message for the device."""

    message: bytes
    awaited: bool = False


class WorkerFailure(_Note):
    """An encoded `Failed` for the device. Nothing follows it."""

    message: bytes
    blame: Blame
    where: list[str] = []  # of a bug, for the log


class MispredictionInjected(_Note):
    """The guard at this position was made wrong on purpose."""

    position: int


class Heartbeat(_Note):
    """A runner or a worker is making progress or waiting, though it has nothing to send."""


class KernelLog(_Note):
    """What the driver printed, held back until nothing in it could rest on a wrong prediction."""

    lines: list[str]


class UnsignedRecording(_Note):
    """A recording's body, every prediction in it confirmed."""

    body: bytes
    history: bytes
    stats: CloudStats


class Confined(_Note):
    """A worker's first word: the mechanisms that it has found to hold."""

    mechanisms: tuple[str, ...]


WorkerMessage = (
    Relay | WorkerFailure | MispredictionInjected | Heartbeat | KernelLog | UnsignedRecording | Confined
)

pack = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[WorkerMessage] = msgspec.msgpack.Decoder(WorkerMessage)
unpack = _decoder.decode


def failure(blame: Blame, reason: str) -> WorkerFailure:
    return WorkerFailure(encode(Failed(blame, reason)), blame)


def violation(error: ProtocolError) -> WorkerFailure:
    return failure("link", f"the recorder received {error}")


def bug(error: Exception) -> WorkerFailure:
    return WorkerFailure(encode(Failed("bug", repr(error))), "bug", whereabouts(error))
