"""`grt host`, the command that serves a sealed model. It has one flag for each field of `HostSettings`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli.listening import open_listener
from grt.cli.output import emit
from grt.cli.server_settings import Config, Flag, offer_as_flags, read_settings
from grt.home.folder import Home
from grt.hosted.host.settings import READER


def host(
    model: Annotated[Path, Argument(metavar="FILE", help="The model, as `grt seal model` left it.")],
    adapter: Annotated[
        Path | None,
        Option(metavar="FILE", help="Serve it with this adapter, as `grt seal adapter` left it."),
    ] = None,
    config: Config = None,
    **flags: Flag,
) -> None:
    """Serve a sealed model, without seeing its weights or any user's data.

    An option like --queue-seconds is also GRT_HOST_QUEUE_SECONDS, and queue_seconds in the file.
    """
    import asyncio

    from cloud_recorder.server.logs import json_lines
    from cloud_recorder.server.signals import serve_until_signal
    from grt.hosted.host.daemon import running

    chosen = read_settings(READER, config, flags)
    listener, address = open_listener(chosen.host, chosen.port, "http")
    with listener, json_lines(2):
        server = running(Home.locate(), model, listener, chosen, adapter)
        asyncio.run(serve_until_signal(server, lambda: emit(f"listening on {address}")))


offer_as_flags(host, READER, host="H", server="URL", proxy="URL", engine="ENGINE")
