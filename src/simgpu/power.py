"""The power domains: shader cores, tiler and L2 cache."""

from functools import partial

from gpuspec.registers import Domain, GpuIrq, PowerReg
from simgpu.clock import VirtualClock
from simgpu.register_file import Interrupts, RegisterFile

_TRANSITION_US = {Domain.SHADER: 31.0, Domain.TILER: 8.0, Domain.L2: 8.0}


class Power:
    def __init__(self, registers: RegisterFile, clock: VirtualClock, interrupts: Interrupts) -> None:
        self._registers = registers
        self._clock = clock
        self._interrupts = interrupts
        for domain in Domain:
            registers.on_write[domain + PowerReg.PWRON_LO] = partial(self._request, domain, True)
            registers.on_write[domain + PowerReg.PWROFF_LO] = partial(self._request, domain, False)

    def usable(self, domain: Domain) -> int:
        """A core that is on its way down still reads as ready, but takes no work."""
        return self._ready(domain) & ~self._registers[domain + PowerReg.PWRTRANS_LO]

    def _ready(self, domain: Domain) -> int:
        return self._registers[domain + PowerReg.READY_LO]

    def _request(self, domain: Domain, on: bool, cores: int) -> None:
        requests = {domain: cores & self._registers[domain + PowerReg.PRESENT_LO]}
        # The L2 comes up with whatever needs it, and takes that down with it.
        if requests[domain] and on and domain is not Domain.L2:
            requests[Domain.L2] = 1
        if requests[domain] and not on and domain is Domain.L2:
            requests |= {each: self._ready(each) for each in (Domain.TILER, Domain.SHADER)}
        changes = {
            each: wanted & (~self._ready(each) if on else self._ready(each))
            for each, wanted in requests.items()
        }
        changes = {each: changing for each, changing in changes.items() if changing} or {domain: 0}
        for each, changing in changes.items():
            self._registers[each + PowerReg.PWRTRANS_LO] |= changing
        self._clock.after(self._clock.jittered(_TRANSITION_US[domain]), partial(self._finish, changes, on))

    def _finish(self, changes: dict[Domain, int], on: bool) -> None:
        """One domain at a time: the L2 is the first up, and the last down."""
        domain, *later = sorted(changes, reverse=on)
        cores, ready = changes[domain], self._ready(domain)
        self._registers[domain + PowerReg.PWRTRANS_LO] &= ~cores
        self._registers[domain + PowerReg.READY_LO] = ready | cores if on else ready & ~cores
        settled = not any(self._registers[each + PowerReg.PWRTRANS_LO] for each in Domain)
        self._interrupts.signal(GpuIrq.POWER_CHANGED | (GpuIrq.POWER_CHANGED_ALL if settled else 0))
        if later:
            self._clock.promptly(partial(self._finish, {each: changes[each] for each in later}, on))
