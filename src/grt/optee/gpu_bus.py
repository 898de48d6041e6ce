"""Answers the accesses that the emulated machine makes to its GPU. `c/qemu_device.c` is the other end."""

import socket
import struct
from collections.abc import Callable, Mapping

from gpuspec.registers import WINDOW_SIZE
from gpuspec.timing import CLOCK_REGISTERS
from simgpu.gpu import SimulatedGpu

MIRROR_SIZE = 2 * WINDOW_SIZE

_READ, _WRITE, _SCRUB, _DELAY, _IDLE, _DOORBELL = range(6)
_REQUEST = struct.Struct("=3I")
_REPLY = struct.Struct("=3I")
_MAX_REQUESTS = 64
_NEVER_MIRRORED = dict.fromkeys(CLOCK_REGISTERS, -1)
_TICK_US = 100_000


class GpuBus:
    """The simulated GPU's end of a socket. Its methods raise EOFError or ConnectionError."""

    def __init__(
        self,
        gpu: SimulatedGpu,
        connection: socket.socket,
        mirror: memoryview,
        on_silence: Callable[[float], None],
    ) -> None:
        """While the machine asks for nothing, `on_silence` is called now and then with the seconds so far."""
        self._gpu = gpu
        self._connection = connection
        self._mirror = mirror.cast("q")
        self._mirrored: dict[int, int] = {}
        self._on_silence = on_silence
        # Python's own time-outs would cost another system call for each request.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, _TICK_US))

    def serve(self) -> None:
        """Serves the machine until it rings the doorbell. It then stands still until `resume`."""
        gpu = self._gpu
        while message := self._receive():
            answer = 0
            for kind, offset, value in _REQUEST.iter_unpack(message):
                if kind == _READ:
                    answer = gpu.read(offset)
                elif kind == _WRITE:
                    gpu.write(offset, value)
                elif kind == _SCRUB:
                    gpu.scrub()
                elif kind == _DELAY:
                    gpu.delay(value)
                elif kind == _IDLE:
                    deadline = gpu.clock.now + value
                    gpu.wait_for_interrupt(value)
                    answer = max(int(deadline - gpu.clock.now) - 1, 0)  # Waking takes time too.
                else:
                    return
            self._reply(answer)
        raise EOFError

    def resume(self) -> None:
        self._reply(0)

    def _receive(self) -> bytes:
        ticks = 0
        while True:
            try:
                return self._connection.recv(_MAX_REQUESTS * _REQUEST.size)
            except BlockingIOError:
                ticks += 1
                self._on_silence(ticks * _TICK_US / 1e6)

    def _reply(self, value: int) -> None:
        registers = self._gpu.registers_at_rest()
        if registers is not None:
            self._update_mirror(registers)
        self._connection.send(_REPLY.pack(value, self._gpu.high_lines(), registers is not None))

    def _update_mirror(self, registers: Mapping[int, int]) -> None:
        current = {**registers, **_NEVER_MIRRORED}
        for offset in self._mirrored.keys() - current.keys():  # A reset has zeroed these.
            self._mirror[offset >> 2] = 0
        for offset, value in current.items() - self._mirrored.items():
            self._mirror[offset >> 2] = value
        self._mirrored = current
