"""Implements `grt host`, which serves a sealed model to the users whom its owner admits."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from grt.cli import options
from grt.cli.output import emit
from grt.home.folder import Home


def host(
    model: Annotated[Path, Argument(metavar="FILE", help="The model, as `grt seal model` left it.")],
    address: Annotated[str, Option("--host", metavar="H")] = "127.0.0.1",
    port: int = 8471,
    server: options.Server = None,
) -> None:
    """Serve a sealed model, without seeing its weights or any user's data."""
    import asyncio

    from cloud_recorder.server.daemon import listen
    from grt.hosted.host.daemon import running
    from grt.sealed.model_file import HostedFile

    async def serve() -> None:
        with listen(address, port) as listener:
            async with running(Home.locate(), HostedFile(model), listener, server):
                emit(f"listening on http://{address}:{listener.getsockname()[1]}")
                await asyncio.Event().wait()

    asyncio.run(serve())
