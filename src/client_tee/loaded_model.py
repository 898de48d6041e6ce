"""A model whose weights are in the GPU's memory, and the running of its entry points."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from time import perf_counter

from client_tee.platforms.interface import Platform
from client_tee.protocol.commands import Get, IoMap, Put, Ran, Run, SetShapes, state_inputs
from client_tee.protocol.in_place import check_updates_in_place
from client_tee.tensor_group import TensorGroup, shaped
from client_tee.tensor_memory import InputsAndOutputs
from gpuspec.hardware import Memory
from gpuspec.skus import SKUS
from replayer.recording import RecordingBody
from replayer.replay import Replayer
from replayer.sizes import BadShape, CheckFailed
from replayer.verify import verify


def verify_on_device(platform: Platform, recording: RecordingBody) -> None:
    """Verifies a recording's actions for the GPU that the TEE has just acquired, and zeroes its caches."""
    identity, memory = platform.identity, platform.gpu.memory
    verify(recording, identity.id, SKUS[identity.sku], memory)
    InputsAndOutputs(recording, memory).zero_caches()


class EntryPoint:
    """A range of a recording's layers that runs alone.

    After its last layer, each (output, input) pair of `state`, given by their indices, is copied, ready for
    the next run. If the run fails, or an output has outgrown its input, none is copied.
    """

    def __init__(
        self, replayer: Replayer, memory: Memory, number: int, state: Sequence[tuple[int, int]]
    ) -> None:
        recording = replayer.recording
        self._copies = [(recording.outputs[output], recording.inputs[target]) for output, target in state]
        reshapes = any(output.shape != target.shape for output, target in self._copies)
        self._sizes = replayer.sizes if replayer.sizes and (replayer.sizes.shapes_vary or reshapes) else None
        for output, target in self._copies:
            fits = output.dtype == target.dtype if replayer.sizes else output.size == target.size
            if not fits:
                raise ValueError("an output cannot become an input of another size or type")
        if replayer.sizes and len({range(len(recording.inputs))[target] for _, target in state}) < len(state):
            raise ValueError("two outputs cannot become the same input")
        self.layers = recording.entry_layers[number]
        self._replayer = replayer
        self._view = memory.view
        self._state = state
        if not self._sizes:  # An output that a run updates in place needs no copy.
            self._copies = [(output, target) for output, target in self._copies if output != target]

    def run(self, layers: range | None = None) -> None:
        """Replays these layers, or all of the entry point's."""
        layers = self.layers if layers is None else layers
        self._replayer.run(layers)
        if layers.stop != self.layers.stop:
            return
        copies = self._copies
        if sizes := self._sizes:
            shapes = {target: sizes.output_shapes[output] for output, target in self._state}
            try:
                sizes.set_input_shapes(shapes)
            except BadShape as error:
                raise BadShape(
                    f"the state has outgrown the recording: {error}; record with wider ranges"
                ) from None
            copies = [
                (shaped(output, sizes.output_shapes[number]), target)
                for (output, target), (number, _) in zip(copies, self._state, strict=True)
            ]
        for output, target in copies:
            size = output.size
            self._view(target.address, size)[:] = self._view(output.address, size)


class LoadingModel:
    """A verified recording whose weights are still arriving from the host."""

    def __init__(self, replayer: Replayer, memory: Memory) -> None:
        self.replayer = replayer
        self.weights = TensorGroup(replayer.recording.weights, memory)


class LoadedModel:
    """A model that is set up, and runs on plain tensors that the host passes through the window."""

    def __init__(
        self,
        replayer: Replayer,
        platform: Platform,
        window: memoryview,
        io_maps: Sequence[IoMap],
        has_sealed_weights: bool = False,
    ) -> None:
        for io_map in io_maps:
            check_updates_in_place(replayer.recording, io_map)
        self.replayer = replayer
        self.has_sealed_weights = has_sealed_weights
        self._memory = platform.gpu.memory
        self._io_maps = io_maps
        self._entry_points = [
            EntryPoint(replayer, self._memory, number, io_map.state) for number, io_map in enumerate(io_maps)
        ]
        self._state_inputs = state_inputs(io_maps)
        # With a size table, these are made anew whenever shapes change.
        self._inputs = [self._input_group(io_map.inputs) for io_map in io_maps]
        outputs = replayer.recording.outputs
        self._outputs = [
            TensorGroup([outputs[index] for index in io_map.outputs], self._memory) for io_map in io_maps
        ]
        self._last_outputs: TensorGroup | None = None
        self._window = window
        self._kernel_stats = platform.kernel_stats

    def set_shapes(self, command: SetShapes) -> None:
        if not self.replayer.sizes:
            raise ValueError("the recording has no size table")
        indices = self._state_inputs if command.part == "state" else self._io_maps[command.entry].inputs
        if len(command.shapes) != len(indices):
            raise BadShape(f"{len(command.shapes)} shapes are given for {len(indices)} inputs")
        self.replayer.sizes.set_input_shapes(dict(zip(indices, command.shapes, strict=True)))
        self._inputs = [self._input_group(io_map.inputs) for io_map in self._io_maps]

    def put(self, command: Put) -> None:
        is_state = command.part == "state"
        tensors = self._input_group(self._state_inputs) if is_state else self._inputs[command.entry]
        tensors.put(command.offset, self._window[command.place :][: command.size])

    def run(self, command: Run) -> Ran:
        entry, sizes = command.entry, self.replayer.sizes
        self._last_outputs = None
        if command.shapes is not None:
            self.set_shapes(SetShapes("inputs", command.shapes, entry))
        if sizes and command.seed:
            sizes.seed(*command.seed)
        self._inputs[entry].put(command.offset, self._window[command.place :][: command.size])
        stats = self._kernel_stats
        busy_before = stats.busy_seconds if stats else 0.0
        try:
            ran = self._replay(self._entry_points[entry], command.layers)
        except CheckFailed as failure:
            return Ran(0.0, [], failed_check=failure.check)
        if self.replayer.layers_done == self._entry_points[entry].layers.stop:
            if sizes and sizes.shapes_vary:
                ran.shapes = sizes.output_shapes
                bindings = self.replayer.recording.outputs
                returned = [
                    shaped(bindings[index], ran.shapes[index]) for index in self._io_maps[entry].outputs
                ]
                self._outputs[entry] = TensorGroup(returned, self._memory)
            outputs = self._last_outputs = self._outputs[entry]
            outputs.get(0, self._window[: outputs.size])
        if stats:
            ran.kernel_seconds = stats.busy_seconds - busy_before
            ran.fallbacks = stats.fallbacks
            if self.has_sealed_weights and ran.fallbacks:  # A reason could quote a weight.
                ran.fallbacks = [f"{len(ran.fallbacks)} jobs of a model with sealed weights"]
        return ran

    def get(self, command: Get) -> None:
        tensors = self._input_group(self._state_inputs) if command.part == "state" else self._last_outputs
        if tensors is None:
            raise ValueError("there are no outputs before the last layer has run")
        tensors.get(command.offset, self._window[: command.size])

    def _replay(self, entry_point: EntryPoint, layers: tuple[int, int] | None) -> Ran:
        """Runs a whole entry point, or else the given layers, and then reports on each of those."""
        ran = Ran(0.0, [])
        if layers is None:
            entry_point.run()
            return ran
        # Which jobs ran, and on what sizes, could tell of sealed weights.
        stats = None if self.has_sealed_weights else self._kernel_stats
        fallbacks = []
        for number in range(*layers):
            with stats.watching_fallbacks() if stats else nullcontext([]) as watched:
                started = perf_counter()
                entry_point.run(range(number, number + 1))
                ran.layer_seconds.append(perf_counter() - started)
            counts = Counter(watched).items()
            fallbacks.append([job if count == 1 else f"{job} ({count} times)" for job, count in counts])
        ran.layer_fallbacks = fallbacks if stats else None
        return ran

    def _input_group(self, indices: Sequence[int]) -> TensorGroup:
        """Returns these inputs, with the shapes that they have now."""
        bindings, sizes = self.replayer.recording.inputs, self.replayer.sizes
        return TensorGroup(
            [
                shaped(bindings[index], sizes.input_shapes[index]) if sizes else bindings[index]
                for index in indices
            ],
            self._memory,
        )
