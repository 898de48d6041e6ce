"""What the recorder's processes tell each other: runner to worker, and worker to daemon."""

import msgspec

from gpushim.messages import Blame, Failed, encode


class _Note(msgspec.Struct, array_like=True, tag=True):
    pass


class Relay(_Note):
    """An encoded message for the device."""

    message: bytes
    awaited: bool = False
    last: bool = False


class Spoilt(_Note):
    """The guard at this position was made wrong on purpose."""

    position: int


class KernelLog(_Note):
    """What the driver printed, held back until nothing in it could rest on a wrong prediction."""

    lines: list[str]


class Unsigned(_Note):
    """A recording's body, every prediction in it confirmed."""

    body: bytes
    history: bytes
    peak_memory: int


Note = Relay | Spoilt | KernelLog | Unsigned

pack = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Note] = msgspec.msgpack.Decoder(Note)
unpack = _decoder.decode


def failure(blame: Blame, reason: str) -> Relay:
    return Relay(encode(Failed(blame, reason)), last=True)
