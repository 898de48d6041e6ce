"""Enrols a machine by request, so that its secret never leaves it.

The machine makes its secret and a PKCS #10 request. Its authority answers with an `Enrolment`, which holds
only public things, and the machine installs that. The same three steps renew a certificate.
"""

import os
import re
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust import identity_store
from grt_trust.attestation import authority, policy
from grt_trust.attestation.certificate_checks import has_role, is_current, timestamp
from grt_trust.attestation.revocations import (
    Revocations,
    installed_revocations,
    open_revocations,
    store_revocations,
)
from grt_trust.attestation.roots import is_development, own_root, parse_root
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import NEVER, UNUSABLE, Role, certify, is_issued_by, subject_id
from grt_trust.boot.endorsement import Endorsement
from grt_trust.boot.keys import SECRET_SIZE, key_id
from grt_trust.boot.measured_boot import certificate_request
from grt_trust.boot.measurement import Party
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import Document, Hex32
from grt_trust.os.text import decode_text

_ROLES: dict[Party, Role] = {"recorder": Role.RECORDER, "device": Role.DEVICE}
_CERTIFICATES: dict[Party, str] = {
    "recorder": identity_files.RECORDER_CERTIFICATE,
    "device": identity_files.DEVICE_CERTIFICATE,
}
_ASK_AGAIN = "run `grt init --request` here, and give that file to `grt trust certify`"


class Enrolment(Document, frozen=True, tag="grt enrolment"):
    """An authority's answer to a request. Its root has signed every other part."""

    root: str  # in PEM, like the certificates
    certificates: dict[Party, str]
    endorsements: Annotated[dict[Hex32, Endorsement], msgspec.Meta(max_length=authority.MAX_HANDED_ON)]
    revocations: Revocations | None = None


def prepare(folder: Path, sku: str, with_recorder: bool) -> bool:
    """Gives `folder` its secrets unless it has an identity, and returns whether it had none."""
    files = {
        identity_store.AWAITING_CERTIFICATE: b"",
        identity_store.POLICY: policy.TEMPLATE.encode(),
        identity_files.FUSED_SECRET: os.urandom(SECRET_SIZE),
        identity_store.FUSED_SKU: f"{sku}\n".encode(),
    }
    if with_recorder:
        files[identity_files.RECORDER_SECRET] = os.urandom(SECRET_SIZE)
    return identity_store.install(folder, files)


def requests_of(folder: Path) -> dict[Party, x509.CertificateSigningRequest]:
    """Returns a request for the home's recorder, if it has one, and one for its device."""
    parties = [party for party in _ROLES if party == "device" or identity_store.has_recorder(folder)]
    return {party: certificate_request(folder, party) for party in parties}


def requested_key(request: x509.CertificateSigningRequest) -> Ed25519PublicKey:
    key = request.public_key()
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("its key is not an Ed25519 key")
    return key


def read_requests(data: bytes) -> dict[Party, Ed25519PublicKey]:
    """Returns the keys that a file of requests asks to have certified. Raises Malformed or Refused."""
    keys: dict[Party, Ed25519PublicKey] = {}
    try:
        if not (blocks := re.findall(r"-----BEGIN [^-]*-----[^-]*-----END [^-]*-----", decode_text(data))):
            raise ValueError("it holds nothing in PEM form")
        for block in blocks:
            request = x509.load_pem_x509_csr(block.encode())
            key = requested_key(request)
            if not request.is_signature_valid:
                raise Refused("the request was altered: its signature does not match; get a fresh copy")
            usages = {
                each.value for each in request.extensions if isinstance(each.value, x509.ExtendedKeyUsage)
            }
            party: Party = "recorder" if x509.ExtendedKeyUsage(Role.RECORDER.usages) in usages else "device"
            if party in keys or key in keys.values():
                raise ValueError("it holds the requests of several machines, and each needs its own answer")
            keys[party] = key
    except UNUSABLE as error:
        cause = "it is not text in PEM form" if isinstance(error, UnicodeError) else str(error)[:200]
        raise Malformed(
            f"this is not a usable PKCS #10 request ({cause}); make one with `grt init --request`"
        ) from None
    return keys


def answer(folder: Path, keys: dict[Party, Ed25519PublicKey], expires: datetime = NEVER) -> Enrolment:
    """Has the home's authority certify these keys. Raises Refused for one that it has revoked."""
    signer = authority.load_authority(folder)
    revocations = installed_revocations(folder, signer.certificate)
    denied = policy.load_policy(folder).denied_ids.union(revocations.ids if revocations else ())
    for party, key in keys.items():
        if key_id(key) in denied:
            raise Refused(f"the {party} {key_id(key)} is revoked; it needs a new home, with a new secret")
    certificates = {
        party: certify(_ROLES[party], key, signer, expires=expires).public_bytes(Encoding.PEM).decode()
        for party, key in keys.items()
    }
    return Enrolment(
        1, signer.certificate_pem.decode(), certificates, authority.endorsements(folder), revocations
    )


def install(folder: Path, enrolment: Enrolment, expected_authority: str = "") -> x509.Certificate:
    """Checks an answer to the home's request, stores it, and returns its root.

    A home takes its first answer from any authority, or from the expected one, and later ones only from that.
    """
    if not identity_store.is_provisioned(folder):
        raise Malformed(f"{folder} has made no request; check GRT_HOME, or {_ASK_AGAIN}")
    with identity_store.locked(folder):
        root = _check(folder, enrolment)
        if expected_authority not in ("", subject_id(root)):
            raise Refused(
                f"the answer is by the authority {subject_id(root)}, not the expected one; get a fresh copy"
            )
        is_first = identity_store.awaits_certificate(folder)
        if not is_first and root.public_key() != (own := own_root(folder)).public_key():
            raise Refused(
                f"the answer is by the authority {subject_id(root)}, and this home's is {subject_id(own)}; "
                "ask that one, or set GRT_HOME to a new folder"
            )
        if is_first and is_development(root) and (folder / identity_files.ENDORSED_ONLY).exists():
            raise Refused(
                "this device is to boot only endorsed code, and the answer is by a development authority, "
                "which endorses any; ask an authority made with `grt init --production`"
            )
        if not is_first:
            _require_no_earlier_end(folder, enrolment)
        for party, pem in enrolment.certificates.items():
            identity_store.write(folder, _CERTIFICATES[party], pem.encode())
        for measurement, endorsement in enrolment.endorsements.items():
            authority.store_endorsement(folder, measurement, endorsement, root)
        if listed := enrolment.revocations:
            held = installed_revocations(folder, root)
            if not held or held.number < listed.number:
                store_revocations(folder, listed, root)
        if is_first:  # The mark goes last, so that the answer can be added again after a crash.
            identity_store.write(folder, identity_files.OWN_ROOT, root.public_bytes(Encoding.PEM))
            (folder / identity_store.AWAITING_CERTIFICATE).unlink()
    return root


def _check(folder: Path, enrolment: Enrolment) -> x509.Certificate:
    """Returns the answer's root, once every part is known to be by that root and for this home."""
    try:
        root = parse_root(enrolment.root.encode())
        issued = {
            party: x509.load_pem_x509_certificate(pem.encode())
            for party, pem in enrolment.certificates.items()
        }
        keys = {party: certificate.public_key() for party, certificate in issued.items()}
    except UNUSABLE:
        raise Malformed("the answer holds a damaged certificate; get a fresh copy") from None
    if keys != {party: request.public_key() for party, request in requests_of(folder).items()}:
        raise Refused(f"the answer is for another machine's request; check GRT_HOME, or {_ASK_AGAIN}")
    if not (
        all(is_issued_by(each, root) and has_role(each, _ROLES[party]) for party, each in issued.items())
        and all(each.covers(measurement, root) for measurement, each in enrolment.endorsements.items())
    ):
        raise Refused("the answer was altered: a part of it is not signed by its root; get a fresh copy")
    if not all(map(is_current, (root, *issued.values()))):
        raise Refused(f"the answer's certificate has expired; check the clock, or {_ASK_AGAIN}")
    if enrolment.revocations:
        open_revocations(enrolment.revocations.canonical(), (root,))
    return root


def _require_no_earlier_end(folder: Path, enrolment: Enrolment) -> None:
    """Refuses an answer that would undo a renewal. A certificate that never ends may give way to any."""
    for party, pem in enrolment.certificates.items():
        with suppress(Malformed, *UNUSABLE):  # A new answer repairs a certificate that is lost.
            held = x509.load_pem_x509_certificate(identity_files.read(folder, _CERTIFICATES[party]))
            end = held.not_valid_after_utc
            if x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc < end < NEVER:
                raise Refused(
                    f"the answer ends before the installed certificate, which stays until {timestamp(end)}; "
                    "add the newest answer, or if this is it, ask for one with more --days"
                )
