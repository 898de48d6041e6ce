"""What the recorder's processes tell each other: runner to worker, and worker to daemon."""

import msgspec

from cloud_recorder.server.logs import whereabouts
from gpushim.messages import Blame, Failed, ProtocolError, encode
from gpushim.recording_stats import CloudTally


class _Note(msgspec.Struct, array_like=True, tag=True):
    pass


class Relay(_Note):
    """An encoded message for the device."""

    message: bytes
    awaited: bool = False


class Failure(_Note):
    """An encoded `Failed` for the device. Nothing follows it."""

    message: bytes
    blame: Blame
    where: list[str] = []  # of a bug, for the log


class Spoilt(_Note):
    """The guard at this position was made wrong on purpose."""

    position: int


class Alive(_Note):
    """A runner or a worker is making progress or waiting, though it has nothing to send."""


class KernelLog(_Note):
    """What the driver printed, held back until nothing in it could rest on a wrong prediction."""

    lines: list[str]


class Unsigned(_Note):
    """A recording's body, every prediction in it confirmed."""

    body: bytes
    history: bytes
    tally: CloudTally


class Confined(_Note):
    """A worker's first word: the mechanisms that it has found to hold."""

    mechanisms: tuple[str, ...]


Note = Relay | Failure | Spoilt | Alive | KernelLog | Unsigned | Confined

pack = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Note] = msgspec.msgpack.Decoder(Note)
unpack = _decoder.decode


def failure(blame: Blame, reason: str) -> Failure:
    return Failure(encode(Failed(blame, reason)), blame)


def violation(error: ProtocolError) -> Failure:
    return failure("link", f"the recorder received {error}")


def bug(error: Exception) -> Failure:
    return Failure(encode(Failed("bug", repr(error))), "bug", whereabouts(error))
