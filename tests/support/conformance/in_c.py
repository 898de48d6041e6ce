"""Builds the replayer in C, and calls it with Python's libraries and a `Board` beneath it.

Every buffer comes from malloc at its exact size, so the address sanitizer sees any access beyond one. Mapped
memory is a copy, like a cache that is not coherent: what the replayer does not flush never reaches the GPU.
"""

import ctypes
import hashlib
import re
import struct
import subprocess
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, string_at
from pathlib import Path

import zstandard
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA512
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

import replayer
from grt_trust.os.compression import inflate

FOLDER = Path(replayer.__file__).with_name("c")
SOURCES = sorted(FOLDER.glob("*.c"))
SANITIZERS = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wl,--wrap=grt_allocate")
FULL_ARENA = 256 << 20
SEAL_OVERHEAD = 60
STATUSES = ("ok", "bad index", "bad shape", "check failed", "malformed", "refused", "diverged", "misuse")
TRANSFERS = {"put": {"weights": 0, "inputs": 1}, "get": {"inputs": 2, "outputs": 3}}

_POINTER, _SIZE = c_void_p, c_size_t
_HOOKS = {
    "board_lock": (None, c_bool),
    "board_reset": (None,),
    "board_scrub": (None,),
    "board_read": (c_uint32, c_uint32),
    "board_write": (None, c_uint32, c_uint32),
    "board_delay": (None, c_uint32),
    "board_wait_for_interrupt": (c_uint32, c_uint32),
    "board_map": (_POINTER, c_uint64, c_uint64),
    "board_flush": (None, c_uint64, c_uint64),
    "board_random": (c_bool, _POINTER, _SIZE),
    "sha256": (c_bool, _POINTER, _POINTER, _SIZE),
    "sha512": (c_bool, _POINTER, _POINTER, _SIZE),
    "hkdf_sha512": (c_bool, _POINTER, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _SIZE),
    "ed25519_verify": (c_bool, _POINTER, _POINTER, _SIZE, _POINTER),
    "gcm_encrypt": (c_bool, _POINTER, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER),
    "gcm_decrypt": (c_bool, _POINTER, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER),
    "zstd_size": (c_bool, _POINTER, _SIZE, _POINTER),
    "zstd_expand": (c_bool, _POINTER, _SIZE, _POINTER, _SIZE, _POINTER),
}
FALLIBLE = [name for name, (result, *_) in _HOOKS.items() if result is c_bool]
_CALLS = {  # the arguments after the first
    "start": (_POINTER, _SIZE, _POINTER, _SIZE, c_uint64, c_uint64),
    "reason": (c_char_p,),
    "unload": (None,),
    "is_idle": (c_bool,),
    "receive": (c_int, c_uint64, _POINTER, _SIZE),
    "open": (c_int,),
    "load": (c_int, _POINTER, _POINTER),
    "unseal": (c_int, _POINTER, _SIZE),
    "set_up": (c_int,),
    "copy": (c_int, c_int, _POINTER, _SIZE, c_uint64, _POINTER, _SIZE),
    "set_shapes": (c_int, _POINTER, _SIZE),
    "seed": (c_int, _POINTER, c_uint64),
    "run": (c_int, c_uint32, c_uint32, _POINTER, _SIZE),
    "output_shapes": (c_int, _POINTER, _POINTER),
    "failed_check": (None, _POINTER),
    "begin_sealing": (c_int, _POINTER, _POINTER),
    "seal": (c_int, _POINTER, _SIZE),
}

_libc = ctypes.CDLL(None)
_libc.malloc.restype, _libc.malloc.argtypes, _libc.free.argtypes = _POINTER, [_SIZE], [_POINTER]


def build(folder, *flags):
    """Compiles the library with the tests' board, and returns its path."""
    return _compile(folder, flags, cwd=folder)


def build_with_libraries(folder, arguments):
    """Does the same, with a port's files and flags in place of Python's cryptography and zstd."""
    return _compile(folder, ["-O2", "-DOWN_LIBRARIES", "-Wl,-z,defs", *arguments])


def _compile(folder, arguments, cwd=None):
    path = Path(folder) / "libreplay.so"
    sources = [*SOURCES, Path(__file__).with_name("board.c")]
    command = ["cc", "-std=c11", "-shared", "-fPIC", f"-I{FOLDER}", *sources, *arguments, "-o", path]
    subprocess.run(command, check=True, cwd=cwd)
    return path


def _store(pointer, data):
    ctypes.memmove(pointer, data, len(data))
    return True


class Library:
    """The loaded library. Its hooks serve whichever `CReplayer` is in a call."""

    def __init__(self, path):
        self.code = ctypes.CDLL(str(path))
        self.board = None
        self.failing = None  # the name of a hook that is to report a failure
        self.errors = []
        self._buffers = []
        self._mapped = {}
        self._hooks = []
        for name, (result, *arguments) in _CALLS.items():
            function = getattr(self.code, f"grt_{name}")
            function.restype, function.argtypes = result, [_POINTER, *arguments]
        for name, types in _HOOKS.items():
            self._hooks.append(hook := ctypes.CFUNCTYPE(*types)(self._hook(name)))
            c_void_p.in_dll(self.code, f"hook_grt_{name}").value = ctypes.cast(hook, c_void_p).value

    def _hook(self, name):
        own = getattr(self, f"_{name}", None)

        def hook(*arguments):
            try:
                function = own or getattr(self.board, name.removeprefix("board_"))
                return name != self.failing and function(*arguments)
            except Exception as error:  # It cannot pass through C, so it is raised when the call returns.
                self.errors.append(error)
                return self._buffers[-1] if name == "board_map" else 0

        return hook

    def buffer(self, data):
        """Returns a copy of the bytes that lasts until `end_call`."""
        self._buffers.append(pointer := _libc.malloc(len(data)))
        _store(pointer, data)
        return pointer

    def end_call(self):
        self._mapped.clear()
        while self._buffers:
            _libc.free(self._buffers.pop())
        errors, self.errors = self.errors, []
        if errors:
            raise errors[0]

    def _board_map(self, address, size):
        self._mapped[address, size] = pointer = self.buffer(bytes(size))
        _store(pointer, bytes(self.board.view(address, size)))
        return pointer

    def _board_flush(self, address, size):
        self.board.view(address, size)[:] = string_at(self._mapped[address, size], size)

    def _board_random(self, buffer, size):
        return _store(buffer, self.board.random(size))

    def _sha256(self, digest, data, size):
        return _store(digest, hashlib.sha256(string_at(data, size)).digest())

    def _sha512(self, digest, data, size):
        return _store(digest, hashlib.sha512(string_at(data, size)).digest())

    def _hkdf_sha512(self, output, size, secret, salt, salt_size, info, info_size):
        function = HKDF(SHA512(), size, string_at(salt, salt_size), string_at(info, info_size))
        return _store(output, function.derive(string_at(secret, 32)))

    def _ed25519_verify(self, signature, message, size, key):
        try:
            public = Ed25519PublicKey.from_public_bytes(string_at(key, 32))
            public.verify(string_at(signature, 64), string_at(message, size))
        except InvalidSignature:
            return False
        return True

    def _gcm_encrypt(self, key, header, header_size, data, size, tag):
        cipher = AESGCM(string_at(key, 32))
        sealed = cipher.encrypt(bytes(12), string_at(data, size), string_at(header, header_size))
        return _store(data, sealed[:-16]) and _store(tag, sealed[-16:])

    def _gcm_decrypt(self, key, header, header_size, data, size, tag):
        cipher, sealed = AESGCM(string_at(key, 32)), string_at(data, size) + string_at(tag, 16)
        try:
            return _store(data, cipher.decrypt(bytes(12), sealed, string_at(header, header_size)))
        except InvalidTag:
            return False

    def _zstd_size(self, frame, frame_size, size):
        try:
            declared = zstandard.frame_content_size(string_at(frame, frame_size))
        except zstandard.ZstdError:
            return False
        return declared >= 0 and _store(size, struct.pack("<Q", declared))

    def _zstd_expand(self, output, size, frame, frame_size, workspace):
        assert workspace % 16 == 0
        ctypes.memset(workspace, 0xEE, 256 << 10)
        try:
            return _store(output, inflate(string_at(frame, frame_size), size))
        except ValueError:
            return False


class CReplayer:
    """The calls of `grt_replay.h`. Each returns the name of its status, and then anything that it gives.

    Use it in a `with`, and one at a time. `failing` names a function that is to report a failure.
    """

    def __init__(self, library, board, provisioning, arena_size=8 << 20, failing=None):
        self.board = library.board = board
        library.failing = failing
        self._library = library
        self.arena, self.arena_size = _libc.malloc(arena_size), arena_size
        ctypes.memset(self.arena, 0xDD, min(arena_size, 1 << 20))  # An arena need not start as zeros.
        record = library.buffer(provisioning)
        self._handle = library.code.grt_start(
            self.arena, arena_size, record, len(provisioning), board.base, board.size
        )
        library.end_call()
        self.has_started = bool(self._handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._library.code.free_parts()
        _libc.free(self.arena)

    @property
    def reason(self):
        return self._library.code.grt_reason(self._handle).decode("ascii")

    @property
    def is_idle(self):
        return self._library.code.grt_is_idle(self._handle)

    def _call(self, name, *arguments, gives=lambda *pointers: None):
        """Passes bytes as buffers. After a success, `gives` reads the result from those."""
        passed = [self._library.buffer(each) if isinstance(each, bytes) else each for each in arguments]
        status = STATUSES[getattr(self._library.code, f"grt_{name}")(self._handle, *passed) or 0]
        result = gives(*passed) if status == "ok" else None
        self._library.end_call()
        assert status == "ok" or re.fullmatch("[ -~]{15,}", self.reason), self.reason
        return status, result

    def unload(self):
        return self._call("unload")

    def receive(self, offset, data):
        return self._call("receive", offset, data, len(data))

    def open(self):
        return self._call("open")

    def load(self, skeleton_hash, seal_id=None):
        return self._call("load", skeleton_hash.encode(), seal_id)

    def unseal(self, data):
        return self._call("unseal", data, len(data))

    def set_up(self):
        return self._call("set_up")

    def put(self, part, tensors, offset, data):
        indices = struct.pack(f"<{len(tensors)}I", *tensors)
        return self._call(
            "copy", TRANSFERS["put"].get(part, 4), indices, len(tensors), offset, data, len(data)
        )

    def get(self, part, tensors, offset, size):
        indices = struct.pack(f"<{len(tensors)}I", *tensors)
        arguments = TRANSFERS["get"].get(part, -1), indices, len(tensors), offset, bytes(size), size
        return self._call("copy", *arguments, gives=lambda *passed: string_at(passed[4], size))

    def set_shapes(self, words):
        return self._call("set_shapes", struct.pack(f"<{len(words)}q", *words), len(words))

    def seed(self, seed, run):
        return self._call("seed", None if seed is None else struct.pack("<Q", seed), run)

    def run(self, start, stop, feedback=()):
        pairs = b"".join(struct.pack("<II", *pair) for pair in feedback)
        status, _ = self._call("run", start, stop, pairs, len(feedback))
        if status != "check failed":
            return status, None
        return status, self._call("failed_check", bytes(32), gives=lambda cells: _words(cells, 4))[1]

    def output_shapes(self, room):
        def gives(words, count):
            return _words(words, _words(count, 1)[0])

        return self._call("output_shapes", bytes(8 * room), struct.pack("<Q", room), gives=gives)

    def begin_sealing(self, skeleton_hash):
        arguments = skeleton_hash.encode(), bytes(16)
        return self._call("begin_sealing", *arguments, gives=lambda _, seal_id: string_at(seal_id, 16))

    def seal(self, data):
        room = data + bytes(SEAL_OVERHEAD)
        return self._call("seal", room, len(data), gives=lambda shared, _: string_at(shared, len(room)))


def _words(pointer, count):
    return list(struct.unpack(f"<{count}q", string_at(pointer, 8 * count)))
