"""The cuda engine: PyTorch on a card that mirrors secure memory, with each chain replayed as a graph."""

import itertools
import weakref
from collections.abc import Sequence

from gpuspec.shaders import Shader
from simgpu.engine import Engine, JobBuffer, Kernel, check_views
from simgpu.engine.cuda.card import Card, card_failures, find_card
from simgpu.engine.cuda.chain import CudaChain
from simgpu.engine.cuda.job import CudaJob
from simgpu.engine.cuda.memory_mirror import Mirror


class CudaEngine(Engine):
    def __init__(self, card: Card | None = None) -> None:
        self._card = card or find_card()
        self._mirror = Mirror(self._card.device)
        self._chains: weakref.WeakSet[CudaChain] = weakref.WeakSet()
        self._fallbacks: dict[str, None] = {}  # in the order of their first runs

    @property
    def fallbacks(self) -> list[str]:
        return list(self._fallbacks)

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        check_views(shader, [buffer.data for buffer in buffers])
        with card_failures():
            return CudaJob(shader, buffers, self._card, self._mirror, self._fallbacks.setdefault)

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        joined: list[Kernel] = []
        for resident, group in itertools.groupby(
            kernels, lambda each: isinstance(each, CudaJob) and each.resident
        ):
            if resident:
                chain = CudaChain(
                    [job for job in group if isinstance(job, CudaJob)], self._card, self._mirror
                )
                self._chains.add(chain)
                joined.append(chain)
            else:
                joined += group
        return joined[0] if len(joined) == 1 else super().join(joined)

    def release(self, address: int, size: int) -> None:
        with card_failures():
            self._mirror.release(address, address + size)

    def scrub(self) -> None:
        for chain in self._chains:
            chain.drop_graph()
        self._fallbacks.clear()
        with card_failures():
            self._mirror.scrub()
            self._card.free()
