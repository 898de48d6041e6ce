"""A checkpoint's heading, which anyone can read, and its key.

    magic (8) | version (4) | manifest (32) | run (32) | epoch (4) | step (8) | stream

A run is named by the digest of its offer, and has a key of its own, so a resumed run shares no nonce with
an earlier one. The stream's key derives from that and from the whole heading.
"""

import struct
from typing import Annotated, NamedTuple

import msgspec

from trust.documents import Hex32, Part
from trust.errors import Malformed
from trust.keys import derive_secret

MAGIC = b"GRT-CKP\n"
VERSION = 1

_HEADING = struct.Struct("<8sI32s32sIQ")
HEADING_SIZE = _HEADING.size


class Resumption(Part, frozen=True):
    """What a TEE attests of the one checkpoint that it will take."""

    checkpoint: Hex32  # the SHA-256 of its file
    run: Hex32  # that wrote it
    step: Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]


class Heading(NamedTuple):
    manifest: str
    run: str
    epoch: int  # how many are done, like the steps
    step: int

    def encode(self) -> bytes:
        digests = map(bytes.fromhex, (self.manifest, self.run))
        return _HEADING.pack(MAGIC, VERSION, *digests, self.epoch, self.step)

    def key(self, joint_key: bytes) -> bytes:
        return derive_secret(joint_key, self.encode(), b"grt checkpoint")


def claimed_heading(start: bytes, noun: str) -> Heading:
    """What a checkpoint's first bytes say, which only its key can confirm."""
    if len(start) < HEADING_SIZE or not start.startswith(MAGIC):
        raise Malformed(f"{noun} is not a checkpoint; check the file's name")
    _, version, manifest, run, epoch, step = _HEADING.unpack_from(start)
    if version > VERSION:
        raise Malformed(f"{noun} was written by a later release; upgrade grt")
    return Heading(manifest.hex(), run.hex(), epoch, step)
