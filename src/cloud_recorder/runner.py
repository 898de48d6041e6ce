"""The process that runs the stack for one epoch. It is forked, so a restart keeps the compiled program."""

import ctypes
import gc
import os
import resource
import signal
import socket
import time
import traceback
from typing import NoReturn

import msgspec

from cloud_recorder import notes
from cloud_recorder.dry_run import DryRun, Injection
from cloud_recorder.order import Order
from cloud_recorder.stack import Stack
from drivershim.memory import StrayAccess
from drivershim.stream import Log
from gpushim import messages
from gpushim.messages import Batch, Commit, Hello, ProtocolError, Report, WriteBack
from gpushim.tally import CloudTally
from gpustack.kernel.machine import KernelPanic, ProbeError
from gpustack.runtime import JobFault, OutOfMemory, WrongGpu
from trust.framing import read_frame, write_frame

_PR_SET_PDEATHSIG = 1
_BEAT_SECONDS = 0.1


class Runner:
    """The worker's handle on it. Notes come out of `fd`, and the device's messages go in."""

    def __init__(self, order: Order, stack: Stack, log: Log, inject_at: int | None, careful: bool) -> None:
        ours, theirs = (each.detach() for each in socket.socketpair())
        self._pid = os.fork()
        if not self._pid:
            os.close(ours)
            _run(_Pipe(theirs, order.mode.metastate_only), order, stack, log, inject_at, careful)
        os.close(theirs)
        self.fd = ours

    def stop(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        os.close(self.fd)


class _Pipe:
    def __init__(self, fd: int, compress: bool) -> None:
        self._fd = fd
        self._compress = compress
        self._last_beat = time.monotonic()

    def tell(self, note: notes.Note) -> None:
        write_frame(self._fd, notes.pack(note))

    def beat(self) -> None:
        if (now := time.monotonic()) - self._last_beat > _BEAT_SECONDS:
            self._last_beat = now
            self.tell(notes.Alive())

    def send(self, batch: Batch) -> None:
        last = batch.items[-1]
        awaited = isinstance(last, Commit) and last.awaited
        self.tell(notes.Relay(messages.encode(batch, self._compress), awaited))

    def receive(self) -> Report | WriteBack:
        if (data := read_frame(self._fd)) is None:
            os._exit(0)
        message = messages.decode_from_device(data)
        if isinstance(message, Hello):
            raise ProtocolError("a second hello")
        return message


def _run(pipe: _Pipe, order: Order, stack: Stack, log: Log, inject_at: int | None, careful: bool) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.disable()  # nearly all that a run allocates, it keeps
        injection = None
        if inject_at is not None:
            injection = Injection(inject_at, lambda position: pipe.tell(notes.Spoilt(position)))
        dry_run = DryRun(order, stack, pipe, log, pipe.beat)
        dry_run.shim.stream.batches_commits &= not careful
        outcome = outcome_of(dry_run, injection)
        pipe.tell(notes.KernelLog(dry_run.kernel_log))
        pipe.tell(outcome)
    finally:
        os._exit(0)


def outcome_of(dry_run: DryRun, injection: Injection | None) -> notes.Note:
    try:
        body = msgspec.msgpack.encode(dry_run.run(injection))
        peak_memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return notes.Unsigned(body, dry_run.history.dump(), CloudTally(peak_memory))
    except OutOfMemory as error:
        need, have = -(-error.needed >> 20), dry_run.shim.memory.size >> 20
        reason = f"the model needs {need} MiB of secure memory, and this device has {have}"
        return notes.failure("input", f"{reason}; set GRT_SECURE_MEMORY={need}MiB")
    except (JobFault, KernelPanic, ProbeError, StrayAccess, WrongGpu) as error:
        return notes.failure("gpu", f"the dry run failed: {error}")
    except ProtocolError as error:
        return notes.failure("link", f"the recorder received {error}")
    except Exception as error:
        traceback.print_exc()
        return notes.failure("bug", repr(error))
