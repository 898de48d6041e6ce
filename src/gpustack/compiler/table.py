"""The table that maps each supported ONNX operator's name to the function that lowers it.

The modules of `gpustack.compiler.operators` fill it through the `operator` decorator when they are imported.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpustack.compiler.call import Call
from gpustack.compiler.ir import Value

Lowering = Callable[[Call], Value | Sequence[Value]]


class Operator(NamedTuple):
    """An operator's lowering, which computes a node's outputs as the compiler's values."""

    lowering: Lowering
    # The positions of the inputs whose contents it needs. The recorder sees the contents of no others.
    structural: tuple[int, ...]
    sizes: tuple[int, ...]  # those among them whose items may be sizes that vary


OPERATORS: dict[str, Operator] = {}
OWN_OPERATORS: dict[str, Operator] = {}  # grt's own, which only the host puts into a skeleton


def operator(
    name: str, structural: tuple[int, ...] = (), sizes: tuple[int, ...] = ()
) -> Callable[[Lowering], Lowering]:
    """Returns a decorator that registers a function as the lowering of the ONNX operator `name`.

    The inputs at `sizes` are structural too.
    """
    return partial(_register, OPERATORS, name, (*structural, *sizes), sizes)


def own_operator(name: str, sizes: tuple[int, ...] = ()) -> Callable[[Lowering], Lowering]:
    """Returns a decorator like `operator`'s, for an operator that no ONNX model can name."""
    return partial(_register, OWN_OPERATORS, name, sizes, sizes)


def _register(
    table: dict[str, Operator],
    name: str,
    structural: tuple[int, ...],
    sizes: tuple[int, ...],
    lowering: Lowering,
) -> Lowering:
    table[name] = Operator(lowering, structural, sizes)
    return lowering
