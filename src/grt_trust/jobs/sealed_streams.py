"""Encrypts and decrypts the streams of a sealed job: weights, requests, results and checkpoints.

    magic (8) | version (4) | number (4) | salt (32) | frames
    frame = size, with the top bit set on the last (4) | AES-256-GCM of at most 1 MiB

The key derives from the whole header, whose salt is fresh, so no nonce can repeat. A nonce is the stream's
number and the frame's position, which the reader counts for itself. The size is associated data, so the
end is authenticated. The last frame carries no data, only a closing message, such as the
reason for a failure. The number is that of the request, for inputs and results, and otherwise 0.
"""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from enum import Enum

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from grt_trust.boot.keys import SECRET_SIZE, derive_secret
from grt_trust.errors import Malformed, Refused

MAGIC = b"GRT-STR\n"
VERSION = 1
VERSION_WITH_RECEIPT = 2  # of results and of a trained model, whose closing message then ends in a receipt
FRAME_SIZE = 1 << 20
# Results have one length even after a failure: the closing message is padded, and filler replaces records.
CLOSING_MESSAGE_SIZE = 128
FILLER = b"\xff"

_HEADER = struct.Struct("<8sII32s")
_SIZE = struct.Struct("<I")
_NONCE = struct.Struct("<IQ")
_LAST = 1 << 31
TAG_SIZE = 16
WRAPPED_KEY_SIZE = _HEADER.size + 2 * (_SIZE.size + TAG_SIZE) + SECRET_SIZE


class Purpose(Enum):
    """What a stream holds. It enters the key, so a stream of one kind cannot pass for another."""

    WEIGHTS = "weights"
    INPUTS = "inputs"
    RESULTS = "results"
    EXAMPLES = "examples"
    CHECKPOINT = "checkpoint"
    SHARE = "share"
    KEY = "key"
    TRAINED = "trained model"
    DESCRIPTION = "description"
    RECORDING = "recording"
    ADAPTER = "adapter"


def _version(purpose: Purpose) -> int:
    return VERSION_WITH_RECEIPT if purpose in (Purpose.RESULTS, Purpose.TRAINED) else VERSION


def _cipher(key: bytes, purpose: Purpose, header: bytes) -> AESGCM:
    return AESGCM(derive_secret(key, header, f"grt stream: {purpose.value}".encode()))


def framed_size(size: int) -> int:
    """Returns how many bytes one write of `size` bytes adds to a stream."""
    frames = (size + FRAME_SIZE - 1) // FRAME_SIZE
    return size + frames * (_SIZE.size + TAG_SIZE)


def stream_size(writes: Iterable[int]) -> int:
    """Returns the size of a whole stream with writes of these sizes, and an empty closing message."""
    return _HEADER.size + sum(map(framed_size, writes)) + _SIZE.size + TAG_SIZE


def claimed_number(start: bytes, noun: str, purpose: Purpose = Purpose.INPUTS) -> int:
    """Returns the number in a stream's header, which is unauthenticated until a frame is decrypted.

    `noun` names the stream in an error.
    """
    if len(start) < _HEADER.size or not start.startswith(MAGIC):
        raise Malformed(f"{noun} is not a sealed stream; check the file's name")
    _, version, number, _ = _HEADER.unpack_from(start)
    if version == VERSION_WITH_RECEIPT > _version(purpose):
        raise Malformed(f"{noun} is a job's result, or was sealed by a later release; check the file's name")
    if version > _version(purpose):
        raise Malformed(f"{noun} was sealed by a later release; upgrade grt")
    return int(number)


def looks_complete(read: Callable[[int], bytes | memoryview]) -> bool:
    """Returns whether the frames' sizes lead to a last frame with nothing after it.

    That catches a truncated file without its key, but authenticates nothing.
    """
    read(_HEADER.size)
    while len(size_field := read(_SIZE.size)) == _SIZE.size:
        (value,) = _SIZE.unpack(size_field)
        size = value & ~_LAST
        if size > FRAME_SIZE or len(read(size + TAG_SIZE)) < size + TAG_SIZE:
            break
        if value & _LAST:
            return not read(1)
    return False


class StreamWriter:
    """Encrypts one stream. It does no I/O: the caller stores what each method returns, in order."""

    def __init__(self, key: bytes, purpose: Purpose, number: int = 0) -> None:
        self._unsent = _HEADER.pack(MAGIC, _version(purpose), number, os.urandom(32))
        self._cipher = _cipher(key, purpose, self._unsent)
        self._number = number
        self._position = 0
        # With two fresh buffers for each frame, the allocator's page faults would take most of the time.
        self._encrypted = memoryview(bytearray())

    def write(self, data: bytes | memoryview) -> bytes:
        """Returns `data` as encrypted frames, after the stream's header if they are the first."""
        if 0 < len(data) <= FRAME_SIZE:
            return self._frame(data, 0)
        rest = memoryview(data)
        return b"".join(
            [self._frame(rest[at : at + FRAME_SIZE], 0) for at in range(0, len(rest), FRAME_SIZE)]
        )

    def end(self, closing_message: bytes = b"") -> bytes:
        """Returns the last frame, which carries the closing message."""
        return self._frame(closing_message, _LAST)

    def _frame(self, data: bytes | memoryview, flag: int) -> bytes:
        size = _SIZE.pack(len(data) | flag)
        nonce = _NONCE.pack(self._number, self._position)
        self._position += 1
        header = self._unsent  # which goes out with the first frame
        self._unsent = b""
        if len(self._encrypted) < len(data) + TAG_SIZE:
            self._encrypted = memoryview(bytearray(len(data) + TAG_SIZE))
        encrypted = self._encrypted[: len(data) + TAG_SIZE]
        self._cipher.encrypt_into(nonce, data, size, encrypted)
        return header + size + encrypted


class StreamReader:
    """Decrypts one stream, and returns only what it has authenticated.

    `noun` names the stream in a refusal, which is final.
    """

    def __init__(self, key: bytes, purpose: Purpose, noun: str) -> None:
        self.header, self.number = b"", 0  # known once any frame has been opened
        self.closing_message: bytes | None = None  # set once the stream has ended
        self._key = key
        self._purpose = purpose
        self._noun = noun
        self._cipher: AESGCM | None = None
        self._position = 0
        # The header, a size or a frame is gathered here, where the host cannot change it while it is opened.
        self._part = memoryview(bytearray(_HEADER.size))
        self._filled = 0
        self._wanted = _HEADER.size
        self._size_field = b""  # of the frame that is being gathered
        self._plaintext = memoryview(bytearray())

    def feed(self, ciphertext: bytes | memoryview) -> list[bytes]:
        """Returns the plaintext of the frames that `ciphertext` completes. Empty input means end of file."""
        return list(map(bytes, self.frames(ciphertext)))

    def frames(self, ciphertext: bytes | memoryview) -> Iterator[memoryview]:
        """Like `feed`, but yields each plaintext in one buffer, which the next overwrites. Take them all."""
        if not ciphertext and self.closing_message is None:
            raise self._refusal("it is cut short")
        rest = memoryview(ciphertext)
        while rest:
            if self.closing_message is not None:
                raise self._refusal("something follows its end")
            taken = min(len(rest), self._wanted - self._filled)
            self._part[self._filled : self._filled + taken] = rest[:taken]
            self._filled += taken
            rest = rest[taken:]
            if self._filled < self._wanted:
                return
            part = self._part[: self._wanted]
            if not self._cipher:
                self._start(bytes(part))
            elif not self._size_field:
                self._expect_frame(bytes(part))
            elif (plaintext := self._open(self._cipher, part)) is not None:
                yield plaintext

    def _start(self, header: bytes) -> None:
        self.header, self.number = header, claimed_number(header, self._noun, self._purpose)
        self._cipher = _cipher(self._key, self._purpose, header)
        self._expect_size()

    def _expect_size(self) -> None:
        self._size_field, self._filled, self._wanted = b"", 0, _SIZE.size

    def _expect_frame(self, size_field: bytes) -> None:
        size = _SIZE.unpack(size_field)[0] & ~_LAST
        if size > FRAME_SIZE:
            raise self._refusal("a frame's size is impossible")
        self._size_field, self._filled, self._wanted = size_field, 0, size + TAG_SIZE
        if size > len(self._plaintext):
            self._part, self._plaintext = memoryview(bytearray(self._wanted)), memoryview(bytearray(size))

    def _open(self, cipher: AESGCM, frame: memoryview) -> memoryview | None:
        """Returns a frame's plaintext, or None if it is the last."""
        plaintext = self._plaintext[: len(frame) - TAG_SIZE]
        try:
            cipher.decrypt_into(_NONCE.pack(self.number, self._position), frame, self._size_field, plaintext)
        except InvalidTag:
            whose = "" if self._position else ", or is another party's or another job's"
            raise self._refusal(f"frame {self._position} was altered or moved{whose}") from None
        self._position += 1
        if _SIZE.unpack(self._size_field)[0] & _LAST:
            self.closing_message = bytes(plaintext)
            return None
        self._expect_size()
        return plaintext

    def _refusal(self, cause: str) -> Refused:
        return Refused(f"{self._noun} cannot be opened: {cause}; get a fresh copy")


def encrypt_whole(key: bytes, purpose: Purpose, data: bytes) -> bytes:
    """Returns a whole stream that holds `data`."""
    writer = StreamWriter(key, purpose)
    return writer.write(data) + writer.end()


def decrypt_whole(key: bytes, purpose: Purpose, ciphertext: bytes, noun: str) -> bytes:
    """Decrypts what `encrypt_whole` returned. `noun` names the stream in a refusal."""
    reader = StreamReader(key, purpose, noun)
    return b"".join([*reader.feed(ciphertext), *reader.feed(b"")])


def wrap_key(key: bytes, wrapped: bytes) -> bytes:
    """Encrypts the key `wrapped` under `key`, as a stream of WRAPPED_KEY_SIZE bytes."""
    return encrypt_whole(key, Purpose.KEY, wrapped)


def unwrap_key(key: bytes, ciphertext: bytes, noun: str) -> bytes:
    """Decrypts what `wrap_key` returned. `noun` names the file in a refusal."""
    return decrypt_whole(key, Purpose.KEY, ciphertext, noun)


class ExampleCipher:
    """The cipher of a data set, which has a frame for each example so that they can be read in any order.

    The key must belong to this one data set. Its card has a fresh salt, and says how many examples there are.
    """

    def __init__(self, key: bytes) -> None:
        self._cipher = _cipher(key, Purpose.EXAMPLES, b"")

    def seal(self, position: int, example: bytes) -> bytes:
        return self._cipher.encrypt(_NONCE.pack(0, position), example, None)

    def open(self, position: int, frame: bytes | memoryview) -> bytes | None:
        """Decrypts a frame. Returns None unless it is the unaltered example at that very position."""
        try:
            return self._cipher.decrypt(_NONCE.pack(0, position), frame, None)
        except InvalidTag:
            return None
