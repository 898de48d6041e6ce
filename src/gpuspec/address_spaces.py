"""Decodes how an address space of the MMU translates addresses.

A driver chooses the mode with two registers, `TRANSCFG` and `TRANSTAB`, which take effect at the address
space's next `UPDATE` command. The simulator, the verifier and the debugging tools all decode them here, so
they cannot disagree on whether the GPU is behind page tables.
"""

from enum import Enum, auto

from gpuspec.pagetables import TableFormat


class NoTables(Enum):
    """A mode in which the MMU walks no page tables."""

    UNMAPPED = auto()  # every access faults
    IDENTITY = auto()  # a virtual address is the physical one, so the GPU can reach any memory
    UNKNOWN = auto()  # not modelled: the simulator faults, but real hardware might reach any memory


TranslationMode = TableFormat | NoTables

_TRANSCFG_MODE_MASK = 0xF
_TRANSTAB_MODE_MASK = 0x3
_TRANSCFG_LEGACY = 0  # leaves the choice to TRANSTAB
_TRANSCFG_MODES: dict[int, TranslationMode] = {
    1: NoTables.UNMAPPED,
    2: NoTables.IDENTITY,
    6: TableFormat.AARCH64,
}
_TRANSTAB_MODES: dict[int, TranslationMode] = {
    0: NoTables.UNMAPPED,
    2: NoTables.IDENTITY,
    3: TableFormat.LEGACY,
}


def translation_mode(*, transcfg: int, transtab: int) -> TranslationMode:
    """Returns the mode that the two registers select. Pass `transcfg=0` for a GPU without that register."""
    mode = transcfg & _TRANSCFG_MODE_MASK
    if mode == _TRANSCFG_LEGACY:
        return _TRANSTAB_MODES.get(transtab & _TRANSTAB_MODE_MASK, NoTables.UNKNOWN)
    return _TRANSCFG_MODES.get(mode, NoTables.UNKNOWN)
