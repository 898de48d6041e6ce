"""Implements `grt attest`, which prints a signed report of what this device's TEE runs, or verifies one."""

import json
import secrets
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from grt.cli import options
from grt.cli.output import emit, report
from grt.errors import InputError
from grt.files import read_file, whole_file
from grt.home.folder import Home
from grt.tee.platforms import DEFAULT_PLATFORM, require_process


def attest(
    nonce: Annotated[
        str | None, Option(metavar="TEXT", help="The verifier's fresh challenge. [default: a random one]")
    ] = None,
    verify: Annotated[
        Path | None, Option(metavar="REPORT", help="Check this report or token against this home's policy.")
    ] = None,
    form: Annotated[
        Literal["grt", "eat"],
        Option("--format", help="eat is an Entity Attestation Token (RFC 9711), as a JWT."),
    ] = "grt",
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="[default: stdout]")] = None,
    engine: options.Engine = None,
    platform: options.Platform = DEFAULT_PLATFORM,
    as_json: options.Json = False,
) -> None:
    """Print a fresh report of what this device's TEE runs, or verify one."""
    from grt.tee import attestation_report
    from grt.tee.client import Tee

    require_process(platform, "attest")
    home = Home.locate()
    if verify:
        if nonce is None:
            raise InputError(
                "only the nonce that you chose shows that a report is fresh; give it with --nonce"
            )
        if output:
            raise InputError("verifying writes no file; leave out --output")
        facts = attestation_report.verify(
            home, read_file(verify, attestation_report.MAX_REPORT_SIZE, "report"), nonce
        )
        shown = facts | {"confinement": ", ".join(facts["confinement"]) or "none"}
        parts = (f"{part['digest']} {part['name']} {part['version']}".rstrip() for part in facts["parts"])
        shown["parts"] = f"\n{'':<13}".join(parts) or "none listed"
        lines = (f"{key:<12} {value}" for key, value in shown.items())
        report(as_json, {"verified": True} | facts, "\n".join(("the report is fresh and trusted", *lines)))
        return
    make = attestation_report.make_token if form == "eat" else attestation_report.make_report
    with Tee(home, engine) as tee:
        facts = make(home, tee, secrets.token_hex(16) if nonce is None else nonce)
    as_object = json.dumps(facts, indent=2)
    text = facts.get("token", as_object)
    if output:
        with whole_file(output) as file:
            file.write(text.encode() if form == "eat" else f"{text}\n".encode())  # JOSE has no line ends.
    if as_json or not output:
        emit(as_object if as_json else text)
