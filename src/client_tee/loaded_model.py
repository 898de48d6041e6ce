"""A model in the GPU's memory, and the tensors that cross into and out of it."""

from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter

from client_tee.protocol.commands import Get, IoMap, Put, Ran, Run
from client_tee.protocol.tensor_layout import TensorLayout
from replayer.recording import TensorBinding
from replayer.replay import Replayer
from simgpu.gpu import SimulatedGpu


class TensorGroup:
    """Some tensors, as if they lay end to end."""

    def __init__(self, bindings: Sequence[TensorBinding], gpu: SimulatedGpu) -> None:
        tensors = TensorLayout(binding.size for binding in bindings)
        self.size = tensors.size
        self._pieces = lru_cache(1)(tensors.pieces)
        self._extents = [(binding.address, binding.size) for binding in bindings]
        self._view = gpu.memory.view

    def put(self, offset: int, source: memoryview) -> None:
        for tensor, start, length, place in self._pieces(offset, len(source)):
            self._view(self._extents[tensor][0] + start, length)[:] = source[place]

    def get(self, offset: int, target: memoryview) -> None:
        for tensor, start, length, place in self._pieces(offset, len(target)):
            target[place] = self._view(self._extents[tensor][0] + start, length)

    def read(self) -> bytes:
        return b"".join([self._view(*extent) for extent in self._extents])


class EntryPoint:
    """One part of a recording's layers, after which some outputs become inputs."""

    def __init__(
        self,
        replayer: Replayer,
        gpu: SimulatedGpu,
        number: int,
        feedback: Sequence[tuple[TensorBinding, TensorBinding]],
    ) -> None:
        if any(output.size != target.size for output, target in feedback):
            raise ValueError("an output cannot become an input of another size")
        self.layers = replayer.recording.parts[number]
        self._replayer = replayer
        self._view = gpu.memory.view
        self._copies = [(output.address, target.address, output.size) for output, target in feedback]

    def run(self, layers: range | None = None) -> None:
        layers = self.layers if layers is None else layers
        self._replayer.run(layers)
        if layers.stop == self.layers.stop:
            for source, target, size in self._copies:
                self._view(target, size)[:] = self._view(source, size)


class LoadingModel:
    def __init__(self, replayer: Replayer, gpu: SimulatedGpu) -> None:
        self.replayer = replayer
        self.weights = TensorGroup(replayer.recording.weights, gpu)


class LoadedModel:
    """On the host's own tensors, which cross through its window."""

    def __init__(
        self, replayer: Replayer, gpu: SimulatedGpu, window: memoryview, io_maps: Sequence[IoMap]
    ) -> None:
        self.replayer = replayer
        inputs, outputs = replayer.recording.inputs, replayer.recording.outputs
        self._entries = [
            (
                EntryPoint(
                    replayer, gpu, number, [(outputs[source], inputs[target]) for source, target in it.state]
                ),
                TensorGroup([inputs[each] for each in it.inputs], gpu),
                TensorGroup([outputs[each] for each in it.outputs], gpu),
            )
            for number, it in enumerate(io_maps)
        ]
        state = sorted({target for io_map in io_maps for _, target in io_map.state})
        self._state = TensorGroup([inputs[each] for each in state], gpu)
        self._results: TensorGroup | None = None
        self._window = window
        self._cores = gpu.cores

    def put(self, command: Put) -> None:
        tensors = self._state if command.part == "state" else self._entries[command.entry][1]
        tensors.put(command.offset, self._window[: command.size])

    def run(self, command: Run) -> Ran:
        entry, inputs, outputs = self._entries[command.entry]
        self._results = None
        inputs.put(command.offset, self._window[: command.size])
        busy, times = self._cores.busy_seconds, []
        if command.layers is None:
            entry.run()
        else:
            for number in range(*command.layers):
                started = perf_counter()
                entry.run(range(number, number + 1))
                times.append(perf_counter() - started)
        if self.replayer.layers_done == entry.layers.stop:
            self._results = outputs
            outputs.get(0, self._window[: outputs.size])
        return Ran(self._cores.busy_seconds - busy, times, self._cores.engine.fallbacks)

    def get(self, command: Get) -> None:
        tensors = self._state if command.part == "state" else self._results
        if tensors is None:
            raise ValueError("there are no outputs before the last layer has run")
        tensors.get(command.offset, self._window[: command.size])
