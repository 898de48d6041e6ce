"""Views tensors as bytes, without the slow import of numpy."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


def chunks_of(tensors: Iterable[NDArray[Any]], size: int) -> Iterator[bytes]:
    """Yields the tensors' bytes, end to end, in chunks of this size. The last may be shorter."""
    pending = bytearray()
    for tensor in tensors:
        rest = bytes_of(tensor)
        while len(rest) >= (missing := size - len(pending)):
            yield b"".join((pending, rest[:missing]))
            pending, rest = bytearray(), rest[missing:]
        pending += rest
    if pending:
        yield bytes(pending)


def bytes_of(tensor: NDArray[Any]) -> memoryview:
    return tensor.ravel().view("u1").data
