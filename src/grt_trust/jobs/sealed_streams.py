"""Sealed streams.

    magic (8) | version (4) | number (4) | salt (32) | frames
    frame = size, with the top bit set on the last (4) | AES-256-GCM of at most 1 MiB

The key derives from the whole header, whose salt is fresh, so no nonce can repeat. A nonce is the stream's
number and the frame's position, which the reader counts for itself. The size is associated data, so the
end is authenticated. The last frame carries no data, only a note.
"""

import os
import struct
from collections.abc import Callable, Iterable
from enum import Enum

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from grt_trust.boot.keys import SECRET_SIZE, derive_secret
from grt_trust.errors import Malformed, Refused

MAGIC = b"GRT-STR\n"
VERSION = 1
FRAME_SIZE = 1 << 20
# Results have one length whether or not they failed: the note is padded, and filler replaces lost records.
NOTE_SIZE = 128
FILLER = b"\xff"

_HEADER = struct.Struct("<8sII32s")
_SIZE = struct.Struct("<I")
_NONCE = struct.Struct("<IQ")
_LAST = 1 << 31
TAG_SIZE = 16
WRAPPED_KEY_SIZE = _HEADER.size + 2 * (_SIZE.size + TAG_SIZE) + SECRET_SIZE


class Purpose(Enum):
    WEIGHTS = "weights"
    INPUTS = "inputs"
    RESULTS = "results"
    EXAMPLES = "examples"
    CHECKPOINT = "checkpoint"
    KEY = "key"
    TRAINED = "trained model"


def _cipher(key: bytes, purpose: Purpose, header: bytes) -> AESGCM:
    return AESGCM(derive_secret(key, header, f"grt stream: {purpose.value}".encode()))


def framed_size(size: int) -> int:
    """What one write of this many bytes adds to a stream."""
    return size + -(-size // FRAME_SIZE) * (_SIZE.size + TAG_SIZE)


def stream_size(writes: Iterable[int]) -> int:
    """Of a whole stream with writes of these sizes, and an empty note."""
    return _HEADER.size + sum(map(framed_size, writes)) + _SIZE.size + TAG_SIZE


def claimed_number(start: bytes, noun: str) -> int:
    """What a stream's first bytes say, which only its key can confirm."""
    if len(start) < _HEADER.size or not start.startswith(MAGIC):
        raise Malformed(f"{noun} is not a sealed stream; check the file's name")
    _, version, number, _ = _HEADER.unpack_from(start)
    if version > VERSION:
        raise Malformed(f"{noun} was sealed by a later release; upgrade grt")
    return int(number)


def seems_whole(read: Callable[[int], bytes]) -> bool:
    """Whether the frames' sizes lead to a last one, and nothing follows. With no key, it proves nothing."""
    read(_HEADER.size)
    while len(word := read(_SIZE.size)) == _SIZE.size:
        size, last = (value := _SIZE.unpack(word)[0]) & ~_LAST, value & _LAST
        if size > FRAME_SIZE or len(read(size + TAG_SIZE)) < size + TAG_SIZE:
            break
        if last:
            return not read(1)
    return False


class StreamWriter:
    def __init__(self, key: bytes, purpose: Purpose, number: int = 0) -> None:
        self._unsent = _HEADER.pack(MAGIC, VERSION, number, os.urandom(32))
        self._cipher = _cipher(key, purpose, self._unsent)
        self._number = number
        self._position = 0

    def write(self, data: bytes | memoryview) -> bytes:
        rest = memoryview(data)
        return b"".join(
            [self._frame(rest[at : at + FRAME_SIZE], 0) for at in range(0, len(rest), FRAME_SIZE)]
        )

    def end(self, note: bytes = b"") -> bytes:
        return self._frame(note, _LAST)

    def _frame(self, data: bytes | memoryview, mark: int) -> bytes:
        size, nonce = _SIZE.pack(len(data) | mark), _NONCE.pack(self._number, self._position)
        header, self._unsent, self._position = self._unsent, b"", self._position + 1
        return header + size + self._cipher.encrypt(nonce, data, size)


class StreamReader:
    """Gives only what it has authenticated. `noun` names the stream in a refusal, which is final."""

    def __init__(self, key: bytes, purpose: Purpose, noun: str) -> None:
        self.number = 0  # known once any frame has been opened
        self.note: bytes | None = None  # once it has ended
        self._key, self._purpose, self._noun = key, purpose, noun
        self._cipher: AESGCM | None = None
        self._position = 0
        self._unread = bytearray()

    def feed(self, ciphertext: bytes | memoryview) -> list[bytes]:
        """Nothing means that the source has run dry."""
        if not ciphertext and self.note is None:
            raise self._refusal("it is cut short")
        self._unread += ciphertext  # a private copy, which the host cannot change while it is being opened
        if not self._cipher and len(self._unread) >= _HEADER.size:
            self._start(bytes(self._unread[: _HEADER.size]))
        opened = []
        while self._cipher and self.note is None and len(self._unread) >= _SIZE.size:
            (word,) = _SIZE.unpack_from(self._unread)
            if (size := word & ~_LAST) > FRAME_SIZE:
                raise self._refusal("a frame's size is impossible")
            if len(self._unread) < (end := _SIZE.size + size + TAG_SIZE):
                break
            nonce = _NONCE.pack(self.number, self._position)
            try:
                data = self._cipher.decrypt(nonce, self._unread[_SIZE.size : end], _SIZE.pack(word))
            except InvalidTag:
                whose = "" if self._position else ", or is another party's or another job's"
                raise self._refusal(f"frame {self._position} was altered or moved{whose}") from None
            del self._unread[:end]
            self._position += 1
            if word & _LAST:
                self.note = data
            else:
                opened.append(data)
        if self.note is not None and self._unread:
            raise self._refusal("something follows its end")
        return opened

    def _start(self, header: bytes) -> None:
        self.number = claimed_number(header, self._noun)
        self._cipher = _cipher(self._key, self._purpose, header)
        del self._unread[: _HEADER.size]

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._noun} cannot be opened: {cause}; get a fresh copy")


def wrap_key(key: bytes, wrapped: bytes) -> bytes:
    writer = StreamWriter(key, Purpose.KEY)
    return writer.write(wrapped) + writer.end()


def unwrap_key(key: bytes, ciphertext: bytes, noun: str) -> bytes:
    reader = StreamReader(key, Purpose.KEY, noun)
    return b"".join([*reader.feed(ciphertext), *reader.feed(b"")])


class Examples:
    """A data set's frames: one for each example, so that they can be read in any order.

    The key must be of this one data set, whose card has a fresh salt and says where it ends.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = _cipher(key, Purpose.EXAMPLES, b"")

    def seal(self, position: int, example: bytes) -> bytes:
        return self._cipher.encrypt(_NONCE.pack(0, position), example, None)

    def open(self, position: int, frame: bytes | memoryview) -> bytes | None:
        """None unless it is the example at that very position."""
        try:
            return self._cipher.decrypt(_NONCE.pack(0, position), frame, None)
        except InvalidTag:
            return None
