"""Jobs that run as one graph. All that depends on the host's state is done before it."""

from collections.abc import Sequence

from simgpu.engine import Kernel
from simgpu.engine.cuda.address_ranges import Ranges
from simgpu.engine.cuda.card import Card, card_failures
from simgpu.engine.cuda.job import CudaJob
from simgpu.engine.cuda.memory_mirror import Mirror


class CudaChain:
    def __init__(self, jobs: Sequence[CudaJob], card: Card, mirror: Mirror) -> None:
        self._card, self._mirror = card, mirror
        self._needed, self._written = Ranges(), Ranges()
        for job in reversed(jobs):
            for each in job.written:
                self._needed.remove(*each)
                self._written.add(*each)
            for each in job.needed:
                self._needed.add(*each)
        # Filters that the chain itself writes must be made ready inside the graph.
        self._jobs = [
            (job, bool(job.filters and not self._written.overlaps(*job.filters.source))) for job in jobs
        ]
        self._keeping = [job for job, keeps in self._jobs if keeps]
        self._graph: Kernel | None = None
        self._moves = 0

    def __call__(self) -> None:
        mirror = self._mirror
        with card_failures():
            mirror.upload(self._needed)
            for job in self._keeping:
                job.refresh_filters()
            if self._graph and self._moves == mirror.moves:
                self._graph()
            else:  # not before now, since the first run of the later chains still moves memory
                self._graph, self._moves = self._card.run_and_capture(self._compute), mirror.moves
            mirror.note_written(self._written)
            self._card.wait()

    def drop_graph(self) -> None:
        self._graph = None

    def _compute(self) -> None:
        for job, keeps in self._jobs:
            job.compute(keeps)
