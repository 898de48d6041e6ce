"""A model in the GPU's memory, and the tensors that cross between it and the host's window."""

from collections.abc import Sequence
from functools import lru_cache
from time import perf_counter

from client_tee.commands import EndToEnd, Ran, Run
from replayer.recording import Binding
from replayer.replay import Replayer
from simgpu.gpu import SimulatedGpu


class Crossing:
    def __init__(self, bindings: Sequence[Binding], gpu: SimulatedGpu, window: memoryview) -> None:
        tensors = EndToEnd(binding.size for binding in bindings)
        self.size = tensors.size
        self._pieces = lru_cache(1)(tensors.pieces)
        self._addresses = [binding.address for binding in bindings]
        self._view = gpu.memory.view
        self._window = window

    def put(self, offset: int, size: int) -> None:
        for tensor, start, length, place in self._pieces(offset, size):
            self._view(self._addresses[tensor] + start, length)[:] = self._window[place]

    def get(self, offset: int, size: int) -> None:
        for tensor, start, length, place in self._pieces(offset, size):
            self._window[place] = self._view(self._addresses[tensor] + start, length)


class Loading:
    def __init__(self, replayer: Replayer, gpu: SimulatedGpu, window: memoryview) -> None:
        self.replayer = replayer
        self.weights = Crossing(replayer.recording.weights, gpu, window)


class Inference:
    def __init__(self, replayer: Replayer, gpu: SimulatedGpu, window: memoryview) -> None:
        self.replayer = replayer
        self.inputs = Crossing(replayer.recording.inputs, gpu, window)
        self._outputs = Crossing(replayer.recording.outputs, gpu, window)
        self._first_outputs = min(len(window), self._outputs.size)
        self._layers = len(replayer.recording.layers)
        self._cores = gpu.cores

    def run(self, command: Run) -> Ran:
        self.inputs.put(command.offset, command.size)
        busy, times = self._cores.busy_seconds, []
        if command.layers is None:
            self.replayer.run()
        else:
            for number in range(*command.layers):
                started = perf_counter()
                self.replayer.run(range(number, number + 1))
                times.append(perf_counter() - started)
        if self.replayer.layers_done == self._layers:
            self._outputs.get(0, self._first_outputs)
        return Ran(self._cores.busy_seconds - busy, times)

    def get(self, offset: int, size: int) -> None:
        if self.replayer.layers_done != self._layers:
            raise ValueError("there are no outputs before the last layer has run")
        self._outputs.get(offset, size)
