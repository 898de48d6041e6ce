"""Reads a home's `policy.toml`, which says which devices and recorders the home trusts.

No unknown key is allowed, and the file ends with keys that are required, so neither a misspelling nor a
truncated file weakens a policy. The home remembers the highest revision that it has seen, and refuses an
older file. `appraisal` applies the policy, and `grt.home.policy_editor` changes it.
"""

import contextlib
import hashlib
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from grt_trust import identity_store
from grt_trust.attestation.requirements import ENGINES, NOTHING_REQUIRED, PLATFORMS, Requirements
from grt_trust.attestation.revocations import Revocations, installed_revocations, open_revocations
from grt_trust.attestation.roots import Roots, parse_root
from grt_trust.boot import identity_files
from grt_trust.boot.certificates import subject_id
from grt_trust.boot.measured_boot import VERSION_PATTERN
from grt_trust.boot.measurement import Party
from grt_trust.errors import Malformed, Refused
from grt_trust.os.confinement import MECHANISMS
from grt_trust.os.text import decode_text

FORMAT = 2
ENDORSED = "endorsed"
ID = r"[0-9a-fA-F]{40}"
MEASUREMENT = r"[0-9a-fA-F]{64}"

_REVISIONS = "hardware/policy-revisions"  # holds an empty file for each revision that the home has seen

TEMPLATE = f"""\
# Whom this home trusts. Edit it here, or with `grt trust add` and `grt trust revoke`.
format = {FORMAT}
revision = 1  # raise it, and older copies of this file are refused from then on

[denied]  # whatever else this file says
devices = []
keys = []  # of authorities, recorders, or anything that they have certified
measurements = []

[this_device]  # Its TEE does not start without these. [devices] takes the same three keys.
# confinement = ["landlock", "seccomp"]
# engines = ["cpu", "numpy"]
# platforms = ["optee"]  # On another it starts, but only records and attests.

[devices]  # that may use this home's recorder, and whose reports verify here
# max_revocation_age_days = 7  # of their authority's list of revocations; [recorders] takes this too
roots = ["{identity_files.OWN_ROOT}"]
minimum_version = "0"
measurements = ["{ENDORSED}"]  # hashes of code; "{ENDORSED}" is any that the device's authority has endorsed

[recorders]  # that this home's device may talk to, and whose recordings it replays
roots = ["{identity_files.OWN_ROOT}"]
minimum_version = "0"
measurements = ["{ENDORSED}"]
"""


class _Section(msgspec.Struct, forbid_unknown_fields=True):
    """A table of the file, which refuses unknown keys."""


class _DeniedSection(_Section):
    devices: list[str]
    keys: list[str]
    measurements: list[str]


class _TeeSection(_Section, kw_only=True):
    confinement: list[str] = []
    engines: list[str] | None = None
    platforms: list[str] | None = None


_Days = Annotated[float, msgspec.Meta(gt=0, le=36_500)]


class _PeersSection(_Section, kw_only=True):
    roots: list[str]
    minimum_version: str
    measurements: list[str]
    max_revocation_age_days: _Days | None = None


class _DevicesSection(_PeersSection, kw_only=True):
    confinement: list[str] = []
    engines: list[str] | None = None
    platforms: list[str] | None = None


class _RecordersSection(_PeersSection, kw_only=True):
    max_revocation_age_days_at_replay: _Days | None = None


class _PolicyFile(_Section):
    format: Annotated[int, msgspec.Meta(ge=1)]
    revision: Annotated[int, msgspec.Meta(ge=0, lt=10**18)]
    denied: _DeniedSection
    devices: _DevicesSection
    recorders: _RecordersSection
    this_device: _TeeSection = msgspec.field(default_factory=_TeeSection)


@dataclass(frozen=True)
class Peers:
    """What a policy requires of devices, or of recorders: an authority, a release and accepted code."""

    roots: Roots
    minimum_version: str = "0"
    measurements: frozenset[str] = frozenset({ENDORSED})
    only: frozenset[str] = frozenset()  # ids; no file sets them, but the release of a hosted model may
    max_revocation_age_days: float | None = None
    max_revocation_age_days_at_replay: float | None = None  # of recorders only
    requirements: Requirements = NOTHING_REQUIRED  # of devices only

    def summary(self) -> dict[str, object]:
        """Leaves out what is not required, so that a policy of format 1 keeps its digest."""
        ages = {
            "max_revocation_age_days": self.max_revocation_age_days,
            "max_revocation_age_days_at_replay": self.max_revocation_age_days_at_replay,
        }
        return {
            "roots": sorted(map(subject_id, self.roots)),
            "minimum_version": self.minimum_version,
            "measurements": sorted(self.measurements),
            **{key: days for key, days in ages.items() if days is not None},
            **self.requirements.summary(),
        }


@dataclass(frozen=True)
class Policy:
    """A parsed policy: whom a home accepts as devices and as recorders, and what it denies in any case."""

    devices: Peers
    recorders: Peers
    denied_ids: frozenset[str] = frozenset()  # one set, so that an id under the wrong key still counts
    denied_measurements: frozenset[str] = frozenset()
    revision: int = 1
    this_device: Requirements = NOTHING_REQUIRED
    revocations: tuple[Revocations, ...] = ()  # at most one list of each authority, and no part of the digest
    known_time: int = 0  # a Unix time that has passed, whatever this machine's clock says; no file sets it

    @property
    def roots(self) -> Roots:
        """Every authority that is trusted in either role."""
        return tuple(dict.fromkeys((*self.recorders.roots, *self.devices.roots)))

    def peers(self, party: Party) -> Peers:
        return self.devices if party == "device" else self.recorders

    def revocations_by(self, authority: str) -> Revocations | None:
        return next((each for each in self.revocations if each.authority == authority), None)

    def with_revocations(self, data: bytes) -> "Policy":
        """Returns the policy with this signed list in place of an older one. Raises Malformed or Refused."""
        listed = open_revocations(data, self.roots)
        if not listed.replaces(held := self.revocations_by(listed.authority)):
            return self
        return replace(self, revocations=(*(each for each in self.revocations if each is not held), listed))

    def with_any_newer(self, lists: Iterable[bytes]) -> "Policy":
        """Does what `with_revocations` does with each list, and passes over those that it refuses."""
        policy = self
        for data in lists:
            with contextlib.suppress(Malformed, Refused):
                policy = policy.with_revocations(data)
        return policy

    def with_lists_of(self, other: "Policy") -> "Policy":
        """Returns the policy with any newer lists that another has of this one's authorities."""
        return self.with_any_newer(each.canonical() for each in other.revocations)

    def summary(self) -> dict[str, object]:
        """Returns the policy as plain data, as `grt trust list --json` prints it."""
        sections: dict[str, object] = {
            "devices": self.devices.summary(),
            "recorders": self.recorders.summary(),
        }
        if own := self.this_device.summary():
            sections["this_device"] = own
        denied = {"ids": sorted(self.denied_ids), "measurements": sorted(self.denied_measurements)}
        return {"revision": self.revision, **sections, "denied": denied}

    @property
    def digest(self) -> str:
        """The SHA-256 of the policy's meaning, which does not depend on the file's layout or comments."""
        return hashlib.sha256(msgspec.json.encode(self.summary(), order="sorted")).hexdigest()


def version_key(version: str) -> tuple[int, ...]:
    """Returns a version like "1.2" as four numbers, for comparing."""
    return (*map(int, version.split(".")), 0, 0, 0)[:4]


def load_policy(folder: Path) -> Policy:
    """Returns the home's policy, with the installed revocations of each authority that it trusts."""
    policy = read_policy_file(folder)
    authorities = {subject_id(root): root for root in policy.roots}
    lists = (installed_revocations(folder, root) for root in authorities.values())
    return replace(policy, revocations=tuple(filter(None, lists)))


def read_policy_file(folder: Path) -> Policy:
    """Reads `policy.toml`, and remembers its revision. Raises Refused if the home has seen a newer one."""
    identity_store.check_version(folder)
    newest = _newest_revision(folder)  # read first, since an editor raises it last
    policy = parse_policy(
        folder, identity_files.read(folder, identity_store.POLICY, identity_store.MAX_POLICY_SIZE)
    )
    if policy.revision < newest:
        raise Refused(
            f"{folder / identity_store.POLICY} is revision {policy.revision}, but this home has seen "
            f"revision {newest}, which may have denied more; "
            "restore that, or check this one and raise its revision"
        )
    if policy.revision > newest:
        remember_revision(folder, policy.revision)
    return policy


def parse_policy(folder: Path, data: bytes) -> Policy:
    """Decodes a policy's text, and loads the roots that it names from the home. Raises Malformed."""
    try:
        table = _parse_toml(decode_text(data))
        written = table.get("format")
        if isinstance(written, int) and written > FORMAT:
            raise ValueError(f"its format {written} is from a later release of grt")
        file = msgspec.convert(table, _PolicyFile)
        denied, at_replay = file.denied, file.recorders.max_revocation_age_days_at_replay
        return Policy(
            replace(
                _load_peers(folder, "devices", file.devices),
                requirements=_requirements("devices", file.devices),
            ),
            replace(
                _load_peers(folder, "recorders", file.recorders), max_revocation_age_days_at_replay=at_replay
            ),
            _validated(denied.devices, ID, "denied.devices", "an id of 40 hex digits")
            | _validated(denied.keys, ID, "denied.keys", "an id of 40 hex digits"),
            _validated(denied.measurements, MEASUREMENT, "denied.measurements", "64 hex digits"),
            file.revision,
            _requirements("this_device", file.this_device),
        )
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("Object contains unknown field", "there is no key")
        cause = cause.replace("Object missing required field", "it lacks the key").replace("- at `$.", "in `")
        raise Malformed(
            f"{folder / identity_store.POLICY} is not a valid policy: {cause[:300]}; correct it"
        ) from None


def _newest_revision(folder: Path) -> int:
    try:
        names = [path.name for path in (folder / _REVISIONS).iterdir()]
    except FileNotFoundError:
        return 0
    except OSError as error:
        raise identity_files.damaged(folder, f"{_REVISIONS} cannot be listed ({error.strerror})") from error
    return max((int(name) for name in names if re.fullmatch(r"[0-9]{1,18}", name)), default=0)


def remember_revision(folder: Path, revision: int) -> None:
    """Stores that the home has seen this revision.

    Each revision gets a file of its own, like a fuse, so racing processes can only raise the newest.
    """
    with contextlib.suppress(OSError):  # a read-only home cannot have been given a newer policy
        (folder / _REVISIONS).mkdir(parents=True, exist_ok=True)
        (folder / _REVISIONS / str(revision)).touch()


def _parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML. An error quotes its line with escapes, since a pasted space or quote can look right."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        if not place:
            raise
        line = text.split("\n")[int(place[1]) - 1]
        raise ValueError(f"{error} in {line[:80]!a}") from None


def _load_peers(folder: Path, section: str, peers: _PeersSection) -> Peers:
    _validated([peers.minimum_version], VERSION_PATTERN, f"{section}.minimum_version", "a version like 1.2.0")
    expected = f'64 hex digits or "{ENDORSED}"'
    measurements = _validated(
        peers.measurements, f"{MEASUREMENT}|{ENDORSED}", f"{section}.measurements", expected
    )
    roots = []
    for name in dict.fromkeys(peers.roots):
        try:
            roots.append(parse_root(identity_files.read(folder, name)))
        except (ValueError, Malformed) as error:
            cause = error if isinstance(error, ValueError) else "no such file can be read in the home"
            raise ValueError(f"{name!a} in `{section}.roots` is not a root certificate: {cause}") from None
    return Peers(
        tuple(roots),
        peers.minimum_version,
        measurements,
        max_revocation_age_days=peers.max_revocation_age_days,
    )


def _requirements(section: str, table: _TeeSection | _DevicesSection) -> Requirements:
    def names(key: str, given: list[str] | None, known: tuple[str, ...]) -> frozenset[str]:
        if given == [] and key != "confinement":
            raise ValueError(
                f"`{section}.{key}` is empty, and would accept nothing (leave it out to accept any)"
            )
        return _validated(
            given or [], f"(?ai){'|'.join(known)}", f"{section}.{key}", f"one of {', '.join(known)}"
        )

    return Requirements(
        names("confinement", table.confinement, MECHANISMS),
        names("engines", table.engines, ENGINES),
        names("platforms", table.platforms, PLATFORMS),
    )


def _validated(values: list[str], pattern: str, key: str, expected: str) -> frozenset[str]:
    """Returns the values in lower case. Raises ValueError for one that does not match the pattern."""
    for value in values:
        if not re.fullmatch(pattern, value):
            raise ValueError(f"{value[:80]!a} in `{key}` is not {expected}")
    return frozenset(value.lower() for value in values)
