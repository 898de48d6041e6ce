"""Finds the ranges of the GPU's memory that a recording's inputs and outputs take, so as to zero them."""

from collections.abc import Iterable

from gpushim.page_deltas import Range, merged
from gpuspec.hardware import Memory
from replayer.recording import RecordingBody, TensorBinding


class InputsAndOutputs:
    """Each place counts once. A *cache* is an input that is updated in place, and may be mostly unused."""

    def __init__(self, recording: RecordingBody, memory: Memory) -> None:
        inputs, outputs = set(recording.inputs), set(recording.outputs)
        self._caches = _ranges(inputs & outputs)
        self._others = _ranges(inputs ^ outputs)
        self._memory = memory

    def zero_caches(self) -> None:
        """Also tells the memory that they are sparse, so it is worth calling before their first use."""
        for address, size in self._caches:
            self._memory.zero(address, size, sparse=True)

    def zero(self) -> None:
        self.zero_caches()
        for address, size in self._others:
            self._memory.zero(address, size)


def _ranges(bindings: Iterable[TensorBinding]) -> list[Range]:
    return merged((binding.address, binding.size) for binding in bindings)
