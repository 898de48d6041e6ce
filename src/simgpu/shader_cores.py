"""Stands in for the GPU's shader cores: runs an engine's kernels, and adds up their real time."""

from time import perf_counter

from simgpu.engine import Engine, Kernel


class ShaderCores:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.busy_seconds = 0.0

    @property
    def fallbacks(self) -> list[str]:
        return self.engine.fallbacks

    def run(self, kernel: Kernel) -> None:
        started = perf_counter()
        kernel()
        self.busy_seconds += perf_counter() - started
