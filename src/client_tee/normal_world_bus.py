"""The normal world's accesses to the GPU. They pass through here because the SoC is simulated here."""

from client_tee.protocol.commands import BusAccess, BusValue
from simgpu.soc import Soc


def perform(soc: Soc, access: BusAccess, window: memoryview) -> BusValue:
    """Raises AccessFault."""
    match access.kind:
        case "read register":
            return BusValue(soc.read_register(access.address))
        case "write register":
            soc.write_register(access.address, access.value)
        case "read memory":
            window[: access.value] = soc.memory(access.address, len(window[: access.value]))
        case "write memory":
            soc.memory(access.address, len(window[: access.value]))[:] = window[: access.value]
        case "power":
            soc.set_power(bool(access.value))
        case "clock":
            soc.set_clock(access.value)
    return BusValue(0)
