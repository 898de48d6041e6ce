"""Makes and verifies the JSON attestation reports of `grt attest`, and its Entity Attestation Tokens.

A report's `evidence` is a file that the TEE has signed, and is the only part that proves anything. The other
keys spell out for people what the evidence says, and verifying checks that they agree with it. A token
is verified on its own, or as the `token` of such a report.
"""

import base64
import json
from typing import Any, Literal

import msgspec

from client_tee.protocol.commands import Attest, Bytes
from grt.errors import InputError, TrustError, as_user_errors
from grt.home.folder import Home
from grt.tee.client import Tee
from grt_trust import attestation_token
from grt_trust.attestation.appraisal import Claims, examine
from grt_trust.attestation.policy import load_policy
from grt_trust.attestation.roots import own_root
from grt_trust.os.confinement.shortfall import shortfall
from grt_trust.os.text import decode_text
from grt_trust.signed_file import signer_chain
from grt_trust.signed_report import REPORT, check_nonce, verify_report

MAX_REPORT_SIZE = 128 << 10

_DEVELOPMENT_WARNING = (
    "a development authority endorses any code by itself, so this vouches for no release of grt"
)
_ADVICE_KEYS = ("warning", "caution")  # not compared, since another release may word them differently


class _Report(msgspec.Struct):
    evidence: bytes = b""
    token: str = ""
    format: Literal[1] = 1  # not `version`, which holds the TEE's release


def make_report(home: Home, tee: Tee, nonce: str) -> dict[str, Any]:
    """Has the TEE sign the nonce, and returns the report as a JSON object."""
    with home.reporting():
        check_nonce(nonce)
        evidence = tee.invoke(Attest(nonce), Bytes).data
        claims = examine(signer_chain(REPORT, evidence), REPORT.signer, (own_root(home.folder),))
    return {"format": 1} | _facts(claims, nonce) | {"evidence": base64.b64encode(evidence).decode()}


def make_token(home: Home, tee: Tee, nonce: str) -> dict[str, Any]:
    """Does what `make_report` does, with a `token` in place of the evidence."""
    with home.reporting():
        attestation_token.check_nonce(nonce)
        token = tee.invoke(Attest(nonce, as_token=True), Bytes).data.decode()
        claims = examine(attestation_token.open_token(token)[0], REPORT.signer, (own_root(home.folder),))
    return {"format": 1} | _facts(claims, nonce) | {"token": token}


def verify(home: Home, report: bytes, nonce: str) -> dict[str, Any]:
    """Returns the facts that a report proves, if it answers the nonce and this home's policy accepts it."""
    try:
        text = decode_text(report).strip()
        unwrapped = "".join(text.splitlines())
        stated = {"token": unwrapped} if attestation_token.is_token(unwrapped) else json.loads(text)
        signed = msgspec.convert(stated, _Report)
        if bool(signed.evidence) == bool(signed.token):
            raise ValueError("it must have either `evidence` or a `token`")
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not an attestation report ({error}); make one with `grt attest`") from None
    home.ensure()
    with as_user_errors():
        policy = load_policy(home.folder)
        if signed.token:
            claims = attestation_token.verify_token(signed.token, nonce, policy)
        else:
            claims = verify_report(signed.evidence, nonce, policy)
    facts = _facts(claims, nonce)
    for key, value in facts.items():
        if key not in _ADVICE_KEYS and stated.get(key, value) != value:
            raise TrustError(f"the report was altered: its {key} differs from its evidence; get a fresh one")
    return facts


def _facts(claims: Claims, nonce: str) -> dict[str, Any]:
    """Returns a report's readable keys, which are all but `format`, `evidence` and `token`."""
    configuration = claims.configuration
    missing = shortfall(configuration.confinement)
    return {
        "device": claims.id,
        "sku": configuration.sku,
        "authority": claims.authority,
        "development": claims.development,
        **({"warning": _DEVELOPMENT_WARNING} if claims.development else {}),
        "measurement": claims.measurement,
        "parts": [part._asdict() for part in claims.parts],
        "endorsed": claims.endorsed,
        "certificate_expires": claims.certificate_expires,
        "endorsement_expires": claims.endorsement_expires,
        "version": configuration.version,
        "platform": configuration.platform,
        "mode": claims.mode.name.lower(),
        "engine": configuration.engine,
        "confinement": list(configuration.confinement),
        **({"caution": f"the TEE {missing}"} if missing else {}),
        "policy": configuration.policy,
        "nonce": nonce,
    }
