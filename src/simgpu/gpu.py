"""Defines `SimulatedGpu`, which joins the simulator's blocks behind one window of registers.

Time is virtual. Each access advances the clock a little, and commands complete as events on that clock.
"""

import math
from collections.abc import Mapping
from functools import partial

from gpuspec.registers import (
    ADDRESS_SPACES,
    HI,
    JOB_SLOTS,
    LINE_BASE,
    GpuCommand,
    GpuIrq,
    IrqLine,
    IrqReg,
    Reg,
)
from gpuspec.skus import Sku
from gpuspec.timing import CLOCK_REGISTERS
from simgpu.chain_cache import ChainCache
from simgpu.clock import CLOCKS, Timing
from simgpu.engine import Engine
from simgpu.engine.reference import NumpyEngine
from simgpu.fault_injection import FaultInjector, InjectedFault
from simgpu.job_slots import JobSlot
from simgpu.memory import DEFAULT_SIZE, PhysicalMemory
from simgpu.mmu import AddressSpace
from simgpu.power import Power
from simgpu.register_file import Interrupts, RegisterFile
from simgpu.shader_cores import ShaderCores

_ACCESS_US = 0.5
_RESET_US = 41.0
_CACHE_COMMAND_US = 10.0
_CYCLES_PER_US = 1000
_FORCE_ACE_LITE = 1 << 2  # A bit of JM_CONFIG.
_ACE_LITE = 1 << 0  # A bit of COHERENCY_FEATURES.
_LINE_STATUS = [(int(line), base + IrqReg.STATUS) for line, base in LINE_BASE.items()]
_PLAIN_STORAGE = (
    Reg.L2_CONFIG,
    Reg.PWR_OVERRIDE0,
    Reg.PWR_OVERRIDE1,
    Reg.PRFCNT_BASE_LO,
    Reg.PRFCNT_BASE_LO + HI,
    Reg.PRFCNT_CONFIG,
    Reg.PRFCNT_JM_EN,
    Reg.PRFCNT_SHADER_EN,
    Reg.PRFCNT_TILER_EN,
    Reg.PRFCNT_MMU_L2_EN,
    Reg.COHERENCY_ENABLE,
    Reg.SHADER_CONFIG,
    Reg.TILER_CONFIG,
    Reg.L2_MMU_CONFIG,
    Reg.JOB_IRQ_THROTTLE,
)


class SimulatedGpu:
    """Implements `gpuspec.hardware.Gpu`. Without a seed, every boot has different jitter."""

    _slot_type = JobSlot

    def __init__(
        self,
        sku: Sku,
        memory_size: int = DEFAULT_SIZE,
        seed: int | None = None,
        engine: Engine | None = None,
        injection: InjectedFault | None = None,
        timing: Timing = "steady",
        memory_file: int | None = None,
    ) -> None:
        self.sku = sku
        self.cores = ShaderCores(engine or NumpyEngine())
        self.memory = PhysicalMemory(memory_size, self.cores.engine.release, memory_file)
        self._injector = FaultInjector(injection)
        self.clock = CLOCKS[timing](seed)
        self._steady = self.clock.steady
        self.reset()

    def read(self, register: int) -> int:
        if not self._steady:
            self._catch_up()
        clock = self.clock
        # A replay is mostly reads, so this avoids a call unless an event is due.
        now = clock.now = clock.now + _ACCESS_US
        if clock.next_due <= now:
            clock.advance_to(now)
        if register in CLOCK_REGISTERS:
            self._registers.set_wide(Reg.CYCLE_COUNT_LO, int(now * _CYCLES_PER_US))
            self._registers.set_wide(Reg.TIMESTAMP_LO, int(now))
        return self._registers[register]

    def write(self, register: int, value: int) -> None:
        if not self._steady:
            self._catch_up()
        clock = self.clock
        now = clock.now = clock.now + _ACCESS_US
        if clock.next_due <= now:
            clock.advance_to(now)
        if handler := self._registers.on_write.get(register):
            handler(value & 0xFFFF_FFFF)

    def delay(self, microseconds: int) -> None:
        self.clock.advance_to(self.clock.now + self.clock.time_away() + microseconds)

    def wait_for_interrupt(self, timeout_us: int) -> int:
        if not self._steady:
            self._catch_up()
        clock, registers = self.clock, self._registers
        deadline = clock.now + timeout_us
        while True:
            lines = 0
            for line, status in _LINE_STATUS:
                if registers[status]:
                    lines |= line
            if lines or clock.now >= deadline:
                return lines if self._steady else clock.first_to_arrive(lines)
            clock.advance_to(clock.next_due if clock.next_due < deadline else deadline)

    def high_lines(self) -> int:
        """Returns the interrupt lines that are high, and lets no time pass."""
        return sum(line for line, status in _LINE_STATUS if self._registers[status])

    def registers_at_rest(self) -> Mapping[int, int] | None:
        """Returns the registers, or None while an operation is under way. Any that is missing reads as 0."""
        return self._registers if self.clock.next_due == math.inf else None

    def power_cycle(self) -> None:
        """Turns the GPU off and on, which leaves nothing in its registers or memory."""
        self.reset()
        self.scrub()

    def scrub(self) -> None:
        """Zeroes the memory, and whatever copies of it the engine keeps."""
        try:
            self.cores.engine.scrub()
        finally:  # The memory is zeroed even if the engine's card has failed.
            self.memory.scrub()

    def reset(self) -> None:
        """Cancels whatever is running, and rebuilds every block in its power-on state."""
        self.clock.cancel_all()
        sku, clock = self.sku, self.clock
        registers = self._registers = RegisterFile(sku.id_registers())
        registers[Reg.LATEST_FLUSH] = 0xFF_FFE0 + clock.random.randrange(0x20)
        registers.make_writable(*_PLAIN_STORAGE)
        registers.on_write[Reg.GPU_COMMAND] = self._command
        registers.on_write[Reg.JM_CONFIG] = self._configure_job_manager
        self._interrupts = Interrupts(registers, IrqLine.GPU)
        job_interrupts = Interrupts(registers, IrqLine.JOB)
        mmu_interrupts = Interrupts(registers, IrqLine.MMU)
        power = Power(registers, clock, self._interrupts)
        spaces = [
            AddressSpace(
                number,
                sku,
                registers,
                clock,
                mmu_interrupts,
                self.memory,
                ChainCache(self.memory, self.cores),
            )
            for number in range(ADDRESS_SPACES)
        ]
        self._slots = [
            self._slot_type(
                number, sku, registers, clock, job_interrupts, power, spaces, self.cores, self._injector
            )
            for number in range(JOB_SLOTS)
        ]
        job_interrupts.on_clear = self._job_interrupt_cleared

    def _catch_up(self) -> None:
        """Lets the GPU do what it has done since the CPU last used it."""
        self.clock.advance_to(self.clock.now + self.clock.time_away())

    def _configure_job_manager(self, config: int) -> None:
        """Stores JM_CONFIG. As on a real G71, forcing ACE-Lite makes the GPU offer it until a reset."""
        self._registers[Reg.JM_CONFIG] = config
        if offered := self.sku.coherency_features:
            self._registers[Reg.COHERENCY_FEATURES] = offered | (_ACE_LITE if config & _FORCE_ACE_LITE else 0)

    def _job_interrupt_cleared(self, bits: int) -> None:
        for slot in self._slots:
            if bits & slot.interrupt_bits:
                slot.interrupt_cleared(bits)

    def _command(self, command: int) -> None:
        if command in (GpuCommand.SOFT_RESET, GpuCommand.HARD_RESET):
            # The reset happens at once, not on completion, since drivers unmask its interrupt next.
            self.reset()
            self._signal_after(_RESET_US, GpuIrq.RESET_DONE)
        elif command in (GpuCommand.CLEAN_CACHES, GpuCommand.CLEAN_AND_INVALIDATE):
            self._signal_after(_CACHE_COMMAND_US, GpuIrq.CLEAN_DONE)
        elif command == GpuCommand.SAMPLE_COUNTERS:
            self._signal_after(_CACHE_COMMAND_US, GpuIrq.SAMPLE_DONE)

    def _signal_after(self, microseconds: float, event: GpuIrq) -> None:
        self.clock.after(self.clock.jittered(microseconds), partial(self._interrupts.signal, int(event)))
