"""The memory that the kernel shares with the GPU."""

from typing import Protocol


class DmaMemory(Protocol):
    """Addresses are physical. All of it reads as zeros at first."""

    base: int
    size: int
    cpu_address: int  # where `base` appears to C code

    def allocated(self, address: int, size: int, *, kernel_mapped: bool, write_combined: bool) -> None:
        """Drivers keep page tables in kernel-mapped memory, and commands in write-combined memory."""

    def freed(self, address: int, size: int) -> None: ...

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, address: int, data: bytes | memoryview) -> None: ...

    def zero(self, address: int, size: int) -> None: ...

    def give_to_device(self) -> None:
        """One job is in flight at a time, so ownership moves for all the memory at once."""

    def give_to_cpu(self) -> None: ...
