"""Keeps the bounds of a model: the limits of sizes and loops for which no limit follows from its shapes.

A bound belongs to one node, and is named after that node's first output. An input spec holds no names, so it
lists the bounds in the order in which the split meets them.
"""

from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType

from gpustack.skeleton import MAX_CELL_VALUE, MAX_MEMORY, MODEST_MEMORY
from grt.errors import InputError

EVERY_BOUND = "*"  # in place of a name
DEFAULT_BOUNDS = (4096, 1024, 256, 64)  # The first with which the model fits into `MODEST_MEMORY` is taken.

_MAX_INFERRED = 1 << 24  # A limit above this, such as a Clip's, says nothing of real sizes.


def check_bounds(named: Mapping[str, int]) -> None:
    if not isinstance(named, Mapping):
        raise InputError(f'give the bounds by name, or all of them as {{"{EVERY_BOUND}": N}}, not {named!r}')
    for name, bound in named.items():
        if type(bound) is not int or not 1 <= bound <= MAX_CELL_VALUE:
            raise InputError(f"the bound {name!r} must be an integer from 1 to {MAX_CELL_VALUE:,}")


class Bounds:
    """Gives each node its bound: the next of those `listed`, or else one that is `named`, or its default.

    No default is larger than `largest_default`.
    """

    def __init__(
        self,
        named: Mapping[str, int] = MappingProxyType({}),
        listed: Sequence[int] = (),
        largest_default: int = DEFAULT_BOUNDS[0],
    ) -> None:
        check_bounds(named)
        self._named = named
        self._listed = listed
        self._largest_default = largest_default
        self._used: dict[Hashable, tuple[str, int]] = {}

    def of(self, node: Hashable, name: str, default: int, inferred: float) -> int:
        """Returns a node's bound. `inferred` is a limit that follows from how its size is computed.

        That serves as the default, unless it is huge or the model has been too large for the GPU with it.
        """
        if node not in self._used:
            position = len(self._used)
            default = min(default, self._largest_default)
            if inferred <= (_MAX_INFERRED if self._largest_default == DEFAULT_BOUNDS[0] else default):
                default = max(int(inferred), 1)
            chosen = self._named.get(name, self._named.get(EVERY_BOUND, default))
            self._used[node] = name, self._listed[position] if position < len(self._listed) else chosen
        return self._used[node][1]

    def memory_limit(self) -> int:
        """Returns the memory past which smaller defaults are tried. Without a bound, they could not help."""
        return MODEST_MEMORY if self._used else MAX_MEMORY

    def in_order(self) -> tuple[int, ...]:
        return tuple(bound for _, bound in self._used.values())

    def by_name(self) -> dict[str, int]:
        return dict(self._used.values())
