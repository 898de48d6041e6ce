"""What a sealed job tells the host after each `Step` command.

The TEE drives a sealed job. An event whose name starts with `Needs` asks the host to put ciphertext in the
window for the next `Step`. The other events give the host ciphertext to store, or news to show.
"""

import msgspec


class _Event(msgspec.Struct, array_like=True, tag=True):
    pass


class NeedsWeights(_Event):
    """Asks for the next bytes of the sealed model's weights."""


class NeedsAdapter(_Event):
    """Asks for the next bytes of the sealed adapter's weights."""


class NeedsInputs(_Event):
    """Asks for the next bytes of this party's sealed request."""

    party: str


class NeedsExamples(_Event):
    """Asks for these sealed training examples, each given as the index of a data set and a position in it."""

    examples: list[tuple[int, int]]


class NeedsCheckpoint(_Event):
    """Asks for the next bytes of the checkpoint that the job resumes from."""


class ResultBytes(_Event):
    """Gives the next bytes of each receiver's sealed results. A stage with no receiver gives none."""

    by_receiver: dict[str, bytes]


class CheckpointBytes(_Event):
    """Gives the next bytes of a new checkpoint, which is complete at the next `StepTrained`."""

    data: bytes


class StepTrained(_Event):
    """Reports that a training step has ended."""

    steps_done: int
    loss: float | None  # It is None unless the manifest lets the host see the loss.


class RequestRejected(_Event):
    """Reports that the request was not served. The job waits for another."""

    reason: str


class Completed(_Event):
    """Reports that the request or the training is over, and gives the last bytes of the results."""

    by_receiver: dict[str, bytes] = {}


JobEvent = (
    NeedsWeights
    | NeedsAdapter
    | NeedsInputs
    | NeedsExamples
    | NeedsCheckpoint
    | ResultBytes
    | CheckpointBytes
    | StepTrained
    | RequestRejected
    | Completed
)
