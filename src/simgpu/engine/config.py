"""The engines by name. Naming one loads nothing, so that the TEE can measure it and confine itself first."""

from typing import Literal, get_args

import msgspec

from simgpu.engine import Engine

Name = Literal["cpu", "numpy", "cuda"]
NAMES: tuple[Name, ...] = get_args(Name)


class EngineConfig(msgspec.Struct, frozen=True):
    name: Name
    library: bytes = b""  # the path of the cpu engine's machine code
    threads: int = 1
    fallback: bool = False  # the default could not be built

    @property
    def confinable(self) -> bool:
        """CUDA's driver needs devices, files and system calls that confinement denies."""
        return self.name != "cuda"

    def code(self) -> bytes:
        """What the engine adds to the TEE's measurement."""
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
