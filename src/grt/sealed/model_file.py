"""Defines the file of a sealed model, which its owner makes and the host records and runs.

    magic (8) | version (4) | card size (4) | skeleton size (4) | card | skeleton | the stream of its weights

The card is the model's public description, signed by its owner. The skeleton is the model without weights or
names, which is all that a recorder needs. Only the weights are encrypted.
"""

import contextlib
import hashlib
import os
import struct
from collections.abc import Iterator
from io import BufferedIOBase

from gpustack import skeleton
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, reading
from grt.recordings.model_source import SEALED_MAGIC
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import ModelCard

VERSION = 1

_HEADER = struct.Struct("<8sIII")


def file_header(card: ModelCard, encoded_skeleton: bytes) -> bytes:
    """Returns all that precedes the weights in the file."""
    encoded = card.canonical()
    return (
        _HEADER.pack(SEALED_MAGIC, VERSION, len(encoded), len(encoded_skeleton)) + encoded + encoded_skeleton
    )


class SealedModel:
    """A sealed model's file. Anyone can read its signed `card` and its `skeleton`, but no weight."""

    def __init__(self, path: StrPath) -> None:
        self._path = path
        with reading(path, "sealed model") as file, as_user_errors(f"{path}: "):
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(SEALED_MAGIC):
                raise InputError(f"{path} is not a sealed model; make one with `grt seal model`")
            _, version, card_size, skeleton_size = _HEADER.unpack(header)
            if version > VERSION:
                raise InputError(f"{path} was sealed by a later release; upgrade grt")
            encoded_card = file.read(min(card_size, documents.MAX_SIZE))
            self.card: ModelCard = documents.decode(encoded_card, ModelCard)  # what is public about the model
            self.card.check()
            self.skeleton: bytes = file.read(min(skeleton_size, skeleton.MAX_BYTES))  # the weightless graph
        if hashlib.sha256(self.skeleton).hexdigest() != self.card.skeleton_hash:
            raise TrustError(f"the skeleton in {path} was altered or cut short; get a fresh copy")
        self._weights_start = _HEADER.size + card_size + skeleton_size

    def stream_size(self) -> int:
        """Returns the size of the encrypted weights, in bytes."""
        with self.weights() as file:
            return int(file.seek(0, os.SEEK_END) - self._weights_start)

    @contextlib.contextmanager
    def weights(self) -> Iterator[BufferedIOBase]:
        """Opens the file, and yields it positioned at the start of the encrypted weights."""
        with reading(self._path, "sealed model") as file:
            file.seek(self._weights_start)
            yield file
