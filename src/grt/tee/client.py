"""Defines `Tee`, which starts a TEE process and loads and runs models in it.

Commands travel over the process's stdin and stdout. Tensors travel through the window, a block of shared
memory, in as many chunks as they need.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import msgspec

from client_tee.protocol import commands
from client_tee.protocol.commands import MAX_WEIGHT_CHUNK, WINDOW_SIZE, Answer, Command, Done, IoMap
from gpuspec.shaders import Shape
from grt import engine_build
from grt.errors import GpuError, TeeDied, require_workable_limits
from grt.home.folder import Home
from grt.home.revocation_changes import RevocationChanges
from grt.tee import environment
from grt.tee.connection import ExpectedAnswer, expect, receive, round_trip, send, send_settings
from grt.tee.free_memory import require_room_for
from grt.tee.launch import launch
from grt.tee.platforms import DEFAULT_PLATFORM, choose_platform, require_usable
from grt.tensors.chunks import bytes_of, chunks_of
from grt_trust.os import process_limits
from grt_trust.os.framing import MAX_FRAME
from grt_trust.os.memory_files import FileSeal, seal
from simgpu.clock import Timing
from simgpu.settings import SimulatorSettings

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from grt.model import Split

MAX_RECORDING_SIZE = MAX_FRAME - 64  # The rest of a frame holds the command that carries the recording.
LEFT_TO_NUMPY = "PyTorch refused some jobs, so they ran slowly on numpy instead of the card"

# The TEE copies one chunk out of the window while the host copies the next in, and both stay in the cache.
_CHUNK_SIZE = 2 << 20
_CHUNKS_IN_WINDOW = 4

_COMMANDS_THAT_KEEP_THE_MODEL = (
    commands.Run,
    commands.Put,
    commands.Get,
    commands.SetShapes,
    commands.BusAccess,
)
_COMMANDS_THAT_JUDGE = commands.Open | commands.Record | commands.Deliver | commands.BeginJob | commands.Relay


class Tee:
    """A TEE process with one GPU. It boots in the background. Use it from one thread at a time."""

    def __init__(
        self,
        home: Home,
        engine: str | None = None,
        detached: bool = False,
        timing: Timing | None = None,
        seed: int | None = None,
        platform: str = DEFAULT_PLATFORM,
    ) -> None:
        """Starts the process. A `detached` TEE may outlive this one, so it does not share its stderr.

        `timing` and `seed` are the simulated GPU's, in place of those that the environment gives.
        """
        memory_mib = environment.secure_memory_mib()
        timing = timing or environment.gpu_timing()
        seed = environment.gpu_seed() if seed is None else seed
        require_workable_limits()
        home.ensure()
        self.engine = engine_build.choose(engine)
        self.platform = choose_platform(platform)
        command = require_usable(self.platform, self.engine.name)
        if self.platform != "process":  # A process TEE asks for its endorsement, if it lacks one.
            from grt.measuring.installation import tee_measurement

            home.endorse_if_development(tee_measurement(self.engine.code()))
        self._home = home
        simulator = SimulatorSettings(self.engine, memory_mib, environment.injected_fault(), timing, seed)
        self._revocations = RevocationChanges(home)
        process = launch(command, quiet=detached)
        self._child = process.child
        with process.window_file as window:
            window.truncate(process_limits.fitting_file_size(WINDOW_SIZE))
            seal(window.fileno(), FileSeal.SHRINK | FileSeal.SEAL)
            self.window = memoryview(mmap.mmap(window.fileno(), 0))
            settings = commands.TeeSettings(
                home=bytes(home.folder),
                window_fd=window.fileno(),
                debug=environment.debug(),
                platform=msgspec.Raw(msgspec.json.encode(simulator)),
            )
            self._window_file = os.fdopen(os.dup(window.fileno()), "rb") if detached else None
        send_settings(self._child.stdin.fileno(), settings)
        self._chunk_size = min(_CHUNK_SIZE, len(self.window) // _CHUNKS_IN_WINDOW)
        self._split: Split | None = None
        self._io_maps: Sequence[IoMap] = ()
        self.layers: Sequence[str] = ()  # The label of each layer in the open recording.
        # These describe the last run.
        self.output_shapes: Sequence[Shape] = ()  # It is empty unless some shape varies.
        self.kernel_seconds = 0.0
        self.layer_seconds: Sequence[float] = ()
        self.layer_fallbacks: list[list[str]] | None = None  # of the last run, as in `commands.Ran`
        self.fallbacks: list[str] = []  # The jobs that the cuda engine left to numpy, each with the reason.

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
        """The model that is ready to run, if there is one."""
        return self._split if self.alive else None

    @property
    def descriptors(self) -> list[int]:
        """The file descriptors that another process needs to take over a detached TEE: pipes, then window."""
        return [file.fileno() for file in (self._child.stdin, self._child.stdout, self._window_file) if file]

    def disown(self) -> None:
        """Leaves the TEE running for another process that holds its descriptors."""
        self._child.disown()

    def close(self) -> None:
        self._child.close()
        if self._window_file:
            self._window_file.close()

    def kill(self) -> None:
        self._child.kill()

    def exchange(self, command: Command) -> Answer:
        """Sends a command, after any new revocations that bear on it. Returns its answer, or `Failure`."""
        follows = self.platform == "process" and isinstance(command, _COMMANDS_THAT_JUDGE)
        for data in self._revocations.take() if follows else ():
            if isinstance(answer := self._round_trip(commands.TakeRevocations([data])), commands.Failure):
                return answer
        return self._round_trip(command)

    def _round_trip(self, command: Command) -> Answer:
        try:
            answer = round_trip(self._child.stdin.fileno(), self._child.stdout.fileno(), command)
            if isinstance(answer, commands.Unendorsed):
                self._home.endorse_if_development(answer.measurement)
                return self._round_trip(command)
        except BaseException:
            self.kill()  # Otherwise this command's answer would be taken for the next one's.
            raise
        return self._require_alive(answer)

    def invoke(self, command: Command, expected: type[ExpectedAnswer]) -> ExpectedAnswer:
        """Sends a command and returns its answer. A failure in the TEE is raised as a `grt.Error`."""
        if not isinstance(command, _COMMANDS_THAT_KEEP_THE_MODEL):
            self._split = None
        return expect(self.exchange(command), expected)

    def require_room(self, weight_bytes: int) -> None:
        require_room_for(weight_bytes)

    def open(self, recording: bytes) -> bytes:
        """Has the TEE verify a recording. Returns its input spec, which `Model.split_as` takes."""
        opened = self.invoke(commands.Open(recording), commands.Opened)
        self.layers = opened.layers
        return opened.input_spec

    def load(
        self,
        split: Split,
        io_maps: Sequence[IoMap] = (),
        on_progress: Callable[[int, int], object] | None = None,
    ) -> None:
        """Sends the weights for the open recording, and replays its set-up.

        Without `io_maps`, the model has one entry point, which takes all inputs and gives all outputs.
        `on_progress` is given the bytes of plain weights that have been sent, and their total.
        """
        require_room_for(split.weight_bytes)
        if not io_maps:
            io_maps = [IoMap(list(range(len(split.inputs))), list(range(len(split.outputs))), state=[])]
        if split.sealed:
            self.invoke(commands.Load(_skeleton_hash(split), split.sealed.seal_id), Done)
            for chunk in split.sealed.read():
                self.invoke(commands.DecryptForDevice(chunk, weights=True), Done)
        else:
            self.invoke(commands.Load(_skeleton_hash(split)), Done)
            weights = _reporting(split, on_progress) if on_progress else split.weights()
            self.invoke(self._stream_tensors("weights", weights), Done)
        self.invoke(commands.SetUp(list(io_maps)), Done)
        self._io_maps = io_maps
        self._split = split

    def seal_weights(self, split: Split) -> tuple[bytes, Iterator[bytes]]:
        """Unloads any model, and begins to seal a split's weights. Returns the seal id, and the chunks.

        Each chunk is sealed as it is asked for. All but the last hold `MAX_WEIGHT_CHUNK` bytes of weights.
        """
        seal_id = self.invoke(commands.BeginSealing(_skeleton_hash(split)), commands.Bytes).data
        return seal_id, (
            self.invoke(commands.EncryptForDevice(chunk, weights=True), commands.Bytes).data
            for chunk in chunks_of(split.weights(), MAX_WEIGHT_CHUNK)
        )

    def put_state(self, tensors: Sequence[NDArray[Any]]) -> None:
        """Overwrites the first state inputs with these tensors."""
        if self._split and self._split.has_ranges:
            self.invoke(commands.SetShapes("state", [tensor.shape for tensor in tensors]), Done)
        self.invoke(self._stream_tensors("state", tensors), Done)

    def zero_state(self, offset: int, size: int) -> None:
        """Overwrites these bytes of the state inputs with zeros."""
        for start in range(0, size, len(self.window)):
            chunk_size = min(len(self.window), size - start)
            self.window[:chunk_size] = bytes(chunk_size)
            self.invoke(commands.Put("state", offset + start, chunk_size), Done)

    def get_state(self, size: int) -> bytes:
        """Returns the first `size` bytes of the state inputs."""
        chunks = []
        for offset in range(0, size, len(self.window)):
            chunk_size = min(len(self.window), size - offset)
            self.invoke(commands.Get(offset, chunk_size, "state"), Done)
            chunks.append(bytes(self.window[:chunk_size]))
        return b"".join(chunks)

    def run(
        self,
        inputs: Sequence[NDArray[Any]],
        layers: range | None = None,
        entry: int = 0,
        seed: tuple[int | None, int] | None = None,
    ) -> dict[str, NDArray[Any]]:
        """Replays an entry point on inputs from `grt.model.inputs.conform`, and returns its outputs.

        With `layers`, only those run, and each is timed in `layer_seconds`. They either start at 0, or take
        no inputs and go on where the last call stopped. There are no outputs until the last layer has run.
        `seed` is as in `commands.Run`. A size that the model cannot take raises `SizeRefused`.
        """
        import numpy as np

        if self._split is None:
            raise RuntimeError("no model is loaded")
        split = self._split
        shapes = [tensor.shape for tensor in inputs] if split.has_ranges and inputs else None
        last = self._stream_tensors("inputs", inputs, entry, shapes)
        span = (layers.start, layers.stop) if layers else None
        unsent = None if last.offset else shapes
        run = commands.Run(last.offset, last.size, span, entry, unsent, seed, last.place)
        try:
            ran = self.invoke(run, commands.Ran)
        except GpuError:
            self._split = None  # The TEE has reset its GPU.
            raise
        if ran.failed_check:
            raise split.explain(ran.failed_check)
        self.kernel_seconds = ran.kernel_seconds
        self.layer_seconds = ran.layer_seconds
        self.fallbacks = ran.fallbacks
        self.layer_fallbacks = ran.layer_fallbacks
        if layers and layers.stop < len(self.layers):
            return {}
        self.output_shapes = ran.shapes or ()
        outputs = {}
        for index in self._io_maps[entry].outputs:
            info = split.outputs[index]
            outputs[info.name] = np.empty(
                ran.shapes[index] if ran.shapes else cast(Shape, info.shape), info.dtype
            )
        self._fetch_outputs(list(outputs.values()))
        return outputs

    def abandon(self) -> None:
        """Ends an unfinished recording or load, and has the GPU scrubbed and unlocked."""
        with contextlib.suppress(TeeDied):
            if self.alive:
                self.invoke(commands.Unload(), Done)

    def _stream_tensors(
        self,
        part: Literal["weights", "inputs", "state"],
        tensors: Iterable[NDArray[Any]],
        entry: int = 0,
        input_shapes: list[Shape] | None = None,
    ) -> commands.Put:
        """Sends tensors in chunks. The last stays in the window, and the command to fetch it is returned.

        `input_shapes` are sent only if there is a chunk before the last.
        """
        window, chunk_size = self.window, self._chunk_size
        sent = filled = place = unanswered = 0
        answers = []
        try:
            for tensor in tensors:
                rest = bytes_of(tensor)
                while rest:
                    if filled == chunk_size:
                        if input_shapes and not sent:
                            unanswered += 1
                            send(
                                self._child.stdin.fileno(), commands.SetShapes("inputs", input_shapes, entry)
                            )
                        unanswered += 1
                        send(self._child.stdin.fileno(), commands.Put(part, sent, filled, entry, place))
                        sent, filled = sent + filled, 0
                        place = sent % (_CHUNKS_IN_WINDOW * chunk_size)
                        while unanswered >= _CHUNKS_IN_WINDOW:
                            answers.append(receive(self._child.stdout.fileno()))
                            unanswered -= 1
                    taken = min(len(rest), chunk_size - filled)
                    window[place + filled : place + filled + taken] = rest[:taken]
                    rest = rest[taken:]
                    filled += taken
            answers += [receive(self._child.stdout.fileno()) for _ in range(unanswered)]
        except BaseException:
            if unanswered:
                self.kill()  # Otherwise those answers would be taken for the next commands'.
            raise
        for answer in answers:
            expect(self._require_alive(answer), Done)
        return commands.Put(part, sent, filled, entry, place)

    def _fetch_outputs(self, outputs: Sequence[NDArray[Any]]) -> None:
        """Fills the arrays with the last run's outputs, whose first chunk `Run` has left in the window."""
        window = self.window
        offset = taken = 0
        for output in outputs:
            rest = bytes_of(output)
            while rest:
                if taken == len(window):
                    offset, taken = offset + taken, 0
                    left = sum(each.nbytes for each in outputs) - offset
                    self.invoke(commands.Get(offset, min(left, len(window))), Done)
                size = min(len(rest), len(window) - taken)
                rest[:size] = window[taken : taken + size]
                rest = rest[size:]
                taken += size

    def _require_alive(self, answer: Answer | None) -> Answer:
        if answer is None:
            raise _error_for_exit(self._child.exit_status())
        if isinstance(answer, commands.Failure) and answer.fatal:
            self._child.close()
            if answer.cause.blame == "gpu":
                raise TeeDied(answer.cause.reason)
        return answer


def io_map(split: Split, inputs: Iterable[str], outputs: Iterable[str], state: Mapping[str, str]) -> IoMap:
    """Turns an entry point's tensors from names into indices. `state` maps outputs to inputs."""
    input_index = {info.name: index for index, info in enumerate(split.inputs)}
    output_index = {info.name: index for index, info in enumerate(split.outputs)}
    return IoMap(
        [input_index[name] for name in inputs],
        [output_index[name] for name in outputs],
        [(output_index[source], input_index[target]) for source, target in state.items()],
    )


def _skeleton_hash(split: Split) -> str:
    return hashlib.sha256(split.skeleton).hexdigest()


def _reporting(split: Split, on_progress: Callable[[int, int], object]) -> Iterator[NDArray[Any]]:
    done = 0
    for weight in split.weights():
        yield weight
        done += weight.nbytes
        on_progress(done, split.weight_bytes)


def _error_for_exit(status: int) -> Exception:
    if limits := process_limits.memory_limits():  # Native libraries abort when an allocation fails.
        return TeeDied(f"the TEE has ended, probably for lack of memory under {limits}; raise the limit")
    if status < 0:
        return TeeDied(f"the TEE was ended by signal {-status}; if memory ran out, free some and try again")
    return RuntimeError(f"the TEE crashed with status {status}")
