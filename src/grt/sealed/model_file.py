"""Defines the file of a sealed model, which its owner makes and the host records and runs.

    magic (8) | version (4) | card size (4) | skeleton size (4) | card | skeleton | the stream of its weights

The card is the model's public description, signed by its owner. The skeleton is the model without weights or
names, which is all that a recorder needs. Only the weights are encrypted.

Version 2 has an encrypted `Description` before the weights, after its size (4). If the model is hidden, that
holds the card and the skeleton, and the file starts with a cover and an empty skeleton in their place.

Version 3 is a training step that comes with a tokeniser. It has that where version 2 has its description, and
unencrypted, since the parties need it to seal their texts.
"""

import hashlib
import itertools
import struct
from collections.abc import Sequence

from gpustack import skeleton
from grt.errors import InputError, TrustError, as_user_errors
from grt.files import StrPath, reading, whole_file
from grt.model import Split
from grt.recordings.model_source import SEALED_MAGIC
from grt.sealed.sealed_file import WeightsFile, read_start
from grt.tensors.arrays import Array
from grt.tensors.chunks import chunks_of
from grt_trust.jobs import documents
from grt_trust.jobs.documents import Signed
from grt_trust.jobs.hosting import MAX_DESCRIPTION_SIZE, Description, ModelCover, require_hostable
from grt_trust.jobs.manifest import ModelCard
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Purpose, StreamWriter

VERSION = 1
VERSION_WITH_DESCRIPTION = 2
VERSION_WITH_OPEN_TOKENISER = 3

_HEADER = struct.Struct("<8sIII")
_SIZE_FIELD = 4


def file_header(card: ModelCard | ModelCover, encoded_skeleton: bytes, description: bytes = b"") -> bytes:
    """Returns all that precedes the weights in the file."""
    encoded = card.canonical()
    version = VERSION_WITH_DESCRIPTION if description else VERSION
    if _has_open_tokeniser(card):
        version = VERSION_WITH_OPEN_TOKENISER
    start = (
        _HEADER.pack(SEALED_MAGIC, version, len(encoded), len(encoded_skeleton)) + encoded + encoded_skeleton
    )
    return start + len(description).to_bytes(_SIZE_FIELD, "little") + description if description else start


def _has_open_tokeniser(card: ModelCard | ModelCover) -> bool:
    return isinstance(card, ModelCard) and bool(card.recipe and card.tokeniser)


def write(
    path: StrPath,
    key: bytes,
    card: ModelCard,
    split: Split,
    rest: Sequence[Array] = (),
    tokeniser: bytes = b"",
    cover: ModelCover | None = None,
) -> None:
    """Writes a sealed model whose stream holds the weights and then `rest`. With a `cover`, it is hidden."""
    if cover:
        description = Description(card.canonical(), split.skeleton, tokeniser).encrypt(key)
        header = file_header(cover, b"", description)
    elif _has_open_tokeniser(card):
        header = file_header(card, split.skeleton, tokeniser)
    else:
        description = Description(tokeniser=tokeniser).encrypt(key) if tokeniser else b""
        header = file_header(card, split.skeleton, description)
    writer = StreamWriter(key, Purpose.WEIGHTS)
    with whole_file(path) as file:
        file.write(header)
        tensors = itertools.chain(split.weights(), rest)
        # Frames that end with each tensor would show a hidden model's sizes.
        for run in [tensors] if cover else ([tensor] for tensor in tensors):
            for chunk in chunks_of(run, FRAME_SIZE):
                file.write(writer.write(chunk))
        file.write(writer.end())


class ModelFile(WeightsFile):
    """All that a sealed model's file shows without its key, whether the model is hidden or not."""

    def __init__(self, path: StrPath) -> None:
        with reading(path, "sealed model") as file, as_user_errors(f"{path}: "):
            wrong_kind = "is not a sealed model; make one with `grt seal model`"
            version, card_size, skeleton_size = read_start(
                file, path, _HEADER, SEALED_MAGIC, VERSION_WITH_OPEN_TOKENISER, wrong_kind
            )
            kinds: list[type[Signed]] = [ModelCard, ModelCover] if version > VERSION else [ModelCard]
            front = documents.decode(file.read(min(card_size, documents.MAX_SIZE)), *kinds)
            assert isinstance(front, ModelCard | ModelCover)
            front.check()
            self._front = front
            self._skeleton = file.read(min(skeleton_size, skeleton.MAX_BYTES))
            weights_start = _HEADER.size + card_size + skeleton_size
            self._description = b""
            if version > VERSION:
                size = int.from_bytes(file.read(_SIZE_FIELD), "little")
                self._description = file.read(min(size, MAX_DESCRIPTION_SIZE))
                weights_start += _SIZE_FIELD + size
        super().__init__(path, "sealed model", weights_start)
        if isinstance(front, ModelCard) and hashlib.sha256(self._skeleton).hexdigest() != front.skeleton_hash:
            raise TrustError(f"the skeleton in {path} was altered or cut short; get a fresh copy")
        if self.stream_size() <= 0 and version > VERSION:
            raise TrustError(f"{path} was altered or cut short; get a fresh copy")


class SealedModel(ModelFile):
    """A sealed model's file. Anyone can read its signed `card` and its `skeleton`, but no weight."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        if isinstance(self._front, ModelCover):
            raise InputError(
                f"the architecture in {path} is hidden, and opens only with its owner's key; serve it with "
                "`grt host`, or have it sealed again without --hide-architecture"
            )
        self.card: ModelCard = self._front  # what is public about the model
        self.skeleton: bytes = self._skeleton  # the weightless graph
        # A training step's tokeniser and chat template, for `Tokeniser.unpack`, or nothing if it has none.
        self.tokeniser: bytes = b""
        if _has_open_tokeniser(self.card):
            if hashlib.sha256(self._description).hexdigest() != self.card.tokeniser:
                raise TrustError(f"the tokeniser in {path} was altered or cut short; get a fresh copy")
            self.tokeniser = self._description


class HostedFile(ModelFile):
    """A sealed model's file, as its host and its owner use it."""

    def __init__(self, path: StrPath) -> None:
        super().__init__(path)
        front = self._front
        self.owner = front.owner
        self.card = front if isinstance(front, ModelCard) else None  # unless the model is hidden
        self.digest = front.digest() if isinstance(front, ModelCard) else front.card  # of the card
        self.skeleton, self.description = self._skeleton, self._description
        if self.card:
            with as_user_errors(f"{path}: "):
                require_hostable(self.card)
