"""`grt bench`."""

import dataclasses
import importlib.util
import sys
import textwrap
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.cli.output import Progress, emit, print_table, report
from grt.errors import InputError
from grt.files import check_writable, whole_file

_SUITES = ("record",)
_TEXT_WIDTH = 100


def bench(
    suite: Annotated[str, Argument(help=f"One of: {', '.join(_SUITES)}.")] = "record",
    full: Annotated[
        bool, Option("--full", help="All six networks, not MNIST alone: about 15 minutes.")
    ] = False,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="Where to write the tables and plots.")
    ] = Path("grt-bench"),
    as_json: options.Json = False,
) -> None:
    """Measure every recording mode on Wi-Fi and cellular links, beside the paper's figures."""
    if suite not in _SUITES:
        raise InputError(f"there is no benchmark {suite!r}; choose one of: {', '.join(_SUITES)}")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the folder {output}: {error.strerror}; choose another with -o"
        ) from None
    check_writable(output / "record.md")

    import models
    from grt.bench import record, tables

    with Progress() as progress:
        results = record.measure(models.NAMES if full else record.QUICK_NETWORKS, progress.stage)
    preamble, everything = tables.preamble(results), list(tables.tables(results))
    files = {"record.md": "\n".join([preamble + "\n", *(table.markdown() for table in everything)]).encode()}
    if importlib.util.find_spec("matplotlib"):
        from grt.bench.plots import plots

        files |= plots(results)
    else:
        print("no plots: they need matplotlib, which the extra `bench` installs", file=sys.stderr)
    for name, data in files.items():
        with whole_file(output / name) as file:
            file.write(data)

    if not as_json:
        emit(textwrap.fill(preamble, _TEXT_WIDTH))
        for table in everything:
            emit(f"\n{table.title}\n")
            print_table(table.header, table.rows)
            emit(f"\n{textwrap.fill(table.note, _TEXT_WIDTH)}")
    report(as_json, dataclasses.asdict(results), f"\nwrote {', '.join(files)} to {output}")
