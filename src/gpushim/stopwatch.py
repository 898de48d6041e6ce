"""Times the batches of a recording, for its timeline. It notes no register's value and no memory."""

import time
from typing import Literal

import msgspec

from gpushim.device import GpuShim
from gpushim.messages import Batch, CloudTimes, Commit, Report, WriteBack

MAX_TIMED_BATCHES = 20_000


class BatchRun(msgspec.Struct, array_like=True, frozen=True):
    started: float  # by the monotonic clock, which the host shares
    ended: float
    outcome: Literal["ran", "mispredicted", "dropped"]
    accesses: int
    submissions: int
    awaited_in: str | None  # the driver's function, if the cloud waits for the answer
    cloud: CloudTimes | None


class Stopwatch:
    def __init__(self, shim: GpuShim) -> None:
        self._shim = shim
        self._runs: list[BatchRun] = []
        self._room = MAX_TIMED_BATCHES

    def execute(self, batch: Batch) -> list[WriteBack | Report]:
        if not self._room:
            return self._shim.execute(batch)
        self._room -= 1
        tally = self._shim.tally
        accesses, submissions, epoch = tally.register_accesses, tally.submissions, tally.mispredictions
        started = time.monotonic()
        replies = self._shim.execute(batch)
        last = batch.items[-1] if batch.items else None
        self._runs.append(
            BatchRun(
                started,
                time.monotonic(),
                "dropped"
                if batch.epoch < epoch
                else "mispredicted"
                if tally.mispredictions > epoch
                else "ran",
                tally.register_accesses - accesses,
                tally.submissions - submissions,
                last.origin if isinstance(last, Commit) and last.awaited else None,
                batch.times,
            )
        )
        return replies

    def take(self) -> list[BatchRun]:
        runs, self._runs = self._runs, []
        return runs
