"""Sealed inference inside the TEE: decrypts requests, runs the model, and encrypts each receiver's results.

A request holds one or more records of inputs from each party that owns inputs. The model's first stage runs
once for each record. Each later stage then runs once, or repeats until its `until` output is not zero.

Whether a run fails can depend on the data. So the request goes on with filler for results, and only the
receivers are told why. Otherwise each receiver's results end in a signed statement of them, for its receipt.
"""

import hashlib
from collections.abc import Iterator, Sequence

from client_tee.jobs.base import Events, SealedJob
from client_tee.jobs.record_tensors import RecordTensors
from client_tee.loaded_model import EntryPoint
from client_tee.protocol.job_events import Completed, NeedsInputs, RequestRejected, ResultBytes
from client_tee.protocol.record_layout import RecordLayout
from client_tee.tensor_group import TensorGroup
from gpuspec.hardware import Memory
from gpuspec.shaders import Shape
from grt_trust.errors import Refused
from grt_trust.jobs import receipts
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.documents import VERSION
from grt_trust.jobs.manifest import Manifest, Stage
from grt_trust.jobs.sealed_streams import CLOSING_MESSAGE_SIZE, FILLER, Purpose, StreamReader, StreamWriter
from replayer.replay import Replayer


class _PartyInputs:
    """One party's part of a request, decrypted as the records are needed."""

    def __init__(self, party: str, key: bytes, layout: RecordLayout) -> None:
        self.party = party
        self.reader = StreamReader(key, Purpose.INPUTS, f"{party}'s request")
        self.plaintext = bytearray()
        self.hash: hashlib._Hash | None = None  # of all the plaintext so far, if there has been any
        self._key = key
        self._layout = layout
        self._shapes: list[Shape] = []  # of the next record
        self._size = 0  # of the next record, or of its header until that has arrived

    def fetch_record(self) -> Events:
        """Asks the host for ciphertext until a whole record is decrypted, or the stream has ended."""
        yield from self._fetch(self._layout.header_size)
        if len(self.plaintext) >= self._size:
            self._shapes = self._layout.read_shapes(self.plaintext)
            if misfit := self._layout.misfit(self._shapes):
                raise Refused(f"in {self.party}'s request, {misfit}; seal it again")
            yield from self._fetch(self._layout.size(self._shapes))

    def move_record(self, tensors: RecordTensors) -> None:
        if len(self.plaintext) < self._size:
            raise Refused("a party's request has fewer records than the others need; seal it again")
        tensors.put(self._layout, self._shapes, self.plaintext[: self._size])
        del self.plaintext[: self._size]

    def _fetch(self, size: int) -> Events:
        self._size = size
        while len(self.plaintext) < size and self.reader.closing_message is None:
            ciphertext = yield NeedsInputs(self.party)
            for piece in self.reader.frames(ciphertext):
                if not self.hash:
                    self.hash = receipts.inputs_hash(receipts.inputs_salt(self._key, self.reader.header))
                self.hash.update(piece)
                self.plaintext += piece


class _PartyResults(StreamWriter):
    """One receiver's results of a request, with the hash of their plaintext."""

    def __init__(self, key: bytes, number: int) -> None:
        super().__init__(key, Purpose.RESULTS, number)
        self.hash = hashlib.sha256()

    def write(self, data: bytes | memoryview) -> bytes:
        self.hash.update(data)
        return super().write(data)


class _LoadedStage:
    """A stage's entry point, with the outputs that each receiver gets from it."""

    def __init__(
        self,
        number: int,
        entry_point: EntryPoint,
        layouts_by_receiver: dict[str, RecordLayout],
        until: TensorGroup | None,
        endings: Sequence[str],
    ) -> None:
        self._label = bytes([number])
        self._entry_point = entry_point
        self._layouts_by_receiver = layouts_by_receiver
        self._until = until
        self._endings = dict(enumerate(endings, 1))
        self._failed = False  # This is about its last run, like the next.
        self._until_value = 0

    def run(self) -> None:
        self._failed, self._until_value = True, 0
        self._entry_point.run()
        self._failed = False
        if self._until:
            self._until_value = int.from_bytes(self._until.read(), "little")

    def encrypt_outputs(
        self, tensors: RecordTensors, writers: dict[str, _PartyResults], filler: bool
    ) -> dict[str, bytes]:
        """Returns each receiver's ciphertext: of the outputs, or of as many bytes of filler."""
        return {
            party: writers[party].write(
                FILLER * (1 + layout.size(tensors.output_shapes(layout)))
                if filler
                else self._label + tensors.read(layout)
            )
            for party, layout in self._layouts_by_receiver.items()
        }

    @property
    def repeats(self) -> bool:
        return self._until is not None and not self._failed and not self._until_value

    @property
    def ending(self) -> str:
        """The card's name for the value with which the last run ended this stage, or an empty string."""
        return self._endings.get(self._until_value, "")


class SealedInference(SealedJob):
    def __init__(
        self, manifest: Manifest, escrow: KeyEscrow, replayer: Replayer, memory: Memory, sign: receipts.Sign
    ) -> None:
        super().__init__(manifest.model, escrow, replayer, memory)
        self._sign = sign
        self._enclosure_size = receipts.enclosure_size(sign, len(set(manifest.owners.values())))
        self._manifest = manifest
        self._tensors = RecordTensors(manifest.model, replayer, memory)
        self._last_request_number = 0
        self._requests_served = 0

    def _run(self) -> Events:
        yield from self._load_model()
        stages = [self._load_stage(number, stage) for number, stage in enumerate(self._manifest.model.stages)]
        while self._requests_served < self._manifest.max_requests:
            yield from self._serve_request(stages)
        raise Refused(f"the manifest allows {self._manifest.max_requests} requests; have it approved again")

    def _load_stage(self, number: int, stage: Stage) -> _LoadedStage:
        layouts_by_receiver = {
            party: RecordLayout.of_outputs(self._manifest, party, stage)
            for party in self._manifest.all_receivers()
            if self._manifest.outputs_for(party, stage)
        }
        until = self._group(self._outputs, [stage.until]) if stage.until else None
        return _LoadedStage(
            number, self._entry_point(number, stage), layouts_by_receiver, until, stage.endings
        )

    def _serve_request(self, stages: Sequence[_LoadedStage]) -> Events:
        manifest = self._manifest
        inputs = [
            _PartyInputs(party, self.escrow.key(party), RecordLayout.of_inputs(manifest, party))
            for party in sorted(set(manifest.owners.values()))
        ]
        yield from _fetch_records(inputs)
        if reason := self._reason_to_reject(inputs):  # Nothing has reached the GPU, so the job can go on.
            yield RequestRejected(reason)
            return
        self._last_request_number = inputs[0].reader.number
        self._requests_served += 1
        writers = {
            party: _PartyResults(self.escrow.key(party), self._last_request_number)
            for party in manifest.all_receivers()
        }
        failure = ending = ""
        for steps_done, stage in enumerate(_stages_in_order(stages, inputs, self._tensors)):
            if steps_done == manifest.max_steps:
                failure = failure or f"the request has reached the manifest's limit of {steps_done} steps"
                break
            reason = self._tensors.run(stage.run, f"record {steps_done + 1}")
            failure = failure or reason
            ending = stage.ending or ending
            yield ResultBytes(stage.encrypt_outputs(self._tensors, writers, filler=bool(failure)))
            if stage is stages[0]:
                yield from _fetch_records(inputs)
        # The padding hides from the host which failure or ending the receivers are told of.
        message = (failure or f"\0{ending}").encode()
        closing_text = message[:CLOSING_MESSAGE_SIZE].ljust(CLOSING_MESSAGE_SIZE, b"\0")
        self._inputs_and_outputs.zero()
        hashes = {part.party: part.hash.hexdigest() for part in inputs if part.hash}
        last_frames = {}
        for party, writer in writers.items():
            statement = receipts.InferenceStatement(
                VERSION,
                manifest=self.escrow.offer.manifest,
                receiver=party,
                result=writer.hash.hexdigest(),
                request=self._last_request_number,
                inputs=hashes,
                ending=ending or None,
            )
            enclosure = receipts.enclose(statement, self._sign, self._enclosure_size, failed=bool(failure))
            last_frames[party] = writer.end(closing_text + enclosure)
        yield Completed(last_frames)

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
    stages: Sequence[_LoadedStage], inputs: Sequence[_PartyInputs], tensors: RecordTensors
) -> Iterator[_LoadedStage]:
    """Yields each stage when it is to run, with its inputs in place. The caller fetches the records."""
    is_first = True
    while any(part.plaintext for part in inputs):
        for part in inputs:
            part.move_record(tensors)
        if is_first:
            tensors.start_state()
            is_first = False
        yield stages[0]
    for stage in stages[1:]:
        yield stage
        while stage.repeats:
            yield stage
