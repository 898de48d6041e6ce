"""Implements the commands of `grt trust` that need an authority's key: certify, endorse and revocations.

Each public function is one command, and its docstring is the help text. Cryptography is imported inside them,
so that other commands start quickly.
"""

import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.cli.output import check_output, emit, report
from grt.cli.trust_display import describe_list
from grt.errors import InputError, TrustError
from grt.files import read_file, whole_file
from grt.home.folder import Home

_MAX_REQUEST_SIZE = 64 << 10
_MAX_DAYS = 36_500

_Days = Annotated[
    float | None, Option(metavar="N", help="Let it expire after so many days. [default: never]")
]
_Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="For `grt trust add`.")]


def certify(
    request: Annotated[Path, Argument(metavar="FILE", help="What `grt init --request` wrote.")],
    output: _Output,
    recorder: Annotated[
        bool,
        Option("--recorder", help="Grant a request for a recorder, which signs for all of your devices."),
    ] = False,
    days: _Days = None,
    as_json: options.Json = False,
) -> None:
    """On the authority's machine: answer a device's or a recorder's request, or renew its certificate."""
    from grt import engine_build
    from grt_trust.attestation import authority, enrolment
    from grt_trust.attestation.certificate_checks import timestamp
    from grt_trust.attestation.roots import is_development
    from grt_trust.boot.certificates import NEVER, subject_id
    from grt_trust.boot.keys import key_id

    expires, home = _expiry(days), Home.locate()
    check_output(output, request)
    with home.reporting():
        root = authority.load_authority(home.folder).certificate
        keys = enrolment.read_requests(read_file(request, _MAX_REQUEST_SIZE, "request"))
        if "recorder" in keys and not recorder:
            raise TrustError(
                f"the request asks for a recorder, {key_id(keys['recorder'])}, whose key would sign for "
                "all of this authority's devices; if you mean that, give --recorder"
            )
        if recorder and "recorder" not in keys:
            raise InputError(
                "the request is only a device's; make it with `grt init --request FILE --recorder`"
            )
        if is_development(root):
            authority.endorse_what_is_missing(
                home.folder, authority.installed_measurements(engine_build.measurements())
            )
        answer = enrolment.answer(home.folder, keys, expires or NEVER)
    with whole_file(output) as file:
        file.write(answer.encode())
    ids = {party: key_id(key) for party, key in keys.items()}
    until = timestamp(expires) if expires else None
    lines = [
        f"certified the {party} {each}{f', until {until}' if until else ''}" for party, each in ids.items()
    ]
    if is_development(root):
        lines.append("this is a development authority, and a machine keeps its first authority for good")
    lines.append(f"there, run: grt trust add {output.name} --authority {subject_id(root)}")
    facts = {"device": ids.get("device"), "recorder": ids.get("recorder"), "authority": subject_id(root)}
    report(as_json, facts | {"expires": until}, "\n".join(lines))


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
    days: _Days = None,
    generation: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Let it open what this generation has sealed. [default: the next, if new]",
        ),
    ] = None,
) -> None:
    """On the authority's machine: sign or renew an update certificate, for `grt trust add` on its homes."""
    from grt import engine_build
    from grt_trust.attestation import authority
    from grt_trust.attestation.policy import MEASUREMENT
    from grt_trust.boot.endorsement import MAX_MEASUREMENTS
    from grt_trust.boot.generations import LAST_GENERATION

    for text in measurements or ():
        if not re.fullmatch(MEASUREMENT, text):
            raise InputError(f"{text[:80]!a} is not 64 hex digits; `grt attest` shows a TEE's measurement")
    if generation is not None and not 0 <= generation <= LAST_GENERATION:
        raise InputError(f"--generation must be from 0 to {LAST_GENERATION}, not {generation}")
    expires, plugins = _expiry(days), driver_plugin or []
    if output:
        check_output(output)
    recorder = [_measure_recorder(kernel_source, plugins)] if kernel_source or plugins else []
    if len(measurements or ()) + len(recorder) > MAX_MEASUREMENTS:
        raise InputError(f"a certificate holds up to {MAX_MEASUREMENTS} measurements; make several")
    home = Home.locate()
    with home.reporting():
        authority.load_authority(home.folder)
        chosen = tuple(
            map(str.lower, measurements or authority.installed_measurements(engine_build.measurements()))
        )
        like = None if measurements else chosen[0]
        endorsement = authority.endorse(home.folder, (*chosen, *recorder), expires, generation, like)
    if generation is not None and max(endorsement.generations, default=0) > generation:
        print(
            "warning: code that has a later generation keeps it, since none can be lowered", file=sys.stderr
        )
    if output:
        with whole_file(output) as file:
            file.write(endorsement.encode() + b"\n")
        for measurement in endorsement.measurements:
            emit(f"endorsed {measurement}, in generation {endorsement.generation_of(measurement)}")
    else:
        emit(endorsement.encode().decode())


def revocations(output: _Output, as_json: options.Json = False) -> None:
    """On the authority's machine: sign a new, numbered list of all that this home's policy denies."""
    from grt_trust.attestation import authority

    home = Home.locate()
    check_output(output)
    with home.reporting():
        listed, earlier = authority.issue_revocations(home.folder)
    with whole_file(output) as file:
        file.write(listed.encode())
    entries = {*listed.ids, *listed.measurements}
    before = {*earlier.ids, *earlier.measurements} if earlier else set()
    added, dropped = sorted(entries - before), sorted(before - entries)
    lines = [
        f"signed {describe_list(listed)}",
        *(f"  newly revoked: {entry}" for entry in added),
        *(f"  no longer revoked: {entry}" for entry in dropped),
    ]
    facts = {"authority": listed.authority, "number": listed.number, "issued": listed.issued}
    facts |= {"ids": listed.ids, "measurements": listed.measurements, "added": added, "dropped": dropped}
    report(as_json, facts, "\n".join(lines))


def _expiry(days: float | None) -> datetime | None:
    if days is None:
        return None
    if not 0 < days <= _MAX_DAYS:
        raise InputError(
            f"--days must be above 0 and at most {_MAX_DAYS:,}, not {days:g}; leave it out for never"
        )
    return (datetime.now(UTC) + timedelta(days)).replace(microsecond=0)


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
