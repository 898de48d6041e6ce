"""What a receiver gets from one request, or from training."""

from collections.abc import Iterator
from io import BufferedIOBase
from typing import NamedTuple

import numpy as np
import onnx

from grt.errors import InputError, TrustError, as_user_errors
from grt.sealed.plaintext import results_in
from grt.tensors.arrays import Array
from grt.training.parameters import filled
from grt_trust.jobs.manifest import Manifest
from grt_trust.jobs.sealed_streams import FRAME_SIZE, WRAPPED_KEY_SIZE, Purpose, StreamReader, unwrap_key
from grt_trust.jobs.training_manifest import WEIGHTS, TrainingManifest
from replayer.replay import BAD_INDEX


class Results(Iterator[dict[str, Array]]):
    """Each step's outputs. The host chooses which request's it hands over, so check `number`.

    After the last step, `finish_reason` says why a stage that repeats has ended. For a language model it is
    "stop" at an end token, "length" at the limit on new tokens, and "context" when the context is full.
    It stays None if the model does not name its endings, as those sealed by release 0.1 do not.
    """

    def __init__(
        self, job: Manifest, party: str, key: bytes, file: BufferedIOBase, wanted: int | None
    ) -> None:
        self.number: int | None = None  # once it is authenticated, before the first step is given
        self.finish_reason: str | None = None
        self._reader = StreamReader(key, Purpose.RESULTS, "the result")
        self._steps = results_in(job, party, self._plaintext(file, wanted))

    def __next__(self) -> dict[str, Array]:
        return next(self._steps)

    def _plaintext(self, file: BufferedIOBase, wanted: int | None) -> Iterator[bytes]:
        reader = self._reader
        while True:
            with as_user_errors():
                pieces = reader.feed(ciphertext := file.read1(FRAME_SIZE))
            if pieces or reader.note is not None:
                self.number = reader.number
                if wanted not in (None, self.number):
                    raise TrustError(
                        f"this is the result of request {self.number}, not {wanted}; ask for that"
                    )
            if not ciphertext:
                break
            yield from pieces
        failure, _, ending = (reader.note or b"").rstrip(b"\0").decode(errors="replace").partition("\0")
        if failure:
            raise InputError(f"the TEE stopped early: {failure}")
        self.finish_reason = ending or None


class Trained(NamedTuple):
    model: onnx.ModelProto
    losses: list[float]  # each epoch's mean
    finite: bool  # if not, the training diverged


def open_trained(job: TrainingManifest, job_key: bytes, file: BufferedIOBase) -> Trained:
    noun, plain = "the trained model", bytearray()
    with as_user_errors():
        reader = StreamReader(unwrap_key(job_key, file.read(WRAPPED_KEY_SIZE), noun), Purpose.TRAINED, noun)
        while True:
            plain += b"".join(reader.feed(ciphertext := file.read1(FRAME_SIZE)))
            if not ciphertext:
                break
    *sums, bad_steps = history = np.frombuffer(plain, "<f8", job.plan.epochs + 1)
    if bad_steps:
        raise InputError(f"in {bad_steps:.0f} steps of the training, {BAD_INDEX}")
    (shape,) = (port.shape for port in job.model.inputs if port.name == WEIGHTS)
    try:
        weights = np.frombuffer(plain, "<f4", shape[0], history.nbytes)
        model = filled(bytes(plain[history.nbytes + weights.nbytes :]), weights)
    except ValueError as error:
        raise InputError(f"{noun} cannot be rebuilt: {error}; ask its owner what was sealed") from None
    return Trained(model, [float(each) / job.epoch_steps for each in sums], bool(np.isfinite(weights).all()))
