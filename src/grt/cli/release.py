"""Implements `grt release`, by which a model's owner gives its key to a host's attested TEE."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def release(
    url: Annotated[str, Argument(metavar="URL", help="The address of a `grt host`.")],
    model: Annotated[Path, Option(metavar="FILE", help="The sealed model that it serves.")],
    admit: Annotated[
        list[str] | None, Option(metavar="NAME...", help="Known parties who may use it.")
    ] = None,
    admit_anyone: Annotated[bool, Option("--admit-anyone")] = False,
    allow_unconfined: Annotated[bool, Option("--allow-unconfined")] = False,
) -> None:
    """Attest a host's TEE, and release a model's key to it."""
    import asyncio

    from grt.hosted import link, owner
    from grt.hosted.party import HostingParty
    from grt.recordings.remote.endpoint import Route
    from grt.sealed.model_file import HostedFile
    from grt_trust.jobs.hosting import Admission, Budget, RecorderPolicy, Terms

    party = HostingParty()
    users = {name: Admission(party.known()[name], Budget()) for name in admit or ()}
    terms, recorders = Terms(users, Budget() if admit_anyone else None), RecorderPolicy.of(party.policy())

    async def run() -> None:
        async with link.connect(
            Route.to_host(url), party, as_owner=True, allow_unconfined=allow_unconfined
        ) as tee:
            await owner.release(tee, party, HostedFile(model), terms, recorders, allow_unconfined)

    asyncio.run(run())
