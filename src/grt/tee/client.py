"""The host's handle on a TEE process: open, invoke and close, with shared memory for tensors."""

from __future__ import annotations

import contextlib
import hashlib
import math
import mmap
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeVar, cast

import msgspec

from client_tee.protocol import commands
from client_tee.protocol.commands import WINDOW_SIZE, Answer, Command, Done, Failure, IoMap
from client_tee.protocol.tensor_layout import Piece, TensorLayout
from gpuspec.shaders import ITEM_SIZES, Shape
from grt.errors import (
    Error,
    GpuError,
    InputError,
    LinkError,
    TeeDied,
    Transient,
    TrustError,
    require_workable_limits,
)
from grt.home.folder import Home
from grt.tee import engine_build, environment
from grt.tee.child_process import ChildProcess
from grt_trust.boot.measurement import measure
from grt_trust.os import process_limits
from grt_trust.os.framing import MAX_FRAME, read_frame, write_frame
from grt_trust.os.memory_files import FileSeal, memory_file, seal

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from grt.model import Split, ValueInfo

MAX_RECORDING_SIZE = MAX_FRAME - 64
LEFT_TO_NUMPY = "PyTorch refused some jobs, so they ran slowly on numpy instead of the card"

_ERRORS: dict[str, type[Error]] = {
    "input": InputError,
    "trust": TrustError,
    "link": LinkError,
    "gpu": GpuError,
}
_KEEP_THE_MODEL = (commands.Run, commands.Put, commands.Get, commands.BusAccess)
_Expected = TypeVar("_Expected", bound=Answer)

_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Answer] = msgspec.msgpack.Decoder(Answer)


class Tee:
    """One process with one GPU. It boots in the background; use it from one thread at a time."""

    def __init__(self, home: Home, engine: str | None = None, detached: bool = False) -> None:
        """A `detached` one may outlive this process, so it does not share its stderr."""
        secure_mib, debug = environment.secure_memory_mib(), environment.debug()
        require_workable_limits()
        home.ensure()
        self.engine = engine_build.choose(engine)
        home.endorse_if_development(measure("device", self.engine.code()).measurement)
        with os.fdopen(memory_file("grt-window", sealable=True), "r+b") as window:
            window.truncate(process_limits.fitting_file_size(WINDOW_SIZE))
            seal(window.fileno(), FileSeal.SHRINK | FileSeal.SEAL)
            self.window = memoryview(mmap.mmap(window.fileno(), 0))
            settings = commands.TeeSettings(
                bytes(home.folder), window.fileno(), secure_mib, self.engine, environment.injection(), debug
            )
            self._child = ChildProcess(
                "client_tee", [msgspec.json.encode(settings).decode()], window.fileno(), quiet=detached
            )
            self._window_file = os.fdopen(os.dup(window.fileno()), "rb") if detached else None
        self._split: Split | None = None
        self._results: list[_Results] = []  # of each entry
        self.layers: Sequence[str] = ()  # of the open recording: the operators in each submission
        self.kernel_seconds = 0.0  # of the last run
        self.layer_seconds: Sequence[float] = ()
        self.fallbacks: list[str] = []  # the jobs of the last run that the cuda engine left to numpy, and why

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.kill()
        self.close()

    @property
    def alive(self) -> bool:
        return self._child.alive

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def loaded(self) -> Split | None:
        return self._split if self.alive else None

    @property
    def descriptors(self) -> list[int]:
        """Of a detached one: the pipes to it and from it, and the window."""
        return [each.fileno() for each in (self._child.stdin, self._child.stdout, self._window_file) if each]

    def disown(self) -> None:
        """Leaves it to whoever else has its descriptors."""
        self._child.disown()

    def close(self) -> None:
        self._child.close()
        if self._window_file:
            self._window_file.close()

    def kill(self) -> None:
        self._child.kill()

    def exchange(self, command: Command) -> Answer:
        try:
            answer = converse(self._child.stdin.fileno(), self._child.stdout.fileno(), command)
        except BaseException:
            self.kill()  # its answer would be taken for the next command's
            raise
        if answer is None:
            raise _death(self._child.exit_status())
        return answer

    def invoke(self, command: Command, expected: type[_Expected]) -> _Expected:
        if not isinstance(command, _KEEP_THE_MODEL):
            self._split = None
        return expect(self.exchange(command), expected)

    def open(self, recording: bytes) -> bytes:
        """Has the recording verified, and returns the signature by which to split its model."""
        opened = self.invoke(commands.Open(recording), commands.Opened)
        self.layers = opened.layers
        return opened.input_spec

    def load(self, split: Split, io_maps: Sequence[IoMap] = ()) -> None:
        """Gives the GPU the weights, and sets it up. By default all tensors cross, in one entry."""
        io_maps = list(io_maps) or [IoMap([*range(len(split.inputs))], [*range(len(split.outputs))], [])]
        self.invoke(commands.Load(hashlib.sha256(split.skeleton).hexdigest()), Done)
        self.invoke(commands.Put("weights", *self._put_most("weights", split.weights())), Done)
        self.invoke(commands.SetUp(io_maps), Done)
        self._results = [
            _plan_results([split.outputs[each] for each in it.outputs], len(self.window)) for it in io_maps
        ]
        self._split = split

    def put_state(self, tensors: Sequence[NDArray[Any]]) -> None:
        self.invoke(commands.Put("state", *self._put_most("state", tensors)), Done)

    def get_state(self, size: int) -> bytes:
        """The first bytes of it."""
        pieces = []
        for offset in range(0, size, len(self.window)):
            self.invoke(commands.Get(offset, taken := min(len(self.window), size - offset), "state"), Done)
            pieces.append(bytes(self.window[:taken]))
        return b"".join(pieces)

    def run(
        self, inputs: Sequence[NDArray[Any]], layers: range | None = None, entry: int = 0
    ) -> dict[str, NDArray[Any]]:
        """`inputs` are as `grt.model.inputs.conform` gives them.

        `layers` start at 0, or take no inputs and go on from the last call's. They are timed in
        `layer_seconds`, and there are no outputs before the last.
        """
        import numpy as np

        if self._split is None:
            raise RuntimeError("no model is loaded")
        ports, fetches = self._results[entry]
        offset, size = self._put_most("inputs", inputs, entry)
        run = commands.Run(offset, size, (layers.start, layers.stop) if layers else None, entry)
        try:
            ran = self.invoke(run, commands.Ran)
        except GpuError:
            self._split = None  # the TEE has reset its GPU
            raise
        self.kernel_seconds, self.layer_seconds = ran.kernel_seconds, ran.layer_seconds
        self.fallbacks = ran.fallbacks
        if layers and layers.stop < len(self.layers):
            return {}
        outputs = [np.empty(cast(Shape, port.shape), port.dtype) for port in ports]
        for offset, size, pieces in fetches:
            if offset:
                self.invoke(commands.Get(offset, size), Done)
            for tensor, start, length, place in pieces:
                _bytes_of(outputs[tensor])[start : start + length] = self.window[place]
        return {port.name: output for port, output in zip(ports, outputs, strict=True)}

    def abandon(self) -> None:
        """Ends a recording or a load half way, and has the GPU scrubbed and unlocked."""
        with contextlib.suppress(TeeDied):
            if self.alive:
                self.invoke(commands.Unload(), Done)

    def _put_most(
        self, part: Literal["weights", "inputs", "state"], tensors: Iterable[NDArray[Any]], entry: int = 0
    ) -> tuple[int, int]:
        """Leaves the last piece in the window, and returns its offset and size."""
        sent = filled = 0
        for tensor in tensors:
            rest = _bytes_of(tensor)
            while rest:
                if filled == len(self.window):
                    self.invoke(commands.Put(part, sent, filled, entry), Done)
                    sent, filled = sent + filled, 0
                taken = min(len(rest), len(self.window) - filled)
                self.window[filled : filled + taken] = rest[:taken]
                rest, filled = rest[taken:], filled + taken
        return sent, filled


def converse(to_tee: int, from_tee: int, command: Command) -> Answer | None:
    """None if the TEE has ended."""
    try:
        write_frame(to_tee, _encode(command))
        data = read_frame(from_tee)
    except (BrokenPipeError, EOFError):
        return None
    return None if data is None else _decoder.decode(data)


def io_map(split: Split, inputs: Iterable[str], outputs: Iterable[str], state: Mapping[str, str]) -> IoMap:
    taken, given = ({port.name: n for n, port in enumerate(ports)} for ports in (split.inputs, split.outputs))
    feedback = [(given[source], taken[target]) for source, target in state.items()]
    return IoMap([taken[name] for name in inputs], [given[name] for name in outputs], feedback)


def expect(answer: Answer, expected: type[_Expected]) -> _Expected:
    if isinstance(answer, Failure):
        if answer.blame == "bug":
            raise RuntimeError(f"a bug in grt's TEE or recorder: {answer.reason}")
        if answer.blame == "link" and answer.retry_after is not None:
            raise Transient(answer.reason, answer.retry_after)
        raise _ERRORS[answer.blame](answer.reason)
    if not isinstance(answer, expected):
        raise RuntimeError(f"the TEE answered with {type(answer).__name__}, not {expected.__name__}")
    if isinstance(answer, commands.Stepped) and answer.fallbacks:
        warnings.warn(
            f"{LEFT_TO_NUMPY}: {answer.fallbacks} of the sealed job's", RuntimeWarning, stacklevel=1
        )
    return answer


class _Results(NamedTuple):
    ports: Sequence[ValueInfo]
    fetches: list[tuple[int, int, list[Piece]]]  # the offset, size and contents of each window of them


def _plan_results(ports: Sequence[ValueInfo], window_size: int) -> _Results:
    outputs = TensorLayout(math.prod(cast(Shape, port.shape)) * ITEM_SIZES[port.dtype] for port in ports)
    windows = [(at, min(window_size, outputs.size - at)) for at in range(0, outputs.size, window_size)]
    return _Results(ports, [(*window, outputs.pieces(*window)) for window in windows])


def _bytes_of(tensor: NDArray[Any]) -> memoryview:
    return tensor.reshape(-1).view("u1").data


def _death(status: int) -> Exception:
    if limits := process_limits.memory_limits():  # Native libraries abort when an allocation fails.
        return TeeDied(f"the TEE has ended, probably for lack of memory under {limits}; raise the limit")
    if status < 0:
        return TeeDied(f"the TEE was ended by signal {-status}; if memory ran out, free some and try again")
    return RuntimeError(f"the TEE crashed with status {status}")
