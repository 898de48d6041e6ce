"""The GPU's exception codes, and the Python exception that carries one.

The codes appear in a job slot's status register, in a job's descriptor and in the MMU's fault status.
"""

from enum import IntEnum

LEVEL_MASK = 0x3  # the bits of an MMU fault's code that hold the level of the table


class ExceptionCode(IntEnum):
    """The state in which a job is or has ended, or the reason for an MMU fault."""

    IDLE = 0x00
    DONE = 0x01
    SOFT_STOPPED = 0x03
    HARD_STOPPED = 0x04
    RUNNING = 0x08
    BAD_CONFIGURATION = 0x40
    POWER_FAULT = 0x41
    AFFINITY_FAULT = 0x44
    BUS_FAULT = 0x48
    BAD_ENCODING = 0x51
    BAD_OPERAND = 0x53
    INVALID_DATA = 0x58
    ADDRESS_RANGE = 0x5A
    OUT_OF_MEMORY = 0x60
    # The MMU adds the level of the table, 0 to 3, to the codes from here on.
    TRANSLATION_FAULT = 0xC0
    PERMISSION_FAULT = 0xC8
    WALK_BUS_FAULT = 0xD0
    ACCESS_FLAG_FAULT = 0xD8
    INPUT_ADDRESS_SIZE = 0xE0


class AccessType(IntEnum):
    """The kind of access that faulted: bits 9:8 of the MMU's fault status."""

    EXECUTE = 1
    READ = 2
    WRITE = 3


class Fault(Exception):
    """An error that stops a GPU job, with its exception code and the address at fault."""

    def __init__(self, code: int, address: int = 0) -> None:
        super().__init__(describe(code))
        self.code = code
        self.address = address


def describe(code: int) -> str:
    """Returns an exception code in words, such as "translation fault (0xc3)"."""
    base = (code & ~LEVEL_MASK) if code >= ExceptionCode.TRANSLATION_FAULT else code
    try:
        return f"{ExceptionCode(base).name.lower().replace('_', ' ')} ({code:#04x})"
    except ValueError:
        return f"exception {code:#04x}"
