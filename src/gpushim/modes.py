"""The recording modes. They differ in when the cloud waits and what memory it sends, never in result."""

from typing import NamedTuple


class RecordingMode(NamedTuple):
    name: str
    metastate_only: bool = True
    defers: bool = True
    confidence: int | None = None  # the equal outcomes needed for a prediction; None never predicts
    runs_ahead: bool = False  # waits only for a value that is needed, and predicts interrupts too

    @property
    def speculates(self) -> bool:
        """Such a mode also offloads polling loops."""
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
