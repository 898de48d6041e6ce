"""The one seam to a GPU. Whatever implements it, simulated or real, can be recorded and replayed on."""

from typing import Protocol


class Registers(Protocol):
    def read(self, register: int) -> int: ...

    def write(self, register: int, value: int) -> None: ...

    def delay(self, microseconds: int) -> None: ...

    def wait_for_interrupt(self, timeout_us: int) -> int:
        """The lines that are high, as a `Line` mask; 0 if none rose in time."""


class Memory(Protocol):
    """The physical memory that the GPU shares with the CPU, behind its access controller."""

    base: int
    size: int
    open_to_gpu: bool
    stray_access: int | None  # where the GPU first reached into memory that was closed to it

    def view(self, address: int, size: int) -> memoryview:
        """The CPU's window on a range. Raises ValueError unless all of it is inside the memory.

        Like a DMA mapping, it is coherent only until the next job: ask again for each use.
        """

    def take_written(self) -> list[tuple[int, int]]:
        """The (address, size) ranges that the GPU has written since the last call."""


class Gpu(Registers, Protocol):
    @property
    def memory(self) -> Memory: ...
