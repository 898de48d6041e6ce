"""The command `grt check-trace`, which compares a real GPU's register trace with the simulator.

This module parses the arguments and prints the verdict. `grt.debug.trace_check` does the work.
"""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from gpuspec.skus import SKUS
from grt.cli import options
from grt.cli.output import ProgressDisplay, report
from grt.errors import InputError
from grt.files import read_file

_MISMATCHES_SHOWN = 20
_MISMATCHES_IN_JSON = 1000


def check_trace(
    file: Annotated[Path, Argument(help="CSV, up to 16 MiB: nanoseconds, R or W, offset, value in hex.")],
    sku: Annotated[
        str | None,
        Option("--sku", metavar="SKU", help=f"One of {', '.join(SKUS)}. [default: by the trace's GPU_ID]"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check a real GPU's register trace against the simulator. Exits with 1 on a mismatch."""
    from grt.debug import trace_check
    from grt.debug.register_trace import MAX_TRACE_SIZE, parse_trace

    if sku is not None and sku.lower() not in SKUS:
        raise InputError(f"there is no SKU {sku!r}; choose one of {', '.join(SKUS)}")
    data = read_file(file, MAX_TRACE_SIZE, "trace")
    with ProgressDisplay() as progress:
        progress.stage("playing the trace")
        try:
            accesses = parse_trace(data)
            model = SKUS[sku.lower()] if sku else trace_check.sku_of(accesses)
            verdict = trace_check.check(accesses, model)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None

    wrong = verdict.mismatches
    skipped = verdict.skipped.most_common()
    reads = sum(not access.is_write for access in accesses)
    facts = {
        "sku": model.name,
        "accesses": len(accesses),
        "reads": reads,
        "compared": verdict.compared,
        "mismatches": len(wrong),
        "skipped": [
            {"kind": kind.name.lower(), "reads": count, "reason": kind.value} for kind, count in skipped
        ],
        "stopped_at_line": verdict.stopped_at,
        "first_mismatches": [mismatch._asdict() for mismatch in wrong[:_MISMATCHES_IN_JSON]],
    }
    lines = [
        f"{len(accesses)} accesses on a {model.name}: {verdict.compared} of {reads} reads compared, "
        f"{len(wrong)} differ",
        *(
            f"{count:7} skipped, {kind.name.lower().replace('_', ' ')}: {kind.value}"
            for kind, count in skipped
        ),
        *(
            f"line {mismatch.line}: {mismatch.register} read {mismatch.real:#010x}; "
            f"the simulator gives {mismatch.simulated}"
            for mismatch in wrong[:_MISMATCHES_SHOWN]
        ),
    ]
    if len(wrong) > _MISMATCHES_SHOWN:
        lines.append(f"and {len(wrong) - _MISMATCHES_SHOWN} more")
    if verdict.stopped_at:
        lines.append(f"stopped at line {verdict.stopped_at}: the mismatches leave the GPU's state unknown")
    report(as_json, facts, r"\count".join(lines))
    raise typer.Exit(1 if wrong else 0)
