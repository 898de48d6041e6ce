"""Lets the cpu engine's planner plan a shader once, for all the values of its sizes.

While a `Template` is being drafted, the planner runs on formulas instead of numbers. Where it would store
one in a structure, it stores a placeholder. Where it would check one, it leaves a *guard*: a formula that
must not be negative. For any size table that satisfies every guard, filling in the placeholders gives a job
that is as safe as one that was planned for those very numbers.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from gpuspec.sizes import VaryingSize

# The planner limits every number that it stores to far less than this, so none can be taken for one.
_FIRST_PLACEHOLDER = 1 << 62
_WORD = ctypes.sizeof(ctypes.c_int64)


class Template:
    """What must be checked and filled in before each run of one planned job."""

    def __init__(self) -> None:
        self.guards: dict[int, None] = {}  # an ordered set
        self.blanks: list[tuple[int, int]] = []  # the address of each placeholder, and its size
        self.constants: list[tuple[Any, int]] = []  # instructions whose constant is a size, and that size
        self._sizes: list[int] = []

    @contextmanager
    def drafting(self) -> Iterator[None]:
        token = _drafted.set(self)
        try:
            yield
        finally:
            _drafted.reset(token)

    def with_placeholders(self, value: Any) -> Any:
        """Returns a field's value, which may be a tuple, with a placeholder for each size that varies."""
        if isinstance(value, tuple):
            return tuple(map(self.with_placeholders, value))
        if not isinstance(value, VaryingSize):
            return value
        self._sizes.append(value)
        return _FIRST_PLACEHOLDER + len(self._sizes) - 1

    def find_blanks(self, *structures: Any) -> None:
        """Notes where the placeholders have ended up, in structures that hold only words and pointers."""
        for structure in structures:
            address = ctypes.addressof(structure)
            words = (ctypes.c_int64 * (ctypes.sizeof(structure) // _WORD)).from_address(address)
            self.blanks += [
                (address + position * _WORD, self._sizes[word - _FIRST_PLACEHOLDER])
                for position, word in enumerate(words[:])
                if word >= _FIRST_PLACEHOLDER
            ]


_drafted: ContextVar[Template] = ContextVar("template")
drafted = _drafted.get  # Returns the template that is being drafted.
