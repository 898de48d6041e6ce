"""What the host may choose about the simulated GPU of a TEE that it starts."""

import msgspec

from grt_trust.os.machine_memory import machine_memory
from simgpu.clock import Timing
from simgpu.engine.config import EngineConfig
from simgpu.fault_injection import InjectedFault

LEAST_DEFAULT_MEMORY_MIB = 4096  # Even a smaller machine can run a model that touches little of this.
MAX_MEMORY_MIB = 1000 << 10  # The GPU's physical addresses have 40 bits, and its memory starts above 0.


def default_memory_mib() -> int:
    """Returns the size of the secure memory if the user chooses none. It follows the machine's memory."""
    return min(max(machine_memory().total >> 20, LEAST_DEFAULT_MEMORY_MIB), MAX_MEMORY_MIB)


class SimulatorSettings(msgspec.Struct):
    engine: EngineConfig
    memory_mib: int | None  # None asks for the default, or for as much of it as `ulimit` allows.
    fault: InjectedFault | None
    timing: Timing = "steady"
    seed: int | None = None  # None gives each boot other jitter.
