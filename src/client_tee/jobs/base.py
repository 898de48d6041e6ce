"""What sealed inference and sealed training share: loading a sealed model, and stepping through the job.

A sealed job runs on data that the host cannot read, and its manifest alone says what runs. The job is a
generator that yields an event whenever it needs or has ciphertext, and the host can only let it go on.
Ciphertext is copied out of the host's window before it is decrypted, and plaintext stays in locked memory.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable

from client_tee.loaded_model import EntryPoint
from client_tee.protocol.job_events import JobEvent, NeedsWeights
from client_tee.tensor_group import TensorGroup
from client_tee.tensor_memory import InputsAndOutputs
from gpuspec.hardware import Memory
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.manifest import ModelCard, NamedTensor, Stage
from grt_trust.jobs.sealed_streams import Purpose, StreamReader
from replayer.recording import TensorBinding
from replayer.replay import Replayer

# Each `yield` returns the ciphertext that its event asked for.
Events = Generator[JobEvent, memoryview, None]

WEIGHTS_DO_NOT_FIT = "the sealed model's weights do not fit its recording; have it sealed again"


def bindings_by_name(
    tensors: Iterable[NamedTensor], bindings: Iterable[TensorBinding]
) -> dict[str, TensorBinding]:
    """Gives a recording's inputs or outputs, which have no names, those in the card."""
    return dict(zip((tensor.name for tensor in tensors), bindings, strict=True))


class SealedJob(ABC):
    def __init__(self, card: ModelCard, escrow: KeyEscrow, replayer: Replayer, memory: Memory) -> None:
        self.escrow = escrow
        self._card = card
        self.replayer = replayer
        self._memory = memory
        recording = replayer.recording
        self._inputs = bindings_by_name(card.inputs, recording.inputs)
        self._outputs = bindings_by_name(card.outputs, recording.outputs)
        self._inputs_and_outputs = InputsAndOutputs(recording, memory)
        self._events: Events | None = None

    def step(self, ciphertext: memoryview) -> JobEvent:
        """Gives the job what its last event asked for, and runs it up to its next event."""
        if self._events is None:
            self._events = self._run()
            return next(self._events)
        return self._events.send(ciphertext)

    @abstractmethod
    def _run(self) -> Events:
        """Runs the whole job. It never returns: once the manifest allows no more, it raises Refused."""

    def _load_model(
        self, surplus: bytearray | None = None, observe: Callable[[memoryview], None] | None = None
    ) -> Events:
        """Decrypts the weights into the GPU's memory, and replays the set-up.

        Whatever follows the weights in the sealed stream is added to `surplus`, or refused if that is None.
        `observe` is given each piece of the plaintext.
        """
        reader = StreamReader(self.escrow.model_key(), Purpose.WEIGHTS, "the sealed model")
        weights = TensorGroup(self.replayer.recording.weights, self._memory)
        received = 0
        while reader.closing_message is None:
            ciphertext = yield NeedsWeights()
            for piece in reader.frames(ciphertext):
                if observe:
                    observe(piece)
                room = max(0, weights.size - received)
                weights.put(weights.size - room, piece[:room])
                if surplus is not None:
                    surplus += piece[room:]
                received += len(piece)
        if received - len(surplus or b"") != weights.size:
            raise Refused(WEIGHTS_DO_NOT_FIT)
        self._check_open_weights()
        self.replayer.set_up()

    def _check_open_weights(self) -> None:
        if not (stated := self._card.open_weights):
            return
        digest, weights = hashlib.sha256(), self.replayer.recording.weights
        for position in stated.positions:
            digest.update(self._memory.view(weights[position].address, weights[position].size))
        if digest.hexdigest() != stated.digest:
            raise Refused(
                "the sealed step's constants are not those that its card states; have it sealed again"
            )

    def _entry_point(self, number: int, stage: Stage) -> EntryPoint:
        return EntryPoint(self.replayer, self._memory, number, self._card.state_positions(stage))

    def _group(self, bindings: dict[str, TensorBinding], names: Iterable[str]) -> TensorGroup:
        return TensorGroup([bindings[name] for name in names], self._memory)
