"""Assembles the driver shim for one run of the recorder's GPU stack.

The shim takes the place of a local GPU. Its `tunnel` carries register accesses to the device, its `memory`
keeps the GPU's memory in step, both send through its `stream`, and its `transcript` collects the recording.
"""

from typing import NoReturn

from drivershim.deferral_and_speculation import Tunnel
from drivershim.item_stream import BatchTransport, ItemStream, ReportLog
from drivershim.memory_sync import SharedMemory
from drivershim.prediction_history import History
from drivershim.transcript import Transcript
from drivershim.unrepeatable import UnrepeatableValues
from gpushim.modes import RecordingMode
from gpuspec.timing import UNREPEATABLE


class UnrewrittenAccess(Exception):
    """A register was accessed by code that did not go through the rewriter."""


class DriverShim:
    """A stand-in for a local GPU's registers, which the stack's kernel uses to delay and to wait.

    The rewritten driver accesses registers through `tunnel`, so `read` and `write` here are errors.
    """

    def __init__(
        self,
        mode: RecordingMode,
        transport: BatchTransport,
        log: ReportLog,
        history: History,
        memory_base: int,
        memory_size: int,
        *,
        careful: bool = False,
        timed: bool = False,
    ) -> None:
        """Builds a shim that sends over `transport`, and that skips whatever `log` has already answered.

        With `careful`, each guard is sent before the driver acts on its prediction. If the driver then
        crashes, the device can say whether a wrong prediction caused it. With `timed`, batches carry the
        recorder's times, for a timeline.
        """
        self.stream = ItemStream(transport, log, batches_commits=mode.runs_ahead and not careful, timed=timed)
        self.transcript = Transcript()
        self.memory = SharedMemory(memory_base, memory_size, mode, self.stream, self.transcript)
        self.tunnel = Tunnel(
            mode, self.stream, history, self.transcript, self.memory, UnrepeatableValues(UNREPEATABLE)
        )

    def delay(self, microseconds: int) -> None:
        self.tunnel.delay(microseconds)

    def wait_for_interrupt(self, timeout_us: int) -> int:
        return self.tunnel.wait_for_interrupt(timeout_us)

    def read(self, register: int) -> NoReturn:
        raise UnrewrittenAccess(f"register {register:#x} was read by code that was not rewritten")

    def write(self, register: int, value: int) -> NoReturn:
        raise UnrewrittenAccess(f"register {register:#x} was written by code that was not rewritten")
