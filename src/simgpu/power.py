"""The simulated GPU's power domains: the shader cores, the tiler and the L2 cache.

A driver writes a mask of cores to a domain's PWRON or PWROFF register. Those cores show in PWRTRANS while
they change. A little later READY is updated, and the GPU interrupt is raised.
"""

from functools import partial

from gpuspec.registers import Domain, GpuIrq, PowerReg
from simgpu.clock import VirtualClock
from simgpu.register_file import Interrupts, RegisterFile

_TRANSITION_US = {Domain.SHADER: 31.0, Domain.TILER: 8.0, Domain.L2: 8.0}
_READY, _CHANGING = int(PowerReg.READY_LO), int(PowerReg.PWRTRANS_LO)  # Enumerations are slow to look up.


class Power:
    """The power controller. It keeps all its state in the registers."""

    def __init__(self, registers: RegisterFile, clock: VirtualClock, interrupts: Interrupts) -> None:
        self._registers = registers
        self._clock = clock
        self._interrupts = interrupts
        for domain in Domain:
            registers.on_write[domain + PowerReg.PWRON_LO] = partial(self._request, domain, True)
            registers.on_write[domain + PowerReg.PWROFF_LO] = partial(self._request, domain, False)

    def usable(self, domain: Domain) -> int:
        """Returns the mask of cores that can take work. One that is powering down is READY, but cannot."""
        return self._registers[domain + _READY] & ~self._registers[domain + _CHANGING]

    def _ready(self, domain: Domain) -> int:
        return self._registers[domain + PowerReg.READY_LO]

    def _request(self, domain: Domain, on: bool, cores: int) -> None:
        """Starts to switch cores on or off, with the other domains that must follow them."""
        requests = {domain: cores & self._registers[domain + PowerReg.PRESENT_LO]}
        # The cores and the tiler need the L2: it powers up with them, and they power down with it.
        if requests[domain] and on and domain is not Domain.L2:
            requests[Domain.L2] = 1
        if requests[domain] and not on and domain is Domain.L2:
            requests |= {affected: self._ready(affected) for affected in (Domain.TILER, Domain.SHADER)}
        changes = {
            affected: wanted & (~self._ready(affected) if on else self._ready(affected))
            for affected, wanted in requests.items()
        }
        changes = {affected: changing for affected, changing in changes.items() if changing} or {domain: 0}
        for affected, changing in changes.items():
            self._registers[affected + PowerReg.PWRTRANS_LO] |= changing
        self._clock.after(self._clock.jittered(_TRANSITION_US[domain]), partial(self._finish, changes, on))

    def _finish(self, changes: dict[Domain, int], on: bool) -> None:
        """Completes the changes one domain at a time. The L2 is the first up, and the last down."""
        domain, *later = sorted(changes, reverse=on)
        cores = changes[domain]
        ready = self._ready(domain)
        self._registers[domain + PowerReg.PWRTRANS_LO] &= ~cores
        self._registers[domain + PowerReg.READY_LO] = (ready | cores) if on else (ready & ~cores)
        settled = not any(self._registers[other + PowerReg.PWRTRANS_LO] for other in Domain)
        self._interrupts.signal(GpuIrq.POWER_CHANGED | (GpuIrq.POWER_CHANGED_ALL if settled else 0))
        if later:
            self._clock.promptly(partial(self._finish, {other: changes[other] for other in later}, on))
