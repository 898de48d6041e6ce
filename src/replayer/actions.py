"""What can be done to a GPU. Recordings and the tunnel's commits are both made of these.

Recordings store actions: add kinds and fields with defaults, and never change a tag or a meaning.
"""

import msgspec

from replayer.expressions import Expr


class _Encoded(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True):
    pass


class Read(_Encoded, tag=2, frozen=True):
    """Keeps the value in `slot` if there is one, and stops unless it is `expect` if there is one."""

    register: int
    slot: int | None = None
    expect: int | None = None


class Write(_Encoded, tag=3, frozen=True):
    register: int
    value: Expr


class Delay(_Encoded, tag=4, frozen=True):
    microseconds: int


class WaitForInterrupt(_Encoded, tag=5, frozen=True):
    """Its value, kept and checked like a read's, is the mask of lines that rose; 0 on a time-out."""

    timeout_us: int
    slot: int | None = None
    expect: int | None = None


class Expect(_Encoded, tag=6, frozen=True):
    """A guard: nothing after it runs unless it holds."""

    expr: Expr
    value: int


class Assign(_Encoded, tag=7, frozen=True):
    """Evaluates all the values, and only then stores them."""

    slots: tuple[int, ...]
    values: tuple[Expr, ...]


class Leave(_Encoded, tag=8, frozen=True):
    """Ends the polling loop."""


class Branch(_Encoded, tag=9, frozen=True):
    condition: Expr
    taken: "tuple[Step, ...]"
    otherwise: "tuple[Step, ...]"


Step = Read | Delay | Assign | Branch | Leave


class Poll(_Encoded, tag=10, frozen=True):
    """A polling loop: `start` sets its variables, then `body` repeats until it reaches a `Leave`."""

    start: Assign
    body: tuple[Step, ...]


class WriteMemory(_Encoded, tag=11, frozen=True):
    address: int
    data: bytes


Action = Read | Write | Delay | WaitForInterrupt | Expect | Poll | WriteMemory
