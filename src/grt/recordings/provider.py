"""Provides recordings to the host: from the home's cache if possible, and otherwise from a recorder.

The device's TEE takes part in every recording and verifies every cached one, so the provider owns a TEE too.
Sessions, commands, trainers and benchmarks each hold one provider.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Self

from grt.errors import InputError, LinkError, TrustError
from grt.home.folder import Home
from grt.recordings.cache import RecordingCache, mark_used
from grt.recordings.recording import Recording, RecordOptions, record_skeleton
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.tee.client import Tee
from grt.tee.platforms import DEFAULT_PLATFORM
from grt.tee.pool import TeePool

if TYPE_CHECKING:
    from grt.model import Split, SplittableModel
    from grt.recordings.remote.relay import Progress


class RecordingProvider:
    """A TEE, the home's cache and a route to a recorder.

    The TEE starts to boot at once, in the background. Use a provider from one thread at a time.
    """

    def __init__(
        self,
        home: Home,
        server: str | None = None,
        offline: bool = False,
        engine: str | None = None,
        proxy: str | None = None,
        platform: str = DEFAULT_PLATFORM,
    ) -> None:
        self.home = home
        self.recorder = RecorderEndpoint(home, server, proxy)
        self.cache = RecordingCache(home)
        self.offline = offline
        self.tees = TeePool(home, engine, platform)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.tees.kill_current()
        self.close()

    @property
    def tee(self) -> Tee:
        """Returns the TEE, after starting a new one if the last has died."""
        return self.tees.current

    def close(self) -> None:
        try:
            self.tees.close()
        finally:
            self.recorder.close()

    def record(self, skeleton: bytes, options: RecordOptions, progress: Progress | None = None) -> Recording:
        """Records a skeleton, without reading or writing the cache."""
        if self.offline:
            raise LinkError("no recording is cached for these shapes; record them while online")
        self.recorder.warm_up()
        with self.tees.for_recording() as tee:
            return record_skeleton(self.home, tee, self.recorder, skeleton, options, progress)

    def record_and_keep(
        self, model_name: str, split: Split, options: RecordOptions, progress: Progress | None = None
    ) -> Recording:
        """Makes a new recording of `split`, and caches it if it can."""
        recording = self.record(split.skeleton, options, progress)
        with contextlib.suppress(InputError):  # A full or read-only home only means recording again.
            self.cache.store(recording, model_name, split, options)
        return recording

    def open_or_record(
        self,
        model: SplittableModel,
        model_name: str,
        split: Split,
        options: RecordOptions,
        progress: Progress | None = None,
        any_chain: bool = False,
    ) -> Recording | None:
        """Opens a recording of `split` in the TEE. Returns it if it is new, and None if it was cached.

        A cached recording with another number of jobs in each submission is used if `any_chain` is set, or
        if recording fails.
        """
        if self.open_cached(split, options, any_chain):
            return None
        try:
            recording = self.record_and_keep(model_name, split, options, progress)
        except (LinkError, InputError) as error:  # InputError: a local recorder may lack a C compiler.
            if self._open_any(self.cache.any_for(split.skeleton, options.driver)):
                return None  # Any chain length computes the same results.
            if cached := self.cache.describe(model):
                raise type(error)(f"{error} ({cached})") from None
            raise
        self.tee.open(recording.data)
        return recording

    def open_cached(self, split: Split, options: RecordOptions, any_chain: bool) -> bool:
        """Opens a cached recording of `split` in the TEE, and returns whether there is one."""
        path = self.cache.path(split.skeleton, options)
        if path.exists() and self._open_any([path]):
            return True
        return any_chain and self._open_any(self.cache.any_for(split.skeleton, options.driver))

    def _open_any(self, paths: Iterable[Path]) -> bool:
        """Opens the first of these files that the TEE accepts, and returns whether there was one."""
        for path in paths:
            with contextlib.suppress(InputError, TrustError):  # A missing or damaged file is a cache miss.
                self.tee.open(Recording.load(path).data)
                mark_used(path)
                return True
            self.tee.abandon()  # This raises if the fault was the TEE's, and not the file's.
        return False
