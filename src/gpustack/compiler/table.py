"""The table of operators. The modules of `operators` fill it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value

Lowering = Callable[[Call], Value | Sequence[Value]]


class Operator(NamedTuple):
    lowering: Lowering
    structural: tuple[int, ...]  # the inputs whose contents it needs, which are the only ones sent up


OPERATORS: dict[str, Operator] = {}


def operator(name: str, structural: tuple[int, ...] = ()) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        OPERATORS[name] = Operator(lowering, structural)
        return lowering

    return register
