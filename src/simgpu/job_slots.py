"""The job slots of the simulated GPU, through whose registers a driver submits work.

A slot runs one job chain (a list of linked job descriptors) and can hold another that waits. The driver
writes a chain's address and settings to the slot's NEXT registers, and then START. Once the slot is free, it
takes those over, runs the jobs one after another in virtual time, and raises the job interrupt for success or
failure.
"""

from collections.abc import Sequence
from functools import partial

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.registers import (
    CONFIG_CHAIN_FLAG,
    CONFIG_NO_WRITE_BACK,
    CONFIG_SPACE_MASK,
    HI,
    Domain,
    Reg,
    SlotCommand,
    SlotReg,
    slot_base,
)
from gpuspec.skus import Sku
from simgpu.chain_cache import ChainTrace
from simgpu.clock import Event, VirtualClock
from simgpu.fault_injection import FaultInjector
from simgpu.job_execution import Dispatch, run_job
from simgpu.mmu import AddressSpace, PageFault
from simgpu.power import Power
from simgpu.register_file import Interrupts, RegisterFile
from simgpu.shader_cores import ShaderCores

_START_US = 12.0
_LONGEST_CHAIN = 1 << 16  # a job's index has 16 bits, so a longer chain is a cycle
_UPPER_HALF = 16  # the job interrupt's registers have a second bit for each slot, this much higher
_NEXT = SlotReg.HEAD_NEXT_LO - SlotReg.HEAD_LO  # from a register to its NEXT twin
_START, _RUNNING, _DONE = int(SlotCommand.START), int(ExceptionCode.RUNNING), int(ExceptionCode.DONE)
_LATEST_FLUSH, _JS_STATE = int(Reg.LATEST_FLUSH), int(Reg.JOB_IRQ_JS_STATE)
_SHADER, _L2 = Domain.SHADER, Domain.L2
# Starting a chain copies these registers from their NEXT twins.
_LATCHED = (
    SlotReg.HEAD_LO,
    SlotReg.HEAD_LO + HI,
    SlotReg.AFFINITY_LO,
    SlotReg.AFFINITY_LO + HI,
    SlotReg.CONFIG,
    SlotReg.XAFFINITY,
)


class JobSlot:
    """One job slot. It is driven by writes to its registers and by the clock's events."""

    def __init__(
        self,
        number: int,
        sku: Sku,
        registers: RegisterFile,
        clock: VirtualClock,
        interrupts: Interrupts,
        power: Power,
        spaces: Sequence[AddressSpace],
        cores: ShaderCores,
        injector: FaultInjector,
    ) -> None:
        self._number = number
        self._base = slot_base(number)
        self._done_bit = 1 << number
        self._failed_bit = 1 << (number + _UPPER_HALF)
        self.interrupt_bits = self._done_bit | self._failed_bit
        # Enumerations are slow to look up, and these are needed for every submission.
        self._status = self._base + SlotReg.STATUS
        self._queued = self._base + SlotReg.COMMAND_NEXT
        self._head = self._base + SlotReg.HEAD_LO  # the address of the chain's first job
        self._tail = self._base + SlotReg.TAIL_LO  # the address of the job to run next
        self._config = self._base + SlotReg.CONFIG
        self._affinity = self._base + SlotReg.AFFINITY_LO  # the shader cores to use
        self._latched = [self._base + offset for offset in _LATCHED]
        self._sku = sku
        self._registers = registers
        self._clock = clock
        self._interrupts = interrupts
        self._power = power
        self._spaces = spaces
        self._cores = cores
        self._injector = injector
        self._trace = ChainTrace()
        self._event: Event | None = None
        self._jobs_run = 0
        self._failed = False  # until its interrupt is cleared, a failure holds the next chain back
        registers.make_writable(*(register + _NEXT for register in self._latched))
        registers.make_writable(self._base + SlotReg.FLUSH_ID_NEXT)
        registers.on_write[self._queued] = self._queue
        registers.on_write[self._base + SlotReg.COMMAND] = self._stop

    @property
    def _running(self) -> bool:
        return self._registers[self._status] == _RUNNING

    @property
    def _waiting(self) -> bool:
        return self._registers[self._queued] == _START

    def interrupt_cleared(self, bits: int) -> None:
        """Lets the next chain start if a failure was cleared, and updates the slot's bits of JS_STATE."""
        if bits & self._failed_bit:
            self._failed = False
            self._start_if_due()
        state = (self._running | (self._waiting << _UPPER_HALF)) << self._number
        other_slots = self._registers[_JS_STATE] & ~self.interrupt_bits
        self._registers[_JS_STATE] = other_slots | state

    def _queue(self, command: int) -> None:
        self._registers[self._queued] = command
        self._start_if_due()

    def _start_if_due(self) -> None:
        if not self._waiting or self._running or self._failed:
            return
        registers = self._registers
        for register in self._latched:
            registers[register] = registers[register + _NEXT]
        registers.set_wide(self._tail, registers.get_wide(self._head))
        registers.set_wide(self._head + _NEXT, 0)
        registers[self._queued] = 0
        registers[self._status] = _RUNNING
        self._jobs_run = 0
        injected = self._injector.next_chain()
        if injected != "hang":
            first = partial(self._finish, ExceptionCode.BUS_FAULT) if injected else self._run_next_job
            self._event = self._clock.after(self._clock.jittered(_START_US), first)

    def _run_next_job(self) -> None:
        """Runs one job, or the whole chain if it is cached, and schedules what follows."""
        registers = self._registers
        config = registers[self._config]
        cores = registers.get_wide(self._affinity)
        key = (self._number, registers.get_wide(self._head), config, cores)
        try:
            space = self._check_settings(config, cores)
            chain = None if self._jobs_run else space.cache.chains.get(key)
            if chain and chain.run_if_unchanged():
                next_job, duration = 0, chain.microseconds
            else:
                next_job, duration = self._decode_and_run(space, config, cores)
                if not next_job:
                    space.cache.store(key, self._trace)
        except PageFault:
            self._trace.repeatable = False
            space.stalled.append(partial(self._retry, self._event))
        except Fault as fault:
            self._finish(fault.code)
        else:
            registers.set_wide(self._tail, next_job)
            then = self._run_next_job if next_job else partial(self._finish, _DONE)
            self._event = self._clock.after(self._clock.jittered(duration, 0.1), then)

    def _retry(self, stalled_in: Event | None) -> None:
        """Schedules another attempt at a job that a page fault has stalled."""
        if self._event is stalled_in:  # otherwise the chain was stopped meanwhile
            self._event = self._clock.after(_START_US, self._run_next_job)

    def _check_settings(self, config: int, cores: int) -> AddressSpace:
        """Returns the chain's address space. Faults if that or its cores cannot be used."""
        if (config & CONFIG_SPACE_MASK) >= len(self._spaces):
            raise Fault(ExceptionCode.BAD_CONFIGURATION)
        if not cores or (cores & ~self._sku.core_mask):
            raise Fault(ExceptionCode.AFFINITY_FAULT)
        if (cores & ~self._power.usable(_SHADER)) or not self._power.usable(_L2):
            raise Fault(ExceptionCode.POWER_FAULT)
        return self._spaces[config & CONFIG_SPACE_MASK]

    def _decode_and_run(self, space: AddressSpace, config: int, cores: int) -> tuple[int, float]:
        if not self._jobs_run:
            self._trace = space.cache.begin(self._number)
        self._jobs_run += 1
        if self._jobs_run > _LONGEST_CHAIN:
            raise Fault(ExceptionCode.BAD_CONFIGURATION)
        dispatch = Dispatch(
            space=space,
            gpu_id=self._sku.gpu_id,
            core_count=cores.bit_count(),
            accepted_types=self._sku.slot_features[self._number],
            write_back=not (config & CONFIG_NO_WRITE_BACK),
            now=int(self._clock.now),
            cores=self._cores,
            trace=self._trace,
        )
        return run_job(dispatch, self._registers.get_wide(self._tail))

    def _stop(self, command: int) -> None:
        """Handles a stop command. Some of them apply only if the chain's flag has a given value."""
        if not self._running or not SlotCommand.SOFT_STOP <= command <= SlotCommand.HARD_STOP_IF_FLAG_1:
            return
        flag = bool(self._registers[self._config] & CONFIG_CHAIN_FLAG)
        if command <= SlotCommand.HARD_STOP or flag == (command >= SlotCommand.SOFT_STOP_IF_FLAG_1):
            hard = command & 1  # the hard stops have the odd numbers
            self._halt(ExceptionCode.HARD_STOPPED if hard else ExceptionCode.SOFT_STOPPED)

    def _halt(self, code: int) -> None:
        """Ends a stopped chain at once. The slot in `trace_model` overrides this, to end it later."""
        self._finish(code)

    def _finish(self, code: int) -> None:
        """Ends the chain with this status, raises the interrupt, and starts any chain that waits."""
        if self._event:
            self._event.cancel()
        self._event = None
        self._failed = code != _DONE
        self._registers[self._status] = int(code)
        # As on real hardware, the flush id advances by an amount that a driver cannot predict.
        flushes = 1 + self._clock.random.getrandbits(3)
        self._registers[_LATEST_FLUSH] = (self._registers[_LATEST_FLUSH] + flushes) & 0xFF_FFFF
        self._interrupts.signal(self._failed_bit if self._failed else self._done_bit)
        self._start_if_due()
