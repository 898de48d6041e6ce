"""Lists what depends on time in a GPU's registers: operations that run on by themselves, and counters.

A write can start an operation, which ends some time later. Until then, what a read gives depends on speed.
"""

from typing import NamedTuple

from gpuspec.registers import (
    ADDRESS_SPACES,
    HI,
    Domain,
    GpuCommand,
    GpuIrq,
    PowerReg,
    Reg,
    SpaceReg,
    register_name,
    space_base,
)


class TimedOperation(NamedTuple):
    """How to tell that an operation has ended, if it is no job."""

    busy: tuple[int, ...] = ()  # registers whose bits are all clear afterwards
    event: int = 0  # a bit that the end sets in the RAWSTAT of the GPU's interrupt line


# By the value that is written to GPU_COMMAND.
GPU_OPERATIONS: dict[int, TimedOperation] = {
    GpuCommand.SOFT_RESET: TimedOperation(event=GpuIrq.RESET_DONE),
    GpuCommand.HARD_RESET: TimedOperation(event=GpuIrq.RESET_DONE),
    GpuCommand.SAMPLE_COUNTERS: TimedOperation(event=GpuIrq.SAMPLE_DONE),
    GpuCommand.CLEAN_CACHES: TimedOperation(event=GpuIrq.CLEAN_DONE),
    GpuCommand.CLEAN_AND_INVALIDATE: TimedOperation(event=GpuIrq.CLEAN_DONE),
}

# One domain can take others with it. No SKU has over 32 cores, so the high halves start nothing.
_POWER_CHANGE = TimedOperation(
    tuple(domain + PowerReg.PWRTRANS_LO for domain in Domain), GpuIrq.POWER_CHANGED_ALL
)

# By the register that is written, whatever the value.
REGISTER_OPERATIONS: dict[int, TimedOperation] = {
    **{
        domain + switch: _POWER_CHANGE
        for domain in Domain
        for switch in (PowerReg.PWRON_LO, PowerReg.PWROFF_LO)
    },
    **{
        base + SpaceReg.COMMAND: TimedOperation((base + SpaceReg.STATUS,))
        for base in map(space_base, range(ADDRESS_SPACES))
    },
}

CLOCK_REGISTERS = frozenset(low + half for low in (Reg.CYCLE_COUNT_LO, Reg.TIMESTAMP_LO) for half in (0, HI))

# The names of the registers whose values differ from run to run even on a settled GPU, by offset.
UNREPEATABLE = {int(register): register_name(register) for register in (*CLOCK_REGISTERS, Reg.LATEST_FLUSH)}
