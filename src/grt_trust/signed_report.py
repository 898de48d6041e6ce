"""Defines and verifies attestation reports, by which a device proves what its TEE is running now.

A report is a signed file whose body is the verifier's nonce. Everything else that it proves is in the
signer's certificates, which come from the device's measured boot.
"""

import re

from grt_trust.attestation.appraisal import Claims
from grt_trust.attestation.policy import Policy
from grt_trust.boot.certificates import Role
from grt_trust.errors import Malformed, Refused
from grt_trust.signed_file import SignedFileKind, open_signed

MAX_NONCE = 256
REPORT = SignedFileKind(b"GRT-ATT\n", 1, "report", MAX_NONCE, Role.DEVICE_REPORTS)


def check_nonce(nonce: str) -> bytes:
    """Returns the nonce as bytes. Raises Malformed unless it is short, printable ASCII."""
    if not re.fullmatch(rf"[ -~]{{1,{MAX_NONCE}}}", nonce):
        raise Malformed(
            f"a nonce must be 1 to {MAX_NONCE} printable ASCII characters; use 32 random hex digits"
        )
    return nonce.encode()


def verify_report(evidence: bytes, nonce: str, policy: Policy) -> Claims:
    """Returns what a report proves, if the policy trusts its device and it answers this nonce."""
    expected = check_nonce(nonce)
    opened = open_signed(REPORT, evidence, policy)
    if opened.body != expected:
        raise Refused("the report answers another nonce, so it may be an old one; ask for a fresh report")
    return opened.signer
