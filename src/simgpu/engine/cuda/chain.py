"""Runs consecutive jobs of a job chain as one CUDA graph, for the cuda engine.

A graph repeats fixed work at fixed addresses on the card. So all that varies between runs is done before it:
uploading the memory that the CPU has changed, and unpacking again any filters whose source has changed.
"""

from collections.abc import Sequence

from gpuspec.address_ranges import Ranges
from simgpu.engine import Kernel
from simgpu.engine.cuda.card import Card, card_failures
from simgpu.engine.cuda.job import CudaJob
from simgpu.engine.cuda.memory_mirror import Mirror


class CudaChain:
    """A kernel for jobs that have each run once on the card.

    Its first call captures the graph. It captures again if the mirror of memory has moved a buffer since.
    """

    def __init__(self, jobs: Sequence[CudaJob], card: Card, mirror: Mirror) -> None:
        self._card = card
        self._mirror = mirror
        self._needed = Ranges()  # what the chain reads before it writes it
        self._written = Ranges()
        for job in reversed(jobs):
            for addresses in job.written:
                self._needed.remove(*addresses)
                self._written.add(*addresses)
            for addresses in job.needed:
                self._needed.add(*addresses)
        # Filters that the chain itself writes cannot be cached, and are unpacked inside the graph.
        self._jobs = [
            (job, bool(job.filters and not self._written.overlaps(*job.filters.source))) for job in jobs
        ]
        self._jobs_with_cached_filters = [job for job, cached in self._jobs if cached]
        self._graph: Kernel | None = None
        self._moves_at_capture = 0

    def __call__(self) -> None:
        mirror = self._mirror
        with card_failures():
            mirror.upload(self._needed)
            for job in self._jobs_with_cached_filters:
                job.refresh_filters()
            if self._graph and self._moves_at_capture == mirror.moves:
                self._graph()
            else:
                # The capture waits until now, since the first runs of later chains still move memory.
                self._graph = self._card.run_and_capture(self._compute)
                self._moves_at_capture = mirror.moves
            mirror.mark_written(self._written)

    def drop_graph(self) -> None:
        self._graph = None

    def _compute(self) -> None:
        for job, cached in self._jobs:
            job.compute(cached)
