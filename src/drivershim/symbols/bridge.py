"""Turns the requests of a rewritten driver's C run time into calls on a `RegisterPort`.

A request is a `host_call` with integer arguments. Expressions and polling loops come as arrays of 64-bit
words, which are decoded here. runtime/internal.h and runtime/polls.c define the encodings.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import get_args

from drivershim.register_port import AccessSite, RegisterPort
from replayer.actions import Assign, Branch, Delay, Leave, Poll, Read, Step
from replayer.expressions import Expr, Op, Operator, Slot

_OPERATORS: tuple[Operator, ...] = get_args(Operator)
_CONSTANT, _SLOT, _LOOP_SLOT = range(len(_OPERATORS), len(_OPERATORS) + 3)
_READ, _DELAY, _BRANCH, _REPEAT, _LEAVE = range(5)
_FIRST_REQUEST = 32
_OWN_VARIABLES = 2  # every poll has these too: the time that has passed, and the exit that was taken

Extension = Callable[[int, int, int, int, int, int], int]  # serves one kind of `host_call` from C


def _words(address: int, count: int) -> "ctypes.Array[ctypes.c_uint64]":
    return (ctypes.c_uint64 * count).from_address(address)


class _RequestReader:
    """A cursor over the array of 64-bit words that comes with a request."""

    def __init__(self, port: RegisterPort, address: int, count: int) -> None:
        self._port = port
        self._words: list[int] = _words(address, count)[:]
        self._position = 0
        self._loop_slots: dict[int, Slot] = {}

    def word(self) -> int:
        self._position += 1
        return self._words[self._position - 1]

    def loop_slot(self, index: int) -> Slot:
        """Returns the port's slot for the loop variable or read that C numbers `index`."""
        if index not in self._loop_slots:
            self._loop_slots[index] = self._port.new_loop_slot()
        return self._loop_slots[index]

    def skip_expression(self) -> None:
        self._position += 1 + self._words[self._position]

    def expression(self) -> Expr:
        """Reads an expression: its length, and then its nodes in postfix order."""
        start = self._position + 1
        self.skip_expression()
        words = iter(self._words[start : self._position])
        stack: list[Expr] = []
        for kind in words:
            if kind < _CONSTANT:
                right = stack.pop()
                stack[-1] = Op(_OPERATORS[kind], stack[-1], right)
            elif kind == _CONSTANT:
                stack.append(next(words))
            else:
                stack.append(Slot(next(words)) if kind == _SLOT else self.loop_slot(next(words)))
        return stack[0]

    def steps(self, variables: Sequence[Slot | None]) -> tuple[Step, ...]:
        """Reads the steps of a polling loop up to the end of each path.

        A variable that is None is dropped.
        """
        steps: list[Step] = []
        while (kind := self.word()) in (_READ, _DELAY):
            if kind == _READ:
                steps.append(Read(self.word(), self.loop_slot(self.word()).number))
            else:
                steps.append(Delay(self.word()))
        if kind == _BRANCH:
            return (*steps, Branch(self.expression(), self.steps(variables), self.steps(variables)))
        changes: dict[int, Expr] = {}
        for slot in variables:
            if slot is None:
                self.skip_expression()
                continue
            value = self.expression()
            if value != slot:
                changes[slot.number] = value
        if changes:
            steps.append(Assign(tuple(changes), tuple(changes.values())))
        return (*steps, Leave()) if kind == _LEAVE else tuple(steps)


class Bridge:
    """The handlers for a rewritten driver's requests.

    Pass `extensions` to the kernel that hosts the driver, which calls them by request number.
    """

    def __init__(self, sites: Sequence[AccessSite], port: RegisterPort) -> None:
        self._sites = sites
        self._port = port
        requests = (self._read, self._write_word, self._write, self._force, self._barrier, self._poll)
        self.extensions: dict[int, Extension] = dict(enumerate(requests, _FIRST_REQUEST))

    def _read(self, site: int, register: int, *_: int) -> int:
        return self._port.read(self._sites[site], register).number

    def _write_word(self, site: int, register: int, value: int, *_: int) -> int:
        self._port.write(self._sites[site], register, value)
        return 0

    def _write(self, site: int, address: int, count: int, register: int, *_: int) -> int:
        self._port.write(self._sites[site], register, _RequestReader(self._port, address, count).expression())
        return 0

    def _force(self, site: int, address: int, count: int, *_: int) -> int:
        return self._port.force(self._sites[site], _RequestReader(self._port, address, count).expression())

    def _barrier(self, site: int, *_: int) -> int:
        self._port.barrier(self._sites[site])
        return 0

    def _poll(self, site: int, address: int, count: int, slots_address: int, *_: int) -> int:
        reader = _RequestReader(self._port, address, count)
        first_values = [reader.expression() for _ in range(reader.word())] + [0] * _OWN_VARIABLES
        # C passes in which variables it needs, and gets their slots back in the same array.
        slots = _words(slots_address, len(first_values))
        variables = [reader.loop_slot(index) if needed else None for index, needed in enumerate(slots)]
        start: dict[int, Expr] = {}
        for index, slot in enumerate(variables):
            if slot is not None:
                slots[index] = slot.number
                start[slot.number] = first_values[index]
        loop = Poll(Assign(tuple(start), tuple(start.values())), reader.steps(variables))
        self._port.poll(self._sites[site], loop)
        return 0
