"""Simulates the part of the SoC that can lock the normal world out of the GPU.

It is modelled on TrustZone's address-space controller. While the TEE holds the lock, the host's accesses to
the GPU's registers, secure memory, power and clock raise `AccessFault`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuspec.hardware import AccessFault
from gpuspec.registers import WINDOW_SIZE

if TYPE_CHECKING:  # That module loads numpy, and the TEE imports this one before it confines itself.
    from simgpu.gpu import SimulatedGpu

NOMINAL_MHZ = 1000


class Soc:
    """The secure world calls `lock` and `unlock`. The other methods are the normal world's accesses.

    Power and clock are under the lock too, since glitching either is a way to corrupt a computation.
    """

    def __init__(self, gpu: SimulatedGpu) -> None:
        self.gpu = gpu
        self.locked = False
        self.powered = True
        self.clock_mhz = NOMINAL_MHZ

    def lock(self) -> None:
        self.locked = True
        self.powered = True
        self.clock_mhz = NOMINAL_MHZ

    def unlock(self) -> None:
        self.locked = False

    def read_register(self, register: int) -> int:
        return self.gpu.read(register) if self._responds(register) else 0

    def write_register(self, register: int, value: int) -> None:
        if self._responds(register):
            self.gpu.write(register, value)

    def memory(self, address: int, size: int) -> memoryview:
        memory = self.gpu.memory
        if not memory.is_normal(address, size):
            self._require_unlocked("memory")
        if not memory.holds(address, size):
            raise AccessFault(f"there is no memory of {size} bytes at {address:#x}")
        return memory.bus_view(address, size)

    def set_power(self, on: bool) -> None:
        self._require_unlocked("power")
        if self.powered and not on:
            self.gpu.power_cycle()
        self.powered = on

    def set_clock(self, mhz: int) -> None:
        self._require_unlocked("clock")
        self.clock_mhz = mhz

    def _responds(self, register: int) -> bool:
        self._require_unlocked("registers")
        if not 0 <= register < WINDOW_SIZE:
            raise AccessFault(f"there is no register at {register:#x}")
        return self.powered and self.clock_mhz > 0

    def _require_unlocked(self, what: str) -> None:
        if self.locked:
            raise AccessFault(f"the GPU's {what} cannot be reached while the TEE holds it; close the session")
