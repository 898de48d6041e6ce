"""What a sealed job tells the host after each `Step` command.

The TEE drives a sealed job. An event whose name starts with `Needs` asks the host to put ciphertext in the
window for the next `Step`. The other events give the host ciphertext to store, or news to show.
"""

import struct

import msgspec

SHARE_INDEX = struct.Struct("<I")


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


class OffersShares(_Event):
    """Asks which of the next round's shares this TEE of a cluster is to compute.

    The answer is a share's index, as `SHARE_INDEX`. No answer means that it is time to add them all up.
    """

    step: int  # It counts from 0.


class NeedsShare(_Event):
    """Asks for the next bytes of the sealed share with this index, whichever TEE has computed it."""

    index: int


class ShareBytes(_Event):
    """Gives the next bytes of the sealed share that was asked for. It is complete at `OffersShares`."""

    data: bytes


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


class StartsOver(_Event):
    """Reports that the checkpoint, or the results, that had begun will come again from their first byte.

    No TEE sends this. A cluster does, when it has lost the device that was giving them.
    """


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
    | OffersShares
    | NeedsShare
    | ShareBytes
    | ResultBytes
    | CheckpointBytes
    | StepTrained
    | StartsOver
    | RequestRejected
    | Completed
)
