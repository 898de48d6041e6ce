"""Times the batches of a recording, for its timeline. It notes no register's value and no memory."""

import time
from typing import Literal

import msgspec

from gpushim.messages import Batch, CloudTimes, Report, WriteBack
from gpushim.shim import GpuShim

MAX_TIMED_BATCHES = 20_000

Outcome = Literal["ran", "mispredicted", "dropped"]


class BatchRun(msgspec.Struct, array_like=True, frozen=True):
    started: float  # by the monotonic clock, which the host shares
    ended: float
    outcome: Outcome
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
        stats = self._shim.stats
        accesses, submissions, epoch = stats.register_accesses, stats.submissions, stats.mispredictions
        started = time.monotonic()
        replies = self._shim.execute(batch)
        outcome: Outcome = "ran" if stats.mispredictions == epoch else "mispredicted"
        self._runs.append(
            BatchRun(
                started,
                time.monotonic(),
                "dropped" if batch.epoch < epoch else outcome,
                stats.register_accesses - accesses,
                stats.submissions - submissions,
                batch.awaited.origin if batch.awaited else None,
                batch.times,
            )
        )
        return replies

    def take(self) -> list[BatchRun]:
        runs, self._runs = self._runs, []
        return runs
