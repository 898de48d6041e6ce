"""The interface to the memory that the kernel shares with the GPU.

`gpustack.kernel.local` implements it for a GPU in the same process, and `drivershim` for a remote one.
"""

from typing import Protocol


class DmaMemory(Protocol):
    """A range of physical memory, initially all zeros, which the CPU and the GPU own in turns."""

    base: int
    size: int
    cpu_address: int  # where `base` appears to C code

    def allocated(self, address: int, size: int, *, kernel_mapped: bool, write_combined: bool) -> None:
        """Reports that the driver has allocated a range.

        Drivers keep page tables in kernel-mapped memory, and commands in write-combined memory.
        """

    def freed(self, address: int, size: int) -> None:
        """Reports that the driver has freed a range."""

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: bytes | memoryview) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def give_to_device(self) -> None:
        """Passes all the memory to the GPU at once, which suffices since one job chain runs at a time."""

    def give_to_cpu(self) -> None:
        """Takes all the memory back from the GPU."""
