"""The GPU stack as the cloud runs it: its driver rewritten, and linked with the kernel and the shim."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

import drivershim
import gpuspec
import gpustack
from drivershim.backing import trap_sources
from drivershim.port import Site
from drivershim.symbols.rewritten import Rewritten
from gpustack import toolchain
from gpustack.driver.sources import driver_files
from gpustack.kernel.sources import kernel_sources

DRIVER = "mali"

_MEASURED_SUFFIXES = (".py", ".c", ".h")


class Stack(NamedTuple):
    library: str
    sites: Sequence[Site]
    measurement: str


def load_stack() -> Stack:
    """Builds what is not cached yet. Raises ToolchainError."""
    measurement = _measure()
    path = toolchain.cached([measurement.encode(), *toolchain.identity()], ".rewritten", _rewrite_driver)
    rewritten = msgspec.msgpack.decode(path.read_bytes(), type=Rewritten)
    return Stack(str(link(rewritten)), rewritten.sites, measurement)


def link(rewritten: Rewritten) -> Path:
    return toolchain.build_library(kernel_sources() | trap_sources() | rewritten.sources)


def _rewrite_driver() -> bytes:
    from drivershim.rewriter import rewrite  # libclang is slow to load, and a warm start needs none

    return msgspec.msgpack.encode(rewrite({path.name: toolchain.preprocess(path) for path in driver_files()}))


def _measure() -> str:
    """A hash of all the code that decides what a recording holds."""
    digest = hashlib.sha256()
    for package in (gpuspec, gpustack, drivershim):
        folder = Path(package.__path__[0])
        for path in sorted(folder.rglob("*")):
            if path.suffix in _MEASURED_SUFFIXES:
                digest.update(bytes(path.relative_to(folder.parent)) + b"\0")
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
