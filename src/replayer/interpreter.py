"""Carries out actions on a GPU. The tunnel and the replayer share it, so they cannot disagree."""

from collections.abc import Sequence

from gpuspec.hardware import Memory, Registers
from gpuspec.registers import register_name
from replayer.actions import (
    Action,
    Assign,
    Branch,
    Delay,
    Expect,
    Leave,
    Poll,
    Read,
    Step,
    WaitForInterrupt,
    Write,
    WriteMemory,
)
from replayer.expressions import evaluate

# Polls share a store of steps, which each poll tops up a little. So no list of actions runs for ever.
POLL_STEPS = 1 << 19
STEPS_PER_POLL = 1 << 8


class Divergence(Exception):
    """The GPU did not answer as the actions expect."""


class Interpreter:
    def __init__(self, registers: Registers, memory: Memory | None = None) -> None:
        self.slots: dict[int, int] = {}
        self.accesses = 0
        self._registers = registers
        self._memory = memory
        self._steps_left = POLL_STEPS

    def run(self, action: Action | Assign) -> None:
        """The action must have passed `replayer.rules`."""
        if isinstance(action, Read):
            self.accesses += 1
            value = self._registers.read(action.register)
            if action.expect is not None and value != action.expect:
                name = register_name(action.register)
                raise Divergence(f"{name} read {value:#x}, but {action.expect:#x} was recorded")
            if action.slot is not None:
                self.slots[action.slot] = value
        elif isinstance(action, Write):
            self.accesses += 1
            self._registers.write(action.register, evaluate(action.value, self.slots) & 0xFFFF_FFFF)
        elif isinstance(action, Expect):
            if (value := evaluate(action.expr, self.slots)) != action.value:
                raise Divergence(f"a guard gave {value:#x}, but {action.value:#x} was recorded")
        elif isinstance(action, WaitForInterrupt):
            self._wait(action)
        elif isinstance(action, Delay):
            self._registers.delay(action.microseconds)
        elif isinstance(action, Assign):
            values = [evaluate(value, self.slots) for value in action.values]
            self.slots.update(zip(action.slots, values, strict=True))
        elif isinstance(action, Poll):
            self._poll(action)
        else:
            self._write_memory(action)

    def _wait(self, action: WaitForInterrupt) -> None:
        lines = self._registers.wait_for_interrupt(action.timeout_us)
        if action.expect is not None and lines != action.expect:
            came = f"interrupt lines {lines:#x} rose" if lines else "no interrupt came"
            raise Divergence(f"{came}, but lines {action.expect:#x} were recorded")
        if action.slot is not None:
            self.slots[action.slot] = lines

    def _write_memory(self, action: WriteMemory) -> None:
        if self._memory is None:
            raise ValueError("there is no memory to write to")
        self._memory.view(action.address, len(action.data))[:] = action.data

    def _poll(self, loop: Poll) -> None:
        self.run(loop.start)
        self._steps_left = min(self._steps_left + STEPS_PER_POLL, POLL_STEPS)
        while not self._leaves(loop.body):
            if self._steps_left <= 0:
                raise Divergence("a polling loop has not ended in time")

    def _leaves(self, steps: Sequence[Step]) -> bool:
        self._steps_left -= len(steps) + 1
        for step in steps:
            if isinstance(step, Leave):
                return True
            if not isinstance(step, Branch):
                self.run(step)
            elif self._leaves(step.taken if evaluate(step.condition, self.slots) else step.otherwise):
                return True
        return False
