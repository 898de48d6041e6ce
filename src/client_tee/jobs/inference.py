"""Sealed inference inside the TEE: decrypts requests, runs the model, and encrypts each receiver's results.

A request holds one or more records of inputs from each party that owns inputs. The model's first stage runs
once for each record. Each later stage then runs once, or repeats until its `until` output is not zero.
"""

from collections.abc import Iterator, Sequence

from client_tee.jobs.base import Events, SealedJob
from client_tee.loaded_model import EntryPoint, TensorGroup
from client_tee.protocol.job_events import Completed, NeedsInputs, RequestRejected, ResultBytes
from gpuspec.hardware import Memory
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.manifest import Manifest, Stage
from grt_trust.jobs.sealed_streams import CLOSING_MESSAGE_SIZE, FILLER, Purpose, StreamReader, StreamWriter
from replayer.replay import BAD_INDEX, BadIndex, Replayer


class _PartyInputs:
    """One party's part of a request, decrypted as the records are needed."""

    def __init__(self, party: str, key: bytes, tensors: TensorGroup) -> None:
        self.party = party
        self.tensors = tensors
        self.reader = StreamReader(key, Purpose.INPUTS, f"{party}'s request")
        self.plaintext = bytearray()

    def fetch_record(self) -> Events:
        """Asks the host for ciphertext until a whole record is decrypted, or the stream has ended."""
        while len(self.plaintext) < self.tensors.size and self.reader.closing_message is None:
            ciphertext = yield NeedsInputs(self.party)
            for piece in self.reader.feed(ciphertext):
                self.plaintext += piece

    def move_record_to_gpu(self) -> None:
        self.tensors.put(0, memoryview(self.plaintext[: self.tensors.size]))
        del self.plaintext[: self.tensors.size]


class _LoadedStage:
    """A stage's entry point, with the outputs that each receiver gets from it."""

    def __init__(
        self,
        number: int,
        entry_point: EntryPoint,
        outputs_by_receiver: dict[str, TensorGroup],
        until: TensorGroup | None,
        endings: Sequence[str],
    ) -> None:
        self._label = bytes([number])
        self._entry_point = entry_point
        self._outputs_by_receiver = outputs_by_receiver
        self._until = until
        self._endings = dict(enumerate(endings, 1))
        self.met_bad_index = False  # This is about its last run.

    def run(self) -> None:
        try:
            self._entry_point.run()
            self.met_bad_index = False
        except BadIndex:
            self.met_bad_index = True

    def encrypt_outputs(self, writers: dict[str, StreamWriter], filler: bool) -> dict[str, bytes]:
        """Returns each receiver's ciphertext: of the outputs, or of as many bytes of filler."""
        return {
            party: writers[party].write(
                FILLER * (1 + outputs.size) if filler else self._label + outputs.read()
            )
            for party, outputs in self._outputs_by_receiver.items()
        }

    @property
    def repeats(self) -> bool:
        return self._until is not None and not self.met_bad_index and not any(self._until.read())

    @property
    def ending(self) -> str:
        """The card's name for the value with which the last run ended this stage, or an empty string."""
        if self._until is None or not self._endings:
            return ""
        return self._endings.get(int.from_bytes(self._until.read(), "little"), "")


class SealedInference(SealedJob):
    def __init__(self, manifest: Manifest, escrow: KeyEscrow, replayer: Replayer, memory: Memory) -> None:
        super().__init__(manifest.model, escrow, replayer, memory)
        self._manifest = manifest
        self._last_request_number = 0
        self._requests_served = 0

    def _run(self) -> Events:
        yield from self._load_model()
        stages = [self._load_stage(number, stage) for number, stage in enumerate(self._manifest.model.stages)]
        while self._requests_served < self._manifest.max_requests:
            yield from self._serve_request(stages)
        raise Refused(f"the manifest allows {self._manifest.max_requests} requests; have it approved again")

    def _load_stage(self, number: int, stage: Stage) -> _LoadedStage:
        outputs_by_receiver = {
            party: self._group(self._outputs, names)
            for party in self._manifest.all_receivers()
            if (names := self._manifest.outputs_for(party, stage))
        }
        until = self._group(self._outputs, [stage.until]) if stage.until else None
        return _LoadedStage(
            number, self._entry_point(number, stage), outputs_by_receiver, until, stage.endings
        )

    def _serve_request(self, stages: Sequence[_LoadedStage]) -> Events:
        manifest = self._manifest
        inputs = [
            _PartyInputs(party, self.escrow.key(party), self._group(self._inputs, manifest.inputs_of(party)))
            for party in sorted(set(manifest.owners.values()))
        ]
        yield from _fetch_records(inputs)
        if reason := self._reason_to_reject(inputs):  # Nothing has reached the GPU, so the job can go on.
            yield RequestRejected(reason)
            return
        self._last_request_number = inputs[0].reader.number
        self._requests_served += 1
        writers = {
            party: StreamWriter(self.escrow.key(party), Purpose.RESULTS, self._last_request_number)
            for party in manifest.all_receivers()
        }
        failure = ending = ""
        for steps_done, stage in enumerate(_stages_in_order(stages, inputs)):
            if steps_done == manifest.max_steps:
                failure = failure or f"the request has reached the manifest's limit of {steps_done} steps"
                break
            stage.run()
            if stage.met_bad_index:  # That depends on the data, so the host must see the request go on.
                failure = BAD_INDEX
            ending = stage.ending or ending
            yield ResultBytes(stage.encrypt_outputs(writers, filler=bool(failure)))
            yield from _fetch_records(inputs)
        # The padding hides from the host which failure or ending the receivers are told of.
        closing_text = (failure or f"\0{ending}").encode().ljust(CLOSING_MESSAGE_SIZE, b"\0")
        self._zero_inputs_and_outputs()
        yield Completed({party: writer.end(closing_text) for party, writer in writers.items()})

    def _reason_to_reject(self, inputs: Sequence[_PartyInputs]) -> str:
        """Says why a request with these authenticated numbers cannot be served, or returns "" if it can."""
        number, *other_numbers = {part.reader.number for part in inputs}
        if other_numbers:
            return "the parties' inputs are of different requests; give those with one number"
        if number <= (last := self._last_request_number):
            return (
                f"request {number} comes after {last}, and requests are served once and in "
                f"rising order; give one with a number above {last}"
            )
        return ""


def _fetch_records(inputs: Sequence[_PartyInputs]) -> Events:
    for part in inputs:
        yield from part.fetch_record()


def _stages_in_order(
    stages: Sequence[_LoadedStage], inputs: Sequence[_PartyInputs]
) -> Iterator[_LoadedStage]:
    """Yields each stage when it is to run, with its inputs in place. The caller fetches the records."""
    while any(part.plaintext for part in inputs):
        if any(len(part.plaintext) < part.tensors.size for part in inputs):
            raise Refused("a party's request has fewer records than the others need; seal it again")
        for part in inputs:
            part.move_record_to_gpu()
        yield stages[0]
    for stage in stages[1:]:
        yield stage
        while stage.repeats:
            yield stage
