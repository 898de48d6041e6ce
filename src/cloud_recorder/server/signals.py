"""Runs a server until a signal stops it, for `grt serve` and `grt host`.

SIGTERM drains the server: it admits nobody more, and lets the work under way finish. SIGINT, or a second
SIGTERM, ends it at once.
"""

import asyncio
import gc
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from cloud_recorder.server.logs import log

_COLLECT_SECONDS = 2.0


class Drainable(Protocol):
    async def drain(self) -> None: ...


def _collect_garbage_regularly() -> None:
    """Frees the reference cycles that ended connections leave.

    Python would let them pile up, since it cannot see how large their buffers are.
    """
    gc.collect()
    asyncio.get_running_loop().call_later(_COLLECT_SECONDS, _collect_garbage_regularly)


async def serve_until_signal(
    running: AbstractAsyncContextManager[Drainable], on_ready: Callable[[], None]
) -> None:
    """Serves until it is stopped. Calls `on_ready` once peers can connect."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    async with running as server:
        gc.freeze()  # so that a full collection takes a moment, and does not hold up the event loop
        _collect_garbage_regularly()
        on_ready()
        if await signals.get() == signal.SIGTERM:
            ends = (asyncio.create_task(server.drain()), asyncio.create_task(signals.get()))
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    log("stopped")
