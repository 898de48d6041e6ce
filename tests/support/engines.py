"""One of each engine, started when a test first needs it."""

from functools import cache

import pytest

from grt.engine_build import build_library
from simgpu.engine.cpu import CpuEngine
from simgpu.engine.reference import NumpyEngine


@cache
def cpu_engine(threads=2):
    return CpuEngine(bytes(build_library()), threads)


@cache
def cuda_engine():
    """On a card, if there is one."""
    torch = pytest.importorskip("torch", reason="the cuda engine needs PyTorch")
    from simgpu.engine.cuda import CudaEngine
    from simgpu.engine.cuda.card import Card

    return CudaEngine(None if torch.cuda.is_available() else Card(torch.device("cpu")))


ENGINES = {"cpu": cpu_engine, "numpy": NumpyEngine, "cuda": cuda_engine}
