"""Boots a device or a recorder: derives keys from the machine's secret and the hashes of its code.

There are two DICE steps, one for the boot layer and one for the main layer, which is the TEE or the recorder
itself. The machine's secret and the boot layer's own secrets (its CDIs) never leave this module. The main
layer gets keys that different code would not get, and certificates that say which code it is.
`grt_trust.identity` calls this.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cryptography import x509

from grt_trust.boot import dice, identity_files
from grt_trust.boot.certificates import (
    UNUSABLE,
    Credential,
    Role,
    is_issued_by,
    issue,
    public_key,
    subject_id,
    subject_name,
)
from grt_trust.boot.dice import BootMode, Cdis, DiceInputs
from grt_trust.boot.endorsement import OID, Endorsement
from grt_trust.boot.generations import generation_key
from grt_trust.boot.keys import derive_key, derive_secret
from grt_trust.boot.measurement import CodeHashes, Party
from grt_trust.errors import Refused

BOOT_CONFIG = b"grt boot layer"
VERSION_PATTERN = r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}"  # of a release

_SECRET_AND_CERTIFICATE = {
    "device": (identity_files.FUSED_SECRET, identity_files.DEVICE_CERTIFICATE),
    "recorder": (identity_files.RECORDER_SECRET, identity_files.RECORDER_CERTIFICATE),
}
_Label = Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]{0,64}\Z")]
_Word = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{0,64}\Z")]  # Spaces would make a part's line ambiguous.


class Configuration(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that the main layer's certificate attests. A recorder states only its version."""

    # Recordings store this, so a new field needs a default.
    version: Annotated[str, msgspec.Meta(pattern=rf"\A{VERSION_PATTERN}\Z")]
    sku: _Label = ""
    engine: _Label = ""
    policy: _Label = ""  # the digest of the device's policy
    confinement: tuple[_Label, ...] = ()  # the mechanisms that are active
    platform: _Label = "process"
    parts: tuple[tuple[_Word, _Word, _Word], ...] = ()  # `CodeHashes.parts`, for verifiers to check and list


class _RevokedCode(msgspec.Struct):
    measurements: frozenset[str]


@dataclass(frozen=True)
class BootResult:
    """What the main layer receives: its certified key, its secrets, and its update certificate if any."""

    layer: Credential
    cdis: Cdis
    endorsement: bytes | None
    authority: str = ""  # its id
    generation: int = 0
    generation_key: bytes = b""
    is_revoked: bool = False  # whether its own authority has revoked this code

    @property
    def id(self) -> str:
        """The id of the device or the recorder."""
        return subject_id(self.layer.chain[-1])

    def leaf(self, role: Role) -> Credential:
        """Derives and certifies a key for one role, since the layer's own key signs only certificates."""
        key = derive_key(derive_secret(self.cdis.attestation, b"", role.title.encode()))
        if not self.endorsement:
            return issue(role, key, self.layer)
        extension = x509.Extension(OID, False, x509.UnrecognizedExtension(OID, self.endorsement))
        return issue(role, key, self.layer, [extension])


def boot(
    folder: Path,
    root: x509.Certificate,
    endorsement: Endorsement | None,
    code: CodeHashes,
    configure: Callable[[], Configuration],
    mode: BootMode,
) -> BootResult:
    """Reads the machine's secret from the home, and derives and certifies the keys of both layers.

    The caller loads `root` and `endorsement`, which are public, and neither is taken on trust: the root must
    have issued the machine's certificate, and an endorsement counts only if that root signed it for `code`
    and has not revoked that code. No date is checked, since a device may have no clock.
    `configure` is called once all files have been read, so it may confine the process.
    """
    secret_file, certificate_file = _SECRET_AND_CERTIFICATE[code.party]
    secret = identity_files.read(folder, secret_file)
    credential = _load_machine_credential(folder, secret, certificate_file, root)
    is_revoked = _is_revoked(folder, root, code.measurement)
    if endorsement is not None and endorsement.covers(code.measurement, root) and not is_revoked:
        authority = hashlib.sha512(public_key(root).public_bytes_raw()).digest()
        update_certificate = endorsement.for_peers().encode()
        generation = endorsement.generation_of(code.measurement)
    elif code.party == "device" and (folder / identity_files.ENDORSED_ONLY).exists():
        state = (
            "is revoked; upgrade grt"
            if is_revoked
            else "is not; run `grt trust endorse` on the authority's machine"
        )
        raise Refused(
            f"this device boots only endorsed code, and {code.measurement} {state}, "
            "and give the update certificate to `grt trust add` here"
        )
    else:  # unendorsed code boots under no authority, so it gets another sealing key
        authority, update_certificate, generation = bytes(dice.HASH_SIZE), None, 0
    cdis = [Cdis(secret, secret)]
    for layer, config in ((code.boot, BOOT_CONFIG), (code.main, msgspec.json.encode(configure()))):
        inputs = DiceInputs(layer, config, authority, mode)
        cdis.append(dice.next_cdis(cdis[-1], inputs))
        credential = dice.certify(credential, cdis[-1], inputs)
    _, of_boot_layer, of_main_layer = cdis
    key = generation_key(of_boot_layer.sealing, generation) if generation else b""
    return BootResult(
        credential, of_main_layer, update_certificate, subject_id(root), generation, key, is_revoked
    )


def certificate_request(folder: Path, party: Party) -> x509.CertificateSigningRequest:
    """Returns a request to certify the machine's key, which proves that the machine holds that key."""
    key = derive_key(identity_files.read(folder, _SECRET_AND_CERTIFICATE[party][0]))
    role = Role.DEVICE if party == "device" else Role.RECORDER
    builder = x509.CertificateSigningRequestBuilder(subject_name(role, key.public_key()))
    return builder.add_extension(x509.ExtendedKeyUsage(role.usages), critical=False).sign(key, None)


def _is_revoked(folder: Path, root: x509.Certificate, measurement: str) -> bool:
    """Looks in the authority's list, whose signature was checked when it was stored."""
    name = identity_files.revocations(subject_id(root))
    if not (folder / name).exists():
        return False
    try:
        data = identity_files.read(folder, name, identity_files.MAX_REVOCATIONS_SIZE)
        return measurement in msgspec.json.decode(data, type=_RevokedCode).measurements
    except (ValueError, RecursionError) as error:
        raise identity_files.damaged(folder, f"{name} holds no list of revocations") from error


def _load_machine_credential(folder: Path, secret: bytes, name: str, root: x509.Certificate) -> Credential:
    """Returns the machine's key with its certificate, the file `name`, which `root` must have issued."""
    key = derive_key(secret)
    try:
        certificate = x509.load_pem_x509_certificate(identity_files.read(folder, name))
        matches = certificate.public_key() == key.public_key()
    except UNUSABLE as error:
        raise identity_files.damaged(folder, f"{name} holds no certificate") from error
    if not matches:
        raise identity_files.damaged(folder, f"{name} and its secret do not match")
    if not is_issued_by(certificate, root):
        raise identity_files.damaged(folder, f"{name} is not signed by {identity_files.OWN_ROOT}")
    return Credential(key, (certificate,))
