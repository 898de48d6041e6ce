"""Trains on the parties' sealed data. The TEE says which examples it needs, and takes no others."""

import hashlib
import itertools
import struct
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from client_tee.jobs.base import SealedJob, Steps
from client_tee.loaded_model import TensorGroup
from client_tee.protocol.commands import Stepped
from client_tee.protocol.example_layout import ExampleLayout
from client_tee.protocol.shuffle import Shuffle
from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow, Secret
from grt_trust.jobs.checkpoints import Build, CheckpointHeader, Resumption
from grt_trust.jobs.sealed_streams import FRAME_SIZE, Examples, Purpose, StreamReader, StreamWriter, wrap_key
from grt_trust.jobs.training_manifest import LOSS, SETTINGS, WEIGHTS, TrainingManifest
from replayer.replay import BadIndex, Replayer
from simgpu.gpu import SimulatedGpu

_Wanted = Sequence[tuple[int, int]]


class SealedTraining(SealedJob):
    def __init__(
        self,
        manifest: TrainingManifest,
        escrow: KeyEscrow,
        replayer: Replayer,
        gpu: SimulatedGpu,
        build: Build,
        window_size: int,
    ) -> None:
        super().__init__(manifest.model, escrow, replayer, gpu)
        self._manifest = manifest
        self._build = build
        self._window_size = window_size
        self._stage = stage = manifest.model.stages[0]
        self._order = Shuffle([card.examples for card in manifest.data], manifest.batch, manifest.plan.seed)
        self._layouts = [ExampleLayout(card) for card in manifest.data]
        self._state = self._tensors(self._inputs, list(self._inputs)[len(stage.inputs) :])
        # Each epoch's sum of losses, and then a count of the steps that met a bad index.
        self._history = np.zeros(manifest.plan.epochs + 1, "<f8")

    def _job(self) -> Steps:
        weights, template = self._tensors(self._inputs, [WEIGHTS]), bytearray()
        yield from self._load(template)
        if len(template) < weights.size:
            raise Refused("the sealed model's weights do not fit its recording; have it sealed again")
        self._zero()
        weights.put(0, memoryview(template[: weights.size]))
        del template[: weights.size]
        if resumes := self.escrow.offer.resumes:
            yield from self._restore(resumes)
        yield from self._train(resumes.step if resumes else 0)
        yield from self._deliver(weights, template)
        self._zero()
        yield Stepped(finished=True)
        raise Refused("the training is over; attest again to repeat it")

    def _train(self, first: int) -> Steps:
        manifest, entry = self._manifest, self._entry(0, self._stage)
        steps, epoch_steps = manifest.steps, manifest.epoch_steps
        ciphers = [Examples(self.escrow.key(card.owner.name, Secret.DATA)) for card in manifest.data]
        batch, settings = (self._tensors(self._inputs, it) for it in (self._stage.inputs[:-1], [SETTINGS]))
        result = self._tensors(self._outputs, [LOSS])
        with ThreadPoolExecutor(1) as decryptor:

            def fetch(step: int) -> Generator[Stepped, memoryview, Future[bytes]]:
                wanted = self._order.examples(step)
                frames = yield from self._frames(wanted)
                return decryptor.submit(self._open, ciphers, wanted, frames, step)

            ahead = yield from fetch(first)
            for step in range(first, steps):
                batch.put(0, memoryview(ahead.result()))
                settings.put(0, np.array(manifest.plan.settings(step, epoch_steps), "<f4").view("u1").data)
                if step + 1 < steps:  # it is opened while the GPU works on this one
                    ahead = yield from fetch(step + 1)
                try:
                    entry.run()
                except BadIndex:  # that depends on the data, so only the receivers learn of it
                    self._history[-1] += 1
                (loss,) = struct.unpack("<f", result.read())
                self._history[step // epoch_steps] = float(self._history[step // epoch_steps]) + loss
                if (step + 1) % manifest.checkpoint_steps == 0 and step + 1 < steps:
                    yield from self._save(step + 1)
                yield Stepped(trained=step + 1, loss=loss if manifest.show_loss else None)

    def _frames(self, wanted: _Wanted) -> Generator[Stepped, memoryview, list[memoryview]]:
        frames, at_once = [], self._window_size // max(layout.frame_size for layout in self._layouts)
        for start in range(0, len(wanted), at_once):
            asked = list(wanted[start : start + at_once])
            bounds = [0, *itertools.accumulate(self._layouts[number].frame_size for number, _ in asked)]
            given = memoryview(bytes((yield Stepped(needs_examples=asked))))
            if len(given) != bounds[-1]:
                raise Refused("a batch is not of the size that was asked for; get fresh copies of the data")
            frames += [given[begin:end] for begin, end in itertools.pairwise(bounds)]
        return frames

    def _open(
        self, ciphers: Sequence[Examples], wanted: _Wanted, frames: Sequence[memoryview], step: int
    ) -> bytes:
        """Gives each field of the batch in turn."""
        examples = []
        for (number, position), frame in zip(wanted, frames, strict=True):
            if (example := ciphers[number].open(position, frame)) is None:
                raise Refused(
                    f"step {step + 1} needs example {position} of {self._manifest.data[number].owner.name}'s "
                    "data, and was given an altered one or another; get a fresh copy"
                )
            examples.append(self._layouts[number].fields(example))
        return b"".join(itertools.chain.from_iterable(zip(*examples, strict=True)))

    def _heading(self, run: str, step: int, build: Build | None) -> CheckpointHeader:
        return CheckpointHeader(
            self.escrow.offer.manifest, run, step // self._manifest.epoch_steps, step, build
        )

    def _save(self, step: int) -> Steps:
        heading = self._heading(self.escrow.offer.digest(), step, self._build)
        writer = StreamWriter(heading.key(self.escrow.joint_key(Secret.NONCE)), Purpose.CHECKPOINT)
        yield Stepped(checkpoint=heading.encode() + writer.write(self._history.tobytes()))
        for piece in _pieces(self._state):
            yield Stepped(checkpoint=writer.write(piece))
        yield Stepped(checkpoint=writer.end())

    def _restore(self, approved: Resumption) -> Steps:
        heading, digest = self._heading(approved.run, approved.step, approved.build), hashlib.sha256()
        reader = StreamReader(
            heading.key(self.escrow.joint_key(Secret.EARLIER_NONCE)), Purpose.CHECKPOINT, "the checkpoint"
        )
        plain, skip = bytearray(), len(heading.encode())
        while reader.note is None:
            digest.update(given := bytes((yield Stepped(needs_checkpoint=True))))
            if len(given) > skip or not given:
                plain += b"".join(reader.feed(given[skip:]))
            skip = max(0, skip - len(given))
        if digest.hexdigest() != approved.checkpoint:
            raise Refused("the checkpoint is not the one that the parties approved; attest again")
        self._history[:] = np.frombuffer(plain, "<f8", len(self._history))
        self._state.put(0, memoryview(plain)[self._history.nbytes :])

    def _deliver(self, weights: TensorGroup, template: bytearray) -> Steps:
        """Each receiver has a key of its own, so that none can forge another's model."""
        for party in sorted(set(self._manifest.receivers)):
            key = derive_secret(self.escrow.joint_key(Secret.NONCE), party.encode(), b"grt trained model")
            writer = StreamWriter(key, Purpose.TRAINED)
            yield Stepped(
                {party: wrap_key(self.escrow.key(party), key) + writer.write(self._history.tobytes())}
            )
            rest = (template[at : at + FRAME_SIZE] for at in range(0, len(template), FRAME_SIZE))
            for piece in itertools.chain(_pieces(weights), map(memoryview, rest)):
                yield Stepped({party: writer.write(piece)})
            yield Stepped({party: writer.end()})


def _pieces(tensors: TensorGroup) -> Iterator[memoryview]:
    for offset in range(0, tensors.size, FRAME_SIZE):
        tensors.get(offset, piece := memoryview(bytearray(min(FRAME_SIZE, tensors.size - offset))))
        yield piece
