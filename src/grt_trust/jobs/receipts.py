"""Defines what a TEE signs for a receiver of a sealed job, and how that travels.

The signed statement ends the receiver's encrypted stream, padded to a size that depends on no secret. So the
host learns nothing from it, not even whether the job has failed and there is none.

    enclosure = size (4) | signed file, or nothing | zeros
"""

import hashlib
import struct
from collections.abc import Callable
from typing import Annotated

import msgspec

from grt_trust.boot.certificates import Role
from grt_trust.boot.keys import derive_secret
from grt_trust.jobs.documents import Document, Hex32, Name
from grt_trust.jobs.manifest import MAX_PARTIES
from grt_trust.signed_file import SignedFileKind


def _largest_statement(input_owners: int) -> int:
    return 512 + 112 * input_owners  # with the longest names and numbers, and zstd's frame


RECEIPT = SignedFileKind(b"GRT-RCP\n", 1, "receipt", _largest_statement(MAX_PARTIES), Role.DEVICE_REPORTS)

_SIZE = struct.Struct("<I")
MAX_ENCLOSURE_SIZE = _SIZE.size + RECEIPT.max_file_size

Sign = Callable[[SignedFileKind, bytes], bytes]


class Statement(Document, frozen=True):
    """A TEE's word that this receiver got this result, whole, from a job under this manifest."""

    manifest: Hex32
    receiver: Name
    result: Hex32  # a SHA-256


class InferenceStatement(Statement, frozen=True, tag="grt inference result"):
    """`result` is the hash of the plaintext of the receiver's results."""

    request: int  # its number
    inputs: Annotated[dict[Name, Hex32], msgspec.Meta(max_length=MAX_PARTIES)]  # each owner's `inputs_hash`
    ending: Name | None = None  # the card's name for the way in which a stage that repeats has ended


class TrainingStatement(Statement, frozen=True, tag="grt training result"):
    """`result` is the hash of the trained weights, followed by the template."""

    run: Hex32
    resumed_after: int  # the steps that a checkpoint stood for, or 0
    in_cluster: bool


def inputs_salt(job_key: bytes, stream_header: bytes) -> bytes:
    """Returns the salt that hides one party's part of one request. Only that party and the TEE know it."""
    return derive_secret(job_key, stream_header, b"grt receipt salt")


def inputs_hash(salt: bytes) -> "hashlib._Hash":
    """Starts the hash of one party's part of a request, which is then given that part's plaintext."""
    return hashlib.sha256(salt)


def enclosure_size(sign: Sign, input_owners: int) -> int:
    """Returns a size that holds any statement by this signer, for a job with so many owners of inputs."""
    return _SIZE.size + len(sign(RECEIPT, b"")) + _largest_statement(input_owners)


def enclose(statement: Statement, sign: Sign, size: int, failed: bool) -> bytes:
    """Returns an enclosure of this size, which is empty if the job has failed."""
    signed = sign(RECEIPT, statement.canonical())  # even then, so that the time does not tell
    kept = b"" if failed else signed
    return (_SIZE.pack(len(kept)) + kept).ljust(size, b"\0")


def enclosed(enclosure: bytes) -> bytes:
    """Returns the signed file in an enclosure, or no bytes if there is none."""
    return enclosure[_SIZE.size :][: int.from_bytes(enclosure[: _SIZE.size], "little")]
