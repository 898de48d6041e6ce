"""`grt bench`."""

import importlib.util
import sys
import textwrap
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from grt.bench.table import ResultTable
from grt.cli import options
from grt.cli.output import ProgressDisplay, emit, print_table, report
from grt.errors import InputError
from grt.files import check_writable, whole_file

_TEXT_WIDTH = 100
_MAX_CLIENTS = 256


class _Asked(NamedTuple):
    full: bool
    engine: str | None
    clients: int | None


class _Findings(NamedTuple):
    facts: dict[str, Any]
    preamble: str
    tables: list[ResultTable]
    plots: dict[str, bytes]


def _record(asked: _Asked, say: Callable[[str], None]) -> _Findings:
    import grt_models
    from grt.bench import record, record_tables

    results = record.measure(grt_models.NAMES if asked.full else record.QUICK_NETWORKS, say)
    pictures = {}
    if importlib.util.find_spec("matplotlib"):
        from grt.bench.plots import plots

        pictures = plots(results)
    else:
        print("no plots: they need matplotlib, which the extra `bench` installs", file=sys.stderr)
    return _Findings(
        asdict(results), record_tables.preamble(results), [*record_tables.tables(results)], pictures
    )


def _replay(asked: _Asked, say: Callable[[str], None]) -> _Findings:
    from grt.bench import replay, replay_tables

    results = replay.measure(
        replay.NETWORKS, replay.FULL_RUNS if asked.full else replay.RUNS, asked.engine, say
    )
    return _Findings(asdict(results), replay_tables.preamble(results), [*replay_tables.tables(results)], {})


def _service(asked: _Asked, say: Callable[[str], None]) -> _Findings:
    from grt.bench import service

    network = "mobilenet" if asked.full else "mnist"
    results = service.measure(network, asked.clients or service.CLIENTS, service.ROUNDS, say)
    return _Findings(asdict(results), service.preamble(results), [*service.tables(results)], {})


def _sealed(asked: _Asked, say: Callable[[str], None]) -> _Findings:
    from grt.bench import sealed

    results = sealed.measure(sealed.MODEL, sealed.PROMPTS, 10 if asked.full else 3, say)
    return _Findings(asdict(results), sealed.preamble(results), [*sealed.tables(results)], {})


def _training(asked: _Asked, say: Callable[[str], None]) -> _Findings:
    from grt.bench import training

    results = training.measure(training.NETWORKS if asked.full else training.NETWORKS[:1], say)
    return _Findings(asdict(results), training.preamble(results), [*training.tables(results)], {})


_SUITES = {
    "record": _record,
    "replay": _replay,
    "service": _service,
    "sealed": _sealed,
    "training": _training,
}


def bench(
    suite: Annotated[str, Argument(help=f"One of: {', '.join(_SUITES)}.")] = "record",
    full: Annotated[
        bool,
        Option(
            "--full",
            help="record, training: all the networks; replay, sealed: more runs; service: MobileNet.",
        ),
    ] = False,
    engine: options.Engine = None,
    clients: Annotated[
        int | None, Option(min=1, max=_MAX_CLIENTS, metavar="N", help="Devices for service. [default: 32]")
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="Where to write the tables and plots.")
    ] = Path("grt-bench"),
    as_json: options.Json = False,
) -> None:
    """Measure recording on slow links, replay beside onnxruntime, the service, sealing, or training."""
    if suite not in _SUITES:
        raise InputError(f"there is no benchmark {suite!r}; choose one of: {', '.join(_SUITES)}")
    for option, given, owner in (("--engine", engine, "replay"), ("--clients", clients, "service")):
        if given and suite != owner:
            raise InputError(f"only the benchmark {owner} takes {option}; leave it out")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the folder {output}: {error.strerror}; choose another with -o"
        ) from None
    check_writable(output / f"{suite}.md")

    with ProgressDisplay() as progress:
        facts, preamble, tables, plots = _SUITES[suite](_Asked(full, engine, clients), progress.stage)
    files = {
        f"{suite}.md": "\n".join([preamble + "\n", *(table.markdown() for table in tables)]).encode(),
        **plots,
    }
    for name, data in files.items():
        with whole_file(output / name) as file:
            file.write(data)

    if not as_json:
        emit(textwrap.fill(preamble, _TEXT_WIDTH))
        for table in tables:
            emit(f"\n{table.title}\n")
            print_table(table.header, table.rows)
            emit(f"\n{textwrap.fill(table.note, _TEXT_WIDTH)}")
    report(as_json, facts, f"\nwrote {', '.join(files)} to {output}")
