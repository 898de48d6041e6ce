"""The messages of the tunnel, which connects the GPU driver in a recorder to the GPU in a device.

They hold only data, never code. The device sends a `Hello`. The recorder sends one ordered stream of *items*
(register accesses, memory and predictions) in batches, and ends with `Finished` or `Failed`. The device keeps
each value that it reads in a numbered *slot*. Three rules make every recording mode a policy over the stream:

1. Sending is not waiting. The device keeps what it reads, and reports only when a commit is awaited.
2. A prediction travels as an `Expect`, ahead of everything that depends on it. At the first that fails, the
   device reports, and drops the rest of that *epoch*. The recorder then runs its stack again, as a new epoch.
3. A *position* counts the items carried out, other than `Expect` and `Commit`. Those are the only items that
   depend on what was predicted, so the next epoch resumes at the reported position.
"""

from typing import Annotated, Literal, TypeVar

import msgspec

from gpushim.recording_stats import CloudStats
from grt_trust.os.compression import deflate, inflate
from grt_trust.os.framing import MAX_FRAME
from replayer.actions import Delay, Expect, Poll, Read, WaitForInterrupt, Write
from replayer.recording import Text

PROTOCOL_VERSION = 2
DEFAULT_DRIVER = "mali"
SYNC_CHUNK = 1 << 20  # the most memory in one `Pages`
MAX_FETCHED_RANGES = 256

Ranges = tuple[tuple[int, int], ...]  # each is (address, size)
Microseconds = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]
# The kind of cause that a failure has. It decides the user's exception and exit code.
Blame = Literal["input", "trust", "link", "gpu", "bug"]

# The first byte of an encoded message.
_PLAIN = b"\0"
_DEFLATED = b"\1"
_MIN_SIZE_TO_DEFLATE = 256


class _Item(msgspec.Struct, array_like=True, frozen=True):
    pass


class Pages(_Item, tag=32, frozen=True):
    """The contents of some ranges of memory.

    Unless `raw`, `data` is XORed with the image last sent to the device, and compressed with zstd.
    """

    ranges: Ranges
    data: bytes
    raw: bool


class Ownership(_Item, tag=33, frozen=True):
    """A handover of the shared memory: to the GPU if `gpu`, and otherwise back to the driver's CPU."""

    gpu: bool


class Fetch(_Item, tag=34, frozen=True):
    """A request for what the GPU has written within these ranges since the last fetch."""

    ranges: Annotated[Ranges, msgspec.Meta(max_length=MAX_FETCHED_RANGES)]
    raw: bool


class Commit(_Item, tag=35, frozen=True):
    """The end of a commit, which is a group of accesses that the recorder sends together."""

    origin: Text  # the driver's file and function, for statistics
    awaited: bool  # whether the recorder waits for a `Report`


Item = Read | Write | Delay | WaitForInterrupt | Expect | Poll | Pages | Ownership | Fetch | Commit


class _TunnelMessage(msgspec.Struct, frozen=True, tag=True):
    pass


class Request(msgspec.Struct, frozen=True):
    """The recording that the host asks for."""

    skeleton: bytes
    mode: str
    chain: int = 1  # jobs in each submission, or 0 for all
    driver: str = DEFAULT_DRIVER
    history: bytes = b""  # what earlier recordings have taught the recorder to predict
    injected_mispredictions: int = 0
    timed: bool = False  # asks for `CloudTimes`
    cold: bool = False  # asks the recorder to leave its prior unused


class Hello(_TunnelMessage, frozen=True):
    """The device's first message: its GPU, the secure memory that the GPU may use, and its request."""

    protocol: int
    sku: str
    memory_base: int
    memory_size: int
    request: Request

    @property
    def settles(self) -> bool:
        """True if the device settles its GPU, which is all that protocol 2 changes."""
        return self.protocol >= 2


class WriteBack(_TunnelMessage, frozen=True):
    """Memory that the GPU has written: one part of the answer to the `Fetch` at `position`."""

    position: int
    pages: Pages


class Report(_TunnelMessage, frozen=True):
    """The answer to an awaited commit or a wrong prediction, with the slots filled since the last report."""

    position: int
    slots: dict[int, Annotated[int, msgspec.Meta(ge=0)]]
    mispredicted: bool


class RecordingPlan(_TunnelMessage, frozen=True, tag="Plan"):
    """The number of submissions that the recording will have, so that the host can show progress."""

    submissions: int


class CloudTimes(msgspec.Struct, array_like=True, frozen=True):
    """A batch's times by the recorder's clock, which starts with the first run of the stack."""

    began: Microseconds  # when this run of the stack began
    resumed: Microseconds  # when its last wait for the device ended; `began` if there was none
    sent: Microseconds


class Batch(_TunnelMessage, frozen=True, omit_defaults=True):
    """The next items of the recorder's stream."""

    epoch: int
    items: list[Item]
    times: CloudTimes | None = None

    @property
    def awaited(self) -> Commit | None:
        """The commit at the end of this batch, if the recorder waits for its answer."""
        last = self.items[-1] if self.items else None
        return last if isinstance(last, Commit) and last.awaited else None


class Finished(_TunnelMessage, frozen=True):
    """The recorder's last message on success: the signed recording, and the history for the next one."""

    recording: bytes
    history: bytes
    stats: CloudStats = msgspec.field(name="tally")


class Failed(_TunnelMessage, frozen=True):
    """The record of a failure, and the recorder's last message when there is no recording.

    `retry_after` is the seconds to wait for a busy recorder, 0 if another attempt may work at once, and None
    if trying again is of no use.
    """

    blame: Blame
    reason: str
    retry_after: Annotated[int, msgspec.Meta(ge=0, le=86_400)] | None = None


FromDevice = Hello | WriteBack | Report
FromCloud = RecordingPlan | Batch | Finished | Failed


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow. The message is a noun phrase for it."""


_encoder = msgspec.msgpack.Encoder()
_from_device: msgspec.msgpack.Decoder[FromDevice] = msgspec.msgpack.Decoder(FromDevice)
_from_cloud: msgspec.msgpack.Decoder[FromCloud] = msgspec.msgpack.Decoder(FromCloud)
_Decoded = TypeVar("_Decoded")


def encode(message: FromDevice | FromCloud, compress: bool = True) -> bytes:
    """Returns a message's bytes. With `compress`, all but small messages are compressed."""
    body = _encoder.encode(message)
    if compress and len(body) >= _MIN_SIZE_TO_DEFLATE:
        return _DEFLATED + deflate(body)
    return _PLAIN + body


def decode_from_device(data: bytes) -> FromDevice:
    return _decode(_from_device, data)


def decode_hello(data: bytes) -> Hello:
    """Decodes a device's first message. Like every decoder here, it raises ProtocolError."""
    message = decode_from_device(data)
    if not isinstance(message, Hello):
        raise ProtocolError("a report before any hello")
    return message


def decode_reply(data: bytes) -> WriteBack | Report:
    """Decodes any message from a device after its first."""
    message = decode_from_device(data)
    if isinstance(message, Hello):
        raise ProtocolError("a second hello")
    return message


def decode_from_cloud(data: bytes) -> FromCloud:
    return _decode(_from_cloud, data)


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], data: bytes) -> _Decoded:
    try:
        encoding, body = data[:1], data[1:]
        if encoding not in (_PLAIN, _DEFLATED):
            raise ValueError("unknown encoding")
        return decoder.decode(inflate(body, MAX_FRAME) if encoding == _DEFLATED else body)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"an unreadable message ({error})") from None
