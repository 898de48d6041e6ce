"""Implements `grt measure`, which works out what a TEE and a recorder will attest."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Argument, Option

from grt.cli import options
from grt.cli.output import emit, report
from grt.errors import InputError, TrustError
from grt.files import read_file
from grt_trust.boot.measurement import Part
from grt_trust.os.text import decode_text

if TYPE_CHECKING:
    from grt.measuring.expected import Expected

_Word = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{0,64}\Z")]


class _StatedPart(msgspec.Struct):
    name: _Word
    version: _Word
    digest: _Word


class _Stated(msgspec.Struct):
    """What a report says of its code. `grt attest --verify` checks that against the evidence."""

    measurement: _Word
    engine: _Word
    parts: list[_StatedPart] = []


def measure(
    wheels: Annotated[
        list[Path] | None,
        Argument(
            metavar="[WHEEL...]", help="grt's wheel, and any of its libraries'. [default: the installed grt]"
        ),
    ] = None,
    python: Annotated[
        str | None,
        Option(metavar="FILE", help="Run this Python for the parts that no wheel holds. [default: this one]"),
    ] = None,
    instruction_set: Annotated[
        list[str] | None,
        Option(
            metavar="NAME...",
            help="Build the cpu engine for these, such as avx2. [default: this processor's]",
        ),
    ] = None,
    engine_library: Annotated[
        list[Path] | None, Option(metavar="FILE...", help="The cpu engine's library, as a device built it.")
    ] = None,
    compare: Annotated[
        Path | None,
        Option(metavar="REPORT", help="Name the parts in which a report of `grt attest` differs."),
    ] = None,
    quiet: Annotated[
        bool, Option("--quiet", "-q", help="Print only the measurements, for `grt trust endorse`.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Work out the measurements of a TEE and a recorder, from wheels or as installed.

    A wheel is only read, and the cpu engine's kernels in it are compiled. Nothing of it is run.
    """
    from grt.measuring.expected import work_out

    if quiet and as_json:
        raise InputError("--quiet and --json ask for different output; leave one out")
    stated = _read_report(compare) if compare else None
    results, notes = work_out(wheels or [], python, engine_library or [], instruction_set or [])
    if stated:
        results = [_matching(stated, results, notes)]
    if quiet:
        emit("\n".join(dict.fromkeys(result.code.measurement for result in results)))
        for note in notes:
            print(f"grt: {note}", file=sys.stderr)
        return
    lines = [line for result in results for line in _lines(result)]
    verdict = (
        ["the report states this measurement; `grt attest --verify` checks its evidence"] if stated else []
    )
    facts = {"measurements": list(map(_facts, results)), "notes": notes}
    report(as_json, facts, "\n".join((*lines, *notes, *verdict)).rstrip())


def _read_report(path: Path) -> _Stated:
    from grt.tee.attestation_report import MAX_REPORT_SIZE

    try:
        return msgspec.json.decode(decode_text(read_file(path, MAX_REPORT_SIZE, "report")), type=_Stated)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"this is not a report in JSON ({error}); make one with `grt attest --json`"
        ) from None


def _matching(stated: _Stated, results: list["Expected"], notes: list[str]) -> "Expected":
    """Returns the result that the report states, or raises an error that names the parts that differ."""
    candidates = [result for result in results if result.engine and result.engine == stated.engine]
    if not candidates:
        raise InputError(
            "; ".join((f"no TEE with the report's engine, {stated.engine!r}, was measured", *notes))
        )
    for result in candidates:
        if result.code.measurement == stated.measurement:
            return result
    if not stated.parts:
        raise TrustError("the report has another measurement, and lists no parts; upgrade grt there")
    parts = [Part(part.name, part.version, part.digest) for part in stated.parts]
    differences = min((result.differences(parts) for result in candidates), key=len)
    if not differences:
        raise TrustError("the report was altered: its parts do not give its measurement; get a fresh one")
    raise TrustError(f"the report has another measurement, and differs in {'; '.join(differences)}")


def _facts(result: "Expected") -> dict[str, Any]:
    return {
        "party": result.code.party,
        "engine": result.engine or None,
        "measurement": result.code.measurement,
        "parts": [
            part._asdict() | {"origin": result.origins[part.name]} for part in result.code.proved_parts
        ],
    }


def _lines(result: "Expected") -> list[str]:
    parts = (
        f"  {part.name:<18} {part.version:<9} {part.digest[:16]}  {result.origins[part.name]}"
        for part in result.code.proved_parts
    )
    return [f"{result.code.measurement}  {result.title}", *parts, ""]
