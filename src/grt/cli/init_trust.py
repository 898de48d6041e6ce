"""Implements `grt init`, which gives a home its identity, and `grt trust`, which says whom it trusts.

Each public function is one command, and its docstring is the help text. Cryptography is imported inside them,
so that other commands start quickly. The commands that need an authority's key are in `grt.cli.authority`.
"""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from typer import Argument, Option

from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.cli import options
from grt.cli.output import check_output, emit, report
from grt.cli.trust_display import describe_authority, describe_list, describe_trust, warn_unless_endorsed
from grt.errors import InputError
from grt.files import read_file, whole_file
from grt.home.folder import Home
from grt_trust import identity_store
from grt_trust.boot import identity_files
from grt_trust.os.text import decode_text

_SKU_HELP = f"The device's GPU: {', '.join(SKUS)}. [default: {DEFAULT_SKU}]"
_MAX_CERTIFICATE_SIZE = 64 << 10


class _PolicySection(StrEnum):
    DEVICES = "devices"
    RECORDERS = "recorders"


class _Format(msgspec.Struct):
    format: Literal["grt enrolment", "grt revocations", "grt update certificate"]


def init(
    sku: Annotated[str | None, Option("--sku", metavar="SKU", help=_SKU_HELP)] = None,
    production: Annotated[
        bool, Option("--production", help="Make an authority that endorses updates only when asked.")
    ] = False,
    authority: Annotated[
        Path | None, Option(metavar="HOME", help="Have this home's authority certify it, and make none.")
    ] = None,
    recorder: Annotated[
        bool,
        Option("--recorder", help="With --request or --authority: a recorder too, and not only a device."),
    ] = False,
    request: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Make no authority, and write a request for `grt trust certify`. It also renews.",
        ),
    ] = None,
    endorsed_only: Annotated[
        bool, Option("--endorsed-only", help="From now on, boot only endorsed code. This cannot be undone.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Provision a device in $GRT_HOME, with its own authority or by request. Never overwrites an identity."""
    from grt_trust.attestation.roots import is_development, own_root

    if sum(map(bool, (production, authority, request))) > 1:
        raise InputError(
            "--production makes a new authority, and --authority and --request use another; choose one"
        )
    if authority and not identity_store.is_provisioned(authority):
        raise InputError(
            f"--authority takes the folder of the authority's home, but {authority} is not a home"
        )
    home = Home.locate()
    if endorsed_only:
        _require_production(home, production, authority, bool(request))
    if request:
        check_output(request)
        if (home.folder / identity_store.AUTHORITY_KEY).exists():
            raise InputError(
                f"{home.folder} has an authority of its own, as any other first command gives it; "
                "set GRT_HOME to a new folder"
            )
        created = home.prepare_request(sku, recorder)
    else:
        # A recorder's key signs for every device of its authority, so an ordinary device must not hold one.
        created = home.ensure(sku, production, authority, recorder or not authority)
    with home.reporting():
        root = None if identity_store.awaits_certificate(home.folder) else own_root(home.folder)
        if root and ((production and is_development(root)) or (authority and root != own_root(authority))):
            raise InputError(f"{home.folder} already has another authority; set GRT_HOME to a new folder")
        if recorder and not identity_store.has_recorder(home.folder):
            raise InputError(
                f"{home.folder} already holds a device with no recorder; set GRT_HOME to a new folder"
            )
        ids = _write_request(home, request) if request else {}
        if endorsed_only:
            identity_store.blow_endorsed_only_fuse(home.folder)
        sku = identity_store.read_sku(home.folder)
        endorsed_only = (home.folder / identity_files.ENDORSED_ONLY).exists()
    lines = [
        f"provisioned a {sku} device in {home.folder}"
        if created
        else f"a {sku} device is already in {home.folder}"
    ]
    lines += ["it boots only endorsed code"] if endorsed_only else []
    lines += [f"{request} asks to certify the {party} {each}" for party, each in ids.items()]
    facts = {"home": str(home.folder), "sku": sku, "created": created, "endorsed_only": endorsed_only}
    report(as_json, facts | {"development": bool(root and is_development(root))} | ids, "\n".join(lines))


def _require_production(home: Home, production: bool, authority: Path | None, requests: bool) -> None:
    """Refuses the fuse, before anything is made, to a home whose authority endorses any code."""
    from grt_trust.attestation.roots import is_development, own_root

    with home.reporting():
        has_root = identity_store.is_provisioned(home.folder) and not identity_store.awaits_certificate(
            home.folder
        )
        known = home.folder if has_root else authority
        if is_development(own_root(known)) if known else not (production or requests):
            raise InputError(
                "--endorsed-only means nothing under a development authority, which endorses any code; "
                "use a new home with --request, and an authority made with --production"
            )


def _write_request(home: Home, path: Path) -> dict[str, str]:
    """Returns the ids for which it asks."""
    from cryptography.hazmat.primitives.serialization import Encoding

    from grt_trust.attestation.enrolment import requested_key, requests_of
    from grt_trust.boot.keys import key_id

    requests = requests_of(home.folder)
    with whole_file(path) as file:
        file.writelines(each.public_bytes(Encoding.PEM) for each in requests.values())
    return {party: key_id(requested_key(each)) for party, each in requests.items()}


def export() -> None:
    """Print this home's root certificate."""
    from cryptography.hazmat.primitives.serialization import Encoding

    from grt_trust.attestation.roots import own_root

    home = Home.locate()
    home.ensure()
    with home.reporting():
        emit(own_root(home.folder).public_bytes(Encoding.PEM).decode().rstrip())


def add(
    file: Annotated[
        Path, Argument(help="What `grt trust` wrote with export, certify, endorse or revocations.")
    ],
    only: Annotated[
        _PolicySection | None, Option(help="Trust only its devices, or only its recorders.")
    ] = None,
    authority: Annotated[
        str | None,
        Option(metavar="ID", help="Take an answer to this home's request only from this authority."),
    ] = None,
) -> None:
    """Trust another authority, or install a certificate, an update certificate or a list of revocations."""
    from grt.home import policy_editor
    from grt_trust.jobs.documents import MAX_SIZE

    home = Home.locate()
    data = read_file(file, MAX_SIZE, "certificate")
    kind = _format_of(data)
    if only and kind:
        raise InputError("--only is for a root certificate, and this file is not one; leave it out")
    if authority is not None and kind != "grt enrolment":
        raise InputError(
            "--authority is for an answer of `grt trust certify`, and this file is not one; leave it out"
        )
    if kind == "grt enrolment":
        _add_enrolment(home, data, authority)
    elif kind == "grt revocations":
        _add_revocations(home, data)
    elif kind:
        _add_endorsement(home, data)
    else:
        sections = [only.value] if only else policy_editor.SECTIONS
        root = policy_editor.add_root(home, data, sections)
        whom = f"the {only.value}, and only those," if only else "the devices and recorders"
        emit(f"trusting {whom} of {describe_authority(root)}, in {home.folder / identity_store.POLICY}")


def _format_of(data: bytes) -> str | None:
    """Returns the kind of a JSON file, or None for any other file."""
    try:
        text = decode_text(data)
        if "CERTIFICATE REQUEST-----" in text:
            raise InputError("this is a request; give it to `grt trust certify` on the authority's machine")
        if '"format"' in text and not text.lstrip().startswith("{"):
            raise InputError("the file has other text before its JSON; keep only what is between the braces")
        return msgspec.json.decode(text, type=_Format).format if text.lstrip().startswith("{") else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not a file that `grt trust` wrote ({error}); get a fresh copy") from None


def _add_enrolment(home: Home, data: bytes, authority: str | None) -> None:
    from grt_trust.attestation import enrolment
    from grt_trust.attestation.policy import ID
    from grt_trust.jobs import documents

    if authority is not None and not re.fullmatch(ID, authority.strip()):
        raise InputError(f"{authority[:80]!a} is not an id of 40 hex digits; `grt trust certify` prints it")
    with home.reporting():
        answer = documents.decode(data, enrolment.Enrolment)
        root = enrolment.install(home.folder, answer, (authority or "").strip().lower())
    emit(f"{describe_authority(root)} has certified this {' and '.join(answer.certificates)}")
    warn_unless_endorsed(home, answer.certificates, "peers will refuse it")


def _add_revocations(home: Home, data: bytes) -> None:
    from grt.home import revocation_lists

    if not identity_store.is_provisioned(home.folder):
        raise InputError(f"{home.folder} is not a home, so nothing was installed; check GRT_HOME")
    listed, is_new = revocation_lists.install(home, data)
    emit(f"{'installed' if is_new else 'already installed:'} {describe_list(listed)}")


def _add_endorsement(home: Home, data: bytes) -> None:
    from grt_trust.attestation.authority import install_endorsement
    from grt_trust.attestation.endorsement_files import parse_endorsement

    try:
        endorsement = parse_endorsement(data)
    except ValueError as error:
        raise InputError(f"not a usable update certificate: {error}; run `grt trust endorse`") from None
    home.ensure()
    with home.reporting(), identity_store.locked(home.folder):
        installed = install_endorsement(home.folder, endorsement)
    for measurement in endorsement.measurements:
        done = "installed the" if measurement in installed else "kept a later"
        emit(f"{done} endorsement of {measurement}")


def list_(as_json: options.Json = False) -> None:
    """Show whom this home trusts and denies, and when its own certificates and endorsements expire."""
    home = Home.locate()
    home.ensure()
    with home.reporting():
        report(as_json, *describe_trust(home.folder))


def revoke(
    what: Annotated[
        str,
        Argument(metavar="ID", help="An id of a device, recorder or authority; a measurement; a root file."),
    ],
    key: Annotated[bool, Option("--key", help="Deny it as a key, even if its root is added.")] = False,
    all_builds: Annotated[
        bool, Option("--all-builds", help="With a measurement: also all other code of its generation.")
    ] = False,
) -> None:
    """Stop trusting a device, a recorder, an authority or some code. A running recorder follows at once."""
    from grt.home import policy_editor
    from grt_trust.attestation.authority import other_builds
    from grt_trust.attestation.endorsement_files import installed_endorsement
    from grt_trust.attestation.policy import load_policy
    from grt_trust.attestation.roots import own_root, parse_root
    from grt_trust.boot.certificates import subject_id

    if not re.fullmatch(r"\s*[0-9a-fA-F]+\s*", what) and ("." in what or "/" in what):
        try:
            what = subject_id(parse_root(read_file(what, _MAX_CERTIFICATE_SIZE, "certificate")))
        except ValueError as error:
            raise InputError(f"not a root certificate: {error}; give an id from `grt trust list`") from None
    home = Home.locate()
    what = what.strip().lower()
    with home.reporting():
        if not identity_store.is_provisioned(home.folder):  # revoking in a new home would protect nobody
            raise InputError(f"{home.folder} is not a home, so nothing was revoked; check GRT_HOME")
        if what == subject_id(own_root(home.folder)) and not key:
            raise InputError("that is this home's own authority; revoke it on the others, or here with --key")
        if all_builds and not installed_endorsement(home.folder, what, own_root(home.folder)):
            raise InputError(
                "--all-builds needs a measurement that this home has an endorsement of; see `grt trust list`"
            )
        others = other_builds(home.folder, what)
    for each in (what, *others) if all_builds else (what,):
        kind = policy_editor.revoke(home, each, key)
        emit(f"revoked the {kind} {each}, in {home.folder / identity_store.POLICY}")
    with home.reporting():
        if still_trusted := set(others) - load_policy(home.folder).denied_measurements:
            emit(
                f"other builds of its generation, such as for another engine, are still trusted and "
                f"open the same data ({len(still_trusted)} of them); "
                "to revoke the whole release, give --all-builds"
            )
    if kind != "authority" and (home.folder / identity_store.AUTHORITY_KEY).exists():
        emit("to tell other homes, sign a new list with `grt trust revocations`")
