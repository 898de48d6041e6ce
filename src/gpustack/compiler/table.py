"""The table that maps each supported ONNX operator's name to the function that lowers it.

The modules of `gpustack.compiler.operators` fill it through the `operator` decorator when they are imported.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value

Lowering = Callable[[Call], Value | Sequence[Value]]


class Operator(NamedTuple):
    """An operator's lowering, which computes a node's outputs as the compiler's values."""

    lowering: Lowering
    # The positions of the inputs whose contents it needs. The recorder sees the contents of no others.
    structural: tuple[int, ...]


OPERATORS: dict[str, Operator] = {}


def operator(name: str, structural: tuple[int, ...] = ()) -> Callable[[Lowering], Lowering]:
    """Returns a decorator that registers a function as the lowering of the operator `name`."""

    def register(lowering: Lowering) -> Lowering:
        OPERATORS[name] = Operator(lowering, structural)
        return lowering

    return register
