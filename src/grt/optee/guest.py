"""Runs the emulated machine, and passes requests to the relay in its Linux. `c/relay.c` is the other end."""

import contextlib
import mmap
import os
import signal
import socket
import struct
import subprocess
from collections.abc import Iterator, Mapping
from typing import NamedTuple, NoReturn

from grt.errors import InputError, TeeDied
from grt.optee import layout
from grt.optee.build import Machine
from grt.optee.gpu_bus import MIRROR_SIZE, GpuBus
from grt.optee.tools import QEMU
from grt_trust.os.confinement.linux import die_with_parent
from grt_trust.os.memory_files import memory_file
from simgpu.gpu import SimulatedGpu

MAX_ARGUMENTS = 256 << 10
MAX_DATA = 2 << 20
BUS_ERROR = 128 + signal.SIGBUS  # the status of a script that has touched what Linux may not

_SHELL = 0xFFFF_FFFF
_MAILBOX = struct.Struct("<8I")
_DATA = _MAILBOX.size + MAX_ARGUMENTS
_FLASH = struct.Struct("<Q64sQ")
_CONSOLE_SHOWN = 300
_SECURE_PANIC = " Panic "  # OP-TEE halts, where Linux would end the machine.

Buffer = bytes | memoryview


class GuestReply(NamedTuple):
    result: int  # GlobalPlatform's code
    status: int  # the replayer's, or a script's
    data: memoryview  # valid until the next request


class Guest:
    """A running machine, whose GPU is `gpu`, and whose secure flash holds the provisioning record.

    It raises `TeeDied`, and leaves no process, if the machine ends or is silent for `timeout` seconds.
    """

    def __init__(
        self, machine: Machine, gpu: SimulatedGpu, gpu_memory: int, record: bytes, timeout: float
    ) -> None:
        """Boots the machine. `gpu_memory` is the descriptor of the file that holds the GPU's memory."""
        self._timeout = timeout
        self._parent = os.getppid()
        self._cleanup = contextlib.ExitStack()
        with self._cleanup as cleanup:
            flash, self._console = self._new_file("flash"), self._new_file("console")
            _write_flash(flash, (machine.firmware / "flash.bin").read_bytes(), gpu.memory.size, record)
            mailbox = self._new_file("mailbox", layout.MAILBOX_SIZE)
            mirror = self._new_file("mirror", MIRROR_SIZE)
            memories = {"memory": gpu_memory, "mailbox": mailbox, "mirror": mirror}
            self._mailbox = memoryview(mmap.mmap(mailbox, 0))
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(ours)
            self._bus = GpuBus(gpu, ours, memoryview(mmap.mmap(mirror, 0)), self._check_on_silence)
            with theirs:
                self.process = subprocess.Popen(
                    _command(flash, self._console, theirs.fileno(), memories),
                    cwd=machine.guest,
                    # A relative name, since the variable cannot hold a path with a space or a colon.
                    env={**os.environ, "LD_PRELOAD": f"../{machine.device.name}/device.so"},
                    stdin=subprocess.DEVNULL,
                    stdout=self._console,
                    stderr=self._console,
                    pass_fds=[flash, self._console, theirs.fileno(), *memories.values()],
                    preexec_fn=die_with_parent,
                )
            cleanup.callback(self.process.wait)
            cleanup.callback(self.process.kill)
            with self._watching():
                self._bus.serve()
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def invoke(
        self,
        command: int,
        numbers: tuple[int, int] = (0, 0),
        transfer: int = 0,
        arguments: Buffer = b"",
        data: Buffer = b"",
        room: int = 0,
    ) -> GuestReply:
        """Has the relay call the pseudo-TA. The buffer with `data` has `room` more bytes for a result."""
        if len(arguments) > MAX_ARGUMENTS or len(data) + room > MAX_DATA:
            raise InputError("the model has too many inputs or outputs for the platform optee; use process")
        mailbox = self._mailbox
        _MAILBOX.pack_into(
            mailbox, 0, command, *numbers, transfer, len(arguments), len(data) + room, len(data), 0
        )
        mailbox[_MAILBOX.size : _MAILBOX.size + len(arguments)] = arguments
        mailbox[_DATA : _DATA + len(data)] = data
        with self._watching():
            self._bus.resume()
            self._bus.serve()
        _, status, returned, *_, result = _MAILBOX.unpack_from(mailbox)
        return GuestReply(result, status, mailbox[_DATA : _DATA + returned])

    def shell(self, script: str, stdin: Buffer = b"") -> tuple[int, str]:
        """Runs a script as root in the guest's Linux, and returns its exit status and its output."""
        reply = self.invoke(_SHELL, arguments=script.encode(), data=stdin)
        return reply.status, bytes(reply.data).decode(errors="replace")

    def _new_file(self, name: str, size: int = 0) -> int:
        descriptor = memory_file(f"grt-{name}")
        self._cleanup.callback(os.close, descriptor)
        os.ftruncate(descriptor, size)
        return descriptor

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError):
            self._give_up("has ended", "if memory ran out, free some and try again")

    def _check_on_silence(self, seconds: float) -> None:
        if _SECURE_PANIC in self._console_tail():
            self._give_up("has stopped its secure world", "try again, and report this if it repeats")
        if os.getppid() != self._parent:
            self._give_up("was stopped", "the process that started it has ended")
        if seconds >= self._timeout:
            advice = "try again, or on a busy machine raise GRT_OPTEE_TIMEOUT"
            self._give_up(f"has been silent for {self._timeout:g} s, and was stopped", advice)

    def _give_up(self, cause: str, advice: str) -> NoReturn:
        self.process.kill()
        self.process.wait()
        console = f" (its console ends with {text!a})" if (text := self._console_tail()) else ""
        raise TeeDied(f"the emulated machine {cause}{console}; {advice}") from None

    def _console_tail(self) -> str:
        start = max(os.fstat(self._console).st_size - _CONSOLE_SHOWN, 0)
        return " ".join(os.pread(self._console, _CONSOLE_SHOWN, start).decode(errors="replace").split())


def _write_flash(flash: int, firmware: bytes, memory_size: int, record: bytes) -> None:
    provisioning = _FLASH.pack(memory_size, os.urandom(64), len(record)) + record
    if len(provisioning) > layout.PROVISIONING_SIZE:
        raise InputError(
            f"the home's policy and revocations take {len(provisioning):,} bytes, and the secure flash has "
            f"{layout.PROVISIONING_SIZE:,}; trust fewer authorities under [recorders], or shorten their lists"
        )
    os.pwrite(flash, firmware, 0)
    os.pwrite(flash, provisioning, layout.PROVISIONING_BASE)


def _command(flash: int, console: int, bus: int, memories: Mapping[str, int]) -> list[str]:
    """Returns QEMU's command line. The numbers are file descriptors."""
    shared = []
    for name, file in memories.items():
        options = f"id={name},mem-path=/proc/self/fd/{file},size={os.fstat(file).st_size},share=on"
        shared += ["-object", f"memory-backend-file,{options}"]
    return [
        *(QEMU, *layout.MACHINE, "-bios", f"/proc/self/fd/{flash}", "-dtb", "board.dtb"),
        *("-device", f"loader,file=kernel,addr={layout.KERNEL_BASE:#x},force-raw=on"),
        *("-device", f"loader,file=root.cpio,addr={layout.ROOT_BASE:#x},force-raw=on"),
        *("-chardev", f"file,id=console,path=/proc/self/fd/{console},append=on,mux=on"),
        *("-serial", "chardev:console"),  # the normal world's
        *("-serial", "chardev:console"),  # the secure world's
        *shared,
        *("-object", f"memory-backend-ram,id=arena,size={layout.ARENA_SIZE}"),
        *("-device", f"grt-gpu,memory=memory,arena=arena,mailbox=mailbox,mirror=mirror,socket={bus}"),
    ]
