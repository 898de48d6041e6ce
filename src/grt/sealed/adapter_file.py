"""Defines the file of a sealed adapter, which a host serves together with one sealed model.

    magic (8) | version (4) | card size (4) | description size (4) | card | description | stream of weights

The stream holds the vector that the base takes as its input `adapter`, padded if the base is hidden. The
description holds the base's card, encrypted, so that the adapter's owner needs no other file for a release.
"""

import struct

import numpy as np

from grt.errors import as_user_errors
from grt.files import StrPath, reading, whole_file
from grt.recordings.model_source import starts_with
from grt.sealed.sealed_file import WeightsFile, read_start
from grt.tensors.arrays import Array
from grt.tensors.chunks import chunks_of
from grt_trust.jobs import documents
from grt_trust.jobs.hosting import MAX_DESCRIPTION_SIZE, Description, padded_adapter_size
from grt_trust.jobs.manifest import AdapterCard, ModelCard
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamWriter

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
    return starts_with(path, MAGIC)


class AdapterFile(WeightsFile):
    """A sealed adapter's file. Anyone can read its signed `card`, but no weight."""

    def __init__(self, path: StrPath) -> None:
        with reading(path, "sealed adapter") as file, as_user_errors(f"{path}: "):
            wrong_kind = "is not a sealed adapter; make one with `grt seal adapter`"
            _, card_size, description_size = read_start(file, path, _HEADER, MAGIC, VERSION, wrong_kind)
            self.card = documents.decode(file.read(min(card_size, documents.MAX_SIZE)), AdapterCard)
            self.card.check(self.card.model)
            self.description = file.read(min(description_size, MAX_DESCRIPTION_SIZE))
        self.owner, self.digest = self.card.owner, self.card.digest()
        super().__init__(path, "sealed adapter", _HEADER.size + card_size + description_size)
