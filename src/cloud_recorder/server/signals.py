"""A recorder's life as a service: SIGTERM drains it, and SIGINT or a second SIGTERM ends it at once."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from pathlib import Path

from cloud_recorder.server.daemon import running
from cloud_recorder.server.logs import log
from cloud_recorder.server.settings import RecorderSettings

_COLLECT_SECONDS = 2.0


def _keep_collecting() -> None:
    """Ended connections leave cycles, which Python would let pile up, since it cannot see their buffers."""
    gc.collect()
    asyncio.get_running_loop().call_later(_COLLECT_SECONDS, _keep_collecting)


async def serve_until_signal(
    home: Path, listener: socket.socket, settings: RecorderSettings, on_ready: Callable[[], None]
) -> None:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running(home, listener, settings) as daemon:
        gc.freeze()  # so that a full collection takes a moment, and does not hold up the event loop
        _keep_collecting()
        on_ready()
        if await signals.get() == signal.SIGTERM:
            ends = (asyncio.create_task(daemon.drain()), asyncio.create_task(signals.get()))
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    log("stopped")
