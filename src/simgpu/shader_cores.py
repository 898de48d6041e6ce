"""Stands in for the GPU's shader cores: runs an engine's kernels, and adds up their real time."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from simgpu.engine import Engine, Kernel


class ShaderCores:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.busy_seconds = 0.0

    @property
    def fallbacks(self) -> list[str]:
        return self.engine.fallbacks

    @contextmanager
    def watching_fallbacks(self) -> Iterator[list[str]]:
        watched: list[str] = []
        self.engine.watched_fallbacks = watched
        try:
            yield watched
        finally:
            self.engine.watched_fallbacks = None

    def run(self, kernel: Kernel) -> None:
        started = perf_counter()
        kernel()
        self.busy_seconds += perf_counter() - started
