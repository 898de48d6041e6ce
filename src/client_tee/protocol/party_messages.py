"""The messages between a hosting TEE and a user or the owner, inside the TLS channel that the host relays.

A user starts with `Enquire`, and says `Hello` only if it accepts the `Introduction`. It then gets `Welcome`,
and makes requests under rising numbers, several at a time if it likes. Each request ends with `Finished`,
`Outputs` or `Rejected`, so none can be cut unnoticed. The owner starts with `Hello`. It gets a `Status` at
once, and another whenever the phase or the terms change.

    message = size (4) | MessagePack | zeros, up to a multiple of 256 bytes

Tokens take four bytes each, and the zeros make up for short numbers and budgets, so that a message's length
does not depend on their values.
"""

from typing import Annotated, Literal, TypeVar

import msgspec

from client_tee.protocol.commands import Phase
from gpushim.messages import Blame
from grt_trust.errors import ChannelBroken
from grt_trust.jobs.hosting import Budget, ModelCover, Terms
from grt_trust.jobs.manifest import AdapterCard, NamedTensor, Range

TOKEN_TYPE = "<u4"
FILLER_TOKEN = 0xFFFF_FFFF  # It pads a prompt or an answer, and is no part of it.
MAX_PAD = 4096
MAX_CACHE_KEY = 64
# Of temperature, top-k, top-p, min-p, and the penalties for repetition, presence and frequency.
SAMPLING_RANGES = ((0, 100), (0, 1 << 24), (0, 1), (0, 1), (0, 100), (-100, 100), (-100, 100))

_BLOCK = 256
_SIZE_FIELD = 4
_WIDEST_AMOUNT = 36  # in bytes, of an encoded number or budget
_Number = Annotated[int, msgspec.Meta(ge=1)]

Ending = Literal["stop", "length", "context", "budget", "cancelled"]
Cause = Blame | Literal["not released", "not admitted", "expired", "budget", "busy"]


class _Message(msgspec.Struct, array_like=True, frozen=True, tag=True):
    pass


class Enquire(_Message, frozen=True):
    """Asks whose model this is. The host sees whether a login is admitted, so it must not come first."""


class Hello(_Message, frozen=True):
    login: bytes  # a `grt_trust.jobs.hosting.Login`
    as_owner: bool
    of_adapter: bool = False  # whether that owner is the adapter's
    checks_adapter: bool = False  # A user of an earlier release would overlook one, and so is not served.


class Propose(_Message, frozen=True):
    """The owner asks the TEE to attest a `HostingManifest`, in place of any that awaits approval."""

    manifest: bytes
    nonce: str


class Approve(_Message, frozen=True):
    approval: bytes


class Withdraw(_Message, frozen=True):
    """The owner has the TEE dismiss all users, scrub the GPU and forget the key."""


class AskTokeniser(_Message, frozen=True):
    """A user asks for the `TokeniserFile`, at most once on a connection."""


class Generate(_Message, frozen=True):
    """Asks for the answer to a prompt, which comes as `Tokens` and then `Finished`."""

    number: _Number
    prompt: bytes
    max_new_tokens: _Number
    sampling: Annotated[bytes, msgspec.Meta(min_length=28, max_length=28)]  # as `Sampling.inputs` has them
    seed: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]
    cache_key: Annotated[bytes, msgspec.Meta(max_length=MAX_CACHE_KEY)]  # Only equal keys share a cache.
    pad: Annotated[int, msgspec.Meta(ge=1, le=MAX_PAD)]  # The GPU goes on to a multiple of so many tokens.


class Infer(_Message, frozen=True):
    """Asks for one run on a record of inputs. The answer is `Outputs`."""

    number: _Number
    record: bytes
    padded: bool  # whether both records are as long as the model's ranges allow
    state: bytes | None  # a record to start from, or empty for zeros; None goes on from the last run


class Cancel(_Message, frozen=True):
    """Ends a request early, unless it has ended already."""

    number: _Number


class Conversations(msgspec.Struct, array_like=True, frozen=True):
    """What a user needs to know of a language model."""

    context: int
    words: int  # in its vocabulary
    slots: int  # the conversations that share the GPU's memory, and its runs
    end_tokens: tuple[int, ...]


class Tensors(msgspec.Struct, array_like=True, frozen=True):
    """What a user needs to know of any other model."""

    inputs: tuple[NamedTensor, ...]
    outputs: tuple[NamedTensor, ...]
    state: tuple[NamedTensor, ...]
    ranges: tuple[Range, ...] | None


class Introduction(_Message, frozen=True):
    cover: ModelCover
    recorder: list[bytes]  # as in `Welcome`
    adapter: AdapterCard | None = None


class Welcome(_Message, frozen=True):
    cover: ModelCover
    recorder: list[bytes]  # the certificates, in DER, of the key that signed the recording
    conversations: Conversations | None  # Either this is given, or the next.
    tensors: Tensors | None
    has_tokeniser: bool
    left: Budget  # This and the next are the stricter of the owners'.
    expires: float | None
    adapter: AdapterCard | None = None


class TokeniserFile(_Message, frozen=True):
    data: bytes


class Tokens(_Message, frozen=True):
    number: int
    tokens: bytes  # the answer's next, with any end token


class Finished(_Message, frozen=True):
    number: int
    ending: Ending
    cached_tokens: int  # of the prompt, which did not have to run again


class Outputs(_Message, frozen=True):
    number: int
    record: bytes


class Rejected(_Message, frozen=True):
    """Ends a request, or with the number 0 the whole connection."""

    number: int
    cause: Cause
    reason: str


class Attested(_Message, frozen=True):
    attestation: bytes


class Usage(msgspec.Struct, array_like=True):
    requests: int = 0
    tokens: int = 0


class Status(_Message, frozen=True):
    """The state of one owner's release, for that owner. It has nothing of the other owner's terms."""

    model: str  # the digest of the card that the TEE serves, or waits for
    phase: Phase  # "waiting" and "expired" are of this release, and "pending" means that the other is either
    manifest: str  # the digest of the one in force, if any
    terms: Terms | None
    used: dict[str, Usage]  # by each user's name, or "" for all the others
    recorder: list[bytes]  # as in `Welcome`, once there is a recording
    adapter: AdapterCard | None = None  # the one that the host would serve the model with
    notice: str = ""  # why the TEE has unloaded the model by itself, if it has since the last release


Request = Generate | Infer
ToTee = Enquire | Hello | Propose | Approve | Withdraw | AskTokeniser | Request | Cancel
FromTee = Introduction | Welcome | TokeniserFile | Tokens | Finished | Outputs | Rejected | Attested | Status

_Decoded = TypeVar("_Decoded")
_to_tee: msgspec.msgpack.Decoder[ToTee] = msgspec.msgpack.Decoder(ToTee)
_from_tee: msgspec.msgpack.Decoder[FromTee] = msgspec.msgpack.Decoder(FromTee)


def encode(message: ToTee | FromTee) -> bytes:
    packed = msgspec.msgpack.encode(message)
    amounts = [
        field for field in msgspec.structs.astuple(message) if type(field) is int or type(field) is Budget
    ]
    slack = sum(_WIDEST_AMOUNT - len(msgspec.msgpack.encode(amount)) for amount in amounts)
    padding = bytes(slack + -(_SIZE_FIELD + len(packed) + slack) % _BLOCK)
    return b"".join((len(packed).to_bytes(_SIZE_FIELD, "little"), packed, padding))


def decode_from_party(data: bytes) -> ToTee:
    return _decode(_to_tee, data)


def decode_from_tee(data: bytes) -> FromTee:
    return _decode(_from_tee, data)


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], data: bytes) -> _Decoded:
    end = _SIZE_FIELD + int.from_bytes(data[:_SIZE_FIELD], "little")
    try:
        if len(data) % _BLOCK or end > len(data):
            raise ValueError("its size is wrong")
        return decoder.decode(memoryview(data)[_SIZE_FIELD:end])
    except (ValueError, RecursionError):
        raise ChannelBroken("a message is unreadable; run the same release of grt at both ends") from None
