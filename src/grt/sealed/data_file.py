"""Defines the file of a sealed data set, which a party makes for joint training and the host reads.

    magic (8) | version (4) | card size (4) | card | a frame for each example

The card is the data set's public description, signed by its owner. Each frame is one encrypted example. All
have the same size, so the host can fetch any that the TEE asks for. The examples that are held out come
last, and only the card tells them from the others.
"""

import contextlib
import os
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec
import numpy as np

from client_tee.protocol.example_layout import ExampleLayout
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, reading, whole_file
from grt.sealed.model_file import SealedModel
from grt.sealed.sealed_file import read_start
from grt.training.datasets import Dataset, DataSource
from grt.training.hold_out import Share
from grt.training.readers.examples import ExampleKind
from grt_trust.jobs import documents
from grt_trust.jobs.manifest import PartyKey
from grt_trust.jobs.naming import Naming
from grt_trust.jobs.sealed_streams import ExampleCipher
from grt_trust.jobs.training_manifest import DataCard, example_fields

MAGIC = b"GRT-DAT\n"
VERSION = 2  # written only if a field is stored in a narrower type; other files stay at version 1

_HEADER = struct.Struct("<8sII")

ExampleReader = Callable[[int, memoryview], None]  # fills the view with the encrypted example at a position
# It takes the index of each example's data set with its position there, and returns the bytes that it filled.
BatchReader = Callable[[Iterable[tuple[int, int]], memoryview], int]


def file_header(card: DataCard) -> bytes:
    """Returns all that precedes the examples in the file."""
    encoded = card.canonical()
    return _HEADER.pack(MAGIC, VERSION if card.stored else 1, len(encoded)) + encoded


def open_dataset(model: SealedModel, sources: Sequence[DataSource], hold_out: Share = 0) -> Dataset:
    """Opens the sources as examples for a sealed training step."""
    with as_user_errors():
        fields, recipe = example_fields(model.card), model.card.recipe
    assert recipe
    return Dataset(sources, ExampleKind(fields, recipe.classes, recipe.loss, model.tokeniser), hold_out)


def draft_card(owner: PartyKey, dataset: Dataset) -> DataCard:
    """Returns a data set's card, for its owner to sign."""
    fields, classes, stored = tuple(dataset.kind.fields), dataset.kind.classes, dataset.narrow_storage()
    card = DataCard(
        documents.VERSION,
        owner,
        secrets.token_hex(32),
        dataset.count,
        fields,
        classes,
        stored,
        dataset.held_out,
        None if dataset.naming == Naming() else dataset.naming,
    )
    return msgspec.structs.replace(card, version=card.least_version)


def write(path: StrPath, key: bytes, card: DataCard, dataset: Dataset) -> None:
    """Writes a sealed data set, in one pass over its examples."""
    header, cipher, frame_size = file_header(card), ExampleCipher(key), ExampleLayout(card).frame_size
    with whole_file(path) as file:
        if card.held_out and not file.seekable():
            raise InputError(f"held-out examples cannot be written to {path}, which is no file; name one")
        file.write(header)
        positions = [0, card.trained_on]  # of the next example to train on, and of the next to hold out
        for block, held_out in dataset.blocks(card.stored):
            rows = np.hstack([array.reshape(len(array), -1).view(np.uint8) for array in block])
            for side, chosen in enumerate((~held_out, held_out)):
                if card.held_out:
                    file.seek(len(header) + positions[side] * frame_size)
                for index in np.flatnonzero(chosen):
                    file.write(cipher.seal(positions[side], rows[index].tobytes()))
                    positions[side] += 1


class SealedData:
    """A sealed data set's file. Anyone can read its `card`, which its owner signed; the rest is encrypted."""

    def __init__(self, path: StrPath) -> None:
        self.path = path  # where the file is
        with reading(path, "sealed data") as file, as_user_errors(f"{path}: "):
            wrong_kind = "is not a file of sealed data; make one with `grt seal data`"
            if not file.seekable():
                raise InputError(f"{path} {wrong_kind}")
            _, card_size = read_start(file, path, _HEADER, MAGIC, VERSION, wrong_kind)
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


@contextlib.contextmanager
def reading_examples(data: Sequence[SealedData]) -> Iterator[BatchReader]:
    """Opens the files, and yields a function that copies examples of any of them to a buffer, end to end."""
    with contextlib.ExitStack() as files:
        readers = [files.enter_context(dataset.frames()) for dataset in data]

        def read(examples: Iterable[tuple[int, int]], into: memoryview) -> int:
            size = 0
            for dataset, position in examples:
                start, size = size, size + data[dataset].frame_size
                readers[dataset](position, into[start:size])
            return size

        yield read
