"""Performs one step of a measured boot, by the Open Profile for DICE, with Ed25519 and X.509.

In DICE (Device Identifier Composition Engine), each layer of code hashes the next, and derives the next
layer's secrets from its own and from that hash. Those secrets are called CDIs (Compound Device Identifiers).
The layer also certifies the next one's key, with the hash in an extension of the certificate. `measured_boot`
takes these steps, and a verifier reads the extension back with `parse`.
"""

import hashlib
from enum import IntEnum
from typing import Annotated, NamedTuple

from cryptography import x509
from cryptography.hazmat import asn1

from grt_trust.boot.certificates import Credential, Role, issue
from grt_trust.boot.keys import derive_key, derive_secret

HASH_SIZE = 64
OID = x509.ObjectIdentifier("1.3.6.1.4.1.11129.2.1.24")

_ENUMERATED = b"\x0a"  # ASN.1 tag of the mode in the profile's own certificates; its text says INTEGER


class BootMode(IntEnum):
    """The mode in which a layer of code was booted. The layer gets different keys in each mode."""

    UNCONFIGURED = 0
    NORMAL = 1
    DEBUG = 2
    RECOVERY = 3


class Cdis(NamedTuple):
    """A layer's two secrets. The sealing CDI does not depend on the code, so it survives an update."""

    attestation: bytes
    sealing: bytes


class DiceInputs(NamedTuple):
    """What a layer has measured of the next: its code's hash, its configuration, its authority and its mode.

    `config` is a descriptor of any length, or a value of 64 bytes if `config_is_descriptor` is false.
    """

    code: bytes
    config: bytes
    authority: bytes
    mode: BootMode
    config_is_descriptor: bool = True
    hidden: bytes = bytes(HASH_SIZE)
    code_descriptor: bytes | None = None
    authority_descriptor: bytes | None = None

    @property
    def config_hash(self) -> bytes:
        return hashlib.sha512(self.config).digest() if self.config_is_descriptor else self.config


@asn1.sequence
class _Extension:
    """The ASN.1 layout of the profile's certificate extension."""

    code: Annotated[bytes, asn1.Explicit(0)]
    code_descriptor: Annotated[bytes | None, asn1.Explicit(1)]
    config_hash: Annotated[bytes | None, asn1.Explicit(2)]
    config: Annotated[bytes, asn1.Explicit(3)]
    authority: Annotated[bytes, asn1.Explicit(4)]
    authority_descriptor: Annotated[bytes | None, asn1.Explicit(5)]
    mode: Annotated[asn1.TLV, asn1.Explicit(6)]


def next_cdis(current: Cdis, inputs: DiceInputs) -> Cdis:
    """Derives the next layer's secrets from this layer's."""
    sealing_inputs = inputs.authority + bytes([inputs.mode]) + inputs.hidden
    all_inputs = inputs.code + inputs.config_hash + sealing_inputs
    return Cdis(
        derive_secret(current.attestation, hashlib.sha512(all_inputs).digest(), b"CDI_Attest"),
        derive_secret(current.sealing, hashlib.sha512(sealing_inputs).digest(), b"CDI_Seal"),
    )


def certify(issuer: Credential, cdis: Cdis, inputs: DiceInputs, critical: bool = False) -> Credential:
    """Returns the key and certificate of the layer that has `cdis`, with `inputs` in an extension.

    The profile marks that extension critical, but OpenSSL would then refuse the chain in a handshake.
    """
    fields = _Extension(
        code=inputs.code,
        code_descriptor=inputs.code_descriptor,
        config_hash=inputs.config_hash if inputs.config_is_descriptor else None,
        config=inputs.config,
        authority=inputs.authority,
        authority_descriptor=inputs.authority_descriptor,
        mode=asn1.decode_der(asn1.TLV, _ENUMERATED + bytes([1, inputs.mode])),
    )
    extension = x509.Extension(OID, critical, x509.UnrecognizedExtension(OID, asn1.encode_der(fields)))
    return issue(Role.LAYER, derive_key(cdis.attestation), issuer, [extension])


def parse(extension: bytes) -> DiceInputs:
    """Decodes a certificate's DICE extension, which holds every input but `hidden`. Raises ValueError."""
    fields = asn1.decode_der(_Extension, extension)
    if fields.mode.tag_bytes != _ENUMERATED:
        raise ValueError("the mode is not enumerated")
    inputs = DiceInputs(
        fields.code,
        fields.config,
        fields.authority,
        BootMode(int.from_bytes(fields.mode.data)),
        config_is_descriptor=fields.config_hash is not None,
        code_descriptor=fields.code_descriptor,
        authority_descriptor=fields.authority_descriptor,
    )
    if fields.config_hash not in (None, inputs.config_hash):
        raise ValueError("the configuration does not match its hash")
    if {len(inputs.code), len(inputs.config_hash), len(inputs.authority)} != {HASH_SIZE}:
        raise ValueError("a hash has the wrong size")
    return inputs
