"""Defines the file of a sealed adapter, which a host serves together with one sealed model.

    magic (8) | version (4) | card size (4) | description size (4) | card | description | stream of weights

The stream holds the vector that the base takes as its input `adapter`, padded if the base is hidden. The
description holds the base's card, encrypted, so that the adapter's owner needs no other file for a release.
"""

import contextlib
import struct
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from grt.errors import TrustError, as_user_errors
from grt.files import StrPath, reading, whole_file
from grt.sealed.file_start import read_start
from grt.tensors.arrays import Array
from grt.tensors.chunks import chunks_of
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import MAX_DESCRIPTION_SIZE, Description, padded_adapter_size
from grt_trust.jobs.manifest import AdapterCard, ModelCard
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamWriter, looks_complete

MAGIC = b"GRT-ADP\n"
VERSION = 1

_HEADER = struct.Struct("<8sIII")


def write(path: StrPath, key: bytes, card: AdapterCard, base: ModelCard, vector: Array, hidden: bool) -> None:
    cards = card.canonical(), Description(base.canonical()).encrypt(key)
    padding = np.zeros(padded_adapter_size(vector.nbytes) - vector.nbytes if hidden else 0, np.uint8)
    writer = StreamWriter(key, Purpose.ADAPTER)
    with whole_file(path) as file:
        file.write(_HEADER.pack(MAGIC, VERSION, *map(len, cards)) + b"".join(cards))
        for chunk in chunks_of([vector, padding], FRAME_SIZE):
            file.write(writer.write(chunk))
        file.write(writer.end())


def is_adapter(path: StrPath) -> bool:
    """Returns whether a file starts as a sealed adapter does. It leaves a pipe unread."""
    if not Path(path).is_file():
        return False
    with reading(path, "sealed model") as file:
        return file.read(len(MAGIC)) == MAGIC


class AdapterFile:
    """A sealed adapter's file. Anyone can read its signed `card`, but no weight."""

    def __init__(self, path: StrPath) -> None:
        self._path = path
        with reading(path, "sealed adapter") as file, as_user_errors(f"{path}: "):
            wrong_kind = "is not a sealed adapter; make one with `grt seal adapter`"
            _, card_size, description_size = read_start(file, path, _HEADER, MAGIC, VERSION, wrong_kind)
            self.card = documents.decode(file.read(min(card_size, documents.MAX_SIZE)), AdapterCard)
            self.card.check(self.card.model)
            self.description = file.read(min(description_size, MAX_DESCRIPTION_SIZE))
        self.owner, self.digest = self.card.owner, self.card.digest()
        self._weights_start = _HEADER.size + card_size + description_size

    @contextlib.contextmanager
    def weights(self) -> Iterator[BufferedIOBase]:
        """Opens the file, and yields it positioned at the start of the encrypted weights."""
        with reading(self._path, "sealed adapter") as file:
            file.seek(self._weights_start)
            yield file

    def require_whole(self) -> None:
        """Refuses a file that is cut short, which the TEE would find only after both releases."""
        with self.weights() as file:
            if not looks_complete(file.read):
                raise TrustError(f"{self._path} was altered or cut short; get a fresh copy")
