"""A model whose weights are in the GPU's memory, and the copying of tensors into and out of that memory."""

from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple

from client_tee.platforms.interface import Platform
from client_tee.protocol.commands import Get, IoMap, Put, Ran, Run
from client_tee.protocol.tensor_layout import TensorLayout
from gpuspec.hardware import Memory
from replayer.recording import TensorBinding
from replayer.replay import Replayer


class TensorGroup:
    """Tensors in the GPU's memory that are read and written as one run of bytes, in their order."""

    def __init__(self, bindings: Sequence[TensorBinding], memory: Memory) -> None:
        layout = TensorLayout(binding.size for binding in bindings)
        self.size = layout.size
        self._pieces = lru_cache(1)(layout.pieces)  # Each inference asks for the same range.
        self._extents = [(binding.address, binding.size) for binding in bindings]
        self._view = memory.view

    def put(self, offset: int, source: memoryview) -> None:
        for tensor, start, length, place in self._pieces(offset, len(source)):
            self._view(self._extents[tensor][0] + start, length)[:] = source[place]

    def get(self, offset: int, target: memoryview) -> None:
        for tensor, start, length, place in self._pieces(offset, len(target)):
            target[place] = self._view(self._extents[tensor][0] + start, length)

    def read(self) -> bytes:
        return b"".join([self._view(*extent) for extent in self._extents])


class EntryPoint:
    """A range of a recording's layers that runs alone.

    After its last layer, each (output, input) pair of `state` is copied, ready for the next run.
    """

    def __init__(
        self,
        replayer: Replayer,
        memory: Memory,
        number: int,
        state: Sequence[tuple[TensorBinding, TensorBinding]],
    ) -> None:
        if any(output.size != target.size for output, target in state):
            raise ValueError("an output cannot become an input of another size")
        self.layers = replayer.recording.parts[number]
        self._replayer = replayer
        self._view = memory.view
        self._copies = [(output.address, target.address, output.size) for output, target in state]

    def run(self, layers: range | None = None) -> None:
        """Replays these layers, or all of the entry point's."""
        layers = self.layers if layers is None else layers
        self._replayer.run(layers)
        if layers.stop == self.layers.stop:
            for source, target, size in self._copies:
                self._view(target, size)[:] = self._view(source, size)


class LoadingModel:
    """A verified recording whose weights are still arriving from the host."""

    def __init__(self, replayer: Replayer, memory: Memory) -> None:
        self.replayer = replayer
        self.weights = TensorGroup(replayer.recording.weights, memory)


class _MappedEntryPoint(NamedTuple):
    entry_point: EntryPoint
    inputs: TensorGroup
    outputs: TensorGroup


class LoadedModel:
    """A model that is set up, and runs on plain tensors that the host passes through the window."""

    def __init__(
        self, replayer: Replayer, platform: Platform, window: memoryview, io_maps: Sequence[IoMap]
    ) -> None:
        self.replayer = replayer
        memory = platform.gpu.memory
        inputs, outputs = replayer.recording.inputs, replayer.recording.outputs
        self._entry_points: list[_MappedEntryPoint] = []
        for number, io_map in enumerate(io_maps):
            state = [(outputs[source], inputs[target]) for source, target in io_map.state]
            self._entry_points.append(
                _MappedEntryPoint(
                    EntryPoint(replayer, memory, number, state),
                    TensorGroup([inputs[index] for index in io_map.inputs], memory),
                    TensorGroup([outputs[index] for index in io_map.outputs], memory),
                )
            )
        state_inputs = sorted({target for io_map in io_maps for _, target in io_map.state})
        self._state = TensorGroup([inputs[index] for index in state_inputs], memory)
        self._last_outputs: TensorGroup | None = None
        self._window = window
        self._kernel_stats = platform.kernel_stats

    def put(self, command: Put) -> None:
        tensors = self._state if command.part == "state" else self._entry_points[command.entry].inputs
        tensors.put(command.offset, self._window[: command.size])

    def run(self, command: Run) -> Ran:
        entry_point, inputs, outputs = self._entry_points[command.entry]
        self._last_outputs = None
        inputs.put(command.offset, self._window[: command.size])
        stats = self._kernel_stats
        busy_before = stats.busy_seconds if stats else 0.0
        layer_seconds = []
        if command.layers is None:
            entry_point.run()
        else:
            for number in range(*command.layers):
                started = perf_counter()
                entry_point.run(range(number, number + 1))
                layer_seconds.append(perf_counter() - started)
        if self.replayer.layers_done == entry_point.layers.stop:
            self._last_outputs = outputs
            outputs.get(0, self._window[: outputs.size])
        if stats is None:
            return Ran(0.0, layer_seconds)
        return Ran(stats.busy_seconds - busy_before, layer_seconds, stats.fallbacks)

    def get(self, command: Get) -> None:
        tensors = self._state if command.part == "state" else self._last_outputs
        if tensors is None:
            raise ValueError("there are no outputs before the last layer has run")
        tensors.get(command.offset, self._window[: command.size])
