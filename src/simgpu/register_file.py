"""The simulated GPU's registers, which all its blocks share, and the controller of each interrupt line."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from gpuspec.registers import HI, LINE_BASE, IrqLine, IrqReg


class RegisterFile(defaultdict[int, int]):
    """The value that a read of each register offset gives.

    A write by the CPU does not store its value. It calls the handler that a block has put in `on_write`. As
    on the hardware, an unknown offset reads as 0 and ignores writes.
    """

    def __init__(self, values: dict[int, int]) -> None:
        super().__init__(int, {int(offset): value for offset, value in values.items()})
        self.on_write: dict[int, Callable[[int], None]] = {}

    def make_writable(self, *offsets: int) -> None:
        """Makes these registers plain storage, which reads back what the CPU wrote."""
        for offset in offsets:
            self.on_write[offset] = partial(self.__setitem__, offset)

    def get_wide(self, offset: int) -> int:
        """Returns the 64-bit value of the pair of registers whose low half is at `offset`."""
        return self[offset] | (self[offset + HI] << 32)

    def set_wide(self, offset: int, value: int) -> None:
        """Stores a 64-bit value in the pair of registers whose low half is at `offset`."""
        self[offset] = value & 0xFFFF_FFFF
        self[offset + HI] = value >> 32


class Interrupts:
    """The controller of one interrupt line.

    Events stay latched in RAWSTAT until the driver writes them to CLEAR, which also calls `on_clear`. STATUS
    shows those that MASK enables, and the line is high while it is not 0.
    """

    def __init__(self, registers: RegisterFile, line: IrqLine) -> None:
        self._registers = registers
        base = LINE_BASE[line]
        self._raw = base + IrqReg.RAWSTAT
        self._mask = base + IrqReg.MASK
        self._status = base + IrqReg.STATUS
        self.on_clear: Callable[[int], None] | None = None
        registers.on_write[self._raw] = self.signal
        registers.on_write[base + IrqReg.CLEAR] = self._clear
        registers.on_write[self._mask] = self._set_mask

    def signal(self, bits: int) -> None:
        """Latches these events."""
        self._registers[self._raw] |= bits
        self._update()

    def _clear(self, bits: int) -> None:
        self._registers[self._raw] &= ~bits
        self._update()
        if self.on_clear:
            self.on_clear(bits)

    def _set_mask(self, bits: int) -> None:
        self._registers[self._mask] = bits
        self._update()

    def _update(self) -> None:
        self._registers[self._status] = self._registers[self._raw] & self._registers[self._mask]
