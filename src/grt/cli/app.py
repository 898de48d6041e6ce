"""The table of commands, by task, each with an example."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from grt.cli import (
    attest,
    bench,
    cache,
    check,
    check_trace,
    demo,
    init_trust,
    inspect_diff,
    instrument,
    job,
    job_run,
    party,
    record,
    run,
    seal,
    serve,
    zoo,
)
from grt_trust.release import VERSION


class CommandGroup(NamedTuple):
    name: str
    help: str
    members: dict[Callable[..., None], str]


_CACHE = CommandGroup(
    "cache",
    "The recordings that `grt run` and `Session` keep.",
    {cache.list_: "", cache.add: "model.onnx --dim batch=1,8", cache.prune: "--older-than 30"},
)
_TRUST = CommandGroup(
    "trust",
    "Say whose devices and recorders this home trusts.",
    {
        init_trust.export: "> cloud.pem",
        init_trust.add: "cloud.pem --only recorders",
        init_trust.list_: "",
        init_trust.revoke: "cloud.pem",
        init_trust.endorse: "-o update.json",
    },
)
_PARTY = CommandGroup(
    "party",
    "The keys of those who take part in sealed jobs.",
    {party.new: "alice > alice.party", party.add: "bob.party", party.list_: ""},
)
_SEAL = CommandGroup(
    "seal",
    "Encrypt a model, a data set or a request, at home.",
    {
        seal.model: "model.onnx -o model.sealed",
        seal.data: "own.npz --model model.sealed -o alice.data",
        seal.inputs: "job.json --input in.npz -o request.sealed",
        seal.prompt: "job.json 'Why is the sky blue?' --tokenizer openai-community/gpt2 -o request.sealed",
    },
)
_JOB = CommandGroup(
    "job",
    "A sealed job: draft, attest, approve, run and open it.",
    {
        job.new: "--model model.sealed --recording model.grt --party bob.party -o job.json",
        job.show: "job.json",
        job.challenge: "job.json -o bob.challenge",
        job.attest: "job.json --recording model.grt --challenge alice --challenge bob -o report",
        job.approve: "job.json --attestation report --recording model.grt -o bob.approval",
        job_run.run: "job.json --model model.sealed --approval alice --approval bob --request in -o out",
        job_run.resume: "job.json --model sealed --approval bob --data bob.data --checkpoint last -o out",
        job.end: "job.json",
        job.open_: "job.json results -o out.npz",
    },
)
TASKS: dict[str, list[tuple[Callable[..., None], str] | CommandGroup]] = {
    "Run a model": [
        (demo.demo, ""),
        (check.check, "model.onnx --dim batch=1"),
        (run.run, "model.onnx --input in.npz -o out.npz --verify"),
        (record.record, "model.onnx -o model.grt --server ws://cloud:8470"),
        (run.replay, "model.grt --model model.onnx --input in.npz -o out.npz"),
        _CACHE,
    ],
    "Work with parties who distrust each other": [_PARTY, _SEAL, _JOB],
    "Operate devices and recorders": [
        (init_trust.init, "--sku g52-mp2"),
        (serve.serve, "--host 0.0.0.0"),
        _TRUST,
        (attest.attest, "--nonce 5f1c9e -o report.json"),
    ],
    "Work on drivers and recordings": [
        (instrument.instrument, "widget.c --names names.toml -- -Iinclude"),
        (check_trace.check_trace, "trace.csv --sku g71-mp8"),
        (inspect_diff.inspect, "model.grt"),
        (inspect_diff.diff, "first.grt second.grt"),
    ],
    "Measure": [
        (bench.bench, "replay"),
        (run.native, "model.onnx --input in.npz -o out.npz"),
        (zoo.zoo, "mobilenet -o mobilenet.onnx"),
    ],
}


def name_of(entry: tuple[Callable[..., None], str] | CommandGroup) -> str:
    return entry.name if isinstance(entry, CommandGroup) else entry[0].__name__.rstrip("_").replace("_", "-")


class _Listing(TyperGroup):
    """Lists the top commands by task, and cuts no summary short."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        tasks = {task: list(map(name_of, entries)) for task, entries in TASKS.items()}
        for title, names in ({"Commands": list(self.commands)} if ctx.parent else tasks).items():
            with formatter.section(title):
                summaries = (inspect.cleandoc(self.commands[name].help or "") for name in names)
                formatter.write_dl(
                    [
                        (name, it.partition(". ")[0].rstrip("."))
                        for name, it in zip(names, summaries, strict=True)
                    ]
                )


def _examples(*lines: str) -> str:
    """A backspace keeps the lines from being filled."""
    return "\n".join(
        ["\b", f"Example{'s' * (len(lines) > 1)}:", *(f"  grt {line}".rstrip() for line in lines)]
    )


app = typer.Typer(
    cls=_Listing,
    help="Private machine learning on a (simulated) GPU inside a (simulated) TEE.",
    epilog=_examples("demo", "run model.onnx --input in.npz -o out.npz", "record --help"),
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they would print local variables, which may be secret
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"grt {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _register(
    parent: typer.Typer, entry: tuple[Callable[..., None], str] | CommandGroup, prefix: str = ""
) -> None:
    name = name_of(entry)
    if isinstance(entry, CommandGroup):
        group = typer.Typer(cls=_Listing, help=entry.help, no_args_is_help=True)
        for member in entry.members.items():
            _register(group, member, f"{name} ")
        parent.add_typer(group, name=name)
    else:
        parent.command(name, epilog=_examples(f"{prefix}{name} {entry[1]}"))(entry[0])


for _entries in TASKS.values():
    for _entry in _entries:
        _register(app, _entry)
