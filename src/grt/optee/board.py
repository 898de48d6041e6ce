"""Assembles the simulated board: provisions the home's device into secure flash, and boots with a new GPU."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from gpuspec.skus import SKUS
from grt.errors import InputError
from grt.optee import layout
from grt.optee.build import Machine
from grt.optee.guest import Guest
from grt.optee.provision import provision
from grt.tee import environment
from grt_trust.os.memory_files import memory_file
from simgpu.gpu import SimulatedGpu
from simgpu.settings import LEAST_DEFAULT_MEMORY_MIB, SimulatorSettings


@contextlib.contextmanager
def running_board(
    machine: Machine, home: Path, simulator: SimulatorSettings, debug: bool = False
) -> Iterator[tuple[Guest, SimulatedGpu]]:
    """Yields the booted machine and its GPU. Raises `grt.Error`."""
    identity, record = provision(home, simulator.engine, debug)
    size = (simulator.memory_mib or LEAST_DEFAULT_MEMORY_MIB) << 20
    if size > layout.GPU_MEMORY_LIMIT:
        raise InputError(
            f"the platform optee has at most {layout.GPU_MEMORY_LIMIT >> 30}GiB of secure memory; "
            "lower GRT_SECURE_MEMORY, or use the platform process"
        )
    with contextlib.ExitStack() as cleanup:
        try:
            memory = memory_file("grt-gpu")
            cleanup.callback(os.close, memory)
            os.ftruncate(memory, size)
            engine = simulator.engine.start()
            sku = SKUS[identity.sku]
            gpu = SimulatedGpu(sku, size, simulator.seed, engine, simulator.fault, simulator.timing, memory)
            guest = Guest(machine, gpu, memory, record, environment.optee_timeout())
        except OSError as error:
            raise InputError(
                f"cannot start the emulated machine: {error}; raise any `ulimit`, or lower GRT_SECURE_MEMORY"
            ) from None
        cleanup.callback(guest.close)
        yield guest, gpu
