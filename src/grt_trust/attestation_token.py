"""Writes and verifies Entity Attestation Tokens (RFC 9711), as JWTs that a stock JOSE library can read.

A token proves what a report proves. Its header has the signer's certificates, and its claims repeat what
those state, so that a relying party need not parse DICE's extension. The claims therefore follow from the
chain and the nonce alone: the TEE and the verifier work them out with one function.

The key also signs signed files. What it signs here is base64url and a dot, and their magics hold a line feed,
so neither can pass for the other.
"""

import base64
import hashlib
import re
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.serialization import Encoding

from grt_trust.attestation.appraisal import Claims, appraise
from grt_trust.attestation.policy import Policy
from grt_trust.attestation.stated_boot import stated_boot
from grt_trust.boot.certificates import UNUSABLE, Credential, Role, public_key
from grt_trust.boot.dice import BootMode, DiceInputs
from grt_trust.boot.measurement import Part
from grt_trust.errors import Malformed, Refused
from grt_trust.jobs.documents import in_plain_words

PROFILE = "urn:uuid:866b37e2-445c-49a2-862c-b344130dc4e4"  # It is the format's version too.
MIN_NONCE, MAX_NONCE = 8, 88  # the RFC's limits for JSON

_COMPACT_FORM = re.compile(r"([\w-]+)\.([\w-]+)\.([\w-]*)", re.ASCII)
_RANDOM_UEID = b"\x01"  # the RFC's type for an id that is a hash of random bits
_OEMID_SIZE = 16


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    alg: Literal["EdDSA"]
    typ: Literal["eat+jwt"]
    x5c: list[bytes]  # in DER, leaf first. msgspec and JOSE both write these in padded base64.


def check_nonce(nonce: str) -> None:
    """Raises Malformed unless the nonce is one that a token may hold."""
    if not re.fullmatch(rf"[ -~]{{{MIN_NONCE},{MAX_NONCE}}}", nonce):
        raise Malformed(
            f"a token's nonce must be {MIN_NONCE} to {MAX_NONCE} printable ASCII characters; "
            "use 32 random hex digits"
        )


def is_token(text: str) -> bool:
    """Returns whether the text has the three parts of a signed JWT."""
    return bool(_COMPACT_FORM.fullmatch(text))


def sign_token(nonce: str, signer: Credential) -> str:
    """Returns a token that answers the nonce."""
    check_nonce(nonce)
    header = _Header("EdDSA", "eat+jwt", [each.public_bytes(Encoding.DER) for each in signer.chain])
    signed = ".".join(_encode(msgspec.json.encode(part)) for part in (header, _claims(signer.chain, nonce)))
    return f"{signed}.{_encode(signer.key.sign(signed.encode()))}"


def verify_token(token: str, nonce: str, policy: Policy) -> Claims:
    """Returns what a token proves, if the policy trusts its device and it answers this nonce."""
    check_nonce(nonce)
    # The library warns of some damage, such as a negative serial number. The signatures catch it all.
    with warnings.catch_warnings(action="ignore"):
        chain, stated = open_token(token)
        try:
            signer = appraise(chain, Role.DEVICE_REPORTS, policy)
        except Refused as error:
            raise Refused(f"the token is signed by a device that is not trusted here: {error}") from None
    if stated.get("eat_profile") != PROFILE:
        raise Malformed("the token has a profile that this release does not know; upgrade grt")
    if stated.get("eat_nonce") != nonce:
        raise Refused("the token answers another nonce, so it may be an old one; ask for a fresh token")
    expected = _claims(chain, nonce)
    for name in sorted(stated.keys() | expected.keys()):
        # Python's equality would take 1 for true.
        if len({msgspec.json.encode(claims.get(name), order="sorted") for claims in (stated, expected)}) > 1:
            raise Refused(f"the token's claim {name[:60]!a} disagrees with its certificates; do not trust it")
    return signer


def open_token(token: str) -> tuple[list[x509.Certificate], dict[str, Any]]:
    """Checks the signature by the token's own leaf. Returns the chain and the claims, unjudged."""
    if not (parts := _COMPACT_FORM.fullmatch(token)):
        raise Malformed("this is not an attestation token; make one with `grt attest --format eat`")
    try:
        header = msgspec.json.decode(_decode(parts[1]), type=_Header)
    except (ValueError, RecursionError) as error:
        raise _altered(f"its header is not grt's ({in_plain_words(error)})") from None
    try:
        leaf, *issuers = map(x509.load_der_x509_certificate, header.x5c)
        public_key(leaf).verify(_decode(parts[3]), f"{parts[1]}.{parts[2]}".encode())
        return [leaf, *issuers], msgspec.json.decode(_decode(parts[2]), type=dict[str, Any])
    except InvalidSignature:
        raise _altered("its signature does not match") from None
    except (RecursionError, *UNUSABLE):
        raise _altered("its certificates, claims or signature are unreadable") from None


def _claims(chain: Sequence[x509.Certificate], nonce: str) -> dict[str, Any]:
    """There is no `iat`, since the TEE's clock is its host's. Only the nonce shows that a token is fresh."""
    boot = stated_boot(chain)
    # As it was certified, so that a setting which this release does not know is still compared.
    settings = msgspec.json.decode(boot.main.config, type=dict[str, Any])
    # The descriptor leaves these out when they have their defaults.
    settings |= {"confinement": boot.configuration.confinement, "platform": boot.configuration.platform}
    version = settings.pop("version")
    device_key = public_key(chain[-1]).public_bytes_raw()
    settings.pop("parts", None)
    tee = _layer(boot.main)
    if parts := boot.code.proved_parts[1:]:  # The first is the boot layer.
        tee["submods"] = {part.name: _part(part) for part in parts}
    return {
        "eat_profile": PROFILE,
        "eat_nonce": nonce,
        "ueid": _encode(_RANDOM_UEID + hashlib.sha256(device_key).digest()),
        "oemid": _encode(bytes.fromhex(boot.authority)[:_OEMID_SIZE]),
        "hwmodel": _encode(hashlib.sha256(boot.configuration.sku.encode()).digest()),
        "oemboot": any(boot.main.authority),
        "dbgstat": _debug_status(boot.boot.mode, boot.main.mode),
        "swname": "grt",
        "swversion": [version],
        "submods": {"boot": _layer(boot.boot), "tee": tee},
        "grt_device": boot.device,
        "grt_authority": boot.authority,
        "grt_measurement": boot.code.measurement,
        **{f"grt_{name}": value for name, value in settings.items()},
    }


def _layer(layer: DiceInputs) -> dict[str, Any]:
    return {"dbgstat": _debug_status(layer.mode), "grt_hash": layer.code.hex()}


def _part(part: Part) -> dict[str, Any]:
    version = {"swversion": [part.version]} if part.version else {}
    return {"swname": part.name, **version, "grt_hash": part.digest}


def _debug_status(*modes: BootMode) -> str:
    return "disabled-since-boot" if set(modes) == {BootMode.NORMAL} else "enabled"


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _decode(text: str) -> bytes:
    data = base64.urlsafe_b64decode(text + "==")
    if _encode(data) != text:
        raise ValueError("its base64url has spare bits set")
    return data


def _altered(evidence: str) -> Refused:
    return Refused(f"the token was altered or cut short: {evidence}; get a fresh one")
