"""Releases a model again after its host has restarted, with nobody there to read what is approved.

So it goes no further than the owner has: the same device, the latest order, the policy as it is now, and a
stated number of times. A host can feign a restart for fresh budgets, so every key that leaves is counted.
"""

import asyncio
import functools
import time

from client_tee.protocol.party_messages import Status
from grt.errors import Error, LinkError, TrustError
from grt.hosted.errors import HostChanged
from grt.hosted.link import TeeLink
from grt.hosted.owner import Superseded
from grt.hosted.releaser import Releaser
from grt.hosted.standing_orders import Order
from grt.sealed.manifest_summary import counted, time_text
from grt_trust.os.text import printable

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 10.0
_PAUSE_AFTER_FAILED_LOAD = 2.0  # It doubles, so that a recorder's short outage does not use up the releases.
_LONGEST_PAUSE_AFTER_FAILED_LOAD = 300.0
_ORDER_SECONDS = 1.0  # between two looks at the order, for a withdrawal, an expiry or a revocation

_WITHDRAWN = "the owner has withdrawn the model"


class _Over(Exception):
    """The watch has come to its proper end, for the reason given."""


class Watch:
    def __init__(self, releaser: Releaser, device: str, times: int) -> None:
        self._releaser = releaser
        self._device = device
        self._times = times
        self._pause = _FIRST_PAUSE
        self._failed_loads = 0  # in a row
        self._last_note = ""
        self._signer_of = functools.lru_cache(maxsize=1)(releaser.party.signer_of)
        self._link: TeeLink | None = None  # while it only listens to a TEE that holds the key

    async def run(self) -> str:
        """Returns the reason for which it has ended. A TEE that it must refuse ends it with that error."""
        following = asyncio.create_task(self._follow_host())
        try:
            while not (await asyncio.wait([following], timeout=_ORDER_SECONDS))[0]:
                self._order()
                self._require_unrevoked()
            return following.result()
        except _Over as over:
            return str(over)
        finally:
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    def _order(self) -> Order:
        """Reads the owner's latest order, and ends the watch if that leaves nothing to release."""
        order = self._releaser.orders.latest(self._device)
        if order is None:
            raise _Over(_WITHDRAWN)
        if (expires := order.terms.expires) is not None and time.time() >= expires:
            raise _Over(f"the release expired at {time_text(expires)}")
        return order

    def _require_unrevoked(self) -> None:
        """Old lists do not end a watch, since each release is held to their age anew."""
        if (link := self._link) and link.status:
            try:
                link.require_unrevoked(self._signer_of(tuple(link.status.recorder)), by_recent_lists=False)
            except TrustError as error:
                error.args = (f"{error}; THE TEE STILL HOLDS THE KEY, and the watch has ended",)
                raise

    async def _follow_host(self) -> str:
        releaser = self._releaser
        spent = f"it has released the model again {counted(self._times, 'time')}, which is its limit"
        while releaser.keys_sent < self._times:
            try:
                async with releaser.connect(self._order().allow_unconfined) as link:
                    await self._visit(link)
            except (LinkError, Superseded) as error:
                if releaser.keys_sent == self._times:
                    raise
                self._note(f"{error}; the watch keeps trying")
            if releaser.keys_sent < self._times:
                await asyncio.sleep(self._pause)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return f"{spent}; after the host's next restart, run `grt release` yourself"

    async def _visit(self, link: TeeLink) -> None:
        """Releases the model if the TEE lacks it, and then stays connected for as long as the TEE has it."""
        if link.tee.id != self._device:
            raise HostChanged(
                f"the host now shows device {link.tee.id}, and not {self._device}, so the watch has released "
                "nothing to it; if you expect that, run `grt release` yourself"
            )
        status = await link.expect(Status)
        if status.phase != "waiting":
            self._note("the TEE holds the key")
        elif not await self._release(link, status) or self._releaser.keys_sent == self._times:
            return
        self._pause = _FIRST_PAUSE
        self._link = link
        try:
            while link.status and link.status.phase != "waiting":
                if link.status.notice:
                    self._note(printable(link.status.notice))
                await link.receive()
        except LinkError:
            raise
        except Error as error:  # The TEE dismisses all the owner's links when another command's load fails.
            self._note(f"the TEE has lost the key: {error}")
            return
        finally:
            self._link = None
        raise _Over(_WITHDRAWN)  # perhaps from a copy of this home

    async def _release(self, link: TeeLink, status: Status) -> bool:
        """Returns whether the TEE holds the key. If a key leaves in vain, the last such failure is raised."""
        releaser, number = self._releaser, self._releaser.keys_sent + 1
        which = f"release {number} of {self._times}"
        try:
            report = await releaser.carry_out(link, status, self._order())
        except Error as error:
            if releaser.keys_sent < number:
                raise
            error.args = (f"the watch's {which} failed, and counts since the key has left: {error}",)
            if number == self._times:
                raise
            self._note(str(error))
            self._pause = min(
                _PAUSE_AFTER_FAILED_LOAD * 2 ** min(self._failed_loads, 10), _LONGEST_PAUSE_AFTER_FAILED_LOAD
            )
            self._failed_loads += 1
            return False
        self._failed_loads = 0
        state = (
            f"the model is ready, recorded by {report.recorder}"
            if report.phase == "ready"
            else report.phase_line()
        )
        self._note(f"{which}: {state}, and budgets start anew")
        return True

    def _note(self, text: str) -> None:
        if text != self._last_note:  # A host may be down for days.
            self._last_note = text
            self._releaser.listener.note(text)
