"""Says which engine the simulated GPU is to use, and starts it.

Importing this module loads no engine, so the TEE can measure the choice and confine itself first.
"""

from typing import Literal, get_args

import msgspec

from simgpu.engine import Engine

Name = Literal["cpu", "numpy", "cuda"]
NAMES: tuple[Name, ...] = get_args(Name)


class EngineConfig(msgspec.Struct, frozen=True):
    name: Name
    library: bytes = b""  # The path of the cpu engine's shared library.
    threads: int = 1
    fallback: bool = False  # The numpy engine was chosen only because the cpu engine could not be built.

    @property
    def confinable(self) -> bool:
        """This is false for CUDA, whose driver needs files and system calls that confinement denies."""
        return self.name != "cuda"

    def code(self) -> bytes:
        """Returns the bytes that the engine adds to the TEE's measurement."""
        if self.name == "cpu":
            with open(self.library, "rb") as file:  # noqa: PTH123
                return file.read()
        return b"" if self.confinable else b"unconfined"

    def start(self) -> Engine:
        if self.name == "cpu":
            from simgpu.engine.cpu import CpuEngine

            return CpuEngine(self.library, self.threads)
        if self.name == "cuda":
            from simgpu.engine.cuda import CudaEngine

            return CudaEngine()
        from simgpu.engine.reference import NumpyEngine

        return NumpyEngine()
