"""How both ends use the WebSocket that carries the tunnel's ciphertext."""

from collections.abc import Iterator

MAX_CARRIED = 1 << 20  # the most ciphertext in one WebSocket message
HEARTBEAT_SECONDS = 1.0  # between the unsolicited pongs by which each side shows that it is there

_PIECE = 32 << 10


def pieces(ciphertext: bytes) -> Iterator[bytes]:
    """One for each message. They are small, since the peer hears nothing until a whole one has crossed."""
    return (ciphertext[start : start + _PIECE] for start in range(0, len(ciphertext), _PIECE))
