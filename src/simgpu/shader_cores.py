"""The shader cores: an engine, and a stopwatch on it."""

from time import perf_counter

from simgpu.engine import Engine, Kernel


class ShaderCores:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.busy_seconds = 0.0  # of real time, in kernels

    def run(self, kernel: Kernel) -> None:
        started = perf_counter()
        kernel()
        self.busy_seconds += perf_counter() - started
