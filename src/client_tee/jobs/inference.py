"""Serves requests on a sealed model, and seals each receiver's results."""

from collections.abc import Generator, Sequence

from client_tee.jobs.base import SealedJob, Steps
from client_tee.loaded_model import EntryPoint, TensorGroup
from client_tee.protocol.commands import Stepped
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.manifest import Manifest, Stage
from grt_trust.jobs.sealed_streams import FILLER, NOTE_SIZE, Purpose, StreamReader, StreamWriter
from replayer.replay import BAD_INDEX, BadIndex, Replayer
from simgpu.gpu import SimulatedGpu


class _Source:
    """One party's inputs for one request."""

    def __init__(self, party: str, key: bytes, tensors: TensorGroup) -> None:
        self.party, self.tensors = party, tensors
        self.reader = StreamReader(key, Purpose.INPUTS, f"{party}'s request")
        self.plain = bytearray()

    def fill(self) -> Steps:
        while len(self.plain) < self.tensors.size and self.reader.note is None:
            for piece in self.reader.feed((yield Stepped(needs=self.party))):
                self.plain += piece

    def place(self) -> None:
        self.tensors.put(0, memoryview(self.plain[: self.tensors.size]))
        del self.plain[: self.tensors.size]


class SealedInference(SealedJob):
    def __init__(self, manifest: Manifest, escrow: KeyEscrow, replayer: Replayer, gpu: SimulatedGpu) -> None:
        super().__init__(manifest.model, escrow, replayer, gpu)
        self._manifest = manifest
        self._last_number = 0
        self._served = 0

    def _job(self) -> Steps:
        yield from self._load()
        stages = [self._stage(number, stage) for number, stage in enumerate(self._manifest.model.stages)]
        while self._served < self._manifest.max_requests:
            yield from self._request(stages)
        raise Refused(f"the manifest allows {self._manifest.max_requests} requests; have it approved again")

    def _stage(self, number: int, stage: Stage) -> "_Stage":
        deliveries = {
            party: self._tensors(self._outputs, names)
            for party in self._manifest.all_receivers()
            if (names := self._manifest.outputs_for(party, stage))
        }
        flag = self._tensors(self._outputs, [stage.until]) if stage.until else None
        return _Stage(number, self._entry(number, stage), deliveries, flag, stage.endings)

    def _request(self, stages: Sequence["_Stage"]) -> Steps:
        manifest, key = self._manifest, self.escrow.key
        sources = [
            _Source(party, key(party), self._tensors(self._inputs, manifest.inputs_of(party)))
            for party in sorted(set(manifest.owners.values()))
        ]
        for source in sources:
            yield from source.fill()
        if refusal := self._refusal(sources):  # nothing of it has reached the GPU, so the job can go on
            yield Stepped(refusal=refusal)
            return
        number = self._last_number = sources[0].reader.number
        self._served += 1
        writers = {
            party: StreamWriter(key(party), Purpose.RESULTS, number) for party in manifest.all_receivers()
        }
        note, ending = b"", ""
        for steps, stage in enumerate(schedule := _Schedule(stages, sources)):
            if steps == manifest.max_steps:
                note = note or b"the request has reached the manifest's limit of %d steps" % steps
                break
            stage.run()
            if stage.failed:  # that depends on the data, so the host must see the request go on as usual
                note = BAD_INDEX.encode()
            ending = stage.ending or ending
            yield Stepped(stage.deliver(writers, filler=bool(note)))
            yield from schedule.prepare()
        note = (note or b"\0" + ending.encode()).ljust(NOTE_SIZE, b"\0")
        self._zero()
        yield Stepped({party: writer.end(note) for party, writer in writers.items()}, finished=True)

    def _refusal(self, sources: Sequence[_Source]) -> str:
        """Why a request with these authenticated numbers cannot be served, or nothing if it can."""
        number, *others = {source.reader.number for source in sources}
        if others:
            return "the parties' inputs are of different requests; give those with one number"
        if number <= self._last_number:
            return (
                f"request {number} comes after {self._last_number}, and requests are served once and in "
                f"rising order; give one with a number above {self._last_number}"
            )
        return ""


class _Stage:
    def __init__(
        self,
        number: int,
        entry: EntryPoint,
        deliveries: dict[str, TensorGroup],
        flag: TensorGroup | None,
        endings: Sequence[str],
    ) -> None:
        self._label = bytes([number])
        self._entry = entry
        self._deliveries = deliveries
        self._flag = flag
        self._endings = dict(enumerate(endings, 1))
        self.failed = False  # in its last run

    def run(self) -> None:
        try:
            self._entry.run()
            self.failed = False
        except BadIndex:
            self.failed = True

    def deliver(self, writers: dict[str, StreamWriter], filler: bool) -> dict[str, bytes]:
        return {
            party: writers[party].write(FILLER * (1 + each.size) if filler else self._label + each.read())
            for party, each in self._deliveries.items()
        }

    @property
    def repeats(self) -> bool:
        return self._flag is not None and not self.failed and not any(self._flag.read())

    @property
    def ending(self) -> str:
        """The card's name for the value with which the last run ended this stage, or nothing."""
        if self._flag is None or not self._endings:
            return ""
        return self._endings.get(int.from_bytes(self._flag.read(), "little"), "")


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
