"""A GPU driven by hand, with no driver."""

from gpuspec import jobs
from gpuspec.registers import (
    LINE_BASE,
    Domain,
    IrqLine,
    IrqReg,
    PowerReg,
    SlotCommand,
    SlotReg,
    SpaceCommand,
    SpaceReg,
    slot_base,
    space_base,
)
from gpuspec.skus import SKUS
from simgpu.gpu import SimulatedGpu

G71, T860 = SKUS["g71-mp8"], SKUS["t860-mp4"]
SLOT, SPACE = slot_base(1), space_base(0)
GPU, JOB, MMU = (LINE_BASE[line] for line in (IrqLine.GPU, IrqLine.JOB, IrqLine.MMU))
COMMANDS, DATA, CODE = 0x10_0000, 0x40_0000, 0x20_0000
EXECUTE_NEVER = 1 << 54
LEAF_BITS = {
    "aarch64": {"page": 0x743 | EXECUTE_NEVER, "block": 0x741 | EXECUTE_NEVER, "code": 0x4C3},
    "legacy": {"page": 0x2C1 | EXECUTE_NEVER, "block": 0x2C1 | EXECUTE_NEVER, "code": 0x241},
}


class Board:
    """A powered GPU with one address space, in which a page of commands is mapped."""

    def __init__(self, sku=G71, form="aarch64", seed=0):
        self.gpu = gpu = SimulatedGpu(sku, 16 << 20, seed)
        self.bits = LEAF_BITS[form]
        self.pages = iter(range(gpu.memory.base, gpu.memory.base + (2 << 20), 4096))
        self.root = next(self.pages)
        self.commands = self.map(COMMANDS)
        gpu.write(Domain.SHADER + PowerReg.PWRON_LO, sku.core_mask)
        gpu.delay(100)
        for line in (JOB, MMU):
            gpu.write(line + IrqReg.MASK, 0xFFFF_FFFF)
        gpu.write(SPACE + SpaceReg.TRANSCFG_LO, 0x42000006 if form == "aarch64" else 0)
        gpu.write(SPACE + SpaceReg.TRANSTAB_LO, self.root if form == "aarch64" else self.root | 7)
        gpu.write(SPACE + SpaceReg.COMMAND, SpaceCommand.UPDATE)

    def put(self, address, data):
        self.gpu.memory.view(address, len(data))[:] = data

    def word(self, address):
        return int.from_bytes(self.gpu.memory.view(address, 8), "little")

    def map(self, virtual, bits=None, physical=None, level=3):
        table, physical = self.root, physical or next(self.pages)
        *path, last = (8 * (virtual >> shift & 511) for shift in (39, 30, 21, 12)[: level + 1])
        for offset in path:
            if not self.word(table + offset):
                self.put(table + offset, jobs.POINTER.pack(next(self.pages) | 0x403))
            table = self.word(table + offset) & ~0xFFF
        self.put(table + last, jobs.POINTER.pack(physical | (self.bits["page"] if bits is None else bits)))
        return physical

    def flush(self, virtual):
        """Gives the number of reads that saw the flush busy."""
        self.gpu.write(SPACE + SpaceReg.LOCKADDR_LO, virtual | 0xE)
        for command in (SpaceCommand.LOCK, SpaceCommand.FLUSH_PT):
            self.gpu.write(SPACE + SpaceReg.COMMAND, command)
            busy = len(list(iter(lambda: self.gpu.read(SPACE + SpaceReg.STATUS), 0)))
        return busy

    def start(self, descriptor, offset=0, config=0, affinity=None):
        self.put(self.commands + offset, descriptor)
        self.gpu.write(SLOT + SlotReg.HEAD_NEXT_LO, COMMANDS + offset)
        self.gpu.write(
            SLOT + SlotReg.AFFINITY_NEXT_LO, self.gpu.sku.core_mask if affinity is None else affinity
        )
        self.gpu.write(SLOT + SlotReg.CONFIG_NEXT, config)
        self.gpu.write(SLOT + SlotReg.COMMAND_NEXT, SlotCommand.START)

    def status(self):
        self.gpu.delay(200)
        return self.gpu.read(SLOT + SlotReg.STATUS)

    def run(self, descriptor, **options):
        self.gpu.write(JOB + IrqReg.CLEAR, 0xFFFF_FFFF)
        self.start(descriptor, **options)
        return self.status()

    def fault(self):
        status = self.gpu.read(SPACE + SpaceReg.FAULTSTATUS)
        return status & 0xFF, status >> 8, self.gpu.read(SPACE + SpaceReg.FAULTADDRESS_LO)

    def addition(self, code, code_bits=None, groups=None):
        """A job that adds the first two pairs of floats at DATA into a third, which straddles two pages."""
        self.code = self.map(CODE, code_bits or self.bits["code"])
        self.put(self.code, code)
        self.put(self.commands + 0x100, jobs.SHADER_STATE.pack(CODE, len(code)))
        self.put(self.commands + 0x140, jobs.pack_buffer_table([(DATA, 8), (DATA + 8, 8), (DATA + 4092, 8)]))
        compute = jobs.Compute(groups or self.gpu.sku.cores, COMMANDS + 0x140, COMMANDS + 0x100)
        return jobs.pack_compute(1, 0, compute)
