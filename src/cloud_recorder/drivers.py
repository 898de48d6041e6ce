"""Builds the GPU drivers that a recorder offers, as `cloud_recorder.driver_table` lists them.

Each driver is rewritten so that its register accesses go through the tunnel, and is linked with grt's
small kernel into a shared library. Builds are cached. The server builds them once, as it starts, and hands
the resulting `Stack` to its workers.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from cloud_recorder.driver_table import DriverSource, find_sources, outside_digest
from drivershim.prediction_history import Prior
from drivershim.register_port import AccessSite
from drivershim.symbols.rewritten import RewrittenDriver
from drivershim.trapped_memory import trap_sources
from gpustack import toolchain
from gpustack.kernel.machine import DeviceTree
from gpustack.kernel.sources import kernel_sources
from grt_trust.boot.measurement import PACKAGES, CodeHashes, hash_packages, measure
from grt_trust.errors import Malformed

_REWRITE_DEPENDS_ON = ("gpuspec", "gpustack", "drivershim", "cloud_recorder.plugins")


class Driver(NamedTuple):
    """A driver that has been rewritten and built."""

    library: str  # the path of its shared library
    sites: Sequence[AccessSite]  # the places in its source that access registers
    version: str  # The key of its prediction history. It depends only on its source and on grt's.
    device_trees: Mapping[str, DeviceTree]  # by the names of the SKUs that it supports

    def history_owner(self, sku: str) -> str:
        """Returns the name under which this driver's history on that SKU is kept, and its prior."""
        return f"{self.version}/{sku}"


class Stack(NamedTuple):
    """The GPU stack that a recorder runs: its drivers by name, and the hashes of all its code."""

    drivers: dict[str, Driver]
    code: CodeHashes
    outside_source: bytes = b""  # the digest of the drivers' source that is not part of grt
    priors: Mapping[str, Prior] = {}  # by `Driver.history_owner`; hints, and so not measured

    @property
    def measurement(self) -> str:
        return self.code.measurement

    def loading_from(self, descriptors: Mapping[str, int]) -> "Stack":
        """Returns a copy for a process that has inherited each driver's library as a file descriptor."""
        drivers = {
            name: driver._replace(library=f"/proc/self/fd/{descriptors[name]}")
            for name, driver in self.drivers.items()
        }
        return self._replace(drivers=drivers)

    def is_installed(self) -> bool:
        """Returns whether the code that is on disk now is still the one that was measured."""
        return measure("recorder", self.outside_source) == self.code


def load_stack(kernel_source: str = "", plugins: Iterable[str] = ()) -> Stack:
    """Returns the stack with every driver that can be offered, and builds those that are not cached.

    `kernel_source` is the path of a Linux tree, or empty, and `plugins` are folders. Raises ToolchainError.
    """
    sources = find_sources(Path(kernel_source) if kernel_source else None, map(Path, plugins))
    own_source = hash_packages(PACKAGES["recorder"])
    drivers = {name: _build(name, source, own_source) for name, source in sources.items()}
    digest = outside_digest(sources.values())
    return Stack(drivers, measure("recorder", digest), digest)


def link(rewritten: RewrittenDriver) -> Path:
    """Links a rewritten driver with the kernel and the memory traps, and returns the library's path."""
    return toolchain.build_library(kernel_sources() | trap_sources() | rewritten.sources)


def _build(name: str, source: DriverSource, own_source: bytes) -> Driver:
    version = hashlib.sha256(own_source + source.digest).hexdigest()
    key = [hash_packages(_REWRITE_DEPENDS_ON), name.encode(), source.digest]
    try:
        path = toolchain.cached(key, ".rewritten", lambda: _rewrite(source))
        rewritten = msgspec.msgpack.decode(path.read_bytes(), type=RewrittenDriver)
        return Driver(str(link(rewritten)), rewritten.sites, version, source.device_trees)
    except toolchain.ToolchainError as error:
        raise source.refusal(error) from None


def _rewrite(source: DriverSource) -> bytes:
    # libclang is slow to load, and a start from the cache does not need it.
    from drivershim.rewriter import LINUX, RewriteError, rewrite
    from drivershim.rewriter.names_file import read_names

    try:
        api = read_names(*source.names_file) if source.names_file else LINUX
        return msgspec.msgpack.encode(rewrite(source.units(), api))
    except (Malformed, RewriteError) as error:
        raise toolchain.ToolchainError(str(error)) from None
