"""A model of the GPU for checking a real GPU's register trace against the simulator (`grt check-trace`).

It uses the simulator's own blocks, but runs no shaders and assumes nothing about timing: an operation that a
write starts may end at any later moment. So the model tracks a set of possible states, one for each order of
events that the reads so far allow. A write is applied to every state, and a read rules out those that
contradict it.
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

# The PWRTRANS register that says which bits of each power register are changing.
_TRANSITIONS = {
    domain + register: domain + PowerReg.PWRTRANS_LO
    for domain in Domain
    for register in (PowerReg.READY_LO, PowerReg.PWRTRANS_LO)
}


class TooManyStates(Exception):
    """The trace has started too many operations whose end no read has shown."""


def is_reset(register: int, value: int) -> bool:
    """Returns whether writing this value to this register resets the GPU."""
    return register == Reg.GPU_COMMAND and value in (GpuCommand.SOFT_RESET, GpuCommand.HARD_RESET)


class _ManualClock(VirtualClock):
    """A clock that only collects events, so that the model can run them in every order."""

    def __init__(self) -> None:
        super().__init__(seed=0)
        self.pending: list[Event] = []

    def after(self, microseconds: float, action: Callable[[], None]) -> Event:
        event = Event(action)
        self.pending.append(event)
        return event

    def promptly(self, action: Callable[[], None]) -> None:
        self.after(0, action)

    def happens(self, probability: float) -> bool:
        return True

    def cancel_all(self) -> None:
        self.pending.clear()


class _MemorylessSlot(JobSlot):
    """A job slot that runs no jobs, since a trace holds no memory.

    A chain succeeds unless its registers forbid it, or it is stopped.
    """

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
    """A snapshot of the GPU: its registers, its unfinished operations and its job slots' attributes."""

    registers: dict[int, int]  # those that are not 0
    pending: list[tuple[Event, Callable[[], None]]]
    slots: list[dict[str, Any]]

    def identity(self) -> Hashable:
        """Returns a key that is equal for states that will behave alike."""
        operations = tuple(sorted(_operation_key(action) for _, action in self.pending))
        return frozenset(self.registers.items()), operations, tuple(slot["_failed"] for slot in self.slots)

    def can_read(self, register: int, value: int) -> bool:
        """Returns whether a read of the register could give this value in this state."""
        differing = value ^ self.registers.get(register, 0)
        changing = self.registers.get(_TRANSITIONS[register], 0) if register in _TRANSITIONS else 0
        # Cores switch one by one, so some of those that are changing may have finished already.
        return not differing or (differing != changing and not (differing & ~changing))


def _operation_key(action: Any) -> tuple[int, str, str]:
    """Returns a key that is equal for events that do the same thing to the same block."""
    method = getattr(action, "func", action)
    return id(method.__self__), method.__name__, repr(getattr(action, "args", ()))


class _RewindableGpu(SimulatedGpu):
    """A GPU whose state can be saved and restored, but not across a reset, which builds new blocks."""

    _slot_type = _MemorylessSlot
    clock: _ManualClock

    def __init__(self, sku: Sku) -> None:
        super().__init__(sku, PAGE_SIZE)
        self.clock = _ManualClock()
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
    """The set of states that a GPU may be in, given the accesses so far.

    It starts as a GPU is after a reset. `write` and `observe` raise `TooManyStates` if the set outgrows
    `MAX_STATES`.
    """

    def __init__(self, sku: Sku) -> None:
        self._gpu = _RewindableGpu(sku)
        self._states = [self._gpu.save()]

    def values(self, register: int) -> list[int]:
        """Returns the values that a read could give now, leaving aside half-finished power changes."""
        return sorted({state.registers.get(register, 0) for state in self._states})

    def observe(self, register: int, value: int) -> bool:
        """Returns whether a read can give this value. If so, it rules out the states that cannot."""
        matching = [state for state in self._states if state.can_read(register, value)]
        if 0 < len(matching) < len(self._states):
            self._explore_from(matching)
        return bool(matching)

    def write(self, register: int, value: int) -> None:
        written = []
        # A reset has the same result in every state.
        states = self._states[:1] if is_reset(register, value) else self._states
        for state in states:
            self._gpu.restore(state)
            self._gpu.write(register, value)
            written.append(self._gpu.save())
        self._explore_from(written)

    def _explore_from(self, states: Iterable[_State]) -> None:
        """Makes the set these states, and all that their pending events can lead to."""
        found = {state.identity(): state for state in states}
        self._states = list(found.values())
        for state in self._states:  # the list grows during the loop, so this is a breadth-first search
            for event, action in state.pending:
                self._gpu.restore(state)
                event.cancel()
                action()
                later = self._gpu.save()
                if found.setdefault(later.identity(), later) is later:
                    self._states.append(later)
            if len(self._states) > MAX_STATES:
                raise TooManyStates
