"""Implements `grt proxy`, the user's side of a hosted model."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from grt.cli.listening import open_listener
from grt.cli.output import emit
from grt.errors import InputError
from grt.files import read_file

if TYPE_CHECKING:
    from grt.hosted.client import HostedClient, VerifiedModel

KEY_VARIABLE = "GRT_API_KEY"
_MAX_KEY_FILE_SIZE = 4 << 10
_BUSY_SECONDS = 120.0  # the longest wait for a host that is loading its model
_PAUSE_SECONDS = 1.0


def proxy(
    url: Annotated[str, Argument(metavar="URL", help="The address of a `grt host`.")],
    address: Annotated[
        str, Option("--host", metavar="H", help="The address to listen on. Beyond loopback it needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="The port; 0 picks a free one.")] = 8472,
    owner: Annotated[
        str | None,
        Option(metavar="NAME", help="Accept only this party's model. [default: any known party's]"),
    ] = None,
    model: Annotated[
        str | None,
        Option("--digest", metavar="DIGEST", help="Accept only the model whose digest starts like this."),
    ] = None,
    adapter_owner: Annotated[
        str | None, Option(metavar="NAME", help="Accept the model only with this party's adapter.")
    ] = None,
    adapter_digest: Annotated[
        str | None, Option(metavar="DIGEST", help="Accept it only with the adapter whose digest starts so.")
    ] = None,
    alone: Annotated[
        bool, Option("--alone", help="Refuse a model that runs several conversations together.")
    ] = False,
    allow_unconfined: Annotated[
        bool, Option("--allow-unconfined", help="Accept a TEE that its host's kernel cannot confine.")
    ] = False,
    pad: Annotated[
        int, Option(metavar="N", help="Show the host the lengths of prompts and answers as multiples of N.")
    ] = 1,
    api_key_file: Annotated[
        Path | None,
        Option(metavar="FILE", help=f"Holds a key that clients must send. Also ${KEY_VARIABLE}."),
    ] = None,
    api_key: Annotated[
        str | None, Option(metavar="KEY", help="The key itself, which this machine's other users can see.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN...", help="Web pages that may use it, such as http://localhost:3000."),
    ] = None,
) -> None:
    """Attest a host's TEE, and offer its model here by OpenAI's API.

    Give a client the address that it prints, followed by /v1, as its base URL.
    """
    import asyncio

    from client_tee.protocol.party_messages import MAX_PAD
    from grt.hosted.adapter_choice import AdapterChoice
    from grt.hosted.client import HostedClient, ModelRequirements
    from grt.hosted.digests import parse_digest
    from grt.hosted.party import HostingParty
    from grt.hosted.proxy.access import Access, is_loopback
    from grt.hosted.proxy.server import running
    from grt.hosted.proxy.summary import describe

    if not 1 <= pad <= MAX_PAD:
        raise InputError(f"--pad must be from 1 to {MAX_PAD:,}, not {pad}")
    model = parse_digest(model, "model")
    access = Access(_read_key(api_key, api_key_file), allow_origin or ())
    access.require_safe_on(address)
    party = HostingParty()
    adapter = AdapterChoice.of(party, adapter_owner, adapter_digest)
    client = HostedClient(url, party, ModelRequirements(owner, model, alone, allow_unconfined, adapter))

    async def serve() -> None:
        try:
            _say(describe(await _attest(client)))
            listener, local_url = open_listener(address, port, "http")
            with listener:
                async with running(client, listener, access, pad):
                    if not is_loopback(address):
                        _say("PROMPTS AND THE KEY REACH THIS PROXY UNENCRYPTED; put TLS in front of it")
                    stopped = asyncio.Event()
                    for number in (signal.SIGINT, signal.SIGTERM):
                        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
                    emit(f"listening on {local_url}")
                    await stopped.wait()
        finally:
            await client.close()

    asyncio.run(serve())


def _read_key(given: str | None, file: Path | None) -> str | None:
    if file is None:
        return os.environ.get(KEY_VARIABLE) if given is None else given
    if given is not None:
        raise InputError("--api-key and --api-key-file both give the key; leave one out")
    if not (key := read_file(file, _MAX_KEY_FILE_SIZE, "key file").decode(errors="replace").strip()):
        raise InputError(f"{file} is empty; write the key into it")
    return key


async def _attest(client: "HostedClient") -> "VerifiedModel":
    """Connects, after waiting a while for a host that is busy."""
    import asyncio

    from grt.hosted.errors import HostBusy

    deadline, said = time.monotonic() + _BUSY_SECONDS, False
    while True:
        try:
            return await client.connect()
        except HostBusy as error:
            if time.monotonic() >= deadline:
                raise
            if not said:
                _say(f"waiting for up to {_BUSY_SECONDS:.0f} s, since {str(error).partition(';')[0]}")
                said = True
        await asyncio.sleep(_PAUSE_SECONDS)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
