"""Names the registers of a Mali job-manager GPU, and the commands and interrupts that they carry.

A register is identified by its offset in the GPU's register window. All registers have 32 bits. A 64-bit
value takes two: only the `_LO` half is listed, and the `_HI` half follows it.
"""

from enum import IntEnum, IntFlag
from functools import cache

WINDOW_SIZE = 0x4000
JOB_SLOTS = 3
ADDRESS_SPACES = 8
HI = 4  # from the low half of a 64-bit value to its high half


class Reg(IntEnum):
    """Offsets of the registers that exist once for the whole GPU."""

    GPU_ID = 0x000
    L2_FEATURES = 0x004
    CORE_FEATURES = 0x008
    TILER_FEATURES = 0x00C
    MEM_FEATURES = 0x010
    MMU_FEATURES = 0x014
    AS_PRESENT = 0x018
    JS_PRESENT = 0x01C
    GPU_COMMAND = 0x030
    GPU_STATUS = 0x034
    LATEST_FLUSH = 0x038
    GPU_FAULTSTATUS = 0x03C
    GPU_FAULTADDRESS_LO = 0x040
    L2_CONFIG = 0x048
    AFBC_FEATURES = 0x04C
    PWR_KEY = 0x050
    PWR_OVERRIDE0 = 0x054
    PWR_OVERRIDE1 = 0x058
    PRFCNT_BASE_LO = 0x060
    PRFCNT_CONFIG = 0x068
    PRFCNT_JM_EN = 0x06C
    PRFCNT_SHADER_EN = 0x070
    PRFCNT_TILER_EN = 0x074
    PRFCNT_MMU_L2_EN = 0x07C
    CYCLE_COUNT_LO = 0x090
    TIMESTAMP_LO = 0x098
    THREAD_MAX_THREADS = 0x0A0
    THREAD_MAX_WORKGROUP_SIZE = 0x0A4
    THREAD_MAX_BARRIER_SIZE = 0x0A8
    THREAD_FEATURES = 0x0AC
    TEXTURE_FEATURES_0 = 0x0B0
    TEXTURE_FEATURES_1 = 0x0B4
    TEXTURE_FEATURES_2 = 0x0B8
    TEXTURE_FEATURES_3 = 0x0BC
    JS0_FEATURES = 0x0C0
    COHERENCY_FEATURES = 0x300
    COHERENCY_ENABLE = 0x304
    THREAD_TLS_ALLOC = 0x310
    STACK_PRESENT_LO = 0xE00
    JM_CONFIG = 0xF00
    SHADER_CONFIG = 0xF04
    TILER_CONFIG = 0xF08
    L2_MMU_CONFIG = 0xF0C
    JOB_IRQ_JS_STATE = 0x1010
    JOB_IRQ_THROTTLE = 0x1014


class IrqLine(IntFlag):
    """The three level-triggered interrupt lines."""

    JOB = 1
    MMU = 2
    GPU = 4


LINE_BASE = {IrqLine.JOB: 0x1000, IrqLine.MMU: 0x2000, IrqLine.GPU: 0x020}


class IrqReg(IntEnum):
    """Offsets of an interrupt line's registers, from its entry in `LINE_BASE`."""

    RAWSTAT = 0x0
    CLEAR = 0x4
    MASK = 0x8
    STATUS = 0xC


class Domain(IntEnum):
    """The power domains. A domain plus a `PowerReg` is the offset of that domain's register."""

    SHADER = 0x00
    TILER = 0x10
    L2 = 0x20


class PowerReg(IntEnum):
    """Offsets of the power registers, to which a `Domain` is added. Each has one bit for each core."""

    PRESENT_LO = 0x100
    READY_LO = 0x140
    PWRON_LO = 0x180
    PWROFF_LO = 0x1C0
    PWRTRANS_LO = 0x200
    PWRACTIVE_LO = 0x240


class SlotReg(IntEnum):
    """Offsets of a job slot's registers, from `slot_base`. A job slot runs one job chain at a time."""

    HEAD_LO = 0x00
    TAIL_LO = 0x08
    AFFINITY_LO = 0x10
    CONFIG = 0x18
    XAFFINITY = 0x1C
    COMMAND = 0x20
    STATUS = 0x24
    HEAD_NEXT_LO = 0x40
    AFFINITY_NEXT_LO = 0x50
    CONFIG_NEXT = 0x58
    XAFFINITY_NEXT = 0x5C
    COMMAND_NEXT = 0x60
    FLUSH_ID_NEXT = 0x70


class SpaceReg(IntEnum):
    """Offsets of the registers of one of the MMU's address spaces, from `space_base`."""

    TRANSTAB_LO = 0x00
    MEMATTR_LO = 0x08
    LOCKADDR_LO = 0x10
    COMMAND = 0x18
    FAULTSTATUS = 0x1C
    FAULTADDRESS_LO = 0x20
    STATUS = 0x28
    TRANSCFG_LO = 0x30
    FAULTEXTRA_LO = 0x38


class GpuCommand(IntEnum):
    """Values that a driver writes to `Reg.GPU_COMMAND`."""

    SOFT_RESET = 1
    HARD_RESET = 2
    SAMPLE_COUNTERS = 4
    CLEAN_CACHES = 7
    CLEAN_AND_INVALIDATE = 8


class GpuIrq(IntEnum):
    """Bits in the registers of the `GPU` interrupt line."""

    RESET_DONE = 1 << 8
    POWER_CHANGED = 1 << 9
    POWER_CHANGED_ALL = 1 << 10
    SAMPLE_DONE = 1 << 16
    CLEAN_DONE = 1 << 17


class SlotCommand(IntEnum):
    """Values that a driver writes to a job slot's `COMMAND` or `COMMAND_NEXT`."""

    START = 1
    SOFT_STOP = 2
    HARD_STOP = 3
    SOFT_STOP_IF_FLAG_0 = 4
    HARD_STOP_IF_FLAG_0 = 5
    SOFT_STOP_IF_FLAG_1 = 6
    HARD_STOP_IF_FLAG_1 = 7


class SpaceCommand(IntEnum):
    """Values that a driver writes to an address space's `COMMAND`."""

    UPDATE = 1
    LOCK = 2
    UNLOCK = 3
    FLUSH_PT = 4
    FLUSH_MEM = 5


# Fields of a job slot's CONFIG register.
CONFIG_SPACE_MASK = 0xF  # the address space in which the chain runs
CONFIG_CHAIN_FLAG = 1 << 11
CONFIG_NO_WRITE_BACK = 1 << 15


def slot_base(slot: int) -> int:
    return 0x1800 + 0x80 * slot


def space_base(space: int) -> int:
    return 0x2400 + 0x40 * space


@cache
def _names() -> dict[int, str]:
    names = {int(reg): reg.name for reg in Reg}
    names |= {Reg.JS0_FEATURES + 4 * slot: f"JS{slot}_FEATURES" for slot in range(16)}
    names |= {base + reg: f"{line.name}_IRQ_{reg.name}" for line, base in LINE_BASE.items() for reg in IrqReg}
    names |= {domain + reg: f"{domain.name}_{reg.name}" for domain in Domain for reg in PowerReg}
    names |= {slot_base(n) + reg: f"JS{n}_{reg.name}" for n in range(JOB_SLOTS) for reg in SlotReg}
    names |= {space_base(n) + reg: f"AS{n}_{reg.name}" for n in range(ADDRESS_SPACES) for reg in SpaceReg}
    return names | {offset + HI: name[:-2] + "HI" for offset, name in names.items() if name.endswith("_LO")}


def register_name(offset: int) -> str:
    """Returns a register's name, such as `JS0_HEAD_LO`, or "register 0x1234" if it has none."""
    return _names().get(offset, f"register {offset:#06x}")
