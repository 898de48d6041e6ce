"""Encodes the provisioning record, from which the replayer in C learns its device's identity and policy.

The record holds the sealing keys, so it belongs in storage that only the secure world can read.
docs/formats.md specifies it. Devices store it: a change needs a new version.
"""

import time
from collections.abc import Iterable

import msgspec
from cryptography import x509

from gpuspec.skus import SKUS
from grt_trust.attestation.certificate_checks import has_role
from grt_trust.attestation.policy import ENDORSED, Policy, version_key
from grt_trust.boot.certificates import Role, public_key, subject_id
from grt_trust.device_bound import SealingKeys
from grt_trust.identity import DeviceIdentity

VERSION = 2
ABSENT = -1  # in place of a time or an age
NO_KEYS = SealingKeys(b"")  # for code that is revoked

_DAY = 86_400


class Root(msgspec.Struct, array_like=True, frozen=True):
    """What a verifier needs of an authority's certificate, and of its list of revocations."""

    key: bytes
    subject: bytes  # in DER
    list_issued: int = ABSENT
    revoked_ids: bytes = b""
    revoked_measurements: bytes = b""


class ProvisioningRecord(msgspec.Struct, array_like=True, frozen=True):
    """A device, and the recorders that it trusts. Each list holds raw ids or measurements, end to end."""

    version: int
    device: str
    sku: str
    has_aarch64_tables: bool
    time: int  # in seconds since 1970. It gives the lists' ages, since the secure world may have no clock.
    sealing_secret: bytes
    roots: tuple[Root, ...]
    denied_ids: bytes
    denied_measurements: bytes
    measurements: bytes
    accepts_endorsed: bool
    minimum_version: tuple[int, ...]
    max_list_age: int = ABSENT  # in seconds
    generation: int = 0
    generation_key: bytes = b""


def provisioning_record(identity: DeviceIdentity) -> bytes:
    """Returns the record of this device, with its policy, its revocations and the time as they are now."""
    identity.require_platform()
    keys = NO_KEYS if identity.is_revoked else identity.sealing_keys
    return encode_record(identity.id, identity.sku, int(time.time()), keys, identity.policy)


def encode_record(device: str, sku: str, now: int, keys: SealingKeys, policy: Policy) -> bytes:
    recorders = policy.recorders
    days = recorders.max_revocation_age_days_at_replay
    roots = (_root(root, policy) for root in recorders.roots if has_role(root, Role.AUTHORITY))
    record = ProvisioningRecord(
        VERSION,
        device,
        sku,
        SKUS[sku].has_aarch64_tables,
        now,
        keys.secret,
        tuple(dict.fromkeys(roots)),  # An authority with several certificates counts once.
        _joined(policy.denied_ids),
        _joined(policy.denied_measurements),
        _joined(recorders.measurements - {ENDORSED}),
        ENDORSED in recorders.measurements,
        version_key(recorders.minimum_version),
        ABSENT if days is None else int(days * _DAY),
        keys.generation,
        keys.generation_key,
    )
    return msgspec.msgpack.encode(record)


def _root(certificate: x509.Certificate, policy: Policy) -> Root:
    key, subject = public_key(certificate).public_bytes_raw(), certificate.subject.public_bytes()
    if listed := policy.revocations_by(subject_id(certificate)):
        return Root(key, subject, listed.issued, _joined(listed.ids), _joined(listed.measurements))
    return Root(key, subject)


def _joined(digests: Iterable[str]) -> bytes:
    return bytes.fromhex("".join(sorted(digests)))
