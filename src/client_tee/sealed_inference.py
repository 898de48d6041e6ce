"""Serves requests on a sealed model, and seals each receiver's results."""

from collections.abc import Generator, Sequence

from client_tee.commands import Stepped
from client_tee.inference import Crossing, Entry
from client_tee.sealed_job import SealedJob, Steps
from replayer.replay import BAD_INDEX, BadIndex, Replayer
from simgpu.gpu import SimulatedGpu
from trust.approval import Escrow
from trust.errors import Refused
from trust.manifest import Manifest, Stage
from trust.streams import FILLER, NOTE_SIZE, Purpose, Reader, Writer


class _Source:
    """One party's inputs for one request."""

    def __init__(self, party: str, key: bytes, tensors: Crossing) -> None:
        self.party, self.tensors = party, tensors
        self.reader = Reader(key, Purpose.INPUTS, f"{party}'s request")
        self.plain = bytearray()

    def fill(self) -> Steps:
        while len(self.plain) < self.tensors.size and self.reader.note is None:
            for piece in self.reader.feed((yield Stepped(needs=self.party))):
                self.plain += piece

    def place(self) -> None:
        self.tensors.put(0, memoryview(self.plain[: self.tensors.size]))
        del self.plain[: self.tensors.size]


class SealedInference(SealedJob):
    def __init__(self, manifest: Manifest, escrow: Escrow, replayer: Replayer, gpu: SimulatedGpu) -> None:
        super().__init__(manifest.model, escrow, replayer, gpu)
        self._manifest = manifest
        self._last_number = 0

    def _job(self) -> Steps:
        yield from self._load()
        stages = [self._stage(number, stage) for number, stage in enumerate(self._manifest.model.stages)]
        for _ in range(self._manifest.max_requests):
            yield from self._request(stages)
        raise Refused(f"the manifest allows {self._manifest.max_requests} requests; have it approved again")

    def _stage(self, number: int, stage: Stage) -> "_Stage":
        deliveries = {
            party: self._tensors(self._outputs, names)
            for party in self._manifest.all_receivers()
            if (names := self._manifest.outputs_for(party, stage))
        }
        flag = self._tensors(self._outputs, [stage.until]) if stage.until else None
        return _Stage(number, self._entry(number, stage), deliveries, flag)

    def _request(self, stages: Sequence["_Stage"]) -> Steps:
        manifest, key = self._manifest, self.escrow.key
        sources = [
            _Source(party, key(party), self._tensors(self._inputs, manifest.inputs_of(party)))
            for party in sorted(set(manifest.owners.values()))
        ]
        for source in sources:
            yield from source.fill()
        number = self._next_number(sources)
        writers = {party: Writer(key(party), Purpose.RESULTS, number) for party in manifest.all_receivers()}
        note = b""
        for steps, stage in enumerate(schedule := _Schedule(stages, sources)):
            if steps == manifest.max_steps:
                note = note or b"the request has reached the manifest's limit of %d steps" % steps
                break
            stage.run()
            if stage.failed:  # that depends on the data, so the host must see the request go on as usual
                note = BAD_INDEX.encode()
            yield Stepped(stage.deliver(writers, filler=bool(note)))
            yield from schedule.prepare()
        note = note.ljust(NOTE_SIZE, b"\0")
        self._zero()
        yield Stepped({party: writer.end(note) for party, writer in writers.items()}, finished=True)

    def _next_number(self, sources: Sequence[_Source]) -> int:
        number, *others = {source.reader.number for source in sources}
        if others:
            raise Refused("the parties' inputs are of different requests; give those with one number")
        if number <= self._last_number:
            raise Refused(f"request {number} comes after {self._last_number}; give each once, and in order")
        self._last_number = number
        return number


class _Stage:
    def __init__(
        self, number: int, entry: Entry, deliveries: dict[str, Crossing], flag: Crossing | None
    ) -> None:
        self._label = bytes([number])
        self._entry = entry
        self._deliveries = deliveries
        self._flag = flag
        self.failed = False  # in its last run

    def run(self) -> None:
        try:
            self._entry.run()
            self.failed = False
        except BadIndex:
            self.failed = True

    def deliver(self, writers: dict[str, Writer], filler: bool) -> dict[str, bytes]:
        return {
            party: writers[party].write(FILLER * (1 + each.size) if filler else self._label + each.read())
            for party, each in self._deliveries.items()
        }

    @property
    def repeats(self) -> bool:
        return self._flag is not None and not self.failed and not any(self._flag.read())


class _Schedule:
    """The stages in the order that they run. After each, `prepare` gets the inputs that the next may need."""

    def __init__(self, stages: Sequence[_Stage], sources: Sequence[_Source]) -> None:
        self._stages = stages
        self._sources = sources

    def prepare(self) -> Steps:
        for source in self._sources:
            yield from source.fill()

    def __iter__(self) -> Generator[_Stage, None, None]:
        while any(source.plain for source in self._sources):
            if any(len(source.plain) < source.tensors.size for source in self._sources):
                raise Refused("a party's request has fewer records than the others need; seal it again")
            for source in self._sources:
                source.place()
            yield self._stages[0]
        for stage in self._stages[1:]:
            yield stage
            while stage.repeats:
                yield stage
