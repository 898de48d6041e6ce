"""The job manager's cache: a chain that has run is not decoded again.

An entry goes when any translation is invalidated, and is used only while memory holds the very
descriptors and code that it was decoded from. So it can change the speed of a run, and nothing else.
"""

import bisect
from collections.abc import Hashable, Iterable

from gpuspec import jobs
from gpuspec.faults import ExceptionCode
from simgpu.engine import Kernel
from simgpu.memory import PhysicalMemory
from simgpu.shader_cores import ShaderCores

Extent = tuple[int, int]  # a physical address and a size

_MAX_JOBS = 1 << 16  # in one cache
_MAX_GAP = 128  # descriptors and shaders are aligned, and one comparison is cheaper than two
_DONE = jobs.OUTCOME.pack(ExceptionCode.DONE, 0, 0)


class ChainTrace:
    """What the jobs of a running chain have fetched and done so far."""

    def __init__(self) -> None:
        self.repeatable = True
        self.fetched: list[tuple[int, bytes]] = []
        self.kernels: list[Kernel] = []
        self.read: set[Extent] = set()
        self.written: set[Extent] = set()
        self.outcomes: list[Extent] = []
        self.microseconds = 0.0


class CachedChain:
    def __init__(
        self, trace: ChainTrace, images: list[tuple[int, bytes]], memory: PhysicalMemory, cores: ShaderCores
    ):
        self.microseconds = trace.microseconds
        self._images = images
        self._memory = memory
        self._cores = cores
        self._kernel = cores.engine.join(trace.kernels)
        self._outcomes = [memory.bus_view(*extent) for extent in trace.outcomes]
        self._written = frozenset((*trace.written, *trace.outcomes))

    def run_if_unchanged(self) -> bool:
        memory = self._memory
        for address, image in self._images:
            if not image.startswith(memory.gpu_view(address, len(image))):  # unlike ==, it uses memcmp
                return False
        memory.note_written(self._written)
        self._cores.run(self._kernel)
        for outcome in self._outcomes:
            outcome[:] = _DONE
        return True


class ChainCache:
    """One for each address space."""

    def __init__(self, memory: PhysicalMemory, cores: ShaderCores) -> None:
        self.chains: dict[Hashable, CachedChain] = {}
        self._memory = memory
        self._cores = cores
        self._running: dict[int, ChainTrace] = {}
        self._jobs = 0

    def begin(self, slot: int) -> ChainTrace:
        trace = self._running[slot] = ChainTrace()
        return trace

    def keep(self, key: Hashable, trace: ChainTrace) -> None:
        if not trace.repeatable or self._jobs + len(trace.kernels) > _MAX_JOBS:
            return
        images = self._images(trace.fetched)
        if images and not _overlap(images, trace.read | trace.written):
            self.chains[key] = CachedChain(trace, images, self._memory, self._cores)
            self._jobs += len(trace.kernels)

    def invalidate(self) -> None:
        self.chains.clear()
        self._jobs = 0
        for trace in self._running.values():
            trace.repeatable = False

    def _images(self, fetched: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """The memory as the chain found it; nothing if it saw two values at one address."""
        runs: list[tuple[int, bytearray]] = []
        for address, data in sorted(fetched):
            if not runs or address > runs[-1][0] + len(runs[-1][1]) + _MAX_GAP:
                runs.append((address, bytearray()))
            start, image = runs[-1]
            if (gap := address - start - len(image)) > 0:
                image += self._memory.bus_view(address - gap, gap)
            known = image[address - start : address - start + len(data)]
            if not data.startswith(known):
                return []
            image += data[len(known) :]
        return [(start, bytes(image)) for start, image in runs]


def _overlap(images: list[tuple[int, bytes]], extents: Iterable[Extent]) -> bool:
    ends = [start + len(image) for start, image in images]
    for address, size in extents:
        following = bisect.bisect_right(ends, address)
        if following < len(images) and images[following][0] < address + size:
            return True
    return False
