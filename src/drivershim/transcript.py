"""Collects the actions that become the recording, while the recorder runs the stack.

Nothing here depends on the recording mode, which is why all modes give the same recording.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from replayer.actions import Action, Assign, Branch, Expect, Poll, Read, Step, WaitForInterrupt, Write
from replayer.expressions import OPERATORS, Expr, Op, Slot, slots_in
from replayer.recording import MAX_TEXT, Segment


class Transcript:
    """The actions of one run of the stack, divided into segments."""

    def __init__(self) -> None:
        # By slot, the values that the driver acted on. The recording expects them on every replay.
        self.expected: dict[int, int] = {}
        self._segments: list[Segment] = []
        self._actions: list[Action] = []
        self._origins: list[str] = []

    def add(self, action: Action, origin: str = "") -> None:
        """Appends an action. `origin` is the file and function of the driver that made it."""
        self._actions.append(action)
        self._origins.append(origin)

    def end_segment(self, label: str, jobs: int) -> None:
        """Makes a segment of the actions that were added since the last one."""
        numbers = {origin: number for number, origin in enumerate(dict.fromkeys(("", *self._origins)))}
        functions = tuple(numbers)[1:]  # number 0 is the empty origin
        by_action = tuple(numbers[origin] for origin in self._origins)
        self._segments.append(Segment(label[:MAX_TEXT], jobs, tuple(self._actions), functions, by_action))
        self._actions = []
        self._origins = []

    def segments(self) -> list[Segment]:
        """Returns the segments as a recording stores them.

        A read expects the value that the driver acted on, if any, and keeps its slot only if an action uses
        that.
        """
        named = {slot for segment in self._segments for slot in slots_named(segment.actions)}

        def finished(action: Action) -> Action:
            if not isinstance(action, (Read, WaitForInterrupt)) or action.slot is None:
                return action
            kept = action.slot if action.slot in named else None
            return replace(action, slot=kept, expect=self.expected.get(action.slot))

        return [replace(segment, actions=tuple(map(finished, segment.actions))) for segment in self._segments]


def substitute(expr: Expr, values: Mapping[int, int]) -> Expr:
    """Returns the expression with the slots in `values` replaced, and its constant parts folded."""
    if isinstance(expr, int):
        return expr
    if isinstance(expr, Slot):
        return values.get(expr.number, expr)
    left, right = substitute(expr.left, values), substitute(expr.right, values)
    if isinstance(left, int) and isinstance(right, int):
        return OPERATORS[expr.operator](left, right)
    return expr if left is expr.left and right is expr.right else Op(expr.operator, left, right)


def slots_named(actions: Iterable[Action | Step]) -> Iterator[int]:
    """Yields the slots whose values these actions use."""
    for action in actions:
        if isinstance(action, Write):
            yield from slots_in(action.value)
        elif isinstance(action, Expect):
            yield from slots_in(action.expr)
        elif isinstance(action, Assign):
            for value in action.values:
                yield from slots_in(value)
        elif isinstance(action, Branch):
            yield from slots_in(action.condition)
            yield from slots_named((*action.taken, *action.otherwise))
        elif isinstance(action, Poll):
            yield from slots_named((action.start, *action.body))
