"""A job on data that the host cannot read. The manifest alone says what runs: the host can only ask for more.

Ciphertext is copied out of the host's window before it is opened, and plaintext goes only to locked memory.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable

from client_tee.loaded_model import EntryPoint, TensorGroup
from client_tee.protocol.commands import Stepped
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow
from grt_trust.jobs.manifest import ModelCard, Stage
from grt_trust.jobs.sealed_streams import Purpose, StreamReader
from replayer.recording import TensorBinding
from replayer.replay import Replayer
from simgpu.gpu import SimulatedGpu

Steps = Generator[Stepped, memoryview, None]  # is sent whatever it last needed


class SealedJob(ABC):
    def __init__(self, card: ModelCard, escrow: KeyEscrow, replayer: Replayer, gpu: SimulatedGpu) -> None:
        self.escrow = escrow
        self.replayer = replayer
        self._gpu = gpu
        self._inputs = dict(zip((port.name for port in card.inputs), replayer.recording.inputs, strict=True))
        self._outputs = dict(
            zip((port.name for port in card.outputs), replayer.recording.outputs, strict=True)
        )
        self._steps: Steps | None = None

    def step(self, ciphertext: memoryview) -> Stepped:
        if self._steps is None:
            self._steps = self._job()
            return next(self._steps)
        return self._steps.send(ciphertext)

    @abstractmethod
    def _job(self) -> Steps:
        """Never ends, but by raising."""

    def _load(self, rest: bytearray | None = None) -> Steps:
        """Sets the model up. If its stream may hold more than the weights, that goes to `rest`."""
        reader = StreamReader(self.escrow.model_key(), Purpose.WEIGHTS, "the sealed model")
        weights, done = TensorGroup(self.replayer.recording.weights, self._gpu), 0
        while reader.note is None:
            for piece in reader.feed((yield Stepped(needs_weights=True))):
                room = max(0, weights.size - done)
                weights.put(weights.size - room, memoryview(piece)[:room])
                if rest is not None:
                    rest += piece[room:]
                done += len(piece)
        if done - len(rest or b"") != weights.size:
            raise Refused("the sealed model's weights do not fit its recording; have it sealed again")
        self.replayer.set_up()

    def _entry(self, number: int, stage: Stage) -> EntryPoint:
        feedback = [(self._outputs[source], self._inputs[target]) for source, target in stage.state.items()]
        return EntryPoint(self.replayer, self._gpu, number, feedback)

    def _tensors(self, bindings: dict[str, TensorBinding], names: Iterable[str]) -> TensorGroup:
        return TensorGroup([bindings[name] for name in names], self._gpu)

    def _zero(self) -> None:
        for binding in (*self._inputs.values(), *self._outputs.values()):
            self._gpu.memory.view(binding.address, binding.size)[:] = bytes(binding.size)
