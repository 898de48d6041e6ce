"""A model in the GPU's memory, and the tensors that cross between it and the host's window."""

from time import perf_counter

from client_tee.commands import EndToEnd, Ran, Run
from replayer.replay import Replayer
from simgpu.cores import Cores


class Loading:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self.weights = EndToEnd(replayer.views(replayer.recording.weights))


class Inference:
    def __init__(self, replayer: Replayer, cores: Cores, window: memoryview) -> None:
        self.replayer = replayer
        self._recording = replayer.recording
        self._cores = cores
        self._window = window
        self._first_outputs = min(len(window), sum(each.size for each in self._recording.outputs))

    def put(self, offset: int, size: int) -> None:
        if size:
            EndToEnd(self.replayer.views(self._recording.inputs)).copy_in(offset, self._window[:size])

    def run(self, command: Run) -> Ran:
        self.put(command.offset, command.size)
        busy, times = self._cores.busy_seconds, []
        if command.layers is None:
            self.replayer.run()
        else:
            for number in range(*command.layers):
                started = perf_counter()
                self.replayer.run(range(number, number + 1))
                times.append(perf_counter() - started)
        if self._complete:
            self.get(0, self._first_outputs)
        return Ran(self._cores.busy_seconds - busy, times)

    def get(self, offset: int, size: int) -> None:
        if not self._complete:
            raise ValueError("there are no outputs before the last layer has run")
        EndToEnd(self.replayer.views(self._recording.outputs)).copy_out(offset, self._window[:size])

    @property
    def _complete(self) -> bool:
        return self.replayer.layers_done == len(self._recording.layers)
