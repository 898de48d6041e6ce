"""Carries out actions on a GPU. The tunnel and the replayer share it, so they cannot disagree."""

from collections.abc import Callable, Sequence
from functools import partial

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
from replayer.expressions import decode_expression

# Polls share a store of steps, which each poll tops up a little. So no list of actions runs for ever.
POLL_STEPS = 1 << 19
STEPS_PER_POLL = 1 << 8


class Divergence(Exception):
    """The GPU did not answer as the actions expect."""


Decoded = Callable[[], bool | None]  # only a poll's steps give a value: whether they leave it


class Interpreter:
    def __init__(self, registers: Registers, memory: Memory | None = None) -> None:
        self.slots: dict[int, int] = {}
        self.accesses = 0
        self._registers = registers
        self._memory = memory
        self._steps_left = POLL_STEPS

    def run(self, action: Action | Assign) -> None:
        self.decode(action)()

    def decode(self, action: Action | Step) -> Decoded:
        """A function that carries the action out. The action must have passed `replayer.safety_rules`."""
        value = partial(decode_expression, slots=self.slots)
        if isinstance(action, Read):
            return partial(self._read, action.register, action.slot, action.expect)
        if isinstance(action, Write):
            return partial(self._write, action.register, value(action.value))
        if isinstance(action, Expect):
            return partial(_expect, value(action.expr), action.value)
        if isinstance(action, WaitForInterrupt):
            return partial(self._wait, action)
        if isinstance(action, Delay):
            return partial(self._registers.delay, action.microseconds)
        if isinstance(action, Assign):
            return partial(self._assign, action.slots, [value(each) for each in action.values])
        if isinstance(action, Poll):
            return partial(self._poll, self.decode(action.start), list(map(self.decode, action.body)))
        if isinstance(action, Branch):
            ways = [list(map(self.decode, steps)) for steps in (action.otherwise, action.taken)]
            condition = value(action.condition)
            return lambda: self._leaves(ways[condition() != 0])
        if isinstance(action, Leave):
            return lambda: True
        return partial(self._write_memory, action)

    def _read(self, register: int, slot: int | None, expect: int | None) -> None:
        self.accesses += 1
        value = self._registers.read(register)
        if value != expect and expect is not None:
            raise Divergence(f"{register_name(register)} read {value:#x}, but {expect:#x} was recorded")
        if slot is not None:
            self.slots[slot] = value

    def _write(self, register: int, value: Callable[[], int]) -> None:
        self.accesses += 1
        self._registers.write(register, value() & 0xFFFF_FFFF)

    def _assign(self, slots: Sequence[int], values: Sequence[Callable[[], int]]) -> None:
        self.slots.update(zip(slots, [value() for value in values], strict=True))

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

    def _poll(self, start: Decoded, body: Sequence[Decoded]) -> None:
        start()
        self._steps_left = min(self._steps_left + STEPS_PER_POLL, POLL_STEPS)
        while not self._leaves(body):
            if self._steps_left <= 0:
                raise Divergence("a polling loop has not ended in time")

    def _leaves(self, steps: Sequence[Decoded]) -> bool:
        self._steps_left -= len(steps) + 1
        for step in steps:  # noqa: SIM110 (a generator would double the cost of a poll)
            if step():
                return True
        return False


def _expect(value: Callable[[], int], recorded: int) -> None:
    if (found := value()) != recorded:
        raise Divergence(f"a guard gave {found:#x}, but {recorded:#x} was recorded")
