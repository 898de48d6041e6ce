"""Making a recording."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from client_tee.protocol.commands import Exchange, Record
from gpushim.messages import DEFAULT_DRIVER, Request
from gpushim.modes import DEFAULT_MODE, MAX_INJECTED_MISPREDICTIONS, MODES
from grt.errors import Error, InputError
from grt.files import StrPath, read_file, whole_file
from grt.home.folder import Home
from grt.recordings.remote.endpoint import RecorderEndpoint
from grt.recordings.remote.link_emulator import Link
from grt.recordings.remote.retries import with_retries
from grt.tee.client import MAX_RECORDING_SIZE, Tee

if TYPE_CHECKING:
    from grt.recordings.remote.relay import Progress, RelayResult

MAX_CHAIN = 1 << 20

# Besides the socket's: TLS, and the request itself.
_CHANNEL_ROUND_TRIPS = 2


@dataclass(frozen=True)
class Recording:
    """A signed recording. It is verified when a TEE opens it."""

    data: bytes = field(repr=False)
    report: Mapping[str, Any] = field(default_factory=dict)  # what `grt record --json` prints
    timeline: bytes | None = field(default=None, repr=False)  # Perfetto's JSON, if it was asked for

    @classmethod
    def load(cls, path: StrPath) -> Recording:
        return cls(read_file(path, MAX_RECORDING_SIZE, "recording"))

    def save(self, path: StrPath) -> None:
        with whole_file(path) as file:
            file.write(self.data)


@dataclass(frozen=True)
class RecordOptions:
    mode: str = DEFAULT_MODE
    link: Link | None = None
    chain: int = 1
    cold: bool = False
    injected_mispredictions: int = 0
    driver: str = DEFAULT_DRIVER
    timed: bool = False

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise InputError(f"there is no mode {self.mode!r}; choose one of {', '.join(MODES)}")
        if not re.fullmatch(r"[\w.-]{1,40}", self.driver, re.ASCII):
            raise InputError(f"{self.driver!a} is not a driver's name; try mali")
        if not 0 <= operator.index(self.chain) <= MAX_CHAIN:
            raise InputError(f"a chain cannot have {self.chain} jobs; choose 1 to {MAX_CHAIN}, or 0 for all")
        if not 0 <= self.injected_mispredictions <= MAX_INJECTED_MISPREDICTIONS:
            raise InputError(f"choose 0 to {MAX_INJECTED_MISPREDICTIONS} mispredictions to inject")
        if self.injected_mispredictions and not MODES[self.mode].speculates:
            raise InputError(f"mode {self.mode} predicts nothing; inject mispredictions in mds or pipelined")


def record_skeleton(
    home: Home,
    tee: Tee,
    recorder: RecorderEndpoint,
    skeleton: bytes,
    options: RecordOptions,
    progress: Progress | None = None,
) -> Recording:
    from grt.recordings.remote.relay import relay  # aiohttp is slow to import, and a replay needs none

    predicts = MODES[options.mode].speculates
    known = home.read_history(options.driver) if predicts else b""
    history = b"" if options.cold else known
    request = Request(
        skeleton,
        options.mode,
        options.chain,
        options.driver,
        history,
        options.injected_mispredictions,
        options.timed,
    )

    def attempt() -> RelayResult:
        greeting = tee.invoke(Record(request), Exchange).ciphertext
        try:
            return relay(tee, greeting, recorder.route(), options.link, progress, options.timed)
        except Error:
            tee.abandon()
            raise

    carried, attempts = with_retries(attempt)
    if predicts and history == known:  # a cold run must not erase what earlier runs have taught
        home.write_history(carried.recorded.history, options.driver)
    data, report = carried.recorded.recording, _report(options, carried) | {"attempts": attempts}
    return Recording(data, report, carried.timeline.encode(data, report) if carried.timeline else None)


def _report(options: RecordOptions, carried: RelayResult) -> dict[str, Any]:
    recorded, stats = carried.recorded, carried.recorded.stats
    return {
        "mode": options.mode,
        "sku": recorded.sku,
        "jobs": recorded.jobs,
        "register_accesses": stats.register_accesses,
        "commits": stats.commits,
        "speculated_commits": stats.speculated_commits,
        "mispredictions": stats.mispredictions,
        "injected_mispredictions": recorded.cloud_stats.injected_mispredictions,
        "polls_offloaded": stats.polls_offloaded,
        "blocking_round_trips": carried.socket_round_trips + _CHANNEL_ROUND_TRIPS + stats.reports,
        "memory_sync_bytes": stats.memory_sync_bytes,
        "bytes_sent": carried.bytes_sent,
        "bytes_received": carried.bytes_received,
        "seconds": carried.seconds,
        "cloud_peak_memory_bytes": recorded.cloud_stats.peak_memory,
        "device_busy_seconds": stats.busy_seconds,
        "recording_bytes": len(recorded.recording),
        "speculated_commits_by_origin": stats.speculated_by_origin,
        "awaited_commits_by_origin": stats.awaited_by_origin,
    }
