"""Finds the ranges of the GPU's memory that a recording's inputs and outputs take, so as to zero them."""

from collections.abc import Iterable

from gpushim.page_deltas import Range, merged, whole_pages
from gpuspec.hardware import Memory
from gpuspec.pagetables import PAGE_SIZE
from replayer.actions import WriteMemory
from replayer.recording import RecordingBody, TensorBinding


class InputsAndOutputs:
    """Each place counts once. A *cache* is an input that is updated in place, and may be mostly unused."""

    def __init__(self, recording: RecordingBody, memory: Memory) -> None:
        inputs, outputs = set(recording.inputs), set(recording.outputs)
        self._caches = _ranges(inputs & outputs)
        self._others = _ranges(inputs ^ outputs)
        self._scratch: list[Range] = []
        self._memory = memory

    def find_scratch(self, recording: RecordingBody) -> None:
        """Has `zero` take in the memory for intermediate results too. Call it right after the set-up.

        A recording does not name that. It is among the pages that are still blank, and have no other use.
        """
        actions = (action for _, segment in recording.segments() for action in segment.actions)
        used = [(each.address, len(each.data)) for each in actions if isinstance(each, WriteMemory)]
        used += _ranges(recording.weights) + self._caches + self._others
        start, blank_page, blank = self._memory.base, bytes(PAGE_SIZE), []
        for address, size in [*whole_pages(used), (start + recording.memory_needed, 0)]:
            gap = self._memory.view(start, max(address - start, 0))
            for offset in range(0, len(gap), PAGE_SIZE):
                if blank_page.startswith(page := gap[offset : offset + PAGE_SIZE]):
                    blank.append((start + offset, len(page)))
            start = address + size
        self._scratch = merged(blank)

    def zero_scratch(self) -> None:
        for address, size in self._scratch:
            self._memory.zero(address, size)

    def zero_caches(self) -> None:
        """Also tells the memory that they are sparse, so it is worth calling before their first use."""
        for address, size in self._caches:
            self._memory.zero(address, size, sparse=True)

    def zero(self) -> None:
        self.zero_caches()
        self.zero_scratch()
        for address, size in self._others:
            self._memory.zero(address, size)


def _ranges(bindings: Iterable[TensorBinding]) -> list[Range]:
    return merged((binding.address, binding.size) for binding in bindings)
