"""Encodes the provisioning record, from which the replayer in C learns its device's identity and policy.

The record holds the sealing secret, so it belongs in storage that only the secure world can read.
docs/formats.md specifies it. Devices store it: a change needs a new version.
"""

import time

import msgspec

from gpuspec.skus import SKUS
from grt_trust.attestation.certificate_checks import has_role
from grt_trust.attestation.policy import ENDORSED, Policy, version_key
from grt_trust.boot.certificates import Role, public_key
from grt_trust.identity import DeviceIdentity

VERSION = 1


class Root(msgspec.Struct, array_like=True, frozen=True):
    """What a verifier needs of an authority's certificate. The dates are seconds since 1970."""

    key: bytes
    subject: bytes  # in DER
    not_before: int
    not_after: int


class ProvisioningRecord(msgspec.Struct, array_like=True, frozen=True):
    """A device, and the recorders that it trusts. Each list holds raw ids or measurements, end to end."""

    version: int
    device: str
    sku: str
    has_aarch64_tables: bool
    time: int  # at which certificates must be valid, since the secure world may have no clock
    sealing_secret: bytes
    roots: tuple[Root, ...]
    denied_ids: bytes
    denied_measurements: bytes
    measurements: bytes
    accepts_endorsed: bool
    minimum_version: tuple[int, ...]


def provisioning_record(identity: DeviceIdentity) -> bytes:
    """Returns the record of this device, with its policy and the time as they are now."""
    return encode_record(
        identity.id, identity.sku, int(time.time()), identity.sealing_keys.secret, identity.policy
    )


def encode_record(device: str, sku: str, now: int, sealing_secret: bytes, policy: Policy) -> bytes:
    recorders = policy.recorders
    roots = tuple(
        Root(
            public_key(root).public_bytes_raw(),
            root.subject.public_bytes(),
            int(root.not_valid_before_utc.timestamp()),
            int(root.not_valid_after_utc.timestamp()),
        )
        for root in recorders.roots
        if has_role(root, Role.AUTHORITY)
    )
    record = ProvisioningRecord(
        VERSION,
        device,
        sku,
        SKUS[sku].has_aarch64_tables,
        now,
        sealing_secret,
        roots,
        _joined(policy.denied_ids),
        _joined(policy.denied_measurements),
        _joined(recorders.measurements - {ENDORSED}),
        ENDORSED in recorders.measurements,
        version_key(recorders.minimum_version),
    )
    return msgspec.msgpack.encode(record)


def _joined(digests: frozenset[str]) -> bytes:
    return bytes.fromhex("".join(sorted(digests)))
