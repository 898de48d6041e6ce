"""The command `grt bench`, which runs one suite from `grt.bench`, prints its tables and saves them.

A suite is imported only when it runs, since each needs heavy or optional packages that would slow every
command.
"""

import importlib.util
import sys
import textwrap
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from grt.bench.table import ResultTable
from grt.cli import job_cluster, options
from grt.cli.output import ProgressDisplay, emit, print_table, report
from grt.errors import InputError
from grt.files import check_writable, whole_file

_TEXT_WIDTH = 100
_MAX_CLIENTS = 256


class _SuiteOptions(NamedTuple):
    """The command's options that a suite may use."""

    full: bool
    engine: str | None
    clients: int | None
    llama_cpp: Path | None


class _SuiteOutput(NamedTuple):
    """What a suite gives the command to print and to save."""

    fields: dict[str, Any]  # what --json prints
    preamble: str
    tables: list[ResultTable]
    plots: dict[str, bytes]  # PNG images by file name


def _run_record(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    import grt_models
    from grt.bench import record, record_tables

    results = record.measure(grt_models.NAMES if chosen.full else record.QUICK_NETWORKS, say)
    images = {}
    if _can_plot():
        from grt.bench.plots import plots

        images = plots(results)
    return _SuiteOutput(
        asdict(results), record_tables.preamble(results), [*record_tables.tables(results)], images
    )


def _run_replay(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import replay, replay_tables, streams

    results = replay.measure(
        replay.NETWORKS,
        replay.FULL_RUNS if chosen.full else replay.RUNS,
        chosen.engine,
        say,
        [*streams.WORKLOADS],
    )
    return _SuiteOutput(
        asdict(results), replay_tables.preamble(results), [*replay_tables.tables(results)], {}
    )


def _run_service(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import service

    network = "mobilenet" if chosen.full else "mnist"
    results = service.measure(network, chosen.clients or service.CLIENTS, service.ROUNDS, say)
    return _SuiteOutput(asdict(results), service.preamble(results), [*service.tables(results)], {})


def _run_sealed(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import hosting, sealed

    rounds = 10 if chosen.full else 3
    results = sealed.measure(sealed.MODEL, sealed.PROMPTS, rounds, say)
    hosted, soak = hosting.measure(f"hf:{sealed.MODEL}", 2 * rounds + 1, hosting.USERS, hosting.REQUESTS, say)
    tables = [*sealed.tables(results), *hosting.tables(hosted, soak)]
    fields = asdict(results) | {"hosting": list(map(asdict, hosted)), "soak": asdict(soak)}
    return _SuiteOutput(fields, sealed.preamble(results), tables, {})


def _run_training(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import distilbert, lora, training

    results = training.measure(training.NETWORKS if chosen.full else training.NETWORKS[:1], say)
    say("timing a LoRA step")
    tuning = lora.measure()
    say("timing a step of DistilBERT")
    encoder = distilbert.measure()
    tables = [*training.tables(results), distilbert.table(encoder), lora.table(tuning)]
    fields = asdict(results) | {"distilbert": asdict(encoder), "lora": asdict(tuning)}
    return _SuiteOutput(fields, training.preamble(results), tables, {})


def _run_devices(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import devices, devices_tables

    with job_cluster.without_logs():
        results = devices.measure(say, timed_steps=devices.TIMED_STEPS * (4 if chosen.full else 1))
    return _SuiteOutput(
        asdict(results), devices_tables.preamble(results), [*devices_tables.tables(results)], {}
    )


def _run_language(chosen: _SuiteOptions, say: Callable[[str], None]) -> _SuiteOutput:
    from grt.bench import language
    from grt.bench.language import files, tables

    models = [language.SMALL_MODEL, language.LARGE_MODEL] if chosen.full else [language.SMALL_MODEL]
    results = language.measure(models, files.LLAMA_3_8B if chosen.full else None, chosen.llama_cpp, say)
    images = {}
    if _can_plot():
        from grt.bench.plots import language_plots

        images = language_plots(results)
    return _SuiteOutput(asdict(results), tables.preamble(results), [*tables.tables(results)], images)


def _can_plot() -> bool:
    if not (found := importlib.util.find_spec("matplotlib")):
        print("no plots: they need matplotlib, which the extra `bench` installs", file=sys.stderr)
    return bool(found)


_SUITES = {
    "record": _run_record,
    "replay": _run_replay,
    "service": _run_service,
    "sealed": _run_sealed,
    "training": _run_training,
    "devices": _run_devices,
    "language": _run_language,
}


def bench(
    suite: Annotated[str, Argument(help=f"One of: {', '.join(_SUITES)}.")] = "record",
    full: Annotated[
        bool,
        Option(
            "--full",
            help="record, training: all the networks; replay, sealed, devices: more runs; "
            "service: MobileNet; language: 1.7B and 8B weights too.",
        ),
    ] = False,
    engine: options.Engine = None,
    clients: Annotated[
        int | None, Option(min=1, max=_MAX_CLIENTS, metavar="N", help="Devices for service. [default: 32]")
    ] = None,
    llama_cpp: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Where llama.cpp's programs are, for language. [default: $PATH]"),
    ] = None,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FOLDER", help="Where to write the tables and plots.")
    ] = Path("grt-bench"),
    as_json: options.Json = False,
) -> None:
    """Measure recording, replay, the service, sealing, training, several devices, or language models."""
    if suite not in _SUITES:
        raise InputError(f"there is no benchmark {suite!r}; choose one of: {', '.join(_SUITES)}")
    for option, given, its_suite in (
        ("--engine", engine, "replay"),
        ("--clients", clients, "service"),
        ("--llama-cpp", llama_cpp, "language"),
    ):
        if given and suite != its_suite:
            raise InputError(f"only the benchmark {its_suite} takes {option}; leave it out")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the folder {output}: {error.strerror}; choose another with -o"
        ) from None
    check_writable(output / f"{suite}.md")

    with ProgressDisplay() as progress:
        fields, preamble, tables, plots = _SUITES[suite](
            _SuiteOptions(full, engine, clients, llama_cpp), progress.stage
        )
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
    report(as_json, fields, f"\nwrote {', '.join(files)} to {output}")
