"""Does an authority's work: provisions homes, endorses code, and signs lists of revocations.

An authority is the holder of a root key, such as a device's maker. `grt init`, `grt trust` and the recorder's
daemon use this module. The TEE never imports it.
"""

import os
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from grt_trust import identity_store
from grt_trust.attestation import policy, revocations
from grt_trust.attestation.certificate_checks import timestamp
from grt_trust.attestation.endorsement_files import installed_endorsement
from grt_trust.attestation.revocations import Revocations, installed_revocations, store_revocations
from grt_trust.attestation.roots import is_development, own_root
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import UNUSABLE, Credential, Role, issue, subject_id
from grt_trust.boot.endorsement import VERSION, Endorsement
from grt_trust.boot.generations import LAST_GENERATION
from grt_trust.boot.keys import SECRET_SIZE, derive_key
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed, Refused

MAX_HANDED_ON = 512  # endorsements that a new home gets


def provision(
    folder: Path,
    sku: str,
    production: bool = False,
    maker: Credential | None = None,
    measurements: Sequence[str] = (),
    with_recorder: bool = True,
    makers_files: Mapping[str, bytes] | None = None,
) -> bool:
    """Gives `folder` an identity unless it has one, and returns whether it had none. Processes may race.

    `maker` is an existing authority that is to certify the home; without one, the home gets a new authority
    of its own. The code that is installed now is endorsed, as a factory's image would be, along with any
    other `measurements`, unless the maker's own endorsements come in `makers_files`.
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
    if makers_files is None:
        code = installed_measurements(measurements)
        endorsement = sign_endorsement(authority, code, generations=(1,) * len(code)).encode()
        makers_files = dict.fromkeys(map(identity_store.update_certificate, code), endorsement)
    files |= makers_files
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


def files_for_new_home(folder: Path, builds: Sequence[str]) -> dict[str, bytes]:
    """Returns the authority's endorsements and its revocations, by the names that they have in a home.

    Any of the `builds` that it has not endorsed is endorsed for that home alone. Nobody has said how new that
    code is, so it gets generation 0.
    """
    signer, endorsed = load_authority(folder), endorsements(folder)
    if missing := tuple(each for each in builds if each not in endorsed):
        endorsed |= dict.fromkeys(missing, sign_endorsement(signer, missing))
    files = {identity_store.update_certificate(code): each.encode() for code, each in endorsed.items()}
    if listed := installed_revocations(folder, signer.certificate):
        files[identity_files.revocations(listed.authority)] = listed.canonical()
    return files


def sign_endorsement(
    authority: Credential,
    measurements: tuple[str, ...],
    expires: datetime | None = None,
    generations: tuple[int, ...] = (),
) -> Endorsement:
    version, authority_id = VERSION if expires or generations else 1, subject_id(authority.certificate)
    end = timestamp(expires) if expires else None
    unsigned = Endorsement(
        "grt update certificate", version, authority_id, measurements, b"", end, generations
    )
    return msgspec.structs.replace(
        unsigned,
        signature=authority.key.sign(unsigned.statement()),
        generations_signature=authority.key.sign(unsigned.generations_statement()) if generations else b"",
    )


def endorsements(folder: Path, most: int | None = MAX_HANDED_ON) -> dict[str, Endorsement]:
    """Returns the home's endorsements by measurement, from the one that was stored last."""
    root = own_root(folder)
    paths = sorted(folder.glob(identity_store.update_certificate("*")), key=os.path.getmtime, reverse=True)
    found = ((path.stem, installed_endorsement(folder, path.stem, root)) for path in paths[:most])
    return {measurement: endorsement for measurement, endorsement in found if endorsement}


def endorse(
    folder: Path,
    measurements: Sequence[str],
    expires: datetime | None = None,
    generation: int | None = None,
    like: str | None = None,
) -> Endorsement:
    """Has the home's authority endorse this code, and keeps the endorsement, as its record of generations.

    New code gets the generation of the code `like`, if that has one, and otherwise the next. Code that was
    endorsed before keeps its own, so that a renewal never lets old code open newer data. `generation`
    overrides both, but never lowers one.
    """
    signer, code = load_authority(folder), tuple(dict.fromkeys(measurements))
    with identity_store.locked(folder):
        known = _generations(folder)
        for_new = (
            generation
            if generation is not None
            else known.get(like or "", max(known.values(), default=0) + 1)
        )
        if (
            for_new > LAST_GENERATION
            and not known.keys() >= set(code)
            and not is_development(signer.certificate)
        ):
            raise Malformed(
                f"this authority has used all its generations; give --generation {LAST_GENERATION}"
            )
        numbers = tuple(max(known.get(name, min(for_new, LAST_GENERATION)), generation or 0) for name in code)
        # Release 0.1 has generation 0, and reads no certificate that says so.
        endorsement = sign_endorsement(signer, code, expires, numbers if any(numbers) else ())
        for name in code:
            identity_store.write(folder, identity_store.update_certificate(name), endorsement.encode())
    return endorsement


def other_builds(folder: Path, measurement: str) -> list[str]:
    """Returns the other code that the home has an endorsement of, in the same generation as this code."""
    known = _generations(folder)
    return sorted(name for name in known if name != measurement and known[name] == known.get(measurement))


def _generations(folder: Path) -> dict[str, int]:
    return {name: each.generation_of(name) for name, each in endorsements(folder, None).items()}


def endorse_what_is_missing(folder: Path, builds: Sequence[str]) -> None:
    """Has a development authority endorse one release's builds, in the generation of the first.

    A home with any other authority, or without its key, is left as it is.
    """
    root = own_root(folder)
    if not (is_development(root) and (folder / identity_store.AUTHORITY_KEY).exists()):
        return
    if missing := [each for each in builds if not installed_endorsement(folder, each, root)]:
        endorse(folder, missing, like=builds[0])


def install_endorsement(folder: Path, endorsement: Endorsement) -> list[str]:
    """Stores an endorsement, and returns the measurements for which it has no later one already.

    Raises Refused unless the home's own authority signed it.
    """
    root = own_root(folder)
    if not endorsement.covers(endorsement.measurements[0], root):
        raise Refused(
            f"the update certificate is not signed by this home's authority, {subject_id(root)}; "
            "get one from `grt trust endorse` on that authority's machine"
        )
    return [each for each in endorsement.measurements if store_endorsement(folder, each, endorsement, root)]


def store_endorsement(
    folder: Path, measurement: str, endorsement: Endorsement, root: x509.Certificate
) -> bool:
    """Stores a checked endorsement, unless that would lower the code's generation or undo a renewal."""
    if held := installed_endorsement(folder, measurement, root):
        step = endorsement.generation_of(measurement) - held.generation_of(measurement)
        needed_until = held.expires or timestamp(datetime.now(UTC))
        if step < 0 or (step == 0 and endorsement.expires and endorsement.expires < needed_until):
            return False
    identity_store.write(folder, identity_store.update_certificate(measurement), endorsement.encode())
    return True


def endorse_if_development(folder: Path, measurement: str) -> None:
    """Endorses a build of the installed grt, if the home holds a development authority's key."""
    root = own_root(folder)
    if is_development(root) and not installed_endorsement(folder, measurement, root):
        endorse_what_is_missing(folder, tuple(dict.fromkeys((measure("device").measurement, measurement))))


def issue_revocations(folder: Path) -> tuple[Revocations, Revocations | None]:
    """Signs and installs the authority's next list, of what its policy denies. Returns it and the last."""
    signer = load_authority(folder)
    with identity_store.locked(folder):
        denying = policy.read_policy_file(folder)
        ids, code = tuple(sorted(denying.denied_ids)), tuple(sorted(denying.denied_measurements))
        if len(ids) > revocations.MAX_IDS or len(code) > revocations.MAX_MEASUREMENTS:
            raise Malformed(
                f"a list holds up to {revocations.MAX_IDS:,} ids and {revocations.MAX_MEASUREMENTS:,} "
                f"measurements; remove devices whose certificates have expired "
                f"from {folder / identity_store.POLICY}"
            )
        last = installed_revocations(folder, signer.certificate)
        number = last.number + 1 if last else 1
        listed = Revocations(
            1, subject_id(signer.certificate), number, int(time.time()), ids, code
        ).signed_by(signer.key)
        store_revocations(folder, listed, signer.certificate)
    return listed, last
