"""Encrypts device-bound data, which opens only on one device, under code that its authority has endorsed.

    magic (8) | version (4) | salt (32) | AES-256-GCM of the data, with all before it as associated data

The key derives from the TEE's sealing secret, which measured boot provides, and from the random salt. Each
salt gives a key of its own, so no counter is kept that a host could rewind. This has nothing to do with the
files of sealed jobs, which parties encrypt under their own keys.
"""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Malformed, Refused

MAGIC = b"GRT-SLD\n"
VERSION = 1

_SALT_SIZE = 32
_HEADER_SIZE = len(MAGIC) + 4 + _SALT_SIZE
_NONCE = bytes(12)
_TAG_SIZE = 16

OVERHEAD = _HEADER_SIZE + _TAG_SIZE  # the bytes that encrypting adds


def encrypt(secret: bytes, purpose: str, data: bytes) -> bytes:
    """Encrypts `data` under a key that derives from the sealing secret and from `purpose`."""
    header = MAGIC + VERSION.to_bytes(4, "little") + os.urandom(_SALT_SIZE)
    return header + _cipher(secret, purpose, header).encrypt(_NONCE, data, header)


def decrypt(secret: bytes, purpose: str, encrypted: bytes) -> bytes:
    """Decrypts what `encrypt` returned for the same secret and purpose. Raises Malformed or Refused."""
    header = encrypted[:_HEADER_SIZE]
    if len(header) < _HEADER_SIZE or not header.startswith(MAGIC):
        raise Malformed("this is not device-bound data from grt; check the file's name")
    if int.from_bytes(header[len(MAGIC) : -_SALT_SIZE], "little") > VERSION:
        raise Malformed("the data was encrypted by a later release; upgrade grt")
    try:
        return _cipher(secret, purpose, header).decrypt(_NONCE, encrypted[_HEADER_SIZE:], header)
    except InvalidTag:
        raise Refused(
            "the data was altered, or encrypted on another device, in another mode or for another purpose; "
            "if grt was upgraded here, give its update certificate to `grt trust add`"
        ) from None


def _cipher(secret: bytes, purpose: str, header: bytes) -> AESGCM:
    return AESGCM(derive_secret(secret, header[-_SALT_SIZE:], f"grt sealed data: {purpose}".encode()))
