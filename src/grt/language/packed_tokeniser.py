"""Defines all that a tokeniser consists of, and the file in which that travels with a sealed model.

    magic (8) | version (4) | a zstd frame that holds `TokeniserParts` in MessagePack

The file comes from the model's owner, whom a user need not trust, so every size in it is bounded.
"""

import struct
from typing import Annotated, Literal, Self

import msgspec

from grt.errors import InputError
from grt_trust.jobs.hosting import MAX_TOKENISER_SIZE
from grt_trust.os.compression import deflate, inflate

VERSION = 1
MAX_UNPACKED_SIZE = 64 << 20
MAX_TEMPLATE_CHARACTERS = 1 << 20
MAX_NAMED_TOKENS = 1024

_MAGIC = b"GRTWORDS"
_HEADER = struct.Struct("<8sI")

Pooling = Literal["mean", "cls", "last"]
_ShortText = Annotated[str, msgspec.Meta(max_length=1024)]


class Embedding(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """How an encoder's results become one vector for each text."""

    output: _ShortText
    pooling: Pooling | None  # None if that output has one vector for each text already
    normalise: bool
    max_tokens: Annotated[int, msgspec.Meta(ge=1)]
    pad_token: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)] = 0
    first_position: Annotated[int, msgspec.Meta(ge=0, lt=1 << 30)] = 0
    lower_case: bool = False


class TokeniserParts(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A tokeniser in one form, whether it came from a folder or from a GGUF file."""

    definition: bytes  # a tokenizer.json that has all the added tokens
    named_tokens: Annotated[dict[_ShortText, _ShortText], msgspec.Meta(max_length=MAX_NAMED_TOKENS)]
    template: Annotated[str, msgspec.Meta(max_length=MAX_TEMPLATE_CHARACTERS)] | None
    template_fault: _ShortText  # why the model's template cannot be used, which plain prompts do not mind
    prefixes_space: bool
    splits_special_tokens: bool
    refuses_control_tokens: bool
    embedding: Embedding | None = None

    def pack(self) -> bytes:
        """Returns the file. Raises ValueError if `unpack` would refuse it."""
        data = _HEADER.pack(_MAGIC, VERSION) + deflate(msgspec.msgpack.encode(self))
        self.unpack(data)
        return data

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Reads the file. Raises ValueError if it is damaged, or past a limit."""
        if len(data) > MAX_TOKENISER_SIZE:
            raise ValueError(f"it is above {MAX_TOKENISER_SIZE >> 20} MiB")
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise ValueError("`grt seal model` did not pack it")
        if _HEADER.unpack_from(data)[1] != VERSION:
            raise InputError("the model's tokeniser was packed by a later release; upgrade grt")
        return msgspec.msgpack.decode(inflate(data[_HEADER.size :], MAX_UNPACKED_SIZE), type=cls)


def unusable(cause: str) -> InputError:
    """Returns the error for a packed tokeniser that is refused."""
    return InputError(
        f"the model's tokeniser is unusable ({one_line(cause)}); ask its owner to seal the model again"
    )


def one_line(text: str, limit: int = 300) -> str:
    """Returns a model's own words in a form that is safe for a terminal: short, and on one line."""
    words = "".join(character if character.isprintable() else " " for character in text[: 4 * limit]).split()
    line = " ".join(words)
    return line if len(line) <= limit else f"{line[:limit]} ..."
