"""The tunnel's messages. Only data crosses the wire, never code.

The cloud sends one ordered stream of items. Three rules make every recording mode a policy over it:

1. Sending is not waiting. The device keeps what it reads, and reports only when a commit is awaited.
2. A prediction travels as an `Expect`, ahead of everything that depends on it. At the first that fails
   the device reports, and drops the rest of that epoch.
3. A position counts the items carried out, leaving aside `Expect` and `Commit`. Those are the only
   items that depend on what was predicted, so the next epoch resumes at the reported position.
"""

from typing import Annotated, Literal, TypeVar

import msgspec

from gpushim.recording_stats import CloudStats
from grt_trust.os.compression import deflate, inflate
from grt_trust.os.framing import MAX_FRAME
from replayer.actions import Delay, Expect, Poll, Read, WaitForInterrupt, Write
from replayer.recording import Text

PROTOCOL_VERSION = 1
DEFAULT_DRIVER = "mali"
SYNC_CHUNK = 1 << 20  # the most memory in one `Pages`
MAX_FETCHED_RANGES = 256

Ranges = tuple[tuple[int, int], ...]  # of (address, size)
Microseconds = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
Blame = Literal["input", "trust", "link", "gpu", "bug"]

_PLAIN, _DEFLATED = b"\0", b"\1"
_WORTH_DEFLATING = 256


class _Item(msgspec.Struct, array_like=True, frozen=True):
    pass


class Pages(_Item, tag=32, frozen=True):
    """Memory: as it is if `raw`, or else XORed with the image last sent to the device, under zstd."""

    ranges: Ranges
    data: bytes
    raw: bool


class Ownership(_Item, tag=33, frozen=True):
    gpu: bool


class Fetch(_Item, tag=34, frozen=True):
    """Asks for what the GPU has written within these ranges since the last fetch."""

    ranges: Annotated[Ranges, msgspec.Meta(max_length=MAX_FETCHED_RANGES)]
    raw: bool


class Commit(_Item, tag=35, frozen=True):
    """Ends a commit. `origin` is the driver's file and function, for statistics."""

    origin: Text
    awaited: bool


Item = Read | Write | Delay | WaitForInterrupt | Expect | Poll | Pages | Ownership | Fetch | Commit


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Request(msgspec.Struct, frozen=True):
    """What the host asks to have recorded."""

    skeleton: bytes
    mode: str
    chain: int = 1
    driver: str = DEFAULT_DRIVER
    history: bytes = b""
    injected_mispredictions: int = 0
    timed: bool = False  # asks for `CloudTimes`


class Hello(_Message, frozen=True):
    protocol: int
    sku: str
    memory_base: int
    memory_size: int
    request: Request


class WriteBack(_Message, frozen=True):
    """Part of the answer to the fetch at `position`."""

    position: int
    pages: Pages


class Report(_Message, frozen=True):
    """Answers an awaited commit, or a failed guard, with the slots filled since the last report."""

    position: int
    slots: dict[int, Annotated[int, msgspec.Meta(ge=0)]]
    mispredicted: bool


class RecordingPlan(_Message, frozen=True, tag="Plan"):
    submissions: int


class CloudTimes(msgspec.Struct, array_like=True, frozen=True):
    """By the cloud's clock, which starts with the first run of the stack."""

    began: Microseconds  # this run of the stack
    resumed: Microseconds  # from its last wait for the device; `began` if there was none
    sent: Microseconds


class Batch(_Message, frozen=True, omit_defaults=True):
    epoch: int
    items: list[Item]
    times: CloudTimes | None = None

    @property
    def awaited(self) -> Commit | None:
        """Its last item, if the cloud waits for the answer to that."""
        last = self.items[-1] if self.items else None
        return last if isinstance(last, Commit) and last.awaited else None


class Finished(_Message, frozen=True):
    recording: bytes
    history: bytes
    stats: CloudStats = msgspec.field(name="tally")


class Failed(_Message, frozen=True):
    """With `retry_after`, another attempt may work: after so many seconds if the recorder is busy."""

    blame: Blame
    reason: str
    retry_after: Annotated[int, msgspec.Meta(ge=0, le=86_400)] | None = None


FromDevice = Hello | WriteBack | Report
FromCloud = RecordingPlan | Batch | Finished | Failed


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


_encoder = msgspec.msgpack.Encoder()
_from_device: msgspec.msgpack.Decoder[FromDevice] = msgspec.msgpack.Decoder(FromDevice)
_from_cloud: msgspec.msgpack.Decoder[FromCloud] = msgspec.msgpack.Decoder(FromCloud)
_Decoded = TypeVar("_Decoded")


def encode(message: FromDevice | FromCloud, compress: bool = True) -> bytes:
    body = _encoder.encode(message)
    if compress and len(body) >= _WORTH_DEFLATING:
        return _DEFLATED + deflate(body)
    return _PLAIN + body


def decode_from_device(data: bytes) -> FromDevice:
    return _decode(_from_device, data)


def decode_hello(data: bytes) -> Hello:
    if not isinstance(message := decode_from_device(data), Hello):
        raise ProtocolError("a report before any hello")
    return message


def decode_reply(data: bytes) -> WriteBack | Report:
    if isinstance(message := decode_from_device(data), Hello):
        raise ProtocolError("a second hello")
    return message


def decode_from_cloud(data: bytes) -> FromCloud:
    return _decode(_from_cloud, data)


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], data: bytes) -> _Decoded:
    try:
        if data[:1] not in (_PLAIN, _DEFLATED):
            raise ValueError("unknown encoding")
        return decoder.decode(inflate(data[1:], MAX_FRAME) if data[:1] == _DEFLATED else data[1:])
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"an unreadable message ({error})") from None
