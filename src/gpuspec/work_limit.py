"""Limits the work on formulas of sizes that come from someone else.

Formulas share their parts, so a few bytes can ask for hours of arithmetic. The work is counted in factors of
polynomials and not in seconds, so that every machine refuses the same formulas.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_left: ContextVar[int | None] = ContextVar("work left", default=None)


class TooMuchWork(Exception):
    def __init__(self) -> None:
        super().__init__("the formulas of the sizes are too complicated")


@contextmanager
def limited_to(factors: int) -> Iterator[None]:
    """Raises `TooMuchWork` once the block has handled this many factors. An outer limit still holds."""
    outer = _left.get()
    allowed = factors if outer is None else min(factors, outer)
    _left.set(allowed)
    try:
        yield
    finally:
        _left.set(None if outer is None else outer - allowed + (_left.get() or 0))


def spend(factors: int) -> None:
    if (left := _left.get()) is not None:
        if factors > left:
            raise TooMuchWork
        _left.set(left - factors)
