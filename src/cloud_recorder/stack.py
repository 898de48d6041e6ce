"""The GPU stack as the cloud runs it: its driver rewritten, and linked with the kernel and the shim."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from drivershim.backing import trap_sources
from drivershim.port import Site
from drivershim.symbols.rewritten import Rewritten
from gpustack import toolchain
from gpustack.driver.sources import driver_files
from gpustack.kernel.sources import kernel_sources
from trust.measurement import hash_packages, measure

DRIVER = "mali"

_REWRITE_DEPENDS_ON = ("gpuspec", "gpustack", "drivershim")


class Stack(NamedTuple):
    library: str
    sites: Sequence[Site]
    measurement: str


def load_stack() -> Stack:
    """Builds what is not cached yet. Raises ToolchainError."""
    key = [hash_packages(_REWRITE_DEPENDS_ON), *toolchain.identity()]
    path = toolchain.cached(key, ".rewritten", _rewrite_driver)
    rewritten = msgspec.msgpack.decode(path.read_bytes(), type=Rewritten)
    return Stack(str(link(rewritten)), rewritten.sites, measure("recorder").measurement)


def link(rewritten: Rewritten) -> Path:
    return toolchain.build_library(kernel_sources() | trap_sources() | rewritten.sources)


def _rewrite_driver() -> bytes:
    from drivershim.rewriter import rewrite  # libclang is slow to load, and a warm start needs none

    return msgspec.msgpack.encode(rewrite({path.name: toolchain.preprocess(path) for path in driver_files()}))
