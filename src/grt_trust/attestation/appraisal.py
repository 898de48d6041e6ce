"""What a chain of certificates proves about a device or a recorder, and whether a policy accepts that.

Any layer can certify whatever it likes beneath it, so the chain's length is fixed, and each is examined.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from cryptography import x509

from grt_trust.attestation.certificate_checks import has_role, is_current
from grt_trust.attestation.endorsement_files import endorses
from grt_trust.attestation.policy import ENDORSED, Policy, version_key
from grt_trust.attestation.roots import Roots, is_development
from grt_trust.boot import dice, endorsement
from grt_trust.boot.certificates import UNUSABLE, Role, is_issued_by, subject_id
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import CodeHashes, Party
from grt_trust.errors import Refused

_ENROL = "if you trust it, run `grt trust export` there, and give the result to `grt trust add` here"
_OTHER_ROLE = "if you have, see in `grt trust list` for which role"
_SEE_POLICY = "see `grt trust list` on the side that refused"


class Claims(NamedTuple):
    id: str
    authority: str
    development: bool
    measurement: str
    endorsed: bool
    mode: dice.BootMode
    configuration: Configuration
    keys: tuple[str, ...]  # the ids of all in the chain, from the leaf's to the authority's


def party_of(role: Role) -> Party:
    return "device" if role in (Role.DEVICE_TLS, Role.DEVICE_REPORTS) else "recorder"


def examine(chain: Sequence[x509.Certificate], role: Role, roots: Roots) -> Claims:
    """`chain` runs from a leaf that must have `role` to just below a root."""
    party = party_of(role)
    roles = (role, Role.LAYER, Role.LAYER, Role.DEVICE if party == "device" else Role.RECORDER)
    if len(chain) != len(roles):
        raise Refused(f"its chain has {len(chain)} certificates, and a measured boot gives {len(roles)}")
    issuers = [root for root in roots if has_role(root, Role.AUTHORITY) and is_issued_by(chain[-1], root)]
    if not issuers:
        raise Refused(f"its certificate comes from an unknown authority; {_ENROL}; {_OTHER_ROLE}")
    root = max(issuers, key=is_current)
    if not all(map(is_issued_by, chain, chain[1:])):
        raise Refused("a certificate in its chain is not signed by the next")
    if not all(map(has_role, chain, roles)):
        raise Refused("a certificate in its chain is for another purpose")
    if not all(map(is_current, (*chain, root))):
        raise Refused("a certificate in its chain has expired or is not valid yet; check the clock")
    try:
        main, boot = (dice.parse(_extension(layer, dice.OID)) for layer in chain[1:3])
        configuration = msgspec.json.decode(main.config, type=Configuration)
        keys = tuple(map(subject_id, (*chain, root)))
    except (RecursionError, *UNUSABLE):
        raise Refused("a layer's measurement is missing or unreadable") from None
    measurement = CodeHashes(party, boot.code, main.code).measurement
    endorsed = endorses(_extension(chain[0], endorsement.OID), measurement, root)
    mode = main.mode if boot.mode is dice.BootMode.NORMAL else boot.mode
    return Claims(keys[-2], keys[-1], is_development(root), measurement, endorsed, mode, configuration, keys)


def appraise(chain: Sequence[x509.Certificate], role: Role, policy: Policy) -> Claims:
    """A refusal's words continue a sentence such as "the recorder is not trusted: "."""
    peers = policy.peers(party_of(role))
    claims = examine(chain, role, peers.roots)
    measurement, version = claims.measurement, claims.configuration.version
    for key in claims.keys:
        if key in policy.denied_ids:
            raise Refused(f"its {'id' if key == claims.id else 'key'} {key} is revoked; {_SEE_POLICY}")
    if measurement in policy.denied_measurements:
        raise Refused(f"its code, {measurement}, is revoked; upgrade grt there")
    if claims.mode is not dice.BootMode.NORMAL:
        raise Refused(f"it booted in {claims.mode.name.lower()} mode; start it without GRT_TEE_DEBUG")
    if measurement not in peers.measurements:
        if ENDORSED not in peers.measurements:
            raise Refused(f"its code, {measurement}, is not among the accepted measurements; {_SEE_POLICY}")
        if not claims.endorsed:
            raise Refused(
                f"its code, {measurement}, has no update certificate; run `grt trust endorse` on its "
                "authority's machine, and give the result to `grt trust add` where that code runs"
                + (", then restart `grt serve`" if party_of(role) == "recorder" else "")
            )
    if version_key(version) < version_key(peers.minimum_version):
        raise Refused(
            f"its version {version} is below the minimum, {peers.minimum_version}; upgrade grt there"
        )
    return claims


def _extension(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> bytes:
    return next((each.value.public_bytes() for each in certificate.extensions if each.oid == oid), b"")
