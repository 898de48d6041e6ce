"""Derives secrets, Ed25519 keys and key ids, as the Open Profile for DICE specifies.

A device's id is that of the key derived from its fused secret, so it stays the same whatever code it runs.
"""

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

SECRET_SIZE = 32

# Both salts are fixed by the profile.
_KEY_SALT = bytes.fromhex(
    "63b6a04d2c077fc10f639f21da793844356cc2b0b441b3a77124035c03f8e1be"
    "6035d31f282821a7450a02222ab1b3cff1679b05ab1ca5d1affb789ccd2b0b3b"
)
_ID_SALT = bytes.fromhex(
    "dbdbaebc8020da9ff0dd5a24c83aa5a54286dfc263031e329b4da148430659fe"
    "62cdb5b7e1e00fc680306711eb444af77209359496fcff1db9520ba51c7b29ea"
)


def derive_secret(secret: bytes, salt: bytes, purpose: bytes) -> bytes:
    """Returns 32 bytes of HKDF-SHA-512, with `purpose` as the info string."""
    return HKDF(SHA512(), SECRET_SIZE, salt, purpose).derive(secret)


def derive_key(secret: bytes) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(derive_secret(secret, _KEY_SALT, b"Key Pair"))


def key_id(key: Ed25519PublicKey) -> str:
    """Returns the key's id as 40 hex digits. The top bit is clear, so it is also a valid serial number."""
    digest = HKDF(SHA512(), 20, _ID_SALT, b"ID").derive(key.public_bytes_raw())
    return (bytes([digest[0] & 0x7F]) + digest[1:]).hex()
