"""The command `grt instrument`, which runs the driver rewriter on a user's C files.

This module parses the arguments and prints the findings. `grt.debug.instrument` does the work.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Option

from grt.cli import options
from grt.cli.output import ProgressDisplay, check_output, report
from grt.errors import InputError, as_user_errors
from grt.files import read_file

if TYPE_CHECKING:
    from drivershim.symbols.rewritten import RewrittenDriver

_Arguments = Annotated[
    list[str],
    Argument(metavar="FILE.c... [-- CFLAGS]", help="The driver's files; then flags such as -I and -D."),
]
_Names = Annotated[
    Path | None,
    Option(metavar="FILE", help="A TOML file of accessors, kernel calls and locks, beyond Linux's."),
]
_Commands = Annotated[
    Path | None,
    Option(
        metavar="FILE", help="A build's compile_commands.json, for each file's compiler, flags and headers."
    ),
]
_Folder = Annotated[Path, Option("--output", "-o", metavar="DIR", help="Where to write the rewritten C.")]


def instrument(
    arguments: _Arguments,
    names: _Names = None,
    output: _Folder = Path("instrumented"),
    include: Annotated[
        list[str] | None, Option("-I", metavar="DIR", help="Where to look for headers.")
    ] = None,
    define: Annotated[
        list[str] | None, Option("-D", metavar="MACRO", help="Define it, as for a compiler.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report, and write nothing.")] = False,
    as_json: options.Json = False,
    compile_commands: _Commands = None,
) -> None:
    """Rewrite a C driver for recording, and report its register sites and polling loops."""
    from drivershim.rewriter import LINUX
    from drivershim.rewriter.names_file import MAX_FILE_SIZE, read_names
    from grt.debug import instrument as tool

    named = list(itertools.takewhile(lambda argument: not argument.startswith("-"), arguments))
    files = list(dict.fromkeys(map(Path, named)))
    if not files:
        raise InputError("no C file is named; write it like `grt instrument gpu.c -- -Iinclude`")
    if others := [file for file in files if file.suffix in (".h", ".toml")]:
        raise InputError(
            f"{others[0]} is not a C file; include headers with #include, and pass a names file with --names"
        )
    with as_user_errors():
        api = read_names(str(names), read_file(names, MAX_FILE_SIZE, "names file")) if names else LINUX
    flags = [*(f"-I{folder}" for folder in include or ()), *(f"-D{macro}" for macro in define or ())]
    try:
        with ProgressDisplay() as progress:
            progress.stage("rewriting")
            rewritten = tool.instrument(files, flags + arguments[len(named) :], api, compile_commands)
    except tool.Obstacles as obstacles:
        for cause in obstacles.causes[:-1]:
            print(f"grt: {cause}", file=sys.stderr)
        raise InputError(obstacles.causes[-1]) from None
    written = [] if dry_run else [output / name for name in sorted(rewritten.sources)]
    if written:
        if output.is_dir():
            for path in written:
                check_output(path, *files)
        tool.write_sources(output, rewritten.sources)
    own = {*api.readers, *api.writers} - {*LINUX.readers, *LINUX.writers}
    if unused := sorted(own - {site.accessor for site in rewritten.accesses}):
        print(
            f"note: {names} names {', '.join(unused)}, which nothing calls; check the spelling",
            file=sys.stderr,
        )
    facts = {
        "register_sites": msgspec.to_builtins(rewritten.accesses),
        "polling_loops": msgspec.to_builtins(rewritten.loops),
        "passed_over": msgspec.to_builtins(rewritten.passed_over),
        "files": list(map(str, written)),
    }
    lines = [*_findings(rewritten), *_passed_over(rewritten, files)]
    if written:
        lines.append(f"Wrote {len(written)} files to {output}.")
    report(as_json, facts, "\n".join(lines))


def _findings(rewritten: "RewrittenDriver") -> Iterator[str]:
    """Yields the report's lines: each register access, and whether each polling loop is offloaded."""
    if not rewritten.accesses:
        yield "No register access was found. If the driver has accessors of its own, name them with --names."
        return
    yield f"Register sites: {len(rewritten.accesses)}"
    for site in rewritten.accesses:
        width = "" if site.bits == 32 else f", of {site.bits} bits, at which a recording would stop"
        yield f"  {site.file}:{site.line}: {site.function}: {site.kind} by {site.accessor}{width}"
    offloaded = sum(loop.offloaded for loop in rewritten.loops)
    yield f"Loops that read a register: {len(rewritten.loops)}, of which {offloaded} offloaded"
    for loop in rewritten.loops:
        verdict = "offloaded" if loop.offloaded else f"not offloaded: {loop.reason}"
        callback = f" with {loop.callback}" if loop.callback else ""
        yield f"  {loop.file}:{loop.line}: {loop.function}{callback}: {verdict}"


def _passed_over(rewritten: "RewrittenDriver", files: list[Path]) -> Iterator[str]:
    """Yields the report's lines on functions that are kept as written. Those in headers are only counted."""
    names = {file.name for file in files}
    own = [function for function in rewritten.passed_over if function.file in names]
    if rewritten.passed_over:
        in_headers = len(rewritten.passed_over) - len(own)
        yield f"Functions kept as written: {len(rewritten.passed_over)}, of which {in_headers} in headers"
    for function in own:
        yield f"  {function.file}:{function.line}: {function.function}: {function.reason}"
