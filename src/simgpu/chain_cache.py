"""A cache of decoded job chains, so that a job slot need not decode a chain each time that it runs.

A job chain is the list of linked descriptors that one submission starts. While a chain first runs, a
`ChainTrace` collects its kernels and the descriptors and code that it fetches. If the chain can be repeated,
it becomes a `CachedChain`.

An entry is dropped when any address translation is invalidated, and is used only while memory holds exactly
the bytes that it was decoded from. So the cache can change the speed of a run, and nothing else.
"""

import bisect
import itertools
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from gpuspec import jobs
from gpuspec.faults import ExceptionCode
from gpuspec.shaders import Shader
from simgpu.engine import Kernel
from simgpu.memory import PhysicalMemory
from simgpu.shader_cores import ShaderCores

Extent = tuple[int, int]  # a physical address and a size

_MAX_JOBS = 1 << 16  # in one cache
# Snapshots span gaps of this many bytes: descriptors and shaders are padded for alignment, and one
# comparison is cheaper than two.
_MAX_GAP = 128
_DONE = jobs.OUTCOME.pack(ExceptionCode.DONE, 0, 0)


class ChainTrace:
    """A log of what the jobs of a running chain have fetched and done so far."""

    def __init__(self) -> None:
        self.repeatable = True  # whether running the same kernels again would do all that the chain does
        self.fetched: list[tuple[int, bytes]] = []  # descriptors and code, with their physical addresses
        self.kernels: list[Kernel] = []
        self.shaders: dict[bytes, Shader] = {}  # by their code, which a network's layers often share
        self.read: set[Extent] = set()
        self.written: set[Extent] = set()
        self.outcomes: list[Extent] = []  # where each job's status is written back
        self.microseconds = 0.0


class CachedChain:
    """A job chain as one kernel, with snapshots of the memory that it was decoded from."""

    def __init__(
        self,
        trace: ChainTrace,
        snapshots: list[tuple[int, bytes]],
        memory: PhysicalMemory,
        cores: ShaderCores,
    ):
        self.microseconds = trace.microseconds
        self._snapshots = snapshots
        self._memory = memory
        self._cores = cores
        self._kernel = cores.engine.join(trace.kernels)
        self._outcomes = [
            (memory.bus_view(address, len(data)), data)
            for address, data in _with_outcomes(snapshots, trace.outcomes)
        ]
        self._written = frozenset((*trace.written, *trace.outcomes))

    def run_if_unchanged(self) -> bool:
        """Runs the chain if memory still matches the snapshots, and returns whether it did."""
        memory = self._memory
        for address, snapshot in self._snapshots:
            # Unlike ==, startswith compares with memcmp.
            if not snapshot.startswith(memory.gpu_view(address, len(snapshot))):
                return False
        memory.note_written(self._written)
        self._cores.run(self._kernel)
        for descriptors, finished in self._outcomes:
            descriptors[:] = finished
        return True


class ChainCache:
    """The cached job chains of one address space."""

    def __init__(self, memory: PhysicalMemory, cores: ShaderCores) -> None:
        self.chains: dict[Hashable, CachedChain] = {}  # by the job slot and its settings
        self._memory = memory
        self._cores = cores
        self._running: dict[int, ChainTrace] = {}
        self._job_count = 0

    def begin(self, slot: int) -> ChainTrace:
        """Returns a new trace for the chain that is starting on this job slot."""
        trace = self._running[slot] = ChainTrace()
        return trace

    def store(self, key: Hashable, trace: ChainTrace) -> None:
        """Caches a finished chain, if it is repeatable, fits, and has no buffer among its descriptors."""
        if not trace.repeatable or self._job_count + len(trace.kernels) > _MAX_JOBS:
            return
        snapshots = self._build_snapshots(trace.fetched)
        if snapshots and not _any_overlap(snapshots, trace.read | trace.written):
            self.chains[key] = CachedChain(trace, snapshots, self._memory, self._cores)
            self._job_count += len(trace.kernels)

    def invalidate(self) -> None:
        """Drops every entry, and keeps the chains that are running now from being cached."""
        self.chains.clear()
        self._job_count = 0
        for trace in self._running.values():
            trace.repeatable = False

    def _build_snapshots(self, fetched: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
        """Merges the fetched bytes into sorted runs. Returns none if an address held two values."""
        runs: list[tuple[int, bytearray]] = []
        for address, data in sorted(fetched):
            if not runs or address > runs[-1][0] + len(runs[-1][1]) + _MAX_GAP:
                runs.append((address, bytearray()))
            start, snapshot = runs[-1]
            gap = address - start - len(snapshot)
            if gap > 0:
                snapshot += self._memory.bus_view(address - gap, gap)
            known = snapshot[address - start : address - start + len(data)]
            if not data.startswith(known):
                return []
            snapshot += data[len(known) :]
        return [(start, bytes(snapshot)) for start, snapshot in runs]


def _with_outcomes(
    snapshots: list[tuple[int, bytes]], outcomes: Iterable[Extent]
) -> Iterator[tuple[int, bytes]]:
    """Yields the runs of descriptors as they are once their jobs are done, so that few writes do it."""
    starts = [start for start, _ in snapshots]
    addresses = sorted(address for address, _ in outcomes)
    for following, group in itertools.groupby(addresses, key=partial(bisect.bisect_right, starts)):
        start, snapshot = snapshots[following - 1]
        offsets = [address - start for address in group]
        finished = bytearray(snapshot)
        for offset in offsets:
            finished[offset : offset + len(_DONE)] = _DONE
        yield start + offsets[0], bytes(finished[offsets[0] : offsets[-1] + len(_DONE)])


def _any_overlap(snapshots: list[tuple[int, bytes]], extents: Iterable[Extent]) -> bool:
    """Returns whether any extent overlaps one of the snapshots, which are sorted by address."""
    ends = [start + len(snapshot) for start, snapshot in snapshots]
    for address, size in extents:
        following = bisect.bisect_right(ends, address)
        if following < len(snapshots) and snapshots[following][0] < address + size:
            return True
    return False
