"""Defines the actions: everything that can be done to a GPU, as data.

A recording is a list of actions, and so is each commit that the recorder sends to the device while recording.
A *slot* is a numbered variable on the device. A read can keep its value in one, for later expressions to use.

Recordings store actions: add kinds and fields with defaults, and never change a tag or a meaning. The
replayer in `c/` reads them too.
"""

import msgspec

from replayer.expressions import Expr, SlotNumber


class _EncodedAction(
    msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, forbid_unknown_fields=True
):
    """A struct that is stored as an array, so the order of its fields is part of the format."""


class Read(_EncodedAction, tag=2, frozen=True):
    """A register read.

    If `slot` is set, it keeps the value. If `expect` is set, any other value stops the run.
    """

    register: int
    slot: SlotNumber | None = None
    expect: int | None = None


class Write(_EncodedAction, tag=3, frozen=True):
    """A register write, of the low 32 bits of an expression."""

    register: int
    value: Expr


class Delay(_EncodedAction, tag=4, frozen=True):
    """A pause of a fixed length."""

    microseconds: int


class WaitForInterrupt(_EncodedAction, tag=5, frozen=True):
    """A wait for any interrupt line to rise.

    Its value is the mask of the lines that rose, or 0 on a timeout. It is kept and checked like a `Read`'s.
    """

    timeout_us: int
    slot: SlotNumber | None = None
    expect: int | None = None


class Expect(_EncodedAction, tag=6, frozen=True):
    """A guard: nothing after it runs unless `expr` equals `value`."""

    expr: Expr
    value: int


class Assign(_EncodedAction, tag=7, frozen=True):
    """An assignment to slots. It evaluates all the values before it stores any."""

    slots: tuple[SlotNumber, ...]
    values: tuple[Expr, ...]


class Leave(_EncodedAction, tag=8, frozen=True):
    """A step that ends the polling loop."""


class Branch(_EncodedAction, tag=9, frozen=True):
    """An `if` in a polling loop: it runs `taken` if the condition is not zero, and `otherwise` if it is."""

    condition: Expr
    taken: "tuple[Step, ...]"
    otherwise: "tuple[Step, ...]"


Step = Read | Delay | Assign | Branch | Leave  # what the body of a polling loop may hold


class Poll(_EncodedAction, tag=10, frozen=True):
    """A polling loop: `start` sets its variables, then `body` repeats until it reaches a `Leave`."""

    start: Assign
    body: tuple[Step, ...]


class WriteMemory(_EncodedAction, tag=11, frozen=True):
    """A write to physical memory, such as of page tables, job descriptors or shaders."""

    address: int
    data: bytes


Action = Read | Write | Delay | WaitForInterrupt | Expect | Poll | WriteMemory
