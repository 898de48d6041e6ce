"""Joint training inside the TEE, on several parties' sealed data.

The TEE tells the host which examples each step needs, and refuses any others. It writes encrypted
checkpoints on the way, and at the end encrypts the trained model for each receiver.
"""

import hashlib
import itertools
import struct
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from client_tee.jobs.base import WEIGHTS_DO_NOT_FIT, Events, SealedJob
from client_tee.loaded_model import TensorGroup
from client_tee.protocol.example_layout import ExampleLayout
from client_tee.protocol.job_events import (
    CheckpointBytes,
    Completed,
    JobEvent,
    NeedsCheckpoint,
    NeedsExamples,
    ResultBytes,
    StepTrained,
)
from client_tee.protocol.training_loop import PlannedStep, TrainingLoop
from gpuspec.hardware import Memory
from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow, Secret
from grt_trust.jobs.checkpoints import Build, CheckpointHeader, Resumption
from grt_trust.jobs.sealed_streams import (
    FRAME_SIZE,
    ExampleCipher,
    Purpose,
    StreamReader,
    StreamWriter,
    wrap_key,
)
from grt_trust.jobs.training_manifest import LOSS, SETTINGS, WEIGHTS, TrainingManifest
from replayer.replay import BadIndex, Replayer


class SealedTraining(SealedJob):
    def __init__(
        self,
        manifest: TrainingManifest,
        escrow: KeyEscrow,
        replayer: Replayer,
        memory: Memory,
        build: Build,
        window_size: int,
    ) -> None:
        super().__init__(manifest.model, escrow, replayer, memory)
        self._manifest = manifest
        self._build = build
        self._window_size = window_size
        self._stage = manifest.model.stages[0]
        self._loop = TrainingLoop(manifest.plan, [card.examples for card in manifest.data], manifest.batch)
        self._layouts = [ExampleLayout(card) for card in manifest.data]
        # The inputs after the stage's own are the weights and the optimiser's moments.
        self._state = self._group(self._inputs, list(self._inputs)[len(self._stage.inputs) :])
        # This holds each epoch's sum of losses, and then the number of steps that met a bad index.
        self._totals = np.zeros(manifest.plan.epochs + 1, "<f8")

    def _run(self) -> Events:
        # After the fixed weights, the sealed stream holds the initial values of the trained ones, and then
        # the template: the ONNX model into which a receiver puts the result.
        weights = self._group(self._inputs, [WEIGHTS])
        template = bytearray()
        yield from self._load_model(template)
        if len(template) < weights.size:
            raise Refused(WEIGHTS_DO_NOT_FIT)
        self._inputs_and_outputs.zero()
        weights.put(0, memoryview(template[: weights.size]))
        del template[: weights.size]
        if resumes := self.escrow.offer.resumes:
            yield from self._restore_checkpoint(resumes)
        yield from self._train(resumes.step if resumes else 0)
        yield from self._deliver_model(weights, template)
        self._inputs_and_outputs.zero()
        yield Completed()
        raise Refused("the training is over; attest again to repeat it")

    def _train(self, first: int) -> Events:
        manifest = self._manifest
        entry_point = self._entry_point(0, self._stage)
        ciphers = [ExampleCipher(self.escrow.key(card.owner.name, Secret.DATA)) for card in manifest.data]
        batch = self._group(self._inputs, self._stage.inputs[:-1])
        settings = self._group(self._inputs, [SETTINGS])
        loss_output = self._group(self._outputs, [LOSS])
        with ThreadPoolExecutor(1) as decryptor:

            def prefetch(step: PlannedStep) -> Generator[JobEvent, memoryview, Future[bytes]]:
                frames = yield from self._fetch_frames(step.examples)
                return decryptor.submit(self._decrypt_batch, ciphers, step, frames)

            steps = self._loop.steps_from(first)
            first_step = next(steps)
            next_batch = yield from prefetch(first_step)
            step: PlannedStep | None = first_step
            while step:
                batch.put(0, memoryview(next_batch.result()))
                settings.put(0, step.settings.view("u1").data)
                if next_step := next(steps, None):  # Its batch is decrypted while the GPU works on this one.
                    next_batch = yield from prefetch(next_step)
                try:
                    entry_point.run()
                except BadIndex:  # That depends on the data, so only the receivers learn of it.
                    self._totals[-1] += 1
                (loss,) = struct.unpack("<f", loss_output.read())
                self._totals[step.epoch] = float(self._totals[step.epoch]) + loss
                steps_done = step.number + 1
                if next_step and steps_done % manifest.checkpoint_steps == 0:
                    yield from self._save_checkpoint(steps_done)
                yield StepTrained(steps_done, loss if manifest.show_loss else None)
                step = next_step

    def _fetch_frames(
        self, examples: Sequence[tuple[int, int]]
    ) -> Generator[JobEvent, memoryview, list[memoryview]]:
        """Asks the host for the sealed examples, a window at a time, and returns private copies of them."""
        frames = []
        per_window = self._window_size // max(layout.frame_size for layout in self._layouts)
        for start in range(0, len(examples), per_window):
            wanted = list(examples[start : start + per_window])
            bounds = [0, *itertools.accumulate(self._layouts[dataset].frame_size for dataset, _ in wanted)]
            window = yield NeedsExamples(wanted)
            ciphertext = memoryview(bytes(window))
            if len(ciphertext) != bounds[-1]:
                raise Refused("a batch is not of the size that was asked for; get fresh copies of the data")
            frames += [ciphertext[begin:end] for begin, end in itertools.pairwise(bounds)]
        return frames

    def _decrypt_batch(
        self, ciphers: Sequence[ExampleCipher], step: PlannedStep, frames: Sequence[memoryview]
    ) -> bytes:
        """Returns the batch as the model takes it: the first field of every example, then the second."""
        examples = []
        for (dataset, position), frame in zip(step.examples, frames, strict=True):
            example = ciphers[dataset].open(position, frame)
            if example is None:
                owner = self._manifest.data[dataset].owner.name
                raise Refused(
                    f"step {step.number + 1} needs example {position} of {owner}'s data, "
                    "and was given an altered one or another; get a fresh copy"
                )
            examples.append(self._layouts[dataset].fields(example))
        return b"".join(itertools.chain.from_iterable(zip(*examples, strict=True)))

    def _checkpoint_header(self, run: str, steps_done: int, build: Build | None) -> CheckpointHeader:
        epoch = steps_done // self._manifest.epoch_steps
        return CheckpointHeader(self.escrow.offer.manifest, run, epoch, steps_done, build)

    def _save_checkpoint(self, steps_done: int) -> Events:
        header = self._checkpoint_header(self.escrow.offer.digest(), steps_done, self._build)
        writer = StreamWriter(header.key(self.escrow.joint_key(Secret.NONCE)), Purpose.CHECKPOINT)
        yield CheckpointBytes(header.encode() + writer.write(self._totals.tobytes()))
        for chunk in _chunks(self._state):
            yield CheckpointBytes(writer.write(chunk))
        yield CheckpointBytes(writer.end())

    def _restore_checkpoint(self, approved: Resumption) -> Events:
        # The key comes from the header that the parties approved, so the file's own header is only hashed.
        header = self._checkpoint_header(approved.run, approved.step, approved.build)
        key = header.key(self.escrow.joint_key(Secret.EARLIER_NONCE))
        reader = StreamReader(key, Purpose.CHECKPOINT, "the checkpoint")
        digest = hashlib.sha256()
        plaintext = bytearray()
        header_left = len(header.encode())
        while reader.closing_message is None:
            window = yield NeedsCheckpoint()
            data = bytes(window)
            digest.update(data)
            if len(data) > header_left or not data:  # Empty data means the end of the file.
                plaintext += b"".join(reader.feed(data[header_left:]))
            header_left = max(0, header_left - len(data))
        if digest.hexdigest() != approved.checkpoint:
            raise Refused("the checkpoint is not the one that the parties approved; attest again")
        self._totals[:] = np.frombuffer(plaintext, "<f8", len(self._totals))
        self._state.put(0, memoryview(plaintext)[self._totals.nbytes :])

    def _deliver_model(self, weights: TensorGroup, template: bytearray) -> Events:
        """Encrypts the result under a separate key for each receiver, so that none can forge another's."""
        for party in sorted(set(self._manifest.receivers)):
            key = derive_secret(self.escrow.joint_key(Secret.NONCE), party.encode(), b"grt trained model")
            writer = StreamWriter(key, Purpose.TRAINED)
            wrapped_key = wrap_key(self.escrow.key(party), key)
            yield ResultBytes({party: wrapped_key + writer.write(self._totals.tobytes())})
            for chunk in _chunks(weights):
                yield ResultBytes({party: writer.write(chunk)})
            for offset in range(0, len(template), FRAME_SIZE):
                yield ResultBytes({party: writer.write(memoryview(template[offset : offset + FRAME_SIZE]))})
            yield ResultBytes({party: writer.end()})


def _chunks(tensors: TensorGroup) -> Iterator[memoryview]:
    for offset in range(0, tensors.size, FRAME_SIZE):
        chunk = memoryview(bytearray(min(FRAME_SIZE, tensors.size - offset)))
        tensors.get(offset, chunk)
        yield chunk
