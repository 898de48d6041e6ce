"""Decrypts what a receiver gets from a sealed job: one request's outputs, or a trained model.

`Party.open` and `Party.open_model` call this with the party's key.
"""

import contextlib
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from typing import NamedTuple

import numpy as np
import onnx

from client_tee.protocol.tally import HeldOutScore, Tally
from grt.errors import InputError, TrustError, as_user_errors
from grt.sealed.plaintext import parse_results
from grt.sealed.receipt_file import Receipt, evidence_in, read_statement
from grt.sealed.saved_model import model_hash
from grt.tensors.arrays import Array
from grt.training.parameters import filled
from grt.training.peft_adapter import PeftAdapter, is_adapter
from grt_trust.jobs.documents import VERSION
from grt_trust.jobs.manifest import Manifest
from grt_trust.jobs.receipts import RECEIPT
from grt_trust.jobs.sealed_streams import (
    CLOSING_MESSAGE_SIZE,
    FRAME_SIZE,
    WRAPPED_KEY_SIZE,
    Purpose,
    StreamReader,
    unwrap_key,
)
from grt_trust.jobs.training_manifest import TrainingManifest
from grt_trust.signed_file import unverified_body
from replayer.replay import BAD_INDEX


class Results(Iterator[dict[str, Array]]):
    """An iterator over each step's outputs, by name, which decrypts them as they arrive.

    The host chooses which request's results it hands over, so check `number`. After the last step,
    `finish_reason` says why a stage that repeats has ended. For a language model it is "stop" at an end
    token, "length" at the limit on new tokens, and "context" when the context is full. It stays None if the
    model does not name its endings, as those sealed by release 0.1 do not.
    """

    def __init__(
        self, job: Manifest, party: str, key: bytes, file: BufferedIOBase, wanted: int | None
    ) -> None:
        self.number: int | None = None  # the request's number, set before the first step is yielded
        self.finish_reason: str | None = None
        self._enclosure: bytes | None = None  # set once the results have ended well
        self._reader = StreamReader(key, Purpose.RESULTS, "the result")
        self._steps = parse_results(job, party, self._decrypt(file, wanted))

    def __next__(self) -> dict[str, Array]:
        return next(self._steps)

    def receipt(self, tokens: Iterable[int] = ()) -> bytes:
        """Returns the TEE's receipt of these results, for `verify_receipt`. It comes after the last step.

        With all the `tokens` of a language model's answer, the receipt holds them, and serves for its text.
        """
        if self._enclosure is None:
            raise InputError("only results that have ended without an error have a receipt; read every step")
        return Receipt(VERSION, evidence_in(self._enclosure), tuple(map(int, tokens))).encode()

    def _decrypt(self, file: BufferedIOBase, wanted: int | None) -> Iterator[bytes]:
        reader = self._reader
        while True:
            with as_user_errors():
                ciphertext = file.read1(FRAME_SIZE)
                pieces = reader.feed(ciphertext)
            if pieces or reader.closing_message is not None:
                self.number = reader.number
                if wanted not in (None, self.number):
                    raise TrustError(
                        f"this is the result of request {self.number}, not {wanted}; ask for that"
                    )
            if not ciphertext:
                break
            yield from pieces
        # The closing message starts with a reason for failure, a zero byte, an ending's name, and padding.
        closing = reader.closing_message or b""
        failure, _, ending = (
            closing[:CLOSING_MESSAGE_SIZE].rstrip(b"\0").decode(errors="replace").partition("\0")
        )
        if failure:
            raise InputError(f"the TEE stopped early: {failure}")
        self.finish_reason = ending or None
        self._enclosure = closing[CLOSING_MESSAGE_SIZE:]


class _TrainedTuple(NamedTuple):
    """Programs unpack these three, so whatever else a result has is an attribute."""

    model: onnx.ModelProto
    losses: list[float]
    finite: bool


class Trained(_TrainedTuple):
    """The decrypted result of joint training.

    It is a tuple of the ONNX `model`, each epoch's mean of the `losses`, and whether all weights are
    `finite`. If they are not, the training diverged.
    """

    held_out: tuple[HeldOutScore, ...] = ()  # before training, and after each epoch, if any data is held out
    _enclosure = b""
    _weight_count = 0
    _adapter_template = b""

    @property
    def adapter(self) -> PeftAdapter | None:
        """The LoRA adapter, if one was trained. `model` then holds only its tensors, and cannot run."""
        return PeftAdapter(self.model) if is_adapter(self.model) else None

    def receipt(self) -> bytes:
        """Returns the TEE's receipt of this model, for `verify_receipt`."""
        evidence = evidence_in(self._enclosure)
        with as_user_errors(), contextlib.suppress(ValueError):
            signed = read_statement(unverified_body(RECEIPT, evidence)).result
            if model_hash(self.model, self._weight_count) == signed:
                return Receipt(VERSION, evidence, template=self._adapter_template).encode()
        raise InputError(
            "the receipt would not match this model, which has been changed, or was sealed in an encoding "
            "that this release of onnx does not write; open it with the release that its owner used"
        )


def open_trained(job: TrainingManifest, job_key: bytes, file: BufferedIOBase) -> Trained:
    """Decrypts a receiver's trained model.

    The stream holds the `Tally`, the trained weights, and the ONNX model into which they are filled.
    """
    noun = "the trained model"
    plain = bytearray()
    with as_user_errors():
        reader = StreamReader(unwrap_key(job_key, file.read(WRAPPED_KEY_SIZE), noun), Purpose.TRAINED, noun)
        while True:
            ciphertext = file.read1(FRAME_SIZE)
            plain += b"".join(reader.feed(ciphertext))
            if not ciphertext:
                break
    tally = Tally.of(job)
    start = tally.read(plain)
    if tally.bad_steps:
        raise InputError(f"in {tally.bad_steps[0]:.0f} steps of the training, {BAD_INDEX}")
    try:
        weights = np.frombuffer(plain, "<f4", job.weight_count, start)
        model = filled(template := bytes(plain[start + weights.nbytes :]), weights)
    except ValueError as error:
        raise InputError(f"{noun} cannot be rebuilt: {error}; ask its owner what was sealed") from None
    losses = [float(loss_sum) / job.epoch_steps for loss_sum in tally.losses]
    trained = Trained(model, losses, bool(np.isfinite(weights).all()))
    trained.held_out = tally.held_out(job.model.recipe)
    trained._enclosure, trained._weight_count = reader.closing_message or b"", job.weight_count
    trained._adapter_template = template if is_adapter(model) else b""
    return trained
