"""Reads and writes the file of a model whose weights are sealed to one device.

    header | description | skeleton | chunks

Only the chunks are encrypted, and only the TEE can check them. The header's digest covers the rest. It finds
damage and is no defence, since what it covers serves only the host. `docs/formats.md` has the details.
"""

import hashlib
import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from client_tee.protocol.commands import MAX_WEIGHT_CHUNK, SEAL_ID_SIZE
from gpustack import skeleton
from grt.errors import InputError, TrustError
from grt.files import StrPath, reading
from grt.model.flatten.values import CheckOrigin
from grt.model.load.graph import Metadata
from grt.model.load.io import ValueInfo
from grt.recordings.model_source import SEALED_WEIGHTS_MAGIC

VERSION = 1
MAX_DESCRIPTION_SIZE = 16 << 20

_PREFIX = struct.Struct("<8sI")  # the magic and the version, which every version starts with
_FIELDS = struct.Struct(f"<IIQ{SEAL_ID_SIZE}s")  # the sizes of the description, skeleton and weights; the id
_DIGEST_SIZE = 32


class ModelInterface(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the host needs to know of a model besides its skeleton, which has no names."""

    inputs: tuple[ValueInfo, ...]  # as the model declares them, with those that are pinned
    outputs: tuple[ValueInfo, ...]
    bounds: dict[str, Annotated[int, msgspec.Meta(ge=1)]]
    checks: dict[int, CheckOrigin]
    metadata: Metadata


def write_sealed_weights(
    file: BinaryIO,
    description: ModelInterface,
    encoded_skeleton: bytes,
    weight_bytes: int,
    seal_id: bytes,
    chunks: Iterable[bytes],
) -> int:
    """Writes a whole file, a chunk at a time, and returns its size."""
    encoded = msgspec.msgpack.encode(description)
    if len(encoded) > MAX_DESCRIPTION_SIZE:
        raise InputError(
            f"the model's names and metadata take {len(encoded):,} bytes, and the limit is "
            f"{MAX_DESCRIPTION_SIZE:,}; export it with less metadata"
        )
    header = _PREFIX.pack(SEALED_WEIGHTS_MAGIC, VERSION)
    header += _FIELDS.pack(len(encoded), len(encoded_skeleton), weight_bytes, seal_id)
    digest = hashlib.sha256(header + encoded + encoded_skeleton).digest()
    size = file.write(header + digest + encoded + encoded_skeleton)
    return size + sum(map(file.write, chunks))


class SealedWeightsFile:
    """A file whose clear part has been read and found whole. Its chunks are read for each load."""

    def __init__(self, path: StrPath) -> None:
        from grt_trust.device_bound import (
            OVERHEAD,  # It loads cryptography, which a plain model does not need.
        )

        self._chunk_size = MAX_WEIGHT_CHUNK + OVERHEAD
        self._path = Path(path).absolute()  # The program may change its folder before the next load.
        damaged = TrustError(f"{path} was altered or cut short; get a fresh copy, or seal the weights again")
        with reading(path, "sealed weights") as file:
            header = file.read(_PREFIX.size + _FIELDS.size)
            if len(header) >= _PREFIX.size and _PREFIX.unpack_from(header)[1] > VERSION:
                raise InputError(f"{path} was sealed by a later release; upgrade grt")
            if len(header) < _PREFIX.size + _FIELDS.size:
                raise damaged
            description_size, skeleton_size, weight_bytes, seal_id = _FIELDS.unpack_from(header, _PREFIX.size)
            digest = file.read(_DIGEST_SIZE)
            encoded = file.read(min(description_size, MAX_DESCRIPTION_SIZE))
            self.skeleton: bytes = file.read(min(skeleton_size, skeleton.MAX_BYTES))
            self._chunks_start = file.tell()
            chunks_size = file.seek(0, os.SEEK_END) - self._chunks_start
        self.weight_bytes: int = weight_bytes
        self.seal_id: bytes = seal_id
        chunk_count = -(-weight_bytes // MAX_WEIGHT_CHUNK)
        if (
            hashlib.sha256(header + encoded + self.skeleton).digest() != digest
            or chunks_size != weight_bytes + chunk_count * OVERHEAD
        ):
            raise damaged
        try:
            self.description = msgspec.msgpack.decode(encoded, type=ModelInterface)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise damaged from None

    def chunks(self) -> Iterator[bytes]:
        with reading(self._path, "sealed weights") as file:
            file.seek(self._chunks_start)
            while chunk := file.read(self._chunk_size):
                yield chunk
