"""A sealed data set's file.

magic (8) | version (4) | card size (4) | card | a frame for each example
"""

import contextlib
import os
import struct
from collections.abc import Callable, Iterator

from client_tee.protocol.example_layout import ExampleLayout
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, reading
from grt_trust.jobs import documents
from grt_trust.jobs.training_manifest import DataCard

MAGIC = b"GRT-DAT\n"
VERSION = 2  # needed only if a field is stored in a narrower type

_HEADER = struct.Struct("<8sII")

FrameReader = Callable[[int, memoryview], None]  # fills the view with the frame at a position


def heading(card: DataCard) -> bytes:
    encoded = card.canonical()
    return _HEADER.pack(MAGIC, VERSION if card.stored else 1, len(encoded)) + encoded


class SealedData:
    """What anyone can read of one: its owner's card."""

    def __init__(self, path: StrPath) -> None:
        self.path = path
        with reading(path, "sealed data") as file, as_user_errors(f"{path}: "):
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC) or not file.seekable():
                raise InputError(f"{path} is not a file of sealed data; make one with `grt seal data`")
            _, version, card_size = _HEADER.unpack(header)
            if version > VERSION:
                raise InputError(f"{path} was sealed by a later release; upgrade grt")
            self.card = documents.decode(file.read(min(card_size, documents.MAX_SIZE)), DataCard)
            self.card.check()
            self.frame_size = ExampleLayout(self.card).frame_size
            size = file.seek(0, os.SEEK_END)
        self._start = _HEADER.size + card_size
        if size != self._start + self.card.examples * self.frame_size:
            raise TrustError(
                f"{path} does not hold the {self.card.examples:,} examples of its card; get a fresh copy"
            )

    @contextlib.contextmanager
    def frames(self) -> Iterator[FrameReader]:
        with reading(self.path, "sealed data") as file:

            def read(position: int, into: memoryview) -> None:
                try:
                    got = os.preadv(file.fileno(), [into], self._start + position * self.frame_size)
                except OSError as error:
                    raise InputError(f"cannot read {self.path}: {error.strerror}; check the file") from None
                if got != len(into):
                    raise TrustError(f"{self.path} was cut short; get a fresh copy")

            yield read
