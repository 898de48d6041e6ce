"""Works out what a chain of certificates proves about a device or a recorder, and applies a policy to that.

TLS handshakes, recordings and attestation reports are all judged here. A chain has four certificates: a leaf,
the main layer, the boot layer and the machine. Any layer can certify whatever it likes beneath it, so that
length is fixed, and every certificate is examined.
"""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from cryptography import x509

from grt_trust.attestation.certificate_checks import has_role, is_current, timestamp
from grt_trust.attestation.certificate_form import has_form, parse_layer
from grt_trust.attestation.endorsement_files import endorsement_in_leaf
from grt_trust.attestation.policy import ENDORSED, Policy, version_key
from grt_trust.attestation.roots import Roots, is_development
from grt_trust.boot import dice, endorsement
from grt_trust.boot.certificates import NEVER, UNUSABLE, Role, is_issued_by, subject_id
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import CodeHashes, Part, Party
from grt_trust.errors import Refused

OUT_OF_DATE = "its certificate has expired or is not valid yet"
RENEW = "check the clock, or renew it: `grt init --request` there, and `grt trust certify` at its authority"

_ENROL = "if you trust it, run `grt trust export` there, and give the result to `grt trust add` here"
_OTHER_ROLE = "if you already have, check in `grt trust list` for which role it is trusted"
_SEE_POLICY = "see `grt trust list` on the side that refused"
_GET_A_LIST = "have it run `grt trust revocations`, and `grt trust add` that on the side that refused"
_DAY = 86_400


class Occasion(Enum):
    """When a chain is judged. Only revocation ends a signature that was made earlier, and never a date."""

    LIVE = (
        auto()
    )  # Its signer is at work now: in a handshake, a report, or a recording that has just arrived.
    KEPT = auto()  # It signed earlier, and a party or a third party judges that.
    REPLAY = auto()  # It signed a recording that the device, which may be offline, is to replay.


class Claims(NamedTuple):
    """What a verified chain proves about a device or a recorder, and about the code that it booted."""

    id: str  # the id of the device or the recorder
    authority: str  # the id of the authority at the root of the chain
    development: bool  # whether that is a development authority
    measurement: str
    endorsed: bool  # whether that authority has endorsed the measurement
    mode: dice.BootMode
    configuration: Configuration
    keys: tuple[str, ...]  # the id of every key in the chain, from the leaf's to the authority's
    certificate_expires: str | None = None  # when the first of its certificates does, if ever
    endorsement_expires: str | None = None
    parts: tuple[Part, ...] = ()  # of the code. Recorders and devices of release 0.1 prove none.


def party_of(role: Role) -> Party:
    """Returns which kind of machine holds a leaf certificate with this role."""
    return "device" if role in (Role.DEVICE_TLS, Role.DEVICE_REPORTS) else "recorder"


def examine(chain: Sequence[x509.Certificate], role: Role, roots: Roots) -> Claims:
    """Verifies a chain against `roots` and returns its claims, without a policy or a clock. Raises Refused.

    `chain` runs from a leaf, which must have `role`, to the certificate just below a root.
    """
    party = party_of(role)
    roles = (role, Role.LAYER, Role.LAYER, Role.DEVICE if party == "device" else Role.RECORDER)
    if len(chain) != len(roles):
        raise Refused(f"its chain has {len(chain)} certificates, and a measured boot gives {len(roles)}")
    issuers = [root for root in roots if has_role(root, Role.AUTHORITY) and is_issued_by(chain[-1], root)]
    if not issuers:
        raise Refused(f"its certificate comes from an unknown authority; {_ENROL}; {_OTHER_ROLE}")
    root = max(issuers, key=is_current)  # an authority may have an expired root beside a current one
    if not all(map(is_issued_by, chain, chain[1:])):
        raise Refused("a certificate in its chain is not signed by the next")
    if not all(map(has_role, chain, roles)):
        raise Refused("a certificate in its chain is for another purpose")
    try:
        if not all(map(has_form, chain, roles, (*chain[1:], root))):
            raise ValueError("it is encoded otherwise")
    except UNUSABLE:
        raise Refused("a certificate in its chain is not in the form that grt issues") from None
    try:
        main = parse_layer(_extension(chain[1], dice.OID))
        boot = parse_layer(_extension(chain[2], dice.OID))
        configuration = msgspec.json.decode(main.config, type=Configuration)
        if party == "recorder" and main.config != msgspec.json.encode(Configuration(configuration.version)):
            raise ValueError("a recorder states only its version")
        keys = tuple(map(subject_id, (*chain, root)))
    except (RecursionError, *UNUSABLE):
        raise Refused("a layer's measurement is missing or unreadable") from None
    code = CodeHashes(party, boot.code, main.code, tuple(Part(*part) for part in configuration.parts))
    measurement = code.measurement
    update = endorsement_in_leaf(_extension(chain[0], endorsement.OID), measurement, root)
    mode = main.mode if boot.mode is dice.BootMode.NORMAL else boot.mode
    machine, authority = keys[-2:]
    end = min(certificate.not_valid_after_utc for certificate in (*chain, root))
    expiries = None if end == NEVER else timestamp(end), update.expires if update else None
    development = is_development(root)
    return Claims(
        machine, authority, development, measurement, bool(update), mode, configuration, keys, *expiries
    )._replace(parts=code.proved_parts)


def appraise(
    chain: Sequence[x509.Certificate], role: Role, policy: Policy, occasion: Occasion = Occasion.LIVE
) -> Claims:
    """Verifies a chain, and returns its claims if the policy accepts them.

    Otherwise it raises Refused, with a message that continues a sentence such as "the recorder is not
    trusted: ".
    """
    peers = policy.peers(party_of(role))
    claims = examine(chain, role, peers.roots)
    measurement = claims.measurement
    version = claims.configuration.version
    _require_unlisted(claims, policy)
    if occasion is Occasion.LIVE:
        _require_current(chain, claims, peers.roots)
    days = (
        peers.max_revocation_age_days_at_replay
        if occasion is Occasion.REPLAY
        else peers.max_revocation_age_days
    )
    require_recent_revocations(policy, claims.authority, days)
    if peers.only and claims.id not in peers.only:
        raise Refused(f"its id, {claims.id}, is not among those that the model's owner has named")
    if measurement in policy.denied_measurements:
        raise Refused(f"its code, {measurement}, is revoked; upgrade grt there")
    if claims.mode is not dice.BootMode.NORMAL:
        raise Refused(f"it booted in {claims.mode.name.lower()} mode; start it without GRT_TEE_DEBUG")
    if measurement not in peers.measurements:
        if ENDORSED not in peers.measurements:
            raise Refused(f"its code, {measurement}, is not among the accepted measurements; {_SEE_POLICY}")
        expires = claims.endorsement_expires if occasion is Occasion.LIVE else None
        if not claims.endorsed or (expires and expires < timestamp(datetime.now(UTC))):
            state = f"an update certificate that expired at {expires}" if expires else "no update certificate"
            raise Refused(
                f"its code, {measurement}, has {state}; run `grt trust endorse` on its "
                "authority's machine, and give the result to `grt trust add` where that code runs"
            )
    if version_key(version) < version_key(peers.minimum_version):
        raise Refused(
            f"its version {version} is below the minimum, {peers.minimum_version}; upgrade grt there"
        )
    if unmet := peers.requirements.unmet_by(claims.configuration):
        raise Refused(f"it {unmet}; {_SEE_POLICY}")
    return claims


def require_unrevoked(claims: Claims, party: Party, policy: Policy) -> None:
    """Raises Refused, as `appraise` does, if a peer that it accepted under an earlier policy is revoked."""
    _require_unlisted(claims, policy)
    if claims.measurement in policy.denied_measurements:
        raise Refused(f"its code, {claims.measurement}, is revoked; upgrade grt there")
    if claims.authority not in map(subject_id, policy.peers(party).roots):
        raise Refused(f"its authority, {claims.authority}, is no longer trusted; {_SEE_POLICY}")


def _require_unlisted(claims: Claims, policy: Policy) -> None:
    measurement = claims.measurement
    for key in claims.keys:
        if key in policy.denied_ids:
            raise Refused(f"its {'id' if key == claims.id else 'key'} {key} is revoked; {_SEE_POLICY}")
    if (listed := policy.revocations_by(claims.authority)) and (
        revoked := {*claims.keys, measurement}.intersection((*listed.ids, *listed.measurements))
    ):
        what = "id" if claims.id in revoked else "code" if measurement in revoked else "key"
        name = claims.id if what == "id" else measurement if what == "code" else min(revoked)
        advice = "upgrade grt there" if what == "code" else "ask that authority"
        raise Refused(f"its {what} {name} is revoked by list {listed.number} of its authority; {advice}")


def require_recent_revocations(policy: Policy, authority: str, days: float | None) -> None:
    """Refuses unless the authority's list is at most so many days old by this machine's clock, if any."""
    if days is None:
        return
    required = f"the policy requires revocations by its authority, {authority}, of at most {days:g} days' age"
    if not (listed := policy.revocations_by(authority)):
        raise Refused(f"{required}, and none are installed; {_GET_A_LIST}")
    age = max(int(time.time()), policy.known_time) - listed.issued
    if age > int(days * _DAY):
        raise Refused(f"{required}, and list {listed.number} is of {listed.date}; {_GET_A_LIST}")
    if (
        age < -_DAY
    ):  # Otherwise one list from a fast clock would pass for recent for as long as that is ahead.
        raise Refused(f"{required}, and list {listed.number} is dated {listed.date}; check both clocks")


def _require_current(chain: Sequence[x509.Certificate], claims: Claims, roots: Roots) -> None:
    has_current_root = any(is_current(root) and is_issued_by(chain[-1], root) for root in roots)
    if not (has_current_root and all(map(is_current, chain))):
        until = f" (it is valid until {claims.certificate_expires})" if claims.certificate_expires else ""
        raise Refused(f"{OUT_OF_DATE}{until}; {RENEW}")


def _extension(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> bytes:
    """Returns the value of the extension, or no bytes if the certificate lacks it."""
    for extension in certificate.extensions:
        if extension.oid == oid:
            return bytes(extension.value.public_bytes())
    return b""
