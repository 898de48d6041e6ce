"""`grt serve`."""

import asyncio
import logging
import signal
import socket
from typing import Annotated

from typer import Option

from grt.cli.output import emit
from grt.errors import InputError, as_user_errors
from grt.home import Home

DEFAULT_PORT = 8470


def serve(
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="P", help="0 picks a free port.")] = DEFAULT_PORT,
) -> None:
    """Run the recorder. It needs a C compiler, and no GPU."""
    from cloud_recorder.daemon import listen
    from gpustack.toolchain import ToolchainError

    home = Home.locate()
    home.ensure()
    try:
        listener = listen(host, port)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}, port {port}: {cause}; change --host or --port") from None
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        with listener, as_user_errors():
            asyncio.run(_serve(home, host, listener))
    except ToolchainError as error:
        raise InputError(str(error)) from None


async def _serve(home: Home, host: str, listener: socket.socket) -> None:
    from cloud_recorder.daemon import running

    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with running(home.folder, listener):
        shown = f"[{host}]" if ":" in host else host
        emit(f"listening on ws://{shown}:{listener.getsockname()[1]}")
        await stop.wait()
