"""Defines `Platform`, which is all that the TEE knows of the machine that it runs on.

To port the TEE to a board, implement `Platform` and build it in `client_tee.__main__`. The rule that the GPU
is reset and scrubbed whenever it changes hands is in `acquire_gpu` and `release_gpu`, so a port inherits it.
"""

from contextlib import AbstractContextManager
from typing import Protocol

from client_tee.protocol.commands import BusAccess
from gpuspec.hardware import Gpu
from grt_trust.identity import DeviceIdentity


class KernelStats(Protocol):
    """What a simulator can say about the kernels that stand in for the GPU's shader cores."""

    @property
    def busy_seconds(self) -> float:
        """The real time that has been spent in kernels so far."""

    @property
    def fallbacks(self) -> list[str]:
        """The jobs since the last scrub that the cuda engine left to numpy, each with the reason."""

    def watching_fallbacks(self) -> AbstractContextManager[list[str]]:
        """Lists each job that the cpu or the cuda engine leaves to numpy in this block, as it runs."""


class NormalWorldBus(Protocol):
    """The host's own path to the GPU. It passes through the TEE only if that simulates the SoC."""

    def access(self, request: BusAccess, window: memoryview) -> int:
        """Performs the access and returns any value read, or raises AccessFault if the GPU is locked."""


class Platform(Protocol):
    """A device's identity, its GPU with the GPU's memory, and the controls that keep the host away from both.

    Any use of the GPU may raise `HardwareFailure`. The capabilities that only a simulator has are optional:
    `kernel_stats` and `normal_world_bus` may be None, and `gpu.memory` need not be a `TrackedMemory`.
    """

    @property
    def identity(self) -> DeviceIdentity:
        """The keys and the policy that the measured boot has produced."""

    @property
    def gpu(self) -> Gpu: ...

    @property
    def kernel_stats(self) -> KernelStats | None: ...

    @property
    def normal_world_bus(self) -> NormalWorldBus | None: ...

    def lock(self) -> None:
        """Denies the host the GPU's registers, memory, power and clock, and sets the last two to nominal."""

    def unlock(self) -> None:
        """Lets the host use the GPU again."""

    def reset(self) -> None:
        """Stops whatever the GPU is running, and returns its registers to their power-on values."""

    def scrub(self) -> None:
        """Zeroes the GPU's memory and any cache that could hold data from it."""


def acquire_gpu(platform: Platform) -> None:
    """Takes the GPU for the TEE. Nothing that its last owner set up or left running survives."""
    platform.lock()
    platform.reset()
    platform.scrub()


def release_gpu(platform: Platform) -> None:
    """Gives the GPU back to the host with no secret left in it. If scrubbing fails, it stays locked."""
    platform.reset()
    platform.scrub()
    platform.unlock()
