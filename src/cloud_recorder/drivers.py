"""The GPU stack as the cloud runs it: each driver rewritten, and linked with the kernel and the shim."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from drivershim.register_port import AccessSite
from drivershim.symbols.rewritten import RewrittenDriver
from drivershim.trapped_memory import trap_sources
from gpushim.messages import DEFAULT_DRIVER
from gpustack import toolchain
from gpustack.driver.sources import driver_files
from gpustack.kernel.sources import kernel_sources
from gpustack.panfrost.sources import PanfrostSource
from grt_trust.boot.measurement import CodeHashes, hash_packages, measure

PANFROST = "panfrost"

_REWRITE_DEPENDS_ON = ("gpuspec", "gpustack", "drivershim")


class Driver(NamedTuple):
    library: str
    sites: Sequence[AccessSite]
    version: str  # owns a history, and is the same whatever other drivers are offered beside it


class Stack(NamedTuple):
    drivers: dict[str, Driver]
    code: CodeHashes
    outside_source: bytes = b""  # the digest of what it runs that is no part of grt

    @property
    def measurement(self) -> str:
        return self.code.measurement

    def loading_from(self, descriptors: Mapping[str, int]) -> "Stack":
        """The same, for a process that has each driver's library open."""
        paths = {name: f"/proc/self/fd/{fd}" for name, fd in descriptors.items()}
        return self._replace(
            drivers={name: each._replace(library=paths[name]) for name, each in self.drivers.items()}
        )

    def is_installed(self) -> bool:
        return measure("recorder", self.outside_source) == self.code


def load_stack(kernel_source: str = "") -> Stack:
    """Builds what is not cached yet. Raises ToolchainError."""
    source = PanfrostSource.read(Path(kernel_source)) if kernel_source else None
    code = measure("recorder")
    drivers = {DEFAULT_DRIVER: _load(code, _own_units)}
    if not source:
        return Stack(drivers, code)
    code = measure("recorder", source.digest)
    try:
        drivers[PANFROST] = _load(code, source.units, source.digest)
    except toolchain.ToolchainError as error:
        raise source.refusal(error) from None
    return Stack(drivers, code, source.digest)


def link(rewritten: RewrittenDriver) -> Path:
    return toolchain.build_library(kernel_sources() | trap_sources() | rewritten.sources)


def _own_units() -> dict[str, str]:
    return {path.name: toolchain.preprocess(path) for path in driver_files()}


def _load(code: CodeHashes, units: Callable[[], Mapping[str, str]], outside_source: bytes = b"") -> Driver:
    key = [hash_packages(_REWRITE_DEPENDS_ON), outside_source]
    path = toolchain.cached(key, ".rewritten", lambda: _rewrite(units()))
    rewritten = msgspec.msgpack.decode(path.read_bytes(), type=RewrittenDriver)
    return Driver(str(link(rewritten)), rewritten.sites, code.measurement)


def _rewrite(units: Mapping[str, str]) -> bytes:
    # libclang is slow to load, and a warm start needs none.
    from drivershim.rewriter import RewriteError, rewrite

    try:
        return msgspec.msgpack.encode(rewrite(units))
    except RewriteError as error:
        raise toolchain.ToolchainError(str(error)) from None
