"""Defines the file of a sealed data set, which a party makes for joint training and the host reads.

    magic (8) | version (4) | card size (4) | card | a frame for each example

The card is the data set's public description, signed by its owner. Each frame is one encrypted example. All
have the same size, so the host can fetch any that the TEE asks for.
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
VERSION = 2  # written only if a field is stored in a narrower type; other files stay at version 1

_HEADER = struct.Struct("<8sII")

ExampleReader = Callable[[int, memoryview], None]  # fills the view with the encrypted example at a position


def file_header(card: DataCard) -> bytes:
    """Returns all that precedes the examples in the file."""
    encoded = card.canonical()
    return _HEADER.pack(MAGIC, VERSION if card.stored else 1, len(encoded)) + encoded


class SealedData:
    """A sealed data set's file. Anyone can read its `card`, which its owner signed; the rest is encrypted."""

    def __init__(self, path: StrPath) -> None:
        self.path = path  # where the file is
        with reading(path, "sealed data") as file, as_user_errors(f"{path}: "):
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(MAGIC) or not file.seekable():
                raise InputError(f"{path} is not a file of sealed data; make one with `grt seal data`")
            _, version, card_size = _HEADER.unpack(header)
            if version > VERSION:
                raise InputError(f"{path} was sealed by a later release; upgrade grt")
            encoded_card = file.read(min(card_size, documents.MAX_SIZE))
            self.card: DataCard = documents.decode(encoded_card, DataCard)  # what is public about the data
            self.card.check()
            self.frame_size: int = ExampleLayout(self.card).frame_size  # the bytes of one encrypted example
            size = file.seek(0, os.SEEK_END)
        self._start = _HEADER.size + card_size
        if size != self._start + self.card.examples * self.frame_size:
            raise TrustError(
                f"{path} does not hold the {self.card.examples:,} examples of its card; get a fresh copy"
            )

    @contextlib.contextmanager
    def frames(self) -> Iterator[ExampleReader]:
        """Opens the file, and yields a function that copies one encrypted example into a buffer."""
        with reading(self.path, "sealed data") as file:

            def read(position: int, into: memoryview) -> None:
                try:
                    size = os.preadv(file.fileno(), [into], self._start + position * self.frame_size)
                except OSError as error:
                    raise InputError(f"cannot read {self.path}: {error.strerror}; check the file") from None
                if size != len(into):
                    raise TrustError(f"{self.path} was cut short; get a fresh copy")

            yield read
