"""Describes a home's policy, revocations and own certificates for `grt trust`, for people and as JSON."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.boot import identity_files

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

    from grt_trust.attestation.policy import Peers
    from grt_trust.attestation.requirements import Requirements
    from grt_trust.attestation.revocations import Revocations
    from grt_trust.boot.measurement import Party

_ENDORSEMENTS_SHOWN = 8


def describe_trust(folder: Path) -> tuple[dict[str, Any], str]:
    """Returns what `grt trust list` prints with --json, and without."""
    from grt_trust.attestation.authority import endorsements
    from grt_trust.attestation.policy import load_policy
    from grt_trust.attestation.roots import own_root

    policy, own, path = load_policy(folder), own_root(folder), folder / identity_store.POLICY
    lines = [f"{path}, revision {policy.revision}"]
    for name, peers in (("devices", policy.devices), ("recorders", policy.recorders)):
        lines += [f"{name}, from version {peers.minimum_version}:", *_describe_peers(peers, own)]
    denied = [*sorted(policy.denied_ids), *sorted(policy.denied_measurements)]
    lines += ["denied:", *(f"  {entry}" for entry in denied or ["nothing"])]
    lines += [
        "revoked:",
        *(f"  {each}" for each in [*map(describe_list, policy.revocations)] or ["no list is installed"]),
    ]

    certificates, endorsed_only = _certificates(folder), (folder / identity_files.ENDORSED_ONLY).exists()
    lines += [
        "this home:",
        *(f"  the {party} {each['id']}, {_until(each['expires'])}" for party, each in certificates.items()),
    ]
    lines += ["  boots only endorsed code"] if endorsed_only else []
    lines += _describe_requirements(policy.this_device)
    endorsed = [
        {"measurement": code, "generation": each.generation_of(code), "expires": each.expires}
        for code, each in endorsements(folder).items()
    ]
    lines.append("endorsed code, the latest first (`grt measure` names what is installed):")
    for each in endorsed[:_ENDORSEMENTS_SHOWN]:
        lines.append(f"  {each['measurement']}, generation {each['generation']}, {_until(each['expires'])}")
    if len(endorsed) > _ENDORSEMENTS_SHOWN:
        lines.append(f"  and {len(endorsed) - _ENDORSEMENTS_SHOWN} more, which --json shows")
    fields = ("authority", "number", "issued", "ids", "measurements")
    facts = {
        "file": str(path),
        "policy": policy.digest,
        **policy.summary(),
        "revocations": [{name: getattr(each, name) for name in fields} for each in policy.revocations],
        "certificates": certificates,
        "endorsements": endorsed,
        "endorsed_only": endorsed_only,
    }
    return facts, "\n".join(lines)


def describe_authority(root: Certificate) -> str:
    from grt_trust.attestation.roots import is_development
    from grt_trust.boot.certificates import subject_id

    kind = "development authority" if is_development(root) else "authority"
    return f"the {kind} {subject_id(root)}"


def describe_list(listed: Revocations) -> str:
    counts = f"ids: {len(listed.ids):,}; measurements: {len(listed.measurements):,}"
    return f"list {listed.number} by {listed.authority}, of {listed.date} ({counts})"


def warn_unless_endorsed(
    home: Home, parties: Iterable[Party], consequence: str, engine_name: str | None = None
) -> None:
    """Warns if the home has no endorsement of the installed code, or only one that has expired."""
    from grt import engine_build
    from grt_trust.attestation.endorsement_files import installed_endorsement
    from grt_trust.attestation.roots import own_root
    from grt_trust.boot.measurement import measure

    with home.reporting():
        root, engine = own_root(home.folder), engine_build.choose(engine_name).code()
        code = [measure(party, engine if party == "device" else b"").measurement for party in parties]
        held = {each: installed_endorsement(home.folder, each, root) for each in code}
    missing = [name for name, each in held.items() if not each]
    expired = [name for name, each in held.items() if each and _has_passed(each.expires)]
    if missing or expired:
        state = f"is not endorsed, so {consequence}" if missing else "has an endorsement that has expired"
        print(
            f"warning: the installed grt {state}; on the authority's machine, run `grt trust endorse "
            f"{' '.join(missing + expired)}`, with --generation unless it is the newest release, "
            "and add the result here",
            file=sys.stderr,
        )


def _describe_peers(peers: Peers, own: Certificate) -> list[str]:
    lines = [
        f"  under {describe_authority(root)}{' (this home)' if root == own else ''}" for root in peers.roots
    ]
    lines += [f"  with code: {measurement}" for measurement in sorted(peers.measurements)]
    lines += _describe_requirements(peers.requirements)
    for days, when in (
        (peers.max_revocation_age_days, ""),
        (peers.max_revocation_age_days_at_replay, ", at replay"),
    ):
        lines += [f"  with revocations of at most {days:g} days' age{when}"] if days else []
    return lines if peers.roots and peers.measurements else [*lines, "  none is accepted"]


def _describe_requirements(requirements: Requirements) -> list[str]:
    return [f"  with {key}: {', '.join(names)}" for key, names in requirements.summary().items()]


def _certificates(folder: Path) -> dict[str, dict[str, str | None]]:
    from cryptography import x509

    from grt_trust.attestation.certificate_checks import timestamp
    from grt_trust.boot.certificates import NEVER, UNUSABLE, subject_id

    names = {"device": identity_files.DEVICE_CERTIFICATE}
    names |= {"recorder": identity_files.RECORDER_CERTIFICATE} if identity_store.has_recorder(folder) else {}
    facts = {}
    for party, name in names.items():
        try:
            certificate = x509.load_pem_x509_certificate(identity_files.read(folder, name))
            end = certificate.not_valid_after_utc
            facts[party] = {
                "id": subject_id(certificate),
                "expires": None if end == NEVER else timestamp(end),
            }
        except UNUSABLE as error:
            raise identity_files.damaged(folder, f"{name} holds no certificate") from error
    return facts


def _until(expires: object) -> str:
    if not expires:
        return "with no expiry"
    return f"EXPIRED at {expires}" if _has_passed(str(expires)) else f"until {expires}"


def _has_passed(expires: str | None) -> bool:
    return expires is not None and datetime.fromisoformat(expires) < datetime.now(UTC)
