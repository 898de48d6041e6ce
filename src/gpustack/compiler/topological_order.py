"""Walks any acyclic graph, such as that of a model's nodes or of its buffers, in topological order."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def dependencies_first(roots: Iterable[_Item], needs: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """Yields the roots and all that they need, once each, with every item after those that it needs.

    It does not recurse, since a network can be very deep.
    """
    seen: set[_Item] = set()
    path: list[_Item] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(needs(item)))
                break
        else:
            pending.pop()
            if path:
                yield path.pop()
