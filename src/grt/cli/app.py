"""The table of commands."""

from typing import Annotated

import typer

from grt.cli import (
    attest,
    bench,
    cache,
    check,
    check_trace,
    demo,
    files,
    identity,
    instrument,
    job,
    job_run,
    party,
    record,
    run,
    seal,
    serve,
)
from trust.release import VERSION

app = typer.Typer(
    help="Private machine learning on a (simulated) GPU inside a (simulated) TEE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, which may be secret
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
recordings = typer.Typer(help="The recordings that `grt run` and `Session` keep.", no_args_is_help=True)
trust = typer.Typer(help="Say whose devices and recorders this home trusts.", no_args_is_help=True)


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


for command in (
    demo.demo,
    identity.init,
    serve.serve,
    record.record,
    run.replay,
    run.run,
    run.native,
    check.check,
    files.zoo,
    files.inspect,
    files.diff,
    check_trace.check_trace,
    attest.attest,
    instrument.instrument,
    bench.bench,
):
    app.command()(command)
trust.command()(identity.export)
trust.command()(identity.add)
trust.command("list")(identity.list_)
trust.command()(identity.revoke)
trust.command()(identity.endorse)
recordings.command("list")(cache.list_)
recordings.command()(cache.add)
recordings.command()(cache.prune)
for name, text, members in (
    ("party", "The keys of those who take part in sealed jobs.", (party.new, party.add, party.list_)),
    (
        "seal",
        "Encrypt a model, a data set or a request, at home.",
        (seal.model, seal.data, seal.inputs, seal.prompt),
    ),
    (
        "job",
        "A sealed job: draft, attest, approve, run and open it.",
        (
            job.new,
            job.show,
            job.challenge,
            job.attest,
            job.approve,
            job_run.run,
            job_run.resume,
            job.end,
            job.open_,
        ),
    ),
):
    group = typer.Typer(help=text, no_args_is_help=True)
    for member in members:
        group.command(member.__name__.rstrip("_"))(member)
    app.add_typer(group, name=name)
app.add_typer(recordings, name="cache")
app.add_typer(trust, name="trust")
