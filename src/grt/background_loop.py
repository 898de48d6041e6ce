"""Defines `BackgroundLoop`, on which blocking code runs coroutines, even inside another event loop."""

import asyncio
import contextlib
import copy
import os
import selectors
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from grt.errors import Error

_Result = TypeVar("_Result")


class BackgroundLoop:
    """An event loop in a thread of its own. Closing or collecting it cancels its tasks, and lets them end.

    A forked child has no such thread, and must make another loop.
    """

    def __init__(self, name: str) -> None:
        self.is_inherited = False  # whether this process is a fork of the one that made it
        # An epoll object would be shared with forks, whose clean-up could then deafen this loop.
        self._selector = selectors.PollSelector()
        self._loop = loop = asyncio.SelectorEventLoop(self._selector)
        self._thread = threading.Thread(target=_serve, args=(loop,), name=name, daemon=True)
        self._stop = weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)
        self._stop.atexit = False  # The exit closes its sockets, and by then no thread may start.
        self._thread.start()
        _loops.add(self)

    def run(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Waits for `work`, even inside another event loop. A Ctrl-C cancels it."""
        outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return outcome.result()
        except Error as error:
            # A task may still hold the error, and through its traceback would keep this loop alive for ever.
            raise copy.copy(error.with_traceback(None)) from None
        finally:
            outcome.cancel()

    def close(self) -> None:
        if self._stop():
            self._thread.join()

    def _disown(self) -> None:
        """Lets go of a fork's copies of the sockets, which would keep the parent's connections open."""
        if self._stop.detach():
            # Their objects still own the numbers, so those are replaced and not closed.
            nothing = os.open(os.devnull, os.O_RDWR)
            for key in self._selector.get_map().values():
                os.dup2(nothing, key.fd, inheritable=False)
            os.close(nothing)
        self.is_inherited = True


def run_in_own_loop(
    work: Coroutine[Any, Any, _Result], on_interrupt: Callable[[], None] | None = None
) -> _Result:
    """Runs `work` on a new loop, and waits for it to end. A Ctrl-C calls `on_interrupt`, and cancels it."""
    with contextlib.closing(BackgroundLoop("grt-loop")) as loop:
        try:
            return loop.run(work)
        except BaseException as error:
            if on_interrupt and not isinstance(error, Exception):
                on_interrupt()
            raise


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        loop.run_forever()


def _disown_all() -> None:
    for loop in _loops:
        loop._disown()


_loops: weakref.WeakSet[BackgroundLoop] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
