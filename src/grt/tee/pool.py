"""Keeps several recordings of a model loaded at once, so that going between them reloads no weights.

A recording fixes where the weights lie in the GPU's memory and how they are packed, so two recordings cannot
share them. Each therefore stays in a TEE of its own. A secure world takes seconds to boot, so on that
platform there is only one, and going between recordings reloads the weights.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from grt.home.folder import Home
from grt.tee.client import Tee
from grt.tee.platforms import DEFAULT_PLATFORM, Platform

if TYPE_CHECKING:
    from grt.model import Split

MAX_SET_ASIDE = 7
MAX_WEIGHT_BYTES_SET_ASIDE = 1 << 30


class TeePool:
    """The TEE in use, and those that have been set aside with a model loaded. The first boots at once."""

    def __init__(self, home: Home, engine: str | None, platform: str = DEFAULT_PLATFORM) -> None:
        self._home = home
        self._current = Tee(home, engine, platform=platform)
        self._aside: list[Tee] = []  # The least recently used comes first.

    @property
    def current(self) -> Tee:
        """The TEE in use. One that has died is replaced."""
        if not self._current.alive:
            self._current.close()
            self._current = self._boot(self._current.platform)
        return self._current

    def set_aside(self) -> None:
        """Keeps the loaded model if there is room for it, and goes on with another TEE.

        To make room, the TEEs that have gone unused for longest give their models up.
        """
        split = self._current.loaded
        if (
            split is None
            or split.weight_bytes > MAX_WEIGHT_BYTES_SET_ASIDE
            or self._current.platform != "process"
        ):
            return
        freed = self._make_room(split.weight_bytes)
        following = freed.pop() if freed else self._boot()
        for tee in freed:
            tee.close()
        self._aside.append(self._current)
        self._current = following

    @contextlib.contextmanager
    def sparing_current(self) -> Iterator[None]:
        """Puts a new TEE in use for the block if the one in use holds a model, which would else be lost."""
        spared = self.current
        if not spared.loaded:
            yield
            return
        from grt_trust.attestation.policy import read_policy_file

        with self._home.reporting():
            allowed = read_policy_file(self._home.folder).this_device.platforms
        # A process TEE boots sooner, but opens no recording unless the policy allows its platform.
        self._current = self._boot(spared.platform if allowed and "process" not in allowed else "process")
        try:
            yield
        finally:
            borrowed, self._current = self._current, spared
            borrowed.close()

    @contextlib.contextmanager
    def for_recording(self) -> Iterator[Tee]:
        """Yields the TEE in use, or a process TEE for the block if that one's platform cannot record."""
        if self._current.platform == "process":
            yield self.current
        else:
            with self._boot() as tee:
                yield tee

    def skeletons_aside(self) -> list[bytes]:
        return [split.skeleton for tee in self._aside if (split := tee.loaded)]

    def resume(self, skeleton: bytes) -> Split | None:
        """Makes the TEE that holds this skeleton the one in use. Returns its model, or None if none does."""
        for tee in self._aside:
            if (split := tee.loaded) and split.skeleton == skeleton:
                self._aside.remove(tee)
                if self._current.loaded:
                    self._aside.append(self._current)
                else:
                    self._current.close()
                self._current = tee
                return split
        return None

    def close_unneeded(self, is_unneeded: Callable[[Split], bool]) -> None:
        """Ends the TEEs that are set aside with a model that will not be needed again."""
        for tee in list(self._aside):
            if not (split := tee.loaded) or is_unneeded(split):
                self._aside.remove(tee)
                tee.close()

    def close(self) -> None:
        self.close_unneeded(lambda _: True)
        self._current.close()

    def kill_current(self) -> None:
        self._current.kill()

    def _boot(self, platform: Platform = "process") -> Tee:
        return Tee(self._home, self._current.engine.name, platform=platform)

    def _make_room(self, weight_bytes: int) -> list[Tee]:
        freed = []
        while (
            len(self._aside) == MAX_SET_ASIDE
            or self._bytes_aside() + weight_bytes > MAX_WEIGHT_BYTES_SET_ASIDE
        ):
            freed.append(self._aside.pop(0))
        return freed

    def _bytes_aside(self) -> int:
        return sum(split.weight_bytes for tee in self._aside if (split := tee.loaded))
