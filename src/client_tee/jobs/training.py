"""Joint training inside the TEE, on several parties' sealed data.

The TEE tells the host which examples each step needs, and refuses any others. It writes encrypted
checkpoints on the way, and at the end encrypts the trained model for each receiver.
"""

import hashlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from client_tee.jobs.base import WEIGHTS_DO_NOT_FIT, Events, SealedJob
from client_tee.jobs.resident_step import ResidentStep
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
from client_tee.protocol.tally import Tally
from client_tee.protocol.training_loop import Batch, TrainingLoop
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
from grt_trust.jobs.training_manifest import WEIGHTS, TrainingManifest
from replayer.replay import Replayer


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
        self._loop = TrainingLoop.of(manifest)
        self._layouts = [ExampleLayout(card) for card in manifest.data]
        self._state = self._group(self._inputs, [tensor.name for tensor in manifest.kept_state])
        self._tally = Tally.of(manifest)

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
        step = ResidentStep(manifest, self.replayer, self._memory)
        ciphers = [ExampleCipher(self.escrow.key(card.owner.name, Secret.DATA)) for card in manifest.data]
        rounds, rounds_ahead = itertools.tee(self._loop.rounds_from(first))
        batches_ahead = ((each, batch) for each in rounds_ahead for batch in each.batches)
        with ThreadPoolExecutor(1) as decryptor:

            def prefetch() -> Generator[JobEvent, memoryview, Future[bytes] | None]:
                for each, batch in itertools.islice(batches_ahead, 1):
                    frames = yield from self._fetch_frames(batch.examples)
                    return decryptor.submit(self._decrypt_batch, ciphers, each.step, batch, frames)
                return None

            next_batch = yield from prefetch()
            loss = 0.0
            for each in rounds:
                for batch in each.batches:
                    assert next_batch
                    step.put_batch(next_batch.result())
                    next_batch = yield from prefetch()  # It is decrypted while the GPU works on this one.
                    if each.settings is None:
                        self._tally.add_scores(each.epoch, step.scores(batch))
                    else:
                        step.add_share(batch)
                if each.settings is not None:
                    loss = step.update(each.settings)
                    self._tally.losses[each.epoch] = float(self._tally.losses[each.epoch]) + loss
                if each.ends_step:
                    # A bad index depends on the data, so only the receivers learn of it.
                    self._tally.bad_steps += step.take_bad_index()
                    steps_done = each.step + 1
                    if steps_done < self._loop.steps and steps_done % manifest.checkpoint_steps == 0:
                        yield from self._save_checkpoint(steps_done)
                    yield StepTrained(steps_done, loss if manifest.show_loss else None)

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
        self, ciphers: Sequence[ExampleCipher], step: int, batch: Batch, frames: Sequence[memoryview]
    ) -> bytes:
        """Returns the batch as the model takes it: the first field of every example, then the second."""
        examples = []
        for (dataset, position), frame in zip(batch.examples, frames, strict=True):
            example = ciphers[dataset].open(position, frame)
            if example is None:
                owner = self._manifest.data[dataset].owner.name
                raise Refused(
                    f"step {step + 1} needs example {position} of {owner}'s data, "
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
        yield CheckpointBytes(header.encode() + writer.write(self._tally.numbers.tobytes()))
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
        self._state.put(0, memoryview(plaintext)[self._tally.read(plaintext) :])

    def _deliver_model(self, weights: TensorGroup, template: bytearray) -> Events:
        """Encrypts the result under a separate key for each receiver, so that none can forge another's."""
        for party in sorted(set(self._manifest.receivers)):
            key = derive_secret(self.escrow.joint_key(Secret.NONCE), party.encode(), b"grt trained model")
            writer = StreamWriter(key, Purpose.TRAINED)
            wrapped_key = wrap_key(self.escrow.key(party), key)
            yield ResultBytes({party: wrapped_key + writer.write(self._tally.numbers.tobytes())})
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
