"""Attestation reports: a verifier's nonce, signed under the chain of a device's measured boot."""

import re

from grt_trust.attestation.appraisal import Claims
from grt_trust.attestation.policy import Policy
from grt_trust.boot.certificates import Role
from grt_trust.errors import Malformed, Refused
from grt_trust.signed_file import SignedFileKind, open_signed

MAX_NONCE = 256
REPORT = SignedFileKind(b"GRT-ATT\n", 1, "report", MAX_NONCE, Role.DEVICE_REPORTS)


def check_nonce(nonce: str) -> bytes:
    if not re.fullmatch(rf"[ -~]{{1,{MAX_NONCE}}}", nonce):
        raise Malformed(f"a nonce is 1 to {MAX_NONCE} ASCII characters; use 32 random hex digits")
    return nonce.encode()


def verify_report(evidence: bytes, nonce: str, policy: Policy) -> Claims:
    expected = check_nonce(nonce)
    opened = open_signed(REPORT, evidence, policy)
    if opened.body != expected:
        raise Refused("the report answers another nonce, so it may be an old one; ask for a fresh report")
    return opened.signer
