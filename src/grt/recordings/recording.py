"""Makes a recording, on the host's side, and defines the `Recording` that users get and its options.

`record_skeleton` has the TEE ask a recorder for a recording of a skeleton (a model without its weights and
names). It relays their messages, tries again after a passing failure, and writes the report.
"""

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
from grt.recordings.remote.link import Link
from grt.recordings.remote.retries import with_retries
from grt.tee.client import MAX_RECORDING_SIZE, Tee

if TYPE_CHECKING:
    from grt.recordings.remote.relay import Progress, RelayResult

MAX_CHAIN = 1 << 20

# Once the WebSocket is open, the TLS handshake takes one round trip, and the request takes another.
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
    """The choices for making a recording. An invalid one raises InputError."""

    mode: str = DEFAULT_MODE
    link: Link | None = None  # a network to emulate
    chain: int = 1  # jobs in each submission, or 0 for all
    cold: bool = False  # ignores the device's history of predictions, and the recorder's prior
    injected_mispredictions: int = 0
    driver: str = DEFAULT_DRIVER
    timed: bool = False  # also makes a timeline

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise InputError(f"there is no mode {self.mode!r}; choose one of {', '.join(MODES)}")
        if not re.fullmatch(r"[\w.-]{1,40}", self.driver, re.ASCII):
            raise InputError(f"{self.driver!a} is not a driver's name; try mali")
        if not 0 <= operator.index(self.chain) <= MAX_CHAIN:
            raise InputError(f"a chain must have 1 to {MAX_CHAIN} jobs, or 0 for all, not {self.chain}")
        if not 0 <= self.injected_mispredictions <= MAX_INJECTED_MISPREDICTIONS:
            raise InputError(
                f"the number of mispredictions to inject must be from 0 to {MAX_INJECTED_MISPREDICTIONS}, "
                f"not {self.injected_mispredictions}"
            )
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
    """Records `skeleton` on the TEE's GPU, and updates the history of predictions in `home`."""
    # aiohttp and cryptography are slow to import, and a replay needs neither.
    from grt.home.revocation_lists import ListReceiver
    from grt.recordings.remote.relay import relay

    predicts = MODES[options.mode].speculates
    stored_history = home.read_history(options.driver) if predicts else b""
    history = b"" if options.cold else stored_history
    request = Request(
        skeleton,
        options.mode,
        options.chain,
        options.driver,
        history,
        options.injected_mispredictions,
        options.timed,
        options.cold,
    )

    def attempt() -> RelayResult:
        client_hello = tee.invoke(Record(request), Exchange).ciphertext
        try:
            route, lists = recorder.route(), ListReceiver(home)
            return relay(tee, client_hello, route, options.link, progress, options.timed, lists)
        except Error:
            tee.abandon()
            raise

    relayed, attempts = with_retries(attempt)
    if predicts and history == stored_history:  # a cold run must not erase what earlier runs have taught
        home.write_history(relayed.recorded.history, options.driver)
    data = relayed.recorded.recording
    report = _make_report(options, relayed) | {"attempts": attempts}
    return Recording(data, report, relayed.timeline.encode(data, report) if relayed.timeline else None)


def _make_report(options: RecordOptions, relayed: RelayResult) -> dict[str, Any]:
    recorded = relayed.recorded
    stats = recorded.stats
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
        "blocking_round_trips": relayed.socket_round_trips + _CHANNEL_ROUND_TRIPS + stats.reports,
        "memory_sync_bytes": stats.memory_sync_bytes,
        "bytes_sent": relayed.bytes_sent,
        "bytes_received": relayed.bytes_received,
        "seconds": relayed.seconds,
        "cloud_peak_memory_bytes": recorded.cloud_stats.peak_memory,
        "device_busy_seconds": stats.busy_seconds,
        "recording_bytes": len(recorded.recording),
        "speculated_commits_by_origin": stats.speculated_by_origin,
        "awaited_commits_by_origin": stats.awaited_by_origin,
    }
