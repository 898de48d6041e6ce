"""Encrypts device-bound data, which opens only on one device, under endorsed code that is no older.

    magic (8) | version (2) | generation (2) | salt (32) | AES-256-GCM, with all before it as associated data

The key derives from that of the code's generation, which measured boot provides, and from the random salt.
Each salt gives a key of its own, so no counter is kept that a host could rewind. This has nothing to do with
the files of sealed jobs, which parties encrypt under their own keys.
"""

import os
import struct
from typing import NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from grt_trust.boot.generations import earlier_key
from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Malformed, Refused

MAGIC = b"GRT-SLD\n"
VERSION = 2  # Generation 0 is written as version 1, which has no other.

_SALT_SIZE = 32
_HEADER = struct.Struct(f"<{len(MAGIC)}sHH{_SALT_SIZE}s")
_NONCE = bytes(12)
_TAG_SIZE = 16

OVERHEAD = _HEADER.size + _TAG_SIZE  # the bytes that encrypting adds


class SealingKeys(NamedTuple):
    """The key of generation 0, and the code's own generation with its key."""

    secret: bytes
    generation: int = 0
    generation_key: bytes = b""

    def of(self, generation: int) -> bytes:
        return earlier_key(self.generation_key, self.generation - generation) if generation else self.secret


class Withheld(Refused):
    """This code may not have the key, since it is revoked, or older than the code that sealed the data."""


def encrypt(keys: SealingKeys, purpose: str, data: bytes) -> bytes:
    """Encrypts `data` under a key that derives from that of the code's generation and from `purpose`."""
    salt = os.urandom(_SALT_SIZE)
    header = _HEADER.pack(MAGIC, VERSION if keys.generation else 1, keys.generation, salt)
    return header + _cipher(keys.of(keys.generation), purpose, salt).encrypt(_NONCE, data, header)


def decrypt(keys: SealingKeys, purpose: str, encrypted: bytes) -> bytes:
    """Decrypts what `encrypt` returned for this purpose, in this generation or an earlier one.

    Raises Malformed or Refused.
    """
    header = encrypted[: _HEADER.size]
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise Malformed("this is not device-bound data from grt; check the file's name")
    _, version, generation, salt = _HEADER.unpack(header)
    if version > VERSION:
        raise Malformed("the data was encrypted by a later release; upgrade grt")
    if generation > keys.generation:
        raise Withheld(
            f"the data was sealed by code of generation {generation}, and this code's is {keys.generation}; "
            "go back to the newer grt, or if this is the newer, `grt trust add` its update certificate"
        )
    try:
        return _cipher(keys.of(generation), purpose, salt).decrypt(_NONCE, encrypted[_HEADER.size :], header)
    except InvalidTag:
        raise Refused(
            "the data was altered, or encrypted on another device, in another mode or for another purpose; "
            "if grt was upgraded here, give its update certificate to `grt trust add`"
        ) from None


def _cipher(secret: bytes, purpose: str, salt: bytes) -> AESGCM:
    return AESGCM(derive_secret(secret, salt, f"grt sealed data: {purpose}".encode()))
