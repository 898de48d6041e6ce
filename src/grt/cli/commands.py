"""Builds the command line from `TASKS`, the table of all commands.

The table groups the commands by task, as `grt --help` and docs/reference.md list them. Beside each command's
function are the arguments of the example that its help shows. A function is named as MODULE.FUNCTION within
`grt.cli`, so that a command need not wait for the others' modules to load.
"""

import importlib
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from grt.cli.plain_values import take_plain_values
from grt.cli.variadic import VariadicCommand
from grt_trust.release import VERSION


class CommandGroup(NamedTuple):
    """A command that only holds subcommands, such as `grt cache`."""

    name: str
    help: str
    members: dict[str, str]  # each subcommand's function, and its example


_Entry = tuple[str, str] | CommandGroup


_CACHE = CommandGroup(
    "cache",
    "Manage the recordings that `grt run` and `Session` keep.",
    {"cache.list_": "", "cache.add": "model.onnx --dim batch=1,8", "cache.prune": "--older-than 30"},
)
_TRUST = CommandGroup(
    "trust",
    "Choose whose devices and recorders this home trusts.",
    {
        "init_trust.export": "> cloud.pem",
        "init_trust.add": "cloud.pem --only recorders",
        "init_trust.list_": "",
        "init_trust.revoke": "cloud.pem",
        "authority.certify": "phone.csr -o phone.json --days 365",
        "authority.endorse": "-o update.json",
        "authority.revocations": "-o revocations.json",
    },
)
_PLATFORM = CommandGroup(
    "platform",
    "Build the TEE for real TrustZone under QEMU, or provision a board.",
    {"platform.build": "optee", "platform.provision": "-o device.record"},
)
_HISTORY = CommandGroup(
    "history",
    "Share a reference device's history of predictions with recorders.",
    {"history.export": "-o g71.history"},
)
_PARTY = CommandGroup(
    "party",
    "Manage the keys of the parties to sealed jobs and hosted models.",
    {"party.new": "alice > alice.party", "party.add": "bob.party", "party.remove": "bob", "party.list_": ""},
)
_SEAL = CommandGroup(
    "seal",
    "Encrypt a model, a data set or a request for a job, or weights for this device.",
    {
        "seal.model": "model.onnx -o model.sealed",
        "seal.adapter": "my-adapter --model model.sealed -o adapter.sealed",
        "seal.data": "own.npz --model model.sealed -o alice.data",
        "seal.inputs": "job.json --input in.npz -o request.sealed",
        "seal.prompt": "job.json 'Why is the sky blue?' --tokenizer openai-community/gpt2 -o request.sealed",
        "seal.weights": "model.onnx -o model.weights --dim batch=1..8",
    },
)
_JOB = CommandGroup(
    "job",
    "Draft, attest, approve and run a sealed job, and open and verify its results.",
    {
        "job.new": "--model model.sealed --recording model.grt --party bob.party -o job.json",
        "job.show": "job.json",
        "job.challenge": "job.json -o bob.challenge",
        "job.attest": "job.json --recording model.grt --challenge alice --challenge bob -o report",
        "job.approve": "job.json --attestation report --recording model.grt -o bob.approval",
        "job_run.run": "job.json --model model.sealed --approval alice --approval bob --request in -o out",
        "job_run.resume": "job.json --model sealed --approval bob --data bob.data --checkpoint last -o out",
        "job.end": "job.json",
        "job_results.open_": "job.json results -o out.npz --receipt out.receipt",
        "job_results.verify": "job.json out.receipt out.npz",
        "job_results.disclose": "job.json request.sealed -o inputs.npz",
    },
)
TASKS: dict[str, list[_Entry]] = {
    "Run a model": [
        ("demo.demo", ""),
        ("check.check", "model.onnx --dim batch=1"),
        ("run.run", "model.onnx --input in.npz -o out.npz --verify"),
        ("record.record", "model.onnx -o model.grt --server ws://cloud:8470"),
        ("run.replay", "model.grt --model model.onnx --input in.npz -o out.npz"),
        (
            "generate.generate",
            "hf:HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?' --quantise q8_0",
        ),
        _CACHE,
    ],
    "Work with parties who distrust each other": [_PARTY, _SEAL, _JOB],
    "Serve a sealed model": [
        ("chat.chat", "hf:HuggingFaceTB/SmolLM2-135M-Instruct --quantise q8_0"),
        ("host.host", "model.sealed --host 0.0.0.0 --server ws://cloud:8470"),
        ("release.release", "http://host:8471 --model model.sealed --admit alice bob"),
        ("proxy.proxy", "http://host:8471 --owner carol"),
    ],
    "Operate devices and recorders": [
        ("init_trust.init", "--sku g52-mp2"),
        ("serve.serve", "--host 0.0.0.0"),
        _TRUST,
        _PLATFORM,
        _HISTORY,
        ("attest.attest", "--nonce 5f1c9e -o report.json"),
        ("measure.measure", "wheels/*.whl --compare report.json"),
    ],
    "Work on drivers and recordings": [
        ("instrument.instrument", "widget.c --names names.toml -- -Iinclude"),
        ("check_trace.check_trace", "trace.csv --sku g71-mp8"),
        ("inspect_diff.inspect", "model.grt"),
        ("inspect_diff.diff", "first.grt second.grt"),
    ],
    "Measure": [
        ("bench.bench", "replay"),
        ("run.native", "model.onnx --input in.npz -o out.npz"),
        ("zoo.zoo", "mobilenet -o mobilenet.onnx"),
    ],
}


def name_of(entry: _Entry) -> str:
    """Returns a group's name, or a command's, which follows from the name of its function."""
    if isinstance(entry, CommandGroup):
        return entry.name
    function, _ = entry
    return function.partition(".")[2].rstrip("_").replace("_", "-")


class _Command(VariadicCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_plain_values(self, ctx)
        return super().parse_args(ctx, args)


class _GroupedHelp(TyperGroup):
    """A group whose help lists the top-level commands by task, and cuts no summary short."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        take_plain_values(self, ctx)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        if ctx.parent:
            sections = {"Commands": list(self.commands)}
        else:
            sections = {task: list(map(name_of, entries)) for task, entries in TASKS.items()}
        for title, names in sections.items():
            with formatter.section(title):
                formatter.write_dl([(name, _first_sentence(self.commands[name].help)) for name in names])


def _first_sentence(text: str | None) -> str:
    sentence, _, _ = " ".join((text or "").split()).partition(". ")
    return sentence.rstrip(".")


def _format_examples(*lines: str) -> str:
    """Returns the examples that end a command's help. The leading backspace stops Click rewrapping them."""
    title = "Examples:" if len(lines) > 1 else "Example:"
    return "\n".join(["\b", title, *(f"  grt {line}".rstrip() for line in lines)])


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"grt {VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _register(parent: typer.Typer, entry: _Entry, prefix: str = "") -> None:
    name = name_of(entry)
    if isinstance(entry, CommandGroup):
        group = typer.Typer(cls=_GroupedHelp, help=entry.help, no_args_is_help=True)
        for member in entry.members.items():
            _register(group, member, f"{name} ")
        parent.add_typer(group, name=name)
    else:
        function, example = entry
        module, _, attribute = function.partition(".")
        epilog = _format_examples(f"{prefix}{name} {example}")
        add = parent.command(name, cls=_Command, epilog=epilog)
        add(getattr(importlib.import_module(f"grt.cli.{module}"), attribute))


def build_app(first_word: str = "") -> typer.Typer:
    """Returns the command line. If its `first_word` is known and names a command, it has only that one."""
    app = typer.Typer(
        cls=_GroupedHelp,
        help="Private machine learning on a (simulated) GPU inside a (simulated) TEE.",
        epilog=_format_examples("demo", "run model.onnx --input in.npz -o out.npz", "record --help"),
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they would print local variables, which may be secret
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    entries = {name_of(entry): entry for task in TASKS.values() for entry in task}
    for entry in [entries[first_word]] if first_word in entries else entries.values():
        _register(app, entry)
    return app
