"""Loads the C kernel and its driver into this process, and acts as the machine beneath them.

The machine serves the kernel's register accesses, delays, interrupts, log and DMA allocations. C never calls
Python. To make a request (`host_call` in C), it fills a mailbox and switches back to the stack that resumed
it, and the loop in `MiniKernel.call` answers. So an exception in any handler unwinds only Python, and leaves
the kernel frozen where it was.
"""

import _ctypes
import ctypes
import errno
import os
import struct
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from enum import IntEnum
from pathlib import Path
from types import MappingProxyType
from typing import NoReturn, Self

from gpuspec.hardware import Registers
from gpuspec.registers import WINDOW_SIZE
from gpustack.kernel.allocator import PhysicalAllocator
from gpustack.kernel.dma import DmaMemory
from grt_trust.os.memory_files import memory_file

Property = int | str | tuple[str, ...]  # An empty tuple is a property that is only present.
DeviceTree = Mapping[str, Property]
Handler = Callable[[int, int, int, int, int, int], int | None]

FIRST_EXTENSION = 32
MAX_ARGUMENTS = 6
_MAILBOX = struct.Struct(f"{MAX_ARGUMENTS}Q")
_FAILED = -1


class KernelPanic(Exception):
    """The driver broke one of the kernel's rules. The kernel runs no further."""


class ProbeError(Exception):
    """The driver does not accept the device."""


class _Op(IntEnum):
    """The kernel's requests to the machine. The numbers must match `enum host_op` in core/internal.h."""

    RETURN = 0
    READ = 1
    WRITE = 2
    DELAY = 3
    WAIT_FOR_INTERRUPT = 4
    LOG = 5
    PANIC = 6
    PROPERTY = 7
    DMA_ALLOCATE = 8
    DMA_FREE = 9
    DMA_TO_DEVICE = 10
    DMA_TO_CPU = 11


class MiniKernel:
    """A running kernel with its driver. Use it from one thread at a time.

    Each instance boots its own copy of `library`, so instances share no state. `extensions` handle further
    requests that C code makes through `host_call`, by their numbers, which start at `FIRST_EXTENSION`.
    """

    def __init__(
        self,
        library: Path,
        device_tree: DeviceTree,
        registers: Registers,
        memory: DmaMemory,
        log: Callable[[str], None],
        extensions: Mapping[int, Handler] = MappingProxyType({}),
    ) -> None:
        if min(extensions, default=FIRST_EXTENSION) < FIRST_EXTENSION:
            raise ValueError(f"operations below {FIRST_EXTENSION} are the kernel's own")
        self._properties = {name.encode(): _encode_property(value) for name, value in device_tree.items()}
        self._allocator = PhysicalAllocator(memory)
        self._log = log
        self._last_message = ""
        self._in_call = False
        self._handlers: dict[int, Callable[..., int | None]] = {
            _Op.READ: lambda register, *_: registers.read(register),
            _Op.WRITE: lambda register, value, *_: registers.write(register, value),
            _Op.DELAY: lambda microseconds, *_: registers.delay(microseconds),
            _Op.WAIT_FOR_INTERRUPT: lambda timeout_us, *_: registers.wait_for_interrupt(timeout_us),
            _Op.LOG: self._print,
            _Op.PANIC: self._panic,
            _Op.PROPERTY: self._copy_property,
            _Op.DMA_ALLOCATE: self._allocate,
            _Op.DMA_FREE: lambda address, *_: 0 if self._allocator.free(address) else _FAILED,
            _Op.DMA_TO_DEVICE: lambda *_: memory.give_to_device(),
            _Op.DMA_TO_CPU: lambda *_: memory.give_to_cpu(),
            **extensions,
        }
        with ExitStack() as cleanup:
            self._library: ctypes.CDLL | None = _load_copy(library, cleanup)
            self._boot(memory)
            cleanup.callback(self.library.kernel_halt)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def library(self) -> ctypes.CDLL:
        """Returns the loaded library. Run any function that can reach `host_call` through `call` instead."""
        if self._library is None:
            raise ValueError("the kernel is closed")
        return self._library

    def call(self, symbol: str, *args: int) -> int:
        """Runs an exported function of integers and pointers on the kernel's caller thread.

        The result is the whole return register, unsigned: mask it if the function's type is narrower.
        """
        function = ctypes.cast(getattr(self.library, symbol), ctypes.c_void_p)
        if len(args) > MAX_ARGUMENTS:
            raise ValueError(f"{symbol} cannot be called with more than {MAX_ARGUMENTS} arguments")
        if self._in_call:
            raise KernelPanic("the kernel was stopped in the middle of a call: boot a new one")
        self._in_call = True
        self.library.kernel_prepare_call(function, (ctypes.c_uint64 * MAX_ARGUMENTS)(*args))
        # The loop runs once for each register access, so its look-ups are hoisted.
        resume = self._resume
        handlers = self._handlers
        mailbox = self._mailbox
        unpack = _MAILBOX.unpack
        answer = 0
        while op := resume(answer):
            handler = handlers.get(op)
            if handler is None:
                raise KernelPanic(f"nothing handles host call {op}")
            answer = handler(*unpack(mailbox)) or 0
        self._in_call = False
        return int(unpack(mailbox)[0])

    def probe(self) -> None:
        """Loads the driver and binds it to the device."""
        if error := ctypes.c_int(self.call("init_module")).value:
            advice = "; check `compatible` in its device tree" if error == -errno.ENODEV else ""
            cause = f"the driver refused the device: {os.strerror(-error)}{advice}"
            raise ProbeError(self._last_message or cause)

    def ioctl(self, command: int, argument: ctypes.Structure) -> None:
        """Sends a request to the driver's device file, which opens on first use. Raises OSError."""
        error = ctypes.c_long(self.call("kernel_ioctl", command, ctypes.addressof(argument))).value
        if error < 0:
            raise OSError(-error, os.strerror(-error))

    def remove(self) -> None:
        """Closes the device file and unloads the driver."""
        self.call("kernel_close_file")
        self.call("cleanup_module")

    def close(self) -> None:
        """Unloads the kernel at once: no driver code runs, and the GPU is left as it is."""
        self._library = None
        self._cleanup.close()

    def _boot(self, memory: DmaMemory) -> None:
        self._resume = self.library.kernel_resume
        self._resume.argtypes = [ctypes.c_uint64]
        self._resume.restype = ctypes.c_uint32
        self._mailbox = (ctypes.c_char * _MAILBOX.size).in_dll(self.library, "kernel_mailbox")
        layout = (WINDOW_SIZE, memory.base, memory.size, memory.cpu_address)
        if not self.library.kernel_boot(*map(ctypes.c_uint64, layout)):
            raise OSError(errno.ENOMEM, "cannot set up the kernel's stacks")

    def _print(self, text: int, *_: int) -> None:
        self._last_message = _read_string(text)
        self._log(self._last_message)

    def _panic(self, text: int, *_: int) -> NoReturn:
        raise KernelPanic(_read_string(text))

    def _copy_property(self, name: int, buffer: int, capacity: int, *_: int) -> int:
        """Copies as much of a device-tree property as fits into `buffer`, and returns its whole length."""
        value = self._properties.get(ctypes.string_at(name))
        if value is None:
            return _FAILED
        ctypes.memmove(buffer, value, min(len(value), capacity))
        return len(value)

    def _allocate(self, size: int, kernel_mapped: int, write_combined: int, *_: int) -> int:
        address = self._allocator.allocate(
            size, kernel_mapped=bool(kernel_mapped), write_combined=bool(write_combined)
        )
        return _FAILED if address is None else address


def _load_copy(path: Path, cleanup: ExitStack) -> ctypes.CDLL:
    # The loader knows a library by its path, so the descriptor must stay open until it is unloaded.
    file = cleanup.enter_context(os.fdopen(memory_file("grt-kernel"), "wb"))
    file.write(path.read_bytes())
    file.flush()
    library = ctypes.CDLL(f"/proc/self/fd/{file.fileno()}")
    cleanup.callback(_ctypes.dlclose, library._handle)
    return library


def _read_string(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace").rstrip("\n")


def _encode_property(value: Property) -> bytes:
    """Encodes a device-tree property: a number as one native-endian cell, and strings NUL-terminated."""
    if isinstance(value, int):
        return struct.pack("I", value)
    texts = [value] if isinstance(value, str) else value
    return b"".join(text.encode() + b"\0" for text in texts)
