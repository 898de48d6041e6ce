"""Joint training inside the TEE, on several parties' sealed data.

The TEE tells the host which examples each step needs, and refuses any others. It writes encrypted
checkpoints on the way, and at the end encrypts the trained model for each receiver, with a signed
statement of it for that receiver's receipt.
"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from client_tee.jobs.base import WEIGHTS_DO_NOT_FIT, Events, SealedJob
from client_tee.jobs.resident_step import ResidentStep
from client_tee.jobs.sealed_examples import SealedExamples
from client_tee.jobs.shares import ExchangedShares, OwnShares, Shares
from client_tee.protocol.job_events import (
    CheckpointBytes,
    Completed,
    NeedsCheckpoint,
    ResultBytes,
    StepTrained,
)
from client_tee.protocol.tally import Tally
from client_tee.protocol.training_loop import TrainingLoop
from client_tee.tensor_group import TensorGroup
from gpuspec.hardware import Memory
from grt_trust.boot.keys import derive_secret
from grt_trust.errors import Refused
from grt_trust.jobs import receipts
from grt_trust.jobs.approval import KeyEscrow, Secret
from grt_trust.jobs.checkpoints import Build, CheckpointHeader, Resumption
from grt_trust.jobs.documents import VERSION
from grt_trust.jobs.sealed_streams import (
    FRAME_SIZE,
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
        sign: receipts.Sign,
    ) -> None:
        super().__init__(manifest.model, escrow, replayer, memory)
        self._manifest = manifest
        self._build = build
        self._sign = sign
        self._window_size = window_size
        self._loop = TrainingLoop.of(manifest)
        self._state = self._group(self._inputs, [tensor.name for tensor in manifest.kept_state])
        self._tally = Tally.of(manifest)
        # An owner could seal several models under one card, so the TEEs of a cluster compare theirs.
        self._model_hash = hashlib.sha256()

    def _run(self) -> Events:
        # After the fixed weights, the sealed stream holds the initial values of the trained ones, and then
        # the template: the ONNX model into which a receiver puts the result.
        weights = self._group(self._inputs, [WEIGHTS])
        template = bytearray()
        yield from self._load_model(template, self._model_hash.update if self.escrow.in_cluster else None)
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
        manifest, tally = self._manifest, self._tally
        step = ResidentStep(manifest, self.replayer, self._memory)
        examples = SealedExamples(manifest, self.escrow, self._window_size)
        with ThreadPoolExecutor(1) as decryptor:
            shares: Shares = (
                ExchangedShares(
                    step, examples, tally, self.escrow.joint_key(Secret.NONCE), self._model_hash.digest()
                )
                if self.escrow.in_cluster
                else OwnShares(step, examples, tally, self._loop.rounds_from(first), decryptor)
            )
            loss, met_bad_index = 0.0, False
            for each in self._loop.rounds_from(first):
                met_bad_index |= yield from shares.gather(each)
                if each.settings is not None:
                    loss, update_met_one = step.update(each.settings)
                    met_bad_index |= update_met_one
                    tally.losses[each.epoch] = float(tally.losses[each.epoch]) + loss
                if each.ends_step:
                    # A bad index depends on the data, so only the receivers learn of it.
                    tally.bad_steps += met_bad_index
                    met_bad_index = False
                    steps_done = each.step + 1
                    if steps_done < self._loop.steps and steps_done % manifest.checkpoint_steps == 0:
                        yield from self._save_checkpoint(steps_done)
                    yield StepTrained(steps_done, loss if manifest.show_loss else None)

    def _checkpoint_header(self, run: str, steps_done: int, build: Build | None) -> CheckpointHeader:
        epoch = steps_done // self._manifest.epoch_steps
        return CheckpointHeader(self.escrow.offer.manifest, run, epoch, steps_done, build)

    def _save_checkpoint(self, steps_done: int) -> Events:
        header = self._checkpoint_header(self.escrow.run, steps_done, self._build)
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
        digest = hashlib.sha256()
        for chunk in _chunks(weights):
            digest.update(chunk)
        digest.update(template)
        for party in sorted(set(self._manifest.receivers)):
            key = derive_secret(self.escrow.joint_key(Secret.NONCE), party.encode(), b"grt trained model")
            writer = StreamWriter(key, Purpose.TRAINED)
            wrapped_key = wrap_key(self.escrow.key(party), key)
            yield ResultBytes({party: wrapped_key + writer.write(self._tally.numbers.tobytes())})
            for chunk in _chunks(weights):
                yield ResultBytes({party: writer.write(chunk)})
            for offset in range(0, len(template), FRAME_SIZE):
                yield ResultBytes({party: writer.write(memoryview(template[offset : offset + FRAME_SIZE]))})
            yield ResultBytes({party: writer.end(self._enclosure(party, digest.hexdigest()))})

    def _enclosure(self, party: str, result: str) -> bytes:
        """Its size is the same on every device, since a cluster may have to deliver again from another."""
        offer = self.escrow.offer
        statement = receipts.TrainingStatement(
            VERSION,
            manifest=offer.manifest,
            receiver=party,
            result=result,
            run=self.escrow.run,
            resumed_after=offer.resumes.step if offer.resumes else 0,
            in_cluster=self.escrow.in_cluster,
        )
        failed = bool(self._tally.bad_steps[0])
        return receipts.enclose(statement, self._sign, receipts.MAX_ENCLOSURE_SIZE, failed)


def _chunks(tensors: TensorGroup) -> Iterator[memoryview]:
    for offset in range(0, tensors.size, FRAME_SIZE):
        chunk = memoryview(bytearray(min(FRAME_SIZE, tensors.size - offset)))
        tensors.get(offset, chunk)
        yield chunk
