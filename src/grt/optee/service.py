"""Carries out the TEE's commands by calls to the secure world, so that the host uses both platforms alike."""

import math
import traceback
from collections.abc import Sequence
from time import perf_counter

from client_tee.protocol import commands
from client_tee.protocol.commands import Answer, Command, Done, Failure, IoMap, Ran
from client_tee.protocol.in_place import check_updates_in_place
from gpushim.messages import Blame, Failed
from gpuspec.shaders import ITEM_SIZES
from grt.errors import InputError, TeeDied
from grt.optee import layout
from grt.optee.guest import BUS_ERROR, Guest
from grt.optee.pseudo_ta import PseudoTa, ReplayerError, Status, Transfer
from grt_trust.errors import Malformed
from grt_trust.signed_file import unverified_body
from replayer.recording import RecordingBody
from replayer.verify import RECORDING, parse_verified
from simgpu.shader_cores import ShaderCores

_BLAME: dict[Status, Blame] = {Status.REFUSED: "trust", Status.DIVERGED: "gpu", Status.MISUSE: "bug"}
_WORD_SIZE = 4


class SecureWorldService:
    def __init__(self, guest: Guest, cores: ShaderCores, window: memoryview) -> None:
        self._guest = guest
        self._replayer = PseudoTa(guest)
        self._cores = cores
        self._window = window
        self._recording: RecordingBody | None = None  # the host's own reading of the one that is open
        self._io_maps: Sequence[IoMap] = ()
        self._state_inputs: list[int] = []
        self._last_outputs: Sequence[int] = ()

    def answer(self, command: Command) -> Answer:
        try:
            return self._execute(command) or Done()
        except ReplayerError as error:
            return Failure(Failed(_BLAME.get(error.status, "input"), str(error)))
        except (InputError, Malformed) as error:
            return Failure(Failed("input", str(error)))
        except TeeDied as error:
            return Failure(Failed("gpu", str(error)), fatal=True)
        except Exception as error:  # The machine may be in the middle of a call, so it cannot go on.
            return Failure(Failed("bug", "".join(traceback.format_exception(error))), fatal=True)

    def _execute(self, command: Command) -> Answer | None:
        replayer = self._replayer
        match command:
            case commands.Run() as run:
                return self._run(run)
            case commands.Put(part, offset, size, entry, place):
                tensors = () if part == "weights" else self._inputs(part, entry)
                transfer = Transfer.PUT_WEIGHTS if part == "weights" else Transfer.PUT_INPUTS
                replayer.put(transfer, tensors, offset, self._window[place : place + size])
            case commands.Get(offset, size, "state"):
                replayer.get(Transfer.GET_INPUTS, self._state_inputs, offset, self._window[:size])
            case commands.Get(offset, size):
                replayer.get(Transfer.GET_OUTPUTS, self._last_outputs, offset, self._window[:size])
            case commands.SetShapes(part, shapes, entry):
                replayer.set_shapes(self._inputs(part, entry), shapes)
            case commands.Open(data):
                replayer.open(data)
                self._recording = opened = parse_verified(unverified_body(RECORDING, data))
                return commands.Opened(opened.input_spec, [layer.label for layer in opened.layers])
            case commands.Load(skeleton_hash, seal_id):
                replayer.load(skeleton_hash, seal_id)
            case commands.SetUp(io_maps):
                replayer.set_up()
                assert self._recording
                for io_map in io_maps:
                    check_updates_in_place(self._recording, io_map)
                self._io_maps = io_maps
                self._state_inputs = commands.state_inputs(io_maps)
            case commands.Unload():
                replayer.unload()
            case commands.BeginSealing(skeleton_hash):
                return commands.Bytes(replayer.begin_sealing(skeleton_hash))
            case commands.EncryptForDevice(data, weights=True):
                return commands.Bytes(replayer.seal(data))
            case commands.DecryptForDevice(encrypted, weights=True):
                replayer.unseal(encrypted)
            case commands.BusAccess() as access if access.kind not in ("power", "clock"):
                return self._access_as_root(access)
            case _:
                raise InputError(
                    f"the platform optee only replays and seals weights, and has no command "
                    f"{type(command).__name__} yet; use the platform process"
                )
        return None

    def _inputs(self, part: str, entry: int) -> Sequence[int]:
        return self._state_inputs if part == "state" else self._io_maps[entry].inputs

    def _run(self, command: commands.Run) -> Ran:
        replayer, recording, io_map = self._replayer, self._recording, self._io_maps[command.entry]
        if recording is None:
            raise RuntimeError("Run is out of turn")
        if command.shapes is not None:
            replayer.set_shapes(io_map.inputs, command.shapes)
        if recording.size_table and command.seed:
            replayer.seed(*command.seed)
        last_chunk = self._window[command.place :][: command.size]
        replayer.put(Transfer.PUT_INPUTS, io_map.inputs, command.offset, last_chunk)
        layers = recording.entry_layers[command.entry]
        ran, busy_before = Ran(0.0, []), self._cores.busy_seconds
        try:
            if command.layers is None:
                replayer.run(layers.start, layers.stop, io_map.state)
            else:
                for number in range(*command.layers):
                    started = perf_counter()
                    replayer.run(number, number + 1, io_map.state)
                    ran.layer_seconds.append(perf_counter() - started)
        except ReplayerError as error:
            if error.status is not Status.CHECK_FAILED:
                raise
            return Ran(0.0, [], failed_check=replayer.failed_check())
        ran.kernel_seconds = self._cores.busy_seconds - busy_before
        if command.layers is None or command.layers[1] == layers.stop:
            ran.shapes = replayer.output_shapes() if recording.size_table else None
            shapes = ran.shapes or [binding.shape for binding in recording.outputs]
            size = sum(
                math.prod(shapes[index]) * ITEM_SIZES[recording.outputs[index].dtype]
                for index in io_map.outputs
            )
            self._last_outputs = io_map.outputs
            replayer.get(Transfer.GET_OUTPUTS, io_map.outputs, 0, self._window[:size])
        return ran

    def _access_as_root(self, access: commands.BusAccess) -> Answer:
        """Has root in the guest's Linux make the access through /dev/mem, a word at a time."""
        writing = access.kind.startswith("write")
        if access.kind.endswith("register"):
            start, words = layout.GPU_REGISTERS_BASE + access.address, [access.value]
        else:
            start, words = access.address, self._window[: access.value].cast("I").tolist()
        lines = [
            f"devmem {start + _WORD_SIZE * number:#x} 32 {word if writing else ''}"
            for number, word in enumerate(words)
        ]
        status, output = self._guest.shell("\n".join(["set -e", *lines]))
        if status == BUS_ERROR:
            return Failure(Failed("trust", f"root in Linux gets a bus error at {start:#x}"))
        if status:
            raise InputError(f"root in Linux cannot try {start:#x}: {output.strip()}")
        values = [int(word, 16) for word in output.split()]
        if access.kind == "read memory":
            self._window[: access.value] = b"".join(value.to_bytes(_WORD_SIZE, "little") for value in values)
        return commands.BusValue(values[0] if access.kind == "read register" else 0)
