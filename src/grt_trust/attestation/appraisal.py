"""Works out what a chain of certificates proves about a device or a recorder, and applies a policy to that.

TLS handshakes, recordings and attestation reports are all judged here. A chain has four certificates: a leaf,
the main layer, the boot layer and the machine. Any layer can certify whatever it likes beneath it, so that
length is fixed, and every certificate is examined.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from cryptography import x509

from grt_trust.attestation.certificate_checks import has_role, is_current
from grt_trust.attestation.certificate_form import has_form, parse_layer
from grt_trust.attestation.endorsement_files import endorses
from grt_trust.attestation.policy import ENDORSED, Policy, version_key
from grt_trust.attestation.roots import Roots, is_development
from grt_trust.boot import dice, endorsement
from grt_trust.boot.certificates import UNUSABLE, Role, is_issued_by, subject_id
from grt_trust.boot.measured_boot import Configuration
from grt_trust.boot.measurement import CodeHashes, Party
from grt_trust.errors import Refused

_ENROL = "if you trust it, run `grt trust export` there, and give the result to `grt trust add` here"
_OTHER_ROLE = "if you already have, check in `grt trust list` for which role it is trusted"
_SEE_POLICY = "see `grt trust list` on the side that refused"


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


def party_of(role: Role) -> Party:
    """Returns which kind of machine holds a leaf certificate with this role."""
    return "device" if role in (Role.DEVICE_TLS, Role.DEVICE_REPORTS) else "recorder"


def examine(chain: Sequence[x509.Certificate], role: Role, roots: Roots) -> Claims:
    """Verifies a chain against `roots` and returns its claims, without a policy. Raises Refused.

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
    if not all(map(is_current, (*chain, root))):
        raise Refused("a certificate in its chain has expired or is not valid yet; check the clock")
    try:
        main = parse_layer(_extension(chain[1], dice.OID))
        boot = parse_layer(_extension(chain[2], dice.OID))
        configuration = msgspec.json.decode(main.config, type=Configuration)
        if party == "recorder" and main.config != msgspec.json.encode(Configuration(configuration.version)):
            raise ValueError("a recorder states only its version")
        keys = tuple(map(subject_id, (*chain, root)))
    except (RecursionError, *UNUSABLE):
        raise Refused("a layer's measurement is missing or unreadable") from None
    measurement = CodeHashes(party, boot.code, main.code).measurement
    endorsed = endorses(_extension(chain[0], endorsement.OID), measurement, root)
    mode = main.mode if boot.mode is dice.BootMode.NORMAL else boot.mode
    machine, authority = keys[-2:]
    return Claims(machine, authority, is_development(root), measurement, endorsed, mode, configuration, keys)


def appraise(chain: Sequence[x509.Certificate], role: Role, policy: Policy) -> Claims:
    """Verifies a chain, and returns its claims if the policy accepts them.

    Otherwise it raises Refused, with a message that continues a sentence such as "the recorder is not
    trusted: ".
    """
    peers = policy.peers(party_of(role))
    claims = examine(chain, role, peers.roots)
    measurement = claims.measurement
    version = claims.configuration.version
    for key in claims.keys:
        if key in policy.denied_ids:
            raise Refused(f"its {'id' if key == claims.id else 'key'} {key} is revoked; {_SEE_POLICY}")
    if peers.only and claims.id not in peers.only:
        raise Refused(f"its id, {claims.id}, is not among those that the model's owner has named")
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
    """Returns the value of the extension, or no bytes if the certificate lacks it."""
    for extension in certificate.extensions:
        if extension.oid == oid:
            return bytes(extension.value.public_bytes())
    return b""
