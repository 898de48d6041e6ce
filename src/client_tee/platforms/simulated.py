"""The platform on which the TEE is an ordinary confined process, and the GPU and its lock are simulated.

This is the only module of the TEE that imports the simulator.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from client_tee.protocol.commands import BusAccess, TeeSettings
from gpuspec.skus import SKUS
from grt_trust import identity_store
from grt_trust.boot.dice import BootMode
from grt_trust.boot.measurement import measure
from grt_trust.errors import Malformed
from grt_trust.identity import DeviceIdentity
from grt_trust.os import process_limits
from grt_trust.os.confinement import confine_tee
from grt_trust.os.memory_files import memory_file
from simgpu.engine import EngineUnavailable
from simgpu.engine.config import EngineConfig
from simgpu.settings import SimulatorSettings, default_memory_mib
from simgpu.soc import Soc

if TYPE_CHECKING:
    from simgpu.gpu import SimulatedGpu


class SimulatedPlatform:
    """Implements `Platform`, with all of its optional capabilities."""

    def __init__(self, identity: DeviceIdentity, gpu: SimulatedGpu) -> None:
        self.identity = identity
        self.gpu = gpu
        self.kernel_stats = gpu.cores
        self._soc = Soc(gpu)
        self.normal_world_bus = _SimulatedBus(self._soc)

    def lock(self) -> None:
        self._soc.lock()

    def unlock(self) -> None:
        self._soc.unlock()

    def reset(self) -> None:
        self.gpu.reset()

    def scrub(self) -> None:
        self.gpu.scrub()


class _SimulatedBus:
    def __init__(self, soc: Soc) -> None:
        self._soc = soc

    def access(self, request: BusAccess, window: memoryview) -> int:
        match request.kind:
            case "read register":
                return self._soc.read_register(request.address)
            case "write register":
                self._soc.write_register(request.address, request.value)
            case "read memory":
                data = window[: request.value]
                data[:] = self._soc.memory(request.address, len(data))
            case "write memory":
                data = window[: request.value]
                self._soc.memory(request.address, len(data))[:] = data
            case "power":
                self._soc.set_power(bool(request.value))
            case "clock":
                self._soc.set_clock(request.value)
        return 0


def boot(settings: TeeSettings, await_endorsement: Callable[[str], None]) -> SimulatedPlatform:
    """Measures the code, reads the home, confines this process, derives the keys and starts the GPU.

    `await_endorsement` is given the measurement if the home has no update certificate for it.
    The GPU comes last, since it loads numpy, whose threads would escape a later confinement.
    """
    simulator = msgspec.json.decode(settings.platform, type=SimulatorSettings)
    engine_config, engine_code = _with_private_library(simulator.engine)
    default_mib = default_memory_mib()  # Once confined, this process cannot read the machine's limits.
    home = Path(os.fsdecode(settings.home))
    confine = partial(confine_tee, home) if engine_config.confinable and not settings.debug else None
    mode = BootMode.DEBUG if settings.debug else BootMode.NORMAL
    code = measure("device", engine_code)
    if not os.access(home / identity_store.update_certificate(code.measurement), os.F_OK):
        await_endorsement(code.measurement)
        code = measure("device", engine_code)  # The wait may have been long.
    identity = DeviceIdentity.load(home, code, engine_config.name, confine, mode)
    try:
        engine = engine_config.start()
    except EngineUnavailable as error:
        raise Malformed(str(error)) from None

    from simgpu.gpu import SimulatedGpu

    memory_size = _memory_size(simulator.memory_mib, default_mib)
    gpu = SimulatedGpu(
        SKUS[identity.sku], memory_size, simulator.seed, engine, simulator.fault, simulator.timing
    )
    return SimulatedPlatform(identity, gpu)


def _with_private_library(config: EngineConfig) -> tuple[EngineConfig, bytes]:
    """Returns a config that loads a private copy of the engine, and the bytes of that copy to measure.

    Without the copy, the host could swap the library between its measurement and its loading.
    """
    try:
        code = config.code()
    except OSError as error:
        raise Malformed(f"the TEE cannot read its engine: {error}; try again") from None
    if config.library:
        descriptor = memory_file("engine")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(code)
        config = msgspec.structs.replace(config, library=b"/proc/self/fd/%d" % descriptor)
    return config, code


def _memory_size(wanted_mib: int | None, default_mib: int) -> int:
    if wanted_mib is None:
        return process_limits.fitting_mapping_size(default_mib << 20)
    if not process_limits.can_map(wanted_mib << 20):
        limits = process_limits.memory_limits() or "the system's limit on memory"
        raise Malformed(
            f"{wanted_mib} MiB of secure memory do not fit under {limits}; "
            "raise the limit, or lower GRT_SECURE_MEMORY"
        )
    return wanted_mib << 20
