"""Builds the timeline of `grt record --trace`, in the Trace Event Format that Perfetto and Chrome read.

It has a track each for the recorder (named "cloud"), the link and the GPU, and shows where the time to record
went. It holds times, counts and the names of driver functions: nothing of the model, the keys or the server.
"""

import hashlib
import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from client_tee.protocol.commands import Exchange
from gpushim.batch_timing import MAX_TIMED_BATCHES, BatchRun
from gpushim.messages import CloudTimes
from grt.errors import InputError
from grt.files import StrPath, read_file
from replayer.recording import Text

MAX_TIMELINE_SIZE = 64 << 20

_CLOUD, _LINK, _GPU = 1, 2, 3
_TRACKS = {_CLOUD: "cloud", _LINK: "link", _GPU: "GPU"}
# Round trips that no driver function causes are counted under these names.
_CONNECTING = "(connecting)"
_MISPREDICTED = "(mispredictions)"

_Event = dict[str, Any]


class Totals(msgspec.Struct):
    """The summary in a timeline file. It covers the whole recording, even if the events stop early."""

    recording_sha256: Text
    mode: Text
    round_trips: dict[Text, Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]]  # blocking ones, by function
    format: Literal[1] = 1


class _File(msgspec.Struct, rename="camel"):
    other_data: Totals


class _Batch(NamedTuple):
    """One batch of the recorder's actions, with its times on the device, in microseconds from the start."""

    arrived: int
    started: int
    ended: int
    answered: int
    run: BatchRun


class Timeline:
    """A collector of one recording's events. The host's relay calls its methods as things happen."""

    def __init__(self) -> None:
        self._origin = time.monotonic()
        self._arrivals: deque[int] = deque()  # when each message came that the TEE has yet to see
        self._batches: list[_Batch] = []
        self._connected = self._arrived = self._delivered = self._ended = 0
        self._first_answer: int | None = None

    def connected(self) -> None:
        """Marks that the connection to the recorder is open."""
        self._connected = self._now()

    def arrived(self) -> None:
        """Marks that a message has arrived from the recorder."""
        self._arrivals.append(self._now())

    def delivering(self) -> None:
        """Marks that the oldest message that has arrived is being passed to the TEE."""
        self._arrived = self._arrivals.popleft()
        self._delivered = self._now()
        if self._first_answer is None:
            self._first_answer = self._arrived

    def exchanged(self, exchange: Exchange) -> None:
        """Marks that the TEE has answered that message, and keeps the times of the batches that it ran."""
        self._ended = self._now()
        self._batches += [
            _Batch(self._arrived, self._since(run.started), self._since(run.ended), self._ended, run)
            for run in exchange.batches
        ]

    def encode(self, recording: bytes, report: Mapping[str, Any]) -> bytes:
        """Returns the timeline file, given the finished recording's bytes and the report on making it."""
        trips = {**report["awaited_commits_by_origin"], _MISPREDICTED: report["mispredictions"]}
        trips[_CONNECTING] = report["blocking_round_trips"] - sum(trips.values())
        totals = Totals(hashlib.sha256(recording).hexdigest(), report["mode"], trips)
        timed = itertools.chain(self._gpu_events(), self._remote_events())
        events = [*_track_names(), *(event for event in timed if event.get("dur") != 0)]
        return msgspec.json.encode({"otherData": totals, "displayTimeUnit": "ms", "traceEvents": events})

    def _now(self) -> int:
        return self._since(time.monotonic())

    def _since(self, moment: float) -> int:
        return int(1e6 * (moment - self._origin))

    def _gpu_events(self) -> Iterator[_Event]:
        for batch in self._batches:
            run = batch.run
            if run.outcome == "dropped":
                yield _instant(_GPU, "dropped batch", batch.started)
                continue
            counts = {"accesses": run.accesses, "submissions": run.submissions}
            yield _slice(_GPU, "jobs" if run.submissions else "registers", batch.started, batch.ended, counts)
            if run.outcome == "mispredicted":
                yield _instant(_GPU, "misprediction", batch.ended)
        last = self._batches[-1].ended if self._batches else 0
        if len(self._batches) == MAX_TIMED_BATCHES:
            yield _instant(_GPU, f"only the first {MAX_TIMED_BATCHES} batches are shown", last)
        yield _slice(_GPU, "verify the recording", max(last, self._delivered), self._ended)

    def _remote_events(self) -> Iterator[_Event]:
        """Yields the link's and the recorder's events. There are few if the batches carry no times."""
        yield _slice(_LINK, "connect", 0, self._connected)
        yield _slice(_LINK, "TLS handshake", self._connected, self._first_answer or 0)
        timed = [(batch, batch.run.cloud) for batch in self._batches if batch.run.cloud]
        if not timed:
            return
        one_way = self._shortest_round_trip(timed) // 2
        # Adding `offset` turns one of the recorder's times into the device's.
        offset = min(batch.arrived - times.sent for batch, times in timed) - one_way
        transfers = itertools.count(1)
        now = max(min((self._first_answer or 0) + one_way, timed[0][1].began + offset), 0)

        def cloud(name: str, until: int) -> _Event:
            """Returns the recorder's next slice. Slices never overlap, whatever times it claims."""
            nonlocal now
            start = now
            now = max(now, until)
            return _slice(_CLOUD, name, start, now)

        yield cloud("compile the model", timed[0][1].began + offset)
        for (batch, times), following in itertools.zip_longest(timed, [times for _, times in timed[1:]]):
            yield cloud("run the stack", times.sent + offset)
            yield from _transfer(next(transfers), "to the device", now, batch.arrived)
            run = batch.run
            answer_in = batch.answered + one_way
            restarts = following is not None and following.began != times.began
            if run.outcome == "mispredicted":
                yield from _transfer(next(transfers), "misprediction", batch.answered, answer_in)
            elif run.outcome == "ran" and run.awaited_in:
                answer_in = following.resumed + offset if following and not restarts else answer_in
                yield from _transfer(next(transfers), "to the cloud", batch.answered, answer_in)
            if run.awaited_in:
                yield cloud(f"stall: {run.awaited_in}", following.began + offset if restarts else answer_in)
            if restarts:
                if not run.awaited_in:
                    yield cloud("run the stack", following.began + offset)
                yield cloud("rollback", following.sent + offset)
        if len(self._batches) < MAX_TIMED_BATCHES:
            yield cloud("sign the recording", self._arrived - one_way)
            yield from _transfer(next(transfers), "the recording", now, self._arrived)

    def _shortest_round_trip(self, timed: list[tuple[_Batch, CloudTimes]]) -> int:
        """Estimates the link's round-trip time, in microseconds.

        As in NTP, a trip lasts from an answer to the next arrival, less the time that the recorder took.
        """
        trips = [
            later.arrived - batch.answered - (times.sent - times.resumed)
            for (batch, before), (later, times) in itertools.pairwise(timed)
            if batch.run.awaited_in and times.began == before.began
        ]
        return max(min([(self._first_answer or 0) - self._connected, *trips]), 0)


def read_totals(path: StrPath) -> Totals:
    """Returns the totals of a timeline file, for `grt inspect --trace`."""
    data = read_file(path, MAX_TIMELINE_SIZE, "timeline")
    try:
        return msgspec.json.decode(data, type=_File).other_data
    except (ValueError, RecursionError):
        raise InputError(
            f"{path} is not a timeline that this grt can read; make one with `grt record --trace`"
        ) from None


def _track_names() -> Iterator[_Event]:
    for track, name in _TRACKS.items():
        for kind in ("process_name", "thread_name"):
            yield _event("M", track, kind, 0, args={"name": name})
        yield _event("M", track, "process_sort_index", 0, args={"sort_index": track})


def _event(phase: str, track: int, name: str, at: int, **more: object) -> _Event:
    return {"ph": phase, "pid": track, "tid": track, "name": name, "ts": at, **more}


def _slice(track: int, name: str, start: int, end: int, counts: Mapping[str, int] | None = None) -> _Event:
    return _event("X", track, name, start, dur=max(end - start, 0), **({"args": counts} if counts else {}))


def _instant(track: int, name: str, at: int) -> _Event:
    return _event("i", track, name, at, s="t")


def _transfer(number: int, name: str, start: int, end: int) -> Iterator[_Event]:
    """Yields the start and the end of a message on the link.

    Several may be in flight at once, which only asynchronous events can show.
    """
    yield _event("b", _LINK, name, start, cat="link", id2={"local": hex(number)})
    yield _event("e", _LINK, name, max(start, end), cat="link", id2={"local": hex(number)})
