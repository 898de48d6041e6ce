"""The simulator with shader execution off and its timing left open, to hold against a real GPU's trace.

Whatever a write sets going may end at any later moment. So the GPU is in one of several states, one for
each order of events that the reads so far allow. The blocks are the simulator's own: only time differs.
"""

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

from gpuspec.faults import ExceptionCode, Fault
from gpuspec.pagetables import PAGE_SIZE
from gpuspec.registers import Domain, GpuCommand, PowerReg, Reg
from gpuspec.skus import Sku
from simgpu.clock import Event, VirtualClock
from simgpu.gpu import SimulatedGpu
from simgpu.job_slots import JobSlot

MAX_STATES = 1024

_TRANSITIONS = {
    domain + register: domain + PowerReg.PWRTRANS_LO
    for domain in Domain
    for register in (PowerReg.READY_LO, PowerReg.PWRTRANS_LO)
}


class TooManyStates(Exception):
    """Too many operations were started whose end no read has shown."""


def is_reset(register: int, value: int) -> bool:
    return register == Reg.GPU_COMMAND and value in (GpuCommand.SOFT_RESET, GpuCommand.HARD_RESET)


class _StoppedClock(VirtualClock):
    """No event happens by itself."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.pending: list[Event] = []

    def after(self, microseconds: float, action: Callable[[], None]) -> Event:
        self.pending.append(event := Event(0, 0, action))
        return event

    def promptly(self, action: Callable[[], None]) -> None:
        self.after(0, action)

    def happens(self, probability: float) -> bool:
        return True

    def cancel_all(self) -> None:
        self.pending.clear()


class _DrySlot(JobSlot):
    """A trace holds no memory, so a chain succeeds unless its registers forbid it, or it is stopped."""

    _halting: Event | None = None

    def _run_next_job(self) -> None:
        try:
            self._check_settings(self._registers[self._config], self._registers.get_wide(self._affinity))
        except Fault as fault:
            self._finish(fault.code)
        else:
            self._finish(ExceptionCode.DONE)

    def _halt(self, code: int) -> None:
        if self._halting:
            self._halting.cancel()
        self._halting = self._clock.after(0, partial(self._finish, code))

    def _finish(self, code: int) -> None:
        if self._halting:
            self._halting.cancel()
        self._halting = None
        super()._finish(code)


class _State(NamedTuple):
    registers: dict[int, int]  # those that are not 0
    pending: list[tuple[Event, Callable[[], None]]]
    slots: list[dict[str, Any]]

    def identity(self) -> Hashable:
        operations = tuple(sorted(_operation(action) for _, action in self.pending))
        return frozenset(self.registers.items()), operations, tuple(slot["_failed"] for slot in self.slots)

    def can_read(self, register: int, value: int) -> bool:
        differing = value ^ self.registers.get(register, 0)
        changing = self.registers.get(_TRANSITIONS[register], 0) if register in _TRANSITIONS else 0
        # Cores switch one by one, so some of those that are changing may be through already.
        return not differing or (differing != changing and not differing & ~changing)


def _operation(action: Any) -> tuple[int, str, str]:
    """Equal for the events that do the same thing to the same block."""
    method = getattr(action, "func", action)
    return id(method.__self__), method.__name__, repr(getattr(action, "args", ()))


class _RewindableGpu(SimulatedGpu):
    """Its states are good until the next reset, which builds new blocks."""

    _slot_type = _DrySlot
    clock: _StoppedClock

    def __init__(self, sku: Sku) -> None:
        super().__init__(sku, PAGE_SIZE)
        self.clock = _StoppedClock()
        self.reset()

    def save(self) -> _State:
        self._registers[Reg.LATEST_FLUSH] = 0  # it is random, and would keep equal states apart
        return _State(
            {register: value for register, value in self._registers.items() if value},
            [(event, event.action) for event in self.clock.pending if event.action],
            [dict(vars(slot)) for slot in self._slots],
        )

    def restore(self, state: _State) -> None:
        self._registers.clear()
        self._registers.update(state.registers)
        self.clock.pending = [event for event, _ in state.pending]
        for event, action in state.pending:
            event.action = action
        for slot, attributes in zip(self._slots, state.slots, strict=True):
            slot.__dict__ = dict(attributes)


class UntimedGpu:
    """It starts as after a reset. `write` and `observe` raise `TooManyStates` past `MAX_STATES`."""

    def __init__(self, sku: Sku) -> None:
        self._gpu = _RewindableGpu(sku)
        self._states = [self._gpu.save()]

    def values(self, register: int) -> list[int]:
        """What a read could give now, leaving aside cores caught in mid-change."""
        return sorted({state.registers.get(register, 0) for state in self._states})

    def observe(self, register: int, value: int) -> bool:
        """Whether a read can give this value. If so, the states that cannot are ruled out."""
        left = [state for state in self._states if state.can_read(register, value)]
        if 0 < len(left) < len(self._states):
            self._let_time_pass(left)
        return bool(left)

    def write(self, register: int, value: int) -> None:
        written = []
        for state in self._states[:1] if is_reset(register, value) else self._states:
            self._gpu.restore(state)
            self._gpu.write(register, value)
            written.append(self._gpu.save())
        self._let_time_pass(written)

    def _let_time_pass(self, states: Iterable[_State]) -> None:
        found = {state.identity(): state for state in states}
        self._states = list(found.values())
        for state in self._states:  # it grows meanwhile
            for event, action in state.pending:
                self._gpu.restore(state)
                event.cancel()
                action()
                later = self._gpu.save()
                if found.setdefault(later.identity(), later) is later:
                    self._states.append(later)
            if len(self._states) > MAX_STATES:
                raise TooManyStates
