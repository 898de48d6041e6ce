"""Defines the public header of a sealed training job's checkpoint, and derives the checkpoint's key.

    magic (8) | version (4) | manifest (32) | run (32) | epoch (4) | step (8) | build (48) | stream
    build = engine (16) | measurement (32), which version 1 lacks

A run is the part of the training that one set of approvals serves. It is named after the offers that its TEEs
attested, and has a joint key of its own, so a resumed run shares no nonce with an earlier one. The key of the
encrypted stream derives from the joint key and from the whole header.
"""

import struct
from typing import Annotated, NamedTuple

import msgspec

from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import DocumentPart, Hex32, Name

MAGIC = b"GRT-CKP\n"
VERSION = 2

_HEADER_V1 = struct.Struct("<8sI32s32sIQ")
_BUILD = struct.Struct("<16s32s")
HEADER_SIZE = _HEADER_V1.size + _BUILD.size  # of the present version, which is the longest


class Build(DocumentPart, frozen=True):
    """The engine and the code with which a TEE computes. Another build may round differently."""

    engine: Name
    measurement: Hex32


class Resumption(DocumentPart, frozen=True):
    """The one checkpoint from which a TEE will resume, as it attests that to the parties."""

    checkpoint: Hex32  # the SHA-256 of the checkpoint's file
    run: Hex32  # the name of the run that wrote the checkpoint
    step: Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
    build: Build | None = None  # the build that wrote it; release 0.1 did not say


class CheckpointHeader(NamedTuple):
    """The unencrypted start of a checkpoint, which says where in which job it was written."""

    manifest: str
    run: str
    epoch: int  # how many epochs are done
    step: int  # how many steps are done
    build: Build | None  # None in version 1

    def encode(self) -> bytes:
        digests = (bytes.fromhex(self.manifest), bytes.fromhex(self.run))
        if self.build is None:
            return _HEADER_V1.pack(MAGIC, 1, *digests, self.epoch, self.step)
        build = _BUILD.pack(self.build.engine.encode(), bytes.fromhex(self.build.measurement))
        return _HEADER_V1.pack(MAGIC, VERSION, *digests, self.epoch, self.step) + build

    def key(self, joint_key: bytes) -> bytes:
        """Derives the key of the stream that follows, so that a change to the header makes it unreadable."""
        return derive_secret(joint_key, self.encode(), b"grt checkpoint")


def claimed_header(start: bytes, noun: str) -> CheckpointHeader:
    """Parses a checkpoint's first bytes. They stay unauthenticated until its stream is decrypted.

    `noun` names the file in an error.
    """
    if len(start) < HEADER_SIZE or not start.startswith(MAGIC):
        raise Malformed(f"{noun} is not a checkpoint; check the file's name")
    _, version, manifest, run, epoch, step = _HEADER_V1.unpack_from(start)
    if version > VERSION:
        raise Malformed(f"{noun} was written by a later release; upgrade grt")
    build = None
    if version > 1:
        engine, measurement = _BUILD.unpack_from(start, _HEADER_V1.size)
        claim = {"engine": engine.rstrip(b"\0").decode("latin-1"), "measurement": measurement.hex()}
        try:
            build = msgspec.convert(claim, Build)
        except msgspec.ValidationError:
            raise Refused(f"{noun} was altered: it names no engine; get a fresh copy") from None
    return CheckpointHeader(manifest.hex(), run.hex(), epoch, step, build)
