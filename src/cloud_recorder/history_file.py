"""The file that `grt history export` writes and `grt serve --history` reads. docs/formats.md specifies it.

It holds what a reference device's GPU has answered, for each driver that the device has recorded with.
"""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta

from drivershim.prediction_history import MAX_ENTRIES
from grt_trust.errors import Malformed

MAGIC = b"GRT-HIS\n"
VERSION = 1
MAX_FILE_SIZE = 4 << 20
MAX_HISTORIES = 64

_HEADER = MAGIC + VERSION.to_bytes(4, "little")
_Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,64}\Z")]
_Key = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Outcome = Annotated[int, Meta(ge=0)]


class ReferenceHistory(msgspec.Struct, frozen=True):
    """The prior for one driver on one SKU."""

    driver: _Name
    sku: _Name
    stack: _Name  # the `Driver.version` that it was learnt with
    outcomes: Annotated[dict[_Key, _Outcome | None], Meta(max_length=MAX_ENTRIES)]


_Body = Annotated[list[ReferenceHistory], Meta(min_length=1, max_length=MAX_HISTORIES)]


def encode(histories: Sequence[ReferenceHistory]) -> bytes:
    """Returns a file's contents. Raises Malformed if a recorder would refuse them."""
    data = _HEADER + msgspec.msgpack.encode(histories)
    decode("the export", data)
    return data


def decode(name: str, data: bytes) -> list[ReferenceHistory]:
    """Returns the histories in a file. Raises Malformed, which calls the file `name`."""
    advice = "make one with `grt history export`"
    if not data.startswith(MAGIC):
        raise Malformed(f"{name} is not an exported history; {advice}")
    if len(data) > MAX_FILE_SIZE:
        raise Malformed(
            f"{name} is above the limit of {MAX_FILE_SIZE:,} bytes; export one --driver at a time"
        )
    version = int.from_bytes(data[len(MAGIC) : len(_HEADER)], "little")
    if version > VERSION:
        raise Malformed(f"{name} has version {version}, and this release reads {VERSION}; upgrade grt")
    try:
        if version != VERSION:
            raise ValueError("it has no version")
        histories: list[ReferenceHistory] = msgspec.msgpack.decode(data[len(_HEADER) :], type=_Body)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{name} is damaged ({str(error)!a:.200}); {advice}") from None
    return histories
