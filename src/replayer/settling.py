"""Makes a GPU of any speed look like one whose operations take no time.

After a write that starts an operation, it waits for that operation's end. So no read catches a passing state,
and no interrupt races with another. The device settles its GPU in this way both while it records and when it
replays, and a recording therefore holds only what is true at every speed. docs/formats.md specifies it.
"""

from collections.abc import Callable
from functools import partial

from gpuspec.faults import ExceptionCode
from gpuspec.hardware import Registers
from gpuspec.registers import JOB_SLOTS, LINE_BASE, IrqLine, IrqReg, Reg, SlotCommand, SlotReg, slot_base
from gpuspec.timing import GPU_OPERATIONS, REGISTER_OPERATIONS, TimedOperation

# An operation that outlasts its limit is left running, for the driver's own time-out to find.
OPERATION_LIMIT_US = 1 << 20
JOB_LIMIT_US = 1 << 24
_FIRST_OPERATION_WAIT_US = 8
_FIRST_JOB_WAIT_US = 1024

_GPU_EVENTS, _JOB_EVENTS, _MMU_EVENTS = (
    LINE_BASE[line] + IrqReg.RAWSTAT for line in (IrqLine.GPU, IrqLine.JOB, IrqLine.MMU)
)
_LINE_STATUS = [(int(line), base + IrqReg.STATUS) for line, base in LINE_BASE.items()]
_SLOT_COMMANDS = {
    slot_base(slot) + command: slot
    for slot in range(JOB_SLOTS)
    for command in (SlotReg.COMMAND, SlotReg.COMMAND_NEXT)
}
# For each slot: the registers of its waiting chain and its running chain, and its two interrupt bits.
_SLOTS = [
    (slot_base(slot) + SlotReg.COMMAND_NEXT, slot_base(slot) + SlotReg.STATUS, 0x1_0001 << slot)
    for slot in range(JOB_SLOTS)
]
# A chain that a failure or a page fault has held up can go on after one of these writes.
_CLEARS = (_JOB_EVENTS + IrqReg.CLEAR, _MMU_EVENTS + IrqReg.CLEAR)
_GPU_COMMAND = int(Reg.GPU_COMMAND)
_COMMANDS = frozenset(map(int, (_GPU_COMMAND, *REGISTER_OPERATIONS, *_SLOT_COMMANDS, *_CLEARS)))
_START, _RUNNING = int(SlotCommand.START), int(ExceptionCode.RUNNING)


class SettledRegisters:
    """Implements `Registers` over those of a GPU that is idle at first."""

    def __init__(self, gpu: Registers) -> None:
        self._gpu = gpu
        self._unfinished: set[int] = set()  # the slots whose chains are held up, or have outlasted the limit
        self.read = gpu.read
        self.delay = gpu.delay

    def write(self, register: int, value: int) -> None:
        if register not in _COMMANDS:
            self._gpu.write(register, value)
            return
        operation = (
            GPU_OPERATIONS.get(value) if register == _GPU_COMMAND else REGISTER_OPERATIONS.get(register)
        )
        if operation:
            self._run(operation, register, value)
        else:
            self._gpu.write(register, value)
            if register in _SLOT_COMMANDS:
                self._unfinished.add(_SLOT_COMMANDS[register])
        if self._unfinished:
            self._wait_until(self._chains_are_still, _FIRST_JOB_WAIT_US, JOB_LIMIT_US)

    def wait_for_interrupt(self, timeout_us: int) -> int:
        if self._unfinished:  # The driver's time-out may be longer than our own.
            self._wait_until(self._chains_are_still, _FIRST_JOB_WAIT_US, timeout_us)
        # Lines reach the CPU one by one, so only the registers show the whole set.
        if lines := self._lines():
            return lines
        return self._lines() if self._gpu.wait_for_interrupt(timeout_us) else 0

    def _lines(self) -> int:
        lines = 0
        for line, status in _LINE_STATUS:
            if self.read(status):
                lines |= line
        return lines

    def _run(self, operation: TimedOperation, register: int, value: int) -> None:
        if operation.event:  # The bit may still be set from an earlier operation. This one sets it again.
            self._gpu.write(_GPU_EVENTS + IrqReg.CLEAR, operation.event)
        self._gpu.write(register, value)
        if not self._has_ended(operation):
            self._wait_until(
                partial(self._has_ended, operation), _FIRST_OPERATION_WAIT_US, OPERATION_LIMIT_US
            )

    def _has_ended(self, operation: TimedOperation) -> bool:
        if any(map(self.read, operation.busy)):
            return False
        return not operation.event or bool(self.read(_GPU_EVENTS) & operation.event)

    def _chains_are_still(self) -> bool:
        """Forgets the slots that are idle, and returns whether the others wait for the driver."""
        still = True
        for slot in sorted(self._unfinished):
            queued, status, bits = _SLOTS[slot]
            is_queued = self.read(queued) == _START
            if self.read(status) == _RUNNING:
                still &= self.read(_MMU_EVENTS) != 0  # A page fault stalls the chain.
            elif is_queued:
                still &= (self.read(_JOB_EVENTS) & bits) > 0xFFFF  # A failure holds the next chain back.
            else:
                self._unfinished.remove(slot)
        return still

    def _wait_until(self, is_settled: Callable[[], bool], wait_us: int, limit_us: int) -> None:
        """Waits for twice as long each time. An interrupt, which usually marks the end, cuts a wait short."""
        while wait_us < limit_us:
            interrupted = self._gpu.wait_for_interrupt(wait_us)
            if is_settled():
                return
            if interrupted:
                self.delay(wait_us)
            wait_us *= 2
