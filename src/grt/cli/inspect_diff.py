"""The commands `grt inspect`, which describes a recording, and `grt diff`, which compares two.

This module parses the arguments and lays out the reports. `grt.debug.describe` and
`grt.debug.memory_contents` do the work.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from grt.cli import options
from grt.cli.output import report, size_text
from grt.errors import InputError
from grt.home.folder import Home

RecordingFile = Annotated[Path, Argument(help="A recording.")]


def inspect(
    file: RecordingFile,
    actions: Annotated[bool, Option("--actions", help="List every action too.")] = False,
    jobs: Annotated[bool, Option("--jobs", help="Decode every job too.")] = False,
    tables: Annotated[bool, Option("--page-tables", help="List what the page tables map too.")] = False,
    functions: Annotated[bool, Option("--functions", help="Rank the driver's functions too.")] = False,
    trace: Annotated[
        Path | None,
        Option(metavar="FILE", help="From `grt record --trace`: rank them by blocking round trips as well."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Verify a recording and describe it."""
    from grt.debug import describe, memory_contents

    recording, signer, sha256 = describe.read_recording(Home.locate(), file)
    with describe.refusing_oversized():
        facts = describe.summary(recording, signer)
    development = " (development)" if signer.development else ""
    rows = {
        "device": f"{facts['device']} ({facts['sku']})",
        "recorder": f"{signer.id}, under {signer.authority}{development}",
        "stack": f"{facts['stack_measurement']} (driver {facts['driver']})",
        "skeleton": facts["skeleton_hash"],
        "inputs": _tensors(facts["inputs"]),
        "outputs": _tensors(facts["outputs"]),
        "weights": f"{facts['weights']} tensors of {size_text(facts['weight_bytes'])}, not in the recording",
        "jobs": f"{recording.setup.jobs} to set up, and {facts['jobs'] - recording.setup.jobs} "
        f"in {len(facts['layers'])} submissions for each inference",
        "actions": ", ".join(f"{count} {kind}" for kind, count in facts["actions"].items()),
        "memory": f"{size_text(facts['memory_bytes'])} of page tables, commands and shaders",
    }
    if table := facts["size_table"]:
        rows["sizes"] = f"a table of {table['cells']} cells at {table['address']:#x}"
    lines = [f"{title:9} {text}" for title, text in rows.items()]
    with describe.refusing_oversized():
        if actions:
            facts["listing"] = list(describe.listing(recording))
            lines += facts["listing"]
        if jobs or tables:
            decoded = memory_contents.MemoryContents(recording)
        if jobs:
            facts["decoded_jobs"] = list(map(vars, decoded.jobs))
            lines += memory_contents.job_lines(decoded.jobs)
        if tables:
            facts["page_tables"] = decoded.page_tables()
            lines += memory_contents.table_lines(facts["page_tables"])
    if functions or trace:
        ranked = _ranked(describe.accesses_by_function(recording))
        facts["accesses_by_function"] = ranked
        lines += _ranking("register accesses", ranked, "this recording does not name its functions")
        ranked = {}
        title = "blocking round trips"
        if trace:
            ranked, mode = _round_trips(trace, sha256)
            facts["round_trips_by_function"] = ranked
            title += f" in mode {mode}"
        lines += _ranking(
            title, ranked, "they depend on the mode: pass --trace FILE here and to `grt record`"
        )
    report(as_json, facts, "\n".join(lines))


def diff(first: RecordingFile, second: RecordingFile, as_json: options.Json = False) -> None:
    """Compare two recordings' actions and memory. Exits with 0 if they are the same, and 1 if not."""
    from grt.debug import describe

    home = Home.locate()
    recordings = [describe.read_recording(home, path).recording for path in (first, second)]
    with describe.refusing_oversized():
        difference = describe.first_difference(*recordings)
    text = f"they differ first in {difference}" if difference else "the actions and memory are the same"
    report(as_json, {"same": difference is None, "first_difference": difference}, text)
    raise typer.Exit(1 if difference else 0)


def _round_trips(trace: Path, recording_sha256: str) -> tuple[dict[str, int], str]:
    """Returns a timeline's blocking round trips by driver function, and the mode that it was recorded in."""
    from grt.debug.timeline import read_totals

    totals = read_totals(trace)
    if totals.recording_sha256 != recording_sha256:
        raise InputError(f"{trace} is the timeline of another recording; pass the one made with this one")
    return _ranked(totals.round_trips), totals.mode


def _ranked(counts: Mapping[str, int]) -> dict[str, int]:
    """Returns the counts that are not zero, largest first."""
    return {name: counts[name] for name in sorted(counts, key=lambda name: -counts[name]) if counts[name]}


def _ranking(title: str, ranked: Mapping[str, int], if_empty: str) -> list[str]:
    """Returns the lines of a table of counts and their shares."""
    total = sum(ranked.values())
    rows = [f"{count:8} {count / total:6.1%}  {name}" for name, count in ranked.items()]
    return [f"{title}, by function:", *(rows or [f"  {if_empty}"])]


def _tensors(tensors: list[dict[str, Any]]) -> str:
    from grt.debug.varying_sizes import axes_text

    shapes = (axes_text(tensor["axes"]) if "axes" in tensor else tensor["shape"] for tensor in tensors)
    return (
        ", ".join(f"{tensor['dtype']}{shape}" for tensor, shape in zip(tensors, shapes, strict=True))
        or "none"
    )
