"""Decides which C can be kept as it is written, since the rewriter has no rule for it.

That is inline assembly, atomics and the like, and the functions of a kernel's headers that wrap them. No
symbol may reach such code. So the integer variables that it names stay in the stack frame, where every store
is forced, and it runs under a *guard*: the run time forces every symbol in memory first, and lets no new one
be stored until the code ends. Only a call of a register accessor in it would be lost, so that is refused.
"""

from collections.abc import Collection, Iterable, Set

from drivershim.rewriter.kernel_api import MACRO_PREFIX, KernelApi
from drivershim.rewriter.source import RewriteError
from drivershim.rewriter.syntax_tree import LOOPS, Function, NodeKind, Variable

_JUMPS = frozenset({"goto", "break", "continue", "return", "case"})


def calls_accessor(api: KernelApi, words: Iterable[str]) -> bool:
    """Returns whether code with these tokens may call a register accessor directly."""
    return any(api.accesses_registers(word.removeprefix(MACRO_PREFIX)) for word in set(words))


def can_keep_as_written(api: KernelApi, words: Set[str], variables: Collection[Variable]) -> bool:
    """Returns whether a part of a rewritten function, with these tokens and variables, can be kept.

    The analysis of loops would not see a jump in it, and the guard's call may overwrite a CPU register.
    """
    return not (
        calls_accessor(api, words) or words & _JUMPS or any(variable.is_register for variable in variables)
    )


def inlining_obstacles(candidates: list[Function], kept: Set[str]) -> dict[str, RewriteError]:
    """Returns those inline functions that are better kept whole, with the reason for each.

    Assembly may need an argument to be a constant, which it no longer is once it has passed through rewritten
    code. `candidates` call no accessor, and `kept` names the inline functions that are kept already.
    """
    found: dict[str, RewriteError] = {}
    while True:
        known = len(found)
        for function in candidates:
            if function.name not in found and (obstacle := _inlining_obstacle(function, found.keys() | kept)):
                found[function.name] = obstacle
        if len(found) == known:
            return found


def _inlining_obstacle(function: Function, kept: Set[str]) -> RewriteError | None:
    nodes = list(function.body.walk())
    if not function.always_inline and any(node.kind in LOOPS for node in nodes):  # it may be a poll
        return None
    for node in nodes:
        if node.kind is NodeKind.AS_WRITTEN:
            return function.source.refusal(node.start, node.name)
        if node.kind is NodeKind.CALL and function.always_inline and node.callee in kept:
            return function.source.refusal(node.start, f"it is always inlined around {node.callee}")
    return None
