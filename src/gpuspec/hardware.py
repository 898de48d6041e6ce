"""The interface to a GPU's registers and memory.

The replayer and the tunnel use a GPU only through `Gpu`, so whatever implements it, simulated or real, can
be recorded and replayed on. `TrackedMemory` is an optional capability that real hardware usually lacks.
"""

from typing import Protocol, runtime_checkable


class HardwareFailure(Exception):
    """The hardware itself has failed. Unlike a job's fault, this is nothing that a driver could handle."""


class AccessFault(Exception):
    """The bus has refused an access by the normal world. Whoever holds the GPU is not disturbed."""


class Registers(Protocol):
    """A GPU's 32-bit registers, addressed by their offsets, and its interrupt lines."""

    def read(self, register: int) -> int: ...

    def write(self, register: int, value: int) -> None: ...

    def delay(self, microseconds: int) -> None: ...

    def wait_for_interrupt(self, timeout_us: int) -> int:
        """Returns the lines that are high, as an `IrqLine` mask, or 0 if none rose in time."""


class Memory(Protocol):
    """The range of physical memory that the GPU shares with the CPU."""

    base: int
    size: int

    def view(self, address: int, size: int) -> memoryview:
        """Maps a range for the CPU, or raises ValueError unless all of it is inside the memory.

        Like a DMA mapping, the view is coherent only until the next job, so ask again for each use.
        """

    def zero(self, address: int, size: int, sparse: bool = False) -> None:
        """Zeroes a range. `sparse` is a hint that only scattered parts of it are used, now and later."""


@runtime_checkable
class TrackedMemory(Memory, Protocol):
    """Memory that can watch the GPU's accesses, as a simulator's can.

    Recording uses it to send back only what the GPU has written, and to catch a driver that lets the GPU
    run while the CPU owns the memory. The recording is the same without it.
    """

    open_to_gpu: bool  # While this is false, any access by the GPU faults.
    stray_access: int | None  # The address of the first access that faulted for that reason.

    def take_written(self) -> list[tuple[int, int]]:
        """Returns the (address, size) ranges that the GPU has written since the last call."""


class Gpu(Registers, Protocol):
    @property
    def memory(self) -> Memory: ...
