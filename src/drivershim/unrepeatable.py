"""Keeps values that can never repeat, such as cycle counts, from being recorded as expected.

Such a value may stay a symbol for ever, and be written to another register. Once the driver needs it as a
number, its run depends on it, and no replay could follow that run.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from drivershim.register_port import AccessSite
from replayer.actions import Assign, Branch, Poll, Read, Step
from replayer.expressions import Expr, slots_in


class UnrepeatableValue(Exception):
    """The driver acts on a value that differs in every run."""


class _Source(NamedTuple):
    """The read from which a value derives."""

    register: str
    site: AccessSite


class UnrepeatableValues:
    """The slots whose values derive from one of `registers`, which maps their offsets to their names."""

    def __init__(self, registers: Mapping[int, str]) -> None:
        self._registers = registers
        self._sources: dict[int, _Source] = {}

    def note_read(self, site: AccessSite, read: Read) -> None:
        if read.register in self._registers and read.slot is not None:
            self._sources[read.slot] = _Source(self._registers[read.register], site)

    def note_poll(self, site: AccessSite, loop: Poll) -> None:
        """Follows such values into the loop's variables.

        A loop may end by a counter, but then the number of its iterations varies too, and so does a variable
        that builds on its own last value.
        """
        steps = list(_flattened((loop.start, *loop.body)))
        inputs: dict[int, set[int]] = {}
        tested: set[int] = set()
        for step in steps:
            if isinstance(step, Read):
                self.note_read(site, step)
            elif isinstance(step, Branch):
                tested.update(slots_in(step.condition))
            elif isinstance(step, Assign):
                for slot, value in zip(step.slots, step.values, strict=True):
                    inputs.setdefault(slot, set()).update(slots_in(value))
        for slot, used in inputs.items():
            if slot in used:
                used |= tested
        for _ in inputs:  # Each round follows the values one assignment further.
            for slot, used in inputs.items():
                if source := self._source(sorted(used)):
                    self._sources.setdefault(slot, source)

    def require_repeatable(self, site: AccessSite, value: Expr) -> None:
        """Raises `UnrepeatableValue` if the value, which the driver needs at `site`, is such a one."""
        if source := self._source(slots_in(value)):
            raise UnrepeatableValue(
                f"the driver needs a number at {_place(site)} that comes from {source.register}, read at "
                f"{_place(source.site)}. That register never repeats, so no recording could replay; "
                "neither test nor print its value, and return it or store it in a global or on the heap, "
                "not through a pointer to the stack"
            )

    def _source(self, slots: Iterable[int]) -> _Source | None:
        for slot in slots:
            if slot in self._sources:
                return self._sources[slot]
        return None


def _flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from _flattened((*step.taken, *step.otherwise))


def _place(site: AccessSite) -> str:
    return f"{site.file}:{site.line} ({site.function})"
