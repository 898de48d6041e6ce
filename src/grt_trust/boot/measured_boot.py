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
)
from grt_trust.boot.dice import BootMode, Cdis, DiceInputs
from grt_trust.boot.endorsement import OID, Endorsement
from grt_trust.boot.keys import derive_key, derive_secret
from grt_trust.boot.measurement import CodeHashes

BOOT_CONFIG = b"grt boot layer"
VERSION_PATTERN = r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}"  # of a release

_SECRET_AND_CERTIFICATE = {
    "device": (identity_files.FUSED_SECRET, identity_files.DEVICE_CERTIFICATE),
    "recorder": (identity_files.RECORDER_SECRET, identity_files.RECORDER_CERTIFICATE),
}
_Label = Annotated[str, msgspec.Meta(pattern=r"\A[\w.-]{0,64}\Z")]


class Configuration(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that the main layer's certificate attests. A recorder states only its version."""

    # Recordings store this, so a new field needs a default.
    version: Annotated[str, msgspec.Meta(pattern=rf"\A{VERSION_PATTERN}\Z")]
    sku: _Label = ""
    engine: _Label = ""
    policy: _Label = ""  # the digest of the device's policy
    confinement: tuple[_Label, ...] = ()  # the mechanisms that are active


@dataclass(frozen=True)
class BootResult:
    """What the main layer receives: its certified key, its secrets, and its update certificate if any."""

    layer: Credential
    cdis: Cdis
    endorsement: bytes | None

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
    have issued the machine's certificate, and an endorsement counts only if that root signed it for `code`.
    `configure` is called once all files have been read, so it may confine the process.
    """
    secret_file, certificate_file = _SECRET_AND_CERTIFICATE[code.party]
    secret = identity_files.read(folder, secret_file)
    credential = _load_machine_credential(folder, secret, certificate_file, root)
    if endorsement is not None and endorsement.covers(code.measurement, root):
        authority = hashlib.sha512(public_key(root).public_bytes_raw()).digest()
        update_certificate = endorsement.encode()
    else:  # unendorsed code boots under no authority, so it gets another sealing key
        authority = bytes(dice.HASH_SIZE)
        update_certificate = None
    cdis = Cdis(secret, secret)
    for layer, config in ((code.boot, BOOT_CONFIG), (code.main, msgspec.json.encode(configure()))):
        inputs = DiceInputs(layer, config, authority, mode)
        cdis = dice.next_cdis(cdis, inputs)
        credential = dice.certify(credential, cdis, inputs)
    return BootResult(credential, cdis, update_certificate)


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
