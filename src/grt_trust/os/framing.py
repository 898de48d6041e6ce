"""Sends messages over a byte stream. Each frame is a 32-bit little-endian length and then the payload.

The pipes between grt's processes and the TLS channel all use it.
"""

import os

MAX_FRAME = 64 << 20

_HEADER_SIZE = 4
_READ_SIZE = 1 << 20


def frame(payload: bytes) -> bytes:
    """Returns the payload with its length in front. Raises ValueError if it is above MAX_FRAME."""
    _check_size(len(payload), MAX_FRAME)
    return len(payload).to_bytes(_HEADER_SIZE, "little") + payload


class FrameReader:
    """Reassembles frames from a stream that arrives in arbitrary pieces, in linear time."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._partial = bytearray()
        self._wanted = _HEADER_SIZE
        self._in_payload = False

    def feed(self, data: bytes) -> list[bytes]:
        """Returns the payloads that `data` completes.

        A length above the limit raises ValueError before its payload is buffered. So does every later call,
        since the start of the next frame can no longer be found.
        """
        payloads = []
        start = 0
        _check_size(self._wanted if self._in_payload else 0, self.limit)
        while (end := start + self._wanted - len(self._partial)) <= len(data):
            piece = data[start:end]
            start = end
            if self._partial:
                piece = b"".join((self._partial, piece))
                self._partial.clear()
            self._in_payload = not self._in_payload
            if self._in_payload:
                self._wanted = int.from_bytes(piece, "little")
                _check_size(self._wanted, self.limit)
            else:
                payloads.append(bytes(piece))
                self._wanted = _HEADER_SIZE
        self._partial += data[start:]
        return payloads


def read_frame(fd: int, limit: int = MAX_FRAME) -> bytes | None:
    """Blocks for one frame, and returns its payload, or None if the stream ended between frames.

    Raises EOFError if it ended inside one.
    """
    header = os.read(fd, _HEADER_SIZE)
    if not header:
        return None
    size = int.from_bytes(header + _read_exactly(fd, _HEADER_SIZE - len(header)), "little")
    _check_size(size, limit)
    return _read_exactly(fd, size)


def write_frame(fd: int, payload: bytes) -> None:
    """Blocks until the whole frame is written."""
    rest = memoryview(frame(payload))
    while rest:
        rest = rest[os.write(fd, rest) :]


def _read_exactly(fd: int, size: int) -> bytes:
    pieces = []
    while size:
        piece = os.read(fd, min(size, _READ_SIZE))
        if not piece:
            raise EOFError("the stream ended in the middle of a message")
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"a message of {size:,} bytes is above the limit of {limit:,}")
