"""Implements `grt init`, which gives a home its identity, and `grt trust`, which says whom it trusts.

Each public function is one command, and its docstring is the help text. Cryptography is imported inside them,
so that other commands start quickly.
"""

import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpuspec.skus import DEFAULT_SKU, SKUS
from grt.cli import options
from grt.cli.output import emit, report
from grt.errors import InputError
from grt.files import read_file, whole_file
from grt.home.folder import Home
from grt_trust import identity_store

if TYPE_CHECKING:
    from cryptography.x509 import Certificate

_SKU_HELP = f"The device's GPU: {', '.join(SKUS)}. [default: {DEFAULT_SKU}]"
_MAX_CERTIFICATE_SIZE = 64 << 10


class _PolicySection(StrEnum):
    DEVICES = "devices"
    RECORDERS = "recorders"


def init(
    sku: Annotated[str | None, Option("--sku", metavar="SKU", help=_SKU_HELP)] = None,
    production: Annotated[
        bool, Option("--production", help="Make an authority that endorses updates only when asked.")
    ] = False,
    authority: Annotated[
        Path | None, Option(metavar="HOME", help="Have this home's authority certify it, and make none.")
    ] = None,
    recorder: Annotated[
        bool, Option("--recorder", help="With --authority: certify a recorder too, and not only a device.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Provision an authority, a recorder and a device in $GRT_HOME. Never overwrites an identity."""
    from grt_trust.attestation.roots import is_development, own_root

    if production and authority:
        raise InputError("--production makes a new authority, and --authority uses another; choose one")
    if authority and not identity_store.is_provisioned(authority):
        raise InputError(
            f"--authority takes the folder of the authority's home, but {authority} is not a home"
        )
    home = Home.locate()
    # A recorder's key signs for every device of its authority, so an ordinary device must not hold one.
    created = home.ensure(sku, production, authority, recorder or not authority)
    with home.reporting():
        root = own_root(home.folder)
        if (production and is_development(root)) or (authority and root != own_root(authority)):
            raise InputError(f"{home.folder} already has another authority; set GRT_HOME to a new folder")
    if recorder and not identity_store.has_recorder(home.folder):
        raise InputError(
            f"{home.folder} already holds a device with no recorder; set GRT_HOME to a new folder"
        )
    text = f"provisioned a {home.sku} device in" if created else f"a {home.sku} device is already in"
    facts = {"home": str(home.folder), "sku": home.sku, "created": created}
    report(as_json, facts | {"development": is_development(root)}, f"{text} {home.folder}")


def export() -> None:
    """Print this home's root certificate."""
    from cryptography.hazmat.primitives.serialization import Encoding

    from grt_trust.attestation.roots import own_root

    home = Home.locate()
    home.ensure()
    with home.reporting():
        emit(own_root(home.folder).public_bytes(Encoding.PEM).decode().rstrip())


def add(
    file: Annotated[Path, Argument(help="What `grt trust export` or `grt trust endorse` printed.")],
    only: Annotated[
        _PolicySection | None, Option(help="Trust only its devices, or only its recorders.")
    ] = None,
) -> None:
    """Trust another authority, or install an update certificate. Trusting both ways enrols a device."""
    from grt.home import policy_editor
    from grt_trust.attestation.authority import install_endorsement
    from grt_trust.attestation.endorsement_files import parse_endorsement

    home = Home.locate()
    data = read_file(file, _MAX_CERTIFICATE_SIZE, "certificate")
    is_json = b"{" in data[:8]  # a byte-order mark may come first
    if not is_json:
        sections = [only.value] if only else policy_editor.SECTIONS
        root = policy_editor.add_root(home, data, sections)
        whom = f"the {only.value}, and only those," if only else "the devices and recorders"
        emit(f"trusting {whom} of {_describe_authority(root)}, in {home.folder / identity_store.POLICY}")
        return
    if only:
        raise InputError("--only is for a root certificate, and this file is not one; leave it out")
    try:
        endorsement = parse_endorsement(data)
    except ValueError as error:
        raise InputError(f"not a usable update certificate: {error}; run `grt trust endorse`") from None
    home.ensure()
    with home.reporting():
        install_endorsement(home.folder, endorsement)
    for measurement in endorsement.measurements:
        emit(f"installed the endorsement of {measurement}")


def list_(as_json: options.Json = False) -> None:
    """Show whom this home trusts, and whom it denies."""
    from grt_trust.attestation.policy import load_policy
    from grt_trust.attestation.roots import own_root

    home = Home.locate()
    home.ensure()
    with home.reporting():
        policy = load_policy(home.folder)
        own = own_root(home.folder)
    path = home.folder / identity_store.POLICY
    lines = [f"{path}, revision {policy.revision}"]
    for name, peers in (("devices", policy.devices), ("recorders", policy.recorders)):
        lines.append(f"{name}, from version {peers.minimum_version}:")
        for root in peers.roots:
            lines.append(f"  under {_describe_authority(root)}{' (this home)' if root == own else ''}")
        lines += [f"  with code: {measurement}" for measurement in sorted(peers.measurements)]
        if not (peers.roots and peers.measurements):
            lines.append("  none is accepted")
    denied = [*sorted(policy.denied_ids), *sorted(policy.denied_measurements)]
    lines += ["denied:", *(f"  {entry}" for entry in denied or ["nothing"])]
    report(as_json, {"file": str(path), "policy": policy.digest, **policy.summary()}, "\n".join(lines))


def revoke(
    what: Annotated[
        str,
        Argument(metavar="ID", help="An id of a device, recorder or authority; a measurement; a root file."),
    ],
    key: Annotated[bool, Option("--key", help="Deny it as a key, even if its root is added.")] = False,
) -> None:
    """Stop trusting a device, a recorder, an authority or some code. A running recorder follows at once."""
    from grt.home import policy_editor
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
    kind = policy_editor.revoke(home, what, key)
    emit(f"revoked the {kind} {what}, in {home.folder / identity_store.POLICY}")


def endorse(
    measurements: Annotated[
        list[str] | None, Argument(metavar="[MEASUREMENT]...", help="[default: the grt installed here]")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: stdout]")] = None,
    kernel_source: Annotated[
        Path | None, Option(metavar="DIR", help="Also the recorder installed here, serving this Linux tree.")
    ] = None,
    driver_plugin: Annotated[
        list[Path] | None,
        Option(metavar="DIR...", help="Also the recorder installed here, serving exactly these plug-ins."),
    ] = None,
) -> None:
    """On the authority's machine: sign an update certificate, for `grt trust add` on its other homes."""
    from grt import engine_build
    from grt_trust.attestation import authority
    from grt_trust.attestation.policy import MEASUREMENT
    from grt_trust.boot.endorsement import MAX_MEASUREMENTS

    for text in measurements or ():
        if not re.fullmatch(MEASUREMENT, text):
            raise InputError(f"{text[:80]!a} is not 64 hex digits; `grt attest` shows a TEE's measurement")
    plugins = driver_plugin or []
    recorder = [_measure_recorder(kernel_source, plugins)] if kernel_source or plugins else []
    if len(measurements or ()) + len(recorder) > MAX_MEASUREMENTS:
        raise InputError(f"a certificate holds up to {MAX_MEASUREMENTS} measurements; make several")
    home = Home.locate()
    with home.reporting():
        signer = authority.load_authority(home.folder)
        chosen = tuple(
            map(str.lower, measurements or authority.installed_measurements(engine_build.measurements()))
        )
        endorsement = authority.sign_endorsement(signer, tuple(dict.fromkeys((*chosen, *recorder))))
        authority.install_endorsement(home.folder, endorsement)
    if output:
        with whole_file(output) as file:
            file.write(endorsement.encode() + b"\n")
    else:
        emit(endorsement.encode().decode())


def _measure_recorder(kernel_source: Path | None, plugins: list[Path]) -> str:
    """Returns the measurement of the installed recorder when it serves this Linux tree and these plug-ins."""
    from cloud_recorder.driver_table import find_sources, outside_digest
    from gpustack.toolchain import ToolchainError
    from grt_trust.boot.measurement import measure

    try:
        sources = find_sources(kernel_source, plugins)
    except ToolchainError as error:
        raise InputError(str(error)) from None
    return measure("recorder", outside_digest(sources.values())).measurement


def _describe_authority(root: "Certificate") -> str:
    from grt_trust.attestation.roots import is_development
    from grt_trust.boot.certificates import subject_id

    kind = "development authority" if is_development(root) else "authority"
    return f"the {kind} {subject_id(root)}"
