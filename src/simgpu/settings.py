"""What the host may choose about the simulated GPU of a TEE that it starts."""

import msgspec

from simgpu.clock import Timing
from simgpu.engine.config import EngineConfig
from simgpu.fault_injection import InjectedFault

DEFAULT_MEMORY_MIB = 4096
MAX_MEMORY_MIB = 16 * 1024


class SimulatorSettings(msgspec.Struct):
    engine: EngineConfig
    memory_mib: int | None  # None asks for the default, or for as much of it as `ulimit` allows.
    fault: InjectedFault | None
    timing: Timing = "steady"
    seed: int | None = None  # None gives each boot other jitter.
