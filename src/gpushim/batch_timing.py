"""Times how the TEE runs each batch of the tunnel's items, for the timeline of a recording.

The timings go to the untrusted host, so they hold no register's value and no memory.
"""

import time
from typing import TYPE_CHECKING, Literal

import msgspec

from gpushim.messages import Batch, CloudTimes, Report, WriteBack

if TYPE_CHECKING:  # The host reads a `BatchRun`, and needs no shim.
    from gpushim.shim import GpuShim

MAX_TIMED_BATCHES = 20_000

# A batch is "dropped" if it belongs to an epoch that a misprediction has already ended.
Outcome = Literal["ran", "mispredicted", "dropped"]


class BatchRun(msgspec.Struct, array_like=True, frozen=True):
    """The times and counts of one batch on the device."""

    started: float  # by the monotonic clock, which the host shares
    ended: float
    outcome: Outcome
    accesses: int
    submissions: int
    awaited_in: str | None  # the driver's function, if the recorder waits for the answer
    cloud: CloudTimes | None


class Stopwatch:
    """A wrapper around a `GpuShim` that times its first MAX_TIMED_BATCHES batches."""

    def __init__(self, shim: "GpuShim") -> None:
        self._shim = shim
        self._runs: list[BatchRun] = []
        self._remaining = MAX_TIMED_BATCHES

    def execute(self, batch: Batch) -> list[WriteBack | Report]:
        if not self._remaining:
            return self._shim.execute(batch)
        self._remaining -= 1
        stats = self._shim.stats
        accesses_before = stats.register_accesses
        submissions_before = stats.submissions
        epoch = stats.mispredictions  # each misprediction starts a new epoch
        started = time.monotonic()
        replies = self._shim.execute(batch)
        outcome: Outcome = "ran" if stats.mispredictions == epoch else "mispredicted"
        self._runs.append(
            BatchRun(
                started,
                time.monotonic(),
                "dropped" if batch.epoch < epoch else outcome,
                stats.register_accesses - accesses_before,
                stats.submissions - submissions_before,
                batch.awaited.origin if batch.awaited else None,
                batch.times,
            )
        )
        return replies

    def take(self) -> list[BatchRun]:
        """Returns the timings made since the last call."""
        runs = self._runs
        self._runs = []
        return runs
