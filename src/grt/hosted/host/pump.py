"""Defines `Pump`, whose threads keep one TEE at work: one relays, and one loads each release.

While the TEE has work, each `Relay` follows the last answer at once, without waiting for the event loop.
"""

import asyncio
import contextlib
import queue
import threading
import time
from collections.abc import Callable

from client_tee.protocol.commands import Relay, Relayed
from grt.hosted.host.connection import cost_of
from grt.hosted.host.hosting_tee import HostingTee, Outdated

_IDLE_SECONDS = 1.0  # The TEE notices an expiry, and the host a new list, only with a `Relay`.
_MAX_RECEIVED = 8 << 20  # in one `Relay`, of all connections together


class Pump:
    """Use it from the event loop, which is also where its callbacks run."""

    def __init__(
        self,
        tee: HostingTee,
        on_relayed: Callable[[Relay, Relayed], None],
        on_load: Callable[[float, Exception | None], None],
    ) -> None:
        """`on_load` is given the seconds that a load took, and its error if it failed."""
        self._loop = asyncio.get_running_loop()
        # Once this has a result, the TEE is of no more use.
        self.failure: asyncio.Future[Exception] = self._loop.create_future()
        self._tee = tee
        self._on_relayed = on_relayed
        self._on_load = on_load
        self._news: queue.SimpleQueue[Relay] = queue.SimpleQueue()
        self._releases: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # to load; None ends the thread
        self._is_stopped = False
        # Nothing waits for these threads, since a load may go on trying a recorder for minutes.
        for name, work in (("grt-pump", self._relay_until_stopped), ("grt-load", self._load_releases)):
            threading.Thread(target=work, name=name, daemon=True).start()

    def tell(self, news: Relay) -> None:
        """Adds news to the next `Relay`. Once any says `draining`, all later ones do."""
        self._news.put(news)

    def stop(self) -> None:
        """Ends the callbacks at once, and each thread as soon as it notices."""
        self._is_stopped = True
        self._news.put(Relay())
        self._releases.put(None)

    def _relay_until_stopped(self) -> None:
        busy = draining = False
        last_release = None
        try:
            while not self._is_stopped:
                news = self._gather_news(draining, wait=not busy)
                relayed = self._tee.relay(news)
                busy, draining = relayed.busy, news.draining
                if relayed.phase == "loading" and relayed.releases != last_release:
                    last_release = relayed.releases
                    self._releases.put(last_release)
                self._call_in_loop(self._on_relayed, news, relayed)
        except Exception as error:
            self._call_in_loop(self.failure.set_result, error)

    def _gather_news(self, draining: bool, wait: bool) -> Relay:
        news, size = Relay(draining=draining), 0
        with contextlib.suppress(queue.Empty):
            while size < _MAX_RECEIVED:
                more = self._news.get(wait, _IDLE_SECONDS)
                wait = False
                news.opened += more.opened
                news.received += more.received
                news.closed += more.closed
                news.draining |= more.draining
                size += sum(cost_of(piece) for _, piece in more.received)
        return news

    def _load_releases(self) -> None:
        while (release := self._releases.get()) is not None:
            started = time.monotonic()
            try:
                self._tee.load_model(release)
            except Outdated:
                continue
            except Exception as error:
                self._call_in_loop(self._on_load, time.monotonic() - started, error)
            else:
                self._call_in_loop(self._on_load, time.monotonic() - started, None)
            self._news.put(Relay())  # The TEE has news for the owner.

    def _call_in_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        def call() -> None:
            if not self._is_stopped:
                callback(*arguments)

        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(call)
