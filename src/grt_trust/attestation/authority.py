"""Does an authority's work: certifies devices and recorders, and endorses their code.

An authority is the holder of a root key, such as a device's maker. `grt init`, `grt trust` and the recorder's
daemon use this module. The TEE never imports it.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from grt_trust import identity_store
from grt_trust.attestation import policy
from grt_trust.attestation.endorsement_files import installed_endorsement
from grt_trust.attestation.roots import is_development, own_root
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import UNUSABLE, Credential, Role, issue, subject_id
from grt_trust.boot.endorsement import VERSION, Endorsement
from grt_trust.boot.keys import SECRET_SIZE, derive_key
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed, Refused


def provision(
    folder: Path,
    sku: str,
    production: bool = False,
    maker: Credential | None = None,
    measurements: Sequence[str] = (),
    with_recorder: bool = True,
) -> bool:
    """Gives `folder` an identity unless it has one, and returns whether it had none. Processes may race.

    `maker` is an existing authority that is to certify the home; without one, the home gets a new authority
    of its own. The code that is installed now is endorsed, as a factory's image would be, along with any
    other `measurements`.
    """
    kind = Role.AUTHORITY if production else Role.DEVELOPMENT_AUTHORITY
    authority = maker or issue(kind, Ed25519PrivateKey.generate(), None)
    device_secret = os.urandom(SECRET_SIZE)
    device = issue(Role.DEVICE, derive_key(device_secret), authority)
    files = {
        identity_files.OWN_ROOT: authority.certificate_pem,
        identity_store.POLICY: policy.TEMPLATE.encode(),
        identity_files.DEVICE_CERTIFICATE: device.certificate_pem,
        identity_files.FUSED_SECRET: device_secret,
        identity_store.FUSED_SKU: f"{sku}\n".encode(),
    }
    endorsement = sign_endorsement(authority, installed_measurements(measurements))
    for measurement in endorsement.measurements:
        files[identity_store.update_certificate(measurement)] = endorsement.encode()
    if with_recorder:
        recorder_secret = os.urandom(SECRET_SIZE)
        recorder = issue(Role.RECORDER, derive_key(recorder_secret), authority)
        files[identity_files.RECORDER_SECRET] = recorder_secret
        files[identity_files.RECORDER_CERTIFICATE] = recorder.certificate_pem
    if not maker:
        files[identity_store.AUTHORITY_KEY] = authority.key_pem
    return identity_store.install(folder, files)


def installed_measurements(others: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the measurements of the installed TEE and recorder, then `others`, without duplicates."""
    return tuple(dict.fromkeys((measure("device").measurement, measure("recorder").measurement, *others)))


def load_authority(folder: Path) -> Credential:
    """Returns the authority's private key and root, from the home that holds them."""
    root = own_root(folder)
    if not (folder / identity_store.AUTHORITY_KEY).exists():
        raise Malformed(f"{folder} does not hold its authority's key; do this on the authority's machine")
    try:
        key = load_pem_private_key(identity_files.read(folder, identity_store.AUTHORITY_KEY), password=None)
    except UNUSABLE as error:
        raise identity_files.damaged(folder, f"{identity_store.AUTHORITY_KEY} holds no key") from error
    if not isinstance(key, Ed25519PrivateKey) or key.public_key() != root.public_key():
        raise identity_files.damaged(
            folder, f"{identity_store.AUTHORITY_KEY} and {identity_files.OWN_ROOT} do not match"
        )
    return Credential(key, (root,))


def sign_endorsement(authority: Credential, measurements: tuple[str, ...]) -> Endorsement:
    authority_id = subject_id(authority.certificate)
    unsigned = Endorsement("grt update certificate", VERSION, authority_id, measurements, b"")
    return msgspec.structs.replace(unsigned, signature=authority.key.sign(unsigned.statement()))


def install_endorsement(folder: Path, endorsement: Endorsement) -> None:
    """Stores an endorsement in the home. Raises Refused unless the home's own authority signed it."""
    root = own_root(folder)
    if not endorsement.is_signed_by(root):
        raise Refused(
            f"the update certificate is not signed by this home's authority, {subject_id(root)}; "
            "get one from `grt trust endorse` on that authority's machine"
        )
    for measurement in endorsement.measurements:
        identity_store.write(folder, identity_store.update_certificate(measurement), endorsement.encode())


def endorse_if_development(folder: Path, measurement: str) -> None:
    """Endorses the code if the home holds a development authority's key. Other authorities must be asked."""
    root = own_root(folder)
    can_endorse = is_development(root) and (folder / identity_store.AUTHORITY_KEY).exists()
    if can_endorse and not installed_endorsement(folder, measurement, root):
        install_endorsement(folder, sign_endorsement(load_authority(folder), (measurement,)))
