"""Everything that goes beneath a GPU stack for one run of it."""

from typing import NoReturn

from drivershim.deferral_and_speculation import Tunnel
from drivershim.item_stream import Log, Stream, Wire
from drivershim.memory_sync import SharedMemory
from drivershim.prediction_history import History
from drivershim.transcript import Transcript
from gpushim.modes import RecordingMode


class UnrewrittenAccess(Exception):
    """A register was accessed by code that did not go through the rewriter."""


class DriverShim:
    """Stands where a local GPU's registers would. The rewritten driver itself talks to `tunnel`."""

    def __init__(
        self,
        mode: RecordingMode,
        wire: Wire,
        log: Log,
        history: History,
        memory_base: int,
        memory_size: int,
        *,
        careful: bool = False,
        timed: bool = False,
    ) -> None:
        """A `careful` one sends each guard before the driver acts on it, so a crash loses none."""
        self.stream = Stream(wire, log, batches_commits=mode.runs_ahead and not careful, timed=timed)
        self.transcript = Transcript()
        self.memory = SharedMemory(memory_base, memory_size, mode, self.stream, self.transcript)
        self.tunnel = Tunnel(mode, self.stream, history, self.transcript, self.memory)

    def delay(self, microseconds: int) -> None:
        self.tunnel.delay(microseconds)

    def wait_for_interrupt(self, timeout_us: int) -> int:
        return self.tunnel.wait_for_interrupt(timeout_us)

    def read(self, register: int) -> NoReturn:
        raise UnrewrittenAccess(f"register {register:#x} was read behind the shim's back")

    def write(self, register: int, value: int) -> NoReturn:
        raise UnrewrittenAccess(f"register {register:#x} was written behind the shim's back")
