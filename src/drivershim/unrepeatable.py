"""Keeps values that can never repeat, such as cycle counts, from being recorded as expected.

Such a value may stay a symbol for ever, and be written to another register. Once the driver needs it as a
number, its run depends on it, and no replay could follow that run.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from drivershim.register_port import AccessSite
from drivershim.transcript import slots_named
from replayer.actions import Assign, Branch, Poll, Read, Step
from replayer.expressions import Expr, slots_in


class UnrepeatableValue(Exception):
    """The driver acts on a value that differs in every run."""


class _UnrepeatableRead(NamedTuple):
    """The read from which a value derives."""

    register: str
    site: AccessSite


class UnrepeatableValues:
    """The slots whose values derive from one of `registers`, which maps their offsets to their names."""

    def __init__(self, registers: Mapping[int, str]) -> None:
        self._registers = registers
        self._sources: dict[int, _UnrepeatableRead] = {}
        # By register, since the driver may read a value back.
        self._written: dict[int, _UnrepeatableRead | None] = {}

    def note_read(self, site: AccessSite, read: Read) -> None:
        if read.slot is None:
            return
        if read.register in self._registers:
            self._sources[read.slot] = _UnrepeatableRead(self._registers[read.register], site)
        elif source := self._written.get(read.register):
            self._sources[read.slot] = source

    def note_write(self, register: int, value: Expr) -> None:
        self._written[register] = None if isinstance(value, int) else self._source(slots_in(value))

    def note_poll(self, site: AccessSite, loop: Poll) -> None:
        """Follows such values into the loop's variables.

        A branch on a counter may go either way, after any number of iterations. So a variable repeats only if
        every path from that branch gives it the same value, which owes nothing to an earlier iteration.
        """
        steps = list(_flattened((loop.start, *loop.body)))
        for step in steps:
            if isinstance(step, Read):
                self.note_read(site, step)
        if not self._source(slots_named([loop])):
            return
        inputs: defaultdict[int, set[int]] = defaultdict(set)  # the slots on which each variable depends
        for step in steps:
            if isinstance(step, Assign):
                for slot, value in zip(step.slots, step.values, strict=True):
                    inputs[slot].update(slots_in(value))
        variables = set(inputs)
        carried = {slot for slot, used in inputs.items() if used & variables}
        for step in steps:
            if isinstance(step, Branch):
                endings = list(_endings((step,)))
                for slot in variables:
                    if slot in carried or any(ending.get(slot) != endings[0].get(slot) for ending in endings):
                        inputs[slot].update(slots_in(step.condition))
        for _ in variables:  # Each round follows the values one assignment further.
            for slot, used in inputs.items():
                if source := self._source(sorted(used)):
                    self._sources.setdefault(slot, source)

    def require_repeatable(self, site: AccessSite, value: Expr) -> None:
        """Raises `UnrepeatableValue` if the value, which the driver needs at `site`, is such a one."""
        if source := self._source(slots_in(value)):
            raise UnrepeatableValue(
                f"the driver needs a number at {_place(site)} that comes from {source.register}, read at "
                f"{_place(source.site)}. That register never repeats, so no recording could replay. Such a "
                "value may not be tested, printed, stored through a pointer to the stack, or lie in memory "
                "while assembly, an atomic or an unknown function runs"
            )

    def _source(self, slots: Iterable[int]) -> _UnrepeatableRead | None:
        for slot in slots:
            if slot in self._sources:
                return self._sources[slot]
        return None


def _flattened(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from _flattened((*step.taken, *step.otherwise))


def _endings(steps: Sequence[Step]) -> Iterator[dict[int, Expr]]:
    """Yields what each path through the steps assigns. A path's only assignment is at its end."""
    last = [step for step in steps if isinstance(step, Branch | Assign)][-1:]
    match last:
        case [Branch(taken=taken, otherwise=otherwise)]:
            yield from _endings(taken)
            yield from _endings(otherwise)
        case [Assign(slots=slots, values=values)]:
            yield dict(zip(slots, values, strict=True))
        case _:
            yield {}


def _place(site: AccessSite) -> str:
    return f"{site.file}:{site.line} ({site.function})"
