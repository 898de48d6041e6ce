"""Defines `SealedExamples`, which gets a batch's examples from the host and decrypts them."""

import itertools
from collections.abc import Generator, Sequence

from client_tee.protocol.example_layout import ExampleLayout
from client_tee.protocol.job_events import JobEvent, NeedsExamples
from client_tee.protocol.training_loop import Batch
from grt_trust.errors import Refused
from grt_trust.jobs.approval import KeyEscrow, Secret
from grt_trust.jobs.sealed_streams import ExampleCipher
from grt_trust.jobs.training_manifest import TrainingManifest


class SealedExamples:
    def __init__(self, manifest: TrainingManifest, escrow: KeyEscrow, window_size: int) -> None:
        self._owners = [card.owner.name for card in manifest.data]
        self._layouts = [ExampleLayout(card) for card in manifest.data]
        self._ciphers = [ExampleCipher(escrow.key(owner, Secret.DATA)) for owner in self._owners]
        self._per_window = window_size // max(layout.frame_size for layout in self._layouts)

    def fetch(self, batch: Batch) -> Generator[JobEvent, memoryview, list[memoryview]]:
        """Asks the host for the sealed examples, a window at a time, and returns private copies of them."""
        frames = []
        for start in range(0, len(batch.examples), self._per_window):
            wanted = batch.examples[start : start + self._per_window]
            bounds = [0, *itertools.accumulate(self._layouts[dataset].frame_size for dataset, _ in wanted)]
            window = yield NeedsExamples(wanted)
            ciphertext = memoryview(bytes(window))
            if len(ciphertext) != bounds[-1]:
                raise Refused("a batch is not of the size that was asked for; get fresh copies of the data")
            frames += [ciphertext[begin:end] for begin, end in itertools.pairwise(bounds)]
        return frames

    def decrypt(self, step: int, batch: Batch, frames: Sequence[memoryview]) -> bytes:
        """Returns the batch as the model takes it: the first field of every example, then the second."""
        examples = []
        for (dataset, position), frame in zip(batch.examples, frames, strict=True):
            example = self._ciphers[dataset].open(position, frame)
            if example is None:
                raise Refused(
                    f"step {step + 1} needs example {position} of {self._owners[dataset]}'s data, "
                    "and was given an altered one or another; get a fresh copy"
                )
            examples.append(self._layouts[dataset].fields(example))
        return b"".join(itertools.chain.from_iterable(zip(*examples, strict=True)))
