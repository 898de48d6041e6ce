"""The cuda engine, which runs shaders with PyTorch on an NVIDIA card.

The card holds a copy of the secure memory that jobs use (`memory_mirror`). A job first runs alone (`job`).
When its chain runs again, the jobs are captured together as a CUDA graph, which later runs replay (`chain`).
A job that PyTorch refuses runs on the numpy engine. In this package, "host" has CUDA's meaning: the CPU's
side of the process.
"""

import itertools
import weakref
from collections.abc import Sequence

from gpuspec.shaders import Shader
from simgpu.engine import Engine, JobBuffer, Kernel, check_views, in_turn
from simgpu.engine.cuda.card import Card, card_failures, find_card
from simgpu.engine.cuda.chain import CudaChain
from simgpu.engine.cuda.job import CudaJob
from simgpu.engine.cuda.memory_mirror import Mirror


class CudaEngine(Engine):
    """An engine that runs on `card`, or by default on the device that $GRT_CUDA_DEVICE names."""

    def __init__(self, card: Card | None = None) -> None:
        self._card = card or find_card()
        self._mirror = Mirror(self._card.device)
        self._chains: weakref.WeakSet[CudaChain] = weakref.WeakSet()
        self._fallbacks: dict[str, None] = {}  # an ordered set: each job once, as it first runs

    @property
    def fallbacks(self) -> list[str]:
        return list(self._fallbacks)

    def note_fallback(self, description: str) -> None:
        super().note_fallback(description)
        self._fallbacks.setdefault(description)

    def prepare(self, shader: Shader, buffers: Sequence[JobBuffer]) -> Kernel:
        check_views(shader, [buffer.data for buffer in buffers])
        with card_failures():
            return CudaJob(shader, buffers, self._card, self._mirror, self.note_fallback)

    def join(self, kernels: Sequence[Kernel]) -> Kernel:
        """Returns one kernel for a chain. Consecutive jobs that stay on the card become one graph."""
        joined: list[Kernel] = []
        for resident, group in itertools.groupby(
            kernels, lambda kernel: isinstance(kernel, CudaJob) and kernel.resident
        ):
            if resident:
                chain = CudaChain(
                    [job for job in group if isinstance(job, CudaJob)], self._card, self._mirror
                )
                self._chains.add(chain)
                joined.append(chain)
            else:
                joined += group
        return in_turn([*joined, self._wait])

    def _wait(self) -> None:
        """Jobs only launch their work, so without this a chain's time and errors would go to the next."""
        with card_failures():
            self._card.wait()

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
