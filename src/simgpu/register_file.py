"""The register window that the GPU's blocks share, and the interrupt controller that each has."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from gpuspec.registers import HI, LINE_BASE, IrqLine, IrqReg


class RegisterFile(defaultdict[int, int]):
    """What each offset reads as. An unknown offset reads 0 and drops writes, as on the hardware."""

    def __init__(self, values: dict[int, int]) -> None:
        super().__init__(int, {int(offset): value for offset, value in values.items()})
        self.on_write: dict[int, Callable[[int], None]] = {}

    def make_writable(self, *offsets: int) -> None:
        for offset in offsets:
            self.on_write[offset] = partial(self.__setitem__, offset)

    def get_wide(self, offset: int) -> int:
        return self[offset] | self[offset + HI] << 32

    def set_wide(self, offset: int, value: int) -> None:
        self[offset], self[offset + HI] = value & 0xFFFF_FFFF, value >> 32


class Interrupts:
    def __init__(self, registers: RegisterFile, line: IrqLine) -> None:
        self._registers = registers
        base = LINE_BASE[line]
        self._raw, self._mask, self._status = base + IrqReg.RAWSTAT, base + IrqReg.MASK, base + IrqReg.STATUS
        self.on_clear: Callable[[int], None] | None = None
        registers.on_write[self._raw] = self.signal
        registers.on_write[base + IrqReg.CLEAR] = self._clear
        registers.on_write[self._mask] = self._set_mask

    def signal(self, bits: int) -> None:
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
