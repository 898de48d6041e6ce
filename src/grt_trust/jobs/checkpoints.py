"""A checkpoint's heading, which anyone can read, and its key.

    magic (8) | version (4) | manifest (32) | run (32) | epoch (4) | step (8) | build (48) | stream
    build = engine (16) | measurement (32), which version 1 lacks

A run is named by the digest of its offer, and has a key of its own, so a resumed run shares no nonce with
an earlier one. The stream's key derives from that and from the whole heading.
"""

import struct
from typing import Annotated, NamedTuple

import msgspec

from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import Hex32, Name, Part

MAGIC = b"GRT-CKP\n"
VERSION = 2

_HEADING = struct.Struct("<8sI32s32sIQ")
_BUILD = struct.Struct("<16s32s")
HEADING_SIZE = _HEADING.size + _BUILD.size  # of the present version, which is the longest


class Build(Part, frozen=True):
    """What a TEE computes with. Another engine, or other code, may round differently."""

    engine: Name
    measurement: Hex32


class Resumption(Part, frozen=True):
    """What a TEE attests of the one checkpoint that it will take."""

    checkpoint: Hex32  # the SHA-256 of its file
    run: Hex32  # that wrote it
    step: Annotated[int, msgspec.Meta(ge=1, le=1 << 62)]
    build: Build | None = None  # that wrote it; release 0.1 did not say


class CheckpointHeader(NamedTuple):
    manifest: str
    run: str
    epoch: int  # how many are done, like the steps
    step: int
    build: Build | None  # None in version 1

    def encode(self) -> bytes:
        digests = map(bytes.fromhex, (self.manifest, self.run))
        if self.build is None:
            return _HEADING.pack(MAGIC, 1, *digests, self.epoch, self.step)
        build = _BUILD.pack(self.build.engine.encode(), bytes.fromhex(self.build.measurement))
        return _HEADING.pack(MAGIC, VERSION, *digests, self.epoch, self.step) + build

    def key(self, joint_key: bytes) -> bytes:
        return derive_secret(joint_key, self.encode(), b"grt checkpoint")


def claimed_header(start: bytes, noun: str) -> CheckpointHeader:
    """What a checkpoint's first bytes say, which only its key can confirm."""
    if len(start) < HEADING_SIZE or not start.startswith(MAGIC):
        raise Malformed(f"{noun} is not a checkpoint; check the file's name")
    _, version, manifest, run, epoch, step = _HEADING.unpack_from(start)
    if version > VERSION:
        raise Malformed(f"{noun} was written by a later release; upgrade grt")
    build = None
    if version > 1:
        engine, measurement = _BUILD.unpack_from(start, _HEADING.size)
        claim = {"engine": engine.rstrip(b"\0").decode("latin-1"), "measurement": measurement.hex()}
        try:
            build = msgspec.convert(claim, Build)
        except msgspec.ValidationError:
            raise Refused(f"{noun} was altered: it names no engine; get a fresh copy") from None
    return CheckpointHeader(manifest.hex(), run.hex(), epoch, step, build)
