"""Implements `grt release`, by which a model's owner gives its key to a host's attested TEE."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.errors import InputError

_Words = list[str] | None


def release(
    url: Annotated[str, Argument(metavar="URL", help="The address of a `grt host`.")],
    model: Annotated[Path, Option(metavar="FILE", help="This party's sealed model, or its sealed adapter.")],
    admit: Annotated[_Words, Option(metavar="NAME...", help="The known parties who may use it.")] = None,
    admit_anyone: Annotated[
        bool, Option("--admit-anyone", help="Admit all others too. They share one budget.")
    ] = False,
    requests: Annotated[
        int | None, Option(min=0, metavar="N", help="The most requests for each user. [default: no limit]")
    ] = None,
    tokens: Annotated[
        int | None,
        Option(min=0, metavar="N", help="The most tokens for each user, in prompts and answers together."),
    ] = None,
    budget: Annotated[
        _Words,
        Option(
            metavar="NAME=LIMITS",
            help="One user's own, like bob=requests:100,tokens:unlimited. The name * is the shared budget. "
            "May be repeated.",
        ),
    ] = None,
    expires: Annotated[
        str | None,
        Option(
            metavar="WHEN", help="Like 90m, 12h, 7d or '2031-05-17 18:00', which is local without a zone."
        ),
    ] = None,
    recorder: Annotated[
        _Words,
        Option(metavar="ID...", help="Accept only these recorders. `grt serve` logs its id when it starts."),
    ] = None,
    adapter_owner: Annotated[
        str | None, Option(metavar="NAME", help="Let the host serve the model with this party's adapter.")
    ] = None,
    adapter_digest: Annotated[
        str | None, Option(metavar="DIGEST", help="Or only with the adapter whose digest starts like this.")
    ] = None,
    watch: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Stay, and release again after the host restarts, at most N times."),
    ] = None,
    status: Annotated[bool, Option("--status", help="Only show the terms in force, and the usage.")] = False,
    withdraw: Annotated[bool, Option("--withdraw", help="Have the TEE forget the key.")] = False,
    allow_unconfined: Annotated[bool, Option("--allow-unconfined", help="As the cuda engine needs.")] = False,
    as_json: options.Json = False,
) -> None:
    """Attest a host's TEE, and release a model's key to it. Run it again to replace all the terms."""
    from grt.cli.release_display import ReleaseDisplay, WatchDisplay
    from grt.hosted import releases
    from grt.hosted.terms import parse_budget

    if status or withdraw:
        _refuse_beside(
            "--status" if status else "--withdraw",
            withdraw=(status and withdraw) or None,
            admit=admit or None,
            admit_anyone=admit_anyone or None,
            requests=requests,
            tokens=tokens,
            budget=budget or None,
            expires=expires,
            recorder=recorder or None,
            adapter_owner=adapter_owner,
            adapter_digest=adapter_digest,
            watch=watch,
        )
    pairs = options.parse_pairs(budget, "--budget NAME=requests:100,tokens:50000")
    budgets = {name: parse_budget(text, releases.Budget(requests, tokens)) for name, text in pairs}
    with ReleaseDisplay(as_json) as display:
        if status:
            outcome = releases.status(url, model, allow_unconfined=allow_unconfined, listener=display)
        elif withdraw:
            outcome = releases.withdraw(url, model, listener=display)
        else:
            outcome = releases.release(
                url,
                model,
                admit or (),
                admit_anyone=admit_anyone,
                requests=requests,
                tokens=tokens,
                budgets=budgets,
                expires=expires,
                recorders=recorder or (),
                adapter_owner=adapter_owner,
                adapter_digest=adapter_digest,
                allow_unconfined=allow_unconfined,
                listener=display,
            )
    if not watch:
        display.show(outcome)
        return
    log = WatchDisplay()
    try:
        display.show(outcome)
        log.note(f"watching; the budgets above may be given up to {watch + 1:,} times in all")
        reason = releases.watch(url, model, outcome.tee.id, watch, listener=log)
    except KeyboardInterrupt:
        reason = "it was stopped, which withdraws nothing"
    log.note(f"the watch has ended: {reason}")


def _refuse_beside(option: str, **others: object) -> None:
    for name, value in others.items():
        if value is not None:
            raise InputError(f"{option} does not go with --{name.replace('_', '-')}; leave one of them out")
