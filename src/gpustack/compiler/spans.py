"""Ranges of positions along an axis, whose ends may be sizes that vary."""

from typing import NoReturn, cast

from gpuspec.sizes import SizeVaries, maximum, varies


class _VaryingRange:
    """A stand-in for a `range`. It has a first and a last item, and `length_of` takes the place of `len`."""

    def __init__(self, start: int, stop: int, step: int) -> None:
        self.start = start
        self.stop = stop
        self.step = step
        self.length = maximum(-((start - stop) // step), 0)

    def __bool__(self) -> bool:
        return bool(self.length)

    def __getitem__(self, position: int) -> int:
        return self.start + self.step * (position + self.length if position < 0 else position)

    def __iter__(self) -> NoReturn:
        raise SizeVaries

    def __len__(self) -> NoReturn:
        raise SizeVaries


def span(start: int, stop: int, step: int = 1) -> range:
    """Returns `range(start, stop, step)`, or its stand-in if an end varies."""
    return cast(range, _VaryingRange(start, stop, step)) if varies(start, stop) else range(start, stop, step)


def length_of(positions: range) -> int:
    """Returns the number of positions in a span."""
    given: object = positions
    return given.length if isinstance(given, _VaryingRange) else len(positions)
