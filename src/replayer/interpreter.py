"""Carries out actions on a GPU.

The device uses this one interpreter both for the recorder's commits while recording and for replay, so the
two cannot disagree.
"""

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
from replayer.expressions import WORD, decode_expression

# All polling loops share a budget of POLL_STEPS steps, to which each loop adds back STEPS_PER_POLL.
# So no list of actions runs for ever, however many loops it has.
POLL_STEPS = 1 << 19
STEPS_PER_POLL = 1 << 8

_REGISTER_MASK = 0xFFFF_FFFF


class Divergence(Exception):
    """The GPU did not answer as the actions expect."""


# A function that carries out one action. A step of a polling loop returns True to end the loop.
Decoded = Callable[[], bool | None]


class Interpreter:
    """A runner of actions on one GPU. It holds the values of the slots.

    Without `memory`, it can run every action but `WriteMemory`.
    """

    def __init__(self, registers: Registers, memory: Memory | None = None) -> None:
        self.slots: dict[int, int] = {}
        self._registers = registers
        self._memory = memory
        self._steps_left = POLL_STEPS

    def run(self, action: Action | Assign) -> None:
        self.decode(action)()

    def decode(self, action: Action | Step) -> Decoded:
        """Returns a function that carries the action out, and that can be called any number of times.

        The action must have passed `replayer.safety_rules`.
        """
        decode_value = partial(decode_expression, slots=self.slots)
        if isinstance(action, Read):
            return self._decode_read(action.register, action.slot, action.expect)
        if isinstance(action, Write):
            write = partial(self._registers.write, action.register)
            if isinstance(action.value, int):
                return partial(write, action.value & _REGISTER_MASK)
            value = decode_value(action.value)
            return lambda: write(value() & _REGISTER_MASK)
        if isinstance(action, Expect):
            return partial(_expect, decode_value(action.expr), action.value & WORD)
        if isinstance(action, WaitForInterrupt):
            return partial(self._wait, action)
        if isinstance(action, Delay):
            return partial(self._registers.delay, action.microseconds)
        if isinstance(action, Assign):
            return partial(self._assign, action.slots, [decode_value(expr) for expr in action.values])
        if isinstance(action, Poll):
            return partial(self._poll, self.decode(action.start), list(map(self.decode, action.body)))
        if isinstance(action, Branch):
            taken = list(map(self.decode, action.taken))
            otherwise = list(map(self.decode, action.otherwise))
            condition = decode_value(action.condition)
            return lambda: self._run_steps(taken if condition() else otherwise)
        if isinstance(action, Leave):
            return lambda: True
        return partial(self._write_memory, action)

    def _decode_read(self, register: int, slot: int | None, expect: int | None) -> Decoded:
        read, slots = self._registers.read, self.slots

        def run() -> None:  # Most of a replay is spent here, and a closure is the quickest to call.
            value = read(register)
            if value != expect and expect is not None:
                raise Divergence(f"{register_name(register)} read {value:#x}, but {expect:#x} was recorded")
            if slot is not None:
                slots[slot] = value

        return run

    def _assign(self, slots: Sequence[int], values: Sequence[Callable[[], int]]) -> None:
        self.slots.update(zip(slots, [value() for value in values], strict=True))

    def _wait(self, action: WaitForInterrupt) -> None:
        lines = self._registers.wait_for_interrupt(action.timeout_us)
        if action.expect is not None and lines != action.expect:
            outcome = f"interrupt lines {lines:#x} rose" if lines else "no interrupt came"
            raise Divergence(f"{outcome}, but lines {action.expect:#x} were recorded")
        if action.slot is not None:
            self.slots[action.slot] = lines

    def _write_memory(self, action: WriteMemory) -> None:
        if self._memory is None:
            raise ValueError("there is no memory to write to")
        self._memory.view(action.address, len(action.data))[:] = action.data

    def _poll(self, start: Decoded, body: Sequence[Decoded]) -> None:
        start()
        self._steps_left = min(self._steps_left + STEPS_PER_POLL, POLL_STEPS)
        while not self._run_steps(body):
            if self._steps_left <= 0:
                raise Divergence("a polling loop has not ended in time")

    def _run_steps(self, steps: Sequence[Decoded]) -> bool:
        """Runs steps of a polling loop, and returns whether one of them ended the loop."""
        self._steps_left -= len(steps) + 1
        for step in steps:  # noqa: SIM110 (a generator would double the cost of a poll)
            if step():
                return True
        return False


def _expect(value: Callable[[], int], recorded: int) -> None:
    if (found := value()) != recorded:
        raise Divergence(f"a guard gave {found:#x}, but {recorded:#x} was recorded")
