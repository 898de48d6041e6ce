"""Defines `ClusterTee`, which lets a `Job` train on the TEEs of several devices as if they were one."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

import msgspec

from client_tee.protocol import commands
from client_tee.protocol.example_layout import ExampleLayout
from client_tee.protocol.job_events import (
    Completed,
    JobEvent,
    NeedsCheckpoint,
    NeedsExamples,
    NeedsWeights,
    OffersShares,
    StartsOver,
)
from client_tee.protocol.training_loop import Batch, TrainingLoop
from grt.cluster.replica import SealedReplica, take_over
from grt.cluster.team import Team
from grt.errors import Error, TrustError
from grt.sealed.manifests import parse_manifest, require_training
from grt.tee.connection import ExpectedAnswer, expect


class ClusterTee:
    """A `TeeConnection`. It asks its host for the files' bytes, so no worker needs a copy of the files."""

    def __init__(self, team: Team, manifest: bytes) -> None:
        """Takes over the TEEs that wait for this job on the team's devices."""
        self._team, self._job = team, require_training(parse_manifest(manifest))
        try:
            team.hold(take_over, dict.fromkeys(team.workers, (manifest,)))
            self.window = memoryview(bytearray(min(team.ask(SealedReplica.window_size).values())))
        except Error:
            self.give_back()
            raise
        largest = max(ExampleLayout(card).frame_size for card in self._job.data)
        self._per_window = len(self.window) // largest
        self._workers_read = False
        self._events: Generator[JobEvent, bytes, None] | None = None

    def offer_data(self, paths: Sequence[Path]) -> None:
        """If every worker sees these files too, no example has to pass through the scheduler."""
        self._workers_read = all(self._team.ask(SealedReplica.open_data, paths).values())

    def require_room(self, size: int) -> None:
        self._team.ask(SealedReplica.require_room, size)

    def invoke(self, command: commands.Command, expected: type[ExpectedAnswer]) -> ExpectedAnswer:
        if isinstance(command, commands.Approve):
            self._approve(msgspec.structs.replace(command, in_cluster=True))
            return expect(commands.Done(), expected)
        if not isinstance(command, commands.Step):
            raise RuntimeError(f"a cluster takes no {type(command).__name__}")
        if self._events is None:
            self._events = self._train()
            return expect(commands.Stepped(next(self._events)), expected)
        return expect(commands.Stepped(self._events.send(bytes(self.window[: command.size]))), expected)

    def give_back(self) -> None:
        """Leaves the TEEs waiting for the next command."""
        self._team.dismiss(SealedReplica.give_back)

    def close(self) -> None:
        """Ends the TEEs, unless they have been given back."""
        self._team.dismiss(SealedReplica.close)

    def _approve(self, command: commands.Approve) -> None:
        """Leaves out any TEE that refuses what others accept, such as one from an earlier attestation."""
        refusals = self._team.ask(SealedReplica.refusal_of, command)
        if all(refusals.values()):
            raise TrustError(next(iter(refusals.values())))
        for device, reason in refusals.items():
            if reason:
                self._team.ask(SealedReplica.give_back, devices=[device])
                self._team.lose(device, TrustError(reason))

    def _train(self) -> Generator[JobEvent, bytes, None]:
        team, piece = self._team, b""
        while isinstance(
            event := team.all_gather(SealedReplica.pass_on, [piece], SealedReplica.load),
            NeedsWeights | NeedsCheckpoint,
        ):
            piece = yield event
        assert isinstance(event, OffersShares)
        for each in TrainingLoop.of(self._job).rounds_from(event.step):
            batches = []
            for batch in each.batches:
                batches.append(b"" if self._workers_read else (yield from self._fetch(batch)))
            events, more = team.all_gather(SealedReplica.compute, batches, SealedReplica.add)
            for event in events:
                yield event
            for event in self._read() if more else ():
                yield event

    def _fetch(self, batch: Batch) -> Generator[JobEvent, bytes, bytes]:
        pieces = []
        for start in range(0, len(batch.examples), self._per_window):
            pieces.append((yield NeedsExamples(batch.examples[start : start + self._per_window])))
        return b"".join(pieces)

    def _read(self) -> Iterator[JobEvent]:
        """Yields a checkpoint, or the results, which every device has: from the first that is not lost."""
        team, begun = self._team, False
        while True:
            source, *others = team.workers
            read = team.ask(SealedReplica.read, devices=[source]).get(source)
            if read is None:
                if begun:
                    yield StartsOver()
                begun = False
                continue
            begun = True
            yield from read.events
            if not read.more:
                break
        if not isinstance(read.events[-1], Completed):
            team.ask(SealedReplica.skip, devices=others)
