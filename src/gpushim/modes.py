"""The recording modes that `--mode` selects, from the slowest to the fastest.

They differ in when the recorder waits for the device, and in what memory it sends. All give the same
recording. The letters of `m`, `md` and `mds` stand for metastate only, deferral and speculation.
"""

from typing import NamedTuple


class RecordingMode(NamedTuple):
    """The optimisations that one mode turns on."""

    name: str
    metastate_only: bool = True  # sends only page tables, job descriptors and shaders, and no tensors
    defers: bool = True  # queues register accesses until the driver needs a value or reaches a barrier
    confidence: int | None = None  # how many equal outcomes a prediction needs; None never predicts
    runs_ahead: bool = False  # waits only for a value that is needed, and predicts interrupts too

    @property
    def speculates(self) -> bool:
        """True if the mode predicts the GPU's answers. Such a mode also runs polling loops on the device."""
        return self.confidence is not None


MODES = {
    mode.name: mode
    for mode in (
        RecordingMode("naive", metastate_only=False, defers=False),
        RecordingMode("m", defers=False),
        RecordingMode("md"),
        RecordingMode("mds", confidence=3),
        RecordingMode("pipelined", confidence=1, runs_ahead=True),
    )
}
DEFAULT_MODE = "pipelined"
MAX_INJECTED_MISPREDICTIONS = 1000
